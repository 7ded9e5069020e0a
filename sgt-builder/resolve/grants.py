"""Look up what a policy opens at the strict level: grants, shared memory and unvetted calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from kofferdam.kallsyms.btf import Field
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.module import canonical
from kofferdam.sgt.policy.grants import GrantRule
from kofferdam.sgt.policy.parse import Group, Policy
from kofferdam.sgt.policy.toml import wrong
from kofferdam.sgt.policy.values import Pattern, is_glob, matches, spelling, suggestion
from kofferdam.sgt.rules import CORE, MAX_CACHE_NAME, WHOLE, Memory, Openings, Permit
from kofferdam.sgt.table import REST, ModuleGates, Routine, Sgt


class ResolvedOpenings(NamedTuple):
    openings: Openings
    warnings: tuple[str, ...]
    # By number, the functions that the policy makes the bundle treat differently.
    routines: Mapping[int, Routine]


def _runs(numbers: Iterable[int]) -> Iterator[range]:
    for _, run in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        members = [number for _, number in run]
        yield range(members[0], members[-1] + 1)


def _joined(spans: Iterable[range]) -> Iterator[range]:
    return _runs({at for span in spans for at in span})


def compartment_named(sgt: Sgt, text: str) -> str | None:
    known = {canonical(compartment.name): compartment.name for compartment in sgt.compartments}
    return known.get(spelling(canonical(text), known) or "")


class _Resolver:
    def __init__(self, kernel: Kernel, sgt: Sgt) -> None:
        self.kernel, self.sgt = kernel, sgt
        self.warnings: list[str] = []

    def _warn(self, line: int, text: str) -> None:
        self.warnings.append(f"line {line} of the policy: {text}")

    def _find(self, pattern: Pattern, known: Mapping[str, set[int]], noun: str) -> set[int]:
        text, line = pattern
        if is_glob(text):
            names = matches(text, known)
            if not names:
                self._warn(line, f"{text} matches no {noun}")
            return {number for name in names for number in known[name]}
        if (name := spelling(text, known) or spelling(canonical(text), known)) is None:
            raise wrong(line, f"{text} is no {noun}{suggestion(text, known)}")
        return known[name]

    def _writers(self, pattern: Pattern) -> set[int]:
        module, _, function = pattern.text.rpartition(":")
        strict = {gates.name for gates in self.sgt.modules if gates.strict}
        name = spelling(canonical(module), strict)
        if module and name is None:
            raise wrong(
                pattern.line, f"{module} is in no strict compartment{suggestion(module, strict)}"
            )
        known: dict[str, set[int]] = {}
        for number, (gates, routine) in enumerate(self.sgt.routines):
            if name in (None, gates.name):
                known.setdefault(routine.name, set()).add(number)
        return self._find(pattern._replace(text=function), known, "function of a strict module")

    def _field(self, whole: Field, pattern: Pattern) -> range:
        found = whole
        for part in pattern.text.split("."):
            members = dict(self.kernel.btf.members(found.type))
            if (name := spelling(part, members)) is None:
                raise wrong(pattern.line, f"the type has no {part}{suggestion(part, members)}")
            found = members[name]._replace(bit_offset=found.bit_offset + members[name].bit_offset)
        return range(found.offset, -(-(found.bit_offset + found.bit_size) // 8))

    def _structure(self, pattern: Pattern) -> Field:
        names = self.kernel.btf.structures
        text = pattern.text.removeprefix("struct ").strip()
        if (name := spelling(text, names)) is None:
            raise wrong(pattern.line, f"vmlinux has no struct {text}{suggestion(text, names)}")
        return self.kernel.field(name)

    def _variable(self, pattern: Pattern) -> tuple[Memory, range]:
        kernel = self.kernel
        data = kernel.between("_sdata", "_end")
        names = {s.name for s in kernel.symbols if s.address in data or s.address < kernel.text[0]}
        if (name := spelling(pattern.text, names)) is None:
            way_out = suggestion(pattern.text, names)
            raise wrong(pattern.line, f"vmlinux has no variable {pattern.text}{way_out}")
        address, *others = kernel.addresses(name)
        if others:
            raise wrong(pattern.line, f"vmlinux has {len(others) + 1} symbols named {name}")
        memory = Memory.VARIABLE if address in data else Memory.PER_CPU_VARIABLE
        base = kernel.text.start if address in data else 0
        return memory, range(address - base, kernel.end_of(address) - base)

    def permits(self, rule: GrantRule) -> Iterator[Permit]:
        memory, cache, size, spans = rule.memory, "", 0, [WHOLE]
        if rule.type:
            whole = self._structure(rule.type)
            size = whole.size
            spans = list(_joined(self._field(whole, f) for f in rule.fields)) or [range(size)]
        if rule.name and memory is Memory.VARIABLE:
            memory, bounds = self._variable(rule.name)
            if size > len(bounds):
                raise wrong(rule.name.line, f"{rule.name.text} is smaller than that type")
            spans = [bounds[span.start : span.stop] for span in spans]
        elif rule.name:
            cache = rule.name.text
            if is_glob(cache.removesuffix("*")) or len(cache.encode()) > MAX_CACHE_NAME:
                raise wrong(
                    rule.name.line,
                    f"a cache's name has up to {MAX_CACHE_NAME} letters, and may end in one *",
                )
        writers = {number for pattern in rule.functions for number in self._writers(pattern)}
        for run in _runs(writers):
            yield from (Permit(run, memory, cache, size, span) for span in spans)

    def shared(self, group: Group, patterns: Iterable[Pattern]) -> Iterator[int]:
        known: dict[str, set[int]] = {}
        for number, (gates, routine) in enumerate(self.sgt.routines):
            if gates.compartment.name == group.name and (routine.allocates or routine.name == REST):
                name = gates.name if routine.name == REST else routine.name
                known.setdefault(name, set()).add(number)
        for pattern in patterns:
            yield from self._find(pattern, known, f"module or allocating function of {group.name}")

    def sharer(self, group: Group, pattern: Pattern) -> str:
        text, line = pattern
        if text.lower() == CORE:
            raise wrong(line, 'what the core may write is listed in shared = ["NAME", ...]')
        if (name := compartment_named(self.sgt, text)) is None:
            compartment_of = {gates.name: gates.compartment.name for gates in self.sgt.modules}
            owner = compartment_of.get(canonical(text))
            way_out = f"; write {owner}" if owner else suggestion(text, compartment_of.values())
            raise wrong(line, f"the bundle has no compartment {text}{way_out}")
        if name == group.name:
            raise wrong(line, f"compartment {name} cannot share with itself")
        return name

    def checked(self, group: Group) -> Iterator[int]:
        known: dict[str, set[int]] = {}
        for number, (gates, routine) in enumerate(self.sgt.routines):
            if gates.compartment.name == group.name and routine.place:
                numbers = known.setdefault(routine.name, set())
                # Init code runs once.
                if not gates.lifted.module.is_init(routine.place):
                    numbers.add(number)
        for pattern in group.checked_stores:
            yield from self._find(pattern, known, f"function of {group.name}")

    def unvetted(self, group: Group, modules: Iterable[ModuleGates]) -> Iterator[int]:
        known: dict[str, set[int]] = {}
        for gates in modules:
            for number, gate in enumerate(gates.exits, gates.first_exit):
                if gate.pointers:
                    known.setdefault(gate.name, set()).add(number)
        for pattern in group.unvetted_calls:
            yield from self._find(pattern, known, f"import of {group.name} that takes a pointer")


def resolve_openings(kernel: Kernel, sgt: Sgt, policy: Policy) -> ResolvedOpenings:
    resolver = _Resolver(kernel, sgt)
    shared: set[int] = set()
    unvetted: set[int] = set()
    routines: dict[int, Routine] = {}
    for group in policy.groups:
        if modules := [gates for gates in sgt.modules if gates.compartment.name == group.name]:
            shared.update(resolver.shared(group, group.shared))
            unvetted.update(resolver.unvetted(group, modules))
            for number in resolver.checked(group):
                routines[number] = sgt.routines[number][1]._replace(is_checked=True)
            for other, patterns in group.shared_with:
                sharer = resolver.sharer(group, other)
                for number in resolver.shared(group, patterns):
                    routine = routines.get(number, sgt.routines[number][1])
                    sharers = tuple(sorted({*routine.sharers, sharer}))
                    routines[number] = routine._replace(sharers=sharers)
    permits = dict.fromkeys(permit for rule in policy.grants for permit in resolver.permits(rule))
    openings = Openings(tuple(permits), frozenset(shared), frozenset(unvetted))
    return ResolvedOpenings(openings, tuple(resolver.warnings), routines)
