"""Private heaps' pools: they fail no allocation that stock serves, and hoard no memory."""

import re
from contextlib import contextmanager
from enum import IntEnum

import pytest

from kofferdam.sgt.keys import Key
from kofferdam.validation.guests.machine import Mode
from kofferdam.validation.guests.qemu import Hardware
from kofferdam.validation.witness.memory import PAGE_SIZE, observe
from tests.harness.bundles import NEWEST, machine_of_fixtures
from tests.harness.faults import KILLED, Driver
from tests.harness.guests import boot_machine
from tests.harness.status import new_events

pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(NEWEST)]

MIB = 1 << 20
ANY_NODE = -1
POLICY = """
format = 1
[compartment.pool_user]
modules = ["pool_user"]

[compartment.pool_strict]
modules = ["pool_strict"]
level = "strict"
"""
Context = IntEnum("Context", "MAY_SLEEP NO_IO ATOMIC", start=0)
Kind = IntEnum("Kind", "PAGES KMALLOC DMA COPY EXACT VMALLOC VMAP OBJECT IN_BULK", start=0)
# A kind, a size and a count. Each is more than a pool has ready, or is of a kind that none has.
ATOMIC_BURSTS = [
    (Kind.PAGES, PAGE_SIZE, 600),
    (Kind.PAGES, 4 * PAGE_SIZE, 40),
    (Kind.PAGES, 64 * PAGE_SIZE, 2),
    (Kind.KMALLOC, 2000, 600),
    (Kind.KMALLOC, 20_000, 40),
    (Kind.KMALLOC, 200_000, 2),
    (Kind.DMA, 100, 50),
    (Kind.COPY, 3000, 300),
    (Kind.EXACT, 3 * PAGE_SIZE, 10),
    (Kind.OBJECT, 1000, 600),
    (Kind.IN_BULK, PAGE_SIZE, 300),
]
SLEEPING_BURSTS = [*ATOMIC_BURSTS, (Kind.VMALLOC, 5 * PAGE_SIZE, 5), (Kind.VMAP, PAGE_SIZE, 300)]


class User(Driver):
    """One of the two fixtures."""

    may_fail = False
    timeout = 300

    def take(self, kind, size, count, context=Context.MAY_SLEEP, node=ANY_NODE, before=":"):
        """Returns how many allocations failed."""
        return self("take", kind, size, count, context, node, before=before)

    @property
    def unkeyed_bytes(self):
        heap = self.report["modules"][self.module]["heap"]
        return heap["allocated_bytes"] - heap["keyed_bytes"]

    def keys_of(self, numbers):
        addresses = [self("address", number) % (1 << 64) for number in numbers]
        snapshot = observe(self.guest)
        return {snapshot.mapping_at(address).key for address in addresses}


@pytest.fixture(scope="module")
def pools_machine(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pools")
    return machine_of_fixtures(stock, folder, POLICY, ("pool_user", "pool_strict"))


def enforcing(machine, **settings):
    return boot_machine(machine, machine.root(), Mode.ENFORCE, **settings)


@pytest.fixture
def small(pools_machine, file_guests):
    """A guest with so little memory that a test can fill it."""
    return file_guests.get("small", lambda: enforcing(pools_machine, options="mem=400M"))


@pytest.fixture
def two_nodes(pools_machine, file_guests):
    hardware = Hardware(cpus=2, gibibytes=2, nodes=2)
    return file_guests.get("two nodes", lambda: enforcing(pools_machine, hardware=hardware))


@contextmanager
def using(guest, name):
    """Yield a fixture whose pools start small. No access may be refused in the block."""
    guest.run("echo 2 >/proc/sys/vm/drop_caches")
    user = User(guest, name)
    with new_events(guest) as found:
        try:
            yield user
        finally:
            user("drop")
    assert [event for event in found if "has bounced" not in event.get("message", "")] == []


@pytest.fixture
def guarded_user(small):
    with using(small, "pool_user") as user:
        yield user


@pytest.fixture
def strict_user(small):
    with using(small, "pool_strict") as user:
        yield user


def available(guest):
    return int(re.search(r"MemAvailable: +(\d+)", guest.run("cat /proc/meminfo"))[1]) * 1024


@contextmanager
def filled(guest, size):
    """For the block, this many bytes of memory cannot be reclaimed."""
    guest.run("mkdir -p /fill; mount -t ramfs none /fill")
    try:
        guest.run(f"dd if=/dev/zero of=/fill/file bs=1M count={size // MIB}", 300)
        yield
    finally:
        guest.run("umount /fill")


@pytest.mark.parametrize("context", [Context.NO_IO, Context.ATOMIC], ids=lambda item: item.name)
def test_a_strict_module_gets_and_can_use_all_that_stock_would_give(strict_user, context):
    for burst in ATOMIC_BURSTS if context is Context.ATOMIC else SLEEPING_BURSTS:
        assert strict_user.take(*burst, context) == 0, burst
    assert strict_user("damaged") == 0


def test_pages_that_a_strict_module_got_with_no_key_get_one_and_lose_it(strict_user, small):
    report = strict_user.report
    assert strict_user.take(Kind.PAGES, 128 * PAGE_SIZE, 16, Context.ATOMIC) == 0
    assert strict_user.report["pool_bytes"] < report["pool_bytes"] + 128 * PAGE_SIZE
    small.run("sleep 0.5")
    assert strict_user.keys_of(range(0, 16, 5)) == {report["shared_key"]}
    addresses = [strict_user("address", number) % (1 << 64) for number in range(0, 16, 5)]
    strict_user("drop")
    small.run("sleep 0.5")
    snapshot = observe(small)
    assert {snapshot.mapping_at(at + 127 * PAGE_SIZE).key for at in addresses} == {Key.HEAP}


def test_a_strict_module_cannot_write_unkeyed_pages_that_are_anothers_or_freed(small):
    strict, other = User(small, "pool_strict"), User(small, "pool_user")
    for user in (other, strict):
        assert user.take(Kind.PAGES, 64 * PAGE_SIZE, 1, Context.ATOMIC) == 0
    foreign, own = other("address", 0), strict("address", 0)
    assert strict.commit("put", own, 0).status == 0
    assert strict.commit("put", foreign, 7).status == KILLED
    assert other("damaged") == 0
    for user in (other, strict):
        user("drop")
    small.run("sleep 0.5")
    assert strict.commit("put", own, 7).status == KILLED


def test_a_strict_module_is_served_when_memory_is_short(strict_user, small):
    with filled(small, available(small) - 20 * MIB):
        for _ in range(3):
            assert strict_user.take(Kind.PAGES, PAGE_SIZE, 2000, Context.NO_IO) == 0
            assert strict_user.take(Kind.KMALLOC, 1000, 1000, Context.ATOMIC) == 0
            assert strict_user("damaged") == 0
            strict_user("drop")


def test_the_reserve_grows_to_what_atomic_callers_take(guarded_user, small):
    def unkeyed_in_a_burst():
        before = guarded_user.unkeyed_bytes
        assert guarded_user.take(Kind.PAGES, PAGE_SIZE, 250, Context.ATOMIC) == 0
        small.run("sleep 0.3")
        return guarded_user.unkeyed_bytes - before

    # Nothing is freed in between, so only a reserve can serve the last.
    bursts = [unkeyed_in_a_burst() for _ in range(5)]
    assert (bursts[0] > 50 * PAGE_SIZE, bursts[-1] < 10 * PAGE_SIZE) == (True, True), bursts


def test_a_busy_pool_keeps_its_chunks_and_an_idle_one_gives_them_back(guarded_user, small):
    sizes, take = [], guarded_user.line("take", Kind.PAGES, PAGE_SIZE, 2000, 0, ANY_NODE)
    for _ in range(6):
        small.run(f"{take}; {guarded_user.line('drop')}; sleep 0.2")
        sizes.append(guarded_user.report["pool_bytes"])
    assert min(sizes) > 2000 * PAGE_SIZE
    assert max(sizes) - min(sizes) < MIB
    for _ in range(30):
        if guarded_user.report["pool_bytes"] < 2 * MIB:
            break
        small.run("sleep 1")
    assert guarded_user.report["pool_bytes"] < 2 * MIB


def test_partly_used_chunks_give_way_under_pressure(guarded_user, small):
    room, key = available(small), guarded_user.report["key"]
    assert guarded_user.take(Kind.PAGES, PAGE_SIZE, 16_000) == 0
    guarded_user("drop", 31)
    assert guarded_user.report["pool_bytes"] > 60 * MIB
    with filled(small, room - 25 * MIB):
        assert guarded_user.report["pool_bytes"] < 35 * MIB
    assert "Out of memory" not in small.run("dmesg")
    assert guarded_user("damaged") == 0
    small.run("echo 2 >/proc/sys/vm/drop_caches")
    # An overflow of what is left still meets a guard page before the kernel's memory.
    addresses = [guarded_user("address", number) % (1 << 64) for number in (3100, 6200, 9300)]
    snapshot = observe(small)
    for address in addresses:
        for step in (PAGE_SIZE, -PAGE_SIZE):
            keys = (snapshot.mapping_at(address + n * step).key for n in range(64))
            assert next(other for other in keys if other != key) == Key.MONITOR
    guarded_user("drop")
    small.run("echo 2 >/proc/sys/vm/drop_caches")
    assert guarded_user.report["pool_bytes"] < 2 * MIB


@pytest.mark.boots
def test_init_on_free_clears_a_block_as_it_is_freed(pools_machine, guarded_user):
    # Blocks from a pool, and one too large for that, which is keyed where it lies.
    sizes = (PAGE_SIZE, 16 * PAGE_SIZE, 64 * PAGE_SIZE)
    assert all(guarded_user("left_behind", size) for size in sizes)
    with enforcing(pools_machine, options="mem=400M init_on_free=1") as guest:
        assert [User(guest, "pool_user")("left_behind", size) for size in sizes] == [0, 0, 0]


def test_sleepers_get_stacks_when_memory_is_short_and_those_go_back(strict_user, small):
    before, sleepers = strict_user.report["stacks"], 60
    asleep = "grep -ls msleep_interruptible /proc/[0-9]*/stack | wc -l"
    with filled(small, available(small) - 30 * MIB):
        small.run(
            f"for task in $(seq {sleepers}); do {strict_user.line('sleep', 600_000)} &"
            f' tasks="$tasks $!"; done; until [ $({asleep}) -ge {sleepers} ]; do sleep 0.2; done;'
            "kill $tasks; wait",
            300,
        )
    assert strict_user.report["stacks"] > before
    small.run("echo 2 >/proc/sys/vm/drop_caches")
    assert strict_user.report["stacks"] < sleepers // 2 + 5
    assert strict_user.take(Kind.KMALLOC, 100, 1) == 0


@pytest.mark.boots
@pytest.mark.parametrize("name", ["pool_user", "pool_strict"])
@pytest.mark.parametrize(
    ("kind", "size"),
    [(Kind.PAGES, PAGE_SIZE), (Kind.KMALLOC, 512), (Kind.KMALLOC, 20_000), (Kind.OBJECT, 1000)],
)
def test_memory_comes_keyed_from_the_node_that_is_asked_for(two_nodes, name, kind, size):
    with using(two_nodes, name) as user:
        before = user.unkeyed_bytes
        for cpu, asked, node in ((0, 1, 1), (1, 0, 0), (0, ANY_NODE, 0), (1, ANY_NODE, 1)):
            pin = f"taskset -p {1 << cpu} $$"
            assert user.take(kind, size, 400, node=asked, before=pin) == 0
            # With no node given, a slab allocator first uses up the slabs that it has.
            least = 400 if asked == node or size >= PAGE_SIZE else 200
            assert user("on_node", node) >= least, (cpu, asked)
            user("drop")
        assert user.unkeyed_bytes == before


@pytest.mark.boots
def test_a_cpuset_confines_a_pools_pages_too(two_nodes):
    group = "/tmp/cgroup/far"
    two_nodes.run(
        "mkdir -p /tmp/cgroup; mount -t cgroup2 none /tmp/cgroup;"
        f"echo +cpuset >/tmp/cgroup/cgroup.subtree_control; mkdir {group};"
        f"echo 0 >{group}/cpuset.cpus; echo 1 >{group}/cpuset.mems"
    )
    with using(two_nodes, "pool_user") as user:
        before, join = user.unkeyed_bytes, f"echo $$ >{group}/cgroup.procs; :"
        assert user.take(Kind.PAGES, PAGE_SIZE, 300, before=join) == 0
        assert (user("on_node", 1), user.unkeyed_bytes) == (300, before)


def unused(guest):
    """The page allocator's lists for each CPU can hold tens of MiB, which meminfo leaves out."""
    listed = re.findall(r" count: +(\d+)", guest.run("cat /proc/zoneinfo"))
    return available(guest) + PAGE_SIZE * sum(map(int, listed))


@pytest.mark.boots
def test_a_revert_returns_every_page_of_the_pools(pools_machine):
    with enforcing(pools_machine) as guest:
        users, room = [User(guest, name) for name in ("pool_user", "pool_strict")], unused(guest)
        for user in users:
            assert user.take(Kind.PAGES, PAGE_SIZE, 8000) == 0
            assert user.take(Kind.PAGES, 64 * PAGE_SIZE, 30, Context.ATOMIC) == 0
            user("drop", 31)
        guest.run("echo 2 >/proc/sys/vm/drop_caches; kofferdam-ctl revert")
        assert [mapping for mapping in observe(guest).mappings if mapping.key] == []
        assert [user("damaged") for user in users] == [0, 0]
        guest.run("rmmod pool_user pool_strict; kofferdam-ctl revert")
        assert unused(guest) > room - 8 * MIB
        assert not re.search("BUG|WARNING", guest.run("dmesg"))
