"""The comparisons of `kofferdam validate`, its outputs, and what it and `bench` refuse."""

import json
from xml.etree import ElementTree

import pytest

from kofferdam.bundle.gate_profile import Profile
from kofferdam.validation.guests.guest import Result
from kofferdam.validation.validate import output
from kofferdam.validation.validate.checks import (
    Check,
    Verdict,
    compare_counters,
    compare_logs,
    compare_results,
    coverage,
    judge_coverage,
    judge_rules,
    read_counters,
)
from kofferdam.validation.workloads import catalog
from tests.harness.cli import assert_refused, kofferdam

FINE = Result(0, "one\ntwo\n", "")


@pytest.fixture
def machine(newest, machine_for):
    return machine_for(newest)


@pytest.mark.parametrize(
    ("stock", "retrofit", "verdict", "words"),
    [
        (FINE, FINE._replace(stderr="took 2 s"), "passed", "the same 2 lines"),
        (FINE, Result(0, "one\nthree\n", ""), "failed", "retrofit: three"),
        (FINE, Result(0, "one\ftwo\n", ""), "failed", "stock:    two"),
        (Result(0, "a1\n" * 9999, ""), Result(0, "a2\n" * 9999, ""), "failed", "19986 more"),
        (FINE, FINE._replace(status=137), "failed", "status 137"),
        (Result(1, "", "no tool"), Result(1, "", "no tool"), "failed", "proves nothing"),
    ],
)
def test_results(stock, retrofit, verdict, words):
    check = compare_results("work", stock, retrofit)
    assert check.verdict == verdict
    assert words in check.detail


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("<3>[    9.1] FAT-fs (loop1): bad cluster 0x1f", "passed"),
        ("<6>[    9.1] eth0: link is up", "passed"),
        ("<4>[    9.1] hrtimer: interrupt took 900 ns", "passed"),
        ("<4>[    9.1] eth0: transmit timed out", "failed"),
    ],
)
def test_only_a_warning_of_a_new_kind_fails_the_log(line, verdict):
    both = "<3>[    1.0] FAT-fs (loop0): bad cluster 0x7\n"
    assert compare_logs(both, both + line).verdict == verdict
    assert compare_logs(both + line, both).verdict == verdict


def test_advice_to_a_program_is_ignored_with_all_of_its_lines():
    advice = (
        "<4>[    2.000001] sctp: [Deprecated]: stress (pid 9) Use of int in maxseg socket option.\n"
        "<4>[    2.000001] Use struct sctp_assoc_value instead\n"
    )
    assert compare_logs("", advice).verdict == "passed"
    assert compare_logs("", advice + "<4>[    2.000002] I/O error\n").verdict == "failed"


def test_the_taint_message_goes_to_whichever_module_comes_first():
    line = "<4>[    2.0] {}: loading out-of-tree module taints kernel.\n"
    assert compare_logs(line.format("vendor"), line.format("kofferdam")).verdict == "passed"


@pytest.mark.parametrize(
    ("least", "verdicts"),
    [
        (None, ["passed", "failed", "failed", "skipped"]),
        (0, ["passed", "skipped", "skipped", "skipped"]),
        (1, ["passed", "skipped", "skipped", "skipped", "passed"]),
        (2, ["passed", "skipped", "skipped", "skipped", "failed"]),
    ],
)
def test_a_rule_counts_only_if_a_workload_evaluated_it(least, verdicts):
    def rules(*counts):
        kinds = zip(("check", "check", "block", "check"), "fghh", counts, strict=True)
        common = {"module": None, "subject": "", "line": 2}
        return [{**common, "kind": k, "function": f, "evaluations": n} for k, f, n in kinds]

    checks = judge_rules(rules(1, 5, 0, 0), rules(2, 5, 0, 0), least)
    assert [check.verdict for check in checks] == verdicts


def test_counters_of_errors_must_agree():
    text = "Udp: InErrors InCsumErrors\nUdp: {} {}\n/sys/class/net/eth0/statistics/rx_errors:0\n"
    stock = read_counters(text.format(0, 0), 0)
    assert compare_counters(stock, read_counters(text.format(9, 0), 1 << 12)).verdict == "passed"
    check = compare_counters(stock, read_counters(text.format(5, 2), 1 << 9))
    assert [line.split(" is ")[0] for line in check.detail.splitlines()] == [
        "UdpInCsumErrors",
        "taint: warning",
    ]


def test_loading_a_module_is_not_entering_it(machine):
    profile = Profile()
    profile.runs.update({("bystander", "bystander_init"): 1, ("fat", "fat_write_begin"): 1})
    found = coverage(machine.bundle.table, profile)
    assert found["fat"]["modules"]["fat"]["entries"]["exercised"] == ["fat_write_begin"]
    for least, passing in ((0, ["fat"]), (50, [])):
        checks = judge_coverage(found, least)
        assert [check.name for check in checks if check.verdict == "passed"] == passing


def test_workloads_are_chosen_by_the_bundles_modules(machine):
    chosen, skipped = catalog.choose(machine, [], has_cards=False)
    assert [workload.name for workload in chosen] == ["files", "attributes", "maps", "dummy"]
    assert list(skipped) == ["network"]


def test_what_a_guest_prints_stays_text():
    hostile = "<a b='&'>\x1b[2J\x00"
    checks = [Check("workload", hostile, verdict, f"{hostile}\nmore") for verdict in Verdict]
    document = {"passed": False, "checks": [check._asdict() for check in checks]}
    assert all(line.isprintable() for line in output.text_lines(document))
    (suite,) = ElementTree.fromstring(output.junit_xml(document))
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert suite.find("testcase/failure").get("message") == r"<a b='&'>\x1b[2J\x00"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("validate", "--workload", "missing"), "no such file"),
        (("validate", "--workload", "files"), "another workload has that name"),
        (("validate", "--workload", "a;b"), "rename it"),
        (("validate", "--bochs", "--qemu-arg", "-s"), "cannot go with"),
        (("validate", "--junit", "files/out.xml"), "not a folder"),
        (("validate", "-o", "{bundle}/results"), "lies in the bundle"),
        (("bench", "--only", "nul"), "no benchmark nul"),
        (("bench", "--kit", "."), "not empty"),
        (("bench", "--times", "files"), "not the times of a whole run"),
        (("bench", "--times", "files", "-o", "files"), "this is an input"),
        (("report", "--results", "files", "-o", "page"), "not the results of"),
        (("report", "--results", ".", "-o", "page"), "holds no results"),
        (("report", "--results", "files", "-o", "files"), "this is an input"),
    ],
)
def test_refused_before_any_work(machine, tmp_path, arguments, words):
    for name in ("files", "a;b"):
        (tmp_path / name).write_text(json.dumps({"format": 1}))
    command, *rest = (word.format(bundle=machine.bundle.folder) for word in arguments)
    assert_refused(kofferdam(command, machine.bundle.folder, *rest, cwd=tmp_path), 2, words)
    assert {path.name for path in tmp_path.iterdir()} == {"files", "a;b"}
