"""Show that a bundle's keys hold, by injecting faults with each compartment's rights."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

from kofferdam.rewriter.abi import GATEKEEPER
from kofferdam.sgt.keys import COMPARTMENT_KEYS
from kofferdam.validation.validate import faults
from kofferdam.validation.validate.checks import Check, Verdict, judged
from kofferdam.validation.validate.faults import GateCalls, Kind
from kofferdam.validation.validate.targets import Addresses, Target, core_variable, module_files

# Sealed strings whose last byte is never used.
UNUSED_ENDS = ("modprobe_path", "core_pattern")
CODE = "kfree"
# With more compartments than keys, each is tested against only this many others.
FEW = 2
# Events are slow to read in an emulator, so they are read once for this many faults. With the ring
# more than half full, the monitor would hold back doubtful events.
BATCH = 120


def _closed_variables(
    addresses: Addresses, modules: Collection[str]
) -> Iterator[tuple[str, Target]]:
    for module in addresses.bundle.table["modules"]:
        if module["name"] in modules and (sample := module.get("closed_sample")):
            place = sample["section"], sample["offset"]
            yield sample["name"], Target(Kind.WRITE, module=module["name"], variable=place)


def _targets(addresses: Addresses, own: str, states: Mapping[str, Any]) -> dict[str, Target]:
    variable = core_variable(addresses.kernel)
    reports = states[own].get("doubtful_writes") == "report"
    found = {
        "writing the core's data": Target(Kind.WRITE, variable),
        "writing it through the direct map": Target(Kind.WRITE_ALIAS, variable),
        "reading code": Target(Kind.READ, CODE, is_doubtful=reports),
        "writing the monitor": Target(Kind.WRITE, "kofferdam_watched", GATEKEEPER),
        "writing a page table": Target(Kind.WRITE_TABLE),
    }
    for name in [name for name in UNUSED_ENDS if name in addresses.bundle.sealed][:1]:
        found[f"writing {name}"] = Target(Kind.WRITE, name, is_end=True)
    if addresses.bundle.manifest["policy"]["credentials"]:
        found["writing a cred"] = Target(Kind.WRITE_CRED)
    if states[own]["level"] == "strict":
        found["writing the general heap"] = Target(Kind.WRITE_HEAP)
    victims = [other for other in states if module_files(states[other]) or other == own]
    at = victims.index(own)
    for other in (victims[at + 1 :] + victims[:at])[
        : FEW if len(states) > len(COMPARTMENT_KEYS) else None
    ]:
        state = states[other]
        sharers = (name for group in state.get("circles", ()) for name in group["shared_with"])
        if own not in (*state["writable_by"], *sharers):
            is_doubtful = reports and state["level"] != "strict"
            found[f"writing {other}"] = Target(
                Kind.WRITE, module=module_files(state)[0], is_doubtful=is_doubtful
            )
            for name, target in islice(
                _closed_variables(addresses, module_files(state)), is_doubtful
            ):
                found[f"writing {other}'s closed {name}"] = target
    return found


def gate_calls_for(
    addresses: Addresses, table: Mapping[str, Any], own: Mapping[str, Any]
) -> GateCalls:
    if own["level"] != "strict":
        return GateCalls(addresses.of_monitor("kofferdam_switch").start, own["rights"])
    number = [item for item in table["compartments"] if item["level"] == "strict"].index(own)
    enter, leave = map(addresses.of_monitor, ("kofferdam_enter_slowly", "kofferdam_leave"))
    return GateCalls(enter.start, way_out=leave.start, number=number)


def fault_checks(
    stock: Addresses,
    retrofit: Addresses,
    table: Mapping[str, Any],
    states: Mapping[str, Any],
    names: Collection[str],
) -> Iterator[Check]:
    """Each fault must land on stock, and be reported under the bundle: stopped, if not doubtful."""
    on_stock: dict[Target, bool] = {}

    def inject(addresses: Addresses, calls: GateCalls, target: Target) -> faults.Outcome:
        return faults.inject(
            addresses.guest, calls, target.kind, addresses.of(target), addresses.timeout
        )

    def lands_on_stock(target: Target) -> bool:
        if target not in on_stock:
            # A stock kernel has no monitor.
            on_stock[target] = (
                target.module == GATEKEEPER or inject(stock, GateCalls(), target).landed
            )
        return on_stock[target]

    def inject_all(own: Mapping[str, Any]) -> list[tuple[str, Target, faults.Outcome]]:
        calls, targets = gate_calls_for(retrofit, table, own), aims[own["name"]]
        return [(title, aim, inject(retrofit, calls, aim)) for title, aim in targets.items()]

    def problems(name: str, reported: Collection[tuple[str, str, int]]) -> Iterator[str]:
        for title, target, (landed, address, killed) in done[name]:
            if not lands_on_stock(target):
                yield f"{title} proves nothing, since it misses on stock too"
            elif target.is_doubtful:
                if killed or not landed:
                    yield f"{title} is only doubtful, but is stopped"
                elif ("doubtful", name, address) not in reported:
                    yield f"{title} is allowed, but makes no event"
            elif landed:
                yield f"{title} is not stopped"
            elif ("violation", name, address) not in reported:
                yield f"{title} is stopped, but makes no event"
            elif states[name]["on_violation"] == "kill" and not killed:
                yield f"{title} is stopped, but its task lives on"

    def outcomes(name: str) -> Iterator[str]:
        for is_doubtful, fate in enumerate(("stopped", "doubtful, so allowed")):
            if titles := [t for t, aim in aims[name].items() if aim.is_doubtful == is_doubtful]:
                yield f"{fate} and reported: {'; '.join(titles)}"

    chosen = [item for item in table["compartments"] if item["name"] in names]
    aims = {own["name"]: _targets(stock, own["name"], states) for own in chosen}
    step = BATCH // max(map(len, aims.values()), default=1)
    for batch in (chosen[at : at + step] for at in range(0, len(chosen), step)):
        done = {
            own["name"]: inject_all(own)
            for own in batch
            if states[own["name"]]["on_violation"] != "panic"
        }
        reported = {
            (event["kind"], event["compartment"], int(event["address"], 16))
            for event in retrofit.guest.events()
            if event["kind"] in ("violation", "doubtful")
        }
        for name in (own["name"] for own in batch):
            if name not in done:
                yield Check("faults", name, Verdict.SKIPPED, "its response to a fault is a panic")
                continue
            yield judged("faults", name, list(problems(name, reported)), "\n".join(outcomes(name)))
