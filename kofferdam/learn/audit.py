"""Read what `kofferdam-ctl events --json` printed after an audit."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kofferdam.bundle.events import read_events
from kofferdam.bundle.manifest import SGT, Bundle
from kofferdam.lifter.modules.crossings import Route
from kofferdam.sgt.rules import CORE, Memory, memory_word
from kofferdam.support.errors import InputError, reading


class Member(NamedTuple):
    """An isolated module, as the bundle's gate table describes it."""

    compartment: str
    entries: frozenset[str]
    # The imports that the module calls directly, and the names of all its exit gates.
    calls: frozenset[str]
    exits: frozenset[str]


class Span(NamedTuple):
    low: int
    high: int

    def widened(self, other: Span) -> Span:
        return Span(min(self.low, other.low), max(self.high, other.high))


class Argument(NamedTuple):
    """The range that an argument register held, read as a signed 32-bit and 64-bit number."""

    narrow: Span
    wide: Span


class EntryRecord(NamedTuple):
    times: int
    arguments: tuple[Argument, ...]

    def widened(self, other: EntryRecord) -> EntryRecord:
        pairs = zip(self.arguments, other.arguments, strict=True)
        return EntryRecord(
            max(self.times, other.times),
            tuple(Argument(a.narrow.widened(b.narrow), a.wide.widened(b.wide)) for a, b in pairs),
        )


class Write(NamedTuple):
    """A write to the core's memory by a function of a strict module."""

    module: str
    function: str
    memory: Memory
    cache: str
    offset: int
    size: int
    object_size: int


class Violation(NamedTuple):
    compartment: str
    access: str
    target: str
    owner: str
    caller: str
    # The policy line of the check or block that was hit, or 0.
    line: int

    @classmethod
    def of_event(cls, event: Mapping[str, Any]) -> Violation:
        texts = (event[key] for key in cls._fields if key != "line")
        return cls._make((*texts, event.get("line", 0)))


def read_members(bundle: Bundle) -> dict[str, Member]:
    table = bundle.table
    with reading(bundle.folder / SGT):
        compartment_of = {name: c["name"] for c in table["compartments"] for name in c["modules"]}
        members = {
            module["name"]: Member(
                compartment_of[module["name"]],
                frozenset(entry["function"] for entry in module["entries"]),
                frozenset(e["target"] for e in module["exits"] if e["route"] == Route.DIRECT.value),
                frozenset(gate["target"] for gate in module["exits"]),
            )
            for module in table["modules"]
        }
    if not (members or bundle.views):
        raise InputError(
            f"{bundle.folder}: isolates no module and confines no program, so there is nothing "
            "to learn about; make one with --isolate, or with a [program.NAME]"
        )
    return members


@dataclass
class Training:
    """All that an audit recorded.

    The monitor's counts are totals, so a repeated line adds nothing.
    """

    members: Mapping[str, Member]
    programs: Collection[str] = ()
    # Each module paired with the imports that it called, and with the compartments that it called
    # through a pointer.
    calls: set[tuple[str, str]] = field(default_factory=set)
    pointer_calls: set[tuple[str, str]] = field(default_factory=set)
    entry_records: dict[tuple[str, str], EntryRecord] = field(default_factory=dict)
    # Strict modules only. `shared` pairs a module with each function whose memory the core used,
    # and `pointers` with each import that was passed a protected pointer.
    writes: set[Write] = field(default_factory=set)
    shared: set[tuple[str, str]] = field(default_factory=set)
    pointers: set[tuple[str, str]] = field(default_factory=set)
    # A module, its function whose memory another compartment used, and that compartment.
    sharers: set[tuple[str, str, str]] = field(default_factory=set)
    # How often each function's own stores faulted.
    stores: dict[tuple[str, str], int] = field(default_factory=dict)
    # By program: the functions of each system call, and the modules that called the kernel.
    reached: dict[str, dict[str, set[str]]] = field(default_factory=lambda: defaultdict(dict))
    callers: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    function_calls: Counter[str] = field(default_factory=Counter)
    profile_is_full: bool = False
    # Observations for which the monitor had no room.
    unobserved: int = 0
    # Saved files may overlap, so these counts are keyed by the fields that identify an event.
    _violations: dict[tuple[Violation, int, str], int] = field(default_factory=dict)
    _dropped: dict[str, int] = field(default_factory=dict)
    doubtful: set[Violation] = field(default_factory=set)
    cut_off: bool = False

    @property
    def active(self) -> set[str]:
        """The modules that were seen to run."""
        return {module for module, _ in (*self.calls, *self.pointer_calls, *self.entry_records)}

    @property
    def is_empty(self) -> bool:
        return not (self.active or self.function_calls)

    @property
    def violations(self) -> Counter[Violation]:
        totals: Counter[Violation] = Counter()
        for (violation, _, _), count in self._violations.items():
            totals[violation] += count
        return totals

    @property
    def dropped(self) -> int:
        return sum(self._dropped.values())

    def read(self, data: bytes) -> None:
        for number, event in read_events(data):
            with reading(f"line {number}"):
                if event:
                    self._add(event)
                else:
                    self.cut_off = True

    def _add(self, event: Mapping[str, Any]) -> None:
        if event["kind"] == "observation":
            self._observe(event)
        elif event["kind"] == "profile":
            self._profile(event)
        elif event["kind"] == "dropped":
            self._dropped[event["time"]] = max(self._dropped.get(event["time"], 0), event["count"])
        elif event["kind"] == "unobserved":
            self.unobserved = max(self.unobserved, event["count"])
        elif event["kind"] == "doubtful":
            self.doubtful.add(Violation.of_event(event))
        elif event["kind"] == "violation":
            key = Violation.of_event(event), event["sequence"], event["time"]
            self._violations[key] = max(self._violations.get(key, 0), event["count"])

    def _profile(self, event: Mapping[str, Any]) -> None:
        self.function_calls |= Counter(event["calls"])
        self.profile_is_full |= not event["whole"]
        for name, seen in event["programs"].items():
            if name not in self.programs:
                raise _foreign(f"has no program {name}")
            self.callers[name].update(seen.get("modules", ()))
            for call, functions in seen.get("reached", {}).items():
                # The monitor gives only a number if this kernel has no such system call.
                if not call.isdigit():
                    self.reached[name].setdefault(call, set()).update(functions)

    def _observe(self, event: Mapping[str, Any]) -> None:
        module, compartment = event["module"], event["compartment"]
        member = self.members.get(module)
        if member is None or member.compartment != compartment:
            raise _foreign(f"has no {module} in a compartment {compartment}")
        if event["seen"] == "pointer_call":
            if event["into"] not in (CORE, *(m.compartment for m in self.members.values())):
                raise _foreign(f"has no compartment {event['into']}")
            self.pointer_calls.add((module, event["into"]))
            return
        if event["seen"] == "crossing":
            return
        key = module, (function := event["function"])
        if event["seen"] in ("shared", "pointer"):
            (self.shared if event["seen"] == "shared" else self.pointers).add(key)
            return
        if event["seen"] == "shared_with":
            if event["sharer"] not in {m.compartment for m in self.members.values()} - {
                compartment
            }:
                raise _foreign(f"has no other compartment {event['sharer']}")
            self.sharers.add((*key, event["sharer"]))
            return
        if event["seen"] == "store":
            self.stores[key] = max(self.stores.get(key, 0), int(event["count"]))
            return
        if event["seen"] == "write":
            memory = next(memory for memory in Memory if memory_word(memory) == event["memory"])
            numbers = (int(event[name]) for name in Write._fields[-3:])
            self.writes.add(Write(module, function, memory, event["cache"], *numbers))
            return
        if event["seen"] == "call":
            if function in member.calls:
                self.calls.add(key)
            elif function not in member.exits:
                raise _foreign(f"has a {module} that never calls {function}")
            return
        if function not in member.entries:
            raise _foreign(f"has a {module} with no entry {function}")
        spans = (
            Argument(*(Span(*map(int, item[view])) for view in Argument._fields))
            for item in event["arguments"]
        )
        record = EntryRecord(int(event["count"]), tuple(spans))
        self.entry_records[key] = record.widened(self.entry_records.get(key, record))


def _foreign(difference: str) -> InputError:
    return InputError(
        f"these events are from another bundle (this one {difference:.200}); "
        "give the bundle that was applied"
    )
