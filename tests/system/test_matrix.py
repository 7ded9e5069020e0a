"""The whole job on each kernel, under each boot option. CI takes the oldest and the newest."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest

from kofferdam.inputs.tree import ModuleTree
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.sgt.keys import Key
from kofferdam.validation.guests.guest import Guest, GuestDied
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.guests.stock import StockKernel, kernel_list
from kofferdam.validation.validate import faults
from kofferdam.validation.validate.checks import Verdict
from kofferdam.validation.validate.fault_checks import fault_checks, gate_calls_for
from kofferdam.validation.validate.targets import Addresses, Target, core_variable
from kofferdam.validation.validate.witness_checks import witness_checks
from kofferdam.validation.witness.memory import CR4_LA57, observe
from kofferdam.validation.workloads.catalog import WORKLOADS
from tests.harness import lean
from tests.harness.cli import kofferdam
from tests.harness.kernel_features import (
    stop_ftrace,
    use_bpf,
    use_ftrace,
    use_kprobes,
    use_static_keys_and_calls,
)
from tests.harness.repository import PROGRAMS
from tests.harness.status import events, no_events, status
from tests.harness.systems.matrix_table import BOOTS, LEAN, NO_HOTPLUG, NOT_OFFERED, PASSES, REFUSED

pytestmark = [pytest.mark.guest, pytest.mark.matrix]

KERNELS = kernel_list("matrix")
ISOLATED = ("fat", "vfat", "loop", "nf_tables", "virtio_net", "dummy")
NEEDED = (
    *("nls_cp437", "nls_ascii", "nls_iso8859_1", "nls_utf8"),
    *("virtio_pci", "nft_counter", "crc32c_generic", "veth"),
)
SMOKE = [workload for workload in WORKLOADS if workload.name in ("files", "network", "dummy")]
POLICY = """format = 1
[[block]]
function = "vfs_symlink"
returns = "-EROFS"
"""
LINK = "ln -s a /tmp/link && rm /tmp/link"
HOTPLUG = "cd /sys/devices/system/cpu/cpu1; echo 0 >online; echo 1 >online"
TRACE = "cd /sys/kernel/tracing; echo vfs_read >set_ftrace_filter; echo function >current_tracer"
# Each time that the link comes up, the driver runs whatever softirqs are pending.
FLAP = "for i in $(seq 30); do ip link set eth0 up; ip link set eth0 down; done"
SECONDS = 600
STUFFING = "retbleed=stuff"
# For each option: a symbol of the kernels that offer it, and a test of whether a guest uses it.
OPTIONS = {
    "five levels": ("pgdir_shift", lambda guest: observe(guest).cr4[0] & CR4_LA57),
    "four levels": ("_stext", lambda guest: not observe(guest).cr4[0] & CR4_LA57),
    "preempt=full": (
        "preempt_dynamic_mode",
        lambda guest: "(full)" in guest.read("/sys/kernel/debug/sched/preempt"),
    ),
    "pti=on": ("pti_init", lambda guest: " pti " in guest.read("/proc/cpuinfo")),
    STUFFING: (
        "thunks_initialized",
        lambda guest: "Stuffing" in guest.read("/sys/devices/system/cpu/vulnerabilities/retbleed"),
    ),
}


class Subject(NamedTuple):
    name: str
    machine: Machine
    kernel: Kernel
    stock: Guest
    # What each workload prints on stock.
    results: dict[str, str]


def each_kernel():
    for name in (*KERNELS, LEAN):
        marks = [pytest.mark.wide] * (name not in (KERNELS[0], KERNELS[-1]))
        yield pytest.param(name, marks=[pytest.mark.xdist_group(f"matrix-{name}"), *marks])


def each_boot():
    for boot in BOOTS:
        yield pytest.param(boot, marks=[pytest.mark.wide] * (boot != BOOTS[0]), id=boot.name)


@contextmanager
def booted(machine, kernel, **settings):
    root = machine.root([name for name in NEEDED if name in machine.tree.paths])
    root.compile(PROGRAMS / "probe.c")
    faults.provide(root, kernel)
    # Without ACPI a kernel finds no second CPU, and the witness would expect keys on that too.
    extra = () if kernel.addresses("acpi_boot_init") else ("-smp", "1")
    with boot_qemu(machine.kernel, root, extra=extra, timeout=SECONDS, **settings) as guest:
        yield guest


@pytest.fixture(scope="module")
def subject(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("matrix")
    (folder / "policy.toml").write_text(POLICY)
    stock = lean.lean_kernel() if request.param == LEAN else StockKernel.fetch(request.param)
    extra = ()
    if request.param == LEAN:
        extra = (
            "--btf",
            stock.root / lean.DEBUG_VMLINUX,
            "--system-map",
            stock.root / lean.SYSTEM_MAP,
        )
    isolate = ",".join(name for name in ISOLATED if name in ModuleTree.scan(stock.modules).paths)
    made = kofferdam(
        *("retrofit", "--from", stock.root, *extra, "--isolate", isolate),
        *("--policy", folder / "policy.toml", "-o", folder / "bundle"),
    )
    assert made.returncode == 0, made.stderr
    machine = Machine.of(folder / "bundle")
    kernel = machine.image.kernel
    with booted(machine, kernel) as guest:
        machine.start(guest, Mode.STOCK)
        commands = [workload.command for workload in SMOKE if not workload.needs.lacking(machine)]
        results = {command: guest.run(command, SECONDS) for command in commands}
        guest.run(LINK)
        yield Subject(request.param, machine, kernel, guest, results)


def work(subject, guest):
    with no_events(guest):
        for command, result in subject.results.items():
            assert guest.run(command, SECONDS) == result
    assert "Read-only" in guest.attempt(LINK).stderr


def kills_stock(subject, boot, command):
    with booted(subject.machine, subject.kernel, cpu=boot.cpu, options=boot.options) as guest:
        try:
            guest.run(command)
        except GuestDied:
            return True
    return False


def use_the_kernel(subject, guest, with_hotplug):
    """Use each feature that reads or changes code, or starts a CPU."""
    has = subject.kernel.addresses
    with no_events(guest):
        use_kprobes(guest)
        use_ftrace(guest, "function")
        stop_ftrace(guest)
        if has("sched_schedstats"):
            use_static_keys_and_calls(guest)
        if has("bpf_int_jit_compile"):
            use_bpf(guest, subject.kernel)
        if with_hotplug and guest.run("nproc") != "1":
            guest.run(HOTPLUG)
        if "virtio_net" in subject.machine.bundle.isolated:
            guest.run(FLAP, SECONDS)
        if "veth" in subject.machine.tree.paths:
            guest.run("modprobe veth; ip link add type veth; rmmod veth")


def commit_faults(subject, guest):
    bundle, state = subject.machine.bundle, status(guest)
    stock, retrofit = (
        Addresses(g, subject.kernel, bundle, SECONDS) for g in (subject.stock, guest)
    )
    table, first = bundle.table, bundle.table["compartments"][0]
    checks = [
        *witness_checks(guest, retrofit, state),
        *fault_checks(stock, retrofit, table, state["compartments"], [first["name"]]),
    ]
    # A fault in an interrupt must not kill the task that was interrupted.
    target = Target(faults.Kind.WRITE_IN_INTERRUPT, core_variable(subject.kernel))
    doors = faults.GateCalls(), gate_calls_for(retrofit, table, first)
    for places, door in zip((stock, retrofit), doors, strict=True):
        outcome = faults.inject(places.guest, door, target.kind, places.of(target), SECONDS)
        assert (outcome.landed, outcome.killed) == (places is stock, False)
    assert events(guest)[-1]["action"] == "blocked"
    subject.stock.pause()
    assert [check for check in checks if check.verdict is not Verdict.PASSED] == []
    return state


@pytest.fixture
def refused(subject, boot):
    """The option that the kernel's own ftrace does not survive, if there is one."""
    subject.stock.pause()
    is_unfit = subject.machine.bundle.manifest["kernel"]["tracing_breaks_stuffing"]
    if not (is_unfit and STUFFING in boot.shows):
        return ""
    assert kills_stock(subject, boot, TRACE)
    with booted(subject.machine, subject.kernel, cpu=boot.cpu, options=boot.options) as guest:
        result = guest.attempt("kofferdam-ctl apply")
        assert (result.status, STUFFING in result.stderr) == (3, True)
        assert guest.attempt("insmod /bundle/kofferdam.ko").status != 0
        assert STUFFING in guest.run("dmesg | grep kofferdam:")
    return STUFFING


@pytest.fixture
def guest(subject, boot, refused):
    options = boot.options.replace(refused, "")
    with booted(subject.machine, subject.kernel, cpu=boot.cpu, options=options) as guest:
        yield guest


@pytest.mark.parametrize("boot", list(each_boot()))
@pytest.mark.parametrize("subject", list(each_kernel()), indirect=True)
def test_the_whole_job(subject, boot, refused, guest, record_property):
    machine, offered = subject.machine, {}
    record_property("release", machine.bundle.release)
    for option in set(boot.shows) - {refused}:
        symbol, is_in_use = OPTIONS[option]
        offered[option] = bool(subject.kernel.addresses(symbol))
        assert not offered[option] or is_in_use(guest), option

    machine.start(guest, Mode.ENFORCE, SECONDS)
    work(subject, guest)
    # Some kernels count a starting CPU's first call in its per-CPU data, before it has any.
    with_hotplug = not (offered.get(STUFFING) and kills_stock(subject, boot, HOTPLUG))
    use_the_kernel(subject, guest, with_hotplug)
    state = commit_faults(subject, guest)
    assert (state["kpatch"] == "enabled") == bool(subject.kernel.addresses("klp_enable_patch"))
    heap = state["compartments"]["fat"]["modules"]["fat"]["heap"]
    assert heap["allocated_bytes"] > 0
    assert heap["keyed_share"] > 0.9

    # Now the stock modules, as they are found running.
    guest.run("rmmod vfat fat; kofferdam-ctl revert; modprobe vfat", SECONDS)
    assert {mapping.key for mapping in observe(guest).mappings} == {Key.HEAP}
    guest.run(f"{LINK}; kofferdam-ctl apply --profile", SECONDS)
    with no_events(guest):
        assert guest.run("/workloads/files", SECONDS) == subject.results["/workloads/files"]
    assert status(guest)["compartments"]["fat"]["modules"]["vfat"]["state"] == "attached"
    guest.run(f"kofferdam-ctl revert; {LINK}", SECONDS)

    # Software checks, for the attached modules and the rewritten ones that are still loaded.
    guest.run("kofferdam-ctl apply --software", SECONDS)
    work(subject, guest)
    assert status(guest)["software"]
    guest.run(f"kofferdam-ctl revert; {LINK}; ! grep kofferdam_copy /proc/modules", SECONDS)
    guest.pause()

    # The same with no PKS, which loads the gatekeeper without keys.
    how = {"cpu": f"{boot.cpu},-pks", "options": boot.options.replace(refused, "")}
    with booted(machine, subject.kernel, **how) as other:
        machine.start(other, Mode.ENFORCE, SECONDS, attach=True)
        work(subject, other)
        use_the_kernel(subject, other, with_hotplug)
        addresses = Addresses(other, subject.kernel, machine.bundle, SECONDS)
        checks = list(witness_checks(other, addresses, status(other)))
        assert checks[0].name == "filter"
        assert [check for check in checks if check.verdict is not Verdict.PASSED] == []
        other.run("kofferdam-ctl revert; ! grep kofferdam /proc/modules", SECONDS)
    passes = PASSES if with_hotplug else NO_HOTPLUG
    cells = {option: passes if on else NOT_OFFERED for option, on in offered.items()}
    record_property("cells", cells | {refused: REFUSED})
