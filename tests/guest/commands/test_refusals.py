"""On the target, what cannot work is refused by name, with nothing changed."""

import shutil

import pytest

from kofferdam.bundle.sign import sign_bundle
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.guests.stock import StockKernel, kernel_list
from kofferdam.validation.witness.memory import observe
from tests.harness.bundles import OLDEST
from tests.harness.cli import document, key_pair
from tests.harness.guests import boot_standard

pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(OLDEST)]

STATE = "cut -d' ' -f1 /proc/modules; cat /proc/sys/kernel/tainted"


def assert_refused(guest, status, check, *words, ctl="kofferdam-ctl"):
    before, text = guest.run(STATE), observe(guest).kernel_text()
    checked = guest.attempt(f"{ctl} check --json")
    report = document(checked.stdout, "check")
    assert (checked.status, report["ok"]) == (status, False)
    assert [item["name"] for item in report["checks"] if not item["ok"]] == [check]

    result = guest.attempt(f"{ctl} apply")
    assert (result.status, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert all(word in result.stderr for word in words), result.stderr
    after = observe(guest)
    assert (guest.run(STATE), after.pks_enabled) == (before, [False, False])
    assert after.kernel_text() == text


def without_copies(guest):
    """The kofferdam-ctl of a bundle whose modules could not be copied."""
    guest.run("rm -rf /tmp/keys; cp -r /bundle /tmp/keys")
    guest.run("""sed -i 's/"copy":/"why_no_copy":/' /tmp/keys/manifest.json""")
    return "/tmp/keys/kofferdam-ctl"


def test_check_passes_and_changes_nothing(bare):
    before = bare.run(STATE)
    assert document(bare.run("kofferdam-ctl check --json"), "check")["ok"]
    assert bare.run(STATE) == before


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ("printf x | dd of=kofferdam.ko bs=1 seek=5000 conv=notrunc", "kofferdam.ko"),
        ("truncate -s 100 modules/vfat.ko", "modules/vfat.ko"),
        ("rm kofferdam_kpatch.ko", "kofferdam_kpatch.ko"),
        ("truncate -s 200 manifest.json", "manifest.json"),
        ('sed -i \'s/"format": 1/"format": 2/\' manifest.json', "format 2"),
    ],
)
def test_a_damaged_bundle(bare, damage, named):
    bare.run(f"rm -rf '/tmp/a copy'; cp -r /bundle '/tmp/a copy'; cd '/tmp/a copy'; {damage}")
    assert_refused(bare, 2, "bundle", named, ctl="'/tmp/a copy/kofferdam-ctl'")


def test_a_cpu_with_fred_gets_software_checks(bare):
    """No emulator here has FRED, so this shows only that its flag in /proc/cpuinfo is heeded."""
    bare.run("sed '/^flags/s/$/ fred/' /proc/cpuinfo >/tmp/cpuinfo")
    bare.run("mount --bind /tmp/cpuinfo /proc/cpuinfo")
    try:
        assert document(bare.run("kofferdam-ctl check --json"), "check")["software"]
        assert_refused(bare, 3, "fred", "fred=off", ctl=without_copies(bare))
    finally:
        bare.run("umount /proc/cpuinfo")


def test_a_cpu_without_pks(stock, machine):
    with boot_standard(stock, machine, cpu="max,-pks") as guest:
        assert document(guest.run("kofferdam-ctl check --json"), "check")["software"]
        assert_refused(guest, 3, "pks", "no PKS", "software checks", ctl=without_copies(guest))
        # The gatekeeper does not rely on kofferdam-ctl's check.
        guest.run("insmod /bundle/kofferdam.ko; ! insmod /bundle/kofferdam_policy.ko")
        policy = machine.bundle.manifest["policy"]["identity"]
        assert "no PKS" in guest.attempt(f"probe apply {policy}").stdout
        assert observe(guest).pks_enabled == [False, False]


@pytest.mark.parametrize(
    "option", ["module.sig_enforce=1", pytest.param("lockdown=integrity", marks=pytest.mark.boots)]
)
def test_an_untrusted_bundle(stock, machine, option, tmp_path):
    signed = shutil.copytree(machine.bundle.folder, tmp_path / "signed")
    key, certificate = key_pair(tmp_path)
    sign_bundle(signed, str(key), certificate, "sha256")
    root = machine.root(only=[])
    root.copy(signed, "signed")
    with boot_qemu(machine.kernel, root, options=option) as guest:
        assert_refused(guest, 3, "loading", "unsigned", "kofferdam sign", "reboot")
        steps = "mokutil --import /signed/signer.der", "reboot"
        assert_refused(guest, 3, "loading", *steps, ctl="/signed/kofferdam-ctl")


def test_a_wrong_kernel_or_gate_table(stock, machine, machine_for):
    other = next(s for s in map(StockKernel.fetch, kernel_list()) if s != stock)
    root = machine.root(only=[])
    root.copy(machine_for(other).bundle.folder, "other")
    # Another build of the same release: the loader takes it, and only the build ID tells.
    image = (machine.bundle.folder / "kofferdam.ko").read_bytes()
    build_id = bytes.fromhex(machine.bundle.manifest["kernel"]["build_id"])
    assert build_id in image
    root.add_file("rebuilt.ko", image.replace(build_id, build_id[::-1]))
    root.add_file("damaged.ko", image.replace(b"vendor_fault", b"vendor_fauld"))
    with boot_qemu(machine.kernel, root) as guest:
        assert_refused(guest, 3, "kernel", other.release, stock.release, ctl="/other/kofferdam-ctl")
        assert guest.attempt("insmod /rebuilt.ko").status != 0
        assert "another build of the kernel" in guest.run("dmesg")
        assert guest.attempt("insmod /damaged.ko").status != 0
        assert "the gate table is damaged" in guest.run("dmesg")


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("load vfat", 1, "apply first"),
        ("load ext4", 2, "not in this bundle"),
        ("load", 2, "a name is missing"),
        ("apply --force", 2, "unexpected --force"),
        ("status extra", 2, "unexpected extra"),
        ("status >/dev/full", 1, "could not be written"),
        ("release vfat", 1, "protection is off"),
        ("lock", 1, "nothing to lock"),
        ("seal", 2, "no command seal"),
    ],
)
def test_wrong_usage(bare, command, status, cause):
    before = bare.run(STATE)
    result = bare.attempt(f"kofferdam-ctl {command}")
    assert (result.status, result.stdout) == (status, "")
    assert cause in result.stderr
    assert bare.run(STATE) == before
