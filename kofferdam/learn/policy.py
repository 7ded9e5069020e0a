"""Put together the text of a learned policy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kofferdam.inputs.tree import ModuleTree, TreeIndex
from kofferdam.learn.audit import Training
from kofferdam.learn.calls import Calls, choose_calls, power_of
from kofferdam.learn.checks import Adviser, Evidence, Suggestion
from kofferdam.learn.flags import Flag, doubtful_flags, gap_flags, violation_flags
from kofferdam.learn.strict import StrictLearner
from kofferdam.learn.views import view_flags, view_paragraphs, view_summary
from kofferdam.pipeline import stages
from kofferdam.sgt.keys import Level
from kofferdam.sgt.policy import toml, writer
from kofferdam.sgt.policy.parse import AUTO, FORMAT, Group, Policy
from kofferdam.sgt.policy.values import Pattern
from kofferdam.sgt.resolve.functions import Finder
from kofferdam.sgt.resolve.grants import compartment_named
from kofferdam.sgt.resolve.readings import locate
from kofferdam.sgt.rules import Response
from kofferdam.sgt.table import Compartment, Sgt
from kofferdam.support.errors import counted

MAX_SUGGESTIONS = 5
MAX_FLAGS = 20

Paragraph = list[str]


class Learned(NamedTuple):
    text: str
    flags: list[str]
    summary: list[str]


def _texts(patterns: Sequence[Pattern]) -> list[str]:
    return [pattern.text for pattern in patterns]


def kept_tables(policy_text: str) -> Iterator[list[str]]:
    """The tables that a learned policy copies from the bundle's, each below its comments."""
    document, lines = toml.load(policy_text).value, policy_text.split("\n")
    assert isinstance(document, dict)
    for name in ("check", "block", "grant", "outside", "seal"):
        if found := document.get(name):
            several = isinstance(found.value, list)
            for node in found.value if several else [found]:
                keys = {key: item.value for key, item in node.value.items()}
                yield [
                    *writer.remarks(lines, node),
                    *writer.table(f"[[{name}]]" if several else f"[{name}]", keys),
                ]


def _deny_calls(kept: Sequence[Pattern], calls: Calls | None) -> Iterator[str]:
    groups = {"From the bundle's policy": _texts(kept), **(calls.denied if calls else {})}
    if any(groups.values()):
        yield "deny_calls = ["
        for reason, patterns in groups.items():
            if patterns:
                yield from (*writer.comment(reason, writer.INDENT), *writer.rows(patterns))
        yield "]"


def _power_flags(compartment: str, calls: Calls) -> Iterator[Flag]:
    for name in calls.powerful:
        if name in calls.made:
            yield Flag(
                f"{compartment} called {name}, which can {power_of(name)}. "
                "This was not added to deny_calls; add it unless it is needed."
            )
        else:
            yield Flag(
                f"{compartment} never called {name}, which can {power_of(name)}, "
                "but it is not safe to refuse it, or it is needed to load or unload."
            )


def _flag_paragraphs(flags: Sequence[Flag]) -> Iterator[Paragraph]:
    for message, remedy in flags[:MAX_FLAGS]:
        yield [*writer.comment(f"FLAG: {message}"), *writer.disabled(remedy)]
    if len(flags) > MAX_FLAGS:
        yield writer.comment(
            f"FLAG: `kofferdam learn` printed {len(flags) - MAX_FLAGS} more flags."
        )


def _check_paragraph(suggestion: Suggestion) -> Paragraph:
    lines = writer.table("[[check]]", suggestion.keys)
    if suggestion.is_safe:
        return [*writer.comment(f"Learned: {suggestion.reason}"), *lines]
    label = "FLAG" if suggestion.evidence is Evidence.UNCHECKED_INDEX else "Suggestion"
    return [*writer.comment(f"{label}: {suggestion.reason}"), *writer.disabled(lines)]


@dataclass(frozen=True)
class Learner:
    job: stages.Job
    sgt: Sgt
    tree: ModuleTree
    # The policy of the bundle that was audited.
    policy: Policy
    training: Training
    tight: bool

    def _group(self, compartment: Compartment) -> Group:
        groups = (group for group in self.policy.groups if group.name == compartment.name)
        return next(groups, Group(compartment.name, ()))

    def _calls(self, compartment: Compartment) -> Calls | None:
        if (
            self.training.active.isdisjoint(compartment.modules)
            or self._group(compartment).functions
        ):
            return None
        modules = [module for module in self.sgt.modules if module.compartment == compartment]
        denied = _texts(self._group(compartment).deny_calls)
        return choose_calls(self.job.providers, modules, self.training, denied, self.tight)

    def _files(self, compartment: Compartment) -> list[str]:
        return [module.name for module in self.sgt.files if module.name in compartment.modules]

    def _modules(self, compartment: Compartment) -> list[str]:
        """The `modules` list. Globs are kept, since they may match more in another release."""
        patterns = _texts(self._group(compartment).modules)
        matched = {name for pattern in patterns for name in self.tree.match(pattern)}
        return patterns + [name for name in self._files(compartment) if name not in matched]

    def _strict(self, compartment: Compartment) -> StrictLearner:
        kernel = self.job.image.kernel
        return StrictLearner(kernel, self.sgt, self.training, compartment, self.tight)

    def _strict_keys(self, compartment: Compartment, group: Group) -> Iterator[str]:
        yield from writer.pair("level", "strict")
        if group.level is Level.HIDDEN:
            yield from writer.pair("private_memory", "hidden")
        learner = self._strict(compartment)
        for key, kept, learned in (
            ("shared", group.shared, learner.shared()),
            ("unvetted_calls", group.unvetted_calls, learner.unvetted()),
            ("checked_stores", group.checked_stores, learner.checked()),
        ):
            if names := list(dict.fromkeys((*_texts(kept), *learned))):
                yield from writer.pair(key, names)
        sharers = learner.shared_with()
        for other, kept in group.shared_with:
            name = compartment_named(self.sgt, other.text) or other.text
            sharers[name] = [*_texts(kept), *sharers.get(name, ())]
        for name, patterns in sharers.items():
            if patterns:
                yield from writer.pair(("shared_with", name), [*dict.fromkeys(patterns)])

    def _compartment(self, compartment: Compartment, calls: Calls | None) -> Iterator[str]:
        group = self._group(compartment)
        yield f"[{writer.key('compartment', compartment.name)}]"
        for name in self._files(compartment):
            if not self.tree.paths[name].is_relative_to(self.tree.folder):
                yield from writer.comment(f"{name} is from elsewhere; give its file to --isolate.")
        for key, names in (
            ("modules", self._modules(compartment)),
            ("functions", _texts(group.functions)),
            ("objects", _texts(group.objects)),
        ):
            yield from writer.pair(key, names) if names else ()
        if group.level:
            yield from self._strict_keys(compartment, group)
        if group.on_violation is not Response.KILL:
            yield from writer.pair("on_violation", group.on_violation.name.lower())
        if group.enforcement != AUTO:
            yield from writer.pair("enforcement", group.enforcement)
        if not group.private_heap:
            yield from writer.pair("heap", "general")
        if group.refuses_doubtful is not None and not group.level:
            yield from writer.pair(
                "doubtful_writes", "refuse" if group.refuses_doubtful else "report"
            )
        if group.writable_by:
            yield from writer.pair("writable_by", _texts(group.writable_by))
        if group.can_call is not None:
            yield from writer.pair("can_call", _texts(group.can_call))
        elif calls:
            yield from writer.pair("can_call", calls.reach)
        yield from _deny_calls(group.deny_calls, calls)
        if calls:
            yield from writer.comment(self._coverage(compartment, calls))

    def _coverage(self, compartment: Compartment, calls: Calls) -> str:
        entries = sum(len(self.training.members[name].entries) for name in compartment.modules)
        ran = sum(module in compartment.modules for module, _ in self.training.entry_records)
        more = f" (--tight would deny {calls.refusable})" if calls.refusable else ""
        return (
            f"Entries that ran: {ran} of {entries}. Imports called: {len(calls.made)}. "
            f"Never called, but allowed: {len(calls.spared)}{more}."
        )

    def _suggestions(self) -> list[Suggestion]:
        kernel, finder = self.job.image.kernel, Finder(self.job.image.kernel, TreeIndex(self.tree))
        checked = set()
        for check in self.policy.checks:
            for function in map(finder.find, check.functions):
                reading = locate(function, check).reading
                checked.add((function.label, None if reading.offsets else reading.position))
        found: list[Suggestion] = []
        for module in self.sgt.files:
            records = [
                (f, v) for (m, f), v in self.training.entry_records.items() if m == module.name
            ]
            adviser = Adviser(kernel, finder, module.lifted.module) if records else None
            for entry, record in records:
                found += adviser.suggest(entry, record) if adviser else ()
        fresh = (s for s in found if (s.function, s.position) not in checked)
        return sorted(fresh, key=lambda s: (s.evidence, s.function, s.position))

    def learn(self) -> Learned:
        calls = {compartment: self._calls(compartment) for compartment in self.sgt.compartments}
        flags = [*gap_flags(self.training), *violation_flags(self.training)]
        flags += view_flags(self.policy.views, self.training)
        summary = list(view_summary(self.policy.views, self.training))
        for compartment, found in calls.items():
            if found:
                flags += _power_flags(compartment.name, found)
                denied = counted(sum(map(len, found.denied.values())), "call")
                summary.append(f"Compartment {compartment.name}: {denied} newly denied")
        grants = []
        for compartment in (compartment for compartment in calls if compartment.level):
            tables, grant_flags = self._strict(compartment).grants()
            grants += tables
            flags += (*grant_flags, *self._strict(compartment).sharing_flags())
            summary.append(f"Compartment {compartment.name}: {counted(len(tables), 'grant')}")
        flags += doubtful_flags(self.training)
        suggestions = self._suggestions()
        indexes = [s for s in suggestions if s.evidence is Evidence.UNCHECKED_INDEX]
        # Safe checks take their places first, however many unchecked indexes there are.
        safe = [s for s in suggestions if s.is_safe][:MAX_SUGGESTIONS]
        others = [s for s in suggestions if not s.is_safe][: max(MAX_SUGGESTIONS - len(safe), 1)]
        shown = [s for s in suggestions if s in safe or s in others]
        summary.append(f"Checks: {len(safe)} added, {len(others)} suggested in comments")
        unshown = [Flag(s.reason) for s in indexes if s not in shown]
        heading = (
            f"Learned by `kofferdam learn` from an audit on {self.job.image.build.release}. "
            "Read each FLAG before you enforce it. Denied calls are globs, so that a kernel "
            "without one gives only a warning."
        )
        refuses = writer.pair("doubtful_writes", "refuse") if self.policy.refuses_doubtful else ()
        paragraphs = [
            [*writer.comment(heading), *writer.pair("format", FORMAT), *refuses],
            *_flag_paragraphs(flags + unshown),
            *(list(self._compartment(*item)) for item in calls.items()),
            *kept_tables(self.policy.text),
            *grants,
            *map(_check_paragraph, shown),
            *view_paragraphs(self.policy.views, self.training, tight=self.tight),
        ]
        return Learned(
            "\n\n".join(map("\n".join, paragraphs)) + "\n",
            [*(flag.message for flag in flags), *(s.reason for s in indexes)],
            summary,
        )
