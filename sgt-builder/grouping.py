"""Decide which modules share a compartment."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from kofferdam.lifter.built_in import BuiltIn
from kofferdam.lifter.module import Module, Place
from kofferdam.lifter.modules.imports import Providers
from kofferdam.sgt.keys import COMPARTMENT_KEYS, Level, closure, opening, tenant_keys
from kofferdam.sgt.policy.parse import RESERVED_NAMES
from kofferdam.sgt.table import MAX_MODULES, Compartment, ModuleGates, Routine, Sgt
from kofferdam.sgt.tuning import Tuning
from kofferdam.support.errors import InputError, UnsupportedError

# Hardware keys that virtual keys share: the fewest that work, and how many a profile leaves.
LEAST_LENT, SPARED_LENT = 2, 4


def _shares_memory(providers: Providers, provider: Module, name: str) -> bool:
    """Can using this export hand writable memory across? Without a prototype, it can."""
    place = None if isinstance(provider, BuiltIn) else provider.exports[name]
    if isinstance(place, Place) and not provider.is_code(place):
        return providers.writable_size(name) > 0
    prototypes = providers.prototypes(name)
    return not prototypes or any(p.passes_writable_memory for p in prototypes)


def _ties(providers: Providers, modules: Sequence[Module]) -> Iterator[tuple[str, str, str]]:
    """Each pair of modules that share writable memory, with one export that shows it."""
    names = {module.name for module in modules}
    parts = [module for module in modules if isinstance(module, BuiltIn)]
    built_in = {f.name: part for part in parts for f in part.functions}
    for module in modules:
        tied = {module.name}
        for name in sorted(module.imports):
            provider = providers.module_of(name) or built_in.get(name)
            if (
                provider
                and provider.name in names - tied
                and _shares_memory(providers, provider, name)
            ):
                tied.add(provider.name)
                yield module.name, provider.name, name


def group_modules(
    providers: Providers,
    modules: Sequence[Module],
    placed: Mapping[str, str],
    levels: Mapping[str, Level],
    tuning: Tuning,
) -> tuple[Compartment, ...]:
    """Group the modules. `assigned` has the compartments that the policy chose, which are final."""
    if len(modules) > MAX_MODULES:
        raise UnsupportedError(
            f"{len(modules)} modules are more than the {MAX_MODULES} that a bundle can isolate"
        )
    home = {module.name: placed.get(module.name, module.name) for module in modules}
    chosen = set(placed.values())
    for name in sorted(home.keys() - placed.keys()):
        if name in chosen or name in RESERVED_NAMES:
            raise InputError(
                f"module {name} cannot have a compartment of its name, which is taken; "
                "list it under a [compartment.NAME] in the policy"
            )
    sizes = {m.name: sum(s.size for s in m.elf.sections if s.is_code) for m in modules}
    reasons = []

    def join(user: str, other: str, reason: str) -> None:
        # A group takes the policy's name if it has one, and else that of its largest module.
        merged, kept = sorted(
            (home[other], home[user]), key=lambda name: (name in chosen, sizes.get(name, 0))
        )
        if merged != kept and merged not in chosen:
            home.update({name: kept for name, group in home.items() if group == merged})
            reasons.append((user, reason))

    for user, provider, symbol in _ties(providers, modules):
        join(user, provider, f"{user} shares memory with {provider} through {symbol}")
    # Speed is no reason to change a compartment that the policy has made.
    for pair in tuning.joined:
        if all(name in home and home[name] not in chosen for name in pair[:2]):
            join(pair.module, pair.compartment, str(pair))

    names = sorted(set(home.values()))
    members: dict[str, list[str]] = {name: [] for name in names}
    for name in sorted(home):
        members[home[name]].append(name)
    entered = dict(tuning.entered)
    return with_keys(
        [
            Compartment(
                name,
                0,
                tuple(members[name]),
                tuple(reason for user, reason in reasons if home[user] == name),
                levels.get(name, Level.GUARDED),
                entered=sum(entered.get(module, 0) for module in members[name]),
            )
            for name in names
        ]
    )


def _count(compartments: Iterable[Compartment]) -> int:
    return sum(c.last_key - c.key + 1 for c in compartments)


def _owners(compartments: Sequence[Compartment]) -> set[str]:
    """The compartments that get hardware keys of their own. Any others get virtual keys."""
    if _count(compartments) <= len(COMPARTMENT_KEYS):
        return {c.name for c in compartments}
    sharers = {name for c in compartments for names in c.circles for name in names}
    fixed = [c for c in compartments if c.level or c.name in sharers]
    # One key is the eviction key.
    left = len(COMPARTMENT_KEYS) - _count(fixed) - 1
    if left < LEAST_LENT:
        raise UnsupportedError(
            "a strict compartment takes two keys, "
            + "and one more for each set of compartments in its shared_with, " * bool(sharers)
            + f"so these need {min(_count(compartments), _count(fixed) + LEAST_LENT + 1)} of the "
            f"{len(COMPARTMENT_KEYS)} there are; make fewer strict, or group some modules"
        )
    busy = sorted(
        (c for c in compartments if c.entered and c not in fixed), key=lambda c: -c.entered
    )
    return {c.name for c in (*fixed, *busy[: max(left - SPARED_LENT, 0)])}


def with_keys(compartments: Sequence[Compartment]) -> tuple[Compartment, ...]:
    """Give each compartment its keys. Those with hardware keys of their own come first."""
    compartments = sorted(compartments, key=lambda c: c.name)
    names = _owners(compartments)
    owners = [c for c in compartments if c.name in names]
    firsts = accumulate((_count([c]) for c in owners), initial=COMPARTMENT_KEYS.start)
    keyed = [c._replace(key=key) for c, key in zip(owners, firsts, strict=False)]
    tenants = (c for c in compartments if c.name not in names)
    keyed += (c._replace(key=key) for c, key in zip(tenants, tenant_keys(), strict=False))
    strict = [c for c in keyed if c.level]
    circles = [(c.key_for(names), (c.name, *names)) for c in strict for names in c.circles]
    return tuple(
        c._replace(
            closed=sum(closure(other.key, other.level) for other in strict),
            strict_index=sum(other.key < c.key for other in strict),
            opened=opening(key for key, names in circles if c.name in names),
        )
        for c in keyed
    )


def with_routines(sgt: Sgt, changed: Mapping[int, Routine]) -> Sgt:
    """Replace the routines that have these numbers, and give each sharing group a key."""
    rows = [(gates, changed.get(number, old)) for number, (gates, old) in enumerate(sgt.routines)]

    def with_circles(own: Compartment) -> Compartment:
        circles = {routine.sharers for gates, routine in rows if gates.compartment == own}
        return own._replace(circles=tuple(sorted(circles - {()})))

    if not rows:
        return sgt
    keyed = {c.name: c for c in with_keys([*map(with_circles, sgt.compartments)])}

    def updated(module: ModuleGates) -> ModuleGates:
        own = [routine for gates, routine in rows if gates is module]
        strict = module.strict and module.strict._replace(routines=tuple(own[:-1]), rest=own[-1])
        return replace(module, compartment=keyed[module.compartment.name], strict=strict)

    return replace(sgt, compartments=(*keyed.values(),), modules=(*map(updated, sgt.modules),))
