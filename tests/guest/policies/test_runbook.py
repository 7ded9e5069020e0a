"""Follow incident-response.md: the workstation is this machine, and the target a guest."""

import io
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest

from kofferdam.inputs.tree import ModuleTree
from kofferdam.validation.guests.guest import COMMAND_SECONDS, Result
from kofferdam.validation.guests.initramfs import Initramfs
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.guests.stock import StockKernel, kernel_list
from tests.harness.repository import doc_page

RUNBOOK = doc_page("incident-response.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```$", RUNBOOK, re.MULTILINE | re.DOTALL)
MODULES = ("crc32c_intel", "virtio_pci", "virtio_blk", "nf_tables")
DISK_SIZE = 64 << 20


class Step(NamedTuple):
    prompt: str
    command: str
    # Each must be found in a line of the output, with "..." for anything.
    shown: list[str]


def steps():
    for kind, text in BLOCKS:
        assert kind in ("toml", "console")
        if kind == "console":
            before, *parts = re.split(r"^(workstation\$|target#) ", text, flags=re.MULTILINE)
            assert before == ""
            for prompt, lines in zip(parts[::2], map(str.splitlines, parts[1::2]), strict=True):
                yield Step(prompt, lines[0], lines[1:])


def on_workstation(folder, command):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-c", command],
        cwd=folder,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    return Result(done.returncode, done.stdout, done.stderr)


def scp(folder, guest, command):
    """The guest has no network, so a folder goes in on a disk, and a file comes out as output."""
    if sent := re.fullmatch(r"scp -r (\w+) target:", command):
        with (folder / "disk").open("r+b") as disk, tarfile.open(fileobj=disk, mode="w") as archive:
            archive.add(folder / sent[1], sent[1])
        return guest.attempt("tar -xf /dev/vda")
    name = re.fullmatch(r"scp target:(\S+) \.", command)[1]
    guest.start(f"cat {name}")
    with (folder / name).open("wb") as file:
        return Result(guest.stream(file, io.BytesIO(), COMMAND_SECONDS), "", "")


def follow(folder, guest, step):
    if step.prompt == "target#":
        return guest.attempt(step.command)
    if step.command.startswith("scp "):
        return scp(folder, guest, step.command)
    return on_workstation(folder, step.command)


@pytest.mark.boots
@pytest.mark.parametrize("release", kernel_list())
def test_the_runbook(release, tmp_path):
    stock = StockKernel.fetch(release)
    (tmp_path / "vmlinuz").symlink_to(stock.vmlinuz)
    (tmp_path / "modules").symlink_to(stock.modules)
    for text in (text for kind, text in BLOCKS if kind == "toml"):
        (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text)
    with (tmp_path / "disk").open("wb") as disk:
        disk.truncate(DISK_SIZE)

    tree, root = ModuleTree.scan(stock.modules), Initramfs()
    names = [name for name in MODULES if name in tree.paths]
    root.add_modules(stock.release, (s.path for s in tree.closure([*names, "nft_ct"]).values()))
    drive = ("-drive", f"file={tmp_path / 'disk'},format=raw,if=virtio,readonly=on")
    with boot_qemu(stock.vmlinuz, root, extra=drive) as guest:
        guest.run(f"modprobe -a {' '.join(names)}")
        for step in steps():
            result = follow(tmp_path, guest, step)
            assert result.status == 0, (step.command, result)
            for line in step.shown:
                pattern = ".*".join(map(re.escape, line.split(" ... ")))
                assert re.search(pattern, result.stdout), (step.command, line, result)
        assert "Locked" in guest.run("close/kofferdam-ctl lock")
