"""The results of `kofferdam bench` as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kofferdam.support.errors import printable
from kofferdam.validation.bench.model import own_instructions

Row = Mapping[str, Any]

WIDTH = 132
CAUSES = {
    "pkrs_writes": "PKRS writes",
    "gates": "gates",
    "faults": "faults",
    "monitor": "the monitor",
    "other_code": "other code",
    "address_space_switches": "address-space switches",
}
COUNTED = {"pkrs_writes": "PKRS\nwrites", "faults": "Faults", "address_space_switches": "Switches"}
NAMES_SHOWN = 5


def is_over(row: Row) -> bool:
    overhead, target = row["overhead_percent"], row["target_percent"]
    return bool(overhead is not None and target is not None and overhead > target)


def caption(document: Row) -> list[str]:
    """The lines that say how the figures were obtained. Every display of them shows these."""
    if document["method"] == "model":
        return list(document["assumptions"])
    machine = document["machine"]
    lines = [f"Times on {machine['cpu']}: the median of the rounds, with the least and the most."]
    if machine["virtual"]:
        lines.append("That machine is virtual. If it is emulated, they say nothing of hardware.")
    if machine["attached"]:
        lines.append("Some modules were attached, which costs more than loading them rewritten.")
    return lines


def percent(value: float) -> str:
    return f"{round(value, 1) + 0:.1f}%"


def figures(row: Row) -> dict[str, str]:
    """A benchmark's figures, by column title."""
    before, after = row["stock"], row["retrofit"]
    if "nanoseconds" in before:
        spread = "{nanoseconds:,.0f} ({least:,.0f} to {most:,.0f})"
        found = {"Stock ns": spread.format(**before), "Retrofit ns": spread.format(**after)}
    else:
        found = {
            "Stock\ninstructions": f"{before['instructions']:,.0f}",
            "Added\ninstructions": f"{round(after['instructions'] - before['instructions']):,}",
            "Of gates\nand monitor": f"{round(own_instructions(row)):,}",
        }
        for name, title in COUNTED.items():
            was, now = (round(side[name], 1) + 0 for side in (before, after))
            found[title] = f"{was:g} to {now:g}" if was and was != now else f"{now:g}"
    overhead, target = row["overhead_percent"], row["target_percent"]
    title = "Overhead" if "nanoseconds" in before else "Modelled\noverhead"
    return found | {
        title: "" if overhead is None else percent(overhead),
        "Target": "" if target is None else f"{'over ' * is_over(row)}{target}%",
    }


def explanation(row: Row) -> Iterator[str]:
    profile = row["profile"]
    added = sorted(profile["added_cycles"].items(), key=lambda item: -item[1])
    causes = (
        f"{cycles:,.0f} for {CAUSES.get(name, name)}" for name, cycles in added if cycles >= 1
    )
    yield f"{row['name']} adds these cycles: {', '.join(causes)}"
    for title, key, amount in (
        ("entries", "entries", "calls"),
        ("instructions", "functions", "added_instructions"),
    ):
        if items := profile[key][:NAMES_SHOWN]:
            listed = (f"{item['function']} {item[amount]:,g}" for item in items)
            yield f"  {title}: {', '.join(listed)}"


def remarks(document: Row) -> Iterator[str]:
    for row in document["benchmarks"]:
        if row["group"] != "system" and row.get("modules") == []:
            yield f"{row['name']} enters none of the bundle's modules."
    for name, why in document.get("skipped", {}).items():
        yield f"{name} was not run: {why}."


def show(document: Row) -> None:
    rows = document["benchmarks"]
    console = Console(width=WIDTH, markup=False, highlight=False, emoji=False)
    titles = figures(rows[0]) if rows else ()
    columns = (Column(title, justify="right", no_wrap=True) for title in titles)
    table = Table("Each operation", *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(printable(row["title"]), *figures(row).values())
    console.print(table)
    lines = [line for row in rows if "profile" in row and is_over(row) for line in explanation(row)]
    lines += remarks(document)
    for line in (*lines, *([""] if lines else []), *caption(document)):
        console.print(printable(line), soft_wrap=True)
