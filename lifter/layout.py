"""Where the kernel's loader puts a module's code."""

from __future__ import annotations

from dataclasses import dataclass

from kofferdam.kallsyms.elf import align_up
from kofferdam.lifter.module import Module, Place


@dataclass(frozen=True)
class Region:
    """A module's text or init text in memory. Its sections are aligned, in the file's order."""

    starts: dict[int, int]
    size: int

    def __contains__(self, place: object) -> bool:
        return isinstance(place, Place) and place.section in self.starts

    def offset(self, place: Place) -> int:
        return self.starts[place.section] + place.offset


def text_region(module: Module, *, init: bool = False) -> Region:
    """Rewriting adds its sections last, so a function is at the same offset afterwards."""
    starts, size = {}, 0
    for index, section in enumerate(module.elf.sections):
        if section.is_code and section.name.startswith(".init") == init:
            starts[index] = align_up(size, max(section.align, 1))
            size = starts[index] + section.size
    return Region(starts, size)
