"""The comparison with the recorded costs follows the host's libc, and still sees a regression."""

from copy import deepcopy

import pytest

from tests.harness import baseline
from tests.harness.bundles import NEWEST


def recorded_and_new(name):
    recorded = baseline.load()[NEWEST][name]
    return recorded, {"name": name, **deepcopy(recorded)}


def test_the_docs_have_the_recorded_figures():
    page = baseline.PAGE.read_text()
    assert baseline.with_tables(page, baseline.load()) == page


@pytest.mark.parametrize(("name", "passes"), [("fork", True), ("exec", True), ("append", False)])
def test_only_fork_and_exec_may_grow_with_the_stock_kernels_work(name, passes):
    recorded, row = recorded_and_new(name)
    for counts in (row["stock"], row["retrofit"], row["profile"]["added_cycles"]):
        counts |= {figure: 1.3 * value for figure, value in counts.items()}
    assert (list(baseline.regressions(recorded, row)) == []) == passes


@pytest.mark.parametrize("name", ["exec", "append"])
@pytest.mark.parametrize("figure", ["instructions", "pkrs_writes", "faults", baseline.SWITCHES])
def test_more_work_under_the_bundle_alone_is_a_regression(name, figure):
    recorded, row = recorded_and_new(name)
    assert list(baseline.regressions(recorded, row)) == []
    row["retrofit"][figure] = 1.1 * row["retrofit"][figure] + 1
    assert len(list(baseline.regressions(recorded, row))) == 1


def test_so_is_more_work_in_the_monitor():
    recorded, row = recorded_and_new("exec")
    row["profile"]["added_cycles"]["monitor"] *= 1.1
    (found,) = baseline.regressions(recorded, row)
    assert "gates and monitor" in found
