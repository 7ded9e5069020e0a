"""`make slow`: run the tiers that CI has no time for, one after another, and sum them up."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import TypedDict

import click

FOLDER = Path("build/slow")
RESULTS = FOLDER / "results.json"


class Result(TypedDict):
    passed: bool
    seconds: int


def _log_of(tier: str) -> Path:
    return FOLDER / f"{tier}.log"


def _run(tier: str) -> Result:
    click.echo(f"{time.strftime('%H:%M')} make {tier} >{_log_of(tier)}")
    start = time.monotonic()
    with _log_of(tier).open("wb") as log:
        done = subprocess.run(["make", tier], stdout=log, stderr=log, check=False)
    return {"passed": done.returncode == 0, "seconds": round(time.monotonic() - start)}


def _line(tier: str, result: Result | None) -> str:
    if result is None:
        return f"{tier:12} not run"
    verdict = "passed" if result["passed"] else "FAILED"
    return f"{tier:12} {verdict}  {timedelta(seconds=result['seconds'])!s:>8}  {_log_of(tier)}"


@click.command()
@click.option("--resume", is_flag=True, help="Keep the earlier results of the tiers that passed.")
@click.argument("tiers", nargs=-1, required=True)
def main(resume: bool, tiers: tuple[str, ...]) -> None:
    """Run `make TIER` for each tier, going on after a failure."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    earlier: dict[str, Result] = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results = {
        tier: result
        for tier, result in earlier.items()
        if tier not in tiers or (resume and result["passed"])
    }
    try:
        for tier in tiers:
            if tier not in results:
                results[tier] = _run(tier)
                RESULTS.write_text(json.dumps(results))
    finally:
        RESULTS.write_text(json.dumps(results))
        click.echo("\n".join(["", *(_line(tier, results.get(tier)) for tier in tiers)]))
    sys.exit(not all(results[tier]["passed"] for tier in tiers))


if __name__ == "__main__":
    main()
