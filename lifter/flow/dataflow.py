"""The worklist driver on which the analyses of the control-flow graph run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from kofferdam.lifter.flow.graph import A, Graph, Node

K = TypeVar("K")
S = TypeVar("S")


def solve(
    seeds: Iterable[tuple[K, S]],
    step: Callable[[K, S], Iterable[tuple[K, S]]],
    join: Callable[[S, S], S],
    states: dict[K, S] | None = None,
) -> dict[K, S]:
    """Spread states from `seeds` until none changes, and return the state at each point reached.

    `step` says which points a point leads to, and with what states; a forward analysis ends it
    with `Node.pass_on`. It may raise an exception to stop early. `join` merges the old state of a
    point with a new one, and no state may be None. `states` continues an earlier run.

    A point is usually an address. An analysis that keeps paths apart adds its state to the point.
    """
    states = {} if states is None else states
    pending = list(seeds)
    while pending:
        point, state = pending.pop()
        old = states.get(point)
        if old is not None and (old == state or old == (state := join(old, state))):
            continue
        states[point] = state
        pending += step(point, state)
    return states


def keep_first(old: S, _: S) -> S:
    """The join of an analysis that visits each point once."""
    return old


def function_nodes(graph: Graph[A], start: A) -> dict[A, Node[A]]:
    """The nodes that edges lead to from `start`. An edge may also lead where there is none."""
    nodes: dict[A, Node[A]] = {}
    pending = [start]
    while pending:
        at = pending.pop()
        if at not in nodes and (node := graph.node(at)):
            nodes[at] = node
            pending += node.successors + node.detours
    return nodes


def backward(
    nodes: Mapping[A, Node[A]],
    seeds: Iterable[tuple[A, S]],
    transfer: Callable[[A, A, S], S],
    join: Callable[[S, S], S],
) -> dict[A, S]:
    """Spread states against the edges, and return the state before each instruction reached.

    `transfer` takes an instruction, a successor and the state there, and gives the state before the
    instruction. A detour skips the instruction, and so the transfer. An empty state spreads no
    further.
    """
    sources: dict[A, list[tuple[A, bool]]] = defaultdict(list)
    for at, node in nodes.items():
        for to in node.successors:
            sources[to].append((at, True))
        for to in node.detours:
            sources[to].append((at, False))

    def step(at: A, state: S) -> list[tuple[A, S]]:
        edges = sources.get(at, ()) if state else ()
        return [(source, transfer(source, at, state) if ran else state) for source, ran in edges]

    return solve(seeds, step, join)
