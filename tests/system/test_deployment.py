"""Secure Boot, install, collect and the Ansible role, on a whole Debian system."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack

import pytest

from kofferdam.bundle.manifest import Bundle
from kofferdam.retrofit.command import make_bundle
from kofferdam.support import host
from tests.harness.cli import document, key_pair, kofferdam
from tests.harness.repository import REPOSITORY
from tests.harness.setups.vendor_fault import CORE_FILE, CORE_VARIABLE
from tests.harness.systems.debian_system import BIOS, EFI, SECONDS, SECURE_BOOT, System

pytestmark = [pytest.mark.guest, pytest.mark.deployment]

# virtio_blk holds the root file system.
ISOLATED = ("virtio_blk", "dummy")
CTL = "/root/bundle/kofferdam-ctl"
STATE = "cut -d' ' -f1 /proc/modules | sort; cat /proc/sys/kernel/tainted"
FAULT = (
    f"echo write $(grep -m1 ' {CORE_VARIABLE}$' /proc/kallsyms | cut -c-16) 7 >/proc/vendor_fault"
)
MARKS = "find /etc /sys/firmware -iname 'kofferdam*booting*'"
FAILED_BOOT = "an earlier boot with it on did not finish"
UNSIGNED_TAINT = 1 << 13


def bundle_for(stock, folder):
    make_bundle(stock.given, [*ISOLATED, str(stock.fixture("vendor_fault"))], None, folder)
    return folder


def state(guest, ctl=CTL):
    """The mode, and what has become of each module that is loaded."""
    found = document(guest.run(f"{ctl} status --json"), "status")
    assert found["problems"] == []
    modules = (item for c in found["compartments"].values() for item in c["modules"].items())
    return found["mode"], {name: module["state"] for name, module in modules if module["loaded"]}


def assert_protected(guest, ctl=CTL):
    guest.run(f"{ctl} load vendor_fault")
    before = guest.read(CORE_FILE)
    assert guest.attempt(FAULT).status != 0
    assert guest.read(CORE_FILE) == before != "7"


def assert_not_applied(guest, why):
    assert "kofferdam" not in guest.read("/proc/modules")
    assert why in guest.run("dmesg | grep 'kofferdam: not applied'")


def test_secure_boot(newest, tmp_path):
    system = System(tmp_path / "system", "initramfs-tools", SECURE_BOOT)
    bundle = bundle_for(newest, tmp_path / "bundle")
    system.put(bundle, "/root/unsigned")
    key, certificate = key_pair(tmp_path)
    assert kofferdam("sign", bundle, "--key", key, "--cert", certificate).returncode == 0
    system.put(bundle, "/root/bundle")

    with system.boot(newest) as guest:
        assert guest.run("mokutil --sb-state") == "SecureBoot enabled"
        assert "[integrity]" in guest.read("/sys/kernel/security/lockdown")
        before = guest.run(STATE)
        for name, cause in (("unsigned", "kofferdam sign"), ("bundle", "/root/bundle/signer.der")):
            for command in ("apply", "install"):
                result = guest.attempt(f"/root/{name}/kofferdam-ctl {command}")
                assert (result.status, result.stdout) == (3, "")
                assert all(word in result.stderr for word in (cause, "mokutil --import", "reboot"))
        assert guest.run(STATE) == before
        guest.run("printf 'secret\\nsecret\\n' | mokutil --import /root/bundle/signer.der")
    system.confirm_enrolment(newest, "secret")

    with system.boot(newest) as guest:
        assert "[integrity]" in guest.read("/sys/kernel/security/lockdown")
        assert guest.attempt("/root/unsigned/kofferdam-ctl apply").status == 3
        before = guest.run(STATE)
        guest.run(f"{CTL} check")
        assert guest.run(STATE) == before
        guest.run(f"{CTL} apply; {CTL} load dummy", SECONDS)
        assert state(guest) == ("enforce", {"virtio_blk": "attached", "dummy": "rewritten"})
        assert_protected(guest)
        assert not int(guest.read("/proc/sys/kernel/tainted")) & UNSIGNED_TAINT
        guest.run(f"{CTL} install", SECONDS)
    with system.boot(newest) as guest:
        assert state(guest) == ("enforce", {"virtio_blk": "rewritten"})
    with system.boot(newest, "kofferdam=off") as guest:
        assert_not_applied(guest, "kofferdam=off")


def installed(stock, folder, generator, firmware, flags=""):
    system = System(folder / "system", generator, firmware)
    system.put(bundle_for(stock, folder / "bundle"), "/root/bundle")
    with system.boot(stock) as guest:
        guest.run(f"{CTL} install {flags}", SECONDS)
        assert state(guest)[0] == "off"
    return system


def assert_covers_a_boot(guest, root_driver):
    assert state(guest) == ("enforce", {"virtio_blk": root_driver})
    assert guest.run("systemctl is-system-running --wait") == "running"
    assert guest.run(MARKS) == ""
    guest.run("echo install dummy /bin/false >/etc/modprobe.d/site.conf; ! modprobe dummy")
    guest.run("rm /etc/modprobe.d/site.conf; modprobe dummy numdummies=3; ip link show dummy2")
    assert state(guest)[1]["dummy"] == "rewritten"
    assert_protected(guest)
    guest.run(f"rmmod dummy; {CTL} revert; modprobe dummy", SECONDS)


@pytest.mark.parametrize("generator", ["initramfs-tools", "dracut"])
def test_from_the_initramfs(generator, oldest, tmp_path):
    def in_initramfs():
        return "kofferdam" in host.run(
            "bsdtar", "-tf", system.get(f"/boot/initrd.img-{oldest.release}")
        )

    system = installed(oldest, tmp_path, generator, EFI)
    assert in_initramfs()
    with system.boot(oldest) as guest:
        assert_covers_a_boot(guest, "rewritten")
    # This boot fails before the root file system can be written.
    system.fail_to_boot(oldest, "init=/bin/false")
    with system.boot(oldest) as guest:
        assert_not_applied(guest, FAILED_BOOT)
        guest.run(f"{CTL} uninstall", SECONDS)
        assert guest.run(f"find /etc /usr/lib -iname '*kofferdam*'; {MARKS}") == ""
    assert not in_initramfs()


def test_without_efi_and_after_a_kernel_update(oldest, newest, tmp_path):
    system = installed(oldest, tmp_path, "initramfs-tools", BIOS, "--audit")
    with system.boot(oldest, "kofferdam=off") as guest:
        assert_not_applied(guest, "kofferdam=off")
    with system.boot(newest) as guest:
        assert_not_applied(guest, f"run kofferdam retrofit for {newest.release}")
        assert guest.attempt("systemctl is-failed kofferdam").status == 0
        # As after an update that has kept the release's name.
        guest.run(f"cd /usr/lib/kofferdam; cp -r {oldest.release} {newest.release}")
        assert guest.attempt("systemctl restart kofferdam").status != 0
        assert_not_applied(guest, f"the bundle is for {oldest.release}")

    crash = "systemd.run=/bin/true systemd.run_success_action=reboot-immediate"
    system.fail_to_boot(oldest, crash)
    with system.boot(oldest) as guest:
        assert_not_applied(guest, FAILED_BOOT)
        assert guest.attempt("systemctl restart kofferdam").status != 0
        guest.run(f"{CTL} install", SECONDS)
    with system.boot(oldest) as guest:
        assert_covers_a_boot(guest, "attached")


def test_a_bundle_from_what_collect_gathers(newest, tmp_path):
    system = System(tmp_path / "system", "initramfs-tools", BIOS)
    assert kofferdam("ctl", "-o", tmp_path / "ctl").returncode == 0
    system.put(tmp_path / "ctl", "/root/ctl")
    with system.boot(newest) as guest:
        assert guest.attempt("/root/ctl collect -o /proc/none/target.tar").status == 2
        guest.run("/root/ctl collect -o /root/target.tar", SECONDS)
    archive = system.get("/root/target.tar")
    assert "virtio_blk" in host.run("tar", "-xOf", archive, "lsmod").split()

    isolate = ",".join((*ISOLATED, str(newest.fixture("vendor_fault"))))
    made = kofferdam("retrofit", "--from", archive, "--isolate", isolate, "-o", tmp_path / "one")
    assert made.returncode == 0, made.stderr
    one, other = Bundle.open(tmp_path / "one"), Bundle.open(bundle_for(newest, tmp_path / "other"))
    assert one.manifest["files"] == other.manifest["files"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def fleet(oldest, newest, tmp_path):
    """Two hosts with different kernels, whose ssh ports are on this machine's loopback."""
    host.run("ssh-keygen", "-N", "", "-t", "ed25519", "-f", tmp_path / "id")
    guests, lines = {}, []
    with ExitStack() as stack:
        for name, stock in (("canary", oldest), ("second", newest)):
            system, port = System(tmp_path / name, "initramfs-tools", BIOS), free_port()
            system.put(tmp_path / "id.pub", "/root/id.pub")
            system.put(stock.fixture("vendor_fault"), "/root/vendor_fault.ko")
            network = f"user,id=ssh,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"
            extra = ("-netdev", network, "-device", "virtio-net-pci,netdev=ssh,romfile=")
            guests[name] = stack.enter_context(system.boot(stock, extra=extra))
            guests[name].run(
                "ip address add 10.0.2.15/24 dev eth2; ip link set eth2 up; mkdir -p /run/sshd;"
                "/usr/sbin/sshd -o AuthorizedKeysFile=/root/id.pub -o UsePAM=yes;"
                "insmod /root/vendor_fault.ko"
            )
            lines.append(f"{name} ansible_host=127.0.0.1 ansible_port={port} ansible_user=root\n")
        (tmp_path / "inventory").write_text("".join(lines))
        yield guests


def test_ansible_rolls_bundles_out(fleet, oldest, newest, tmp_path):
    def roll_out(**settings):
        settings = {
            "kofferdam_bundles": str(tmp_path / "bundles"),
            "kofferdam_events": str(tmp_path / "events"),
            "kofferdam_watch_seconds": 1,
            "ansible_become": False,
            "ansible_python_interpreter": "/usr/bin/python3",
            "ansible_pipelining": True,
            "ansible_ssh_common_args": "-o UserKnownHostsFile=/dev/null",
            **settings,
        }
        command = ["ansible-playbook", "-i", "inventory", "--private-key", "id", "-T", "120"]
        command += ["-e", json.dumps(settings), REPOSITORY / "ansible/rollout.yml"]
        env = {
            "ANSIBLE_HOST_KEY_CHECKING": "no",
            "ANSIBLE_HOME": str(tmp_path),
            "LC_ALL": "C.UTF-8",
        }
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        print(result.stdout)
        return result.returncode, result.stdout

    def in_force():
        states = (json.loads(guest.run(f"{current} status --json")) for guest in fleet.values())
        return [(state["mode"], state["policy"]) for state in states]

    def is_untouched(name):
        return fleet[name].attempt("test -e /opt/kofferdam").status != 0

    current = "/opt/kofferdam/current/kofferdam-ctl"
    bundle_for(oldest, tmp_path / "bundles/one")
    failed, said = roll_out()
    assert failed
    assert f"0 bundles for {newest.release}" in said
    assert all(map(is_untouched, fleet))

    bundle_for(newest, tmp_path / "bundles/two")
    failed, said = roll_out(kofferdam_workload=FAULT)
    assert failed
    assert "1 violations in audit mode" in said
    assert fleet["canary"].run(f"cat {CORE_FILE}; echo 60 >{CORE_FILE}") == "7"
    assert "kofferdam" not in fleet["canary"].read("/proc/modules")
    assert CORE_VARIABLE in (tmp_path / "events/canary.jsonl").read_text()
    assert is_untouched("second")

    # Remaking an initramfs takes an emulated host minutes, and other tests do that.
    for guest in fleet.values():
        guest.run("ln -sf /bin/true /usr/sbin/update-initramfs")
    assert roll_out(kofferdam_install=True)[0] == 0
    for guest in fleet.values():
        assert state(guest, current)[0] == "enforce"
        assert_protected(guest, current)
        guest.run("test -e /usr/lib/kofferdam/$(uname -r)/manifest.json")
    failed, said = roll_out(kofferdam_install=True)
    assert (failed, said.count("changed=0")) == (0, 2)

    # A new policy that fails its audit on one host of a batch gives way on all of them.
    (tmp_path / "policy").write_text('format = 1\n[outside]\ntrusted = ["agent"]\n')
    for name, stock in (("one", oldest), ("two", newest)):
        isolate = [*ISOLATED, str(stock.fixture("vendor_fault"))]
        make_bundle(stock.given, isolate, tmp_path / "policy", tmp_path / "bundles" / name)
    before = in_force()
    fleet["second"].run("touch /root/faulty")
    workload = f"if [ -e /root/faulty ]; then {FAULT}; fi"
    failed, said = roll_out(kofferdam_workload=workload, kofferdam_batches=[2])
    assert failed
    assert "second: 1 violations in audit mode" in said
    assert "Apply in mode enforce" not in said
    assert in_force() == before

    def offer(rules):
        (tmp_path / "policy").write_text(f"format = 1\n{rules}")
        for name, stock in (("one", oldest), ("two", newest)):
            isolate = [*ISOLATED, str(stock.fixture("vendor_fault"))]
            make_bundle(stock.given, isolate, tmp_path / "policy", tmp_path / "bundles" / name)

    # Going back takes away the block that the failed rollout brought.
    offer('[[block]]\nfunction = "vmlinux:version_proc_show"\nreturns = "-EPERM"\n')
    assert roll_out(kofferdam_workload="false", kofferdam_batches=[2])[0]
    assert in_force() == before
    assert roll_out(kofferdam_batches=[2], kofferdam_install=True)[0] == 0
    blocking = in_force()
    offer("")
    for settings, words in (
        ({}, "would take away checks or blocks"),
        ({"kofferdam_allow_removal": True}, "an audit would suspend them"),
    ):
        failed, said = roll_out(**settings)
        assert (bool(failed), words in said, in_force()) == (True, True, blocking)
    consent = {"kofferdam_allow_removal": True, "kofferdam_audit": False}
    failed, said = roll_out(**consent, kofferdam_batches=[2], kofferdam_install=True)
    assert (failed, "Apply in mode audit" in said, in_force()) == (0, False, before)
