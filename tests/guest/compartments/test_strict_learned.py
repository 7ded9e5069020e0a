"""Stock modules at the strict level, under a policy that was learned from other work."""

import pytest

from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.guests.stock import FIXTURES
from tests.harness.cli import kofferdam
from tests.harness.status import no_events, status

pytestmark = [pytest.mark.guest, pytest.mark.boots]

TRAINING = "modprobe loop && /workloads/attributes && /workloads/maps"
OTHER_WORK = {
    "files": "20 files, checksum ",
    "network": "download intact, port filtered, drop 1, accept 3",
    "dummy": "sent 2, dropped 1",
}


def test_a_learned_policy_holds_for_other_work(stock, tmp_path):
    def bundle(name, policy):
        make_bundle(stock.given, [], policy, tmp_path / name)
        return tmp_path / name

    audited, learned = bundle("audited", FIXTURES / "policies/strict.toml"), tmp_path / "policy"
    result = kofferdam("learn", audited, "-o", learned, "--", TRAINING)
    assert result.returncode == 0, result.stderr
    print(learned.read_text())

    machine = Machine.of(bundle("learned", learned))
    with boot_qemu(machine.kernel, machine.root()) as guest:
        machine.start(guest, Mode.STOCK)
        guest.run("modprobe loop")
        expected = OTHER_WORK | {"files": guest.run("/workloads/files")}
        assert expected["files"].startswith(OTHER_WORK["files"])
        guest.run("rmmod vfat fat nf_tables nfnetlink")
        machine.start(guest, Mode.ENFORCE)
        guest.run("modprobe -a loop dummy virtio_net")
        assert {item["level"] for item in status(guest)["compartments"].values()} == {"strict"}
        assert {name: guest.run(f"/workloads/{name}") for name in expected} == expected
        assert status(guest)["counters"]["violations"] == 0
        with no_events(guest):
            guest.run("rmmod vfat fat nf_tables nfnetlink; kofferdam-ctl status")
        assert guest.run("kofferdam-ctl revert") == "Protection is off."
