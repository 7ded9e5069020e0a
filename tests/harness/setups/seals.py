"""A stock guest and a retrofitted one, with fixtures that aim at what is sealed."""

from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import pytest

from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.bench.suite import MEASURE
from kofferdam.validation.guests import debian
from kofferdam.validation.guests.guest import Guest
from kofferdam.validation.guests.machine import Machine, Mode
from tests.harness.faults import AddressDriver
from tests.harness.guests import add_fixtures, boot_machine
from tests.harness.repository import PROGRAMS

INSIDE, OUTSIDE = "seal_inside", "seal_outside"
POLICY = """format = 1
[seal]
page_tables = {}
include = ["aa_*", "kernel_locked_down", "selinux_state"]
symbols = {{ vm_swappiness = ["proc_dointvec_minmax"], sysctl_max_map_count = [] }}
"""
# core_name_size shares a page with core_pattern, which this policy leaves open.
OTHER_POLICY = """format = 1
doubtful_writes = "refuse"
[seal]
page_tables = {}
exclude = ["core_pattern"]
symbols.core_name_size = []
"""
# The fixtures that test_each_kind_of_fault_in_the_papers needs besides.
OTHERS = ("heap_neighbour", "vendor_privileged", "vendor_fault", "bystander", "vendor_table")
CHECK = """[[check]]
function = "vendor_table:table_store"
argument = 1
type = "s32"
allow = [[0, 7]]
otherwise = "-ERANGE"
"""
NEEDED = (
    "overlay",
    "nls_cp437",
    "nls_ascii",
    "nls_iso8859_1",
    "nls_utf8",
    "veth",
    "virtio_pci",
    "efivarfs",
)
STORM = "for i in $(seq {}); do sleep 2 & done; wait"


class Pair(NamedTuple):
    is_sealed: bool
    machine: Machine
    stock: Guest
    guest: Guest

    def run(self, *arguments, **settings):
        return [guest.run(*arguments, **settings) for guest in (self.stock, self.guest)]


# CI runs the second only for tests that are marked `sealed_in_ci`.
both_ways = pytest.mark.parametrize("is_sealed", [False, True], ids=["default", "sealed"])


def each_work(names, *changing_tables):
    """Parameters for kinds of work. CI runs those that change many page tables sealed too."""
    mark = pytest.mark.sealed_in_ci
    return [pytest.param(name, marks=[mark] * (name in changing_tables)) for name in names]


def bundle_for(stock, folder, policy, is_sealed, others=()):
    (folder.parent / "policy").write_text(
        policy.format(str(is_sealed).lower()) + CHECK * bool(others)
    )
    modules = ["fat", "vfat", "loop", *(str(stock.fixture(name)) for name in (INSIDE, *others))]
    make_bundle(stock.given, modules, folder.parent / "policy", folder)
    return folder


@contextmanager
def started(stock, machine, mode, other=None, **settings):
    root = machine.root([name for name in NEEDED if name in machine.tree.paths])
    add_fixtures(root, stock, OUTSIDE, "reads_tables", "replaces_commit")
    root.compile(PROGRAMS / "identity.c")
    root.compile(PROGRAMS / "probe.c")
    root.compile(PROGRAMS / "meddle.c")
    root.compile(MEASURE)
    root.add_file("etc/passwd", b"root::0:0::/:/bin/sh\nnobody::65534:65534::/:/bin/sh\n")
    root.add_file("etc/group", b"root::0:\nnogroup::65534:\n")
    apparmor = debian.unpacked("apparmor", "bookworm", ["apparmor"], lambda _: False)
    root.add_program(apparmor / "sbin/apparmor_parser", "usr/bin/apparmor_parser")
    if other:
        root.copy(other, "other")
    with boot_machine(machine, root, **settings) as guest:
        guest.run(f"chmod 755 /; chmod 1777 /tmp; insmod {OUTSIDE}.ko")
        # This task's standard input was opened by a process that is gone, whose cred no task has.
        guest.run("sh -c 'exec 3</dev/null; sleep 9999 <&3 >/dev/null 2>&1 & echo $! >/tmp/early'")
        machine.start(guest, mode)
        guest.pause()
        yield guest


@pytest.fixture(scope="session")
def seal_bundles(stock, tmp_path_factory):
    """Gives the machine for POLICY, and the bundle for OTHER_POLICY."""

    @cache
    def make(is_sealed):
        folder = tmp_path_factory.mktemp("seals")
        machine = Machine.of(bundle_for(stock, folder / "bundle", POLICY, is_sealed, OTHERS))
        return machine, bundle_for(stock, folder / "other", OTHER_POLICY, is_sealed, OTHERS)

    return make


@pytest.fixture
def pair(stock, is_sealed, seal_bundles, guests):
    machine, other = seal_bundles(is_sealed)
    plain = guests.get("seals, stock", lambda: started(stock, machine, Mode.STOCK))
    guest = guests.get(f"seals, {is_sealed}", lambda: started(stock, machine, Mode.ENFORCE, other))
    return Pair(is_sealed, machine, plain, guest)


@pytest.fixture
def guest(pair):
    return pair.guest


def _landed(driver):
    return driver.parameter("landed") == "Y"


def attempt(guest, module, fault, address=0, number=0):
    """Whether the fault landed, and the status of its shell."""
    driver = AddressDriver(guest, module)
    ended = driver.commit(fault, address, number).status
    return _landed(driver), ended


def stopped(pair, module, fault, address=lambda _: 0, number=lambda _: 0):
    """The fault lands on stock and is stopped under the bundle. Returns its event.

    `address` and `number` are functions of a guest, since the two guests differ in them.
    """
    assert attempt(pair.stock, module, fault, address(pair.stock), number(pair.stock)) == (True, 0)
    driver = AddressDriver(pair.guest, module)
    event = driver.stopped(fault, address(pair.guest), number(pair.guest))
    assert not _landed(driver)
    assert event["compartment"] == (INSIDE if module == INSIDE else "core")
    return event


def variable(name, offset=0):
    return lambda guest: guest.symbol(name) + offset
