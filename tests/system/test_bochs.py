"""A short form of the work and fault tests, on a CPU that enforces IBT."""

import pytest

from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.guests.bochs import boot_bochs
from kofferdam.validation.guests.machine import Mode
from tests.harness.bundles import add_refusing, refusing
from tests.harness.cli import document, kofferdam
from tests.harness.faults import KILLED, fault_line
from tests.harness.guests import add_fixtures, attach_symbols, loaded, slide_of
from tests.harness.kernel_features import TRACING, use_bpf, use_kprobes, use_static_keys_and_calls
from tests.harness.repository import PROGRAMS, REPOSITORY
from tests.harness.sequences import assert_only_allowed_sequences
from tests.harness.setups import views, virtual_keys
from tests.harness.setups.incident import DENY_LOADING, block, check, policy
from tests.harness.setups.privileged import (
    FAULTS,
    LEGITIMATE,
    RESULTS,
    assert_instruction_lands,
    assert_left_out,
    assert_legitimate_writes_land,
    hidden_results,
)
from tests.harness.setups.seals import OUTSIDE, POLICY, attempt, bundle_for
from tests.harness.setups.strict import StrictDriver, make_machine
from tests.harness.setups.vendor_fault import (
    BALANCE,
    CORE_FILE,
    CORE_VARIABLE,
    assert_lands,
    assert_stopped,
    bystander_entry,
    commit,
    fault_result,
)
from tests.harness.status import no_events, status

pytestmark = pytest.mark.bochs

WORKLOADS = ("files", "dummy")


def targets(guest):
    core, other = guest.symbol(CORE_VARIABLE), guest.symbol("balance", "bystander")
    yield from ((fault, core, CORE_FILE) for fault in ("write", "memcpy", "indirect_memcpy"))
    yield "write", other, BALANCE
    yield "call", guest.symbol("bystander_reset", "bystander"), BALANCE


@pytest.fixture(scope="module")
def machine(newest, machine_for):
    return machine_for(newest)


@pytest.fixture(scope="module")
def rules(newest, tmp_path_factory):
    """A bundle for attaching, with a hook of each kind."""
    folder = tmp_path_factory.mktemp("rules")
    (folder / "policy").write_text(
        policy(
            block("version_proc_show"),
            check("vfat_mkdir", '"return"', "allow = [0]", '"-EMLINK"'),
            check("kstrtoint", '"base"', "allow = [[0, 16]]"),
            compartments={"storage": ["fat", "vfat"], "vendor_fault": ["vendor_fault"]},
            vendor_fault=DENY_LOADING,
        )
    )
    fixture = str(newest.fixture("vendor_fault"))
    make_bundle(newest.given, [fixture], folder / "policy", folder / "bundle")
    return folder / "bundle"


@pytest.fixture(scope="module")
def sealed(newest, tmp_path_factory):
    return bundle_for(newest, tmp_path_factory.mktemp("sealed") / "bundle", POLICY, True)


@pytest.fixture(scope="module")
def strict_machine(newest, tmp_path_factory):
    return make_machine(newest, tmp_path_factory.mktemp("strict"))


@pytest.fixture(scope="module")
def booted(newest, machine, rules, sealed, strict_machine):
    """One guest, since a boot takes minutes: first stock, to see what stock does; then guarded."""
    root = machine.root(only=["nls_cp437", "nls_ascii"])
    root.compile(PROGRAMS / "probe.c")
    add_fixtures(root, newest, "reads_tables", OUTSIDE)
    root.compile(PROGRAMS / "identity.c")
    add_refusing(root, machine)
    root.copy(sealed, "sealed")
    root.copy(rules, "rules")
    root.copy(strict_machine.bundle.folder, "strict")
    with boot_bochs(machine.kernel, root) as guest:
        attach_symbols(guest, machine)
        machine.start(guest, Mode.STOCK, timeout=900)
        expected = {name: guest.run(f"/workloads/{name}", timeout=900) for name in WORKLOADS}
        expected["touch"] = guest.run(f"probe touch {guest.symbol('vfs_read')}")
        for fault, address, shown_in in targets(guest):
            assert_lands(guest, fault, address, shown_in)
        commit(guest, "read", guest.symbol("vfs_read"))
        assert fault_result(guest) != 0
        guest.run(f"rmmod {' '.join(reversed(machine.bundle.isolated))}")
        machine.start(guest, Mode.ENFORCE, timeout=900)
        yield guest, expected


@pytest.fixture
def guest(booted):
    return booted[0]


def test_the_cpu_enforces_ibt(guest):
    assert {"ibt", "pcid"} <= set(guest.run("grep -m1 ^flags /proc/cpuinfo").split())
    assert "CET detected: Indirect Branch Tracking enabled" in guest.run("dmesg")


@pytest.mark.parametrize("workload", WORKLOADS)
def test_work_gives_the_stock_result(guest, booted, workload):
    with no_events(guest):
        assert guest.run(f"/workloads/{workload}", timeout=900) == booted[1][workload]


def test_faults_are_stopped(guest):
    for fault, address, shown_in in targets(guest):
        assert_stopped(guest, fault, address, shown_in)
    assert_stopped(guest, "write", guest.symbol("kofferdam_sgt", "kofferdam"), CORE_FILE)
    with refusing(guest):
        assert_stopped(guest, "read", guest.symbol("vfs_read"), CORE_FILE)
    assert commit(guest, "read", guest.symbol("vfs_read")).status == 0
    assert fault_result(guest) != 0
    assert commit(guest, "call", bystander_entry(guest)).status == 0
    assert fault_result(guest) == 123456789


def test_user_code_that_touches_the_kernel_sees_what_it_would_on_stock(guest, booted):
    with no_events(guest):
        assert guest.run(f"probe touch {guest.symbol('vfs_read')}") == booted[1]["touch"]


def test_the_kernel_can_patch_itself(guest, machine):
    with no_events(guest):
        use_static_keys_and_calls(guest)
        use_kprobes(guest)
        use_bpf(guest, load_kernel(machine.kernel))


def test_sequences_with_the_alternatives_of_a_real_cpu(guest, machine):
    kernel, listed = machine.image.kernel, status(guest)["sequences"]["listed"]
    assert_only_allowed_sequences(listed, kernel, slide_of(guest, kernel))
    with no_events(guest):
        assert hidden_results(guest) == RESULTS
        # Bochs ignores a write to an MSR that it does not know.
        assert_legitimate_writes_land(guest, [f for f in LEGITIMATE if not f.startswith("bad_msr")])
    with loaded(guest, "reads_tables"):
        for target, faults in FAULTS.items():
            assert_left_out(guest, faults[0], target)
        assert_instruction_lands(guest, "sidt")


def test_reload_hotplug_and_a_second_apply(guest):
    online = "/sys/devices/system/cpu/cpu1/online"
    with no_events(guest):
        guest.run(
            "rmmod vendor_fault vfat; kofferdam-ctl load vfat; kofferdam-ctl load vendor_fault"
        )
        guest.run(f"echo 0 >{online}; echo 1 >{online}")
        guest.run("kofferdam-ctl revert; kofferdam-ctl apply", timeout=900)
    assert_stopped(guest, "write", guest.symbol(CORE_VARIABLE), CORE_FILE)


def test_sealed_credentials_and_tables(guest, machine):
    guest.run(f"rmmod {' '.join(reversed(machine.bundle.isolated))}")
    guest.run("kofferdam-ctl revert; /sealed/kofferdam-ctl apply", timeout=900)
    with loaded(guest, OUTSIDE):
        with no_events(guest):
            guest.run("identity ids; identity keys; identity spaces", timeout=900)
            guest.run(f"{fault_line(OUTSIDE, 'count', 0, 1)}; sleep 1", timeout=900)
            assert attempt(guest, OUTSIDE, "count", 0, 1) == (True, 0)
        for fault, address in (("cred", 8), ("commit_copy", 0), ("table", 0), ("load_root", 0)):
            assert attempt(guest, OUTSIDE, fault, address) == (False, KILLED)
        assert attempt(guest, OUTSIDE, "swap")[1] == KILLED
    guest.run("kofferdam-ctl revert", timeout=900)
    machine.start(guest, Mode.ENFORCE, timeout=900)


def test_strict_gates(guest, machine, strict_machine):
    guest.run(f"rmmod {' '.join(reversed(machine.bundle.isolated))}")
    guest.run("kofferdam-ctl revert; /strict/kofferdam-ctl apply", timeout=900)
    guest.run("/strict/kofferdam-ctl load vendor_strict", timeout=900)
    strict = StrictDriver(guest, strict_machine)
    with no_events(guest):
        strict.assert_crossings_work()
        assert strict("spin", 100) == 1
    assert strict.heap_write("fill", strict.bystander, 64) == (KILLED, False)
    assert strict.core_write(strict.address("private")) == (KILLED, False)
    assert strict.stack_write("overflow", 1024) == (KILLED, False)
    assert strict.stopped("recurse", 5000)["target"] == "stack:guard page"
    guest.run("rmmod vendor_strict; kofferdam-ctl revert", timeout=900)
    machine.start(guest, Mode.ENFORCE, timeout=900)


def test_attaching_and_rules(guest, booted, machine):
    guest.run(f"rmmod {' '.join(reversed(machine.bundle.isolated))}")
    guest.run("kofferdam-ctl revert; modprobe -a loop vfat", timeout=900)
    guest.run("/rules/kofferdam-ctl apply; modprobe vendor_fault", timeout=900)
    shared = "echo version_proc_show 'vfat_*' >set_ftrace_filter; echo function >current_tracer"
    for tracing in ("true", shared):
        guest.run(f"{TRACING}; {tracing}", timeout=900)
        with no_events(guest):
            assert guest.run("/workloads/files", timeout=900) == booted[1]["files"]
            # This goes through kstrtoint, which has no ftrace site.
            guest.run("echo 1 >/sys/module/kernel/parameters/panic_on_warn")
        assert "not permitted" in guest.attempt("cat /proc/version").stderr
        assert_stopped(guest, "indirect_memcpy", guest.symbol(CORE_VARIABLE), CORE_FILE)
        assert commit(guest, "load", 0).status == KILLED
    guest.run("kofferdam-ctl revert", timeout=900)
    assert_lands(guest, "write", guest.symbol(CORE_VARIABLE), CORE_FILE)


def test_software_checks(guest, booted, machine):
    """The modules of the test before are attached, and the others are rewritten."""
    guest.run("kofferdam-ctl revert; kofferdam-ctl apply --software", timeout=900)
    guest.run("kofferdam-ctl load dummy; kofferdam-ctl load bystander", timeout=900)
    guest.run("modprobe -a loop vfat nf_tables vendor_fault", timeout=900)
    with no_events(guest):
        for name in WORKLOADS:
            assert guest.run(f"/workloads/{name}", timeout=900) == booted[1][name]
        assert commit(guest, "call", bystander_entry(guest)).status == 0
    for fault, address, shown_in in targets(guest):
        assert_stopped(guest, fault, address, shown_in)


def test_validate_can_use_bochs(newest, tmp_path):
    make_bundle(newest.given, ["dummy"], None, tmp_path / "bundle")
    result = kofferdam("validate", tmp_path / "bundle", "--bochs", "--json")
    found = document(result.stdout, "validate")
    verdicts = {(check["group"], check["name"]): check["verdict"] for check in found["checks"]}
    assert (result.returncode, found["emulator"]) == (0, "bochs"), result.stdout
    assert verdicts["workload", "dummy"] == verdicts["faults", "dummy"] == "passed"


def test_keys_change_hands_under_pcids(newest, tmp_path):
    machine = virtual_keys.make_machine(newest, tmp_path / "bundle")
    with boot_bochs(machine.kernel, machine.root(())) as guest:
        attach_symbols(guest, machine)
        assert " pcid " in guest.run("grep -m1 ^flags /proc/cpuinfo")
        machine.start(guest, Mode.ENFORCE, 900)
        virtual_keys.assert_one_key_keeps_two_apart(guest)
        virtual_keys.assert_no_write_is_lost(guest, count=100, rounds=4)


def test_views_and_built_in_code(newest, tmp_path):
    text = (REPOSITORY / "fixtures/policies/ipv6.toml").read_text()
    text += f'[program.root]\nuser = 0\ncgroup = "/box"\nmodules = ["{views.FIXTURE}"]\n'
    machine = views.make_machine(newest, tmp_path / "bundle", text)
    with boot_bochs(machine.kernel, machine.root([views.FIXTURE])) as guest:
        guest.run(f"insmod $(find /lib/modules -name {views.FIXTURE}.ko)")
        guest.run("mkdir /cgroup; mount -t cgroup2 none /cgroup; mkdir /cgroup/box")
        machine.start(guest, Mode.ENFORCE, 1800)

        def confined(line):
            return guest.attempt(f"sh -c 'echo $$ >/cgroup/box/cgroup.procs; {line}'", 900).status

        with no_events(guest):
            assert confined("ip link set lo up && ping6 -c 1 ::1") == 0
        for fault in ("commit", "skip"):
            assert confined(f"read x <{views.FILES}/{fault}") == KILLED
        assert views.landed(guest) == 0
