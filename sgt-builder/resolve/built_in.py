"""Look up the functions and objects of vmlinux of which a policy makes compartments."""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set

from kofferdam.lifter.built_in import lift_built_in
from kofferdam.lifter.modules.crossings import Lifted
from kofferdam.lifter.vmlinux.callgraph import CallGraph
from kofferdam.lifter.vmlinux.core import CoreCode
from kofferdam.sgt.policy.parse import Group
from kofferdam.sgt.policy.toml import wrong
from kofferdam.sgt.policy.values import Pattern, is_glob, suggestion
from kofferdam.sgt.resolve.hook_sites import EVALUATION, THUNKS, stem
from kofferdam.support.graph import reachable


def _needed(graph: CallGraph, roots: Iterable[int]) -> set[int]:
    """The given functions, and all that they call or jump to by name."""

    def callees(number: int) -> Set[int]:
        if number >= graph.any or number in graph.dispatchers:
            return set()
        return graph.functions[number].calls | graph.functions[number].jumps

    return reachable(roots, callees)


def _matching(pattern: Pattern, named: Mapping[str, set[int]], what: str) -> set[int]:
    """All that a pattern matches, including a function's clones, cold part and namesakes."""
    text, line = pattern
    names = fnmatch.filter(named, text)
    if not names:
        way_out = "" if is_glob(text) else suggestion(text, named)
        raise wrong(line, f"{text} matches no {what} of vmlinux{way_out}")
    return {found for name in names for found in named[name]}


def lift_groups(
    core: CoreCode, graph: CallGraph, groups: Sequence[Group], reserved: Collection[str]
) -> Iterator[Lifted]:
    """Lift each built-in compartment. None gets a `reserved` function, which the monitor calls."""
    kernel, data = core.kernel, core.kernel.between("_sdata", "_end")
    functions: dict[str, set[int]] = defaultdict(set)
    variables: dict[str, set[int]] = defaultdict(set)
    for address, _, name in kernel.symbols:
        if address in kernel.text and graph.functions[graph.at(address)].start == address:
            functions[stem(name)].add(graph.at(address))
        elif address in data:
            variables[stem(name)].add(address)
    vital = (
        n for n in functions if n in reserved or EVALUATION.fullmatch(n) or n.startswith(THUNKS)
    )
    needed = _needed(graph, {*graph.entries, *(number for n in vital for number in functions[n])})
    compartment_of: dict[int, tuple[str, int]] = {}
    for group in groups:
        own: set[int] = set()
        for pattern in group.functions:
            found = _matching(pattern, functions, "function")
            if not found - needed or (found & needed and not is_glob(pattern.text)):
                raise wrong(
                    pattern.line,
                    f"{pattern.text} runs for the monitor or the entry code; leave it out",
                )
            own |= found - needed
            for number in found - needed:
                owner, line = compartment_of.setdefault(number, (group.name, pattern.line))
                if owner != group.name:
                    name = kernel.symbol_at(graph.functions[number].start).name
                    raise wrong(
                        pattern.line, f"{name} is in compartment {owner} already, by line {line}"
                    )
        objects = {at for p in group.objects for at in _matching(p, variables, "writable variable")}
        yield lift_built_in(core, graph, group.name, own, objects)
