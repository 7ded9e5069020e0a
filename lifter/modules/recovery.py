"""Recover the functions of a stripped module, by checking and completing what Ghidra finds.

Nothing that Ghidra says is taken on trust. Its branches and jump tables must be the ones that the
lifter decodes, and a function that it proposes counts only where the code and ORC allow one.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from iced_x86 import Mnemonic

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import FUNCTIONLESS, Cause, Code, Function, Insn, Role
from kofferdam.lifter.flow.module_graph import side_edges
from kofferdam.lifter.module import Import, Place, Target
from kofferdam.lifter.orc import RETURN_ADDRESS, Frame, module_frames
from kofferdam.lifter.switches import switches

AT_ENTRY = Frame(from_rsp=True, depth=RETURN_ADDRESS)


class Claims(NamedTuple):
    """What Ghidra has found. The pairs are of an instruction and where it leads."""

    functions: frozenset[Place]
    branches: Sequence[tuple[Place, Target]]
    cases: Sequence[tuple[Place, Place]]


def tracing_calls(code: Code) -> Iterator[tuple[Place, Place]]:
    """Each call of __fentry__, and the start of its function."""
    for insn in code.referring:
        if insn.branch_target == Import(x86.FENTRY) and x86.is_call(insn.op):
            before = insn.place.plus(-len(x86.ENDBR64))
            data = code.module.elf.sections[before.section].data
            is_marked = code.is_boundary(before) and data.startswith(x86.ENDBR64, before.offset)
            yield insn.place, before if is_marked else insn.place


class _Recovery:
    def __init__(self, kernel: Kernel, code: Code) -> None:
        self.kernel, self.code, self.module = kernel, code, code.module
        self.at = {insn.place: insn for insn in code.instructions}
        self.before = {insn.place.plus(insn.op.len): insn for insn in code.instructions}
        self.switches = switches(code)
        self.frames = module_frames(kernel, code.module)
        self.jumps: dict[Place, list[Place]] = {}
        for source, target in self._jumps():
            self.jumps.setdefault(source, []).append(target)
        self.jumped_to = {target for targets in self.jumps.values() for target in targets}

    def _jumps(self) -> Iterator[tuple[Place, Place]]:
        for insn in self.code.referring:
            if isinstance(target := insn.branch_target, Place) and not x86.is_call(insn.op):
                yield insn.place, target
        for place, switch in self.switches.items():
            yield from ((place, case) for case in switch.cases)
        side = side_edges(self.kernel, self.module)
        yield from (*side.labels.items(), *side.fixups.items())
        for original, _, first, end in side.alternatives:
            replacement = self.code.between(first, end.offset - first.offset)
            yield from ((original, insn.place) for insn in replacement)

    def check(self, claims: Claims) -> None:
        for place, target in claims.branches:
            own = self.at[place].branch_target if place in self.at else None
            # Ghidra models a few instructions, such as ud2, as a branch to themselves.
            if own != target and not (place in self.at and own is None and target == place):
                raise self.code.refuse(Cause.DISPUTED, place, "is another branch to Ghidra")
        for place, case in claims.cases:
            # Without a table, it can only be a tail call whose target Ghidra has worked out.
            known = self.switches[place].cases if place in self.switches else claims.functions
            if case not in known and case not in self._defaults(place):
                raise self.code.refuse(Cause.DISPUTED, place, "has another jump table to Ghidra")

    def _defaults(self, place: Place) -> Iterator[Place]:
        """Where the last branch before a table's jump leads. Ghidra counts that as a case."""
        while (insn := self.before.get(place)) and self._falls(insn):
            if (place := insn.place) in self.jumps:
                yield from self.jumps[place]
                return

    def _is_own(self, place: Target) -> bool:
        return (
            isinstance(place, Place)
            and place in self.at
            and self.module.section_name(place) not in FUNCTIONLESS
        )

    def _can_start(self, place: Place) -> bool:
        """Can a function start here? Nothing may fall into it, and its frame must be empty."""
        before = self.before.get(place)
        is_apart = before is None or not self._falls(before) or not self._surely_falls(before)
        return self._is_own(place) and is_apart and self.frames.at(place) in (AT_ENTRY, None)

    def _falls(self, insn: Insn) -> bool:
        return insn.op.flow_control not in x86.ENDS and insn.op.mnemonic != Mnemonic.INT3

    def _surely_falls(self, insn: Insn) -> bool:
        """A callee may never return, a ud2 may be a BUG, and a nop may be padding."""
        return not x86.is_call(insn.op) and insn.op.mnemonic not in (Mnemonic.UD2, Mnemonic.NOP)

    def _pointed_to(self) -> Iterator[Target]:
        cases = {field for switch in self.switches.values() for field in switch.fields}
        for index in self.module.elf.relocations:
            section = self.module.elf.sections[index]
            if section.is_loaded and not section.is_code and section.name not in tables.SIDE_TABLES:
                fields = self.module.references(index).items()
                yield from (target for offset, target in fields if (index, offset) not in cases)
        for insn in self.code.referring:
            for role, _, _, target in insn.references:
                in_trampoline = (
                    self.module.section_name(insn.place) == tables.STATIC_CALL_TRAMPOLINES
                )
                if role is not Role.BRANCH or x86.is_call(insn.op) or in_trampoline:
                    yield target

    def certain(self) -> set[Place]:
        found = {function.place for function in self.code.functions}
        found.update(start for _, start in tracing_calls(self.code))
        named = (target for target in self._pointed_to() if isinstance(target, Place))
        return found | set(filter(self._can_start, named))

    def owners(self, starts: set[Place]) -> tuple[dict[Place, Place], set[Place]]:
        """The function that reaches each instruction first, and the places that a second reaches.

        An uncertain fall-through is followed last, since it may lead into another's cold part.
        """
        owner = {start: start for start in starts}
        sure, doubtful = (
            deque((start, start) for start in sorted(starts)),
            deque[tuple[Place, Place]](),
        )
        shared, seen = set[Place](), set[Place]()
        while sure or doubtful:
            place, function = (sure or doubtful).popleft()
            if place in seen or owner.setdefault(place, function) != function:
                continue
            seen.add(place)
            insn = self.at[place]
            for target in self.jumps.get(place, ()):
                if target in self.at and owner.setdefault(target, function) == function:
                    sure.append((target, function))
                else:
                    shared.add(target)
            if self._falls(insn) and (following := place.plus(insn.op.len)) in self.at:
                is_sure = self._surely_falls(insn) or following not in self.jumped_to
                (sure if is_sure else doubtful).append((following, function))
        return owner, shared

    def _is_padded(self, place: Place) -> bool:
        before = self.before.get(place)
        return before is None or before.op.mnemonic == Mnemonic.NOP

    def functions(self, claims: Claims) -> Iterator[Function]:
        starts = self.certain()
        owner, shared = self.owners(starts)
        # What only jumps lead to, or nothing: a function that is only tail-called, or is unused.
        more = {p for p in claims.functions if p not in owner or self._is_padded(p)} | shared
        more |= {
            p for p in self.at.keys() - owner.keys() if self._is_padded(p) and self.frames.at(p)
        }
        # The padding in front of a function looks like one too.
        more = {p for p in more if p in self.at and self.at[p].op.mnemonic not in x86.PADDING}
        if more := set(filter(self._can_start, more - starts)):
            owner, _ = self.owners(starts := starts | more)
        yield from self._runs(starts, owner)

    def _runs(self, starts: set[Place], owner: Mapping[Place, Place]) -> Iterator[Function]:
        """Make a function of each run of code with one owner. Dead code joins the run before it."""
        names = {function.place: function.name for function in self.code.functions}
        labelled, last = [], None
        for insn in filter(lambda insn: self._is_own(insn.place), self.code.instructions):
            last = owner.get(insn.place, last if last and insn.place.offset else None)
            labelled.append(((insn.place.section, last), insn))
        for (_, start), run in groupby(labelled, key=lambda pair: pair[0]):
            body = [insn for _, insn in run]
            for part in self._split(body, starts):
                while len(part) > 1 and part[-1].op.mnemonic == Mnemonic.NOP:
                    part.pop()
                first = part[0].place
                if start and first not in names:
                    name = names.get(start) or self._name(start)
                    size = part[-1].op.next_ip - first.offset
                    yield Function(name if first == start else f"{name}.cold", first, size)

    def _split(self, body: list[Insn], starts: set[Place]) -> list[list[Insn]]:
        """Split a run in which a function lies right after one of its own cold parts."""
        at = next((i for i, insn in enumerate(body) if i and insn.place in starts), 0)
        return [body[:at], body[at:]] if at else [body]

    def _name(self, place: Place) -> str:
        section = "".join(
            c if c.isascii() and c.isalnum() else "_" for c in self.module.section_name(place)
        )
        return f"sub{section}_{place.offset:x}"


def recover_functions(kernel: Kernel, code: Code, claims: Claims) -> list[Function]:
    """The functions and cold parts that have no symbol."""
    recovery = _Recovery(kernel, code)
    recovery.check(claims)
    return list(recovery.functions(claims))
