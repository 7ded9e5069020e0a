"""What the witness finds of sensitive sequences in a running kernel, and how they got out."""

import os

import pytest
from kernel_features import TRACING, use_static_keys_and_calls
from support import REPOSITORY, guest_root, no_events, parked_at, status

from kofferdam.lifter.core import CoreCode
from kofferdam.rewriter.kernel_patches import When
from kofferdam.rewriter.pieces import Tactic
from kofferdam.rewriter.plan import plan_kernel
from kofferdam.validation import sequences
from kofferdam.validation.qemu import boot_qemu
from kofferdam.validation.witness import KERNEL_IMAGE, observe
from kofferdam.vm import Mode

MOST_UNGUARDED = 16
BOOTS = int(os.environ.get("BOOTS", "5"))


@pytest.fixture(scope="session")
def plan(kernel):
    return plan_kernel(CoreCode(kernel))


def slide_of(guest, kernel):
    return int(guest.run("grep -m1 ' _stext$' /proc/kallsyms").split()[0], 16) - kernel.text.start


def agreed_sequences(guest):
    """What status lists, which must be just what the witness finds."""
    report, snapshot = status(guest)["sequences"], observe(guest)
    listed = {int(item["address"], 16): item for item in report["listed"]}
    assert sorted(listed) == sequences.unguarded(snapshot)
    assert report["left"] == len(listed)
    return listed, snapshot


def assert_only_named_ones_are_left(guest, kernel):
    listed, snapshot = agreed_sequences(guest)
    slide, manual = slide_of(guest, kernel), (REPOSITORY / "docs/security.md").read_text()
    ours = {at: item for at, item in listed.items() if item["area"] not in ("outside", "generated")}
    assert len(ours) <= MOST_UNGUARDED
    for address, item in ours.items():
        function = kernel.symbol_at(address - slide)
        assert item["area"] == "kernel", item
        assert sequences.is_intended(snapshot, function.address + slide, address), item
        assert f"`{function.name}`" in manual
        assert item["reason"].startswith("a CPU that is"), item
    return listed


@pytest.mark.guest
def test_the_witness_finds_both_kinds_on_stock(plain, kernel):
    snapshot, slide = observe(plain), slide_of(plain, kernel)
    found = [address for address in sequences.unguarded(snapshot) if address in KERNEL_IMAGE]
    starts = (kernel.symbol_at(address - slide).address + slide for address in found)
    meant = [sequences.is_intended(snapshot, *pair) for pair in zip(starts, found, strict=True)]
    assert min(meant.count(True), meant.count(False)) > 100


@pytest.mark.guest
def test_only_named_sequences_are_left(guarded, preemptible, kernel):
    for guest in (guarded, preemptible):
        assert_only_named_ones_are_left(guest, kernel)


@pytest.mark.boots
@pytest.mark.parametrize("boot", range(BOOTS))
def test_over_several_boots(stock, machine, kernel, boot):
    with boot_qemu(machine.kernel, guest_root(stock, machine)) as guest:
        before = observe(guest)
        machine.start(guest, Mode.ENFORCE)
        with no_events(guest):
            guest.run("/workloads/files; /workloads/network")
            use_static_keys_and_calls(guest)
        left = assert_only_named_ones_are_left(guest, kernel)
        print(
            f"{kernel.release} +{slide_of(guest, kernel):#x}: {len(sequences.unguarded(before))} "
            f"on stock; {status(guest)['sequences']['mended']} mended at run time; "
            f"left: {[item['place'] for item in left.values()]}"
        )


@pytest.mark.guest
def test_what_ftrace_writes_is_counted(guarded):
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
    def counts():
        counters = status(bare)["counters"]
        switches = int(bare.run("grep ^ctxt /proc/stat").split()[1])
        return switches, counters["pkrs_writes"] + counters["single_steps"]

    bare.run("kofferdam-ctl apply")
    before = counts()
    bare.run("taskset 1 sh -c 'dd if=/dev/zero bs=64k count=2000 | dd of=/dev/null bs=64k' 2>&1")
    switches, costs = (now - was for now, was in zip(counts(), before, strict=True))
    # Asking for the counters has a cost of its own.
    assert costs < 100 < 1000 < switches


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
def test_one_site_that_differs_stops_them_all(bare, kernel, plan):
    sites = (patch for patch, when, _ in reversed(plan.sequences.planned) if not when)
    probes = [f"{bare.symbol('_stext') + next(sites).place.offset:#x}" for _ in range(40)]
    # Not every function can be probed; the kernel knows which.
    place = 'echo "p:held $at" >kprobe_events && break'
    bare.run(f"{TRACING}; for at in {' '.join(probes)}; do {place}; done")
    try:
        bare.run(f"{TRACING}; echo 1 >events/kprobes/enable; sleep 1")
        assert_apply_changes_nothing(bare, "a kprobe or another patch")
    finally:
        bare.run(f"{TRACING}; echo 0 >events/kprobes/enable; echo >kprobe_events")
    bare.run("kofferdam-ctl apply")
