"""A module's code with every path that the running kernel can take through it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kofferdam.rewriter.verify.listing import Address, Line, Listing

ALTERNATIVES, EXCEPTIONS, JUMP_LABELS = ".altinstructions", "__ex_table", "__jump_table"
FTRACE_SITES, BUGS, PARAVIRT_SITES = "__mcount_loc", "__bug_table", ".parainstructions"
RETURN_SITES, RETPOLINE_SITES = ".return_sites", ".retpoline_sites"
STATIC_CALL_SITES, LOCK_PREFIXES = ".static_call_sites", ".smp_locks"
TABLES = (
    *(EXCEPTIONS, JUMP_LABELS, FTRACE_SITES, BUGS, PARAVIRT_SITES, RETURN_SITES),
    *(RETPOLINE_SITES, STATIC_CALL_SITES, LOCK_PREFIXES),
)
# In an entry: where control goes instead, a jump label's key, and an alternative's CPU feature.
DESTINATION, KEY, FEATURE = 4, 8, 8
POINTER = 8
ENDS = frozenset({"jmp", "ret", "int3", "iretq", "retf", "retfq", "sysret", "sysretq", "ljmp"})


class Formats(NamedTuple):
    """What differs between kernels."""

    entry_sizes: Mapping[str, int]
    # The offset in an alternative of its length, which that of its replacement follows.
    lengths_at: int


class Row(NamedTuple):
    data: bytes
    fields: Mapping[int, Address]


class Variant(NamedTuple):
    feature: bytes
    site: Address
    rejoin: Address
    first: Address
    end: Address


class Point(NamedTuple):
    """An instruction about to run. One in a replacement has its variant, which says where."""

    at: Address
    variant: Variant | None = None
    # At the site of an alternative: the loader has left it as it is.
    is_unpatched: bool = False

    @property
    def runs_at(self) -> Address:
        variant = self.variant
        return plus(variant.site, self.at.offset - variant.first.offset) if variant else self.at

    def towards(self, address: Address) -> Point:
        variant = self.variant
        if variant is None or not variant.first <= address <= variant.end:
            return Point(address)
        return Point(variant.rejoin) if address == variant.end else Point(address, variant)


def plus(address: Address, distance: int) -> Address:
    return tuple.__new__(Address, (address[0], address[1] + distance))


class Program:
    def __init__(self, listing: Listing, formats: Formats) -> None:
        self.listing, self._formats = listing, formats
        self.lines = {line.at: line for line in listing.lines}
        self.rows: dict[Address, dict[str, Row]] = {}
        for table in TABLES:
            for row in self._table(table):
                self.rows.setdefault(row.fields[0], {})[table] = row
        self.variants: dict[Address, list[Variant]] = {}
        for data, fields in self._table(ALTERNATIVES):
            site, first, (room, size) = (
                fields[0],
                fields[DESTINATION],
                data[formats.lengths_at :][:2],
            )
            feature = data[FEATURE : formats.lengths_at]
            variant = Variant(feature, site, plus(site, room), first, plus(first, size))
            self.variants.setdefault(site, []).extend([variant] if room else [])

    def _table(self, title: str) -> Iterator[Row]:
        data, fields = self.listing.data(title), self.listing.fields(title)
        size = self._formats.entry_sizes[title] if data else 1
        for start in range(0, len(data), size):
            own = {at: fields[start + at][1] for at in range(0, size, 4) if start + at in fields}
            yield Row(data[start : start + size], own)

    def row(self, address: Address, table: str) -> Row | None:
        rows = self.rows.get(address)
        return rows.get(table) if rows else None

    def choices(self, point: Point) -> list[Point]:
        """What the loader may have put at a point, starting with what the file has there."""
        variants = None if point.is_unpatched else self.variants.get(point.at)
        if not variants:
            return []
        others = (Point(variant.first, variant).towards(variant.first) for variant in variants)
        return [Point(point.at, None, is_unpatched=True), *others]

    def following(self, point: Point, line: Line) -> Point:
        return point.towards(plus(line.at, line.size))

    def cases(self, line: Line) -> list[Address]:
        """Where a jump table may lead. Its end is not known, so this can run into the next one."""
        found: list[Address] = []
        if line.mnemonic == "jmp" and line.branch is None and line.addresses:
            table = line.addresses[0]
            fields = self.listing.fields(table.base)
            while (field := fields.get(table.offset + POINTER * len(found))) is not None:
                is_next = found and plus(table, POINTER * len(found)) in self.listing.named
                if is_next or not self.listing.is_code(field[1]):
                    break
                found.append(field[1])
        return found

    def is_traced(self, function: Address) -> bool:
        line = self.lines.get(function)
        site = plus(function, line.size) if line and line.mnemonic == "endbr64" else function
        return self.row(site, FTRACE_SITES) is not None

    def ends_path(self, line: Line) -> bool:
        """A call or a trap just before another function's cold part does not come back."""
        if line.mnemonic in ("call", "ud2"):
            return ".cold" in self.listing.names.get(plus(line.at, line.size), "")
        return line.mnemonic in ENDS

    def onward(self, point: Point, line: Line) -> list[Point]:
        """Where control can go from an instruction, short of following calls and exceptions."""
        label = self.row(line.at, JUMP_LABELS)
        targets = [label.fields[DESTINATION]] if label else self.cases(line)
        if line.branch and line.mnemonic != "call" and self.listing.is_code(line.branch):
            targets.append(line.branch)
        if label or not self.ends_path(line):
            targets.append(plus(line.at, line.size))
        return [point.towards(target) for target in targets]
