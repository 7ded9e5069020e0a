"""How the monitor learns the addresses that a copy refers to, once the original is in memory.

The loader leaves no record of where it has put a module's data sections. But it has relocated the
module's code, so any one instruction that names a section gives that section's address away.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables
from kofferdam.lifter.layout import text_region
from kofferdam.lifter.module import Module, Place
from kofferdam.rewriter.copier.functions import KEY
from kofferdam.rewriter.copier.source import NotCopyable
from kofferdam.rewriter.layouts.copy import AnchorKind
from kofferdam.rewriter.layouts.sgt import IN_INIT

FIELDS = {
    elf.R_PC32: AnchorKind.RELATIVE,
    elf.R_32S: AnchorKind.SIGNED,
    elf.R_64: AnchorKind.WORD,
}


class Anchor(NamedTuple):
    """See ANCHOR in layouts/copy.py."""

    kind: AnchorKind
    place: int = 0
    addend: int = 0
    name: str = ""


class Form:
    """The vendor's module, or the rewritten one. Their common sections have the same numbers."""

    def __init__(self, kernel: Kernel, module: Module) -> None:
        self._kernel, self._module = kernel, module
        self.text, self.init = text_region(module), text_region(module, init=True)

    def offset(self, place: Place) -> int:
        """A place in the code, as the monitor's tables give one."""
        return self.text.offset(place) if place in self.text else IN_INIT | self.init.offset(place)

    def _in_code(self) -> Iterator[tuple[Place, int, Place]]:
        """Each field that the kernel leaves as relocated, with its type and what it names."""
        module = self._module
        sites = tables.alternatives(self._kernel, module)
        replaced = {site.plus(at) for site, size, _, _ in sites for at in range(size)}
        # Init code comes last, because it is gone from a module that has been running.
        for index in (*self.text.starts, *self.init.starts):
            if module.elf.sections[index].name == tables.STATIC_CALL_TRAMPOLINES:
                continue
            for relocation in module.elf.relocations.get(index, ()):
                if relocation.type in FIELDS:
                    field, target = Place(index, relocation.offset), module.target(relocation)
                    if isinstance(target, Place) and field not in replaced:
                        yield field, relocation.type, target

    @cached_property
    def _sections(self) -> dict[int, Anchor]:
        found: dict[int, Anchor] = {}
        for field, kind, (section, offset) in self._in_code():
            if section not in found:
                found[section] = Anchor(FIELDS[kind], self.offset(field), -offset)
        for entry in tables.entries(self._kernel, self._module, tables.JUMP_LABELS):
            site, key = entry.fields[tables.SOURCE], entry.fields[KEY]
            if isinstance(site, Place) and isinstance(key, Place):
                known = found.get(key.section)
                if known is None or (known.place & IN_INIT and site in self.text):
                    found[key.section] = Anchor(AnchorKind.KEY, self.offset(site), -(key[1] & ~3))
        return found

    def section(self, index: int) -> Anchor:
        """The anchor for the start of a section."""
        if index in self.text.starts or index in self.init.starts:
            return Anchor(AnchorKind.CODE, self.offset(Place(index, 0)))
        if index not in self._sections:
            name = self._module.elf.sections[index].name
            raise NotCopyable(f"only code that the kernel replaces refers to {name}")
        return self._sections[index]
