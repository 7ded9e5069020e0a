"""Say what looked dangerous in an audit, and what the audit may have missed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from kofferdam.learn.audit import Training, Violation
from kofferdam.sgt.policy import writer
from kofferdam.sgt.rules import CORE, NAMED_MEMORY
from kofferdam.support.errors import counted

# The kernel prints an address as symbol+offset/size, followed by any module in brackets.
OFFSET = re.compile(r"\+0x[0-9a-f]+(/0x[0-9a-f]+)?")
# Strict-level violations with these targets are observations too, so the policy grants them.
LEARNED = re.compile("|".join(("(heap|static|private|shared|per-cpu):.*", *NAMED_MEMORY)))
RULE_HITS = {
    "argument": "failed a check",
    "return": "failed a check of its result",
    "unreadable": "had a pointer that a check could not read",
    "block": "was called in spite of a block",
}
VIEW_HITS = {
    "unreachable": "entered the unreachable function",
    "stray_call": "made a call that the kernel's call graph does not have, to",
    "stray_return": "was sent by a changed return address to",
}


class Flag(NamedTuple):
    message: str
    # Policy lines that would allow or prevent the flagged access. They are written commented out.
    remedy: tuple[str, ...] = ()


def _symbol(address: str) -> str:
    return "an address with no symbol" if address.startswith("0x") else OFFSET.sub("", address)


def _modules(training: Training, *compartments: str) -> list[str]:
    return sorted(name for name, m in training.members.items() if m.compartment in compartments)


def _describe(training: Training, violation: Violation) -> str:
    _, access, target, owner, _, _ = violation
    own = _modules(training, violation.compartment)
    if access == "write" and owner == "sealed" and not _modules(training, owner):
        return f"wrote to {target}, which is sealed"
    if access == "write":
        return (
            f"wrote to {target}, which belongs to {'the ' * (not _modules(training, owner))}{owner}"
        )
    if access == "read":
        return f"read code, at {target}"
    if access == "instruction":
        return f"made privileged use of {target}"
    if any(target in training.members[module].calls for module in own):
        return f"called {target}, which the bundle's policy denies"
    return f"called {target} through a pointer, and that is no entry that it may use"


def _flag(training: Training, violation: Violation, count: int) -> Flag:
    compartment, access, target, owner, caller, line = violation
    times = f"from {caller}, {counted(count, 'time')}"
    if access in RULE_HITS:
        return Flag(
            f"{target} {RULE_HITS[access]} (line {line} of the bundle's policy; {times}). "
            "The rule is kept, so enforce mode will refuse such calls."
        )
    if access in VIEW_HITS:
        return Flag(
            f"a confined program {VIEW_HITS[access]} {target} ({times}). "
            "What it entered is in its views now; find out why it did."
        )
    if access == "entry":
        return Flag(f"{compartment} was in quarantine, and {target} was refused ({times}).")
    message = (
        f"{compartment} {_describe(training, violation)} ({times}). Enforce mode will stop this."
    )
    if access == "write" and _modules(training, owner) and owner != compartment:
        return Flag(
            f"{message} If it is meant, merge the two: remove [compartment.{owner}], "
            f"and give [compartment.{compartment}] this line.",
            tuple(writer.pair("modules", _modules(training, compartment, owner))),
        )
    return Flag(message)


def violation_flags(training: Training) -> list[Flag]:
    totals: Counter[Violation] = Counter()
    for seen, count in training.violations.items():
        is_strict = seen.owner == CORE or seen.target.startswith(("private:", "shared:"))
        if seen.access == "pointer" or (is_strict and LEARNED.fullmatch(seen.target)):
            continue
        totals[seen._replace(target=_symbol(seen.target), caller=_symbol(seen.caller))] += count
    return [_flag(training, violation, count) for violation, count in sorted(totals.items())]


def doubtful_flags(training: Training) -> list[Flag]:
    accesses = {
        seen._replace(target=_symbol(seen.target), caller=_symbol(seen.caller))
        for seen in training.doubtful
    }
    return [
        Flag(
            f"{seen.compartment} made a doubtful {seen.access} of {seen.target} (from "
            f'{seen.caller}). Enforce mode allows it, unless doubtful_writes = "refuse".'
        )
        for seen in sorted(accesses)
    ]


def gap_flags(training: Training) -> Iterator[Flag]:
    if training.cut_off:
        yield Flag(
            "the events end in the middle of a line, so calls that were made may be missing, "
            "and be denied here. Save them again."
        )
    if training.profile_is_full:
        yield Flag("the monitor had no room for all that the programs did; audit fewer at a time.")
    if training.unobserved:
        yield Flag(
            f"the monitor had no room for {counted(training.unobserved, 'observation')}, so "
            "this policy may refuse what the audit let through. Audit it, and learn again."
        )
    if training.dropped:
        yield Flag(
            f"the monitor dropped {counted(training.dropped, 'event')}, "
            "so there may have been violations that are not listed here."
        )
    if idle := sorted(training.members.keys() - training.active):
        yield Flag(f"never ran, so nothing was learned about: {', '.join(idle)}.")
