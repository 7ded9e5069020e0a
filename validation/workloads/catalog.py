"""The scripts that put a bundle's modules to work, and what each needs."""

from __future__ import annotations

import fnmatch
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kofferdam.support import host
from kofferdam.support.errors import InputError, UnsupportedError, reading
from kofferdam.validation.guests import programs
from kofferdam.validation.guests.initramfs import Initramfs
from kofferdam.validation.guests.machine import Machine

SCRIPT_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)


class Needs(NamedTuple):
    modules: tuple[str, ...] = ()
    # Programs that are copied from the workstation.
    tools: tuple[str, ...] = ()

    @classmethod
    def of_all(cls, each: Iterable[Needs]) -> Needs:
        listed = list(each)
        return cls(
            tuple(dict.fromkeys(name for needs in listed for name in needs.modules)),
            tuple(dict.fromkeys(name for needs in listed for name in needs.tools)),
        )

    def lacking(self, machine: Machine) -> str | None:
        for name in self.modules:
            if name not in machine.tree.paths and name not in machine.tree.built_in:
                return f"the kernel has no module {name}"
        return next(
            (f"{name} is not installed" for name in self.tools if not host.which(name)), None
        )

    def provide(self, root: Initramfs) -> None:
        for name in self.tools:
            root.add_program(Path(host.require(name)), f"usr/bin/{name}")

    def load(self, machine: Machine) -> str:
        """A command that loads those of the modules that are outside the bundle."""
        outside = (
            n for n in self.modules if n in machine.tree.paths.keys() - machine.bundle.isolated
        )
        return "; ".join(f"modprobe {name}" for name in outside) or "true"


class Workload(NamedTuple):
    name: str
    needs: Needs = Needs()
    # The modules that the workload tests, if it needs others only as a means.
    subjects: tuple[str, ...] = ()
    # A user's own script. The built-in workloads are in scripts/.
    script: Path | None = None

    arguments: tuple[str, ...] = ()
    # A program to fetch from Debian.
    program: str = ""
    # The workload also tests any built-in compartment that has this entry.
    entry: str = ""

    @property
    def _path(self) -> str:
        return f"/workloads/{'own/' * bool(self.script)}{self.name}"

    @property
    def command(self) -> str:
        return shlex.join([self._path, *self.arguments])

    def provide(self, root: Initramfs) -> None:
        self.needs.provide(root)
        if self.program:
            root.copy(programs.program(self.program), f"opt/{self.program}")
        if self.script:
            root.add_program(self.script, self._path)
            with reading(self.script):
                root.add_file(self._path, self.script.read_bytes(), 0o755)


FAT = Needs(("loop", "vfat"), ("mkfs.vfat", "fsck.vfat"))
WORKLOADS = (
    Workload("files", FAT),
    Workload("attributes", FAT),
    Workload("network", Needs(("virtio_net", "nf_tables"), ("ip", "nft"))),
    Workload("maps", Needs(("nf_tables",), ("ip", "nft"))),
    Workload("dummy", Needs(("dummy", "nf_tables"), ("ip", "nft")), ("dummy",)),
    Workload(
        "stacked",
        Needs(("xfs", "overlay", *FAT.modules), ("mkfs.xfs", *FAT.tools)),
        ("xfs", "overlay"),
    ),
    Workload("bridged", Needs(("bridge", "veth", "wireguard"), ("ip", "wg"))),
    Workload("charsets", FAT, ("nls_*",)),
    Workload("ipv6", Needs(("veth",), ("ip",)), ("ipv6",), entry="ipv6_rcv"),
    Workload("traffic", Needs(("veth",), ("ip", "tc")), ("sch_*", "tcp_*")),
)


SUITE = "stress-ng"
SUITE_CLASSES = ("filesystem", "network", "memory")
# The driver of QEMU's network card. Bochs has no such card.
CARD = "virtio_net"


def _suite(machine: Machine) -> Workload:
    """The stress-ng workload. It uses an isolated file system and firewall, if there are any."""
    isolated = machine.bundle.isolated
    system = next((name for name in ("xfs", "vfat") if name in isolated), None)
    needs = [Needs(("loop", system), (f"mkfs.{system}",))] if system else []
    needs += [Needs(tools=("nft",))] * ("nf_tables" in isolated)
    arguments = (system or "none", *SUITE_CLASSES)
    return Workload(SUITE, Needs.of_all(needs), arguments=arguments, program=SUITE)


def scripts_by_name(scripts: Sequence[Path], taken: Collection[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for script in scripts:
        with reading(script):
            if not script.is_file():
                raise InputError("no such file; give a script or a program")
            if not SCRIPT_NAME.fullmatch(script.name):
                raise InputError("rename it to letters, digits, dots and dashes")
            if script.name in found or script.name in taken:
                raise InputError("another workload has that name; rename it")
        found[script.name] = script
    return found


def _is_for(workload: Workload, machine: Machine) -> bool:
    entries = (entry for module in machine.bundle.table["modules"] for entry in module["entries"])
    if any(entry["function"] == workload.entry for entry in entries):
        return True
    patterns = workload.subjects or workload.needs.modules
    subjects = {
        name for pattern in patterns for name in fnmatch.filter(machine.tree.paths, pattern)
    }
    # A glob stands for many modules, which may not be loaded, so their dependencies do not count.
    used = subjects | machine.tree.closure(subjects & {*patterns}).keys()
    return not used.isdisjoint((*machine.bundle.isolated, *machine.checked))


def choose(
    machine: Machine, scripts: Sequence[Path], *, suite: bool = False, has_cards: bool = True
) -> tuple[list[Workload], dict[str, str]]:
    """The workloads that use a module of the bundle, and the reason for each that cannot run."""
    own = scripts_by_name(scripts, {workload.name for workload in WORKLOADS} | {SUITE})
    wanted = [workload for workload in WORKLOADS if _is_for(workload, machine)]
    wanted += (Workload(name, script=path) for name, path in own.items())
    if suite:
        wanted.append(_suite(machine))
        if why := wanted[-1].needs.lacking(machine):
            raise UnsupportedError(f"{SUITE} cannot run: {why}")
    skipped = {w.name: why for w in wanted if (why := w.needs.lacking(machine))}
    if not has_cards:
        skipped |= {w.name: "it needs QEMU's cards" for w in wanted if CARD in w.needs.modules}
    return [workload for workload in wanted if workload.name not in skipped], skipped
