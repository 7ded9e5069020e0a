"""How often each gate was used, as the monitor counts it in an audit or a profile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

# A module's name, paired with the name of a function or a compartment.
Pair = tuple[str, str]
# For each kind of observation: the event field that names its subject, and the Profile counter that
# each of its numeric fields goes into.
OBSERVED = {
    "call": ("function", {"count": "calls", "raises": "raises"}),
    "entry": ("function", {"count": "runs", "gated": "entries"}),
    "crossing": ("from", {"count": "crossings"}),
}


@dataclass
class Profile:
    # Calls through each exit gate, by import or register, and how many of them were raised.
    calls: Counter[Pair] = field(default_factory=Counter)
    raises: Counter[Pair] = field(default_factory=Counter)
    # How often each function ran, and how often it was entered through its gate.
    runs: Counter[Pair] = field(default_factory=Counter)
    entries: Counter[Pair] = field(default_factory=Counter)
    # Entries into each module, by the caller's compartment.
    crossings: Counter[Pair] = field(default_factory=Counter)

    @property
    def counters(self) -> dict[str, Counter[Pair]]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @classmethod
    def of_events(cls, events: Iterable[Mapping[str, Any]]) -> Profile:
        """Events hold running totals, so keep the largest. An import counts as its busiest gate."""
        profile = cls()
        for event in events:
            subject, numbers = OBSERVED.get(event.get("seen", ""), ("", {}))
            for number, counter in numbers.items():
                counts, key = profile.counters[counter], (event["module"], event[subject])
                counts[key] = max(counts[key], event.get(number, 0))
        return profile

    @classmethod
    def of_json(cls, tables: Mapping[str, Mapping[str, Mapping[str, int]]]) -> Profile:
        profile = cls()
        for name, counter in profile.counters.items():
            for module, counts in tables[name].items():
                counter.update({(module, subject): count for subject, count in counts.items()})
        return profile

    def to_json(self) -> dict[str, dict[str, dict[str, int]]]:
        tables: dict[str, dict[str, dict[str, int]]] = {name: {} for name in self.counters}
        for name, counter in self.counters.items():
            for (module, subject), count in sorted((+counter).items()):
                tables[name].setdefault(module, {})[subject] = count
        return tables

    def __add__(self, other: Profile) -> Profile:
        return Profile(**{name: own + other.counters[name] for name, own in self.counters.items()})

    def __sub__(self, other: Profile) -> Profile:
        return Profile(**{name: own - other.counters[name] for name, own in self.counters.items()})
