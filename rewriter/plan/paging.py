"""The part of the plan that is about page tables: who makes them, and who writes them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.modules.stack import prototype_slots
from kofferdam.lifter.vmlinux.core import CALL_SIZE, CoreCode
from kofferdam.support.errors import UnsupportedError

# Functions that allocate only page tables, by their tables' enum kd_mark; see pks/paging.h.
MAKERS = {
    "1": re.compile(r"_*pte_alloc_one|__pte_alloc_kernel"),
    "2": re.compile(r"__pmd_alloc"),
    "3": re.compile(r"__pud_alloc"),
    "4": re.compile(r"__p4d_alloc"),
    "KD_ROOT": re.compile(r"_*pgd_alloc"),
    "KD_LOOSE": re.compile(
        r"""
          __change_page_attr(_set_clr)? | split_large_page
        | alloc_p(te|md)_page | __cpa_process_fault | populate_pgd | spp_getpage
        | pti_user_pagetable_walk_\w+ | vmemmap_(pmd_entry|split_pmd|remap_range)
        """,
        re.VERBOSE,
    ),
}
NEEDED_MAKERS = {
    "1": "pte_alloc_one",
    "2": "__pmd_alloc",
    "3": "__pud_alloc",
    "KD_ROOT": "pgd_alloc",
    "KD_LOOSE": "__change_page_attr",
}
# For each page allocator: whether it returns an address, takes an order, and takes a node.
ALLOCATORS = {
    "alloc_pages": (False, True, False),
    "__alloc_pages": (False, True, True),
    "__get_free_pages": (True, True, False),
    "get_zeroed_page": (True, False, False),
}

# Paravirt operations that are one plain store. Those for the upper levels also serve page-table
# isolation, and are left to fault.
SETTERS = ("set_pte", "set_pmd", "set_pud")
SETTER = "set_entry"
# Functions that run with sealed page tables writable.
BATCHES = (
    *("copy_page_range", "unmap_vmas", "unmap_page_range", "free_pgtables", "pgd_alloc"),
    *("change_protection", "move_page_tables", "efi_sync_low_kernel_mappings"),
)
# Runs like BATCHES, but only if every entry that it sets is checked. It is called through a
# pointer, so the runtime kpatch wraps it.
MAPS_MANY = "filemap_map_pages"
# Pages of the image that the kernel maps into every program, for reading.
USER_PAGES = re.compile(
    r"empty_zero_page|__vvar_page|vdso_\w*data_store|hv_clock_boot|__vsyscall_page|tsc_pg"
)


class HookSite(NamedTuple):
    site: int
    target: int
    # The call goes to the gatekeeper's kd_hook_NAME instead.
    name: str


class Source(NamedTuple):
    """The arguments of TABLE_SOURCE, in pgtable/alloc.c."""

    name: str
    allocator: str
    mark: str
    gives_address: int
    takes_order: int
    takes_node: int


@dataclass(frozen=True)
class Paging:
    is_sealed: bool
    hooks: tuple[HookSite, ...]
    sources: tuple[Source, ...]
    batches: tuple[str, ...]
    user_pages: tuple[range, ...]
    # A livepatch of one of these would make tables that are refused.
    irreplaceable: tuple[str, ...]

    @property
    def hooks_setters(self) -> bool:
        return any(hook.name == SETTER for hook in self.hooks)


def _allocations(core: CoreCode) -> Iterator[tuple[HookSite, Source]]:
    kernel = core.kernel
    allocators = {kernel.address(name): name for name in filter(kernel.addresses, ALLOCATORS)}
    any_maker = re.compile("|".join(maker.pattern for maker in MAKERS.values()), re.VERBOSE)
    for address, _, symbol in kernel.symbols:
        if address not in kernel.text or not any_maker.fullmatch(maker := symbol.partition(".")[0]):
            continue
        mark = next(mark for mark, pattern in MAKERS.items() if pattern.fullmatch(maker))
        for op in core.instructions(address):
            if (allocator := allocators.get(op.near_branch_target)) and op.len == CALL_SIZE:
                name = f"table_{mark.lower()}_{allocator}"
                source = Source(name, allocator, mark, *map(int, ALLOCATORS[allocator]))
                yield HookSite(op.ip, op.near_branch_target, name), source


def _setters(core: CoreCode) -> Iterator[HookSite]:
    """The call sites of SETTERS, which the kernel turns into direct calls as it boots."""
    kernel = core.kernel
    for name in SETTERS if kernel.addresses("pv_ops") else ():
        if field := kernel.btf.field("paravirt_patch_template", "mmu", name):
            pointer = kernel.address("pv_ops") + field.offset
            target = int.from_bytes(kernel.read(pointer, field.size), "little")
            yield from (HookSite(at, target, SETTER) for at in core.calls_through(pointer))


def _batches(core: CoreCode) -> Iterator[HookSite]:
    kernel = core.kernel
    for name in BATCHES:
        slots = prototype_slots(kernel.btf.prototypes(name))
        # The hook passes on one stack argument.
        if len(kernel.addresses(name)) == 1 and slots in (0, 1):
            target = kernel.address(name)
            branches = (op for op in core.branches_to(target) if op.len == CALL_SIZE)
            yield from (HookSite(op.ip, target, name) for op in branches)


def _user_pages(kernel: Kernel) -> Iterator[range]:
    for address, _, name in kernel.symbols:
        if USER_PAGES.fullmatch(name):
            yield range(address, max(kernel.end_of(address), address + 1))


def plan_paging(core: CoreCode, is_sealed: bool) -> Paging:
    allocations = list(_allocations(core))
    sources = tuple(sorted({source for _, source in allocations}))
    for mark, maker in NEEDED_MAKERS.items():
        if all(source.mark != mark for source in sources):
            raise UnsupportedError(
                f"{maker} has no plain call of the page allocator; this kernel is not supported"
            )
    batches = list(_batches(core)) if is_sealed else []
    return Paging(
        is_sealed,
        (*(site for site, _ in allocations), *batches, *(_setters(core) if is_sealed else ())),
        sources,
        tuple(sorted({site.name for site in batches})),
        tuple(_user_pages(core.kernel)),
        tuple(sorted({core.kernel.symbol_at(s.site).name for s, _ in allocations if is_sealed})),
    )
