"""The switch gate table as the monitor reads it; its sgt.h has the layouts."""

from __future__ import annotations

import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.built_in import BuiltIn
from kofferdam.lifter.layout import text_region
from kofferdam.lifter.module import Module, Place, parse_module
from kofferdam.lifter.modules.crossings import Route
from kofferdam.lifter.modules.escapes import DATA_SECTIONS
from kofferdam.lifter.modules.stack import VARIADIC
from kofferdam.rewriter.abi import DIGEST_SIZE, GATE_SECTION
from kofferdam.rewriter.gates.code import GateRow
from kofferdam.rewriter.plan.attach import Attachment
from kofferdam.rewriter.plan.fingerprint import fingerprint
from kofferdam.rewriter.rewrite import Rewritten
from kofferdam.sgt.allocators import NONE
from kofferdam.sgt.keys import Key
from kofferdam.sgt.table import FORMAT, REST, ExitGate, ModuleGates, Routine, Sgt

MAGIC = int.from_bytes(b"KSGT", "little")
HEADER = struct.Struct("<IIII")
COMPARTMENT = struct.Struct("<56sIIIIII")
BUILD_ID = struct.Struct("<32p")
DATA = struct.Struct("<IIII")
CLOSED = struct.Struct("<II")
MODULE = struct.Struct(f"<56s{DIGEST_SIZE}s32sI20s20s10I{len(DATA_SECTIONS) * DATA.size}sIH??")
FORM = struct.Struct("<IIIII")
GATE = struct.Struct("<III")
GRANT = struct.Struct("<II")
EXIT = struct.Struct("<IHHIIHH??BBBBBBB?2xI")
ENTRY = struct.Struct("<IIHH")
CALL = struct.Struct("<IIIBB2s")
NAMED_GRANT = struct.Struct("<III")
ROUTINE = struct.Struct("<IIIHHI")

# An object's tag has seven bits. Functions beyond these allocate no private memory.
MAX_TAG = 127
# A fingerprint that ends at once.
NO_CODE = bytes([3 << 5 | 1])
IN_INIT = 1 << 31
LONGEST_ANCHOR = 128
NO_SITE, NO_PLACE = 0xFFFF, 0xFFFFFFFF


def with_header(magic: int, version: int, body: bytes) -> bytes:
    return HEADER.pack(magic, version, HEADER.size + len(body), zlib.crc32(body)) + body


def with_counts(*arrays: Sequence[bytes]) -> bytes:
    counts = struct.pack(f"<{len(arrays)}I", *map(len, arrays))
    return counts + b"".join(row for array in arrays for row in array)


@dataclass
class _Arrays:
    kernel: Kernel
    # The key of the compartment that exports a name.
    keys: Mapping[str, int]
    tags: Mapping[tuple[str, str], int]
    gates: list[bytes] = field(default_factory=list)
    exits: list[bytes] = field(default_factory=list)
    entries: list[bytes] = field(default_factory=list)
    calls: list[bytes] = field(default_factory=list)
    named_grants: list[bytes] = field(default_factory=list)
    routines: list[bytes] = field(default_factory=list)
    closed: list[bytes] = field(default_factory=list)
    # How many there have been so far.
    modules: int = 0
    allocators: int = 0
    # Names and fingerprints.
    pool: bytearray = field(default_factory=bytearray)

    def pooled(self, data: bytes) -> int:
        self.pool += data
        return len(self.pool) - len(data)

    def name(self, text: str) -> int:
        return self.pooled(text.encode("latin-1") + b"\0")

    def form(self, module: Module, rows: Sequence[GateRow], size: int) -> bytes:
        prints = (
            NO_CODE if isinstance(module, BuiltIn) else fingerprint(self.kernel, module, init=init)
            for init in (False, True)
        )
        place = _extend(self.gates, [GATE.pack(*row) for row in rows])
        return FORM.pack(*place, size, *map(self.pooled, prints))

    def _allocator(self, gate: ExitGate) -> tuple[int, ...]:
        if gate.allocator is None or not gate.serves_heap:
            return (self.modules, 0, False, False, 0, NONE, NONE, NONE, NONE, NONE)
        self.allocators += 1
        way, size, flags, subject, is_narrow, node, nodes = gate.allocator
        return (
            self.modules,
            self.allocators - 1,
            gate.slots > 0,
            is_narrow,
            way,
            size,
            flags,
            subject,
            node,
            nodes,
        )

    def _fate(self, gates: ModuleGates, routine: Routine) -> tuple[int, int]:
        """Its tag, and the key of what it allocates."""
        tag, own = self.tags.get((gates.name, routine.name), 0), gates.compartment
        is_private = (tag or routine.name == REST) and not (routine.escapes or routine.sharers)
        return tag, own.key if is_private else own.key_for(routine.sharers)

    def _data_section(self, gates: ModuleGates, name: str) -> bytes:
        """The monitor finds the section by a variable whose name the module has only once."""
        file = gates.lifted.module.elf
        index = file.index(name) if gates.closed.variables else None
        spans = [
            range(p.offset, p.offset + n) for p, n in gates.closed.variables if p.section == index
        ]
        uses = Counter(symbol.name for symbol in file.symbols) if spans else Counter()
        for symbol in file.symbols if spans else ():
            is_variable = symbol.section == index and symbol.type == elf.STT_OBJECT
            if is_variable and uses[symbol.name] == 1 and len(symbol.name) < LONGEST_ANCHOR:
                rows = _extend(self.closed, _closed_rows(spans, 0))
                return DATA.pack(self.name(symbol.name), symbol.value, *rows)
        return DATA.pack(self.name(""), 0, 0, 0)

    def module(
        self, gates: ModuleGates, home: int, result: Rewritten | None, plan: Attachment
    ) -> bytes:
        """Built-in code is not rewritten."""
        module = gates.lifted.module
        text, init = text_region(module), text_region(module, init=True)

        def offset(place: Place) -> int:
            if not result:
                return place.offset
            return text.offset(place) if place in text else IN_INIT | init.offset(place)

        def first_stub(place: Place | None) -> int:
            later = (
                at
                for origin, at in (result.stubs if result else ())
                if place and place in text and origin >= place
            )
            return next(later, NO_PLACE)

        exits = [
            EXIT.pack(
                self.name(gate.name),
                gate.route is Route.INDIRECT,
                self.keys.get(gate.name, Key.CORE),
                *(*plan.fields.get(number, ()), 0, 0)[:2],
                *self._allocator(gate),
                gate.pointers,
                gate.never_escapes,
                result.departures.get(number, 0) if result else _callee(gate),
            )
            for number, gate in enumerate(gates.exits, gates.first_exit)
        ]
        entries = [
            ENTRY.pack(
                self.name(function.name),
                offset(function.place),
                site.offset - function.place.offset if site and slots <= VARIADIC else NO_SITE,
                slots,
            )
            for function, _, _, slots, site, _ in gates.entries
        ]
        calls = [
            CALL.pack(offset(c.place), c.gate, c.exit, len(c.opcode), c.optional, c.opcode)
            for c in plan.calls
        ]
        grants = [NAMED_GRANT.pack(self.name(g.symbol), g.offset, g.size) for g in gates.grants]
        routines = [
            ROUTINE.pack(
                self.name(routine.name),
                offset(routine.place) if routine.place else NO_PLACE,
                routine.size,
                *self._fate(gates, routine),
                first_stub(routine.place),
            )
            for routine in ((*gates.strict.routines, gates.strict.rest) if gates.strict else ())
        ]
        self.modules += 1
        attached = self.form(module, plan.code.rows, len(plan.code.file.data(GATE_SECTION)))
        return MODULE.pack(
            gates.name.encode(),
            result.digest if result else b"",
            BUILD_ID.pack(bytes.fromhex(module.elf.build_id)),
            home,
            self.form(parse_module(result.image), result.rows, result.gates_size)
            if result
            else attached,
            attached,
            *_extend(self.exits, exits),
            *_extend(self.entries, entries),
            *_extend(self.calls, calls),
            *_extend(self.named_grants, grants),
            *_extend(self.routines, routines),
            b"".join(self._data_section(gates, name) for name in DATA_SECTIONS),
            plan.ungated,
            not result,
            gates.uses_inodes,
            gates.sets_entries,
        )


def _closed_rows(spans: Iterable[range], base: int) -> list[bytes]:
    """Sorted spans, with those that touch made one."""
    joined: list[range] = []
    for span in spans:
        start = joined.pop().start if joined and joined[-1].stop == span.start else span.start
        joined.append(range(start, span.stop))
    return [CLOSED.pack(span.start - base, len(span)) for span in joined]


def _callee(gate: ExitGate) -> int:
    target = gate.sites[0].target
    return target.offset if isinstance(target, Place) else 0


def _extend(array: list[bytes], rows: Sequence[bytes]) -> tuple[int, int]:
    """Returns the index of the first new row, and their number."""
    array += rows
    return len(array) - len(rows), len(rows)


def _tags(sgt: Sgt) -> Iterator[tuple[tuple[str, str], int]]:
    """By module and function. Those whose objects can be private come first."""
    for own in sgt.compartments:
        rows = (row for row in sgt.routines if row[0].compartment == own and row[1].allocates)
        names = ((m.name, r.name) for m, r in sorted(rows, key=lambda row: row[1].escapes))
        yield from zip(dict.fromkeys(names), range(1, MAX_TAG + 1), strict=False)


def encode_sgt(
    kernel: Kernel,
    sgt: Sgt,
    rewritten: Mapping[str, Rewritten],
    attachments: Sequence[Attachment],
) -> bytes:
    keys = {name: m.compartment.key for m in sgt.modules for name in m.lifted.module.exports}
    arrays = _Arrays(kernel, keys, dict(_tags(sgt)))
    homes = {compartment.name: number for number, compartment in enumerate(sgt.compartments)}
    modules = [
        arrays.module(gates, homes[gates.compartment.name], rewritten.get(gates.name), plan)
        for gates, plan in zip(sgt.modules, attachments, strict=True)
    ]
    compartments = [
        COMPARTMENT.pack(
            c.name.encode(), c.key, c.open_key, c.last_key, c.rights, c.allowed_bits, c.strict_index
        )
        for c in sgt.compartments
    ]
    grants = [
        GRANT.pack(kernel.address(grant.symbol) + grant.offset - kernel.text.start, grant.size)
        for grant in sgt.grants
    ]
    body = with_counts(
        *(compartments, modules, arrays.gates, grants),
        *(arrays.exits, arrays.entries, arrays.calls, arrays.named_grants, arrays.routines),
        *(_closed_rows(sgt.core_closed.variables, kernel.text.start), arrays.closed),
    )
    return with_header(MAGIC, FORMAT, body + arrays.pool)
