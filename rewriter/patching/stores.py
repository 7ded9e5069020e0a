"""Replace a store with a call that has the monitor check and emulate it, to avoid a fault."""

from __future__ import annotations

from iced_x86 import (
    Code,
    Instruction,
    MemoryOperand,
    MemorySizeExt,
    Mnemonic,
    OpKind,
    Register,
    RegisterExt,
)

from kofferdam.kallsyms import elf
from kofferdam.lifter import x86
from kofferdam.lifter.code import Insn, Role
from kofferdam.lifter.module import Import, Place, Target
from kofferdam.lifter.modules.stack import SLOT
from kofferdam.rewriter.abi import Form, Store
from kofferdam.rewriter.emit.pieces import (
    REL32,
    Field,
    Piece,
    encode,
    jump,
    known_bytes,
    sequences,
    verbatim,
)
from kofferdam.rewriter.patching.guards import CALL, JMP, JNE
from kofferdam.rewriter.patching.tactics import address_of, only, saving

OPERATIONS = {getattr(Mnemonic, operation.name): operation for operation in Store}
RETURNS_OLD_VALUE = (Store.XCHG, Store.XADD)
HIGH_BYTES = (Register.AH, Register.BH, Register.CH, Register.DH)
JRCXZ = 0xE3
DROP = Instruction.create_reg_mem(
    Code.LEA_R64_M, Register.RSP, MemoryOperand(Register.RSP, displ=SLOT, displ_size=1)
)


def may_need_grant(insn: Insn) -> bool:
    """Whether the monitor can emulate this store, and it may be outside the module's memory."""
    op, named = insn.op, insn.reference(Role.MEMORY)
    if op.mnemonic not in OPERATIONS or op.op0_kind != OpKind.MEMORY:
        return False
    is_own = op.memory_base == Register.RSP or bool(named and isinstance(named.target, Place))
    return op.segment_prefix == Register.GS or not (is_own or op.segment_prefix == Register.FS)


def _push_value(insn: Insn, operation: Store) -> Piece:
    op = insn.op
    if op.op_count == 1:
        return encode(Instruction.create_i32(Code.PUSHQ_IMM8, 1))
    if op.op1_kind != OpKind.REGISTER:
        value = x86.signed(op.immediate(1) % (1 << 64))
        push = Instruction.create_i32(Code.PUSHQ_IMM32, (value + (1 << 31)) % (1 << 32) - (1 << 31))
        return encode(push, only(insn, Role.IMMEDIATE))
    register = RegisterExt.full_register(op.op1_register)
    # For bts and its kin, a bit number in a register also changes the address.
    if (
        not RegisterExt.is_gpr64(register)
        or op.op1_register in HIGH_BYTES
        or operation >= Store.BTS
    ):
        raise ValueError("the monitor has no such form")
    return encode(Instruction.create_reg(Code.PUSH_R64, register))


def counted(insn: Insn, routine: str) -> tuple[Piece, ...]:
    """Replace a reference-count update with a call of `routine`, which takes only the address."""
    address = encode(address_of(insn.op, Register.RSI))
    return saving(Register.RSI, address, jump(Import(routine), CALL))


def unless_clear(insn: Insn) -> tuple[Piece, ...] | None:
    """Replace a 32-bit store of zero with one that is skipped if already zero. Keeps the flags."""
    op = insn.op
    if op.memory_base == Register.RCX:
        return None
    place = MemoryOperand(op.memory_base, displ=x86.displacement(op), displ_size=1)
    load, store = (
        encode(Instruction.create_reg_mem(Code.MOV_R32_RM32, Register.ECX, place)),
        encode(op),
    )
    return saving(Register.RCX, load, Piece(bytes((JRCXZ, len(store.code)))), store)


def checked_if(
    flag: Target, bit: int, insn: Insn, code: bytes, routine: str
) -> tuple[Piece, ...] | None:
    """Like `checked` if a bit of a per-CPU byte is set, else the store. Overwrites the flags."""
    if (slow := checked(insn, routine)) is None:
        return None
    store, over = verbatim(insn, code), Piece(bytes((JMP, sum(len(piece.code) for piece in slow))))
    # testb $BIT, %gs:FLAG(%rip)
    field = Field(3, elf.R_PC32, flag, -REL32 - 1)
    test = Piece(b"\x65\xf6\x05" + bytes(REL32) + bytes((bit,)), (field,))
    pieces = (test, Piece(bytes((JNE, len(code) + len(over.code)))), store, over, *slow)
    return None if sequences(known_bytes(pieces)) else pieces


def checked(insn: Insn, routine: str = "kofferdam_store") -> tuple[Piece, ...] | None:
    """Replace a store with a call of `routine`. None if the store cannot be replaced.

    The code pushes the value, %rsi and the store's Form, and passes the address in %rsi.
    """
    op = insn.op
    operation = OPERATIONS[op.mnemonic]
    form = operation + Form.SIZE * (MemorySizeExt.size(op.memory_size).bit_length() - 1)
    form += Form.LOCKED * op.has_lock_prefix + Form.PER_CPU * (op.segment_prefix == Register.GS)
    if op.memory_base == Register.RSP:
        return None
    try:
        value = _push_value(insn, operation)
        address = encode(address_of(op, Register.RSI), only(insn, Role.MEMORY))
    except (ValueError, OverflowError):
        return None
    call = saving(
        Register.RSI,
        address,
        encode(Instruction.create_i32(Code.PUSHQ_IMM32, form)),
        jump(Import(routine), CALL, SLOT),
        encode(DROP, depth=SLOT),
    )
    last = DROP
    if operation in RETURNS_OLD_VALUE:
        last = Instruction.create_reg(Code.POP_R64, RegisterExt.full_register(op.op1_register))
    pieces = (value, *(p._replace(depth=p.depth + SLOT) for p in (*call, encode(last))))
    return None if sequences(known_bytes(pieces)) else pieces
