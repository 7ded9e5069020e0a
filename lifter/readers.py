"""Prove that a function writes nothing but its own stack frame, and calls nothing outside."""

from __future__ import annotations

from collections.abc import Iterator

from iced_x86 import ConditionCode, FlowControl, Instruction, Mnemonic, OpKind, Register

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


def _is_harmless(op: Instruction) -> bool:
    """A conditional move or set counts as plain. The stack pointer moves only by constants."""
    is_plain = op.mnemonic in PLAIN or op.condition_code != ConditionCode.NONE
    if not is_plain or op.is_privileged or op.has_lock_prefix:
        return False
    if x86.stores(op):
        in_frame = op.memory_base == Register.RSP and op.memory_index == Register.NONE
        return in_frame and op.segment_prefix == Register.NONE
    if op.op0_kind != OpKind.REGISTER or op.op0_register not in (Register.RSP, Register.ESP):
        return op.op0_kind != OpKind.REGISTER or not Register.ES <= op.op0_register <= Register.GS
    return op.mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and op.op1_kind not in (
        OpKind.REGISTER,
        OpKind.MEMORY,
    )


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

    def _following(self, place: Place) -> Iterator[Target | None]:
        """Where control can go from an instruction. None is for one that may write."""
        found = self._code.between(place, 1)
        if not found or place in self._replaced or not self._code.function_at(place):
            yield None
            return
        op, target = found[0].op, found[0].branch_target
        if place in self._detours:
            yield self._detours[place]
        if target not in (None, Import(x86.FENTRY), Import(x86.RETURN_THUNK)):
            yield target
        if target is None and op.mnemonic != Mnemonic.RET and not _is_harmless(op):
            yield None
        ends = op.flow_control in (FlowControl.UNCONDITIONAL_BRANCH, FlowControl.RETURN)
        if place in self._detours or not ends:
            yield place.plus(op.len)

    def only_reads(self, start: Place) -> bool:
        seen, pending = {start}, [start]
        while pending:
            for place in self._following(pending.pop()):
                if not isinstance(place, Place):
                    return False
                if place not in seen:
                    seen.add(place)
                    pending.append(place)
        return True
