"""Read a profile for `kofferdam retrofit --profile`, and say what came of it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kofferdam.bundle import results
from kofferdam.bundle.events import read_events
from kofferdam.bundle.gate_profile import Profile
from kofferdam.inputs.files import read_file
from kofferdam.sgt import enforcement, tuning
from kofferdam.sgt.table import GateKind, Sgt
from kofferdam.sgt.tuning import Tuning
from kofferdam.support.errors import InputError, reading


def _is_results(data: bytes) -> bool:
    """Tell a results file, which is one JSON document, from events, which have one on each line."""
    try:
        document: Any = json.loads(data)
    except (ValueError, RecursionError):
        return False
    return isinstance(document, dict) and document.get("kind") in results.KINDS


def _read(path: Path) -> Profile:
    with reading(path):
        data = read_file(path)
        if not _is_results(data):
            return Profile.of_events(event for _, event in read_events(data) if event)
        gates = results.parse(data).get("gates")
        return Profile.of_json(gates) if gates else Profile()


def read_profile(locations: Sequence[Path]) -> Profile:
    total = Profile()
    for location in locations:
        profile = sum(map(_read, results.files_in(location)), Profile())
        if not (profile.calls or profile.runs):
            raise InputError(
                f"{location}: has no counts of gates; give the results of bench or validate, "
                "or what `kofferdam-ctl events --json` prints after `apply --profile`"
            )
        total += profile
    return total


def tuning_for(profile: Profile, *, regroup: bool) -> Tuning:
    joined = tuning.neighbours(profile.crossings) if regroup else ()
    switched = tuning.often_raised(profile.calls, profile.raises)
    calls, raises, entries = (
        tuple(sorted(counts.items())) for counts in (profile.calls, profile.raises, profile.entries)
    )
    entered = tuning.often_entered(profile.crossings)
    return Tuning(switched, joined, entered, (calls, raises, entries))


def summary(sgt: Sgt, profile: Profile) -> Iterator[str]:
    compartment_of = {module.name: module.compartment.name for module in sgt.modules}
    if compartment_of.keys().isdisjoint(module for module, _ in (*profile.calls, *profile.runs)):
        yield "The profile is of other modules, and so changes nothing"
        return
    keyed = (module for module in sgt.modules if not module.compartment.uses_software)
    switches = {(m.name, g.name) for m in keyed for g in m.exits if g.kind is GateKind.SWITCH}
    in_software = {c.name for c in sgt.compartments if c.uses_software}
    changes = [
        f"  {name}: {'software checks' if name in in_software else 'keys'}; the profiled work would"
        f" cost about {cost.keys:,} cycles with keys, and {cost.software:,} with software checks"
        for name, cost in enforcement.estimates(sgt, tuning_for(profile, regroup=False))
    ]
    changes += [
        f"  {gate[0]}: a switch gate for {gate[1]}, which was raised in "
        f"{min(100 * profile.raises[gate] // profile.calls[gate], 100)}% of its calls"
        for gate in tuning.often_raised(profile.calls, profile.raises)
        if gate in switches
    ]
    changes += (
        f"  {pair}; --regroup would join them, unless the policy places either"
        for pair in tuning.neighbours(profile.crossings)
        if pair.module in compartment_of
        and pair.compartment in set(compartment_of.values()) - {compartment_of[pair.module]}
        and in_software.isdisjoint((pair.compartment, compartment_of[pair.module]))
    )
    yield "From the profile:" if changes else "The profile changes no gate"
    yield from changes
