"""Count from outside what a QEMU guest runs, and say whose code that is."""

from __future__ import annotations

import re
import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kofferdam.inputs.tree import load_module
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.rewriter.abi import COPY_SUFFIX
from kofferdam.rewriter.monitor.build import werror
from kofferdam.support import host
from kofferdam.support.errors import UnsupportedError
from kofferdam.validation.guests import qemu
from kofferdam.validation.guests.guest import Guest

# A row of the plugin's output, and its flags, as counter.c writes them.
ROW = struct.Struct("<QQII")
FOLLOWS_PKRS_WRITE, LOADS_CR3, IS_STOP = 1, 2, 4
EXCEPTION_ENTRY = "asm_exc_"
KERNEL_HALF = 1 << 63
KERNEL, USER = "vmlinux", "user space"
# These options give the same addresses and the same work on every boot. Without the last, some
# kernels write their static data whenever a real-time server wakes, to limit its share.
KERNEL_OPTIONS = "nokaslr norandmaps sysctl.kernel.sched_rt_runtime_us=-1"
# With no delay, a card's interrupt would always land in the driver that has just kicked it.
CARD_DELAY_INSTRUCTIONS = 5000


class Block(NamedTuple):
    address: int
    runs: int
    instructions: int
    flags: int


class Function(NamedTuple):
    owner: str
    name: str


def build_counter(folder: Path) -> Path:
    version = re.search(r"version (\d+)\.(\d+)", host.run(qemu.PROGRAM, "--version"))
    if version is None:
        raise UnsupportedError(f"{qemu.PROGRAM} does not say which version it is")
    release = f"-DQEMU_RELEASE={100 * int(version[1]) + int(version[2])}"
    flags = ("-O2", "-Wall", *werror(), "-shared", "-fPIC", release)
    host.run("gcc", *flags, Path(__file__).with_name("counter.c"), "-o", folder / "counter.so")
    return folder / "counter.so"


def plugin(counter: Path, output: Path, stops_of: Kernel | None = None) -> str:
    """QEMU's -plugin option. Given a kernel, it also counts each stop of the guest's one CPU."""
    program, file = (str(path).replace(",", ",,") for path in (counter, output))
    option = f"file={program},output={file}"
    if stops_of is None:
        return option
    start, stopper = map(stops_of.address, ("multi_cpu_stop", "cpu_stopper_thread"))
    return f"{option},stops={start:x}:{stopper:x}:{stops_of.end_of(stopper):x}"


def qemu_arguments(counter: Path, output: Path, stops_of: Kernel | None = None) -> list[str]:
    """One CPU whose clock is its instructions, and cards that go by that clock alone."""
    cards = ("tx=timer", f"x-txtimer={CARD_DELAY_INSTRUCTIONS}", "ioeventfd=off")
    options = {
        "-smp": ["1"],
        "-icount": ["shift=0,sleep=off"],
        "-rtc": ["clock=vm"],
        "-plugin": [plugin(counter, output, stops_of)],
        "-global": [f"virtio-net-pci.{setting}" for setting in cards],
    }
    return [word for name, values in options.items() for value in values for word in (name, value)]


def windows(output: Path) -> Iterator[list[Block]]:
    blocks: list[Block] = []
    for block in map(Block._make, ROW.iter_unpack(output.read_bytes())):
        if block.runs:
            blocks.append(block)
        else:
            yield blocks
            blocks = []


def stops(window: list[Block]) -> list[int]:
    """How many instructions each stop of the CPUs took."""
    return [block.runs for block in window if block.flags & IS_STOP]


class Symbols:
    """The symbols of a guest without KASLR. `files` has the file of each loaded module.

    `originals` names the module of each copy module. A function's copy counts as that function.
    """

    def __init__(
        self,
        guest: Guest,
        kernel: Kernel,
        files: Mapping[str, Path],
        originals: Mapping[str, str] | None = None,
    ) -> None:
        listing = guest.run("cd /sys/module; grep -H . */sections/.*text* || true")
        loaded: dict[str, dict[str, int]] = {}
        for module, section, address in re.findall(r"(\S+)/sections/(\S+):0x(\w+)", listing):
            # The memory of init code has gone to other modules since.
            if not section.startswith(".init"):
                loaded.setdefault(module, {})[section] = int(address, 16)
        self._named = {s.address: Function(KERNEL, s.name) for s in reversed(kernel.symbols)}
        for module, starts in loaded.items():
            self._named |= {start: Function(module, name) for name, start in starts.items()}
            if module in files:
                self._add((originals or {}).get(module, module), files[module], starts)
        self._starts = sorted(self._named)

    def _add(self, module: str, path: Path, starts: Mapping[str, int]) -> None:
        file = load_module(path).module.elf
        places = {i: starts[s.name] for i, s in enumerate(file.sections) if s.name in starts}
        for symbol in file.symbols:
            if symbol.name and symbol.section in places:
                name = symbol.name.removesuffix(COPY_SUFFIX)
                self._named[places[symbol.section] + symbol.value] = Function(module, name)

    def at(self, address: int) -> Function:
        if address < KERNEL_HALF:
            return Function(USER, USER)
        return self._named[self._starts[bisect_right(self._starts, address) - 1]]

    def starts_function(self, address: int) -> bool:
        return address in self._named


@dataclass
class Counts:
    """The counts of one window, or of one operation."""

    totals: Counter[str] = field(default_factory=Counter)
    instructions: Counter[Function] = field(default_factory=Counter)
    calls: Counter[Function] = field(default_factory=Counter)

    @classmethod
    def of(cls, blocks: list[Block], symbols: Symbols) -> Counts:
        counts = cls()
        for address, runs, instructions, flags in blocks:
            if flags & IS_STOP:
                continue
            function = symbols.at(address)
            counts.instructions[function] += runs * instructions
            counts.totals["pkrs_writes"] += runs * bool(flags & FOLLOWS_PKRS_WRITE)
            counts.totals["address_space_switches"] += runs * bool(flags & LOADS_CR3)
            if symbols.starts_function(address):
                counts.calls[function] += runs
                counts.totals["faults"] += runs * function.name.startswith(EXCEPTION_ENTRY)
        counts.totals["instructions"] = counts.instructions.total()
        return counts

    def subtract(self, other: Counts) -> None:
        self.totals.subtract(other.totals)
        self.instructions.subtract(other.instructions)
        self.calls.subtract(other.calls)
