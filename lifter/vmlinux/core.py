"""What the functions of vmlinux do, as far as gates and hooks need to know."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from iced_x86 import Decoder, FlowControl, Instruction, Mnemonic, OpKind, Register, RegisterExt

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import x86
from kofferdam.lifter.flow import stores
from kofferdam.lifter.flow.linked_graph import LinkedGraph
from kofferdam.lifter.vmlinux.kernel_graph import kernel_graph

CALL_SIZE = 5
SHORT_REACH = 130
INT3 = b"\xcc"
# A call through a variable, whose address is relative to rip or absolute.
CALL_THROUGH = re.compile(b"\xff(?:\x15|\x14\x25)(?=....)", re.DOTALL)
IMMEDIATES = frozenset({OpKind.IMMEDIATE32TO64, OpKind.IMMEDIATE64})
LOCKS = re.compile(r"mutex_lock.*|_raw_(spin|read|write)_lock.*|down(_read|_write)?(_killable)?")
# Reaching these changes nothing: ftrace's hook, a return, and ends that never come back.
INERT = (x86.FENTRY, x86.RETURN_THUNK, x86.STACK_CHECK_FAIL, "__fortify_panic", "fortify_panic")
# Stop proving after this many functions; a large callee is not a mere helper.
PROOF_LIMIT = 24


class Effects(NamedTuple):
    # The function may write other than through its arguments: it names a variable, follows a
    # pointer that it loaded, or calls something unknown.
    reaches_further: bool
    # Every call of the function starts by writing or locking a variable of the core.
    writes_at_once: bool
    uses_stack: bool
    callees: frozenset[int]


class CoreCode:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._data = kernel.between("_sdata", "_end")
        self._inert = {address for name in INERT for address in kernel.addresses(name)}
        # The kernel patches these trampolines, so their bytes do not say where they lead.
        prefixes = (x86.STATIC_CALL, "__x86_indirect")
        self._redirects = {s.address for s in kernel.symbols if s.name.startswith(prefixes)}
        self._effects: dict[int, Effects] = {}

    @cached_property
    def graph(self) -> LinkedGraph:
        return kernel_graph(self.kernel)

    def instructions(self, address: int) -> Iterator[Instruction]:
        """Decode from an address to the next symbol."""
        code = self.kernel.read(address, self.kernel.end_of(address) - address)
        return iter(Decoder(64, code, ip=address))

    def port_inputs(self) -> list[int]:
        """The address of each `ins` instruction's opcode."""
        text = self.kernel.text
        decoder = Decoder(64, self.kernel.read(text.start, len(text)), ip=text.start)
        return [op.next_ip - 1 for op in decoder if op.mnemonic in x86.PORT_INPUT]

    def calls_in(self, span: range) -> Iterator[tuple[int, int]]:
        """The place and target of each direct call in a stretch of text."""
        address = span.start
        while address < span.stop:
            for op in self.instructions(address):
                if op.is_call_near:
                    yield op.ip, op.near_branch_target
            address = self.kernel.end_of(address)

    def branches_to(self, target: int) -> Iterator[Instruction]:
        """Each direct call of a function, or jump to it. Decoding confirms what bytes suggest."""
        start = self.kernel.text.start
        text = self.kernel.read(start, len(self.kernel.text))
        near = range(max(target - SHORT_REACH, start), target + SHORT_REACH)
        functions = {self.kernel.symbol_at(address).address for address in near}
        # Within one 64 KiB stretch, the top half of the displacement takes at most two values.
        stretch = 1 << 16
        for base in range(0, len(text), stretch):
            top = (target - start - base - CALL_SIZE) >> 16
            tops = b"|".join(re.escape(struct.pack("<h", value)) for value in (top, top - 1))
            pattern = re.compile(b"[\xe8\xe9\x80-\x8f](?=..(?:" + tops + b"))", re.DOTALL)
            for match in pattern.finditer(text, base, base + stretch + CALL_SIZE - 1):
                site = start + match.start()
                (distance,) = struct.unpack_from("<i", text, match.end())
                if site + CALL_SIZE + distance == target:
                    functions.add(self.kernel.symbol_at(site).address)
        for function in sorted(functions):
            yield from (op for op in self.instructions(function) if op.near_branch_target == target)

    def calls_to(self, target: int) -> Iterator[int]:
        return (op.ip for op in self.branches_to(target) if op.is_call_near)

    def calls_through(self, pointer: int) -> Iterator[int]:
        """Each call of the function that a variable points to."""
        start = self.kernel.text.start
        text = self.kernel.read(start, len(self.kernel.text))
        functions = set()
        for match in CALL_THROUGH.finditer(text):
            (number,) = struct.unpack_from("<i", text, match.end())
            after = start + match.end() + 4 if match[0].endswith(b"\x15") else 1 << 64
            if after + number == pointer:
                functions.add(self.kernel.symbol_at(start + match.start()).address)
        for function in sorted(functions):
            for op in self.instructions(function):
                if op.is_call_near_indirect and op.memory_displacement == pointer:
                    yield op.ip

    def body_after_ftrace(self, function: int) -> int | None:
        """Where a function goes on after its ftrace site; None if it has none."""
        for op in self.instructions(function):
            if op.is_call_near and op.near_branch_target == self.kernel.address(x86.FENTRY):
                return op.next_ip
            if op.mnemonic != Mnemonic.ENDBR64:
                break
        return None

    def static_call_default(self, trampoline: int) -> str:
        """The function that a static call starts with, whose type all later ones share."""
        jump = next(self.instructions(trampoline))
        return self.kernel.symbol_at(jump.near_branch_target).name if jump.is_jmp_near else ""

    def _names_data(self, op: Instruction) -> bool:
        if op.len < CALL_SIZE:  # too short to hold an address
            return False
        values = [op.immediate(i) for i in range(op.op_count) if op.op_kind(i) in IMMEDIATES]
        if x86.has_memory_operand(op) and not x86.is_per_cpu(op):
            values.append(op.memory_displacement)
        return any(value % (1 << 64) in self._data for value in values)

    def _writes_at_once(self, body: list[Instruction]) -> bool:
        names_lock = False
        for op in body:
            if stores.writes_operand(op) and self._names_data(op):
                return True
            if Register.RDI in x86.written_registers(op):
                names_lock = self._names_data(op) and not x86.has_memory_operand(op)
            if op.flow_control != FlowControl.NEXT and op.near_branch_target not in self._inert:
                callee = self.kernel.symbol_at(op.near_branch_target).name
                return names_lock and bool(LOCKS.fullmatch(callee))
        return False

    def effects(self, function: int) -> Effects:
        if function not in self._effects:
            end = self.kernel.end_of(function)
            code = self.kernel.read(function, end - function)
            # Before an aligned section, the padding can run to megabytes.
            size = len(code.rstrip(INT3)) + x86.LONGEST_INSTRUCTION
            body = list(Decoder(64, code[:size], ip=function))
            targets = {op.near_branch_target for op in body if x86.is_direct_branch(op)}
            callees = frozenset(t for t in targets - self._inert if not function <= t < end)
            loaded = _loaded_registers(
                op for op in body if op.near_branch_target not in self._inert
            )
            patched_later = function in self._redirects
            self._effects[function] = Effects(
                reaches_further=patched_later
                or bool(callees and loaded.intersection(x86.ARGUMENTS))
                or any(
                    op.is_invalid
                    or op.flow_control in x86.INDIRECT
                    or self._names_data(op)
                    or _stores_through(op, loaded)
                    or (op.is_string_instruction and Register.RDI in loaded)
                    for op in body
                ),
                writes_at_once=self._writes_at_once(body),
                uses_stack=patched_later or any(_reads_rsp(op) for op in body),
                callees=callees,
            )
        return self._effects[function]

    def _closure(self, function: int) -> list[Effects] | None:
        seen, pending, found = {function}, [function], []
        while pending:
            if len(seen) > PROOF_LIMIT:
                return None
            found.append(self.effects(pending.pop()))
            pending.extend(found[-1].callees - seen)
            seen |= found[-1].callees
        return found

    def writes_only_arguments(self, function: int) -> bool:
        """Is a function proved to write nowhere but where its caller points?"""
        closure = self._closure(function)
        return closure is not None and not any(e.reaches_further for e in closure)

    def ignores_stack(self, function: int) -> bool:
        """Is a function proved to take no stack arguments? For assembly, which has no prototype."""
        closure = self._closure(function)
        return closure is not None and not any(e.uses_stack for e in closure)


def _stores_through(op: Instruction, registers: set[int]) -> bool:
    """Is one of these registers the base or the index of a store that is no push?"""
    if not registers or op.stack_pointer_increment < 0:
        return False
    if op.op0_kind == OpKind.MEMORY:  # the common case, which needs no full classification
        is_used = op.memory_base in registers or op.memory_index in registers
        return is_used and stores.writes_operand(op)
    store = stores.classify(op)
    return store is not None and (store.base in registers or store.index in registers)


def _reads_rsp(op: Instruction) -> bool:
    copies = op.op_count > 1 and op.op1_register == Register.RSP
    return copies or op.memory_base == Register.RSP or op.flow_control in x86.INDIRECT


def _loaded_registers(body: Iterable[Instruction]) -> set[int]:
    """Registers that anywhere in a function may hold a pointer that it read or was returned."""
    loaded: set[int] = set()
    flows = []
    for op in body:
        if x86.is_call(op):
            loaded.add(Register.RAX)
        if op.op0_kind != OpKind.REGISTER or not RegisterExt.is_gpr64(op.op0_register):
            continue
        if op.op0_register not in x86.written_registers(op):
            continue
        if x86.has_memory_operand(op) and op.mnemonic != Mnemonic.LEA:
            loaded.add(op.op0_register)
        flows.append((op.op0_register, {op.op1_register, op.memory_base, op.memory_index}))
    while more := {into for into, sources in flows if sources & loaded} - loaded:
        loaded |= more
    return loaded
