"""The monitor's decision whether a domain may make an access, built for the host."""

import ctypes
import re
from itertools import product

import pytest

from kofferdam.kallsyms import elf
from kofferdam.rewriter.monitor.build import COMMON_FLAGS, INCLUDE_FLAGS, KERNEL_FLAGS
from kofferdam.rewriter.monitor.sources import MONITOR
from kofferdam.support import host

UNIT = MONITOR / "judge/decide.c"


def enumerators(name, prefix):
    body = re.search(rf"enum {name} {{(.*?)}}", UNIT.with_suffix(".h").read_text(), re.DOTALL)[1]
    return [word.lower() for word in re.findall(rf"^\t{prefix}(\w+),", body, re.MULTILINE)]


TARGETS = enumerators("kd_target", "KD_TARGET_")
FACTS = enumerators("kd_fact", "KD_FACT_")
VERDICTS = enumerators("kd_verdict", "KD_")
GIVEN = ("is_write", "in_compartment", "is_strict", "trace_is_trusted")
CORE = "trace_is_trusted"
GUARDED = "in_compartment trace_is_trusted"
STRICT = "in_compartment is_strict"


class Facts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint) for name in ("target", "known", "holding")]


def mask(names):
    return sum(1 << FACTS.index(name) for name in set(names))


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """One call: the verdict, and the fact that it asks for if that is "undecided"."""
    path = tmp_path_factory.mktemp("decide") / "decide.so"
    host.run("gcc", *COMMON_FLAGS, *INCLUDE_FLAGS, "-Werror", "-shared", "-fPIC", UNIT, "-o", path)
    function = ctypes.CDLL(path).kd_decide
    function.argtypes = [Facts, ctypes.POINTER(ctypes.c_uint)]

    def call(target, known):
        missing = ctypes.c_uint()
        holding = mask(name for name, holds in known.items() if holds)
        verdict = function(Facts(TARGETS.index(target), mask(known), holding), missing)
        return VERDICTS[verdict], FACTS[missing.value]

    return call


@pytest.fixture(scope="module")
def paths(step):
    """Every way to a verdict: the target, the facts that were learnt, and the verdict."""

    def explore(target, known):
        verdict, missing = step(target, known)
        if verdict != "undecided":
            yield target, known, verdict
            return
        assert missing not in known
        for holds in (False, True):
            yield from explore(target, known | {missing: holds})

    starts = [dict(zip(GIVEN, v, strict=True)) for v in product((False, True), repeat=len(GIVEN))]
    return [path for target in TARGETS for start in starts for path in explore(target, start)]


def decide(step, target, holding):
    """The verdict if only these facts hold, and the facts that were asked for."""
    known = {name: name in holding.split() for name in GIVEN}
    while (answer := step(target, known))[0] == "undecided":
        known[answer[1]] = answer[1] in holding.split()
    return answer[0], list(known)[len(GIVEN) :]


@pytest.mark.parametrize(
    ("target", "holding", "verdict"),
    [
        ("data", f"{GUARDED} is_write", "allow_doubtful"),
        ("data", f"{GUARDED} is_write closed", "refuse"),
        ("data", f"{GUARDED} is_write refuses_doubtful", "refuse"),
        ("data", f"{GUARDED} is_write closed may_be_others", "allow_doubtful"),
        ("data", f"{GUARDED} is_write closed may_be_others refuses_doubtful", "refuse"),
        ("data", f"{GUARDED} is_write closed handed_over", "allow"),
        ("data", f"{GUARDED} is_write closed granted", "allow"),
        ("data", f"{GUARDED} is_write closed diverted", "allow"),
        ("data", f"{GUARDED} is_write closed kernels_own_write", "allow"),
        ("data", f"{GUARDED} is_write closed shared_by_owner", "allow"),
        ("data", f"{GUARDED} is_write closed borrowed", "allow_as_core"),
        ("data", f"{STRICT} is_write", "refuse"),
        ("data", f"{STRICT} is_write granted", "allow"),
        ("data", f"{STRICT} is_write borrowed shared_by_owner", "refuse"),
        ("data", f"{STRICT} is_write kernels_own_write", "refuse"),
        ("data", f"{STRICT} is_write kernels_own_write trace_is_trusted", "allow"),
        ("code", GUARDED, "allow_doubtful"),
        ("code", f"{GUARDED} overrun", "allow"),
        ("code", f"{GUARDED} refuses_doubtful", "refuse"),
        ("code", f"{GUARDED} refuses_doubtful own_code", "allow_doubtful"),
        ("code", f"{CORE} refuses_doubtful by_reader", "allow"),
        ("code", f"{CORE} is_write by_reader own_code", "refuse"),
        ("code", f"{CORE} is_write by_trusted_module", "allow"),
        ("code", f"{STRICT} by_reader by_trusted_module", "refuse"),
        ("page_table", f"{CORE} is_write", "allow"),
        ("page_table", f"{GUARDED} is_write granted handed_over", "refuse"),
        ("page_table", f"{GUARDED} is_write borrowed", "allow_as_core"),
        ("page_table", f"{GUARDED} is_write diverted", "allow"),
        ("page_table", f"{GUARDED} is_write diverted diverted_leaf", "refuse"),
        ("page_table", f"{GUARDED} is_write sets_own_entry", "allow_doubtful"),
        ("page_table", f"{GUARDED} is_write sets_own_entry refuses_doubtful", "refuse"),
    ],
)
def test_verdict(step, target, holding, verdict):
    assert decide(step, target, holding)[0] == verdict


def test_common_accesses_need_few_facts(step):
    assert decide(step, "data", f"{GUARDED} is_write borrowed")[1] == ["borrowed"]
    assert decide(step, "code", f"{CORE} by_reader")[1] == ["by_reader"]
    assert decide(step, "page_table", f"{CORE} is_write")[1] == []
    assert decide(step, "data", f"{GUARDED} is_write granted")[1][-1] == "granted"
    assert {"may_be_others", "handed_over"}.isdisjoint(decide(step, "data", GUARDED)[1])


def test_what_holds_whatever_the_other_facts(paths):
    for target, known, verdict in paths:
        if target == "forbidden":
            assert verdict == "refuse"
        if verdict == "allow_as_core":
            assert known["borrowed"]
            assert not known["is_strict"]
        if verdict == "allow_doubtful":
            assert not known["refuses_doubtful"] or (target == "code" and known["own_code"])
        if target == "code" and known["is_write"] and verdict != "refuse":
            assert known["by_trusted_module"]
        if not known["trace_is_trusted"]:
            assert {"kernels_own_write", "by_reader", "by_trusted_module"}.isdisjoint(known)
    assert {fact for _, known, _ in paths for fact in known} == set(FACTS)


def test_it_calls_nothing_and_keeps_no_state(tmp_path):
    host.run("gcc", *KERNEL_FLAGS, *INCLUDE_FLAGS, "-c", UNIT, "-o", tmp_path / "unit.o")
    unit = elf.parse_elf((tmp_path / "unit.o").read_bytes())
    assert {s.name for s in unit.symbols if s.section == elf.SHN_UNDEF} == {""}
    sizes = host.run("size", tmp_path / "unit.o").splitlines()[1].split()
    assert sizes[1:3] == ["0", "0"]
