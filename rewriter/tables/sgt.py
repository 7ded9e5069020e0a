"""Encode the switch gate table for the monitor."""

from __future__ import annotations

from array import array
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
from kofferdam.rewriter.abi import GATE_SECTION
from kofferdam.rewriter.gates.code import GateRow
from kofferdam.rewriter.layouts.common import SIZES, build_id, extend, with_counts, with_header
from kofferdam.rewriter.layouts.sgt import (
    ARRAYS,
    CALL,
    CLOSED,
    COMPARTMENT,
    DATA,
    ENTRY,
    EXIT,
    FORM,
    GATE,
    GRANT,
    IN_INIT,
    MAGIC,
    MODULE,
    NAMED_GRANT,
    NO_PLACE,
    NO_SITE,
    ROUTINE,
)
from kofferdam.rewriter.plan.attach import Attachment
from kofferdam.rewriter.plan.fingerprint import END, fingerprint
from kofferdam.rewriter.rewrite import Rewritten
from kofferdam.sgt.allocators import NONE
from kofferdam.sgt.keys import Key
from kofferdam.sgt.table import FORMAT, REST, ExitGate, ModuleGates, Routine, Sgt

# An object's tag has seven bits. Functions beyond these allocate no private memory.
MAX_TAG = 127
LONGEST_ANCHOR = SIZES["TEXT_SIZE"]


@dataclass
class _Arrays:
    kernel: Kernel
    # The key of the compartment that exports a name.
    keys: Mapping[str, int]
    tags: Mapping[tuple[str, str], int]
    rows: dict[str, list[bytes]] = field(default_factory=lambda: {name: [] for name in ARRAYS})
    # How many exits so far are allocators.
    allocators: int = 0
    # Names and fingerprints.
    pool: bytearray = field(default_factory=bytearray)

    def pooled(self, data: bytes) -> int:
        self.pool += data
        return len(self.pool) - len(data)

    def name(self, text: str) -> int:
        return self.pooled(text.encode("latin-1") + b"\0")

    def form(self, module: Module, rows: Sequence[GateRow], size: int) -> bytes:
        text, init_text = (
            END if isinstance(module, BuiltIn) else fingerprint(self.kernel, module, init=init)
            for init in (False, True)
        )
        gates = [GATE.pack(offset=r.offset, kind=r.kind, exit_or_entry=r.exit) for r in rows]
        return FORM.pack(
            gates=extend(self.rows["gates"], gates),
            gates_size=size,
            fingerprint=self.pooled(text),
            init_fingerprint=self.pooled(init_text),
        )

    def _allocator(self, gate: ExitGate) -> dict[str, int]:
        """The members of an exit's row that describe an allocator."""
        if gate.allocator is None or not gate.serves_heap:
            return dict.fromkeys(("size", "flags", "subject", "node", "nodes"), NONE)
        members = gate.allocator._asdict()
        members["size_is_narrow"] = members.pop("is_narrow")
        self.allocators += 1
        return members | {"allocator": self.allocators - 1, "has_slots": gate.slots > 0}

    def _allocations(self, gates: ModuleGates, routine: Routine) -> dict[str, int]:
        """The tag and the key of what a function allocates."""
        tag, own = self.tags.get((gates.name, routine.name), 0), gates.compartment
        is_private = (tag or routine.name == REST) and not (routine.escapes or routine.sharers)
        return {"tag": tag, "key": own.key if is_private else own.key_for(routine.sharers)}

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
                rows = extend(self.rows["closed"], _closed_rows(spans, 0))
                return DATA.pack(
                    anchor=self.name(symbol.name), anchor_offset=symbol.value, closed=rows
                )
        return DATA.pack(anchor=self.name(""))

    def add_module(
        self, gates: ModuleGates, compartment: int, result: Rewritten | None, plan: Attachment
    ) -> None:
        """`result` is None for built-in code, which is never rewritten."""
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
                name=self.name(gate.name),
                is_indirect=gate.route is Route.INDIRECT,
                key=self.keys.get(gate.name, Key.CORE),
                fields=array("I", plan.fields.get(number, ())).tobytes(),
                module=len(self.rows["modules"]),
                **self._allocator(gate),
                pointers=gate.pointers,
                never_escapes=gate.never_escapes,
                departed_or_callee=result.departures.get(number, 0) if result else _callee(gate),
            )
            for number, gate in enumerate(gates.exits, gates.first_exit)
        ]
        entries = [
            ENTRY.pack(
                name=self.name(function.name),
                place=offset(function.place),
                site=site.offset - function.place.offset if site and slots <= VARIADIC else NO_SITE,
                slots=slots,
            )
            for function, _, _, slots, site, _ in gates.entries
        ]
        calls = [
            CALL.pack(
                place=offset(call.place),
                gate=call.gate,
                exit=call.exit,
                opcode_size=len(call.opcode),
                optional=call.optional,
                opcode=call.opcode,
            )
            for call in plan.calls
        ]
        grants = [
            NAMED_GRANT.pack(name=self.name(grant.symbol), offset=grant.offset, size=grant.size)
            for grant in gates.grants
        ]
        routines = [
            ROUTINE.pack(
                name=self.name(routine.name),
                place=offset(routine.place) if routine.place else NO_PLACE,
                size=routine.size,
                **self._allocations(gates, routine),
                moved=first_stub(routine.place),
            )
            for routine in ((*gates.strict.routines, gates.strict.rest) if gates.strict else ())
        ]
        attached = self.form(module, plan.code.rows, len(plan.code.file.data(GATE_SECTION)))
        rewritten = result and self.form(parse_module(result.image), result.rows, result.gates_size)
        row = MODULE.pack(
            name=gates.name,
            digest=result.digest if result else b"",
            build_id=build_id(module.elf.build_id),
            compartment=compartment,
            rewritten=rewritten or attached,
            attached=attached,
            exits=extend(self.rows["exits"], exits),
            entries=extend(self.rows["entries"], entries),
            calls=extend(self.rows["calls"], calls),
            named_grants=extend(self.rows["named_grants"], grants),
            routines=extend(self.rows["routines"], routines),
            data=b"".join(self._data_section(gates, name) for name in DATA_SECTIONS),
            ungated_calls=plan.ungated,
            is_built_in=not result,
            uses_inodes=gates.uses_inodes,
            sets_entries=gates.sets_entries,
        )
        self.rows["modules"].append(row)


def _closed_rows(spans: Iterable[range], base: int) -> list[bytes]:
    """The rows for sorted spans. Spans that touch are joined."""
    joined: list[range] = []
    for span in spans:
        start = joined.pop().start if joined and joined[-1].stop == span.start else span.start
        joined.append(range(start, span.stop))
    return [CLOSED.pack(offset=span.start - base, size=len(span)) for span in joined]


def _callee(gate: ExitGate) -> int:
    target = gate.sites[0].target
    return target.offset if isinstance(target, Place) else 0


def _tags(sgt: Sgt) -> Iterator[tuple[tuple[str, str], int]]:
    """Tags by module and function. Functions whose objects can be private get theirs first."""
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
    numbers = {compartment.name: number for number, compartment in enumerate(sgt.compartments)}
    for gates, plan in zip(sgt.modules, attachments, strict=True):
        arrays.add_module(gates, numbers[gates.compartment.name], rewritten.get(gates.name), plan)
    arrays.rows["compartments"] = [
        COMPARTMENT.pack(
            name=c.name,
            key=c.key,
            open_key=c.open_key,
            last_key=c.last_key,
            rights=c.rights,
            opened=c.allowed_bits,
            strict_index=c.strict_index,
            uses_software=c.uses_software,
        )
        for c in sgt.compartments
    ]
    arrays.rows["grants"] = [
        GRANT.pack(offset=kernel.address(g.symbol) + g.offset - kernel.text.start, size=g.size)
        for g in sgt.grants
    ]
    arrays.rows["core_closed"] = _closed_rows(sgt.core_closed.variables, kernel.text.start)
    return with_header(MAGIC, FORMAT, with_counts(ARRAYS, arrays.rows) + arrays.pool)
