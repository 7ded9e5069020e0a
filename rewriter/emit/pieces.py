"""Pieces: machine code with no address yet, which the rewriting tactics take and produce."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from iced_x86 import Encoder, Instruction

from kofferdam.kallsyms import elf
from kofferdam.lifter import x86
from kofferdam.lifter.code import Insn, Role
from kofferdam.lifter.module import Place, Target
from kofferdam.lifter.sequences import sensitive

INT3 = 0xCC
# A one-byte nop would itself complete `0f 00` to an lldt.
NOP = b"\x66\x90"
JUMP_SIZE, REL32 = 5, 4
# The relocation type of a short branch. Used only for a proof's original code, never in a file.
R_PC8 = 15


class Tactic(Enum):
    """How a sensitive sequence is removed. docs/internals/sequences.md describes each tactic."""

    REENCODE = "re-encoding"
    REASSIGN = "register reassignment"
    SPLIT = "split constant"
    PAD = "padding"
    VENEER = "veneer"
    MOVE = "out of line"
    GUARD = "guard"
    ERASE = "erased"
    # CHECK and HOOK remove no sequence: see patching/stores.py and plan/creds.py.
    CHECK = "checked store"
    HOOK = "hook"

    @property
    def is_for_sequence(self) -> bool:
        return self not in (Tactic.CHECK, Tactic.HOOK)


class Field(NamedTuple):
    """Bytes of a piece that a relocation will fill."""

    offset: int
    type: int
    target: Target
    addend: int = 0

    @property
    def span(self) -> range:
        return range(self.offset, self.offset + elf.RELOCATION_SIZES.get(self.type, 1))


class Piece(NamedTuple):
    code: bytes
    fields: tuple[Field, ...] = ()
    # How many bytes deeper the stack is, as this piece starts, than at the original instruction.
    depth: int = 0
    # The offset of the instruction that faults where the original would have.
    access: int | None = None

    @property
    def known(self) -> bytes:
        """The code with its relocated bytes set to int3, which is part of no sequence."""
        code = bytearray(self.code)
        for field in self.fields:
            code[field.span.start : field.span.stop] = [INT3] * len(field.span)
        return bytes(code)


def known_bytes(pieces: Iterable[Piece]) -> bytes:
    return b"".join(piece.known for piece in pieces)


def sequences(code: bytes) -> list[sensitive.Match]:
    return [match for match in sensitive.find(code) if not match.kind.is_neighbour]


def touches(code: bytes, span: range) -> bool:
    """Whether a sequence overlaps the span or, if the span is empty, straddles its position."""
    return any(m.offset < span.stop and m.offset + m.size > span.start for m in sequences(code))


def long_nop(size: int) -> bytes:
    """Padding as a single instruction."""
    return b"\x90".rjust(size, b"\x66") if size > 0 else b""


def jump(target: Target, opcode: bytes = b"\xe9", depth: int = 0) -> Piece:
    return Piece(opcode + bytes(REL32), (Field(len(opcode), elf.R_PC32, target, -REL32),), depth)


def _field(op: Instruction, role: Role, offset: int, size: int, end: int, target: Target) -> Field:
    if role is Role.BRANCH or (role is Role.MEMORY and op.is_ip_rel_memory_operand):
        return Field(offset, elf.R_PC32 if size == REL32 else R_PC8, target, offset - end)
    return Field(offset, elf.R_64 if size == 8 else elf.R_32S, target)


def verbatim(insn: Insn, code: bytes) -> Piece:
    start = insn.place.offset
    fields = (
        _field(insn.op, r.role, r.field - start, r.size, len(code), r.target)
        for r in insn.references
    )
    return Piece(code, tuple(fields), access=0)


def encode(op: Instruction, source: Insn | None = None, depth: int = 0) -> Piece:
    """Encode an instruction, with relocations to the same targets as those of `source`.

    Raises ValueError if it cannot be encoded.
    """
    encoder = Encoder(64)
    size = encoder.encode(op, source.op.ip if source else 0)
    layout = encoder.get_constant_offsets()
    fields = []
    for role, _, wanted, target in source.references if source else ():
        if role is Role.MEMORY:
            offset, width = layout.displacement_offset, layout.displacement_size
        else:
            offset, width = layout.immediate_offset, layout.immediate_size
        if width < (REL32 if x86.is_direct_branch(op) else wanted):
            raise ValueError("the relocated field is gone")
        fields.append(_field(op, role, offset, width, size, target))
    return Piece(bytes(encoder.take_buffer()), tuple(fields), depth)


class StandIns:
    """Gives made-up addresses to a window of code and to its targets, for a proof.

    The addresses do not depend on where the window really is, so equal cases share one proof.
    """

    WINDOW, STUB, OTHERS = 0x400000, 0x500000, 0x600000
    NEAR, SPACING = 0x40, 0x10000

    def __init__(self, start: Place, size: int, stub: Target) -> None:
        self._addresses = {
            start: self.WINDOW,
            start.plus(size): self.WINDOW + size,
            stub: self.STUB,
        }

    def link(self, pieces: Sequence[Piece], address: int) -> tuple[int, bytes]:
        for field in (f for piece in pieces for f in piece.fields if f.type == R_PC8):
            self._addresses.setdefault(field.target, self.WINDOW + self.NEAR + len(self._addresses))
        code = bytearray()
        for piece in pieces:
            start = len(code)
            code += piece.code
            for field in piece.fields:
                fresh = self.OTHERS + self.SPACING * len(self._addresses)
                value = self._addresses.setdefault(field.target, fresh) + field.addend
                at, size = start + field.offset, len(field.span)
                if field.type in (*elf.PC_RELATIVE, R_PC8):
                    value -= address + at
                code[at : at + size] = value.to_bytes(size, "little", signed=True)
        return address, bytes(code)
