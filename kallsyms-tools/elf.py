"""ELF64 for x86-64, as plain values that can be written back without loss."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kofferdam.support.errors import InputError

MAGIC = b"\x7fELF"
HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELA = struct.Struct("<QIIq")
NOTE = struct.Struct("<III")

ET_REL, ET_EXEC = 1, 2
EM_X86_64 = 62
MACHINES = {3: "32-bit x86", 21: "ppc64", 22: "s390", 40: "arm", 183: "arm64", 243: "riscv"}

SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_NOTE, SHT_NOBITS = 1, 2, 3, 4, 7, 8
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR, SHF_INFO_LINK = 1, 2, 4, 0x40
SHN_UNDEF, SHN_ABS = 0, 0xFFF1
STB_LOCAL, STB_GLOBAL, STB_WEAK = 0, 1, 2
STT_NOTYPE, STT_OBJECT, STT_FUNC, STT_SECTION = 0, 1, 2, 3
NT_GNU_BUILD_ID = 3

R_NONE, R_64, R_PC32, R_PLT32, R_32, R_32S, R_PC64 = 0, 1, 2, 4, 10, 11, 24
# The relocations that the module loader applies, and how many bytes each writes.
RELOCATION_SIZES = {R_NONE: 0, R_64: 8, R_PC32: 4, R_PLT32: 4, R_32: 4, R_32S: 4, R_PC64: 8}
PC_RELATIVE = frozenset({R_PC32, R_PLT32, R_PC64})

# The longest name that is read. The kernel's own limit is 512 bytes.
LONGEST_NAME = 4096
# What alignment and .bss may add to a file, once it is laid out. A kernel needs a third of this.
MOST_PADDING = 256 << 20


class Symbol(NamedTuple):
    name: str
    bind: int
    type: int
    section: int
    value: int
    size: int = 0
    other: int = 0


class Relocation(NamedTuple):
    offset: int
    type: int
    symbol: int
    addend: int


@dataclass(frozen=True)
class Section:
    name: str
    type: int
    flags: int
    data: bytes
    align: int = 1
    address: int = 0
    link: int = 0
    info: int = 0
    entry_size: int = 0
    bss_size: int = 0

    @property
    def size(self) -> int:
        return self.bss_size if self.type == SHT_NOBITS else len(self.data)

    @property
    def is_loaded(self) -> bool:
        return bool(self.flags & SHF_ALLOC)

    @property
    def is_code(self) -> bool:
        return self.is_loaded and bool(self.flags & SHF_EXECINSTR)


def c_string(data: bytes, offset: int) -> str:
    """Read a name. Latin-1 maps every byte to itself, so any name survives being written back."""
    return data[offset : data.index(b"\0", offset, offset + LONGEST_NAME)].decode("latin-1")


@dataclass(frozen=True)
class Elf:
    type: int
    sections: tuple[Section, ...]
    names_index: int

    def index(self, name: str) -> int | None:
        return next((i for i, s in enumerate(self.sections) if s.name == name), None)

    def data(self, name: str) -> bytes:
        """A section's bytes; none if there is no such section."""
        index = self.index(name)
        return b"" if index is None else self.sections[index].data

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        table = next((s for s in self.sections if s.type == SHT_SYMTAB), None)
        if table is None:
            return ()
        names = self.sections[table.link].data
        return tuple(
            Symbol(c_string(names, name), info >> 4, info & 15, section, value, size, other)
            for name, info, other, section, value, size in SYMBOL.iter_unpack(table.data)
        )

    def relocations_of(self, index: int) -> tuple[Relocation, ...]:
        tables = (s.data for s in self.sections if s.type == SHT_RELA and s.info == index)
        return tuple(map(Relocation._make, RELA.iter_unpack(b"".join(tables))))

    @cached_property
    def relocations(self) -> dict[int, tuple[Relocation, ...]]:
        """Relocations, by the index of the section that they apply to."""
        return {s.info: self.relocations_of(s.info) for s in self.sections if s.type == SHT_RELA}

    @cached_property
    def build_id(self) -> str:
        """The GNU build ID in hex; empty if there is none."""
        for section in self.sections:
            if section.type == SHT_NOTE:
                for owner, kind, value in _notes(section.data):
                    if owner == b"GNU\0" and kind == NT_GNU_BUILD_ID:
                        return value.hex()
        return ""


def align_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment if alignment > 1 else value


def _notes(data: bytes) -> Iterator[tuple[bytes, int, bytes]]:
    at = 0
    while at + NOTE.size <= len(data):
        owner_size, value_size, kind = NOTE.unpack_from(data, at)
        owner = at + NOTE.size
        value = owner + align_up(owner_size, 4)
        yield data[owner : owner + owner_size], kind, data[value : value + value_size]
        at = value + align_up(value_size, 4)


def _check_machine(data: bytes) -> None:
    machine = int.from_bytes(data[18:20], "little" if data[5] == 1 else "big")
    if machine != EM_X86_64 or data[4:6] != b"\x02\x01":
        name = MACHINES.get(machine, f"ELF machine {machine}, class {data[4]}")
        raise InputError(f"built for {name}; only x86-64 is supported")


def _check_sizes(headers: Sequence[tuple[int, ...]], file_size: int) -> None:
    """Sections that overlap, or that are mostly padding, would let a small file fill the memory."""
    stored = padding = 0
    for _, type_, _, _, offset, size, _, _, align, _ in headers:
        padding += align + size * (type_ == SHT_NOBITS)
        stored += size * (type_ != SHT_NOBITS and offset + size <= file_size)
    if stored > file_size or padding > MOST_PADDING:
        raise InputError(
            "its sections are far larger than the file; copy it again from its package"
        )


def parse_elf(data: bytes) -> Elf:
    truncated = InputError("truncated ELF file; copy it again from its package")
    if not data.startswith(MAGIC):
        raise InputError("not an ELF file")
    if len(data) < HEADER.size:
        raise truncated
    _check_machine(data)
    _, kind, _, _, _, _, table, _, _, _, _, _, count, names_index = HEADER.unpack_from(data)
    if not count:
        raise InputError("the ELF file has no section headers; use the file as its vendor ships it")
    if table + count * SECTION.size > len(data):
        raise truncated
    headers = list(SECTION.iter_unpack(data[table : table + count * SECTION.size]))
    _check_sizes(headers, len(data))
    names_at, names_size = headers[names_index][4:6]
    names = data[names_at : names_at + names_size]
    sections = []
    for name, type_, flags, address, offset, size, link, info, align, entry_size in headers:
        bss_size, size = (size, 0) if type_ == SHT_NOBITS else (0, size)
        if size and offset + size > len(data):
            raise truncated
        content = data[offset : offset + size]
        sections.append(
            Section(
                c_string(names, name),
                type_,
                flags,
                content,
                align,
                address,
                link,
                info,
                entry_size,
                bss_size,
            )
        )
    return Elf(kind, tuple(sections), names_index)
