"""Entries that need no switch, and what a profile changes in the table."""

import json
import re
from dataclasses import replace
from itertools import product

import pytest

from kofferdam.bundle.gate_profile import Profile
from kofferdam.inputs.tree import load_module
from kofferdam.lifter.modules.crossings import lift_module
from kofferdam.lifter.modules.imports import Providers
from kofferdam.pipeline.stages import claim_for
from kofferdam.retrofit.tune import read_profile, tuning_for
from kofferdam.rewriter.rewrite import rewrite_module
from kofferdam.rewriter.verify.module import find_problems
from kofferdam.sgt.build import build_sgt
from kofferdam.sgt.enforcement import cheaper_in_software, estimates, with_software
from kofferdam.sgt.keys import Level
from kofferdam.sgt.table import GateKind
from kofferdam.sgt.tuning import Neighbour, Tuning
from kofferdam.support import host
from tests.harness.cli import assert_refused, kofferdam


@pytest.fixture
def build(kernel, tree):
    def run(modules, placed=None, **settings):
        modules = [tree.load(m).module if isinstance(m, str) else m for m in modules]
        known = tree.closure(m.name for m in modules if m.name in tree.paths)
        providers = Providers(kernel, [*(source.module for source in known.values()), *modules])
        lifted = [lift_module(kernel, module, providers.stack_slots) for module in modules]
        return build_sgt(providers, lifted, placed or {}, **settings)

    return run


@pytest.fixture
def busy(stock):
    return load_module(stock.fixture("vendor_busy")).module


def without_a_switch(gates):
    return {entry.function.name for entry in gates.entries if not gates.switches_for(entry)}


def test_only_an_entry_that_writes_nothing_needs_no_switch(build, busy):
    assert without_a_switch(build([busy]).modules[0]) == {"only_reads", "reads_code"}


def test_beside_a_strict_compartment_every_entry_switches(build, busy):
    sgt = build([busy, "dummy"], {"dummy": "net"}, levels={"net": Level.STRICT})
    assert not any(map(without_a_switch, sgt.modules))


def test_objdump_sees_no_store_in_the_readers_of_a_stock_module(build, tmp_path):
    gates = next(m for m in build(["nf_tables"]).modules)
    (tmp_path / "module.ko").write_bytes(gates.lifted.module.image)
    listing = host.run("objdump", "-d", "-Mintel", "--no-show-raw-insn", tmp_path / "module.ko")
    bodies = dict(re.findall(r"<([\w.]+)>:\n((?:.+\n)+)", listing))
    store = re.compile(r"\t(?!cmp|test|(cs )?nop|push|i?div|i?mul|bt )[a-z ]+ \w+ PTR (?!\[rsp)")
    readers = without_a_switch(gates)
    assert len(readers) >= 10
    assert [name for name in readers if store.search(bodies[name])] == []
    assert store.search(bodies["nft_do_chain"])


def test_the_verifier_proves_it_again(build, busy, kernel):
    (gates,) = build([busy]).modules
    claimed = tuple(entry._replace(only_reads=True) for entry in gates.entries)
    wrong = replace(gates, lifted=replace(gates.lifted, entries=claimed))
    found = []
    for item in (gates, wrong):
        result = rewrite_module(kernel, item)
        found.append(find_problems(result.image, claim_for(kernel, item, result)))
    assert found[0] == []
    assert len(found[1]) >= 6
    assert all("may write" in problem for problem in found[1])


def test_a_profile_never_gives_a_helper_the_cores_rights(build):
    wanted = Tuning(switched=(("fat", "memcpy"), ("fat", "cont_write_begin")))
    kinds = {gate.name: gate.kind for gate in build(["fat"], tuning=wanted).modules[0].exits}
    assert (kinds["memcpy"], kinds["cont_write_begin"]) == (GateKind.HELPER, GateKind.SWITCH)


@pytest.mark.parametrize(("placed", "count"), [({}, 1), ({"loop": "disks"}, 2)])
def test_regrouping_leaves_alone_what_the_policy_places(build, placed, count):
    sgt = build(["dummy", "loop"], placed, tuning=Tuning(joined=(Neighbour("loop", "dummy", 90),)))
    assert len(sgt.compartments) == count


def test_only_frequent_raises_and_neighbours_count():
    profile = Profile.of_json(
        {
            "calls": {"a": {"often": 100, "seldom": 100, "hardly_called": 5}},
            "raises": {"a": {"often": 60, "seldom": 10, "hardly_called": 5}},
            "crossings": {"a": {"core": 100, "b": 100, "c": 30}},
            "runs": {},
            "entries": {},
        }
    )
    calls = (("a", "hardly_called"), 5), (("a", "often"), 100), (("a", "seldom"), 100)
    raises = (("a", "hardly_called"), 5), (("a", "often"), 60), (("a", "seldom"), 10)
    assert tuning_for(profile, regroup=False) == Tuning(
        (("a", "often"),), (), (("a", 230),), (calls, raises, ())
    )
    assert tuning_for(profile, regroup=True).joined == (Neighbour("a", "b", 43),)


def test_a_profile_chooses_software_checks_for_short_entries_and_keys_for_long_loops(build):
    sgt = build(["dummy", "raid6_pq", "loop", "virtio_net"])
    entered = {
        "dummy": {"dummy_xmit": 1000},
        "raid6_pq": {"raid6_sse22_gen_syndrome": 1000},
        # This has loops too, but most of its stores are outside them.
        "virtio_net": {"virtnet_poll": 1000},
    }
    tables = {"calls": {}, "raises": {}, "crossings": {}, "runs": {}, "entries": entered}
    tuning = tuning_for(Profile.of_json(tables), regroup=False)
    costs = dict(estimates(sgt, tuning))
    assert {name: cost.keys for name, cost in costs.items()} == dict.fromkeys(entered, 420_000)
    assert cheaper_in_software(sgt, tuning) == {"dummy", "virtio_net"}
    # `retrofit` prints the estimates once it has chosen.
    assert dict(estimates(with_software(sgt, {"dummy"}), tuning)) == costs


def test_an_entry_gate_must_switch_exactly_if_the_compartment_has_keys(build, kernel):
    sgt = build(["dummy"])
    ways = [each.modules[0] for each in (sgt, with_software(sgt, {"dummy"}))]
    for built, claimed in product(ways, ways):
        result = rewrite_module(kernel, built)
        problems = find_problems(result.image, claim_for(kernel, claimed, result))
        assert bool(problems) == (built is not claimed)


def test_the_latest_total_stands_and_files_add_up(tmp_path):
    call = {"format": 1, "kind": "observation", "seen": "call", "compartment": "a", "module": "a"}
    lines = (json.dumps(call | {"function": "f", "count": n, "raises": 1}) for n in (2, 8))
    (tmp_path / "events").write_text("\n".join(lines))
    assert read_profile([tmp_path / "events"] * 2).calls == {("a", "f"): 16}


@pytest.mark.parametrize(
    ("content", "words"),
    [("\n", "no counts of gates"), ("nonsense", "line 1"), ('{"kind": "bench"}', "format")],
)
def test_an_unusable_profile_is_refused(tmp_path, content, words):
    (tmp_path / "profile").write_text(content)
    options = ("--isolate", "fat", "--profile", tmp_path / "profile", "-o", tmp_path / "bundle")
    assert_refused(kofferdam("retrofit", *options), 2, tmp_path / "profile", words)
    assert not (tmp_path / "bundle").exists()
