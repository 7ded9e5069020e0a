"""Sealed credentials do no harm: to modules that use them correctly, or to a machine under load."""

from contextlib import contextmanager

import pytest

from kofferdam.kallsyms.btf import Kind
from kofferdam.validation.guests.guest import COMMAND_SECONDS
from kofferdam.validation.guests.machine import Mode
from kofferdam.validation.guests.qemu import BIG
from tests.harness.bundles import OLDEST, add_refusing, make_bundles, refusing
from tests.harness.faults import KILLED, request_line
from tests.harness.guests import add_fixtures, boot_machine
from tests.harness.repository import PROGRAMS
from tests.harness.status import new_events, no_events, status

pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(OLDEST)]

INSIDE, OUTSIDE, GUESSER, STALLER = "cred_inside", "cred_outside", "cred_guesser", "cred_staller"
STRANGER = "4242"
TRACING = "/sys/kernel/tracing"


def use(module, name):
    """A request that also prints its result."""
    return f"{request_line(module, name)}; cat /sys/module/{module}/parameters/result"


# Each use: a line that prints the stranger's ID, and the targets of the events that it causes.
DOUBTFUL = {
    "commit": (lambda m: use(m, "commit"), ["commit_creds: a module's cred"]),
    "tail call": (lambda m: f"exec 3</proc/{m}_open; id -u", ["commit_creds: a module's cred"]),
    "restore": (lambda m: use(m, "restore"), ["commit_creds: not the task's own uncommitted cred"]),
    "groups": (lambda m: use(m, "groups"), ["commit_creds: not in a system call for that"]),
    "two tasks": (lambda m: f"(echo prepare >/proc/{m}); {use(m, 'fill')}", ["cred+"]),
    "helper": (lambda m: use(m, "helper"), ["cred+"]),
}


@pytest.fixture(scope="module")
def machine(stock, tmp_path_factory):
    return make_bundles(stock, [str(stock.fixture(INSIDE))], tmp_path_factory.mktemp("creds"))


@contextmanager
def booted(stock, machine, mode, timeout=COMMAND_SECONDS, **settings):
    """The modules outside are loaded before the bundle is applied."""
    root = machine.root([])
    add_fixtures(root, stock, OUTSIDE, GUESSER, STALLER)
    for name in ("identity", "meddle", "cred_storm"):
        root.compile(PROGRAMS / f"{name}.c")
    add_refusing(root, machine)
    with boot_machine(machine, root, **settings) as guest:
        guest.run(f"chmod 755 /; insmod {OUTSIDE}.ko; insmod {GUESSER}.ko")
        machine.start(guest, mode, timeout)
        yield guest


@pytest.fixture
def guest(stock, machine, file_guests):
    return file_guests.get("enforcing", lambda: booted(stock, machine, Mode.ENFORCE))


@pytest.fixture
def unprotected(stock, machine, file_guests):
    return file_guests.get("stock", lambda: booted(stock, machine, Mode.STOCK))


def credentials(guest):
    return status(guest)["credentials"]


@pytest.mark.parametrize("module", [INSIDE, OUTSIDE])
def test_a_correct_module_gets_the_stock_result_and_is_reported(unprotected, guest, module):
    for name, (line, targets) in DOUBTFUL.items():
        assert unprotected.run(line(module)) == STRANGER, name
        with new_events(guest) as found:
            assert guest.run(line(module)) == STRANGER, name
        assert {(event["owner"], event["action"]) for event in found} == {
            ("credentials", "allowed")
        }, name
        assert all(any(e["target"].startswith(target) for e in found) for target in targets), name
    assert status(guest)["problems"] == []


@pytest.mark.parametrize("module", [INSIDE, OUTSIDE])
def test_a_policy_can_refuse_each_doubtful_use(guest, module):
    with refusing(guest):
        for name, (line, _) in DOUBTFUL.items():
            with new_events(guest) as found:
                assert guest.attempt(line(module)).stdout.strip() != STRANGER, name
            assert {event["owner"] for event in found} == {"credentials"}, name
            assert "allowed" not in {event["action"] for event in found}, name
        assert guest.run(f"echo prepare >/proc/{module}; {use(module, 'fill')}") == STRANGER


def guessed_commit(guest):
    return f"echo {guest.symbol('prepare_creds'):x} {guest.symbol('commit_creds'):x} >commit"


def guessed_write(_):
    return (
        f"(echo prepare >/proc/{OUTSIDE}); read a <../../{OUTSIDE}/parameters/draft; echo $a >write"
    )


@pytest.mark.parametrize("fault", [guessed_commit, guessed_write])
def test_a_module_that_imports_no_cred_function_is_refused(unprotected, guest, fault):
    folder = f"/sys/module/{GUESSER}/parameters"
    unprotected.run(f"cd {folder}; {fault(unprotected)}")
    assert unprotected.read(f"{folder}/landed") == "Y"
    with new_events(guest) as found:
        assert guest.attempt(f"cd {folder}; {fault(guest)}; true").status == KILLED
    assert guest.read(f"{folder}/landed") == "N"
    assert [(event["owner"], event["action"]) for event in found] == [("credentials", "killed")]


def test_a_caller_that_cannot_change_keys_neither_waits_nor_fails(unprotected, guest):
    assert unprotected.run(use(OUTSIDE, "burst")) == STRANGER
    with new_events(guest) as found:
        assert guest.run(use(OUTSIDE, "burst")) == STRANGER
    assert {event["action"] for event in found} <= {"allowed"}
    assert credentials(guest)["unkeyed"] == 0


def test_a_freed_cred_is_wiped(guest):
    assert guest.run(use(OUTSIDE, "remains")) == "0"


def test_reference_counts_in_a_running_module_are_rewritten_with_no_cpu_stopped(guest):
    def faults_of(command):
        before = credentials(guest)["faults"]
        guest.run(command)
        return credentials(guest)["faults"] - before

    count = f"echo count >/proc/{OUTSIDE}"
    guest.run(f"rmmod {OUTSIDE}; insmod {OUTSIDE}.ko")
    guest.run(f"cd {TRACING}; echo stop_machine_cpuslocked >set_ftrace_filter")
    guest.run(f"cd {TRACING}; echo function >current_tracer; : >trace")
    try:
        with no_events(guest):
            assert faults_of(f"timeout 2 sh -c 'while :; do {count}; done' || :") > 0
            # Each round of rewriting waits for a grace period, which has no fixed length.
            assert any(faults_of(f"sleep 1; {count}") == 0 for _ in range(30))
        assert "kofferdam-mend" not in guest.read(f"{TRACING}/trace")
        # CPU hotplug stops the CPUs, which shows that the tracer would have seen a stop.
        guest.run("echo 0 >/sys/devices/system/cpu/cpu1/online")
        guest.run("echo 1 >/sys/devices/system/cpu/cpu1/online")
        assert "stop_machine_cpuslocked" in guest.read(f"{TRACING}/trace")
    finally:
        guest.run(f"cd {TRACING}; echo nop >current_tracer; echo >set_ftrace_filter")


def assert_knows_who_prepares(guest, traced):
    with no_events(guest):
        guest.run(traced("identity ids"))
    assert guest.run(traced(DOUBTFUL["tail call"][0](OUTSIDE))).startswith(STRANGER)
    with refusing(guest), new_events(guest) as found:
        guest.attempt(traced(use(OUTSIDE, "commit")))
    assert [event["target"] for event in found] == ["commit_creds: a module's cred"]


@pytest.mark.boots
def test_tracers_do_not_hide_who_prepares(guest):
    guest.run(f"cd {TRACING}; echo '*_creds' >set_ftrace_filter")
    guest.run(f"echo function_graph >{TRACING}/current_tracer")
    try:
        assert_knows_who_prepares(guest, str)
    finally:
        guest.run(f"cd {TRACING}; echo nop >current_tracer; echo >set_ftrace_filter")


@pytest.mark.boots
def test_a_bpf_program_does_not_hide_who_prepares(kernel, guest):
    (function,) = kernel.btf._named[Kind.FUNC, "prepare_creds"]
    assert_knows_who_prepares(guest, lambda line: f"meddle fexit {function} '{line}'")


@contextmanager
def stalled(guest, function, caller, task, line):
    """Run a line in the background, until its task sleeps in that call. It must end well."""
    folder = f"/sys/module/{STALLER}/parameters"
    guest.run(f"insmod {STALLER}.ko function={function} caller={caller} task={task}")
    guest.run(f"rm -f /tmp/ended; sh -c '{line} >/tmp/out 2>&1; echo $? >/tmp/ended' >&- 2>&- &")
    guest.run(f"until grep -q Y {folder}/asleep; do sleep 0.1; done")
    try:
        yield
    finally:
        guest.run(f"echo 1 >{folder}/released; until [ -s /tmp/ended ]; do sleep 0.1; done")
        guest.run(f"rmmod {STALLER}")
    assert guest.read("/tmp/ended") == "0", guest.read("/tmp/out")


@pytest.mark.boots
class TestApply:
    def test_apply_fails_cleanly_while_a_task_sleeps_where_a_cred_is_allocated(self, kernel, guest):
        guest.run("kofferdam-ctl revert")
        allocator = kernel.spelling("kmem_cache_alloc")
        with stalled(guest, allocator, "prepare_creds", "identity", "identity ids"):
            result = guest.attempt("kofferdam-ctl apply")
            assert result.status
            assert "identity" in result.stderr
            assert "memory" not in result.stderr
        guest.run("kofferdam-ctl apply")
        assert credentials(guest)["unkeyed"] == 0

    def test_modules_load_while_apply_searches_memory(self, guest):
        guest.run("kofferdam-ctl revert")
        apply = "kofferdam-ctl apply"
        with stalled(guest, "get_online_mems", "kd_creds_find", "kofferdam-ctl", apply):
            guest.run(f"rmmod {GUESSER}; insmod {GUESSER}.ko", 30)
            assert credentials(guest) is None
        assert credentials(guest)["unkeyed"] == 0

    def test_an_uncommitted_cred_from_before_apply_can_be_filled_in(self, guest):
        guest.run(f"kofferdam-ctl revert; (echo prepare >/proc/{OUTSIDE}); kofferdam-ctl apply")
        assert guest.run(use(OUTSIDE, "fill")) == STRANGER

    def test_fork_outgrows_the_first_cred_shadow_table(self, guest):
        most = "/proc/sys/kernel/threads-max"
        guest.run(f"kofferdam-ctl revert; echo 500 >{most}; kofferdam-ctl apply")
        guest.run(f"echo 20000 >{most}")
        swap = f'sh -c "echo swap >/proc/{OUTSIDE}; true" 2>/dev/null; echo $?'
        ends = guest.run(f"cred_storm threads 6000 'for i in $(seq 20); do {swap}; done'", 600)
        assert ends.split() == [str(KILLED)] * 20


@pytest.mark.boots
def test_a_storm_on_a_big_machine(stock, machine):
    rounds = 20
    with booted(stock, machine, Mode.ENFORCE, 600, hardware=BIG) as guest:
        with no_events(guest):
            assert guest.run(f"cred_storm churn {rounds}", 900) == str(rounds * BIG.cpus)
        for cpu in range(BIG.cpus):
            # The shell's cred is made after it has moved.
            node = guest.run(f"taskset {1 << cpu:x} sh -c '{use(OUTSIDE, 'node')}'")
            assert int(node) == cpu * BIG.nodes // BIG.cpus
        guest.run("sleep 4")
        assert credentials(guest)["pool_bytes"] < 2 << 20
        assert credentials(guest)["unkeyed"] == 0
        guest.run("kofferdam-ctl revert; cred_storm churn 1", 600)
        assert not any(word in guest.run("dmesg") for word in ("stall", "lockup", "BUG", "WARNING"))
