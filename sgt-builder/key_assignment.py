"""Give each compartment hardware keys of its own, or else a virtual key."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from kofferdam.sgt.keys import COMPARTMENT_KEYS, denied_by, virtual_keys, write_bits
from kofferdam.sgt.table import Compartment, ModuleGates, Routine, Sgt
from kofferdam.support.errors import UnsupportedError

# Hardware keys that virtual keys share: the fewest that work, and how many a profile leaves.
LEAST_SHARED, SPARED_SHARED = 2, 4


def _count(compartments: Iterable[Compartment]) -> int:
    return sum(c.last_key - c.key + 1 for c in compartments)


def _with_own_keys(compartments: Sequence[Compartment]) -> set[str]:
    """The compartments that get hardware keys of their own. Any others get virtual keys."""
    if _count(compartments) <= len(COMPARTMENT_KEYS):
        return {c.name for c in compartments}
    sharers = {name for c in compartments for names in c.sharing_groups for name in names}
    fixed = [c for c in compartments if c.level or c.name in sharers]
    # One key is the eviction key.
    left = len(COMPARTMENT_KEYS) - _count(fixed) - 1
    if left < LEAST_SHARED:
        raise UnsupportedError(
            "a strict compartment takes two keys, "
            + "and one more for each set of compartments in its shared_with, " * bool(sharers)
            + f"so these need {min(_count(compartments), _count(fixed) + LEAST_SHARED + 1)} of the "
            f"{len(COMPARTMENT_KEYS)} there are; make fewer strict, or group some modules"
        )
    candidates = (c for c in compartments if c.entered and not c.uses_software and c not in fixed)
    busy = sorted(candidates, key=lambda c: -c.entered)
    return {c.name for c in (*fixed, *busy[: max(left - SPARED_SHARED, 0)])}


def with_keys(compartments: Sequence[Compartment]) -> tuple[Compartment, ...]:
    """Give each compartment its keys. Those with hardware keys of their own come first."""
    compartments = sorted(compartments, key=lambda c: c.name)
    names = _with_own_keys(compartments)
    owners = [c for c in compartments if c.name in names]
    firsts = accumulate((_count([c]) for c in owners), initial=COMPARTMENT_KEYS.start)
    keyed = [c._replace(key=key) for c, key in zip(owners, firsts, strict=False)]
    others = (c for c in compartments if c.name not in names)
    keyed += (c._replace(key=key) for c, key in zip(others, virtual_keys(), strict=False))
    strict = [c for c in keyed if c.level]
    groups = [(c.key_for(names), (c.name, *names)) for c in strict for names in c.sharing_groups]
    return tuple(
        c._replace(
            denied_bits=sum(denied_by(other.key, other.level) for other in strict),
            strict_index=sum(other.key < c.key for other in strict),
            allowed_bits=write_bits(key for key, names in groups if c.name in names),
        )
        for c in keyed
    )


def with_compartments(sgt: Sgt, compartments: Iterable[Compartment]) -> Sgt:
    """Replace the table's compartments by changed ones, and deal the keys again."""
    keyed = {c.name: c for c in with_keys([*compartments])}
    modules = (replace(m, compartment=keyed[m.compartment.name]) for m in sgt.modules)
    return replace(sgt, compartments=(*keyed.values(),), modules=(*modules,))


def with_routines(sgt: Sgt, changed: Mapping[int, Routine]) -> Sgt:
    """Replace the routines that have these numbers, and give each sharing group a key."""
    rows = [(gates, changed.get(number, old)) for number, (gates, old) in enumerate(sgt.routines)]

    def with_sharing_groups(own: Compartment) -> Compartment:
        groups = {routine.sharers for gates, routine in rows if gates.compartment == own}
        return own._replace(sharing_groups=tuple(sorted(groups - {()})))

    def updated(module: ModuleGates) -> ModuleGates:
        own = [routine for gates, routine in rows if gates is module]
        strict = module.strict and module.strict._replace(routines=tuple(own[:-1]), rest=own[-1])
        return replace(module, strict=strict)

    if not rows:
        return sgt
    changed_sgt = replace(sgt, modules=(*map(updated, sgt.modules),))
    return with_compartments(changed_sgt, map(with_sharing_groups, sgt.compartments))
