"""The boots of the matrix, and the table in compatibility.md that its results become."""

import re
from typing import NamedTuple

from kofferdam.validation.guests.stock import kernel_list
from tests.harness.repository import doc_page

LEAN = "6.1-lean"
PASSES, FAILS, NOT_OFFERED, UNTESTED = "passes", "**fails**", "not offered", "untested"
NO_HOTPLUG, REFUSED = "passes, without hotplug", "**refused**"
# A CPU that needs page-table isolation and call depth tracking, and clears buffers with VERW.
SKYLAKE = "max,vendor=GenuineIntel,family=6,model=85"


class Boot(NamedTuple):
    name: str
    shows: tuple[str, ...]
    options: str = ""
    cpu: str = "max"


BOOTS = (
    Boot("plain", ("five levels",)),
    Boot("preemptible", ("four levels", "preempt=full"), "no5lvl preempt=full"),
    Boot(
        "mitigated",
        ("pti=on", "retbleed=stuff"),
        "pti=on spectre_v2=retpoline retbleed=stuff",
        SKYLAKE,
    ),
)


def _row(name, reports):
    release, cells = UNTESTED, []
    for boot in BOOTS:
        own = [report for report in reports if f"[{name}-{boot.name}]" in report.nodeid]
        found = {key: value for report in own for key, value in report.user_properties}
        release = f"`{found['release']}`" if "release" in found else release
        for option in boot.shows:
            failed = any(report.failed for report in own)
            cells.append(FAILS if failed else found.get("cells", {}).get(option, UNTESTED))
    return [name, release, *cells]


def write(reports):
    """Rewrite the table from pytest's reports. A boot that was not run is marked untested."""
    titles = ["Kernel", "Release", *(option for boot in BOOTS for option in boot.shows)]
    rows = [titles, ["---"] * len(titles)]
    rows += (_row(name, reports) for name in (*kernel_list("matrix"), LEAN))
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page = doc_page("compatibility.md")
    page.write_text(re.sub(r"(?m)^\| Kernel \| Release .*\n(\|.*\n)*", table, page.read_text()))
