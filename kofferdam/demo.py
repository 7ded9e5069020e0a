"""`kofferdam demo`: one faulty module, on a stock kernel and on the same kernel retrofitted."""

from __future__ import annotations

import json
import signal
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from kofferdam.retrofit.command import make_bundle
from kofferdam.support import host, progress
from kofferdam.support.errors import KofferdamError, printable
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.guests.stock import StockKernel

KERNEL = "6.12-cloud"
MODULES = ("fat", "vfat", "loop", "nf_tables", "nfnetlink", "virtio_net")
VICTIM = "randomize_va_space"
KILLED = 128 + signal.SIGKILL
# Each column, with QEMU's name for its CPU. AMD's have no PKS.
RUNS = {
    "Stock": (Mode.STOCK, "max"),
    "With PKS": (Mode.ENFORCE, "max"),
    "Without PKS": (Mode.ENFORCE, "EPYC"),
}


class Outcome(NamedTuple):
    before: str
    after: str
    killed: bool
    blame: str
    files: str
    network: str

    def cells(self) -> list[str]:
        change = "intact" if self.after == self.before else "CORRUPTED"
        task = "killed" if self.killed else "carries on"
        work = (self.files.rpartition(", ")[2], self.network.partition(", ")[0])
        return [f"{self.before} -> {self.after}, {change}", task, self.blame, *work]


def _observe(machine: Machine, title: str) -> Outcome:
    mode, cpu = RUNS[title]
    progress.say(f"Booting {machine.bundle.release} ({title})")
    with boot_qemu(machine.kernel, machine.root(), cpu=cpu) as guest:
        machine.start(guest, mode)
        read = f"cat /proc/sys/kernel/{VICTIM}"
        before = guest.run(read)
        address = guest.run(f"grep -m1 -F ' {VICTIM}' /proc/kallsyms").split()[0]
        status = guest.attempt(f"echo write {address} 0 >/proc/vendor_fault").status
        events = map(json.loads, guest.run("kofferdam-ctl events --json").splitlines())
        blame = [f"{e['compartment']}: {e['source'].partition('/')[0]}" for e in events]
        work = (guest.run(f"/workloads/{name}") for name in ("files", "network"))
        return Outcome(
            before, guest.run(read), status == KILLED, "; ".join(blame) or "nobody", *work
        )


def run_demo() -> None:
    progress.say(f"Fetching Debian's {KERNEL} kernel, and building a faulty module for it")
    stock = StockKernel.fetch(KERNEL)
    isolate = [*MODULES, str(stock.fixture("vendor_fault"))]
    with host.scratch() as folder:
        make_bundle(stock.given, isolate, None, folder / "bundle")
        machine = Machine.of(folder / "bundle")
        plain, *guarded = (_observe(machine, title) for title in RUNS)

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"\nA closed driver writes through a stray pointer, on {stock.release}:\n")
    table = Table("", *RUNS, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    titles = (VICTIM, "The task", "Named in the log", "FAT on loop", "nft on virtio")
    for row in zip(titles, plain.cells(), *(each.cells() for each in guarded), strict=True):
        table.add_row(*map(printable, row))
    console.print(table)

    stopped = all(each.after == each.before and each.killed for each in guarded)
    work = {(each.files, each.network) for each in (plain, *guarded)}
    if plain.after == plain.before or not stopped or len(work) > 1:
        raise KofferdamError("the demo did not go as it should; please report the table above")
