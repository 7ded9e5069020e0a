"""Inject faults in a guest: stray accesses with a compartment's rights, for any bundle."""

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
    """The kinds of fault. faults.c uses the same numbers."""

    WRITE = 0
    WRITE_ALIAS = 1
    WRITE_HEAP = 2
    READ = 3
    WRITE_IN_INTERRUPT = 4
    WRITE_TABLE = 5
    WRITE_CRED = 6


class GateCalls(NamedTuple):
    """How to enter a compartment: the monitor's routines and their arguments. All 0 on stock."""

    way_in: int = 0
    rights: int = 0
    # Only a strict compartment has these.
    way_out: int = 0
    number: int = 0


class Outcome(NamedTuple):
    landed: bool
    address: int
    # The task that made the access was killed.
    killed: bool


def provide(root: Initramfs, kernel: Kernel) -> None:
    root.add_file(PATH, build_module(kernel, MODULE, SOURCES))


def inject(guest: Guest, calls: GateCalls, kind: Kind, address: int, timeout: float) -> Outcome:
    values = {"kind": int(kind), "address": address, **calls._asdict()}
    parameters = " ".join(f"{name}={value:#x}" for name, value in values.items())
    result = guest.attempt(
        f"dmesg -c >/dev/null; insmod {PATH} {parameters}; ended=$?; dmesg; exit $ended", timeout
    )
    said = re.search(rf"{MODULE}: (landed|missed) at (\w+)", result.stdout)
    if said is None:
        raise KofferdamError(f"the module that injects faults did not run: {result.stderr.strip()}")
    return Outcome(said[1] == "landed", int(said[2], 16), result.status == KILLED)
