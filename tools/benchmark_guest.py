"""What `make benchmark` counts inside guests: writes of PKRS, single steps and memory."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from kofferdam.learn.audit import Training, read_members
from kofferdam.learn.command import derive
from kofferdam.retrofit.command import make_bundle
from kofferdam.support.errors import KofferdamError
from kofferdam.validation.bench.suite import MEASURE
from kofferdam.validation.guests.guest import Guest
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.guests.stock import FIXTURES, StockKernel
from tools.gate_cost import strict_routines, switching_costs

MOUNT = "truncate -s 32M /tmp/disk; mkfs.vfat /tmp/disk >/dev/null; mount -o loop /tmp/disk /mnt"
SET_UP = f"""
    modprobe -a loop virtio_net
    {MOUNT}
    /workloads/link up
    ip neighbour add 192.0.2.99 lladdr 02:00:00:00:00:99 dev eth0
    ip netns exec peer nft 'add table t; add chain t c {{ type filter hook input priority 0; }}'
    ip netns exec peer nft 'add rule ip t c udp dport 9 drop'
"""
SETTLE = "sync; echo 3 >/proc/sys/vm/drop_caches; sleep 2; cat /proc/meminfo /proc/zoneinfo"
PAGE_KIB = 4
HEAP_LIMIT, MEMORY_LIMIT, STRICT_GATE_LIMIT = 2, 1.66, 40
STRICT_COUNTERS = {
    "pkrs_writes": "PKRS writes",
    "checked_stores": "checked stores",
    "single_steps": "single steps",
}


class Figure(NamedTuple):
    title: str
    value: float
    limit: float | None


class Operation(NamedTuple):
    title: str
    command: str
    repeats: int
    # The most PKRS writes allowed at the guarded level.
    limit: int | None


APPEND = Operation("a 4 KiB FAT append", "measure append {} /mnt/file", 500, 12)
PACKET = Operation("a UDP packet sent", "measure send {} 192.0.2.99", 500, 20)
OPERATIONS = (
    Operation("a null system call", "measure null {}", 100_000, 0),
    APPEND,
    PACKET,
    Operation("one sent, and received by the other card", "measure send {} 192.0.2.2", 500, None),
)


@contextmanager
def _working(
    machine: Machine, mode: Mode, other: Path | None = None, *, software: bool = False
) -> Iterator[Guest]:
    root = machine.root()
    root.compile(MEASURE)
    if other:
        root.copy(other, "root/other")
    with boot_qemu(machine.kernel, root) as guest:
        machine.start(guest, mode, software=software)
        guest.run(SET_UP)
        yield guest
        if mode is Mode.ENFORCE:
            events = map(json.loads, guest.run("kofferdam-ctl events --json").splitlines())
            if first := next((event for event in events if event["kind"] == "violation"), None):
                raise KofferdamError(f"the benchmark caused violations: {first}")


def _per_operation(guest: Guest, operation: Operation) -> dict[str, float]:
    """The slope between a short run and a long one, which leaves out what starting costs."""

    def counted(repeats: int) -> dict[str, int]:
        status = "kofferdam-ctl status --json"
        work = operation.command.format(repeats)
        said = guest.run(f"{status}; {work} >/dev/null; {status}", 600)
        before, after = (json.loads(line)["counters"] for line in said.splitlines())
        return {name: after[name] - before[name] for name in after}

    counted(operation.repeats // 10)
    long, short = counted(2 * operation.repeats), counted(operation.repeats)
    return {name: (long[name] - short[name]) / operation.repeats for name in long}


def _kib_in_use(guest: Guest) -> int:
    """The memory in use after some work. MemFree leaves out the CPUs' own lists of free pages."""
    guest.run("; ".join(item.command.format(100) for item in OPERATIONS))
    said = guest.run(SETTLE)
    sizes = dict(re.findall(r"(Mem\w+): +(\d+)", said))
    at_hand = sum(map(int, re.findall(r"count: +(\d+)", said)))
    return int(sizes["MemTotal"]) - int(sizes["MemFree"]) - PAGE_KIB * at_hand


def _without_private_heaps(stock: StockKernel, machine: Machine, folder: Path) -> Path:
    table = json.loads((machine.bundle.folder / "sgt.json").read_text())
    groups = (
        f'[compartment.{item["name"]}]\nmodules = {item["modules"]}\nheap = "general"\n'
        for item in table["compartments"]
    )
    (folder / "general.toml").write_text("".join(("format = 1\n", *groups)))
    files = [str(machine.tree.paths[name]) for name in machine.bundle.isolated]
    make_bundle(stock.given, files, folder / "general.toml", folder / "general")
    return folder / "general"


def guarded_counts(stock: StockKernel, machine: Machine, folder: Path) -> Iterator[Figure]:
    general = _without_private_heaps(stock, machine, folder)
    with _working(machine, Mode.STOCK, general) as guest:
        on_stock = _kib_in_use(guest)
    with _working(machine, Mode.ENFORCE, general) as guest:
        added = _kib_in_use(guest) - on_stock
        writes = {item: _per_operation(guest, item)["pkrs_writes"] for item in OPERATIONS}
        yield from (Figure(f"PKRS writes: {i.title}", writes[i], i.limit) for i in OPERATIONS)
        guest.run("/root/other/kofferdam-ctl apply; rm /mnt/file")
        for item in (APPEND, PACKET):
            more = writes[item] - _per_operation(guest, item)["pkrs_writes"]
            yield Figure(f"PKRS writes that the private heap adds: {item.title}", more, HEAP_LIMIT)
    yield Figure("Memory that the stock guest uses: KiB", on_stock, None)
    yield Figure("Memory that the bundle adds: KiB", added, None)
    yield Figure("Memory that the bundle adds: percent", 100 * added / on_stock, MEMORY_LIMIT)
    with _working(machine, Mode.ENFORCE, general, software=True) as guest:
        yield Figure("Memory that software checks add: KiB", _kib_in_use(guest) - on_stock, None)


def strict_counts(stock: StockKernel, folder: Path) -> Iterator[Figure]:
    """Count FAT and nf_tables at the strict level, with a policy learned from the same work."""
    audited, policy, learned = (folder / name for name in ("audited", "learned.toml", "learned"))
    make_bundle(stock.given, (), FIXTURES / "policies/strict.toml", audited)
    machine = Machine.of(audited)
    training = Training(read_members(machine.bundle))
    with _working(machine, Mode.AUDIT) as guest:
        guest.run("; ".join(item.command.format(100) for item in OPERATIONS) + "; sync", 600)
        training.read(guest.run("kofferdam-ctl events --json").encode())
    policy.write_text(derive(machine, training).text)
    make_bundle(stock.given, (), policy, learned)

    routines = strict_routines((learned / "kofferdam.ko").read_bytes())
    images = (learned / "modules" / f"{name}.ko" for name in machine.bundle.isolated)
    costs = [cost for image in images for cost in switching_costs(image.read_bytes(), routines)]
    back = max(cost.back for cost in costs)
    for title, allocates in (("a gate", False), ("an allocator's gate", True)):
        there = max(c.there for c in costs if not c.copies and c.allocates == allocates)
        yield Figure(f"Strict: instructions of {title}, there", there, STRICT_GATE_LIMIT)
    yield Figure("Strict: instructions of a gate, back", back, STRICT_GATE_LIMIT)
    yield Figure("Strict: there, with stack arguments", max(cost.there for cost in costs), None)
    yield Figure("Strict: PKRS writes of a gate, each way", max(cost.writes for cost in costs), 1)
    with _working(Machine.of(learned), Mode.ENFORCE) as guest:
        for item in (APPEND, PACKET):
            counts = _per_operation(guest, item)
            for counter, title in STRICT_COUNTERS.items():
                yield Figure(f"Strict: {title}, {item.title}", counts[counter], None)
