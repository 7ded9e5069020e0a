"""Give new code the side tables that objtool would: ORC, return sites and retpoline sites."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from iced_x86 import Decoder, FlowControl, Instruction, Mnemonic, Register

from kofferdam.kallsyms import elf
from kofferdam.lifter import tables, x86
from kofferdam.lifter.module import Place
from kofferdam.lifter.modules.stack import SLOT
from kofferdam.lifter.orc import RETURN_ADDRESS, OrcFormat
from kofferdam.rewriter.emit.editor import ObjectEditor, relative_row
from kofferdam.rewriter.emit.pieces import REL32
from kofferdam.support.errors import KofferdamError

ENDS_FLOW = frozenset(
    {
        FlowControl.UNCONDITIONAL_BRANCH,
        FlowControl.INDIRECT_BRANCH,
        FlowControl.RETURN,
        FlowControl.EXCEPTION,
        FlowControl.INTERRUPT,
    }
)
SOFTWARE_INTERRUPT = Mnemonic.INT


def _growth(op: Instruction) -> int:
    """Bytes by which an instruction deepens the stack, seen from the instruction after it."""
    if op.mnemonic in (Mnemonic.PUSH, Mnemonic.POP, Mnemonic.PUSHFQ, Mnemonic.POPFQ):
        return -op.stack_pointer_increment
    if op.op0_register == Register.RBP and Register.RBP in x86.written_registers(op):
        raise KofferdamError(f"cannot unwind through `{op}`, which changes rbp")
    if op.op0_register != Register.RSP or Register.RSP not in x86.written_registers(op):
        return 0
    if op.mnemonic == Mnemonic.LEA and op.memory_base == Register.RSP:
        return -x86.displacement(op)
    if op.mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and op.op1_register == Register.NONE:
        amount = x86.signed(op.immediate(1) % (1 << 64))
        return amount if op.mnemonic == Mnemonic.SUB else -amount
    raise KofferdamError(f"cannot unwind through `{op}`")


def _depth_after(op: Instruction, depth: int) -> int:
    """A negative depth is counted from rbp, which then points to its own saved value."""
    takes_rsp = op.mnemonic == Mnemonic.MOV and op.op1_register == Register.RSP
    if depth > 0:
        return -depth if takes_rsp and op.op0_register == Register.RBP else depth + _growth(op)
    pops_rbp = op.mnemonic == Mnemonic.POP and op.op0_register == Register.RBP
    return -depth - SLOT if pops_rbp or op.mnemonic == Mnemonic.LEAVE else depth


class _NewCode:
    def __init__(self, editor: ObjectEditor, sections: Iterable[int]) -> None:
        self.editor = editor
        self.ops = {
            Place(index, op.ip): op
            for index in sections
            for op in Decoder(64, bytes(editor.data(index)))
        }

    def target(self, place: Place) -> Place | str | None:
        """Where a direct branch leads: a place in the object, or an import's name."""
        op = self.ops[place]
        if not x86.is_direct_branch(op):
            return None
        relocation = self.editor.relocations.get(place.section, {}).get(op.next_ip - REL32)
        if relocation is None or op.len <= REL32:
            return Place(place.section, op.near_branch_target)
        symbol = self.editor.symbols[relocation.symbol]
        if symbol.section == elf.SHN_UNDEF:
            return symbol.name
        return Place(symbol.section, symbol.value + relocation.addend + REL32)

    def depths(
        self, starts: Iterable[tuple[Place, int]], hints: Mapping[Place, int]
    ) -> dict[Place, int]:
        """Follow every path from places whose depth is known."""
        found: dict[Place, int] = {}
        pending = [*starts, *hints.items()]
        while pending:
            place, depth = pending.pop()
            depth = hints.get(place, depth)
            if place in found:
                if found[place] != depth:
                    raise KofferdamError(f"two stack depths meet at new code +{place.offset:#x}")
                continue
            found[place] = depth
            op = self.ops[place]
            depth = _depth_after(op, depth)
            target = self.target(place)
            depth_at_target = RETURN_ADDRESS if x86.is_call(op) else depth
            if isinstance(target, Place) and target in self.ops:
                pending.append((target, depth_at_target))
            elif target is not None and depth_at_target > RETURN_ADDRESS:
                raise KofferdamError(f"new code +{place.offset:#x} leaves with its frame in place")
            if op.flow_control not in ENDS_FLOW or op.mnemonic == SOFTWARE_INTERRUPT:
                pending.append((place.plus(op.len), depth))
        return found

    def orc_rows(self, depths: dict[Place, int]) -> Iterator[tuple[Place, int | None]]:
        previous = None
        for place, op in self.ops.items():
            depth = depths.get(place, previous)
            if depth != previous:
                yield place, depth
            previous = depth
            if (end := place.plus(op.len)) not in self.ops:
                yield end, None
                previous = None


def annotate(
    editor: ObjectEditor,
    sections: Iterable[int],
    orc: OrcFormat,
    hints: Mapping[Place, int],
    first_symbol: int = 0,
) -> None:
    """The code must use rbp for nothing but a frame, and have symbols from `first_symbol` on.

    `hints` gives the depth at places where it does not follow from the path that leads there.
    """
    code = _NewCode(editor, sections)
    symbols = editor.symbols[first_symbol:]
    starts = (Place(s.section, s.value) for s in symbols if s.type == elf.STT_FUNC)
    known = ((place, RETURN_ADDRESS) for place in starts if place in code.ops)
    rows = list(code.orc_rows(code.depths(known, hints)))
    editor.append_rows(tables.ORC_ADDRESSES, (relative_row(place) for place, _ in rows))
    editor.append_rows(tables.ORC_STATES, ((orc.encode(depth), ()) for _, depth in rows))

    imports = {place: t for place in code.ops if isinstance(t := code.target(place), str)}
    returns = (place for place, name in imports.items() if name == x86.RETURN_THUNK)
    retpolines = (place for place, name in imports.items() if name.startswith(x86.INDIRECT_THUNK))
    editor.append_rows(tables.RETURN_SITES, map(relative_row, returns))
    editor.append_rows(tables.RETPOLINE_SITES, map(relative_row, retpolines))
