"""`kofferdam bench`: the same work on the stock kernel and under a bundle, counted from outside."""

from __future__ import annotations

import io
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from kofferdam.bundle import results
from kofferdam.bundle.gate_profile import Profile
from kofferdam.pipeline.copies import FOLDER as COPIES
from kofferdam.rewriter.abi import GATEKEEPER
from kofferdam.rewriter.copier.module import name_of_copy
from kofferdam.support import host, progress
from kofferdam.support.errors import KofferdamError
from kofferdam.validation.bench import counting, model
from kofferdam.validation.bench.counting import Counts, Symbols
from kofferdam.validation.bench.suite import Benchmark, write_kit
from kofferdam.validation.guests.guest import Guest
from kofferdam.validation.guests.initramfs import Initramfs
from kofferdam.validation.guests.machine import (
    Machine,
    Mode,
    Setting,
    loaded_gatekeeper,
    violations_of,
)
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.workloads.catalog import Needs

PASSES = {Mode.STOCK: "stock", Mode.ENFORCE: "retrofit"}
# By how many faults for each operation two undisturbed rounds may differ.
FAULT_NOISE = 0.05


def _windows_in(rounds: int) -> int:
    """Count bench.sh's windows: one to warm up, then a small and a large one in each round."""
    return 1 + 2 * rounds


def _least_disturbed(rounds: Sequence[Counts], operations: int) -> Counts:
    """Background work only ever adds, so the round with the fewest cycles stands.

    Chance adds raises to some rounds, as when a timer is queued beside a static one. The kernel's
    own work varies by more cycles than those cost, so such rounds are left out first.
    """
    most = min(counts.totals["faults"] for counts in rounds) + FAULT_NOISE * operations
    quiet = (counts for counts in rounds if counts.totals["faults"] <= most)
    return min(quiet, key=lambda counts: model.cycles(counts.totals))


@dataclass
class _Side:
    """One of the two guests."""

    machine: Machine
    mode: Mode
    guest: Guest
    output: Path

    def command(self, rounds: int) -> str:
        run = f"/root/kit/run --pass {PASSES[self.mode]} {rounds}"
        cards = "$(ls /sys/bus/virtio/devices/*/net 2>/dev/null | grep ^eth)"
        return f"CARDS={cards} {run} 2>/tmp/errors || {{ tail -n 5 /tmp/errors >&2; exit 1; }}"

    def finish(self, deadline: float, lines: io.BytesIO) -> None:
        errors = io.BytesIO()
        if self.guest.stream(lines, errors, deadline - time.monotonic()):
            said = "; ".join(errors.getvalue().decode(errors="replace").splitlines())
            raise KofferdamError(f"a benchmark failed: {said}")

    def counts(self, benchmarks: Sequence[Benchmark], rounds: int) -> Iterator[Counts]:
        """For each benchmark, the large window less the small one."""
        bundle, files = self.machine.bundle, dict(self.machine.tree.paths)
        if self.mode is not Mode.STOCK:
            files |= {name: bundle.folder / "modules" / f"{name}.ko" for name in bundle.isolated}
            files[GATEKEEPER] = loaded_gatekeeper(self.guest, bundle)
            files |= {path.stem: path for path in bundle.folder.glob(f"{COPIES}/*.ko")}
        originals = {name_of_copy(name): name for name in bundle.isolated}
        symbols = Symbols(self.guest, self.machine.image.kernel, files, originals)
        windows, each = list(counting.windows(self.output)), _windows_in(rounds)
        if len(windows) != each * len(benchmarks):
            raise KofferdamError("the counts are out of step; a workload must not run `measure`")
        for benchmark, first in zip(benchmarks, range(0, len(windows), each), strict=True):
            counted = [Counts.of(window, symbols) for window in windows[first + 1 : first + each]]
            small, large = map(_least_disturbed, (counted[::2], counted[1::2]), benchmark.counts)
            large.subtract(small)
            yield large


class _Progress(io.BytesIO):
    """Takes the lines of a pass, and says when each benchmark has begun."""

    def __init__(self, total: int, rounds: int) -> None:
        super().__init__()
        self._total, self._each, self._begun = total, _windows_in(rounds), 0

    def flush(self) -> None:
        for line in self.getvalue().split(b"\n")[:-1][:: self._each][self._begun :]:
            self._begun += 1
            progress.say(f"[{self._begun}/{self._total}] {json.loads(line)['benchmark']}")


@contextmanager
def _booted(
    machine: Machine,
    mode: Mode,
    root: Initramfs,
    counter: Path,
    setting: Setting,
    *,
    software: bool,
) -> Iterator[_Side]:
    output = counter.with_name(mode.value)
    extra = [*counting.qemu_arguments(counter, output), *setting.qemu_arguments]
    progress.say(f"Booting {machine.bundle.release} ({PASSES[mode]})")
    with boot_qemu(
        machine.kernel, root, options=counting.KERNEL_OPTIONS, extra=extra, timeout=setting.timeout
    ) as guest:
        machine.start(guest, mode, setting.timeout, software=software)
        yield _Side(machine, mode, guest, output)


def _row(
    machine: Machine, benchmark: Benchmark, stock: Counts, retrofit: Counts, *, software: bool
) -> dict[str, Any]:
    operations = benchmark.counts[1] - benchmark.counts[0]
    before, after = (model.per_operation(side, operations) for side in (stock, retrofit))
    return benchmark.describe(
        machine.bundle, before["cycles"], after["cycles"], software=software
    ) | {
        "stock": before,
        "retrofit": after,
        "modules": model.modules_run(retrofit, operations, machine.bundle.isolated),
        "profile": model.profile(stock, retrofit, operations),
    }


def count_benchmarks(
    machine: Machine,
    benchmarks: Sequence[Benchmark],
    setting: Setting,
    rounds: int,
    *,
    software: bool = False,
) -> dict[str, Any]:
    deadline = time.monotonic() + setting.timeout
    needs = Needs.of_all(item.needs for item in benchmarks)
    devices = dict.fromkeys(options for item in benchmarks for options in item.devices)
    setting = setting._replace(qemu_arguments=[*chain(*devices), *setting.qemu_arguments])
    root = machine.root_with(setting.copies)
    needs.provide(root)
    with host.scratch() as folder, ExitStack() as guests:
        write_kit(benchmarks, machine.bundle.isolated, folder / "kit")
        root.copy(folder / "kit", "root/kit")
        counter, sides = counting.build_counter(folder), []
        for mode in PASSES:
            sides.append(
                side := guests.enter_context(
                    _booted(machine, mode, root, counter, setting, software=software)
                )
            )
            side.guest.start(f"set -e; {needs.load(machine)}; {side.command(rounds)}")
        stock, retrofit = sides
        retrofit.finish(deadline, _Progress(len(benchmarks), rounds))
        stock.finish(deadline, io.BytesIO())
        rows = zip(benchmarks, *(side.counts(benchmarks, rounds) for side in sides), strict=True)
        software = json.loads(retrofit.guest.run("kofferdam-ctl status --json"))["software"]
        document = results.heading("bench", machine.bundle) | {
            "method": "model",
            "software": software,
            "prices": model.PRICES,
            "assumptions": list(model.ASSUMPTIONS),
            "benchmarks": [_row(machine, *row, software=software) for row in rows],
        }
        progress.say("Profiling the gates")
        retrofit.guest.run("kofferdam-ctl apply --profile", deadline - time.monotonic())
        retrofit.guest.start(retrofit.command(0))
        retrofit.finish(deadline, io.BytesIO())
        events = retrofit.guest.events()
        found = violations_of(retrofit.guest, events)
    if found:
        raise KofferdamError(f"the bundle stopped a benchmark, so nothing is reported: {found[0]}")
    return document | {"gates": Profile.of_events(events).to_json()}
