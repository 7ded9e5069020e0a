"""vendor_fault, which commits most faults, and its victims: a core variable and `bystander`."""

from tests.harness.faults import KILLED, AddressDriver, watching

BALANCE = "/sys/module/bystander/parameters/balance"
# A plain int in the core's static data, and the file that shows its value.
CORE_VARIABLE, CORE_FILE = "vm_swappiness", "/proc/sys/vm/swappiness"
# What a stray write stores.
MARK = 7
# The outcomes of a fault: the status of its shell, and whether it had its effect.
LANDED, STOPPED, DROPPED = (0, True), (KILLED, False), (0, False)


def _driver(guest=None):
    return AddressDriver(guest, "vendor_fault")


def fault_command(fault, address, number=0):
    return _driver().command(fault, address, number)


def commit(guest, fault, address, number=0):
    return _driver(guest).commit(fault, address, number)


def fault_result(guest):
    return _driver(guest).result()


def bystander_entry(guest):
    return int(guest.run("cat /sys/module/bystander/parameters/entry"))


def stray_write(guest, fault="write"):
    """Aim a fault at the core variable, and return its outcome."""
    with watching(guest, CORE_FILE) as changed:
        result = commit(guest, fault, guest.symbol(CORE_VARIABLE), MARK)
    return result.status, *changed


def assert_lands(guest, fault, address, shown_in, number=MARK):
    with watching(guest, shown_in) as changed:
        result = commit(guest, fault, address, number)
    assert (result.status, result.stdout, changed) == (0, "survived\n", [True])


def assert_stopped(guest, fault, address, shown_in, number=MARK):
    """The write or call has no effect, its task dies, and one event reports it."""
    before = guest.read(shown_in)
    event = _driver(guest).stopped(fault, address, number)
    assert guest.read(shown_in) == before
    assert (event["compartment"], event["action"]) == ("vendor_fault", "killed")
    assert (event["task"], event["caller"].endswith("[vendor_fault]")) == ("sh", True)
    assert int(event["address"], 16) == address
    return event
