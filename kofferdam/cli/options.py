"""The options that several commands share."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from kofferdam.inputs.given import Given
from kofferdam.support.errors import InputError

if TYPE_CHECKING:
    from kofferdam.bundle.manifest import Bundle
    from kofferdam.validation.guests.machine import Machine

Command = TypeVar("Command", bound=Callable[..., None])


class _NamedPath(click.Path):
    """Refuses an empty path, as from an unset variable, which would mean the working folder."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("it is empty; for the working folder, write a dot.", param, ctx)
        return super().convert(value, param, ctx)


PATH = _NamedPath(path_type=Path)


class OnceCommand(click.Command):
    """Refuses a second value for an option that takes one. click would keep only the last."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if takes_one and count > 1:
                raise click.UsageError(f"{' or '.join(option.opts)} is given twice; give it once.")
        return super().parse_args(ctx, args)


def open_bundle(folder: Path) -> Bundle:
    from kofferdam.bundle.manifest import OUTDATED, Bundle
    from kofferdam.support import progress

    opened = Bundle.open(folder)
    if opened.is_outdated:
        progress.warn(f"{folder}: {OUTDATED}")
    return opened


def open_machine(folder: Path, given: Given) -> Machine:
    from kofferdam.validation.guests.machine import Machine

    opened = open_bundle(folder)
    return Machine(opened, *opened.find_inputs(given))


def _supplement_options(command: Command) -> Command:
    btf = click.option(
        "--btf", type=PATH, metavar="FILE", help="BTF or a debug vmlinux, if the kernel has no BTF."
    )
    system_map = click.option(
        "--system-map",
        type=PATH,
        metavar="FILE",
        help="A System.map or a debug vmlinux, if kallsyms lists no data.",
    )
    return btf(system_map(command))


def input_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that name the inputs, and pass them to the command as `given`."""

    @functools.wraps(command)
    def gather(**arguments: Any) -> None:
        given = Given(*(arguments.pop(name) for name in Given._fields))
        command(given=given, **arguments)

    kernel = click.option("--kernel", type=PATH, metavar="VMLINUZ", help="The kernel image.")
    modules = click.option(
        "--modules", type=PATH, metavar="DIR", help="Its lib/modules/RELEASE folder."
    )
    sources = click.option(
        "--from",
        "sources",
        type=PATH,
        multiple=True,
        metavar="PATH",
        help="A .deb, .rpm, root folder, unified kernel image or collected archive. Repeatable.",
    )
    return kernel(modules(sources(_supplement_options(gather))))


def software_option(command: Command) -> Command:
    text = "Confine the modules by software checks, as on a CPU without PKS."
    return click.option("--software", is_flag=True, help=text)(command)


def refuse_both_ways(*, gates_only: bool, software: bool) -> None:
    if gates_only and software:
        raise InputError("--gates-only confines no memory, so it cannot go with --software")


def apply_options(command: Command) -> Command:
    gates_only = click.option(
        "--gates-only", is_flag=True, help="Apply the rules, and no memory keys."
    )
    attach = click.option(
        "--attach", is_flag=True, help="Load the vendor's modules first, then apply."
    )
    return gates_only(software_option(attach(command)))


def guest_options(seconds: int) -> Callable[[Command], Command]:
    timeout = click.option(
        "--timeout",
        type=click.FloatRange(0, 1e6, min_open=True),
        default=seconds,
        metavar="S",
        show_default=True,
        help="Seconds for the whole run.",
    )
    copies = click.option(
        "--copy",
        "copies",
        type=PATH,
        multiple=True,
        metavar="PATH",
        help="Copy a file or folder into the guest's working folder.",
    )
    qemu_arguments = click.option(
        "--qemu-arg",
        "qemu_arguments",
        multiple=True,
        metavar="ARG",
        help="One more argument for QEMU.",
    )
    return lambda command: timeout(copies(qemu_arguments(command)))
