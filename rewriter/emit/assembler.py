"""Run GNU as over lines that use a file of macros."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from kofferdam.kallsyms import elf
from kofferdam.support import host


def assemble(macros: Path, constants: Mapping[str, int], lines: Iterable[str]) -> elf.Elf:
    settings = (f".set {name}, {int(value)}" for name, value in constants.items())
    with host.scratch() as folder:
        (folder / "code.s").write_text(
            "\n".join((*settings, f'.include "{macros.name}"', *lines, ""))
        )
        options = ("--64", "--fatal-warnings", "-mx86-used-note=no", "-I", macros.parent)
        host.run("as", *options, "code.s", "-o", "code.o", cwd=folder)
        return elf.parse_elf((folder / "code.o").read_bytes())
