"""`kofferdam report`: one page, with nothing to fetch, about a bundle and its results."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import jinja2
from markupsafe import Markup

from kofferdam import __version__
from kofferdam.bundle.gate_profile import Profile
from kofferdam.bundle.manifest import OUTDATED, Bundle
from kofferdam.report import charts, gates, picture
from kofferdam.support import host
from kofferdam.support.errors import printable
from kofferdam.validation.bench import output

PAGE = host.PACKAGE / "report/page"
CLAIMS = host.PACKAGE / "gatekeeper/ctl/invariants.json"


def _invariants(bundle: Bundle, validation: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """As `status` gave them in the guest, or else the most that this bundle could give."""
    if validation and validation["status"]:
        return dict(validation["status"]["invariants"])
    found = {}
    reports = bundle.manifest["policy"].get("reports_doubtful")
    for name, claim in json.loads(CLAIMS.read_text()).items():
        traits, reporting = claim["traits"], claim.get("reporting_shortfall")
        shortfall = reporting if reporting and reports else claim["shortfall"]
        found[name] = {"title": claim["title"], "state": "partial", "reason": shortfall}
        if "views" in traits and not bundle.programs:
            found[name] |= {"state": "off", "reason": "programs are not confined"}
        if not bundle.needs_keys and ("needs_keys" in traits or "rules" in traits):
            found[name] |= {"state": "off", "reason": "no module is isolated"}
        if "rules" in traits and not bundle.isolated and bundle.functions:
            found[name] |= {"state": "partial", "reason": "only checks and blocks hold"}
    return found


def _as_text(value: object) -> object:
    """Make a name's control characters visible.

    Jinja's escaping then keeps it from being markup.
    """
    is_plain = isinstance(value, str) and not isinstance(value, Markup)
    return printable(str(value)) if is_plain else value


def _inlined(name: str) -> dict[str, Markup]:
    """A file's text, and its digest for the Content-Security-Policy, which allows nothing else."""
    text = (PAGE / name).read_text()
    digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return {"text": Markup(text), "digest": Markup(f"'sha256-{digest}'")}


def render(bundle: Bundle, results: Mapping[str, Mapping[str, Any]]) -> str:
    validation, bench = results.get("validate"), results.get("bench")
    counted = [Profile.of_json(item["gates"]) for item in results.values() if item.get("gates")]
    profile = sum(counted, Profile())
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = "{:,}".format
    return environment.get_template("report.html").render(
        version=__version__,
        style=_inlined("report.css"),
        script=_inlined("report.js"),
        bundle=bundle,
        outdated=OUTDATED,
        is_counted=profile != Profile(),
        map=picture.draw(bundle.table, profile),
        gates=list(gates.gates(bundle, profile)),
        validated=gates.validated(validation["coverage"] if validation else {}),
        risks=gates.riskiest(bundle, profile),
        rewrites=bundle.rewrites,
        invariants=_invariants(bundle, validation),
        validation=validation,
        coverage=validation and charts.coverage(validation["coverage"]),
        bench=bench,
        overheads=bench and charts.overheads(bench["benchmarks"]),
        figures=output.figures,
        explanation=output.explanation,
        remarks=output.remarks,
        caption=output.caption,
        is_over=output.is_over,
    )
