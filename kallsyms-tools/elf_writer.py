"""Turn ELF values back into bytes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.elf import Section, Symbol

IDENT = elf.MAGIC + b"\x02\x01\x01"
# Larger alignments matter in memory, not in the file.
FILE_ALIGNMENT = 64


def string_table(names: Iterable[str]) -> tuple[bytes, dict[str, int]]:
    data = bytearray(b"\0")
    offsets = {"": 0}
    for name in names:
        if name not in offsets:
            offsets[name] = len(data)
            data += name.encode("latin-1") + b"\0"
    return bytes(data), offsets


def symbol_sections(symbols: Sequence[Symbol], strings_index: int) -> tuple[Section, Section]:
    """Encode symbols, local ones first, as .symtab and .strtab."""
    strings, offsets = string_table(s.name for s in symbols)
    table = b"".join(
        elf.SYMBOL.pack(offsets[s.name], s.bind << 4 | s.type, s.other, s.section, s.value, s.size)
        for s in symbols
    )
    symtab = Section(
        ".symtab",
        elf.SHT_SYMTAB,
        0,
        table,
        align=8,
        link=strings_index,
        info=sum(s.bind == elf.STB_LOCAL for s in symbols),
        entry_size=elf.SYMBOL.size,
    )
    return symtab, Section(".strtab", elf.SHT_STRTAB, 0, strings)


def write_elf(kind: int, sections: Sequence[Section], names_index: int) -> bytes:
    """Lay out a file whose section-name table, rebuilt here, is at `names_index`."""
    names, name_offsets = string_table(s.name for s in sections)
    sections = list(sections)
    sections[names_index] = replace(sections[names_index], data=names)
    out = bytearray(elf.HEADER.size)
    headers = bytearray(elf.SECTION.size)
    for s in sections[1:]:
        out += bytes(elf.align_up(len(out), min(s.align, FILE_ALIGNMENT)) - len(out))
        placement = (s.address, len(out), s.size, s.link, s.info, s.align, s.entry_size)
        headers += elf.SECTION.pack(name_offsets[s.name], s.type, s.flags, *placement)
        out += s.data
    out += bytes(-len(out) % 8)
    sizes = (elf.HEADER.size, 0, 0, elf.SECTION.size, len(sections), names_index)
    elf.HEADER.pack_into(out, 0, IDENT, kind, elf.EM_X86_64, 1, 0, 0, len(out), 0, *sizes)
    return bytes(out + headers)
