"""Check the jumps from the original to its copy: each is safe to write, and none can be avoided."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from kofferdam.rewriter.verify.links import Redirect
from kofferdam.rewriter.verify.listing import Address
from kofferdam.rewriter.verify.needs import exit_of, store_need
from kofferdam.rewriter.verify.program import (
    DESTINATION,
    EXCEPTIONS,
    FTRACE_SITES,
    JUMP_LABELS,
    LOCK_PREFIXES,
    RETURN_SITES,
    STATIC_CALL_SITES,
    Point,
    Program,
    plus,
)

TRAMPOLINES = ".static_call.text"

Problem = tuple[Address, str]


def _arrivals(program: Program) -> set[Address]:
    """Where control can arrive other than from the instruction before."""
    found = set(program.listing.functions)
    for line in program.listing.lines:
        if line.branch:
            found.add(line.branch)
        if line.mnemonic == "call":
            found.add(plus(line.at, line.size))
        found.update(program.cases(line))
    for rows in program.rows.values():
        found.update(rows[t].fields[DESTINATION] for t in (EXCEPTIONS, JUMP_LABELS) if t in rows)
    return found


def check_windows(program: Program, redirects: Mapping[Address, Redirect]) -> Iterator[Problem]:
    """A task that is still in the old code must never meet part of a jump, nor the kernel one."""
    arrivals = _arrivals(program) | set(redirects)
    patched = {
        at for at, rows in program.rows.items() if rows.keys() - {RETURN_SITES, LOCK_PREFIXES}
    }
    for variant in (variant for each in program.variants.values() for variant in each):
        site, rejoin = variant.site, variant.rejoin
        patched.update(plus(site, at) for at in range(rejoin.offset - site.offset))
    for start, (_, size) in redirects.items():
        span = [plus(start, at) for at in range(size)]
        is_inside = span[-1].offset < len(program.listing.data(start.base))
        if not (start in program.lines and is_inside and arrivals.isdisjoint(span[1:])):
            yield start, "control can arrive in the middle of a redirect"
        # A breakpoint leaves the instructions after it whole, so only later patches matter to it.
        is_live = program.rows.get(start, {}).keys() & {
            FTRACE_SITES,
            JUMP_LABELS,
            STATIC_CALL_SITES,
        }
        if is_live or (size > 1 and not patched.isdisjoint(span)):
            yield start, "the kernel patches the bytes of a redirect"


def check_old_code(
    program: Program, root: Address, redirects: Collection[Address], is_checked: bool
) -> tuple[list[Address], list[Problem]]:
    """Follow the old code from a root. Returns the redirects that it meets, and any problems."""
    listing, pending, seen = program.listing, [Point(root)], {Point(root)}
    reached: list[Address] = []
    problems: list[Problem] = []
    while pending and root.base != TRAMPOLINES:
        point = pending.pop()
        line, onward = program.lines.get(point.at), program.choices(point)
        if point.at in redirects:
            reached.append(point.at)
            continue
        if line and not onward:
            if is_checked and (store_need(listing, line) or exit_of(listing, line)):
                problems.append((line.at, "the old code gets here without a check"))
                continue
            onward = program.onward(point, line)
            if line.mnemonic == "call" and line.branch and listing.is_code(line.branch):
                onward.append(Point(line.branch))
            if fault := program.row(point.runs_at, EXCEPTIONS):
                onward.append(Point(fault.fields[DESTINATION]))
            # Another function is a root of its own. A cold part is not.
            onward = [
                to
                for to in onward
                if to.at.base != TRAMPOLINES and ".cold" in listing.names.get(to.at, ".cold")
                if line.mnemonic != "nop" or to.at not in listing.functions
            ]
        pending += (to for to in onward if to not in seen)
        seen.update(onward)
    return reached, problems
