"""Find the imported variables that a module writes by name."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from iced_x86 import FlowControl, MemorySizeExt, Mnemonic, OpKind, Register, RegisterExt

from kofferdam.lifter import x86
from kofferdam.lifter.code import Code, Insn, Role
from kofferdam.lifter.flow.stores import writes_operand
from kofferdam.lifter.module import Import

# The only paravirt operation that writes through a pointer to static data releases a spin lock.
SPINLOCK_SIZE = 4


class NamedStore(NamedTuple):
    symbol: str
    offset: int
    # None when an index register is involved, so that any part of the symbol may be meant.
    size: int | None


def is_paravirt_call(insn: Insn) -> bool:
    memory = insn.reference(Role.MEMORY)
    return (
        insn.op.flow_control == FlowControl.INDIRECT_CALL
        and insn.op.memory_base in (Register.RIP, Register.NONE)
        and insn.op.memory_index == Register.NONE
        and memory is not None
        and isinstance(memory.target, Import)
        and memory.target.name == x86.PARAVIRT_TABLE
    )


def _store(insn: Insn, base: Import, *, indexed: bool) -> NamedStore:
    if indexed or insn.op.memory_index != Register.NONE:
        return NamedStore(base.name, 0, None)
    return NamedStore(base.name, base.addend, MemorySizeExt.size(insn.op.memory_size))


def named_stores(code: Code) -> Iterator[NamedStore]:
    """Stores whose operand names an import, or uses a register loaded with one just before."""
    held: dict[int, Import] = {}
    for insn in code.instructions:
        if not held and (not insn.references or insn.references[0].role is Role.BRANCH):
            continue
        op = insn.op
        memory, immediate = insn.reference(Role.MEMORY), insn.reference(Role.IMMEDIATE)
        if writes_operand(op) and not x86.is_per_cpu(op):
            if memory and isinstance(memory.target, Import):
                indexed = op.memory_base not in (Register.NONE, Register.RIP)
                yield _store(insn, memory.target, indexed=indexed)
            elif base := held.get(op.memory_base):
                moved = Import(base.name, base.addend + x86.displacement(op))
                yield _store(insn, moved, indexed=False)
        if is_paravirt_call(insn) and (lock := held.get(Register.RDI)):
            yield NamedStore(lock.name, lock.addend, SPINLOCK_SIZE)

        if op.flow_control not in (FlowControl.NEXT, FlowControl.CONDITIONAL_BRANCH):
            held.clear()
        for register in x86.written_registers(op):
            held.pop(register, None)
        loads_address = op.mnemonic == Mnemonic.MOV and op.op0_kind == OpKind.REGISTER
        if loads_address and immediate and isinstance(immediate.target, Import):
            held[RegisterExt.full_register(op.op0_register)] = immediate.target
