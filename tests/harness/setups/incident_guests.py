"""Guests for the incident-response tests, shared by all of a kernel's. A pytest plugin."""

import hashlib
import shutil
from contextlib import contextmanager
from functools import partial

import pytest

from kofferdam.inputs.tree import ModuleTree
from kofferdam.retrofit.command import make_bundle
from kofferdam.support import host
from kofferdam.validation.guests.initramfs import Initramfs
from kofferdam.validation.guests.machine import Machine
from tests.harness.guests import NO_PKS, boot_machine
from tests.harness.repository import PROGRAMS
from tests.harness.setups.incident import HOOKED, ISOLATED, Target, policies

FIXTURES = (
    *("vendor_fault", "bystander", "vendor_table", "vendor_client"),
    *("vendor_fix", "vendor_patch", "vendor_agent", "vendor_outside"),
    *("parked", "overwrites", "vendor_heap", "heap_neighbour", "heap_outsider"),
)
# Loaded in every guest, and in no compartment. Some kernels have some built in.
OUTSIDE = ("crc32c_intel", "virtio_pci", "loop", "nls_cp437", "nls_ascii", "nls_utf8", "nf_tables")


def installed_modules(stock):
    """A modules folder with the fixtures in it, as on a machine where a vendor installed them."""
    tree = ModuleTree.scan(stock.modules)
    wanted = [name for name in (*ISOLATED, *OUTSIDE, "veth") if name in tree.paths]
    paths = [source.path for source in tree.closure(wanted).values()]
    paths += map(stock.fixture, FIXTURES)
    digest = hashlib.sha256(repr(paths).encode()).hexdigest()[:16]
    return host.cached(f"installed/{digest}", lambda to: [shutil.copy(path, to) for path in paths])


@pytest.fixture(scope="session")
def installed(stock):
    return ModuleTree.scan(installed_modules(stock))


@pytest.fixture(scope="session")
def bundles(stock, installed, tmp_path_factory):
    folder, sources = tmp_path_factory.mktemp("bundles"), tmp_path_factory.mktemp("policies")
    for name, text in policies().items():
        (sources / name).write_text(text)
        make_bundle(
            stock.given._replace(modules=installed.folder), [], sources / name, folder / name
        )
    return folder


@pytest.fixture(scope="session")
def boot(stock, kernel, installed, bundles):
    """Boot a guest with every module loaded: the stock files, or else the rewritten ones."""
    machine = Machine.of(bundles / "plain")

    @contextmanager
    def booted(*, cpu="max", confines=True, rewritten=False, options="", bundles=bundles):
        root = Initramfs()
        root.add_modules(stock.release, installed.paths.values())
        root.copy(bundles, "bundles")
        root.add_file(
            "usr/bin/kofferdam-ctl", (bundles / "plain/kofferdam-ctl").read_bytes(), 0o755
        )
        root.compile(PROGRAMS / "meddle.c")
        with boot_machine(machine, root, cpu=cpu, options=options) as guest:
            target = Target(guest, kernel, confines)
            if rewritten:
                target.use("plain")
                target.run("; ".join(f"/bundles/plain/kofferdam-ctl load {m}" for m in ISOLATED))
            names = (
                name for name in (*OUTSIDE, *ISOLATED, "heap_outsider") if name in installed.paths
            )
            target.run(f"modprobe -a {' '.join(names)}")
            yield target

    return booted


def _revert(target):
    target.revert()
    target.wait_for(f'[ -z "$({HOOKED})" ]')
    assert "kofferdam" not in target.run("cat /proc/modules")


@pytest.fixture
def idle(guests, boot):
    """The stock modules with nothing applied, before and after each test."""
    return guests.get("idle", boot, _revert)


@pytest.fixture
def idle_without_pks(guests, boot):
    return guests.get("idle_without_pks", partial(boot, cpu=NO_PKS), _revert)


GATES_ONLY = {"cpu": NO_PKS, "confines": False}
SETTINGS = {
    "attached": {},
    "rewritten": {"rewritten": True},
    "attached_without_pks": GATES_ONLY,
    "rewritten_without_pks": GATES_ONLY | {"rewritten": True, "options": "pti=on"},
    "attached_software": {"cpu": NO_PKS},
    "rewritten_software": {"cpu": NO_PKS, "rewritten": True, "options": "pti=on preempt=full"},
}


@pytest.fixture
def attached(guests, boot):
    return guests.get("attached", boot)


@pytest.fixture(params=["attached", "rewritten"])
def keyed(request, guests, boot):
    """Each way to be in a compartment. A test says which policy it needs with `use`."""
    return guests.get(request.param, partial(boot, **SETTINGS[request.param]))


def _settings(*names):
    marks = {name: [pytest.mark.boots] for name in ("rewritten_without_pks", "rewritten_software")}
    return [pytest.param(name, marks=marks.get(name, [])) for name in names]


@pytest.fixture(params=_settings("attached_software", "rewritten_software"))
def checked(request, guests, boot):
    """Like `keyed`, with software checks."""
    return guests.get(request.param, partial(boot, **SETTINGS[request.param]))


@pytest.fixture(params=_settings(*SETTINGS))
def confined(request, guests, boot):
    """Like `keyed` and `checked`, and also with --gates-only."""
    return guests.get(request.param, partial(boot, **SETTINGS[request.param]))
