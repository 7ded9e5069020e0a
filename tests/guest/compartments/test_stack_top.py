"""Gates pass every stack argument, and read nothing above the top of any kind of stack."""

from functools import cache

import pytest

from kofferdam.lifter.modules.stack import SLOT, VARIADIC
from kofferdam.validation.guests.qemu import boot_qemu
from tests.harness.bundles import NEWEST, machine_of_fixtures
from tests.harness.status import status

pytestmark = pytest.mark.guest

CALLEE, CALLER = MODULES = "many_arguments", "shallow_caller"
PARAMETERS = f"/sys/module/{CALLER}/parameters"
# One round each in a kernel thread, an interrupt, a softirq and an NMI; then one for each depth.
ALL_RIGHT = "1,1,1,1,512"
POLICY = f"""
format = 1
[compartment.callee]
modules = ["{CALLEE}"]
level = "{{}}"

[[check]]
function = ["{CALLER}:traced_receiver", "{CALLER}:probed_receiver"]
argument = "return"
type = "s64"
allow = [40]
otherwise = -1
"""


@pytest.fixture(scope="module")
def machine_at(stock, tmp_path_factory):
    @cache
    def make(level):
        folder = tmp_path_factory.mktemp("stack_top")
        return machine_of_fixtures(stock, folder, POLICY.format(level), MODULES)

    return make


def rounds(guest):
    return guest.run(f"echo 1 >{PARAMETERS}/run; cat {PARAMETERS}/right")


def assert_right_through_gates(guest):
    before = status(guest)["counters"]["pkrs_writes"]
    assert rounds(guest) == ALL_RIGHT
    report = status(guest)
    # Each of the 512 rounds has entered four times.
    assert report["counters"]["pkrs_writes"] - before >= 2 * 4 * 512
    assert (report["problems"], guest.events()) == ([], [])
    # A copy of all of the variadic function's slots would have passed the top of each stack.
    rooms = guest.read(f"{PARAMETERS}/room").split(",")
    assert max(map(int, rooms)) < SLOT * VARIADIC


@pytest.mark.ci_kernel(NEWEST)
def test_attached_and_rewritten_gates_give_the_stock_results(machine_at):
    machine = machine_at("guarded")
    with boot_qemu(machine.kernel, machine.root()) as guest:
        guest.run(f"modprobe {CALLER}")
        assert rounds(guest) == ALL_RIGHT
        guest.run("kofferdam-ctl apply")
        assert_right_through_gates(guest)
        guest.run(f"rmmod {CALLER} {CALLEE}; kofferdam-ctl load {CALLEE}; modprobe {CALLER}")
        assert "__kofferdam_entry_many_received" in guest.run("grep _many_ /proc/kallsyms")
        assert_right_through_gates(guest)


@pytest.mark.boots
def test_strict_gates_give_the_stock_results(machine_at):
    machine = machine_at("strict")
    with boot_qemu(machine.kernel, machine.root()) as guest:
        guest.run(f"kofferdam-ctl apply; kofferdam-ctl load {CALLEE}; modprobe {CALLER}")
        assert_right_through_gates(guest)
