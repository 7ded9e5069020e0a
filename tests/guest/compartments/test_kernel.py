"""The keys are where they should be, and the kernel's own uses of its code keep working."""

import time
from functools import partial

import pytest

from kofferdam.sgt.keys import Key
from kofferdam.validation.guests.machine import Mode
from kofferdam.validation.witness.memory import KERNEL_IMAGE, observe
from tests.harness.guests import boot_standard
from tests.harness.kernel_features import (
    TRACING,
    USE_FAT,
    assert_keys_in_force,
    stop_ftrace,
    use_bpf,
    use_ftrace,
    use_kprobes,
    use_static_keys_and_calls,
)
from tests.harness.setups.vendor_fault import CORE_FILE, CORE_VARIABLE, assert_stopped, commit
from tests.harness.status import no_events, status

pytestmark = pytest.mark.guest


def test_the_witness_sees_no_keys_on_stock(plain):
    snapshot = observe(plain)
    assert snapshot.pks_enabled == [False, False]
    assert {mapping.key for mapping in snapshot.mappings} == {0}


def test_the_witness_confirms_every_mapping_of_code(guarded, kernel):
    guarded.run("probe filter; modprobe veth")
    snapshot = assert_keys_in_force(guarded)
    code = snapshot.code_mappings()
    assert sum(m.size for m in code if m.executable and m.virtual in KERNEL_IMAGE) >= len(
        kernel.text
    )
    assert sum(m.size for m in code if not m.executable) >= len(kernel.text)
    for symbol in (("fat_write_end", "fat"), ("veth_xmit", "veth"), ("kd_switch", "kofferdam")):
        assert snapshot.mapping_at(guarded.symbol(*symbol)) in code


def test_the_witness_confirms_the_keys_on_data(guarded):
    guarded.run("modprobe veth")
    compartments = status(guarded)["compartments"]
    snapshot = observe(guarded)
    for symbol, key in (
        ((CORE_VARIABLE,), Key.CORE),
        (("veth_link_ops", "veth"), Key.CORE),
        (("init_stack",), Key.SHARED),
        (("kofferdam_sgt", "kofferdam"), Key.MONITOR),
        (("kd_enforcing", "kofferdam"), Key.MONITOR),
        (("balance", "bystander"), compartments["bystander"]["key"]),
        (("vfat_fs_type", "vfat"), compartments["fat"]["key"]),
    ):
        mappings = snapshot.aliases([snapshot.mapping_at(guarded.symbol(*symbol))])
        assert len(mappings) >= 2
        assert {mapping.key for mapping in mappings} == {key}, symbol


def test_freed_module_pages_lose_their_keys(guarded):
    key = status(guarded)["compartments"]["dummy"]["key"]
    assert key in {mapping.key for mapping in observe(guarded).mappings}
    guarded.run("rmmod dummy")
    try:
        assert key not in {mapping.key for mapping in assert_keys_in_force(guarded).mappings}
    finally:
        guarded.run("kofferdam-ctl load dummy")


def test_static_keys_and_static_calls(guarded):
    with no_events(guarded):
        use_static_keys_and_calls(guarded)


def test_kprobes(guarded):
    with no_events(guarded):
        use_kprobes(guarded)
        assert_keys_in_force(guarded)


def test_bpf(guarded, kernel):
    with no_events(guarded):
        use_bpf(guarded, kernel)


@pytest.mark.parametrize("tracer", ["function", "function_graph"])
def test_ftrace(guarded, tracer):
    with no_events(guarded):
        use_ftrace(guarded, tracer)
        assert_keys_in_force(guarded)
        assert "tramp: " in guarded.run("cat /sys/kernel/tracing/enabled_functions | tail -50")
    try:
        assert_stopped(guarded, "memcpy", guarded.symbol(CORE_VARIABLE), CORE_FILE)
    finally:
        stop_ftrace(guarded)


def test_tracing_every_function(guarded):
    with no_events(guarded):
        trace = guarded.run(
            f"{TRACING}; echo function >current_tracer; cat /sys/class/net/dummy0/address;"
            "echo 0 >tracing_on; head -40 trace; echo nop >current_tracer; echo 1 >tracing_on"
        )
    assert trace.count("<-") > 10


def test_warnings_and_oopses_print_whole_traces(preemptible):
    """After an oops the module can never be unloaded, on stock or here; hence this guest."""
    guest = preemptible
    relax = "echo {0} >/proc/sys/kernel/panic_on_warn; echo {0} >/proc/sys/kernel/panic_on_oops"
    guest.run(f"{relax.format(0)}; dmesg -c >/dev/null")
    with no_events(guest):
        assert commit(guest, "warn", 0).stdout == "survived\n"
        warning = guest.run("dmesg -c")
        assert commit(guest, "oops", 0).stdout == ""
        oops = guest.run(f"dmesg -c; {relax.format(1)}")
    assert "vendor_fault was asked to warn" in warning
    assert "kernel BUG at" in oops
    for dump in (warning, oops):
        assert "<0f> 0b" in dump
        reliable = [line for line in dump.splitlines() if " ? " not in line]
        for frame in ("request+", "__kofferdam_entry_request+", "vfs_write+", "do_syscall_64+"):
            assert any(frame in line for line in reliable), frame
    assert_stopped(guest, "write", guest.symbol(CORE_VARIABLE), CORE_FILE)


def assert_enforced_on_each_cpu(guest):
    assert_keys_in_force(guest)
    address = guest.symbol(CORE_VARIABLE)
    agent = guest.run("pidof agent")
    for mask in (1, 2):
        guest.run(f"taskset -p {mask} {agent}")
        assert_stopped(guest, "write", address, CORE_FILE)
    guest.run(f"taskset -p 3 {agent}")


def test_cpu_hotplug(guarded):
    online = "/sys/devices/system/cpu/cpu1/online"
    with no_events(guarded):
        guarded.run(f"for round in 1 2 3; do echo 0 >{online}; echo 1 >{online}; done")
    assert_enforced_on_each_cpu(guarded)


@pytest.mark.boots
def test_suspend_to_ram(guarded):
    with no_events(guarded):
        guarded.start("echo deep >/sys/power/mem_sleep && echo mem >/sys/power/state")
        deadline = time.monotonic() + 60
        while guarded.qmp("query-status")["status"] != "suspended":
            assert time.monotonic() < deadline
            time.sleep(0.1)
        guarded.qmp("system_wakeup")
        assert guarded.finish().status == 0
        assert guarded.run("/workloads/network").startswith("download intact")
    assert_enforced_on_each_cpu(guarded)


@pytest.mark.boots
def test_verw_on_the_way_to_user_mode(stock, machine, file_guests):
    """Intel's CPUs clear their buffers there, with an operand that lies in the kernel's text."""
    cpu = "max,vendor=GenuineIntel,family=6,model=85"
    options = "pti=off spectre_v2=retpoline retbleed=off"
    boot = partial(boot_standard, stock, machine, Mode.ENFORCE, cpu=cpu, options=options)
    guest = file_guests.get("intel", boot)
    file_guests.retire(guest)
    assert "lear CPU buffers" in guest.run("cat /sys/devices/system/cpu/vulnerabilities/mds")
    with no_events(guest):
        guest.qmp("inject-nmi")
        guest.run(USE_FAT)
    assert_stopped(guest, "write", guest.symbol(CORE_VARIABLE), CORE_FILE)
    guest.run("kofferdam-ctl revert")
    assert guest.run("echo alive") == "alive"
