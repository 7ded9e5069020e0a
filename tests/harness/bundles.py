"""Make the bundles that the tests use."""

import shutil
from contextlib import contextmanager

from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.guests.machine import Machine
from kofferdam.validation.guests.stock import kernel_list

OLDEST, *_, NEWEST = kernel_list()
# The modules of the bundle that most tests share, which is the `machine` fixture's.
ISOLATED = ("fat", "vfat", "loop", "nf_tables", "nfnetlink", "virtio_net", "dummy")
ISOLATED_FIXTURES = ("vendor_fault", "bystander", "vendor_privileged", "vendor_hidden")
REFUSING = "refusing"


def machine_with_policy(given, folder, policy, isolate=()):
    """Make folder/bundle under a policy that is given as text."""
    (folder / "policy").write_text(policy)
    make_bundle(given, isolate, folder / "policy", folder / "bundle")
    return Machine.of(folder / "bundle")


def machine_of_fixtures(stock, folder, policy, names):
    """Like `machine_with_policy`, for a host whose only modules are these fixtures."""
    (folder / "modules").mkdir()
    for name in names:
        shutil.copy(stock.fixture(name), folder / "modules")
    return machine_with_policy(stock.given._replace(modules=folder / "modules"), folder, policy)


def make_bundles(stock, modules, folder):
    """Make a default bundle, and one that can replace it live and refuses doubtful accesses."""
    (folder / "policy").write_text('format = 1\ndoubtful_writes = "refuse"\n')
    make_bundle(stock.given, modules, None, folder / "default")
    make_bundle(stock.given, modules, folder / "policy", folder / REFUSING)
    return Machine.of(folder / "default")


def add_refusing(root, machine):
    root.copy(machine.bundle.folder.parent / REFUSING, REFUSING)


@contextmanager
def refusing(guest, *options):
    """For the block, doubtful accesses are refused. The guest's root needs `add_refusing`."""
    guest.run(f"/{REFUSING}/kofferdam-ctl apply {' '.join(options)}", timeout=900)
    try:
        yield
    finally:
        guest.run("kofferdam-ctl apply", timeout=900)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
