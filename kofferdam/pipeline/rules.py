"""From a policy to the rules of a bundle, and the module that carries them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kofferdam.inputs.tree import ModuleTree, TreeIndex
from kofferdam.lifter.module import NAME, Module, canonical
from kofferdam.pipeline.stages import Built, Job
from kofferdam.rewriter.tables.policy_module import PolicyModule, build_policy
from kofferdam.sgt.policy.merge import require_agreement
from kofferdam.sgt.policy.parse import Group, Policy
from kofferdam.sgt.policy.seal import SealRules
from kofferdam.sgt.policy.toml import wrong
from kofferdam.sgt.policy.values import spelling
from kofferdam.sgt.resolve.checks import Resolved, resolve_checks
from kofferdam.sgt.resolve.compartments import ResolvedCompartments, resolve_compartments
from kofferdam.sgt.resolve.grants import ResolvedOpenings, resolve_openings
from kofferdam.sgt.resolve.seals import ResolvedSeals, resolve_seals
from kofferdam.sgt.resolve.summary import encode_summary, summarise
from kofferdam.sgt.rules import Openings, Rules
from kofferdam.sgt.table import Sgt
from kofferdam.sgt.views.classify import Views, check_views, lay_out, resolve_views
from kofferdam.sgt.views.exposure import exposure, exposure_lines
from kofferdam.support import cache
from kofferdam.support.errors import reading


@dataclass(frozen=True)
class Retrofit:
    sgt: Sgt
    built: Built
    rules: Rules
    policy: PolicyModule
    # Lines for the user: `report` is on checks, seals and views, and the other on each compartment.
    report: tuple[str, ...]
    compartment_report: Mapping[str, tuple[str, ...]]
    seal: SealRules
    # What views leave open to each program, if there are any.
    exposure: dict[str, Any] | None
    # The summary by which kofferdam-ctl compares two policies.
    summary: dict[str, Any]


@dataclass(frozen=True)
class PolicyCompiler:
    """A policy, with the inputs in which its names are looked up."""

    policy: Policy
    # The policy's file. None for a merged policy, whose lines name their own files.
    path: Path | None
    job: Job
    tree: ModuleTree

    def _assigning_line(self, module: str) -> str:
        patterns = (pattern for group in self.policy.groups for pattern in group.modules)
        lines = (line for text, line in patterns if module in self.tree.match(text))
        return next((f" by line {line}" for line in lines), "")

    def trusted(self) -> tuple[str, ...]:
        """The trusted modules. A security agent is seldom among the inputs, so any name will do."""
        names = []
        with reading(self.path):
            for text, line in self.policy.trusted:
                name = spelling(canonical(text), self.tree.paths) or canonical(text)
                if not NAME.fullmatch(name):
                    raise wrong(line, f"{text} is not a module's name; write it as lsmod does")
                if name in self.job.isolated:
                    cause = f"{text} is isolated{self._assigning_line(name)}"
                    raise wrong(line, f"{cause}; only a module outside can be trusted")
                names.append(name)
        return tuple(dict.fromkeys(names))

    def checks(self) -> Resolved:
        policy = self.policy
        if not (policy.checks or policy.blocks):
            return Resolved((), (), ())

        def resolve() -> Resolved:
            kernel = self.job.providers.kernel
            with reading(self.path):
                resolved = resolve_checks(kernel, policy, TreeIndex(self.tree))
                require_agreement(resolved.functions)
            return resolved

        key = (self.job.image.digest, self.tree.digest, policy.checks, policy.blocks)
        return cache.stage("checks", key, resolve)

    def compartments(self, sgt: Sgt) -> ResolvedCompartments:
        groups = self.policy.groups
        names_calls = any(group.can_call is not None or group.deny_calls for group in groups)
        if all(group == Group(group.name, group.modules) for group in groups):
            return ResolvedCompartments({}, (), {})

        def resolve() -> ResolvedCompartments:
            providers = self.job.providers
            with reading(self.path):
                return resolve_compartments(providers, sgt, self.policy, TreeIndex(self.tree))

        key = (self.job.key, names_calls and self.tree.digest, groups)
        return cache.stage("compartments", key, resolve)

    def openings(self, sgt: Sgt) -> ResolvedOpenings:
        if not (self.policy.levels or self.policy.grants):
            return ResolvedOpenings(Openings(), (), {})
        kernel = self.job.providers.kernel
        with reading(self.path):
            return resolve_openings(kernel, sgt, self.policy)

    def seals(self) -> ResolvedSeals:
        rules = self.policy.seal
        if not (self.job.isolated or self.job.built_in or rules.asks_for_keys):
            return ResolvedSeals()

        def resolve() -> ResolvedSeals:
            core = self.job.providers.core
            with reading(self.path):
                return resolve_seals(core, rules)

        return cache.stage("seals", (self.job.image.digest, rules), resolve)

    def check_programs(self) -> None:
        programs = self.policy.views.programs
        if programs and self.policy.levels:
            with reading(self.path):
                raise wrong(
                    programs[0].line,
                    "programs cannot be confined beside a strict compartment, which runs on "
                    "stacks of its own; make it guarded, or leave the programs out",
                )
        if programs:
            with reading(self.job.image.path):
                check_views(self.job.image.kernel)

    def views(self, built: Built) -> Views | None:
        if not self.job.has_views:
            return None
        image, calls = self.job.image, built.monitor_calls

        def find_module(name: str) -> Module | None:
            return self.tree.load(name).module if name in self.tree.paths else None

        layout = lay_out(image.kernel, self.job.graph, calls)
        with reading(self.path):
            return resolve_views(image.kernel, layout, self.policy.views, find_module)

    def compile(
        self,
        sgt: Sgt,
        built: Built,
        checks: Resolved,
        compartments: ResolvedCompartments,
        openings: Openings,
        sealed: ResolvedSeals,
        views: Views | None,
    ) -> Retrofit:
        seals, _, report = sealed
        refuses = self.policy.refuses_sensitive
        refusing = self.policy.refusing(compartment.name for compartment in sgt.compartments)
        rules = Rules(
            checks.functions,
            compartments.compartments,
            self.trusted(),
            refuses,
            openings,
            seals,
            refusing,
        )
        summary = summarise(self.policy, sgt, rules, self.job.image.build.build_id)
        module = build_policy(
            built.policy_template,
            built.gatekeeper_identity,
            sgt,
            rules,
            views,
            encode_summary(summary),
        )
        exposed = exposure(views) if views else None
        report = (*checks.report, *report, *(exposure_lines(exposed) if exposed else ()))
        return Retrofit(
            sgt,
            built,
            rules,
            module,
            report,
            compartments.report,
            self.policy.seal,
            exposed,
            summary,
        )
