"""Follow an integer argument through a function, and note what it is tested against."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from iced_x86 import Instruction, Mnemonic, OpKind, Register, RegisterExt

from kofferdam.lifter import x86
from kofferdam.lifter.code import Function, Insn, Role
from kofferdam.lifter.flow.dataflow import keep_first, solve
from kofferdam.lifter.flow.graph import Flow
from kofferdam.lifter.flow.module_graph import ModuleGraph
from kofferdam.lifter.module import Import, Place

# Paths multiply, so a walk gives up after this many instructions.
MAX_STEPS = 20_000
MOVES = frozenset({Mnemonic.MOV, Mnemonic.MOVZX, Mnemonic.MOVSX, Mnemonic.MOVSXD})
IMMEDIATES = range(OpKind.IMMEDIATE8, OpKind.IMMEDIATE32TO64 + 1)
HIGH_BYTES = frozenset({Register.AH, Register.BH, Register.CH, Register.DH})


class Copy(NamedTuple):
    """A register that holds the argument plus `bias`, or with no bias a multiple of it."""

    bias: int | None = 0
    # The register's upper half still holds what the caller passed.
    whole: bool = True


Copies = Mapping[int, Copy]
# An instruction, the registers that hold copies, and whether the argument has been compared yet.
# Biases are left out, or a loop that counts the argument down would never end.
_Point = tuple[Place, frozenset[int], bool]


@dataclass
class Uses:
    constants: set[int] = field(default_factory=set)
    # The masks that `test` or `and` applies to the argument.
    masks: set[int] = field(default_factory=set)
    # On some path, the argument indexes memory before it has been compared with anything.
    unchecked_index: bool = False
    # All 64 bits of the register matter.
    wide: bool = False


def register(op: Instruction, operand: int) -> int | None:
    """The full register whose low bits are this operand."""
    if operand >= op.op_count or op.op_kind(operand) != OpKind.REGISTER:
        return None
    found = op.op_register(operand)
    return None if found in HIGH_BYTES else RegisterExt.full_register(found)


def width(op: Instruction, operand: int = 0) -> int:
    return 8 * RegisterExt.size(op.op_register(operand))


def immediate(insn: Insn) -> int | None:
    """The constant last operand, read as signed at the width of the first, a register."""
    op = insn.op
    if op.op_count < 2 or op.op_kind(op.op_count - 1) not in IMMEDIATES:
        return None
    if op.op0_kind != OpKind.REGISTER or insn.reference(Role.IMMEDIATE):
        return None
    return wrap(op.immediate(op.op_count - 1), width(op), signed=True)


def wrap(value: int, bits: int, *, signed: bool) -> int:
    value %= 1 << bits
    return value - (1 << bits) if signed and value >> bits - 1 else value


def held(copies: Copies, op: Instruction, operand: int) -> Copy | None:
    return copies.get(register(op, operand) or Register.NONE)


def _addressed(copies: Copies, op: Instruction) -> tuple[Copy | None, Copy | None]:
    base, index = map(RegisterExt.full_register, (op.memory_base, op.memory_index))
    return copies.get(base), copies.get(index)


def _result(insn: Insn, copies: Copies, bits: int) -> Copy | None:
    """What an instruction leaves in its first operand, if that follows from the argument."""
    op, number = insn.op, immediate(insn)
    first, second = held(copies, op, 0), held(copies, op, 1)
    multiple = Copy(None, whole=False)
    if op.mnemonic in MOVES:
        if second and width(op, 1) >= bits:
            return second._replace(whole=second.whole and width(op, 1) == 64)
    elif op.mnemonic == Mnemonic.LEA:
        base, index = _addressed(copies, op)
        if base and base.bias is not None and not op.memory_index and not insn.references:
            return Copy(base.bias + x86.displacement(op), base.whole and width(op) == 64)
        if index and (op.memory_index_scale > 1 or index.bias is None):
            return multiple
        return multiple if base and base.bias is None else None
    elif op.mnemonic in (Mnemonic.ADD, Mnemonic.SUB):
        if first and first.bias is not None and number is not None:
            step = number if op.mnemonic == Mnemonic.ADD else -number
            return Copy(first.bias + step, first.whole and width(op) == 64)
        return multiple if any(copy and copy.bias is None for copy in (first, second)) else None
    elif op.mnemonic in (Mnemonic.SHL, Mnemonic.IMUL) and number is not None:
        return multiple if (second if op.op_count == 3 else first) else None
    return None


def is_fentry(insn: Insn) -> bool:
    return insn.branch_target == Import(x86.FENTRY)


def copies_after(insn: Insn, copies: Copies, bits: int) -> Copies:
    """Which registers hold an argument of this many bits once the instruction has run."""
    op = insn.op
    if x86.is_call(op):
        return {r: copy for r, copy in copies.items() if r in x86.CALLEE_SAVED or is_fentry(insn)}
    if op.mnemonic == Mnemonic.CDQE and bits <= 32 and Register.RAX in copies:
        return {**copies, Register.RAX: copies[Register.RAX]._replace(whole=False)}
    written, target = x86.written_registers(op), register(op, 0)
    kept = {r: copy for r, copy in copies.items() if r not in written}
    if target and width(op) >= bits and (result := _result(insn, copies, bits)):
        kept[target] = result
    return kept


def _note_test(insn: Insn, copies: Copies, uses: Uses) -> bool:
    """Record what an instruction tests, and say whether it can bound the argument."""
    op, number = insn.op, immediate(insn)
    if op.mnemonic not in (Mnemonic.CMP, Mnemonic.TEST, Mnemonic.AND):
        return False
    for operand in (0, 1):
        if copy := held(copies, op, operand):
            uses.wide |= copy.whole and width(op, operand) == 64
            if op.mnemonic != Mnemonic.CMP:
                if number is not None and copy.bias == 0:
                    uses.masks.add(wrap(number, width(op), signed=False))
                return number is not None and number < 0
            if number is not None and copy.bias is not None:
                # Compilers test `low <= x && x <= high` as `x - low <= high - low`, unsigned.
                uses.constants |= {number - copy.bias, -copy.bias} if copy.bias else {number}
            return True
    return False


def _index(insn: Insn, copies: Copies) -> Copy | None:
    op = insn.op
    if op.mnemonic in (Mnemonic.LEA, Mnemonic.NOP) or not x86.has_memory_operand(op):
        return None
    base, index = _addressed(copies, op)
    # A plain base register is a pointer, unless the displacement is the table's address.
    return index or (base if base and (base.bias is None or insn.reference(Role.MEMORY)) else None)


def argument_uses(graph: ModuleGraph, function: Function, position: int, bits: int) -> Uses:
    """`position` counts registers from 0. Only tail calls are followed, and no stack slots."""
    uses, steps = Uses(), count(1)

    def step(point: _Point, copies: Copies) -> Iterator[tuple[_Point, Copies]]:
        place, _, compared = point
        insn, node = graph.code.at(place), graph.node(place)
        if insn is None or node is None or next(steps) > MAX_STEPS:
            return
        if index := _index(insn, copies):
            uses.unchecked_index |= not compared
            uses.wide |= index.whole
        compared |= _note_test(insn, copies, uses)
        after = copies_after(insn, copies, bits)
        onward = node.pass_on(copies, after)
        if node.flow is Flow.TAIL_CALL and isinstance(node.target, Place):
            onward.append((node.target, after))
        # The driver takes the last edge first, and that should be the fall-through.
        yield from (((to, frozenset(kept), compared), kept) for to, kept in onward[::-1] if kept)

    first: Copies = {x86.ARGUMENTS[position]: Copy()}
    solve([((function.place, frozenset(first), False), first)], step, keep_first)
    return uses
