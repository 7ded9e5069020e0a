"""A bundle with its stock kernel: build a guest's root for it, and apply it in the guest."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from kofferdam.bundle.manifest import Bundle
from kofferdam.inputs.given import Given
from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.inputs.tree import ModuleTree
from kofferdam.pipeline.stages import WITHOUT_KEYS
from kofferdam.rewriter.abi import GATEKEEPER
from kofferdam.support.errors import InputError, KofferdamError
from kofferdam.validation.guests.guest import COMMAND_SECONDS, Guest
from kofferdam.validation.guests.initramfs import Initramfs

# A whole tree would not fit in the guest, so it leaves out drivers for hardware that QEMU lacks.
HARDWARE = re.compile(r"kernel/(sound/|drivers/(?!(block|char|net|virtio)/[^/]+$))")


class Mode(Enum):
    STOCK = "stock"
    AUDIT = "audit"
    ENFORCE = "enforce"


class Setting(NamedTuple):
    """What a user adds to a guest, and the seconds that the whole run may take."""

    copies: Sequence[Path] = ()
    qemu_arguments: Sequence[str] = ()
    timeout: float = 3600


def violations_in(events: Iterable[Mapping[str, Any]]) -> list[str]:
    """Describe each violation in a line, except for doubtful accesses that were allowed.

    Dropped events get a line too, since they may have been violations.
    """
    return [
        f"{event['count']} events were dropped"
        if event["kind"] == "dropped"
        else f"{event['compartment']}: {event['access']} of {event['target']}"
        f" from {event['caller']}: {event['action']}"
        for event in events
        if event["kind"] in ("violation", "dropped") and event.get("action") != "allowed"
    ]


def violations_of(guest: Guest, events: Iterable[Mapping[str, Any]]) -> list[str]:
    """The guest's violations. Its counter decides, as doubtful events alone can cause drops."""
    status = json.loads(guest.attempt("kofferdam-ctl status --json").stdout)
    return violations_in(events) if status["counters"]["violations"] else []


def loaded_gatekeeper(guest: Guest, bundle: Bundle) -> Path:
    """Which of the bundle's gatekeepers the guest runs. Only the one with keys has slots."""
    has_keys = guest.attempt(f"test -e /sys/module/{GATEKEEPER}/sections/.slots.text").status == 0
    return bundle.folder / (f"{GATEKEEPER}.ko" if has_keys else WITHOUT_KEYS)


@dataclass(frozen=True)
class Machine:
    """A bundle, with the stock files that it was made from."""

    bundle: Bundle
    image: KernelFile
    tree: ModuleTree

    @classmethod
    def of(cls, folder: Path, given: Given | None = None) -> Machine:
        bundle = Bundle.open(folder)
        return cls(bundle, *bundle.find_inputs(given or Given()))

    @property
    def kernel(self) -> Path:
        return self.image.path

    @property
    def checked(self) -> list[str]:
        """The modules that have checks or blocks, and are not isolated."""
        functions = self.bundle.functions
        names = sorted({item["module"] for item in functions} - {"", *self.bundle.isolated})
        for name in names:
            if name not in self.tree.paths:
                raise InputError(
                    f"{self.tree.folder}: lacks {name}, which the policy has rules for;"
                    " give --modules"
                )
        return names

    def root(self, only: Sequence[str] | None = None, also: Sequence[str] = ()) -> Initramfs:
        """A root with the bundle in /bundle, and stock modules: the usual ones, or `only` these."""
        paths = self.tree.paths
        needed = self.tree.closure(
            [*self.bundle.isolated, *self.checked, *(only or ()), *(paths.keys() & also)]
        )
        usual = (path for path in paths.values() if not HARDWARE.search(path.as_posix()))
        root = Initramfs()
        root.add_modules(
            self.bundle.release,
            {*(paths[name] for name in needed), *(usual if only is None else ())},
        )
        root.copy(self.bundle.folder, "bundle")
        return root

    def root_with(self, copies: Sequence[Path], modules: Sequence[str] = ()) -> Initramfs:
        """The usual root, with these files and folders in /root, and these modules."""
        root = self.root(also=modules)
        names = [(path.resolve() if path.name == ".." else path.absolute()).name for path in copies]
        for path, name in zip(copies, names, strict=True):
            if names.count(name) > 1:
                raise InputError(f"{path}: two --copy paths end in {name}; rename one")
            root.add_program(path, f"root/{name}")
        return root

    def start(
        self,
        guest: Guest,
        mode: Mode,
        timeout: float = COMMAND_SECONDS,
        *,
        gates_only: bool = False,
        software: bool = False,
        attach: bool = False,
        profile: bool = False,
    ) -> None:
        """Apply the bundle unless the mode is stock, and load its modules.

        With `attach`, the stock modules are loaded first, and the bundle is applied to them.
        """
        load = "modprobe" if attach or mode is Mode.STOCK else "kofferdam-ctl load"
        commands = [f"{load} {shlex.quote(name)}" for name in self.bundle.isolated]
        commands += [f"modprobe {shlex.quote(name)}" for name in self.checked]
        # virtio_pci goes last, since it may be isolated or need an isolated module. Nothing needs
        # it.
        commands.append("{ modprobe -q virtio_pci || true; }")
        if mode is not Mode.STOCK:
            flags = {
                "--audit": mode is Mode.AUDIT,
                "--gates-only": gates_only,
                "--software": software,
                "--profile": profile,
            }
            apply = " ".join(["kofferdam-ctl apply", *(flag for flag, on in flags.items() if on)])
            commands.insert(len(commands) if attach else 0, apply)
        result = guest.attempt(" && ".join(commands), timeout)
        if result.status:
            error = KofferdamError(f"in the guest: {result.stderr.strip()}")
            error.status = result.status
            raise error
