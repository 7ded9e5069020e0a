"""Small questions about decoded instructions, and the kernel's names for its branch thunks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import wraps
from operator import attrgetter
from typing import Any, TypeVar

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

T = TypeVar("T")

LONGEST_INSTRUCTION = 15
ENDBR64 = b"\xf3\x0f\x1e\xfa"
FENTRY = "__fentry__"
RETURN_THUNK = "__x86_return_thunk"
INDIRECT_THUNK = "__x86_indirect_thunk_"
STATIC_CALL = "__SCT__"
STACK_CHECK_FAIL = "__stack_chk_fail"
PARAVIRT_TABLE = "pv_ops"
# What a paravirt alternative calls on disk; the loader puts the real target in its place.
PARAVIRT_PLACEHOLDER = "BUG_func"

THUNK_REGISTERS = (
    *("rax", "rcx", "rdx", "rbx", "rbp", "rsi", "rdi"),
    *(f"r{number}" for number in range(8, 16)),
)
GENERAL_REGISTERS = range(Register.RAX, Register.R15 + 1)
ARGUMENTS = (Register.RDI, Register.RSI, Register.RDX, Register.RCX, Register.R8, Register.R9)
CALLEE_SAVED = frozenset(
    {Register.RBX, Register.RBP, Register.R12, Register.R13, Register.R14, Register.R15}
)
READS = frozenset(
    {OpAccess.READ, OpAccess.COND_READ, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE}
)
WRITES = frozenset(
    {OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE}
)
INDIRECT = frozenset({FlowControl.INDIRECT_BRANCH, FlowControl.INDIRECT_CALL})
# Control never falls through these.
ENDS = frozenset(
    {FlowControl.UNCONDITIONAL_BRANCH, FlowControl.INDIRECT_BRANCH, FlowControl.RETURN}
)
PORT_INPUT = frozenset({Mnemonic.INSB, Mnemonic.INSW, Mnemonic.INSD})
PADDING = frozenset({Mnemonic.NOP, Mnemonic.INT3})

# The registers and the memory that an instruction uses.
info = InstructionInfoFactory().info
_form = attrgetter(
    *("code", "op0_register", "op1_register", "op2_register", "memory_base", "memory_index"),
    *("op_mask", "has_rep_prefix", "has_repne_prefix"),
)


def cached_by_form(question: Callable[[Instruction], T]) -> Callable[[Instruction], T]:
    """Cache an answer that depends only on the opcode, its registers and a repeat prefix.

    info() is slow, and the millions of instructions of a kernel have some thousands of forms.
    """
    answers: dict[object, T] = {}

    @wraps(question)
    def cached(instruction: Instruction) -> T:
        form = _form(instruction)
        try:
            return answers[form]
        except KeyError:
            return answers.setdefault(form, question(instruction))

    return cached


def mask(registers: Iterable[Any]) -> int:
    """A set of general registers, as a bit for each 64-bit one."""
    whole: set[int] = set(map(RegisterExt.full_register, registers))
    return sum(1 << register - Register.RAX for register in whole)


def is_direct_branch(instruction: Instruction) -> bool:
    return instruction.op0_kind == OpKind.NEAR_BRANCH64


def is_call(instruction: Instruction) -> bool:
    return instruction.mnemonic == Mnemonic.CALL


def is_table_jump(instruction: Instruction) -> bool:
    """Is it `jmp *TABLE(,%reg,8)`?"""
    is_indexed = instruction.memory_base == Register.NONE and instruction.memory_index_scale == 8
    return is_indexed and instruction.flow_control == FlowControl.INDIRECT_BRANCH


def has_memory_operand(instruction: Instruction) -> bool:
    return any(instruction.op_kind(i) == OpKind.MEMORY for i in range(instruction.op_count))


def is_per_cpu(instruction: Instruction) -> bool:
    return instruction.segment_prefix == Register.GS


@cached_by_form
def written_registers(instruction: Instruction) -> frozenset[int]:
    """The full registers of which it may write any part."""
    used = info(instruction).used_registers()
    return frozenset(RegisterExt.full_register(u.register) for u in used if u.access in WRITES)


def displacement(instruction: Instruction) -> int:
    return signed(instruction.memory_displacement)


def signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value
