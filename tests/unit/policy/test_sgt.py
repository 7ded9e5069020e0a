"""Compartments, keys, kinds of gate, and the table's own checks."""

from dataclasses import replace

import jsonschema
import pytest

from kofferdam.bundle.manifest import schema
from kofferdam.lifter.modules.crossings import lift_module
from kofferdam.lifter.modules.imports import Providers
from kofferdam.sgt import keys
from kofferdam.sgt.allocators import Way
from kofferdam.sgt.build import build_sgt
from kofferdam.sgt.keys import Key
from kofferdam.sgt.table import GateKind, describe
from kofferdam.support.errors import KofferdamError
from tests.harness.bundles import ISOLATED


@pytest.fixture(scope="session")
def build(kernel, tree):
    def run(names, placed=None):
        providers = Providers(kernel, (source.module for source in tree.closure(names).values()))
        lifted = [lift_module(kernel, tree.load(n).module, providers.stack_slots) for n in names]
        return build_sgt(providers, lifted, placed or {})

    return run


@pytest.fixture(scope="session")
def sgt(build):
    return build(ISOLATED)


def kinds(sgt, name):
    module = next(module for module in sgt.modules if module.name == name)
    return {gate.name: gate.kind for gate in module.exits}


def writable(rights):
    return {key for key in range(keys.KEY_COUNT) if not rights >> 2 * key & 3}


def test_rights():
    for key in keys.COMPARTMENT_KEYS:
        assert writable(keys.compartment_rights(key)) == {Key.HEAP, Key.SHARED, key}
        assert keys.compartment_rights(key) >> 2 * Key.CODE & keys.ACCESS_DISABLE
    assert writable(keys.CORE_RIGHTS) == {Key.HEAP, Key.CORE, Key.SHARED, *keys.COMPARTMENT_KEYS}
    assert writable(keys.READER_RIGHTS) == writable(keys.CORE_RIGHTS)
    assert writable(keys.MONITOR_RIGHTS) == writable(keys.CORE_RIGHTS) | {Key.MONITOR}


def test_modules_that_share_memory_share_a_compartment(sgt):
    groups = {c.name: c.modules for c in sgt.compartments}
    assert groups["fat"] == ("fat", "vfat")
    assert groups["nf_tables"] == ("nf_tables", "nfnetlink")
    assert [groups[name] for name in ("loop", "dummy")] == [("loop",), ("dummy",)]


def test_kinds_of_exit_gate(sgt):
    fat = kinds(sgt, "fat")
    assert fat["memcpy"] is fat["memset"] is GateKind.HELPER
    assert fat["kfree"] is fat["mutex_lock"] is GateKind.BORROW
    assert kinds(sgt, "loop")["misc_register"] is GateKind.SWITCH
    assert kinds(sgt, "vfat")["fat_attach"] is GateKind.HELPER
    # On no list: proved to write only where its caller points.
    assert kinds(sgt, "dummy")["ether_setup"] is GateKind.HELPER


def test_allocators_are_known_by_their_prototypes(sgt):
    gates = {m.name: [g for g in m.exits if g.allocator] for m in sgt.modules}
    ways = {name: {gate.allocator.way for gate in found} for name, found in gates.items()}
    assert ways["fat"] >= {Way.KMALLOC, Way.NEW_CACHE, Way.SCRATCH, Way.END_CACHE}
    # A variadic call may have more stack arguments than the monitor passes on.
    unknown = (gate for gate in gates["nf_tables"] if gate.allocator.way is Way.UNKNOWN)
    assert {gate.name for gate in unknown} == {"kasprintf"}
    plain = next(g for g in gates["nf_tables"] if g.name.removesuffix("_noprof") == "__kmalloc")
    assert (plain.allocator.size, plain.allocator.flags, plain.kind) == (0, 1, GateKind.BORROW)


def test_what_stays_in_the_general_heap_is_listed_with_its_callers(sgt):
    module = next(module for module in sgt.modules if module.name == "virtio_net")
    listed = {name: callers for name, _, callers in module.general_heap()}
    assert listed["alloc_etherdev_mqs"] == ["virtnet_probe"]
    assert not any("kmalloc" in name for name in listed)


def test_a_policy_can_part_and_join(build):
    sgt = build(["fat", "vfat", "loop"], {"fat": "lower", "loop": "lower", "vfat": "upper"})
    assert [c.modules for c in sgt.compartments] == [("fat", "loop"), ("vfat",)]
    assert kinds(sgt, "vfat")["fat_attach"] is GateKind.SWITCH
    (joined,) = build(["fat", "vfat"], {"vfat": "mine"}).compartments
    assert (joined.name, joined.modules) == ("mine", ("fat", "vfat"))


def test_grants_cover_only_what_is_written_by_name(build, sgt):
    (module,) = build(["nf_nat_tftp"]).modules
    assert module.grants == (("nf_nat_tftp_hook", 0, 8),)
    assert [
        m.name for m in sgt.modules if m.name in ("fat", "vfat", "virtio_net") and m.grants
    ] == []


def test_an_unsound_table_cannot_be_made(sgt):
    first, second, *rest = sgt.compartments
    module = sgt.modules[0]
    for change in (
        {"compartments": (first, second._replace(key=first.key), *rest)},
        {"compartments": (first._replace(key=Key.MONITOR), second, *rest)},
        {"compartments": (second, *rest)},
        {"modules": (replace(module, exits=module.exits[1:]), *sgt.modules[1:])},
    ):
        with pytest.raises(KofferdamError, match="unsound"):
            replace(sgt, **change)


def test_the_description_fits_its_schema(sgt):
    jsonschema.validate(describe(sgt), schema("sgt"))
