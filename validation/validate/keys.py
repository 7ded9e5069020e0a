"""Show that a bundle's keys hold in a guest: by committing faults, and by looking from outside."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from kofferdam.bundle.manifest import Bundle
from kofferdam.inputs.tree import load_module
from kofferdam.kallsyms.elf import align_up
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import built_in
from kofferdam.lifter.module import THIS_MODULE
from kofferdam.lifter.vmlinux.kernel_data import PAGE_SIZE, pages_of
from kofferdam.rewriter.abi import GATEKEEPER
from kofferdam.sgt.keys import COMPARTMENT_KEYS, PARKED_KEY, Key
from kofferdam.support.errors import UnsupportedError
from kofferdam.validation.guests.guest import Guest
from kofferdam.validation.guests.qemu import QemuGuest
from kofferdam.validation.validate import faults
from kofferdam.validation.validate.checks import Check, Verdict, judged
from kofferdam.validation.validate.faults import Door, Kind
from kofferdam.validation.witness import sequences
from kofferdam.validation.witness.creds import TaskLayout, cred_keys
from kofferdam.validation.witness.memory import Mapping as Mapped
from kofferdam.validation.witness.memory import Snapshot, observe_settled
from kofferdam.validation.witness.tables import Landmarks, table_keys

# Numbers in the core's static data whose lowest bit may be wrong for a moment.
HARMLESS = ("vm_swappiness", "sysctl_vfs_cache_pressure")
# Sealed strings whose last byte is never used.
UNUSED_ENDS = ("modprobe_path", "core_pattern")
CODE = "kfree"
LARGE_PAGE = 2 << 20
# With more compartments than keys, each is tested against only this many others.
FEW = 2
# Events are slow to read in an emulator, so they are read once for this many faults. With the ring
# more than half full, the monitor would hold back doubtful events.
BATCH = 120


class Target(NamedTuple):
    kind: Kind
    # A symbol of the kernel or the gatekeeper. With only `module`, the target is that module's
    # name.
    symbol: str = ""
    module: str = ""
    is_end: bool = False
    # The section and offset of a variable in `module`, to hit instead of the module's name.
    variable: tuple[str, int] | None = None
    # The access is expected to be allowed and reported.
    is_doubtful: bool = False


@dataclass
class Places:
    """Finds the run-time addresses of symbols in one guest."""

    guest: Guest
    kernel: Kernel
    bundle: Bundle
    timeout: float

    @cached_property
    def _slide(self) -> int:
        line = self.guest.run("grep -m1 ' _stext$' /proc/kallsyms", self.timeout)
        return int(line.split()[0], 16) - self.kernel.text.start

    def _section(self, module: str, name: str) -> int:
        return int(self.guest.read(f"/sys/module/{module}/sections/{name}"), 16)

    def of_monitor(self, name: str) -> range:
        file = load_module(self.bundle.folder / f"{GATEKEEPER}.ko").module.elf
        symbol = next(symbol for symbol in file.symbols if symbol.name == name)
        start = self._section(GATEKEEPER, file.sections[symbol.section].name) + symbol.value
        return range(start, start + symbol.size)

    def of_kernel(self, name: str) -> int:
        return self.kernel.address(name) + self._slide

    def of(self, target: Target) -> int:
        """A target's address.

        The last bytes of a module's name and of kofferdam_watched are unused.
        """
        if target.module == GATEKEEPER:
            return self.of_monitor(target.symbol)[-1]
        if target.variable:
            return self._section(target.module, target.variable[0]) + target.variable[1]
        if target.module:
            name = self.kernel.field("module", "name")
            return self._section(target.module, THIS_MODULE) + name.offset + name.size - 1
        if not target.symbol:
            return 0
        start = self.kernel.address(target.symbol)
        return (self.kernel.end_of(start) - 1 if target.is_end else start) + self._slide


def landmarks(kernel: Kernel, address_of: Callable[[str], int]) -> Landmarks:
    layout = kernel.field("page").size, kernel.field("page", "lru").offset
    return Landmarks(address_of("pgd_list"), address_of("vmemmap_base"), *layout)


def task_layout(kernel: Kernel, address_of: Callable[[str], int]) -> TaskLayout:
    tasks, cred = (kernel.field("task_struct", name).offset for name in ("tasks", "real_cred"))
    return TaskLayout(address_of("init_task"), tasks, cred, kernel.field("cred").size)


def core_variable(kernel: Kernel) -> str:
    for name in HARMLESS:
        if len(kernel.addresses(name)) == 1:
            return name
    raise UnsupportedError(f"the kernel has no {HARMLESS[0]} to aim a stray write at")


def _files(state: Mapping[str, Any]) -> list[str]:
    """A compartment's module files. Built-in code has no static data with the compartment's key."""
    return [name for name in state["modules"] if not name.startswith(built_in.PREFIX)]


def _closed_variables(places: Places, modules: Collection[str]) -> Iterator[tuple[str, Target]]:
    for module in places.bundle.table["modules"]:
        if module["name"] in modules and (sample := module.get("closed_sample")):
            place = sample["section"], sample["offset"]
            yield sample["name"], Target(Kind.WRITE, module=module["name"], variable=place)


def _targets(places: Places, own: str, states: Mapping[str, Any]) -> dict[str, Target]:
    variable = core_variable(places.kernel)
    reports = states[own].get("doubtful_writes") == "report"
    found = {
        "writing the core's data": Target(Kind.WRITE, variable),
        "writing it through the direct map": Target(Kind.WRITE_ALIAS, variable),
        "reading code": Target(Kind.READ, CODE, is_doubtful=reports),
        "writing the monitor": Target(Kind.WRITE, "kofferdam_watched", GATEKEEPER),
        "writing a page table": Target(Kind.WRITE_TABLE),
    }
    for name in [name for name in UNUSED_ENDS if name in places.bundle.sealed][:1]:
        found[f"writing {name}"] = Target(Kind.WRITE, name, is_end=True)
    if places.bundle.manifest["policy"]["credentials"]:
        found["writing a cred"] = Target(Kind.WRITE_CRED)
    if states[own]["level"] == "strict":
        found["writing the general heap"] = Target(Kind.WRITE_HEAP)
    victims = [other for other in states if _files(states[other]) or other == own]
    at = victims.index(own)
    for other in (victims[at + 1 :] + victims[:at])[
        : FEW if len(states) > len(COMPARTMENT_KEYS) else None
    ]:
        state = states[other]
        sharers = (name for circle in state.get("circles", ()) for name in circle["shared_with"])
        if own not in (*state["writable_by"], *sharers):
            is_doubtful = reports and state["level"] != "strict"
            found[f"writing {other}"] = Target(
                Kind.WRITE, module=_files(state)[0], is_doubtful=is_doubtful
            )
            for name, target in islice(_closed_variables(places, _files(state)), is_doubtful):
                found[f"writing {other}'s closed {name}"] = target
    return found


def door_of(places: Places, table: Mapping[str, Any], own: Mapping[str, Any]) -> Door:
    if own["level"] != "strict":
        return Door(places.of_monitor("kofferdam_switch").start, own["rights"])
    number = [item for item in table["compartments"] if item["level"] == "strict"].index(own)
    enter, leave = map(places.of_monitor, ("kofferdam_enter_slowly", "kofferdam_leave"))
    return Door(enter.start, way_out=leave.start, number=number)


def fault_checks(
    stock: Places,
    retrofit: Places,
    table: Mapping[str, Any],
    states: Mapping[str, Any],
    names: Collection[str],
) -> Iterator[Check]:
    """Each fault must land on stock, and be reported under the bundle: stopped, if not doubtful."""
    on_stock: dict[Target, bool] = {}

    def commit(places: Places, door: Door, target: Target) -> faults.Outcome:
        return faults.commit(places.guest, door, target.kind, places.of(target), places.timeout)

    def lands_on_stock(target: Target) -> bool:
        if target not in on_stock:
            # A stock kernel has no monitor.
            on_stock[target] = target.module == GATEKEEPER or commit(stock, Door(), target).landed
        return on_stock[target]

    def commit_all(own: Mapping[str, Any]) -> list[tuple[str, Target, faults.Outcome]]:
        door, targets = door_of(retrofit, table, own), aims[own["name"]]
        return [(title, aim, commit(retrofit, door, aim)) for title, aim in targets.items()]

    def problems(name: str, reported: Collection[tuple[str, str, int]]) -> Iterator[str]:
        for title, target, (landed, address, killed) in done[name]:
            if not lands_on_stock(target):
                yield f"{title} proves nothing, since it misses on stock too"
            elif target.is_doubtful:
                if killed or not landed:
                    yield f"{title} is only doubtful, but is stopped"
                elif ("doubtful", name, address) not in reported:
                    yield f"{title} is carried out, but makes no event"
            elif landed:
                yield f"{title} is not stopped"
            elif ("violation", name, address) not in reported:
                yield f"{title} is stopped, but makes no event"
            elif states[name]["on_violation"] == "kill" and not killed:
                yield f"{title} is stopped, but its task lives on"

    def outcomes(name: str) -> Iterator[str]:
        for is_doubtful, fate in enumerate(("stopped", "doubtful, so carried out")):
            if titles := [t for t, aim in aims[name].items() if aim.is_doubtful == is_doubtful]:
                yield f"{fate} and reported: {'; '.join(titles)}"

    chosen = [item for item in table["compartments"] if item["name"] in names]
    aims = {own["name"]: _targets(stock, own["name"], states) for own in chosen}
    step = BATCH // max(map(len, aims.values()), default=1)
    for batch in (chosen[at : at + step] for at in range(0, len(chosen), step)):
        done = {
            own["name"]: commit_all(own)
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


def _keys_at(snapshot: Snapshot, address: int) -> list[int]:
    return sorted({alias.owners_key for alias in snapshot.aliases([snapshot.mapping_at(address)])})


def _data_problems(snapshot: Snapshot, places: Places, states: Mapping[str, Any]) -> Iterator[str]:
    kernel, sample = places.kernel, core_variable(places.kernel)
    sealed = (name.partition(".")[0] for name in places.bundle.sealed)
    spans = (range(at, kernel.end_of(at)) for name in sealed for at in kernel.addresses(name))
    is_beside = any(kernel.address(sample) // PAGE_SIZE in pages_of(span) for span in spans)
    wanted: dict[str, tuple[Target, list[int]]] = {
        "the core": (Target(Kind.WRITE, sample), [Key.SEALED if is_beside else Key.CORE]),
        "the monitor": (Target(Kind.WRITE, "kofferdam_watched", GATEKEEPER), [Key.MONITOR]),
    }
    for name in places.bundle.sealed:
        if len(places.kernel.addresses(variable := name.partition(".")[0])) == 1:
            wanted[variable] = Target(Kind.WRITE, variable), [Key.SEALED]
    for state in (state for state in states.values() if not state.get("borrows_keys")):
        circles = (circle["key"] for circle in state.get("circles", ()))
        keys = [state.get("shared_key", state["key"]), *circles]
        wanted |= {name: (Target(Kind.WRITE, module=name), keys) for name in _files(state)}
    for owner, (target, keys) in wanted.items():
        found = _keys_at(snapshot, places.of(target))
        if len(found) > 1 or found[0] not in keys:
            yield f"the data of {owner} is mapped with keys {found}, and not {keys[0]:d}"


def _loan_problems(snapshot: Snapshot, places: Places, states: Mapping[str, Any]) -> Iterator[str]:
    """Check that no shared hardware key has two owners. Owners change, so `status` may be stale."""
    owned = (state for state in states.values() if not state.get("borrows_keys"))
    holders = dict.fromkeys((*Key, *(state["key"] for state in owned)), "another")
    for name, state in states.items():
        for module in _files(state) if state.get("borrows_keys") else ():
            for key in _keys_at(snapshot, places.of(Target(Kind.WRITE, module=module))):
                if key != PARKED_KEY and holders.setdefault(key, name) != name:
                    yield f"the data of {module} has key {key}, and so has that of {holders[key]}"


def _entry_pages(snapshot: Snapshot, places: Places) -> list[Mapped]:
    """Every mapping of the large pages that hold the entry code."""
    start, end = (places.of(Target(Kind.READ, f"__entry_text_{edge}")) for edge in ("start", "end"))
    pages = range(start & -LARGE_PAGE, align_up(end, LARGE_PAGE))
    return snapshot.aliases([m for m in snapshot.mappings if m.virtual in pages])


def _table_check(guest: QemuGuest, places: Places, status: Mapping[str, Any]) -> Check:
    marks = landmarks(places.kernel, places.of_kernel)
    found = table_keys(guest, marks)
    key = Key.SEALED if (status["page_tables"] or {}).get("sealed") else Key.CORE
    # A few page tables lie in the monitor's data.
    bare = [table for table, keys in found.items() if keys not in ({key}, {Key.MONITOR})]
    problems = [f"{len(bare)} lack their key, such as the one at {at:#x}" for at in bare[:1]]
    return judged("witness", "page tables", problems, f"all {len(found)} have their key")


def _cred_check(guest: QemuGuest, places: Places) -> Check:
    found = cred_keys(guest, task_layout(places.kernel, places.of_kernel))
    bare = [cred for cred, keys in found.items() if keys != {Key.SEALED}]
    problems = [f"{len(bare)} lack their key, such as the one at {at:#x}" for at in bare[:1]]
    return judged("witness", "credentials", problems, f"all {len(found)} have their key")


def _opened_check(snapshot: Snapshot) -> Check:
    """Check the pages opened for doubtful accesses, which other checks judge by their former key."""
    opened = [mapping for mapping in snapshot.mappings if mapping.is_opened]
    problems = [
        f"{m.virtual:#x} is opened, though it has key {m.owners_key}"
        for m in opened
        if m.owners_key in (Key.SEALED, Key.MONITOR)
    ]
    count = len({frame for mapping in opened for frame in mapping.frames})
    return judged(
        "witness", "opened pages", problems, f"{count} have lost their key to doubtful accesses"
    )


def witness_checks(guest: QemuGuest, places: Places, status: Mapping[str, Any]) -> Iterator[Check]:
    snapshot = observe_settled(guest, Key.CODE)
    readable = _entry_pages(snapshot, places) if status["entry_code_readable"] else []
    off = [f"CPU {cpu} has PKS off" for cpu, on in enumerate(snapshot.pks_enabled) if not on]
    yield judged("witness", "CPUs", off, f"PKS is on in all {len(snapshot.cr4)}")

    code = [mapping for mapping in snapshot.code_mappings() if mapping not in readable]
    bare = [f"{m.virtual:#x} has key {m.key}" for m in code if m.owners_key != Key.CODE]
    but = ", but for the entry code's, as status says" * bool(readable)
    yield judged("witness", "code", bare, f"all {len(code)} mappings have the code key{but}")

    states = status["compartments"]
    problems = [
        *_data_problems(snapshot, places, states),
        *_loan_problems(snapshot, places, states),
    ]
    yield judged("witness", "data", problems, "each owner's key is on every mapping")

    yield _opened_check(snapshot)
    yield _table_check(guest, places, status)
    if status["credentials"]:
        yield _cred_check(guest, places)

    found = set(sequences.unguarded(snapshot))
    listed = {int(item["address"], 16) for item in status["sequences"]["listed"]}
    problems = [f"status leaves out the one at {address:#x}" for address in sorted(found - listed)]
    yield judged("witness", "sequences", problems, f"{len(found)} have no guard, as status says")
