"""An image that was saved under protection comes back in a new boot, at another address."""

import pytest

from kofferdam.validation.guests.guest import GuestDied
from kofferdam.validation.guests.qemu import boot_qemu
from tests.harness.guests import boot_machine
from tests.harness.kernel_features import assert_keys_in_force
from tests.harness.setups.vendor_fault import CORE_FILE, CORE_VARIABLE, assert_stopped
from tests.harness.status import events, status

pytestmark = [pytest.mark.guest, pytest.mark.boots]

FIND_DISK = "modprobe -qa virtio_pci virtio_blk || true; cat /sys/block/vda/dev >/tmp/disk"
RESUME = "cat /tmp/disk >/sys/power/resume"


def test_resuming_in_a_new_boot(machine, tmp_path):
    disk = tmp_path / "swap"
    with disk.open("wb") as file:
        file.truncate(1 << 30)
    root = machine.root(only=sorted({"virtio_pci", "virtio_blk"} & machine.tree.paths.keys()))
    extra = ["-drive", f"file={disk},format=raw,if=virtio"]
    with boot_machine(machine, root, extra=extra, options="hibernate=nocompress") as first:
        first.run(f"{FIND_DISK}; mkswap /dev/vda; swapon /dev/vda; {RESUME}")
        first.run("kofferdam-ctl apply; kofferdam-ctl load vendor_fault")
        before = status(first)["sequences"]
        with pytest.raises(GuestDied):
            first.run("echo shutdown >/sys/power/disk; echo disk >/sys/power/state; echo back")
    with boot_qemu(machine.kernel, root, extra=extra) as second:
        # The answer comes from the shell of the first boot.
        assert second.run(f"{FIND_DISK}; {RESUME}; echo not resumed") == "back"
        second.symbol = first.symbol
        assert events(second) == []
        assert (status(second)["problems"], status(second)["sequences"]) == ([], before)
        assert_keys_in_force(second)
        assert_stopped(second, "write", second.symbol(CORE_VARIABLE), CORE_FILE)
