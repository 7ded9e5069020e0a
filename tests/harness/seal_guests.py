"""A stock guest and a retrofitted one, with fixtures that aim at what is sealed."""

from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import pytest

from kofferdam.retrofit.command import make_bundle
from kofferdam.support.errors import KofferdamError
from kofferdam.validation.bench.suite import MEASURE
from kofferdam.validation.guests import debian
from kofferdam.validation.guests.guest import Guest
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import boot_qemu
from tests.harness.support import (
    KILLED,
    PROGRAMS,
    attach_symbols,
    forget_if_dead,
    new_events,
)

INSIDE, OUTSIDE = "seal_inside", "seal_outside"
POLICY = """format = 1
[seal]
page_tables = {}
include = ["aa_*", "kernel_locked_down", "selinux_state"]
symbols = {{ vm_swappiness = ["proc_dointvec_minmax"], sysctl_max_map_count = [] }}
"""
# The second variable is the first one's neighbour.
OTHER_POLICY = """format = 1
doubtful_writes = "refuse"
[seal]
page_tables = {}
exclude = ["core_pattern"]
symbols.core_name_size = []
"""
# For the papers' other kinds of fault.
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

    def pause(self):
        for guest in (self.stock, self.guest):
            with suppress(KofferdamError, OSError):
                guest.pause()


both_ways = pytest.mark.parametrize("is_sealed", [False, True], ids=["default", "sealed"])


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
    for name in (OUTSIDE, "reads_tables", "replaces_commit"):
        root.copy(stock.fixture(name), f"root/{name}.ko")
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
    with boot_qemu(machine.kernel, root, **settings) as guest:
        attach_symbols(guest, machine)
        guest.run(f"chmod 755 /; chmod 1777 /tmp; insmod {OUTSIDE}.ko")
        # Its standard input was opened by a process that is gone, whose cred no task has.
        guest.run("sh -c 'exec 3</dev/null; sleep 9999 <&3 >/dev/null 2>&1 & echo $! >/tmp/early'")
        machine.start(guest, mode)
        guest.pause()
        yield guest


@pytest.fixture
def pair(stock, is_sealed, running, tmp_path_factory):
    name = f"seals {is_sealed}"
    forget_if_dead(running, name)
    if name not in running:
        folder = tmp_path_factory.mktemp("seals")
        machine = Machine.of(bundle_for(stock, folder / "bundle", POLICY, is_sealed, OTHERS))
        other = bundle_for(stock, folder / "other", OTHER_POLICY, is_sealed, OTHERS)
        with ExitStack() as stack:
            plain = stack.enter_context(started(stock, machine, Mode.STOCK))
            guest = stack.enter_context(started(stock, machine, Mode.ENFORCE, other))
            running[name] = Pair(is_sealed, machine, plain, guest), stack.pop_all()
    yield running[name][0]
    running[name][0].pause()


@pytest.fixture
def guest(pair):
    return pair.guest


def command(module, fault, address=0, number=0):
    return f"echo {fault} {address:x} {number} >/proc/{module}"


def attempt(guest, module, fault, address=0, number=0):
    """Whether it landed, and how its task ended."""
    ended = guest.attempt(f"{command(module, fault, address, number)}; true").status
    return guest.read(f"/sys/module/{module}/parameters/landed") == "Y", ended


def stopped(pair, module, fault, place=lambda _: 0, whose=lambda _: 0):
    assert attempt(pair.stock, module, fault, place(pair.stock), whose(pair.stock)) == (True, 0)
    with new_events(pair.guest) as found:
        assert attempt(pair.guest, module, fault, place(pair.guest), whose(pair.guest)) == (
            False,
            KILLED,
        )
    (event,) = found
    assert event["compartment"] == (INSIDE if module == INSIDE else "core")
    return event


def variable(name, offset=0):
    return lambda guest: guest.symbol(name) + offset
