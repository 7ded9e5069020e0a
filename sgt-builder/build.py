"""Choose each gate's kind and each compartment's grants."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.built_in import BuiltIn
from kofferdam.lifter.closed.analysis import ClosedModule, EscapeAnalysis
from kofferdam.lifter.modules.crossings import Exit, Lifted, Route
from kofferdam.lifter.modules.imports import Providers
from kofferdam.sgt.allocators import allocator_of
from kofferdam.sgt.closed import split_allocators, takes_entries
from kofferdam.sgt.grouping import group_modules
from kofferdam.sgt.keys import Level
from kofferdam.sgt.strict import strict_facts, strict_gate
from kofferdam.sgt.table import Compartment, ExitGate, GateKind, Grant, ModuleGates, Sgt
from kofferdam.sgt.tuning import Tuning
from kofferdam.support.errors import UnsupportedError

# Functions whose job is to write where their caller points. Raising one would let a stray
# pointer through, so they are helpers even where the lifter cannot prove it.
HELPERS = re.compile(
    r"""
      _*mem(cpy|move|set|set16|set32|set64|cpy_and_pad|cpy_fromio|cpy_toio|set_io|cpy_flushcache)
    | (sized_)?str(n?cpy|lcpy|scpy|scpy_pad|n?cat|lcat|replace|sep) | strim
    | v?(s|sn|scn|b)printf | v?sscanf | sysfs_emit(_at)? | kstrto(u?ll|u?int|[su](8|16)|bool)
    | _copy_from_user | strncpy_from_user | copy_from_(kernel|user)_nofault
    | __(get|put)_user_(nocheck_)?[1248] | rep_(movs|stos)_alternative
    | copy_user_(generic_\w+|enhanced_fast_string) | __copy_user_nocache
    | clear_page_(orig|rep|erms) | copy_page | copy_mc_to_kernel | csum_partial_copy_nocheck
    | skb_copy_bits | skb_store_bits | nla_memcpy | nla_strscpy | match_strlcpy
    | hex2bin | bin2hex | hex_dump_to_buffer | sort(_r)? | __sw_hweight(32|64)
    """,
    re.VERBOSE,
)

# Functions that never return. The task must give up the compartment's rights on the way in.
FINAL = re.compile(
    r"__module_put_and(_kthread)?_exit|(kthread_)?complete_and_exit|(kthread_|do_)exit|kthread_do_exit"
)

# The first object of each of these kinds is static, and all later ones are in the general heap.
# Inline code cannot tell which it points to, so every compartment is granted the static one.
FIRST_INSTANCES = (
    ("init_task", "task_struct"),
    ("init_net", "net"),
    ("init_cred", "cred", "usage"),
    ("init_groups", "group_info", "usage"),
    ("init_mm", "mm_struct", "mm_count"),
    ("init_pid_ns", "pid_namespace", "ns", "count"),
    ("init_user_ns", "user_namespace", "ns", "count"),
    ("root_user", "user_struct", "__count"),
)

# A module that imports one of these works on files of other file systems, as overlay and loop do.
STACKS_ON_FILES = re.compile(
    r"vfs_(getattr|statfs|iter_read|iter_write)|kernel_(read|write)|(filp|dentry)_open"
)


def _default_grants(kernel: Kernel) -> Iterator[Grant]:
    for symbol, *path in FIRST_INSTANCES:
        field = kernel.btf.field(*path)
        if field and len(kernel.addresses(symbol)) == 1:
            yield Grant(symbol, field.offset, field.size)


@lru_cache(1)
def _listed_helpers(exports: tuple[str, ...]) -> frozenset[str]:
    return frozenset(filter(HELPERS.fullmatch, exports))


def _kind(
    providers: Providers,
    compartment_of: Mapping[str, Compartment],
    own: Compartment,
    exit_: Exit,
    is_often_raised: bool,
) -> GateKind:
    if exit_.route is Route.PARAVIRT:
        return GateKind.HELPER
    if exit_.route is not Route.DIRECT:
        return GateKind.BORROW
    provider = providers.module_of(exit_.name)
    if provider and provider.name in compartment_of:
        return GateKind.HELPER if compartment_of[provider.name] == own else GateKind.SWITCH
    function = providers.core_function(exit_.name)
    if function is None:
        return GateKind.BORROW
    if HELPERS.fullmatch(exit_.name) or providers.core.writes_only_arguments(function):
        return GateKind.HELPER
    # A switch gate keeps only the registers that C does, so it needs a C callee.
    needs_raising = (
        is_often_raised
        or FINAL.fullmatch(exit_.name)
        or providers.core.effects(function).writes_at_once
    )
    return (
        GateKind.SWITCH if needs_raising and providers.prototypes(exit_.name) else GateKind.BORROW
    )


def _module_gates(
    providers: Providers,
    compartment_of: Mapping[str, Compartment],
    lifted: Lifted,
    first_exit: int,
    tuning: Tuning,
    analysis: EscapeAnalysis | None,
) -> ModuleGates:
    own = compartment_of[lifted.module.name]
    if own.level and lifted.has_switches:
        raise UnsupportedError(
            f"{lifted.module.name} has jump tables, by which hijacked code could go anywhere;"
            ' use level = "guarded" for it'
        )
    sites: dict[tuple[str, int], list[Exit]] = {}
    for exit_ in lifted.exits:
        sites.setdefault((f"{exit_.route.value} {exit_.name}", exit_.slots), []).append(exit_)
    gates = []
    for _, group in sorted(sites.items()):
        first = group[0]
        gate = ExitGate(GateKind.BORROW, first.route, first.name, first.slots, tuple(group))
        if first.route is Route.DIRECT and providers.core_function(first.name):
            allocator = allocator_of(providers.kernel, lifted.module, first.name, first.slots)
            gate = gate._replace(allocator=allocator)
        if not gate.serves_heap:
            is_often_raised = (lifted.module.name, first.name) in tuning.switched
            gate = gate._replace(kind=_kind(providers, compartment_of, own, first, is_often_raised))
        gates.append(strict_gate(providers, gate) if own.level else gate)

    closed = ClosedModule()
    if analysis and not own.level and not isinstance(lifted.module, BuiltIn):
        gates, closed = split_allocators(analysis, lifted, gates)
    objects = lifted.module.objects if isinstance(lifted.module, BuiltIn) else ()
    grants = {Grant(name, span.start, len(span)) for name, span in objects}
    for symbol, offset, size in lifted.stores:
        provider = providers.module_of(symbol)
        whole = providers.writable_size(symbol)
        if whole and not (provider and provider.name in own.modules):
            grants.add(Grant(symbol, 0, whole) if size is None else Grant(symbol, offset, size))
    uses_inodes = any(map(STACKS_ON_FILES.fullmatch, lifted.module.imports))
    strict = strict_facts(providers, lifted, gates) if own.level else None
    return ModuleGates(
        lifted,
        own,
        tuple(gates),
        tuple(sorted(grants)),
        first_exit,
        uses_inodes,
        strict,
        closed,
        takes_entries(lifted),
    )


def build_sgt(
    providers: Providers,
    lifted: Sequence[Lifted],
    assigned: Mapping[str, str],
    levels: Mapping[str, Level] | None = None,
    tuning: Tuning | None = None,
    analysis: EscapeAnalysis | None = None,
) -> Sgt:
    """Build the gate table. Without an `analysis`, no memory of a module is closed."""
    tuning = tuning or Tuning()
    kernel = providers.kernel
    lifted = sorted(lifted, key=lambda item: item.module.name)
    compartments = group_modules(
        providers, [item.module for item in lifted], assigned, levels or {}, tuning
    )
    compartment_of = {
        name: compartment for compartment in compartments for name in compartment.modules
    }
    modules: list[ModuleGates] = []
    for item in lifted:
        first_exit = modules[-1].first_exit + len(modules[-1].exits) if modules else 0
        modules.append(_module_gates(providers, compartment_of, item, first_exit, tuning, analysis))

    helpers = _listed_helpers(tuple(kernel.exports))
    helpers |= {g.name for m in modules for g in m.exits if g.kind is GateKind.HELPER}
    addresses = frozenset(filter(None, map(providers.core_function, helpers)))
    return Sgt(compartments, tuple(modules), tuple(_default_grants(kernel)), addresses)
