"""`make sweep`: scan, rewrite, copy and verify every module of the stock kernels."""

from __future__ import annotations

import json
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.inputs.tree import ModuleTree
from kofferdam.pipeline.screen import Outcome, peak, try_each
from kofferdam.support import host, progress
from kofferdam.support.errors import printable
from kofferdam.validation.guests.stock import StockKernel, kernel_list

# The limits on time and memory are set for two cores.
WORKERS = 2


class Figure(NamedTuple):
    title: str
    value: float
    limit: float | None = None

    @property
    def missed(self) -> bool:
        return self.limit is not None and self.value > self.limit


class Scan(NamedTuple):
    # The modules that hold a sensitive sequence.
    holders: frozenset[str]
    seconds: float


@dataclass(frozen=True)
class Sweep:
    scan: Scan
    outcomes: Mapping[str, Outcome]
    seconds: float
    # The sum of each process's own peak, so no less than they ever held together.
    mebibytes: float

    @property
    def refusals(self) -> dict[str, str]:
        return {name: o.refusal for name, o in self.outcomes.items() if o.refusal}

    @property
    def failures(self) -> dict[str, str]:
        return {name: o.failure for name, o in self.outcomes.items() if o.failure}

    @property
    def uncopied(self) -> dict[str, str]:
        return {name: o.why_no_copy for name, o in self.outcomes.items() if o.why_no_copy}

    @property
    def tactics(self) -> Counter[str]:
        return sum((Counter(o.tactics) for o in self.outcomes.values()), Counter[str]())

    def figures(self) -> list[Figure]:
        total, refused, failed = len(self.outcomes), len(self.refusals), len(self.failures)
        return [
            Figure("Modules", total),
            Figure("Holding a sequence", len(self.scan.holders & self.outcomes.keys())),
            Figure("Rewritten and verified", total - refused - failed),
            Figure("Failed", failed, 0),
            Figure("Without a checked copy", len(self.uncopied), 0),
            Figure("Refused", refused, 10),
            Figure("Refused, holding a sequence", len(self.scan.holders & self.refusals.keys()), 5),
            *(Figure(f"Tactic: {name}", count) for name, count in self.tactics.most_common()),
            Figure("Scanning: seconds", self.scan.seconds, 30),
            Figure("Rewriting and verifying: seconds", self.seconds, 600),
            Figure("Rewriting and verifying: MiB", self.mebibytes, 2048),
        ]

    def report(self) -> Iterator[str]:
        for figure in self.figures():
            limit = "" if figure.limit is None else f"  at most {figure.limit}"
            yield f"  {figure.title:36}{figure.value:6.0f}{limit}" + "  MISSED" * figure.missed
        for name, why in (self.refusals | self.failures | self.uncopied).items():
            yield printable(f"  {name}{' (holds a sequence)' * (name in self.scan.holders)}: {why}")


def scan_tree(tree: ModuleTree) -> Scan:
    start = time.monotonic()
    output = host.run(sys.executable, "-m", "kofferdam", "scan", "--json", tree.folder)
    seconds = time.monotonic() - start
    paths = {Path(file["path"]) for file in json.loads(output)["files"] if file["occurrences"]}
    return Scan(frozenset(name for name, path in tree.paths.items() if path in paths), seconds)


def sweep(
    stock: StockKernel,
    scan: Scan,
    names: Collection[str],
    workers: int = WORKERS,
    *,
    with_copies: bool = False,
) -> Sweep:
    """Take each module as if it alone were isolated."""
    start = time.monotonic()
    outcomes: dict[str, Outcome] = {}
    peaks: dict[int, float] = {}
    kernel, paths = load_kernel(stock.vmlinuz), ModuleTree.scan(stock.modules).paths
    for name, outcome, process, used in try_each(
        kernel, paths, names, workers, with_copies=with_copies
    ):
        outcomes[name] = outcome
        peaks[process] = max(used, peaks.get(process, 0))
    return Sweep(scan, outcomes, time.monotonic() - start, peak() + sum(peaks.values()))


def main() -> int:
    missed = False
    for name in kernel_list("sweep"):
        progress.say(f"Sweeping {name}")
        stock = StockKernel.fetch(name)
        tree = ModuleTree.scan(stock.modules)
        result = sweep(stock, scan_tree(tree), tree.paths)
        # The limits on time and memory are for rewriting, so copies get a pass of their own.
        copied = sweep(stock, result.scan, tree.paths, with_copies=True)
        result = replace(result, outcomes=copied.outcomes)
        print(stock.release, *result.report(), sep="\n", flush=True)
        missed |= any(figure.missed for figure in result.figures())
    return missed


if __name__ == "__main__":
    sys.exit(main())
