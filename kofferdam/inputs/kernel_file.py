"""A kernel image on disk, with the files that make up for what it was built without."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from kofferdam.inputs.files import file_digest, read_file
from kofferdam.kallsyms import btf, elf, supplements
from kofferdam.kallsyms.compression import decompress
from kofferdam.kallsyms.kernel import Kernel, parse_kernel
from kofferdam.lifter.vmlinux.conventions import tracing_breaks_stuffing
from kofferdam.support import cache, host
from kofferdam.support.errors import InputError, UnsupportedError, reading


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(elf.MAGIC)) == elf.MAGIC


def _debug_section(path: Path, build_id: str, name: str) -> bytes | None:
    """Look for a section in a debug vmlinux, which can be too large to read whole.

    Return None if the section is absent, the data if it is .BTF, and otherwise empty bytes.
    """
    try:
        with path.open("rb") as stream:
            file: Any = ELFFile(stream)
            notes = (note for part in file.iter_sections("SHT_NOTE") for note in part.iter_notes())
            found = (note["n_desc"] for note in notes if note["n_type"] == "NT_GNU_BUILD_ID")
            if next(found, build_id) != build_id:
                raise InputError("is of another build; give the file that belongs to this kernel")
            section = file.get_section_by_name(name)
            if section is None or section["sh_type"] == "SHT_NOBITS":
                return None
            return bytes(section.data()) if name == ".BTF" else b""
    except ELFError as error:
        raise InputError(f"damaged ({error}); copy it again from its package") from error


def _from_dwarf(path: Path) -> bytes:
    def encode() -> bytes:
        with host.scratch() as folder:
            host.run("pahole", f"--btf_encode_detached={folder / 'btf'}", path.absolute())
            return read_file(folder / "btf")

    return cache.remember("btf", (host.run("pahole", "--version"), file_digest(path)), encode)


def _types_in(path: Path, build_id: str) -> bytes:
    if not is_elf(path):
        data = decompress(read_file(path))
        if not data.startswith(btf.MAGIC.to_bytes(2, "little")):
            raise InputError("neither BTF nor an uncompressed debug vmlinux")
        return data
    if found := _debug_section(path, build_id, ".BTF"):
        return found
    if _debug_section(path, build_id, ".debug_info") is None:
        raise UnsupportedError("has neither BTF nor DWARF; give --btf with a file that has either")
    return _from_dwarf(path)


def _symbols_in(path: Path, build_id: str) -> str:
    if not is_elf(path):
        return decompress(read_file(path)).decode("latin-1")
    if _debug_section(path, build_id, ".symtab") is None:
        raise UnsupportedError(
            "has no symbol table; give --system-map with the kernel's System.map"
        )
    return host.run("nm", "--numeric-sort", path.absolute())


class Build(NamedTuple):
    release: str
    build_id: str
    # The image has its own BTF and data symbols.
    is_whole: bool
    tracing_breaks_stuffing: bool


class KernelFile:
    """A kernel image. Parsing takes seconds, so it happens only if the cache has no answer.

    The `types` and `system_map` files are used only if the image lacks BTF or data symbols.
    """

    def __init__(
        self, path: Path, types: Path | None = None, system_map: Path | None = None
    ) -> None:
        self.path, self.types, self.system_map = path, types, system_map
        with reading(path):
            self._data = read_file(path)

    @cached_property
    def digest(self) -> str:
        return cache.digest(
            self._data, *(p and file_digest(p) for p in (self.types, self.system_map))
        )

    @cached_property
    def bare(self) -> Kernel:
        """The kernel as parsed from the image alone, without `types` or `system_map`."""
        with reading(self.path):
            return parse_kernel(self._data)

    def _or_itself(self, path: Path | None, section: str) -> Path | None:
        is_debug = self._data.startswith(elf.MAGIC) and self.bare.vmlinux.index(section)
        return path or (self.path if is_debug else None)

    @cached_property
    def symbolised(self) -> Kernel:
        kernel, path = self.bare, self._or_itself(self.system_map, ".symtab")
        if path is None or kernel.has_data_symbols:
            return kernel
        with reading(path):
            text = _symbols_in(path, kernel.build_id)
            return replace(kernel, symbols=supplements.with_map(kernel.symbols, text))

    @cached_property
    def kernel(self) -> Kernel:
        kernel, path = self.symbolised, self._or_itself(self.types, ".debug_info")
        if path is None or kernel.vmlinux.data(".BTF") or not kernel.has_data_symbols:
            return kernel
        with reading(path):
            kernel = replace(kernel, given_types=_types_in(path, kernel.build_id))
            supplements.check_types(kernel)
            return kernel

    @cached_property
    def build(self) -> Build:
        def read() -> Build:
            kernel = self.bare
            with reading(self.path):
                is_whole = kernel.has_data_symbols and bool(kernel.vmlinux.data(".BTF"))
                return Build(
                    kernel.release, kernel.build_id, is_whole, tracing_breaks_stuffing(kernel)
                )

        return cache.stage("build", (cache.digest(self._data),), read)


def load_kernel(path: Path) -> Kernel:
    return KernelFile(path).kernel
