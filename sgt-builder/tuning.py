"""What a profile of the gates changes in the table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from kofferdam.sgt.rules import CORE

# A gate that was used less often than this says too little to tune by.
LEAST_USES = 20
# A borrow gate becomes a switch gate if this share of its calls is raised. A raise costs about four
# times as much as a switch, but behind a switch callbacks pay too.
RAISED_SHARE = 1 / 3
# A compartment is a module's neighbour if it makes this share of the entries into it.
NEIGHBOUR_SHARE = 1 / 4

Counts = Mapping[tuple[str, str], int]
CountRows = tuple[tuple[tuple[str, str], int], ...]


class Neighbour(NamedTuple):
    """A compartment from which a module is often entered. Each time costs twice the PKRS writes."""

    module: str
    compartment: str
    percent: int

    def __str__(self) -> str:
        return f"{self.percent}% of the entries into {self.module} come from {self.compartment}"


class Tuning(NamedTuple):
    # Modules, each with an import that is to get a switch gate in place of a borrow gate.
    switched: tuple[tuple[str, str], ...] = ()
    joined: tuple[Neighbour, ...] = ()
    # How often each busy module was entered. If keys are short, the busiest keep their own.
    entered: tuple[tuple[str, int], ...] = ()
    # The calls and the raises of each exit, and the uses of each entry.
    counts: tuple[CountRows, CountRows, CountRows] = ((), (), ())


def often_raised(calls: Counts, raises: Counts) -> tuple[tuple[str, str], ...]:
    busy = (gate for gate in sorted(raises) if calls.get(gate, 0) >= LEAST_USES)
    return tuple(gate for gate in busy if raises[gate] >= RAISED_SHARE * calls[gate])


def _totals(counts: Counts) -> Counter[str]:
    totals: Counter[str] = Counter()
    for (module, _), count in counts.items():
        totals[module] += count
    return totals


def often_entered(crossings: Counts) -> tuple[tuple[str, int], ...]:
    return tuple(row for row in sorted(_totals(crossings).items()) if row[1] >= LEAST_USES)


def neighbours(crossings: Counts) -> tuple[Neighbour, ...]:
    totals = _totals(crossings)
    return tuple(
        Neighbour(module, caller, round(100 * count / totals[module]))
        for (module, caller), count in sorted(crossings.items())
        if caller != CORE and count >= max(LEAST_USES, NEIGHBOUR_SHARE * totals[module])
    )
