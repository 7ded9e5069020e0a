"""Resolve each compartment's policy: what it may call, and the response to a violation."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from kofferdam.lifter.module import canonical
from kofferdam.lifter.modules.crossings import Route
from kofferdam.lifter.modules.failures import failing_entries
from kofferdam.lifter.modules.imports import Providers
from kofferdam.sgt.policy.parse import Group, Policy
from kofferdam.sgt.policy.toml import wrong
from kofferdam.sgt.policy.values import Pattern, is_glob, matches, spelling, suggestion
from kofferdam.sgt.resolve.functions import ModuleIndex
from kofferdam.sgt.resolve.refusal import (
    gate_refusal,
    is_void,
    never_null,
    why_vital,
)
from kofferdam.sgt.rules import CORE, MAX_CALLABLE, MAX_NAMED_WRITERS, CompartmentPolicy, Response
from kofferdam.sgt.table import Sgt
from kofferdam.support.errors import InputError, some


class ResolvedCompartments(NamedTuple):
    compartments: Mapping[str, CompartmentPolicy]
    warnings: tuple[str, ...]
    # Lines for the user about each compartment.
    report: Mapping[str, tuple[str, ...]]


class _Names:
    """All that a name in a call rule can mean."""

    def __init__(
        self, providers: Providers, sgt: Sgt, policy: Policy, index: ModuleIndex | None
    ) -> None:
        self.providers, self.sgt, self.index = providers, sgt, index
        self.compartment_of = {module.name: module.compartment.name for module in sgt.modules}
        self.present = {CORE, *self.compartment_of.values()}
        self.compartments = self.present | {group.name for group in policy.groups}

    @cached_property
    def functions(self) -> set[str]:
        kernel = self.providers.kernel
        found = {s.name for s in kernel.symbols if s.address in kernel.text}
        found.update(gate.name for m in self.sgt.modules for gate in m.exits)
        return found.union(self.index.functions() if self.index else ())

    def compartment(self, text: str) -> str | None:
        if text in self.compartments:
            return text
        folded = canonical(text).lower()
        alike = [name for name in self.compartments if canonical(name).lower() == folded]
        return alike[0] if len(alike) == 1 else None

    def owning_compartment(self, function: str) -> str:
        provider = self.providers.module_of(function)
        return self.compartment_of.get(provider.name, CORE) if provider else CORE

    def addresses(self, function: str) -> set[int]:
        """A function's offsets from _stext. A name that static functions share means them all."""
        kernel = self.providers.kernel
        exported = self.providers.core_function(function)
        found = (exported,) if exported else kernel.addresses(function)
        return {address - kernel.text.start for address in found if address in kernel.text}

    def unknown(self, pattern: Pattern, key: str, called: Collection[str]) -> InputError:
        text, line = pattern
        module = spelling(
            canonical(text), self.index.names() if self.index else self.compartment_of
        )
        if key == "deny_calls" and (module or self.compartment(text)):
            return wrong(line, f"deny_calls takes functions, not {text}; leave it out of can_call")
        if module:
            owner = self.compartment_of.get(module, CORE)
            return wrong(line, f"{text} is a module, not a compartment; write {owner}")
        if text in self.providers.kernel.exports or self.providers.module_of(text):
            return wrong(line, f"{text} is a variable, not a function; remove it from {key}")
        near = [*called, *sorted(self.compartments)] if key == "can_call" else called
        kinds = "compartment or function" if key == "can_call" else "function"
        way_out = suggestion(text, near) or suggestion(text, sorted(self.functions))
        glob = f'; if only some kernels have it, write "{text}*"'
        return wrong(line, f"no {kinds} {text}{way_out or glob}")


class _Resolver:
    """Resolves the policy of one compartment."""

    def __init__(self, known: _Names, group: Group) -> None:
        self.known, self.group, self.providers = known, group, known.providers
        self.modules = [m for m in known.sgt.modules if m.compartment.name == group.name]
        gates = (gate for module in self.modules for gate in module.exits)
        self.called = sorted({gate.name for gate in gates if gate.route is Route.DIRECT})
        self.warnings: list[str] = []
        self.report: list[str] = []
        self.reach: set[str] = {group.name}
        self.callable: set[int] = set()
        # Calls that a rule covers, but that cannot be refused.
        self.spared: set[str] = set()

    def _warn(self, line: int, text: str) -> None:
        self.warnings.append(f"line {line} of the policy: {text}")

    def _functions(self, pattern: Pattern, key: str) -> set[str]:
        text, line = pattern
        if not is_glob(text):
            name = spelling(text, self.known.functions) or spelling(text, self.called)
            if name is None:
                raise self.known.unknown(pattern, key, self.called)
            return {name}
        found = matches(text, self.called)
        if not found:
            self._warn(line, f"{text} matches nothing that compartment {self.group.name} calls")
        return found

    def _refusable(self, names: Iterable[str]) -> set[str]:
        covered = set(names)
        vital = {name for name in covered if why_vital(self.providers, name)}
        self.spared |= vital
        return covered - vital

    def _warn_of_results(self, line: int, names: Collection[str]) -> None:
        if void := [name for name in names if is_void(self.providers, name)]:
            self._warn(
                line,
                f"these return nothing, so {self.group.name} will go on as if a refused call "
                f"had been made: {some(sorted(void))}",
            )
        if sure := [name for name in names if never_null(self.providers, name)]:
            self._warn(
                line,
                f"these seem never to fail, so {self.group.name} may follow the NULL that a "
                f"refused call returns: {some(sorted(sure))}",
            )

    def _not_listed(self, patterns: tuple[Pattern, ...]) -> set[str]:
        listed: set[str] = set()
        for pattern in patterns:
            if compartment := self.known.compartment(pattern.text):
                if compartment not in self.known.present:
                    self._warn(pattern.line, f"compartment {compartment} has no module")
                self.reach |= {compartment} & self.known.present
                continue
            for name in sorted(self._functions(pattern, "can_call")):
                listed.add(name)
                addresses = self.known.addresses(name)
                self.callable |= addresses
                if name not in self.called:
                    effect = "only calls through a pointer" if addresses else "nothing"
                    absent = f"compartment {self.group.name} has no direct call of {name}"
                    self._warn(pattern.line, f"{absent}, so this allows {effect}")
        others = (
            name for name in self.called if self.known.owning_compartment(name) not in self.reach
        )
        refused = self._refusable(name for name in others if name not in listed)
        self._warn_of_results((patterns or self.group.modules)[0].line, refused)
        return refused

    def _named(self, pattern: Pattern) -> set[str]:
        names = self._functions(pattern, "deny_calls")
        if not is_glob(pattern.text):
            (name,) = names
            if reason := self._why_never_denied(name):
                cause = f"{name} cannot be denied, since it {reason}"
                raise wrong(pattern.line, f"{cause}; remove it from deny_calls")
            if name not in self.called:
                absent = f"compartment {self.group.name} has no direct call of {name}"
                self._warn(pattern.line, f"{absent}, so this denies nothing")
        refused = self._refusable(names.intersection(self.called))
        self._warn_of_results(pattern.line, refused)
        return refused

    def _why_never_denied(self, name: str) -> str | None:
        for gate in (gate for module in self.modules for gate in module.exits):
            if gate.name == name and gate.route is not Route.DIRECT:
                return "is a call that the kernel patches itself"
        return why_vital(self.providers, name)

    def _denied(self) -> Iterator[tuple[str, int, int]]:
        can_call = self.group.can_call
        refused = set() if can_call is None else self._not_listed(can_call)
        for pattern in self.group.deny_calls:
            refused |= self._named(pattern)
        for name in refused:
            self.callable -= self.known.addresses(name)
        if can_call is not None or self.group.deny_calls:
            count = f"{len(refused)} of the {len(self.called)} functions that it calls"
            self.report.append(f"denied: {count}{': ' if refused else ''}{some(sorted(refused))}")
        if self.spared:
            self.report.append(
                f"left allowed, since it is not safe to skip them: {len(self.spared)} "
                f"({some(sorted(self.spared))})"
            )
        for module in self.modules:
            for number, gate in enumerate(module.exits):
                if gate.route is Route.DIRECT and gate.name in refused:
                    yield module.name, number, gate_refusal(self.providers, module, gate)

    def _failing(self) -> frozenset[tuple[str, int]]:
        failing = frozenset(
            (module.name, number)
            for module in self.modules
            for number in failing_entries(self.providers, module.lifted)
        )
        total = sum(len(module.entries) for module in self.modules)
        self.report.append(
            f"a quarantine makes {len(failing)} of its {total} entries fail; the rest still run"
        )
        if not failing:
            self._warn(
                self.group.modules[0].line,
                f"no entry of compartment {self.group.name} can report an error, "
                "so a quarantine will stop none",
            )
        return failing

    def _writers(self) -> frozenset[str]:
        writers = set()
        for text, line in self.group.writable_by:
            name = self.known.compartment(text)
            if name is None:
                owner = self.known.compartment_of.get(canonical(text))
                way_out = (
                    f"; write {owner}"
                    if owner
                    else suggestion(text, sorted(self.known.compartments))
                )
                raise wrong(line, f"no compartment {text}{way_out}")
            if name in (CORE, self.group.name):
                self._warn(line, f"{name} may write compartment {self.group.name} anyway")
            elif name not in self.known.present:
                self._warn(line, f"compartment {name} has no module")
            else:
                writers.add(name)
        if len(writers) > MAX_NAMED_WRITERS:
            line = self.group.writable_by[0].line
            raise wrong(line, f"writable_by takes {MAX_NAMED_WRITERS} compartments; group some")
        if writers:
            self.report.append(f"may be written by: {some(sorted(writers))}")
        return frozenset(writers)

    def resolve(self) -> CompartmentPolicy:
        response = self.group.on_violation
        self.report.append(f"on a violation: {response.name.lower()}")
        if not self.group.private_heap:
            self.report.append("allocates from the general heap")
        resolved = CompartmentPolicy(
            response,
            failing=self._failing() if response is Response.QUARANTINE else frozenset(),
            denied=frozenset(self._denied()),
            writers=self._writers(),
            private_heap=self.group.private_heap,
        )
        if self.group.can_call is None:
            return resolved
        by_pointer = frozenset(() if CORE in self.reach else self.callable)
        also = f", and {len(by_pointer)} functions of the core" if by_pointer else ""
        self.report.append(f"may call through a pointer: {', '.join(sorted(self.reach))}{also}")
        return resolved._replace(reach=frozenset(self.reach), callable=by_pointer)


def resolve_compartments(
    providers: Providers, sgt: Sgt, policy: Policy, index: ModuleIndex | None = None
) -> ResolvedCompartments:
    """Resolve every compartment. With `index`, a rule may name functions of modules outside."""
    known = _Names(providers, sgt, policy, index)
    policies, report = {}, {}
    warnings: list[str] = []
    room = MAX_CALLABLE
    for group in policy.groups:
        resolver = _Resolver(known, group)
        # A compartment with no module is resolved too, so that its typos are found.
        found = resolver.resolve()
        if not resolver.modules:
            continue
        policies[group.name], report[group.name] = found, tuple(resolver.report)
        warnings += resolver.warnings
        room -= len(found.callable)
        if room < 0 and group.can_call:
            cause = f"can_call lists more than {MAX_CALLABLE} functions of vmlinux in all"
            raise wrong(group.can_call[0].line, f'{cause}; allow "{CORE}" instead')
    return ResolvedCompartments(policies, tuple(dict.fromkeys(warnings)), report)
