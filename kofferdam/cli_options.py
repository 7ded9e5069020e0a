"""The options that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from kofferdam.given import Given

PATH = click.Path(path_type=Path)
Command = TypeVar("Command", bound=Callable[..., None])


def _supplement_options(command: Command) -> Command:
    btf = click.option(
        "--btf", type=PATH, metavar="FILE", help="BTF or a debug vmlinux, if the kernel has no BTF."
    )
    system_map = click.option(
        "--system-map",
        type=PATH,
        metavar="FILE",
        help="That or a debug vmlinux, if kallsyms lists no data.",
    )
    return btf(system_map(command))


def input_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them as one argument, `given`."""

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
