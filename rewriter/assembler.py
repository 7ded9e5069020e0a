"""Run GNU as over one of the files of macros beside this one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from kofferdam import host
from kofferdam.kallsyms import elf

FOLDER = host.PACKAGE / "rewriter"


def assemble(macros: str, constants: Mapping[str, int], lines: Iterable[str]) -> elf.Elf:
    settings = (f".set {name}, {int(value)}" for name, value in constants.items())
    with host.scratch() as folder:
        (folder / "code.s").write_text("\n".join((*settings, f'.include "{macros}"', *lines, "")))
        options = ("--64", "--fatal-warnings", "-mx86-used-note=no", "-I", FOLDER)
        host.run("as", *options, "code.s", "-o", "code.o", cwd=folder)
        return elf.parse_elf((folder / "code.o").read_bytes())
