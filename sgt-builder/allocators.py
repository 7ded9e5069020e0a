"""Which imports hand out memory, and how the monitor gets that memory a compartment's key."""

from __future__ import annotations

import re
from enum import IntEnum
from typing import NamedTuple

from kofferdam.kallsyms.btf import POINTER_SIZE, Signature
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.module import Module
from kofferdam.sgt.rules import MAX_SLOTS, REGISTERS


class Way(IntEnum):
    """A family of allocators. The monitor uses the same numbers, and has a case for each."""

    KMALLOC = 1
    KVMALLOC = 2
    # The result is a fresh buffer to which nothing else points, so it can be moved.
    COPY = 3
    VMALLOC = 4
    PAGES = 5
    PAGES_ADDRESS = 6
    PAGES_EXACT = 7
    PAGES_BULK = 8
    NEW_CACHE = 9
    END_CACHE = 10
    OBJECT = 11
    OBJECTS = 12
    # Allocating and freeing objects, in a module that takes scratch buffers from names_cachep.
    SCRATCH = 13
    END_SCRATCH = 14
    VMAP = 15
    IOMAP = 16
    # Memory from these stays in the general heap, and the monitor counts it separately.
    PER_CPU = 17
    EMBEDDED = 18
    # Memory from these stays in the general heap uncounted, so they get ordinary exit gates.
    BUFFER = 19
    UNKNOWN = 20


FAMILIES = {
    Way.KMALLOC: r"_*kmalloc(_large|_cache)?(_node)?(_trace|_track_caller)?"
    r"|kmalloc_order(_trace)?|kmem_cache_alloc(_node)?_trace",
    Way.KVMALLOC: r"_*kvmalloc_node",
    Way.COPY: r"kv?memdup(_nul|_array)?|kstrn?dup(_const)?|kv?asprintf|kv?realloc(_node_align)?"
    r"|strndup_user|v?memdup_user(_nul)?|(nla|match)_strdup|bitmap_z?alloc(_node)?",
    Way.VMALLOC: r"_*v[mzc]alloc(_node|_array|_huge|_32)?(_user)?",
    Way.PAGES: r"_*alloc_pages(_node|_nodemask|_current)?",
    Way.PAGES_ADDRESS: r"_*get_free_pages|get_zeroed_page",
    Way.PAGES_EXACT: r"alloc_pages_exact",
    Way.PAGES_BULK: r"_*alloc_pages_bulk",
    Way.NEW_CACHE: r"_*kmem_cache_create(_usercopy|_args)?",
    Way.END_CACHE: r"kmem_cache_destroy",
    Way.OBJECT: r"kmem_cache_alloc(_node|_lru)?",
    Way.OBJECTS: r"kmem_cache_alloc_bulk",
    Way.END_SCRATCH: r"kmem_cache_free",
    Way.VMAP: r"vmap|vm_map_ram",
    Way.IOMAP: r"(devm_)?(io|mem)remap(_(wc|wt|uc|cache|prot|resource))?|pcim?_iomap(_wc)?(_range)?"
    r"|pci_ioremap(_wc)?_bar|devm_platform_(get_and_)?ioremap_resource(_byname)?",
    Way.PER_CPU: r"__(devm_)?alloc_percpu(_gfp)?|pcpu_alloc",
    Way.EMBEDDED: r"devm_k(malloc|memdup|realloc)|sock_kmalloc|dmam?_alloc_attrs"
    r"|alloc_(net|ether)dev_mqs",
    Way.BUFFER: r"_*(filemap_)?(folio_alloc|alloc_folio)|_*page_frag_alloc_align"
    r"|sk_?b?_page_frag_refill|page_pool_alloc_pages|_*(netdev_|napi_)?alloc_skb"
    r"|_*(netdev|napi)_alloc_frag_align",
    Way.UNKNOWN: r"devm_(kstrdup|kv?asprintf|get_free_pages|bitmap_z?alloc)|(dma_|mem)pool_alloc",
}
# Kernels that can profile allocations add this to the names.
SUFFIX = "_noprof"
REASONS = {
    Way.PER_CPU: "per-CPU data",
    Way.EMBEDDED: "the kernel places it",
    Way.BUFFER: "packet or page-cache buffers",
    Way.UNKNOWN: "the kernel places it",
}
# A module that imports one of these makes packets of its pages, which others go on to write.
MAKES_PACKETS = re.compile(r"\w*build_skb\w*|skb_add_rx_frag\w*|napi_gro_(receive|frags)")
SCRATCH_IMPORTS = frozenset({"names_cachep", "kmem_cache_free"})

SIZES = ("order", "nr_pages", "count", "sizeof_priv", "new_size", "size", "len")
NODES = ("node", "nid", "preferred_nid")
SUBJECTS = ("struct kmem_cache *", "struct page **")
NEEDS_SIZE = frozenset(Way) - {
    *(Way.COPY, Way.VMALLOC, Way.PAGES_ADDRESS, Way.NEW_CACHE, Way.END_CACHE, Way.OBJECT),
    *(Way.SCRATCH, Way.END_SCRATCH, Way.IOMAP, Way.BUFFER, Way.UNKNOWN),
}
NONE = 0xFF


class Allocator(NamedTuple):
    way: Way
    # Argument positions, or NONE. `size` is a size, order or count, and `subject` a cache or pages.
    size: int = NONE
    flags: int = NONE
    subject: int = NONE
    # The size has 32 bits, so the rest of its register means nothing.
    is_narrow: bool = False
    # Positions of the NUMA node that is asked for, and of a mask of those that are allowed.
    node: int = NONE
    nodes: int = NONE

    @property
    def has_gate(self) -> bool:
        return self.way < Way.BUFFER

    @property
    def why_general(self) -> str | None:
        return REASONS.get(self.way)


def _positions(way: Way, signature: Signature) -> Allocator:
    in_registers = signature.arguments[: len(REGISTERS)]
    names, types = [name for name, _ in in_registers], [kind.name for _, kind in in_registers]

    def first(wanted: tuple[str, ...], among: list[str]) -> int:
        return next((among.index(item) for item in wanted if item in among), NONE)

    if way is Way.NEW_CACHE:
        return Allocator(
            way, flags=first(("slab_flags_t",), types), subject=first(("ctor",), names)
        )
    size = first(("size",) if way is Way.KMALLOC else SIZES, names)
    if way in NEEDS_SIZE and size == NONE:
        return Allocator(Way.UNKNOWN)
    is_narrow = size != NONE and in_registers[size][1].size < POINTER_SIZE
    flags, subject = first(("gfp_t",), types), first(SUBJECTS, types)
    placement = first(NODES, names), first(("nodemask", "nmask"), names)
    return Allocator(way, size, flags, subject, is_narrow, *placement)


def allocator_of(kernel: Kernel, module: Module, name: str, slots: int) -> Allocator | None:
    """Describe an import from vmlinux as an allocator, or return None if it is not one."""
    stem = name.removesuffix(SUFFIX)
    way = next((way for way, names in FAMILIES.items() if re.fullmatch(names, stem)), None)
    takes_scratch = module.imports.keys() >= SCRATCH_IMPORTS
    if way is None or (way is Way.END_SCRATCH and not takes_scratch):
        return None
    if way is Way.OBJECT and takes_scratch:
        way = Way.SCRATCH
    if way is Way.BUFFER or (
        way in (Way.PAGES, Way.PAGES_BULK) and any(map(MAKES_PACKETS.fullmatch, module.imports))
    ):
        return Allocator(Way.BUFFER)
    # BTF can hold a function twice, once with the argument names of a declaration.
    readings = {_positions(way, signature) for signature in kernel.btf.signatures(name)}
    if len(readings) != 1 or slots > MAX_SLOTS:
        return Allocator(Way.UNKNOWN)
    return readings.pop()
