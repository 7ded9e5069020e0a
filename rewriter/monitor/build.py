"""Compile and link a kernel module with no kernel headers, or a static program."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import x86
from kofferdam.lifter.module import Place
from kofferdam.lifter.orc import orc_format
from kofferdam.rewriter import abi
from kofferdam.rewriter.emit.annotate import annotate
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.rewriter.monitor.header import explain_failure, plain_header
from kofferdam.rewriter.monitor.sources import (
    CTL,
    INCLUDE_PATH,
    LINKER_SCRIPT,
    SHARED_HEADERS,
    SOURCES,
    THIS_MODULE,
    with_headers,
)
from kofferdam.rewriter.patching.module_patches import patch_monitor
from kofferdam.support import host
from kofferdam.support.errors import UnsupportedError

# What the unwind_hint macro of asm.h leaves.
HINT = re.compile(r"hint\.(\d+|framed)\.\d+")
FRAMED = -16

# The tests set this. Each release of gcc has new warnings, and none may stop a user's build.
WERROR_VARIABLE = "KOFFERDAM_WERROR"
COMMON_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-Wall",
    "-Wextra",
    # Before gcc 14, a call of an undeclared function would cut its result to 32 bits.
    "-Werror=implicit-function-declaration",
    f"-ffile-prefix-map={SOURCES}=.",
)
KERNEL_FLAGS = (
    *COMMON_FLAGS,
    *("-ffreestanding", "-nostdinc", "-U_FORTIFY_SOURCE", "-fno-pie", "-mcmodel=kernel"),
    *("-mno-red-zone", "-mgeneral-regs-only", "-mpreferred-stack-boundary=3"),
    *("-fno-stack-protector", "-fno-stack-clash-protection", "-fno-asynchronous-unwind-tables"),
    *("-fno-strict-aliasing", "-fno-strict-overflow", "-fno-delete-null-pointer-checks"),
    *("-fcf-protection=branch", "-mindirect-branch=thunk-extern", "-mindirect-branch-register"),
    *("-mindirect-branch-cs-prefix", "-fno-jump-tables", "-Wframe-larger-than=1024"),
    # So that a fact which the kernel lacks is never taken for 0.
    "-Werror=undef",
    # What annotate() needs in order to derive ORC.
    *("-fomit-frame-pointer", "-ffixed-rbp", "-fno-reorder-blocks-and-partition"),
)
# The generated headers, facts.h and layouts.h, lie in the working folder.
INCLUDE_FLAGS = ("-I.", *(f"-I{folder}" for folder in INCLUDE_PATH))
CTL_LIBRARIES = ("-ljansson", "-lmd")


def werror() -> list[str]:
    return ["-Werror"] if os.environ.get(WERROR_VARIABLE) else []


def annotated(kernel: Kernel, linked: elf.Elf) -> ObjectEditor:
    """Do the work of objtool."""
    editor = ObjectEditor(linked)
    hints = {
        Place(symbol.section, symbol.value): FRAMED if match[1] == "framed" else int(match[1])
        for symbol in linked.symbols
        if (match := HINT.fullmatch(symbol.name))
    }
    annotate(editor, [linked.index(".text") or 0], orc_format(kernel), hints)
    return editor


def bind(
    kernel: Kernel, linked: elf.Elf, editor: ObjectEditor | None = None, *, has_keys: bool = True
) -> bytes:
    """Do the work of modpost, and resolve what the kernel does not export."""
    editor = editor or annotated(kernel, linked)
    distances = {}
    undefined = {n for n, s in enumerate(linked.symbols) if s.section == elf.SHN_UNDEF and s.name}
    # The linker keeps the imports of the sections that it drops.
    unused = undefined - {row.symbol for rows in linked.relocations.values() for row in rows}
    for number in sorted(undefined - unused):
        symbol = linked.symbols[number]
        if symbol.name.startswith("kofferdam_"):
            continue
        export = kernel.exports.get(name := kernel.spelling(symbol.name))
        if export and not export.namespace:
            editor.symbols[number] = symbol._replace(name=name)
            continue
        explain_failure(kernel, name)
        target = abi.in_kernel(kernel, kernel.address(name))
        if isinstance(target, Place):
            editor.symbols[number] = symbol._replace(section=target.section, value=target.offset)
        else:
            distances[number] = target
    for index, relocations in linked.relocations.items():
        for offset, kind, number, addend in relocations:
            if number in distances:
                editor.relocate(Place(index, offset), kind, distances[number], addend)
    if "modversions" in kernel.vermagic.split():
        imports = [
            symbol.name
            for number, symbol in enumerate(editor.symbols)
            if symbol.section == elf.SHN_UNDEF
            and symbol.name
            and number not in {*distances, *unused}
        ]
        editor.add_versions(
            {name: abi.crc_of(kernel, name) for name in ("module_layout", *imports)}
        )
    hints = (number for number, symbol in enumerate(linked.symbols) if HINT.fullmatch(symbol.name))
    image = editor.write(dropped_symbols=frozenset({*distances, *unused, *hints}))
    return patch_monitor(kernel, image) if has_keys else image


def _object_of(name: str, source: Path) -> str:
    """Sources in different folders can have the same name."""
    return f"{name}-{source.parent.parent.name}-{source.parent.name}-{source.name}.o"


def compile_units(
    kernel: Kernel, folder: Path, name: str, sources: Sequence[Path], *extra: str
) -> list[Path]:
    """Make an object file of each source of the module `name`, in a folder that has facts.h."""
    flags = [*KERNEL_FLAGS, *werror(), *INCLUDE_FLAGS, f'-DKD_MODULE_NAME="{name}"', *extra]
    if x86.RETURN_THUNK in kernel.exports:
        flags.append("-mfunction-return=thunk-extern")

    def compile_one(source: Path) -> Path:
        try:
            host.run("gcc", *flags, "-c", source, "-o", _object_of(name, source), cwd=folder)
        except UnsupportedError as error:
            explain_failure(kernel, str(error))
            raise
        return folder / _object_of(name, source)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(compile_one, sources))


def link_objects(folder: Path, name: str, sources: Sequence[Path], *extra: str) -> elf.Elf:
    # The linker records these names, so they must not have the folder's.
    objects = [_object_of(name, source) for source in sources]
    options = ("-r", "-z", "noexecstack", "--build-id=sha1", *extra)
    host.run("ld", *options, "-T", LINKER_SCRIPT, *objects, "-o", name, cwd=folder)
    return elf.parse_elf((folder / name).read_bytes())


def link(kernel: Kernel, folder: Path, name: str, sources: Sequence[Path]) -> elf.Elf:
    compile_units(kernel, folder, name, sources)
    return link_objects(folder, name, sources)


def build_module(kernel: Kernel, name: str, sources: Sequence[Path]) -> bytes:
    """A small module that needs no gatekeeper, and so loads on the stock kernel too."""
    units = [*sources, THIS_MODULE]
    header = plain_header(kernel, (path.read_text() for path in with_headers(units)))
    with host.scratch() as folder:
        (folder / "facts.h").write_text(f'{header}#define KD_IDENTITY "{name}"\n')
        return bind(kernel, link(kernel, folder, name, units))


def build_static(sources: Sequence[Path], libraries: Sequence[str] = ()) -> bytes:
    """A program that runs on any x86-64 Linux, with nothing installed."""
    with host.scratch() as folder:
        options = (*COMMON_FLAGS, *werror(), "-D_GNU_SOURCE", "-static", "-s", "-o", "program")
        host.run("gcc", *options, *sources, *libraries, cwd=folder)
        return (folder / "program").read_bytes()


def build_ctl() -> bytes:
    options = (f"-iquote{SHARED_HEADERS}", f"-Wa,-I{CTL}", *CTL_LIBRARIES)
    return build_static(sorted(CTL.glob("*.[cS]")), options)
