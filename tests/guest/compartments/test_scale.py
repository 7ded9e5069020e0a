"""Big machines: what may not grow with page tables, tasks or CPUs, in counted instructions."""

import re

import pytest

from kofferdam.retrofit.command import make_bundle
from kofferdam.rewriter.abi import GATEKEEPER
from kofferdam.sgt.keys import EVICTION_KEY
from kofferdam.sgt.tuning import Tuning
from kofferdam.validation.bench import counting
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import BIG, Hardware
from kofferdam.validation.witness.memory import observe
from tests.harness.setups import virtual_keys
from tests.harness.setups.page_tables import booted, running, tables
from tests.harness.status import no_events, status

pytestmark = [pytest.mark.guest, pytest.mark.boots]

TABLES, TASKS, TIMES = 2000, 100, 16
WIDE = "/sys/module/wide_tenant/parameters"


class Counted:
    """A guest whose instructions QEMU's plugin counts."""

    def __init__(self, guest, machine, output):
        self.guest, self.machine, self.output = guest, machine, output

    def window(self, command):
        self.guest.run(f"measure command 1 {command}", 900)
        *_, last = counting.windows(self.output)
        return last

    def stops(self, command):
        """The instructions in each stop of the CPUs while a command runs."""
        return counting.stops(self.window(command))

    def monitor_instructions(self, command, functions):
        blocks = self.window(command)
        files = {GATEKEEPER: self.machine.bundle.folder / f"{GATEKEEPER}.ko"}
        symbols = counting.Symbols(self.guest, self.machine.image.kernel, files)
        counts = counting.Counts.of(blocks, symbols).instructions
        return sum(count for (_, name), count in counts.items() if re.match(functions, name))


def counted(stock, machine, folder, options=""):
    counter, output = counting.build_counter(folder), folder / "counts"
    extra = counting.qemu_arguments(counter, output, machine.image.kernel)
    return booted(stock, machine, options=f"{counting.KERNEL_OPTIONS} {options}", extra=extra)


def test_no_stop_grows_with_page_tables(stock, machine, tmp_path):
    longest = []
    with counted(stock, machine, tmp_path) as guest:
        count = Counted(guest, machine, tmp_path / "counts")
        for held in (TABLES, TIMES * TABLES):
            with running(guest, f"tables hold {held}"):
                applying = count.stops("kofferdam-ctl apply")
                report = tables(guest)
                assert (report["checked"] > held, report["unkeyed"]) == (True, 0)
                assert count.stops("kofferdam-ctl status") == []
                # The pool runs dry, and unkeyed tables get their key singly and by a walk.
                burst = "chrt -f 1 insmod table_burst.ko tables=400; sleep 2; rmmod table_burst"
                assert count.stops(f"sh -c '{burst}'") == []
                assert tables(guest)["unkeyed"] == 0
                reverting = count.stops("kofferdam-ctl revert")
            print(f"{held} tables: apply {applying}, revert {reverting}")
            longest.append((max(applying), sum(applying), max(reverting)))
    # The first apply and the second differ a little, but one instruction for each table would show.
    for few, many in zip(*longest, strict=True):
        assert many - few < (TIMES - 1) * TABLES


def test_attaching_does_not_unwind_sleepers_in_a_stop(stock, machine, tmp_path):
    """Without retpolines an indirect call is two instructions, and a task may lie between them."""
    totals = []
    with counted(stock, machine, tmp_path, "spectre_v2=off") as guest:
        count = Counted(guest, machine, tmp_path / "counts")
        guest.run("modprobe -a vfat loop nf_tables")
        for tasks in (TASKS, TIMES * TASKS):
            with running(guest, f"tables sleepers {tasks}"):
                stops = count.stops("kofferdam-ctl apply") + count.stops("kofferdam-ctl revert")
            print(f"{tasks} tasks: {stops}")
            totals.append(sum(stops) / len(stops))
    # Unwinding a task takes several thousand.
    assert (totals[1] - totals[0]) / ((TIMES - 1) * TASKS) < 100


@pytest.fixture(scope="module")
def crowded(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crowded")
    fixtures = [str(stock.fixture(name)) for name in (*virtual_keys.FIXTURES, "wide_tenant")]
    tuning = Tuning(entered=tuple((name, 1) for name in virtual_keys.OWNERS))
    make_bundle(stock.given, [*virtual_keys.OWNERS, "loop", *fixtures], None, folder, tuning)
    return Machine.of(folder)


def test_evicting_keys_does_not_grow_with_the_direct_map(stock, crowded, tmp_path):
    """Keying page tables splits the large pages that they lie in."""
    work = "; ".join(
        f"{virtual_keys.command(n, count=virtual_keys.BUSY)}; sleep 0.3"
        for n in virtual_keys.FIXTURES
    )
    costs = []
    with counted(stock, crowded, tmp_path) as guest:
        count = Counted(guest, crowded, tmp_path / "counts")
        crowded.start(guest, Mode.ENFORCE)
        for held in (TABLES, TIMES * TABLES):
            with running(guest, f"tables hold {held}"):
                # Both counts start with every shared key free.
                guest.run("kofferdam-ctl revert; kofferdam-ctl apply", 900)
                evicting = "strip|kd_retag_evicted|kd_regions_evict"
                costs.append(count.monitor_instructions(f"sh -c '{work}'", evicting))
    print(costs)
    assert 0 < costs[1] < 1.1 * costs[0]


def test_a_virtual_key_reaches_all_of_a_large_compartment_and_is_evicted(stock, crowded):
    regions, rounds = 400, 0
    with booted(stock, crowded, hardware=Hardware(gibibytes=2)) as guest:
        crowded.start(guest, Mode.ENFORCE)
        guest.run(f"echo {regions} >{WIDE}/regions")
        emulated = []
        # The first set of regions has room for 256, and each key has a set.
        while emulated[-1:] != [0] and rounds < 20:
            before = status(guest)["counters"]["parked_writes"]
            guest.run(f"echo 1 >{WIDE}/rounds; sleep 0.3")
            emulated.append(status(guest)["counters"]["parked_writes"] - before)
            rounds += 1
        assert (emulated[0] > regions - 256, emulated[-1]) == (True, 0)
        assert int(guest.read(f"{WIDE}/rounds")) == regions * rounds
        shared_key = status(guest)["compartments"]["wide_tenant"]["key"]
        assert sum(mapping.key == shared_key for mapping in observe(guest).mappings) >= regions
        virtual_keys.evict_all(guest)
        assert status(guest)["compartments"]["wide_tenant"]["key"] == EVICTION_KEY
        assert [mapping for mapping in observe(guest).mappings if mapping.key == shared_key] == []


def table_kibibytes(guest):
    """The KiB of page tables on each node."""
    listing = guest.run("sleep 2; cat /sys/devices/system/node/node*/meminfo")
    return [int(size) for size in re.findall(r" PageTables: +(\d+)", listing)]


def placements(guest):
    """The percentage of a program's tables on the second node, for each way to ask for one."""
    cpuset = "echo $$ >/sys/fs/cgroup/second/cgroup.procs;"
    found = []
    for prefix, policy in (
        ("taskset 1", ""),
        ("taskset 8000", ""),
        ("taskset 1", "bind 2"),
        ("taskset 8000", "bind 1"),
        ("taskset 1", "interleave 3"),
        (f"{cpuset} taskset 1", ""),
    ):
        before = table_kibibytes(guest)
        with running(guest, f"{prefix} tables hold {TABLES} {policy}"):
            first, second = (a - b for a, b in zip(table_kibibytes(guest), before, strict=True))
        found.append(100 * second / (first + second))
    return found


def gibibyte_pages(guest):
    return int(guest.run("grep DirectMap1G /proc/meminfo").split()[1]) >> 20


def test_16_cpus_two_nodes_and_gibibyte_pages(stock, machine, tmp_path):
    output = tmp_path / "counts"
    extra = ("-plugin", counting.plugin(counting.build_counter(tmp_path), output))
    with booted(stock, machine, hardware=BIG, options="nokaslr", extra=extra, timeout=900) as guest:
        guest.run(
            "mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup;"
            "echo +cpuset >cgroup.subtree_control; mkdir second; echo 1 >second/cpuset.mems"
        )
        expected = placements(guest)
        assert expected == pytest.approx([0, 100, 100, 0, 50, 100], abs=5)
        whole = gibibyte_pages(guest)

        # With this much in a file, the next tables come from deep inside the first node.
        guest.run(
            "mount -t tmpfs -o size=2G none /tmp; taskset 1 fallocate -l 1200M /tmp/fill", 900
        )
        with running(guest, f"taskset 1 tables hold {TABLES}"), running(guest, "tables churn"):
            machine.start(guest, Mode.ENFORCE, 900)
            assert gibibyte_pages(guest) < whole
            with no_events(guest):
                assert "20 files" in guest.run("/workloads/files", 900)
            report = status(guest)
        assert (report["problems"], report["page_tables"]["unkeyed"]) == ([], 0)
        with no_events(guest):
            assert placements(guest) == pytest.approx(expected, abs=5)

        guest.run("insmod gdt_loads.ko")
        reload = "sh -c 'echo 1000 >/sys/module/gdt_loads/parameters/loads'"
        first, last = (
            Counted(guest, machine, output).monitor_instructions(
                f"taskset {mask} {reload}", "kd_is_kernels_gdt|get_cpu_entry_area"
            )
            for mask in ("1", "8000")
        )
        print(f"a load of the GDT: {first / 1000} instructions, or {last / 1000} on the last CPU")
        assert 0 < first == pytest.approx(last, rel=0.25)
        guest.run("kofferdam-ctl revert", 900)
        assert "20 files" in guest.run("/workloads/files", 900)
