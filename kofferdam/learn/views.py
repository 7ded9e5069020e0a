"""From the profile of an audit to a policy's [program.NAME] and [views]."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from kofferdam.learn.audit import Training
from kofferdam.learn.calls import power_of
from kofferdam.learn.flags import Flag
from kofferdam.sgt.policy import writer
from kofferdam.sgt.policy.views import ProgramRules, ViewRules
from kofferdam.sgt.rules import NO_USER, Response
from kofferdam.support.errors import counted

# A view's check makes an average call about a tenth slower, for every task. So at most this share
# of all calls is checked.
CHECKED_SHARE = 0.001


def busiest(calls: Mapping[str, int]) -> list[str]:
    """The functions to leave unchecked: the busiest, except for powerful ones."""
    left, found = sum(calls.values()) * (1 - CHECKED_SHARE), []
    for name, count in sorted(calls.items(), key=lambda item: (-item[1], item[0])):
        found += [name] if left > 0 and not power_of(name) else []
        left -= count
    return sorted(found)


def _program(rules: ProgramRules, training: Training) -> Iterator[str]:
    """Write a [program.NAME]. Earlier entries are kept, so that one audit can add to another."""
    yield f"[{writer.key('program', rules.name)}]"
    for key, item, default in (
        ("executable", rules.executable, ""),
        ("cgroup", rules.cgroup, ""),
        ("user", rules.user, NO_USER),
        ("on_violation", rules.on_violation.name.lower(), Response.KILL.name.lower()),
    ):
        yield from writer.pair(key, item) if item != default else ()
    modules = {pattern.text for pattern in rules.modules} | training.callers[rules.name]
    yield from writer.pair("modules", sorted(modules)) if modules else ()
    reached = {call: set(names) for call, names in training.reached[rules.name].items()}
    for kept, patterns in rules.reached:
        reached.setdefault(kept.text, set()).update(pattern.text for pattern in patterns)
    for call, names in sorted(reached.items()):
        yield from writer.pair(("reached", call), sorted(names))


def view_paragraphs(rules: ViewRules, training: Training, *, tight: bool) -> Iterator[list[str]]:
    kept = [pattern.text for pattern in rules.unchecked]
    if unchecked := [] if tight else busiest(training.function_calls) or kept:
        yield [
            *writer.comment("The busiest functions of all tasks. --tight has them checked too."),
            *writer.table("[views]", {"unchecked": unchecked}),
        ]
    yield from (list(_program(program, training)) for program in rules.programs)


def view_flags(rules: ViewRules, training: Training) -> Iterator[Flag]:
    for name in (program.name for program in rules.programs):
        reached = training.reached[name]
        if not reached:
            yield Flag(f"the program {name} never ran; check its executable, cgroup and user.")
        for call, names in sorted(reached.items()):
            if "commit_creds" in names:
                yield Flag(f"the program {name} changed credentials in {call}, and still may.")


def view_summary(rules: ViewRules, training: Training) -> Iterator[str]:
    for program in rules.programs:
        yield f"Program {program.name}: {counted(len(training.reached[program.name]), 'view')}"
