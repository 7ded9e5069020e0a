"""Guards: the code that replaces a privileged instruction that is there on purpose."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from iced_x86 import Code, Instruction, Mnemonic, OpKind, Register

from kofferdam.lifter import x86
from kofferdam.lifter.code import Insn
from kofferdam.lifter.module import Import
from kofferdam.lifter.modules.stack import SLOT
from kofferdam.rewriter import abi
from kofferdam.rewriter.emit.assembler import assemble
from kofferdam.rewriter.emit.pieces import Field, Piece, encode, jump, sequences, verbatim
from kofferdam.rewriter.patching.tactics import address_of, resized, saving, under_push
from kofferdam.sgt.keys import CORE_RIGHTS

MSR_WRITES = (b"\x0f\x30", b"\x0f\x01\xc6")
IGNORED_PREFIXES = bytes((0x2E, 0x3E, *range(0x40, 0x50)))
STORES = frozenset({Mnemonic.SGDT, Mnemonic.SIDT, Mnemonic.SLDT, Mnemonic.STR})
# The gatekeeper's routines, which take the operand in rdi.
CONTROL_REGISTERS = {
    Register.CR0: "kofferdam_load_cr0",
    Register.CR2: "kofferdam_load_cr2",
    Register.CR3: "kofferdam_load_cr3",
    Register.CR4: "kofferdam_load_cr4",
}
TABLES = {Mnemonic.LGDT: "kofferdam_load_gdt", Mnemonic.LIDT: "kofferdam_load_idt"}
SELECTORS = {Mnemonic.LLDT: "kofferdam_load_ldt", Mnemonic.LTR: "kofferdam_load_tr"}
IN_BRING_UP = {
    Register.CR0: "pin_bit cr0, 16,",
    Register.CR3: "boot_root",
    Register.CR4: "pin_bit cr4, 24,",
}
CALL, PUSHF, POPF, JNE, JMP = b"\xe8", b"\x9c", b"\x9d", 0x75, 0xEB


@cache
def _template(line: str) -> Piece:
    file = assemble(
        Path(__file__).with_suffix(".S"), {"CORE": CORE_RIGHTS, **abi.CONSTANTS}, [".text", line]
    )
    fields = (
        Field(r.offset, r.type, Import(file.symbols[r.symbol].name), r.addend)
        for r in file.relocations_of(file.index(".text") or 0)
    )
    access = next((symbol.value for symbol in file.symbols if symbol.name == "access"), None)
    return Piece(file.data(".text"), tuple(fields), access=access)


def _routine(insn: Insn) -> tuple[str, Instruction] | None:
    """The monitor's routine that emulates `insn`, and an instruction that loads its rdi."""
    op = under_push(insn.op)
    if op.code == Code.MOV_CR_R64 and op.op0_register in CONTROL_REGISTERS:
        move = Instruction.create_reg_reg(Code.MOV_RM64_R64, Register.RDI, op.op1_register)
        return (
            None if op.op1_register == Register.RSP else (CONTROL_REGISTERS[op.op0_register], move)
        )
    if op.mnemonic in TABLES and not op.segment_prefix:
        return TABLES[op.mnemonic], address_of(op, Register.RDI)
    if op.mnemonic not in SELECTORS:
        return None
    routine = SELECTORS[op.mnemonic]
    op.code, op.op1_kind = Code.MOVZX_R32_RM16, op.op0_kind
    if op.op0_kind == OpKind.REGISTER:
        op.op1_register = resized(op.op0_register, 16)
    op.op0_kind, op.op0_register = OpKind.REGISTER, Register.EDI
    return routine, op


def _denied_to_compartments(store: Piece) -> tuple[Piece, ...]:
    leave = Piece(bytes((JMP, len(POPF))))
    skipped = len(POPF) + len(store.code) + len(leave.code)
    return (
        Piece(PUSHF),
        jump(Import("kofferdam_may_store"), CALL, SLOT),
        Piece(bytes((JNE, skipped)) + POPF, depth=SLOT),
        store,
        leave,
        Piece(POPF, depth=SLOT),
    )


def guard(insn: Insn, code: bytes, *, stackless: bool) -> tuple[Piece, ...] | None:
    """The guard for `insn`, or None if none fits. `stackless` is for entry code and bring-up."""
    op = insn.op
    if op.code == Code.MOV_R64_CR:  # needs no guard, but the prover cannot model it either
        return (verbatim(insn, code),)
    if (bare := code.lstrip(IGNORED_PREFIXES)) in MSR_WRITES:
        return (_template(f"guard_msr {', '.join(map(str, bare))}"),)
    if stackless and op.code == Code.MOV_CR_R64 and op.op0_register in IN_BRING_UP:
        register = format(op, "g").split("%")[1].rstrip(",")
        return (_template(f"{IN_BRING_UP[op.op0_register]} {register}"),)
    # An operand on the stack proves that the code has a stack after all.
    if stackless and not (x86.has_memory_operand(op) and op.memory_base == Register.RSP):
        return None
    # The operand's bytes are copied unchanged, so they must contain no sequence.
    if any(match.offset > code.index(0x0F) for match in sequences(verbatim(insn, code).known)):
        return None
    if op.mnemonic in STORES:
        return _denied_to_compartments(verbatim(insn, code))
    if found := _routine(insn):
        call: tuple[Piece, ...] = (jump(Import(found[0]), CALL),)
        # Only a move to a control register leaves the flags undefined.
        if op.code != Code.MOV_CR_R64:
            call = Piece(PUSHF), call[0]._replace(depth=SLOT), Piece(POPF, depth=SLOT)
        return saving(Register.RDI, encode(found[1], insn), *call)
    return None
