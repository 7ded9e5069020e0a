"""The strict level offline: keys, the escape analysis, gates, grants, and what learn makes."""

import json
from dataclasses import replace

import pytest

from kofferdam.learn.audit import Member, Training
from kofferdam.learn.strict import StrictLearner
from kofferdam.lifter.modules.crossings import lift_module
from kofferdam.lifter.modules.imports import Providers
from kofferdam.pipeline.stages import claim_for
from kofferdam.rewriter.rewrite import rewrite_module
from kofferdam.rewriter.verify.module import find_problems
from kofferdam.sgt.build import build_sgt
from kofferdam.sgt.grouping import group_modules
from kofferdam.sgt.key_assignment import with_keys, with_routines
from kofferdam.sgt.keys import KEY_COUNT, Key, Level
from kofferdam.sgt.policy.parse import parse_policy
from kofferdam.sgt.resolve.grants import resolve_openings
from kofferdam.sgt.rules import WHOLE, Memory
from kofferdam.sgt.table import GateKind
from kofferdam.sgt.tuning import Tuning
from kofferdam.support.errors import InputError, UnsupportedError

NAMES = ("fat", "vfat", "dummy")
PLACED = {"fat": "storage", "vfat": "storage"}
GROUP = 'format = 1\n[compartment.storage]\nmodules = ["fat", "vfat"]\nlevel = "strict"\n'
# Its next line is 7.
GRANT = f'{GROUP}[[grant]]\nfunction = "fat_getattr"\n'


@pytest.fixture(scope="session")
def providers(kernel, tree):
    return Providers(kernel, (source.module for source in tree.closure(NAMES).values()))


@pytest.fixture(scope="session")
def sgt(kernel, tree, providers):
    lifted = [lift_module(kernel, tree.load(n).module, providers.stack_slots) for n in NAMES]
    return build_sgt(providers, lifted, PLACED, {"storage": Level.HIDDEN})


@pytest.fixture
def fat(sgt):
    return next(module for module in sgt.modules if module.name == "fat")


def openings(kernel, sgt, text):
    return resolve_openings(kernel, sgt, parse_policy(text.encode()))


def allowed(rights, bits):
    return {key for key in range(KEY_COUNT) if not rights >> 2 * key & bits}


def test_rights(sgt):
    dummy, storage = sgt.compartments
    assert allowed(storage.rights, 3) == {Key.SHARED, storage.key, storage.open_key}
    assert allowed(dummy.rights, 3) == {Key.HEAP, Key.SHARED, dummy.key}
    assert storage.open_key in allowed(storage.core_rights, 3)
    for rights in (dummy.rights, storage.core_rights):
        assert storage.key not in allowed(rights, 1)


def test_a_strict_compartment_takes_two_keys(providers, tree):
    names = sorted(tree.match("nls_*"))[:6]
    modules = [tree.load(name).module for name in names]
    with pytest.raises(UnsupportedError, match="need 11 of the 10"):
        group_modules(providers, modules, {}, dict.fromkeys(names[:5], Level.STRICT), Tuning())


def test_each_set_of_sharers_has_one_key(kernel, tree, providers):
    names = (*NAMES, "nls_ascii")
    lifted = [lift_module(kernel, tree.load(n).module, providers.stack_slots) for n in names]
    sgt = build_sgt(providers, lifted, PLACED, {"storage": Level.STRICT})
    text = f"""{GROUP}[compartment.storage.shared_with]
        dummy = ["fat_fill_super", "fat_alloc_inode", "vfat"]
        nls-ascii = ["fat_alloc_inode"]"""
    sgt = with_routines(sgt, openings(kernel, sgt, text).routines)
    dummy, nls, storage = sgt.compartments
    assert storage.sharing_groups == (("dummy",), ("dummy", "nls_ascii"))
    one, both = map(storage.key_for, storage.sharing_groups)
    assert allowed(storage.rights, 3) == {Key.SHARED, storage.key, storage.open_key, one, both}
    assert allowed(dummy.rights, 3) == {Key.HEAP, Key.SHARED, dummy.key, one, both}
    assert allowed(nls.rights, 3) == {Key.HEAP, Key.SHARED, nls.key, both}
    assert {(m.name, r.name): len(r.sharers) for m, r in sgt.routines if r.sharers} == {
        ("fat", "fat_fill_super"): 1,
        ("fat", "fat_alloc_inode"): 2,
        ("vfat", "*"): 1,
    }
    with pytest.raises(UnsupportedError, match=r"shared_with.* need 11 of the 10"):
        with_keys([dummy, nls, storage._replace(sharing_groups=tuple((c,) for c in "abcdefg"))])


def test_stores_are_checked_only_in_the_listed_functions(kernel, sgt, fat):
    assert rewrite_module(kernel, fat).stores == (0, 0)
    listed = with_routines(sgt, openings(kernel, sgt, f"{GROUP}checked_stores = ['*']").routines)
    gates = next(module for module in listed.modules if module.name == "fat")
    result = rewrite_module(kernel, gates)
    checked, wanted = result.stores
    assert wanted >= checked > 0.9 * wanted > 500
    assert find_problems(result.image, claim_for(kernel, gates, result)) == []


def test_no_callee_borrows_and_writable_pointers_are_known(fat):
    assert {gate.kind for gate in fat.exits} == {GateKind.HELPER, GateKind.SWITCH}
    pointers = {gate.name: gate.pointers for gate in fat.exits}
    assert (pointers["mutex_lock"], pointers["kfree"]) == (1, 0)


def test_what_escapes(fat):
    escapes = {r.name: r.escapes for r in fat.strict.routines if r.allocates}
    assert escapes["fat_alloc_inode"]
    assert not all(escapes.values())
    private = {variable.name for variable in fat.strict.private}
    assert "fat_cache_cachep" in private
    assert not private & {"fat_default_iocharset", "fat_sops"}


def test_the_verifier_knows_strict_gates(kernel, fat):
    result = rewrite_module(kernel, fat)
    claim = claim_for(kernel, fat, result)
    assert find_problems(result.image, claim) == []
    moved = {number: offset + 1 for number, offset in claim.departures.items()}
    assert find_problems(result.image, replace(claim, departures=moved))
    assert find_problems(result.image, replace(claim, departures=None))
    # Without the branch that follows it, a gate would ask and then go on whatever the answer.
    vet = b"\x48\x8d\x64\x24\x08\x0f\x85"
    assert find_problems(result.image.replace(vet, vet[:-1] + b"\x84", 1), claim)


def test_fields_become_bytes_and_functions_their_numbers(kernel, sgt):
    text = f"{GRANT}cache = 'buffer_head'\ntype = 'buffer_head'\nfields = ['B_Size', 'b_blocknr']"
    (permit,) = openings(kernel, sgt, text).openings.permits
    start = kernel.field("buffer_head", "b_blocknr").offset
    assert (permit.memory, permit.cache) == (Memory.OBJECT, "buffer_head")
    assert permit.span == range(start, start + 16)
    assert {sgt.routines[number][1].name for number in permit.routines} == {"fat_getattr"}


def test_a_variable_and_a_kind_of_memory(kernel, sgt):
    (permit,) = openings(kernel, sgt, f"{GRANT}variable = 'vm_swappiness'").openings.permits
    assert permit.span.start == kernel.address("vm_swappiness") - kernel.text.start
    (permit,) = openings(kernel, sgt, f"{GRANT}variable = 'softnet_data'").openings.permits
    assert permit.memory is Memory.PER_CPU_VARIABLE
    (permit,) = openings(kernel, sgt, f"{GRANT}memory = 'Page-Cache'").openings.permits
    assert (permit.memory, permit.span) == (Memory.PAGE_CACHE, WHOLE)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (GRANT, 5, "needs a cache"),
        (f"{GRANT}memory = 'stak'", 7, "did you mean stack?"),
        (f"{GRANT}cache = 'a'\nmemory = 'stack'", 8, "not both"),
        (f"{GRANT}cache = 'a'\nfields = ['x']", 8, "need type"),
        (f"{GRANT}cache = 'a*b'", 7, "may end in one *"),
        (f"{GRANT}type = 'bufer_head'", 7, "did you mean buffer_head?"),
        (f"{GRANT}type = 'dentry'\nfields = 'd_fsdta'", 8, "did you mean d_fsdata?"),
        (f"{GRANT}variable = 'vm_swapiness'", 7, "did you mean vm_swappiness?"),
        (f"{GROUP}[[grant]]\nfunction = 'fat_get_blok'\nmemory = 'stack'", 6, "fat_get_block?"),
        (f"{GROUP}[[grant]]\nfunction = 'dummy:*'\nmemory = 'stack'", 6, "no strict compartment"),
        (f"{GROUP}shared = ['fat_fill_supr']", 5, "did you mean fat_fill_super?"),
        (f"{GROUP}unvetted_calls = ['kfree']", 5, "that takes a pointer"),
        (f"{GROUP}checked_stores = ['fat_get_blok']", 5, "did you mean fat_get_block?"),
        (f"{GROUP}shared_with = ['dummy']", 5, "must be a table"),
        (f"{GROUP}shared_with.dummy = 'fat'", 5, "must be a list"),
        (f"{GROUP}shared_with.dumy = ['fat']", 5, "did you mean dummy?"),
        (f"{GROUP}shared_with.vfat = ['fat']", 5, "write storage"),
        (f"{GROUP}shared_with.Storage = ['fat']", 5, "with itself"),
        (f"{GROUP}shared_with.core = ['fat']", 5, "listed in shared"),
        (f"{GROUP}shared_with.dummy = ['fat_getattr']", 5, "no module or allocating function"),
        (f"{GROUP}heap = 'general'", 5, "cannot write the general heap"),
        (f"{GROUP.replace('strict', 'guarded')}shared = []", 5, 'needs level = "strict"'),
    ],
)
def test_a_wrong_grant_gets_its_line_and_cause(kernel, sgt, text, line, cause):
    with pytest.raises(InputError, match=f"^line {line}: ") as caught:
        openings(kernel, sgt, text)
    assert cause in str(caught.value)


def learner(kernel, sgt, *writes, tight=False):
    empty = frozenset()
    training = Training({name: Member("storage", empty, empty, empty) for name in PLACED})
    common = {"format": 1, "kind": "observation", "compartment": "storage", "module": "fat"}
    common |= {"seen": "write", "count": 1, "cache": "", "offset": 0, "size": 1, "object_size": 0}
    training.read("\n".join(json.dumps(common | write) for write in writes).encode())
    return StrictLearner(kernel, sgt, training, sgt.compartments[1], tight)


def test_learned_grants_name_fields_and_read_back(kernel, sgt):
    count, size = kernel.field("buffer_head", "b_count"), kernel.field("buffer_head").size
    in_head = {"memory": "object", "cache": "buffer_head", "object_size": size}
    writes = (
        {"function": "fat_get_block", **in_head, "offset": count.offset},
        {"function": "fat_fill_super", "memory": "object", "cache": "kmalloc-2k"},
    )
    tables, flags = learner(kernel, sgt, *writes).grants()
    head, broad = map("\n".join, tables)
    assert ('function = ["fat:*", "vfat:*"]' in head, 'fields = ["b_count"]' in head) == (
        True,
        True,
    )
    assert 'function = ["fat:fat_fill_super*"]' in broad
    assert ["kmalloc-2k" in flag.message for flag in flags] == [True]
    permits = openings(kernel, sgt, f"{GROUP}{head}\n{broad}").openings.permits
    assert {permit.span for permit in permits} == {range(count.offset, count.offset + 4), WHOLE}
    assert "fat:*" not in str(learner(kernel, sgt, *writes, tight=True).grants().tables)
