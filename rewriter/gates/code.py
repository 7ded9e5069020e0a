"""Assemble a module's gates. They go into the rewritten module, or into the gatekeeper."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import x86
from kofferdam.lifter.code import Cause, Refusal
from kofferdam.lifter.module import Import, Place, Target
from kofferdam.lifter.modules.crossings import Entry, Route, Way
from kofferdam.lifter.modules.stack import SLOT
from kofferdam.lifter.orc import RETURN_ADDRESS, orc_format
from kofferdam.rewriter import abi
from kofferdam.rewriter.emit.annotate import annotate
from kofferdam.rewriter.emit.assembler import assemble
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.rewriter.emit.pieces import Field, Piece, sequences
from kofferdam.sgt.keys import CORE_RIGHTS, READER_RIGHTS
from kofferdam.sgt.strict import STACK_CHECK
from kofferdam.sgt.table import ExitGate, GateKind, ModuleGates

GATE_LABEL = re.compile(r"(entry|exit)\d+")
PADDING, PADDING_ROUNDS = ".skip 16, 0xcc", 64
# What a strict module calls in place of the kernel's functions.
STAND_INS = {
    STACK_CHECK: "kofferdam_smashed",
    **dict.fromkeys(("memcpy", "__memcpy"), "kofferdam_memcpy"),
    **dict.fromkeys(("memset", "__memset"), "kofferdam_memset"),
}
SUPPORT_ROUTINES = ("enter", "resume", "depart", "leave_compartment")


class GateRow(NamedTuple):
    """A row of the gate table: the kind of the code from `offset` up to the next row."""

    offset: int
    kind: GateKind
    # For an exit gate, its number in the SGT; for an entry gate, its number in the module.
    exit: int


class Trampoline(NamedTuple):
    label: str
    number: int
    gate: ExitGate


class _Label(NamedTuple):
    """A label in the assembly, with the symbol that it becomes."""

    label: str
    symbol: str
    kind: GateKind
    exit: int = 0


def _gate_with_sequence(file: elf.Elf) -> str | None:
    """The first gate whose displacement to a support routine happens to contain a sequence."""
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


class GateCode:
    """The assembled gates for `entries`, and for the exits that take one of `routes`.

    Paravirt calls get no gate: the loader rewrites them, and as helpers they need no switch.
    """

    def __init__(
        self,
        kernel: Kernel,
        gates: ModuleGates,
        entries: Sequence[Entry],
        routes: Collection[Route],
    ) -> None:
        self.kernel, self.gates, self.entries = kernel, gates, entries
        self.exits = [
            Trampoline(f"exit{index}", gates.first_exit + index, gate)
            for index, gate in enumerate(gates.exits)
            if gate.route in routes
        ]
        self._prefix = "strict_" if gates.strict else ""
        # What the assembly's undefined symbols mean in the module.
        self.targets: dict[str, Target] = {}
        lines = self._source()
        self.file = self._assemble(lines)
        self.paddings = lines.count(PADDING)

    def _exit_source(self, trampoline: Trampoline) -> str:
        label, number, gate = trampoline
        if gate.route is Route.INDIRECT:
            operands = f"{gate.name}, {gate.slots}, {gate.name[1].isdigit():d}, {number}"
            return f"{self._prefix}indirect_gate {label}, {operands}"
        stand_in = STAND_INS.get(gate.name) if self.gates.strict else None
        self.targets[f"{label}_target"] = Import(stand_in) if stand_in else gate.sites[0].target
        macro = "heap_gate" if gate.serves_heap else f"{gate.kind.name.lower()}_gate"
        line = f"{macro} {label}, {label}_target, {gate.slots}, {number}"
        if self.gates.strict and gate.kind is GateKind.SWITCH:
            return f"strict_{line}, {bool(gate.pointers):d}"
        return line

    def _source(self) -> list[str]:
        """The calls of the gate macros. They hold no name from the module, which is untrusted."""
        entries: dict[bool, list[str]] = {False: [], True: []}
        for index, entry in enumerate(self.entries):
            self.targets[f"function{index}"] = entry.function.place
            is_init = self.gates.lifted.module.is_init(entry.function.place)
            prefix = "software_" if self.gates.compartment.uses_software else self._prefix
            line = f"{prefix}entry_gate entry{index}, function{index}, {entry.slots}"
            entries[is_init].append(line if self.gates.switches_for(entry) else f"{line}, 0")
        support = (
            "support_beside_strict" if self.gates.compartment.denied_bits else "support_routines"
        )
        return [
            f'.section {abi.GATE_SECTION}, "ax"',
            "strict_support" if self.gates.strict else support,
            *map(self._exit_source, self.exits),
            "entries_start:",
            *entries[False],
            "entries_end:",
            f'.section {abi.INIT_GATE_SECTION}, "ax"',
            *entries[True],
        ]

    def _assemble(self, lines: list[str]) -> elf.Elf:
        constants = {
            "OWN": self.gates.compartment.rights,
            "CORE": self.gates.compartment.core_rights,
            "VKEY": self.gates.compartment.key * self.gates.compartment.has_vkey,
            "CODE_IS_CLOSED": CORE_RIGHTS ^ READER_RIGHTS,
            "INDEX": self.gates.compartment.strict_index,
            "IBT": abi.has_ibt(self.kernel),
            "RETURN_THUNK": x86.RETURN_THUNK in self.kernel.exports,
            **abi.CONSTANTS,
        }
        for _ in range(PADDING_ROUNDS):
            file = assemble(Path(__file__).with_name(f"{self._prefix}gates.S"), constants, lines)
            label = _gate_with_sequence(file)
            if label is None:
                return file
            lines.insert(next(i for i, line in enumerate(lines) if f" {label}," in line), PADDING)
        raise Refusal.of(Cause.SEQUENCE, "its gates hold a sequence however they are spaced")

    def _labels(self) -> Iterator[_Label]:
        for routine in ("start",) if self.gates.strict else SUPPORT_ROUTINES:
            yield _Label(routine, f"__kofferdam_{routine}", GateKind.SUPPORT)
        for label, number, gate in self.exits:
            variant = f".{gate.slots}" if gate.slots else ""
            if gate.route is Route.INDIRECT:
                name = f"__kofferdam_indirect_{gate.name}{variant}"
                yield _Label(label, name, gate.kind, number)
                yield _Label(f"{label}.helper", f"{name}.helper", GateKind.HELPER, number)
            else:
                name = f"__kofferdam_{gate.kind.name.lower()}_{gate.name}{variant}"
                yield _Label(label, name, gate.kind, number)
        for index, entry in enumerate(self.entries):
            name = entry.function.name
            symbol = name if Way.KFUNC in entry.ways else f"__kofferdam_entry_{name}"
            yield _Label(f"entry{index}", symbol, GateKind.ENTRY, index)

    @property
    def symbols(self) -> dict[str, str]:
        """The symbol name for each label."""
        return {item.label: item.symbol for item in self._labels()}

    @property
    def offsets(self) -> dict[str, int]:
        """The offset of each label in the main gate section."""
        main = self.file.index(abi.GATE_SECTION)
        return {s.name: s.value for s in self.file.symbols if s.section == main}

    @property
    def rows(self) -> tuple[GateRow, ...]:
        offsets = self.offsets
        labels = (item for item in self._labels() if item.label in offsets)
        return tuple(sorted(GateRow(offsets[i.label], i.kind, i.exit) for i in labels))

    @property
    def departures(self) -> dict[int, int]:
        """For each strict exit, the offset at which its gate resumes with the core's rights."""
        offsets = self.offsets
        labels = ((number, f"{label}.departed") for label, number, _ in self.exits)
        return {number: offsets[label] for number, label in labels if label in offsets}

    def add_to(self, editor: ObjectEditor, targets: Mapping[str, Target]) -> dict[str, Place]:
        """Add the gates, with side tables and symbols for stack traces. Returns labels' places."""
        places = editor.merge(self.file, targets)
        first_symbol = len(editor.symbols)
        labels = sorted((places[item.label], item) for item in self._labels())
        for (place, item), (following, _) in pairwise([*labels, (Place(0, 0), labels[0][1])]):
            is_last = following.section != place.section
            size = (len(editor.data(place.section)) if is_last else following.offset) - place.offset
            # leave_compartment starts with a saved domain on the stack: no function to ORC.
            kind = elf.STT_NOTYPE if item.label == "leave_compartment" else elf.STT_FUNC
            editor.add_symbol(elf.Symbol(item.symbol, elf.STB_LOCAL, kind, *place, size))
        # Without an entry gate nothing jumps to leave_compartment, so its depth needs a hint.
        leave = places.get("leave_compartment")
        hints = {leave: RETURN_ADDRESS + SLOT} if leave else {}
        sections = sorted({place.section for place in places.values()})
        annotate(editor, sections, orc_format(self.kernel), hints, first_symbol)
        return places
