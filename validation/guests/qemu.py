"""Boot a guest in QEMU, with CPUs that have PKS and no way out to any network."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from kofferdam.support import host
from kofferdam.support.errors import KofferdamError
from kofferdam.validation.guests.guest import (
    COMMAND_SECONDS,
    CONSOLE,
    KERNEL_OPTIONS,
    Guest,
    emulator,
)
from kofferdam.validation.guests.initramfs import Initramfs

PROGRAM = "qemu-system-x86_64"
RAM_FILE = "ram"


@dataclass(frozen=True)
class Hardware:
    """The size of a guest. CPUs and memory are shared evenly among the NUMA nodes, in order."""

    cpus: int = 2
    gibibytes: int = 1
    nodes: int = 1

    def __post_init__(self) -> None:
        if self.nodes < 1 or self.cpus % self.nodes or self.gibibytes % self.nodes:
            raise KofferdamError(
                f"{self.cpus} CPUs and {self.gibibytes} GiB cannot be shared evenly"
                f" among {self.nodes} nodes"
            )


SMALL = Hardware()
# With this much memory, the kernel uses 1 GiB pages in the direct map of each node.
BIG = Hardware(cpus=16, gibibytes=6, nodes=2)


@dataclass
class QemuGuest(Guest):
    monitor: TextIO
    is_paused: bool = False

    def pause(self) -> None:
        """Pause until the next command, since even an idle guest takes a share of a core."""
        if not self.is_paused:
            self.qmp("stop")
            self.is_paused = True

    def start(self, command: str) -> None:
        if self.is_paused:
            self.is_paused = False
            self.qmp("cont")
        super().start(command)

    def qmp(self, command: str, **arguments: object) -> Any:
        # Write unbuffered. A buffer would keep what a dead QEMU has not read, and fail again on
        # close.
        request = json.dumps({"execute": command, "arguments": arguments})
        os.write(self.monitor.fileno(), request.encode())
        for line in self.monitor:
            reply = json.loads(line)
            if "error" in reply:
                raise KofferdamError(f"QEMU refused {command}: {reply['error']['desc']}")
            if "return" in reply:
                return reply["return"]
        raise KofferdamError(f"QEMU ended before it answered {command}")


def _hardware_options(folder: Path, hardware: Hardware) -> Iterator[tuple[str, str]]:
    """QEMU's options for CPUs and memory. Only a guest with one node has its memory in RAM_FILE."""
    size, cpus = hardware.gibibytes // hardware.nodes, hardware.cpus // hardware.nodes
    yield "-m", f"{hardware.gibibytes}G"
    if hardware.nodes == 1:
        path = folder / RAM_FILE
        yield "-smp", str(cpus)
        yield "-object", f"memory-backend-file,id=ram,size={size}G,mem-path={path},share=on"
        yield "-machine", "pc,memory-backend=ram"
        return
    yield "-smp", f"{hardware.cpus},sockets={hardware.nodes}"
    yield "-machine", "pc"
    for node in range(hardware.nodes):
        first = node * cpus
        yield "-object", f"memory-backend-ram,id=ram{node},size={size}G"
        yield "-numa", f"node,nodeid={node},cpus={first}-{first + cpus - 1},memdev=ram{node}"


def _arguments(
    folder: Path, cpu: str, hardware: Hardware, agent: socket.socket, monitor: socket.socket
) -> list[str]:
    options = [
        # With a thread for each CPU, QEMU 7.2 runs stale code after the kernel patches itself.
        ("-accel", "tcg,thread=single"),
        ("-cpu", cpu),
        *_hardware_options(folder, hardware),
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
def start_qemu(cpu: str, extra: Sequence[str], hardware: Hardware = SMALL) -> Iterator[QemuGuest]:
    """A guest that has only just been switched on. `extra` says what it boots."""
    (agent, their_agent), (monitor, their_monitor) = socket.socketpair(), socket.socketpair()
    with host.scratch() as folder, agent, monitor, monitor.makefile("r") as replies:
        arguments = _arguments(folder, cpu, hardware, their_agent, their_monitor)
        command = [host.require(PROGRAM), *arguments, *extra]
        with emulator(folder, command, sockets=(their_agent, their_monitor)):
            yield QemuGuest(folder, agent, replies)


@contextmanager
def boot_qemu(
    kernel: Path,
    root: Initramfs,
    *,
    cpu: str = "max",
    hardware: Hardware = SMALL,
    options: str = "",
    extra: Sequence[str] = (),
    timeout: float = COMMAND_SECONDS,
) -> Iterator[QemuGuest]:
    with host.scratch() as folder:
        root.write(folder / "initramfs")
        files = ("-kernel", str(kernel.absolute()), "-initrd", str(folder / "initramfs"))
        boot = (*files, "-append", f"{KERNEL_OPTIONS} {options}", *extra)
        with start_qemu(cpu, boot, hardware) as guest:
            guest.wait_until_ready(timeout)
            guest.qmp("qmp_capabilities")
            yield guest
