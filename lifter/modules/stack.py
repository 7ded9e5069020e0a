"""How many stack slots hold arguments at a crossing.

A gate adds a frame, so it must copy them. It stops at the top of the stack, so copying too many
is harmless. Too few is not, so each answer here is an upper bound.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from iced_x86 import Instruction, MemorySizeExt, Mnemonic, OpKind, Register

from kofferdam.kallsyms.btf import Prototype
from kofferdam.lifter import x86
from kofferdam.lifter.code import Cause, Code, Function, Insn
from kofferdam.lifter.flow.depth import growth
from kofferdam.lifter.flow.stores import writes_operand
from kofferdam.lifter.module import Import, Place
from kofferdam.lifter.orc import RETURN_ADDRESS, Frame, Frames
from kofferdam.support.graph import reachable

SLOT = 8
LARGEST_IN_REGISTERS = 16
# An entry gate does not know its caller. A variadic function gets slots for the 127 arguments
# that C allows a portable call. One that has no prototype and hands its stack on gets fewer.
VARIADIC = 127 - len(x86.ARGUMENTS)
OPEN_ENDED = 16
FRAME_REGISTERS = frozenset({Register.RSP, Register.RBP})
RESERVING = (Mnemonic.PUSH, Mnemonic.ADD, Mnemonic.SUB)


def _slots(size: int) -> int:
    return -(-size // SLOT)


def reserved_slots(op: Instruction) -> int:
    """The slots that an instruction adds to its frame. No argument lies in what alloca() adds."""
    return max(_slots(growth(op) or 0), 0) if op.mnemonic in RESERVING else 0


def prototype_slots(prototypes: tuple[Prototype, ...]) -> int | None:
    """Slots under the System V ABI; None if the prototypes are missing or variadic."""
    if not prototypes or any(prototype.variadic for prototype in prototypes):
        return None
    most = 0
    for prototype in prototypes:
        registers = len(x86.ARGUMENTS) - (prototype.return_size > LARGEST_IN_REGISTERS)
        slots = 0
        for size in prototype.argument_sizes:
            if size <= LARGEST_IN_REGISTERS and _slots(size) <= registers:
                registers -= _slots(size)
            else:
                slots += _slots(size)
        most = max(most, slots)
    return most


@dataclass
class _Usage:
    """One function's use of the stack. Slot 0 is its first stack argument; locals are below."""

    touched_arguments: int = 0
    written: set[int] = field(default_factory=set)
    address_taken: set[int] = field(default_factory=set)
    saved: set[int] = field(default_factory=set)
    # For frames whose depth is not fixed: all the slots that the function pushes or reserves.
    unplaced: int = 0


def family(function: Function) -> str:
    """The compiler splits unlikely paths into NAME.cold, which shares NAME's frame."""
    return function.name.partition(".cold")[0]


class StackModel:
    def __init__(self, code: Code, frames: Frames, import_slots: Callable[[str], int | None]):
        self._code = code
        self._frames = frames
        self._import_slots = import_slots
        self._usages: dict[Function, _Usage] = {}
        self._jumps: dict[Function, set[Function | Import | None]] = {}
        self._families: dict[str, list[Function]] = {}
        for function in code.functions:
            self._families.setdefault(family(function), []).append(function)

    def frame(self, place: Place) -> Frame:
        frame = self._frames.at(place)
        if frame is None:
            raise self._code.refuse(Cause.NO_ORC, place, "has no ORC state")
        return frame

    def _usage(self, function: Function) -> _Usage:
        if function not in self._usages:
            usage = self._usages[function] = _Usage()
            for insn in self._code.between(function.place, function.size):
                op = insn.op
                if (
                    op.memory_base in FRAME_REGISTERS
                    or op.mnemonic == Mnemonic.PUSH
                    or Register.RSP in (op.op0_register, op.op1_register)
                ) and (frame := self._frames.at(insn.place)):
                    _record(usage, insn, frame)
        return self._usages[function]

    def _reached(self, function: Function) -> set[Function | Import | None]:
        """A function, and all that it jumps on to with its caller's arguments in place."""
        roots: set[Function | Import | None] = {function, *self._families[family(function)]}
        return reachable(
            roots, lambda f: self._jump_targets(f) if isinstance(f, Function) else set()
        )

    def _taken_by(self, target: Function | Import | None) -> int | None:
        if isinstance(target, Import):
            return 0 if target.name == x86.RETURN_THUNK else self._import_slots(target.name)
        if target is None or self._walks_arguments(target):
            return None
        return self._usage(target).touched_arguments

    def _walks_arguments(self, function: Function) -> bool:
        return any(slot >= 0 for slot in self._usage(function).address_taken)

    def incoming(self, function: Function) -> int | None:
        """Slots that a function, or what it jumps on to, reads. None if that is open-ended."""
        counts = {self._taken_by(target) for target in self._reached(function)}
        return None if None in counts else max(count or 0 for count in counts)

    def open_ended(self, function: Function) -> int:
        """Slots to copy for a function whose count neither incoming() nor a prototype gives."""
        reached = self._reached(function)
        functions = [target for target in reached if isinstance(target, Function)]
        return max(
            VARIADIC if any(map(self._walks_arguments, functions)) else OPEN_ENDED,
            *(self._usage(other).touched_arguments for other in functions),
            *(self._taken_by(target) or 0 for target in reached),
        )

    def _jump_targets(self, function: Function) -> set[Function | Import | None]:
        """What a function jumps to. None stands for code that belongs to no function."""
        if function not in self._jumps:
            body = self._code.between(function.place, function.size)
            targets = {i.branch_target for i in body if i.references and not x86.is_call(i.op)}
            self._jumps[function] = {
                self._code.function_at(t) if isinstance(t, Place) else t for t in targets if t
            }
        return self._jumps[function]

    def outgoing(self, function: Function, call: Place, *, scalars_only: bool) -> int:
        """Slots that a call can be passing: the written ones, upwards from the stack pointer."""
        frame = self.frame(call)
        parts = [self._usage(part) for part in self._families[family(function)]]
        if not frame.from_rsp:
            return sum(usage.unplaced for usage in parts)
        bottom = -frame.depth // SLOT
        top = -RETURN_ADDRESS // SLOT - len(self._usage(function).saved)
        for slot in range(bottom, top):
            if not scalars_only and any(slot in usage.address_taken for usage in parts):
                break  # may be a structure that is built in place and passed by value
            if not any(slot in usage.written for usage in parts):
                return slot - bottom
        return max(top - bottom, 0)


def _record(usage: _Usage, insn: Insn, frame: Frame) -> None:
    op = insn.op
    if op.mnemonic == Mnemonic.PUSH:
        if op.op0_register in x86.CALLEE_SAVED:
            usage.saved.add(op.op0_register)
        if frame.from_rsp:
            usage.written.add(-frame.depth // SLOT - 1)
    if not frame.from_rsp:
        usage.unplaced += reserved_slots(op)
    copies_rsp = op.op1_kind == OpKind.REGISTER and op.op1_register == Register.RSP
    if op.mnemonic == Mnemonic.MOV and copies_rsp and frame.from_rsp:
        usage.address_taken.add(-frame.depth // SLOT)

    size = max(MemorySizeExt.size(op.memory_size), 1)
    if op.memory_base == (Register.RSP if frame.from_rsp else Register.RBP):
        start = x86.displacement(op) - frame.depth
        if op.mnemonic == Mnemonic.LEA or (start >= 0 and op.memory_index != Register.NONE):
            usage.address_taken.add(start // SLOT)
        elif writes_operand(op):
            usage.written.update(range(start // SLOT, _slots(start + size)))
        # A realigned frame has no fixed depth; it reaches its arguments through a `lea`.
        if frame.depth > 0:
            usage.touched_arguments = max(usage.touched_arguments, _slots(start + size))
