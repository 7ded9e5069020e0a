"""The rewriter leaves code where it was, and the verifier notices each way of getting it wrong."""

import struct
from dataclasses import replace

import pytest

from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.kallsyms import elf
from kofferdam.lifter import tables
from kofferdam.lifter.module import Import, Place, parse_module
from kofferdam.lifter.modules.crossings import Route, lift_module
from kofferdam.lifter.modules.imports import Providers
from kofferdam.pipeline.stages import claim_for
from kofferdam.rewriter import abi
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.rewriter.plan.attach import attached_code, attached_problems, gates_alone
from kofferdam.rewriter.rewrite import rewrite_module
from kofferdam.rewriter.verify.module import find_problems
from kofferdam.sgt.build import build_sgt
from kofferdam.sgt.keys import Level
from kofferdam.support import host


@pytest.fixture(scope="session")
def rewritten(kernel, tree):
    module = tree.load("virtio_net").module
    providers = Providers(kernel, (s.module for s in tree.closure([module.name]).values()))
    (gates,) = build_sgt(
        providers, [lift_module(kernel, module, providers.stack_slots)], {}
    ).modules
    result = rewrite_module(kernel, gates)
    return gates, result.image, claim_for(kernel, gates, result)


def test_the_result_verifies_and_binutils_reads_it(rewritten, tmp_path):
    _, image, claim = rewritten
    assert find_problems(image, claim) == []
    (tmp_path / "module.ko").write_bytes(image)
    host.run("ld", "-r", "--fatal-warnings", "module.ko", "-o", "again.ko", cwd=tmp_path)
    assert "kofferdam" in host.run("modinfo", "-F", "depends", tmp_path / "module.ko")


def test_code_stays_in_place_and_new_code_is_named(rewritten):
    gates, image, _ = rewritten
    before, after = gates.lifted.module, parse_module(image)
    old = [section for section in before.elf.sections if section.is_code]
    new = [section for section in after.elf.sections if section.is_code]
    assert new[: len(old)] == old
    assert [s.name for s in new[len(old) :]] == [abi.GATE_SECTION, abi.INIT_GATE_SECTION]
    assert (after.is_signed, after.elf.build_id) == (False, before.elf.build_id)
    assert after.imports.keys() <= after.versions.keys()


def test_static_calls_move_with_their_sites(rewritten, kernel):
    gates, image, _ = rewritten
    after = parse_module(image)
    sites = list(tables.code_places(kernel, after, tables.STATIC_CALL_SITES))
    assert len(sites) == sum(gate.route is Route.STATIC_CALL for gate in gates.exits) > 0
    assert {after.section_name(site) for site in sites} == {abi.GATE_SECTION}


def test_a_module_that_holds_only_data(kernel, tree):
    module = tree.load("cast_common").module
    providers = Providers(kernel, [module])
    lifted = lift_module(kernel, module, providers.stack_slots)
    (gates,) = build_sgt(providers, [lifted], {}).modules
    result = rewrite_module(kernel, gates)
    assert gates.entries == ()
    assert find_problems(result.image, claim_for(kernel, gates, result)) == []


def first_exit(gates, route):
    return next(site for site in gates.lifted.exits if site.route is route)


def restore_exit(route):
    def change(editor, gates):
        site = first_exit(gates, route)
        editor.relocate(site.field, elf.R_PLT32, site.target, -4)

    return change


def restore_pointer(in_code):
    def change(editor, gates):
        entry, pointer = next(
            (entry, pointer)
            for entry in gates.entries
            for pointer in entry.pointers
            if gates.lifted.module.is_code(pointer.field) == in_code
        )
        editor.relocate(pointer.field, pointer.type, entry.function.place, pointer.addend)

    return change


def patch_gates(old, new):
    def change(editor, gates):
        data = editor.data(editor.index(abi.GATE_SECTION))
        assert old in data
        data[:] = data.replace(old, new, 1)

    return change


# In the copy of one slot: a push from further up, a bound that is a byte short, a larger page,
# an inverted test, no test, and a larger count for the monitor.
UNBOUNDED_COPIES = [
    (b"\xff\x74\x24\x08", b"\xff\x74\x24\x10"),
    (b"\x83\xc0\x17\x58", b"\x83\xc0\x16\x58"),
    (b"\x0d\x00\xf0\xff\xff", b"\x0d\x00\xe0\xff\xff"),
    (b"\x83\xc0\x17\x58\x73", b"\x83\xc0\x17\x58\x72"),
    (b"\x83\xc0\x17\x58\x73", b"\x83\xc0\x17\x58\xeb"),
    (b"\x6a\x01\xe8", b"\x6a\x02\xe8"),
]


def call_through_a_register(editor, gates):
    site = next(s for s in gates.lifted.exits if s.route is Route.DIRECT and not s.is_tail)
    del editor.relocations[site.field.section][site.field.offset]
    editor.data(site.field.section)[site.field.offset - 1 : site.field.offset + 4] = (
        b"\xff\xd0\x90\x90\x90"
    )


def call_a_support_routine(editor, gates):
    routine = Place(editor.index(abi.GATE_SECTION), 0)
    editor.relocate(first_exit(gates, Route.DIRECT).field, elf.R_PLT32, routine, -4)


def leave_a_stale_site(editor, gates):
    site = first_exit(gates, Route.STATIC_CALL)
    fields = [(0, elf.R_PC32, site.instruction), (4, elf.R_PC32, Import(site.name))]
    editor.append_rows(tables.STATIC_CALL_SITES, [(bytes(8), fields)])


def forget_sites(table):
    def change(editor, gates):
        editor.drop_rows(table, 4, lambda place: place.section == editor.index(abi.GATE_SECTION))

    return change


def skew_orc(editor, gates):
    states = editor.data(editor.index(tables.ORC_STATES))
    struct.pack_into("<h", states, len(states) - 3 * 6, 64)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (restore_exit(Route.DIRECT), "has no gate"),
        (restore_exit(Route.INDIRECT), "has no gate"),
        (restore_exit(Route.STATIC_CALL), "has no gate"),
        (restore_pointer(in_code=False), "without an entry gate"),
        (restore_pointer(in_code=True), "without an entry gate"),
        (call_through_a_register, "an indirect branch has no gate"),
        (call_a_support_routine, "leads to no exit gate"),
        (patch_gates(b"\x0f\x30", b"\x66\x90"), "not a sound support gate"),
        (patch_gates(b"\x81\xf9\xe1\x06", b"\x81\xf9\xe2\x06"), "not a sound support gate"),
        *((patch_gates(*change), "past the top of the stack") for change in UNBOUNDED_COPIES),
        (leave_a_stale_site, "is stale"),
        (forget_sites(tables.RETURN_SITES), "missing from .return_sites"),
        (forget_sites(tables.RETPOLINE_SITES), "missing from .retpoline_sites"),
        (skew_orc, "ORC does not match"),
    ],
)
def test_the_verifier_notices(rewritten, change, problem):
    gates, image, claim = rewritten
    editor = ObjectEditor(elf.parse_elf(image))
    change(editor, gates)
    assert any(problem in found for found in find_problems(editor.write(), claim))


@pytest.mark.parametrize("change", UNBOUNDED_COPIES)
def test_the_verifier_bounds_the_gates_for_attaching(rewritten, kernel, change):
    gates = rewritten[0]
    assert attached_problems(kernel, gates) == []
    image, claim = gates_alone(attached_code(kernel, gates))
    editor = ObjectEditor(elf.parse_elf(image))
    patch_gates(*change)(editor, gates)
    assert any("past the top" in found for found in find_problems(editor.write(), claim))


def test_the_verifier_bounds_strict_gates(kernel, tree):
    module = tree.load("fat").module
    providers = Providers(kernel, [module])
    lifted = lift_module(kernel, module, providers.stack_slots)
    (gates,) = build_sgt(providers, [lifted], {"fat": "fat"}, {"fat": Level.STRICT}).modules
    result = rewrite_module(kernel, gates)
    claim = claim_for(kernel, gates, result)
    assert find_problems(result.image, claim) == []
    # The page of rsp says nothing of the stack that a strict gate copies from.
    editor = ObjectEditor(elf.parse_elf(result.image))
    patch_gates(b"\x50\x89\xe8\x0d", b"\x50\x89\xe0\x0d")(editor, gates)
    assert any("past the top" in found for found in find_problems(editor.write(), claim))


@pytest.mark.parametrize("level", list(Level))
@pytest.mark.parametrize("number", [0x220F, 0x300F])
def test_no_gates_number_spells_a_sequence(newest, level, number):
    kernel = load_kernel(newest.vmlinuz)
    module = parse_module(newest.fixture("vendor_heap").read_bytes())
    providers = Providers(kernel, [module])
    lifted = lift_module(kernel, module, providers.stack_slots)
    (gates,) = build_sgt(providers, [lifted], {module.name: "one"}, {"one": level}).modules
    allocator = next(index for index, gate in enumerate(gates.exits) if gate.serves_heap)
    gates = replace(gates, first_exit=number - allocator)
    result = rewrite_module(kernel, gates)
    assert find_problems(result.image, claim_for(kernel, gates, result)) == []


def test_the_verifier_checks_the_claim(rewritten):
    gates, image, claim = rewritten
    assert find_problems(gates.lifted.module.image, claim)
    assert find_problems(image, replace(claim, own_rights=claim.core_rights | 1 << 31))
    relabelled = [(at, "borrow" if kind == "helper" else kind) for at, kind in claim.rows]
    assert find_problems(image, replace(claim, rows=relabelled))
    if not claim.ibt:
        assert find_problems(image, replace(claim, ibt=True))


def test_only_gates_can_be_called_indirectly_under_ibt(newest):
    kernel = load_kernel(newest.vmlinuz)
    module = parse_module(newest.fixture("vendor_fault").read_bytes())
    providers = Providers(kernel, [module])
    (gates,) = build_sgt(
        providers, [lift_module(kernel, module, providers.stack_slots)], {}
    ).modules
    after = parse_module(rewrite_module(kernel, gates).image)
    sealed = set(tables.code_places(kernel, after, tables.ENDBR_SEALS))
    assert abi.has_ibt(kernel)
    assert {entry.function.place for entry in gates.entries} <= sealed
