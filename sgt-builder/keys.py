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
# With more compartments than that, the last key is for memory that no compartment may write just
# now. Those before it that are nobody's own are lent out.
PARKED_KEY = COMPARTMENT_KEYS[-1]
# Bytes by which an instruction's constant could become a sensitive sequence.
OPENERS = frozenset(b"\x0f\x62\xc4")


class Level(IntEnum):
    GUARDED = 0
    # It has two keys: a private one, and the next for its stacks and what it shares with the core.
    STRICT = 1
    # That, and no one else can read what has its private key.
    HIDDEN = 2


def _deny(key: int, bits: int = WRITE_DISABLE) -> int:
    return bits << 2 * key


# None of these is 0, which in the rights word means that protection is off. In a bundle with strict
# compartments, the last two also lack their private keys.
MONITOR_RIGHTS = _deny(Key.CODE) | _deny(Key.SEALED)
READER_RIGHTS = MONITOR_RIGHTS | _deny(Key.MONITOR)
CORE_RIGHTS = READER_RIGHTS | _deny(Key.CODE, ACCESS_DISABLE)


def closure(key: int, level: Level) -> int:
    """What a compartment adds to the rights of all others."""
    return _deny(key, (0, WRITE_DISABLE, WRITE_DISABLE | ACCESS_DISABLE)[level])


def reader_rights(closed: int) -> int:
    """Hibernation and /proc/kcore read all memory."""
    return READER_RIGHTS | closed & opening(COMPARTMENT_KEYS)


def opening(keys: Iterable[int]) -> int:
    """The bits that must be clear for these to be written."""
    return sum(map(_deny, keys))


def strict_rights(key: int, closed: int) -> int:
    own = _deny(key, WRITE_DISABLE | ACCESS_DISABLE) | _deny(key + 1)
    return (compartment_rights(key) | closed | _deny(Key.HEAP)) & ~own


def compartment_rights(key: int) -> int:
    others = sum(_deny(other) for other in COMPARTMENT_KEYS if other != key)
    return CORE_RIGHTS | _deny(Key.CORE) | others


# No rights deny access to this key, so the bit marks a rights word that is not itself for PKRS.
IS_TENANT = _deny(Key.SHARED, ACCESS_DISABLE)
TENANT_SHIFT = 16


def tenant_keys() -> Iterator[int]:
    """A tenant has no key of its own. Each is known by one of these numbers in place of one."""
    return (key for key in count(KEY_COUNT) if OPENERS.isdisjoint(key.to_bytes(2, "little")))


def tenant_word(key: int) -> int:
    return CORE_RIGHTS | _deny(Key.CORE) | IS_TENANT | key << TENANT_SHIFT
