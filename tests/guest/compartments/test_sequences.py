"""The sensitive sequences that the witness finds in a running kernel, and their removal."""

import os

import pytest

from kofferdam.lifter.vmlinux.core import CoreCode
from kofferdam.rewriter.emit.pieces import Tactic
from kofferdam.rewriter.plan.kernel import Sealing, plan_kernel
from kofferdam.rewriter.plan.kernel_patches import When
from kofferdam.sgt.keys import CORE_RIGHTS
from kofferdam.validation.guests.guest import GuestDied
from kofferdam.validation.guests.machine import Mode
from kofferdam.validation.guests.qemu import RAM_FILE
from kofferdam.validation.witness import sequences
from kofferdam.validation.witness.memory import KERNEL_IMAGE, observe
from tests.harness.bundles import OLDEST
from tests.harness.guests import boot_standard, loaded, parked_at, slide_of
from tests.harness.kernel_features import TRACING, use_static_keys_and_calls
from tests.harness.repository import doc_page
from tests.harness.sequences import ALLOWED, assert_only_allowed_sequences, is_in_ftrace_call
from tests.harness.status import cost_of, new_events, no_events, status

pytestmark = pytest.mark.ci_kernel(OLDEST)

MOST_UNGUARDED = 16
KPROBES = "/sys/kernel/debug/kprobes/list"
CR0_WITHOUT_WP = 0x80040033
BOOTS = int(os.environ.get("BOOTS", "5"))


@pytest.fixture(scope="session")
def plan(kernel):
    return plan_kernel(CoreCode(kernel), Sealing())


def agreed_sequences(guest):
    """What status lists, which must be just what the witness finds."""
    report, snapshot = status(guest)["sequences"], observe(guest)
    listed = {int(item["address"], 16): item for item in report["listed"]}
    assert sorted(listed) == sequences.unguarded(snapshot)
    assert report["left"] == len(listed)
    return listed, snapshot


def assert_only_named_ones_are_left(guest, kernel):
    listed, snapshot = agreed_sequences(guest)
    allowed = assert_only_allowed_sequences(listed.values(), kernel, slide_of(guest, kernel))
    assert len(allowed) <= MOST_UNGUARDED
    for address, function in allowed.items():
        assert sequences.is_intended(snapshot, function, address), listed[address]
    return listed


def test_the_manual_names_each_function_that_may_keep_a_sequence():
    manual = doc_page("security.md").read_text()
    assert [name for name in ALLOWED if f"`{name}`" not in manual] == []


def test_only_the_distance_of_an_ftrace_call_is_exempt(kernel):
    start = kernel.address("vfs_read")
    exempt = [at for at in range(start, start + 32) if is_in_ftrace_call(kernel, at)]
    assert exempt == list(range(exempt[0], exempt[0] + 4))
    assert kernel.read(exempt[0] - 1, 1) == b"\xe8"


@pytest.mark.guest
def test_the_witness_finds_both_kinds_on_stock(plain, kernel):
    snapshot, slide = observe(plain), slide_of(plain, kernel)
    found = [address for address in sequences.unguarded(snapshot) if address in KERNEL_IMAGE]
    starts = (kernel.symbol_at(address - slide).address + slide for address in found)
    intended = [sequences.is_intended(snapshot, *pair) for pair in zip(starts, found, strict=True)]
    assert min(intended.count(True), intended.count(False)) > 100


@pytest.mark.guest
def test_only_named_sequences_are_left(guarded, preemptible, kernel):
    for guest in (guarded, preemptible):
        assert_only_named_ones_are_left(guest, kernel)


@pytest.mark.guest
@pytest.mark.boots
@pytest.mark.parametrize("boot", range(BOOTS))
def test_over_several_boots(stock, machine, kernel, boot):
    with boot_standard(stock, machine) as guest:
        before = observe(guest)
        machine.start(guest, Mode.ENFORCE)
        with no_events(guest):
            guest.run("/workloads/files; /workloads/network")
            use_static_keys_and_calls(guest)
        left = assert_only_named_ones_are_left(guest, kernel)
        print(
            f"{kernel.release} +{slide_of(guest, kernel):#x}: {len(sequences.unguarded(before))} "
            f"on stock; {status(guest)['sequences']['mended']} rewritten at run time; "
            f"left: {[item['place'] for item in left.values()]}"
        )


@pytest.mark.guest
@pytest.mark.boots
def test_status_and_the_witness_agree_while_tracing(guarded):
    """Tens of thousands of new calls spell a few sequences, depending on the boot."""
    before, _ = agreed_sequences(guarded)
    guarded.run(f"{TRACING}; echo 0 >tracing_on; echo function >current_tracer")
    try:
        during, _ = agreed_sequences(guarded)
    finally:
        guarded.run(f"{TRACING}; echo nop >current_tracer; echo 1 >tracing_on")
    assert during.keys() >= before.keys()
    assert agreed_sequences(guarded)[0] == before


@pytest.mark.guest
def test_switching_tasks_takes_no_trap_and_no_pkrs_write(bare):
    def switches():
        return int(bare.run("grep ^ctxt /proc/stat").split()[1])

    bare.run("kofferdam-ctl apply")
    line = "taskset 1 sh -c 'dd if=/dev/zero bs=64k count={} | dd of=/dev/null bs=64k' 2>&1"
    assert cost_of(bare, line, 2000) < 100
    before = switches()
    bare.run(line.format(2000))
    assert switches() - before > 1000


def window_of_several(plan):
    return next(
        patch
        for patch, when, _ in plan.sequences.planned
        if when is When.ALWAYS and patch.tactic is Tactic.MOVE and len(patch.stub) > 2
    )


def assert_apply_changes_nothing(guest, cause):
    before = observe(guest)
    result = guest.attempt("kofferdam-ctl apply")
    assert (result.status, cause in result.stderr) == (1, True), result.stderr
    after = observe(guest)
    assert after.pks_enabled == [False, False]
    assert after.kernel_text() == before.kernel_text()


@pytest.mark.guest
def test_a_task_stopped_inside_a_patch_holds_it_up(bare, plan):
    patch = window_of_several(plan)
    text = bare.symbol("_stext")
    # The parked thread would hold up the kpatch's transition too.
    bare.run("insmod /bundle/kofferdam.ko; insmod /bundle/kofferdam_kpatch.ko")
    bare.run("while grep -qs 1 /sys/kernel/livepatch/*/transition; do sleep 0.1; done")
    with parked_at(bare, text + patch.stub[1].origin.offset):
        assert_apply_changes_nothing(bare, "stopped inside")
    with parked_at(bare, text + patch.span.stop):
        bare.run("kofferdam-ctl apply")


@pytest.mark.guest
def test_one_byte_that_differs_stops_every_patch(bare, plan):
    """The byte is changed from outside, in code that never runs."""
    patch = [p.patch for p in plan.sequences.planned if p.patch.tactic is Tactic.ERASE][-1]
    address = bare.symbol("_stext") + patch.span[-1]
    mapping = observe(bare).mapping_at(address)
    with (bare.folder / RAM_FILE).open("r+b", buffering=0) as ram:
        os.pwrite(ram.fileno(), b"\x90", mapping.physical + address - mapping.virtual)
        try:
            assert_apply_changes_nothing(bare, "a kprobe or another patch")
        finally:
            os.pwrite(ram.fileno(), patch.old[-1:], mapping.physical + address - mapping.virtual)


@pytest.mark.guest
def test_a_static_call_is_rewritten_as_it_is_written(plain, guarded):
    def count_after_aiming(guest):
        before = len(sequences.unguarded(observe(guest)))
        guest.run(f"echo {0x300F} >/sys/module/vendor_outside/parameters/distance")
        return len(sequences.unguarded(observe(guest))) - before

    with loaded(plain, "vendor_outside"):
        assert count_after_aiming(plain) == 1
    with loaded(guarded, "vendor_outside"), no_events(guarded):
        assert count_after_aiming(guarded) == 0


@pytest.mark.guest
@pytest.mark.boots
def test_a_probe_beside_moved_code_is_not_optimised(plain, guarded, kernel, plan):
    def optimised(guest):
        place = f'echo "p:at$at {function.name}+$at" >>kprobe_events'
        guest.run(f"{TRACING}; for at in $(seq 10 55); do {place} 2>/dev/null || true; done")
        probes = guest.run(f"{TRACING}; echo 1 >events/kprobes/enable; sleep 1; cat {KPROBES}")
        guest.run(f"{TRACING}; echo 0 >events/kprobes/enable; echo >kprobe_events")
        assert function.name in probes
        return probes.count("OPTIMIZED")

    places = (kernel.text.start + patch.place.offset for patch in plan.sequences.stubs.starts)
    function = next(
        symbol
        for place in places
        if (symbol := kernel.symbol_at(place)).name.startswith("acpi_")
        and place > symbol.address + 60
    )
    assert optimised(plain) > 0
    with no_events(guarded):
        assert optimised(guarded) == 0


@pytest.mark.guest
@pytest.mark.boots
def test_a_kernel_that_has_had_only_one_cpu(stock, machine):
    with boot_standard(stock, machine, options="maxcpus=1") as guest:
        result = guest.attempt("kofferdam-ctl apply")
        assert (result.status, "bring a second one online" in result.stderr) == (3, True)
        guest.run("echo 1 >/sys/devices/system/cpu/cpu1/online; kofferdam-ctl apply")


@pytest.mark.guest
@pytest.mark.boots
def test_a_machine_with_one_cpu(stock, machine):
    """With one CPU the kernel has taken its lock prefixes out, also where the plan expects them."""
    with boot_standard(stock, machine, extra=["-smp", "1"]) as guest:
        before = observe(guest).kernel_text()
        guest.run("kofferdam-ctl apply")
        assert len(agreed_sequences(guest)[0]) <= MOST_UNGUARDED
        guest.run("kofferdam-ctl revert")
        assert observe(guest).kernel_text() == before


def first_after(guest, function, instruction):
    pages = sorted(
        page for page in observe(guest).code.items() if page[0] + len(page[1]) > function
    )
    start = pages[0][0]
    return start + (pages[0][1] + pages[1][1]).index(instruction, function - start)


@pytest.mark.guest
def test_a_jump_past_the_guard_of_pkrs_is_undone(plain, guarded):
    def write(guest, function, value):
        address = first_after(guest, function, b"\x0f\x30")
        guest.attempt(f"insmod /root/skips_guard.ko address={address} value={value}")
        return int(guest.run("cat /sys/module/skips_guard/parameters/pkrs; rmmod skips_guard"))

    assert write(plain, plain.symbol("native_write_msr"), 1 << 31) == 1 << 31
    with new_events(guarded) as found:
        stub = guarded.symbol("__kofferdam_moved_native_write_msr", "kofferdam")
        assert write(guarded, stub, 1 << 31) == CORE_RIGHTS
    assert [(event["target"], event["action"]) for event in found] == [("PKRS", "blocked")]


@pytest.mark.guest
@pytest.mark.boots
def test_a_jump_past_the_guard_of_cr0_stops_the_machine(stock, machine):
    with boot_standard(stock, machine) as guest:
        guest.run("kofferdam-ctl apply")
        address = first_after(guest, guest.symbol("kofferdam_load_cr0", "kofferdam"), b"\x0f\x22")
        with pytest.raises(GuestDied, match=r"jumped past the guard of CR0\.WP"):
            guest.run(f"insmod /root/skips_guard.ko address={address} value={CR0_WITHOUT_WP}")
