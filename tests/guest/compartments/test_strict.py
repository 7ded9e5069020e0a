"""The strict level: what it stops beyond `guarded`, and what must still work on a private stack."""

import errno
import time
import tomllib
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from kofferdam.learn.audit import Training, read_members
from kofferdam.learn.command import derive
from kofferdam.learn.strict import HOT
from kofferdam.rewriter.abi import CONSTANTS
from kofferdam.sgt.keys import CORE_RIGHTS, Level, denied_by
from kofferdam.validation.guests.guest import Result
from kofferdam.validation.guests.machine import Mode
from kofferdam.validation.witness import sequences
from kofferdam.validation.witness.memory import PAGE_SIZE, observe
from tests.harness.bundles import OLDEST
from tests.harness.faults import KILLED
from tests.harness.guests import boot_machine
from tests.harness.kernel_features import TRACING
from tests.harness.leaks import assert_no_leak, in_use
from tests.harness.setups.strict import (
    DAMAGE,
    PARAMETERS,
    WRMSR,
    StrictDriver,
    make_machine,
    request,
)
from tests.harness.setups.vendor_fault import bystander_entry
from tests.harness.status import new_events, no_events, status

pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(OLDEST)]

STACK_SIZE = 16384
UNLOAD = "rmmod vendor_strict bystander"


class OnStock(NamedTuple):
    faults: dict
    checksums: list
    # The result of `apply` while the stock vendor_strict is loaded.
    refusal: Result


@pytest.fixture(scope="module")
def machine(stock, tmp_path_factory):
    return make_machine(stock, tmp_path_factory.mktemp("strict"))


@contextmanager
def stock_then_strict(machine):
    """One guest: first stock, to see what the faults do there, and then strict."""
    with boot_machine(machine, machine.root(), Mode.STOCK, options="preempt=full") as guest:
        strict = StrictDriver(guest, machine)
        strict.on_stock = OnStock(
            # Stock has no gate to jump into, and needs none.
            strict.faults(jump=0),
            strict.checksums(strict.bystander + 8),
            guest.attempt("kofferdam-ctl apply"),
        )
        guest.run(UNLOAD)
        machine.start(guest, Mode.ENFORCE)
        yield strict


@pytest.fixture
def strict(machine, file_guests):
    return file_guests.get("strict", lambda: stock_then_strict(machine))


def test_each_fault_corrupts_a_bystander_on_stock_and_is_contained(strict):
    on_stock = strict.on_stock.faults
    assert on_stock == dict.fromkeys(on_stock, (0, True))
    with new_events(strict) as found:
        assert strict.faults(strict.writes_of_pkrs["kofferdam_depart"][1]) == dict.fromkeys(
            on_stock, (KILLED, False)
        )
    assert [(e["compartment"], e["access"], e["target"].partition("+")[0]) for e in found] == [
        ("vendor_strict", "write", "stack:guard page"),
        ("vendor_strict", "write", "heap:bystanders"),
        ("vendor_strict", "write", "heap:bystanders"),
        ("vendor_strict", "instruction", "gate"),
        ("vendor_strict", "pointer", "vm_swappiness"),
        ("vendor_strict", "pointer", "balance"),
        ("vendor_strict", "pointer", "stack"),
        ("core", "write", "private:allocated by private_object"),
        ("core", "write", "private:secret"),
    ]


def test_a_stock_module_is_not_attached(strict):
    refusal = strict.on_stock.refusal
    assert (refusal.status, "vendor_strict is strict" in refusal.stderr) == (1, True)


@pytest.mark.parametrize(
    ("fault", "size", "target"),
    [("smash", 24, "stack:canary"), ("recurse", 5000, "stack:guard page")],
)
def test_a_ruined_stack_makes_the_entry_fail(strict, fault, size, target):
    assert strict.stopped(fault, size)["target"] == target
    assert strict.result() == -errno.EFAULT
    assert strict("recurse", 100) == 5050


def test_no_write_of_pkrs_gives_anything_to_whoever_jumps_there(strict, kernel):
    core = CORE_RIGHTS | denied_by(strict.report["key"], Level.HIDDEN)
    word = kernel.address("gdt_page") + PAGE_SIZE - CONSTANTS["CPU_SIZE"]
    # kd_strict_bypassed ends in a panic, however it is reached.
    routines = {k: v for k, v in strict.writes_of_pkrs.items() if k != "kd_strict_bypassed"}
    assert routines.keys() > {"kofferdam_enter", "kd_switch", "kd_write_pkrs", "kd_strict_wrap"}
    for routine, (start, *writes) in routines.items():
        attempts = [("jump", at, rights) for at in writes for rights in (0, core)]
        attempts += [("other_gs", word, at) for at in writes]
        # A gate's own routines are entered with a frame.
        attempts += [("jump", start, core)] * routine.startswith("kd_")
        for attempt in attempts:
            # With the core's rights, kofferdam_leave is merely an early return.
            expected = 0 if (routine, attempt[2]) == ("kofferdam_leave", core) else KILLED
            assert strict.heap_write(*attempt) == (expected, False), (routine, attempt)
    strict.assert_crossings_work()


def test_a_guarded_neighbour_has_no_write_of_pkrs_to_jump_to(strict):
    assert WRMSR not in (strict.machine.bundle.folder / "modules/bystander.ko").read_bytes()


def test_a_descriptor_table_cannot_be_loaded(strict):
    load = strict.symbol("kofferdam_load_ldt", "kofferdam")
    assert strict.stopped("call", load, 0)["target"] == "LDT"


def test_a_stack_trace_is_trusted_only_while_a_tracer_is_in_use(strict):
    def through_the_core():
        return strict.heap_write("call", strict.symbol("__mutex_init"), strict.bystander)

    def admits():
        return any("can pass for one" in note for note in status(strict)["notes"])

    assert (through_the_core(), admits()) == ((KILLED, False), False)
    strict.run(
        f"{TRACING}; echo ':mod:vendor_strict' >set_ftrace_filter; echo function >current_tracer"
    )
    with no_events(strict):
        assert strict("out", 5) == 5
    assert strict.heap_write("put_checked", strict.bystander, DAMAGE) == (KILLED, False)
    assert " fill <-" in strict.run("cd /sys/kernel/tracing; cat trace; echo nop >current_tracer")
    assert (through_the_core(), admits()) == ((0, True), True)
    strict.run("kofferdam-ctl apply")
    assert (through_the_core(), admits()) == ((KILLED, False), False)


def test_a_rule_on_a_strict_function_holds_and_is_reported(strict):
    with new_events(strict) as found:
        assert strict("forbidden", 1) == -errno.EACCES
    assert [(event["access"], event["action"]) for event in found] == [("block", "blocked")]
    assert [rule["hits"] for rule in status(strict)["rules"]] == [1]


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


@pytest.mark.parametrize("store", ["put_granted", "put_checked"])
def test_a_grant_is_for_its_function_and_its_field(strict, store):
    field = strict.bystander + 8
    strict("core_put", field + 8, 0)
    with no_events(strict):
        strict(store, field, DAMAGE)
    assert strict.stopped("put", field, 1)["target"] == "heap:bystanders+0x8"
    assert strict.stopped(store, field + 8, 1)["target"] == "heap:bystanders+0x10"
    # This store would begin in the field, and end in the next.
    assert strict.stopped(store, field + 4, -1)["target"] == "heap:bystanders+0xc"
    assert [strict("core_get", field + at) for at in (0, 8)] == [DAMAGE, 0]


def test_checked_stores_do_as_on_stock_and_take_no_step(strict):
    on_stock = strict.on_stock.checksums
    before = status(strict)["counters"]
    with no_events(strict):
        assert strict.checksums(strict.bystander + 8) == on_stock
    after = status(strict)["counters"]
    assert after["checked_stores"] - before["checked_stores"] >= 43 * len(on_stock)
    assert after["single_steps"] == before["single_steps"]
    assert strict.checksums(strict.address("escaping")) == on_stock


def test_a_grant_of_the_stack_leaves_return_addresses_closed(strict):
    assert strict.stopped("put_return")["source"].startswith("put_granted")


def test_a_callers_variable_can_be_handed_on(strict):
    with no_events(strict):
        assert strict.stack_write("hand_on_local") == (0, True)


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


def test_a_whole_page_changes_hands_and_comes_back_when_it_is_freed(strict):
    def keys():
        snapshot = observe(strict)
        return [snapshot.mapping_at(block + PAGE_SIZE * page).key for page in range(4)]

    block, report = strict.address("pages"), strict.report
    private, shared = report["key"], report["shared_key"]
    assert strict.core_write(block + 2 * PAGE_SIZE) == (KILLED, False)
    before = status(strict)["counters"]["single_steps"]
    with no_events(strict):
        strict("hand_on", block)
        assert strict.core_write(block + 2 * PAGE_SIZE) == (0, True)
    assert status(strict)["counters"]["single_steps"] == before
    assert keys() == [shared, private, shared, private]
    strict("free", block)
    strict.run("sleep 1")
    assert keys() == [private] * 4
    assert any(strict.address("pages") == block for _ in range(32))
    assert strict.core_write(block) == (KILLED, False)


def test_a_neighbour_writes_only_what_is_shared_with_it(strict):
    (group,) = strict.report["circles"]
    made = [strict.address(kind) for kind in ("for_the_neighbour", "escaping", "private")]
    assert group == {"key": observe(strict).mapping_at(made[0]).key, "shared_with": ["bystander"]}
    before = status(strict)["counters"]["single_steps"]
    with no_events(strict):
        assert strict.neighbour_write(made[0]) == strict.core_write(made[0]) == (0, True)
    assert status(strict)["counters"]["single_steps"] == before
    with new_events(strict) as found:
        assert [strict.neighbour_write(address) for address in made[1:]] == [(KILLED, False)] * 2
    assert [(event["compartment"], event["target"]) for event in found] == [
        ("bystander", "shared:allocated by escaping_object"),
        ("bystander", "private:allocated by private_object"),
    ]


def test_an_audit_shows_who_shares_what_and_which_stores_are_hot(strict):
    strict.run("kofferdam-ctl apply --audit")
    try:
        for kind in ("escaping", "private"):
            assert strict.neighbour_write(strict.address(kind)) == (0, True)
        strict.run(
            f"for i in $(seq {HOT}); do {request('put_granted', strict.bystander + 8)}; done"
        )
        said = strict.run("kofferdam-ctl events --json")
    finally:
        strict.run("kofferdam-ctl apply")
    training = Training(read_members(strict.machine.bundle))
    training.read(said.encode())
    learned = tomllib.loads(derive(strict.machine, training).text)["compartment"]["vendor_strict"]
    assert learned["shared_with"] == {
        "bystander": ["object_for_the_neighbour", "escaping_object*", "private_object*"]
    }
    assert learned["checked_stores"] == ["put_checked", "forms", "put_granted*"]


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
        # Enough for some to land in the few instructions that follow a write of PKRS.
        for _ in range(300):
            time.sleep(0.01)
            strict.qmp("inject-nmi")
        strict.finish()
    assert strict.result() == 1
    after = status(strict)["counters"]
    assert after["compartment_interrupts"] > before["compartment_interrupts"] + 10
    assert after["compartment_nmis"] > before["compartment_nmis"]


@pytest.mark.boots
def test_a_revert_under_a_sleeper_and_a_second_apply(strict):
    asleep = "until grep -q msleep_interruptible /proc/$!/stack; do sleep 0.1; done"
    # The keys come off first. The kernel cannot unwind the task, and wakes it to remove the kpatch.
    strict.run(f"{request('sleep', 600_000)} & {asleep}; kofferdam-ctl revert; wait", 120)
    assert strict.result() > 1
    assert [mapping for mapping in observe(strict).mappings if mapping.key] == []
    strict.assert_crossings_work()
    assert "unload it" in strict.attempt("kofferdam-ctl apply").stderr
    strict.run(UNLOAD)
    strict.machine.start(strict.guest, Mode.ENFORCE)
    assert strict.heap_write("put", strict.bystander, DAMAGE) == (KILLED, False)
    strict.assert_crossings_work()


@pytest.mark.soak
def test_loading_working_and_unloading_leaks_no_stack_and_no_page(strict):
    work = "; ".join(request(*words) for words in (("nest", 3), ("timer",), ("out", 1)))
    one = f"{UNLOAD}; kofferdam-ctl load vendor_strict; kofferdam-ctl load bystander; {work}"

    def rounds(count):
        strict.run(f"for round in $(seq {count}); do {one}; done", timeout=900)
        return in_use(strict) | {"stacks": STACK_SIZE // 1024 * strict.report["stacks"]}

    with new_events(strict) as found:
        assert_no_leak(rounds)
    # The timer shares a page with a private variable.
    assert [event for event in found if "has bounced" not in event.get("message", "")] == []
