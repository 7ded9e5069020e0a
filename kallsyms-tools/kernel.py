"""Everything that later stages ask of a kernel image."""

from __future__ import annotations

import re
import struct
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kofferdam.kallsyms import elf, synonyms
from kofferdam.kallsyms.btf import Btf, Field
from kofferdam.kallsyms.elf_writer import symbol_sections, write_elf
from kofferdam.kallsyms.image import extract_vmlinux
from kofferdam.kallsyms.table import KernelSymbol, decode_kallsyms
from kofferdam.support.errors import UnsupportedError

# struct kernel_symbol: the value, the name and the namespace, each relative to its own place.
KSYMTAB_ENTRY = struct.Struct("<iii")
LONGEST_STRING = 1024
BANNER = re.compile(rb"Linux version (\d[!-~]{0,63}) \(")
# Where all exports are in one table, this has a byte of flags for each.
EXPORT_FLAGS, GPL_ONLY = "__kflagstab", 1


class Export(NamedTuple):
    address: int
    crc: int | None
    gpl_only: bool
    namespace: str


@dataclass(frozen=True)
class Kernel:
    vmlinux: elf.Elf
    symbols: tuple[KernelSymbol, ...]
    # The BTF that the user gave for an image that has none.
    given_types: bytes = b""

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for symbol in self.symbols:
            found.setdefault(symbol.name, []).append(symbol.address)
        return found

    @cached_property
    def _addresses(self) -> list[int]:
        return [symbol.address for symbol in self.symbols]

    def spelling(self, name: str) -> str:
        """What this kernel calls a symbol."""
        known = (other for other in synonyms.SYMBOLS.get(name, ()) if other in self._by_name)
        return name if name in self._by_name else next(known, name)

    def addresses(self, name: str) -> tuple[int, ...]:
        """Where each symbol of this name is; static ones can share a name."""
        return tuple(self._by_name.get(self.spelling(name), ()))

    def address(self, name: str) -> int:
        if export := self.exports.get(self.spelling(name)):
            return export.address
        found = self.addresses(name)
        if len(found) != 1:
            raise UnsupportedError(
                f"the kernel has {len(found) or 'no'} symbols named {name}, and exactly one is "
                "needed; this kernel is not supported"
            )
        return found[0]

    def symbol_at(self, address: int) -> KernelSymbol:
        """The nearest symbol at or below an address."""
        return self.symbols[max(bisect_right(self._addresses, address) - 1, 0)]

    def symbols_in(self, span: range) -> tuple[KernelSymbol, ...]:
        first, end = (bisect_left(self._addresses, each) for each in (span.start, span.stop))
        return self.symbols[first:end]

    def end_of(self, address: int) -> int:
        """Where the next symbol starts; kallsyms records no sizes."""
        following = bisect_right(self._addresses, address)
        return self._addresses[following] if following < len(self._addresses) else address

    def read(self, address: int, size: int) -> bytes:
        """The image's bytes at an address, up to the end of their section."""
        for section in self.vmlinux.sections:
            offset = address - section.address
            if section.is_loaded and 0 <= offset < len(section.data):
                return section.data[offset : offset + size]
        return b""

    def between(self, start: str, end: str) -> range:
        return range(self.address(start), self.address(end))

    def string(self, address: int) -> str:
        return elf.c_string(self.read(address, LONGEST_STRING), 0)

    @cached_property
    def text(self) -> range:
        return self.between("_stext", "_etext")

    @property
    def build_id(self) -> str:
        return self.vmlinux.build_id

    @property
    def has_data_symbols(self) -> bool:
        return "init_task" in self._by_name

    @cached_property
    def vermagic(self) -> str:
        if not self.has_data_symbols:
            raise UnsupportedError(
                "kallsyms lists no data symbols, so the monitor could find none of the kernel's "
                "locks and lists, and keys, gates and rules would all be lost; give --system-map"
            )
        if not self.addresses("vermagic"):
            raise UnsupportedError("it loads no modules; a kernel with CONFIG_MODULES is needed")
        return self.string(self.address("vermagic"))

    @cached_property
    def release(self) -> str:
        if not self.has_data_symbols and (banner := BANNER.search(self.vmlinux.data(".rodata"))):
            return banner[1].decode("latin-1")
        return self.vermagic.split()[0]

    @cached_property
    def btf(self) -> Btf:
        data = self.vmlinux.data(".BTF") or self.given_types
        if not data:
            raise UnsupportedError("it has no BTF; give --btf with a BTF file or its debug vmlinux")
        return Btf(data)

    def field(self, struct_name: str, *path: str) -> Field:
        """Like `Btf.field`, for a structure or member that cannot be done without."""
        found = self.btf.field(struct_name, *path)
        if found is None and len(path) == 1 and (struct_name, path[0]) in synonyms.MEMBERS:
            found = self.btf.field(*synonyms.MEMBERS[struct_name, path[0]])
        if found is None:
            name = ".".join((struct_name, *path))
            raise UnsupportedError(f"the kernel's BTF has no {name}; this kernel is not supported")
        return found

    @cached_property
    def exports(self) -> dict[str, Export]:
        found = {}
        flags = self.vmlinux.data(EXPORT_FLAGS)
        for suffix in ("", "_gpl"):
            index = self.vmlinux.index(f"__ksymtab{suffix}")
            if index is None:
                continue
            table = self.vmlinux.sections[index]
            crcs = [
                crc for (crc,) in struct.iter_unpack("<I", self.vmlinux.data(f"__kcrctab{suffix}"))
            ]
            for i, (value, name, namespace) in enumerate(KSYMTAB_ENTRY.iter_unpack(table.data)):
                at = table.address + i * KSYMTAB_ENTRY.size
                found[self.string(at + 4 + name)] = Export(
                    address=(at + value) % (1 << 64),
                    crc=crcs[i] if crcs else None,
                    gpl_only=bool(suffix or (flags and flags[i] & GPL_ONLY)),
                    namespace=self.string(at + 8 + namespace) if namespace else "",
                )
        return found


def parse_kernel(image: bytes) -> Kernel:
    vmlinux = extract_vmlinux(image)
    return Kernel(vmlinux, decode_kallsyms(vmlinux))


def symbolised_elf(kernel: Kernel) -> bytes:
    """The image's loaded sections with a symbol table, for debuggers and disassemblers."""
    loaded = [s for s in kernel.vmlinux.sections if s.is_loaded]
    spans = [(s.address, s.address + s.size, i, s.is_code) for i, s in enumerate(loaded, 1)]
    symbols = [elf.Symbol("", elf.STB_LOCAL, elf.STT_NOTYPE, elf.SHN_UNDEF, 0)]
    for address, kind, name in sorted(kernel.symbols, key=lambda s: s.kind.isupper()):
        end, index, is_code = next(
            ((e, i, code) for start, e, i, code in spans if start <= address < e),
            (address, elf.SHN_ABS, False),
        )
        bind = elf.STB_GLOBAL if kind.isupper() else elf.STB_LOCAL
        type_ = elf.STT_FUNC if is_code else elf.STT_OBJECT
        size = min(kernel.end_of(address), end) - address
        symbols.append(elf.Symbol(name, bind, type_, index, address, size))
    sections = [
        kernel.vmlinux.sections[0],
        *loaded,
        *symbol_sections(symbols, strings_index=len(loaded) + 2),
        elf.Section(".shstrtab", elf.SHT_STRTAB, 0, b""),
    ]
    return write_elf(elf.ET_EXEC, sections, len(sections) - 1)
