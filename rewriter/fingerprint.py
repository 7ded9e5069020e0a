"""Describe a module's code as it must be in memory, for the monitor's fingerprint.c to compare."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterator
from itertools import pairwise

from iced_x86 import Decoder

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables
from kofferdam.lifter.layout import Region, text_region
from kofferdam.lifter.module import Import, Module, Place

# A fingerprint is a string of steps: two bits for the kind, and six for a count.
FIXED, LOOSE, ANCHORED, CHECK = (kind << 6 for kind in range(4))
LONGEST_RUN = 63
END = bytes([CHECK | 1])
FIELD = struct.Struct("<I")
RUN = re.compile(rb"\x00{1,%d}|\x40{1,%d}|\x80{4}" % (LONGEST_RUN, LONGEST_RUN))
LONGEST_INSTRUCTION = 15

# The loader or the kernel rewrites the instruction that each entry of these names.
PATCHED = (
    *(tables.ENDBR_SEALS, tables.FTRACE_SITES, tables.JUMP_LABELS, tables.RETPOLINE_SITES),
    *(tables.RETURN_SITES, tables.STATIC_CALL_SITES, ".smp_locks"),
)
# Each entry of these has the number of bytes in a member.
SPANNED = {
    tables.ALTERNATIVES: ("alt_instr", "instrlen"),
    ".parainstructions": ("paravirt_patch_site", "len"),
}


def patched_spans(kernel: Kernel, module: Module, table: str) -> Iterator[tuple[Place, int]]:
    for entry in tables.entries(kernel, module, table):
        if not isinstance(place := entry.fields.get(0), Place):
            continue
        if table in SPANNED:
            yield place, entry.data[kernel.field(*SPANNED[table]).offset]
        else:
            code = module.elf.sections[place.section].data
            first = Decoder(64, code[place.offset : place.offset + LONGEST_INSTRUCTION]).decode()
            yield place, first.len


def _expected(kernel: Kernel, module: Module, region: Region) -> tuple[bytearray, bytearray]:
    """The bytes, and the kind of each. A call of vmlinux holds its target's offset from _stext."""
    code, kinds = bytearray(region.size), bytearray([LOOSE]) * region.size

    def mark(at: int, size: int, kind: int) -> None:
        kinds[at : at + size] = bytes([kind]) * len(kinds[at : at + size])

    anchored = []
    for index, start in region.starts.items():
        section = module.elf.sections[index]
        if section.name == tables.STATIC_CALL_TRAMPOLINES:
            continue
        code[start : start + len(section.data)] = section.data
        mark(start, len(section.data), FIXED)
        for relocation in module.elf.relocations_of(index):
            at, target = start + relocation.offset, module.target(relocation)
            export = kernel.exports.get(target.name) if isinstance(target, Import) else None
            if relocation.type in (elf.R_PC32, elf.R_PLT32) and target in region:
                assert isinstance(target, Place)
                FIELD.pack_into(code, at, (region.offset(target) - at) % (1 << 32))
            elif relocation.type == elf.R_PLT32 and export:
                offset = export.address + target[1] - kernel.text.start
                FIELD.pack_into(code, at, offset % (1 << 32))
                anchored.append(at)
            else:
                mark(at, elf.RELOCATION_SIZES.get(relocation.type, 0), LOOSE)
    for table in (*PATCHED, *SPANNED):
        for place, size in patched_spans(kernel, module, table):
            if place in region:
                mark(region.offset(place), size, LOOSE)
    for at in anchored:
        mark(at, FIELD.size, LOOSE if any(kinds[at : at + FIELD.size]) else ANCHORED)
    return code, kinds


def fingerprint(kernel: Kernel, module: Module, *, init: bool) -> bytes:
    """Each function has its own checksum, so that the monitor can name the one that differs."""
    region = text_region(module, init=init)
    code, kinds = _expected(kernel, module, region)
    starts = (Place(s.section, s.value) for s in module.elf.symbols if s.type == elf.STT_FUNC)
    bounds = sorted({0, region.size, *(region.offset(p) for p in starts if p in region)})
    steps = bytearray()
    for start, end in pairwise(bound for bound in bounds if bound <= region.size):
        crc = 0
        for run in RUN.finditer(kinds, start, end):
            kind = kinds[run.start()]
            steps.append(kind | run.end() - run.start())
            if kind != LOOSE:
                crc = zlib.crc32(code[run.start() : run.end()], crc)
        steps += bytes([CHECK]) + FIELD.pack(crc)
    return bytes(steps) + END
