"""Which function of vmlinux can call which.

Functions are numbered by address. A call through a pointer leads to a node after those: one for its
type if that is known, and otherwise ANY. Such a node leads on to the functions that it stands for.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from iced_x86 import Decoder, FlowControl, Instruction, Mnemonic, Register

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import PREFIX_SYMBOLS
from kofferdam.lifter.vmlinux.core import IMMEDIATES, INT3
from kofferdam.lifter.vmlinux.kernel_graph import kernel_graph
from kofferdam.lifter.vmlinux.kernel_text import DISTANCE
from kofferdam.lifter.vmlinux.static_calls import StaticCalls
from kofferdam.lifter.vmlinux.typeflow import Pointer, State, TypeFlow
from kofferdam.support.errors import UnsupportedError
from kofferdam.support.graph import reachable

SYSTEM_CALL = re.compile(r"__x64_sys_(\w+)")
MOST_SYSTEM_CALLS = 511
CALL_TABLES = ("sys_call_table", "ia32_sys_call_table", "x32_sys_call_table")
# Newer kernels dispatch system calls through a switch in these functions, not through a table.
DISPATCHERS = ("x64_sys_call", "ia32_sys_call", "x32_sys_call")
# These tables hold the addresses of functions, but nothing calls through them.
LISTS = (
    ("__start_mcount_loc", "__stop_mcount_loc"),
    ("__start_kprobe_blacklist", "__stop_kprobe_blacklist"),
    ("__start_error_injection_whitelist", "__stop_error_injection_whitelist"),
)
RELATIVE_POINTERS = (".pci_fixup",)
# The kernel patches in calls of these, whatever the type, and of what its alternatives name.
RETURNS_ZERO = "__static_call_return0"
PATCHED_IN = re.compile(rf"{RETURNS_ZERO}|__raw_callee_save_\w+")
# The entry code reaches these functions by no branch that can be decoded.
ENTERED = ("ret_from_fork", "__x64_sys_ni_syscall")
# The call instructions that ftrace patches to reach its callbacks.
TRACER_CALLS = ("ftrace_call", "ftrace_regs_call", "ftrace_graph_call")
ABSOLUTE = (Register.NONE, Register.RIP)
THUNKS = ("__x86_indirect", x86.STATIC_CALL, x86.FENTRY, x86.RETURN_THUNK)


class Function(NamedTuple):
    start: int
    instructions: int
    # The address just past the function's ftrace site, or 0 if it has none.
    body: int
    calls: frozenset[int]
    # The targets of the function's tail calls, which share its caller.
    jumps: frozenset[int]


@dataclass(frozen=True)
class CallGraph:
    functions: Sequence[Function]
    # For each node after the functions, those that it stands for. The first is ANY, and the second
    # has the functions of no known type, which any other may mean too.
    members: Sequence[frozenset[int]]
    shapes: Mapping[str, int]
    # By number: each system call's name and function.
    system_calls: Mapping[int, tuple[str, int]]
    dispatchers: frozenset[int]
    # The entry code, which can run in any system call; and what can be called from anywhere.
    entries: frozenset[int]
    patched_in: frozenset[int]
    # How many calls through pointers have a known type, and how many there are in all.
    typed_sites: tuple[int, int]

    @property
    def any(self) -> int:
        return len(self.functions)

    def at(self, address: int) -> int:
        return bisect_right(self.functions, address, key=lambda function: function.start) - 1

    def _next(self, node: int) -> Iterable[int]:
        if node >= self.any:
            return (*self.members[node - self.any], self.any + 1)
        function = self.functions[node]
        return () if node in self.dispatchers else function.calls | function.jumps

    def reach(self, roots: Iterable[int], known: frozenset[int] = frozenset()) -> set[int]:
        """The nodes reachable from `roots`, leaving out `known`, an earlier result of reach()."""
        return reachable(set(roots) - known, lambda node: set(self._next(node)) - known)


def _words(kernel: Kernel, name: str) -> Sequence[int]:
    found = (kernel.read(at, kernel.end_of(at) - at) for at in kernel.addresses(name))
    return [word for data in found for word in memoryview(data[: len(data) & -8]).cast("Q")]


def _data_pointers(kernel: Kernel) -> Iterator[int]:
    spans = [kernel.between(*bounds) for bounds in LISTS if kernel.addresses(bounds[0])]
    spans += (range(at, kernel.end_of(at)) for name in CALL_TABLES for at in kernel.addresses(name))
    for section in kernel.vmlinux.sections:
        if section.name in RELATIVE_POINTERS:
            distances = memoryview(section.data[: section.size & -4]).cast("i")
            yield from (section.address + 4 * i + value for i, value in enumerate(distances))
        elif section.is_loaded and not section.is_code:
            data = bytearray(section.data[: len(section.data) & -8])
            for span in spans:
                if 0 <= (at := span.start - section.address) < len(data):
                    data[at : at + len(span)] = bytes(len(span))
            yield from memoryview(data).cast("Q")


def named_by(op: Instruction) -> int:
    """The address that an instruction takes as a constant, or 0."""
    if op.op1_kind in IMMEDIATES:
        return op.immediate(1)
    if op.op0_kind in IMMEDIATES:
        return op.immediate(0)
    return op.memory_displacement if op.mnemonic == Mnemonic.LEA else 0


class _Builder:
    def __init__(self, kernel: Kernel) -> None:
        graph = kernel_graph(kernel)
        self.kernel, self.flow, self.labels = kernel, TypeFlow(kernel, graph), graph.side.labels
        named = [s for s in kernel.symbols if s.address in kernel.text]
        self.starts = sorted({s.address for s in named if not s.name.startswith(PREFIX_SYMBOLS)})
        self.numbers = {start: number for number, start in enumerate(self.starts)}
        self.any = len(self.starts)
        self.thunks = {s.address: s.name for s in named if s.name.startswith(THUNKS)}
        self.shapes: dict[str, int] = {}
        self.taken: set[int] = set()
        self.sites: list[int] = []
        self.paravirt = kernel.addresses(x86.PARAVIRT_TABLE)
        self.static_calls = StaticCalls(kernel)

    def decode(self, start: int) -> list[Instruction]:
        code = self.kernel.read(start, self.kernel.end_of(start) - start)
        return list(Decoder(64, code[: len(code.rstrip(INT3)) + x86.LONGEST_INSTRUCTION], ip=start))

    def node(self, prototype: int | None) -> int:
        shape = self.flow.types.shape(prototype) if prototype else None
        if shape is None:
            return self.any
        return self.shapes.setdefault(shape, self.any + 2 + len(self.shapes))

    def _paravirt_slot(self, address: int) -> Pointer | None:
        table = self.flow.types.structure("paravirt_patch_template")
        if not (table and self.paravirt):
            return None
        return self.flow.types.load(table._replace(offset=address - self.paravirt[0]))

    def _through_pointer(self, op: Instruction, state: State) -> int | None:
        """The node that an indirect call leads to; None for a paravirt call of assembly code.

        A static call gives its trampoline's address, which _with_static_calls() resolves later.
        """
        thunk = self.thunks.get(op.near_branch_target, "")
        if thunk.startswith(x86.STATIC_CALL):
            return op.near_branch_target
        if thunk:
            value = state.get(getattr(Register, thunk.rpartition("_")[2].upper(), Register.NONE))
        elif not x86.has_memory_operand(op):
            value = state.get(op.op0_register)
        elif op.memory_base in ABSOLUTE and (slot := self._paravirt_slot(op.memory_displacement)):
            return self.node(slot.type) if slot.type else None
        else:
            value = self.flow.loaded(op, state)
        return self.node(value.type if value and not value.offset else None)

    def _static_call(self, trampoline: int, known: Mapping[int, set[int]]) -> frozenset[int]:
        default = self.decode(trampoline)[0].near_branch_target
        if trampoline in known:
            return self.numbered({default, *known[trampoline]} - self.thunks.keys())
        has_type = default not in self.kernel.addresses(RETURNS_ZERO)
        return frozenset({self.node(self.flow.prototype(default) if has_type else None)})

    def _with_static_calls(self, functions: Iterable[Function]) -> list[Function]:
        known = self.static_calls.known()
        leads = {at: self._static_call(at, known) for at in self.thunks.keys() & self.sites}

        def resolved(nodes: frozenset[int]) -> frozenset[int]:
            used = leads.keys() & nodes
            return (nodes - used).union(*(leads[at] for at in used)) if used else nodes

        self.sites = [self.any if self.any in leads.get(n, ()) else n for n in self.sites]
        return [f._replace(calls=resolved(f.calls), jumps=resolved(f.jumps)) for f in functions]

    def _note_addresses(self, body: Sequence[Instruction]) -> None:
        """Record the addresses that one function takes."""
        # Only an instruction that is long enough to hold an address can take one.
        long = (op for op in body if op.len > DISTANCE.size and op.flow_control == FlowControl.NEXT)
        named = set(map(named_by, long))
        self.taken |= named
        self.static_calls.see(body, named)

    def _states(self, body: list[Instruction], parts: Iterable[int]) -> dict[int, State]:
        cold = (self.starts[n] for n in parts if n < self.any)
        cold = (start for start in cold if ".cold" in self.kernel.symbol_at(start).name)
        return self.flow.states([*body, *(op for s in cold for op in self.decode(s))])

    def function(self, number: int) -> Function:
        start = self.starts[number]
        body = [] if start in self.thunks else self.decode(start)
        calls: set[int] = set()
        jumps: set[int] = set()
        indirect, after_site, labels = [], 0, self.labels
        self._note_addresses(body)
        for op in [op for op in body if op.flow_control != FlowControl.NEXT or op.ip in labels]:
            is_label = op.flow_control == FlowControl.NEXT
            target = labels[op.ip] if is_label else op.near_branch_target
            thunk = self.thunks.get(target)
            if thunk == x86.FENTRY and op.ip - start <= len(x86.ENDBR64):
                after_site = op.next_ip
            elif op.flow_control in x86.INDIRECT or (thunk and thunk.startswith(THUNKS[:2])):
                indirect.append(op)
            elif not thunk and target in self.kernel.text:
                (calls if op.is_call_near else jumps).add(bisect_right(self.starts, target) - 1)
        jumps.discard(number)
        calls |= {self.any} if self.kernel.symbol_at(start).name in TRACER_CALLS else set()
        states = self._states(body, jumps) if indirect else {}
        for op in indirect:
            if (node := self._through_pointer(op, states.get(op.ip, {}))) is not None:
                (calls if x86.is_call(op) else jumps).add(node)
                self.sites.append(node)
        real = [op for op in body if op.mnemonic not in x86.PADDING]
        # Assembly runs on from one symbol to the next.
        if (
            real
            and not after_site
            and real[-1].flow_control not in x86.ENDS
            and number + 1 < self.any
        ):
            jumps |= {number + 1} if real[-1].next_ip == self.starts[number + 1] else set()
        return Function(start, len(real), after_site, frozenset(calls), frozenset(jumps))

    def numbered(self, addresses: Iterable[int]) -> frozenset[int]:
        return frozenset(self.numbers[at] for at in self.numbers.keys() & addresses)

    def _members(self, taken: frozenset[int]) -> list[frozenset[int]]:
        """The functions that each type's node stands for.

        Every export counts, since a module can hand the kernel a pointer to it.
        A function that shares its name has no known type, and is listed under each it may have.
        What the paravirt table holds is listed under its slot's type too, since some are cast.
        """
        kernel = self.kernel
        found: dict[int, set[int]] = {}
        for number in sorted(taken | self.numbered(e.address for e in kernel.exports.values())):
            start = self.starts[number]
            candidates = kernel.btf.function_types(kernel.symbol_at(start).name)
            for prototype in (self.flow.prototype(start), *candidates):
                found.setdefault(self.node(prototype), set()).add(number)
        for index, held in enumerate(_words(kernel, x86.PARAVIRT_TABLE)):
            slot = self._paravirt_slot(self.paravirt[0] + 8 * index)
            if slot and (node := self.node(slot.type)) != self.any:
                found.setdefault(node, set()).update(self.numbered([held]))
        typed = (frozenset(found.get(node, ())) for node in self.shapes.values())
        return [taken, taken & found.get(self.any, set()), *typed]

    def _system_calls(self) -> dict[int, tuple[str, int]]:
        names: dict[int, list[str]] = {}
        for symbol in self.kernel.symbols:
            if match := SYSTEM_CALL.fullmatch(symbol.name):
                names.setdefault(symbol.address, []).append(match[1])
        table = _words(self.kernel, CALL_TABLES[0])
        found = {
            number: (names[at][0], self.numbers[at])
            for number, at in enumerate(table)
            if at in names and table.count(at) == 1 and number < MOST_SYSTEM_CALLS
        }
        if not found:
            raise UnsupportedError("it has no table of system calls, so no program can be confined")
        return found

    def build(self) -> CallGraph:
        kernel = self.kernel
        functions = [self.function(number) for number in range(self.any)]
        patched_in = {s.address for s in kernel.symbols if PATCHED_IN.fullmatch(s.name)}
        for section in kernel.vmlinux.sections:
            if section.is_code and section.address not in kernel.text:
                code = list(Decoder(64, section.data, ip=section.address))
                for _, body in groupby(code, lambda op: kernel.symbol_at(op.ip).address):
                    self._note_addresses(list(body))
                if section.name == tables.REPLACEMENTS:
                    patched_in.update(op.near_branch_target for op in code)
        entry = kernel.between("__entry_text_start", "__entry_text_end")
        pointers = set(_data_pointers(kernel))
        self.static_calls.lose(pointers)
        return CallGraph(
            self._with_static_calls(functions),
            self._members(self.numbered(self.taken | pointers)),
            self.shapes,
            self._system_calls(),
            self.numbered(at for name in DISPATCHERS for at in kernel.addresses(name)),
            self.numbered(
                (
                    *filter(entry.__contains__, self.starts),
                    *(a for n in ENTERED for a in kernel.addresses(n)),
                )
            ),
            self.numbered(patched_in),
            (len(self.sites) - self.sites.count(self.any), len(self.sites)),
        )


def build_graph(kernel: Kernel) -> CallGraph:
    return _Builder(kernel).build()
