"""The pool of page tables and the walk over them, while the guest goes on working."""

import re

import pytest

from kofferdam.sgt.keys import Key
from kofferdam.validation.witness.memory import PAGE_SIZE, stopped
from tests.harness.bundles import NEWEST
from tests.harness.setups.page_tables import (
    booted,
    resume,
    running,
    sealing_machine,
    stall,
    tables,
    witnessed_keys,
)
from tests.harness.status import no_events, status

pytestmark = pytest.mark.guest


@pytest.fixture(scope="module")
def sealing(stock, tmp_path_factory):
    return sealing_machine(stock, tmp_path_factory.mktemp("sealing"))


@pytest.fixture(scope="module", params=["default", pytest.param("sealed", marks=pytest.mark.boots)])
def key(request):
    return Key.CORE if request.param == "default" else Key.SEALED


@pytest.fixture(scope="module")
def keyed(stock, machine_for, key, file_pool, request):
    yield machine_for(stock) if key == Key.CORE else request.getfixturevalue("sealing")
    # The next bundle needs another guest.
    file_pool.close()


@pytest.fixture
def unapplied(stock, keyed, file_guests):
    """The shared guest, for the test that comes first and applies the bundle itself."""
    return file_guests.get("tables", lambda: booted(stock, keyed, options="init_on_free=1"))


@pytest.fixture
def guest(unapplied):
    unapplied.run("[ -e /proc/kofferdam ] || kofferdam-ctl apply")
    return unapplied


def count_roots(guest):
    """Count the pages anywhere in memory that end as a root page table does."""
    with stopped(guest) as view:
        last = view.ram[view.roots[0] + PAGE_SIZE - 8 : view.roots[0] + PAGE_SIZE]
        ends = range(PAGE_SIZE, len(view.ram) + 1, PAGE_SIZE)
        return sum(view.ram[end - 8 : end] == last for end in ends)


def burst(guest, count):
    """Make tables with the monitor's threads held off. Returns how many had no key."""
    # Ordinary tasks get a turn after a second, so the monitor's threads become real-time too.
    guest.run(
        "echo -1 >/proc/sys/kernel/sched_rt_runtime_us;"
        "for id in $(pidof kofferdam-heap kofferdam-mend);"
        "do taskset -p 1 $id; chrt -fp 1 $id; done"
    )
    guest.run("echo 2 >/proc/sys/vm/drop_caches")
    guest.run(f"taskset 1 chrt -f 2 insmod table_burst.ko tables={count}")
    return int(guest.read("/sys/module/table_burst/parameters/unkeyed"))


@pytest.mark.ci_kernel(NEWEST)
class TestTables:
    def test_apply_keys_tables_that_move_and_go(self, unapplied, keyed, key):
        guest = unapplied
        with running(guest, "tables hold 500"), running(guest, "tables churn"):
            guest.run("kofferdam-ctl apply")
            with no_events(guest):
                assert [tables(guest)["unkeyed"] for _ in range(5)] == [0] * 5
            assert witnessed_keys(guest, keyed) == {key}

    def test_the_pool_gives_memory_back(self, guest):
        with running(guest, "tables hold 2000"):
            pass
        before = tables(guest)["pool_bytes"]
        guest.run("echo 2 >/proc/sys/vm/drop_caches")
        assert before > 1 << 20 > 2 * tables(guest)["pool_bytes"]

    def test_init_on_free_clears_freed_tables(self, guest):
        before = count_roots(guest)
        # A few processes that were counted are gone by the next count.
        guest.run("for i in $(seq 35); do sleep 100 >/dev/null 2>&1 & done")
        assert count_roots(guest) >= before + 30
        guest.run("killall sleep; sleep 0.5")
        assert count_roots(guest) <= before + 2

    @pytest.mark.parametrize(("count", "unkeyed"), [(50, range(1, 58)), (400, range(300, 400))])
    def test_an_empty_pool_fails_no_allocation(self, guest, keyed, key, count, unkeyed):
        with no_events(guest):
            assert burst(guest, count) in unkeyed
            guest.run("until kofferdam-ctl status >/dev/null; do sleep 0.2; done; sleep 0.2", 60)
        assert witnessed_keys(guest, keyed) == {key}
        guest.run("rmmod table_burst")

    @pytest.mark.boots
    def test_apply_and_revert_keep_up_with_moving_tables(self, guest, keyed, key):
        with running(guest, "tables churn"), running(guest, "tables churn"):
            for _ in range(6):
                guest.run("kofferdam-ctl revert")
                assert witnessed_keys(guest, keyed) == {Key.HEAP}
                guest.run("kofferdam-ctl apply")
                assert witnessed_keys(guest, keyed) == {key}

    def test_a_module_loads_while_status_walks(self, guest, keyed):
        command = "{ kofferdam-ctl status --json >/tmp/new; mv /tmp/new /tmp/status; } >&- 2>&- &"
        stall(guest, keyed, "mm_alloc", "kofferdam-ctl", command)
        guest.run("modprobe veth; rmmod veth; ! test -e /tmp/status", 60)
        resume(guest)
        guest.run("until [ -e /tmp/status ]; do sleep 0.1; done; grep -q checked /tmp/status")


@pytest.mark.boots
def test_apply_names_a_task_that_it_has_waited_for(stock, sealing):
    with booted(stock, sealing) as guest:
        stall(guest, sealing, "alloc_pages", "faulting", "tables fault")
        refused = guest.attempt("kofferdam-ctl apply")
        assert refused.status
        assert re.search(r"the task faulting\[\d+\] stays inside an allocation", refused.stderr)
        resume(guest)
        guest.run("kofferdam-ctl apply")
        assert status(guest)["page_tables"]["unkeyed"] == 0
