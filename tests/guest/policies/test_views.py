"""Kernel views for programs that have no profile, and so are hardened in every system call."""

from contextlib import contextmanager

import pytest

from kofferdam.validation.guests.machine import Mode
from tests.harness.bundles import OLDEST
from tests.harness.faults import KILLED
from tests.harness.setups import views
from tests.harness.setups.views import FILES, FIXTURE, PARAMETERS, landed, summary
from tests.harness.status import new_events, no_events, status

pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(OLDEST)]

MODULES = ("vfat", "loop", "nls_ascii", "nls_cp437", "nls_iso8859_1", FIXTURE)
POLICY = f"""
format = 1
[program.reader]
executable = "/root/reader/busybox"
modules = {list(MODULES)}
[program.boxed]
cgroup = "/box"
on_violation = "log"
[program.member]
user = 4242
executable = "/root/member/busybox"
"""
READER = "/root/reader/busybox"
# Each file of the fixture, with the function that it is given and what the monitor then sees.
FAULTS = {
    "commit": ("commit_creds", "stray_call", "commit_creds"),
    "jump": ("commit_creds", "stray_call", "commit_creds"),
    "call": ("__x64_sys_getppid", "unreachable", "getppid"),
    "pass": ("nr_context_switches", "stray_call", "nr_context_switches"),
    "skip": ("commit_creds", "stray_return", "skip"),
}


@pytest.fixture(scope="module")
def machine(stock, tmp_path_factory):
    return views.make_machine(stock, tmp_path_factory.mktemp("views"), POLICY, ["loop"])


@contextmanager
def booted(machine):
    with views.booted(machine, machine.root(MODULES)) as guest:
        guest.run(
            "for n in reader member; do mkdir /root/$n; cp /bin/busybox /root/$n; done;"
            "chmod 755 /root; echo member:x:4242:4242::/:/bin/sh >>/etc/passwd;"
            "mkdir /cgroup; mount -t cgroup2 none /cgroup; mkdir -p /cgroup/box/in /cgroup/boxer;"
            "mkdir /tracing; mount -t tracefs none /tracing;"
            f"{READER} sleep 9999 >/dev/null 2>&1 &"
        )
        machine.start(guest, Mode.ENFORCE, gates_only=True)
        yield guest


@pytest.fixture
def guest(machine, file_guests):
    return file_guests.get("views", lambda: booted(machine))


def commit_fault(guest, fault, program=READER):
    guest.run(f"echo {guest.symbol(FAULTS[fault][0])} >{PARAMETERS}/address")
    return guest.attempt(f"{program} head -c 1 {FILES}/{fault}").status


def tasks(guest):
    return {name: item["tasks"] for name, item in status(guest)["views"]["programs"].items()}


def assert_stopped(guest, fault):
    before = landed(guest)
    with new_events(guest) as found:
        assert commit_fault(guest, fault) == KILLED
    ((program, call, access, target, action),) = summary(found)
    assert (program, call, access, action) == ("reader", "read", FAULTS[fault][1], "killed")
    assert (target.endswith(FAULTS[fault][2]), landed(guest)) == (True, before)


def test_a_task_from_before_apply_is_confined(guest):
    assert tasks(guest) == {"reader": 1, "boxed": 0, "member": 0}
    assert status(guest)["invariants"]["I7"]["state"] == "partial"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_lands_in_another_program_and_is_stopped_in_the_confined(guest, fault):
    before = landed(guest)
    with no_events(guest):
        assert commit_fault(guest, fault, "") == 0
    assert landed(guest) == before + 1
    assert_stopped(guest, fault)


def test_the_kernel_may_leave_for_commit_creds_by_a_jump(guest):
    """prctl calls a security hook through a pointer, and that ends in commit_creds."""
    with no_events(guest):
        guest.run(f"{READER} setpriv --ambient-caps -chown true")


def test_what_a_confined_task_starts_is_confined(guest):
    with new_events(guest) as found:
        guest.attempt(f"{READER} sh -c '/bin/busybox head -c 1 {FILES}/commit; true'")
    assert [event["program"] for event in found] == ["reader"]


@pytest.mark.boots
def test_a_chroot_and_an_upgrade_do_not_hide_a_program(guest):
    before = tasks(guest)["reader"]
    guest.run("/bin/busybox chroot /root/reader /busybox sleep 9999 >/dev/null 2>&1 & sleep 1")
    guest.run(f"cp {READER} {READER}.new; mv {READER}.new {READER}")
    assert tasks(guest)["reader"] == before + 1
    guest.run("kofferdam-ctl revert; kofferdam-ctl apply --gates-only", 300)
    assert tasks(guest)["reader"] == before + 1


@pytest.mark.parametrize(("cgroup", "programs"), [("box/in", ["boxed"]), ("boxer", [])])
def test_a_task_joins_by_its_cgroup(guest, cgroup, programs):
    """This program lists no module, and is not killed."""
    before = landed(guest)
    with new_events(guest) as found:
        guest.run(f"sh -c 'echo $$ >/cgroup/{cgroup}/cgroup.procs; read x <{FILES}/commit; true'")
    assert ([e["program"] for e in found], landed(guest)) == (programs, before + (not programs))


def test_a_task_joins_once_all_selectors_match(guest):
    sleep = "/root/member/busybox sleep 9999"
    guest.run(f"{sleep} >/dev/null 2>&1 & su member -c 'sleep 9999' >/dev/null 2>&1 & sleep 1")
    assert tasks(guest)["member"] == 0
    guest.run("/root/member/busybox su member -c 'sleep 9999' >/dev/null 2>&1 & sleep 1")
    assert tasks(guest)["member"] > 0


def test_hardened_work_and_its_interrupts_raise_no_alarm(guest):
    with no_events(guest):
        assert "20 files" in guest.run(f"{READER} sh -c '/workloads/files; true'", 300)


def test_with_keys_and_at_sites_that_a_tracer_shares(guest):
    guest.run("kofferdam-ctl apply", 300)
    guest.run(
        "cd /tracing; echo commit_creds nr_context_switches 'vfs_*' >set_ftrace_filter;"
        "echo function_graph >current_tracer"
    )
    with no_events(guest):
        guest.run(f"{READER} sh -c '/workloads/files; true'", 300)
    try:
        for fault in FAULTS:
            assert_stopped(guest, fault)
    finally:
        guest.run("echo nop >/tracing/current_tracer")
    assert status(guest)["problems"] == []


def test_the_faults_land_after_a_revert(guest):
    guest.run("rmmod loop; kofferdam-ctl revert", 300)
    assert guest.run("cat /tracing/enabled_functions; grep kofferdam /proc/modules || true") == ""
    before = landed(guest)
    assert [commit_fault(guest, fault) for fault in FAULTS] == [0] * len(FAULTS)
    assert landed(guest) == before + len(FAULTS)
