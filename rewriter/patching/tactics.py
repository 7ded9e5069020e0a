"""Other ways to write one instruction. Each keeps every register and flag; the prover checks."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, cast

from iced_x86 import (
    Code,
    Instruction,
    InstructionInfoFactory,
    MemoryOperand,
    Mnemonic,
    OpKind,
    Register,
    RegisterExt,
)

from kofferdam.lifter import x86
from kofferdam.lifter.code import Insn, Role
from kofferdam.lifter.modules.stack import SLOT
from kofferdam.rewriter.emit.pieces import Piece, Tactic, encode

if TYPE_CHECKING:
    from iced_x86._iced_x86_py import Code as Code_
    from iced_x86._iced_x86_py import Register as Register_

CODES: dict[str, Code_] = {name: code for name, code in vars(Code).items() if name.isupper()}
NAMES = {code: name for name, code in CODES.items()}
BETWEEN_REGISTERS = re.compile(r"(\w+)_(RM|R)(\d+)_(R|RM)\3")
WITH_CONSTANT = re.compile(r"([A-Z]+)_(?:RM?(16|32|64)|(AX|EAX|RAX))_(RM\d+_)?IMM(?:16|32|64)")
ACCUMULATORS = {"AX": "16", "EAX": "32", "RAX": "64"}
# Scratch registers. Left out are those on which ORC may base a frame: rbp, rdi, rdx, r10 and r13.
SCRATCH = (Register.RSI, Register.RBX, Register.RCX, Register.R8, Register.R9, Register.R11)
FIRST_REGISTER = {16: Register.AX, 32: Register.EAX, 64: Register.RAX}
# Amounts to subtract from a constant and add back. Between them they change each of its bytes.
PARTS = (1, 0x100, 0x10101, 0x2020202, 0x44444444)
INFO = InstructionInfoFactory()


class Variant(NamedTuple):
    tactic: Tactic
    pieces: tuple[Piece, ...]


def resized(register: Register_, bits: int) -> Register_:
    return cast("Register_", FIRST_REGISTER[bits] + RegisterExt.number(register))


def _wrapped(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def only(insn: Insn, role: Role) -> Insn:
    return insn._replace(references=tuple(r for r in insn.references if r.role is role))


def _displace(op: Instruction, distance: int) -> None:
    op.memory_displacement = (op.memory_displacement + distance) % (1 << 64)
    op.memory_displ_size = max(op.memory_displ_size, 1 if -128 <= x86.displacement(op) < 128 else 8)


def under_push(op: Instruction) -> Instruction:
    """The same instruction, for a stack that is one slot deeper."""
    op = op.copy()
    if x86.has_memory_operand(op) and op.memory_base == Register.RSP:
        _displace(op, SLOT)
    return op


def address_of(op: Instruction, register: Register_) -> Instruction:
    """A `lea` of an instruction's memory operand, without its segment."""
    operand = MemoryOperand(
        op.memory_base,
        op.memory_index,
        op.memory_index_scale,
        x86.displacement(op),
        op.memory_displ_size,
    )
    return Instruction.create_reg_mem(Code.LEA_R64_M, register, operand)


def saving(register: Register_, *body: Piece) -> tuple[Piece, ...]:
    return (
        encode(Instruction.create_reg(Code.PUSH_R64, register)),
        *(piece._replace(depth=piece.depth + SLOT) for piece in body),
        encode(Instruction.create_reg(Code.POP_R64, register), depth=SLOT),
    )


def _access(op: Instruction, insn: Insn) -> Piece:
    return encode(op, insn)._replace(access=0)


def _other_encoding(insn: Insn, _: Register_) -> Iterator[Variant]:
    """An operation between two registers has two encodings."""
    name = BETWEEN_REGISTERS.fullmatch(NAMES[insn.op.code])
    if name and not x86.has_memory_operand(insn.op):
        op = insn.op.copy()
        op.code = CODES[f"{name[1]}_{name[4]}{name[3]}_{name[2]}{name[3]}"]
        yield Variant(Tactic.REENCODE, (_access(op, insn),))


def _widened(insn: Insn, _: Register_) -> Iterator[Variant]:
    for size in (1, 8):
        if x86.has_memory_operand(insn.op) and insn.op.memory_displ_size < size:
            op = insn.op.copy()
            op.memory_displ_size = size
            yield Variant(Tactic.REENCODE, (_access(op, insn),))


def _swapped(insn: Insn, _: Register_) -> Iterator[Variant]:
    op = insn.op.copy()
    if op.memory_base and op.memory_index and op.memory_index_scale == 1:
        op.memory_base, op.memory_index = op.memory_index, op.memory_base
        yield Variant(Tactic.REASSIGN, (_access(op, insn),))


def _through_scratch(insn: Insn, scratch: Register_) -> Iterator[Variant]:
    """Compute the address in a scratch register, optionally splitting its displacement."""
    if not x86.has_memory_operand(insn.op):
        return
    for part in (0,) if insn.reference(Role.MEMORY) else (0, *PARTS):
        address, op = address_of(under_push(insn.op), scratch), insn.op.copy()
        if part:
            _displace(address, -part)
        op.memory_base, op.memory_index, op.memory_index_scale = scratch, Register.NONE, 1
        op.memory_displacement, op.memory_displ_size = 0, 0
        _displace(op, part)
        body = encode(address, only(insn, Role.MEMORY)), _access(op, only(insn, Role.IMMEDIATE))
        yield Variant(Tactic.SPLIT if part else Tactic.REASSIGN, saving(scratch, *body))


def _loads(register: Register_, bits: int, value: int) -> Iterator[tuple[Piece, Piece]]:
    """Ways to put a constant in a register in two steps, neither of which touches the flags."""
    sized, whole = resized(register, bits), resized(register, 64)

    def load(first: int) -> Piece:
        code = CODES[f"MOV_R{bits}_IMM{bits}"]
        return encode(Instruction.create_reg_u64(code, sized, first % (1 << bits)))

    # The prover cannot decode a 16-bit lea.
    for part in PARTS if bits > 16 else ():
        add = Instruction.create_reg_mem(
            CODES[f"LEA_R{bits}_M"], sized, MemoryOperand(whole, displ=part, displ_size=1)
        )
        yield load(value - part), encode(add)
    yield load(~value), encode(Instruction.create_reg(CODES[f"NOT_RM{bits}"], sized))
    if bits > 16:
        backwards = int.from_bytes((value % (1 << bits)).to_bytes(bits // 8, "little"), "big")
        yield load(backwards), encode(Instruction.create_reg(CODES[f"BSWAP_R{bits}"], sized))


def _split(insn: Insn, scratch: Register_) -> Iterator[Variant]:
    name = WITH_CONSTANT.fullmatch(NAMES[insn.op.code])
    if name is None or insn.reference(Role.IMMEDIATE):
        return
    bits, last = int(name[2] or ACCUMULATORS[name[3]]), insn.op.op_count - 1
    value = _wrapped(insn.op.immediate(last), bits)
    if insn.op.mnemonic == Mnemonic.MOV and insn.op.op0_kind == OpKind.REGISTER:
        yield from (Variant(Tactic.SPLIT, p) for p in _loads(insn.op.op0_register, bits, value))
        return
    op, held = under_push(insn.op), resized(scratch, bits)
    if name[4]:  # imul: multiply in the scratch register, and move the product out
        op.code, op.op0_register = CODES[f"IMUL_R{bits}_RM{bits}"], held
        result = Instruction.create_reg_reg(
            CODES[f"MOV_RM{bits}_R{bits}"], insn.op.op0_register, held
        )
        rest: tuple[Piece, ...] = _access(op, insn), encode(result)
    else:
        op.code = CODES[f"{name[1]}_RM{bits}_R{bits}"]
        op.op1_kind, op.op1_register = OpKind.REGISTER, held
        rest = (_access(op, insn),)
    for load in _loads(scratch, max(bits, 32), value):
        yield Variant(Tactic.SPLIT, saving(scratch, *load, *rest))


def _split_push(insn: Insn, scratch: Register_) -> Iterator[Variant]:
    if insn.op.code == Code.PUSHQ_IMM32 and not insn.references:
        push = encode(Instruction.create_reg(Code.PUSH_R64, scratch))
        # Not xchg, which would lock the bus.
        below = MemoryOperand(Register.RSP, displ=SLOT, displ_size=1)
        store = encode(Instruction.create_mem_reg(Code.MOV_RM64_R64, below, scratch))
        for load in _loads(scratch, 64, insn.op.immediate(0)):
            inner = (p._replace(depth=p.depth + SLOT) for p in saving(scratch, *load, store))
            yield Variant(Tactic.SPLIT, (push, *inner))


MAKERS: tuple[Callable[[Insn, Register_], Iterator[Variant]], ...] = (
    _other_encoding,
    _swapped,
    _widened,
    _through_scratch,
    _split,
    _split_push,
)


def variants(insn: Insn, reserved: Collection[int] = ()) -> Iterator[Variant]:
    """Equivalents of `insn`, cheapest first. None uses a `reserved` register as its scratch."""
    named = INFO.info(insn.op).used_registers()
    used = {*reserved, *(RegisterExt.full_register(item.register) for item in named)}
    scratch = next((register for register in SCRATCH if register not in used), Register.NONE)
    for maker in MAKERS if scratch else ():
        # The form that a tactic needs may not exist, or not with these operands.
        with suppress(KeyError, ValueError, OverflowError):
            yield from maker(insn, scratch)
