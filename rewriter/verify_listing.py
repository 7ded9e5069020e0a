"""The verifier's own view of a module: its instructions, and what each relocation names."""

from __future__ import annotations

import io
import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import capstone
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

RELATIVE = frozenset({2, 4, 24})  # R_X86_64_PC32, PLT32 and PC64
BRANCH = re.compile(r"call|j[a-z]+|loop[a-z]*|xbegin")
NUMBER = re.compile(r"0x[0-9a-f]+|\d+")
RIP_RELATIVE = re.compile(r"\[rip(?: ([+-]) (\w+))?\]")
RSP_OFFSET = re.compile(r"rsp, \[rsp \+ (\w+)\]")
PREFIXES = re.compile(r"((bnd|notrack|cs|ds) )+")
ORC_STATE = struct.Struct("<hxxxx")
# Capstone 5 gets these wrong: ud1 with its ModRM byte, as static calls end; serialize; wrmsrns.
MISREAD = re.compile(rb"\x0f\xb9[\xc0-\xff]|\x0f\x01[\xe8\xc6]")
MISREAD_SIZE = 3


class Address(NamedTuple):
    """An offset from a section or from an import."""

    base: str
    offset: int


class Line(NamedTuple):
    at: Address
    size: int
    mnemonic: str
    operands: str
    branch: Address | None = None
    # Other addresses in the instruction.
    addresses: tuple[Address, ...] = ()

    @property
    def is_indirect(self) -> bool:
        return self.branch is None and self.mnemonic in ("call", "jmp", "lcall", "ljmp")

    @property
    def stack_growth(self) -> int:
        if self.mnemonic == "lea" and (match := RSP_OFFSET.fullmatch(self.operands)):
            return -int(match[1], 0)
        return {"push": 8, "pop": -8}.get(self.mnemonic, 0)


class Listing:
    def __init__(self, image: bytes) -> None:
        file: Any = ELFFile(io.BytesIO(image))
        sections = list(file.iter_sections())
        # A name that occurs twice would make two sections look like one.
        titles: list[str] = []
        for number, section in enumerate(sections):
            titles.append(f"{section.name}#{number}" if section.name in titles else section.name)
        loaded = {
            t: s
            for t, s in zip(titles, sections, strict=True)
            if s["sh_flags"] & SH_FLAGS.SHF_ALLOC
        }
        self._code = {
            t: s.data() for t, s in loaded.items() if s["sh_flags"] & SH_FLAGS.SHF_EXECINSTR
        }

        self.names: dict[Address, str] = {}
        self.functions: set[Address] = set()
        symbols = []
        for symbol in file.get_section_by_name(".symtab").iter_symbols():
            defined = isinstance(symbol["st_shndx"], int)
            address = Address(
                titles[symbol["st_shndx"]] if defined else symbol.name, symbol["st_value"]
            )
            symbols.append(address)
            if (
                symbol["st_info"]["type"] == "STT_FUNC"
                and defined
                and not symbol.name.startswith("__pfx_")
            ):
                self.functions.add(address)
                self.names[address] = symbol.name

        self._fields: dict[str, dict[int, tuple[bool, Address]]] = {}
        for section in sections:
            if section["sh_type"] == "SHT_RELA" and titles[section["sh_info"]] in loaded:
                fields = self._fields.setdefault(titles[section["sh_info"]], {})
                for offset, kind, number, addend in struct.iter_unpack("<QIIq", section.data()):
                    base, value = symbols[number]
                    fields[offset] = kind in RELATIVE, Address(base, value + addend)

        self.undecoded: list[tuple[Address, str]] = []
        self.lines = [line for title in self._code for line in self._decode(title)]
        states = loaded[".orc_unwind"].data() if ".orc_unwind" in loaded else b""
        depths = (depth for (depth,) in ORC_STATE.iter_unpack(states))
        self._orc = sorted(zip(self.table(".orc_unwind_ip", 4), depths, strict=True))

    def _instructions(self, title: str) -> Iterator[tuple[int, int, str, str]]:
        code = self._code[title]
        decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
        window, end = 4096, 0
        while end < len(code):
            start = end
            if MISREAD.match(code, end):
                yield end, MISREAD_SIZE, "misread", ""
                end += MISREAD_SIZE
                continue
            for offset, size, mnemonic, operands in decoder.disasm_lite(
                code[start : start + window], start
            ):
                near_edge = offset + 15 > start + window < len(code)
                if near_edge or MISREAD.match(code, offset):
                    break
                yield offset, size, PREFIXES.sub("", mnemonic), operands
                end = offset + size
            if end == start:
                self.undecoded.append((Address(title, end), "Capstone cannot decode this"))
                return

    def _decode(self, title: str) -> Iterator[Line]:
        fields = self._fields.get(title, {})
        for offset, size, mnemonic, operands in self._instructions(title):
            end = offset + size
            named = []
            has_relative = False
            for field in range(offset + 1, end - 3):
                if field in fields:
                    relative, (base, value) = fields[field]
                    named.append(Address(base, value + (end - field if relative else 0)))
                    has_relative |= relative
            line = Line(Address(title, offset), size, mnemonic, operands)
            if BRANCH.fullmatch(mnemonic) and NUMBER.fullmatch(operands):
                yield line._replace(branch=named[0] if named else Address(title, int(operands, 0)))
                continue
            if not has_relative and (match := RIP_RELATIVE.search(operands)):
                named.append(Address(title, end + int(f"{match[1] or '+'}{match[2] or 0}", 0)))
            yield line._replace(addresses=tuple(named)) if named else line

    def is_code(self, address: Address) -> bool:
        return address.base in self._code

    def table(self, title: str, entry_size: int) -> list[Address]:
        """What the first field of each entry names."""
        fields = sorted(self._fields.get(title, {}).items())
        return [address for offset, (_, address) in fields if offset % entry_size == 0]

    def data_pointers(self) -> Iterator[tuple[Address, Address]]:
        for title, fields in self._fields.items():
            if title not in self._code:
                for offset, (_, address) in fields.items():
                    yield Address(title, offset), address

    def depth_at(self, address: Address) -> int:
        row = bisect_right(self._orc, address, key=lambda entry: entry[0]) - 1
        return self._orc[row][1] if row >= 0 and self._orc[row][0].base == address.base else 0
