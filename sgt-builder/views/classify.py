"""Resolve a policy's programs, and classify vmlinux's functions for each of their system calls."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntFlag
from typing import NamedTuple

from kofferdam.kallsyms.btf import Kind
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.module import Module, canonical
from kofferdam.lifter.vmlinux.callgraph import CallGraph
from kofferdam.lifter.vmlinux.kernel_text import KernelText
from kofferdam.sgt.policy.toml import wrong
from kofferdam.sgt.policy.values import Pattern, suggestion
from kofferdam.sgt.policy.views import ProgramRules, ViewRules
from kofferdam.sgt.rules import OUTSIDE_CALLS
from kofferdam.sgt.views.graph import Edges, Possible, after_jumps, edges, possible
from kofferdam.support.errors import UnsupportedError, some
from kofferdam.support.graph import reachable

OUTSIDE = "outside_calls"
NEEDED = (
    "ftrace_set_filter_ips",
    "__tracepoint_task_newtask",
    "__tracepoint_sched_process_exec",
    "__tracepoint_cgroup_attach_task",
)
# Never hooked: `current` changes inside __switch_to, and machine_kexec's callees run with no
# per-CPU data.
SWITCH, KEXEC = "__switch_to", "machine_kexec"
INT_SIZE = 4
SENSITIVE = re.compile(
    r"commit_creds|prepare_kernel_cred|call_usermodehelper\w*|set_memory_\w+|text_poke\w*"
)


class Trait(IntFlag):
    """The flags of a function. The monitor uses the same names and numbers."""

    # Any system call can reach the function.
    COMMON = 1
    UNCHECKED = 2
    # Code that is written at run time calls the function, from anywhere.
    PATCHED_IN = 4
    CALLS_POINTERS = 8
    # If the function is refused, its caller gets -EPERM rather than 0.
    RETURNS_ERRORS = 16
    # A sensitive function, which a module may call only where the profile has it.
    SENSITIVE = 32
    # The function is called through pointers and tail-calls a sensitive one, which hides the
    # caller.
    JUMPS_TO_SENSITIVE = 64


class MonitorCalls(NamedTuple):
    """The kernel's functions that the monitor calls, and those of them that it jumps to."""

    called: frozenset[int] = frozenset()
    jumped_to: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Layout:
    """The part of the views that does not depend on the policy."""

    graph: CallGraph
    possible: Possible
    edges: Edges
    # For each function: its ftrace site from _stext or 0, and its traits.
    sites: Sequence[int]
    traits: Sequence[int]

    @property
    def call_names(self) -> dict[int, str]:
        calls = self.graph.system_calls.items()
        return {call: name for call, (name, _) in calls} | {OUTSIDE_CALLS: OUTSIDE}


class Program(NamedTuple):
    rules: ProgramRules
    modules: tuple[str, ...]
    # The functions that the modules import, and all that those reach beyond the common ones.
    callable: frozenset[int]
    via_modules: frozenset[int]
    reached: Mapping[int, frozenset[int]]


class Views(NamedTuple):
    layout: Layout
    programs: tuple[Program, ...]
    unchecked: frozenset[int]
    warnings: tuple[str, ...]


def check_views(kernel: Kernel) -> None:
    for name in NEEDED:
        if not kernel.addresses(name):
            raise UnsupportedError(f"it has no {name}, so no program can be confined")
    if "preempt_rt" in kernel.vermagic.split():
        raise UnsupportedError("it is a real-time kernel, in which no program can be confined")
    if kernel.addresses("stackleak_erase"):
        raise UnsupportedError("it erases its stacks, so no program can be confined")
    if not KernelText(kernel).returns:
        raise UnsupportedError("it has no return thunks, so no program can be confined")


def _returns_errors(kernel: Kernel, address: int) -> bool:
    """Assume a function can return an errno, unless it returns a pointer or a small integer."""
    btf = kernel.btf
    types = btf.function_types(kernel.symbol_at(address).name.partition(".")[0])
    results = (btf.describe(btf.resolved(btf.parts(found)[0])) for found in types)
    return not any(result.kind is Kind.PTR or 0 < result.size < INT_SIZE for result in results)


def _sensitive_functions(kernel: Kernel, graph: CallGraph) -> set[int]:
    """The sensitive functions, without the similarly named helpers that only pointers lead to."""
    named = {graph.at(export.address) for export in kernel.exports.values()}
    named.update(*(function.calls | function.jumps for function in graph.functions))
    addresses = (s.address for s in kernel.symbols if SENSITIVE.fullmatch(s.name))
    return named & {graph.at(address) for address in addresses if address in kernel.text}


def lay_out(kernel: Kernel, graph: CallGraph, monitor: MonitorCalls) -> Layout:
    def named(name: str) -> set[int]:
        return set(map(graph.at, kernel.addresses(name)))

    reach, ways = possible(graph, [*map(graph.at, monitor.called)]), edges(graph)
    entries = (entry for _, entry in graph.system_calls.values())
    free = after_jumps(graph, (*graph.patched_in, *entries, *map(graph.at, monitor.jumped_to)))
    bare = named(SWITCH) | named(KEXEC)
    bare |= {callee for caller in named(KEXEC) for callee in graph.functions[caller].calls}
    sensitive = _sensitive_functions(kernel, graph)
    sites, traits = [], []
    for number, function in enumerate(graph.functions):
        has_site = function.body and number not in bare
        sites.append(function.body - 5 - kernel.text.start if has_site else 0)
        onward = after_jumps(graph, function.jumps) if has_site and ways.labels[number] else ()
        traits.append(
            Trait.COMMON * (number in reach.common)
            + Trait.PATCHED_IN * (number in free)
            + Trait.SENSITIVE * (number in sensitive)
            + Trait.JUMPS_TO_SENSITIVE * (not sensitive.isdisjoint(onward))
            + Trait.CALLS_POINTERS * (max(ways.targets[number], default=0) >= graph.any)
            + Trait.RETURNS_ERRORS * bool(has_site and _returns_errors(kernel, function.start))
        )
    return Layout(graph, reach, ways, sites, traits)


class _Resolver:
    def __init__(
        self, kernel: Kernel, layout: Layout, find_module: Callable[[str], Module | None]
    ) -> None:
        self.kernel, self.layout, self.find_module = kernel, layout, find_module
        self.numbers: dict[str, set[int]] = defaultdict(set)
        for symbol in kernel.symbols:
            if symbol.address in kernel.text:
                self.numbers[symbol.name].add(layout.graph.at(symbol.address))
        self.calls = {name: call for call, name in layout.call_names.items()}
        self.unknown: set[str] = set()
        self.absent: set[str] = set()

    def functions(self, patterns: Iterable[Pattern]) -> frozenset[int]:
        """Look up functions.

        A profile from another build of the kernel may name some that are absent.
        """
        names = {pattern.text for pattern in patterns}
        self.unknown |= names - self.numbers.keys()
        return frozenset(number for name in names for number in self.numbers.get(name, ()))

    def _call(self, pattern: Pattern) -> int:
        name = pattern.text.lower()
        # The kernel names a few system calls differently, such as newstat.
        for candidate in (name, f"new{name}"):
            if candidate in self.calls:
                return self.calls[candidate]
        raise wrong(pattern.line, f"there is no system call {name}{suggestion(name, self.calls)}")

    def _with_dependencies(self, names: Iterable[str]) -> dict[str, Module]:
        def dependencies(name: str) -> set[str]:
            module = self.find_module(name)
            return set(map(canonical, module.depends if module else ()))

        wanted = reachable(map(canonical, names), dependencies)
        modules = {name: module for name in wanted if (module := self.find_module(name))}
        self.absent |= wanted - modules.keys()
        return modules

    def program(self, rules: ProgramRules) -> Program:
        graph, exports = self.layout.graph, self.kernel.exports
        modules = self._with_dependencies(pattern.text for pattern in rules.modules)
        imports = {name for module in modules.values() for name in module.imports}
        addresses = (exports[name].address for name in imports & exports.keys())
        called = after_jumps(graph, (graph.at(at) for at in addresses if at in self.kernel.text))
        reached: dict[int, frozenset[int]] = {}
        for name, functions in rules.reached:
            call = self._call(name)
            reached[call] = reached.get(call, frozenset()) | self.functions(functions)
        via_modules = graph.reach(called, self.layout.possible.common)
        return Program(
            rules, tuple(sorted(modules)), frozenset(called), frozenset(via_modules), reached
        )


def resolve_views(
    kernel: Kernel, layout: Layout, rules: ViewRules, find_module: Callable[[str], Module | None]
) -> Views:
    resolver = _Resolver(kernel, layout, find_module)
    programs = tuple(map(resolver.program, rules.programs))
    wanted = resolver.functions(rules.unchecked)
    unchecked = frozenset(n for n in wanted if not layout.traits[n] & Trait.JUMPS_TO_SENSITIVE)
    lacking: tuple[tuple[Collection[str], str], ...] = (
        (resolver.unknown, "this kernel lacks functions that views name; learn them again on it"),
        (resolver.absent, "these modules are not among the inputs, so no view has their calls"),
    )
    warnings = tuple(f"{text}: {some(sorted(names))}" for names, text in lacking if names)
    return Views(layout, programs, unchecked, warnings)
