"""Count the instructions on a gate's switching path, in a rewritten module's bytes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kofferdam.rewriter.verify.listing import Address, Line, Listing
from kofferdam.rewriter.verify.module import MAIN_GATES, RETURN_THUNK

SWITCHING_GATES = ("__kofferdam_entry_", "__kofferdam_switch_")
# The gatekeeper's routines that strict gates call.
ROUTINES = ("kofferdam_enter", "kofferdam_leave", "kofferdam_depart", "kofferdam_resume")
ASK = Address("kofferdam_ask", 0)
ALLOCATE = Address("kofferdam_allocate", 0)
PATCHED = Address("kofferdam_patched", 0)

Routines = Mapping[str, list[Line]]


def _returns(line: Line) -> bool:
    return line.mnemonic == "ret" or bool(line.branch and line.branch.base == RETURN_THUNK)


def strict_routines(gatekeeper: bytes) -> Routines:
    """The instructions of each of ROUTINES, which is straight code up to its first return."""
    listing = Listing(gatekeeper)
    starts = {line.at: number for number, line in enumerate(listing.lines)}
    found = {}
    for start, name in listing.names.items():
        if name in ROUTINES:
            body = listing.lines[starts[start] :]
            found[name] = body[: 1 + next(n for n, line in enumerate(body) if _returns(line))]
    return found


def _path(lines: dict[Address, Line], at: Address, routines: Routines) -> Iterator[Line]:
    """Follow calls and jumps among the gates. Conditional branches are to slower paths."""
    while True:
        line = lines[at]
        yield line
        at = Address(at.base, at.offset + line.size)
        # A copy of stack arguments skips its call of the monitor, unless they cross a page.
        if line.mnemonic == "jae" and line.branch and lines[at].mnemonic == "lea":
            at = line.branch
        if _returns(line):
            return
        if line.branch is None or line.mnemonic not in ("call", "jmp"):
            continue
        if line.branch.base == MAIN_GATES:
            yield from _path(lines, line.branch, routines)
        else:
            yield from routines.get(line.branch.base, ())
        if line.mnemonic == "jmp":
            return


class Cost(NamedTuple):
    there: int
    back: int
    # How many of the instructions on the way there are pushes that copy stack arguments.
    copies: int
    # PKRS writes, in the direction that has more.
    writes: int
    allocates: bool


def switching_costs(image: bytes, routines: Routines | None = None) -> Iterator[Cost]:
    """The instructions of each gate that always switches, unless it always asks the monitor."""
    listing = Listing(image)
    lines = {line.at: line for line in listing.lines}
    for start, name in listing.names.items():
        if start.base == MAIN_GATES and name.startswith(SWITCHING_GATES):
            path = list(_path(lines, start, routines or {}))
            callees = (
                (n, line.branch) for n, line in enumerate(path, 1) if line.mnemonic == "call"
            )
            there, callee = next(
                (number, target)
                for number, target in callees
                if target and target.base not in (MAIN_GATES, *ROUTINES)
            )
            copies = sum(
                line.mnemonic == "push" and ("rsp" in line.operands or "rbp + " in line.operands)
                for line in path
            )
            if callee != ASK and not any(PATCHED in line.addresses for line in path):
                ways = path[:there], path[there:]
                writes = max(sum(line.mnemonic == "wrmsr" for line in way) for way in ways)
                yield Cost(there, len(path) - there, copies, writes, callee == ALLOCATE)
