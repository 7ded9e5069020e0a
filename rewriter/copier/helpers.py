"""The kernel's functions that write where their caller points, and how much each writes."""

from __future__ import annotations

import re
from typing import NamedTuple

from iced_x86 import Register

from kofferdam.rewriter.abi import HELPER_FIELDS, Extent, Failure
from kofferdam.rewriter.copier.probes import PAGE_SIZE, Probe, number_of, range_probe

RDI, RSI, RDX, RCX, R8 = Register.RDI, Register.RSI, Register.RDX, Register.RCX, Register.R8


class Helper(NamedTuple):
    buffer: int
    extent: Extent
    # What the caller gets if the call is refused.
    failure: Failure
    # The register with the count of elements, and the bytes in one.
    counter: int = Register.RAX
    size: int = 1

    @property
    def probe(self) -> Probe:
        if self.extent in (Extent.COUNT, Extent.NARROW_COUNT):
            return range_probe(self.buffer, self.counter, self.size)
        return Probe(self.buffer, displacement=PAGE_SIZE - 1 if self.extent is Extent.PAGE else 0)

    @property
    def description(self) -> int:
        """The number by which the copy describes the call to the monitor."""
        values = {
            "BUFFER": number_of(self.buffer),
            "COUNT": number_of(self.counter),
            "SHIFT": self.size.bit_length() - 1,
            "EXTENT": self.extent,
            "FAILURE": self.failure,
        }
        return sum(value << HELPER_FIELDS[name] for name, value in values.items())


# A size that is only an upper bound is often larger than the buffer, so it cannot be checked.
HELPERS = {
    r"_*mem(cpy|move|set|cpy_fromio|cpy_toio|set_io|cpy_flushcache)|strncpy": Helper(
        RDI, Extent.COUNT, Failure.BUFFER, RDX
    ),
    **{
        f"memset{8 * size}": Helper(RDI, Extent.COUNT, Failure.BUFFER, RDX, size)
        for size in (2, 4, 8)
    },
    "memcpy_and_pad|memzero_explicit": Helper(RDI, Extent.COUNT, Failure.ZERO, RSI),
    "strscpy_pad|copy_from_(kernel|user)_nofault|hex2bin": Helper(
        RDI, Extent.COUNT, Failure.EFAULT, RDX
    ),
    "bin2hex": Helper(RDI, Extent.COUNT, Failure.BUFFER, RDX, 2),
    "_copy_from_user": Helper(RDI, Extent.COUNT, Failure.COUNT, RDX),
    r"copy_user_(generic_\w+|enhanced_fast_string)|__copy_user_nocache|copy_mc_to_kernel": Helper(
        RDI, Extent.NARROW_COUNT, Failure.COUNT, RDX
    ),
    "rep_(movs|stos)_alternative": Helper(RDI, Extent.COUNT, Failure.COUNT, RCX),
    "csum_partial_copy_nocheck": Helper(RSI, Extent.NARROW_COUNT, Failure.ZERO, RDX),
    "skb_copy_bits": Helper(RDX, Extent.NARROW_COUNT, Failure.EFAULT, RCX),
    "nla_memcpy": Helper(RDI, Extent.NARROW_COUNT, Failure.ZERO, RDX),
    "clear_page_(orig|rep|erms)|copy_page": Helper(RDI, Extent.PAGE, Failure.ZERO),
    "v?sc?nprintf|sort(_r)?": Helper(RDI, Extent.BYTE_IF_COUNT, Failure.ZERO, RSI),
    "(sized_)?strscpy|strncpy_from_user|nla_strscpy": Helper(
        RDI, Extent.BYTE_IF_COUNT, Failure.EFAULT, RDX
    ),
    "strl(cpy|cat)": Helper(RDI, Extent.BYTE_IF_COUNT, Failure.ZERO, RDX),
    "hex_dump_to_buffer": Helper(R8, Extent.BYTE_IF_COUNT, Failure.ZERO, Register.R9),
    "match_strlcpy": Helper(RDI, Extent.BYTE_IF_COUNT, Failure.ZERO, RDX),
    "str(cpy|n?cat)": Helper(RDI, Extent.BYTE, Failure.BUFFER),
    "v?sprintf|sysfs_emit(_at)?": Helper(RDI, Extent.BYTE, Failure.ZERO),
    "kstrto(u?ll|u?int|[su](8|16))": Helper(RDX, Extent.BYTE, Failure.EFAULT),
    "kstrtobool": Helper(RSI, Extent.BYTE, Failure.EFAULT),
}
_ANY = re.compile("|".join(HELPERS))


def called_through(register: str) -> Helper:
    return Helper(getattr(Register, register.upper()), Extent.INDIRECT, Failure.ZERO)


def helper_named(name: str) -> Helper | None:
    if not _ANY.fullmatch(name):
        return None
    return next(helper for names, helper in HELPERS.items() if re.fullmatch(names, name))
