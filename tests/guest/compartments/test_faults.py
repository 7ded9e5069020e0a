"""Each fault lands on the stock kernel, and is stopped on the retrofitted one."""

import time
from itertools import islice, pairwise

import pytest

from kofferdam.sgt.keys import Key
from kofferdam.validation.witness.memory import observe
from tests.harness.bundles import refusing
from tests.harness.faults import KILLED
from tests.harness.setups.vendor_fault import (
    BALANCE,
    CORE_FILE,
    CORE_VARIABLE,
    assert_lands,
    assert_stopped,
    bystander_entry,
    commit,
    fault_command,
    fault_result,
)
from tests.harness.status import new_events, no_events, status

pytestmark = pytest.mark.guest


def alias_of(guest, address):
    """The address of the same byte in the direct map."""
    snapshot = observe(guest)
    mapping = snapshot.mapping_at(address)
    physical = mapping.physical + address - mapping.virtual
    direct = min(m for m in snapshot.aliases([mapping]) if 0 <= physical - m.physical < m.size)
    assert direct != mapping
    return direct.virtual + physical - direct.physical


@pytest.mark.parametrize(
    "fault", ["write", "memcpy", "indirect_memcpy", "irqs_off_write", "sleep_then_write"]
)
def test_writing_a_core_variable(plain, guarded, fault):
    assert_lands(plain, fault, plain.symbol(CORE_VARIABLE), CORE_FILE)
    event = assert_stopped(guarded, fault, guarded.symbol(CORE_VARIABLE), CORE_FILE)
    assert (event["access"], event["owner"]) == ("write", "core")
    assert event["target"].startswith(f"{CORE_VARIABLE}+0x0/")
    assert ("memcpy" in event["source"]) == ("memcpy" in fault)


@pytest.mark.parametrize("fault", ["write", "memcpy"])
def test_writing_another_compartments_data(plain, guarded, fault):
    assert_lands(plain, fault, plain.symbol("balance", "bystander"), BALANCE)
    event = assert_stopped(guarded, fault, guarded.symbol("balance", "bystander"), BALANCE)
    assert event["owner"] == "bystander"
    assert event["target"].startswith("balance+0x0/")


@pytest.mark.parametrize(
    ("symbol", "shown_in"), [((CORE_VARIABLE,), CORE_FILE), (("balance", "bystander"), BALANCE)]
)
def test_writing_through_the_direct_map(plain, guarded, symbol, shown_in):
    assert_lands(plain, "write", alias_of(plain, plain.symbol(*symbol)), shown_in)
    assert_stopped(guarded, "write", alias_of(guarded, guarded.symbol(*symbol)), shown_in)


def test_a_compartment_can_write_its_own_data(guarded):
    with no_events(guarded):
        assert commit(guarded, "write", guarded.symbol("result", "vendor_fault"), 5).status == 0
    assert fault_result(guarded) == 5


@pytest.mark.parametrize("symbol", ["kofferdam_sgt", "kd_enforcing"])
@pytest.mark.parametrize("fault", ["write", "memcpy"])
def test_writing_the_monitor(guarded, fault, symbol):
    address = guarded.symbol(symbol, "kofferdam")
    commit(guarded, "read", address)
    before = fault_result(guarded)
    event = assert_stopped(guarded, fault, address, CORE_FILE, number=0)
    assert event["owner"] == "monitor"
    assert event["target"].startswith(f"{symbol}+0x0/")
    commit(guarded, "read", address)
    assert fault_result(guarded) == before != 0


@pytest.mark.parametrize("symbol", [("vfs_read",), ("bystander_reset", "bystander")])
@pytest.mark.parametrize("route", ["itself", "alias"])
def test_reading_code(plain, guarded, symbol, route):
    def address(guest):
        return (
            guest.symbol(*symbol) if route == "itself" else alias_of(guest, guest.symbol(*symbol))
        )

    assert commit(plain, "read", address(plain)).status == 0
    assert fault_result(plain) != 0
    with refusing(guarded):
        event = assert_stopped(guarded, "read", address(guarded), CORE_FILE)
    assert (event["access"], event["owner"]) == ("read", "code")
    assert fault_result(guarded) == 0


def test_a_string_may_end_where_an_alias_of_code_begins(guarded):
    snapshot = observe(guarded)
    alias = next(
        after
        for before, after in pairwise(snapshot.mappings)
        if (before.key, after.key, after.executable) == (Key.HEAP, Key.CODE, False)
        and before.virtual + before.size == after.virtual
    )
    with no_events(guarded):
        assert commit(guarded, "hash", alias.virtual - 3, 3).status == 0
    with refusing(guarded), no_events(guarded):
        assert commit(guarded, "hash", alias.virtual - 3, 3).status == 0


def test_single_steps_nest_under_nmis(guarded):
    """Each NMI prints the code that it interrupted, which takes steps of its own."""
    fault = fault_command("write_often", guarded.symbol("init_net") + 8, 20_000)
    steps = f"rm -f /tmp/stop /tmp/done; until [ -e /tmp/stop ]; do {fault}; done; touch /tmp/done"
    nmi = "taskset 1 sh -c 'sleep 0.01; echo l >/proc/sysrq-trigger'; dmesg -c"
    before = status(guarded)["counters"]["single_steps"]
    with no_events(guarded):
        guarded.run(f"taskset 2 sh -c '{steps}' >/dev/null 2>&1 &")
        try:
            # Go on until several have landed on the debug stack.
            hits = ("<#DB>" in guarded.run(nmi) for _ in range(300))
            assert len(list(islice(filter(None, hits), 3))) == 3
        finally:
            guarded.run("touch /tmp/stop; until [ -e /tmp/done ]; do sleep 0.1; done")
    assert status(guarded)["counters"]["single_steps"] >= before + 20_000


def test_the_core_is_held_to_the_same_rule_for_code(plain, guarded):
    assert plain.run(f"probe peek {plain.symbol('vfs_read') + 1}") == "0"
    peek = f"probe peek {guarded.symbol('vfs_read') + 1}"
    with new_events(guarded) as found:
        assert guarded.run(peek) == "0"
    assert [(e["compartment"], e["action"]) for e in found] == [("core", "allowed")]
    with refusing(guarded), new_events(guarded) as found:
        assert guarded.run(peek) == "-14"
    assert [(e["compartment"], e["action"]) for e in found] == [("core", "blocked")]


def test_calling_another_compartment_where_it_has_no_entry(plain, guarded):
    assert_lands(plain, "call", plain.symbol("bystander_reset", "bystander"), BALANCE)
    event = assert_stopped(guarded, "call", guarded.symbol("bystander_reset", "bystander"), BALANCE)
    assert (event["access"], event["owner"]) == ("call", "bystander")
    assert event["target"].startswith("bystander_reset+0x0/")
    assert event["source"].startswith("fault_call+")


def test_other_bad_call_targets(guarded):
    middle_of_a_gate = bystander_entry(guarded) + 4
    monitor = guarded.symbol("kofferdam_switch", "kofferdam")
    for target in (middle_of_a_gate, monitor, guarded.symbol("vfs_read") + 1):
        assert assert_stopped(guarded, "call", target, BALANCE)["access"] == "call"


def test_calling_an_entry_works_and_keeps_stack_arguments(plain, guarded):
    for guest in (plain, guarded):
        before = int(guest.run(f"cat {BALANCE}"))
        assert commit(guest, "call", bystander_entry(guest)).status == 0
        assert fault_result(guest) == 123456789
        assert int(guest.run(f"cat {BALANCE}")) == before + 1


def test_a_compartment_that_another_calls_has_its_own_rights(plain, guarded):
    def after_a_stray_write(guest):
        stray, before = "/sys/module/bystander/parameters/stray", guest.run(f"cat {CORE_FILE}")
        guest.run(f"echo {guest.symbol(CORE_VARIABLE)} >{stray}")
        commit(guest, "call", bystander_entry(guest))
        return guest.run(f"echo 0 >{stray}; cat {CORE_FILE}; echo {before} >{CORE_FILE}")

    assert after_a_stray_write(plain) == "7"
    with new_events(guarded) as found:
        assert after_a_stray_write(guarded) != "7"
    assert [event["compartment"] for event in found] == ["bystander"]


def test_rights_come_back_after_another_compartment(guarded):
    address = guarded.symbol(CORE_VARIABLE)
    assert_stopped(guarded, "call_then_write", address, CORE_FILE, bystander_entry(guarded))


def test_rights_come_back_after_a_raise(guarded):
    """Adding a /proc entry's inode number writes the core's data, under a borrow gate."""
    raises = status(guarded)["counters"]["raises"]
    assert_stopped(guarded, "raise_then_write", guarded.symbol(CORE_VARIABLE), CORE_FILE)
    assert status(guarded)["counters"]["raises"] > raises


def test_rights_hold_across_interrupts_and_nmis(guarded):
    before = status(guarded)["counters"]
    value = guarded.run(f"cat {CORE_FILE}")
    with new_events(guarded) as found:
        # QEMU's NMI button is wired to the first CPU.
        fault = fault_command("spin_then_write", guarded.symbol(CORE_VARIABLE), 3000)
        guarded.start(f"taskset 1 sh -c '{fault}'")
        for _ in range(12):
            time.sleep(0.2)
            guarded.qmp("inject-nmi")
        assert guarded.finish().status == KILLED
    after = status(guarded)["counters"]
    assert after["compartment_interrupts"] > before["compartment_interrupts"] + 10
    assert after["compartment_nmis"] > before["compartment_nmis"]
    assert [event["action"] for event in found] == ["killed"]
    assert guarded.run(f"cat {CORE_FILE}") == value


def test_rights_hold_across_preemption(preemptible):
    guest = preemptible
    address, before = guest.symbol(CORE_VARIABLE), status(guest)["counters"]
    guest.run("for cpu in 1 2 3 4; do timeout 5 yes >/dev/null 2>&1 & done")
    assert_stopped(guest, "spin_then_write", address, CORE_FILE, 2000)
    after = status(guest)["counters"]
    assert after["compartment_interrupts"] > before["compartment_interrupts"]
    assert after["violations"] == before["violations"] + 1


def test_a_fault_in_an_interrupt_is_blocked_and_kills_nobody(plain, guarded):
    assert_lands(plain, "timer_write", plain.symbol(CORE_VARIABLE), CORE_FILE)
    value = guarded.run(f"cat {CORE_FILE}")
    with new_events(guarded) as found:
        assert commit(guarded, "timer_write", guarded.symbol(CORE_VARIABLE), 7).status == 0
    assert [(e["compartment"], e["action"]) for e in found] == [("vendor_fault", "blocked")]
    assert guarded.run(f"cat {CORE_FILE}") == value


def test_a_violation_is_logged_and_the_machine_goes_on(plain, guarded):
    time.sleep(5)  # the kernel log takes ten lines in five seconds
    event = assert_stopped(guarded, "write", guarded.symbol(CORE_VARIABLE), CORE_FILE)
    logged = guarded.run("dmesg | grep kofferdam: | tail -1")
    assert all(str(event[field]) in logged for field in ("compartment", "target", "caller", "pid"))
    assert event["target"] in guarded.run("kofferdam-ctl events | tail -1")
    guarded.run("rmmod vendor_fault; kofferdam-ctl load vendor_fault")
    assert guarded.run("/workloads/files") == plain.run("/workloads/files")


def test_a_tasks_name_stays_text(guarded):
    rename = r"printf 'a\033[2J\n\377\"' >/proc/self/comm"
    with new_events(guarded) as found:
        guarded.attempt(f"{rename}; {fault_command('write', guarded.symbol(CORE_VARIABLE))}")
    assert found[0]["task"].startswith(r"a\x1b[2J\x0a\xff")
    assert all(line.isprintable() for line in guarded.run("kofferdam-ctl events").split("\n"))


def test_audit_logs_and_lets_through(guarded):
    with refusing(guarded, "--audit"):
        report = status(guarded)
        assert {item["state"] for item in report["invariants"].values()} == {"off"}
        with new_events(guarded) as found:
            assert_lands(guarded, "write", guarded.symbol(CORE_VARIABLE), CORE_FILE)
            assert_lands(guarded, "memcpy", guarded.symbol("balance", "bystander"), BALANCE)
            assert_lands(guarded, "call", guarded.symbol("bystander_reset", "bystander"), BALANCE)
            assert commit(guarded, "read", guarded.symbol("vfs_read")).status == 0
            assert fault_result(guarded) != 0
        assert {(e["access"], e["action"]) for e in found} == {
            (access, "logged") for access in ("write", "call", "read")
        }
        assert_stopped(guarded, "write", guarded.symbol("kd_enforcing", "kofferdam"), CORE_FILE)
    assert_stopped(guarded, "write", guarded.symbol(CORE_VARIABLE), CORE_FILE)
