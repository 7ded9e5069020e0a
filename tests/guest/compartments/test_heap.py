"""Private heaps: faults that corrupt a bystander on stock stay inside, and objects still work."""

import pytest

from kofferdam.sgt.keys import Key
from kofferdam.validation.guests.qemu import RAM_FILE
from kofferdam.validation.witness.memory import PAGE_SIZE, observe
from tests.harness.bundles import OLDEST
from tests.harness.faults import KILLED, Driver
from tests.harness.setups.incident import summary
from tests.harness.status import new_events

pytest_plugins = ["tests.harness.setups.incident_guests"]
pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(OLDEST)]

CANARY, DAMAGE = 0xC0FFEE, 0xBAD
FILLED = int.from_bytes(b"\x5a" * 8, "little")
# The kernel has few objects of this size, so those of the fixtures lie side by side.
SIZE = 2048
# A way to allocate, a size, and the way to free that.
KINDS = [
    *(("kmalloc", size, "kvfree") for size in (1, 96, 5000, 20_000, 65_536, 300_000)),
    *(("kvmalloc", size, "kvfree") for size in (100, 40_000, 5_000_000)),
    *((kind, 200, "kvfree") for kind in ("constant", "atomic", "charged", "cache")),
    *((kind, 3000, "kvfree") for kind in ("strdup", "asprintf", "realloc")),
    ("charged", 20_000, "kvfree"),
    ("vmalloc", 10_000, "kvfree"),
    *(("pages", size, "free_pages") for size in (4096, 16_384, 262_144)),
    ("compound", 32_768, "put"),
    ("exact", 12_288, "free_exact"),
    ("vmap", 8192, "unmap"),
    ("mmio", 4096, "iounmap"),
]


class Heap(Driver):
    """One of the three fixtures that use the heap."""

    def line(self, *words):
        """A request that also prints its result and leaves it in $result, with no fork."""
        return f"{super().line(*words)}; read result <{self.parameters}/result; echo $result"

    def __call__(self, *words):
        return together(self.guest, self.line(*words))[0]


def together(target, *lines):
    """Run the lines in one process on one CPU, so that the slab allocator is predictable."""
    said = target.run(f"taskset -p 1 $$ >/dev/null; {'; '.join(lines)}")
    return [int(word) for word in said.split()]


def heaps(target):
    return (Heap(target, name) for name in ("vendor_heap", "heap_neighbour", "heap_outsider"))


def keys_at(snapshot, address):
    """The keys of every mapping of the page at this address."""
    mapping = snapshot.mapping_at(address)
    frame = (mapping.physical + address - mapping.virtual) // PAGE_SIZE
    return {other.key for other in snapshot.mappings if frame in other.frames}


def overflow(target):
    """Overflow into adjacent objects, and return the values that the outsider's then hold."""
    faulty, _, outsider = heaps(target)
    made = together(target, *[heap.line("kmalloc", SIZE) for heap in (faulty, outsider) * 24])
    own, others = made[::2], made[1::2]
    together(target, *(outsider.line("write", at, CANARY) for at in others))
    together(target, *(faulty.line("fill", at, SIZE + 8) for at in own if at + SIZE in made))
    values = together(target, *(outsider.line("read", at) for at in made))
    together(target, *(outsider.line("kvfree", at) for at in made))
    assert FILLED in values
    return set(values[1::2])


def use_after_free(target):
    faulty, _, outsider = heaps(target)
    together(target, *[faulty.line("churn_kmalloc", SIZE, 40)])
    free = f"{faulty.line('kmalloc', SIZE)}; {faulty.line('kvfree', '$result')}"
    stale, _, *others = together(target, free, *[outsider.line("kmalloc", SIZE)] * 16)
    together(target, *(outsider.line("write", at, CANARY) for at in others))
    faulty("write", stale, DAMAGE)
    values = together(target, *(outsider.line("read", at) for at in others))
    together(target, *(outsider.line("kvfree", at) for at in others))
    return set(values)


def write_to_a_neighbour(target, kind, through_alias=False):
    """The writer's status, and what the neighbour's object then holds."""
    faulty, neighbour, _ = heaps(target)
    address = neighbour(kind, 200)
    neighbour("write", address + 8, CANARY)
    aim = neighbour("alias", address) if through_alias else address
    result = faulty.commit("write", aim + 8, DAMAGE).status, neighbour("read", address + 8)
    neighbour("kvfree", address)
    return result


def test_on_the_stock_kernel_each_fault_corrupts_a_bystander(idle):
    assert FILLED in overflow(idle)
    assert DAMAGE in use_after_free(idle)
    assert write_to_a_neighbour(idle, "kmalloc") == (0, DAMAGE)
    assert write_to_a_neighbour(idle, "vmalloc", through_alias=True) == (0, DAMAGE)
    faulty, _, outsider = heaps(idle)
    area = outsider("kmalloc", 1 << 20)
    assert faulty.commit("run_over", area, 1 << 20).status == 0
    faulty("kvfree", area)


def test_an_overflow_and_a_use_after_free_stay_inside(keyed):
    keyed.use("plain")
    assert overflow(keyed) == use_after_free(keyed) == {CANARY}


def test_software_checks_keep_an_overflow_and_a_use_after_free_inside(checked):
    checked.use("plain")
    assert overflow(checked) == use_after_free(checked) == {CANARY}
    assert write_to_a_neighbour(checked, "kmalloc") == (0, DAMAGE)
    checked.use("refusing")
    assert write_to_a_neighbour(checked, "kmalloc") == (KILLED, CANARY)
    assert write_to_a_neighbour(checked, "vmalloc", through_alias=True) == (KILLED, CANARY)


def test_a_long_overflow_ends_at_the_guard_page(keyed):
    keyed.use("plain")
    # The task ends inside the module, which then cannot be unloaded. No test unloads the neighbour.
    _, faulty, outsider = heaps(keyed)
    start = faulty("kmalloc", SIZE)
    with new_events(keyed) as found:
        assert faulty.commit("run_over", start, 1 << 20).status == KILLED
    reached = faulty.result()
    assert set(summary(found)) == {("write", "killed")}
    assert found[0]["target"] == "heap:guard page+0x0"
    assert 0 < reached - int(found[0]["address"], 16) < PAGE_SIZE
    snapshot, key = observe(keyed), faulty.report["key"]
    crossed = {snapshot.mapping_at(at).key for at in range(start, reached, SIZE)}
    assert crossed <= {key, Key.MONITOR}
    outsider("kvfree", start)


def test_another_compartments_object_is_written_unless_the_policy_refuses(keyed):
    keyed.use("plain")
    assert write_to_a_neighbour(keyed, "kmalloc") == (0, DAMAGE)
    keyed.use("refusing")
    with new_events(keyed) as found:
        assert write_to_a_neighbour(keyed, "kmalloc") == (KILLED, CANARY)
        assert write_to_a_neighbour(keyed, "vmalloc") == (KILLED, CANARY)
        assert write_to_a_neighbour(keyed, "vmalloc", through_alias=True) == (KILLED, CANARY)
    assert [(e["compartment"], e["owner"]) for e in found] == [
        ("vendor_heap", "heap_neighbour")
    ] * 3
    assert found[0]["target"].startswith("heap:kofferdam-heap_neighbour-256.")
    assert found[0]["target"].endswith("+0x8")


def test_the_policy_can_name_a_writer_or_give_up_the_private_heap(attached):
    attached.use("rules")
    with attached.no_events():
        assert write_to_a_neighbour(attached, "kmalloc") == (0, DAMAGE)
    faulty, neighbour, _ = heaps(attached)
    assert (neighbour.report["writable_by"], faulty.report["writable_by"]) == (["vendor_heap"], [])
    attached.use("narrow")
    with attached.no_events():
        assert write_to_a_neighbour(attached, "kmalloc") == (0, DAMAGE)
    assert (neighbour.report["heap"], faulty.report["heap"]) == ("general", "private")


def test_every_kind_of_memory_has_the_key_on_every_mapping(keyed):
    keyed.use("plain")
    faulty, *_ = heaps(keyed)
    # A cache that the stock module made before apply is merged with the kernel's.
    rewritten = keyed.modules()["vendor_heap"]["state"] == "rewritten"
    load = "/bundles/plain/kofferdam-ctl load" if rewritten else "modprobe"
    with keyed.no_events():
        keyed.run(f"rmmod vendor_heap; {load} vendor_heap")
        made = together(keyed, *(faulty.line(kind, size) for kind, size, _ in KINDS))
        snapshot, key = observe(keyed), faulty.report["key"]
        for (kind, size, _), address in zip(KINDS, made, strict=True):
            last = address if kind in ("strdup", "asprintf") else address + size - 1
            # The kernel may have its own mapping of a device's registers.
            found = (
                {snapshot.mapping_at(address).key} if kind == "mmio" else keys_at(snapshot, last)
            )
            assert found == {key}, (kind, size)
        frees = (
            faulty.line(free, at, size) for (_, size, free), at in zip(KINDS, made, strict=True)
        )
        together(keyed, *frees)


def test_what_no_pool_can_give_is_counted_and_named(keyed):
    keyed.use("plain")
    faulty, *_ = heaps(keyed)
    before = faulty.report["modules"]["vendor_heap"]["heap"]
    address = faulty("low", PAGE_SIZE)
    faulty("free_pages", address, PAGE_SIZE)
    placed = faulty.report["modules"]["vendor_heap"]["heap"]
    # No pool has pages from a given zone, but those can get the key where they are.
    assert placed["general"] == before["general"]
    assert placed["keyed_bytes"] - before["keyed_bytes"] >= PAGE_SIZE
    # No pool has a block of this size, and a key cannot be changed with interrupts off.
    faulty("kvfree", faulty("atomic", 1 << 18))
    after = faulty.report["modules"]["vendor_heap"]["heap"]
    (name,) = (n for n in after["general"] if after["general"][n] != placed["general"].get(n))
    assert ("kmalloc" in name, after["general"][name] - placed["general"].get(name, 0)) == (
        True,
        1 << 18,
    )
    assert after["keyed_share"] < 1
    assert f"of them, by {name}" in keyed.run("kofferdam-ctl status")


def test_objects_work_wherever_the_kernel_takes_them(keyed):
    keyed.use("plain")
    faulty, neighbour, outsider = heaps(keyed)
    with keyed.no_events():
        assert (
            keyed.run(f"{faulty.line('asprintf', 8)} >/dev/null; cat /proc/vendor_heap")
            == "12345678"
        )
        faulty("kvfree", "$(cat /sys/module/vendor_heap/parameters/result)")
        for freer in (outsider, neighbour):
            freer("kvfree", faulty("kmalloc", 64))
        # 400 objects are more than any reserve holds.
        for kind, size in (
            ("atomic", 512),
            ("kmalloc", 512),
            ("charged", 30_000),
            ("realloc", 700),
        ):
            assert faulty(f"churn_{kind}", size, 400) == 0


def test_a_charged_object_counts_against_its_cgroup_until_the_module_or_rcu_frees_it(keyed):
    keyed.use("plain")
    faulty, *_ = heaps(keyed)
    group = "/tmp/cgroup/heap"
    keyed.run(
        "mkdir -p /tmp/cgroup; mount -t cgroup2 none /tmp/cgroup;"
        f"echo +memory >/tmp/cgroup/cgroup.subtree_control; mkdir {group}"
    )
    charged = f"sleep 2.1; awk '$1 == \"kernel\" {{ print $2 }}' {group}/memory.stat"
    lines = [faulty.line("charged", size) for size in (8192, 32_768) * 64]
    made = together(keyed, f"echo $$ >{group}/cgroup.procs", *lines)
    snapshot = observe(keyed)
    assert {snapshot.mapping_at(at).key for at in made} == {faulty.report["key"]}
    assert int(keyed.run(charged)) > 2_400_000
    ways = ("kvfree", "free_later", "free_later", "kvfree")
    together(keyed, *(faulty.line(ways[n % 4], at) for n, at in enumerate(made)))
    # RCU frees its batches every few seconds.
    assert any(int(keyed.run(charged)) < 400_000 for _ in range(10))
    keyed.run(f"rmdir {group}; umount /tmp/cgroup")


def holds_filling(target, snapshot, address):
    mapping = snapshot.mapping_at(address)
    with (target.folder / RAM_FILE).open("rb") as ram:
        ram.seek(mapping.physical + address - mapping.virtual)
        return b"\x5a" * 64 in ram.read(PAGE_SIZE)


def test_memory_that_goes_back_is_wiped_and_loses_its_key(keyed):
    keyed.use("plain")
    faulty, _, outsider = heaps(keyed)
    size, pool = 65_536, faulty.report["pool_bytes"]
    made = together(keyed, *[faulty.line("kmalloc", size)] * 24, faulty.line("vmalloc", size))
    together(keyed, *(faulty.line("fill", at, size) for at in made))
    pages, before = [*made[:-1], faulty("alias", made[-1])], observe(keyed)
    assert all(holds_filling(keyed, before, at) for at in pages)
    assert faulty.report["pool_bytes"] >= 24 * size
    together(keyed, *(outsider.line("kvfree", at) for at in made))
    keyed.run("echo 2 >/proc/sys/vm/drop_caches")
    after = observe(keyed)
    returned = [at for at in pages if keys_at(after, at) == {Key.HEAP}]
    assert (len(returned) >= 18, pages[-1] in returned) == (True, True)
    assert not any(holds_filling(keyed, after, at) for at in returned)
    assert faulty.report["pool_bytes"] <= pool + 4 * size


def test_objects_outlive_a_revert(idle):
    faulty, *_ = heaps(idle)
    ours = "grep -o '^kofferdam-[^ ]*' /proc/slabinfo || true"
    kinds = [row for row in KINDS if row[0] != "cache"]
    idle.use("plain")
    made = together(idle, *(faulty.line(kind, size) for kind, size, _ in kinds))
    faulty("write", made[1], CANARY)
    idle.revert()
    assert [mapping for mapping in observe(idle).mappings if mapping.key] == []
    assert faulty("read", made[1]) == CANARY
    assert "kofferdam-vendor_heap-96." in idle.run(ours)
    frees = (faulty.line(free, at, size) for (_, size, free), at in zip(kinds, made, strict=True))
    together(idle, *frees)
    idle.use("plain")
    idle.revert()
    assert "kofferdam-vendor_heap" not in idle.run(ours)
