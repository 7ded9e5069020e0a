"""A module's file, decompressed, with its metadata, imports and exports."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.compression import decompress
from kofferdam.kallsyms.elf import Elf, Relocation, Symbol
from kofferdam.support.errors import InputError, UnsupportedError

SIGNATURE_MARK = b"~Module signature appended~\n"
THIS_MODULE = ".gnu.linkonce.this_module"
EXPORT_TABLES = ("__ksymtab", "__ksymtab_gpl")
EXPORT_ENTRY_SIZE = 12
# struct modversion_info
VERSION = struct.Struct("<Q56s")
NAME = re.compile(r"[A-Za-z0-9_]{1,55}")


class Place(NamedTuple):
    """An address in an object file: a section's index, and an offset in that section."""

    section: int
    offset: int

    def plus(self, distance: int) -> Place:
        # This takes half the time of Place(), and is called for every instruction.
        return tuple.__new__(Place, (self.section, self.offset + distance))


class Import(NamedTuple):
    name: str
    addend: int = 0


Target = Place | Import


def canonical(name: str) -> str:
    """The kernel does not tell `-` from `_` in a module's name."""
    return name.replace("-", "_")


@dataclass(frozen=True)
class Module:
    image: bytes
    elf: Elf

    @cached_property
    def info(self) -> dict[str, str]:
        pairs = (
            item.partition("=") for item in self.elf.data(".modinfo").decode("latin-1").split("\0")
        )
        return {key: value for key, _, value in pairs}

    @property
    def name(self) -> str:
        return canonical(self.info.get("name", ""))

    @property
    def depends(self) -> tuple[str, ...]:
        return tuple(canonical(name) for name in self.info.get("depends", "").split(",") if name)

    @property
    def is_signed(self) -> bool:
        return self.image.endswith(SIGNATURE_MARK)

    @cached_property
    def imports(self) -> dict[str, Symbol]:
        return {s.name: s for s in self.elf.symbols if s.section == elf.SHN_UNDEF and s.name}

    def _export_rows(self) -> Iterator[tuple[str, Target, str, int]]:
        """Each export's name and target, with the table that lists it and its row there."""
        for index, section in enumerate(self.elf.sections):
            if section.name not in EXPORT_TABLES:
                continue
            fields = self.references(index)
            for row, at in enumerate(range(0, section.size, EXPORT_ENTRY_SIZE)):
                name = fields[at + 4]
                if isinstance(name, Place):
                    strings = self.elf.sections[name.section].data
                    yield elf.c_string(strings, name.offset), fields[at], section.name, row

    @cached_property
    def exports(self) -> dict[str, Target]:
        return {name: target for name, target, _, _ in self._export_rows()}

    @cached_property
    def crcs(self) -> dict[str, int]:
        """The CRC of each export. Some builds keep it in an absolute `__crc_` symbol instead."""
        named = {s.name: s.value for s in self.elf.symbols if s.section == elf.SHN_ABS}
        found = {}
        for name, _, table, row in self._export_rows():
            crc = self.elf.data(table.replace("sym", "crc"))[4 * row : 4 * row + 4]
            if crc:
                found[name] = named.get(f"__crc_{name}", int.from_bytes(crc, "little"))
        return found

    @cached_property
    def versions(self) -> dict[str, int]:
        """The CRC that the module expects of each import, from the short and the long table."""
        entries = VERSION.iter_unpack(self.elf.data("__versions"))
        names = self.elf.data("__version_ext_names").decode("latin-1").split("\0")
        crcs = (crc for (crc,) in struct.iter_unpack("<I", self.elf.data("__version_ext_crcs")))
        return {elf.c_string(name, 0): crc for crc, name in entries} | dict(
            zip(names, crcs, strict=False)
        )

    def target(self, relocation: Relocation, bias: int = 0) -> Target:
        symbol = self.elf.symbols[relocation.symbol]
        if symbol.section == elf.SHN_UNDEF:
            return Import(symbol.name, relocation.addend + bias)
        return Place(symbol.section, symbol.value + relocation.addend + bias)

    def references(self, section: int) -> dict[int, Target]:
        """What each relocated field of a data section names, by the field's offset."""
        return {r.offset: self.target(r) for r in self.elf.relocations_of(section)}

    def relocated(self, section: int) -> frozenset[int]:
        """The offsets of the bytes that the loader will fill."""
        return frozenset(
            at
            for r in self.elf.relocations_of(section)
            for at in range(r.offset, r.offset + elf.RELOCATION_SIZES.get(r.type, 0))
        )

    def section_name(self, place: Place) -> str:
        return self.elf.sections[place.section].name

    def function_at(self, place: Place) -> str:
        """The name of the function that holds a place, or else of its section."""
        symbols = (
            s for s in self.elf.symbols if s.section == place.section and s.type == elf.STT_FUNC
        )
        holders = (s.name for s in symbols if 0 <= place.offset - s.value < s.size)
        return next(holders, self.section_name(place))

    def is_init(self, place: Place) -> bool:
        return self.section_name(place).startswith(".init")

    def is_code(self, place: Place) -> bool:
        return place.section < len(self.elf.sections) and self.elf.sections[place.section].is_code


def parse_module(data: bytes) -> Module:
    """Take a .ko file, compressed or not. A signature follows the ELF data and is kept."""
    image = decompress(data)
    module = Module(image, elf.parse_elf(image))
    if module.elf.type != elf.ET_REL or module.elf.index(THIS_MODULE) is None:
        raise InputError("not a kernel module; give a .ko file")
    if not module.elf.symbols:
        raise InputError("stripped of all symbols, so no kernel can load it; use the vendor's file")
    if not NAME.fullmatch(module.name):
        raise UnsupportedError(f"the module's name, {module.name!r}, is not letters, digits and _")
    # Parse now what other modules will ask for, so that an error names this file and not theirs.
    _ = module.exports, module.versions, module.crcs
    return module
