"""Check that no gate reads past the top of the stack, whatever its count of argument slots.

Every stack ends at the end of a page. So a gate may read above its return address only after it
has seen that the last byte lies in the same page as its own frame. Otherwise the monitor copies.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from kofferdam.rewriter.verify.listing import NUMBER, Address, Line, Listing

SLOT = 8
COPY = "copy"
MONITOR = Address("kofferdam_copy", 0)
STACK_OPERAND = re.compile(r"\[(?P<base>r[sb]p)(?P<rest>[^\]]*)\]")
DISTANCE = re.compile(r"( [+-] (0x[0-9a-f]+|\d+))?")
# The number of instructions before the first push of a slot, and the indices of three of them.
HEAD, IF_IN_ONE_PAGE, COUNT, CALL = 14, 5, 9, 10


def _number(value: int) -> str:
    """Format a number as Capstone prints it."""
    return str(value) if value < 10 else hex(value)


def _expected(slots: int, depth: int) -> list[str]:
    """The instructions of a correct copy at this ORC depth, without their branch targets."""
    size = SLOT * slots
    # `first` is the first slot's distance from rbp, or from rsp once rax is saved.
    if depth < 0:
        base, first, source = "bp", -depth, -depth
        distances = [first + SLOT * slot for slot in reversed(range(slots))]
    else:
        base, first, source = "sp", depth + SLOT, depth + SLOT + size
        distances = [depth + size - SLOT] * slots
    return [
        *("push rax", f"mov eax, e{base}", "or eax, 0xfffff000"),
        *(f"add eax, {_number(first + size - 1)}", "pop rax", "jae"),
        *(f"lea rsp, [rsp - {_number(size)}]", "push rax"),
        *(f"lea rax, [r{base} + {_number(source)}]", f"push {_number(slots)}", "call"),
        *("lea rsp, [rsp + 8]", "pop rax", "jmp"),
        *(f"push qword ptr [r{base} + {_number(distance)}]" for distance in distances),
    ]


def _sound_copy(listing: Listing, lines: Sequence[Line]) -> int:
    """How many of these lines, from the first on, are a sound copy; 0 if they are none."""
    if len(lines) <= HEAD or lines[CALL].branch != MONITOR:
        return 0
    slots = int(lines[COUNT].operands, 0) if NUMBER.fullmatch(lines[COUNT].operands) else 0
    if not 0 < slots < len(lines) - HEAD:
        return 0
    *copy, after = lines[: HEAD + slots + 1]
    found = [line.mnemonic if line.branch else f"{line.mnemonic} {line.operands}" for line in copy]
    targets = copy[IF_IN_ONE_PAGE].branch, copy[HEAD - 1].branch
    is_sound = found == _expected(slots, listing.depth_at(copy[0].at))
    return len(copy) if is_sound and targets == (copy[HEAD].at, after.at) else 0


def without_copies(listing: Listing, body: Sequence[Line]) -> list[Line]:
    """Collapse each correct argument copy in a gate into one line: COPY and its count of slots."""
    lines, number = [], 0
    while number < len(body):
        line = body[number]
        length = _sound_copy(listing, body[number:]) if line.operands == "rax" else 0
        if length:
            size = body[number + length].at.offset - line.at.offset
            line = Line(line.at, size, COPY, str(length - HEAD))
        lines.append(line)
        number += length or 1
    return lines


def _stays_in_frame(line: Line, depth: int) -> bool:
    """Whether the instruction accesses nothing on the stack above the gate's return address."""
    operand = STACK_OPERAND.search(line.operands)
    if operand is None or line.mnemonic == "lea":
        return True
    if not DISTANCE.fullmatch(operand["rest"]) or (operand["base"] == "rbp") != (depth < 0):
        return False
    return int(operand["rest"].replace(" ", "") or "0", 0) + SLOT <= abs(depth)


def check_copies(listing: Listing, lines: Sequence[Line]) -> Iterator[tuple[Address, str]]:
    """Check all gates' `lines`, from without_copies(). Trusts ORC, which is checked elsewhere."""
    starts = {line.at for line in lines}
    sections = {start.base for start in starts}
    for line in lines:
        if not _stays_in_frame(line, listing.depth_at(line.at)):
            yield line.at, "a gate may read past the top of the stack"
        elif line.branch and line.branch.base in sections and line.branch not in starts:
            yield line.at, "a branch skips the check for the top of the stack"
