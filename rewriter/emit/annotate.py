"""Give new code the side tables that objtool would: ORC, return sites and retpoline sites."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from iced_x86 import Decoder, Instruction, Mnemonic, Register

from kofferdam.kallsyms import elf
from kofferdam.lifter import tables, x86
from kofferdam.lifter.flow.depth import growth, stack_depths
from kofferdam.lifter.flow.graph import Flow, Graph, Node, SideEdges
from kofferdam.lifter.module import Import, Place, Target
from kofferdam.lifter.modules.stack import SLOT
from kofferdam.lifter.orc import RETURN_ADDRESS, OrcFormat
from kofferdam.rewriter.emit.editor import ObjectEditor, relative_row
from kofferdam.rewriter.emit.pieces import REL32
from kofferdam.support.errors import KofferdamError


def _growth(op: Instruction) -> int:
    sets_rbp = op.op0_register == Register.RBP and Register.RBP in x86.written_registers(op)
    if sets_rbp and op.mnemonic != Mnemonic.POP:
        raise KofferdamError(f"cannot unwind through `{op}`, which changes rbp")
    if (step := growth(op)) is None:
        raise KofferdamError(f"cannot unwind through `{op}`")
    return step


def _depth_after(op: Instruction, depth: int) -> int:
    """The stack depth after `op`. A negative depth counts from rbp, which points to saved rbp."""
    takes_rsp = op.mnemonic == Mnemonic.MOV and op.op1_register == Register.RSP
    if depth > 0:
        return -depth if takes_rsp and op.op0_register == Register.RBP else depth + _growth(op)
    pops_rbp = op.mnemonic == Mnemonic.POP and op.op0_register == Register.RBP
    return -depth - SLOT if pops_rbp or op.mnemonic == Mnemonic.LEAVE else depth


def _checked_depth_after(place: Place, node: Node[Place], depth: int) -> int:
    after = _depth_after(node.op, depth)
    leaves = node.target is not None and node.flow in (Flow.TAIL_CALL, Flow.RETURN)
    if leaves and after > RETURN_ADDRESS:
        raise KofferdamError(f"new code +{place.offset:#x} leaves with its frame in place")
    return after


class _NewCode(Graph[Place]):
    """The graph of the sections that have been added to an object."""

    # New code has no entries in the bug table.
    resumes_after_traps = False

    def __init__(self, editor: ObjectEditor, sections: Iterable[int]) -> None:
        super().__init__(SideEdges())
        self.editor = editor
        self.ops = {
            Place(index, op.ip): op
            for index in sections
            for op in Decoder(64, bytes(editor.data(index)))
        }

    def target(self, place: Place) -> Target | None:
        """Where a direct branch leads: a place in the object, or an import."""
        op = self.ops[place]
        if not x86.is_direct_branch(op):
            return None
        relocation = self.editor.relocations.get(place.section, {}).get(op.next_ip - REL32)
        if relocation is None or op.len <= REL32:
            return Place(place.section, op.near_branch_target)
        symbol = self.editor.symbols[relocation.symbol]
        if symbol.section == elf.SHN_UNDEF:
            return Import(symbol.name)
        return Place(symbol.section, symbol.value + relocation.addend + REL32)

    def name(self, target: Target | None) -> str:
        return target.name if isinstance(target, Import) else ""

    def _decode(self, at: Place) -> Node[Place] | None:
        op = self.ops.get(at)
        return None if op is None else self._link(at, op, at.plus(op.len), self.target(at))

    def _is_tail_call(self, target: Place) -> bool:
        return target not in self.ops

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
    """Add ORC, return sites and retpoline sites for the code in `sections`.

    The code may use rbp only as a frame pointer, and its symbols must start at `first_symbol`.
    `hints` gives the stack depth at places where it does not follow from the control flow.
    """
    code = _NewCode(editor, sections)
    symbols = editor.symbols[first_symbol:]
    starts = (Place(s.section, s.value) for s in symbols if s.type == elf.STT_FUNC)
    functions = (place for place in starts if place in code.ops)
    rows = list(code.orc_rows(stack_depths(code, functions, _checked_depth_after, hints)))
    editor.append_rows(tables.ORC_ADDRESSES, (relative_row(place) for place, _ in rows))
    editor.append_rows(tables.ORC_STATES, ((orc.encode(depth), ()) for _, depth in rows))

    imports = {place: name for place in code.ops if (name := code.name(code.target(place)))}
    returns = (place for place, name in imports.items() if name == x86.RETURN_THUNK)
    retpolines = (place for place, name in imports.items() if name.startswith(x86.INDIRECT_THUNK))
    editor.append_rows(tables.RETURN_SITES, map(relative_row, returns))
    editor.append_rows(tables.RETPOLINE_SITES, map(relative_row, retpolines))
