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
from kofferdam.rewriter.layouts.sgt import COUNT_BITS, Step

FIXED, LOOSE, ANCHORED, CHECK, CALLED, PADDING = (step << COUNT_BITS for step in Step)
LONGEST_RUN = (1 << COUNT_BITS) - 1
END = bytes([CHECK | 1])
FIELD = struct.Struct("<I")
RUN = re.compile(rb"[\x40\x80]{4}|(.)\1{0,%d}" % (LONGEST_RUN - 1), re.DOTALL)
LONGEST_INSTRUCTION = 15
NOP = b"\x90"

# The loader or the kernel rewrites the instruction that each entry of these tables points to.
PATCHED = (
    *(tables.ENDBR_SEALS, tables.FTRACE_SITES, tables.JUMP_LABELS, tables.RETPOLINE_SITES),
    *(tables.RETURN_SITES, tables.STATIC_CALL_SITES, ".smp_locks"),
)
# Tables whose entries give the patched length, with the struct and member that hold it.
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


def call_thunk_size(kernel: Kernel) -> int:
    """Call depth tracking puts this many bytes in front of a function, and sends calls there."""
    start = "skl_call_thunk_template"
    return len(kernel.between(start, "skl_call_thunk_tail")) if kernel.addresses(start) else 0


def _thunks(kernel: Kernel, module: Module) -> Iterator[Place]:
    size = call_thunk_size(kernel)
    for symbol in module.elf.symbols:
        if size and symbol.name.startswith("__pfx_") and symbol.size >= size:
            end = symbol.value + symbol.size
            # Assembly can be padded with longer nops, which the kernel never replaces.
            if module.elf.sections[symbol.section].data[end - size : end] == NOP * size:
                yield Place(symbol.section, end - size)


def _expected(kernel: Kernel, module: Module, region: Region) -> tuple[bytearray, bytearray]:
    """The expected bytes, and each one's kind. Calls of vmlinux hold an offset from _stext."""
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
    for call in tables.code_places(kernel, module, tables.CALL_SITES):
        field = region.offset(call) + 1 if call in region else None
        if field and not any(kinds[field : field + FIELD.size]):
            mark(field, FIELD.size, CALLED)
    for thunk in filter(region.__contains__, _thunks(kernel, module)):
        mark(region.offset(thunk), call_thunk_size(kernel), PADDING)
    return code, kinds


def fingerprint(kernel: Kernel, module: Module, *, init: bool) -> bytes:
    """Build the fingerprint, with a checksum per function so the monitor can name a mismatch."""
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
            if kind not in (LOOSE, PADDING):
                crc = zlib.crc32(code[run.start() : run.end()], crc)
        steps += bytes([CHECK]) + FIELD.pack(crc)
    return bytes(steps) + END
