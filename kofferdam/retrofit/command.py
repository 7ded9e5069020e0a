"""`kofferdam retrofit`: gather the inputs, run the pipeline, and write the bundle."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from kofferdam.bundle.writer import check_destination, write_bundle
from kofferdam.inputs import locate, selection
from kofferdam.inputs.given import Given
from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.inputs.policy_files import load_policy
from kofferdam.inputs.tree import ModuleTree
from kofferdam.lifter.module import canonical
from kofferdam.pipeline import screen, stages
from kofferdam.pipeline.rules import PolicyCompiler, Retrofit
from kofferdam.rewriter.plan.kernel import Sealing
from kofferdam.sgt import enforcement
from kofferdam.sgt.key_assignment import with_routines
from kofferdam.sgt.policy.parse import KEYS, SOFTWARE, Policy
from kofferdam.sgt.table import Sgt
from kofferdam.sgt.tuning import Tuning
from kofferdam.support import progress
from kofferdam.support.errors import InputError, UnsupportedError, reading, some

# Progress steps, besides the pipeline's.
OWN_STEPS = 2


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        progress.warn(warning)


def _warn_of_dependents(tree: ModuleTree, isolated: set[str]) -> None:
    if isolated and (outside := tree.dependents(isolated)):
        progress.warn(
            "these modules use an isolated one but stay outside, with the core's rights: "
            f"{some(outside)}"
        )


def _the_rest(image: KernelFile, tree: ModuleTree, named: set[str]) -> set[str]:
    """The modules that `--isolate all` adds. A named module is never skipped; it gets its error."""
    obstacles = screen.obstacles(image, tree)
    _warn(f"{name} stays outside: {obstacles[name]}" for name in sorted(obstacles.keys() - named))
    return tree.paths.keys() - obstacles.keys() - named


def _build(
    job: stages.Job, sgt: Sgt, policy: Policy, step: stages.Step
) -> tuple[Sgt, stages.Built]:
    """Choose each compartment's enforcement, and build. A profile's choice may prove impossible."""
    asked, keys_only = policy.enforced_by(SOFTWARE), policy.enforced_by(KEYS)
    names = {*asked, *(enforcement.cheaper_in_software(sgt, job.tuning) - keys_only)}
    table = enforcement.with_software(sgt, names)
    built = stages.build(job, table, keys_only, step)
    stuck = {m.compartment.name: m.name for m in table.files if m.name in built.uncopied}
    for name in sorted(asked & stuck.keys()):
        raise UnsupportedError(
            f"{stuck[name]} cannot have software checks: {built.uncopied[stuck[name]]}; "
            f"remove enforcement from [compartment.{name}]"
        )
    if names.isdisjoint(stuck):
        return table, built
    table = enforcement.with_software(sgt, names - stuck.keys())
    return table, stages.build(job, table, keys_only, lambda _title: None)


def make_bundle(
    given: Given,
    isolate: Sequence[str],
    policies: Path | Sequence[Path] | None,
    output: Path,
    tuning: Tuning | None = None,
) -> Retrofit:
    paths = [policies] if isinstance(policies, Path) else policies or []
    policy = load_policy(*paths)
    # The lines of a merged policy name their own files.
    policy_path = paths[0] if len(paths) == 1 else None
    check_destination(output)
    image = locate.find_kernel(given)
    tree = locate.find_modules(given, image)

    isolated = selection.select(tree, isolate)
    with reading(policy_path):
        assigned, warnings = selection.assign_modules(tree, policy)
    isolated |= assigned.keys()
    if selection.wants_all(isolate):
        isolated |= _the_rest(
            image, tree, {*isolated, *(canonical(p.text) for p in policy.trusted)}
        )
    has_views = bool(policy.views.programs)
    has_rules = policy.checks or policy.blocks or policy.seal.asks_for_keys or has_views
    if not (isolated or policy.built_in or has_rules):
        _warn(warnings)
        raise InputError(
            "nothing to isolate or check; give --isolate, or a --policy that names modules, "
            "checks, blocks, seals or programs"
        )
    sources = tree.closure(isolated)
    used = (image.path, *given.sources, tree.folder, *(source.path for source in sources.values()))
    if any(path.resolve().is_relative_to(output.resolve()) for path in used):
        raise InputError(f"{output}: holds some of the inputs; choose another -o")
    if output.resolve().is_relative_to(tree.folder.resolve()):
        raise InputError(f"{output}: lies among the input modules; choose another -o")

    sealing = Sealing(policy.seal.page_tables, policy.seal.seals_credentials)
    how = policy.levels, tuning or Tuning(), sealing, has_views, policy.built_in
    job = stages.Job(image, sources, isolated, assigned, *how)
    compiler = PolicyCompiler(policy, policy_path, job, tree)
    with progress.steps(stages.FIXED_STEPS + 2 * len(isolated) + OWN_STEPS) as step:
        # A wrong policy should fail before the slow steps.
        step("Looking up the policy's names")
        compiler.trusted()
        compiler.check_programs()
        checks = compiler.checks()
        seals = compiler.seals()
        sgt = stages.gate_table(job, step)
        compartments = compiler.compartments(sgt)
        openings = compiler.openings(sgt)
        _warn(
            (
                *warnings,
                *seals.warnings,
                *checks.warnings,
                *compartments.warnings,
                *openings.warnings,
            )
        )
        with reading(policy_path):
            sgt = with_routines(sgt, openings.routines)
        sgt, built = _build(job, sgt, policy, step)
        step("Compiling the policy")
        views = compiler.views(built)
        _warn(views.warnings if views else ())
        result = compiler.compile(sgt, built, checks, compartments, openings.openings, seals, views)
        _warn_of_dependents(tree, isolated)
        if not (any(policy.levels.values()) or policy.enforced_by(KEYS)):
            _warn(
                f"this bundle needs PKS, as {n} cannot have software checks: {why}"
                for n, why in built.uncopied.items()
            )
    write_bundle(output, result, given, image, tree, sources, policy.text)
    return result
