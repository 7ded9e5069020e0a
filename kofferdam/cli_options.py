"""The options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

PATH = click.Path(path_type=Path)
Command = TypeVar("Command", bound=Callable[..., None])


def input_options(command: Command) -> Command:
    kernel = click.option("--kernel", type=PATH, metavar="VMLINUZ", help="The kernel image.")
    modules = click.option(
        "--modules", type=PATH, metavar="DIR", help="Its lib/modules/RELEASE folder."
    )
    return kernel(modules(command))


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
