"""The benchmarks on a real machine: the kit that runs them there, and the times that come back."""

from __future__ import annotations

import hashlib
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kofferdam.bundle import results
from kofferdam.bundle.manifest import MANIFEST, Bundle
from kofferdam.inputs.files import read_file
from kofferdam.support import host
from kofferdam.support.errors import InputError, reading
from kofferdam.validation.bench.suite import BENCHMARKS, OWN, Benchmark, own_benchmark, write_kit

FORMAT = 1
PASSES = ("stock", "retrofit")
RUN_AGAIN = "save all that the kit's `run` prints"

# A count, and the nanoseconds that it took.
Window = tuple[int, int]


def make_kit(bundle: Bundle, benchmarks: Sequence[Benchmark], folder: Path) -> None:
    results.check_destination(folder / "run", bundle)
    with reading(folder):
        if folder.exists() and any(folder.iterdir()):
            raise InputError("exists and is not empty; choose another --kit")
        with host.staged(folder.resolve()) as staging:
            write_kit(benchmarks, bundle.isolated, staging)


def _slopes(windows: Sequence[Window], benchmark: Benchmark) -> list[float]:
    """Nanoseconds for each operation, in each round.

    A user's script runs once, whatever the count.
    """
    return [
        (long - short) / (1 if benchmark.group == OWN else many - few)
        for (few, short), (many, long) in zip(windows[1::2], windows[2::2], strict=True)
    ]


def _row(
    bundle: Bundle, name: str, passes: Mapping[str, Sequence[Window]], *, software: bool
) -> dict[str, Any]:
    benchmark = next((item for item in BENCHMARKS if item.name == name), own_benchmark(name))
    sides = {}
    for side in PASSES:
        slopes = _slopes(passes[side], benchmark)
        figures = statistics.median(slopes), min(slopes), max(slopes)
        sides[side] = {
            key: round(value, 1)
            for key, value in zip(("nanoseconds", "least", "most"), figures, strict=True)
        }
    medians = (sides[side]["nanoseconds"] for side in PASSES)
    return benchmark.describe(bundle, *medians, software=software) | sides


def _document(bundle: Bundle, lines: Sequence[Any]) -> dict[str, Any]:
    header, *windows, status = lines
    if header["format"] != FORMAT:
        raise InputError(f"has format {header['format']!r:.20}, and this release reads {FORMAT}")
    if header["bundle"] != hashlib.sha256(read_file(bundle.folder / MANIFEST)).hexdigest():
        raise InputError("these times are for another bundle; give the one that was run")
    if status["mode"] != "enforce" or status["problems"] or status["counters"]["violations"]:
        raise InputError("the bundle was not in force throughout, or stopped some of the work")
    found: dict[str, dict[str, list[Window]]] = {}
    for window in windows:
        passes = found.setdefault(str(window["benchmark"]), {side: [] for side in PASSES})
        passes[window["pass"]].append((int(window["count"]), int(window["nanoseconds"])))
    if not found:
        raise InputError(f"holds no times; {RUN_AGAIN}")
    states = (m["state"] for c in status["compartments"].values() for m in c["modules"].values())
    software = bool(status.get("software"))
    return results.heading("bench", bundle) | {
        "method": "time",
        "software": software,
        "machine": {
            "cpu": str(header["cpu"]),
            "virtual": bool(header["virtual"]),
            "attached": "attached" in states,
        },
        "benchmarks": [
            _row(bundle, name, passes, software=software) for name, passes in found.items()
        ],
    }


def read_times(bundle: Bundle, path: Path) -> dict[str, Any]:
    with reading(path):
        try:
            return _document(bundle, [json.loads(line) for line in read_file(path).splitlines()])
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"not the times of a whole run; {RUN_AGAIN}") from error
