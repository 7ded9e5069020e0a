"""Edit a relocatable object: add symbols, sections and relocations, and leave the rest as it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.elf import Elf, Relocation, Section, Symbol
from kofferdam.kallsyms.elf_writer import symbol_sections, write_elf
from kofferdam.lifter.module import VERSION, Import, Place, Target
from kofferdam.support.errors import KofferdamError

# One table entry: its bytes, and for each relocated field its offset, type and target.
Row = tuple[bytes, Iterable[tuple[int, int, Target]]]


def relative_row(target: Place) -> Row:
    """A side-table entry of the commonest kind: one 32-bit relative pointer to an instruction."""
    return bytes(4), [(0, elf.R_PC32, target)]


class ObjectEditor:
    def __init__(self, source: Elf) -> None:
        self.sections = list(source.sections)
        self.symbols = list(source.symbols)
        self.relocations = {
            index: {r.offset: r for r in entries} for index, entries in source.relocations.items()
        }
        self._names_index = source.names_index
        self._edited: dict[int, bytearray] = {}
        self._imports = {
            s.name: i for i, s in enumerate(self.symbols) if s.section == elf.SHN_UNDEF
        }
        self._section_symbols = {
            s.section: i for i, s in enumerate(self.symbols) if s.type == elf.STT_SECTION
        }

    def index(self, name: str) -> int | None:
        return next((i for i, s in enumerate(self.sections) if s.name == name), None)

    def data(self, index: int) -> bytearray:
        if index not in self._edited:
            self._edited[index] = bytearray(self.sections[index].data)
        return self._edited[index]

    def add_section(self, section: Section) -> int:
        self.sections.append(section)
        return len(self.sections) - 1

    def add_symbol(self, symbol: Symbol) -> int:
        self.symbols.append(symbol)
        return len(self.symbols) - 1

    def add_import(self, name: str) -> int:
        if name not in self._imports:
            symbol = Symbol(name, elf.STB_GLOBAL, elf.STT_NOTYPE, elf.SHN_UNDEF, 0)
            self._imports[name] = self.add_symbol(symbol)
        return self._imports[name]

    def _resolve(self, target: Target) -> tuple[int, int]:
        if isinstance(target, Import):
            return self.add_import(target.name), target.addend
        if target.section not in self._section_symbols:
            symbol = Symbol("", elf.STB_LOCAL, elf.STT_SECTION, target.section, 0)
            self._section_symbols[target.section] = self.add_symbol(symbol)
        return self._section_symbols[target.section], target.offset

    def relocate(self, field: Place, kind: int, target: Target, addend: int = 0) -> None:
        """Relocate a field to `target`, and zero its bytes, as the module loader requires."""
        symbol, offset = self._resolve(target)
        size = elf.RELOCATION_SIZES[kind]
        self.data(field.section)[field.offset : field.offset + size] = bytes(size)
        relocation = Relocation(field.offset, kind, symbol, offset + addend)
        self.relocations.setdefault(field.section, {})[field.offset] = relocation

    def append_rows(self, table: str, rows: Iterable[Row], flags: int = elf.SHF_ALLOC) -> None:
        """Add entries to a side table. A missing table is created, unless `rows` is empty."""
        index = self.index(table)
        for data, fields in rows:
            if index is None:
                index = self.add_section(Section(table, elf.SHT_PROGBITS, flags, b"", align=4))
            start = len(self.data(index))
            self.data(index).extend(data)
            for offset, kind, target in fields:
                self.relocate(Place(index, start + offset), kind, target)

    def drop_rows(self, table: str, size: int, unwanted: Callable[[Place], bool]) -> None:
        """Remove the entries of a side table whose first field names an unwanted place."""
        index = self.index(table)
        if index is None:
            return
        old_data, old = self.data(index), self.relocations.get(index, {})
        data, kept = bytearray(), {}
        for start in range(0, len(old_data), size):
            symbol = self.symbols[old[start].symbol]
            if unwanted(Place(symbol.section, symbol.value + old[start].addend)):
                continue
            for offset in range(size):
                if relocation := old.get(start + offset):
                    kept[len(data) + offset] = relocation._replace(offset=len(data) + offset)
            data += old_data[start : start + size]
        self._edited[index], self.relocations[index] = data, kept

    def add_versions(self, crcs: Mapping[str, int]) -> None:
        self.append_rows("__versions", ((VERSION.pack(c, n.encode()), ()) for n, c in crcs.items()))

    def merge(self, other: Elf, targets: Mapping[str, Target]) -> dict[str, Place]:
        """Add another object's loaded sections, and return where its symbols went.

        `targets` says what its undefined symbols mean; any others become imports.
        """
        moved = {
            index: self.add_section(section)
            for index, section in enumerate(other.sections)
            if section.is_loaded and section.size
        }
        places = {}
        for symbol in other.symbols:
            if symbol.section in moved and symbol.name:
                places[symbol.name] = Place(moved[symbol.section], symbol.value)
        for index, relocations in other.relocations.items():
            for offset, kind, number, addend in relocations:
                symbol = other.symbols[number]
                if symbol.section == elf.SHN_UNDEF:
                    target = targets.get(symbol.name, Import(symbol.name))
                else:
                    target = Place(moved[symbol.section], symbol.value)
                self.relocate(Place(moved[index], offset), kind, target, addend)
        return places

    def write(self, dropped_symbols: frozenset[int] = frozenset()) -> bytes:
        sections = [
            replace(section, data=bytes(self._edited[i])) if i in self._edited else section
            for i, section in enumerate(self.sections)
        ]
        kept = (i for i in range(len(self.symbols)) if i not in dropped_symbols)
        order = sorted(kept, key=lambda i: self.symbols[i].bind != elf.STB_LOCAL)
        renumbered = {old: new for new, old in enumerate(order)}
        symtab = next(i for i, s in enumerate(sections) if s.type == elf.SHT_SYMTAB)
        strtab = sections[symtab].link
        if strtab == self._names_index:
            raise KofferdamError("symbols and sections share a string table, which is unsupported")
        sections[symtab], sections[strtab] = symbol_sections(
            [self.symbols[i] for i in order], strtab
        )

        existing = {}
        for i, section in enumerate(sections):
            if section.type == elf.SHT_RELA:
                existing[section.info] = i
                sections[i] = replace(section, data=b"")
        for index, relocations in self.relocations.items():
            table = Section(
                f".rela{sections[index].name}",
                elf.SHT_RELA,
                elf.SHF_INFO_LINK,
                b"".join(
                    elf.RELA.pack(r.offset, r.type, renumbered[r.symbol], r.addend)
                    for r in relocations.values()
                ),
                align=8,
                link=symtab,
                info=index,
                entry_size=elf.RELA.size,
            )
            if index in existing:
                sections[existing[index]] = table
            else:
                sections.append(table)
        return write_elf(elf.ET_REL, sections, self._names_index)
