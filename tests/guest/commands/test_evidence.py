"""`validate`, `bench` and `report` as an operator runs them, and the recorded costs."""

import re
from xml.etree import ElementTree

import pytest

from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.guests.machine import Machine
from kofferdam.validation.guests.qemu import boot_qemu
from tests.harness import baseline
from tests.harness.browser import opened, rows
from tests.harness.bundles import ISOLATED, NEWEST, OLDEST
from tests.harness.cli import document, kofferdam

pytestmark = pytest.mark.guest

BOOTS_MORE = 3
BREAKS_FAT = """
format = 1
[[block]]
function = "fat_setattr"
returns = "-EPERM"
"""
DROPS_THE_KEYS = """
[ -e /proc/kofferdam ] || exit 0
kofferdam-ctl apply --gates-only >&2
echo '<3>a complaint' >/dev/kmsg
"""


def only_on(name):
    return pytest.mark.parametrize("stock", [name], indirect=True)


def script(path, text):
    path.write_text(f"#!/bin/sh\nset -e\n{text}\n")
    return path


def failures(found):
    checks = (check for check in found["checks"] if check["verdict"] == "failed")
    return {f"{check['group']} {check['name']}": check["detail"] for check in checks}


@pytest.fixture(scope="session")
def bundle(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evidence") / "bundle"
    make_bundle(stock.given, ISOLATED, None, folder)
    return folder


@pytest.fixture(scope="session")
def benchmarks(bundle):
    result = kofferdam("bench", bundle, "-o", bundle.with_name("results"))
    assert result.returncode == 0, result.stderr
    assert "This is a model" in result.stdout
    found = document((bundle.with_name("results") / "bench.json").read_text(), "bench")
    return {row["name"]: row for row in found["benchmarks"]}


@pytest.mark.ci_kernel(NEWEST)
def test_no_counted_figure_is_worse_than_recorded(bundle, benchmarks, request):
    recorded = baseline.load()[request.node.callspec.params["stock"]]
    assert recorded.keys() == benchmarks.keys()

    def over(rows):
        found = {r["name"]: list(baseline.regressions(recorded[r["name"]], r)) for r in rows}
        return {name: problems for name, problems in found.items() if problems}

    # Chance adds raises to all rounds of some boots, as when a timer is queued beside a static one.
    # Only such a count is repeated. One that is over with no more raises fails, in any boot.
    counted = benchmarks
    for _ in range(BOOTS_MORE):
        left = over(counted.values())
        if not left or not all(baseline.has_more_raises(recorded[n], counted[n]) for n in left):
            break
        print("counting again:", left)
        again = kofferdam("bench", bundle, "--only", ",".join(left), "--json")
        counted = {row["name"]: row for row in document(again.stdout, "bench")["benchmarks"]}
    assert over(counted.values()) == {}


@pytest.mark.ci_kernel(NEWEST)
def test_the_profile_adds_up_and_the_work_goes_through_the_modules(benchmarks):
    for row in benchmarks.values():
        counts = row["retrofit"]
        added = sum(row["profile"]["added_cycles"].values())
        assert added == pytest.approx(counts["cycles"] - row["stock"]["cycles"], abs=20)
        assert row["stock"]["pkrs_writes"] == 0
        assert bool(row["modules"]) == (row["group"] != "system")
        # A new process gets a cred, which takes PKRS writes.
        has_writes = bool(row["modules"]) or row["name"] in ("fork", "exec")
        assert (counts["pkrs_writes"] > 1) == has_writes
    assert [benchmarks[name]["retrofit"]["pkrs_writes"] for name in ("read", "write")] == [0, 0]
    assert {"nf_tables", "virtio_net"} <= set(benchmarks["nginx-ipv6"]["modules"])
    assert {"fat", "loop"} <= set(benchmarks["fio-vfat"]["modules"])
    # One page fault, and two switches for a round trip, are known without counting.
    assert benchmarks["fault"]["stock"]["faults"] == pytest.approx(1, abs=0.05)
    assert benchmarks["pipe"]["stock"][baseline.SWITCHES] == pytest.approx(2, abs=0.05)


@only_on(NEWEST)
def test_a_sound_bundle_passes_and_the_report_shows_it(stock, bundle, benchmarks, tmp_path):
    own = script(tmp_path / "own", "cat note; grep -l 0x1005 /sys/bus/pci/devices/*/device")
    (tmp_path / "note").write_text("copied\n")
    results, junit = bundle.with_name("results"), tmp_path / "junit.xml"
    extras = ("--workload", own, "--copy", tmp_path / "note", "--min-coverage", 15)
    device = ("--qemu-arg", "-device", "--qemu-arg", "virtio-rng-pci")
    result = kofferdam("validate", bundle, *extras, *device, "--junit", junit, "-o", results)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"kernel log: [1-9]\d* kinds of message on both", result.stdout)
    assert "workload own: the same 2 lines" in result.stdout
    found = document((results / "validate.json").read_text(), "validate")
    assert {check["verdict"] for check in found["checks"]} == {"passed"}
    groups = {check["group"] for check in found["checks"]}
    assert groups == {"workload", "monitor", "kernel", "coverage", "witness", "faults"}
    entries = found["coverage"]["fat"]["modules"]["fat"]["entries"]
    assert "fat_write_begin" in entries["exercised"]
    assert "fat_get_parent" in entries["idle"]
    assert len(ElementTree.parse(junit).findall(".//testcase")) == len(found["checks"])

    made = kofferdam("report", bundle, "--results", results, "-o", tmp_path / "report.html")
    assert made.returncode == 0, made.stderr
    with opened(tmp_path / "report.html") as page:
        assert page.locator("#verdict").inner_text() == "Validation: passed"
        assert len(rows(page, "validation")) == len(found["checks"])
        used = {row[2]: row[5] for row in rows(page, "gates") if row[1] == "entry"}
        names = ("fat_alloc_inode", "fat_get_parent", "dummy_init_module")
        assert [used[name] for name in names] == ["exercised", "idle", "not counted"]
        assert "This is a model" in page.locator("#cost").inner_text()
        bars = [bar.bounding_box()["width"] for bar in page.locator("#cost .bar").all()]
        longest = max(benchmarks.values(), key=lambda row: row["overhead_percent"])
        assert bars.index(max(bars)) == list(benchmarks).index(longest["name"])
        assert "virtio_net to nf_tables" in page.locator("#map .arc title").all_text_contents()


@only_on(OLDEST)
@pytest.mark.boots
def test_a_bundle_that_is_broken_on_purpose_fails(stock, tmp_path):
    (tmp_path / "policy").write_text(BREAKS_FAT)
    modules = ["fat", "vfat", str(stock.fixture("bystander"))]
    make_bundle(stock.given, modules, tmp_path / "policy", tmp_path / "bundle")
    last = script(tmp_path / "last", DROPS_THE_KEYS)
    result = kofferdam("validate", tmp_path / "bundle", "--workload", last, "--json")
    found = document(result.stdout, "validate")
    assert (result.returncode, found["passed"]) == (1, False)
    failed = failures(found)
    assert "under the bundle it ends with status" in failed["workload attributes"]
    assert "block of fat_setattr" in failed["monitor events"]
    assert "only under the bundle: a complaint" in failed["kernel log"]
    assert "no workload entered it" in failed["coverage bystander"]
    assert "writing the core's data is not stopped" in failed["faults fat"]
    assert {"witness CPUs", "witness code", "witness data"} <= failed.keys()
    assert {"coverage fat", "workload last"}.isdisjoint(failed)


@pytest.mark.boots
@pytest.mark.parametrize("way", ["--attach", "--gates-only", "--software"])
def test_other_ways_to_apply(bundle, way):
    result = kofferdam("validate", bundle, way)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ("there are no keys" in result.stdout) == (way == "--gates-only")
    assert ("not software checks" in result.stdout) == (way == "--software")


@pytest.mark.boots
def test_a_users_own_benchmark(bundle, tmp_path):
    own = script(tmp_path / "rules", "nft 'add table t; delete table t'")
    result = kofferdam("bench", bundle, "--workload", own, "--only", "own", "--json")
    (row,) = document(result.stdout, "bench")["benchmarks"]
    assert (row["name"], row["modules"]) == ("rules", ["nf_tables", "nfnetlink"])
    assert row["overhead_percent"] > 0


@pytest.mark.boots
def test_the_kit_times_a_machine_and_leaves_it_as_it_was(bundle, tmp_path):
    """The guest stands in for a machine with PKS, so the times themselves mean nothing."""
    made = kofferdam("bench", bundle, "--kit", tmp_path / "kit", "--rounds", "2")
    assert (made.returncode, "set ROUNDS" in made.stderr) == (0, True)
    machine = Machine.of(bundle)
    with boot_qemu(machine.kernel, machine.root_with([tmp_path / "kit"])) as guest:
        times = guest.run("SCALE=1 ROUNDS=1 kit/run /bundle", 1200)
        assert guest.run("ip netns; ls /tmp; grep kofferdam /proc/modules || true") == ""
    (tmp_path / "times").write_text(times)
    result = kofferdam("bench", bundle, "--times", tmp_path / "times", "-o", tmp_path / "results")
    assert "say nothing of hardware" in result.stdout, result.stderr
    found = document((tmp_path / "results/bench.json").read_text(), "bench")
    assert [row["name"] for row in found["benchmarks"]] == list(baseline.load()[NEWEST])
    options = ("--results", tmp_path / "results", "-o", tmp_path / "report.html")
    assert kofferdam("report", bundle, *options).returncode == 0


@pytest.mark.soak
def test_stress_ng_gives_the_stock_results(bundle):
    result = kofferdam("validate", bundle, "--suite")
    print(result.stdout)
    assert result.returncode == 0, result.stdout + result.stderr
    passed, total = re.search(r"ok +workload stress-ng: .* (\d+) of (\d+) ", result.stdout).groups()
    assert int(passed) > int(total) / 2 > 50
