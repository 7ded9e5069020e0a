"""Some functions of vmlinux, lifted as if they were a module. Places count from _stext."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from iced_x86 import Instruction, Mnemonic, Register

from kofferdam.kallsyms import elf
from kofferdam.lifter import x86
from kofferdam.lifter.code import Function
from kofferdam.lifter.module import Import, Module, Place
from kofferdam.lifter.modules.crossings import Entry, Exit, Lifted, Route, Way
from kofferdam.lifter.modules.stack import OPEN_ENDED, SLOT, VARIADIC, prototype_slots
from kofferdam.lifter.orc import RETURN_ADDRESS, STATE, orc_format
from kofferdam.lifter.vmlinux.callgraph import CallGraph, named_by
from kofferdam.lifter.vmlinux.core import CALL_SIZE, CoreCode
from kofferdam.lifter.vmlinux.kernel_text import TEXT, KernelText

# No module has a dot in its name, so this prefix cannot clash with one.
PREFIX = "vmlinux."
LONGEST_NAME = 55
DISTANCE_SIZE = 4
# Guesses are rounded up to this many slots, so that calls can share gates.
SLOT_STEP = 4
REGISTERS = ("rax", "rcx", "rdx", "rbx", "rbp", "rsi", "rdi", *(f"r{n}" for n in range(8, 16)))


@dataclass(frozen=True)
class BuiltIn(Module):
    """Functions of vmlinux that stand in for a module. They have no file."""

    title: str
    functions: tuple[Function, ...]
    # The variables that these functions may write.
    objects: tuple[tuple[str, range], ...]
    called: frozenset[str]
    # How many branches to other code are too short to be redirected to a gate.
    ungated: int

    @property
    def name(self) -> str:
        return f"{PREFIX}{self.title}"[:LONGEST_NAME]

    @cached_property
    def imports(self) -> dict[str, elf.Symbol]:
        return {n: elf.Symbol(n, elf.STB_GLOBAL, 0, elf.SHN_UNDEF, 0, 0) for n in self.called}

    def function_at(self, place: Place) -> str:
        return next(f.name for f in self.functions if 0 <= place.offset - f.place.offset < f.size)


class _Lifter:
    def __init__(self, core: CoreCode, graph: CallGraph, numbers: Collection[int]) -> None:
        self.core, self.kernel, self.graph, self.numbers = core, core.kernel, graph, numbers
        self.text, self.orc = KernelText(self.kernel), orc_format(self.kernel)
        self.data = self.kernel.between("_sdata", "_end")
        self.slots_of = cache(self._slots_of)

    def _place(self, address: int) -> Place:
        return Place(TEXT, address - self.kernel.text.start)

    def function(self, number: int) -> Function:
        start = self.graph.functions[number].start
        size = self.kernel.end_of(start) - start
        return Function(self.kernel.symbol_at(start).name, self._place(start), size)

    def _slots_of(self, address: int) -> int | None:
        prototypes = self.kernel.btf.prototypes(self.kernel.symbol_at(address).name)
        if (slots := prototype_slots(prototypes)) is not None:
            return slots
        return 0 if not prototypes and self.core.ignores_stack(address) else None

    def _incoming(self, address: int) -> int:
        slots = self.slots_of(address)
        return self._most_slots(address) if slots is None else slots

    def _most_slots(self, address: int) -> int:
        prototypes = self.kernel.btf.prototypes(self.kernel.symbol_at(address).name)
        return VARIADIC if any(prototype.variadic for prototype in prototypes) else OPEN_ENDED

    def _outgoing(self, op: Instruction) -> int:
        """The stack slots that a branch may pass. A call passes no more than its frame holds."""
        if not x86.is_call(op):
            return self._incoming(self.kernel.symbol_at(op.ip).address)
        most = self._most_slots(op.near_branch_target)
        depth, _, flags = STATE.unpack(self.text.state_at(self._place(op.ip)))
        frame = self.orc.decode(depth, flags)
        if frame is None or not frame.from_rsp:
            return most
        return min(-(-(depth - RETURN_ADDRESS) // SLOT // SLOT_STEP) * SLOT_STEP, most)

    def exit(self, op: Instruction) -> Exit | None:
        target = op.near_branch_target
        if target not in self.kernel.text or self.graph.at(target) in self.numbers:
            return None
        symbol = self.kernel.symbol_at(target)
        name, route = symbol.name, Route.DIRECT
        if target in (*self.kernel.addresses(x86.FENTRY), *self.kernel.addresses(x86.RETURN_THUNK)):
            return None
        if name.startswith(x86.STATIC_CALL):
            route = Route.STATIC_CALL
        elif name.startswith("__x86_indirect"):
            thunks = (
                r for r in REGISTERS if target in self.kernel.addresses(x86.INDIRECT_THUNK + r)
            )
            name, route = next(thunks), Route.INDIRECT
        elif symbol.address != target or len(self.kernel.addresses(name)) > 1:
            name += f"@{self._place(target).offset:x}"
        slots = self.slots_of(target) if route is Route.DIRECT else None
        return Exit(
            route,
            name,
            Import(name) if route is Route.INDIRECT else self._place(target),
            self._place(op.ip),
            self._place(op.next_ip - DISTANCE_SIZE),
            self._outgoing(op) if slots is None else slots,
            not x86.is_call(op),
        )

    def entries(self) -> Iterator[Entry]:
        graph = self.graph
        outside = (f for number, f in enumerate(graph.functions) if number not in self.numbers)
        called = {callee for function in outside for callee in function.calls | function.jumps}
        called |= {graph.at(export.address) for export in self.kernel.exports.values()}
        for number in sorted(self.numbers):
            ways = {Way.EXPORT} if number in called else set()
            ways |= {Way.CALLBACK} if number in graph.members[0] else set()
            start, _, body, _, _ = graph.functions[number]
            if ways:
                site = self._place(body - CALL_SIZE) if body else None
                yield Entry(self.function(number), frozenset(ways), (), self._incoming(start), site)

    def pointed_to(self, op: Instruction) -> int | None:
        """The variable whose address an instruction takes or indexes, if any."""
        is_indexed = op.memory_index != Register.NONE or op.memory_base not in (
            Register.NONE,
            Register.RIP,
        )
        address = named_by(op) if op.mnemonic != Mnemonic.CMP else 0
        address = op.memory_displacement if is_indexed and address not in self.data else address
        return self.kernel.symbol_at(address).address if address in self.data else None


def lift_built_in(
    core: CoreCode, graph: CallGraph, title: str, numbers: Collection[int], objects: Collection[int]
) -> Lifted:
    """Lift the call graph's functions `numbers`, with the variables at addresses `objects`."""
    lifter, kernel = _Lifter(core, graph, numbers), core.kernel
    code = [op for n in sorted(numbers) for op in core.instructions(graph.functions[n].start)]
    branches = [
        (op, found) for op in code if x86.is_direct_branch(op) and (found := lifter.exit(op))
    ]
    exits = tuple(found for op, found in branches if op.len > DISTANCE_SIZE)
    variables = sorted({*objects, *filter(None, map(lifter.pointed_to, code))})
    base = kernel.text.start
    part = BuiltIn(
        b"",
        elf.Elf(elf.ET_REL, (), 0),
        title,
        tuple(map(lifter.function, sorted(numbers))),
        tuple(
            (kernel.symbol_at(a).name, range(a - base, kernel.end_of(a) - base)) for a in variables
        ),
        frozenset(found.name for found in exits),
        len(branches) - len(exits),
    )
    return Lifted(part, tuple(lifter.entries()), exits, ())
