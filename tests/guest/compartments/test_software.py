"""On a CPU without PKS, checked copies stop the faults that keys stop elsewhere."""

import pytest

from kofferdam.bundle.manifest import Bundle
from kofferdam.validation.validate.checks import Verdict
from kofferdam.validation.validate.targets import Addresses
from kofferdam.validation.validate.witness_checks import filter_check
from kofferdam.validation.witness.memory import observe
from tests.harness.bundles import NEWEST
from tests.harness.faults import KILLED, watching
from tests.harness.setups.incident import FAULT, ISOLATED, TABLE, Outcome
from tests.harness.setups.vendor_fault import (
    BALANCE,
    CORE_FILE,
    CORE_VARIABLE,
    DROPPED,
    LANDED,
    MARK,
    STOPPED,
    assert_lands,
    assert_stopped,
    bystander_entry,
    commit,
    fault_command,
    fault_result,
    stray_write,
)
from tests.harness.status import new_events, no_events, status

pytest_plugins = ["tests.harness.setups.incident_guests"]
pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(NEWEST)]

TRACING = "cd /sys/kernel/tracing"


@pytest.fixture
def plain(checked):
    checked.use("plain")
    return checked


@pytest.mark.parametrize(
    "fault",
    [
        *("write", "memcpy", "indirect_memcpy", "irqs_off_write", "locked_write"),
        *("sleep_then_write", "raise_then_write", "vector_write"),
    ],
)
def test_writing_a_core_variable(idle, plain, fault):
    assert stray_write(idle, fault) == LANDED
    event = assert_stopped(plain, fault, plain.symbol(CORE_VARIABLE), CORE_FILE)
    assert (event["access"], event["owner"]) == ("write", "core")
    assert event["target"].startswith(f"{CORE_VARIABLE}+0x0/")
    assert event["source"].endswith("[vendor_fault]")


@pytest.mark.parametrize("fault", ["timer_write", "thread_write"])
def test_a_write_with_no_task_to_kill_is_dropped(idle, plain, fault):
    assert (stray_write(idle, fault), stray_write(plain, fault)) == (LANDED, DROPPED)
    for guest in (idle, plain) if fault == "thread_write" else ():
        commit(guest, "stop_thread", 0)


@pytest.mark.parametrize("fault", ["write", "memcpy"])
def test_writing_another_compartment_or_the_monitor(idle, plain, fault):
    assert_lands(idle, fault, idle.symbol("balance", "bystander"), BALANCE)
    for symbol, module, owner in (
        ("balance", "bystander", "bystander"),
        ("kd_enforcing", "kofferdam", "monitor"),
    ):
        assert assert_stopped(plain, fault, plain.symbol(symbol, module), BALANCE)["owner"] == owner


def test_the_filter_is_closed_for_every_page_that_has_an_owner(plain, bundles, kernel):
    addresses = Addresses(plain.guest, kernel, Bundle.open(bundles / "plain"), 60)
    assert filter_check(plain.guest, addresses, status(plain)).verdict is Verdict.PASSED


def test_its_own_data_and_a_neighbours_entry_are_open(plain):
    with no_events(plain):
        assert commit(plain, "write", plain.symbol("result", "vendor_fault"), 5).status == 0
        assert fault_result(plain) == 5
        assert commit(plain, "call", bystander_entry(plain)).status == 0
        assert fault_result(plain) == 123456789


def test_calling_where_there_is_no_entry(idle, plain):
    assert_lands(idle, "call", idle.symbol("bystander_reset", "bystander"), BALANCE)
    # An attached module's entries have no gates, so a pointer to one is the function's address.
    is_attached = plain.modules()["bystander"]["state"] == "attached"
    inside = plain.symbol("bystander_reset", "bystander") + is_attached
    for target in (inside, plain.symbol("vfs_read") + 1):
        event = assert_stopped(plain, "call", target, BALANCE)
        assert (event["access"], event["source"].partition("+")[0]) == ("call", "fault_call")


def test_audit_logs_and_lets_through(checked):
    checked.use("plain", audit=True)
    with new_events(checked) as found:
        assert stray_write(checked) == stray_write(checked, "memcpy") == LANDED
    assert {(event["access"], event["action"]) for event in found} == {("write", "logged")}


def test_status_claims_only_what_the_checks_give(plain):
    report = status(plain)
    states = {name: item["state"] for name, item in report["invariants"].items()}
    assert (report["software"], report["problems"]) == (True, [])
    assert (states["I1"], states["I4"], states["I5"]) == ("partial", "off", "off")
    assert "all code can be read" in report["invariants"]["I2"]["reason"]
    assert (report["counters"]["pkrs_writes"], observe(plain).pks_enabled) == (0, [False] * 2)
    require = "kofferdam-ctl status --require {}".format
    assert [plain.attempt(require(what)).status for what in ("compartments", "keys")] == [0, 1]


def test_the_parts_that_serve_keys_are_left_out(plain, attached):
    parts = "kd_trap_enter|kd_creds_start|kd_recode|kd_guard_trap|kd_slots|kd_switch_task"
    listing = f"grep -cE ' ({parts}).*kofferdam' /proc/kallsyms; cat /sys/module/kofferdam/coresize"
    attached.use("plain")
    (none, small), (some, large) = (
        map(int, each.attempt(f"set +e; {listing}").stdout.split()) for each in (plain, attached)
    )
    assert (none, some >= 6, small < large) == (0, True, True)


def test_a_module_is_checked_again_after_each_reload(plain):
    is_attached = plain.modules()["vendor_fault"]["state"] == "attached"
    load = "modprobe" if is_attached else "/bundles/plain/kofferdam-ctl load"
    for _ in range(2):
        plain.run(f"rmmod vendor_fault; {load} vendor_fault")
        assert stray_write(plain) == STOPPED
    assert plain.attempt("rmmod kofferdam_copy_vendor_fault").status != 0


def test_tracers_see_a_copied_function(plain):
    plain.run(
        f"{TRACING}; echo p:in vendor_fault:request >>kprobe_events;"
        " echo r:out vendor_fault:request >>kprobe_events; echo 1 >events/kprobes/enable;"
        " echo fault_hash >set_ftrace_filter; echo function >current_tracer"
    )
    try:
        plain.run("echo hash >/proc/vendor_fault")
        assert stray_write(plain) == STOPPED
        trace = plain.run(f"{TRACING}; cat trace")
        assert [trace.count(each) for each in (" in: ", " out: ", " fault_hash <-")] == [2, 2, 1]
        assert status(plain)["problems"] == []
    finally:
        plain.run(
            f"{TRACING}; echo nop >current_tracer; echo >set_ftrace_filter;"
            " echo 0 >events/kprobes/enable; echo >kprobe_events"
        )


def test_a_livepatch_replaces_a_copied_function(plain):
    with plain.livepatched("vendor_fix"):
        assert plain.run(f"cat {TABLE}/version") == "fixed"
        assert plain.table("store", 3) == [Outcome(1003)]
    assert plain.table("store", 3) == [Outcome(0)]


def test_tasks_that_are_inside_at_apply_and_at_revert(idle_without_pks):
    idle = idle_without_pks

    def waiting_fault():
        return idle.held(FAULT, fault_command("wait_then_write", idle.symbol(CORE_VARIABLE), MARK))

    with watching(idle, CORE_FILE) as written:
        with waiting_fault() as early:
            idle.use("plain")
            inside = {name: row["tasks_inside"] for name, row in idle.modules().items()}
            assert inside == dict.fromkeys(ISOLATED, 0) | {"vendor_fault": 1}
            assert stray_write(idle) == STOPPED
        assert idle.join(early) == 0
    assert written == [True]

    with waiting_fault() as confined:
        assert idle.modules()["vendor_fault"]["tasks_inside"] == 0
    assert idle.join(confined) == KILLED

    with watching(idle, CORE_FILE):
        with waiting_fault() as late:
            said = idle.attempt("kofferdam-ctl revert")
            assert f"sh[{late}]" in said.stdout + said.stderr
            assert idle.attempt("rmmod kofferdam_copy_vendor_fault").status != 0
            assert stray_write(idle) == LANDED
        assert idle.join(late) == 0


def test_call_rules_hold_all_the_way_to_gates_only_and_back(idle_without_pks):
    idle = idle_without_pks
    idle.use("rules")
    load = f"({fault_command('load', 0)}) >>/tmp/survivors"
    loading = idle.spawn(f"until [ -e /tmp/enough ]; do {load}; echo >>/tmp/tries; done")
    for flags, outcome in ((["--gates-only"], LANDED), ([], STOPPED)):
        idle.run(idle.apply_command("rules", *flags))
        assert (stray_write(idle), status(idle)["problems"]) == (outcome, [])
        # A module that is loaded meanwhile must not stand in the way back.
        idle.run("rmmod vendor_client; modprobe vendor_client")
    idle.run("touch /tmp/enough")
    idle.join(loading)
    assert idle.run("cat /tmp/survivors") == ""
    assert int(idle.run("wc -l </tmp/tries; cd /tmp; rm enough tries survivors")) > 10


def test_a_livepatch_waits_for_a_task_that_has_stayed_in_a_copy_since_a_revert(idle_without_pks):
    idle = idle_without_pks
    idle.use("plain")
    with idle.held(TABLE, "echo find 3 >/proc/vendor_table") as sleeper:
        assert f"sh[{sleeper}]" in idle.revert()
        idle.run("modprobe vendor_fix; sleep 2")
        assert idle.run(f"cat /proc/{sleeper}/patch_state") == "0"
    assert idle.join(sleeper) == 0
    with idle.livepatched("vendor_fix"):
        assert idle.table("store", 3) == [Outcome(1003)]


def test_a_livepatch_waits_for_a_task_that_is_in_a_copy(plain):
    with plain.held(TABLE, "echo find 3 >/proc/vendor_table") as sleeper:
        assert "table_find.checked" in plain.run(f"cat /proc/{sleeper}/stack")
        plain.run("modprobe vendor_fix; sleep 2")
        assert plain.run(f"cat /proc/{sleeper}/patch_state") == "0"
    assert plain.join(sleeper) == 0
    with plain.livepatched("vendor_fix"):
        assert plain.table("store", 3) == [Outcome(1003)]


def test_the_option_forces_software_checks_on_a_cpu_with_pks(idle):
    assert "Software checks" in idle.run(idle.apply_command("plain", "--software"))
    assert (stray_write(idle), observe(idle).pks_enabled) == (STOPPED, [False] * 2)
    assert idle.revert() == "Protection is off."
    assert stray_write(idle) == LANDED
    idle.use("plain")
    assert (stray_write(idle), status(idle)["software"]) == (STOPPED, False)
