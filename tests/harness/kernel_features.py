"""Uses of the kernel's own code-reading features, which must work with and without the kpatch."""

from kofferdam.kallsyms.btf import Kind
from kofferdam.sgt.keys import Key
from kofferdam.validation.witness.memory import observe_settled
from tests.harness.setups.vendor_fault import fault_command

TRACING = "cd /sys/kernel/tracing; echo >trace"
USE_FAT = "/workloads/files >/dev/null"


def assert_keys_in_force(guest):
    snapshot = observe_settled(guest, Key.CODE)
    assert snapshot.pks_enabled == [True, True]
    code = snapshot.code_mappings()
    assert [mapping for mapping in code if mapping.key != Key.CODE] == []
    assert {m for m in snapshot.mappings if m.key == Key.CODE} == set(code)
    return snapshot


def use_static_keys_and_calls(guest):
    guest.run(
        "echo 1 >/proc/sys/kernel/sched_schedstats; echo 0 >/proc/sys/kernel/sched_schedstats"
    )
    event = "events/sched/sched_switch/enable"
    trace = guest.run(f"{TRACING}; echo 1 >{event}; sleep 0.1; echo 0 >{event}; head -30 trace")
    assert "sched_switch" in trace


def use_ftrace(guest, tracer):
    """The tracer stays on. The monitor calls the last two functions while it handles a fault."""
    functions = "'fat_write_*' 'fault_*' vfs_write lookup_address arch_stack_walk"
    start = f'{TRACING}; for f in {functions}; do echo "$f" >>set_ftrace_filter || true; done'
    guest.run(f"{start}; echo {tracer} >current_tracer; {USE_FAT}")
    assert int(guest.run("grep -m5 -c fat_ /sys/kernel/tracing/trace")) == 5


def stop_ftrace(guest):
    guest.run(f"{TRACING}; echo nop >current_tracer; echo >set_ftrace_filter")


def use_kprobes(guest):
    # Which offsets start an instruction depends on the build; the kernel knows.
    inside = 'echo "p:inside vfs_write+$at" >>kprobe_events && break'
    guest.run(f"{TRACING}; for at in $(seq 10 24); do {inside}; done")
    for probe in ("p:entry vfs_write", "r:back vfs_write", "p:mod fat:fat_write_end"):
        guest.run(f"{TRACING}; echo '{probe}' >>kprobe_events")
    guest.run(f"{TRACING}; echo 1 >events/kprobes/enable; {USE_FAT}; echo 0 >events/kprobes/enable")
    hits = guest.run("cd /sys/kernel/tracing; cat kprobe_profile; echo >kprobe_events")
    counts = {line.split()[0]: int(line.split()[1]) for line in hits.splitlines()}
    assert counts.keys() == {"entry", "back", "inside", "mod"}
    assert all(counts.values())


def use_bpf(guest, kernel):
    assert guest.run("probe filter") == "returned 0x5eed, compiled"
    name = next(n for n in ("__x64_sys_getppid", "__do_sys_getppid") if kernel.btf.prototypes(n))
    (function,) = kernel.btf._named[Kind.FUNC, name]
    assert guest.run(f"probe fentry {function}") == "3 calls"


def use_perf(guest):
    """Sample vendor_fault while it spins. It ends with a write to its own data."""
    spin = fault_command("spin_then_write", guest.symbol("result", "vendor_fault"), 500)
    assert int(guest.run(f"taskset 1 probe perf '{spin} >/dev/null'").split()[0]) > 5
