"""From a kernel and modules to the files of a bundle."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from kofferdam.inputs import ghidra
from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.inputs.tree import Source
from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.built_in import BuiltIn
from kofferdam.lifter.closed.analysis import EscapeAnalysis
from kofferdam.lifter.module import THIS_MODULE
from kofferdam.lifter.modules.imports import Providers
from kofferdam.lifter.vmlinux.callgraph import CallGraph, build_graph
from kofferdam.pipeline import copies
from kofferdam.rewriter import abi
from kofferdam.rewriter.copier.module import name_of_copy
from kofferdam.rewriter.emit.restore import lift_restored
from kofferdam.rewriter.monitor.build import (
    CTL_LIBRARIES,
    build_ctl,
    werror,
)
from kofferdam.rewriter.monitor.gatekeeper import build_monitor, called_names
from kofferdam.rewriter.patching import listing
from kofferdam.rewriter.plan.kernel import Sealing, plan_kernel
from kofferdam.rewriter.rewrite import Rewritten, rewrite_module
from kofferdam.rewriter.verify.module import Claim, verify_module
from kofferdam.sgt import closed
from kofferdam.sgt.build import build_sgt
from kofferdam.sgt.keys import Level
from kofferdam.sgt.policy.parse import Group
from kofferdam.sgt.resolve.built_in import lift_groups
from kofferdam.sgt.strict import check_strict
from kofferdam.sgt.table import ModuleGates, Sgt, describe
from kofferdam.sgt.tuning import Tuning
from kofferdam.sgt.views.classify import MonitorCalls
from kofferdam.support import cache, host
from kofferdam.support.errors import InputError, UnsupportedError, reading
from kofferdam.support.forking import forked_map

T = TypeVar("T")
Step = Callable[[str], None]

CTL = "kofferdam-ctl"
WITHOUT_KEYS = f"software/{abi.GATEKEEPER}.ko"
KERNEL = "vmlinux"
TACTICS_FORMAT = 1
REWRITES, REWRITES_FORMAT = "rewrites.json", 1
# Progress steps, besides the two for each module.
FIXED_STEPS = 3
# A large module is millions of tuples with no cycle, which the collector would go over many times.
GC_THRESHOLD = 200_000
# Environment variables that change where gcc finds its programs, headers and libraries.
GCC_VARIABLES = ("COMPILER_PATH", "CPATH", "C_INCLUDE_PATH", "GCC_EXEC_PREFIX", "LIBRARY_PATH")


@dataclass(frozen=True)
class Built:
    """The parts of a bundle that do not depend on the policy's rules."""

    gatekeeper_identity: str
    policy_template: bytes
    files: Mapping[str, bytes]
    # For the kernel and each module, how often each tactic was used.
    tactics: Mapping[str, Mapping[str, int]]
    # Instructions of the kernel that the plan leaves without a guard.
    unguarded: tuple[str, ...]
    # For each module, how many stores are checked, and how many were to be.
    stores: Mapping[str, tuple[int, int]]
    monitor_calls: MonitorCalls
    # The modules that cannot have software checks, with why.
    uncopied: Mapping[str, str]


def check_fit(providers: Providers, source: Source) -> None:
    """Refuse a module that the kernel's loader would, before any work is done on it."""
    kernel, module = providers.kernel, source.module
    vermagic = module.info.get("vermagic", "")
    # With CRCs, the loader ignores the release at the start of the string.
    skip = 1 if module.versions else 0
    problem = None
    if vermagic.split()[skip:] != kernel.vermagic.split()[skip:]:
        problem = "its version string differs"
    if len(module.elf.data(THIS_MODULE)) != kernel.field("module").size:
        problem = "its struct module has another size"
    for name, symbol in module.imports.items():
        if (
            name not in kernel.exports
            and not providers.module_of(name)
            and symbol.bind != elf.STB_WEAK
        ):
            problem = f"nothing exports {name}"
    for name, crc in module.versions.items():
        if providers.crc_of(name) not in (None, crc):
            problem = f"the CRC of {name} differs"
    if problem:
        raise InputError(
            f"built for {vermagic.partition(' ')[0]}, and does not fit {kernel.release} "
            f"({problem}); give the modules that belong to this kernel"
        )


def claim_for(kernel: Kernel, gates: ModuleGates, result: Rewritten) -> Claim:
    rows = [(row.offset, row.kind.name.lower()) for row in result.rows]
    own = gates.compartment
    departures = result.departures if own.level else None
    return Claim(
        own.rights, own.core_rights, rows, abi.has_ibt(kernel), departures, own.uses_software
    )


def toolchain() -> str:
    """A digest of the outside programs that make a bundle, and of what they link into it."""
    versions = [host.run(program, "--version") for program in ("gcc", "as", "ld")]
    names = (f"lib{flag.removeprefix('-l')}.a" for flag in ("-lc", *CTL_LIBRARIES))
    paths = (Path(host.run("gcc", f"-print-file-name={name}").strip()) for name in names)
    libraries = (path.read_bytes() if path.is_file() else None for path in paths)
    return cache.digest(*versions, *libraries, *map(os.environ.get, GCC_VARIABLES), werror())


@dataclass(frozen=True)
class Job:
    """What to isolate, and how. It does not depend on the policy's rules."""

    image: KernelFile
    # The isolated modules and all that they depend on.
    sources: Mapping[str, Source]
    isolated: Collection[str]
    assigned: Mapping[str, str]
    levels: Mapping[str, Level] = field(default_factory=dict)
    tuning: Tuning = field(default_factory=Tuning)
    sealing: Sealing = field(default_factory=Sealing)
    has_views: bool = False
    built_in: tuple[Group, ...] = ()

    @cached_property
    def key(self) -> str:
        modules = [(name, cache.digest(s.module.image)) for name, s in self.sources.items()]
        assigned = sorted(self.assigned.items()), sorted(self.levels.items())
        parts = [
            (g.name, [[p.text for p in ps] for ps in (g.functions, g.objects)])
            for g in self.built_in
        ]
        return cache.digest(
            self.image.digest, modules, sorted(self.isolated), assigned, parts, self.tuning
        )

    @cached_property
    def graph(self) -> CallGraph:
        with reading(self.image.path):
            return cache.stage(
                "graph", (self.image.digest,), lambda: build_graph(self.image.kernel)
            )

    @cached_property
    def providers(self) -> Providers:
        kernel = self.image.kernel
        with reading(self.image.path):
            _ = kernel.vermagic, kernel.btf, kernel.exports
            if kernel.addresses("__cfi_kfree"):
                raise UnsupportedError("it is built with kCFI, whose checks no gate would pass")
            return Providers(kernel, (source.module for source in self.sources.values()))


def _stage(kind: str, key: tuple[object, ...], compute: Callable[[Step], T], step: Step) -> T:
    """Run a cached stage.

    A cached result reports the same progress steps as the run that made it.
    """
    taken: list[str] = []

    def take(title: str) -> None:
        taken.append(title)
        step(title)

    result, titles = cache.stage(kind, key, lambda: (compute(take), taken))
    for title in titles[len(taken) :]:
        step(title)
    return result


def gate_table(job: Job, step: Step) -> Sgt:
    return _stage("table", (job.key,), partial(_gate_table, job), step)


def _gate_table(job: Job, step: Step) -> Sgt:
    providers = job.providers
    for source in job.sources.values():
        with reading(source.path):
            check_fit(providers, source)
    lifted = []
    for name in sorted(job.isolated):
        step(f"Lifting {name}")
        path, module = job.sources[name]
        with reading(path):
            lifted.append(lift_restored(providers, module, ghidra.analyse))
    if any(job.levels.values()):
        with reading(job.image.path):
            check_strict(providers.kernel)
    assigned, confined = dict(job.assigned), frozenset[int]()
    if job.built_in:
        graph = job.graph
        with reading("the policy"):
            parts = list(lift_groups(providers.core, graph, job.built_in, called_names()))
        assigned |= {part.module.name: g.name for part, g in zip(parts, job.built_in, strict=True)}
        lifted += parts
        functions = (f for p in parts if isinstance(p.module, BuiltIn) for f in p.module.functions)
        confined = frozenset(providers.kernel.text.start + f.place.offset for f in functions)
    if not lifted:
        return build_sgt(providers, lifted, assigned, job.levels, job.tuning)
    kernel = providers.kernel
    with reading(job.image.path):
        analysis = EscapeAnalysis(kernel, confined)
        core = cache.stage("closed", (job.image.digest, sorted(confined)), analysis.of_kernel)
    sgt = build_sgt(providers, lifted, assigned, job.levels, job.tuning, analysis)
    sgt = replace(sgt, core_closed=core)
    return replace(sgt, notes=tuple(closed.notes(kernel, sgt)))


def build(job: Job, sgt: Sgt, keys_only: Collection[str], step: Step) -> Built:
    """Build the bundle's files, with no checked copies for the compartments in `keys_only`.

    `sgt` must include the policy's settings for strict functions, and for enforcement.
    """
    tools = toolchain()
    routines = cache.digest([routine for _, routine in sgt.routines])
    ways = sorted(keys_only), [c.name for c in sgt.compartments if c.uses_software]
    key = tools, job.key, routines, job.sealing, job.has_views, ways
    return _stage("retrofit", key, partial(_build, job, sgt, keys_only, tools), step)


def _build(job: Job, sgt: Sgt, keys_only: Collection[str], tools: str, step: Step) -> Built:
    # Building kofferdam-ctl needs only gcc, so it runs on another core meanwhile.
    background = ThreadPoolExecutor(1)
    ctl = background.submit(cache.stage, "ctl", (tools,), build_ctl)
    background.shutdown(wait=False)

    step("Planning the kernel's patches")
    image, sources, providers = job.image, job.sources, job.providers
    kernel = providers.kernel
    with reading(image.path):
        key = tools, image.digest, job.sealing
        plan = cache.stage("plan", key, lambda: plan_kernel(providers.core, job.sealing))

    files = {f"modules/{name}.ko": source.module.image for name, source in sources.items()}
    rewritten: dict[str, Rewritten] = {}
    for gates in sgt.files:
        step(f"Rewriting {gates.name}")
        with reading(sources[gates.name].path):
            rewritten[gates.name] = rewrite_module(kernel, gates)
        files[f"modules/{gates.name}.ko"] = rewritten[gates.name].image

    step("Verifying, and building the gatekeeper and the runtime kpatch")

    def verify() -> None:
        for gates in sgt.files:
            with reading(sources[gates.name].path):
                result = rewritten[gates.name]
                verify_module(result.image, claim_for(kernel, gates, result))

    def copy(gates: ModuleGates) -> copies.Copied:
        if gates.compartment.name in keys_only:
            return copies.Copied(why_none='its compartment has enforcement = "keys"')
        result = rewritten[gates.name]
        key = image.digest, cache.digest(result.image), gates.compartment.key
        with reading(sources[gates.name].path):
            return cache.stage("copy", key, partial(copies.checked_copy, kernel, gates, result))

    needs_keys = sgt.routines or job.built_in or job.sealing.page_tables or keys_only
    for_software = bool(sgt.files) and not needs_keys
    # Building the monitor mostly waits for gcc, so do the rest in the meantime.
    largest_first = sorted(sgt.files, key=lambda gates: -len(rewritten[gates.name].image))
    with forked_map(copy, largest_first) as results, ThreadPoolExecutor(1) as beside:
        verified = beside.submit(verify)
        with reading(image.path):
            monitor = build_monitor(
                kernel, plan, sgt, rewritten, job.has_views, for_software=for_software
            )
        verified.result()
        copied = dict(zip((gates.name for gates in largest_first), results, strict=True))
    uncopied = {name: each.why_none for name, each in copied.items() if each.why_none}
    for name in sorted(copied.keys() - uncopied):
        files[f"{copies.FOLDER}/{name_of_copy(name)}.ko"] = copied[name].image
    files[f"{abi.GATEKEEPER}.ko"] = monitor.gatekeeper
    if monitor.without_keys and not uncopied:
        files[WITHOUT_KEYS] = monitor.without_keys
    if monitor.kpatch:
        files[f"{abi.KPATCH}.ko"] = monitor.kpatch
    step(f"Building {CTL}")
    files[CTL] = ctl.result()
    files["sgt.json"] = json.dumps(describe(sgt), indent=1).encode() + b"\n"
    used = (planned.patch.tactic for planned in plan.sequences.planned)
    tactics = {
        KERNEL: dict(Counter(tactic.value for tactic in used if tactic.is_for_sequence)),
        **{name: result.tactics for name, result in rewritten.items()},
    }
    unguarded = tuple(
        _symbolised(kernel, kernel.text.start + at) for at, _ in plan.sequences.unguarded
    )
    report = {"format": TACTICS_FORMAT, "tactics": tactics, "unguarded": unguarded}
    files["tactics.json"] = json.dumps(report, indent=1, sort_keys=True).encode() + b"\n"
    rewrites = {
        KERNEL: [listing.of_kernel_patch(kernel, item.patch) for item in plan.sequences.planned],
        **{name: result.rewrites for name, result in rewritten.items()},
    }
    rows = {name: [rewrite._asdict() for rewrite in each] for name, each in rewrites.items()}
    files[REWRITES] = json.dumps({"format": REWRITES_FORMAT, "rewrites": rows}).encode() + b"\n"
    stores = {name: result.stores for name, result in rewritten.items()}
    facts = tactics, unguarded, stores, monitor.calls, uncopied
    return Built(monitor.identity, monitor.policy_template, files, *facts)


def _symbolised(kernel: Kernel, address: int) -> str:
    symbol = kernel.symbol_at(address)
    return f"{symbol.name}+{address - symbol.address:#x}"
