"""What the monitor must know of a module at the strict level, whatever its policy grants."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache, partial

from iced_x86 import Register

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.code import decode_module
from kofferdam.lifter.flow.module_graph import ModuleGraph, module_graph
from kofferdam.lifter.modules.crossings import Lifted, Route
from kofferdam.lifter.modules.escapes import Follower, Held, private_variables
from kofferdam.lifter.modules.imports import Providers
from kofferdam.sgt.allocators import Way
from kofferdam.sgt.rules import REGISTERS
from kofferdam.sgt.table import ExitGate, GateKind, Grant, Routine, StrictFacts
from kofferdam.support.errors import UnsupportedError

STACK_CHECK = "__stack_chk_fail"
# Freeing functions. They write only the allocator's or RCU's words of an object, which the monitor
# permits anyway.
FREES = re.compile(
    r"kv?free\w*|vfree|kmem_cache_free\w*|_*free_pages\w*|call_rcu\w*|kv?realloc\w*|ksize"
)
# Allocators whose memory is never private.
NO_OBJECT = frozenset(
    {Way.NEW_CACHE, Way.END_CACHE, Way.END_SCRATCH, Way.VMALLOC, Way.VMAP, Way.IOMAP}
    | {Way.PER_CPU, Way.EMBEDDED}
)


def strict_gate(providers: Providers, gate: ExitGate) -> ExitGate:
    """Adapt a gate to the strict level, where a borrowing callee could not write its stack."""
    # The monitor stands in for the stack protector's panic, and needs the stack as it is.
    if gate.kind is GateKind.HELPER or gate.name == STACK_CHECK:
        return gate._replace(kind=GateKind.HELPER)
    pointers = 0
    for prototype in providers.prototypes(gate.name) if gate.route is Route.DIRECT else ():
        pointers |= prototype.writable_arguments
    return gate._replace(kind=GateKind.SWITCH, pointers=pointers % (1 << len(REGISTERS)))


def _written(exits: Sequence[ExitGate], name: str) -> Held:
    gates = () if FREES.fullmatch(name) else (gate for gate in exits if gate.name == name)
    return frozenset(
        getattr(Register, register.upper())
        for gate in gates
        for position, register in enumerate(REGISTERS)
        if gate.pointers >> position & 1
    )


def _routines(graph: ModuleGraph, lifted: Lifted, exits: Sequence[ExitGate]) -> Iterator[Routine]:
    code, entries = graph.code, {entry.function for entry in lifted.entries}
    follower = Follower(graph, entries, cache(partial(_written, exits)))
    escapes: dict[str, bool] = {}
    for gate in exits:
        if gate.serves_heap and gate.allocator and gate.allocator.way not in NO_OBJECT:
            for site in gate.sites:
                if not site.is_tail and (function := code.function_at(site.instruction)):
                    name = function.name.partition(".")[0]
                    escapes[name] = escapes.get(name) or follower.result_escapes(site.instruction)
    for function in sorted(code.functions, key=lambda f: code.module.is_init(f.place)):
        name = function.name.partition(".")[0]
        yield Routine(name, function.place, function.size, name in escapes, bool(escapes.get(name)))


def strict_facts(providers: Providers, lifted: Lifted, exits: Sequence[ExitGate]) -> StrictFacts:
    code = decode_module(lifted.module)
    sizes = ((name, providers.writable_size(name)) for name in sorted(lifted.module.imports))
    return StrictFacts(
        tuple(_routines(module_graph(providers.kernel, code), lifted, exits)),
        private_variables(code),
        tuple(Grant(name, 0, size) for name, size in sizes if size),
    )


def check_strict(kernel: Kernel) -> None:
    """Refuse a kernel on which private stacks or grants would be unsound."""
    why = None
    if not kernel.addresses("preempt_schedule"):
        why = "it does not count its spin locks, so a gate cannot tell when it may wait"
    elif "preempt_rt" in kernel.vermagic.split():
        why = "its spin locks sleep, which no code may do on a private stack"
    elif kernel.address("gdt_page") >= kernel.text.start:
        why = "its per-CPU variables lie in its image, where grants cannot name them"
    if why:
        raise UnsupportedError(f'{why}; use level = "guarded" on this kernel')
