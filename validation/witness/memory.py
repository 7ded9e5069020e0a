"""Look at a QEMU guest from outside, through its registers and RAM, trusting nothing in it."""

from __future__ import annotations

import mmap
import re
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from kofferdam.validation.guests.qemu import RAM_FILE, QemuGuest

PAGE_SHIFT, LEVEL_BITS = 12, 9
PAGE_SIZE, ENTRIES = 1 << PAGE_SHIFT, 1 << LEVEL_BITS
PRESENT, WRITABLE, LARGE, NX = 1, 1 << 1, 1 << 7, 1 << 63
FRAME_MASK = (1 << 52) - PAGE_SIZE
KEY_SHIFT = 59
# The monitor sets this bit where it has opened a page, and keeps its former key in four others.
OPENED, FORMER_KEY_SHIFT = 1 << 56, 52
# The most kernel entries in a user-mode root table: entry code, CPU entry areas, LDT and espfix.
USER_ROOT_ENTRIES = 4
CR4_LA57, CR4_PKS = 1 << 12, 1 << 24
KERNEL_IMAGE = range(0xFFFFFFFF80000000, 0xFFFFFFFFC0000000)
LOOKS = 3


class Mapping(NamedTuple):
    virtual: int
    physical: int
    size: int
    key: int
    executable: bool
    writable: bool
    # If the page has been opened, the key that it had.
    former_key: int | None = None

    @property
    def is_opened(self) -> bool:
        return self.former_key is not None

    @property
    def owners_key(self) -> int:
        return self.key if self.former_key is None else self.former_key

    @property
    def frames(self) -> range:
        return range(self.physical >> PAGE_SHIFT, self.physical + self.size >> PAGE_SHIFT)


@dataclass(frozen=True)
class Snapshot:
    cr4: tuple[int, ...]
    # Every mapping in the kernel's half of the address space.
    mappings: tuple[Mapping, ...]
    # The bytes of each executable mapping, by address.
    code: dict[int, bytes]

    @property
    def pks_enabled(self) -> list[bool]:
        return [bool(cr4 & CR4_PKS) for cr4 in self.cr4]

    def mapping_at(self, address: int) -> Mapping:
        return next(m for m in self.mappings if 0 <= address - m.virtual < m.size)

    def physical(self, address: int) -> int:
        """The physical address of a mapped virtual one."""
        mapping = self.mappings[bisect_right(self.mappings, address, key=lambda m: m.virtual) - 1]
        return mapping.physical + address - mapping.virtual

    def word(self, ram: mmap.mmap, address: int) -> int:
        at = self.physical(address)
        return int.from_bytes(ram[at : at + 8], "little")

    def keys_of(self, addresses: Iterable[int]) -> dict[int, set[int]]:
        """For each physical address, the keys of its mappings."""
        keys: dict[int, set[int]] = {address: set() for address in sorted(addresses)}
        ordered = list(keys)
        for mapping in self.mappings:
            bounds = (mapping.physical - 1, mapping.physical + mapping.size - 1)
            first, last = (bisect_right(ordered, bound) for bound in bounds)
            for address in ordered[first:last]:
                keys[address].add(mapping.key)
        return keys

    def aliases(self, mappings: list[Mapping]) -> list[Mapping]:
        """Every mapping of the memory behind these, themselves included."""
        frames = {frame for mapping in mappings for frame in mapping.frames}
        return [mapping for mapping in self.mappings if not frames.isdisjoint(mapping.frames)]

    def code_mappings(self) -> list[Mapping]:
        return self.aliases([mapping for mapping in self.mappings if mapping.executable])

    def kernel_text(self) -> bytes:
        return b"".join(
            data for address, data in sorted(self.code.items()) if address in KERNEL_IMAGE
        )


def _walk(
    ram: mmap.mmap, table: int, shift: int, base: int, inherited: int, first: int = 0
) -> Iterator[Mapping]:
    entries = memoryview(ram[table : table + PAGE_SIZE]).cast("Q")
    for index in range(first, len(entries)):
        entry = entries[index]
        if not entry & PRESENT:
            continue
        virtual = base | index << shift
        # A page is writable if every level allows it, and executable if none forbids it.
        rights = (inherited & entry & WRITABLE) | ((inherited | entry) & NX)
        if shift == PAGE_SHIFT or entry & LARGE:
            physical = entry & FRAME_MASK & -(1 << shift)
            key = entry >> KEY_SHIFT & 15
            former = entry >> FORMER_KEY_SHIFT & 15 if entry & OPENED else None
            yield Mapping(
                virtual, physical, 1 << shift, key, not rights & NX, bool(rights & WRITABLE), former
            )
        elif not _is_espfix(virtual, shift):
            yield from _walk(ram, entry & FRAME_MASK, shift - LEVEL_BITS, virtual, rights)


def _is_espfix(virtual: int, shift: int) -> bool:
    """The espfix area maps one read-only stack page 65,536 times; its first copy stands for all."""
    return shift in (21, 30) and 0xFFFFFF0000000000 + (1 << shift) <= virtual < 0xFFFFFF8000000000


def _kernels_root(ram: mmap.mmap, root: int) -> int:
    """The kernel's root table. Under page-table isolation, the next page is user mode's."""
    upper = memoryview(ram[root + PAGE_SIZE // 2 : root + PAGE_SIZE]).cast("Q")
    is_users = sum(entry & PRESENT for entry in upper) <= USER_ROOT_ENTRIES
    return root & ~PAGE_SIZE if is_users else root


class View(NamedTuple):
    """The RAM and registers of a stopped guest."""

    ram: mmap.mmap
    # Each CPU's root table and CR4.
    roots: tuple[int, ...]
    cr4: tuple[int, ...]

    @property
    def top_shift(self) -> int:
        return PAGE_SHIFT + LEVEL_BITS * (4 if self.cr4[0] & CR4_LA57 else 3)

    def snapshot(self, with_code: bool = True) -> Snapshot:
        ram, root = self.ram, _kernels_root(self.ram, self.roots[0])
        sign_extension = (1 << 64) - (1 << self.top_shift + LEVEL_BITS)
        mappings = tuple(_walk(ram, root, self.top_shift, sign_extension, WRITABLE, ENTRIES // 2))
        executable = (m for m in mappings if m.executable and with_code)
        code = {m.virtual: ram[m.physical : m.physical + m.size] for m in executable}
        return Snapshot(self.cr4, mappings, code)


@contextmanager
def stopped(guest: QemuGuest) -> Iterator[View]:
    guest.qmp("stop")
    try:
        registers = guest.qmp("human-monitor-command", **{"command-line": "info registers -a"})
        cr3, cr4 = (
            [int(v, 16) for v in re.findall(rf"\b{name}=(\w+)", registers)]
            for name in ("CR3", "CR4")
        )
        with (
            (guest.folder / RAM_FILE).open("rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as ram,
        ):
            yield View(ram, tuple(value & FRAME_MASK for value in cr3), tuple(cr4))
    finally:
        guest.qmp("cont")


def observe(guest: QemuGuest) -> Snapshot:
    with stopped(guest) as view:
        return view.snapshot()


def observe_settled(guest: QemuGuest, key: int) -> Snapshot:
    """Observe until exactly the code has `key`, or give up and return the last look.

    Code loses its key just before it is unmapped, and the kernel frees init code at leisure.
    """
    for _ in range(LOOKS - 1):
        snapshot = observe(guest)
        if {m for m in snapshot.mappings if m.key == key} == set(snapshot.code_mappings()):
            return snapshot
        time.sleep(0.5)
    return observe(guest)
