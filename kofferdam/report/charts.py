"""Lay out the report's bar charts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kofferdam.validation.bench.output import is_over, percent

# The length of the longest bar.
WIDTH = 380


class Bar(NamedTuple):
    title: str
    label: str
    length: float
    is_bad: bool
    # The position of the target's mark on the bar.
    mark: float | None = None


def overheads(benchmarks: Sequence[Mapping[str, Any]]) -> list[Bar]:
    rows = [row for row in benchmarks if row["overhead_percent"] is not None]
    amounts = (row[key] or 0 for row in rows for key in ("overhead_percent", "target_percent"))
    scale = WIDTH / max(1, *amounts, 1)
    return [
        Bar(
            row["title"],
            percent(row["overhead_percent"]),
            round(scale * max(row["overhead_percent"], 0), 1),
            is_over(row),
            row["target_percent"] and round(scale * row["target_percent"], 1),
        )
        for row in rows
    ]


def coverage(compartments: Mapping[str, Any]) -> list[Bar]:
    return [
        Bar(
            name,
            percent(item["percent"]) if item["entered"] else "never entered",
            round(WIDTH * item["percent"] / 100, 1),
            not item["entered"],
        )
        for name, item in compartments.items()
    ]
