"""The verdicts of `kofferdam validate`, and the comparisons that need no guest."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import zip_longest
from typing import Any, NamedTuple

from kofferdam.bundle.gate_profile import Profile
from kofferdam.lifter.modules.crossings import Route, Way
from kofferdam.validation.guests.guest import Result
from kofferdam.validation.guests.machine import violations_in

LINES_SHOWN = 12
LOG_LINE = re.compile(r"<(\d+)>(?:\[[\d. ]+\] )?(.*)")
WARNING_LEVEL = 4
# Log messages whose appearance depends on the emulator's speed.
TIMING = re.compile(
    r"hrtimer: interrupt took|clocksource:|perf: interrupt took|hogged CPU|RT throttling"
    r"|DL replenish lagged|callbacks suppressed"
)
# Deprecation warnings to a program. Whether a timed program triggers one depends on speed too.
DEPRECATED = re.compile(r"(?i)deprecated.*\bpid\b|\bpid\b.*deprecated")
# Messages caused by loading the monitor and the fault module. Violations have their own check.
OURS = re.compile(r"kofferdam|due to kernel taint|TAINT_LIVEPATCH")
# The kernel prints these only for the first tainting module, which under a bundle is Kofferdam's.
FIRST_TAINT = re.compile(r"loading out-of-tree module taints kernel|module verification failed")
VARIES = re.compile(r"\b[0-9a-f]{8}(-[0-9a-f]{4,12}){4}\b|\btmp\.\w+|\w*\d\w*")
COUNTERS = "cat /proc/net/snmp /proc/net/snmp6 /proc/vmstat; grep . /sys/class/net/*/statistics/*"
# Error counters that do not depend on timing. UDP's InErrors does: it counts a full socket's drops.
ERRORS = re.compile(r"^(?!Udp\w*InErrors).*In\w*Err(or)?s$|[rt]x_errors$|^oom_kill$")
# Bit numbers in /proc/sys/kernel/tainted.
BAD_TAINTS = {"machine check": 4, "bad page": 5, "oops": 7, "warning": 9, "soft lockup": 14}


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


class Check(NamedTuple):
    group: str
    name: str
    verdict: Verdict
    detail: str = ""


def judged(group: str, name: str, problems: Sequence[str], otherwise: str = "") -> Check:
    if not problems:
        return Check(group, name, Verdict.PASSED, otherwise)
    more = [f"and {len(problems) - LINES_SHOWN} more"] if len(problems) > LINES_SHOWN else []
    return Check(group, name, Verdict.FAILED, "\n".join([*problems[:LINES_SHOWN], *more]))


def list_doubtful(events: Iterable[Mapping[str, Any]]) -> Check:
    """Doubtful accesses give the stock result, so they are listed and fail nothing."""
    lines = [
        f"{e['compartment']}: {e['access']} of {e['target']} from {e['caller']}"
        for e in events
        if e["kind"] == "doubtful"
    ]
    said = f"reported and allowed: {len(lines) or 'none'}"
    return Check("monitor", "doubtful", Verdict.PASSED, "\n".join([said, *lines]))


def _differences(stock: str, retrofit: str) -> Iterator[str]:
    """Compare line by line, since a real diff of long outputs can take hours."""
    for pair in zip_longest(stock.split("\n"), retrofit.split("\n")):
        if pair[0] != pair[1]:
            sides = zip(("stock:    ", "retrofit: "), pair, strict=True)
            yield from (side + line for side, line in sides if line is not None)


def compare_results(name: str, stock: Result, retrofit: Result) -> Check:
    """Compare a workload's status and output. Standard error is for what may differ."""

    def failure(result: Result, where: str) -> list[str]:
        return [f"{where} it ends with status {result.status}", *result.stderr.splitlines()[-3:]]

    if stock.status:
        return judged("workload", name, failure(stock, "it proves nothing: even on stock"))
    problems = failure(retrofit, "under the bundle") if retrofit.status else []
    if stock.stdout != retrofit.stdout:
        problems += _differences(stock.stdout, retrofit.stdout)
    *others, last = stock.stdout.splitlines() or ["no output"]
    same = f"the same {len(others) + 1} lines of output, ending in: {last}" if others else last
    return judged("workload", name, problems, same)


def _messages(log: str) -> dict[str, tuple[int, str]]:
    """Group a log's messages by their text without numbers. Each has its level and one example."""
    lines = [match for line in log.splitlines() if (match := LOG_LINE.match(line))]
    # The lines of one message have the same level and time.
    advice = {line[0].removesuffix(line[2]) for line in lines if DEPRECATED.search(line[2])}
    return {
        VARIES.sub("#", line[2]): (int(line[1]) % 8, line[2])
        for line in lines
        if not any(ignored.search(line[2]) for ignored in (TIMING, OURS, FIRST_TAINT))
        and line[0].removesuffix(line[2]) not in advice
    }


def compare_logs(stock: str, retrofit: str) -> Check:
    """Compare two `dmesg -r` logs. A warning on one side only fails; lesser lines are counted."""
    before, after = _messages(stock), _messages(retrofit)
    alone = [
        *((*after[kind], "only under the bundle") for kind in after if kind not in before),
        *((*before[kind], "only on stock") for kind in before if kind not in after),
    ]
    problems = [f"{side}: {text}" for level, text, side in alone if level <= WARNING_LEVEL]
    shared = len(before.keys() & after.keys())
    detail = f"{shared} kinds of message on both sides; {len(alone)} on one only, and no warning"
    return judged("kernel", "log", problems, detail)


def read_counters(text: str, taint: int) -> Counter[str]:
    """The kernel's counts of errors, from what COUNTERS prints."""
    found = Counter({f"taint: {name}": taint >> bit & 1 for name, bit in BAD_TAINTS.items()})
    rows = [line.replace(":", " ").split() for line in text.splitlines()]
    for above, row in zip([[], *rows], rows, strict=False):
        # /proc/net/snmp has a row of names above each row of numbers.
        names = [row[0]] if len(row) == 2 else [f"{row[0]}{name}" for name in above[1:]]
        for name, value in zip(names, row[1:], strict=False):
            if ERRORS.search(name) and value.isdigit():
                found[name.removeprefix("/sys/class/net/")] = int(value)
    return found


def compare_counters(stock: Counter[str], retrofit: Counter[str]) -> Check:
    problems = [
        f"{name} is {stock[name]} on stock, and {retrofit[name]} under the bundle"
        for name in sorted({*stock, *retrofit})
        if bool(stock[name]) != bool(retrofit[name])
    ]
    return judged("kernel", "counters", problems, f"{len(stock)} counts of errors agree")


def _entries(module: Mapping[str, Any]) -> Iterator[Any]:
    """A module's entries, without its init and exit functions."""
    return (e for e in module["entries"] if {Way.INIT.value, Way.EXIT.value}.isdisjoint(e["ways"]))


def _gates(module: Mapping[str, Any], profile: Profile) -> dict[str, dict[str, bool]]:
    """Whether each entry ran, whoever called it, and each exit but paravirt calls was taken."""
    name = module["name"]
    exits = (gate["target"] for gate in module["exits"] if gate["route"] != Route.PARAVIRT.value)
    return {
        "entries": {e["function"]: profile.runs[name, e["function"]] > 0 for e in _entries(module)},
        "exits": {target: profile.calls[name, target] > 0 for target in exits},
    }


def coverage(table: Mapping[str, Any], profile: Profile) -> dict[str, Any]:
    """Which gates were used, by compartment. `table` is the bundle's sgt.json."""
    gates = {module["name"]: _gates(module, profile) for module in table["modules"]}
    found = {}
    for compartment in table["compartments"]:
        own = {name: gates[name] for name in compartment["modules"]}
        every = [
            used for kinds in own.values() for kind in kinds.values() for used in kind.values()
        ]
        found[compartment["name"]] = {
            "entered": any(any(kinds["entries"].values()) for kinds in own.values()),
            "percent": round(100 * sum(every) / max(len(every), 1), 1),
            "modules": {
                name: {
                    kind: {
                        "exercised": [gate for gate, used in listed.items() if used],
                        "idle": [gate for gate, used in listed.items() if not used],
                    }
                    for kind, listed in kinds.items()
                }
                for name, kinds in own.items()
            },
        }
    return found


def judge_coverage(
    found: Mapping[str, Any], least: float, least_entered: int | None = None
) -> Iterator[Check]:
    """Judge each compartment's coverage. With `least_entered`, only that many must be entered."""

    def share(gates: Mapping[str, list[str]]) -> str:
        return f"{len(gates['exercised'])} of {len(gates['exercised']) + len(gates['idle'])}"

    if least_entered is not None:
        total, found = len(found), {name: item for name, item in found.items() if item["entered"]}
        said = f"{len(found)} of {total} were entered"
        problems = [f"{said}, and {least_entered} must be"] * (len(found) < least_entered)
        yield judged("coverage", "compartments", problems, f"{said}; nothing is shown of the rest")
    for name, item in found.items():
        lines = [
            f"{module}: {share(kinds['entries'])} entries and {share(kinds['exits'])} exits"
            for module, kinds in item["modules"].items()
        ]
        problems = []
        if not item["entered"]:
            problems = [
                "no workload entered it, so nothing is shown of it; give one with --workload"
            ]
        elif item["percent"] < least:
            problems = [
                f"{item['percent']:g}% of its gates were used, and {least:g}% must be",
                *lines,
            ]
        detail = "\n".join([f"{item['percent']:g}% of its gates were used", *lines])
        yield judged("coverage", name, problems, detail)


def judge_refusals(name: str, events: Sequence[Mapping[str, Any]]) -> Check:
    """Judge the events that a --refused script caused. Only checks and blocks have a `line`."""
    refused = violations_in(event for event in events if "line" in event)
    problems = violations_in(event for event in events if "line" not in event)
    problems += ["no check or block refused it"] * (not refused)
    return judged("refused", name, problems, "\n".join(dict.fromkeys(refused)))


def _rule_name(rule: Mapping[str, Any]) -> str:
    subject = f"{rule['subject']} of " * bool(rule["subject"])
    module = f" [{rule['module']}]" * bool(rule["module"])
    place = rule.get("origin", f"line {rule['line']}")
    return f"{rule['kind']} {subject}{rule['function']}{module} ({place})"


def judge_rules(
    before: Sequence[Mapping[str, Any]],
    after: Sequence[Mapping[str, Any]],
    least_evaluated: int | None = None,
) -> Iterator[Check]:
    """Judge whether each rule ran, from the rules in `status` before and after the workloads.

    With `least_evaluated`, only that many must have run.
    """
    blocked, evaluated = set(), 0
    for first, last in zip(before, after, strict=True):
        name, function = _rule_name(last), (last["module"], last["function"])
        if "evaluations" not in last:
            yield Check("rule", name, Verdict.SKIPPED, "this bundle cannot count; make it again")
            continue
        count = last["evaluations"] - first["evaluations"]
        evaluated += count > 0
        option = "--refused" if last["kind"] == "block" else "--workload or --refused"
        idle = f"no workload evaluated it, so nothing is shown of it; give one with {option}"
        if count > 0:
            yield Check("rule", name, Verdict.PASSED, f"calls that it judged: {count}")
        elif function in blocked:
            yield Check("rule", name, Verdict.SKIPPED, "a block of its function comes first")
        else:
            yield Check(
                "rule", name, Verdict.FAILED if least_evaluated is None else Verdict.SKIPPED, idle
            )
        if last["kind"] == "block":
            blocked.add(function)
    if least_evaluated:
        said = f"{evaluated} of {len(after)} were evaluated"
        problems = [f"{said}, and {least_evaluated} must be"] * (evaluated < least_evaluated)
        yield judged("coverage", "rules", problems, said)
