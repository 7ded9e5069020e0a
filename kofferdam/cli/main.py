"""The kofferdam command. Each subcommand imports its own stages, so that it starts quickly."""

from __future__ import annotations

import gc
import os
import signal
import sys
from pathlib import Path

import click

from kofferdam import __version__
from kofferdam.cli import deploy, evidence
from kofferdam.cli.options import (
    PATH,
    OnceCommand,
    apply_options,
    guest_options,
    input_options,
    open_machine,
    refuse_both_ways,
)
from kofferdam.inputs.given import Given
from kofferdam.support.errors import InputError, KofferdamError, printable, reading

INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kofferdam")
def cli() -> None:
    """Confine the modules of a stock Linux kernel in hardware compartments."""


cli.command_class = OnceCommand


@cli.command()
def demo() -> None:
    """Show a faulty module on a stock kernel and on a retrofitted one."""
    from kofferdam.demo import run_demo

    run_demo()


@cli.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def doctor(as_json: bool) -> None:
    """Say whether this machine can build and test bundles."""
    from kofferdam.doctor import report

    report(as_json=as_json)


@cli.command()
@click.argument("kernel", type=PATH)
@click.option("--elf", type=PATH, metavar="FILE", help="Write a symbolised ELF file instead.")
@click.option(
    "--system-map", type=PATH, metavar="FILE", help="Add the symbols that kallsyms leaves out."
)
def symbols(kernel: Path, elf: Path | None, system_map: Path | None) -> None:
    """Print the symbols of a kernel, or of the one in a package or root, in System.map form."""
    from kofferdam.inputs import locate
    from kofferdam.kallsyms.kernel import symbolised_elf
    from kofferdam.support import host

    given = Given(sources=(kernel,)) if locate.is_container(kernel) else Given(kernel)
    image = locate.find_kernel(given._replace(system_map=system_map)).symbolised
    if elf is None:
        sys.stdout.write(
            "".join(f"{a:016x} {printable(f'{t} {n}')}\n" for a, t, n in image.symbols)
        )
        return
    with reading(elf):
        if elf.exists() and elf.samefile(kernel):
            raise InputError("this is the input; choose another --elf")
        host.replace_file(elf, symbolised_elf(image))


@cli.command()
@click.argument("paths", type=PATH, nargs=-1, required=True, metavar="PATH...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def scan(paths: tuple[Path, ...], as_json: bool) -> None:
    """List the instructions that could undo a key, at every byte offset."""
    from kofferdam.scan import scan_paths

    status = scan_paths(paths, as_json=as_json)
    sys.stdout.flush()
    sys.exit(status)


@cli.command()
@input_options
@click.option(
    "--isolate",
    multiple=True,
    metavar="LIST",
    help="Names, globs, module files, @FILE or all, with commas between.",
)
@click.option(
    "--policy",
    "policies",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="Compartments, call rules, checks and blocks. Several are merged.",
)
@click.option(
    "--profile",
    "profiles",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="Choose gates by these results of bench or validate, or saved events. Repeatable.",
)
@click.option("--regroup", is_flag=True, help="Also group the modules that often call each other.")
@click.option(
    "-o", "--output", type=PATH, required=True, metavar="BUNDLE", help="The folder to make."
)
def retrofit(
    given: Given,
    isolate: tuple[str, ...],
    policies: tuple[Path, ...],
    profiles: tuple[Path, ...],
    regroup: bool,
    output: Path,
) -> None:
    """Make a bundle that confines modules. The kernel defaults to the running one."""
    from kofferdam.pipeline.stages import GC_THRESHOLD
    from kofferdam.retrofit import tune
    from kofferdam.retrofit.command import make_bundle
    from kofferdam.retrofit.summary import summary

    gc.set_threshold(GC_THRESHOLD)
    if regroup and not profiles:
        raise InputError("--regroup needs a --profile to go by")
    profile = tune.read_profile(profiles)
    tuning = tune.tuning_for(profile, regroup=regroup)
    result = make_bundle(given, isolate, policies, output, tuning)
    *lines, last = summary(result, output)
    for line in (*lines, *(tune.summary(result.sgt, profile) if profiles else ()), last):
        click.echo(printable(line))


@cli.command()
@click.argument("bundle", type=PATH)
@input_options
@click.option("--stock", is_flag=True, help="Load the vendor's modules, and apply nothing.")
@click.option("--audit", is_flag=True, help="Log violations and let them through.")
@apply_options
@guest_options(600)
@click.option(
    "--out", type=PATH, metavar="DIR", help="Receives the guest's /out, and its console log."
)
@click.argument("command", nargs=-1, required=True)
def vm(
    bundle: Path,
    given: Given,
    stock: bool,
    audit: bool,
    gates_only: bool,
    software: bool,
    attach: bool,
    timeout: float,
    copies: tuple[Path, ...],
    out: Path | None,
    qemu_arguments: tuple[str, ...],
    command: tuple[str, ...],
) -> None:
    """Boot a bundle's kernel in QEMU, load its modules, and run COMMAND there."""
    from kofferdam.validation.guests.machine import Mode
    from kofferdam.validation.vm import run_command

    refuse_both_ways(gates_only=gates_only, software=software)
    ways = {
        "--audit": audit,
        "--gates-only": gates_only,
        "--software": software,
        "--attach": attach,
    }
    for option, is_on in ways.items():
        if stock and is_on:
            raise InputError(f"--stock applies nothing, so it cannot go with {option}")
    mode = Mode.STOCK if stock else Mode.AUDIT if audit else Mode.ENFORCE
    machine = open_machine(bundle, given)
    run = (machine, mode, command, copies, out, qemu_arguments, timeout)
    sys.exit(run_command(*run, gates_only=gates_only, software=software, attach=attach))


@cli.command()
@click.argument("bundle", type=PATH)
@input_options
@click.option(
    "--events",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="Saved output of kofferdam-ctl events --json, after apply --audit. Repeatable.",
)
@click.option(
    "--tight", is_flag=True, help="Deny every unused call that can fail, and check all functions."
)
@guest_options(600)
@click.option(
    "-o", "--output", type=PATH, required=True, metavar="POLICY", help="The file to write."
)
@click.argument("command", nargs=-1)
def learn(
    bundle: Path,
    given: Given,
    events: tuple[Path, ...],
    tight: bool,
    timeout: float,
    copies: tuple[Path, ...],
    qemu_arguments: tuple[str, ...],
    output: Path,
    command: tuple[str, ...],
) -> None:
    """Write a policy from saved events, or from an audit of COMMAND in QEMU."""
    from kofferdam.learn.command import Workload, learn_policy

    if bool(events) == bool(command):
        raise InputError("give either --events FILE, or a workload after --")
    if events and (copies or qemu_arguments):
        raise InputError("--events boots no guest, so it cannot go with --copy or --qemu-arg")
    workload = Workload(command, copies, qemu_arguments, timeout)
    machine = open_machine(bundle, given)
    learn_policy(machine, events, workload, output, tight=tight)


for _command in (
    *(evidence.validate, evidence.bench, evidence.report),
    *(deploy.sign, deploy.ctl),
):
    cli.add_command(_command)


def main() -> None:
    # Leave by an exception, so that guests are stopped and half-written folders removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if sys.stdout is None:
        _fail("standard output is closed; send it to /dev/null instead", InputError.status)
    try:
        cli(prog_name="kofferdam", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(InputError.status)
    except click.ClickException as error:
        _fail(f"{error.format_message()} See --help.", InputError.status)
    except click.Abort:
        _fail("interrupted", INTERRUPTED)
    except KofferdamError as error:
        _fail(str(error), error.status)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        _fail(f"{error.filename or 'system error'}: {error.strerror}", InputError.status)


def _fail(message: str, status: int) -> None:
    click.echo(f"kofferdam: {printable(message)}", err=True)
    sys.exit(status)
