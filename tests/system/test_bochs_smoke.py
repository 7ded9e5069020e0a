"""CI's one boot on a CPU that enforces IBT, as all hardware with PKS does. QEMU does not."""

import pytest

from kofferdam.validation.guests.bochs import boot_bochs
from tests.harness.guests import attach_symbols
from tests.harness.setups.vendor_fault import (
    CORE_FILE,
    CORE_VARIABLE,
    assert_lands,
    assert_stopped,
    bystander_entry,
    commit,
    fault_result,
)
from tests.harness.status import no_events

pytestmark = pytest.mark.guest

SECONDS = 900
MOUNT = "mount -o loop /tmp/disk /mnt"


@pytest.fixture
def guest(newest, machine_for):
    machine = machine_for(newest)
    with boot_bochs(machine.kernel, machine.root(only=["nls_cp437", "nls_ascii"])) as guest:
        attach_symbols(guest, machine)
        yield guest


def test_gates_and_keys_under_ibt(guest):
    assert "Indirect Branch Tracking enabled" in guest.run("dmesg | grep 'CET detected'")
    load = "for name in vendor_fault bystander loop vfat; do kofferdam-ctl load $name; done"
    guest.run(f"kofferdam-ctl apply; {load}", SECONDS)
    with no_events(guest):
        guest.run(f"truncate -s 8M /tmp/disk; mkfs.vfat /tmp/disk; {MOUNT}", SECONDS)
        guest.run(f"cp /bin/sh /mnt; umount /mnt; {MOUNT}; cmp /bin/sh /mnt/sh", SECONDS)
        # An indirect call from one compartment into another's entry gate.
        assert commit(guest, "call", bystander_entry(guest)).status == 0
        assert fault_result(guest) == 123456789
    assert_stopped(guest, "write", guest.symbol(CORE_VARIABLE), CORE_FILE)
    guest.run("kofferdam-ctl revert; umount /mnt", SECONDS)
    assert_lands(guest, "write", guest.symbol(CORE_VARIABLE), CORE_FILE)
