"""The report's rows: every gate, and the imports that deserve a second look."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kofferdam.bundle.gate_profile import Profile
from kofferdam.bundle.manifest import Bundle
from kofferdam.learn.calls import power_of
from kofferdam.lifter.modules.crossings import Route
from kofferdam.sgt.table import GateKind

# How many imports are listed only because they run with the core's rights.
RAISED_SHOWN = 10


class Gate(NamedTuple):
    module: str
    direction: str
    name: str
    kind: str
    how: str
    uses: int
    raises: int = 0
    is_denied: bool = False


class Risk(NamedTuple):
    gate: Gate
    reason: str


def gates(bundle: Bundle, profile: Profile) -> Iterator[Gate]:
    denied = bundle.manifest["policy"]["denied"]
    for module in bundle.table["modules"]:
        name = module["name"]
        for entry in module["entries"]:
            key = name, entry["function"]
            kind = "switch" if entry["switches"] else "no switch"
            yield Gate(name, "entry", key[1], kind, ", ".join(entry["ways"]), profile.runs[key])
        for gate in module["exits"]:
            key, route = (name, gate["target"]), gate["route"].replace("_", " ")
            counts = profile.calls[key], profile.raises[key]
            is_denied = key[1] in denied.get(name, ())
            yield Gate(name, "exit", key[1], gate["kind"], route, *counts, is_denied)


def validated(coverage: Mapping[str, Any]) -> dict[tuple[str, str, str], str]:
    """Whether validation used each gate, by module, direction and name. Some are not counted."""
    return {
        (module, direction, name): state
        for compartment in coverage.values()
        for module, kinds in compartment["modules"].items()
        for kind, direction in (("entries", "entry"), ("exits", "exit"))
        for state in ("exercised", "idle")
        for name in kinds[kind][state]
    }


def riskiest(bundle: Bundle, profile: Profile) -> list[Risk]:
    """List the powerful imports that are allowed, then the denied ones, then the busiest raised."""
    imports = {
        (gate.module, gate.name): gate
        for gate in gates(bundle, profile)
        if gate.direction == "exit" and gate.how != Route.INDIRECT.value
    }.values()
    powers = [Risk(gate, f"can {power}") for gate in imports if (power := power_of(gate.name))]
    raised = [
        Risk(gate, "runs with the core's rights")
        for gate in imports
        if not power_of(gate.name) and (gate.raises or gate.kind == GateKind.SWITCH.name.lower())
    ]
    powers.sort(key=lambda risk: (risk.gate.is_denied, risk.reason, risk.gate))
    raised.sort(key=lambda risk: (-(risk.gate.raises or risk.gate.uses), risk.gate))
    return powers + raised[:RAISED_SHOWN]
