"""Find every page table of a QEMU guest from outside: each CPU's, and each program's."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.validation.guests.qemu import QemuGuest
from kofferdam.validation.witness.memory import (
    FRAME_MASK,
    LARGE,
    LEVEL_BITS,
    PAGE_SHIFT,
    PAGE_SIZE,
    PRESENT,
    Snapshot,
    stopped,
)


class Landmarks(NamedTuple):
    """The kernel's addresses and struct page layout, for reading its list of root tables."""

    pgd_list: int
    vmemmap_base: int
    page_size: int
    lru: int


def landmarks(kernel: Kernel, address_of: Callable[[str], int]) -> Landmarks:
    layout = kernel.field("page").size, kernel.field("page", "lru").offset
    return Landmarks(address_of("pgd_list"), address_of("vmemmap_base"), *layout)


def _listed_roots(ram: mmap.mmap, snapshot: Snapshot, marks: Landmarks) -> Iterator[int]:
    pages = snapshot.word(ram, marks.vmemmap_base)
    link = snapshot.word(ram, marks.pgd_list)
    for _ in range(len(ram) // PAGE_SIZE):
        if link == marks.pgd_list:
            return
        yield (link - marks.lru - pages) // marks.page_size * PAGE_SIZE
        link = snapshot.word(ram, link)


def _gather(ram: mmap.mmap, table: int, shift: int, found: set[int]) -> None:
    if table in found:
        return
    found.add(table)
    if shift > PAGE_SHIFT:
        for entry in set(memoryview(ram[table : table + PAGE_SIZE]).cast("Q")):
            if entry & (PRESENT | LARGE) == PRESENT:
                _gather(ram, entry & FRAME_MASK, shift - LEVEL_BITS, found)


def table_keys(guest: QemuGuest, marks: Landmarks) -> dict[int, set[int]]:
    """For the physical address of each table, the keys of its mappings."""
    with stopped(guest) as view:
        snapshot = view.snapshot(with_code=False)
        tables: set[int] = set()
        for root in (*view.roots, *_listed_roots(view.ram, snapshot, marks)):
            _gather(view.ram, root, view.top_shift, tables)
    return snapshot.keys_of(tables)
