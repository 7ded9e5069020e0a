"""Rewrite a module: add its gates, and send every crossing through them."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import FUNCTIONLESS, Cause, Refusal
from kofferdam.lifter.crossings import Route, Way
from kofferdam.lifter.module import Import, Module, Place, Target
from kofferdam.lifter.orc import RETURN_ADDRESS, orc_format
from kofferdam.lifter.stack import SLOT
from kofferdam.rewriter import monitor_abi as abi
from kofferdam.rewriter.annotate import annotate
from kofferdam.rewriter.assembler import assemble
from kofferdam.rewriter.editor import ObjectEditor, relative_row
from kofferdam.rewriter.module_patches import patch_module
from kofferdam.rewriter.pieces import REL32, Field, Piece, Tactic, sequences
from kofferdam.sgt.keys import CORE_RIGHTS
from kofferdam.sgt.table import ExitGate, GateKind, ModuleGates

GATE_LABEL = re.compile(r"(entry|exit)\d+")
PADDING, PADDING_ROUNDS = ".skip 16, 0xcc", 64
SUPPORT_ROUTINES = ("enter", "resume", "depart", "leave_compartment")
# The low bits of a static call site's key are flags; this one marks a tail call.
STATIC_CALL_TAIL = 1


class GateRow(NamedTuple):
    """From this offset in the gate section to the next row's, the code is of this kind."""

    offset: int
    kind: GateKind


@dataclass(frozen=True)
class Rewritten:
    image: bytes
    # Ties the module to its rows in the monitor's table.
    digest: bytes
    rows: tuple[GateRow, ...]
    gates_size: int
    # How often each tactic was used against a sensitive sequence.
    tactics: Mapping[str, int]


class _Label(NamedTuple):
    """A label in the assembly, with the symbol that it becomes."""

    label: str
    symbol: str
    kind: GateKind


def _trampolined(gates: ModuleGates) -> Iterator[tuple[str, ExitGate]]:
    """Paravirt calls stay in place: the loader rewrites them, and a helper needs no code."""
    for number, gate in enumerate(gates.exits):
        if gate.route is not Route.PARAVIRT:
            yield f"exit{number}", gate


def _source(gates: ModuleGates) -> tuple[list[str], dict[str, Target]]:
    """The macro calls for a module. Names from the module stay out of it: they are not trusted."""
    module = gates.lifted.module
    targets: dict[str, Target] = {}
    entries: dict[bool, list[str]] = {False: [], True: []}
    for number, entry in enumerate(gates.entries):
        targets[f"function{number}"] = entry.function.place
        is_init = module.section_name(entry.function.place).startswith(".init")
        entries[is_init].append(f"entry_gate entry{number}, function{number}, {entry.slots}")
    exits = []
    for label, gate in _trampolined(gates):
        if gate.route is Route.INDIRECT:
            wide = int(gate.name[1].isdigit())
            exits.append(f"indirect_gate {label}, {gate.name}, {gate.slots}, {wide}")
        else:
            targets[f"{label}_target"] = gate.sites[0].target
            exits.append(f"{gate.kind.name.lower()}_gate {label}, {label}_target, {gate.slots}")
    lines = [
        f'.section {abi.GATE_SECTION}, "ax"',
        "support_routines",
        *exits,
        "entries_start:",
        *entries[False],
        "entries_end:",
        f'.section {abi.INIT_GATE_SECTION}, "ax"',
        *entries[True],
    ]
    return lines, targets


def _crowded_gate(file: elf.Elf) -> str | None:
    """The first gate in which a distance to a support routine happens to spell a sequence."""
    index = file.index(abi.GATE_SECTION) or 0
    fields = (Field(r.offset, r.type, Import("")) for r in file.relocations_of(index))
    code = Piece(file.sections[index].data, tuple(fields)).known
    labels = sorted(
        (s.value, s.name)
        for s in file.symbols
        if GATE_LABEL.fullmatch(s.name) and s.section == index
    )
    for match in sequences(code):
        if below := [name for offset, name in labels if offset <= match.offset]:
            return below[-1]
    return None


def _assemble(kernel: Kernel, gates: ModuleGates, lines: list[str]) -> elf.Elf:
    constants = {
        "OWN": gates.compartment.rights,
        "CORE": CORE_RIGHTS,
        "IBT": abi.has_ibt(kernel),
        "RETURN_THUNK": x86.RETURN_THUNK in kernel.exports,
        **abi.CONSTANTS,
    }
    for _ in range(PADDING_ROUNDS):
        file = assemble("gates.S", constants, lines)
        label = _crowded_gate(file)
        if label is None:
            return file
        lines.insert(next(i for i, line in enumerate(lines) if f" {label}," in line), PADDING)
    raise Refusal.of(Cause.SEQUENCE, "its gates hold a sequence however they are spaced")


def _labels(gates: ModuleGates) -> Iterator[_Label]:
    for routine in SUPPORT_ROUTINES:
        yield _Label(routine, f"__kofferdam_{routine}", GateKind.SUPPORT)
    for label, gate in _trampolined(gates):
        variant = f".{gate.slots}" if gate.slots else ""
        if gate.route is Route.INDIRECT:
            name = f"__kofferdam_indirect_{gate.name}{variant}"
            yield _Label(label, name, gate.kind)
            yield _Label(f"{label}.helper", f"{name}.helper", GateKind.HELPER)
        else:
            yield _Label(
                label, f"__kofferdam_{gate.kind.name.lower()}_{gate.name}{variant}", gate.kind
            )
    for number, entry in enumerate(gates.entries):
        name = entry.function.name
        symbol = name if Way.KFUNC in entry.ways else f"__kofferdam_entry_{name}"
        yield _Label(f"entry{number}", symbol, GateKind.ENTRY)


def _name_gates(
    editor: ObjectEditor, gates: ModuleGates, places: dict[str, Place]
) -> list[GateRow]:
    """Give the gates symbols, for stack traces, and list those of the main section."""
    # What is called by name must find the gate under that name.
    kfuncs = {e.function.name for e in gates.entries if Way.KFUNC in e.ways}
    for number, symbol in enumerate(editor.symbols):
        if symbol.name in kfuncs and symbol.type == elf.STT_FUNC:
            editor.symbols[number] = symbol._replace(name=f"{symbol.name}.body")

    labels = sorted((places[item.label], item) for item in _labels(gates))
    for (place, item), (following, _) in pairwise([*labels, (Place(0, 0), labels[0][1])]):
        end = (
            following.offset
            if following.section == place.section
            else len(editor.data(place.section))
        )
        # This one is entered with a word on the stack, so it is no function to the unwinder.
        kind = elf.STT_NOTYPE if item.label == "leave_compartment" else elf.STT_FUNC
        editor.add_symbol(elf.Symbol(item.symbol, elf.STB_LOCAL, kind, *place, end - place.offset))
    main = places["entries_start"].section
    return [GateRow(place.offset, item.kind) for place, item in labels if place.section == main]


def _redirect(editor: ObjectEditor, gates: ModuleGates, places: dict[str, Place]) -> None:
    for number, entry in enumerate(gates.entries):
        for pointer in entry.pointers:
            editor.relocate(pointer.field, pointer.type, places[f"entry{number}"], pointer.addend)
    for label, gate in _trampolined(gates):
        for site in gate.sites:
            editor.relocate(site.field, elf.R_PLT32, places[label], -REL32)


def _move_sites(
    editor: ObjectEditor, kernel: Kernel, gates: ModuleGates, places: dict[str, Place]
) -> None:
    """The loader patches the calls that side tables list, so the entries follow the calls."""
    module = gates.lifted.module
    keys = {
        e.fields[0]: e.fields[4] for e in tables.entries(kernel, module, tables.STATIC_CALL_SITES)
    }
    redirected = {site.instruction for _, gate in _trampolined(gates) for site in gate.sites}
    for table in (tables.STATIC_CALL_SITES, tables.RETPOLINE_SITES, tables.CALL_SITES):
        editor.drop_rows(table, tables.entry_size(kernel, table), redirected.__contains__)

    for label, gate in _trampolined(gates):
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
    """Only gates are called through pointers now, so IBT can refuse the functions behind them."""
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
    """What only the loader can work out: where the new code and the granted variables are."""
    moved = editor.index(abi.MOVED_SECTION)
    data = abi.DESCRIPTOR.pack(
        digest, 0, 0, len(editor.data(moved)) if moved else 0, len(gates.grants)
    )
    data += b"".join(abi.GRANT.pack(0, grant.size) for grant in gates.grants)
    section = elf.Section(abi.DESCRIPTOR_SECTION, elf.SHT_PROGBITS, elf.SHF_ALLOC, data, align=8)
    index = editor.add_section(section)
    editor.add_symbol(
        elf.Symbol(abi.DESCRIPTOR_SYMBOL, elf.STB_LOCAL, elf.STT_OBJECT, index, 0, len(data))
    )
    editor.relocate(Place(index, abi.DIGEST_SIZE), elf.R_64, start)
    if moved:
        editor.relocate(Place(index, abi.DIGEST_SIZE + 8), elf.R_64, Place(moved, 0))
    for number, grant in enumerate(gates.grants):
        field = Place(index, abi.DESCRIPTOR.size + number * abi.GRANT.size)
        editor.relocate(field, elf.R_64, Import(grant.symbol, grant.offset))


def _name_sections(editor: ObjectEditor) -> None:
    """The monitor decodes from the nearest symbol, which must not lie in another section."""
    for index, section in enumerate(editor.sections):
        if section.name in FUNCTIONLESS[:2] and section.size:
            name = f"__kofferdam{section.name.replace('.', '_')}"
            editor.add_symbol(elf.Symbol(name, elf.STB_LOCAL, elf.STT_NOTYPE, index, 0))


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
    lines, targets = _source(gates)
    assembled = _assemble(kernel, gates, lines)
    identity = (
        module.image + assembled.data(abi.GATE_SECTION) + repr((gates.grants, abi.VERSION)).encode()
    )
    digest = hashlib.sha256(identity).digest()[: abi.DIGEST_SIZE]

    editor = ObjectEditor(module.elf)
    places = editor.merge(assembled, targets)
    rows = _name_gates(editor, gates, places)
    _redirect(editor, gates, places)
    _move_sites(editor, kernel, gates, places)
    _seal_functions(editor, kernel, gates)
    # In a module with no entry gate, no path leads here.
    leave = places["leave_compartment"], RETURN_ADDRESS + SLOT
    sections = sorted({place.section for place in places.values()})
    annotate(editor, sections, orc_format(kernel), [leave])
    _name_sections(editor)

    editor, patches = patch_module(kernel, module, editor)
    tactics = Counter(patch.tactic.value for patch in patches)
    tactics += Counter({Tactic.PAD.value: lines.count(PADDING)})
    main = places["entries_start"].section
    _add_descriptor(editor, gates, digest, Place(main, 0))
    _declare_imports(editor, kernel, module)
    return Rewritten(editor.write(), digest, tuple(rows), len(editor.data(main)), dict(tactics))
