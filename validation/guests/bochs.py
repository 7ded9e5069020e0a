"""Boot a guest in Bochs, which enforces IBT and has PCIDs, as every real CPU with PKS does."""

from __future__ import annotations

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from string import Template

from kofferdam.support import host
from kofferdam.validation.guests import debian
from kofferdam.validation.guests.guest import (
    CONSOLE,
    EMULATOR_LOG,
    KERNEL_OPTIONS,
    Guest,
    GuestDied,
    emulator,
)
from kofferdam.validation.guests.initramfs import SOURCES, Initramfs

# Older Bochs releases have no CPU model with PKS. Bochs runs on this suite's libraries, not on the
# host's.
SUITE = "trixie"
PACKAGES = (
    "bochs",
    "bochs-term",
    "bochsbios",
    "vgabios",
    "isolinux",
    "syslinux-common",
    "ncurses-base",
)
LIBRARIES = "usr/lib/x86_64-linux-gnu"
# The model's CPUID claims 4.2 GHz, but its TSC counts at the `ips` of bochsrc. Believing CPUID,
# the kernel would take 42 emulated seconds over each second of sleep.
CLOCK = "tsc_early_khz=100000"
BOOT_SECONDS = 900.0
CONNECT_SECONDS = 60.0


def _make_iso(folder: Path, bochs: Path, kernel: Path, root: Initramfs) -> None:
    disc = folder / "disc"
    disc.mkdir()
    shutil.copy(kernel, disc / "vmlinuz")
    root.write(disc / "initrd")
    shutil.copy(bochs / "usr/lib/ISOLINUX/isolinux.bin", disc)
    shutil.copy(bochs / "usr/lib/syslinux/modules/bios/ldlinux.c32", disc)
    (disc / "isolinux.cfg").write_text(f"DEFAULT vmlinuz initrd=initrd {CLOCK} {KERNEL_OPTIONS}\n")
    boot = ("-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table")
    host.run("xorriso", "-as", "mkisofs", *boot, "-o", folder / "boot.iso", disc)


@contextmanager
def boot_bochs(kernel: Path, root: Initramfs) -> Iterator[Guest]:
    bochs = debian.unpacked("bochs", SUITE, PACKAGES, lambda name: name.startswith(("lib", "zlib")))
    with host.scratch() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        _make_iso(folder, bochs, kernel, root)
        settings = Template((SOURCES / "bochsrc").read_text())
        port = server.getsockname()[1]
        (folder / "bochsrc").write_text(
            settings.substitute(bochs=bochs, folder=folder, console=CONSOLE, port=port)
        )
        libraries = bochs / LIBRARIES
        command: list[str | Path] = [
            libraries / "ld-linux-x86-64.so.2",
            *("--library-path", libraries),
            bochs / "usr/bin/bochs-bin",
            *("-q", "-f", folder / "bochsrc"),
        ]
        env = {
            **os.environ,
            "LTDL_LIBRARY_PATH": str(libraries / "bochs/plugins"),
            "TERM": "vt100",
            "TERMINFO": str(bochs / "usr/share/terminfo"),
        }
        with emulator(folder, command, env=env):
            server.settimeout(CONNECT_SECONDS)
            try:
                channel, _ = server.accept()
            except TimeoutError:
                said = (folder / EMULATOR_LOG).read_text(errors="replace").strip()
                raise GuestDied(f"Bochs did not start: {said[-300:]}") from None
            with channel:
                guest = Guest(folder, channel)
                guest.wait_until_ready(BOOT_SECONDS)
                yield guest
