"""The report in a real browser. test_guest_evidence.py gives it results."""

import json
import shutil

import pytest

from kofferdam.bundle import results
from kofferdam.bundle.manifest import Bundle
from kofferdam.retrofit.command import make_bundle
from kofferdam.support import host
from tests.harness.browser import opened, rows
from tests.harness.cli import assert_refused, kofferdam

# One worker takes them all, and so makes the bundle once.
pytestmark = pytest.mark.xdist_group("report")

HOSTILE = "</script></td></svg><img/src=x/onerror=alert(1)>{{7*7}}&amp;\x1b"
SHOWN = HOSTILE.replace("\x1b", r"\x1b")
POLICY = """
format = 1
[compartment.faulty]
modules = ["vendor_fault"]
deny_calls = ["__request_module"]
[compartment.base]
modules = ["fat"]
[compartment.names]
modules = ["vfat"]
"""


@pytest.fixture(scope="module")
def bundle(newest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    renamed = folder / "vendor_busy.ko"
    rename = f"--redefine-sym=comes_back={HOSTILE}"
    host.run("objcopy", rename, newest.fixture("vendor_busy"), renamed)
    (folder / "policy").write_text(POLICY)
    files = [renamed, *map(newest.fixture, ("vendor_fault", "vendor_hidden"))]
    make_bundle(newest.given, [*map(str, files)], folder / "policy", folder / "b")
    return Bundle.open(folder / "b")


@pytest.fixture(scope="module")
def page(bundle):
    path = bundle.folder.with_name("report.html")
    assert kofferdam("report", bundle.folder, "-o", path).returncode == 0
    with opened(path) as page:
        yield page


def test_the_picture_has_each_compartment_and_the_calls_between_them(page, bundle):
    names = page.locator("#map .compartment .name").all_text_contents()
    assert names == [item["name"] for item in bundle.table["compartments"]]
    assert page.locator("#map .arc title").all_text_contents() == ["names to base"]
    assert page.locator("#map .arc path").bounding_box()["height"] > 10


def test_searching_the_gates(page, bundle):
    total = sum(len(m["entries"]) + len(m["exits"]) for m in bundle.table["modules"])
    assert len(rows(page, "gates")) == total
    search = page.get_by_label("Search the gates")
    search.fill("RATELIMIT vendor_busy")
    assert rows(page, "gates") == [["vendor_busy", "exit", "net_ratelimit", "borrow", "direct"]]
    assert page.locator("#gates output").inner_text() == f"1 of {total}"
    search.fill("")
    assert len(rows(page, "gates")) == total


def test_a_name_from_a_binary_stays_text(page):
    assert ["vendor_busy", "entry", SHOWN, "switch", "callback"] in rows(page, "gates")
    assert any(SHOWN in row[0] for row in rows(page, "rewrites"))
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def test_each_rewritten_instruction_is_shown_before_and_after(page, bundle):
    listed = rows(page, "rewrites")
    tactics = json.loads((bundle.folder / "tactics.json").read_text())["tactics"]
    for owner in ("vmlinux", "vendor_hidden"):
        own = (row for row in listed if row[0].startswith(f"{owner}:"))
        shown = [row for row in own if row[1] not in ("gate", "hook", "checked store")]
        assert len(shown) == sum(tactics[owner].values()) > 0
        assert all(before and after and before != after for *_, before, after in shown)
    texts = ["gate", "call net_ratelimit", "call __kofferdam_borrow_net_ratelimit"]
    assert texts in [row[1:] for row in listed]


def test_risky_imports_say_whether_the_policy_denies_them(page):
    assert ["vendor_fault", "__request_module", "can load modules", "denied"] in rows(
        page, "imports"
    )


def test_nothing_is_claimed_that_was_not_seen(page):
    assert page.locator("#verdict").inner_text() == "Validation: not run"
    assert "None of it has been seen in force" in page.locator("#invariants").inner_text()
    states = {row[0]: row[2] for row in rows(page, "invariants")}
    assert (len(states), set(states.values()), states["I7"]) == (9, {"partial", "off"}, "off")


def test_results_of_another_bundle_or_a_later_release_are_refused(bundle, tmp_path):
    machine = {"cpu": "", "virtual": False, "attached": False}
    sound = results.heading("bench", bundle) | {"method": "time", "machine": machine}
    for change, words in (
        ({"bundle": sound["bundle"] | {"policy": "0" * 32}}, "for another bundle"),
        ({"skipped": 10**400}, "no run can give"),
        ({"format": 2}, "has format 2"),
        ({"benchmarks": [{"name": 1}]}, "damaged"),
    ):
        (tmp_path / "bench.json").write_text(json.dumps(sound | {"benchmarks": []} | change))
        result = kofferdam("report", bundle.folder, "--results", tmp_path, "-o", tmp_path / "page")
        assert_refused(result, 2, "bench.json", words)
        assert not (tmp_path / "page").exists()


def test_a_bundle_of_the_first_release_opens_with_a_warning(bundle, tmp_path):
    old = shutil.copytree(bundle.folder, tmp_path / "old")
    manifest = json.loads((old / "manifest.json").read_text())
    del manifest["policy"]["reports_doubtful"], manifest["policy"]["summary"]
    (old / "manifest.json").write_text(json.dumps(manifest))
    for folder, warnings in ((bundle.folder, 0), (old, 1)):
        result = kofferdam("report", folder, "-o", tmp_path / "page.html")
        assert (result.returncode, result.stderr.count("make it again")) == (0, warnings)
