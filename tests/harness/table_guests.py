"""Guests in which page tables are made, moved and freed by the thousand."""

from contextlib import contextmanager
from pathlib import Path

from kofferdam.retrofit.command import make_bundle
from kofferdam.support import host
from kofferdam.validation.bench.suite import MEASURE
from kofferdam.validation.guests.machine import Machine
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.witness.tables import landmarks, table_keys
from tests.harness.support import PROGRAMS, attach_symbols, status

FIXTURES = ("table_burst", "gdt_loads", "stalls_a_call")
STALL = "/sys/module/stalls_a_call/parameters"


def sealing_machine(stock, folder):
    (folder / "policy").write_text("format = 1\n[seal]\npage_tables = true\n")
    make_bundle(stock.given, ["dummy"], folder / "policy", folder / "bundle")
    return Machine.of(folder / "bundle")


@contextmanager
def booted(stock, machine, **settings):
    root = machine.root(["nls_ascii", "nls_cp437", "nls_iso8859_1", "veth"])
    for name in FIXTURES:
        root.copy(stock.fixture(name), f"root/{name}.ko")
    root.add_program(Path(host.require("chrt")), "usr/bin/chrt")
    root.compile(PROGRAMS / "tables.c")
    root.compile(MEASURE)
    with boot_qemu(machine.kernel, root, **settings) as guest:
        attach_symbols(guest, machine)
        yield guest


@contextmanager
def running(guest, command):
    """A command of tables.c, which must still be there at the end of the block."""
    pid = guest.run(command, 600)
    yield
    guest.run(
        f"! grep -q zombie /proc/{pid}/status && kill -9 {pid};"
        f"while grep -qs VmPTE /proc/{pid}/status; do sleep 0.1; done; sleep 0.3"
    )


def tables(guest):
    return status(guest)["page_tables"]


def witnessed_keys(guest, machine):
    """The keys that any table has, as seen from outside."""
    found = table_keys(guest, landmarks(machine.image.kernel, guest.symbol))
    return set().union(*found.values())


def stall(guest, machine, function, task, command):
    """Start a command, and return once its task sleeps at the entry of that function."""
    name = machine.image.kernel.spelling(function)
    guest.run(f"insmod stalls_a_call.ko function={name} task={task}")
    guest.run(f"{command}\nuntil grep -q Y {STALL}/stalled; do sleep 0.1; done")


def resume(guest):
    guest.run(f"echo >{STALL}/resume")
