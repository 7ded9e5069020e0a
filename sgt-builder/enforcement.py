"""Which compartments run with software checks on a machine that has keys.

A profile counts calls and not instructions, so both costs are estimates, in cycles.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from kofferdam.lifter import x86
from kofferdam.lifter.code import Function, Insn, decode_bare
from kofferdam.lifter.flow import stores
from kofferdam.lifter.module import Place
from kofferdam.sgt.key_assignment import with_compartments
from kofferdam.sgt.table import GateKind, ModuleGates, Sgt
from kofferdam.sgt.tuning import LEAST_USES, Tuning

# A switch there and back has two PKRS writes, and a raise has a fault besides.
SWITCH, RAISE, GATE, CHECK = 420, 2200, 8, 4
# How often a loop that calls nothing is taken to go round.
ROUNDS = 64


class Estimate(NamedTuple):
    """What the profiled work costs a compartment in each way."""

    keys: int
    software: int


def _stores_through_pointer(insn: Insn) -> bool:
    store = None if stores.only_pushes(insn.op) else stores.classify(insn.op)
    return bool(store and store.base and not store.is_on_stack)


class _Checks:
    """How many checks a module runs, going by its code."""

    def __init__(self, gates: ModuleGates) -> None:
        code, last_call = decode_bare(gates.lifted.module), Place(0, 0)
        places: list[Place] = []
        self._looped: dict[Function | None, set[int]] = defaultdict(set)
        self._stores: Counter[Function | None] = Counter()
        self._callees: dict[Function | None, set[Function | None]] = defaultdict(set)
        for insn in sorted(code.instructions, key=lambda each: each.place):
            target = insn.branch_target
            if _stores_through_pointer(insn):
                places.append(insn.place)
                self._stores[code.function_at(insn.place)] += 1
            if x86.is_call(insn.op):
                last_call = insn.place
            if isinstance(target, Place):
                own, other = code.function_at(insn.place), code.function_at(target)
                if own != other:
                    self._callees[own].add(other)
                elif last_call < target and insn.op.is_jcc_short_or_near:
                    self._looped[own].update(range(bisect_left(places, target), len(places)))
        # On average, between two of the calls and entries that a profile counts.
        self.per_use = len(places) / (len(gates.lifted.exits) + len(gates.entries) + 1)

    def in_loops(self, entry: Function) -> int:
        """The checks in the loops of an entry and its callees, which a profile does not see.

        Loops that hold few of the stores are seldom the entry's main work, so they count for less.
        """
        functions = {entry, *self._callees[entry]}
        looped = sum(len(self._looped[each]) for each in functions)
        return looped and ROUNDS * looped * looped // sum(self._stores[each] for each in functions)


def _estimate(gates: ModuleGates, tuning: Tuning) -> Estimate:
    calls, raises, entries = (
        {subject: count for (module, subject), count in counts if module == gates.name}
        for counts in tuning.counts
    )
    switched = {gate.name for gate in gates.exits if gate.kind is GateKind.SWITCH}
    entered = {entry.function.name for entry in gates.entries if not entry.only_reads}
    switches = sum(calls.get(name, 0) for name in switched)
    switches += sum(entries.get(name, 0) for name in entered)
    raised = sum(count for name, count in raises.items() if name not in switched)
    uses = sum(calls.values()) + sum(entries.values())
    if uses < LEAST_USES:
        return Estimate(0, 0)
    keys = SWITCH * switches + RAISE * raised + GATE * sum(calls.values())
    checks, functions = _Checks(gates), (entry.function for entry in gates.entries)
    looped = sum(entries.get(each.name, 0) * checks.in_loops(each) for each in functions)
    return Estimate(keys, round(CHECK * (checks.per_use * uses + looped)))


def estimates(sgt: Sgt, tuning: Tuning) -> Iterator[tuple[str, Estimate]]:
    """For each compartment that the profile saw at work, and that can have software checks."""
    for compartment in sgt.compartments:
        modules = [module for module in sgt.modules if module.compartment == compartment]
        if not any(module.strict or module.built_in for module in modules):
            each = [_estimate(module, tuning) for module in modules]
            if any(map(any, each)):
                yield compartment.name, Estimate(*map(sum, zip(*each, strict=True)))


def cheaper_in_software(sgt: Sgt, tuning: Tuning) -> set[str]:
    return {name for name, cost in estimates(sgt, tuning) if cost.software < cost.keys}


def with_software(sgt: Sgt, names: Collection[str]) -> Sgt:
    """Give these compartments software checks. They no longer compete for hardware keys."""
    changed = (c._replace(uses_software=c.name in names) for c in sgt.compartments)
    return with_compartments(sgt, changed) if names else sgt
