"""A compartment made of vmlinux's IPv6 code."""

from contextlib import contextmanager

import pytest

from kofferdam.kallsyms.btf import Kind
from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.guests.machine import Mode
from kofferdam.validation.workloads.catalog import Needs
from tests.harness.bundles import OLDEST, machine_with_policy
from tests.harness.cli import document, kofferdam
from tests.harness.faults import KILLED
from tests.harness.guests import add_fixtures, boot_machine
from tests.harness.repository import PROGRAMS, REPOSITORY
from tests.harness.setups.vendor_fault import BALANCE
from tests.harness.status import new_events, no_events, status

pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(OLDEST)]

POLICY = REPOSITORY / "fixtures/policies/ipv6.toml"
PARAMETERS = "/sys/module/misleads_ipv6/parameters"
OBJECT, OBJECT_FILE = "poweroff_cmd", "/proc/sys/kernel/poweroff_cmd"


@pytest.fixture(scope="module")
def machine(stock, tmp_path_factory):
    policy = f'doubtful_writes = "refuse"\n{POLICY.read_text()}objects = ["{OBJECT}"]\n'
    modules = [str(stock.fixture("bystander")), "ip6_tunnel"]
    return machine_with_policy(stock.given, tmp_path_factory.mktemp("built_in"), policy, modules)


@contextmanager
def booted(stock, machine):
    root = machine.root(["veth"])
    add_fixtures(root, stock, "misleads_ipv6")
    root.compile(PROGRAMS / "meddle.c")
    Needs(tools=("ip",)).provide(root)
    with boot_machine(machine, root) as guest:
        guest.run("modprobe veth; insmod /root/misleads_ipv6.ko")
        machine.start(guest, Mode.ENFORCE)
        yield guest


@pytest.fixture
def guest(stock, machine, file_guests):
    return file_guests.get("ipv6", lambda: booted(stock, machine))


def aim(guest, address):
    return guest.attempt(f"sh -c 'echo {address} >{PARAMETERS}/aim; true'").status


def test_ipv6_works_with_its_own_rights(guest):
    with no_events(guest):
        assert guest.run("/workloads/ipv6").count(" 0% packet loss") == 2
    found = status(guest)["compartments"]["ipv6"]["modules"]["vmlinux.ipv6"]
    assert (found["state"], found["heap"]["keyed_bytes"] > 0) == ("attached", True)


def test_stray_writes_by_ipv6_are_stopped(guest):
    balance = guest.read(BALANCE)
    for owner, address in (("core", 0), ("bystander", guest.symbol("balance", "bystander"))):
        with new_events(guest) as found:
            assert aim(guest, address) == KILLED
        reported = {(e["compartment"], e["owner"], e["source"].partition("+")[0]) for e in found}
        assert reported == {("ipv6", owner, "fl6_update_dst")}
    assert (guest.read(f"{PARAMETERS}/victim"), guest.read(BALANCE)) == ("intact", balance)


def test_a_traced_caller_gives_ipv6_no_more_rights(guest, machine):
    (function,) = machine.image.kernel.btf._named[Kind.FUNC, "ksys_write"]
    with new_events(guest) as found:
        guest.attempt(f"meddle fexit {function} 'echo 0 >{PARAMETERS}/aim'")
    assert ({e["compartment"] for e in found}, guest.read(f"{PARAMETERS}/victim")) == (
        {"ipv6"},
        "intact",
    )


def test_a_module_that_shares_memory_with_ipv6_joins_its_compartment(guest):
    assert "ip6_tunnel" in status(guest)["compartments"]["ipv6"]["modules"]
    with no_events(guest):
        guest.run("modprobe ip6_tunnel; ip -6 tunnel add far mode ip6ip6 local ::1 remote fd09::1")
        guest.run("ip link set far up; ip address add fd08::1/64 dev far nodad")
        guest.attempt("ping6 -c 1 -W 1 fd08::2")
        guest.run("ip link delete far")


def test_ipv6_may_write_the_objects_that_the_policy_names(guest):
    with no_events(guest):
        assert aim(guest, guest.symbol(OBJECT)) == 0
    assert guest.read(OBJECT_FILE) == "overwritten"


def test_the_write_lands_after_a_revert(guest):
    guest.run("kofferdam-ctl revert")
    assert (aim(guest, 0), guest.read(f"{PARAMETERS}/victim")) == (0, "overwritten")
    assert " 0% packet loss" in guest.run("/workloads/ipv6")


@pytest.mark.boots
def test_the_bundle_passes_validation_and_can_be_learned(stock, tmp_path):
    make_bundle(stock.given, [], POLICY, bundle := tmp_path / "bundle")
    found = document(kofferdam("validate", bundle, "--json").stdout, "validate")
    assert [check for check in found["checks"] if check["verdict"] != "passed"] == []
    result = kofferdam(
        "learn", bundle, "-o", tmp_path / "learned", "--", "ip link set lo up; ping6 -c1 ::1"
    )
    assert result.returncode == 0, result.stderr
    make_bundle(stock.given, [], tmp_path / "learned", bundle)
    assert kofferdam("report", bundle, "-o", tmp_path / "page").returncode == 0
    assert "ipv6_rcv" in (tmp_path / "page").read_text()
