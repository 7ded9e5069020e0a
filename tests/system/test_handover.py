"""The kernel can hand the machine to another kernel, or to a saved image of itself."""

import pytest

from kofferdam.validation.guests.guest import KERNEL_OPTIONS
from kofferdam.validation.guests.initramfs import Initramfs
from kofferdam.validation.witness.memory import observe
from tests.harness.guests import boot_machine
from tests.harness.kernel_features import assert_keys_in_force
from tests.harness.repository import PROGRAMS
from tests.harness.setups.vendor_fault import (
    CORE_FILE,
    CORE_VARIABLE,
    assert_stopped,
    fault_command,
)
from tests.harness.status import no_events
from tests.harness.systems.matrix_table import BOOTS

pytestmark = pytest.mark.guest


@pytest.fixture
def guest(machine, tmp_path, request):
    """A protected guest of its own, which holds its kernel and a small root for the next one."""
    Initramfs().write(tmp_path / "next")
    root = machine.root(only=[])
    root.compile(PROGRAMS / "probe.c")
    root.copy(machine.kernel, "root/vmlinuz")
    root.copy(tmp_path / "next", "root/next")
    with boot_machine(machine, root, **getattr(request, "param", {})) as guest:
        guest.run("kofferdam-ctl apply; kofferdam-ctl load vendor_fault")
        yield guest


def assert_in_the_next_kernel(guest):
    guest.wait_until_ready(90)
    assert guest.run("cat /proc/cmdline").endswith("second")


@pytest.mark.parametrize(
    "guest",
    [{}, {"options": BOOTS[-1].options, "cpu": BOOTS[-1].cpu}],
    ids=["plain", "mitigated"],
    indirect=True,
)
@pytest.mark.boots
def test_kexec(guest):
    guest.start(f"probe kexec vmlinuz next '{KERNEL_OPTIONS} second'")
    assert_in_the_next_kernel(guest)
    assert observe(guest).pks_enabled == [False, False]


@pytest.mark.parametrize("guest", [{"options": "crashkernel=192M"}], indirect=True)
@pytest.mark.boots
def test_a_panic_in_a_compartment_starts_the_crash_kernel(guest):
    with no_events(guest):
        guest.run(f"probe kdump vmlinuz next '{KERNEL_OPTIONS} nr_cpus=1 reset_devices second'")
    guest.start(fault_command("oops", 0))
    assert_in_the_next_kernel(guest)
    assert guest.run("head -c4 /proc/vmcore") == "\x7fELF"


@pytest.mark.boots
def test_hibernation(guest):
    with no_events(guest):
        assert guest.run("probe hibernate") == "restored"
    assert_keys_in_force(guest)
    assert_stopped(guest, "write", guest.symbol(CORE_VARIABLE), CORE_FILE)
