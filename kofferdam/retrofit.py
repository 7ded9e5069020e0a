"""`kofferdam retrofit`: gather the inputs, run the pipeline, and write the bundle."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kofferdam import bundle, inputs, pipeline, progress
from kofferdam.errors import InputError, reading
from kofferdam.sgt.table import GateKind

NAMES_SHOWN = 8


def _warn_of_dependents(tree: inputs.ModuleTree, isolated: set[str]) -> None:
    if outside := tree.dependents(isolated):
        more = f" and {len(outside) - NAMES_SHOWN} more" if len(outside) > NAMES_SHOWN else ""
        progress.warn(
            "these modules use an isolated one but stay outside, with the core's rights: "
            f"{', '.join(outside[:NAMES_SHOWN])}{more}"
        )


def make_bundle(
    kernel_path: Path | None,
    modules: Path | None,
    isolate: Sequence[str],
    policy_path: Path | None,
    output: Path,
) -> pipeline.Retrofit:
    policy = inputs.load_policy(policy_path)
    bundle.check_destination(output)
    kernel_path = kernel_path or inputs.running_kernel()
    image = inputs.KernelFile(kernel_path)
    release = image.build.release
    tree = inputs.ModuleTree.scan(modules or inputs.modules_folder(kernel_path, release))

    isolated = inputs.select(tree, isolate)
    with reading(policy_path):
        placed, warnings = inputs.place(tree, policy)
    for warning in warnings:
        progress.warn(warning)
    isolated |= placed.keys()
    if not isolated:
        raise InputError("nothing to isolate; give --isolate or a --policy that names modules")
    sources = tree.closure(isolated)
    used = (kernel_path, tree.folder, *(source.path for source in sources.values()))
    if any(path.resolve().is_relative_to(output.resolve()) for path in used):
        raise InputError(f"{output}: holds some of the inputs; choose another -o")
    if output.resolve().is_relative_to(tree.folder.resolve()):
        raise InputError(f"{output}: lies among the input modules; choose another -o")

    with progress.steps(pipeline.FIXED_STEPS + 2 * len(isolated) + 1) as step:
        result = pipeline.retrofit(image, sources, isolated, placed, step)
        step("Looking for modules that depend on these")
        _warn_of_dependents(tree, isolated)
    bundle.write_bundle(output, result, image, tree, sources, policy.text)
    return result


def _counts(tactics: Mapping[str, int]) -> str:
    return ", ".join(f"{tactic} {count}" for tactic, count in sorted(tactics.items()))


def summary(result: pipeline.Retrofit, output: Path) -> Iterator[str]:
    sgt = result.sgt
    for compartment in sgt.compartments:
        yield f"Compartment {compartment.name} (key {compartment.key})"
        for module in sgt.modules:
            if module.compartment == compartment:
                kinds = Counter(gate.kind for gate in module.exits)
                exits = (
                    f"{kinds[k]} {k.name.lower()}"
                    for k in (GateKind.HELPER, GateKind.BORROW, GateKind.SWITCH)
                )
                entries = f"{len(module.entries)} entry gates"
                yield f"  {module.name}: {entries}; exit gates: {', '.join(exits)}"
                if written := sorted({grant.symbol for grant in module.grants}):
                    yield f"    may write what it names: {', '.join(written)}"
                if tactics := result.tactics[module.name]:
                    yield f"    sensitive sequences: {_counts(tactics)}"
        yield from (f"  ({reason})" for reason in compartment.reasons)
    yield f"Kernel: sensitive sequences: {_counts(result.tactics[pipeline.KERNEL])}"
    if result.unguarded:
        yield f"  left without a guard: {', '.join(result.unguarded)}"
    yield f"Wrote {output}. Copy it to the target, and run its kofferdam-ctl apply there."
