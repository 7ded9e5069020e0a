"""Debian's builds of the programs that benchmarks and suites run, each with its own libraries."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from kofferdam.support import host
from kofferdam.validation.guests import debian

SUITE = "bookworm"
LOADER = "ld-linux-x86-64.so.2"
LIBRARIES = ("lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu/ceph")
# Each program's package, and its path in the package.
PROGRAMS = {
    "ab": ("apache2-utils", "usr/bin/ab"),
    "fio": ("fio", "usr/bin/fio"),
    "nginx": ("nginx", "usr/sbin/nginx"),
    "redis-benchmark": ("redis-tools", "usr/bin/redis-benchmark"),
    # The server's package holds only a link to this.
    "redis-server": ("redis-tools", "usr/bin/redis-check-rdb"),
    "stress-ng": ("stress-ng", "usr/bin/stress-ng"),
}
LAUNCHER = host.PACKAGE / "validation/guests/launch.sh"


def program(name: str) -> Path:
    """A cached folder that can be copied anywhere, and that has the program as NAME."""
    package, path = PROGRAMS[name]

    def gather(folder: Path) -> None:
        root = debian.unpacked(package, SUITE, [package], lambda n: n.startswith(("lib", "zlib")))
        loader = root / LIBRARIES[0] / LOADER
        search = ":".join(str(root / libraries) for libraries in LIBRARIES)
        listing = host.run(str(loader), "--library-path", search, "--list", root / path)
        (folder / "lib").mkdir()
        for library in (loader, *map(Path, re.findall(r"=> (/.+) \(0x", listing))):
            shutil.copy(library, folder / "lib" / library.name)
        shutil.copy(root / path, folder / "lib" / name)
        shutil.copyfile(LAUNCHER, folder / name)
        (folder / name).chmod(0o755)

    return host.cached(f"programs/{name}", gather)
