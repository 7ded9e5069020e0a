"""The verifier's own view of a module: its instructions, and what each relocation names."""

from __future__ import annotations

import io
import re
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from sys import intern
from typing import Any, NamedTuple

import capstone
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

RELATIVE = frozenset({2, 4, 24})  # R_X86_64_PC32, PLT32 and PC64
# The bytes that the loader writes for each type of relocation.
WIDTHS = {1: 8, 2: 4, 4: 4, 10: 4, 11: 4, 24: 8}
BRANCH = re.compile(r"call|j[a-z]+|loop[a-z]*|xbegin")
NUMBER = re.compile(r"0x[0-9a-f]+|\d+")
RIP_RELATIVE = re.compile(r"\[rip(?: ([+-]) (\w+))?\]")
RSP_OFFSET = re.compile(r"rsp, \[rsp ([+-]) (\w+)\]")
PREFIXES = re.compile(r"((bnd|notrack|cs|ds) )+")
ORC_STATE = struct.Struct("<hhH")
SP_REGISTER = 0xF
# Capstone 5 gets these wrong: ud1 with its ModRM byte, as static calls end; serialize; wrmsrns;
# enqcmd and enqcmds, which are taken only with a plain register for an address.
MISREAD = re.compile(
    rb"\x0f\xb9[\xc0-\xff]|\x0f\x01[\xe8\xc6]|[\xf2\xf3]\x0f\x38\xf8[%s]"
    % re.escape(bytes(modrm for modrm in range(0x40) if modrm & 7 not in (4, 5)))
)
# Elf64_Sym without its size, and Elf64_Rela. pyelftools is too slow for tables this long.
SYMBOL, RELA = struct.Struct("<IBxHQ8x"), struct.Struct("<QIIq")
STT_FUNC, SHN_LORESERVE = 2, 0xFF00
# Bytes that Capstone is given at a time, and the most that one instruction has.
WINDOW, LONGEST = 4096, 15
# Builds a named tuple in half the time that its class takes. A module can need millions.
_new = tuple.__new__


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
            return -int(match[1] + match[2], 0)
        return {"push": 8, "pop": -8}.get(self.mnemonic, 0)


@cache
def _operation(mnemonic: str) -> tuple[str, bool]:
    """A mnemonic without its prefixes, and whether it branches."""
    bare = PREFIXES.sub("", mnemonic)
    return bare, bool(BRANCH.fullmatch(bare))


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
        self._loaded = loaded
        self._data: dict[str, bytes] = {}
        self._code: dict[str, bytes] = {
            t: s.data() for t, s in loaded.items() if s["sh_flags"] & SH_FLAGS.SHF_EXECINSTR
        }

        self.names: dict[Address, str] = {}
        self.functions: set[Address] = set()
        symbols = []
        table = next(section for section in sections if section["sh_type"] == "SHT_SYMTAB")
        strings = table.stringtable.data()
        for at, info, number, value in SYMBOL.iter_unpack(table.data()):
            name = strings[at : strings.index(0, at)].decode(errors="replace")
            defined = 0 < number < SHN_LORESERVE
            address = Address(titles[number] if defined else name, value)
            symbols.append(address)
            if info & 0xF == STT_FUNC and defined and not name.startswith("__pfx_"):
                self.functions.add(address)
                self.names[address] = name

        self._fields: dict[str, dict[int, tuple[bool, Address]]] = {}
        self._relocations: dict[str, bytes] = {}
        for section in sections:
            if section["sh_type"] == "SHT_RELA" and (title := titles[section["sh_info"]]) in loaded:
                fields, data = self._fields.setdefault(title, {}), section.data()
                self._relocations[title] = self._relocations.get(title, b"") + data
                for offset, kind, number, addend in RELA.iter_unpack(data):
                    base, value = symbols[number]
                    fields[offset] = kind in RELATIVE, _new(Address, (base, value + addend))

        self._undecoded: list[tuple[Address, str]] = []
        states = loaded[".orc_unwind"].data() if ".orc_unwind" in loaded else b""
        unpacked = list(ORC_STATE.iter_unpack(states))
        # A function's start has an rsp-based frame. One that saves rbp may be rbp-based.
        self._from_rsp = from_rsp = next(
            (flags & SP_REGISTER for depth, _, flags in unpacked if depth == 8), 0
        )
        depths = (
            -depth if saved == -depth and flags & SP_REGISTER != from_rsp else depth
            for depth, saved, flags in unpacked
        )
        triples = zip(self.table(".orc_unwind_ip", 4), depths, unpacked, strict=True)
        self._orc = sorted(triples, key=lambda row: (row[0], abs(row[1]), any(row[2])))
        self._orc_places = [at for at, _, _ in self._orc]

    @cached_property
    def lines(self) -> list[Line]:
        return [line for title in self._code for line in self._decode(title)]

    @property
    def undecoded(self) -> list[tuple[Address, str]]:
        _ = self.lines
        return self._undecoded

    @cached_property
    def named(self) -> frozenset[Address]:
        """Every address that an instruction's operand or a pointer in data refers to."""
        in_code = (address for line in self.lines for address in line.addresses)
        return frozenset((*in_code, *(address for _, address in self.data_pointers())))

    def add_fields(self, title: str, fields: Iterable[tuple[int, int, bool, Address]]) -> None:
        """Before any decoding, relocate fields of code that hold their addends.

        Each has an offset, a size, whether it is relative, and what it counts from.
        """
        code, known = bytearray(self._code[title]), self._fields.setdefault(title, {})
        for offset, size, is_relative, (base, value) in fields:
            addend = int.from_bytes(code[offset : offset + size], "little", signed=True)
            code[offset : offset + size] = bytes(size)
            known[offset] = is_relative, _new(Address, (base, value + addend))
        self._code[title] = bytes(code)

    def _instructions(self, title: str) -> Iterator[tuple[int, int, str, str]]:
        code = self._code[title]
        decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
        end = 0
        while end < len(code):
            start = end
            if misread := MISREAD.match(code, start):
                end = misread.end()
                yield start, end - start, "misread", ""
                continue
            # Start afresh where an instruction may be cut off by the window, or be misread.
            suspect = MISREAD.search(code, start, start + WINDOW + LONGEST)
            stop = suspect.start() if suspect else start + WINDOW
            for row in decoder.disasm_lite(code[start : stop + LONGEST], start):
                if row[0] >= stop:
                    break
                yield row
                end = row[0] + row[1]
            if end == start:
                self._undecoded.append((Address(title, end), "Capstone cannot decode this"))
                return

    def _decode(self, title: str) -> Iterator[Line]:
        fields = self._fields.get(title, {})
        pending = sorted(fields, reverse=True)
        for offset, size, prefixed, operands in self._instructions(title):
            at, end = _new(Address, (title, offset)), offset + size
            mnemonic, branches = _operation(prefixed)
            named: tuple[Address, ...] = ()
            has_relative = False
            while pending and pending[-1] < end:
                field = pending.pop()
                if offset < field < end - 3:
                    relative, (base, value) = fields[field]
                    named += (Address(base, value + (end - field if relative else 0)),)
                    has_relative |= relative
            if branches and NUMBER.fullmatch(operands):
                target = named[0] if named else _new(Address, (title, int(operands, 0)))
                yield _new(Line, (at, size, mnemonic, operands, target, ()))
                continue
            if "rip" in operands and not has_relative and (match := RIP_RELATIVE.search(operands)):
                named += (Address(title, end + int(f"{match[1] or '+'}{match[2] or 0}", 0)),)
            yield _new(Line, (at, size, mnemonic, intern(operands), None, named))

    def known_code(self) -> Iterator[tuple[str, bytes]]:
        """Each code section, with int3 for the bytes that the loader will fill."""
        for title, data in self._code.items():
            code = bytearray(data)
            for offset, kind, _, _ in RELA.iter_unpack(self._relocations.get(title, b"")):
                width = WIDTHS.get(kind, 0)
                code[offset : offset + width] = b"\xcc" * width
            yield title, bytes(code)

    def is_code(self, address: Address) -> bool:
        return address.base in self._code

    def has_section(self, title: str) -> bool:
        return title in self._loaded

    def data(self, title: str) -> bytes:
        if title not in self._data:
            self._data[title] = self._loaded[title].data() if title in self._loaded else b""
        return self._data[title]

    def code_of(self, line: Line) -> bytes:
        base, offset = line.at
        return self._code[base][offset : offset + line.size]

    def fields(self, title: str) -> Mapping[int, tuple[bool, Address]]:
        """For each relocated field, whether it is relative, and what it names."""
        return self._fields.get(title, {})

    def in_region(self, offset: int, *, init: bool) -> Address:
        """What the loader puts at an offset of the module's text, or of its init text."""
        end = 0
        for title, code in self._code.items():
            if title.startswith(".init") == init:
                start = end + -end % max(self._loaded[title]["sh_addralign"], 1)
                end = start + len(code)
                if start <= offset < end:
                    return Address(title, offset - start)
        raise ValueError("a place lies outside the module's code")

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
        """The stack depth that ORC gives at an address: from rsp or, if negative, from rbp."""
        row = bisect_right(self._orc_places, address) - 1
        known = row >= 0 and self._orc_places[row].base == address.base
        return self._orc[row][1] if known else 0

    def state_at(self, address: Address, pushed: int = 0) -> tuple[int, ...]:
        """The ORC entry at an address, as it would be after pushing so many bytes."""
        row = bisect_right(self._orc_places, address) - 1
        if row < 0 or self._orc_places[row].base != address.base:
            return 0, 0, 0
        depth, saved, flags = self._orc[row][2]
        return depth + pushed * (flags & SP_REGISTER == self._from_rsp != 0), saved, flags
