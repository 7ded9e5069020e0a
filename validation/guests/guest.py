"""A running guest, whatever emulates it: run a command in it and get the result."""

from __future__ import annotations

import io
import json
import os
import shlex
import socket
import struct
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kofferdam.support import host
from kofferdam.support.errors import KofferdamError

FRAME = struct.Struct("<cH")
# Any warning or oops ends the guest, so that none can go unnoticed.
KERNEL_OPTIONS = "console=ttyS0,115200 loglevel=5 printk.time=1 panic=-1 panic_on_warn=1 oops=panic"
CONSOLE = "console.log"
EMULATOR_LOG = "emulator.log"
COMMAND_SECONDS = 180.0
# A notice of a CPU's flaw has "WARNING:" further along its line.
ALARMS = ("] WARNING:", "BUG:", "Oops", "Kernel panic", "general protection")


class GuestTimeout(KofferdamError):
    status = 124


class GuestDied(KofferdamError):
    status = 125


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str


@dataclass
class Guest:
    folder: Path
    channel: socket.socket

    def console(self) -> str:
        log = self.folder / CONSOLE
        return log.read_text(errors="replace") if log.exists() else ""

    def _last_words(self) -> str:
        lines = self.console().splitlines()
        if alarm := next((line for line in lines if any(word in line for word in ALARMS)), None):
            return alarm
        lines = lines or (self.folder / EMULATOR_LOG).read_text(errors="replace").splitlines()
        return lines[-1] if lines else "nothing on its console"

    def _receive(self, size: int, deadline: float) -> bytes:
        data = b""
        while len(data) < size:
            try:
                self.channel.settimeout(max(deadline - time.monotonic(), 0.001))
                more = self.channel.recv(size - len(data))
            except TimeoutError:
                raise GuestTimeout("the guest ran out of time") from None
            except ConnectionError:
                more = b""
            if not more:
                raise GuestDied(f"the guest died: {self._last_words()}")
            data += more
        return data

    def wait_until_ready(self, timeout: float) -> None:
        # Firmware and the kernel's probing may put stray bytes on the port first.
        deadline, seen = time.monotonic() + timeout, b""
        while not seen.endswith(FRAME.pack(b"r", 0)):
            seen += self._receive(1, deadline)

    def start(self, command: str) -> None:
        request = os.fsencode(command)
        try:
            self.channel.sendall(struct.pack("<I", len(request)) + request)
        except ConnectionError:
            raise GuestDied(f"the guest died: {self._last_words()}") from None

    def stream(self, stdout: BinaryIO, stderr: BinaryIO, timeout: float) -> int:
        """Pass on the output of the command that was started, and return its status."""
        deadline = time.monotonic() + timeout
        while True:
            kind, size = FRAME.unpack(self._receive(FRAME.size, deadline))
            data = self._receive(size, deadline)
            if kind == b"x":
                return data[0]
            sink = stdout if kind == b"1" else stderr
            sink.write(data)
            sink.flush()

    def finish(self, timeout: float = COMMAND_SECONDS) -> Result:
        stdout, stderr = io.BytesIO(), io.BytesIO()
        status = self.stream(stdout, stderr, timeout)
        texts = (s.getvalue().decode(errors="backslashreplace") for s in (stdout, stderr))
        return Result(status, *texts)

    def attempt(self, command: str, timeout: float = COMMAND_SECONDS) -> Result:
        self.start(command)
        return self.finish(timeout)

    def run(self, command: str, timeout: float = COMMAND_SECONDS) -> str:
        """The output of shell commands, all of which must succeed."""
        result = self.attempt(f"set -e; {command}", timeout)
        if result.status:
            said = (result.stderr or result.stdout).strip()
            raise KofferdamError(
                f"`{command}` failed in the guest with status {result.status}: {said}"
            )
        return result.stdout.strip()

    def read(self, path: str) -> str:
        return self.run(f"cat {shlex.quote(path)}")

    def events(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.run("kofferdam-ctl events --json").splitlines()]


@contextmanager
def emulator(
    folder: Path,
    command: Sequence[str | Path],
    *,
    sockets: Sequence[socket.socket] = (),
    env: Mapping[str, str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run an emulator, which is handed `sockets`, for as long as the block lasts."""
    # The emulator must not outlive this process, even if that is killed.
    wrapper = (host.require("setpriv"), "--pdeathsig", "KILL")
    with (folder / EMULATOR_LOG).open("wb") as log:
        process = subprocess.Popen(
            [*wrapper, *command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[s.fileno() for s in sockets],
            env=env,
        )
    for handed_over in sockets:
        handed_over.close()
    try:
        yield process
    finally:
        process.kill()
        process.wait()
