"""Prove which variables and allocations no other module can have been given a pointer to.

Those are closed: a write to one from another compartment is known to be wrong. A variable is closed
unless it is exported, data points to it, or code takes its address and lets that escape.
"""

from __future__ import annotations

import re
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from iced_x86 import Decoder, Instruction, Mnemonic, OpKind, RegisterExt

from kofferdam.kallsyms.btf import POINTER_SIZE
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.closed.linked import LARGEST_FOLD, Linked, ModuleLinker, link_kernel
from kofferdam.lifter.closed.pointer_flow import (
    COMPARISONS,
    ESCAPED,
    RAX,
    Fate,
    PointerFlow,
    is_indexed,
)
from kofferdam.lifter.flow.stores import writes_operand
from kofferdam.lifter.module import Module, Place
from kofferdam.lifter.vmlinux.core import IMMEDIATES

POINTER = struct.Struct("<Q")
# Code that has taken an address is followed only where it runs in place.
MOVED_CODE = (tables.REPLACEMENTS, tables.BOOT_TESTS)
PARAMETER_OPERATIONS = "param_ops_"
SYSCTL_MEMBERS = ("procname", "mode", "proc_handler", "data", "extra1", "extra2")
PARAMETER_MEMBERS = ("arg", "ops")
LARGEST_MODE = 0o777
# A constant that is folded into an array's address takes it at most so many times its size away.
FOLD_FACTOR = 64
# The ABI gives this alignment to every array of at least this size.
ARRAY_ALIGNMENT = 16
# These instructions take an address as it is. Any other instruction adds something to it.
COPIES = (Mnemonic.MOV, Mnemonic.PUSH)
TABLE_START = re.compile(r"__start_(\w+)")


class _Layouts(NamedTuple):
    """The offsets of the members in SYSCTL_MEMBERS and PARAMETER_MEMBERS."""

    sysctl: tuple[int, ...]
    parameter: tuple[int, ...]


class _Pointers(NamedTuple):
    """Where the pointers in data lead: those of sysctls and parameters, and all others."""

    parsed: set[int]
    others: set[int]


def _adds(op: Instruction) -> bool:
    return op.mnemonic not in COPIES and not op.is_ip_rel_memory_operand


def _is_lookup(op: Instruction) -> bool:
    return op.mnemonic != Mnemonic.LEA and is_indexed(op)


class _Sums:
    """The instructions that add an index to an address, which may have a constant folded in."""

    def __init__(self, found: Iterable[tuple[int, Instruction]]) -> None:
        self._found = sorted(found, key=itemgetter(0))
        self._addresses = [address for address, _ in self._found]

    def within(self, reach: range) -> list[tuple[int, Instruction]]:
        first, end = (bisect_left(self._addresses, each) for each in (reach.start, reach.stop))
        return self._found[first:end]


class _Analysis:
    """The escape analysis of one linked image."""

    def __init__(self, kernel: Kernel, layouts: _Layouts, image: Linked, flow: PointerFlow) -> None:
        self._kernel, self._layouts, self._image, self._flow = kernel, layouts, image, flow
        self._graph = image.code.graph
        self._starts = [variable.start for variable in image.variables]
        self._span = (
            range(self._starts[0] - LARGEST_FOLD, image.variables[-1].stop + LARGEST_FOLD)
            if self._starts
            else range(0)
        )
        # Sections that lie among the variables and hold none, such as a module's struct module.
        spans = (range(s.address, s.address + len(s.data)) for s in self._graph.segments)
        self._gaps = [
            span
            for span in spans
            if span.start in self._span
            and self._number(span.start) >= 0
            and image.variables[self._number(span.stop - 1)].stop <= span.start
        ]
        # By the variable's number: the instructions that take its address, and that access it.
        self._takers: dict[int, list[Instruction]] = {}
        self._users: dict[int, list[Instruction]] = {}
        self._moved: set[int] = set()
        self._contents: dict[int, bool] = {}
        sums: list[tuple[int, Instruction]] = []
        indexed: list[tuple[int, Instruction]] = []
        for segment in self._graph.segments:
            if segment.is_code:
                found = self._index(Decoder(64, segment.data, ip=segment.address))
                self._moved.update(op.ip for op in found if segment.name in MOVED_CODE)
                sums += ((at, op) for op in found if _adds(op) for at in self._taken_by(op))
                indexed += ((op.memory_displacement, op) for op in found if _is_lookup(op))
        self._sums, self._indexed = _Sums(sums), _Sums(indexed)

    def _number(self, address: int) -> int:
        return bisect_right(self._starts, address) - 1

    def _may_be_array(self, span: range) -> bool:
        """Can a variable be an array of objects? That of a sysctl or a parameter cannot."""
        is_shaped = len(span) >= ARRAY_ALIGNMENT and span.start % ARRAY_ALIGNMENT == 0
        return is_shaped and span.start not in self._pointers.parsed

    def _folded_into(self, number: int, sums: _Sums) -> Iterator[Instruction]:
        """The instructions whose address lies elsewhere, and can stand for this variable."""
        span = self._image.variables[number]
        if self._may_be_array(span):
            fold = min(FOLD_FACTOR * len(span), LARGEST_FOLD)
            return (op for _, op in sums.within(range(span.start - fold, span.stop + fold)))
        # For any other variable, only an address just before it counts.
        before = sums.within(range(span.start - FOLD_FACTOR * POINTER_SIZE, span.start))
        return (op for at, op in before if self._starts[self._number(at)] != at)

    def _is_reached(self, number: int, sums: _Sums) -> bool:
        return any(True for _ in self._folded_into(number, sums))

    def _may_name_one(self, address: int) -> bool:
        return address in self._span and not any(address in gap for gap in self._gaps)

    def _taken_by(self, op: Instruction) -> list[int]:
        values = [op.immediate(i) for i in range(op.op_count) if op.op_kind(i) in IMMEDIATES]
        values += [op.memory_displacement] * (op.mnemonic == Mnemonic.LEA)
        return list(filter(self._may_name_one, values))

    def _index(self, code: Iterable[Instruction]) -> list[Instruction]:
        """Record the instructions that name each variable, and return all that may name one."""
        low, high = self._span.start, self._span.stop
        narrow_low, narrow_high = low % (1 << 32), high % (1 << 32)
        found = [
            op
            for op in code
            if low <= op.memory_displacement < high or narrow_low <= op.immediate32 < narrow_high
        ]
        for op in found:
            for address in self._taken_by(op):
                self._takers.setdefault(self._number(address), []).append(op)
            if op.mnemonic != Mnemonic.LEA and op.memory_displacement in self._span:
                self._users.setdefault(self._number(op.memory_displacement), []).append(op)
        return found

    def _is_sysctl_field(self, place: int) -> bool:
        """Does the pointer at `place` lead to a sysctl's variable, or to one of its bounds?"""
        name, mode, handler, *pointers = self._layouts.sysctl
        return any(
            0 < self._graph.word(start + mode, 2) <= LARGEST_MODE
            and self._is_function(self._graph.word(start + handler))
            and re.match(rb"[\w.-]+\0", self._graph.read(self._graph.word(start + name), 64))
            for start in (place - offset for offset in pointers)
        )

    def _is_function(self, address: int) -> bool:
        return address in self._graph.functions or address in self._kernel.text

    def _is_parameter_field(self, place: int) -> bool:
        """Is a pointer the variable of a parameter that the kernel's own operations parse?"""
        argument, operations = self._layouts.parameter
        address = self._graph.word(place - argument + operations)
        symbol = self._kernel.symbol_at(address)
        return symbol.address == address and symbol.name.startswith(PARAMETER_OPERATIONS)

    @cached_property
    def _pointers(self) -> _Pointers:
        found = _Pointers(set(), set())
        tops = range(self._span.start >> 24, (self._span.stop >> 24) + 1)
        ends = [re.compile(re.escape(top.to_bytes(5, "little"))) for top in tops]
        for segment in (segment for segment in self._graph.segments if not segment.is_code):
            for match in (match for end in ends for match in end.finditer(segment.data, 3)):
                place = segment.address + match.end() - POINTER_SIZE
                (value,) = POINTER.unpack_from(segment.data, match.end() - POINTER_SIZE)
                if self._may_name_one(value):
                    is_parsed = self._is_parameter_field(place) or self._is_sysctl_field(place)
                    (found.parsed if is_parsed else found.others).add(value)
        return found

    @cached_property
    def _handed_out(self) -> frozenset[int]:
        """The numbers of the variables that are exported, or that data points to."""
        addresses = (*self._image.exported, *self._pointers.others)
        return frozenset(map(self._number, filter(self._may_name_one, addresses)))

    def _fate_of_result(self, op: Instruction) -> Fate:
        """The fate of the value that an instruction takes from its second operand."""
        if op.mnemonic in COMPARISONS:
            return Fate()
        if op.op0_kind != OpKind.REGISTER or op.ip in self._moved or self._flow.is_confined(op.ip):
            return ESCAPED
        is_followed = RegisterExt.is_gpr(op.op0_register)
        return self._flow.after(op, x86.mask([op.op0_register])) if is_followed else ESCAPED

    def _fate_of_load(self, op: Instruction) -> Fate:
        """The fate of what an instruction reads from the variable that it names."""
        if not writes_operand(op):
            return self._fate_of_result(op)
        loaded = x86.written_registers(op).intersection(x86.GENERAL_REGISTERS)
        return self._flow.after(op, held) if (held := x86.mask(loaded)) else Fate()

    def _content_escapes(self, number: int) -> bool:
        """Can a pointer that is stored in this variable get out?"""
        if number not in self._contents:
            # Assume an escape meanwhile, in case the variable is copied into itself.
            self._contents[number] = True
            loads = chain(self._users.get(number, ()), self._folded_into(number, self._indexed))
            self._contents[number] = (
                number in self._handed_out
                or number in self._takers
                or self._is_reached(number, self._sums)
                or any(self.escapes(self._fate_of_load(op)) for op in loads)
            )
        return self._contents[number]

    def _holds(self, address: int) -> bool:
        return (
            address in self._span
            and address in self._image.variables[max(self._number(address), 0)]
        )

    def escapes(self, fate: Fate) -> bool:
        return fate.escapes or any(
            not self._holds(address) or self._content_escapes(self._number(address))
            for address in fate.stored_at
        )

    def _lies_beside(self, number: int, addresses: Sequence[int]) -> bool:
        """Can one of these sorted addresses be a variable's end, or an element before its start?"""
        span = self._image.variables[number]
        is_named = (
            number in self._users or number in self._takers or span.start in self._pointers.parsed
        )
        first = bisect_left(addresses, span.start - len(span) // 2)
        is_near = first < bisect_right(addresses, span.stop)
        return is_near and (self._may_be_array(span) or not is_named)

    def closed(self) -> list[range]:
        escaped = set(self._pointers.others)
        for op in chain(*self._takers.values()):
            taken = self._taken_by(op)
            if not escaped.issuperset(taken) and self.escapes(self._fate_of_result(op)):
                escaped.update(taken)
        addresses = sorted(escaped)
        opened = self._handed_out | set(map(self._number, addresses))
        sums = self._sums.within(self._span)
        escaping = _Sums((at, op) for at, op in sums if self.escapes(self._fate_of_result(op)))
        return [
            span
            for number, span in enumerate(self._image.variables)
            if span.start in self._image.core_only
            or not (
                number in opened
                or self._lies_beside(number, addresses)
                or self._is_reached(number, escaping)
            )
        ]


class ClosedData(NamedTuple):
    """The closed variables of vmlinux, by address, and how many it has in all."""

    variables: tuple[range, ...] = ()
    total_count: int = 0
    total_bytes: int = 0


class ClosedModule(NamedTuple):
    # The place and size of each closed variable, and how many variables it has in all.
    variables: tuple[tuple[Place, int], ...] = ()
    total_count: int = 0
    # The calls whose result never escapes.
    calls: frozenset[Place] = frozenset()


def _linker_tables(kernel: Kernel) -> Iterator[range]:
    """The arrays that the linker makes of many variables, which code reaches from their start."""
    for symbol in kernel.symbols:
        if match := TABLE_START.fullmatch(symbol.name):
            ends = (*kernel.addresses(f"__stop_{match[1]}"), *kernel.addresses(f"__end_{match[1]}"))
            yield from (range(symbol.address, end) for end in ends)


class EscapeAnalysis:
    """Answers for vmlinux and its modules, which share what is known of its functions."""

    def __init__(self, kernel: Kernel, confined: frozenset[int] = frozenset()) -> None:
        """`confined` are the functions of vmlinux that are in a compartment."""
        self._kernel, self._image = kernel, link_kernel(kernel, confined)
        self._layouts = _Layouts(
            tuple(kernel.field("ctl_table", name).offset for name in SYSCTL_MEMBERS),
            tuple(kernel.field("kernel_param", name).offset for name in PARAMETER_MEMBERS),
        )
        starts = kernel.addresses(x86.PARAVIRT_TABLE)
        paravirt = range(starts[0], kernel.end_of(starts[0])) if starts else range(0)
        self._flow = PointerFlow(self._image.code, paravirt)

    def of_kernel(self) -> ClosedData:
        variables = self._image.variables
        closed = _Analysis(self._kernel, self._layouts, self._image, self._flow).closed()
        ordered = [span.start for span in closed]
        starts = set(ordered)
        for table in [table for table in _linker_tables(self._kernel) if table.start not in starts]:
            first, end = (bisect_left(ordered, each) for each in (table.start, table.stop))
            starts.difference_update(ordered[first:end])
        starts |= self._image.core_only
        return ClosedData(
            tuple(span for span in variables if span.start in starts),
            len(variables),
            sum(map(len, variables)),
        )

    def of_module(self, module: Module, calls: Iterable[Place]) -> ClosedModule:
        """Analyse a module. `calls` are its calls of allocators that return a pointer."""
        linker = ModuleLinker(self._kernel, module)
        image = linker.link(self._image.code.graph)
        flow = self._flow.for_module(image.code)
        analysis = _Analysis(self._kernel, self._layouts, image, flow)

        def stays(call: Place) -> bool:
            node = image.code.graph.node(linker.address(call))
            if node is None or module.section_name(call) in MOVED_CODE:
                return False
            return node.op.is_call_near and not analysis.escapes(flow.after(node.op, RAX))

        return ClosedModule(
            tuple((linker.place(span.start), len(span)) for span in analysis.closed()),
            len(image.variables),
            frozenset(filter(stays, calls)),
        )
