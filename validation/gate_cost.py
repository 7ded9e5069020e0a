"""Count the instructions on a gate's switching path, in a rewritten module's bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kofferdam.rewriter.verify import MAIN_GATES, RETURN_THUNK
from kofferdam.rewriter.verify_listing import Address, Line, Listing

SWITCHING_GATES = ("__kofferdam_entry_", "__kofferdam_switch_")


def _path(lines: dict[Address, Line], at: Address) -> Iterator[Line]:
    """Follow calls and jumps among the gates. Every conditional branch is to a slower path."""
    while True:
        line = lines[at]
        yield line
        at = Address(at.base, at.offset + line.size)
        inside = line.branch is not None and line.branch.base == MAIN_GATES
        if line.mnemonic == "ret" or (line.branch and line.branch.base == RETURN_THUNK):
            return
        if line.branch and inside and line.mnemonic == "jmp":
            at = line.branch
        elif line.branch and inside and line.mnemonic == "call":
            yield from _path(lines, line.branch)


class Cost(NamedTuple):
    there: int
    back: int
    # Of those on the way there, the pushes that copy stack arguments.
    copies: int


def switching_costs(image: bytes) -> Iterator[Cost]:
    """The instructions of each gate that always switches."""
    listing = Listing(image)
    lines = {line.at: line for line in listing.lines}
    for start, name in listing.names.items():
        if start.base == MAIN_GATES and name.startswith(SWITCHING_GATES):
            path = list(_path(lines, start))
            there = 1 + next(
                number
                for number, line in enumerate(path)
                if line.mnemonic == "call" and line.branch and line.branch.base != MAIN_GATES
            )
            copies = sum(line.mnemonic == "push" and "rsp" in line.operands for line in path)
            yield Cost(there, len(path) - there, copies)
