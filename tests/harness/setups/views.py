"""Bundles that confine programs, with a fixture that is among the modules and is not isolated."""

import shutil
from contextlib import contextmanager

from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.guests.machine import Machine
from tests.harness.guests import boot_machine

FIXTURE = "view_fault"
FILES = f"/proc/{FIXTURE}"
PARAMETERS = f"/sys/module/{FIXTURE}/parameters"


def make_machine(stock, folder, policy, isolated=()):
    tree = folder.parent / f"modules-{stock.release}"
    if not tree.exists():
        shutil.copytree(stock.modules, tree, symlinks=True)
        shutil.copy(stock.fixture(FIXTURE), tree)
    folder.with_suffix(".toml").write_text(policy)
    make_bundle(stock.given._replace(modules=tree), isolated, folder.with_suffix(".toml"), folder)
    return Machine.of(folder)


@contextmanager
def booted(machine, root, **settings):
    with boot_machine(machine, root, **settings) as guest:
        guest.run(f"insmod $(find /lib/modules -name {FIXTURE}.ko)")
        yield guest


def landed(guest):
    return int(guest.read(f"{PARAMETERS}/landed"))


def summary(events):
    return [
        (e["program"], e["system_call"], e["access"], e["target"].partition("+")[0], e["action"])
        for e in events
    ]
