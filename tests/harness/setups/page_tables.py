"""Guests in which page tables are made, moved and freed by the thousand."""

from contextlib import contextmanager
from pathlib import Path

from kofferdam.support import host
from kofferdam.validation.bench.suite import MEASURE
from kofferdam.validation.witness.tables import landmarks, table_keys
from tests.harness.bundles import machine_with_policy
from tests.harness.guests import add_fixtures, boot_machine
from tests.harness.repository import PROGRAMS
from tests.harness.status import status

FIXTURES = ("table_burst", "gdt_loads", "stalls_a_call")
STALL = "/sys/module/stalls_a_call/parameters"


def sealing_machine(stock, folder):
    policy = "format = 1\n[seal]\npage_tables = true\n"
    return machine_with_policy(stock.given, folder, policy, ["dummy"])


def booted(stock, machine, **settings):
    root = machine.root(["nls_ascii", "nls_cp437", "nls_iso8859_1", "veth"])
    add_fixtures(root, stock, *FIXTURES)
    root.add_program(Path(host.require("chrt")), "usr/bin/chrt")
    root.compile(PROGRAMS / "tables.c")
    root.compile(MEASURE)
    return boot_machine(machine, root, **settings)


@contextmanager
def running(guest, command):
    """Run a command of tables.c for the block. It must still be alive at the end."""
    pid = guest.run(command, 600)
    yield
    guest.run(
        f"if grep zombie /proc/{pid}/status; then exit 1; fi; kill -9 {pid};"
        f"while grep -qs VmPTE /proc/{pid}/status; do sleep 0.1; done; sleep 0.3"
    )


def tables(guest):
    return status(guest)["page_tables"]


def witnessed_keys(guest, machine):
    """The keys of all page tables, as the witness sees them."""
    found = table_keys(guest, landmarks(machine.image.kernel, guest.symbol))
    return set().union(*found.values())


def stall(guest, machine, function, task, command):
    """Start a command, and return once its task sleeps at the entry of that function."""
    name = machine.image.kernel.spelling(function)
    guest.run(f"insmod stalls_a_call.ko function={name} task={task}")
    guest.run(f"{command}\nuntil grep -q Y {STALL}/stalled; do sleep 0.1; done")


def resume(guest):
    guest.run(f"echo >{STALL}/resume")
