"""Use the workstation: run outside programs, write files atomically, and keep cached folders."""

from __future__ import annotations

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kofferdam.support.errors import UnsupportedError

PACKAGE = Path(__file__).parents[1]
SYSTEM_PATH = ("/usr/local/sbin", "/usr/sbin", "/sbin")


def which(program: str) -> str | None:
    """Look on PATH, and where Debian keeps programs that it leaves off a user's PATH."""
    return shutil.which(program, path=os.pathsep.join((*os.get_exec_path(), *SYSTEM_PATH)))


def require(program: str) -> str:
    path = which(program)
    if path is None:
        raise UnsupportedError(
            f"{program} is not installed; `kofferdam doctor` lists what is needed"
        )
    return path


def run(program: str, *arguments: str | Path, cwd: Path | None = None) -> str:
    """Run a program and return its output. A failure is reported with the program's own words."""
    result = subprocess.run(
        [require(program), *arguments],
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env={**os.environ, "LC_ALL": "C"},
        check=False,
    )
    if result.returncode:
        lines = (result.stderr or result.stdout).strip().splitlines() or ["no message"]
        cause = next((line for line in lines if "rror" in line or line.startswith("E:")), lines[-1])
        raise UnsupportedError(f"{program} failed: {cause}")
    return result.stdout


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="kofferdam-") as folder:
        yield Path(folder)


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `destination` only if the block succeeds."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".kofferdam-", dir=destination.parent) as holder:
        new, old = Path(holder, "new"), Path(holder, "old")
        new.mkdir()
        yield new
        if destination.exists():
            destination.rename(old)
        try:
            new.rename(destination)
        except BaseException:
            if old.exists():
                old.rename(destination)
            raise


def replace_file(destination: Path, data: bytes) -> None:
    """Write a file so that it appears whole or not at all."""
    if destination.exists() and not destination.is_file():  # such as /dev/stdout
        destination.write_bytes(data)
        return
    destination = destination.resolve()
    with tempfile.TemporaryDirectory(prefix=".kofferdam-", dir=destination.parent) as holder:
        Path(holder, "new").write_bytes(data)
        Path(holder, "new").replace(destination)


def cache() -> Path:
    """Where downloads, what is built from them, and earlier results are kept."""
    if chosen := os.environ.get("KOFFERDAM_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kofferdam"


def cached(name: str, fill: Callable[[Path], object]) -> Path:
    """A folder in the cache, which `fill` makes the first time, while other processes wait."""
    folder = cache() / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                with staged(folder) as staging:
                    fill(staging)
    return folder
