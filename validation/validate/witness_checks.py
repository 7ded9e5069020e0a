"""Check a bundle's keys from outside the guest, through its registers and page tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from kofferdam.kallsyms.elf import align_up
from kofferdam.lifter.vmlinux.kernel_data import PAGE_SIZE, pages_of
from kofferdam.rewriter.abi import GATEKEEPER, filter_mask
from kofferdam.sgt.keys import EVICTION_KEY, Key
from kofferdam.validation.guests.qemu import QemuGuest
from kofferdam.validation.validate.checks import Check, judged
from kofferdam.validation.validate.faults import Kind
from kofferdam.validation.validate.targets import Addresses, Target, core_variable, module_files
from kofferdam.validation.witness import sequences
from kofferdam.validation.witness.creds import cred_keys, task_layout
from kofferdam.validation.witness.memory import Mapping as Mapped
from kofferdam.validation.witness.memory import Snapshot, View, observe_settled, stopped
from kofferdam.validation.witness.tables import landmarks, table_keys

LARGE_PAGE = 2 << 20
FILTER_SIZE = 1 << 20


def _keys_at(snapshot: Snapshot, address: int) -> list[int]:
    return sorted({alias.owners_key for alias in snapshot.aliases([snapshot.mapping_at(address)])})


def _data_problems(
    snapshot: Snapshot, addresses: Addresses, states: Mapping[str, Any]
) -> Iterator[str]:
    kernel, sample = addresses.kernel, core_variable(addresses.kernel)
    sealed = (name.partition(".")[0] for name in addresses.bundle.sealed)
    spans = (range(at, kernel.end_of(at)) for name in sealed for at in kernel.addresses(name))
    is_beside = any(kernel.address(sample) // PAGE_SIZE in pages_of(span) for span in spans)
    wanted: dict[str, tuple[Target, list[int]]] = {
        "the core": (Target(Kind.WRITE, sample), [Key.SEALED if is_beside else Key.CORE]),
        "the monitor": (Target(Kind.WRITE, "kofferdam_watched", GATEKEEPER), [Key.MONITOR]),
    }
    for name in addresses.bundle.sealed:
        if len(addresses.kernel.addresses(variable := name.partition(".")[0])) == 1:
            wanted[variable] = Target(Kind.WRITE, variable), [Key.SEALED]
    for state in (state for state in states.values() if not state.get("borrows_keys")):
        groups = (group["key"] for group in state.get("circles", ()))
        keys = [state.get("shared_key", state["key"]), *groups]
        wanted |= {name: (Target(Kind.WRITE, module=name), keys) for name in module_files(state)}
    for owner, (target, keys) in wanted.items():
        found = _keys_at(snapshot, addresses.of(target))
        if len(found) > 1 or found[0] not in keys:
            yield f"the data of {owner} is mapped with keys {found}, and not {keys[0]:d}"


def _shared_key_problems(
    snapshot: Snapshot, addresses: Addresses, states: Mapping[str, Any]
) -> Iterator[str]:
    """Check that no shared hardware key has two owners. Owners change, so `status` may be stale."""
    owned = (state for state in states.values() if not state.get("borrows_keys"))
    owners = dict.fromkeys((*Key, *(state["key"] for state in owned)), "another")
    for name, state in states.items():
        for module in module_files(state) if state.get("borrows_keys") else ():
            for key in _keys_at(snapshot, addresses.of(Target(Kind.WRITE, module=module))):
                if key != EVICTION_KEY and owners.setdefault(key, name) != name:
                    yield f"the data of {module} has key {key}, and so has that of {owners[key]}"


def _entry_pages(snapshot: Snapshot, addresses: Addresses) -> list[Mapped]:
    """Every mapping of the large pages that hold the entry code."""
    start, end = (
        addresses.of(Target(Kind.READ, f"__entry_text_{edge}")) for edge in ("start", "end")
    )
    pages = range(start & -LARGE_PAGE, align_up(end, LARGE_PAGE))
    return snapshot.aliases([m for m in snapshot.mappings if m.virtual in pages])


def _table_check(guest: QemuGuest, addresses: Addresses, status: Mapping[str, Any]) -> Check:
    marks = landmarks(addresses.kernel, addresses.of_kernel)
    found = table_keys(guest, marks)
    key = Key.SEALED if (status["page_tables"] or {}).get("sealed") else Key.CORE
    # A few page tables lie in the monitor's data.
    bare = [table for table, keys in found.items() if keys not in ({key}, {Key.MONITOR})]
    problems = [f"{len(bare)} lack their key, such as the one at {at:#x}" for at in bare[:1]]
    return judged("witness", "page tables", problems, f"all {len(found)} have their key")


def _cred_check(guest: QemuGuest, addresses: Addresses) -> Check:
    found = cred_keys(guest, task_layout(addresses.kernel, addresses.of_kernel))
    bare = [cred for cred, keys in found.items() if keys != {Key.SEALED}]
    problems = [f"{len(bare)} lack their key, such as the one at {at:#x}" for at in bare[:1]]
    return judged("witness", "credentials", problems, f"all {len(found)} have their key")


def _opened_check(snapshot: Snapshot) -> Check:
    """Check the pages opened for doubtful accesses, which other checks judge by their old key."""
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


def _wrongly_open(view: View, start: int, states: Mapping[str, Any]) -> Iterator[str]:
    snapshot = view.snapshot(with_code=False)
    pages = (snapshot.physical(start + at) for at in range(0, FILTER_SIZE, PAGE_SIZE))
    table = b"".join(view.ram[page : page + PAGE_SIZE] for page in pages)
    # A virtual key's owner is not in the page tables, so only fixed keys are compared.
    fixed = {state["key"]: name for name, state in states.items() if not state["borrows_keys"]}
    masks = {key: filter_mask(key) for key, name in fixed.items() if states[name]["software"]}
    for m in snapshot.mappings:
        if m.key in fixed or m.key in (Key.CODE, Key.MONITOR, Key.CORE, Key.SEALED):
            first = m.virtual % (1 << 32) // PAGE_SIZE
            for value in set(table[first : first + m.size // PAGE_SIZE]):
                for key in (
                    key for key, mask in masks.items() if key != m.key and not value & mask
                ):
                    yield f"{m.virtual:#x} has key {m.key}, and is open to {fixed[key]}"


def filter_check(guest: QemuGuest, addresses: Addresses, status: Mapping[str, Any]) -> Check:
    """Would the inline tests of each checked copy catch a store to any page of another owner?"""
    pointer = addresses.of_monitor("kd_filter").start
    # A page gets its key just before its byte, so a problem must show twice.
    looks = []
    for _ in range(2):
        with stopped(guest) as view:
            start = view.snapshot(with_code=False).word(view.ram, pointer)
            looks.append(set(_wrongly_open(view, start, status["compartments"])))
        guest.run("true")
    problems = sorted(looks[0] & looks[1])[:1]
    return judged("witness", "filter", problems, "it is closed for every page of another owner")


def witness_checks(
    guest: QemuGuest, addresses: Addresses, status: Mapping[str, Any]
) -> Iterator[Check]:
    snapshot, states = observe_settled(guest, Key.CODE), status["compartments"]
    if any(state.get("software") for state in states.values()):
        yield filter_check(guest, addresses, status)
    problems = [
        *_data_problems(snapshot, addresses, states),
        *_shared_key_problems(snapshot, addresses, states),
    ]
    yield judged("witness", "data", problems, "each owner's key is on every mapping")
    yield _opened_check(snapshot)
    yield _table_check(guest, addresses, status)
    if not status.get("software"):
        yield from _pks_checks(guest, addresses, status, snapshot)


def _pks_checks(
    guest: QemuGuest, addresses: Addresses, status: Mapping[str, Any], snapshot: Snapshot
) -> Iterator[Check]:
    readable = _entry_pages(snapshot, addresses) if status["entry_code_readable"] else []
    off = [f"CPU {cpu} has PKS off" for cpu, on in enumerate(snapshot.pks_enabled) if not on]
    yield judged("witness", "CPUs", off, f"PKS is on in all {len(snapshot.cr4)}")

    code = [mapping for mapping in snapshot.code_mappings() if mapping not in readable]
    bare = [f"{m.virtual:#x} has key {m.key}" for m in code if m.owners_key != Key.CODE]
    but = ", but for the entry code's, as status says" * bool(readable)
    yield judged("witness", "code", bare, f"all {len(code)} mappings have the code key{but}")

    if status["credentials"]:
        yield _cred_check(guest, addresses)

    found = set(sequences.unguarded(snapshot))
    listed = {int(item["address"], 16) for item in status["sequences"]["listed"]}
    problems = [f"status leaves out the one at {address:#x}" for address in sorted(found - listed)]
    yield judged("witness", "sequences", problems, f"{len(found)} have no guard, as status says")
