"""Which of a module's memory can the core get a pointer to?"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from enum import IntEnum
from typing import NamedTuple

from iced_x86 import FlowControl, Instruction, Mnemonic, OpKind, Register

from kofferdam.kallsyms import elf
from kofferdam.lifter import x86
from kofferdam.lifter.code import Code, Function, Insn, Role
from kofferdam.lifter.module import Import, Place
from kofferdam.lifter.modules import stack

DATA_SECTIONS = (".data", ".bss", ".data..read_mostly")
# How many calls, and how many returns, a pointer is followed through.
DEPTH = 3
ENDS = frozenset({FlowControl.UNCONDITIONAL_BRANCH, FlowControl.RETURN, FlowControl.EXCEPTION})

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
    """Those that are only ever used by name, so that no pointer to them exists."""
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
    """Follows a new object's address through registers. Once it is only in memory, it is lost."""

    def __init__(
        self, code: Code, entries: Collection[Function], written: Callable[[str], Held]
    ) -> None:
        """`written` gives the registers through which an import may write."""
        self._code, self._entries, self._written = code, entries, written
        self._at = {insn.place: insn for insn in code.instructions}
        self._fates: dict[tuple[Place, Held, int], _Fate] = {}
        self._returns: dict[Place | Import | None, list[Place]] = {}
        for insn in code.referring:
            if x86.is_call(insn.op):
                self._returns.setdefault(insn.branch_target, []).append(_next(insn))

    def result_escapes(self, call: Place) -> bool:
        return self._escapes(_next(self._at[call]), DEPTH)

    def _escapes(self, place: Place, returns: int) -> bool:
        fate, function = self._fate(place, RESULT, DEPTH), self._code.function_at(place)
        if fate is not _Fate.IS_RETURNED or function is None:
            return fate is _Fate.ESCAPES
        callers = self._returns.get(function.place, ()) if returns else ()
        return function in self._entries or any(self._escapes(at, returns - 1) for at in callers)

    def _callee(self, target: Place | Import, held: Held, calls: int) -> _Fate:
        if target == Import(x86.RETURN_THUNK):
            return _Fate.IS_RETURNED if held & RESULT else _Fate.STAYS
        if isinstance(target, Import):
            return _Fate.ESCAPES if held & self._written(target.name) else _Fate.STAYS
        if not calls:
            return _Fate.STAYS
        return self._fate(target, held & x86.ARGUMENT_REGISTERS, calls - 1)

    def _is_local(self, insn: Insn, target: Place) -> bool:
        here, there = self._code.function_at(insn.place), self._code.function_at(target)
        return bool(here and there and stack.family(here) == stack.family(there))

    def _fate(self, start: Place, held: Held, calls: int) -> _Fate:
        if (key := (start, held, calls)) not in self._fates:
            self._fates[key] = max(self._walk(start, held, calls), default=_Fate.STAYS)
        return self._fates[key]

    def _walk(self, start: Place, held: Held, calls: int) -> Iterator[_Fate]:
        seen: dict[Place, Held] = {}
        pending = [(start, held)]
        while pending:
            place, held = pending.pop()
            insn, known = self._at.get(place), seen.get(place, frozenset())
            if insn is None or held <= known:
                continue
            held = seen[place] = held | known
            op, target = insn.op, insn.branch_target
            if op.flow_control == FlowControl.RETURN:
                target = Import(x86.RETURN_THUNK)
            if target is None:
                held = _after(op, held)
            elif x86.is_call(op) and target != Import(x86.FENTRY):
                fate = self._callee(target, held, calls)
                yield _Fate.ESCAPES if fate is _Fate.ESCAPES else _Fate.STAYS
                held = held & x86.CALLEE_SAVED | (RESULT if fate is _Fate.IS_RETURNED else set())
            elif isinstance(target, Place) and self._is_local(insn, target):
                pending.append((target, held))
            else:
                yield self._callee(target, held, calls)
            if op.flow_control not in ENDS and op.mnemonic != Mnemonic.INT3:
                pending.append((_next(insn), held))


def _next(insn: Insn) -> Place:
    return insn.place.plus(insn.op.len)
