"""Sealed credentials do no harm: to modules that use them correctly, or to a machine under load."""

from contextlib import ExitStack, contextmanager

import pytest

from kofferdam.kallsyms.btf import Kind
from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import BIG, boot_qemu
from tests.harness.support import (
    KILLED,
    PROGRAMS,
    attach_symbols,
    forget_if_dead,
    new_events,
    no_events,
    status,
)

pytestmark = pytest.mark.guest

INSIDE, OUTSIDE, GUESSER, STALLER = "cred_inside", "cred_outside", "cred_guesser", "cred_staller"
STRANGER = "4242"
POLICIES = {"bundle": "format = 1\n", "refusing": 'format = 1\ndoubtful_writes = "refuse"\n'}
TRACING = "/sys/kernel/tracing"


def result_of(module):
    return f"cat /sys/module/{module}/parameters/result"


def use(module, name):
    return f"echo {name} >/proc/{module}; {result_of(module)}"


# Each prints the stranger's ID. With what the monitor doubts in it, at each site.
DOUBTFUL = {
    "commit": (lambda m: use(m, "commit"), ["commit_creds: a module's cred"]),
    "tail call": (lambda m: f"exec 3</proc/{m}_open; id -u", ["commit_creds: a module's cred"]),
    "restore": (lambda m: use(m, "restore"), ["commit_creds: not the task's own draft"]),
    "groups": (lambda m: use(m, "groups"), ["commit_creds: not in a system call for that"]),
    "two tasks": (lambda m: f"(echo prepare >/proc/{m}); {use(m, 'fill')}", ["cred+"]),
    "helper": (lambda m: use(m, "helper"), ["cred+"]),
}


@pytest.fixture(scope="session")
def bundles(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("creds")
    for name, text in POLICIES.items():
        (folder / "policy").write_text(text)
        inside = str(stock.fixture(INSIDE))
        make_bundle(stock.given, [inside], folder / "policy", folder / name)
    return folder


@contextmanager
def booted(stock, bundles, **settings):
    """With the modules outside loaded, and nothing applied."""
    machine = Machine.of(bundles / "bundle")
    root = machine.root([])
    for name in (OUTSIDE, GUESSER, STALLER):
        root.copy(stock.fixture(name), f"root/{name}.ko")
    for name in ("identity", "meddle", "cred_storm"):
        root.compile(PROGRAMS / f"{name}.c")
    root.copy(bundles / "refusing", "refusing")
    with boot_qemu(machine.kernel, root, **settings) as guest:
        attach_symbols(guest, machine)
        guest.run(f"chmod 755 /; insmod {OUTSIDE}.ko; insmod {GUESSER}.ko")
        yield machine, guest


@pytest.fixture
def started(stock, bundles, running):
    def get(mode):
        name = f"cred users {mode}"
        forget_if_dead(running, name)
        if name not in running:
            with ExitStack() as stack:
                machine, guest = stack.enter_context(booted(stock, bundles))
                machine.start(guest, mode)
                running[name] = guest, stack.pop_all()
        used.append(running[name][0])
        return used[-1]

    used = []
    yield get
    for guest in used:
        guest.pause()


@pytest.fixture
def guest(started):
    return started(Mode.ENFORCE)


@pytest.fixture
def unprotected(started):
    return started(Mode.STOCK)


@contextmanager
def refusing(guest):
    guest.run("/refusing/kofferdam-ctl apply")
    try:
        yield
    finally:
        guest.run("kofferdam-ctl apply")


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
def test_a_policy_can_refuse_all_of_that(guest, module):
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
def test_a_module_that_imports_no_such_function_is_refused(unprotected, guest, fault):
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


def test_counts_in_a_running_module_are_rewritten_with_no_cpu_stopped(guest):
    count = f"echo count >/proc/{OUTSIDE}"
    guest.run(f"rmmod {OUTSIDE}; insmod {OUTSIDE}.ko")
    guest.run(f"cd {TRACING}; echo stop_machine_cpuslocked >set_ftrace_filter")
    guest.run(f"cd {TRACING}; echo function >current_tracer; : >trace")
    try:
        with no_events(guest):
            before = credentials(guest)["faults"]
            guest.run(f"timeout 2 sh -c 'while :; do {count}; done' || :; sleep 1")
            between = credentials(guest)["faults"]
            guest.run(count)
            assert before < between == credentials(guest)["faults"]
        assert "kofferdam-mend" not in guest.read(f"{TRACING}/trace")
        # The tracer does see a stop.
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
def test_nor_does_a_bpf_program(kernel, guest):
    (function,) = kernel.btf._named[Kind.FUNC, "prepare_creds"]
    assert_knows_who_prepares(guest, lambda line: f"meddle fexit {function} '{line}'")


@contextmanager
def stalled(guest, function, caller, task, line):
    """Run a line in the background, until its task sleeps in that call. It must succeed after."""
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
    def test_it_fails_cleanly_while_a_task_sleeps_where_a_cred_is_allocated(self, kernel, guest):
        guest.run("kofferdam-ctl revert")
        allocator = kernel.spelling("kmem_cache_alloc")
        with stalled(guest, allocator, "prepare_creds", "identity", "identity ids"):
            result = guest.attempt("kofferdam-ctl apply")
            assert result.status
            assert "identity" in result.stderr
            assert "memory" not in result.stderr
        guest.run("kofferdam-ctl apply")
        assert credentials(guest)["unkeyed"] == 0

    def test_modules_load_while_it_searches_memory(self, guest):
        guest.run("kofferdam-ctl revert")
        apply = "kofferdam-ctl apply"
        with stalled(guest, "get_online_mems", "kd_creds_find", "kofferdam-ctl", apply):
            guest.run(f"rmmod {GUESSER}; insmod {GUESSER}.ko", 30)
            assert credentials(guest) is None
        assert credentials(guest)["unkeyed"] == 0

    def test_a_draft_from_before_can_be_filled_in(self, guest):
        guest.run(f"kofferdam-ctl revert; (echo prepare >/proc/{OUTSIDE}); kofferdam-ctl apply")
        assert guest.run(use(OUTSIDE, "fill")) == STRANGER

    def test_fork_outgrows_the_roll_that_it_made(self, guest):
        most = "/proc/sys/kernel/threads-max"
        guest.run(f"kofferdam-ctl revert; echo 500 >{most}; kofferdam-ctl apply")
        guest.run(f"echo 20000 >{most}")
        swap = f'sh -c "echo swap >/proc/{OUTSIDE}; true" 2>/dev/null; echo $?'
        ends = guest.run(f"cred_storm threads 6000 'for i in $(seq 20); do {swap}; done'", 600)
        assert ends.split() == [str(KILLED)] * 20


@pytest.mark.boots
def test_a_storm_on_a_big_machine(stock, bundles):
    rounds = 20
    with booted(stock, bundles, hardware=BIG) as (machine, guest):
        machine.start(guest, Mode.ENFORCE, 600)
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
