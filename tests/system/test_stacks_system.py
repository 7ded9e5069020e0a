"""A whole Debian system boots, works and passes others' tests under `--isolate all` as on stock."""

import pytest

from kofferdam.retrofit.command import make_bundle
from kofferdam.support import host
from tests.harness.status import status
from tests.harness.systems import external_suites
from tests.harness.systems.debian_system import BIOS, SECONDS, System
from tests.harness.systems.stack_runner import FOLDER, REFUSED, Outcome, Watch

pytestmark = [pytest.mark.guest, pytest.mark.stacks, pytest.mark.wide]

QUESTIONS = {
    "state": "systemctl is-system-running --wait",
    "work": "sh -e /root/services.sh",
    "units": "systemctl list-units --plain --no-legend --type service,mount,socket,swap,target"
    " --state active,failed"
    " | awk '!/kofferdam|systemd-(hostnamed|timedated|machine-id)/ { print $1, $3 }'",
    # The mark of a failed boot is looked for in efivarfs.
    "modules": "awk '!/^(kofferdam|efivarfs)/ { print $1 }' /proc/modules | sort",
    "errors": "journalctl --boot --priority err --output cat | sort -u",
}


def answers(guest):
    return {name: guest.run(line, SECONDS).splitlines() for name, line in QUESTIONS.items()}


def test_every_module_isolated(stock, tmp_path):
    system = System(tmp_path / "system", "initramfs-tools", BIOS, external_suites.PACKAGES)
    make_bundle(stock.given, ["all"], None, tmp_path / "bundle")
    host.run("mkfs.vfat", "-C", tmp_path / "fat", "16384")
    for path in (
        tmp_path / "bundle",
        tmp_path / "fat",
        FOLDER / "services.sh",
        external_suites.sources(),
    ):
        system.put(path, f"/root/{path.name}")

    with system.boot(stock) as guest:
        expected, expected_verdicts = answers(guest), external_suites.run_all(guest, "/root/suites")
        assert [name for name, verdicts in expected_verdicts.items() if verdicts.status] == []
        guest.run("/root/bundle/kofferdam-ctl install", SECONDS)
        guest.run("ln -s /root/bundle/kofferdam-ctl /usr/local/bin", SECONDS)

    with system.boot(stock) as guest:
        found, outcome = answers(guest), Outcome()
        report = status(guest)
        verdicts = external_suites.run_all(guest, "/root/suites")
        Watch(guest).add_to(outcome)
    for access in outcome.allowed:
        print("allowed:", access)
    assert outcome.faults == []
    assert found == expected
    assert verdicts == expected_verdicts

    states = {
        name: module["state"]
        for compartment in report["compartments"].values()
        for name, module in compartment["modules"].items()
        if module["loaded"]
    }
    assert report["mode"] == "enforce"
    assert set(found["modules"]) - states.keys() <= {*REFUSED, "kvm", "kvm_amd", "kvm_intel"}
    # The initramfs loads its drivers before the bundle is applied.
    assert set(states.values()) == {"rewritten", "attached"}
    host.run("e2fsck", "-fn", system.disk)
    host.run("fsck.vfat", "-n", system.get("/root/fat"))
