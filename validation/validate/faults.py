"""Commit stray accesses in a guest with a compartment's rights, whatever the bundle holds."""

from __future__ import annotations

import re
import signal
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.rewriter.monitor.build import build_module
from kofferdam.support.errors import KofferdamError
from kofferdam.validation.guests.guest import Guest
from kofferdam.validation.guests.initramfs import Initramfs

SOURCES = [Path(__file__).with_suffix(suffix) for suffix in (".c", ".S")]
MODULE = "kofferdam_faults"
PATH = f"/root/{MODULE}.ko"
KILLED = 128 + signal.SIGKILL


class Kind(IntEnum):
    """See faults.c."""

    WRITE = 0
    WRITE_ALIAS = 1
    WRITE_HEAP = 2
    READ = 3
    WRITE_IN_INTERRUPT = 4
    WRITE_TABLE = 5
    WRITE_CRED = 6


class Door(NamedTuple):
    """The monitor's routines that gates call, and what they are told. All 0 on a stock kernel."""

    way_in: int = 0
    rights: int = 0
    # At the strict level.
    way_out: int = 0
    number: int = 0


class Outcome(NamedTuple):
    landed: bool
    address: int
    # The task that committed it was ended.
    killed: bool


def provide(root: Initramfs, kernel: Kernel) -> None:
    root.add_file(PATH, build_module(kernel, MODULE, SOURCES))


def commit(guest: Guest, door: Door, kind: Kind, address: int, timeout: float) -> Outcome:
    values = {"kind": int(kind), "address": address, **door._asdict()}
    parameters = " ".join(f"{name}={value:#x}" for name, value in values.items())
    result = guest.attempt(
        f"dmesg -c >/dev/null; insmod {PATH} {parameters}; ended=$?; dmesg; exit $ended", timeout
    )
    said = re.search(rf"{MODULE}: (landed|missed) at (\w+)", result.stdout)
    if said is None:
        raise KofferdamError(f"the module that commits faults did not run: {result.stderr.strip()}")
    return Outcome(said[1] == "landed", int(said[2], 16), result.status == KILLED)
