"""What the registers of a function of vmlinux point to, as far as BTF's types can be followed.

Types start at a function's arguments, at what its callees return and at `current`, and pass through
copies and loads of members. Where paths disagree, or a value goes through the stack, nothing is
known. Only a cast to an unrelated structure can make an answer wrong.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from iced_x86 import Instruction, Mnemonic, OpKind, Register

from kofferdam.kallsyms.btf import AGGREGATES, POINTER_SIZE, Btf, Kind
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import x86
from kofferdam.lifter.flow.dataflow import solve
from kofferdam.lifter.flow.graph import Flow
from kofferdam.lifter.flow.linked_graph import LinkedGraph

SMALL_IMMEDIATES = (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)


class Pointer(NamedTuple):
    """A pointer to this offset in an object of this BTF type."""

    type: int
    offset: int = 0


State = dict[int, Pointer]


def _agreed(first: State, second: State) -> State:
    return dict(first.items() & second.items())


class Types:
    def __init__(self, btf: Btf) -> None:
        self.btf = btf
        self._plain = cache(lambda number: btf.describe(btf.resolved(number)))
        self._members = cache(lambda number: [member for _, member in btf.members(number)])
        self.load = cache(self._load)
        self.shape = cache(self._shape)

    def pointer(self, number: int) -> Pointer | None:
        """What a value of this type points to; None if it is no pointer."""
        found = self._plain(number)
        return Pointer(self._plain(found.inner).number) if found.kind is Kind.PTR else None

    def structure(self, name: str) -> Pointer | None:
        found = self.btf.field(name)
        return found and Pointer(found.type)

    def _types_at(self, number: int, offset: int) -> Iterator[int]:
        found = self._plain(number)
        if not 0 <= offset < found.size:
            return
        if found.kind in AGGREGATES:
            for member in self._members(found.number):
                if 0 <= offset - member.offset < member.size:
                    yield from self._types_at(member.type, offset - member.offset)
        elif found.kind is Kind.ARRAY:
            yield from self._types_at(found.inner, offset % self._plain(found.inner).size)
        else:
            yield 0 if offset else number

    def _load(self, place: Pointer) -> Pointer | None:
        """The pointer that a load from `place` gives. The members of a union must agree."""
        found = set(map(self.pointer, self._types_at(*place)))
        return found.pop() if len(found) == 1 else None

    def _outline(self, number: int) -> str:
        found = self._plain(number)
        if found.kind is Kind.PTR:
            return f"{self._outline(found.inner)}*"
        return found.name if found.kind in (*AGGREGATES, Kind.FWD) else str(found.size)

    def _shape(self, number: int) -> str | None:
        """A function's type as text, without qualifiers, signs and typedefs; otherwise None."""
        if self._plain(number).kind is not Kind.FUNC_PROTO:
            return None
        return ",".join(map(self._outline, self.btf.parts(number)))

    def arguments(self, prototype: int) -> State:
        """The state at a function's entry, up to any structure passed or returned by value."""
        result, *arguments = self.btf.parts(prototype)
        found: State = {}
        for register, number in zip(x86.ARGUMENTS, arguments, strict=False):
            if max(self._plain(result).size, self._plain(number).size) > POINTER_SIZE:
                break
            if value := self.pointer(number):
                found[register] = value
        return found


class TypeFlow:
    def __init__(self, kernel: Kernel, graph: LinkedGraph) -> None:
        self.kernel, self.graph, self.types = kernel, graph, Types(kernel.btf)
        self._fentry = kernel.addresses(x86.FENTRY)
        hot = kernel.btf.field("pcpu_hot", "current_task")
        self._current = {
            address + (hot.offset if hot else 0)
            for address in kernel.addresses("pcpu_hot" if hot else "current_task")
        }
        self.prototype = cache(self._prototype)

    def _prototype(self, function: int) -> int | None:
        """A function's BTF type. None for a clone or a shared name, since BTF has no addresses."""
        symbol = self.kernel.symbol_at(function)
        found = self.kernel.btf.function_types(symbol.name)
        is_sure = symbol.address == function and len(self.kernel.addresses(symbol.name)) == 1
        return found[0] if is_sure and len(found) == 1 else None

    def place(self, op: Instruction, state: State) -> Pointer | None:
        """Where an instruction's memory operand points."""
        base = state.get(op.memory_base)
        if base is None or op.memory_index != Register.NONE or x86.is_per_cpu(op):
            return None
        return Pointer(base.type, base.offset + x86.displacement(op))

    def loaded(self, op: Instruction, state: State) -> Pointer | None:
        is_fixed = op.memory_base in (Register.NONE, Register.RIP) and not op.memory_index
        if is_fixed and x86.is_per_cpu(op) and op.memory_displacement in self._current:
            return self.types.structure("task_struct")
        place = self.place(op, state)
        return place and self.types.load(place)

    def _result(self, op: Instruction, state: State) -> Pointer | None:
        """The pointer that an instruction puts in its first operand."""
        if op.mnemonic == Mnemonic.LEA:
            return self.place(op, state)
        if op.mnemonic == Mnemonic.MOV:
            if op.op1_kind == OpKind.MEMORY:
                return self.loaded(op, state)
            return state.get(op.op1_register) if op.op1_kind == OpKind.REGISTER else None
        old = state.get(op.op0_register)
        if old and op.mnemonic == Mnemonic.ADD and op.op1_kind in SMALL_IMMEDIATES:
            return Pointer(old.type, old.offset + x86.signed(op.immediate(1)))
        return None

    def _step(self, op: Instruction, state: State) -> State:
        if not x86.is_call(op):
            written = x86.written_registers(op)
            if not written:
                return state
            into = op.op0_register
            # With nothing known, only a load of `current` can give a type.
            value = self._result(op, state) if state or op.segment_prefix else None
            if not value and written.isdisjoint(state):
                return state
            after = {r: known for r, known in state.items() if r not in written}
            return after | {into: value} if value and into in written else after
        if op.near_branch_target in self._fentry:
            return state
        after = {r: known for r, known in state.items() if r in x86.CALLEE_SAVED}
        callee = self.prototype(op.near_branch_target) if op.is_call_near else None
        value = self.types.pointer(self.kernel.btf.parts(callee)[0]) if callee else None
        return after | {Register.RAX: value} if value else after

    def states(self, body: Sequence[Instruction]) -> dict[int, State]:
        """The state before each instruction. `body` is a function, and then its cold parts.

        Code that no edge leads to starts with nothing known.
        """
        graph, text, first = self.graph, self.kernel.text, body[0].ip
        nodes = {op.ip: graph.node_of(op) for op in body}

        def step(at: int, state: State) -> list[tuple[int, State]]:
            # Outside the text lie replacements, and the tests of CPU features that run at boot.
            node = nodes.get(at) or (None if at in text else graph.node(at))
            if node is None:
                return []
            after = self._step(node.op, state)
            onward = node.pass_on(state, after)
            if node.target == first and node.flow is Flow.TAIL_CALL:
                onward.append((first, after))
            return onward

        prototype = self.prototype(first)
        arguments = self.types.arguments(prototype) if prototype else {}
        found = solve([(first, arguments)], step, _agreed)
        for op in body:
            if op.ip not in found and op.mnemonic not in x86.PADDING:
                solve([(op.ip, {})], step, _agreed, found)
        return found
