"""Build a small kernel from Debian's source, without the options that Debian's own all have."""

from __future__ import annotations

import hashlib
import os
import shutil
from pathlib import Path

from kofferdam.support import host
from kofferdam.validation.guests import debian
from kofferdam.validation.guests.stock import FIXTURES, StockKernel

SUITE, SOURCE = "bookworm", "linux-source-6.1"
CONFIG = FIXTURES / "lean.config"
# Paths in the kernel's root, of the files that a vendor would ship separately.
DEBUG_VMLINUX, SYSTEM_MAP = "debug/vmlinux", "debug/System.map"


def source_archive() -> Path:
    return debian.unpacked(SOURCE, SUITE, [SOURCE], lambda _: False) / f"usr/src/{SOURCE}.tar.xz"


def _build(root: Path) -> None:
    with host.scratch() as tree:
        host.run("tar", "-xf", source_archive(), "--strip-components=1", cwd=tree)

        def make(*arguments: str) -> str:
            options = "-s", "--no-print-directory", f"-j{len(os.sched_getaffinity(0))}"
            return host.run("make", *options, *arguments, cwd=tree)

        make("allnoconfig", f"KCONFIG_ALLCONFIG={CONFIG}")
        make("bzImage", "modules")
        make("modules_install", f"INSTALL_MOD_PATH={root}", "INSTALL_MOD_STRIP=1")
        release = make("kernelrelease").strip()
        for source, name in (
            ("arch/x86/boot/bzImage", f"boot/vmlinuz-{release}"),
            (".config", f"boot/config-{release}"),
            ("vmlinux", DEBUG_VMLINUX),
            ("System.map", SYSTEM_MAP),
        ):
            (root / name).parent.mkdir(exist_ok=True)
            shutil.copy(tree / source, root / name)


def lean_kernel() -> StockKernel:
    digest = hashlib.sha256(CONFIG.read_bytes()).hexdigest()[:16]
    return StockKernel(host.cached(f"built/lean-{digest}", _build))
