"""Run Ghidra without its window, on one of the scripts in ghidra-scripts."""

from __future__ import annotations

import hashlib
import json
import os
import signal
import subprocess
from pathlib import Path
from typing import Any

from kofferdam.lifter.module import Import, Module, Place, Target
from kofferdam.lifter.modules.recovery import Claims
from kofferdam.support import cache, host
from kofferdam.support.errors import UnsupportedError

SCRIPTS = host.PACKAGE / "ghidra_scripts"
RECOVER = "RecoverModule.java"
FORMAT = 1
SECONDS = 3600
INSTALLED, SINGLE_JAR = "GHIDRA_INSTALL_DIR", "KOFFERDAM_GHIDRA_JAR"


def _launcher() -> tuple[list[str], Path]:
    """The command that starts Ghidra, and a file that identifies this installation."""
    if folder := os.environ.get(INSTALLED):
        program = Path(folder, "support/analyzeHeadless").absolute()
        if not os.access(program, os.X_OK):
            raise UnsupportedError(f"{program} is not there; set {INSTALLED} to Ghidra's folder")
        return [str(program)], program
    if jar := os.environ.get(SINGLE_JAR):
        if not Path(jar).is_file():
            raise UnsupportedError(f"{jar} is not there; set {SINGLE_JAR} to Ghidra's jar")
        return [host.require("java"), "-cp", str(Path(jar).absolute()), "ghidra.JarRun"], Path(jar)
    raise UnsupportedError(
        f"it has code with no symbol, and recovering its functions needs Ghidra; set {INSTALLED}"
    )


def run_script(image: bytes, script: str, *arguments: str, seconds: float = SECONDS) -> str:
    """Run a script on a module and return Ghidra's log. Ghidra exits with 0 even if it fails."""
    with host.scratch() as folder, (folder / "log").open("w+", errors="replace") as log:
        (folder / "module.ko").write_bytes(image)
        command = [*_launcher()[0], str(folder), "project", "-import", str(folder / "module.ko")]
        command += ["-noanalysis", "-readOnly", "-scriptPath", str(SCRIPTS.resolve())]
        command += ["-postScript", script, *arguments]
        # Ghidra's launcher starts Java as a child, so the whole process group must be killed.
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder, process_group=0
        ) as process:
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                raise UnsupportedError(f"Ghidra did not finish in {seconds:g} s") from None
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        said = log.read()
    if status:
        raise _failure(said)
    return said


def _failure(said: str) -> UnsupportedError:
    lines = said.strip().splitlines() or ["no message"]
    cause = next((line for line in lines if "ERROR" in line or "rror:" in line), lines[-1])
    return UnsupportedError(
        f"Ghidra failed ({cause.strip()[:200]}); check that it runs on this Java"
    )


def _recover(module: Module) -> Claims:
    sections = {section.name: index for index, section in enumerate(module.elf.sections)}

    def target(name: str, offset: int) -> Target:
        return Import(name) if offset < 0 else place(name, offset)

    def place(name: str, offset: int) -> Place:
        return Place(sections[name], int(offset))

    with host.scratch() as folder:
        said = run_script(module.image, RECOVER, str(folder / "found.json"))
        try:
            found: Any = json.loads((folder / "found.json").read_text())
            claims = Claims(
                frozenset(place(*each) for each in found["functions"]),
                [(place(*source), target(*to)) for source, to in found["branches"]],
                [(place(*source), place(*to)) for source, to in found["cases"]],
            )
            about = found["format"], found["sha256"]
        except (OSError, ValueError, LookupError, TypeError):
            raise _failure(said) from None
    if about != (FORMAT, hashlib.sha256(module.image).hexdigest()) or not claims.functions:
        raise _failure(said)
    return claims


def analyse(module: Module) -> Claims:
    command, mark = _launcher()
    status = mark.stat()
    key = (
        command,
        status.st_size,
        status.st_mtime_ns,
        (SCRIPTS / RECOVER).read_bytes(),
        module.image,
    )
    return cache.remember("ghidra", (FORMAT, *key), lambda: _recover(module))
