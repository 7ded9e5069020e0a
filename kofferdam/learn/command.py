"""`kofferdam learn`: from an audit, saved or run in a guest, to a policy."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kofferdam.inputs.files import read_file
from kofferdam.inputs.policy_files import load_policy
from kofferdam.learn.audit import Training, read_members
from kofferdam.learn.policy import Learned, Learner
from kofferdam.pipeline import stages
from kofferdam.support import host, progress
from kofferdam.support.errors import InputError, KofferdamError, reading
from kofferdam.validation import vm
from kofferdam.validation.guests.machine import Machine, Mode

POLICY = "policy.toml"


class Workload(NamedTuple):
    command: Sequence[str]
    copies: Sequence[Path]
    qemu_arguments: Sequence[str]
    timeout: float


def _check_destination(output: Path, machine: Machine, events: Sequence[Path]) -> None:
    """Refuse an unusable output file before the work starts, since that can take minutes."""
    with reading(output):
        if output.is_dir():
            raise InputError("is a folder; -o takes the policy's file")
        if output.exists() and not output.is_file():
            return
        place = output.resolve()
        if any(
            place.is_relative_to(p.resolve()) for p in (machine.bundle.folder, machine.tree.folder)
        ):
            raise InputError("lies in the bundle or among its modules; choose another -o")
        if place in (path.resolve() for path in (machine.kernel, *events)):
            raise InputError("this is an input; choose another -o")
        if not place.parent.is_dir() or not os.access(place.parent, os.W_OK):
            raise InputError(
                f"{place.parent} is not a folder that you can write; choose another -o"
            )


def _read_saved(training: Training, paths: Sequence[Path]) -> None:
    for path in paths:
        with reading(path):
            # A quiet machine's events are an empty file.
            if not path.is_file() or path.stat().st_size:
                training.read(read_file(path))
    if training.is_empty:
        raise InputError(
            f"{', '.join(map(str, paths))}: no observations; run `kofferdam-ctl apply --audit`, "
            "use the modules and programs, and save `kofferdam-ctl events --json` before any revert"
        )


def _run(training: Training, machine: Machine, workload: Workload) -> None:
    command, copies, qemu_arguments, timeout = workload
    deadline = time.monotonic() + timeout
    with vm.session(machine, Mode.AUDIT, copies, qemu_arguments, timeout) as guest:
        guest.start(vm.shell_line(command))
        # Standard output is for the result, which may be the policy itself.
        status = guest.stream(sys.stderr.buffer, sys.stderr.buffer, deadline - time.monotonic())
        if status:
            raise KofferdamError(
                f"the workload failed with status {status}, so no policy was written; "
                "try it with `kofferdam vm --audit`"
            )
        events = guest.run("/bundle/kofferdam-ctl events --json")
    with reading("the guest's events"):
        training.read(events.encode())
    if training.is_empty:
        raise KofferdamError(
            "the guest has no observations; the workload must not revert the bundle"
        )


def derive(machine: Machine, training: Training, *, tight: bool = False) -> Learned:
    compartment_of = {name: member.compartment for name, member in training.members.items()}
    path = machine.bundle.folder / POLICY
    policy = load_policy(path)
    compartment_of = {
        name: owner for name, owner in compartment_of.items() if name in machine.bundle.isolated
    }
    sources = machine.tree.closure(compartment_of)
    job = stages.Job(
        machine.image,
        sources,
        set(compartment_of),
        compartment_of,
        policy.levels,
        built_in=policy.built_in,
    )
    sgt = stages.gate_table(job, lambda _: None)
    with reading(path):
        return Learner(job, sgt, machine.tree, policy, training, tight).learn()


def learn_policy(
    machine: Machine, events: Sequence[Path], workload: Workload, output: Path, *, tight: bool
) -> None:
    """Learn from the events if there are any, and else from the workload."""
    training = Training(read_members(machine.bundle), machine.bundle.programs)
    _check_destination(output, machine, events)
    if events:
        _read_saved(training, events)
    else:
        _run(training, machine, workload)
    learned = derive(machine, training, tight=tight)
    with reading(output):
        host.replace_file(output, learned.text.encode())
    for flag in learned.flags:
        progress.warn(flag)
    for line in learned.summary:
        progress.say(line)
    progress.say(f"Wrote {output}. Read it, then give it to retrofit --policy.")
