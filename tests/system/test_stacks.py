"""Stacked storage, networks and failures give the stock result with every module isolated."""

import pytest

from kofferdam.validation.guests.stock import StockKernel, kernel_list
from tests.harness.systems.stack_runner import SCENARIOS, Rig, Way

pytestmark = [pytest.mark.guest, pytest.mark.stacks]

KERNELS = kernel_list("stacks")
# CI runs these on the newest kernel.
SHORT = (
    "failure/thin-on-degraded-raid5",
    "network/ipsec-gcm",
    "network/ktls",
    "storage/binfmt-misc",
    "storage/crypt-ciphertext",
    "storage/ext4-journal",
    "storage/zram-xfs",
)


IN_CI = (Way.REWRITTEN, Way.ATTACHED, Way.ATTACHED_SOFTWARE)
WAYS = [
    pytest.param(way, marks=[pytest.mark.wide] * (way not in IN_CI))
    for way in Way
    if way is not Way.STOCK
]


def cases():
    for release in KERNELS:
        for scenario in sorted({*SCENARIOS, *SHORT}):
            marks = [pytest.mark.xdist_group(f"stacks-{release}")]
            marks += [pytest.mark.wide] * (release != KERNELS[-1] or scenario not in SHORT)
            yield pytest.param(release, scenario, marks=marks)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """A kernel's outcomes in one way, for all of its scenarios that pytest has selected."""
    selected = [
        item.callspec.params
        for item in request.session.items
        if getattr(item, "function", None) is test_same_as_stock
    ]
    rigs, found = {}, {}

    def get(release, way):
        if release not in rigs:
            rigs[release] = Rig(StockKernel.fetch(release), tmp_path_factory.mktemp("stacks"))
        if (release, way) not in found:
            # If no guest comes up, the first test says why, and the others do not try again.
            found[release, way] = {}
            names = sorted({each["scenario"] for each in selected if each["release"] == release})
            found[release, way].update(rigs[release].run(way, names))
        return found[release, way]

    return get


@pytest.mark.parametrize(("release", "scenario"), list(cases()))
@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.value)
def test_same_as_stock(way, release, scenario, outcomes):
    expected = outcomes(release, Way.STOCK)[scenario]
    assert expected.faults == [], f"on stock:\n{expected.log}"
    outcome = outcomes(release, way)[scenario]
    for access in outcome.allowed:
        print("allowed:", access)
    assert outcome.faults == [], outcome.log
    assert outcome.output == expected.output
