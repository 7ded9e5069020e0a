"""Decide which modules share a compartment."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from kofferdam.lifter.built_in import BuiltIn
from kofferdam.lifter.module import Module, Place
from kofferdam.lifter.modules.imports import Providers
from kofferdam.sgt.key_assignment import with_keys
from kofferdam.sgt.keys import Level
from kofferdam.sgt.policy.parse import RESERVED_NAMES
from kofferdam.sgt.table import MAX_MODULES, Compartment
from kofferdam.sgt.tuning import Tuning
from kofferdam.support.errors import InputError, UnsupportedError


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
    assigned: Mapping[str, str],
    levels: Mapping[str, Level],
    tuning: Tuning,
) -> tuple[Compartment, ...]:
    """Group the modules. `assigned` has the compartments that the policy chose, which are final."""
    if len(modules) > MAX_MODULES:
        raise UnsupportedError(
            f"{len(modules)} modules are more than the {MAX_MODULES} that a bundle can isolate"
        )
    compartment_of = {module.name: assigned.get(module.name, module.name) for module in modules}
    chosen = set(assigned.values())
    for name in sorted(compartment_of.keys() - assigned.keys()):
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
            (compartment_of[other], compartment_of[user]),
            key=lambda name: (name in chosen, sizes.get(name, 0)),
        )
        if merged != kept and merged not in chosen:
            compartment_of.update(
                {name: kept for name, group in compartment_of.items() if group == merged}
            )
            reasons.append((user, reason))

    for user, provider, symbol in _ties(providers, modules):
        join(user, provider, f"{user} shares memory with {provider} through {symbol}")
    # Speed is no reason to change a compartment that the policy has made.
    for pair in tuning.joined:
        if all(name in compartment_of and compartment_of[name] not in chosen for name in pair[:2]):
            join(pair.module, pair.compartment, str(pair))

    names = sorted(set(compartment_of.values()))
    members: dict[str, list[str]] = {name: [] for name in names}
    for name in sorted(compartment_of):
        members[compartment_of[name]].append(name)
    entered = dict(tuning.entered)
    return with_keys(
        [
            Compartment(
                name,
                0,
                tuple(members[name]),
                tuple(reason for user, reason in reasons if compartment_of[user] == name),
                levels.get(name, Level.GUARDED),
                entered=sum(entered.get(module, 0) for module in members[name]),
            )
            for name in names
        ]
    )
