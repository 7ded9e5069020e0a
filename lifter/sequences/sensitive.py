"""Find, at every byte offset, the instructions that could undo a protection key."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from iced_x86 import Decoder, Instruction

from kofferdam.lifter import x86

ALL_MODS, MEMORY_MODS, REGISTER_MOD = (0, 1, 2, 3), (0, 1, 2), (3,)


def _modrm(*regs: int, mods: Iterable[int] = ALL_MODS) -> bytes:
    """A pattern for the ModRM bytes that have one of these values in their reg field."""
    values = (mod << 6 | reg << 3 | rm for mod in mods for reg in regs for rm in range(8))
    return b"[" + re.escape(bytes(values)) + b"]"


class Kind(NamedTuple):
    name: str
    pattern: bytes
    # A neighbour is a related instruction that reveals or disturbs state, but cannot undo a key.
    is_neighbour: bool = False


KINDS = (
    Kind("wrmsr", rb"\x0f\x30"),
    Kind("wrmsrns", rb"\x0f\x01\xc6"),
    # With the MSR's number as an immediate: opcode F6 /0 in map 7, under VEX and under EVEX.
    Kind("wrmsrns", rb"\xc4[" + re.escape(bytes(range(7, 256, 32))) + rb"]\x7a\xf6[\xc0-\xc7]"),
    Kind("wrmsrns", rb"\x62[" + re.escape(bytes(range(7, 256, 8))) + rb"]\x7e\x08\xf6[\xc0-\xc7]"),
    Kind("mov_to_cr", rb"\x0f\x22"),
    Kind("lgdt", rb"\x0f\x01" + _modrm(2, mods=MEMORY_MODS)),
    Kind("lidt", rb"\x0f\x01" + _modrm(3, mods=MEMORY_MODS)),
    Kind("lmsw", rb"\x0f\x01" + _modrm(6)),
    Kind("lldt", rb"\x0f\x00" + _modrm(2)),
    Kind("ltr", rb"\x0f\x00" + _modrm(3)),
    Kind("swapgs", rb"\x0f\x01\xf8", True),
    Kind("wrgsbase", rb"\xf3[\x40-\x4f]?\x0f\xae" + _modrm(3, mods=REGISTER_MOD), True),
    Kind("debug_register_move", rb"\x0f[\x21\x23]", True),
    Kind("descriptor_store", rb"\x0f\x01" + _modrm(0, 1, mods=MEMORY_MODS), True),
    Kind("descriptor_store", rb"\x0f\x00" + _modrm(0, 1), True),
)
LONGEST = 6


def _searches() -> Iterator[tuple[re.Pattern[bytes], list[Kind]]]:
    """One search for each first byte, which `re` can skip to. The rest is a look-ahead, so that
    sequences which overlap are all found."""
    width = len(rb"\x0f")
    for first in sorted({kind.pattern[:width] for kind in KINDS}):
        kinds = [kind for kind in KINDS if kind.pattern.startswith(first)]
        rests = b"|".join(b"(" + kind.pattern[width:] + b")" for kind in kinds)
        yield re.compile(first + b"(?=" + rests + b")"), kinds


SEARCHES = tuple(_searches())
PREFIXES = re.compile(rb"[\x26\x2e\x36\x3e\x40-\x4f\x64-\x67\xf0\xf2\xf3]*")
# EVEX, VEX or a legacy escape, and the opcode byte that follows.
OPCODE = re.compile(rb"(\x62...|\xc4..|\xc5.|\x0f[\x38\x3a]?)?.", re.DOTALL)


class Field(Enum):
    """The part of a real instruction in which a sequence starts."""

    OPCODE = "opcode"
    MODRM = "modrm"
    SIB = "sib"
    DISPLACEMENT = "displacement"
    IMMEDIATE = "immediate"
    # It ends in a later instruction.
    ACROSS = "across"


class Match(NamedTuple):
    offset: int
    size: int
    kind: Kind

    @property
    def span(self) -> range:
        return range(self.offset, self.offset + self.size)


class Occurrence(NamedTuple):
    match: Match
    # Whether the code means this instruction; if not, it hides in `field` of `instruction`.
    intended: bool
    field: Field
    instruction: Instruction


def find(code: bytes) -> list[Match]:
    found = []
    for search, kinds in SEARCHES:
        for match in search.finditer(code):
            group = match.lastindex or 0
            found.append(Match(match.start(), match.end(group) - match.start(), kinds[group - 1]))
    return sorted(found)


def _end_of(pattern: re.Pattern[bytes], code: bytes, start: int, end: int) -> int:
    match = pattern.match(code, start, end)
    return match.end() if match else end


def _classify(code: bytes, decoder: Decoder, op: Instruction, match: Match) -> Occurrence:
    opcode = _end_of(PREFIXES, code, op.ip, op.next_ip)
    # iced does not know the newest forms, so an instruction counts as meant if it starts so.
    if match.offset <= opcode < match.offset + match.size and (
        op.is_invalid or match.offset + match.size <= op.next_ip
    ):
        return Occurrence(match, True, Field.OPCODE, op)
    layout = decoder.get_constant_offsets(op)
    at, modrm = match.offset - op.ip, _end_of(OPCODE, code, opcode, op.next_ip) - op.ip
    if match.offset + match.size > op.next_ip:
        field = Field.ACROSS
    elif layout.has_immediate and at >= layout.immediate_offset:
        field = Field.DISPLACEMENT if x86.is_direct_branch(op) else Field.IMMEDIATE
    elif layout.has_displacement and at >= layout.displacement_offset:
        field = Field.DISPLACEMENT
    else:
        field = Field.OPCODE if at < modrm else Field.MODRM if at == modrm else Field.SIB
    return Occurrence(match, False, field, op)


def classify(code: bytes, starts: Sequence[int], matches: Iterable[Match]) -> Iterator[Occurrence]:
    """Place each match, in order, in its instruction. `starts` are sorted offsets of known ones."""
    decoder = Decoder(64, code)
    op = None
    for match in matches:
        known = bisect_right(starts, match.offset)
        start = starts[known - 1] if known else 0
        if op is None or op.ip < start:
            decoder.position = decoder.ip = start
            op = decoder.decode()
        while op.next_ip <= match.offset:
            decoder.decode_out(op)
        yield _classify(code, decoder, op, match)._replace(instruction=op.copy())
