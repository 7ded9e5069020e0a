"""Stock kernels, bundles and guests, each made once and shared by the tests of a kernel."""

import gc
import os
from contextlib import closing
from functools import partial

import pytest

from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.inputs.tree import ModuleTree
from kofferdam.pipeline.stages import GC_THRESHOLD
from kofferdam.rewriter.monitor.build import WERROR_VARIABLE
from kofferdam.validation.guests.machine import Mode
from kofferdam.validation.guests.stock import StockKernel, kernel_list
from tests.harness.bundles import ISOLATED, ISOLATED_FIXTURES, OLDEST, make_bundles
from tests.harness.guests import boot_standard
from tests.harness.pool import Lease, Pool
from tests.harness.systems import matrix_table

gc.set_threshold(GC_THRESHOLD)
os.environ[WERROR_VARIABLE] = "1"

HAS_FAILED = pytest.StashKey[bool]()


def _is_beyond_ci(item, params):
    """Whether a guest test is left to `make boots` for its kernel or its seals."""
    only = item.get_closest_marker("ci_kernel")
    if only and params["stock"] not in only.args:
        return True
    return params.get("is_sealed") and not item.get_closest_marker("sealed_in_ci")


def _start_order(item):
    """xdist takes the longest work first, so that its workers end together on short tests."""
    groups = [mark.args[0] for mark in item.iter_markers("xdist_group")]
    is_kernels_group = any(group in kernel_list() for group in groups)
    return not is_kernels_group, not item.get_closest_marker("guest"), not groups


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """One worker takes all of a kernel's guest tests, so that they share its guests."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if "stock" in params and item.get_closest_marker("guest"):
            item.add_marker(pytest.mark.xdist_group(params["stock"]))
            if not item.get_closest_marker("soak") and _is_beyond_ci(item, params):
                item.add_marker(pytest.mark.boots)
    yield
    if hasattr(config, "workerinput"):
        items.sort(key=_start_order)


def pytest_addoption(parser):
    parser.addoption("--support-table", action="store_true", help="Write the matrix's results.")
    parser.addoption("--fuzz", type=int, default=1, help="Fuzz so many times as long.")


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("support_table"):
        kinds = (terminalreporter.stats.get(kind, ()) for kind in ("passed", "failed", "error"))
        matrix_table.write([report for reports in kinds for report in reports])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", "a skipped test is a failed test"
    if report.failed:
        item.stash[HAS_FAILED] = True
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
    """The oldest kernel's modules are not compressed, so looking through them is quick."""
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
def kernel_pool(stock):
    with closing(Pool()) as pool:
        yield pool


@pytest.fixture(scope="module")
def file_pool(stock):
    with closing(Pool()) as pool:
        yield pool


def _lease(request, pool):
    lease = Lease(pool)
    yield lease
    lease.end(has_passed=HAS_FAILED not in request.node.stash)


@pytest.fixture
def guests(request, kernel_pool):
    """For guests that several files use. They last until the kernel's last test."""
    yield from _lease(request, kernel_pool)


@pytest.fixture
def file_guests(request, file_pool):
    """For guests that only one file uses. They last until the file's last test."""
    yield from _lease(request, file_pool)


@pytest.fixture
def plain(guests, stock, machine):
    """The stock kernel with the vendor's modules."""
    return guests.get("plain", lambda: boot_standard(stock, machine, Mode.STOCK))


@pytest.fixture
def guarded(guests, stock, machine):
    """The retrofitted kernel, enforcing, with every module of the bundle loaded."""
    return guests.get("guarded", lambda: boot_standard(stock, machine, Mode.ENFORCE))


@pytest.fixture
def preemptible(guests, stock, machine):
    """Like `guarded`, with full preemption and four-level paging. Its modules stay loaded."""
    boot = partial(boot_standard, stock, machine, Mode.ENFORCE, options="preempt=full no5lvl")
    return guests.get("preemptible", boot)


def _unload_and_revert(guest):
    guest.attempt(
        "umount /mnt; for patch in /sys/kernel/livepatch/vendor*; do echo 0 >$patch/enabled; done;"
        f"rmmod {' '.join(ISOLATED_FIXTURES)} vfat fat loop dummy; kofferdam-ctl revert"
    )


@pytest.fixture
def bare(guests, stock, machine):
    """The stock kernel with nothing of the bundle loaded, before and after each test."""
    return guests.get("bare", lambda: boot_standard(stock, machine), _unload_and_revert)
