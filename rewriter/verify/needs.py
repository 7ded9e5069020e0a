"""Which instructions of the original need a check, and which test is enough for each."""

from __future__ import annotations

from kofferdam.rewriter.verify.effects import WHOLE, store_of
from kofferdam.rewriter.verify.links import as_in_copy
from kofferdam.rewriter.verify.listing import NUMBER, Address, Line, Listing
from kofferdam.rewriter.verify.probes import PAGE_SIZE, Fact

RETURN_THUNK, INDIRECT_THUNK = "__x86_return_thunk", "__x86_indirect_thunk_"
# The loader replaces a branch to one of these, or to a static call.
IN_PLACE = (RETURN_THUNK, "__fentry__", "BUG_func", "__SCT__")
REGISTERS = ("rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9")
BIT_STORES = ("bts", "btr", "btc")
# The extents of a helper's description.
COUNTS, PAGE, INDIRECT = (0, 1), 2, 5
# What no inline test establishes.
ONLY_THE_MONITOR = Fact("", "", "", 0, "", "", False, 0), 0


def exit_of(listing: Listing, line: Line) -> str | None:
    """The import that an instruction branches to, or the register that it branches through."""
    if line.branch is None or listing.is_code(line.branch) or line.branch.base.startswith(IN_PLACE):
        return None
    return line.branch.base.removeprefix(INDIRECT_THUNK)


def _symbol(listing: Listing, line: Line) -> Address | None:
    """What the memory operand is relocated to. A relocation can be the immediate's instead."""
    if len(line.addresses) == 1 and NUMBER.fullmatch(line.operands.rpartition(" ")[2]):
        is_last = line.at.offset + line.size - 4 in listing.fields(line.at.base)
        return None if is_last else line.addresses[0]
    return line.addresses[0] if line.addresses else None


def store_need(listing: Listing, line: Line) -> tuple[Fact, int] | None:
    """The highest byte that an instruction writes, and how many. None if it needs no check."""
    operand = store_of(line.mnemonic, line.operands)
    if operand is None:
        return None
    size, segment, base, index, scale, displacement = operand
    if size is None or segment == "fs" or any(r and WHOLE.get(r) != r for r in (base, index)):
        return ONLY_THE_MONITOR
    if line.mnemonic.startswith("rep"):
        return Fact("", "rdi", "rcx", size, "", "", True, -1), size
    last, symbol = line.operands.rpartition(" ")[2], _symbol(listing, line)
    bit = last if line.mnemonic.endswith(BIT_STORES) and last in WHOLE else ""
    if not (index or bit):
        is_own = not base and symbol and listing.has_section(symbol.base)
        if (not base) if segment else (base == "rsp" or is_own):
            return None
    name, displacement = as_in_copy(listing, symbol) if symbol else ("", displacement)
    return Fact(segment, base, index, scale, name, bit, False, displacement + size - 1), size


def helper_need(description: int) -> tuple[Fact, int]:
    buffer, count, shift, extent = (description >> at & 0xF for at in range(0, 16, 4))
    if extent == INDIRECT:
        return ONLY_THE_MONITOR
    if extent in COUNTS:
        return Fact("", REGISTERS[buffer], REGISTERS[count], 1 << shift, "", "", True, -1), 1
    size = PAGE_SIZE if extent == PAGE else 1
    return Fact("", REGISTERS[buffer], "", 1, "", "", False, size - 1), size
