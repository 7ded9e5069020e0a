"""Run the scenarios in stacks/ on a stock kernel, and again with all that they load isolated."""

from __future__ import annotations

import json
import random
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path

from kofferdam.bundle.manifest import MANIFEST, encode_manifest, sha256
from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.inputs.tree import ModuleTree
from kofferdam.pipeline.copies import copy_claim_for
from kofferdam.pipeline.rules import Retrofit
from kofferdam.retrofit.command import make_bundle
from kofferdam.rewriter.copier.module import build_copy_module, name_of_copy
from kofferdam.rewriter.rewrite import rewrite_module
from kofferdam.rewriter.verify.copy_module import find_copy_problems
from kofferdam.support.errors import KofferdamError
from kofferdam.validation.guests.guest import Guest
from kofferdam.validation.guests.initramfs import Initramfs
from kofferdam.validation.guests.machine import violations_in
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.guests.stock import StockKernel
from tests.harness import status
from tests.harness.repository import REPOSITORY
from tests.harness.systems import stack_programs

FOLDER = REPOSITORY / "tests/stacks"
SCENARIOS = sorted(f"{path.parent.name}/{path.stem}" for path in FOLDER.glob("*/*.sh"))
# What a server might load. The whole tree would not fit in the guest.
OFFERED = re.compile(
    r"kernel/(arch/x86/crypto|block|crypto|fs|lib|mm|net|security"
    r"|drivers/(ata|block|cdrom|dax|md|nvme|virtio)"
    r"|drivers/net/(bonding|ethernet/intel/e1000|ipvlan|vxlan|wireguard))/"
    r"|kernel/drivers/(net|scsi)/[^/]+$"
)
# Modules that `retrofit` refuses. refusals.md says why.
REFUSED = {"crc32c_intel"}
# By the name of its backing file: the device, and its MiB.
DISKS = {
    "nvme": ("nvme,serial=stack", 64),
    "virtio": ("virtio-blk-pci", 96),
    "scsi": ("scsi-hd,bus=scsi.0", 24),
    "sata": ("ide-hd,bus=ahci.0", 24),
}
SECONDS = 600
LOADED = "cut -d' ' -f1 /proc/modules | tac"


class Way(Enum):
    STOCK = "stock"
    REWRITTEN = "rewritten"
    ATTACHED = "attached"
    # On a CPU without PKS, where `apply` chooses software checks.
    REWRITTEN_SOFTWARE = "rewritten-software"
    ATTACHED_SOFTWARE = "attached-software"
    # The same, with a copy of every function, and no check in any.
    ATTACHED_PLAIN_COPIES = "attached-plain-copies"
    # With keys, and software checks in alternate compartments.
    REWRITTEN_MIXED = "rewritten-mixed"
    ATTACHED_MIXED = "attached-mixed"

    @property
    def with_keys(self) -> Way:
        return Way(self.value.partition("-")[0])

    @property
    def variant(self) -> str:
        return self.value.partition("-")[2]


@dataclass
class Outcome:
    output: str = ""
    # A failed command, a dead guest, a violation, or a problem in `status`.
    faults: list[str] = field(default_factory=list)
    allowed: list[str] = field(default_factory=list)
    # The ends of its standard error and of the console.
    log: str = ""


class Watch:
    """Collects the events and problems of one guest's monitor since it was last asked."""

    def __init__(self, guest: Guest) -> None:
        self.guest, self.last = guest, 0

    def add_to(self, outcome: Outcome) -> None:
        if events := status.events(self.guest, self.last, SECONDS):
            newest = max(event["sequence"] for event in events)
            if lost := newest - self.last - len(events):
                outcome.faults.append(f"{lost} events were dropped")
            self.last = newest
        outcome.faults += violations_in(events)
        outcome.allowed += (
            f"{event['compartment']}: {event['access']} of {event['target']} from {event['caller']}"
            for event in events
            if event.get("action") == "allowed"
        )
        if self.guest.attempt("kofferdam-ctl status >/dev/null", SECONDS).status:
            report = self.guest.attempt("kofferdam-ctl status --json", SECONDS)
            outcome.faults.append(f"status: {json.loads(report.stdout)['problems']}")


def _data() -> bytes:
    chance = random.Random(0)
    return b"".join(chance.randbytes(2048) + bytes([page]) * 2048 for page in range(256))


def _hardware(folder: Path) -> Iterator[str]:
    yield from ("-device", "virtio-scsi-pci,id=scsi", "-device", "ahci,id=ahci")
    for name, (device, size) in DISKS.items():
        with (folder / name).open("wb") as file:
            file.truncate(size << 20)
        yield from ("-drive", f"if=none,id={name},format=raw,cache=unsafe,file={folder / name}")
        yield from ("-device", f"{device},drive={name}")
    for card in ("first", "second"):
        yield from ("-netdev", f"hubport,id={card},hubid=1")
        yield from ("-device", f"e1000,netdev={card},romfile=")


def _script(name: str) -> str:
    return f"sh -ec '. /stacks/prelude.sh; . /stacks/{name}.sh'"


class Rig:
    """One kernel. Its run on stock comes first, and shows which modules there are to isolate."""

    def __init__(self, stock: StockKernel, folder: Path) -> None:
        self.stock, self.folder = stock, folder
        self.tree = ModuleTree.scan(stock.modules)
        # In the order of loading.
        self.loaded: dict[str, None] = {}

    @cached_property
    def _retrofit(self) -> Retrofit:
        isolated = sorted(self.loaded.keys() - REFUSED)
        return make_bundle(self.stock.given, isolated, None, self.folder / "bundle")

    def _mix(self, folder: Path) -> None:
        lines = ["format = 1"]
        for number, own in enumerate(self._retrofit.sgt.compartments):
            lines += [f"[compartment.{own.name}]", f"modules = {list(own.modules)}"]
            lines += ['enforcement = "software"'] * (number % 2)
        (policy := self.folder / "mixed.toml").write_text("\n".join(lines))
        make_bundle(self.stock.given, [], policy, folder)

    def _remove_checks(self, folder: Path) -> None:
        kernel, modules = KernelFile(self.stock.vmlinuz).kernel, self._retrofit.sgt.files
        shutil.copytree(self.folder / "bundle", folder)
        manifest = json.loads((folder / MANIFEST).read_text())
        for gates in modules:
            image = build_copy_module(kernel, gates, rewrite_module(kernel, gates), checked=False)
            claim = copy_claim_for(kernel, gates, checked=False)
            assert find_copy_problems(gates.lifted.module.image, image, claim) == [], gates.name
            name = f"copies/{name_of_copy(gates.name)}.ko"
            (folder / name).write_bytes(image)
            manifest["files"][name] = sha256(image)
        (folder / MANIFEST).write_bytes(encode_manifest(manifest))

    def bundle(self, way: Way) -> Path:
        make = {"mixed": self._mix, "plain-copies": self._remove_checks}.get(way.variant)
        folder = self.folder / (way.variant if make else "bundle")
        if self._retrofit and make and not folder.exists():
            make(folder)
        return folder

    def _modules(self, way: Way) -> Iterable[Path]:
        if way is Way.STOCK:
            return (path for path in self.tree.paths.values() if OFFERED.search(path.as_posix()))
        # The guest gets no other module, so none can stay outside unnoticed. `modprobe` and the
        # kernel then load the rewritten files just when they loaded the vendor's on stock.
        rewritten = {path.stem: path for path in (self.bundle(way) / "modules").iterdir()}
        chosen = self.tree.paths | (rewritten if way.with_keys is Way.REWRITTEN else {})
        return (chosen[name] for name in self.loaded)

    def root(self, way: Way) -> Initramfs:
        root = Initramfs()
        stack_programs.add_to(root)
        root.compile(FOLDER / "echo_back.c")
        root.copy(FOLDER, "stacks")
        root.add_file("data", _data())
        root.add_modules(self.stock.release, self._modules(way))
        if way is not Way.STOCK:
            root.copy(self.bundle(way), "bundle")
        return root

    @contextmanager
    def boot(self, way: Way) -> Iterator[Guest]:
        # The emulator translates a library again for each address that it is given.
        settings = {"options": "norandmaps", "extra": list(_hardware(self.folder))}
        settings["cpu"] = "max" if way.variant in ("", "mixed") else "max,-pks"
        with boot_qemu(self.stock.vmlinuz, self.root(way), timeout=SECONDS, **settings) as guest:
            apply = f"kofferdam-ctl apply --timeout {SECONDS}"
            steps = {
                Way.STOCK: [_script("coldplug")],
                Way.REWRITTEN: [apply, _script("coldplug")],
                Way.ATTACHED: [_script("coldplug"), f"modprobe -a {' '.join(self.loaded)}", apply],
            }
            try:
                for step in (*steps[way.with_keys], _script("tidy")):
                    guest.run(step, SECONDS)
            except KofferdamError as error:
                error.add_note(guest.console()[-6000:])
                raise
            yield guest

    def _play(self, guest: Guest, watch: Watch | None, name: str, outcome: Outcome) -> None:
        """Raises an error if the guest is of no use afterwards."""
        enter = "echo 0 >/sys/fs/cgroup/scenario/cgroup.procs"
        result = guest.attempt(f"{enter}; {_script(name)} 2>/run/errors", SECONDS)
        outcome.output = result.stdout
        if result.status:
            outcome.faults.append(f"it exited with status {result.status}")
            outcome.log = guest.run("tail -n 12 /run/errors; dmesg | tail -n 12")
        if not watch:
            self.loaded |= dict.fromkeys(guest.run(LOADED).split())
        try:
            guest.run(_script("tidy"), SECONDS)
        finally:
            if watch:
                watch.add_to(outcome)

    def run(self, way: Way, names: Sequence[str]) -> Iterator[tuple[str, Outcome]]:
        """The scenarios share a guest until it dies, hangs or cannot be tidied."""
        left = list(names)
        while left:
            with self.boot(way) as guest:
                watch = None if way is Way.STOCK else Watch(guest)
                is_usable = True
                while left and is_usable:
                    name, outcome, seen = left.pop(0), Outcome(), len(guest.console())
                    try:
                        self._play(guest, watch, name, outcome)
                    except KofferdamError as error:
                        outcome.faults.append(str(error))
                        outcome.log += guest.console()[seen:][-8000:]
                        is_usable = False
                    yield name, outcome
