"""Fetch and unpack Debian packages with a private apt state, leaving the host's own alone."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kofferdam.support import host
from kofferdam.support.errors import UnsupportedError

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
# python-apt-common's list of each distribution's archives, for hosts that are not Debian.
ARCHIVE_LIST = Path("/usr/share/python-apt/templates/Debian.info")
# Backports have no security archive, and bullseye's lists packages that it no longer holds.
WITHOUT_SECURITY = ("bullseye", "trixie-backports")


def mirror() -> str:
    """A Debian mirror, whose security archive lies beside it."""
    if chosen := os.environ.get("KOFFERDAM_MIRROR"):
        return chosen.rstrip("/")
    used = host.run("apt-get", "indextargets", "--format", "$(LABEL) $(REPO_URI)")
    listed = ARCHIVE_LIST.read_text() if ARCHIVE_LIST.exists() else ""
    match = re.search(r"^Debian (https?:\S+/debian)/$", used, re.MULTILINE) or re.search(
        r"^BaseURI: (\S+/debian)/$", listed, re.MULTILINE
    )
    if match is None:
        raise UnsupportedError(
            "no Debian mirror is known; install python-apt-common, or set KOFFERDAM_MIRROR"
        )
    return match[1]


@dataclass(frozen=True)
class Archive:
    state: Path

    @classmethod
    def open(cls, suite: str, kind: Literal["deb", "deb-src"] = "deb") -> Archive:
        if not KEYRING.exists():
            raise UnsupportedError(f"{KEYRING} is missing; install debian-archive-keyring")
        archive = cls(host.cache() / "apt" / f"{kind}-{suite}")
        for folder in ("lists/partial", "archives/partial", "empty"):
            (archive.state / folder).mkdir(parents=True, exist_ok=True)
        (archive.state / "status").touch()
        start = f"{kind} [arch=amd64 signed-by={KEYRING}] {mirror()}"
        security = f"{start}-security {suite}-security main\n" * (suite not in WITHOUT_SECURITY)
        (archive.state / "sources.list").write_text(f"{start} {suite} main\n{security}")
        archive._apt("apt-get", "update", "--error-on=any")
        return archive

    def _apt(self, program: str, *arguments: str, cwd: Path | None = None) -> str:
        settings = {
            "Dir::State": self.state,
            "Dir::State::Lists": self.state / "lists",
            "Dir::State::status": self.state / "status",
            "Dir::Cache": self.state,
            "Dir::Cache::pkgcache": "pkgcache.bin",
            "Dir::Etc::SourceList": self.state / "sources.list",
            "Dir::Etc::SourceParts": self.state / "empty",
            "Dir::Etc::Preferences": self.state / "status",
            "Dir::Etc::PreferencesParts": self.state / "empty",
            "APT::Default-Release": "",
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
        }
        return host.run(program, *(f"-o{k}={v}" for k, v in settings.items()), *arguments, cwd=cwd)

    def newest(self, glob: str) -> str:
        """The package with the highest numbers in its name, of those that match."""
        if "*" not in glob:
            return glob
        names = self._apt("apt-cache", "pkgnames", glob.partition("*")[0]).split()
        if not (matches := fnmatch.filter(names, glob)):
            raise UnsupportedError(f"Debian's archive no longer has a package {glob}")
        return max(matches, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])

    def _has(self, package: str) -> bool:
        """Is the package available? Backports keep a kernel's image after its other packages go."""
        return "Candidate: (none)" not in self._apt("apt-cache", "policy", package)

    def closure(self, packages: Iterable[str], wanted: Callable[[str], object]) -> list[str]:
        """These packages, and those of their dependencies that are wanted."""
        found: set[str] = set()
        new = set(packages)
        while new:
            found |= new
            records = self._apt("apt-cache", "show", "--no-all-versions", *sorted(new))
            needs = ",".join(re.findall(r"^(?:Pre-)?Depends: (.*)", records, re.MULTILINE))
            names = (re.split(r"[ :]", choices.strip())[0] for choices in needs.split(","))
            new = {name for name in names if name and wanted(name)} - found
            new = set(filter(self._has, new))
        return sorted(found)

    def unpack(self, packages: Iterable[str], root: Path) -> None:
        with host.scratch() as downloads:
            self._apt("apt-get", "download", *packages, cwd=downloads)
            for package in sorted(downloads.glob("*.deb")):
                host.run("dpkg-deb", "--extract", package, root)

    def unpack_source(self, package: str, root: Path) -> None:
        """The upstream source, without Debian's patches."""
        with host.scratch() as downloads:
            self._apt("apt-get", "source", "--download-only", package, cwd=downloads)
            (source,) = downloads.glob("*.orig.tar.?z")
            host.run("tar", "--extract", "--strip-components=1", "--file", source, "-C", root)


def unpacked(
    name: str, suite: str, packages: Iterable[str], wanted: Callable[[str], object]
) -> Path:
    """A cached folder with these packages in it. Remove it to get newer ones."""

    def fetch(root: Path) -> None:
        archive = Archive.open(suite)
        archive.unpack(archive.closure(map(archive.newest, packages), wanted), root)

    return host.cached(f"packages/{name}", fetch)
