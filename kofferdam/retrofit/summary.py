"""What `kofferdam retrofit` prints about the bundle that it has made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from kofferdam.pipeline import stages
from kofferdam.pipeline.rules import Retrofit
from kofferdam.sgt.table import Compartment, GateKind


def _counts(tactics: Mapping[str, int]) -> str:
    return ", ".join(f"{tactic} {count}" for tactic, count in sorted(tactics.items()))


def _describe(result: Retrofit, compartment: Compartment) -> Iterator[str]:
    keys = f"strict; keys {compartment.key} and" if compartment.level else "key"
    held = "borrows a key" if compartment.has_vkey else f"{keys} {compartment.open_key}"
    way = "software checks" if compartment.uses_software else held
    yield f"Compartment {compartment.name} ({way})"
    for module in result.sgt.modules:
        if module.compartment == compartment:
            kinds = Counter(gate.kind for gate in module.exits)
            exits = (
                f"{kinds[k]} {k.name.lower()}"
                for k in (GateKind.HELPER, GateKind.BORROW, GateKind.SWITCH)
            )
            entries = f"{len(module.entries)} entry gates"
            if free := sum(not module.switches_for(entry) for entry in module.entries):
                entries += f" ({free} with no switch)"
            yield f"  {module.name}: {entries}; exit gates: {', '.join(exits)}"
            if module.built_in:
                yield (
                    f"    {len(module.built_in.functions)} functions; may write "
                    f"{len(module.grants)} variables, which keep the core's key"
                )
                continue
            if written := sorted({grant.symbol for grant in module.grants}):
                yield f"    may write what it names: {', '.join(written)}"
            if general := sorted({name for name, _, _ in module.general_heap()}):
                yield f"    stays in the general heap: {', '.join(general)}"
            if module.strict:
                fates = {r.name: r.escapes for r in module.strict.routines if r.allocates}
                yield (
                    f"    private: {len(module.strict.private)} variables, and what "
                    f"{len(fates) - sum(fates.values())} of {len(fates)} functions allocate"
                )
            if (stores := result.built.stores[module.name])[1]:
                yield f"    checked stores: {stores[0]} of the {stores[1]} in the listed functions"
            if tactics := result.built.tactics[module.name]:
                yield f"    sensitive sequences: {_counts(tactics)}"
    for names in compartment.sharing_groups:
        yield f"  key {compartment.key_for(names)}: what it shares with {', '.join(names)}"
    yield from (f"  ({reason})" for reason in compartment.reasons)
    yield from (f"  {line}" for line in result.compartment_report.get(compartment.name, ()))


def summary(result: Retrofit, output: Path) -> Iterator[str]:
    for compartment in result.sgt.compartments:
        yield from _describe(result, compartment)
    if shared := result.sgt.shared_keys:
        count = len(result.sgt.vkey_compartments)
        yield f"Keys {shared[0]} to {shared[-1]} are shared in turns by {count} compartments"
    yield from result.report
    if result.sgt.compartments or result.seal.asks_for_keys:
        yield f"Kernel: sensitive sequences: {_counts(result.built.tactics[stages.KERNEL])}"
        if result.built.unguarded:
            yield f"  left without a guard: {', '.join(result.built.unguarded)}"
    if result.rules.trusted:
        yield f"Trusted to read and patch code: {', '.join(result.rules.trusted)}"
    if result.rules.refuses_sensitive:
        yield "Other modules outside are refused if they keep a sensitive sequence"
    yield from result.sgt.notes
    yield f"Wrote {output}. Copy it to the target, and run its kofferdam-ctl apply there."
