"""Lay out the report's picture: the core on the left, and a row for each compartment."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from kofferdam.bundle.gate_profile import Profile
from kofferdam.lifter.modules.crossings import Way
from kofferdam.sgt.rules import CORE

ROW_HEIGHT = 62
# The arcs between compartments start at the boxes' right edge.
RIGHT_EDGE, FIRST_BULGE, BULGE_STEP, WIDEST_BULGE = 620, 40, 22, 150
LONGEST_LABEL = 36


class Box(NamedTuple):
    top: int
    name: str
    subtitle: str
    entries: int
    exits: int
    # How often the compartment was entered and left, in the runs that were counted.
    entered: int
    left: int


class Arc(NamedTuple):
    caller: str
    callee: str
    path: str
    middle: tuple[float, float]
    imports: int
    entered: int


class Picture(NamedTuple):
    height: int
    boxes: list[Box]
    arcs: list[Arc]


def _shortened(text: str) -> str:
    return text if len(text) <= LONGEST_LABEL else f"{text[: LONGEST_LABEL - 1]}…"


def _arc(rows: tuple[int, int]) -> tuple[str, tuple[float, float]]:
    # An arc leaves above a box's middle and arrives below it, so opposite arcs do not overlap.
    start, end = rows[0] * ROW_HEIGHT + 20, rows[1] * ROW_HEIGHT + 36
    bulge = RIGHT_EDGE + min(FIRST_BULGE + BULGE_STEP * abs(rows[0] - rows[1]), WIDEST_BULGE)
    path = f"M{RIGHT_EDGE} {start} C{bulge} {start} {bulge} {end} {RIGHT_EDGE} {end}"
    return path, ((RIGHT_EDGE + 3 * bulge) / 4, (start + end) / 2)


def draw(table: Mapping[str, Any], profile: Profile) -> Picture:
    compartments, modules = table["compartments"], {m["name"]: m for m in table["modules"]}
    rows = {item["name"]: row for row, item in enumerate(compartments)}
    compartment_of = {name: item["name"] for item in compartments for name in item["modules"]}
    exporters = {
        entry["function"]: compartment_of[name]
        for name, module in modules.items()
        for entry in module["entries"]
        if Way.EXPORT.value in entry["ways"]
    }
    imports = Counter(
        (compartment_of[name], exporters.get(target, CORE))
        for name, module in modules.items()
        for target in {gate["target"] for gate in module["exits"]}
    )
    entered: Counter[tuple[str, str]] = Counter()
    for (name, caller), count in profile.crossings.items():
        entered[caller, compartment_of.get(name, CORE)] += count
    boxes = []
    for item in compartments:
        name, own = item["name"], item["modules"]
        way = "software checks" if item.get("software") else f"key {item['key']}, {item['level']}"
        subtitle = f"{way}: {', '.join(own)}"
        calls = (
            count
            for (module, target), count in profile.calls.items()
            if module in own and target not in exporters
        )
        entries = sum(len(modules[module]["entries"]) for module in own)
        counts = entries, imports[name, CORE], entered[CORE, name], sum(calls)
        boxes.append(Box(rows[name] * ROW_HEIGHT, name, _shortened(subtitle), *counts))
    arcs = [
        Arc(*pair, *_arc((rows[pair[0]], rows[pair[1]])), imports[pair], entered[pair])
        for pair in sorted({*imports, *+entered})
        if pair[0] != pair[1] and rows.keys() >= set(pair)
    ]
    return Picture(len(boxes) * ROW_HEIGHT, boxes, arcs)
