"""Fill a guest's root, boot it, and find symbols and load fixtures in it."""

import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from kofferdam.inputs.tree import load_module
from kofferdam.rewriter.abi import GATEKEEPER
from kofferdam.support import host
from kofferdam.validation.bench.suite import MEASURE
from kofferdam.validation.guests import debian
from kofferdam.validation.guests.machine import loaded_gatekeeper
from kofferdam.validation.guests.qemu import boot_qemu
from tests.harness.bundles import add_refusing
from tests.harness.repository import PROGRAMS

NO_PKS = "EPYC"
OUTSIDE_FIXTURES = (
    *("vendor_patch", "vendor_bypass", "vendor_outside"),
    *("clears_buffers", "reads_tables", "parked", "skips_guard"),
)


def add_fixtures(root, stock, *names):
    """Put fixture modules in /root, for `insmod`."""
    for name in names:
        root.copy(stock.fixture(name), f"root/{name}.ko")


@contextmanager
def boot_machine(machine, root, mode=None, **settings):
    """Boot a bundle's kernel in QEMU. Given a mode, also start the bundle's modules in it."""
    with boot_qemu(machine.kernel, root, **settings) as guest:
        attach_symbols(guest, machine)
        if mode:
            machine.start(guest, mode)
        yield guest


def boot_standard(stock, machine, mode=None, **settings):
    """Boot with the root that most tests share: the usual modules, fixtures and programs."""
    root = machine.root()
    add_refusing(root, machine)
    add_fixtures(root, stock, *OUTSIDE_FIXTURES)
    root.compile(PROGRAMS / "probe.c")
    root.compile(MEASURE)
    kpatch = debian.unpacked("kpatch", "trixie", ["kpatch"], lambda _: False)
    root.copy(kpatch / "usr/sbin/kpatch", "usr/bin/kpatch")
    root.add_program(Path(shutil.which("bash")), "bin/bash")
    root.add_program(Path(host.require("readelf")), "usr/bin/readelf")
    return boot_machine(machine, root, mode, **settings)


def slide_of(guest, kernel):
    return int(guest.run("grep -m1 ' _stext$' /proc/kallsyms").split()[0], 16) - kernel.text.start


def attach_symbols(guest, machine):
    """Give a guest `symbol(name, module)`. Reading all of /proc/kallsyms there takes seconds."""
    kernel = machine.image.kernel
    slide = slide_of(guest, kernel)

    @cache
    def in_file(name, path):
        file = load_module(path).module.elf
        found = next(symbol for symbol in file.symbols if symbol.name == name)
        return file.sections[found.section].name, found.value

    def symbol(name, module=None):
        if module is None:
            return kernel.address(name) + slide
        path = machine.tree.paths.get(module, machine.bundle.folder / f"{module}.ko")
        if module == GATEKEEPER:
            path = loaded_gatekeeper(guest, machine.bundle)
        section, offset = in_file(name, path)
        return int(guest.run(f"cat /sys/module/{module}/sections/{section}"), 16) + offset

    guest.symbol = symbol


@contextmanager
def loaded(guest, fixture, parameters=""):
    """For the block, load a fixture that `add_fixtures` has put in the guest."""
    guest.run(f"insmod /root/{fixture}.ko {parameters}")
    try:
        yield
    finally:
        guest.run(f"rmmod {fixture}")


def parked_at(guest, address):
    """For the block, a runnable thread on the second CPU has this address in its stack trace."""
    return loaded(guest, "parked", f"address={address:#x}")
