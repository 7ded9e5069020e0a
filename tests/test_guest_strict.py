"""The strict level: what it stops beyond `guarded`, and what must still work on a private stack."""

import errno
import time

import pytest
from kernel_features import TRACING
from strict import DAMAGE, PARAMETERS, ROUTINES, Fixture, make_machine, request
from support import (
    KILLED,
    attach_symbols,
    bystander_entry,
    new_events,
    no_events,
    status,
)

from kofferdam.rewriter.monitor_abi import CONSTANTS
from kofferdam.sgt.keys import CORE_RIGHTS, Level, closure
from kofferdam.validation import sequences
from kofferdam.validation.qemu import boot_qemu
from kofferdam.validation.witness import PAGE_SIZE, observe
from kofferdam.vm import Mode

pytestmark = pytest.mark.guest

STACK_SIZE = 16384
UNLOAD = "rmmod vendor_strict bystander"


@pytest.fixture(scope="module")
def booted(stock, tmp_path_factory):
    """One guest: first stock, to see what the faults do there, and then strict."""
    machine = make_machine(stock, tmp_path_factory.mktemp("strict"))
    with boot_qemu(machine.kernel, machine.root(), options="preempt=full") as guest:
        attach_symbols(guest, machine)
        machine.start(guest, Mode.STOCK)
        fixture = Fixture(guest, machine)
        # Stock has no gate to jump into, and needs none.
        on_stock = fixture.faults(jump=0)
        refusal = guest.attempt("kofferdam-ctl apply")
        guest.run(UNLOAD)
        machine.start(guest, Mode.ENFORCE)
        yield fixture, on_stock, refusal


@pytest.fixture
def strict(booted):
    return booted[0]


def test_each_fault_corrupts_a_bystander_on_stock_and_is_contained(booted):
    strict, on_stock, _ = booted
    assert on_stock == dict.fromkeys(on_stock, (0, True))
    with new_events(strict) as found:
        assert strict.faults(strict.write_of_pkrs("kofferdam_depart")) == dict.fromkeys(
            on_stock, (KILLED, False)
        )
    assert [(e["compartment"], e["access"], e["target"].partition("+")[0]) for e in found] == [
        ("vendor_strict", "write", "stack:guard page"),
        ("vendor_strict", "write", "heap:bystanders"),
        ("vendor_strict", "write", "heap:bystanders"),
        ("vendor_strict", "instruction", "gate"),
        ("vendor_strict", "pointer", "vm_swappiness"),
        ("vendor_strict", "pointer", "balance"),
        ("core", "write", "private:allocated by private_object"),
        ("core", "write", "private:secret"),
    ]


def test_a_stock_module_is_not_attached(booted):
    *_, refusal = booted
    assert (refusal.status, "vendor_strict is strict" in refusal.stderr) == (1, True)


@pytest.mark.parametrize(
    ("fault", "size", "target"),
    [("smash", 24, "stack:canary"), ("recurse", 5000, "stack:guard page")],
)
def test_a_ruined_stack_makes_the_entry_fail(strict, fault, size, target):
    assert strict.stopped(fault, size)["target"] == target
    assert int(strict.run(f"cat {PARAMETERS}/result")) == -errno.EFAULT
    assert strict("recurse", 100) == 5050


@pytest.mark.parametrize("routine", ROUTINES)
def test_a_jump_to_a_write_of_pkrs_gains_nothing(strict, routine):
    core = CORE_RIGHTS | closure(strict.report["key"], Level.HIDDEN)
    for rights in (0, core):
        # With the core's rights, that one is merely an early return.
        expected = 0 if (routine, rights) == ("kofferdam_leave", core) else KILLED
        assert strict.heap_write("jump", strict.write_of_pkrs(routine), rights) == (expected, False)


def test_a_jump_to_another_compartments_gate_gains_nothing(strict):
    assert strict.heap_write("jump", bystander_entry(strict) % (1 << 64)) == (KILLED, False)


def test_changing_gs_gains_nothing(strict, kernel):
    word = kernel.address("gdt_page") + PAGE_SIZE - CONSTANTS["CPU_SIZE"]
    assert strict.stopped("other_gs", word)["target"] == "gate"
    strict.assert_crossings_work()


def test_per_cpu_tables_are_closed(strict, kernel):
    area = strict("core_get", strict.symbol("__per_cpu_offset")) % (1 << 64)
    shadow = kernel.address("cpu_tlbstate") + kernel.field("tlb_state", "cr4").offset
    for offset in (kernel.address("gdt_page") + 16, kernel.address("cpu_tss_rw") + 4, shadow):
        value = strict("core_get", area + offset)
        assert strict.stopped("put", area + offset, value)["owner"] == "core"


def test_a_grant_is_for_its_function_and_its_field(strict):
    field = strict.bystander + 8
    strict("core_put", field + 8, 0)
    with no_events(strict):
        strict("put_granted", field, DAMAGE)
    assert strict.stopped("put", field, 1)["target"] == "heap:bystanders+0x8"
    assert strict.stopped("put_granted", field + 8, 1)["target"] == "heap:bystanders+0x10"
    assert [strict("core_get", field + at) for at in (0, 8)] == [DAMAGE, 0]


def test_a_grant_of_the_stack_leaves_return_addresses_closed(strict):
    assert strict.stopped("put_return")["source"].startswith("put_granted")


def test_what_escapes_or_is_shared_can_be_written_and_the_rest_not_read(strict):
    report = strict.report
    made = [strict.address(kind) for kind in ("escaping", "for_the_policy", "private")]
    snapshot = observe(strict)
    keys = [snapshot.mapping_at(address).key for address in made]
    assert keys == [report["shared_key"], report["shared_key"], report["key"]]
    with no_events(strict):
        assert [strict.core_write(address) for address in made[:2]] == [(0, True)] * 2
    assert strict.stopped("core_get", made[2])["access"] == "read"
    with no_events(strict):
        for address in made:
            strict("free", address)


def test_an_object_is_handed_over_until_it_is_freed(strict):
    def pinned(*lines):
        """On one CPU, the object that was freed last is the next to be given out."""
        said = strict.run(
            f"taskset -p 1 $$ >/dev/null; {'; '.join(lines)}; cat {PARAMETERS}/result"
        )
        return -int(said) % (1 << 64)

    kept, handed = pinned(request("private")), pinned(request("private"))
    with no_events(strict):
        strict("hand_on", handed)
        assert strict.core_write(handed + 64) == (0, True)
    assert strict.core_write(kept + 64) == (KILLED, False)
    assert pinned(request("free", handed), request("private")) == handed
    assert strict.core_write(handed + 64) == (KILLED, False)


def test_a_page_that_bounces_is_reported_with_its_remedy(strict):
    with new_events(strict) as found:
        strict("lock", 600)
    assert [event["message"].partition("settle it with ")[2] for event in found] == [
        'shared = ["vendor_strict"]'
    ]


def test_the_witness_confirms_the_stack_and_the_guards(strict):
    address, report = strict.address("stack"), strict.report
    snapshot, bottom = observe(strict), address - address % STACK_SIZE
    pages = [m for m in snapshot.mappings if -PAGE_SIZE <= m.virtual - bottom <= STACK_SIZE]
    assert [m.virtual for m in pages] == list(range(bottom, bottom + STACK_SIZE, PAGE_SIZE))
    assert {alias.key for alias in snapshot.aliases(pages)} == {report["shared_key"]}
    listed = [int(item["address"], 16) for item in status(strict)["sequences"]["listed"]]
    assert sequences.unguarded(snapshot) == listed
    assert len(listed) <= 2


def test_arguments_nesting_callbacks_and_sleeping(strict):
    with no_events(strict):
        strict.assert_crossings_work()


def test_more_sleepers_than_stacks_and_their_traces(strict):
    before = strict.report["stacks"]
    with no_events(strict):
        trace = strict.run(
            f"for task in $(seq {before + 8}); do {request('sleep', 4000)} & done;"
            "until grep -q msleep_interruptible /proc/$!/stack; do sleep 0.1; done;"
            "cat /proc/$!/stack; wait"
        )
    names = [line.split()[1].partition("+")[0] for line in trace.splitlines()]
    wanted = ["msleep_interruptible", "operate", "__kofferdam_entry_operate", "ksys_write"]
    assert [name for name in names if name in wanted] == wanted
    assert strict.report["stacks"] > before


def test_interrupts_preemption_and_migration(strict):
    before = status(strict)["counters"]
    move = "for round in $(seq 12); do taskset -p $((round % 2 + 1)) $!; sleep 0.1; done"
    with no_events(strict):
        strict.start(f"timeout 3 yes >/dev/null & {request('spin', 3000)} & {move} 2>&1; wait")
        for _ in range(12):
            time.sleep(0.2)
            strict.qmp("inject-nmi")
        strict.finish()
    assert strict.run(f"cat {PARAMETERS}/result") == "1"
    after = status(strict)["counters"]
    assert after["compartment_interrupts"] > before["compartment_interrupts"] + 10
    assert after["compartment_nmis"] > before["compartment_nmis"]


def test_it_can_be_traced(strict):
    strict.run(
        f"{TRACING}; echo ':mod:vendor_strict' >set_ftrace_filter; echo function >current_tracer"
    )
    with no_events(strict):
        assert strict("out", 5) == 5
    assert " fill <-" in strict.run("cd /sys/kernel/tracing; cat trace; echo nop >current_tracer")


@pytest.mark.boots
def test_a_revert_under_a_sleeper_and_a_second_apply(strict):
    asleep = "until grep -q msleep_interruptible /proc/$!/stack; do sleep 0.1; done"
    # The keys come off first. The kernel then cannot unwind it, and wakes it to remove the kpatch.
    strict.run(f"{request('sleep', 600_000)} & {asleep}; kofferdam-ctl revert; wait", 120)
    assert int(strict.run(f"cat {PARAMETERS}/result")) > 1
    assert [mapping for mapping in observe(strict).mappings if mapping.key] == []
    strict.assert_crossings_work()
    assert "unload it" in strict.attempt("kofferdam-ctl apply").stderr
    strict.run(UNLOAD)
    strict.machine.start(strict.guest, Mode.ENFORCE)
    assert strict.heap_write("put", strict.bystander, DAMAGE) == (KILLED, False)
    strict.assert_crossings_work()
