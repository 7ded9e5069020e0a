"""How much of vmlinux each system call of a confined program exposes, in instructions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from kofferdam.sgt.rules import NO_USER, OUTSIDE_CALLS
from kofferdam.sgt.views.classify import Program, Views
from kofferdam.support.graph import reachable

FORMAT = 1


class _Scale:
    def __init__(self, views: Views) -> None:
        self.views, self.graph = views, views.layout.graph
        sites = views.layout.sites
        self.unhooked = frozenset(number for number, site in enumerate(sites) if not site)
        self.all = self.size(range(self.graph.any))

    def size(self, nodes: Iterable[int]) -> int:
        return sum(self.graph.functions[n].instructions for n in nodes if n < self.graph.any)

    def _with_unhooked(self, functions: frozenset[int]) -> set[int]:
        """Add the callees that have no ftrace site.

        A profile cannot see them, so they count too.
        """
        every = self.graph.functions
        return reachable(functions, lambda n: (every[n].calls | every[n].jumps) & self.unhooked)

    def call(self, program: Program, call: int) -> dict[str, int]:
        reach = self.views.layout.possible
        reached = self._with_unhooked(program.reached[call])
        possible = (reach.common | reach.own.get(call, set()) | program.via_modules) - reached
        sizes = {"reached": self.size(reached), "possible": self.size(possible)}
        return sizes | {
            "unreachable": self.all - sum(sizes.values()),
            "unhardened": self.size(reached | self.views.unchecked | self.unhooked),
        }

    def program(self, program: Program) -> dict[str, Any]:
        names, rules = self.views.layout.call_names, program.rules
        calls = {names[call]: self.call(program, call) for call in program.reached}
        real = [sizes for name, sizes in calls.items() if name != names[OUTSIDE_CALLS]]

        def reduction(kind: str) -> float | None:
            total = sum(sizes[kind] for sizes in real)
            return round(self.all * len(real) / total, 1) if total else None

        return {
            "executable": rules.executable or None,
            "cgroup": rules.cgroup or None,
            "user": None if rules.user == NO_USER else rules.user,
            "modules": list(program.modules),
            "reduction": {kind: reduction(kind) for kind in ("reached", "unhardened")},
            "calls": dict(sorted(calls.items())),
        }


def exposure(views: Views) -> dict[str, Any]:
    scale = _Scale(views)
    typed, every = views.layout.graph.typed_sites
    return {
        "format": FORMAT,
        "instructions": scale.all,
        "without_site": scale.size(scale.unhooked),
        "unchecked": scale.size(views.unchecked - scale.unhooked),
        "indirect_calls": {"typed": typed, "all": every},
        "programs": {program.rules.name: scale.program(program) for program in views.programs},
    }


def exposure_lines(document: dict[str, Any]) -> Iterator[str]:
    for name, program in document["programs"].items():
        if fold := program["reduction"]["reached"]:
            yield (
                f"Program {name}: {len(program['calls'])} views; a system call has reached "
                f"1/{fold:.0f} of the kernel on average"
            )
        else:
            yield f"Program {name}: no profile yet; audit it, and run kofferdam learn"
