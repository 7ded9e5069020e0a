"""Stock kernels, bundles and guests, each made once and shared by the tests of a kernel."""

import gc
import os
from contextlib import ExitStack, suppress

import pytest

from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.inputs.tree import ModuleTree
from kofferdam.pipeline.stages import GC_THRESHOLD
from kofferdam.rewriter.monitor.build import WERROR_VARIABLE
from kofferdam.support.errors import KofferdamError
from kofferdam.validation.guests.machine import Mode
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.guests.stock import StockKernel, kernel_list
from tests.harness import support_table
from tests.harness.support import (
    ISOLATED,
    ISOLATED_FIXTURES,
    NEWEST,
    OLDEST,
    attach_symbols,
    forget_if_dead,
    guest_root,
    make_bundles,
)

gc.set_threshold(GC_THRESHOLD)
os.environ[WERROR_VARIABLE] = "1"

# CI has time for these on one kernel, and `make boots` takes the other.
IN_CI_ONLY_ON = {
    **dict.fromkeys(("doubtful", "attach", "lifecycle", "neighbours", "pools"), NEWEST),
    **dict.fromkeys(("privileged", "responses", "rules", "sequences"), OLDEST),
    **dict.fromkeys(("seals", "credentials", "cred_users", "heap", "strict"), OLDEST),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all of a kernel's guest tests, so that they share its guests."""
    for item in items:
        name = getattr(item, "callspec", None) and item.callspec.params.get("stock")
        if name and item.get_closest_marker("guest"):
            item.add_marker(pytest.mark.xdist_group(name))
            if item.get_closest_marker("soak"):
                continue
            if IN_CI_ONLY_ON.get(item.path.stem.removeprefix("test_"), name) != name:
                item.add_marker(pytest.mark.boots)
            # `validate` and the matrix show the default seals in CI.
            if item.callspec.params.get("is_sealed") is False:
                item.add_marker(pytest.mark.boots)


def pytest_addoption(parser):
    parser.addoption("--support-table", action="store_true", help="Write the matrix's results.")
    parser.addoption("--fuzz", type=int, default=1, help="Fuzz so many times as long.")


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("support_table"):
        kinds = (terminalreporter.stats.get(kind, ()) for kind in ("passed", "failed", "error"))
        support_table.write([report for reports in kinds for report in reports])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", "a skipped test is a failed test"
    if report.failed:
        for name, value in getattr(item, "funcargs", {}).items():
            if hasattr(value, "console"):
                report.sections.append((f"console of {name}", value.console()[-6000:]))
    return report


@pytest.fixture(scope="session", params=list(kernel_list()))
def stock(request):
    return StockKernel.fetch(request.param)


@pytest.fixture(scope="session")
def newest():
    """For tests that gain nothing from a second kernel."""
    return StockKernel.fetch(list(kernel_list())[-1])


@pytest.fixture(scope="session")
def oldest():
    """Its modules are not compressed, so looking through them is quick."""
    return StockKernel.fetch(OLDEST)


@pytest.fixture(scope="session")
def kernel(stock):
    return load_kernel(stock.vmlinuz)


@pytest.fixture(scope="session")
def tree(stock):
    return ModuleTree.scan(stock.modules)


@pytest.fixture(scope="session")
def machine_for(tmp_path_factory):
    made = {}

    def make(stock):
        if stock not in made:
            folder = tmp_path_factory.mktemp("bundle")
            fixtures = [str(stock.fixture(name)) for name in ISOLATED_FIXTURES]
            made[stock] = make_bundles(stock, [*ISOLATED, *fixtures], folder)
        return made[stock]

    return make


@pytest.fixture(scope="session")
def machine(stock, machine_for):
    return machine_for(stock)


@pytest.fixture(scope="session")
def running(stock):
    """A kernel's guests by name, each with what ends it."""
    found = {}
    yield found
    for _, stack in found.values():
        stack.close()


@pytest.fixture
def guests(stock, machine, running):
    """Guests by name."""

    def get(name, mode=None, **settings):
        forget_if_dead(running, name)
        if name not in running:
            with ExitStack() as stack:
                root = guest_root(stock, machine)
                guest = stack.enter_context(boot_qemu(machine.kernel, root, **settings))
                attach_symbols(guest, machine)
                if mode:
                    machine.start(guest, mode)
                running[name] = guest, stack.pop_all()
        return running[name][0]

    yield get
    for guest, _ in running.values():
        with suppress(KofferdamError, OSError):
            guest.pause()


@pytest.fixture
def plain(guests):
    """The stock kernel with the vendor's modules."""
    return guests("plain", Mode.STOCK)


@pytest.fixture
def guarded(guests):
    """The retrofitted kernel, enforcing, with every module of the bundle loaded."""
    return guests("guarded", Mode.ENFORCE)


@pytest.fixture
def preemptible(guests):
    """Like `guarded`, with full preemption and four-level paging. Its modules stay loaded."""
    return guests("preemptible", Mode.ENFORCE, options="preempt=full no5lvl")


@pytest.fixture
def bare(guests):
    """The stock kernel with nothing of the bundle loaded. It is put back so after each test."""
    guest = guests("bare")
    yield guest
    guest.attempt(
        "umount /mnt; for patch in /sys/kernel/livepatch/vendor*; do echo 0 >$patch/enabled; done;"
        f"rmmod {' '.join(ISOLATED_FIXTURES)} vfat fat loop dummy; kofferdam-ctl revert"
    )
