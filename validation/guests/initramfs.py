"""Build a guest's root file system, as an initramfs."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from kofferdam.rewriter.monitor.build import build_static
from kofferdam.support import host
from kofferdam.support.errors import UnsupportedError, reading

SOURCES = host.PACKAGE / "validation/guests"
WORKLOADS = host.PACKAGE / "validation/workloads/scripts"
FOLDERS = ("dev", "mnt", "out", "proc", "root", "run", "sys", "tmp", "var/run")
# Tools that replace busybox's smaller versions, if the host has them.
OPTIONAL_TOOLS = ("ip", "nft", "mkfs.vfat", "fsck.vfat")
KMOD_NAMES = ("insmod", "lsmod", "modinfo", "modprobe", "rmmod")


@functools.cache
def _compiled(source: Path) -> bytes:
    return build_static([source])


def _module_indexes(release: str, modules: dict[str, Path]) -> Path:
    """depmod's files for exactly these modules. They take seconds to make, so they are cached."""

    def index(folder: Path) -> None:
        with host.scratch() as root:
            tree = root / "lib/modules" / release
            (tree / "kernel").mkdir(parents=True)
            for name, path in modules.items():
                (tree / name).symlink_to(path)
            host.run("depmod", "--basedir", root, "--config", os.devnull, release)
            for file in tree.glob("modules.*"):
                shutil.copy(file, folder)

    state = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in modules.values()]
    digest = hashlib.sha256(repr((release, state)).encode()).hexdigest()[:16]
    return host.cached(f"depmod/{digest}", index)


class Initramfs:
    def __init__(self) -> None:
        self._entries: dict[str, tuple[int, bytes | Path]] = {}
        for folder in FOLDERS:
            self._add(folder, stat.S_IFDIR | 0o755, b"")
        self.add_file("init", (SOURCES / "init.sh").read_bytes(), 0o755)
        self.add_file("etc/passwd", b"root:x:0:0::/root:/bin/sh\n")
        self.add_file("etc/group", b"root:x:0:\n")
        self.compile(SOURCES / "agent.c")
        self.add_program(Path(host.require("busybox")), "bin/busybox")
        # Busybox's shell would run its own applets whatever PATH says.
        self.add_program(Path(host.require("dash")), "bin/sh")
        self.add_program(Path(host.require("kmod")), "usr/bin/kmod")
        for name in (*(f"usr/bin/{name}" for name in KMOD_NAMES), "sbin/modprobe"):
            self._add(name, stat.S_IFLNK | 0o777, b"/usr/bin/kmod")
        for tool in filter(None, map(host.which, OPTIONAL_TOOLS)):
            self.add_program(Path(tool), f"usr/bin/{Path(tool).name}")
        self.copy(WORKLOADS, "workloads")

    def _add(self, name: str, mode: int, content: bytes | Path) -> None:
        path = PurePosixPath(name.lstrip("/"))
        for parent in reversed(path.parents[:-1]):
            self._entries.setdefault(str(parent), (stat.S_IFDIR | 0o755, b""))
        self._entries[str(path)] = mode, content

    def add_file(self, name: str, content: bytes, mode: int = 0o644) -> None:
        self._add(name, stat.S_IFREG | mode, content)

    def copy(self, source: Path, name: str) -> None:
        """Copy a file or folder. Links are followed, since their targets may not be there."""
        with reading(source):
            mode = source.stat().st_mode
            children = sorted(source.iterdir()) if stat.S_ISDIR(mode) else []
        if stat.S_ISDIR(mode) or stat.S_ISREG(mode):
            self._add(name, mode, b"" if stat.S_ISDIR(mode) else source)
        for child in children:
            self.copy(child, f"{name}/{child.name}")

    def compile(self, source: Path) -> None:
        """Put a one-file C program on the guest's PATH."""
        self.add_file(f"usr/bin/{source.stem}", _compiled(source), 0o755)

    def add_program(self, source: Path, name: str) -> None:
        """Copy a file and, if it is a dynamic program, its libraries."""
        self.copy(source, name)
        if source.is_file() and os.access(source, os.X_OK):
            listing = subprocess.run(
                [host.require("ldd"), source], capture_output=True, text=True, check=False
            )
            for library in re.findall(r"(/\S+) \(0x", listing.stdout):
                self.copy(Path(library), os.path.normpath(library))

    def add_modules(self, release: str, paths: Iterable[Path]) -> None:
        if "/" in release or release.startswith("."):
            raise UnsupportedError(f"the kernel's release, {release!r}, cannot name a folder")
        modules = {f"kernel/{path.name}": path for path in sorted(paths)}
        self.copy(_module_indexes(release, modules), f"lib/modules/{release}")
        for name, path in modules.items():
            self.copy(path, f"lib/modules/{release}/{name}")

    def write(self, destination: Path) -> None:
        """Write the archive, in cpio's `newc` format."""
        with destination.open("wb") as out:
            entries = [*self._entries.items(), ("TRAILER!!!", (0, b""))]
            for number, (name, (mode, content)) in enumerate(entries, 1):
                with reading(content if isinstance(content, Path) else name):
                    data = content.read_bytes() if isinstance(content, Path) else content
                title = os.fsencode(name) + b"\0"
                fields = (number, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(title), 0)
                for part in (b"070701" + b"".join(b"%08x" % f for f in fields) + title, data):
                    out.write(part + bytes(-len(part) % 4))
