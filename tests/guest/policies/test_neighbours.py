"""Livepatches, security agents and tracers go on working, and none bypasses a rule."""

import pytest

from kofferdam.kallsyms.btf import Kind
from tests.harness.bundles import NEWEST
from tests.harness.cli import document
from tests.harness.faults import KILLED
from tests.harness.setups.incident import (
    AGENT,
    LONG_NAME,
    PAST_THE_END,
    REFUSED,
    TABLE,
    Outcome,
    summary,
)
from tests.harness.setups.vendor_fault import MARK, STOPPED, stray_write
from tests.harness.status import new_events, status

pytest_plugins = ["tests.harness.setups.incident_guests"]
pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(NEWEST)]

# A checked function, a checked one whose result is checked, and an entry of an attached module.
HOOKS = "functions=table_store,table_find,request"
TRACING = "cd /sys/kernel/tracing"


def assert_fixed(target):
    assert target.run(f"cat {TABLE}/version") == "fixed"
    assert target.table("store", 3) == [Outcome(1003)]


def assert_fixed_and_checked(target):
    assert_fixed(target)
    assert target.table("store", PAST_THE_END) == [Outcome(REFUSED)]
    # The livepatch's table_find returns one more.
    assert target.table("find", 6, 7) == [Outcome(0), Outcome(REFUSED)]


def assert_hooked(target):
    target.run(f"echo 0,0,0 >{AGENT}/calls")
    assert target.table("store", 3) + target.table("find", 3) == [Outcome(0)] * 2
    target.run("echo hash >/proc/vendor_fault")
    assert target.run(f"cat {AGENT}/calls") == "1,1,1"


def assert_hooked_and_checked(target):
    assert_hooked(target)
    for operation in ("store", "find"):
        assert target.table(operation, PAST_THE_END) == [Outcome(REFUSED)]
    if target.confines:
        assert stray_write(target) == STOPPED


def read_code(target):
    """The shell's status, and what the agent saw in the middle of vfs_read."""
    target.run(f"echo {target.symbol('vfs_read') + 16} >{AGENT}/address")
    return target.attempt(f"read code <{AGENT}/code; echo $code")[:2]


def neighbours(target, policy):
    report = document(
        target.run(f"/bundles/{policy}/kofferdam-ctl check --json --allow-removal"), "check"
    )
    return {(item["kind"], item["name"]) for item in report["neighbours"]}


@pytest.mark.boots
def test_a_livepatch_that_was_there_first(idle):
    with idle.livepatched("vendor_fix"):
        assert idle.table("store", PAST_THE_END) + idle.table("find", 7) == [
            Outcome(1008),
            Outcome(0, MARK),
        ]
        assert ("livepatch", "vendor_fix") in neighbours(idle, "rules")
        idle.use("rules")
        assert_fixed_and_checked(idle)
        idle.revert()
        assert_fixed(idle)


def test_a_livepatch_that_comes_later(confined):
    confined.use("rules")
    with confined.livepatched("vendor_fix"):
        assert_fixed_and_checked(confined)
        assert status(confined)["problems"] == []
    assert confined.table("store", 3, PAST_THE_END) == [Outcome(0), Outcome(REFUSED)]


def test_a_livepatch_does_not_lift_a_block_in_vmlinux(idle):
    with idle.livepatched("vendor_patch"):
        assert idle.run("cat /proc/version") == "patched by the vendor"
        idle.use("checks_only")
        assert "not permitted" in idle.attempt("cat /proc/version").stderr
        idle.revert()
        assert idle.run("cat /proc/version") == "patched by the vendor"


@pytest.mark.boots
def test_an_agent_that_was_there_first(idle):
    with idle.loaded("vendor_agent", HOOKS):
        assert_hooked(idle)
        assert idle.table("store", PAST_THE_END) == [Outcome(0, MARK)]
        code = read_code(idle)
        assert {("ftrace", "vendor_agent"), ("trusted", "vendor_agent")} <= neighbours(
            idle, "rules"
        )
        assert ("module", "vendor_agent") in neighbours(idle, "plain")
        idle.use("rules")
        assert_hooked_and_checked(idle)
        with idle.no_events():
            assert read_code(idle) == code
        idle.revert()
        assert_hooked(idle)


@pytest.mark.parametrize("way_back", ["past_site=0", "past_site=1"])
def test_an_agent_that_comes_later(confined, way_back):
    confined.use("rules")
    with confined.loaded("vendor_agent", f"{HOOKS} {way_back}"):
        assert_hooked_and_checked(confined)
        assert status(confined)["problems"] == []


def test_an_overwritten_hook_is_reported_and_keeps_the_gatekeeper(idle):
    idle.use("checks_only")
    start = idle.symbol("table_store", "vendor_table")
    # The site may come after an endbr64.
    idle.run(f"modprobe overwrites address={start} || modprobe overwrites address={start + 4}")
    assert idle.table("store", PAST_THE_END) == [Outcome(0, MARK)]
    result = idle.attempt("kofferdam-ctl status")
    assert (result.status, "the check on table_store" in result.stdout) == (1, True)
    assert "overwritten" in idle.revert()
    assert any("overwritten" in note for note in status(idle)["notes"])
    assert idle.attempt("rmmod kofferdam").status != 0
    idle.run("rmmod overwrites")
    assert idle.table("store", PAST_THE_END) == [Outcome(0, MARK)]


def test_an_agent_reads_code_unless_that_is_refused_and_it_is_not_trusted(attached):
    attached.use("rules")
    with attached.loaded("vendor_agent"):
        with attached.no_events():
            result, code = read_code(attached)
        assert (result, int(code, 16) != 0) == (0, True)
        report = status(attached)
        assert report["trusted"] == ["vendor_agent"]
        assert any("vendor_agent" in note for note in report["notes"])

        attached.use("plain")
        with new_events(attached) as found:
            assert read_code(attached) == (0, code)
        assert [(e["kind"], e["access"], e["owner"]) for e in found] == [
            ("doubtful", "read", "code")
        ]
        assert found[0]["source"].endswith("[vendor_agent]")

        attached.use("refusing")
        with new_events(attached) as found:
            assert read_code(attached) in ((KILLED, ""), (0, f"{0:016x}\n"))
        assert [(event["access"], event["owner"]) for event in found] == [("read", "code")]
        assert found[0]["source"].endswith("[vendor_agent]")


def test_on_sensitive_keeps_a_module_out_or_stops_apply(attached):
    attached.use("plain")
    with attached.loaded("vendor_outside"):
        identity = status(attached)["policy"]
        result = attached.attempt(attached.apply_command("narrow"))
        assert (result.status, "vendor_outside" in result.stderr) == (1, True), result
        assert status(attached)["policy"] == identity
    attached.use("narrow")
    with new_events(attached) as found:
        assert attached.attempt("modprobe vendor_outside").status != 0
    assert ["vendor_outside" in event["message"] for event in found] == [True]
    attached.run("modprobe veth; rmmod veth")


LINKS = (
    f"rm -rf /tmp/n*; mkdir /tmp/n /tmp/{LONG_NAME};"
    f" ln -s a /tmp/n/b; echo $?; ln -s a /tmp/{LONG_NAME}/b; echo $?"
)


@pytest.mark.parametrize("when", ["fentry", "fexit"])
def test_a_bpf_program_on_a_checked_function(idle, kernel, when):
    (function,) = kernel.btf._named[Kind.FUNC, "vfs_symlink"]
    traced = f"meddle {when} {function}"
    assert idle.attempt(f"{traced} '{LINKS}'").stdout.split() == ["0", "0", "2", "seen"]
    apply = idle.apply_command("checks_only") + " >/dev/null"
    for command in (f"{apply}; {LINKS}", LINKS):
        result = idle.attempt(f"{traced} '{command}'")
        *statuses, seen, _ = result.stdout.split()
        assert (statuses, seen in ("1", "2")) == (["0", "1"], True), result
    assert idle.attempt(LINKS).stdout.split() == ["0", "1"]


def probe_hits(target):
    lines = target.run(f"{TRACING}; cat kprobe_profile").splitlines()
    return [int(line.split()[1]) for line in lines]


@pytest.mark.parametrize("probes_first", [True, False])
def test_kprobes_on_checked_functions(idle, probes_first):
    operations = {"store": "table_store", "find": "table_find"}
    probes = [f"{kind}:{kind}{name} {f}" for name, f in operations.items() for kind in "pr"]
    if not probes_first:
        idle.use("checks_only")
    idle.run("; ".join([TRACING, *(f"echo {probe} >>kprobe_events" for probe in probes)]))
    idle.run(f"{TRACING}; echo 1 >events/kprobes/enable")
    idle.use("checks_only")
    for operation in operations:
        assert idle.table(operation, 3) == [Outcome(0)]
    assert probe_hits(idle) == [1] * len(probes)
    with new_events(idle) as found:
        for operation in operations:
            assert idle.table(operation, PAST_THE_END, 3) == [Outcome(REFUSED), Outcome(0)]
    assert summary(found) == [("argument", "blocked"), ("return", "blocked")]
    idle.run(f"{TRACING}; echo 0 >events/kprobes/enable; echo >kprobe_events")
    assert idle.table("store", PAST_THE_END) == [Outcome(REFUSED)]
