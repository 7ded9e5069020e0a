"""The commands that show how a bundle behaves and what it costs: validate, bench and report."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import click
from click.core import ParameterSource

from kofferdam.cli.options import (
    PATH,
    OnceCommand,
    apply_options,
    guest_options,
    input_options,
    open_bundle,
    open_machine,
    refuse_both_ways,
    software_option,
)
from kofferdam.inputs.given import Given
from kofferdam.support.errors import InputError

LONG_RUN_SECONDS = 7200


def _run_options(command: Callable[..., None]) -> Callable[..., None]:
    scripts = click.option(
        "--workload",
        "scripts",
        type=PATH,
        multiple=True,
        metavar="SCRIPT",
        help="Also run this script or program in the guests. Repeatable.",
    )
    as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    output = click.option(
        "-o",
        "--output",
        type=PATH,
        metavar="RESULTS",
        help="Save the results in this folder or .json file.",
    )
    bundle = click.argument("bundle", type=PATH)
    return bundle(input_options(scripts(guest_options(LONG_RUN_SECONDS)(as_json(output(command))))))


@click.command(cls=OnceCommand)
@_run_options
@click.option(
    "--refused",
    "refused_scripts",
    type=PATH,
    multiple=True,
    metavar="SCRIPT",
    help="Run this only under the bundle, where a check or block must refuse it. Repeatable.",
)
@click.option(
    "--min-coverage",
    type=click.FloatRange(0, 100),
    default=0,
    metavar="PERCENT",
    help="Fail unless this share of each compartment's gates is used.",
)
@click.option(
    "--min-entered",
    type=click.IntRange(1),
    metavar="N",
    help="Pass if this many compartments are entered, though others and some rules are idle.",
)
@click.option(
    "--suite", is_flag=True, help="Also run stress-ng's file, network and memory classes."
)
@apply_options
@click.option("--bochs", is_flag=True, help="Use Bochs, which enforces IBT, in place of QEMU.")
@click.option("--junit", type=PATH, metavar="FILE", help="Write the results as JUnit XML.")
def validate(
    bundle: Path,
    given: Given,
    scripts: tuple[Path, ...],
    timeout: float,
    copies: tuple[Path, ...],
    qemu_arguments: tuple[str, ...],
    as_json: bool,
    output: Path | None,
    refused_scripts: tuple[Path, ...],
    min_coverage: float,
    min_entered: int | None,
    suite: bool,
    gates_only: bool,
    software: bool,
    attach: bool,
    bochs: bool,
    junit: Path | None,
) -> None:
    """Run the same work on the stock kernel and under a bundle, and compare."""
    from kofferdam.bundle import results
    from kofferdam.validation.guests.machine import Setting
    from kofferdam.validation.validate.command import Options, run_validation
    from kofferdam.validation.validate.output import junit_xml, text_lines
    from kofferdam.validation.workloads import catalog

    refuse_both_ways(gates_only=gates_only, software=software)
    if bochs and qemu_arguments:
        raise InputError("--bochs does not run QEMU, so it cannot go with --qemu-arg")
    machine = open_machine(bundle, given)
    saved = output and results.file_for("validate", output)
    for file in filter(None, (saved, junit)):
        results.check_destination(file, machine.bundle, *scripts, *refused_scripts)
    chosen, skipped = catalog.choose(machine, scripts, suite=suite, has_cards=not bochs)
    named = catalog.scripts_by_name(refused_scripts, {workload.name for workload in chosen})
    refused = [catalog.Workload(name, script=path) for name, path in named.items()]
    setting = Setting(copies, qemu_arguments, timeout)
    options = Options(
        setting, min_coverage, gates_only, attach, bochs, min_entered, refused, software
    )
    document, consoles = run_validation(machine, chosen, skipped, options)
    if saved:
        results.write(saved, results.encode(document))
    if output and saved != output:
        for side, console in consoles.items():
            results.write(output / f"console-{side}.log", console.encode())
    if junit:
        results.write(junit, junit_xml(document))
    if as_json:
        click.echo(results.encode(document), nl=False)
    else:
        click.echo("\n".join(text_lines(document)))
    sys.exit(0 if document["passed"] else 1)


@click.command(cls=OnceCommand)
@_run_options
@click.option(
    "--only", multiple=True, metavar="LIST", help="Names, globs or groups, with commas between."
)
@click.option(
    "--rounds",
    type=click.IntRange(1, 100),
    default=3,
    metavar="N",
    help="How often to count each benchmark; the lowest count is kept. 3 by default.",
)
@click.option(
    "--kit", type=PATH, metavar="DIR", help="Only write a kit that runs them on a real machine."
)
@click.option(
    "--times", type=PATH, metavar="FILE", help="Only read the times that a kit has printed."
)
@software_option
def bench(
    bundle: Path,
    given: Given,
    scripts: tuple[Path, ...],
    timeout: float,
    copies: tuple[Path, ...],
    qemu_arguments: tuple[str, ...],
    as_json: bool,
    output: Path | None,
    only: tuple[str, ...],
    rounds: int,
    kit: Path | None,
    times: Path | None,
    software: bool,
) -> None:
    """Count what a bundle adds to each operation, and model its overhead."""
    from kofferdam.bundle import results
    from kofferdam.support import progress
    from kofferdam.validation.bench import suite
    from kofferdam.validation.bench.command import count_benchmarks
    from kofferdam.validation.bench.output import show
    from kofferdam.validation.bench.times import make_kit, read_times
    from kofferdam.validation.guests.machine import Machine, Setting

    if (kit or times) and (copies or qemu_arguments):
        raise InputError("--kit and --times boot no guest, so neither takes --copy or --qemu-arg")
    if kit and (times or output or as_json):
        raise InputError("--kit measures nothing, so it cannot go with --times, --json or -o")
    if (kit or times) and software:
        raise InputError(
            "a kit applies the bundle in the way that its machine allows; drop --software"
        )
    if times and (only or scripts):
        raise InputError("--times reads what the kit ran; give --only and --workload with --kit")
    source = click.get_current_context().get_parameter_source("rounds")
    if (kit or times) and source is ParameterSource.COMMANDLINE:
        progress.warn("--rounds does nothing here; set ROUNDS when you run the kit")
    opened = open_bundle(bundle)
    if saved := output and results.file_for("bench", output):
        results.check_destination(saved, opened, *scripts, *filter(None, [times]))
    if times:
        document = read_times(opened, times)
    else:
        machine = Machine(opened, *opened.find_inputs(given))
        chosen, skipped = suite.choose(machine, only, scripts, in_guest=not kit)
        if kit:
            make_kit(opened, chosen, kit)
            progress.say(f"Wrote {kit}. There, as root: {kit.name}/run BUNDLE >times.jsonl")
            return
        document = count_benchmarks(
            machine, chosen, Setting(copies, qemu_arguments, timeout), rounds, software=software
        )
        document["skipped"] = skipped
    if saved:
        results.write(saved, results.encode(document))
    if as_json:
        click.echo(results.encode(document), nl=False)
    else:
        show(document)


@click.command(cls=OnceCommand)
@click.argument("bundle", type=PATH)
@click.option(
    "--results",
    "locations",
    type=PATH,
    multiple=True,
    metavar="RESULTS",
    help="What validate and bench have saved. Repeatable.",
)
@click.option(
    "-o", "--output", type=PATH, required=True, metavar="FILE.html", help="The page to write."
)
def report(bundle: Path, locations: tuple[Path, ...], output: Path) -> None:
    """Write one self-contained page about a bundle and its results."""
    from kofferdam.bundle import results
    from kofferdam.report.command import render
    from kofferdam.support import progress

    opened = open_bundle(bundle)
    results.check_destination(output, opened, *(f for p in locations for f in results.files_in(p)))
    results.write(output, render(opened, results.read(locations, opened)).encode())
    progress.say(f"Wrote {output}")
