"""Prove that a function writes nothing but its own stack frame, and calls nothing outside."""

from __future__ import annotations

from collections.abc import Iterator

from iced_x86 import (
    ConditionCode,
    FlowControl,
    Instruction,
    MemorySizeExt,
    Mnemonic,
    OpKind,
    Register,
    RegisterExt,
)

from kofferdam.kallsyms.btf import POINTER_SIZE
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import Code
from kofferdam.lifter.module import Import, Place, Target

# None of these writes anything but its first operand, registers that it implies, and the stack.
PLAIN = frozenset(
    getattr(Mnemonic, name)
    for name in [
        "ADC",
        "ADD",
        "AND",
        "BSWAP",
        "BT",
        "CDQ",
        "CDQE",
        "CMP",
        "CQO",
        "CWDE",
        "DEC",
        "DIV",
        "ENDBR64",
        "IDIV",
        "IMUL",
        "INC",
        "LEA",
        "MOV",
        "MOVSX",
        "MOVSXD",
        "MOVZX",
        "MUL",
        "NEG",
        "NOP",
        "NOT",
        "OR",
        "POP",
        "PUSH",
        "ROL",
        "ROR",
        "SAR",
        "SBB",
        "SHL",
        "SHR",
        "SUB",
        "TEST",
        "XOR",
    ]
)
# Tables that give an instruction a second way to go on.
DETOURS = (tables.JUMP_LABELS, "__ex_table")
ON_STACK = (Register.RSP, Register.NONE, Register.NONE)
LARGEST_FRAME = 1024

# A place, and the bytes between the stack pointer and the return address there.
State = tuple[Target | None, int]


def _depth_after(op: Instruction, depth: int) -> int | None:
    """The frame's size after a harmless instruction. A conditional move or set counts as plain."""
    is_plain = op.mnemonic in PLAIN or op.condition_code != ConditionCode.NONE
    if not is_plain or op.is_privileged or op.has_lock_prefix:
        return None
    if x86.stores(op):
        is_on_stack = (op.memory_base, op.memory_index, op.segment_prefix) == ON_STACK
        room = depth - MemorySizeExt.size(op.memory_size)
        fits = 0 <= x86.displacement(op) <= room and not op.is_stack_instruction
        return depth if is_on_stack and fits else None
    first = op.op0_register if op.op0_kind == OpKind.REGISTER else Register.NONE
    if RegisterExt.is_segment_register(first):
        return None
    if RegisterExt.full_register(first) != Register.RSP:
        return depth - op.stack_pointer_increment
    sign = {Mnemonic.ADD: -1, Mnemonic.SUB: 1}.get(op.mnemonic)
    if not sign or first != Register.RSP or op.op1_kind in (OpKind.REGISTER, OpKind.MEMORY):
        return None
    return depth + sign * x86.signed(op.immediate(1))


class Readers:
    def __init__(self, kernel: Kernel, code: Code) -> None:
        self._code, module = code, code.module
        # What the loader replaces is not known.
        self._replaced = {item.original for item in tables.alternatives(kernel, module)}
        self._detours = {
            entry.fields.get(0): entry.fields.get(4)
            for table in DETOURS
            for entry in tables.entries(kernel, module, table)
        }

    def _following(self, place: Place, depth: int) -> Iterator[State]:
        """Where control can go from an instruction. None is for one that may write."""
        found = self._code.between(place, 1)
        if not found or place in self._replaced or not self._code.function_at(place):
            yield None, 0
            return
        op, target = found[0].op, found[0].branch_target
        if place in self._detours:
            yield self._detours[place], depth
        if op.mnemonic == Mnemonic.RET or target == Import(x86.RETURN_THUNK):
            if depth or x86.is_call(op) or op.stack_pointer_increment > POINTER_SIZE:
                yield None, 0
        elif target is None:
            if (after := _depth_after(op, depth)) is None:
                yield None, 0
            depth = after or 0
        elif not x86.is_call(op):
            yield target, depth
        elif target != Import(x86.FENTRY):
            yield target, 0
        ends = op.flow_control in (FlowControl.UNCONDITIONAL_BRANCH, FlowControl.RETURN)
        if place in self._detours or not ends:
            yield place.plus(op.len), depth

    def only_reads(self, start: Place) -> bool:
        depths, pending = {start: 0}, [start]
        while pending:
            at = pending.pop()
            for place, depth in self._following(at, depths[at]):
                if not isinstance(place, Place) or not 0 <= depth <= LARGEST_FRAME:
                    return False
                if place not in depths:
                    pending.append(place)
                if depths.setdefault(place, depth) != depth:
                    return False
        return True
