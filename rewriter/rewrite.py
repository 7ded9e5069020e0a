"""Rewrite a module: add its gates, and send every crossing through them."""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import FUNCTIONLESS
from kofferdam.lifter.module import THIS_MODULE, Import, Module, Place, Target
from kofferdam.lifter.modules.crossings import Route, Way
from kofferdam.lifter.modules.escapes import DATA_SECTIONS
from kofferdam.rewriter import abi
from kofferdam.rewriter.emit.editor import ObjectEditor, relative_row
from kofferdam.rewriter.emit.pieces import REL32, Tactic
from kofferdam.rewriter.gates.code import GateCode, GateRow
from kofferdam.rewriter.layouts.code import DESCRIPTOR, SPAN
from kofferdam.rewriter.patching import listing
from kofferdam.rewriter.patching.module_patches import patch_module
from kofferdam.sgt.table import ModuleGates, StrictFacts

# The low bits of a static call site's key are flags; this one marks a tail call.
STATIC_CALL_TAIL = 1
PAGE_SIZE = 4096


@dataclass(frozen=True)
class Rewritten:
    image: bytes
    # Ties the module to its rows in the monitor's table.
    digest: bytes
    rows: tuple[GateRow, ...]
    gates_size: int
    # How often each tactic was used against a sensitive sequence.
    tactics: Mapping[str, int]
    departures: Mapping[int, int]
    # `stubs` and `stores` are as in module_patches.Patched.
    stubs: Sequence[tuple[Place, int]]
    stores: tuple[int, int]
    rewrites: Sequence[listing.Rewrite]
    # Where the gate of each entry is.
    entry_gates: Sequence[Place]


def _rename_kfuncs(editor: ObjectEditor, gates: ModuleGates) -> None:
    """BPF finds a kfunc by name, so rename its body and leave the name for the entry gate."""
    kfuncs = {e.function.name for e in gates.entries if Way.KFUNC in e.ways}
    for number, symbol in enumerate(editor.symbols):
        if symbol.name in kfuncs and symbol.type == elf.STT_FUNC:
            editor.symbols[number] = symbol._replace(name=f"{symbol.name}.body")


def _redirect(editor: ObjectEditor, code: GateCode, places: dict[str, Place]) -> None:
    for number, entry in enumerate(code.entries):
        for pointer in entry.pointers:
            editor.relocate(pointer.field, pointer.type, places[f"entry{number}"], pointer.addend)
    for label, _, gate in code.exits:
        for site in gate.sites:
            editor.relocate(site.field, elf.R_PLT32, places[label], -REL32)


def _move_sites(
    editor: ObjectEditor, kernel: Kernel, code: GateCode, places: dict[str, Place]
) -> None:
    """Move each redirected call's side-table entry into its gate, where the loader must patch."""
    module = code.gates.lifted.module
    keys = {
        e.fields[0]: e.fields[4] for e in tables.entries(kernel, module, tables.STATIC_CALL_SITES)
    }
    redirected = {site.instruction for *_, gate in code.exits for site in gate.sites}
    for table in (tables.STATIC_CALL_SITES, tables.RETPOLINE_SITES, tables.CALL_SITES):
        editor.drop_rows(table, tables.entry_size(kernel, table), redirected.__contains__)

    for label, _, gate in code.exits:
        call = places[f"{label}.call"]
        key = next((keys[s.instruction] for s in gate.sites if s.instruction in keys), None)
        if key is not None:
            fields = [(0, elf.R_PC32, call), (4, elf.R_PC32, _without_tail_flag(key))]
            editor.append_rows(tables.STATIC_CALL_SITES, [(bytes(8), fields)])
        elif gate.route is Route.DIRECT and editor.index(tables.CALL_SITES) is not None:
            editor.append_rows(tables.CALL_SITES, [relative_row(call)])


def _without_tail_flag(key: Target) -> Target:
    if isinstance(key, Import):
        return key._replace(addend=key.addend & ~STATIC_CALL_TAIL)
    return key._replace(offset=key.offset & ~STATIC_CALL_TAIL)


def _seal_functions(editor: ObjectEditor, kernel: Kernel, gates: ModuleGates) -> None:
    """Have IBT refuse indirect calls of entry functions, since pointers now lead to the gates."""
    module = gates.lifted.module
    sealed = set(tables.code_places(kernel, module, tables.ENDBR_SEALS))
    starts = (entry.function.place for entry in gates.entries)
    editor.append_rows(
        tables.ENDBR_SEALS,
        (
            relative_row(place)
            for place in starts
            if place not in sealed
            and module.elf.sections[place.section].data.startswith(x86.ENDBR64, place.offset)
        ),
    )


def _add_descriptor(editor: ObjectEditor, gates: ModuleGates, digest: bytes, start: Place) -> None:
    """Add the descriptor, whose relocations tell the monitor where new code and variables are."""
    moved = editor.index(abi.MOVED_SECTION)
    _, private, imported, _ = gates.strict or StrictFacts((), (), ())
    spans: list[tuple[Target, int]] = [
        *((Import(symbol, offset), size) for symbol, offset, size in (*gates.grants, *imported)),
        *((variable.place, variable.size) for variable in private),
    ]
    data = DESCRIPTOR.pack(
        digest=digest,
        moved=SPAN.pack(size=len(editor.data(moved)) if moved else 0),
        counts=array("Q", map(len, (gates.grants, imported, private))).tobytes(),
    )
    data += b"".join(SPAN.pack(size=size) for _, size in spans)
    section = elf.Section(abi.DESCRIPTOR_SECTION, elf.SHT_PROGBITS, elf.SHF_ALLOC, data, align=8)
    index = editor.add_section(section)
    editor.add_symbol(
        elf.Symbol(abi.DESCRIPTOR_SYMBOL, elf.STB_LOCAL, elf.STT_OBJECT, index, 0, len(data))
    )
    editor.relocate(Place(index, DESCRIPTOR.offset("gates")), elf.R_64, start)
    if moved:
        editor.relocate(Place(index, DESCRIPTOR.offset("moved")), elf.R_64, Place(moved, 0))
    for number, (target, _) in enumerate(spans):
        field = Place(index, DESCRIPTOR.offset("spans") + number * SPAN.size)
        editor.relocate(field, elf.R_64, target)


def _name_sections(editor: ObjectEditor) -> None:
    """Add a symbol to code sections with no function: the monitor decodes from the nearest one."""
    for index, section in enumerate(editor.sections):
        if section.name in FUNCTIONLESS[:2] and section.size:
            name = f"__kofferdam{section.name.replace('.', '_')}"
            editor.add_symbol(elf.Symbol(name, elf.STB_LOCAL, elf.STT_NOTYPE, index, 0))


def _page_align_data(editor: ObjectEditor) -> None:
    """Keep private variables off the page of struct module, which the core uses all the time."""
    for index, section in enumerate(editor.sections):
        if section.name in (THIS_MODULE, *DATA_SECTIONS) and section.size:
            editor.sections[index] = replace(section, align=PAGE_SIZE)


def _declare_imports(editor: ObjectEditor, kernel: Kernel, module: Module) -> None:
    new = [s.name for s in editor.symbols if s.section == elf.SHN_UNDEF and s.name]
    if module.versions:
        crcs = {name: abi.crc_of(kernel, name) for name in new if name not in module.imports}
        editor.add_versions(crcs)
    index = editor.index(".modinfo")
    if index is not None:
        own = b"depends=" + abi.GATEKEEPER.encode()
        info = editor.data(index)
        info[:] = info.replace(b"depends=", own + b"," if module.depends else own, 1)


def rewrite_module(kernel: Kernel, gates: ModuleGates) -> Rewritten:
    module = gates.lifted.module
    code = GateCode(kernel, gates, gates.entries, (Route.DIRECT, Route.STATIC_CALL, Route.INDIRECT))
    facts = repr((gates.grants, gates.strict, gates.first_exit, abi.VERSION)).encode()
    identity = module.image + code.file.data(abi.GATE_SECTION) + facts
    digest = hashlib.sha256(identity).digest()[: abi.DIGEST_SIZE]

    editor = ObjectEditor(module.elf)
    _rename_kfuncs(editor, gates)
    places = code.add_to(editor, code.targets)
    _redirect(editor, code, places)
    _move_sites(editor, kernel, code, places)
    _seal_functions(editor, kernel, gates)
    _name_sections(editor)
    if gates.strict:
        _page_align_data(editor)

    routines = gates.strict.routines if gates.strict else ()
    checked = [(r.place, r.size) for r in routines if r.place and r.is_checked]
    editor, patches, stubs, stores, rewrites = patch_module(kernel, module, editor, checked)
    tactics = Counter(patch.tactic.value for patch in patches if patch.tactic.is_for_sequence)
    tactics += Counter({Tactic.PAD.value: code.paddings})
    main = places["entries_start"].section
    _add_descriptor(editor, gates, digest, Place(main, 0))
    _declare_imports(editor, kernel, module)
    size = len(editor.data(main))
    image = editor.write()
    rewrites = (*rewrites, *listing.of_gates(code))
    entry_gates = [places[f"entry{number}"] for number in range(len(gates.entries))]
    facts_of_code = dict(tactics), code.departures, stubs, stores, rewrites, entry_gates
    return Rewritten(image, digest, code.rows, size, *facts_of_code)
