"""The switch gate table: every compartment, gate and grant, and the rules that it must obey."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from kofferdam.lifter.built_in import BuiltIn
from kofferdam.lifter.closed.analysis import ClosedData, ClosedModule
from kofferdam.lifter.module import Place
from kofferdam.lifter.modules.crossings import Entry, Exit, Lifted, Route
from kofferdam.lifter.modules.escapes import Variable
from kofferdam.sgt.allocators import Allocator
from kofferdam.sgt.keys import (
    COMPARTMENT_KEYS,
    CORE_RIGHTS,
    EVICTION_KEY,
    KEY_COUNT,
    Level,
    compartment_rights,
    strict_rights,
    vkey_domain,
)
from kofferdam.support.errors import KofferdamError

FORMAT = 1
MAX_MODULES = 8192
# Stands for the code of a strict module that is in no function, and for its static data.
REST = "*"


class GateKind(IntEnum):
    """The kinds of gate. The monitor's table uses the same numbers."""

    # Code that gates share, and that nothing may enter or return to with raised rights.
    SUPPORT = 0
    ENTRY = 1
    # The callee keeps the compartment's rights and is never raised.
    HELPER = 2
    # The callee keeps the compartment's rights until it faults on the core's data, and is then
    # raised.
    BORROW = 3
    # The callee gets the core's rights at once.
    SWITCH = 4


class Compartment(NamedTuple):
    name: str
    key: int
    modules: tuple[str, ...]
    # Why modules that the user did not group are together.
    reasons: tuple[str, ...] = ()
    level: Level = Level.GUARDED
    # The PKRS bits that the bundle's strict compartments set in all other code's rights.
    denied_bits: int = 0
    # How many strict compartments come before this one.
    strict_index: int = 0
    # The sets of other compartments that may write part of its memory. Each has a key, after
    # `open_key`.
    sharing_groups: tuple[tuple[str, ...], ...] = ()
    # The PKRS bits to clear for its own sharing groups, and for those that it is a member of.
    allowed_bits: int = 0
    # How often a profile saw the compartment entered.
    entered: int = 0
    # Its modules run their checked copies even where there are keys, with their callers' rights.
    uses_software: bool = False

    @property
    def has_vkey(self) -> bool:
        """Is `key` a virtual key? The compartment then holds a shared hardware key while busy."""
        return self.key >= KEY_COUNT

    @property
    def open_key(self) -> int:
        """The key of the memory that the core may write."""
        return self.key + bool(self.level)

    @property
    def last_key(self) -> int:
        return self.open_key + len(self.sharing_groups)

    def key_for(self, sharers: tuple[str, ...]) -> int:
        return self.open_key + 1 + self.sharing_groups.index(sharers) if sharers else self.open_key

    @property
    def rights(self) -> int:
        if self.has_vkey:
            return vkey_domain(self.key)
        if self.level:
            return strict_rights(self.key, self.denied_bits) & ~self.allowed_bits
        return (compartment_rights(self.key) | self.denied_bits) & ~self.allowed_bits

    @property
    def core_rights(self) -> int:
        return CORE_RIGHTS | self.denied_bits


class ExitGate(NamedTuple):
    kind: GateKind
    route: Route
    name: str
    slots: int
    sites: tuple[Exit, ...]
    allocator: Allocator | None = None
    # At the strict level, a bit for each argument through which the callee may write.
    pointers: int = 0
    # For an allocator: no pointer to what these sites get can leave the compartment.
    never_escapes: bool = False

    @property
    def serves_heap(self) -> bool:
        """Does the call go to the monitor, in place of the kernel's allocator?"""
        return self.allocator is not None and self.allocator.has_gate


class Grant(NamedTuple):
    """Bytes outside a compartment that it may write. For built-in code they count from _stext."""

    symbol: str
    offset: int
    size: int


class Routine(NamedTuple):
    """A function of a strict module. Its clones and its cold part have the same name."""

    name: str
    place: Place | None = None
    size: int = 0
    allocates: bool = False
    # The core gets a pointer to something that the function allocates.
    escapes: bool = False
    # The policy has the function's stores rewritten into calls of the monitor.
    is_checked: bool = False
    # The other compartments that may write what it allocates.
    sharers: tuple[str, ...] = ()


class StrictFacts(NamedTuple):
    # The functions by address, with those in init code last.
    routines: tuple[Routine, ...]
    private: tuple[Variable, ...]
    # Imported variables, which the module may hand to the core.
    imported: tuple[Grant, ...]
    rest: Routine = Routine(REST)


@dataclass(frozen=True)
class ModuleGates:
    lifted: Lifted
    compartment: Compartment
    exits: tuple[ExitGate, ...]
    grants: tuple[Grant, ...]
    # The number of the module's first exit gate. They are numbered through the whole table.
    first_exit: int
    # The module works on other file systems' inodes.
    uses_inodes: bool = False
    strict: StrictFacts | None = None
    closed: ClosedModule = field(default_factory=ClosedModule)
    # The module's imports give it pointers to page-table entries.
    sets_entries: bool = False

    @property
    def name(self) -> str:
        return self.lifted.module.name

    @property
    def built_in(self) -> BuiltIn | None:
        return self.lifted.module if isinstance(self.lifted.module, BuiltIn) else None

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.lifted.entries

    def switches_for(self, entry: Entry) -> bool:
        """Does this entry switch rights? Beside a strict compartment even a read-only one must."""
        own = self.compartment
        return not own.uses_software and (not entry.only_reads or bool(own.denied_bits))

    def general_heap(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each allocator that no pool can stand in for, with why, and its callers."""
        for gate in self.exits:
            if gate.allocator and (reason := gate.allocator.why_general):
                callers = {self.lifted.module.function_at(site.instruction) for site in gate.sites}
                yield gate.name, reason, sorted(callers)


@dataclass(frozen=True)
class Sgt:
    compartments: tuple[Compartment, ...]
    modules: tuple[ModuleGates, ...]
    # Grants in vmlinux that every compartment has.
    grants: tuple[Grant, ...]
    # Functions of vmlinux that are helpers when they are called through a pointer, too.
    helpers: frozenset[int]
    core_closed: ClosedData = field(default_factory=ClosedData)
    # What retrofit tells the user about doubtful accesses.
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        keys = [key for c in self.compartments for key in range(c.key, c.last_key + 1)]
        _require(len(set(keys)) == len(keys), "two compartments have one key")
        _require(
            all(key >= COMPARTMENT_KEYS.start for key in keys), "a compartment has a reserved key"
        )
        _require(
            bool(self.shared_keys) == bool(self.vkey_compartments),
            "virtual keys have no hardware key",
        )
        assigned = Counter(name for c in self.compartments for name in c.modules)
        _require(assigned == Counter(m.name for m in self.modules), "a module is not placed once")
        for module in self.modules:
            _require(module.name in module.compartment.modules, f"{module.name} is misplaced")
            gated = Counter(site for gate in module.exits for site in gate.sites)
            _require(gated == Counter(module.lifted.exits), f"an exit of {module.name} has no gate")
            for gate in module.exits:
                enough = all(site.slots <= gate.slots for site in gate.sites)
                _require(enough, f"the gate to {gate.name} loses stack arguments")

    @property
    def denied_bits(self) -> int:
        return self.compartments[0].denied_bits if self.compartments else 0

    @property
    def files(self) -> list[ModuleGates]:
        """The modules that are files, as opposed to built-in parts of vmlinux."""
        return [module for module in self.modules if not module.built_in]

    @property
    def vkey_compartments(self) -> list[Compartment]:
        return [compartment for compartment in self.compartments if compartment.has_vkey]

    @property
    def shared_keys(self) -> range:
        owned = (c.last_key + 1 for c in self.compartments if not c.has_vkey)
        return range(
            max(owned, default=COMPARTMENT_KEYS.start),
            EVICTION_KEY if self.vkey_compartments else 0,
        )

    @cached_property
    def routines(self) -> list[tuple[ModuleGates, Routine]]:
        """The strict functions in the monitor's order: each module's by address, then its REST."""
        return [
            (module, routine)
            for module in self.modules
            if module.strict
            for routine in (*module.strict.routines, module.strict.rest)
        ]


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise KofferdamError(f"the gate table is unsound: {problem}; please report this")


def _closed_sample(module: ModuleGates) -> dict[str, object] | None:
    """A closed variable for `validate` to aim at. The monitor finds it by a name that is unique."""
    if not module.closed.variables:
        return None
    file, starts = module.lifted.module.elf, {place for place, _ in module.closed.variables}
    uses = Counter(symbol.name for symbol in file.symbols)
    for symbol in file.symbols:
        if symbol.size and uses[symbol.name] == 1 and Place(symbol.section, symbol.value) in starts:
            section = file.sections[symbol.section].name
            if section in (".data", ".bss"):
                return {"name": symbol.name, "section": section, "offset": symbol.value}
    return None


def describe(sgt: Sgt) -> dict[str, object]:
    """The table as JSON, for people and scripts."""
    return {
        "format": FORMAT,
        "compartments": [
            {
                "name": c.name,
                "key": min(c.key, EVICTION_KEY),
                "borrows_keys": c.has_vkey,
                "software": c.uses_software,
                "rights": c.rights,
                "level": "strict" if c.level else "guarded",
                "modules": list(c.modules),
                "circles": [
                    {"key": c.key_for(names), "shared_with": names} for names in c.sharing_groups
                ],
            }
            for c in sgt.compartments
        ],
        "grants": [grant._asdict() for grant in sgt.grants],
        "notes": list(sgt.notes),
        "modules": [
            {
                "name": module.name,
                "entries": [
                    {
                        "function": entry.function.name,
                        "ways": sorted(way.value for way in entry.ways),
                        "stack_slots": entry.slots,
                        "switches": module.switches_for(entry),
                    }
                    for entry in module.entries
                ],
                "exits": [
                    {
                        "kind": gate.kind.name.lower(),
                        "route": gate.route.value,
                        "target": gate.name,
                        "stack_slots": gate.slots,
                        "sites": len(gate.sites),
                        "never_escapes": gate.never_escapes,
                    }
                    for gate in module.exits
                ],
                "grants": [grant._asdict() for grant in module.grants],
                "closed_sample": _closed_sample(module),
                "general_heap": [
                    {"allocator": name, "reason": reason, "callers": callers}
                    for name, reason, callers in module.general_heap()
                ],
            }
            for module in sgt.modules
        ],
    }
