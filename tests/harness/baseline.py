"""The recorded costs that CI compares `bench` with, and their tables in performance.md.

`python -m tests.harness.baseline [KERNEL...]` counts again, on every stock kernel unless some are
named, and rewrites both.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kofferdam.retrofit.command import make_bundle
from kofferdam.support import host
from kofferdam.validation.bench.model import own_instructions
from kofferdam.validation.bench.output import is_over
from kofferdam.validation.guests.stock import StockKernel, kernel_list
from tests.harness.bundles import ISOLATED, NEWEST
from tests.harness.repository import DATA, doc_page

Row = Mapping[str, Any]
Baseline = Mapping[str, Mapping[str, Row]]

FILE, PAGE = DATA / "baseline.json", doc_page("performance.md")
KEPT = ("title", "group", "stock", "retrofit", "overhead_percent", "target_percent")
TOLERANCE = 1.05
# What rounding and a chance interrupt may add to each figure.
SLACK = {"instructions of gates and monitor": 10, "PKRS writes": 0.3, "faults": 0.15}
SWITCHES, SWITCHES_SLACK = "address_space_switches", 0.3
# These benchmarks copy and start a program that uses the host's libc, so their work varies.
OF_THE_HOST = ("fork", "exec")
CAUSES = {"pkrs_writes": "PKRS writes", "gates": "Gates", "monitor": "Monitor", "faults": "Faults"}


def load() -> dict[str, dict[str, Row]]:
    """The recorded rows, by kernel and then by benchmark."""
    return dict(json.loads(FILE.read_text()))


def _added(row: Row) -> dict[str, float]:
    faults = row["retrofit"]["faults"] - row["stock"]["faults"]
    figures = own_instructions(row), row["retrofit"]["pkrs_writes"], max(faults, 0)
    return dict(zip(SLACK, figures, strict=True))


def regressions(recorded: Row, row: Row) -> Iterator[str]:
    """Compare what the bundle adds to the stock kernel's counts of the same run."""
    stock, growth = row["stock"], 1.0
    if row["name"] in OF_THE_HOST:
        growth = max(1, *(stock[n] / recorded["stock"][n] for n in ("instructions", "faults")))
    for figure, now in _added(row).items():
        limit = TOLERANCE * growth * _added(recorded)[figure] + SLACK[figure]
        if now > limit:
            yield f"{row['name']} adds {now:g} {figure}, and may add {limit:g}"
    # This catches what is added outside the gates and the monitor.
    own = growth * own_instructions(recorded)
    for figure, more in (("instructions", own), (SWITCHES, SWITCHES_SLACK)):
        if (now := row["retrofit"][figure]) > TOLERANCE * stock[figure] + more:
            yield f"{row['name']} has {now:g} {figure}, and stock has {stock[figure]:g}"


def has_more_raises(recorded: Row, row: Row) -> bool:
    """Whether the bundle adds more faults than recorded, as each raise of rights takes one."""
    then, now = (each["retrofit"]["faults"] - each["stock"]["faults"] for each in (recorded, row))
    return bool(now > then)


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (titles, ["---"] * len(titles), *rows))


def _cells(row: Row) -> list[str]:
    own, writes, faults = _added(row).values()
    overhead = f"{round(row['overhead_percent'], 1) + 0:.1f}"
    return [
        *(f"{count:,.0f}" for count in (row["stock"]["instructions"], own)),
        *(f"{round(count, 1) + 0:g}" for count in (writes, faults)),
        f"**{overhead}**" if is_over(row) else overhead,
    ]


def with_tables(page: str, baseline: Baseline) -> str:
    counts, cycles = [], []
    for name, row in baseline[NEWEST].items():
        columns = zip(*(_cells(baseline[kernel][name]) for kernel in kernel_list()), strict=True)
        cells = map(" / ".join, columns)
        counts.append([f"`{name}`", row["title"], *cells, str(row["target_percent"])])
        if row["group"] != "system":
            added = row["profile"]["added_cycles"]
            cycles.append([f"`{name}`", *(f"{round(added[cause]):,}" for cause in CAUSES)])
    figures = ("Stock instructions", "Added by gates and monitor", "PKRS writes", "Faults added")
    for titles, rows in (
        (("Benchmark", "Operation", *figures, "Overhead, %", "Target"), counts),
        (("Added cycles", *CAUSES.values()), cycles),
    ):
        (old,) = re.findall(rf"(?m)^\| {titles[0]} \| {titles[1]} .*\n(?:\|.*\n)*", page)
        page = page.replace(old, _table(titles, rows))
    return page


def count(kernel: str) -> list[Row]:
    with host.scratch() as folder:
        make_bundle(StockKernel.fetch(kernel).given, ISOLATED, None, folder / "bundle")
        output = host.run(sys.executable, "-m", "kofferdam", "bench", folder / "bundle", "--json")
    return list(json.loads(output)["benchmarks"])


def record(kernel: str, rows: Iterable[Row]) -> None:
    baseline = load()
    baseline[kernel] = {
        row["name"]: {key: row[key] for key in KEPT}
        | {"profile": {"added_cycles": row["profile"]["added_cycles"]}}
        for row in rows
    }
    page = with_tables(PAGE.read_text(), baseline)
    FILE.write_text(json.dumps(baseline, indent=1) + "\n")
    PAGE.write_text(page)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(kernel_list()):
        sys.exit(f"no stock kernel is named {min(unknown)}; give {' or '.join(kernel_list())}")
    for name in sys.argv[1:] or kernel_list():
        record(name, count(name))
