"""The sixteen protection keys, and the PKRS value for each kind of code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import count

KEY_COUNT = 16
ACCESS_DISABLE, WRITE_DISABLE = 1, 2


class Key(IntEnum):
    HEAP = 0
    CODE = 1
    MONITOR = 2
    CORE = 3
    # Security state, and page tables if the policy seals them. Otherwise those are the core's.
    SEALED = 4
    # What every compartment must be able to write, such as the boot CPU's idle stack.
    SHARED = 5


COMPARTMENT_KEYS = range(len(Key), KEY_COUNT)
# With more compartments than keys, the last key marks evicted pages, which no compartment may
# write. The keys before it that no compartment owns are shared among the virtual keys.
EVICTION_KEY = COMPARTMENT_KEYS[-1]
# Bytes that can start a sensitive sequence, and so must not occur in a gate's constants.
SEQUENCE_STARTS = frozenset(b"\x0f\x62\xc4")


class Level(IntEnum):
    GUARDED = 0
    # The compartment has a private key, and the next key for its stacks and what it shares with the
    # core.
    STRICT = 1
    # Like STRICT, and nobody else can even read the memory that has the private key.
    HIDDEN = 2


def _deny(key: int, bits: int = WRITE_DISABLE) -> int:
    return bits << 2 * key


# None of these values is 0, which as the current domain means that protection is off. In a bundle
# with strict compartments, readers and the core are also denied the private keys.
MONITOR_RIGHTS = _deny(Key.CODE) | _deny(Key.SEALED)
READER_RIGHTS = MONITOR_RIGHTS | _deny(Key.MONITOR)
CORE_RIGHTS = READER_RIGHTS | _deny(Key.CODE, ACCESS_DISABLE)


def denied_by(key: int, level: Level) -> int:
    """The PKRS bits that a compartment at this level sets in the rights of all other code."""
    return _deny(key, (0, WRITE_DISABLE, WRITE_DISABLE | ACCESS_DISABLE)[level])


def reader_rights(denied_bits: int) -> int:
    """The rights of code readers. Hibernation and /proc/kcore read even hidden memory."""
    return READER_RIGHTS | denied_bits & write_bits(COMPARTMENT_KEYS)


def write_bits(keys: Iterable[int]) -> int:
    """The PKRS bits that must be clear for pages with these keys to be written."""
    return sum(map(_deny, keys))


def strict_rights(key: int, denied_bits: int) -> int:
    own = _deny(key, WRITE_DISABLE | ACCESS_DISABLE) | _deny(key + 1)
    return (compartment_rights(key) | denied_bits | _deny(Key.HEAP)) & ~own


def compartment_rights(key: int) -> int:
    others = sum(_deny(other) for other in COMPARTMENT_KEYS if other != key)
    return CORE_RIGHTS | _deny(Key.CORE) | others


# No PKRS value disables access to Key.SHARED, so that bit is free to mark a domain which holds a
# virtual key, and must be looked up before it is written to PKRS.
IS_VKEY = _deny(Key.SHARED, ACCESS_DISABLE)
VKEY_SHIFT = 16


def virtual_keys() -> Iterator[int]:
    """The numbers of virtual keys, for compartments that have no hardware key of their own."""
    return (
        key for key in count(KEY_COUNT) if SEQUENCE_STARTS.isdisjoint(key.to_bytes(2, "little"))
    )


def vkey_domain(key: int) -> int:
    return CORE_RIGHTS | _deny(Key.CORE) | IS_VKEY | key << VKEY_SHIFT
