"""Checks and blocks: what lands on the stock kernel is refused, and good calls pass."""

import errno
import json
from datetime import datetime

import pytest

from kofferdam.lifter.vmlinux.core import CALL_SIZE
from kofferdam.validation.witness.memory import observe
from tests.harness.bundles import OLDEST
from tests.harness.cli import document
from tests.harness.setups.incident import (
    HOOKED,
    LONG_NAME,
    PAST_THE_END,
    REFUSED,
    TABLE,
    Outcome,
    changed_bytes,
    policies,
    summary,
)
from tests.harness.setups.vendor_fault import MARK
from tests.harness.status import new_events, status

pytest_plugins = ["tests.harness.setups.incident_guests"]
pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(OLDEST)]

# Each operation of vendor_table that takes an index: its function, and what it returns.
INDEXED = {
    "store": ("table_store", 0),
    "untraced": ("table_store_untraced", 0),
    "far": ("table_store_far", 1234567),
    "find": ("table_find", 0),
    "submit": ("table_submit", 0),
}
FTRACES_OWN = ("ftrace_call", "ftrace_regs_call")
RING = 256


def test_on_the_stock_kernel_the_index_lands(idle):
    for operation, (_, result) in INDEXED.items():
        assert idle.table(operation, 7, PAST_THE_END) == [Outcome(result), Outcome(result, MARK)]
    assert idle.table("mark", PAST_THE_END) == [Outcome(0, MARK)]
    assert idle.table("twice", 3) == [Outcome(1234, MARK)]
    assert idle.table("submit_at", -4096) == [Outcome(-errno.EFAULT)]
    assert idle.table("mode", 2) + idle.table("flags", 2) == [Outcome(2)] * 2


def assert_indexes_are_checked(target):
    with new_events(target) as found:
        for operation, (_, result) in INDEXED.items():
            outcomes = target.table(operation, 0, 7, PAST_THE_END)
            assert outcomes == [Outcome(result), Outcome(result), Outcome(REFUSED)], operation
    assert [event["target"] for event in found] == [
        f"{f} [vendor_table]" for f, _ in INDEXED.values()
    ]
    assert {(event["action"], event["value"]) for event in found} == {("blocked", "8")}
    assert [event["access"] == "return" for event in found] == [name == "find" for name in INDEXED]


def test_an_index_is_checked_wherever_it_comes_from(confined):
    confined.use("rules")
    assert_indexes_are_checked(confined)
    # The function takes an int, so the upper half of its register means nothing.
    assert confined.table("store", -1, 1 << 32 | 3) == [Outcome(REFUSED), Outcome(0)]
    assert confined.table("mark", 7, PAST_THE_END) == [Outcome(0)] * 2


def test_sets_and_masks(confined):
    confined.use("rules")
    for operation, good, bad in (
        ("mode", [-5, 1, 10, 12], [-6, -4, 0, 2, 9, 13, 1 << 32 | 1]),
        ("flags", [0, 1, 5, 1 << 32 | 4], [2, 7, 1 << 33, -1]),
    ):
        expected = [*map(Outcome, good), *[Outcome(-errno.EINVAL)] * len(bad)]
        assert confined.table(operation, *good, *bad) == expected


def test_a_pointer_that_cannot_be_read_is_refused(confined):
    confined.use("rules")
    # NULL, unmapped, a user's, not canonical, and one whose field wraps round.
    for pointer in (0, -4096, 0x400000, 1 << 62, -2):
        with new_events(confined) as found:
            (outcome,) = confined.table("submit_at", pointer)
        assert (outcome, summary(found)) == (Outcome(REFUSED), [("unreadable", "blocked")])


def test_a_copy_cannot_change_after_the_check(confined):
    confined.use("rules")
    assert confined.table("twice", 3, PAST_THE_END) == [Outcome(1234), Outcome(REFUSED)]


def made(target, *commands):
    """Whether each command works. If not, it must be with the policies' error."""
    results = [target.attempt(command) for command in commands]
    assert all("Too many links" in result.stderr for result in results if result.status), results
    return [result.status == 0 for result in results]


def long_names_work(target):
    with target.mounted():
        folders = made(target, f"mkdir /mnt/{LONG_NAME[1:]}", f"mkdir /mnt/{LONG_NAME}")
    target.run(f"rm -rf /tmp/n*; mkdir /tmp/{LONG_NAME[1:]} /tmp/{LONG_NAME}")
    links = made(target, f"ln -s a /tmp/{LONG_NAME[1:]}/b", f"ln -s a /tmp/{LONG_NAME}/b")
    return folders, links


def test_fields_are_found_through_btf_in_a_module_and_in_vmlinux(idle, confined):
    assert long_names_work(idle) == ([True, True], [True, True])
    confined.use("rules")
    with new_events(confined) as found:
        assert long_names_work(confined) == ([True, False], [True, False])
    assert [(event["target"], event["value"]) for event in found] == [
        ("vfat_mkdir [vfat]", "21"),
        ("vfs_symlink", "21"),
    ]
    assert all("d_name.len" in event["subject"] for event in found)


CHAIN = "add table ip t; add chain ip t c { type filter hook output priority 0; }"


def nft(target, command):
    """nft's error message for a command, which runs in a table of its own."""
    result = target.attempt(f"nft '{CHAIN}; {command}' && nft flush ruleset")
    assert bool(result.status) == bool(result.stderr)
    return result.stderr


def answers(target, address):
    return target.attempt(f"ping -c 1 -W 5 {address}").status == 0


def test_a_block_fails_one_operation_while_the_rest_keep_filtering(idle, confined):
    new_set = "add set ip t s { type ipv4_addr; }"
    assert nft(idle, new_set) == ""
    confined.use("plain")
    confined.run(f"nft '{CHAIN}; add rule ip t c ip daddr {{ 127.0.0.2, 127.0.0.9 }} drop'")
    confined.use("rules")
    with new_events(confined) as found:
        assert "not permitted" in nft(confined, new_set)
    assert set(summary(found)) == {("block", "blocked")}
    assert found[0]["target"] == "nf_tables_newset [nf_tables]"
    confined.run("nft add rule ip t c ip daddr 127.0.0.3 drop")
    assert [answers(confined, f"127.0.0.{host}") for host in (1, 2, 3)] == [True, False, False]
    confined.run("nft flush ruleset")


def test_an_event_says_when_who_and_from_where(confined):
    confined.use("rules")
    before = int(confined.run("date +%s"))
    with new_events(confined) as found:
        pid = confined.run("echo $$; echo store 9 >/proc/vendor_table")
    (event,) = found
    when = datetime.fromisoformat(event["time"]).timestamp()
    assert before <= when <= int(confined.run("date +%s")) + 1
    assert (event["task"], event["pid"], event["value"], event["count"]) == ("sh", int(pid), "9", 1)
    rule = policies()["rules"].splitlines()[event["line"] - 1 :][:2]
    assert any("vendor_table:table_store" in line for line in rule)
    frames = [frame.split("+")[0] for frame in event["stack"]]
    assert frames.index("table_request") < frames.index("vfs_write")
    assert "table_store" in confined.run("kofferdam-ctl events | tail -20")


def hits(target):
    rules = status(target)["rules"]
    assert {rule["state"] for rule in rules} == {"in_force"}
    return next(rule["hits"] for rule in rules if rule["function"] == "table_store")


def test_repeats_are_folded_and_all_counted(attached):
    attached.use("rules")
    before = hits(attached)
    with new_events(attached) as found:
        attached.run("for i in $(seq 300); do echo store 8; done >/proc/vendor_table")
    assert sum(event["count"] for event in found) == hits(attached) - before == 300
    assert len(found) < 30


def test_audit_blocks_nothing(confined):
    confined.use("rules", audit=True)
    with new_events(confined) as found:
        for operation, (_, result) in INDEXED.items():
            assert confined.table(operation, PAST_THE_END) == [Outcome(result, MARK)]
        assert confined.table("submit_at", -4096) == [Outcome(-errno.EFAULT)]
        assert "Linux" in confined.run("cat /proc/version")
    accesses = ("argument", "return", "unreadable", "block")
    assert set(summary(found)) == {(access, "logged") for access in accesses}
    confined.use("rules")
    assert confined.table("store", PAST_THE_END) == [Outcome(REFUSED)]


def test_a_policy_is_replaced_with_no_gap(confined):
    """Both policies refuse what the loop asks for."""
    confined.use("rules")
    assert confined.table("store", 5) == [Outcome(0)]
    identities = {status(confined)["policy"]}
    with confined.held(TABLE, f"echo loop {PAST_THE_END} >/proc/vendor_table") as loop:
        for name in ("narrow", "rules", "narrow"):
            rounds = int(confined.run(f"cat {TABLE}/rounds"))
            confined.use(name)
            assert int(confined.run(f"cat {TABLE}/rounds")) > rounds
    assert (confined.join(loop), confined.run(f"cat {TABLE}/neighbour")) == (0, "0")
    assert status(confined)["policy"] not in identities
    assert confined.table("store", 3, 5) == [Outcome(0), Outcome(-errno.E2BIG)]
    # Nothing of the other policy is left.
    assert confined.table("untraced", PAST_THE_END) == [Outcome(0, MARK)]


def test_a_narrower_register_range(idle, confined):
    """For the second part of a concatenation, nft uses a register number above 4."""
    short = "add rule ip t c ip daddr 127.0.0.2 drop"
    long = "add rule ip t c ip daddr . ip saddr { 127.0.0.2 . 127.0.0.1 } drop"
    assert (nft(idle, short), nft(idle, long)) == ("", "")
    confined.use("narrow")
    with new_events(confined) as found:
        assert nft(confined, short) == ""
        assert "out of range" in nft(confined, long)
    assert set(summary(found)) == {("argument", "blocked")}
    assert found[0]["target"].startswith("nft_parse_register_")


def test_checks_alone_touch_only_their_functions(idle, bundles):
    manifest = json.loads((bundles / "checks_only/manifest.json").read_text())
    starts = [
        idle.symbol(f["function"], f["module"] or None) for f in manifest["policy"]["functions"]
    ]
    before = observe(idle)
    idle.use("checks_only")
    after = observe(idle)
    assert (after.pks_enabled, [m for m in after.mappings if m.key]) == ([False, False], [])
    report = status(idle)
    assert (report["gates_only"], report["kpatch"], report["compartments"]) == (True, "absent", {})
    changed = changed_bytes(before, after)
    # A site may come after an endbr64.
    sites = [set(range(start, start + 4 + CALL_SIZE)) for start in starts]
    assert all(site & changed for site in sites)
    # ftrace also aims its own two calls at its list of callbacks.
    sites += [range(at, at + CALL_SIZE) for at in map(idle.symbol, FTRACES_OWN)]
    assert [f"{at:#x}" for at in sorted(changed.difference(*sites))] == []
    assert_indexes_are_checked(idle)
    idle.revert()
    assert changed_bytes(before, observe(idle)) == set()
    assert idle.run(HOOKED) == ""


def test_lost_events_are_counted(idle):
    idle.use("checks_only")
    # Each of these is another task, so that none is a repeat.
    idle.run(f"for i in $(seq {RING + 20}); do (echo store 8 >/proc/vendor_table); done")
    counters = status(idle)["counters"]
    assert (counters["events"], counters["dropped_events"]) == (RING + 20, 20)
    idle.run("kofferdam-ctl events --json >/tmp/events")
    gap = document(idle.run("head -1 /tmp/events"), "event")
    assert (gap["kind"], gap["count"], idle.run("wc -l </tmp/events")) == (
        "dropped",
        20,
        f"{RING + 1}",
    )


def test_control_is_for_root(attached):
    attached.use("rules")
    for command in ("apply --audit", "revert", "release storage", "lock", "events", "status"):
        result = attached.attempt(f"meddle user 1000 '/usr/bin/kofferdam-ctl {command}'")
        assert (result.status != 0, result.stdout, "root" in result.stderr) == (True, "", True)
    # The gatekeeper does not rely on kofferdam-ctl for this.
    assert "denied" in attached.attempt("meddle user 1000 'cat /proc/kofferdam'").stderr
    report = status(attached)
    assert (report["mode"], report["locked"]) == ("enforce", False)


def test_a_lock_is_final(attached, guests):
    guests.retire(attached)
    attached.use("rules")
    attached.run("kofferdam-ctl lock")
    for command in (
        attached.apply_command("plain"),
        attached.apply_command("rules", "--audit"),
        "kofferdam-ctl release storage",
        "kofferdam-ctl revert",
    ):
        result = attached.attempt(command)
        assert (result.status, "lock" in result.stderr) == (1, True), result
    assert attached.attempt("rmmod kofferdam").status != 0
    report = status(attached)
    assert (report["mode"], report["locked"], report["kpatch"]) == ("enforce", True, "enabled")
    attached.run("rmmod vendor_client vendor_table; modprobe vendor_table")
    assert attached.table("store", 7, PAST_THE_END) == [Outcome(0), Outcome(REFUSED)]
