"""Apply, revert, and the runtime kpatch among other livepatches."""

import errno

import pytest

from kofferdam.lifter.vmlinux.core import CoreCode
from kofferdam.validation.witness.memory import observe
from tests.harness.bundles import NEWEST
from tests.harness.cli import document
from tests.harness.faults import KILLED
from tests.harness.kernel_features import (
    TRACING,
    assert_keys_in_force,
    use_bpf,
    use_kprobes,
    use_static_keys_and_calls,
)
from tests.harness.setups.vendor_fault import (
    CORE_FILE,
    CORE_VARIABLE,
    assert_lands,
    assert_stopped,
    commit,
    fault_command,
)
from tests.harness.status import new_events, no_events, status

pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(NEWEST)]

MOUNT = "truncate -s 8M /tmp/disk; mkfs.vfat /tmp/disk >/dev/null; mount -o loop /tmp/disk /mnt"
SETTLE = "while grep -qs 1 /sys/kernel/livepatch/*/transition; do sleep 0.1; done"
REMOVE_PATCH = (
    f"{SETTLE}; echo 0 >/sys/kernel/livepatch/vendor_patch/enabled;"
    "until rmmod vendor_patch 2>/dev/null; do sleep 0.1; done"
)


def start(guest, *modules):
    guest.run("; ".join(["kofferdam-ctl apply", *(f"kofferdam-ctl load {m}" for m in modules)]))


def assert_enforcing(guest):
    assert_keys_in_force(guest)
    assert_stopped(guest, "write", guest.symbol(CORE_VARIABLE), CORE_FILE)


def assert_as_before(guest, before):
    after = observe(guest)
    assert after.pks_enabled == [False, False]
    assert [mapping for mapping in after.mappings if mapping.key] == []
    old, new = before.kernel_text(), after.kernel_text()
    assert len(old) == len(new) > 1 << 20
    assert old == new or [at for at in range(len(old)) if old[at] != new[at]][:20] == []


@pytest.mark.boots
def test_revert_under_a_mounted_vfat_and_apply_again(bare):
    # The first mount switches some of the kernel's static keys for good.
    bare.run(f"modprobe -a loop vfat; {MOUNT}; umount /mnt; rmmod vfat fat loop; sleep 1")
    before = observe(bare)
    start(bare, "loop", "vfat", "vendor_fault")
    bare.run(f"{MOUNT}; echo first >/mnt/file")
    assert observe(bare).kernel_text() != before.kernel_text()

    assert "stays, idle" in bare.run("kofferdam-ctl revert")
    assert_as_before(bare, before)
    report = status(bare)
    assert (report["mode"], report["kpatch"]) == ("off", "absent")
    assert {item["state"] for item in report["invariants"].values()} == {"off"}
    bare.run("echo second >>/mnt/file; cp /bin/busybox /mnt; sync")
    assert_lands(bare, "write", bare.symbol(CORE_VARIABLE), CORE_FILE)

    bare.run("kofferdam-ctl apply")
    assert_enforcing(bare)
    with no_events(bare):
        bare.run("echo third >>/mnt/file; umount /mnt; mount -o loop /tmp/disk /mnt")
        assert bare.run("cmp /bin/busybox /mnt/busybox; cat /mnt/file") == "first\nsecond\nthird"

    bare.run("umount /mnt; rmmod vfat fat loop vendor_fault; kofferdam-ctl revert")
    assert "kofferdam" not in bare.run("cat /proc/modules")
    assert_as_before(bare, before)


@pytest.mark.boots
def test_apply_and_revert_under_load(bare):
    start(bare, "loop", "vfat")
    work = "while [ ! -e /tmp/stop ]; do /workloads/files || echo failed; done >/tmp/said 2>&1"
    with no_events(bare):
        bare.run(f"rm -f /tmp/stop /tmp/done; ({work}; touch /tmp/done) >/dev/null 2>&1 &")
        bare.start("for i in 1 2; do kofferdam-ctl revert && kofferdam-ctl apply || exit; done")
        assert bare.finish(600).status == 0
        said = bare.run(
            "touch /tmp/stop; until [ -e /tmp/done ]; do sleep 0.1; done; cat /tmp/said"
        )
    assert len(set(said.splitlines())) == 1
    assert said.startswith("20 files")


@pytest.mark.boots
def test_a_task_asleep_in_a_compartment_is_confined_after_a_second_apply(bare):
    start(bare, "vendor_fault")
    fault = fault_command("sleep_then_write", bare.symbol(CORE_VARIABLE), 25_000)
    value = bare.run(f"cat {CORE_FILE}")
    cycle = "sleep 1; kofferdam-ctl revert; kofferdam-ctl apply; kill -0 $! && echo in time"
    result = bare.attempt(f"({fault}) & {cycle}; wait $!")
    assert (result.status, result.stdout.splitlines()[-1]) == (KILLED, "in time")
    assert bare.run(f"cat {CORE_FILE}") == value


def test_apply_while_tracing_and_with_a_cpu_offline(bare):
    online = "/sys/devices/system/cpu/cpu1/online"
    bare.run(f"{TRACING}; echo vfs_write >set_ftrace_filter; echo function >current_tracer")
    bare.run(f"echo 0 >{online}")
    start(bare, "vendor_fault")
    with no_events(bare):
        bare.run(f"echo 1 >{online}")
        assert "vfs_write" in bare.run(f"{TRACING}; echo >/dev/null; cat trace")
    assert_enforcing(bare)
    bare.run("kofferdam-ctl revert")
    assert "vfs_write" in bare.run(f"{TRACING}; echo >/dev/null; cat trace")
    bare.run(f"{TRACING}; echo nop >current_tracer; echo >set_ftrace_filter")


def test_a_kprobe_on_a_patched_call_holds_up_apply_and_revert(bare, kernel):
    function = kernel.address("set_memory_x")
    calls = CoreCode(kernel).calls_in(range(function, kernel.end_of(function)))
    site = next(at for at, to in calls if to == kernel.address("change_page_attr_set_clr"))
    # An optimised probe would come off at some later time.
    bare.run("echo 0 >/proc/sys/debug/kprobes-optimization")
    probe = f"{TRACING}; echo p:held set_memory_x+{site - function} >kprobe_events"
    enable = f"{probe}; echo 1 >events/kprobes/enable"
    remove = f"{TRACING}; echo 0 >events/kprobes/enable; echo >kprobe_events"

    bare.run(enable)
    refusal = bare.attempt("kofferdam-ctl apply")
    assert (refusal.status, "a kprobe" in refusal.stderr) == (1, True)
    assert "kofferdam" not in bare.run("cat /proc/modules")
    assert observe(bare).pks_enabled == [False, False]
    bare.run(remove)

    start(bare, "vendor_fault")
    bare.run(enable)
    assert bare.attempt("kofferdam-ctl status").status == 1
    assert "a kprobe" in bare.attempt("kofferdam-ctl revert").stderr
    bare.run(f"{remove}; echo 1 >/proc/sys/debug/kprobes-optimization")
    assert_enforcing(bare)


def test_apply_again_changes_nothing(bare):
    start(bare)
    before = observe(bare)
    bare.run("kofferdam-ctl apply")
    assert observe(bare).code == before.code
    assert bare.attempt("rmmod kofferdam").status != 0


@pytest.mark.boots
def test_the_kpatch_utility_manages_the_runtime_patch(bare, kernel):
    start(bare, "loop", "vfat", "vendor_fault")
    assert "kofferdam_kpatch [enabled]" in bare.run("kpatch list")
    with new_events(bare) as found:
        bare.run("kpatch unload kofferdam_kpatch")
    assert [event["kind"] for event in found] == ["notice"]
    assert "removed" in found[0]["message"]
    assert "kofferdam_kpatch" not in bare.run("kpatch list; cat /proc/modules")
    assert (status(bare)["mode"], status(bare)["kpatch"]) == ("enforce", "absent")

    steps = status(bare)["counters"]["single_steps"]
    with no_events(bare):
        use_static_keys_and_calls(bare)
        use_kprobes(bare)
        use_bpf(bare, kernel)
        bare.run("modprobe veth; rmmod veth")
    assert status(bare)["counters"]["single_steps"] > steps
    assert_enforcing(bare)

    with no_events(bare):
        bare.run("kpatch load /bundle/kofferdam_kpatch.ko")
    assert "kofferdam_kpatch [enabled]" in bare.run("kpatch list")
    assert status(bare)["kpatch"] == "enabled"


def test_the_runtime_patch_replaces_no_other_livepatch(bare):
    bare.run(f"insmod vendor_patch.ko; {SETTLE}")
    assert "vendor_patch" in bare.run("kofferdam-ctl check")
    start(bare, "vendor_fault")
    assert_enforcing(bare)
    assert bare.run("cat /proc/version") == "patched by the vendor"
    bare.run("kofferdam-ctl revert")
    assert bare.run("cat /proc/version") == "patched by the vendor"
    bare.run(REMOVE_PATCH)


def test_a_livepatch_on_an_isolated_module_works(bare):
    start(bare, "vendor_fault")
    with no_events(bare):
        bare.run(f"insmod vendor_patch.ko; {SETTLE}")
        assert commit(bare, "warn", 0).stdout == "survived\n"
    assert_enforcing(bare)
    bare.run(REMOVE_PATCH)


@pytest.mark.parametrize("order", ["insmod clears_buffers.ko; {}", "{}; insmod clears_buffers.ko"])
def test_verw_in_a_module_does_not_fault(bare, order):
    clear = "cat /sys/module/clears_buffers/parameters/now"
    bare.run(order.format("kofferdam-ctl apply"))
    with no_events(bare):
        assert bare.run(clear) == "cleared"
    assert bare.run(f"kofferdam-ctl revert >/dev/null; {clear}; rmmod clears_buffers") == "cleared"


@pytest.mark.boots
def test_a_cumulative_patch_leaves_protection_whole(bare):
    start(bare, "vendor_fault")
    with new_events(bare) as found:
        bare.run(f"insmod vendor_patch.ko replace=1; {SETTLE}")
        bare.run("while [ -e /sys/kernel/livepatch/kofferdam_kpatch ]; do sleep 0.1; done")
    assert ["replaced" in event["message"] for event in found] == [True]
    assert bare.run("cat /proc/version") == "patched by the vendor"
    assert status(bare)["kpatch"] == "replaced"
    with no_events(bare):
        use_static_keys_and_calls(bare)
        bare.run("rmmod kofferdam_kpatch")
    assert_enforcing(bare)

    bare.run("kofferdam-ctl apply")
    assert status(bare)["kpatch"] == "enabled"
    assert bare.run("cat /proc/version") == "patched by the vendor"
    bare.run(REMOVE_PATCH)


def test_keys_come_off_for_a_livepatch_that_bypasses_a_hook(bare):
    start(bare, "vendor_fault")
    with new_events(bare) as found:
        bare.run("insmod vendor_bypass.ko")
    assert ["keys are off" in event["message"] for event in found] == [True]
    result = bare.attempt("kofferdam-ctl status --json")
    assert (result.status, document(result.stdout, "status")["gates_only"]) == (1, True)
    assert not any(mapping.key for mapping in observe(bare).mappings)
    refusal = bare.attempt("kofferdam-ctl apply")
    assert refusal.status == 1
    assert "vendor_bypass calls syscore_resume" in refusal.stderr
    bare.run("rmmod vendor_bypass; kofferdam-ctl apply")
    assert_enforcing(bare)


def test_a_module_whose_init_fails_is_reported_and_can_be_loaded_again(bare):
    start(bare)
    result = bare.attempt(f"kofferdam-ctl load bystander init_error={-errno.EEXIST}")
    assert (result.status, "bystander did not load" in result.stderr) == (1, True)
    assert not status(bare)["compartments"]["bystander"]["modules"]["bystander"]["loaded"]
    bare.run("kofferdam-ctl load bystander")
    assert_keys_in_force(bare)


def test_events_can_be_followed(bare):
    start(bare, "vendor_fault")
    bare.run("kofferdam-ctl events --follow >/tmp/followed 2>&1 & sleep 0.5")
    commit(bare, "write", bare.symbol(CORE_VARIABLE))
    assert CORE_VARIABLE in bare.run("sleep 2; killall kofferdam-ctl; cat /tmp/followed")
