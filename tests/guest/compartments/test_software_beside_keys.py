"""On a CPU with PKS, some compartments have software checks and others have keys."""

from functools import partial

import pytest

from kofferdam.bundle.manifest import Bundle
from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.guests.machine import Mode
from kofferdam.validation.validate.checks import Verdict
from kofferdam.validation.validate.targets import Addresses
from kofferdam.validation.validate.witness_checks import witness_checks
from kofferdam.validation.witness.creds import task_layout
from kofferdam.validation.witness.memory import stopped
from tests.harness.bundles import NEWEST, machine_of_fixtures
from tests.harness.faults import KILLED, Driver, request_line
from tests.harness.guests import boot_machine
from tests.harness.setups.incident import DENY_LOADING, Outcome, policy
from tests.harness.setups.vendor_fault import (
    BALANCE,
    CORE_FILE,
    CORE_VARIABLE,
    LANDED,
    STOPPED,
    assert_stopped,
    bystander_entry,
    commit,
    fault_result,
    stray_write,
)
from tests.harness.status import cost_of, new_events, no_events, status

pytest_plugins = ["tests.harness.setups.incident_guests"]
pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(NEWEST)]

SOFTWARE = 'enforcement = "software"'
CHECKED = dict.fromkeys(("storage", "vendor_fault", "vendor_table"), SOFTWARE)
POLICIES = {
    "plain": policy(**CHECKED),
    "rules": policy(
        '[outside]\non_sensitive = "refuse"',
        **CHECKED | {"vendor_fault": f'{SOFTWARE}; {DENY_LOADING}; doubtful_writes = "refuse"'},
    ),
}


@pytest.fixture(scope="module")
def mixed_bundles(stock, installed, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("mixed"), tmp_path_factory.mktemp("policies")
    for name, text in POLICIES.items():
        (source / name).write_text(text)
        given = stock.given._replace(modules=installed.folder)
        make_bundle(given, [], source / name, folder / name)
    return folder


@pytest.fixture(params=[pytest.param("attached", marks=pytest.mark.boots), "rewritten"])
def mixed(request, file_guests, boot, mixed_bundles):
    booted = partial(boot, rewritten=request.param == "rewritten", bundles=mixed_bundles)
    target = file_guests.get(request.param, booted)
    target.use("plain")
    return target


@pytest.mark.parametrize(
    "fault", ["write", "memcpy", "indirect_memcpy", "locked_write", "vector_write"]
)
def test_a_stray_write_is_stopped(mixed, fault):
    assert assert_stopped(mixed, fault, mixed.symbol(CORE_VARIABLE), CORE_FILE)["owner"] == "core"
    event = assert_stopped(mixed, fault, mixed.symbol("balance", "bystander"), BALANCE)
    assert event["owner"] == "bystander"


def test_its_crossings_write_no_pkrs(mixed):
    def cost(line):
        """A false alarm of the filter costs two writes, and depends on where pages lie."""
        before = status(mixed)["counters"]["slow_checks"]
        writes = cost_of(mixed, f"for i in $(seq {{}}); do {line}; done", 300)
        print(alarms := status(mixed)["counters"]["slow_checks"] - before)
        return writes - 2 * alarms

    assert cost(request_line("vendor_table", "store", 3)) < 100
    assert cost(request_line("vendor_heap", "read", mixed.symbol("jiffies"))) > 500


def test_calls_go_both_ways_between_keys_and_software_checks(mixed):
    with no_events(mixed):
        assert commit(mixed, "call", bystander_entry(mixed)).status == 0
        assert fault_result(mixed) == 123456789
        with mixed.mounted():
            mixed.run("cp /bin/busybox /mnt; cmp /bin/busybox /mnt/busybox")
        assert mixed.run("/workloads/network").startswith("download intact")
    assert_stopped(mixed, "call", mixed.symbol("vfs_read") + 1, BALANCE)


def test_a_compartment_with_keys_cannot_write_one_with_software_checks(mixed):
    address = mixed.symbol("number", "vendor_fault")
    with new_events(mixed) as found:
        Driver(mixed, "vendor_heap").commit("write", address, 7)
    assert [(e["compartment"], e["owner"]) for e in found] == [("vendor_heap", "vendor_fault")]


def test_code_stays_unreadable_and_credentials_sealed(mixed, kernel):
    layout = task_layout(kernel, mixed.symbol)
    with stopped(mixed.guest) as view:
        snapshot = view.snapshot(with_code=False)
        first = snapshot.word(view.ram, layout.init_task + layout.tasks) - layout.tasks
        cred = snapshot.word(view.ram, first + kernel.field("task_struct", "cred").offset)
    for fault in ("write", "memcpy"):
        event = assert_stopped(mixed, fault, cred + kernel.field("cred", "sgid").offset, BALANCE)
        assert event["owner"] == "credentials"
    assert mixed.run("grep Gid /proc/1/status").split()[3] == "0"
    mixed.use("rules")
    assert assert_stopped(mixed, "read", mixed.symbol("kfree"), BALANCE)["access"] == "read"


def test_a_rule_comes_and_goes_and_the_module_reloads(mixed):
    is_attached = mixed.modules()["vendor_fault"]["state"] == "attached"
    load = "modprobe" if is_attached else "/bundles/plain/kofferdam-ctl load"
    for name, fate in (("rules", KILLED), ("plain", 0)):
        mixed.use(name)
        assert commit(mixed, "load", 0).status == fate
        mixed.run(f"rmmod vendor_fault; {load} vendor_fault")
        assert (commit(mixed, "load", 0).status, stray_write(mixed)) == (fate, STOPPED)


def test_status_and_the_witness_agree_on_what_is_in_force(mixed, mixed_bundles, kernel):
    report = status(mixed)
    assert {name for name, c in report["compartments"].items() if c["software"]} == {*CHECKED}
    assert "software checks for 3 compartments" in report["enforced"]
    assert "memory keys for 5 compartments" in report["enforced"]
    assert all(name in report["invariants"]["I1"]["reason"] for name in CHECKED)
    addresses = Addresses(mixed.guest, kernel, Bundle.open(mixed_bundles / "plain"), 60)
    checks = list(witness_checks(mixed.guest, addresses, report))
    assert {"filter", "code", "sequences"} <= {check.name for check in checks}
    assert [check for check in checks if check.verdict is not Verdict.PASSED] == []


@pytest.mark.boots
def test_a_strict_neighbour_keeps_its_private_memory(stock, tmp_path):
    groups = {name: [name] for name in ("vendor_fault", "bystander")}
    strict = 'level = "strict"; private_memory = "hidden"'
    text = policy(compartments=groups, vendor_fault=SOFTWARE, bystander=strict)
    machine = machine_of_fixtures(stock, tmp_path, text, groups)
    with boot_machine(machine, machine.root(()), Mode.ENFORCE) as guest:
        assert stray_write(guest) == stray_write(guest, "memcpy") == STOPPED
        for fault in ("write", "memcpy", "read"):
            assert_stopped(guest, fault, guest.symbol("balance", "bystander"), BALANCE)
        assert_stopped(guest, "write", guest.symbol("__this_module", "bystander"), BALANCE)
        with no_events(guest):
            assert commit(guest, "call", bystander_entry(guest)).status == 0
            assert fault_result(guest) == 123456789


def test_gates_only_and_revert_and_back(mixed):
    mixed.run(mixed.apply_command("rules", "--gates-only"))
    assert (commit(mixed, "load", 0).status, stray_write(mixed)) == (KILLED, LANDED)
    mixed.run(mixed.apply_command("plain"))
    assert stray_write(mixed) == STOPPED
    mixed.revert()
    assert stray_write(mixed) == LANDED
    assert "kofferdam_copy" not in mixed.run("cat /proc/modules")
    mixed.use("plain")
    assert (stray_write(mixed), mixed.table("store", 3)) == (STOPPED, [Outcome(0)])
