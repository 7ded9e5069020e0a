"""`make benchmark`: what gates cost, as counts, and how long the commands take."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from kofferdam.support import host, progress
from kofferdam.support.errors import KofferdamError
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.guests.stock import StockKernel, kernel_list
from tools.benchmark_guest import MOUNT, Figure, guarded_counts, strict_counts
from tools.gate_cost import switching_costs

MODULES = "fat,vfat,loop,nf_tables,nfnetlink,virtio_net,dummy"
GATE_LIMIT = 25
# Seconds from a written policy to protection in force.
RESPONSE_LIMIT = 15
KOFFERDAM = (sys.executable, "-m", "kofferdam")

CONFINE = """
format = 1
[compartment.storage]
modules = ["fat", "vfat"]
on_violation = "quarantine"
"""
TIGHTEN = f"""{CONFINE}
can_call = ["core"]
deny_calls = ["setattr_prepare"]
[[block]]
function = "fat_fallocate"
returns = "-EPERM"
"""
LARGEST = """
format = 1
[compartment.storage]
modules = ["xfs"]
"""
POLICIES = {"a new compartment, attached": CONFINE, "changed rules": TIGHTEN, "xfs": LARGEST}


def timed(*command: str | Path, cache: Path) -> tuple[float, float]:
    """The seconds and peak MiB of a command in a process of its own."""
    start = time.monotonic()
    process = subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "KOFFERDAM_CACHE": str(cache)},
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise KofferdamError(f"{' '.join(map(str, command))} failed")
    return time.monotonic() - start, usage.ru_maxrss / 1024


def times(stock: StockKernel, folder: Path, bundle: Path) -> Iterator[Figure]:
    """Time the commands, starting from an empty cache. They leave a bundle in `bundle`."""
    run = partial(timed, cache=folder / "cache")
    yield Figure("symbols: seconds", run(*KOFFERDAM, "symbols", stock.vmlinuz)[0], 2)

    # Give objdump the text without symbols, which would slow it down.
    text = folder / "text"
    run(*KOFFERDAM, "symbols", stock.vmlinuz, "--elf", text)
    host.run("objcopy", "--strip-all", "--only-section=.text", text)
    scan, _ = run(*KOFFERDAM, "scan", stock.vmlinuz)
    objdump, _ = run(host.require("objdump"), "-d", text)
    yield Figure("scan: seconds", scan, None)
    yield Figure("objdump -d: seconds", objdump, None)
    yield Figure("scan, as a share of objdump -d", scan / objdump, 0.5)

    isolate = f"{MODULES},{stock.fixture('vendor_fault')}"
    retrofit = partial(
        run, *KOFFERDAM, "retrofit", "--kernel", stock.vmlinuz, "--isolate", isolate, "-o", bundle
    )
    seconds, memory = retrofit()
    yield Figure("retrofit, the first: seconds", seconds, 30)
    yield Figure("retrofit, the first: MiB", memory, 1024)
    yield Figure("retrofit, repeated: seconds", retrofit()[0], 5)


def response_times(stock: StockKernel, folder: Path) -> Iterator[Figure]:
    """Time new policies, for a kernel that is in the cache, applied to a mounted file system."""
    built = []
    for number, text in enumerate(POLICIES.values()):
        policy = folder / f"policy{number}.toml"
        policy.write_text(text)
        options = ("--kernel", stock.vmlinuz, "--policy", policy, "-o", folder / f"rules{number}")
        built.append(timed(*KOFFERDAM, "retrofit", *options, cache=folder / "cache")[0])
    machine = Machine.of(folder / "rules0")
    root = machine.root()
    for number in range(len(POLICIES)):
        root.copy(folder / f"rules{number}", f"root/rules{number}")
    with boot_qemu(machine.kernel, root) as guest:
        machine.start(guest, Mode.STOCK)
        guest.run(f"modprobe loop; {MOUNT} && echo busy >/mnt/file")
        for number, (title, text) in enumerate(POLICIES.items()):
            # Only the rules can be changed on top of the policy before.
            if text is LARGEST:
                guest.run("kofferdam-ctl revert; modprobe xfs")
            start = time.monotonic()
            guest.run(f"/root/rules{number}/kofferdam-ctl apply")
            applied = time.monotonic() - start
            # This fails if less is in force than was applied.
            guest.run(f"/root/rules{number}/kofferdam-ctl status")
            yield Figure(
                f"Policy to protection, {title}: seconds", built[number] + applied, RESPONSE_LIMIT
            )
            yield Figure("  of which retrofit", built[number], None)
            yield Figure("  of which apply (emulated)", applied, None)


def measure(stock: StockKernel) -> Iterator[Figure]:
    with host.scratch() as folder:
        bundle = folder / "bundle"
        yield from times(stock, folder, bundle)
        yield from response_times(stock, folder)
        machine = Machine.of(bundle)
        images = (bundle / "modules" / f"{name}.ko" for name in machine.bundle.isolated)
        costs = [cost for image in images for cost in switching_costs(image.read_bytes())]
        plain = (cost.there for cost in costs if not cost.copies)
        yield Figure("Instructions: a switching gate, there", max(plain), GATE_LIMIT)
        yield Figure("Instructions: a switching gate, back", max(c.back for c in costs), GATE_LIMIT)
        yield Figure("Instructions: there, with stack arguments", max(c.there for c in costs), None)
        yield Figure("Switching gates", len(costs), None)
        yield Figure("Of those, over the limit", sum(c.there > GATE_LIMIT for c in costs), None)
        yield from guarded_counts(stock, machine, folder)
        yield from strict_counts(stock, folder)


def main() -> int:
    columns = {}
    for name in kernel_list():
        progress.say(f"Measuring on {name}")
        columns[name] = list(measure(StockKernel.fetch(name)))
    table = Table("", *columns, "At most", "", box=box.SIMPLE_HEAD)
    missed = False
    for row in zip(*columns.values(), strict=True):
        limit = row[0].limit
        over = limit is not None and any(round(figure.value, 2) > limit for figure in row)
        values = (f"{round(figure.value, 2):g}" for figure in row)
        table.add_row(row[0].title, *values, "" if limit is None else str(limit), "MISSED" * over)
        missed |= over
    Console(width=120).print(table)
    return missed


if __name__ == "__main__":
    sys.exit(main())
