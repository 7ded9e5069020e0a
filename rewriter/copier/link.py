"""Turn the copier's items into bytes, relocations and side tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from kofferdam.kallsyms import elf
from kofferdam.lifter import tables
from kofferdam.lifter.code import Function
from kofferdam.lifter.module import Place, Target
from kofferdam.rewriter.copier.source import Source
from kofferdam.rewriter.copier.stream import SHORT_SIZE, Item, Labels, is_label, label_of, lay_out
from kofferdam.rewriter.emit.pieces import INT3, REL32, Field

ALIGNMENT = 16
# The kernel patches or reads the fields of an instruction that has an entry in one of these.
PATCHED = frozenset(
    {
        *(tables.FTRACE_SITES, tables.PARAVIRT_SITES, tables.RETPOLINE_SITES),
        *(tables.RETURN_SITES, tables.STATIC_CALL_SITES),
    }
)


class Part(IntEnum):
    """The sections of a copy. Their numbers are negative, and so are none of the original's."""

    TEXT, REPLACEMENTS, JUMP_TABLES = -1, -2, -3


class Use(NamedTuple):
    """A field of the copy that is yet to be filled in. Its offset counts from the part's start."""

    part: Part
    field: Field
    # The loader must do it, because the kernel goes on to patch the instruction.
    is_for_loader: bool


@dataclass
class Copy:
    """Its targets are imports, places in the original, or places in its own parts."""

    code: dict[Part, bytearray] = field(default_factory=lambda: {p: bytearray() for p in Part})
    uses: list[Use] = field(default_factory=list)
    tables: dict[str, list[tables.Entry]] = field(default_factory=dict)
    # Each function's span of the text.
    functions: dict[Function, range] = field(default_factory=dict)
    # Offsets in the text, with the places that they stand for. Each function's start and each
    # return address is listed, unless it follows from the row before.
    origins: list[tuple[int, Place]] = field(default_factory=list)
    # The offset in the text for each place that copy_functions() was told is entered.
    entries: dict[Place, int] = field(default_factory=dict)


class Linker:
    def __init__(self, source: Source, labels: Labels) -> None:
        self._source, self._labels = source, labels
        self._copy = Copy()
        self._items: list[Item] = []
        self._parts: dict[Item, Part] = {}
        self._end = 0

    def add_function(self, function: Function, items: Sequence[Item]) -> None:
        start = elf.align_up(self._end, ALIGNMENT)
        self._end = lay_out(items, self._labels, start)
        self._copy.functions[function] = range(start, self._end)
        self._items += items

    def _resolve(self, target: Target) -> Target:
        if not is_label(target):
            return target
        item, inside = self._labels.marked[target]
        return Place(self._parts.get(item, Part.TEXT), item.offset + inside)

    def _write(self, part: Part, item: Item) -> None:
        code, start = self._copy.code[part], item.offset
        if len(code) < start:
            code += bytes([INT3]) * (start - len(code))
        if item.is_short:
            distance = self._resolve(item.fields[0].target)[1] - start - SHORT_SIZE
            code += item.short + distance.to_bytes(1, "little", signed=True)
            return
        code += item.code
        for offset, kind, label, addend in item.fields:
            at, target = start + offset, self._resolve(label)
            if target[0] == part and kind in elf.PC_RELATIVE:
                distance = target[1] + addend - at
                code[at : at + REL32] = distance.to_bytes(REL32, "little", signed=True)
            else:
                is_patched = item.is_alternative or any(r.table in PATCHED for r in item.rows)
                self._copy.uses.append(Use(part, Field(at, kind, target, addend), is_patched))
        for table, entry, offset in item.rows:
            fields = {at: self._resolve(target) for at, target in entry.fields.items()}
            fields[tables.SOURCE] = Place(part, start + offset)
            self._copy.tables.setdefault(table, []).append(tables.Entry(entry.data, fields))

    def _states(self) -> Iterator[tuple[int, bytes]]:
        unwind = self._source.unwind
        for item in self._items:
            yield item.offset, unwind.state(item.origin, item.pushed)
            # The variants of an alternative share their ORC entries, but not their boundaries.
            for inside in range(1, item.size) if item.is_alternative else ():
                yield item.offset + inside, unwind.state(item.origin.plus(inside), 0)
        yield self._end, unwind.orc.encode(None)

    def _add_orc(self) -> None:
        addresses, states, previous = [], [], b""
        for offset, state in self._states():
            if state != previous:
                addresses.append(tables.Entry(bytes(REL32), {0: Place(Part.TEXT, offset)}))
                states.append(tables.Entry(previous := state, {}))
        self._copy.tables |= {tables.ORC_ADDRESSES: addresses, tables.ORC_STATES: states}

    def _add_origins(self) -> None:
        starts = {span.start for span in self._copy.functions.values()}
        last, may_return = None, False
        for item in self._items:
            if may_return or item.is_alternative or item.offset in starts:
                base = item.origin.plus(-item.offset)
                if base != last:
                    self._copy.origins.append((item.offset, item.origin))
                last = base
            may_return = item.is_call

    def link(
        self, replacements: Sequence[Item], jump_tables: Sequence[Item], entered: Iterable[Place]
    ) -> Copy:
        others = {Part.REPLACEMENTS: replacements, Part.JUMP_TABLES: jump_tables}
        for part, items in others.items():
            self._parts |= dict.fromkeys(items, part)
            lay_out(items, self._labels, 0)
        for part, items in {Part.TEXT: self._items, **others}.items():
            for item in items:
                self._write(part, item)
        self._add_orc()
        self._add_origins()
        self._copy.entries = {place: self._resolve(label_of(place))[1] for place in entered}
        return self._copy
