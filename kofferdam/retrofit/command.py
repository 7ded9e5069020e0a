"""`kofferdam retrofit`: gather the inputs, run the pipeline, and write the bundle."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from kofferdam.bundle import manifest
from kofferdam.inputs import locate
from kofferdam.inputs import tree as inputs
from kofferdam.inputs.given import Given
from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.lifter.module import canonical
from kofferdam.pipeline import rulebook, screen, stages
from kofferdam.rewriter.plan.kernel import Sealing
from kofferdam.sgt.grouping import with_routines
from kofferdam.sgt.table import Compartment, GateKind
from kofferdam.sgt.tuning import Tuning
from kofferdam.support import progress
from kofferdam.support.errors import InputError, reading, some

# Progress steps, besides the pipeline's.
OWN_STEPS = 2


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        progress.warn(warning)


def _warn_of_dependents(tree: inputs.ModuleTree, isolated: set[str]) -> None:
    if isolated and (outside := tree.dependents(isolated)):
        progress.warn(
            "these modules use an isolated one but stay outside, with the core's rights: "
            f"{some(outside)}"
        )


def _the_rest(image: KernelFile, tree: inputs.ModuleTree, named: set[str]) -> set[str]:
    """The modules that `--isolate all` adds. A named module is never skipped; it gets its error."""
    obstacles = screen.obstacles(image, tree)
    _warn(f"{name} stays outside: {obstacles[name]}" for name in sorted(obstacles.keys() - named))
    return tree.paths.keys() - obstacles.keys() - named


def make_bundle(
    given: Given,
    isolate: Sequence[str],
    policies: Path | Sequence[Path] | None,
    output: Path,
    tuning: Tuning | None = None,
) -> rulebook.Retrofit:
    paths = [policies] if isinstance(policies, Path) else policies or []
    policy = inputs.load_policy(*paths)
    # The lines of a merged policy name their own files.
    policy_path = paths[0] if len(paths) == 1 else None
    manifest.check_destination(output)
    image = locate.find_kernel(given)
    tree = locate.find_modules(given, image)

    isolated = inputs.select(tree, isolate)
    with reading(policy_path):
        placed, warnings = inputs.place(tree, policy)
    isolated |= placed.keys()
    if inputs.wants_all(isolate):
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
    job = stages.Job(image, sources, isolated, placed, *how)
    book = rulebook.Rulebook(policy, policy_path, job, tree)
    with progress.steps(stages.FIXED_STEPS + 2 * len(isolated) + OWN_STEPS) as step:
        # A wrong policy should fail before the slow steps.
        step("Looking up the policy's names")
        book.trusted()
        book.check_programs()
        checks = book.checks()
        seals = book.seals()
        sgt = stages.gate_table(job, step)
        conduct = book.conduct(sgt)
        openings = book.openings(sgt)
        _warn((*warnings, *seals.warnings, *checks.warnings, *conduct.warnings, *openings.warnings))
        with reading(policy_path):
            sgt = with_routines(sgt, openings.routines)
        built = stages.build(job, sgt, step)
        step("Compiling the policy")
        views = book.views(built)
        _warn(views.warnings if views else ())
        result = book.compile(sgt, built, checks, conduct, openings.openings, seals, views)
        _warn_of_dependents(tree, isolated)
    manifest.write_bundle(output, result, given, image, tree, sources, policy.text)
    return result


def _counts(tactics: Mapping[str, int]) -> str:
    return ", ".join(f"{tactic} {count}" for tactic, count in sorted(tactics.items()))


def _describe(result: rulebook.Retrofit, compartment: Compartment) -> Iterator[str]:
    keys = f"strict; keys {compartment.key} and" if compartment.level else "key"
    held = "borrows a key" if compartment.is_tenant else f"{keys} {compartment.open_key}"
    yield f"Compartment {compartment.name} ({held})"
    for module in result.sgt.modules:
        if module.compartment == compartment:
            kinds = Counter(gate.kind for gate in module.exits)
            exits = (
                f"{kinds[k]} {k.name.lower()}"
                for k in (GateKind.HELPER, GateKind.BORROW, GateKind.SWITCH)
            )
            entries = f"{len(module.entries)} entry gates"
            if free := sum(not module.switches_for(entry) for entry in module.entries):
                entries += f" ({free} with no switch)"
            yield f"  {module.name}: {entries}; exit gates: {', '.join(exits)}"
            if module.built_in:
                yield (
                    f"    {len(module.built_in.functions)} functions; may write "
                    f"{len(module.grants)} variables, which keep the core's key"
                )
                continue
            if written := sorted({grant.symbol for grant in module.grants}):
                yield f"    may write what it names: {', '.join(written)}"
            if general := sorted({name for name, _, _ in module.general_heap()}):
                yield f"    stays in the general heap: {', '.join(general)}"
            if module.strict:
                fates = {r.name: r.escapes for r in module.strict.routines if r.allocates}
                yield (
                    f"    private: {len(module.strict.private)} variables, and what "
                    f"{len(fates) - sum(fates.values())} of {len(fates)} functions allocate"
                )
            if (stores := result.built.stores[module.name])[1]:
                yield f"    checked stores: {stores[0]} of the {stores[1]} in the listed functions"
            if tactics := result.built.tactics[module.name]:
                yield f"    sensitive sequences: {_counts(tactics)}"
    for names in compartment.circles:
        yield f"  key {compartment.key_for(names)}: what it shares with {', '.join(names)}"
    yield from (f"  ({reason})" for reason in compartment.reasons)
    yield from (f"  {line}" for line in result.conduct_report.get(compartment.name, ()))


def summary(result: rulebook.Retrofit, output: Path) -> Iterator[str]:
    for compartment in result.sgt.compartments:
        yield from _describe(result, compartment)
    if lent := result.sgt.lent_keys:
        tenants = len(result.sgt.tenants)
        yield f"Keys {lent[0]} to {lent[-1]} are shared in turns by {tenants} compartments"
    yield from result.report
    if result.sgt.compartments or result.seal.asks_for_keys:
        yield f"Kernel: sensitive sequences: {_counts(result.built.tactics[stages.KERNEL])}"
        if result.built.unguarded:
            yield f"  left without a guard: {', '.join(result.built.unguarded)}"
    if result.rules.trusted:
        yield f"Trusted to read and patch code: {', '.join(result.rules.trusted)}"
    if result.rules.refuses_sensitive:
        yield "Other modules outside are refused if they keep a sensitive sequence"
    yield from result.sgt.notes
    yield f"Wrote {output}. Copy it to the target, and run its kofferdam-ctl apply there."
