"""A policy learned on one release and workload holds on another release, for other work."""

import pytest

from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.guests.stock import StockKernel
from tests.harness.bundles import NEWEST, OLDEST
from tests.harness.cli import kofferdam
from tests.harness.status import new_events, no_events

MODULES = ("fat", "vfat", "nf_tables", "nfnetlink")
TRAINING = "modprobe -a loop dummy && /workloads/files && /workloads/dummy"
OTHER_WORK = {
    "attributes": "sizes 100000 100 65536, 2001-02-03",
    "maps": "answered 3, marked 2, recent 2",
}
MOUNT = "truncate -s 16M /tmp/disk; mkfs.vfat /tmp/disk 2>&1; mount -o loop /tmp/disk /mnt"
# For a call that training never made: a command that needs it, and one that shows its effect.
UNTRAINED = {
    "blkdev_issue_discard": ("fstrim /mnt", "awk '$12 == 0 { exit 1 }' $LOOP/stat"),
    "__request_module": (
        "nft 'add table ip t; add chain ip t c; add rule ip t c quota 5 mbytes'",
        "test -d /sys/module/nft_quota",
    ),
}


def bundle_for(stock, folder, isolate=(), policy=None):
    make_bundle(stock.given, isolate, policy, folder)
    return folder


def has_effect(guest, call):
    loop = "LOOP=/sys/block/$(awk '$2 == \"/mnt\" { print substr($1, 6) }' /proc/mounts)"
    return guest.attempt(f"{loop}; {UNTRAINED[call][1]}").status == 0


@pytest.mark.boots
@pytest.mark.parametrize(("learned_on", "enforced_on"), [(OLDEST, NEWEST), (NEWEST, OLDEST)])
def test_a_learned_policy_holds_on_another_release(learned_on, enforced_on, tmp_path):
    audited = bundle_for(StockKernel.fetch(learned_on), tmp_path / "audited", MODULES)
    policy = tmp_path / "learned.toml"
    result = kofferdam("learn", audited, "-o", policy, "--", TRAINING)
    assert result.returncode == 0, result.stderr
    assert len(policy.read_text().splitlines()) < 80

    machine = Machine.of(
        bundle_for(StockKernel.fetch(enforced_on), tmp_path / "next", policy=policy)
    )
    with boot_qemu(machine.kernel, machine.root()) as guest:
        machine.start(guest, Mode.ENFORCE)
        guest.run("modprobe loop")
        with no_events(guest):
            for workload, expected in OTHER_WORK.items():
                assert guest.run(f"/workloads/{workload}") == expected
            guest.run(MOUNT)

        for call, (command, _) in UNTRAINED.items():
            with new_events(guest) as found:
                assert guest.attempt(command).status != 0
            assert {(e["access"], e["target"], e["action"]) for e in found} == {
                ("call", call, "killed")
            }
            assert not has_effect(guest, call)

        guest.run("umount /mnt; rmmod vfat fat nf_tables nfnetlink; kofferdam-ctl revert")
        guest.run(f"modprobe -a {' '.join(MODULES)}; {MOUNT}")
        for call, (command, _) in UNTRAINED.items():
            guest.run(command)
            assert has_effect(guest, call)


@pytest.mark.boots
def test_a_workload_that_fails_leaves_the_policy_as_it_was(newest, tmp_path):
    bundle, policy = bundle_for(newest, tmp_path / "audited", MODULES), tmp_path / "learned.toml"
    policy.write_text("earlier")
    (tmp_path / "work").write_text("exit 7")
    result = kofferdam("learn", bundle, "--copy", tmp_path / "work", "-o", policy, "sh work")
    assert (result.returncode, policy.read_text()) == (1, "earlier")
    assert "status 7" in result.stderr.splitlines()[-1]
