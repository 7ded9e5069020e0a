"""The results of `kofferdam validate` as text, and as JUnit's XML."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from xml.etree import ElementTree

from kofferdam.support.errors import printable
from kofferdam.validation.validate.checks import Verdict

MARKS = {Verdict.PASSED: "ok", Verdict.FAILED: "FAILED", Verdict.SKIPPED: "skipped"}
INDENT = max(map(len, MARKS.values())) + 2
ELEMENTS = {Verdict.PASSED: "system-out", Verdict.FAILED: "failure", Verdict.SKIPPED: "skipped"}


def _details(check: Mapping[str, str]) -> list[str]:
    return [printable(line) for line in check["detail"].split("\n")]


def text_lines(document: Mapping[str, Any]) -> Iterator[str]:
    for check in document["checks"]:
        first, *rest = _details(check)
        title = printable(f"{check['group']} {check['name']}")
        yield f"{MARKS[check['verdict']]:{INDENT}}{title}{': ' * bool(first)}{first}"
        yield from (f"{'':{INDENT}}  {line}" for line in rest)
    totals = Counter(check["verdict"] for check in document["checks"])
    counted = ", ".join(f"{totals[verdict]} {verdict}" for verdict in Verdict if totals[verdict])
    if document["passed"]:
        yield f"Passed ({counted}). That says nothing of the gates that were not used."
    else:
        yield f"FAILED ({counted}). Do not apply this bundle yet."


def junit_xml(document: Mapping[str, Any]) -> bytes:
    totals = Counter(check["verdict"] for check in document["checks"])
    counts = {
        "tests": str(totals.total()),
        "failures": str(totals[Verdict.FAILED]),
        "errors": "0",
        "skipped": str(totals[Verdict.SKIPPED]),
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", counts, name="kofferdam validate")
    for check in document["checks"]:
        name, details = printable(check["name"]), _details(check)
        case = ElementTree.SubElement(suite, "testcase", classname=check["group"], name=name)
        message = {} if check["verdict"] == Verdict.PASSED else {"message": details[0]}
        ElementTree.SubElement(case, ELEMENTS[check["verdict"]], message).text = "\n".join(details)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"
