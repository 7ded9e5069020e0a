"""Lay stubs out in a section, with the ORC and exception entries of the code they replace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from kofferdam.kallsyms import elf
from kofferdam.lifter import tables, x86
from kofferdam.lifter.module import Import, Place, Target
from kofferdam.lifter.orc import RETURN_ADDRESS, SP_REG_MASK, STATE, OrcFormat
from kofferdam.rewriter.emit.editor import ObjectEditor, relative_row
from kofferdam.rewriter.emit.pieces import INT3, Field, Piece, jump
from kofferdam.rewriter.patching.eliminate import Patch, Step

EXCEPTIONS = "__ex_table"
FIXUP = 4


@dataclass
class Stubs:
    """Offsets are from the start of `code`. Targets are still those of the original code."""

    code: bytearray = field(default_factory=bytearray)
    fields: list[Field] = field(default_factory=list)
    states: dict[int, bytes] = field(default_factory=dict)
    # For each instruction that may fault: its offset, the original's exception-table entry, and the
    # offset of its own recovery code, or None to use the original's fix-up.
    faults: list[tuple[int, tables.Entry, int | None]] = field(default_factory=list)
    # Where each patch's stub starts.
    starts: dict[Patch, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Origin:
    """The side tables of the code that instructions are moved out of."""

    orc: OrcFormat
    state_at: Callable[[Place], bytes]
    exceptions: Mapping[Place, tables.Entry]

    def state(self, place: Place | None, pushed: int) -> bytes:
        if place is None:
            return self.orc.encode(RETURN_ADDRESS)
        if not pushed:
            return self.state_at(place)
        depth, base, flags = STATE.unpack(self.state_at(place))
        from_rsp = not (flags ^ self.orc.call_flags) & SP_REG_MASK
        return STATE.pack(depth + pushed * from_rsp, base, flags)


def _append(stubs: Stubs, origin: Origin, place: Place | None, piece: Piece) -> int:
    start = len(stubs.code)
    stubs.states[start] = origin.state(place, piece.depth)
    stubs.fields += (f._replace(offset=start + f.offset) for f in piece.fields)
    stubs.code += piece.code
    return start


def lay_out(patches: Iterable[Patch], origin: Origin) -> Stubs:
    stubs = Stubs()
    for patch in (patch for patch in patches if patch.stub):
        stubs.starts[patch] = len(stubs.code)
        accesses: list[tuple[Step, Piece, int]] = []
        for step in patch.stub:
            for piece in step.pieces:
                start = _append(stubs, origin, step.origin, piece)
                if piece.access is not None:
                    accesses.append((step, piece, start + piece.access))
        stubs.code.append(INT3)
        for step, piece, access in accesses:
            if entry := step.origin and origin.exceptions.get(step.origin):
                recovery = None
                # Before the fix-up, repeat the last piece, which restores the scratch register.
                if piece.depth:
                    recovery = _append(stubs, origin, step.origin, step.pieces[-1])
                    _append(stubs, origin, step.origin, jump(entry.fields[FIXUP]))
                    stubs.code.append(INT3)
                stubs.faults.append((access, entry, recovery))
    stubs.states[len(stubs.code)] = origin.orc.encode(None)
    return stubs


def install(
    editor: ObjectEditor, start: Place, stubs: Stubs, resolve: Callable[[Target], Target]
) -> None:
    """Add the relocations and side tables for code that lies at `start` already."""
    for offset, kind, target, addend in stubs.fields:
        editor.relocate(start.plus(offset), kind, resolve(target), addend)
        if target == Import(x86.RETURN_THUNK):
            editor.append_rows(tables.RETURN_SITES, [relative_row(start.plus(offset - 1))])
    editor.append_rows(tables.ORC_ADDRESSES, (relative_row(start.plus(at)) for at in stubs.states))
    editor.append_rows(tables.ORC_STATES, ((state, ()) for state in stubs.states.values()))
    for access, entry, recovery in stubs.faults:
        targets = {at: resolve(target) for at, target in entry.fields.items()}
        targets[0] = start.plus(access)
        if recovery is not None:
            targets[FIXUP] = start.plus(recovery)
        fields = [(at, elf.R_PC32, target) for at, target in targets.items()]
        editor.append_rows(EXCEPTIONS, [(entry.data, fields)])


def add_stub_symbol(editor: ObjectEditor, stub: Place, function: str) -> None:
    """Name a stub, for stack traces and for the monitor, which decodes from the nearest symbol."""
    editor.add_symbol(
        elf.Symbol(f"__kofferdam_moved_{function}", elf.STB_LOCAL, elf.STT_NOTYPE, *stub)
    )
