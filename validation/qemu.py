"""Boot a guest in QEMU, with two CPUs that have PKS and no way out to any network."""

from __future__ import annotations

import json
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from kofferdam import host
from kofferdam.errors import KofferdamError
from kofferdam.validation.guest import COMMAND_SECONDS, CONSOLE, KERNEL_OPTIONS, Guest, emulator
from kofferdam.validation.initramfs import Initramfs

PROGRAM = "qemu-system-x86_64"
MEMORY = "1G"
RAM_FILE = "ram"


@dataclass
class QemuGuest(Guest):
    monitor: TextIO
    is_paused: bool = False

    def pause(self) -> None:
        """Until the next command. Even an idle guest takes a share of a core."""
        if not self.is_paused:
            self.qmp("stop")
            self.is_paused = True

    def start(self, command: str) -> None:
        if self.is_paused:
            self.is_paused = False
            self.qmp("cont")
        super().start(command)

    def qmp(self, command: str, **arguments: object) -> Any:
        self.monitor.write(json.dumps({"execute": command, "arguments": arguments}))
        self.monitor.flush()
        for line in self.monitor:
            reply = json.loads(line)
            if "error" in reply:
                raise KofferdamError(f"QEMU refused {command}: {reply['error']['desc']}")
            if "return" in reply:
                return reply["return"]
        raise KofferdamError(f"QEMU ended before it answered {command}")


def _arguments(folder: Path, cpu: str, agent: socket.socket, monitor: socket.socket) -> list[str]:
    options = [
        # With a thread for each CPU, QEMU 7.2 runs stale code after the kernel patches itself.
        ("-accel", "tcg,thread=single"),
        ("-cpu", cpu),
        ("-smp", "2"),
        ("-m", MEMORY),
        (
            "-object",
            f"memory-backend-file,id=ram,size={MEMORY},mem-path={folder / RAM_FILE},share=on",
        ),
        ("-machine", "pc,memory-backend=ram"),
        ("-display", "none"),
        ("-serial", f"file:{folder / CONSOLE}"),
        ("-chardev", f"socket,id=agent,fd={agent.fileno()}"),
        ("-serial", "chardev:agent"),
        ("-chardev", f"socket,id=qmp,fd={monitor.fileno()}"),
        ("-mon", "qmp,mode=control"),
    ]
    # Two cards on one hub, so that the guest can send real traffic to itself.
    for card in range(2):
        options.append(("-netdev", f"hubport,id=net{card},hubid=0"))
        options.append(("-device", f"virtio-net-pci,netdev=net{card},romfile="))
    return [
        "-nodefaults",
        "-no-user-config",
        "-no-reboot",
        *(word for option in options for word in option),
    ]


@contextmanager
def start_qemu(cpu: str, extra: Sequence[str]) -> Iterator[QemuGuest]:
    """A guest that has only just been switched on. `extra` says what it boots."""
    (agent, their_agent), (monitor, their_monitor) = socket.socketpair(), socket.socketpair()
    with host.scratch() as folder, agent, monitor, monitor.makefile("rw") as replies:
        command = [host.require(PROGRAM), *_arguments(folder, cpu, their_agent, their_monitor)]
        with emulator(folder, [*command, *extra], sockets=(their_agent, their_monitor)):
            yield QemuGuest(folder, agent, replies)


@contextmanager
def boot_qemu(
    kernel: Path,
    root: Initramfs,
    *,
    cpu: str = "max",
    options: str = "",
    extra: Sequence[str] = (),
    timeout: float = COMMAND_SECONDS,
) -> Iterator[QemuGuest]:
    with host.scratch() as folder:
        root.write(folder / "initramfs")
        files = ("-kernel", str(kernel.absolute()), "-initrd", str(folder / "initramfs"))
        with start_qemu(cpu, (*files, "-append", f"{KERNEL_OPTIONS} {options}", *extra)) as guest:
            guest.wait_until_ready(timeout)
            guest.qmp("qmp_capabilities")
            yield guest
