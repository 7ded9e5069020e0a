"""Credentials: each fault lands on stock and is stopped, and every proper change goes through."""

import errno
from statistics import median

import pytest

from kofferdam.sgt.keys import Key
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.witness.creds import cred_keys, task_layout
from tests.harness.bundles import OLDEST
from tests.harness.faults import KILLED, fault_line
from tests.harness.setups.privileged import assert_instruction_lands, assert_left_out
from tests.harness.setups.seals import (
    INSIDE,
    OUTSIDE,
    STORM,
    attempt,
    both_ways,
    bundle_for,
    each_work,
    started,
    stopped,
    variable,
)
from tests.harness.setups.vendor_fault import BALANCE, assert_lands, assert_stopped
from tests.harness.status import new_events, no_events, status

pytest_plugins = ["tests.harness.setups.seals"]
pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(OLDEST)]

STRANGER = "4242"
HELPER = (
    "printf '#!/bin/sh\\nid -u >/tmp/helped' >/tmp/helper; chmod +x /tmp/helper; rm -f /tmp/helped;"
    "echo '|/tmp/helper' >/proc/sys/kernel/core_pattern; sh -c 'kill -SEGV $$' 2>/dev/null || :;"
    "until [ -s /tmp/helped ]; do sleep 0.1; done; echo core >/proc/sys/kernel/core_pattern;"
    "cat /tmp/helped"
)
OVERLAY = (
    "modprobe overlay; cd $(mktemp -d); mount -t tmpfs none .; cd $PWD; mkdir -m777 l u w m;"
    "echo low >l/a; chmod 666 l/a; mount -t overlay none -o lowerdir=l,upperdir=u,workdir=w m;"
    "su nobody -c 'echo high >>m/a; touch m/b'; cat u/a; stat -c %u u/b; umount m"
)
# Each kind of work: its command, and how its output ends.
WORK = {
    "every call": ("identity ids", "CapAmb:\t0000000000000001\n12"),
    "threads": ("identity threads", "30"),
    "keyrings": ("identity keys", "1 1"),
    "namespaces": ("identity spaces", "65534"),
    "a helper of the kernel's": (HELPER, "0"),
    "a fork storm": (f"{STORM.format(100)}; echo $?", "0"),
    "overlay": (OVERLAY, "low\nhigh\n65534"),
}


def offset_of(pair, member):
    return pair.machine.image.kernel.field("cred", member).offset


def early(guest):
    return int(guest.read("/tmp/early"))


def counted(guest, work):
    before = status(guest)["credentials"]
    guest.run(work)
    after = status(guest)["credentials"]
    return {name: after[name] - before[name] for name in ("openings", "faults")}


def usual_openings(guest, work):
    """The median count of the sealed key's openings. Other tasks add to that counter too."""
    return median(counted(guest, work)["openings"] for _ in range(3))


def keys_of(pair, guest):
    guest.run("true")
    return cred_keys(guest, task_layout(pair.machine.image.kernel, guest.symbol))


def assert_all_keyed(pair):
    found = keys_of(pair, pair.guest)
    assert set().union(*found.values()) == {Key.SEALED}
    assert status(pair.guest)["credentials"]["unkeyed"] == 0
    return len(found)


@both_ways
class TestCredentials:
    def test_the_witness_finds_every_cred_keyed_and_none_on_stock(self, pair, guest):
        idle = assert_all_keyed(pair)
        assert status(guest)["credentials"]["adopted"] > 0.8 * idle > 30
        guest.run("for i in $(seq 30); do tail -f /dev/null >/dev/null 2>&1 & done")
        assert assert_all_keyed(pair) > idle + 25
        guest.run("killall tail")
        assert set().union(*keys_of(pair, pair.stock).values()) == {Key.HEAP}

    @pytest.mark.parametrize("module", [INSIDE, OUTSIDE])
    @pytest.mark.parametrize(
        ("fault", "member", "whose"),
        [
            ("cred", "euid", lambda _: 0),
            ("cred", "cap_effective", lambda _: 0),
            ("cred", "usage", lambda _: 0),
            ("cred", "suid", early),
            ("files_cred", "fsuid", early),
        ],
        ids=["identity", "capabilities", "count", "from before", "of no task"],
    )
    def test_writing_a_cred(self, pair, guest, module, fault, member, whose):
        offset = offset_of(pair, member) + 3 * (member == "usage")
        event = stopped(pair, module, fault, lambda _: offset, whose)
        assert (event["owner"], event["target"]) == ("credentials", f"cred+{offset:#x}")

    @pytest.mark.parametrize("module", [INSIDE, OUTSIDE])
    def test_a_swapped_pointer_is_caught_before_the_next_call(self, pair, guest, module):
        line = f"rm -f /tmp/made; {fault_line(module, 'swap')}; : >/tmp/made"
        owner = "stat -c %u /tmp/made"
        pair.stock.run(line)
        assert pair.stock.run(owner) == STRANGER
        with new_events(guest) as found:
            assert guest.attempt(line).status == KILLED
        assert [(e["owner"], e["target"]) for e in found] == [("credentials", "task_struct.cred")]
        assert guest.attempt(owner).status

    def test_a_swapped_pointer_is_caught_before_a_32_bit_call(self, pair, guest):
        line = f"identity then 'swap 0 0' /proc/{OUTSIDE}"
        assert pair.stock.run(line) == STRANGER
        with new_events(guest) as found:
            assert guest.attempt(line)[:2] == (KILLED, "")
        assert len(found) == 1

    def test_a_swapped_pointer_in_another_task_is_caught(self, pair, guest):
        line = (
            "rm -f /tmp/go; mkfifo /tmp/go; sh -c 'read x </tmp/go; exit 7' & sleep 0.5;"
            f"{fault_line(OUTSIDE, 'swap_real', 0, '$!')}; : >/tmp/go; wait $! || echo $?"
        )
        assert pair.stock.attempt(line).stdout.split() == ["7"]
        with new_events(guest) as found:
            assert guest.attempt(line).stdout.split() == [str(KILLED)]
        assert [event["target"] for event in found] == ["task_struct.real_cred"]

    @pytest.mark.parametrize("module", [INSIDE, OUTSIDE])
    def test_committing_a_cred_that_was_never_prepared(self, pair, guest, module):
        event = stopped(pair, module, "commit_copy")
        assert (event["access"], event["target"]) == ("call", "commit_creds: not a sealed cred")

    @pytest.mark.parametrize("module", [INSIDE, OUTSIDE])
    def test_a_module_overrides_and_its_counts_fault_only_once(self, pair, guest, module):
        with no_events(guest):
            assert attempt(guest, module, "override") == (True, 0)
            assert attempt(guest, module, "count", 0, early(guest)) == (True, 0)
            again = f"sleep 1; for i in $(seq 5); do {fault_line(module, 'count', 0, 1)}; done"
            assert counted(guest, again)["faults"] == 0
            assert attempt(guest, module, "count", 0, early(guest)) == (True, 0)

    def test_a_rewritten_reference_count_cannot_write_other_memory(self, pair, guest):
        guest.run(f"{fault_line(INSIDE, 'count')}; sleep 1")
        with new_events(guest) as found:
            assert attempt(guest, INSIDE, "count", guest.symbol("panic_on_oops"))[1] == KILLED
        assert {event["owner"] for event in found} == {"core"}

    @pytest.mark.parametrize("name", each_work(WORK, "a fork storm"))
    def test_work_gives_the_stock_result(self, pair, guest, name):
        line, ending = WORK[name]
        expected = pair.stock.run(line)
        assert expected.endswith(ending)
        with no_events(guest):
            assert guest.run(line) == expected

    def test_references_do_not_fault_and_seldom_open_the_key(self, guest):
        assert counted(guest, f"{STORM.format(10)}; ps; identity loop open 500")["faults"] == 0
        # Starting these programs, `status` among them, opens the key about a hundred times.
        start = usual_openings(guest, "identity loop read 1")
        for what in ("read", "write", "stat"):
            assert usual_openings(guest, f"identity loop {what} 20000") < min(200, start + 32), what
        # A kernel that frees files through RCU takes and gives back references in batches.
        assert counted(guest, "identity loop open 20000")["openings"] < 20000 / 8

    @pytest.mark.parametrize(
        "kind", ["heap", "table", "CR3", "PKRS", "gate", "interface", "privilege", "security"]
    )
    def test_each_kind_of_fault_in_the_papers(self, pair, guest, kind):
        """BULKHEAD has the first six, and KDPM the last two."""
        PAPERS[kind](pair)

    def test_audit_lets_through(self, pair, guest):
        guest.run("kofferdam-ctl apply --audit")
        try:
            with new_events(guest) as found:
                assert attempt(guest, INSIDE, "cred", offset_of(pair, "euid")) == (True, 0)
                for fault in ("swap", "commit_copy"):
                    assert guest.run(f"{fault_line(OUTSIDE, fault)}; id -u") == STRANGER
            assert {(e["owner"], e["action"]) for e in found} == {("credentials", "logged")}
            assert len({event["target"] for event in found}) == 3
        finally:
            guest.run("kofferdam-ctl apply")

    @pytest.mark.boots
    def test_the_pool_grows_and_shrinks_while_no_write_lands(self, pair, guest):
        fault = fault_line(OUTSIDE, "cred", offset_of(pair, "euid"))
        landings = f"cat /sys/module/{OUTSIDE}/parameters/landings"
        before = guest.run(landings)
        loop = f'until [ -e /tmp/stop ]; do sh -c "{fault}"; done; touch /tmp/done'
        guest.run(f"rm -f /tmp/stop /tmp/done; taskset 2 sh -c '{loop}' >/dev/null 2>&1 &")
        held = "identity hold 3000 'kofferdam-ctl status | grep ^Credentials'"
        assert int(guest.run(held, 600).split("pool: ")[1].split()[0]) > 500
        guest.run("touch /tmp/stop; until [ -e /tmp/done ]; do sleep 0.1; done; sleep 3")
        assert guest.run(landings) == before
        assert status(guest)["credentials"]["pool_bytes"] < 400 << 10
        assert_all_keyed(pair)

    @pytest.mark.boots
    def test_apply_and_revert_while_creds_change(self, pair, guest):
        work = f"identity ids; identity keys; identity threads; {fault_line(OUTSIDE, 'override')}"
        loop = f"set -e; until [ -e /tmp/stop ]; do {work}; done; touch /tmp/done"
        guest.run(f'rm -f /tmp/stop /tmp/done; sh -c "{loop}" >/dev/null 2>&1 &')
        for _ in range(5):
            guest.run("kofferdam-ctl revert", 300)
            with no_events(guest):
                guest.run("kofferdam-ctl apply; sleep 1", 300)
        guest.run("touch /tmp/stop; until [ -e /tmp/done ]; do sleep 0.1; done")
        assert_all_keyed(pair)

    @pytest.mark.boots
    def test_keys_come_off_for_a_livepatch_of_commit_creds(self, guest):
        with new_events(guest) as found:
            guest.run("insmod replaces_commit.ko")
        try:
            assert ["replaces commit_creds" in event["message"] for event in found] == [True]
        finally:
            guest.run("rmmod replaces_commit; kofferdam-ctl apply")


def _heap(pair):
    def neighbours_object(guest):
        made = "echo kmalloc 200 >/proc/heap_neighbour"
        return int(guest.run(f"{made}; cat /sys/module/heap_neighbour/parameters/result"))

    # heap_neighbour hands the object's address out, so the default would only report the write.
    pair.guest.run("/other/kofferdam-ctl apply")
    try:
        assert stopped(pair, INSIDE, "write", neighbours_object)["owner"] == "heap_neighbour"
    finally:
        pair.guest.run("kofferdam-ctl apply")


def _privileged(fault, target):
    def commit(pair):
        pair.run("[ -e /sys/module/reads_tables ] || insmod reads_tables.ko")
        assert_instruction_lands(pair.stock, fault)
        assert_left_out(pair.guest, fault, target)

    return commit


def _gate(pair):
    stock, guest = (each.symbol("bystander_reset", "bystander") for each in pair[2:])
    assert_lands(pair.stock, "call", stock, BALANCE)
    assert_stopped(pair.guest, "call", guest, BALANCE)


def _interface(pair):
    line = "echo store 8 >/proc/vendor_table; cd /sys/module/vendor_table/parameters; cat result n*"
    assert pair.stock.run(line).split() == ["0", "7"]
    assert pair.guest.run(line).split() == [str(-errno.ERANGE), "0"]


def _from_both(fault, place):
    return lambda pair: [stopped(pair, module, fault, place(pair)) for module in (INSIDE, OUTSIDE)]


PAPERS = {
    "heap": _heap,
    "table": lambda pair: stopped(pair, INSIDE, "table"),
    "CR3": _privileged("root_inline", "CR3"),
    "PKRS": _privileged("pkrs_inline", "PKRS"),
    "gate": _gate,
    "interface": _interface,
    "privilege": _from_both("cred", lambda pair: lambda _: offset_of(pair, "uid")),
    "security": _from_both("write", lambda _: variable("selinux_state")),
}


@pytest.mark.boots
@pytest.mark.parametrize(
    "policy", ["[seal]\ncredentials = false", f'[outside]\ntrusted = ["{OUTSIDE}"]']
)
def test_a_policy_can_leave_credentials_open(newest, tmp_path, policy):
    machine = Machine.of(bundle_for(newest, tmp_path / "bundle", f"format = 1\n{policy}\n", False))
    with started(newest, machine, Mode.ENFORCE) as guest:
        with no_events(guest):
            assert guest.run(f"{fault_line(OUTSIDE, 'commit_copy')}; id -u") == STRANGER
        report = status(guest)
    is_off = "false" in policy
    assert (report["credentials"] is None) == is_off
    assert ("credentials are not" in report["invariants"]["I5"]["reason"]) == is_off


@pytest.mark.boots
@pytest.mark.parametrize("options", ["slub_debug=FZPU,cred*", "kfence.sample_interval=1"])
def test_with_the_slab_allocators_debugging(newest, tmp_path, options):
    machine = Machine.of(bundle_for(newest, tmp_path / "bundle", "format = 1\n", False))
    with started(newest, machine, Mode.ENFORCE, options=options) as guest:
        with no_events(guest):
            guest.run(f"identity ids; identity threads; {STORM.format(200)}", 300)
        assert attempt(guest, OUTSIDE, "cred", 8, early(guest)) == (False, KILLED)
        guest.run("kofferdam-ctl revert; identity ids")
