"""Try each module of a tree alone, to learn which of them can be isolated."""

from __future__ import annotations

import gc
import os
import resource
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.inputs.tree import ModuleTree, load_module
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.code import Refusal
from kofferdam.lifter.modules.crossings import lift_module
from kofferdam.lifter.modules.imports import Providers
from kofferdam.lifter.vmlinux.core import CoreCode
from kofferdam.pipeline.copies import checked_copy
from kofferdam.pipeline.stages import GC_THRESHOLD, check_fit, claim_for
from kofferdam.rewriter.plan.attach import attached_problems
from kofferdam.rewriter.rewrite import Rewritten, rewrite_module
from kofferdam.rewriter.verify.module import Claim, find_problems
from kofferdam.sgt.build import build_sgt
from kofferdam.sgt.policy.parse import RESERVED_NAMES
from kofferdam.support import cache, progress
from kofferdam.support.errors import KofferdamError, reading

BATCH = 8
# Neighbours in a tree mostly depend on the same modules, so a worker keeps the latest ones.
KEPT_MODULES = 32
REPORT_EVERY = 500


class Outcome(NamedTuple):
    tactics: Mapping[str, int] = {}
    refusal: str = ""
    failure: str = ""
    # Why it has no checked copy, if one was asked for.
    why_no_copy: str = ""


class Attempt(NamedTuple):
    name: str
    outcome: Outcome
    # The worker's process ID, and its peak memory so far in MiB.
    process: int
    peak: float


class _Worker:
    def __init__(self, kernel: Kernel, paths: Mapping[str, Path], with_copies: bool) -> None:
        self.with_copies = with_copies
        self.kernel, self.paths, self.core = kernel, paths, CoreCode(kernel)
        self.dependency = lru_cache(KEPT_MODULES)(lambda name: load_module(paths[name]).module)

    def _rewrite(self, name: str) -> tuple[Rewritten, Claim, list[str], str]:
        """The rewritten module, the verifier's claim, problems with attaching, and with copying."""
        kernel, source = self.kernel, load_module(self.paths[name])
        needed = (other for other in source.module.depends if other in self.paths)
        providers = Providers(kernel, (source.module, *map(self.dependency, needed)), self.core)
        check_fit(providers, source)
        lifted = lift_module(kernel, source.module, providers.stack_slots)
        (gates,) = build_sgt(providers, [lifted], {source.module.name: "tried"}).modules
        result = rewrite_module(kernel, gates)
        uncopied = checked_copy(kernel, gates, result).why_none if self.with_copies else ""
        return result, claim_for(kernel, gates, result), attached_problems(kernel, gates), uncopied

    def outcome(self, name: str) -> Outcome:
        """Rewrite and verify a module. The lifter's data is freed first, to save memory."""
        try:
            result, claim, when_attached, uncopied = self._rewrite(name)
        except Refusal as refusal:
            return Outcome(refusal=str(refusal).rpartition(";")[0])
        if problems := find_problems(result.image, claim) + when_attached:
            return Outcome(failure=f"failed verification ({problems[0]})")
        return Outcome(result.tactics, why_no_copy=uncopied)


# In a worker process, this holds its one _Worker.
_workers: list[_Worker] = []


def _start(kernel: Kernel, paths: Mapping[str, Path], with_copies: bool) -> None:
    _workers.append(_Worker(kernel, paths, with_copies))
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)


def peak() -> float:
    """This process's peak memory, in MiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _attempt(name: str) -> Attempt:
    try:
        with reading("failed"):
            outcome = _workers[0].outcome(name)
    except KofferdamError as error:
        outcome = Outcome(failure=str(error))
    return Attempt(name, outcome, os.getpid(), peak())


def try_each(
    kernel: Kernel,
    paths: Mapping[str, Path],
    names: Collection[str],
    workers: int,
    *,
    with_copies: bool = False,
) -> Iterator[Attempt]:
    setting = kernel, paths, with_copies
    with ProcessPoolExecutor(workers, initializer=_start, initargs=setting) as pool:
        for done, attempt in enumerate(pool.map(_attempt, names, chunksize=BATCH), 1):
            if done % REPORT_EVERY == 0:
                progress.say(f"[{done}/{len(names)}] Trying {attempt.name}")
            yield attempt


def obstacles(image: KernelFile, tree: ModuleTree) -> dict[str, str]:
    """For each module of a tree that cannot be isolated, why not."""

    def try_all() -> dict[str, str]:
        progress.say(f"Trying each of {len(tree.paths)} modules")
        attempts = try_each(image.kernel, tree.paths, tree.paths, len(os.sched_getaffinity(0)))
        return {name: why for name, o, *_ in attempts if (why := o.refusal or o.failure)}

    found = dict(cache.stage("screen", (image.digest, tree.digest), try_all))
    for name in sorted(tree.paths.keys() - found.keys()):
        try:
            tree.closure([name])
        except KofferdamError as error:
            found[name] = str(error)
    return found | {name: "its name is reserved" for name in RESERVED_NAMES if name in tree.paths}
