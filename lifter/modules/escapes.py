"""Find which of a module's variables and allocations the core can get a pointer to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from iced_x86 import Instruction, Mnemonic, OpKind, Register

from kofferdam.kallsyms import elf
from kofferdam.lifter import x86
from kofferdam.lifter.code import Code, Function, Role
from kofferdam.lifter.flow.dataflow import solve
from kofferdam.lifter.flow.graph import Flow
from kofferdam.lifter.flow.module_graph import ModuleGraph
from kofferdam.lifter.module import Import, Place

DATA_SECTIONS = (".data", ".bss", ".data..read_mostly")
# How many calls, and how many returns, a pointer is followed through.
DEPTH = 3

Held = frozenset[int]
RESULT: Held = frozenset({Register.RAX})


class Variable(NamedTuple):
    name: str
    place: Place
    size: int


def _addresses_taken(code: Code) -> Iterator[Place]:
    module = code.module
    for insn in code.referring:
        for role, _, _, target in insn.references:
            if isinstance(target, Place) and (
                role is Role.IMMEDIATE or insn.op.mnemonic == Mnemonic.LEA
            ):
                yield target
    for index, section in enumerate(module.elf.sections):
        if section.is_loaded and not section.is_code:
            yield from (t for t in module.references(index).values() if isinstance(t, Place))


def private_variables(code: Code) -> tuple[Variable, ...]:
    """The variables that code only uses by name, so that no pointer to them exists."""
    module = code.module
    taken = {place for place in _addresses_taken(code) if not module.is_code(place)}
    sections = {i for i, section in enumerate(module.elf.sections) if section.name in DATA_SECTIONS}
    variables = (
        Variable(s.name, Place(s.section, s.value), s.size)
        for s in module.elf.symbols
        if s.type == elf.STT_OBJECT and s.size and s.section in sections
    )
    return tuple(
        v for v in variables if not any(v.place <= at < v.place.plus(v.size) for at in taken)
    )


class _Fate(IntEnum):
    STAYS = 0
    IS_RETURNED = 1
    ESCAPES = 2


def _after(op: Instruction, held: Held) -> Held:
    """The registers that point into the object after an instruction that is no call."""
    target = op.op0_register if op.op0_kind == OpKind.REGISTER else Register.NONE
    if op.mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and op.op1_register not in held:
        return held
    source = op.memory_base if op.mnemonic == Mnemonic.LEA else op.op1_register
    copies = op.mnemonic in (Mnemonic.MOV, Mnemonic.LEA) and target and source in held
    return held - x86.written_registers(op) | ({target} if copies else set())


class Follower:
    """Follows a new object's address through registers. It does not follow memory."""

    def __init__(
        self, graph: ModuleGraph, entries: Collection[Function], written: Callable[[str], Held]
    ) -> None:
        """`written` gives the argument registers through which an import may write."""
        self._graph, self._entries, self._written = graph, entries, written
        self._fates: dict[tuple[Place, Held, int], _Fate] = {}
        self._calls: dict[Place | Import | None, list[Place]] = {}
        for insn in graph.code.referring:
            if x86.is_call(insn.op):
                self._calls.setdefault(insn.branch_target, []).append(insn.place)

    def result_escapes(self, call: Place, returns: int = DEPTH) -> bool:
        """Can the result of a call reach the core, by way of at most so many returns?"""
        node, function = self._graph.node(call), self._graph.code.function_at(call)
        onward = node.successors if node else ()
        fate = max((self._fate(at, RESULT, DEPTH) for at in onward), default=_Fate.STAYS)
        if fate is not _Fate.IS_RETURNED or function is None:
            return fate is _Fate.ESCAPES
        callers = self._calls.get(function.place, ()) if returns else ()
        return function in self._entries or any(
            self.result_escapes(caller, returns - 1) for caller in callers
        )

    def _callee(self, target: Place | Import, held: Held, calls: int) -> _Fate:
        if isinstance(target, Import):
            return _Fate.ESCAPES if held & self._written(target.name) else _Fate.STAYS
        if not calls:
            return _Fate.STAYS
        return self._fate(target, held.intersection(x86.ARGUMENTS), calls - 1)

    def _fate(self, start: Place, held: Held, calls: int) -> _Fate:
        if (key := (start, held, calls)) not in self._fates:
            fates = {_Fate.STAYS}
            solve([(start, held)], partial(self._step, fates, calls), frozenset.union)
            self._fates[key] = max(fates)
        return self._fates[key]

    def _step(
        self, fates: set[_Fate], calls: int, at: Place, held: Held
    ) -> list[tuple[Place, Held]]:
        """Add to `fates` what one instruction does with the pointer, and pass the pointer on."""
        node = self._graph.node(at) if held else None
        if node is None:
            return []
        target, after = node.target, held
        if node.flow is Flow.RETURN:
            fates.add(_Fate.IS_RETURNED if held & RESULT else _Fate.STAYS)
        elif target is None:
            after = _after(node.op, held)
        elif node.flow is Flow.TAIL_CALL:
            fates.add(self._callee(target, held, calls))
        elif node.flow is Flow.CALL and target != Import(x86.FENTRY):
            fate = self._callee(target, held, calls)
            fates.add(_Fate.ESCAPES if fate is _Fate.ESCAPES else _Fate.STAYS)
            after = held & x86.CALLEE_SAVED | (RESULT if fate is _Fate.IS_RETURNED else set())
        return node.pass_on(held, after)
