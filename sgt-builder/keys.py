"""The sixteen protection keys, and the PKRS value for each kind of code."""

from __future__ import annotations

from enum import IntEnum

KEY_COUNT = 16
ACCESS_DISABLE, WRITE_DISABLE = 1, 2


class Key(IntEnum):
    HEAP = 0
    CODE = 1
    MONITOR = 2
    CORE = 3
    # Reserved for credentials and security state; no page has it.
    SEALED = 4
    # What every compartment must be able to write, such as the boot CPU's idle stack.
    SHARED = 5


COMPARTMENT_KEYS = range(len(Key), KEY_COUNT)


def _deny(key: int, bits: int = WRITE_DISABLE) -> int:
    return bits << 2 * key


# None of these is 0, which in the rights word means that protection is off.
MONITOR_RIGHTS = _deny(Key.CODE) | _deny(Key.SEALED)
READER_RIGHTS = MONITOR_RIGHTS | _deny(Key.MONITOR)
CORE_RIGHTS = READER_RIGHTS | _deny(Key.CODE, ACCESS_DISABLE)


def compartment_rights(key: int) -> int:
    others = sum(_deny(other) for other in COMPARTMENT_KEYS if other != key)
    return CORE_RIGHTS | _deny(Key.CORE) | others
