"""Where a function's result comes from, as far as its code shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Flag, auto
from functools import lru_cache
from typing import NamedTuple

from iced_x86 import (
    ConditionCode,
    FlowControl,
    Instruction,
    Mnemonic,
    OpKind,
    Register,
    RegisterExt,
)

from kofferdam.kallsyms import elf
from kofferdam.lifter import x86
from kofferdam.lifter.code import Refusal, decode_section
from kofferdam.lifter.module import Import, Module, Place, Target
from kofferdam.lifter.modules.imports import Providers

MAX_ERRNO = 4095
# -1 is left out: it is more often "less than" or "all bits" than -EPERM.
ERRNOS = range(-MAX_ERRNO, -1)
IS_ERR_BOUNDS = (-MAX_ERRNO, -MAX_ERRNO - 1)
# How many calls deep a result is followed.
DEPTH = 5
IMMEDIATES = frozenset(
    {OpKind.IMMEDIATE8TO32, OpKind.IMMEDIATE32, OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64}
)
DEAD_ENDS = frozenset({FlowControl.EXCEPTION, FlowControl.INTERRUPT})
JUMPS = frozenset({FlowControl.UNCONDITIONAL_BRANCH, FlowControl.INDIRECT_BRANCH})


class Spot(NamedTuple):
    """A place in a module's code, or with no module an address in vmlinux."""

    module: str
    section: int
    offset: int


class _Step(NamedTuple):
    op: Instruction
    # Where a direct branch leads. One that nothing provides, or that is a thunk, stays a name.
    target: Spot | str | None


class Shows(Flag):
    """What a function's own code can return."""

    NOTHING = 0
    ZERO = auto()
    # A negative errno, in the low 32 bits at least.
    ERRNO = auto()
    # One in all 64 bits, or an int made that wide: a pointer like this is an ERR_PTR.
    WIDE_ERRNO = auto()


class Outline(NamedTuple):
    returns: bool
    shows: Shows
    # The functions whose result it hands on, and all that it calls directly.
    passes_on: frozenset[Spot]
    callees: frozenset[Spot]
    # It tests some value with IS_ERR.
    tests_errors: bool


class _Slot(NamedTuple):
    base: int
    displacement: int


def _immediate(op: Instruction) -> int | None:
    if op.op_count != 2 or op.op1_kind not in IMMEDIATES:
        return None
    return (op.immediate(1) + (1 << 31)) % (1 << 32) - (1 << 31)


def _operand(op: Instruction, index: int) -> int | _Slot | None:
    """A register, or a slot in the frame."""
    if index >= op.op_count:
        return None
    if op.op_kind(index) == OpKind.REGISTER:
        return int(RegisterExt.full_register(op.op_register(index)))
    in_frame = op.memory_base in (Register.RSP, Register.RBP) and op.memory_index == Register.NONE
    if op.op_kind(index) == OpKind.MEMORY and in_frame:
        return _Slot(op.memory_base, op.memory_displacement)
    return None


class _Trace:
    """Follow rax backwards from each return, on every path, whether or not it can be taken."""

    def __init__(self, steps: Mapping[Spot, _Step], before: Mapping[Spot, list[Spot]]) -> None:
        self.steps, self.before = steps, before
        self.shows = Shows.NOTHING
        self.passes_on: set[Spot] = set()

    def run(self, ends: list[Spot]) -> None:
        pending: list[tuple[Spot, int | _Slot]] = [(end, Register.RAX) for end in ends]
        seen = set(pending)
        while pending:
            spot, holder = pending.pop()
            for earlier in self.before.get(spot, ()):
                found = {(earlier, source) for source in self._sources(earlier, holder)} - seen
                seen |= found
                pending += found

    def _note(self, op: Instruction, value: int) -> None:
        if value == 0:
            self.shows |= Shows.ZERO
        elif value in ERRNOS:
            wide = op.op1_kind in (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)
            self.shows |= Shows.ERRNO | Shows.WIDE_ERRNO if wide else Shows.ERRNO

    def _follows_sbb(self, spot: Spot) -> bool:
        """Then a mask is `failed ? -EINVAL : 0`. Any other only aligns something."""
        return any(self.steps[s].op.mnemonic == Mnemonic.SBB for s in self.before.get(spot, ()))

    def _sources(self, spot: Spot, holder: int | _Slot) -> Iterator[int | _Slot]:
        """What held, before an instruction, the value that `holder` has after it."""
        op, target = self.steps[spot]
        if x86.is_call(op):
            if isinstance(holder, _Slot) or holder in x86.CALLEE_SAVED:
                yield holder
            elif holder == Register.RAX and isinstance(target, Spot):
                self.passes_on.add(target)
            return
        if isinstance(holder, _Slot):
            written = _operand(op, 0) == holder and x86.stores(op)
        else:
            written = holder in x86.written_registers(op)
        is_choice = op.condition_code != ConditionCode.NONE and op.op_count == 2
        if not written or is_choice or op.mnemonic == Mnemonic.CDQE:
            yield holder
        if not written:
            return
        value, source = _immediate(op), _operand(op, 1)
        if op.mnemonic in (Mnemonic.CDQE, Mnemonic.MOVSXD):
            self.shows |= Shows.WIDE_ERRNO
        if op.mnemonic in (Mnemonic.MOV, Mnemonic.MOVSXD) or is_choice:
            if value is not None:
                self._note(op, value)
            elif source is not None:
                yield source
        elif op.mnemonic == Mnemonic.XOR and source == holder:
            self._note(op, 0)
        elif op.mnemonic == Mnemonic.AND and value is not None and self._follows_sbb(spot):
            self._note(op, value)


class Results:
    """Outlines of the functions of a kernel and of some modules, each made when first needed."""

    def __init__(self, providers: Providers) -> None:
        self.providers, self.kernel = providers, providers.kernel
        self._modules: dict[str, Module] = {}
        self._names: dict[Spot, str] = {}
        self._decoded: set[tuple[str, int]] = set()
        self._steps: dict[Spot, _Step] = {}
        self._outlines: dict[Spot, Outline] = {}

    def spot(self, module: Module, place: Place) -> Spot:
        if module.name not in self._modules:
            self._modules[module.name] = module
            for symbol in module.elf.symbols:
                if symbol.type == elf.STT_FUNC:
                    start = Spot(module.name, symbol.section, symbol.value)
                    self._names.setdefault(start, symbol.name)
        return Spot(module.name, *place)

    def exported(self, name: str) -> Spot | None:
        if module := self.providers.module_of(name):
            place = module.exports[name]
            is_code = isinstance(place, Place) and module.is_code(place)
            return self.spot(module, place) if is_code and isinstance(place, Place) else None
        address = self.providers.core_function(name)
        return None if address is None else Spot("", 0, address)

    def name(self, spot: Spot) -> str:
        """The function that starts here, if any does."""
        if spot.module:
            return self._names.get(spot, "")
        symbol = self.kernel.symbol_at(spot.offset)
        return symbol.name if symbol.address == spot.offset else ""

    def _core_target(self, address: int) -> Spot | str:
        if address in self.kernel.addresses(x86.RETURN_THUNK):
            return x86.RETURN_THUNK
        name = self.kernel.symbol_at(address).name
        return name if name.startswith("__x86_indirect") else Spot("", 0, address)

    def _module_target(self, module: Module, target: Target | None) -> Spot | str | None:
        if isinstance(target, Import):
            address = self.providers.core_function(target.name)
            if address is not None:
                return self._core_target(address)
            return self.exported(target.name) or target.name
        return target and self.spot(module, target)

    def _step(self, spot: Spot) -> _Step | None:
        if not spot.module and spot not in self._steps and spot.offset in self.kernel.text:
            for op in self.providers.core.instructions(spot.offset):
                branch = x86.is_direct_branch(op)
                target = self._core_target(op.near_branch_target) if branch else None
                self._steps[Spot("", 0, op.ip)] = _Step(op, target)
                if op.flow_control in DEAD_ENDS:
                    break  # what follows can be megabytes of padding
        elif spot.module and (spot.module, spot.section) not in self._decoded:
            self._decoded.add((spot.module, spot.section))
            module = self._modules[spot.module]
            with suppress(Refusal):  # a module that is not isolated need not be fit to be
                for insn in decode_section(module, spot.section):
                    target = self._module_target(module, insn.branch_target)
                    self._steps[Spot(spot.module, *insn.place)] = _Step(insn.op, target)
        return self._steps.get(spot)

    def _is_other_function(self, spot: Spot) -> bool:
        name = self.name(spot)
        return bool(name) and ".cold" not in name

    def _outline(self, start: Spot) -> Outline:
        steps: dict[Spot, _Step] = {}
        before: dict[Spot, list[Spot]] = defaultdict(list)
        ends, tails, pending, leaves = [], set(), [start], False
        while pending:
            spot = pending.pop()
            if spot in steps:
                continue
            step = self._step(spot)
            if step is None:
                leaves = True
                continue
            op, target = steps[spot] = step
            onward = []
            if op.flow_control == FlowControl.RETURN or target == x86.RETURN_THUNK:
                ends.append(spot)
            elif isinstance(target, Spot) and not x86.is_call(op):
                if self._is_other_function(target):
                    tails.add(target)
                else:
                    onward.append(target)
            elif op.flow_control in JUMPS:
                leaves = True
            following = spot._replace(offset=spot.offset + op.len)
            stops = op.flow_control in (FlowControl.RETURN, *JUMPS) or op.mnemonic == Mnemonic.INT3
            if not stops and not self.name(following):
                onward.append(following)
            for successor in onward:
                before[successor].append(spot)
            pending += onward
        trace = _Trace(steps, before)
        trace.run(ends)
        called = {t for op, t in steps.values() if x86.is_call(op) and isinstance(t, Spot)}
        compared = {_immediate(op) for op, _ in steps.values() if op.mnemonic == Mnemonic.CMP}
        return Outline(
            returns=bool(ends or tails or leaves),
            shows=trace.shows,
            passes_on=frozenset(trace.passes_on | tails),
            callees=frozenset(called | tails),
            tests_errors=not compared.isdisjoint(IS_ERR_BOUNDS),
        )

    def outline(self, function: Spot) -> Outline:
        if function not in self._outlines:
            self._outlines[function] = self._outline(function)
        return self._outlines[function]

    def tested_for(self, call: Spot) -> Shows:
        """Whether the code just after a call tests its result for NULL, or with IS_ERR."""
        holders: set[int | _Slot | None] = {Register.RAX}
        step = self._step(call)
        while step:
            call = call._replace(offset=call.offset + step.op.len)
            step = self._step(call)
            if step is None or step.op.flow_control != FlowControl.NEXT:
                break
            op = step.op
            if op.mnemonic == Mnemonic.CMP and _operand(op, 0) in holders:
                return Shows.WIDE_ERRNO if _immediate(op) in IS_ERR_BOUNDS else Shows.NOTHING
            if op.mnemonic == Mnemonic.TEST and {_operand(op, 0), _operand(op, 1)} <= holders:
                return Shows.ZERO
            copied = op.mnemonic == Mnemonic.MOV and _operand(op, 1) in holders
            written = x86.written_registers(op)
            holders = holders | written if copied else holders - written
        return Shows.NOTHING

    def _reaches(self, function: Spot, wanted: Shows) -> bool:
        seen, level = {function}, {function}
        for _ in range(DEPTH):
            following: set[Spot] = set()
            for outline in map(self.outline, sorted(level)):
                if outline.shows & wanted:
                    return True
                # It may be turning its callee's error pointer into NULL.
                hides = outline.tests_errors and Shows.ZERO in outline.shows
                if not (hides and wanted is Shows.WIDE_ERRNO):
                    following |= outline.passes_on
            level = following - seen
            seen |= level
        return False

    def can_return_errno(self, function: Spot) -> bool:
        """For a function that returns a signed number."""
        return self._reaches(function, Shows.ERRNO)

    def can_return_error_pointer(self, function: Spot) -> bool:
        """For a function that returns a pointer."""
        return self._reaches(function, Shows.WIDE_ERRNO)


@lru_cache(1)
def results_of(providers: Providers) -> Results:
    return Results(providers)
