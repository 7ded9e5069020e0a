"""Closed memory, which no other compartment may write even by default, and the notes on it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.closed.analysis import ClosedModule, EscapeAnalysis
from kofferdam.lifter.modules.crossings import Lifted, Route
from kofferdam.sgt.allocators import Way
from kofferdam.sgt.table import ExitGate, ModuleGates, Sgt
from kofferdam.support.errors import some

# Allocators that return the address of their memory, so that a closed heap can serve them.
CLOSABLE = frozenset({Way.KMALLOC, Way.KVMALLOC, Way.COPY, Way.PAGES_ADDRESS})
# Allocators whose memory is never in a compartment's heap.
NO_MEMORY = frozenset(
    {Way.NEW_CACHE, Way.END_CACHE, Way.END_SCRATCH, Way.VMAP, Way.IOMAP, Way.PER_CPU, Way.EMBEDDED}
)
# Imports that return an entry of a page table, or pass one to a callback. The last three are
# what the inline functions that walk the tables use.
GIVES_ENTRIES = re.compile(
    r"apply_to_(existing_)?page_range|walk_page_\w+|lookup_address\w*|follow_pte|_*pte_offset_map\w*"
    r"|_*get_locked_pte|huge_pte_offset|alloc_vm_area|pgdir_shift|ptrs_per_p4d|init_mm"
)
SETTERS = ("set_pte", "set_pte_at", "set_pmd", "set_pud", "ptep_modify_prot_commit")


def split_allocators(
    analysis: EscapeAnalysis, lifted: Lifted, gates: Sequence[ExitGate]
) -> tuple[list[ExitGate], ClosedModule]:
    """Give the calls whose result never escapes gates of their own."""
    closable = [gate for gate in gates if gate.allocator and gate.allocator.way in CLOSABLE]
    calls = (site.instruction for gate in closable for site in gate.sites)
    closed = analysis.of_module(lifted.module, calls)
    split = [
        gate._replace(sites=sites, never_escapes=stays)
        for gate in gates
        for stays in (False, True)
        if (sites := tuple(s for s in gate.sites if (s.instruction in closed.calls) == stays))
    ]
    return split, closed


def takes_entries(lifted: Lifted) -> bool:
    return any(map(GIVES_ENTRIES.fullmatch, lifted.module.imports))


def _calls_setter(kernel: Kernel, gates: ModuleGates) -> bool:
    members = (kernel.btf.field("paravirt_patch_template", "mmu", name) for name in SETTERS)
    offsets = {member.offset for member in members if member}
    exits = (exit_ for exit_ in gates.lifted.exits if exit_.route is Route.PARAVIRT)
    return any(getattr(exit_.target, "addend", None) in offsets for exit_ in exits)


def _share(part: int, whole: int, noun: str) -> str:
    return f"{part:,} of {whole:,} {noun}" + (f" ({part / whole:.0%})" if whole else "")


def _compartment_note(name: str, modules: Iterable[ModuleGates]) -> str:
    variables = total = closed_calls = calls = 0
    for module in modules:
        variables += len(module.closed.variables)
        total += module.closed.total_count
        for gate in module.exits:
            if gate.serves_heap and gate.allocator and gate.allocator.way not in NO_MEMORY:
                calls += len(gate.sites)
                closed_calls += len(gate.sites) * gate.never_escapes
    return (
        f"  {name}: {_share(variables, total, 'variables')}; "
        f"its heap from {_share(closed_calls, calls, 'allocating calls')}"
    )


def notes(kernel: Kernel, sgt: Sgt) -> Iterator[str]:
    if not sgt.compartments:
        return
    core = sgt.core_closed
    yield "Closed, so that another compartment's write is refused whatever doubtful_writes says:"
    yield (
        f"  the core: {_share(len(core.variables), core.total_count, 'variables')}, "
        f"{_share(sum(map(len, core.variables)) >> 10, core.total_bytes >> 10, 'KiB')}"
    )
    compartment_of: dict[str, list[ModuleGates]] = {}
    for module in sgt.files:
        if not module.strict:
            compartment_of.setdefault(module.compartment.name, []).append(module)
    yield from (_compartment_note(name, modules) for name, modules in compartment_of.items())
    yield (
        "By default any other write is allowed and reported. A hot one stops faulting, unless "
        "its page holds something closed or sealed, as much of the core's static data does, or the "
        "policy refuses some doubtful writes or seals page tables. A granted write, as to init_net "
        "or to a new cred, faults each time."
    )
    if setters := [m.name for m in sgt.files if m.sets_entries or _calls_setter(kernel, m)]:
        yield f"  These may set page-table entries, at a fault for each: {some(setters)}"
    if strict := [m.name for m in sgt.files if m.strict]:
        yield (
            "  These are strict, and share a few thousand private stacks; with that many tasks "
            "asleep inside, the next one waits, or panics the kernel if it cannot sleep and the "
            f"reserve is gone too: {some(strict)}"
        )
