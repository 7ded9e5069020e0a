"""Instructions that have no address yet, and their layout."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from typing import NamedTuple

from kofferdam.kallsyms import elf
from kofferdam.lifter.module import Place, Target
from kofferdam.lifter.tables import Entry
from kofferdam.rewriter.emit.pieces import REL32, Field

SHORT_SIZE = 2
SHORT_REACH = range(-128, 128)


class Condition(IntEnum):
    """The low bits of a conditional jump's opcode."""

    EQUAL, NOT_EQUAL, ABOVE = 4, 5, 7


class Row(NamedTuple):
    """A side-table entry, for the instruction that starts `offset` bytes into an item."""

    table: str
    entry: Entry
    offset: int = 0


@dataclass(slots=True, eq=False)
class Item:
    """One instruction, or all those of an alternative that keeps its bytes."""

    code: bytes
    # The instruction of the original whose registers and stack frame it starts with.
    origin: Place
    fields: Sequence[Field] = ()
    rows: Sequence[Row] = ()
    # The bytes that it finds pushed on top of that frame.
    pushed: int = 0
    # For a jump to a label, the opcode of its two-byte form.
    short: bytes = b""
    is_call: bool = False
    is_alternative: bool = False
    # These two are set by lay_out().
    offset: int = -1
    is_short: bool = False

    @property
    def size(self) -> int:
        return SHORT_SIZE if self.is_short else len(self.code)


def label_of(place: Place) -> Place:
    """The label of an original instruction's copy. A label is a Place with a negative section."""
    return Place(~place.section, place.offset)


def is_label(target: Target) -> bool:
    return isinstance(target, Place) and target.section < 0


class Labels:
    def __init__(self) -> None:
        # For each label, its item and the offset in that item.
        self.marked: dict[Target, tuple[Item, int]] = {}
        self._numbers = count()

    def new(self) -> Place:
        return label_of(Place(elf.SHN_UNDEF, next(self._numbers)))


def branch_field(opcode: bytes, target: Target) -> Field:
    """The relocation type tells a branch to a function from a pointer to it."""
    return Field(len(opcode), elf.R_PLT32, target, -REL32)


class Stream:
    """Items in the order in which they will lie."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self.items: list[Item] = []
        self._waiting: list[Place] = []

    def mark(self, label: Place) -> None:
        """The next item gets the label."""
        self._waiting.append(label)

    def add(self, item: Item) -> None:
        self.items.append(item)
        while self._waiting:
            self.labels.marked[self._waiting.pop()] = item, 0

    def jump(
        self, target: Target, origin: Place, condition: int | None = None, pushed: int = 0
    ) -> None:
        if condition is None:
            opcode, short = b"\xe9", b"\xeb"
        else:
            opcode, short = bytes([0x0F, 0x80 | condition]), bytes([0x70 | condition])
        fields = (branch_field(opcode, target),)
        self.add(Item(opcode + bytes(REL32), origin, fields, (), pushed, short * is_label(target)))

    def call(self, target: Target, origin: Place) -> None:
        fields = (branch_field(b"\xe8", target),)
        self.add(Item(b"\xe8" + bytes(REL32), origin, fields, is_call=True))


def _place(items: Iterable[Item], offset: int) -> int:
    for item in items:
        item.offset = offset
        offset += SHORT_SIZE if item.is_short else len(item.code)
    return offset


def lay_out(items: Sequence[Item], labels: Labels, start: int) -> int:
    """Give the items their offsets, with each jump among them as short as it can be.

    Returns the offset of their end.
    """
    own, short = set(items), []
    for item in items:
        if item.short and (mark := labels.marked.get(item.fields[0].target)) and mark[0] in own:
            item.is_short = True
            short.append((item, *mark))
    while True:
        end = _place(items, start)
        too_far = [
            jump
            for jump, target, inside in short
            if jump.is_short
            and target.offset + inside - jump.offset - SHORT_SIZE not in SHORT_REACH
        ]
        if not too_far:
            return end
        for jump in too_far:
            jump.is_short = False
