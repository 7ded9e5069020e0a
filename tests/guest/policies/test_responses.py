"""Call rules, and what follows a violation: log, kill, quarantine and panic."""

import errno

import pytest

from kofferdam.validation.guests.guest import GuestDied
from tests.harness.bundles import OLDEST
from tests.harness.faults import KILLED
from tests.harness.setups.incident import CLIENT, PAST_THE_END, TABLE, Outcome, summary
from tests.harness.setups.vendor_fault import (
    BALANCE,
    DROPPED,
    LANDED,
    MARK,
    STOPPED,
    bystander_entry,
    commit,
    fault_result,
    stray_write,
)
from tests.harness.status import new_events, status

pytest_plugins = ["tests.harness.setups.incident_guests"]
pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(OLDEST)]

IO_ERROR = "Input/output error"


def loads_a_module(target, fault):
    """The shell's status, and whether vendor_fault got veth loaded."""
    return commit(target, fault, 0).status, target.attempt("rmmod veth").status == 0


def calls_the_bystander(target):
    before = target.run(f"cat {BALANCE}")
    result = commit(target, "call", bystander_entry(target))
    return result.status, target.run(f"cat {BALANCE}") != before


def calls_the_table(target):
    result = target.attempt(f"echo {PAST_THE_END} >{CLIENT}/lend")
    neighbour = target.run(f"cat {TABLE}/neighbour; echo 0 >{TABLE}/neighbour")
    return result.status, int(neighbour) == MARK


def test_on_the_stock_kernel_every_call_and_write_lands(idle):
    assert loads_a_module(idle, "load") == loads_a_module(idle, "tail_load") == LANDED
    assert calls_the_bystander(idle) == calls_the_table(idle) == LANDED
    assert stray_write(idle, "timer_write") == stray_write(idle, "locked_write") == LANDED


def test_with_no_rule_a_module_calls_what_it_imports(confined):
    confined.use("plain")
    with confined.no_events():
        assert loads_a_module(confined, "load") == LANDED
        assert calls_the_bystander(confined) == calls_the_table(confined) == LANDED


def test_a_denied_call_is_not_made_and_kills(confined):
    confined.use("rules")
    with new_events(confined) as found:
        assert loads_a_module(confined, "load") == loads_a_module(confined, "tail_load") == STOPPED
    assert summary(found) == [("call", "killed")] * 2
    assert {(e["compartment"], e["target"]) for e in found} == {
        ("vendor_fault", "__request_module")
    }
    assert found[0]["caller"].startswith("fault_load+")
    assert confined.modules()["vendor_fault"]["denied_calls"] > 0


def test_can_call_allows_what_it_lists(confined):
    confined.use("rules")
    with confined.no_events():
        assert calls_the_bystander(confined) == LANDED
        assert confined.run(f"echo 3 >{CLIENT}/lend; cat {CLIENT}/result") == "0"


def test_can_call_refuses_the_rest_and_log_kills_nobody(confined):
    confined.use("narrow")
    with new_events(confined) as found:
        assert calls_the_bystander(confined) == DROPPED
        assert fault_result(confined) == -errno.EPERM
        assert calls_the_table(confined) == DROPPED
        assert loads_a_module(confined, "load") == DROPPED
        assert fault_result(confined) < 0
    assert summary(found) == [("call", "blocked")] * 3
    assert [e["compartment"] for e in found] == ["vendor_fault", "vendor_client", "vendor_fault"]
    assert (found[0]["owner"], found[1]["target"]) == ("bystander", "table_lend")


def test_log_still_blocks_a_write(keyed):
    keyed.use("narrow")
    with new_events(keyed) as found:
        assert stray_write(keyed) == DROPPED
    assert summary(found) == [("write", "blocked")]


def test_kill_waits_for_locks_and_spares_whoever_is_interrupted(keyed):
    keyed.use("plain")
    assert [stray_write(keyed, "locked_write") for _ in range(2)] == [STOPPED] * 2
    assert stray_write(keyed, "timer_write") == DROPPED


def quarantined(target):
    return [name for name, item in status(target)["compartments"].items() if item["quarantined"]]


def assert_shut_until_released(target):
    assert quarantined(target) == ["vendor_fault"]
    with new_events(target) as found:
        result = target.attempt("echo hash | cat >/proc/vendor_fault")
    assert IO_ERROR in result.stderr, result
    assert {(event["compartment"], event["access"]) for event in found} == {
        ("vendor_fault", "entry")
    }
    assert target.table("mode", 3) == [Outcome(3)]
    target.run("kofferdam-ctl release vendor_fault")
    assert quarantined(target) == []
    target.run("echo hash | cat >/proc/vendor_fault")


@pytest.mark.parametrize("fault", ["locked_write", "timer_write"])
def test_a_stray_write_puts_a_compartment_in_quarantine(keyed, fault):
    keyed.use("drastic")
    with new_events(keyed) as found:
        assert stray_write(keyed, fault) == DROPPED
    assert summary(found) == [("write", "quarantined")]
    assert_shut_until_released(keyed)


def test_a_vfat_in_quarantine_fails_and_can_be_unmounted(confined):
    confined.use("drastic")
    with confined.mounted():
        confined.run("cp /bin/busybox /mnt/kept; sync")
        confined.run("echo unwritten >/mnt/dirty")
        with new_events(confined) as found:
            assert confined.attempt("chmod 755 /mnt/kept").status not in (0, KILLED)
        assert summary(found)[0] == ("call", "quarantined")
        assert quarantined(confined) == ["storage"]
        for command in ("mkdir /mnt/folder", "cat /mnt/unseen"):
            assert IO_ERROR in confined.attempt(command).stderr
        confined.run("umount /mnt", timeout=60)
        assert confined.attempt("mount -t vfat -o loop /tmp/disk /mnt").status != 0
        confined.run("kofferdam-ctl release storage; mount -o loop /tmp/disk /mnt")
        confined.run("cmp /bin/busybox /mnt/kept")


def test_release_says_what_is_wrong(attached):
    attached.use("drastic")
    unknown = attached.attempt("kofferdam-ctl release storag")
    assert (unknown.status, "storag" in unknown.stderr) == (2, True)
    needless = attached.attempt("kofferdam-ctl release storage")
    assert "not in quarantine" in needless.stdout + needless.stderr


def test_audit_makes_the_call_and_sets_off_no_response(confined):
    confined.use("drastic", audit=True)
    with new_events(confined) as found:
        assert loads_a_module(confined, "load") == calls_the_table(confined) == LANDED
    assert (summary(found), quarantined(confined)) == ([("call", "logged")] * 2, [])


@pytest.mark.boots
def test_panic(confined, guests):
    guests.retire(confined)
    confined.use("drastic")
    with pytest.raises(GuestDied, match=r"Kernel panic.*vendor_client"):
        calls_the_table(confined)
