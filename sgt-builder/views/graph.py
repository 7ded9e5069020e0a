"""From the call graph: what each system call can reach, and who may call whom in hardened code."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from kofferdam.lifter.vmlinux.callgraph import CallGraph
from kofferdam.sgt.rules import OUTSIDE_CALLS
from kofferdam.support.graph import reachable

# This system call resets its own number, and so ends as if it were outside any system call.
FORGETS_NUMBER = "rt_sigreturn"


class Possible(NamedTuple):
    # Nodes that any system call can reach, and those that each adds.
    common: frozenset[int]
    own: Mapping[int, frozenset[int]]


class Edges(NamedTuple):
    """A call is sound if the caller's `targets` and the callee's `labels` have a node in common.

    A callee may have been reached by tail calls, which leave the return address of the first.
    """

    targets: Sequence[frozenset[int]]
    labels: Sequence[frozenset[int]]


def possible(graph: CallGraph, roots: Collection[int]) -> Possible:
    common = frozenset(graph.reach({*graph.entries, *graph.patched_in, *roots}))
    calls = graph.system_calls
    own = {call: frozenset(graph.reach([entry], common)) for call, (_, entry) in calls.items()}
    forgetful = (own[call] for call, (name, _) in calls.items() if name == FORGETS_NUMBER)
    return Possible(common, own | {OUTSIDE_CALLS: frozenset[int]().union(*forgetful)})


def after_jumps(graph: CallGraph, nodes: Iterable[int]) -> set[int]:
    """The given nodes, and all that their functions lead to by direct and indirect jumps."""
    return reachable(set(nodes), lambda n: graph.functions[n].jumps if n < graph.any else set())


def edges(graph: CallGraph) -> Edges:
    labels: list[set[int]] = [set() for _ in graph.functions]
    onward: dict[int, set[int]] = {}
    for node, members in enumerate(graph.members, graph.any):
        after = after_jumps(graph, members)
        onward[node] = {other for other in after if other >= graph.any}
        for function in after - onward[node]:
            labels[function].add(node)
    untyped = graph.any + 1
    # Any call may mean a function of no known type, so one of them that jumps through a pointer
    # would open everything to every caller. A namesake's jumps count under the types that it may
    # have. Assembly with no ftrace site that does so is boot code, which nothing calls.
    unlisted = graph.members[1].difference(*graph.members[2:])
    onward[untyped] &= after_jumps(graph, (n for n in unlisted if graph.functions[n].body))

    chains = {n: frozenset(reachable((n, untyped), onward.__getitem__, graph.any)) for n in onward}
    targets = []
    for caller in graph.functions:
        after = after_jumps(graph, caller.calls)
        direct = (node for node in after if node < graph.any and graph.functions[node].body)
        targets.append(frozenset(direct).union(*(chains[n] for n in after if n >= graph.any)))
    return Edges(targets, [frozenset(each) for each in labels])
