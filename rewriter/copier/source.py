"""A module's code as the copier needs it: its functions, and what its side tables say of each."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import Code, Function, Insn
from kofferdam.lifter.flow.module_graph import module_graph
from kofferdam.lifter.module import Import, Place, Target
from kofferdam.lifter.modules.stack import family
from kofferdam.lifter.orc import module_states, orc_format
from kofferdam.rewriter.patching.stubs import Origin
from kofferdam.support.errors import UnsupportedError

# The tables whose entries follow an instruction into its copy. The rest have no place there:
# nothing calls a copy through a pointer, and call depth tracking may leave calls out.
FOLLOWING = (
    *(tables.BUGS, tables.EXCEPTIONS, tables.FTRACE_SITES, tables.JUMP_LABELS),
    *(tables.LOCK_PREFIXES, tables.PARAVIRT_SITES, tables.RETPOLINE_SITES),
    *(tables.RETURN_SITES, tables.STATIC_CALL_SITES),
)


class NotCopyable(UnsupportedError):
    """The module can still be confined by keys."""


class Variant(NamedTuple):
    """One replacement of an alternative."""

    entry: tables.Entry
    site: Place
    first: Place
    size: int


class Alternatives(NamedTuple):
    """A stretch of code, with all the replacements that overlap it, in the order of the table."""

    start: Place
    size: int
    variants: Sequence[Variant]

    @property
    def end(self) -> Place:
        return self.start.plus(self.size)


class Source:
    def __init__(self, kernel: Kernel, code: Code) -> None:
        self.kernel, self.code, self.module = kernel, code, code.module
        self.graph = module_graph(kernel, code)
        self.unwind = Origin(orc_format(kernel), module_states(kernel, self.module), {})
        # The entries of the FOLLOWING tables, by the instruction that they name.
        self.entries: dict[Place, dict[str, tables.Entry]] = {}
        for table in FOLLOWING:
            for entry in tables.entries(kernel, self.module, table):
                if isinstance(place := entry.fields.get(tables.SOURCE), Place):
                    self.entries.setdefault(place, {})[table] = entry
        # The tests that stand in for static_cpu_has() during boot have no symbol of their own.
        sections = enumerate(self.module.elf.sections)
        tests = [(i, s.size) for i, s in sections if s.name == tables.BOOT_TESTS and s.size]
        self._boot_tests = {i: Function("altinstr_aux.cold", Place(i, 0), n) for i, n in tests}
        self.functions = (*code.functions, *self._boot_tests.values())
        # Where functions are called. A cold part is only jumped to.
        self.starts = frozenset(f.place for f in code.functions if family(f) == f.name)

    def refuse(self, place: Place, what: str) -> NotCopyable:
        return NotCopyable(f"{self.code.describe(place)} {what}")

    def is_in_vmlinux(self, target: Target) -> bool:
        return isinstance(target, Import) and target.name in self.kernel.exports

    def body(self, function: Function) -> Sequence[Insn]:
        return self.code.between(function.place, function.size)

    def function_at(self, place: Place) -> Function | None:
        """The function in which an instruction runs."""
        place = self.runs_at.get(place, place)
        return self._boot_tests.get(place.section) or self.code.function_at(place)

    def owner(self, place: Place) -> Function:
        """The function from whose start an instruction is reached, as that of a cold part is."""
        function = self.function_at(place)
        assert function
        return self._parents.get(function, function)

    @cached_property
    def _parents(self) -> dict[Function, Function]:
        pairs = (pair for pair in self._shared if pair[1].place not in self.starts)
        return {part: function for function, part in pairs if function.place in self.starts}

    @cached_property
    def alternatives(self) -> dict[Place, Alternatives]:
        rows = tables.entries(self.kernel, self.module, tables.ALTERNATIVES)
        sizes = list(tables.alternatives(self.kernel, self.module))
        groups: list[tuple[Place, Place, list[int]]] = []
        for number in sorted(range(len(sizes)), key=lambda n: sizes[n][0]):
            site, room, _, _ = sizes[number]
            if groups and site < groups[-1][1]:
                start, end, members = groups.pop()
                groups.append((start, max(end, site.plus(room)), [*members, number]))
            elif room:
                groups.append((site, site.plus(room), [number]))
        return {
            start: Alternatives(
                start,
                end.offset - start.offset,
                [Variant(rows[n], sizes[n][0], *sizes[n][2:]) for n in sorted(members)],
            )
            for start, end, members in groups
        }

    @cached_property
    def runs_at(self) -> dict[Place, Place]:
        """For each instruction of a replacement, where the loader would put it."""
        return {
            insn.place: site.plus(insn.place.offset - first.offset)
            for group in self.alternatives.values()
            for _, site, first, size in group.variants
            for insn in self.code.between(first, size)
        }

    def leads_to_entry(self, insn: Insn, target: Place) -> bool:
        """Does a branch enter a function afresh, as opposed to looping back to its own start?"""
        if target not in self.starts:
            return False
        if x86.is_call(insn.op) or self.graph.has_ftrace_site(target):
            return True
        own = self.function_at(insn.place)
        return own is None or own.place != target

    @cached_property
    def edges(self) -> list[tuple[Place, Place]]:
        """The branches that must stay within a copy, as pairs of an instruction and its target."""
        found = [*self.graph.side.labels.items(), *self.graph.side.fixups.items()]
        found += ((at, case) for at, switch in self.graph.switches.items() for case in switch.cases)
        for insn in self.code.referring:
            target = insn.branch_target
            if isinstance(target, Place) and not self.leads_to_entry(insn, target):
                found.append((insn.place, target))
        return found

    def with_relatives(self, functions: Collection[Function]) -> list[Function]:
        """The functions, and all others that share code with them, such as their cold parts."""
        neighbours: dict[Function, set[Function]] = {}
        for one, other in self._shared:
            neighbours.setdefault(one, set()).add(other)
            neighbours.setdefault(other, set()).add(one)
        found, pending = set(functions), list(functions)
        while pending:
            new = neighbours.get(pending.pop(), set()) - found
            found |= new
            pending += new
        return [function for function in self.functions if function in found]

    @cached_property
    def _shared(self) -> list[tuple[Function, Function]]:
        """The pairs of functions of which the first branches into the second."""
        found = []
        for at, target in self.edges:
            one = self.function_at(at)
            if one and one.place <= target < one.place.plus(one.size):
                continue
            # A replacement's branch to its own end looks like one to the next replacement.
            if target not in self.runs_at and one and (other := self.function_at(target)):
                found.append((one, other))
        return found
