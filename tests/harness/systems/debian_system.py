"""A whole Debian system on a disk, with both main kernels, and the firmware that boots it."""

import hashlib
import shlex
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from kofferdam.rewriter.monitor.build import build_static
from kofferdam.support import host
from kofferdam.validation.guests import debian
from kofferdam.validation.guests.guest import KERNEL_OPTIONS, GuestDied
from kofferdam.validation.guests.initramfs import SOURCES
from kofferdam.validation.guests.qemu import start_qemu
from kofferdam.validation.guests.stock import StockKernel, kernel_list

SUITE = "bookworm"
PACKAGES = "systemd-sysv,udev,kmod,iproute2,mokutil,openssh-server,python3,zstd"
FIRMWARE = ("ovmf", "shim-signed", "shim-helpers-amd64-signed", "grub-efi-amd64-signed")
BIOS, EFI, SECURE_BOOT = "bios", "efi", "secure-boot"
SECONDS = 900
AGENT = """[Unit]
After=multi-user.target kofferdam-booted.service
[Service]
ExecStart=/usr/local/bin/agent
"""
# An emulated guest would take minutes over an initramfs with every driver.
FILES = {
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n",
    "etc/systemd/system/agent.service": AGENT,
    "etc/initramfs-tools/conf.d/small": "MODULES=list\nCOMPRESSLEVEL=1\nRESUME=none\n",
    "etc/initramfs-tools/modules": "virtio_pci\nvirtio_blk\n",
    "etc/dracut.conf.d/small.conf": 'drivers+=" virtio_pci virtio_blk "\ncompress="zstd -1"\n',
}
MAKE_INITRAMFS = {
    "initramfs-tools": "update-initramfs -c -k {0}",
    "dracut": "dracut --kver {0}",
}


def _build(folder, generator, packages):
    with host.scratch() as added:
        for name, text in FILES.items():
            (added / name).parent.mkdir(parents=True, exist_ok=True)
            (added / name).write_text(text)
        (added / "usr/local/bin").mkdir(parents=True)
        (added / "usr/local/bin/agent").write_bytes(build_static([SOURCES / "agent.c"]))
        steps = [
            "chmod +x /usr/local/bin/agent",
            "systemctl add-wants multi-user.target agent",
            "systemctl mask serial-getty@ttyS0 getty-static ssh",
        ]
        for stock in map(StockKernel.fetch, kernel_list()):
            shutil.copytree(stock.root / "boot", added / "boot", dirs_exist_ok=True)
            shutil.copytree(stock.modules, added / "usr/lib/modules" / stock.release, symlinks=True)
            steps += [f"depmod {stock.release}", MAKE_INITRAMFS[generator].format(stock.release)]
        added.chmod(0o755)
        host.run(
            *("mmdebstrap", "--variant=essential", f"--include={packages},{generator}"),
            f"--customize-hook=sync-in {shlex.quote(str(added))} /",
            f'--customize-hook=chroot "$1" sh -ec {shlex.quote("; ".join(steps))}',
            *(f"--keyring={debian.KEYRING}", SUITE, folder / "root.ext2", debian.mirror()),
        )
    host.run("resize2fs", "-f", folder / "root.ext2", "3G")
    host.run("tune2fs", "-j", folder / "root.ext2")


class System:
    """One machine. Its disk and its firmware's variables last from one boot to the next."""

    def __init__(self, folder, generator, firmware, more_packages=()):
        self.folder, self.firmware, self.disk = folder, firmware, folder / "disk"
        releases = [StockKernel.fetch(name).release for name in kernel_list()]
        packages = ",".join((PACKAGES, *more_packages))
        digest = hashlib.sha256(repr((packages, FILES, releases)).encode()).hexdigest()[:16]
        made = host.cached(
            f"systems/{generator}-{digest}", lambda to: _build(to, generator, packages)
        )
        folder.mkdir(exist_ok=True)
        host.run("cp", "--sparse=always", made / "root.ext2", self.disk)
        self.files = debian.unpacked("firmware", SUITE, FIRMWARE, lambda _: False)
        keys = ".ms" if firmware == SECURE_BOOT else ""
        shutil.copy(self.files / f"usr/share/OVMF/OVMF_VARS_4M{keys}.fd", folder / "variables")

    def _debugfs(self, *commands):
        (self.folder / "commands").write_text("".join(f"{line}\n" for line in commands))
        host.run("debugfs", "-w", "-f", self.folder / "commands", self.disk)

    def put(self, source, name):
        """Copy a file or a folder to the disk, while the machine is off."""
        paths = [source, *sorted(source.rglob("*"))]
        places = ((path, Path(name, path.relative_to(source))) for path in paths)
        self._debugfs(
            *(f"mkdir {to}" if path.is_dir() else f'write "{path}" {to}' for path, to in places)
        )

    def get(self, name):
        self._debugfs(f'dump {name} "{self.folder / Path(name).name}"')
        return self.folder / Path(name).name

    def _through_grub(self, kernel, initramfs, options):
        partition = self.folder / "esp"
        for name in ("BOOT", "debian"):
            (partition / "EFI" / name).mkdir(parents=True, exist_ok=True)
        for name, source in (
            ("BOOTX64.EFI", "shim/shimx64.efi.signed"),
            ("mmx64.efi", "shim/mmx64.efi.signed"),
            ("grubx64.efi", "grub/x86_64-efi-signed/grubx64.efi.signed"),
        ):
            shutil.copy(self.files / "usr/lib" / source, partition / "EFI/BOOT" / name)
        (partition / "EFI/debian/grub.cfg").write_text(
            f"search --file --set=root {kernel}\n"
            f"linux {kernel} {options}\ninitrd {initramfs}\nboot\nreboot\n"
        )
        code = "OVMF_CODE_4M.ms.fd" if self.firmware == SECURE_BOOT else "OVMF_CODE_4M.fd"
        return (
            *("-machine", "q35,smm=on"),
            *(
                "-drive",
                f"if=pflash,format=raw,readonly=on,file={self.files}/usr/share/OVMF/{code}",
            ),
            *("-drive", f"if=pflash,format=raw,file={self.folder / 'variables'}"),
            *("-drive", f"if=none,id=esp,format=raw,readonly=on,file=fat:{partition}"),
            *("-device", "virtio-blk-pci,drive=esp,bootindex=0"),
        )

    def switch_on(self, stock, options="", extra=()):
        kernel, initramfs = (f"/boot/{name}-{stock.release}" for name in ("vmlinuz", "initrd.img"))
        options = f"{KERNEL_OPTIONS} root=/dev/vda ro net.ifnames=0 {options}"
        # The emulator translates a library again for each address that it is given.
        options += " norandmaps systemd.show_status=no"
        disk = ("-drive", f"if=none,id=root,format=raw,file={self.disk}")
        disk += ("-device", "virtio-blk-pci,drive=root,bootindex=1")
        if self.firmware != BIOS:
            return start_qemu(
                "max", (*disk, *self._through_grub(kernel, initramfs, options), *extra)
            )
        files = ("-kernel", str(stock.vmlinuz), "-initrd", str(self.get(initramfs)))
        return start_qemu("max", (*disk, *files, "-append", options, *extra))

    @contextmanager
    def boot(self, stock, options="", extra=()):
        with self.switch_on(stock, options, extra) as guest:
            try:
                guest.wait_until_ready(SECONDS)
                guest.run("udevadm settle", SECONDS)
                yield guest
            except BaseException:
                print(guest.console()[-6000:])
                raise
            # ext4 warns if this catches a writer in the act.
            guest.run(
                "echo 0 >/proc/sys/kernel/panic_on_warn;"
                "echo u >/proc/sysrq-trigger; until grep -q 'vda / .* ro' /proc/mounts; do :; done"
            )

    def fail_to_boot(self, stock, options):
        """Boot with options that must kill the machine, and return its console."""
        with self.switch_on(stock, options) as guest:
            with pytest.raises(GuestDied):
                guest.wait_until_ready(SECONDS)
            return guest.console()

    def confirm_enrolment(self, stock, password):
        """Answer MokManager at the console, in the boot after `mokutil --import`."""
        dialogue = (
            ("Press any key", ["ret"]),
            ("Enroll MOK", ["down", "ret"]),
            ("View key", ["down", "ret"]),
            ("Enroll the key", ["down", "ret"]),
            ("Password:", [*password, "ret"]),
            ("Reboot", ["ret"]),
        )
        with self.switch_on(stock) as guest:
            guest.qmp("qmp_capabilities")
            seen, deadline = 0, time.monotonic() + SECONDS / 4
            for words, keys in dialogue:
                while words not in guest.console()[seen:]:
                    assert time.monotonic() < deadline, guest.console()[-3000:]
                    time.sleep(0.2)
                time.sleep(1)
                seen = len(guest.console())
                for key in keys:
                    guest.qmp("send-key", keys=[{"type": "qcode", "data": key}])
                    time.sleep(0.3)
            with pytest.raises(GuestDied):
                guest.wait_until_ready(SECONDS)
