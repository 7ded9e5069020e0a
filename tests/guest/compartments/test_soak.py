"""Twelve stock modules, with no policy, work with private heaps: briefly, and for ten minutes."""

import os
import re
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from kofferdam.retrofit.command import make_bundle
from kofferdam.support import host
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import boot_qemu
from tests.harness.leaks import assert_no_leak, in_use
from tests.harness.status import new_events, no_events, status

MODULES = (
    *("fat", "vfat", "loop", "nf_tables", "nfnetlink", "virtio_net", "dummy"),
    *("xfs", "overlay", "bridge", "veth", "wireguard"),
)
EXPECTED = {
    "files": "20 files, checksum ",
    "stacked": "91 files, checksum ",
    "network": "download intact, port filtered, drop 1, accept 3",
    "dummy": "sent 2, dropped 1",
    "bridged": "downloads intact, 1 handshake",
}
SECONDS = int(os.environ.get("SOAK_SECONDS", "600"))
# In seconds. A guest that makes fewer rounds has stalled, and has shown little.
SLOWEST_ROUND = 75
LEAST_SHARE = 0.9
# The ballast leaves this much, and reading a large hole keeps the page cache pushing against it.
FREE_KIB = 200_000
PRESSURE = f"""
    mkdir /ballast /hole; mount -t tmpfs -o size=100% none /ballast
    truncate -s 320M /tmp/hole; mkfs.xfs -q /tmp/hole; mount -o loop /tmp/hole /hole
    truncate -s 400M /hole/file
    fallocate -l $(awk '/^MemAvailable/ {{ print $2 - {FREE_KIB} }}' /proc/meminfo)K /ballast/file
"""
# Not with cat: under this pressure its sendfile can stall a stock kernel for minutes.
SQUEEZE = "dd if=/hole/file of=/dev/null bs=64k; echo 1 >/proc/sys/vm/compact_memory; sleep 2"


@pytest.fixture(scope="module")
def machine(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    make_bundle(stock.given, MODULES, None, folder)
    return Machine.of(folder)


@contextmanager
def booted(machine, **how):
    """Yield a guest under the bundle, and what each workload printed there on the stock kernel."""
    root = machine.root()
    for tool in ("mkfs.xfs", "wg"):
        root.add_program(Path(host.require(tool)), f"usr/bin/{tool}")
    with boot_qemu(machine.kernel, root) as guest:
        machine.start(guest, Mode.STOCK)
        stock = {name: guest.run(f"/workloads/{name}") for name in EXPECTED}
        assert all(stock[name].startswith(start) for name, start in EXPECTED.items()), stock
        if not how.get("attach"):
            guest.run(unload(guest))
        machine.start(guest, Mode.ENFORCE, **how)
        yield guest, stock


def unload(guest):
    """A namespace goes some time after its last user, and holds its modules until then."""
    users = guest.run("awk '$1 == \"nf_tables\" { print $4 }' /proc/modules").replace(",", " ")
    names = [*(name for name in users.split() if name != "-"), *MODULES]
    order = sorted(names, key=lambda name: name in ("fat", "nfnetlink"))
    return "; ".join(f"until rmmod {name} 2>/dev/null; do sleep 0.1; done" for name in order)


@contextmanager
def only_writes_to_shared_objects(guest):
    """Stacked modules write each other's objects, and each site that does is reported once."""
    with new_events(guest) as found:
        yield
    assert {(e["kind"], e.get("access")) for e in found} == {("doubtful", "write")}
    assert {event["owner"] for event in found} <= status(guest)["compartments"].keys()
    assert len({(event["source"], event["caller"]) for event in found}) == len(found)
    assert status(guest)["problems"] == []


def assert_shares(guest):
    compartments = status(guest)["compartments"].values()
    heaps = {name: row["heap"] for item in compartments for name, row in item["modules"].items()}
    for name, heap in heaps.items():
        print(name, heap)
    # dummy and nfnetlink take nothing but per-CPU data, network devices and packets.
    idle = {name for name, heap in heaps.items() if heap["keyed_share"] is None}
    assert idle <= {"dummy", "nfnetlink"}
    assert [n for n in heaps.keys() - idle if heaps[n]["keyed_share"] < LEAST_SHARE] == []
    # Per-CPU data and network devices cannot be keyed, and are much of what these allocate.
    short = {n for n, heap in heaps.items() if (heap["overall_share"] or 0) < LEAST_SHARE}
    assert short <= idle | {"bridge", "virtio_net"}


@pytest.mark.guest
@pytest.mark.boots
def test_attached_modules_give_the_stock_result(machine):
    with booted(machine, attach=True) as (guest, stock):
        with only_writes_to_shared_objects(guest):
            assert {name: guest.run(f"/workloads/{name}") for name in EXPECTED} == stock
        assert guest.run("kofferdam-ctl revert") == "Protection is off."
        assert guest.run("/workloads/stacked") == stock["stacked"]


def counted(guest, *names):
    counters = dict(line.split() for line in guest.run("cat /proc/vmstat").splitlines())
    return [int(counters[name]) for name in names]


@pytest.mark.guest
@pytest.mark.soak
def test_a_soak_under_memory_pressure(machine):
    # network and dummy both change the ruleset, so they take turns.
    jobs = [["files", "stacked"], ["network", "dummy"], ["bridged"]]
    one = "{{ /workloads/{0} || echo status $?; }} >>/tmp/{0} 2>&1"
    loops = [*("; ".join(map(one.format, job)) for job in jobs), SQUEEZE]
    with booted(machine) as (guest, stock), only_writes_to_shared_objects(guest):
        guest.run(PRESSURE)
        for number, loop in enumerate(loops):
            guest.run(
                f"(set +e; until [ -e /tmp/stop ]; do {loop}; done; touch /tmp/done{number})"
                " >/dev/null 2>&1 &"
            )
        time.sleep(SECONDS)
        done = " && ".join(f"[ -e /tmp/done{number} ]" for number in range(len(loops)))
        guest.run(f"touch /tmp/stop; until {done}; do sleep 1; done", timeout=600)
        for name, expected in stock.items():
            said = guest.run(f"cat /tmp/{name}").splitlines()
            print(f"{name}: {len(said)} rounds")
            assert len(said) >= SECONDS // SLOWEST_ROUND
            assert set(said) == {expected}, guest.run("dmesg | grep -v -i mount | tail -40")
        reclaimed = counted(guest, "pgsteal_kswapd", "slabs_scanned", "compact_migrate_scanned")
        print(f"pages reclaimed, slab objects scanned, pages scanned for compaction: {reclaimed}")
        assert min(reclaimed) > 0
        assert not re.search("allocation failure|Out of memory", guest.run("dmesg"))
        assert status(guest)["counters"]["violations"] == 0
        assert_shares(guest)


@pytest.mark.guest
@pytest.mark.soak
def test_loading_working_and_unloading_leaks_nothing(stock, tmp_path):
    names = ("fat", "vfat", "loop", "nf_tables", "nfnetlink")
    make_bundle(stock.given, names, None, tmp_path)
    machine = Machine.of(tmp_path)
    work = (
        "mount -t vfat -o loop /tmp/disk /mnt; cp /workloads/* /mnt; rm /mnt/*; umount /mnt;"
        "nft 'add table t; add chain t c; add rule t c ip daddr { 192.0.2.1, 192.0.2.9 } drop'"
    )
    load = "; ".join(f"kofferdam-ctl load {name}" for name in names)
    remove = "until rmmod nf_tables 2>/dev/null; do sleep 0.05; done; rmmod nfnetlink vfat fat loop"
    with boot_qemu(machine.kernel, machine.root()) as guest:
        guest.run("truncate -s 8M /tmp/disk; mkfs.vfat /tmp/disk 2>&1; kofferdam-ctl apply")

        def rounds(count):
            one = f"{load}; {work}; nft flush ruleset; {remove}"
            guest.run(f"for round in $(seq {count}); do {one}; done", timeout=1800)
            return in_use(guest)

        with no_events(guest):
            assert_no_leak(rounds)
        guest.run("kofferdam-ctl revert; ! grep kofferdam /proc/slabinfo /proc/modules")
