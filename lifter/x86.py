"""Small questions about decoded instructions, and the kernel's names for its branch thunks."""

from __future__ import annotations

from iced_x86 import (
    FlowControl,
    Instruction,
    InstructionInfoFactory,
    Mnemonic,
    OpAccess,
    OpKind,
    Register,
    RegisterExt,
)

ENDBR64 = b"\xf3\x0f\x1e\xfa"
FENTRY = "__fentry__"
RETURN_THUNK = "__x86_return_thunk"
INDIRECT_THUNK = "__x86_indirect_thunk_"
STATIC_CALL = "__SCT__"
PARAVIRT_TABLE = "pv_ops"
# What a paravirt alternative calls on disk; the loader puts the real target in its place.
PARAVIRT_PLACEHOLDER = "BUG_func"

THUNK_REGISTERS = (
    *("rax", "rcx", "rdx", "rbx", "rbp", "rsi", "rdi"),
    *(f"r{number}" for number in range(8, 16)),
)
ARGUMENT_REGISTERS = frozenset(
    {Register.RDI, Register.RSI, Register.RDX, Register.RCX, Register.R8, Register.R9}
)
CALLEE_SAVED = frozenset(
    {Register.RBX, Register.RBP, Register.R12, Register.R13, Register.R14, Register.R15}
)
WRITES = frozenset(
    {OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE}
)
INDIRECT = frozenset({FlowControl.INDIRECT_BRANCH, FlowControl.INDIRECT_CALL})
PADDING = frozenset({Mnemonic.NOP, Mnemonic.INT3})

_INFO = InstructionInfoFactory()


def is_direct_branch(instruction: Instruction) -> bool:
    return instruction.op0_kind == OpKind.NEAR_BRANCH64


def is_call(instruction: Instruction) -> bool:
    return instruction.mnemonic == Mnemonic.CALL


def has_memory_operand(instruction: Instruction) -> bool:
    return any(instruction.op_kind(i) == OpKind.MEMORY for i in range(instruction.op_count))


def is_per_cpu(instruction: Instruction) -> bool:
    return instruction.segment_prefix == Register.GS


def stores(instruction: Instruction) -> bool:
    """Does it write its explicit memory operand?"""
    for i in range(instruction.op_count):
        if instruction.op_kind(i) == OpKind.MEMORY:
            return _INFO.info(instruction).op_access(i) in WRITES
    return False


def written_registers(instruction: Instruction) -> set[int]:
    used = _INFO.info(instruction).used_registers()
    return {RegisterExt.full_register(u.register) for u in used if u.access in WRITES}


def displacement(instruction: Instruction) -> int:
    return signed(instruction.memory_displacement)


def signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value
