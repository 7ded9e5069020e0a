"""`kofferdam vm`: boot a bundle's kernel, with or without the bundle, and run a command."""

from __future__ import annotations

import io
import shlex
import sys
import tarfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kofferdam.support import progress
from kofferdam.support.errors import reading
from kofferdam.validation.guests.guest import COMMAND_SECONDS, CONSOLE, Guest
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import boot_qemu


def _fetch_results(guest: Guest, out: Path) -> None:
    packed = io.BytesIO()
    guest.start("tar -C /out -cf - .")
    guest.stream(packed, sys.stderr.buffer, COMMAND_SECONDS)
    packed.seek(0)
    # The guest has run a vendor's code, so only plain files are taken, and only below `out`.
    with reading(out), tarfile.open(fileobj=packed) as archive:
        for member in archive:
            path = out / member.name
            content = archive.extractfile(member) if member.isfile() else None
            if content and path.resolve().is_relative_to(out.resolve()):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.read())


def shell_line(command: Sequence[str]) -> str:
    """Make a shell line. A single word is one already; several are a program and its arguments."""
    return f"PATH=$PATH:/root; {command[0] if len(command) == 1 else shlex.join(command)}"


@contextmanager
def session(
    machine: Machine,
    mode: Mode,
    copies: Sequence[Path],
    qemu_arguments: Sequence[str],
    timeout: float,
    *,
    gates_only: bool = False,
    software: bool = False,
    attach: bool = False,
    out: Path | None = None,
) -> Iterator[Guest]:
    """A guest that has booted and started within `timeout`. Its console is saved in `out`."""
    root = machine.root_with(copies)
    if out:
        with reading(out):
            out.mkdir(parents=True, exist_ok=True)

    progress.say(f"Booting {machine.bundle.release} ({mode.value})")
    deadline = time.monotonic() + timeout
    with boot_qemu(machine.kernel, root, extra=qemu_arguments, timeout=timeout) as guest:
        try:
            left = deadline - time.monotonic()
            machine.start(
                guest, mode, left, gates_only=gates_only, software=software, attach=attach
            )
            yield guest
        finally:
            if out:
                with suppress(OSError):
                    (out / CONSOLE).write_text(guest.console())


def run_command(
    machine: Machine,
    mode: Mode,
    command: Sequence[str],
    copies: Sequence[Path],
    out: Path | None,
    qemu_arguments: Sequence[str],
    timeout: float,
    *,
    gates_only: bool = False,
    software: bool = False,
    attach: bool = False,
) -> int:
    deadline = time.monotonic() + timeout
    with session(
        machine,
        mode,
        copies,
        qemu_arguments,
        timeout,
        gates_only=gates_only,
        software=software,
        attach=attach,
        out=out,
    ) as guest:
        guest.start(shell_line(command))
        status = guest.stream(sys.stdout.buffer, sys.stderr.buffer, deadline - time.monotonic())
        if out:
            _fetch_results(guest, out)
        return status
