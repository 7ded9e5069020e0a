"""`make sweep`: scan, rewrite and verify every module of the stock kernels."""

from __future__ import annotations

import gc
import json
import os
import resource
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from kofferdam import host, progress
from kofferdam.errors import KofferdamError, printable, reading
from kofferdam.inputs import ModuleTree, load_module
from kofferdam.kernel_file import load_kernel
from kofferdam.lifter.code import Refusal
from kofferdam.lifter.core import CoreCode
from kofferdam.lifter.crossings import lift_module
from kofferdam.lifter.imports import Providers
from kofferdam.pipeline import GC_THRESHOLD, check_fit, claim_for
from kofferdam.rewriter.gates import Rewritten, rewrite_module
from kofferdam.rewriter.verify import Claim, find_problems
from kofferdam.sgt.build import build_sgt
from kofferdam.validation.stock import StockKernel, kernel_list

# The limits on time and memory are set for two cores.
WORKERS = 2
BATCH = 8
# Neighbours in a tree mostly depend on the same modules, so a worker keeps the latest ones.
KEPT_MODULES = 32
REPORT_EVERY = 500


class Outcome(NamedTuple):
    tactics: Mapping[str, int] = {}
    refusal: str = ""
    failure: str = ""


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
    def tactics(self) -> Counter[str]:
        return sum((Counter(o.tactics) for o in self.outcomes.values()), Counter[str]())

    def figures(self) -> list[Figure]:
        total, refused, failed = len(self.outcomes), len(self.refusals), len(self.failures)
        return [
            Figure("Modules", total),
            Figure("Holding a sequence", len(self.scan.holders & self.outcomes.keys())),
            Figure("Rewritten and verified", total - refused - failed),
            Figure("Failed", failed, 0),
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
        for name, why in (self.refusals | self.failures).items():
            yield printable(f"  {name}{' (holds a sequence)' * (name in self.scan.holders)}: {why}")


class _Worker:
    def __init__(self, stock: StockKernel) -> None:
        self.kernel = load_kernel(stock.vmlinuz)
        self.core = CoreCode(self.kernel)
        self.paths = ModuleTree.scan(stock.modules).paths
        self.dependency = lru_cache(KEPT_MODULES)(lambda name: load_module(self.paths[name]).module)
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)

    def _rewrite(self, name: str) -> tuple[Rewritten, Claim]:
        kernel, source = self.kernel, load_module(self.paths[name])
        modules = (source.module, *map(self.dependency, source.module.depends))
        providers = Providers(kernel, modules, self.core)
        check_fit(providers, source)
        lifted = lift_module(kernel, source.module, providers.stack_slots)
        (gates,) = build_sgt(providers, [lifted], {name: "swept"}).modules
        result = rewrite_module(kernel, gates)
        return result, claim_for(kernel, gates, result)

    def outcome(self, name: str) -> Outcome:
        """The lifter's view of the module is freed before the verifier builds its own."""
        try:
            result, claim = self._rewrite(name)
        except Refusal as refusal:
            return Outcome(refusal=str(refusal).rpartition(";")[0])
        if problems := find_problems(result.image, claim):
            return Outcome(failure=f"failed verification ({problems[0]})")
        return Outcome(result.tactics)


_worker = cache(_Worker)


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _attempt(job: tuple[StockKernel, str]) -> tuple[Outcome, int, float]:
    """A module's outcome, with the process that found it and its peak MiB so far."""
    stock, name = job
    try:
        with reading("failed"):
            outcome = _worker(stock).outcome(name)
    except KofferdamError as error:
        outcome = Outcome(failure=str(error))
    return outcome, os.getpid(), _peak()


def scan_tree(tree: ModuleTree) -> Scan:
    start = time.monotonic()
    output = host.run(sys.executable, "-m", "kofferdam", "scan", "--json", tree.folder)
    seconds = time.monotonic() - start
    paths = {Path(file["path"]) for file in json.loads(output)["files"] if file["occurrences"]}
    return Scan(frozenset(name for name, path in tree.paths.items() if path in paths), seconds)


def sweep(stock: StockKernel, scan: Scan, names: Collection[str], workers: int = WORKERS) -> Sweep:
    """Take each module as if it alone were isolated."""
    start = time.monotonic()
    outcomes: dict[str, Outcome] = {}
    peaks: dict[int, float] = {}
    with ProcessPoolExecutor(workers) as pool:
        results = pool.map(_attempt, ((stock, name) for name in names), chunksize=BATCH)
        for name, (outcome, process, peak) in zip(names, results, strict=True):
            outcomes[name] = outcome
            peaks[process] = max(peak, peaks.get(process, 0))
            if len(outcomes) % REPORT_EVERY == 0:
                progress.say(f"[{len(outcomes)}/{len(names)}] {name}")
    return Sweep(scan, outcomes, time.monotonic() - start, _peak() + sum(peaks.values()))


def main() -> int:
    missed = False
    for name in kernel_list("sweep"):
        progress.say(f"Sweeping {name}")
        stock = StockKernel.fetch(name)
        tree = ModuleTree.scan(stock.modules)
        result = sweep(stock, scan_tree(tree), tree.paths)
        print(stock.release, *result.report(), sep="\n", flush=True)
        missed |= any(figure.missed for figure in result.figures())
    return missed


if __name__ == "__main__":
    sys.exit(main())
