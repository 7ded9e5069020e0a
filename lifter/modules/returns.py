"""Where a function's result comes from, as far as its code shows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from enum import Flag, auto
from functools import lru_cache
from typing import Any, Generic, NamedTuple

from iced_x86 import (
    ConditionCode,
    FlowControl,
    Instruction,
    Mnemonic,
    OpKind,
    Register,
    RegisterExt,
)

from kofferdam.kallsyms import elf
from kofferdam.lifter import x86
from kofferdam.lifter.code import decode_leniently
from kofferdam.lifter.flow.dataflow import backward, function_nodes
from kofferdam.lifter.flow.graph import A, Flow, Graph, Node
from kofferdam.lifter.flow.module_graph import ModuleGraph, module_graph
from kofferdam.lifter.flow.stores import writes_operand
from kofferdam.lifter.module import Import, Module, Place, Target
from kofferdam.lifter.modules.imports import Providers

MAX_ERRNO = 4095
# -1 is left out: it is more often "less than" or "all bits" than -EPERM.
ERRNOS = range(-MAX_ERRNO, -1)
IS_ERR_BOUNDS = (-MAX_ERRNO, -MAX_ERRNO - 1)
# For each branch that can follow such a comparison, which successor means that it is no error.
NO_ERROR_EDGE = {Mnemonic.JA: 0, Mnemonic.JAE: 0, Mnemonic.JB: 1, Mnemonic.JBE: 1}
# How many calls deep a result is followed.
DEPTH = 5
# How many instructions after a call are searched for a test of its result.
TEST_REACH = 1000
IMMEDIATES = frozenset(
    {OpKind.IMMEDIATE8TO32, OpKind.IMMEDIATE32, OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64}
)


class Spot(NamedTuple):
    """A place in a module's code, or with no module an address in vmlinux."""

    module: str
    section: int
    offset: int


class Shows(Flag):
    """What a function's own code can return."""

    NOTHING = 0
    ZERO = auto()
    # A negative errno, in the low 32 bits at least.
    ERRNO = auto()
    # An errno in all 64 bits, or a sign-extended int. Such a pointer is an ERR_PTR.
    WIDE_ERRNO = auto()


class Outline(NamedTuple):
    """What one function's own code says about its result."""

    returns: bool
    shows: Shows
    # The callees whose result the function returns, and all of its direct callees.
    passes_on: frozenset[Spot]
    callees: frozenset[Spot]
    # The function tests some value with IS_ERR.
    tests_errors: bool


class _Slot(NamedTuple):
    base: int
    displacement: int


def _immediate(op: Instruction) -> int | None:
    if op.op_count != 2 or op.op1_kind not in IMMEDIATES:
        return None
    return (op.immediate(1) + (1 << 31)) % (1 << 32) - (1 << 31)


def _operand(op: Instruction, index: int) -> int | _Slot | None:
    """A register, or a slot in the frame."""
    if index >= op.op_count:
        return None
    if op.op_kind(index) == OpKind.REGISTER:
        return int(RegisterExt.full_register(op.op_register(index)))
    in_frame = op.memory_base in (Register.RSP, Register.RBP) and op.memory_index == Register.NONE
    if op.op_kind(index) == OpKind.MEMORY and in_frame:
        return _Slot(op.memory_base, op.memory_displacement)
    return None


def _zeroed(op: Instruction) -> int | _Slot | None:
    """The register that `xor %reg, %reg` clears."""
    is_cleared = op.mnemonic == Mnemonic.XOR and _operand(op, 0) == _operand(op, 1)
    return _operand(op, 0) if is_cleared else None


_Holders = frozenset[int | _Slot]


class _Trace(Generic[A]):
    """Follow rax backwards from each return, on every path, whether or not it can be taken.

    A value that has passed IS_ERR is followed no further, since it can be no error.
    """

    def __init__(self, nodes: Mapping[A, Node[A]]) -> None:
        self._nodes: Mapping[A, Node[A]] = nodes
        self.shows = Shows.NOTHING
        # The callees whose result is returned.
        self.passes_on: set[A | Import | None] = set()
        # After sbb, a mask means `failed ? -EINVAL : 0`. Any other mask only aligns something.
        self._after_sbb: set[A] = {
            at for n in nodes.values() if n.op.mnemonic == Mnemonic.SBB for at in n.successors
        }
        self._passed = dict(self._tests_passed())
        result: _Holders = frozenset({Register.RAX})
        returns = [(at, result) for at, node in nodes.items() if node.flow is Flow.RETURN]
        backward(nodes, returns, self._transfer, frozenset.union)

    def _tests_passed(self) -> Iterator[tuple[tuple[A, A], set[int | _Slot | None]]]:
        """Each edge that is taken only if IS_ERR is false, with what then holds no error.

        That is the tested operand, and any register that the other edge sets to NULL at once:
        in `if (IS_ERR(p)) return NULL`, the compiler may keep a second copy of p there.
        """
        for op, _, _, following, _ in self._nodes.values():
            if op.mnemonic != Mnemonic.CMP or _immediate(op) not in IS_ERR_BOUNDS:
                continue
            branch = self._nodes.get(following[0])
            if branch and len(branch.successors) == 2 and branch.op.mnemonic in NO_ERROR_EDGE:
                passed = NO_ERROR_EDGE[branch.op.mnemonic]
                failed = self._nodes.get(branch.successors[1 - passed])
                tested = {_operand(op, 0), _zeroed(failed.op) if failed else None}
                yield (following[0], branch.successors[passed]), tested

    def _transfer(self, at: A, successor: A, holders: _Holders) -> _Holders:
        op = self._nodes[at].op
        if (at, successor) in self._passed:
            return holders - self._passed[at, successor]
        is_elsewhere = op.op0_kind != OpKind.MEMORY and holders.isdisjoint(
            x86.written_registers(op)
        )
        if is_elsewhere and not x86.is_call(op):  # the common case
            return holders
        return frozenset(source for holder in holders for source in self._sources(at, holder))

    def _note(self, op: Instruction, value: int) -> None:
        if value == 0:
            self.shows |= Shows.ZERO
        elif value in ERRNOS:
            wide = op.op1_kind in (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)
            self.shows |= Shows.ERRNO | Shows.WIDE_ERRNO if wide else Shows.ERRNO

    def _sources(self, at: A, holder: int | _Slot) -> Iterator[int | _Slot]:
        """What held, before an instruction, the value that `holder` has after it."""
        op, _, target, _, _ = self._nodes[at]
        if x86.is_call(op):
            if isinstance(holder, _Slot) or holder in x86.CALLEE_SAVED:
                yield holder
            elif holder == Register.RAX:
                self.passes_on.add(target)
            return
        if isinstance(holder, _Slot):
            written = _operand(op, 0) == holder and writes_operand(op)
        else:
            written = holder in x86.written_registers(op)
        is_choice = op.condition_code != ConditionCode.NONE and op.op_count == 2
        if not written or is_choice or op.mnemonic == Mnemonic.CDQE:
            yield holder
        if not written:
            return
        value, source = _immediate(op), _operand(op, 1)
        if op.mnemonic in (Mnemonic.CDQE, Mnemonic.MOVSXD):
            self.shows |= Shows.WIDE_ERRNO
        if op.mnemonic in (Mnemonic.MOV, Mnemonic.MOVSXD) or is_choice:
            if value is not None:
                self._note(op, value)
            elif source is not None:
                yield source
        elif _zeroed(op) == holder:
            self._note(op, 0)
        elif op.mnemonic == Mnemonic.AND and value is not None and at in self._after_sbb:
            self._note(op, value)


class Results:
    """Outlines of the functions of a kernel and of some modules, each made when first needed."""

    def __init__(self, providers: Providers) -> None:
        self.providers, self.kernel = providers, providers.kernel
        self._modules: dict[str, Module] = {}
        self._names: dict[Spot, str] = {}
        self._graphs: dict[str, ModuleGraph] = {}
        self._outlines: dict[Spot, Outline] = {}

    def spot(self, module: Module, place: Place) -> Spot:
        if module.name not in self._modules:
            self._modules[module.name] = module
            for symbol in module.elf.symbols:
                if symbol.type == elf.STT_FUNC:
                    start = Spot(module.name, symbol.section, symbol.value)
                    self._names.setdefault(start, symbol.name)
        return Spot(module.name, *place)

    def exported(self, name: str) -> Spot | None:
        if module := self.providers.module_of(name):
            place = module.exports[name]
            is_code = isinstance(place, Place) and module.is_code(place)
            return self.spot(module, place) if is_code and isinstance(place, Place) else None
        address = self.providers.core_function(name)
        return None if address is None else Spot("", 0, address)

    def name(self, spot: Spot) -> str:
        """The function that starts here, if any does."""
        if spot.module:
            return self._names.get(spot, "")
        symbol = self.kernel.symbol_at(spot.offset)
        return symbol.name if symbol.address == spot.offset else ""

    def _locate(self, spot: Spot) -> tuple[Graph[Any], Any]:
        """The graph that holds a spot, and the spot's address in it."""
        if not spot.module:
            return self.providers.core.graph, spot.offset
        if spot.module not in self._graphs:
            # A module that is not isolated may have code that the lifter would refuse.
            code = decode_leniently(self._modules[spot.module])
            self._graphs[spot.module] = module_graph(self.kernel, code)
        return self._graphs[spot.module], Place(spot.section, spot.offset)

    def _callee(self, module: str, target: Target | int | None) -> Spot | None:
        """None for a call through a pointer, or of an import that nothing provides."""
        if isinstance(target, Place):
            return Spot(module, *target)
        if isinstance(target, Import):
            address = self.providers.core_function(target.name)
            return self.exported(target.name) if address is None else self._callee("", address)
        if target is None or self.kernel.symbol_at(target).name.startswith("__x86_indirect"):
            return None
        return Spot("", 0, target)

    def _outline(self, start: Spot) -> Outline:
        graph, entry = self._locate(start)
        nodes = function_nodes(graph, entry)
        trace, body, stays = _Trace(nodes), nodes.values(), Flow.STAYS
        leaving = [node for node in body if node.flow is not stays]

        def callees(targets: Iterable[Target | int | None]) -> frozenset[Spot]:
            return frozenset(filter(None, (self._callee(start.module, t) for t in set(targets))))

        tails = callees(node.target for node in leaving if node.flow is Flow.TAIL_CALL)
        compared = {_immediate(node.op) for node in body if node.op.mnemonic == Mnemonic.CMP}
        is_whole = bool(nodes) and nodes.keys() >= {at for node in body for at in node.successors}
        return Outline(
            returns=not is_whole or any(node.flow is not Flow.CALL for node in leaving),
            shows=trace.shows,
            passes_on=callees(trace.passes_on) | tails,
            callees=callees(node.target for node in leaving if node.flow is Flow.CALL) | tails,
            tests_errors=not compared.isdisjoint(IS_ERR_BOUNDS),
        )

    def outline(self, function: Spot) -> Outline:
        if function not in self._outlines:
            self._outlines[function] = self._outline(function)
        return self._outlines[function]

    def tested_for(self, call: Spot) -> Shows:
        """Whether the code just after a call tests its result for NULL, or with IS_ERR."""
        holders: set[int | _Slot | None] = {Register.RAX}
        graph, at = self._locate(call)
        node = graph.node(at)
        for _ in range(TEST_REACH):
            node = graph.node(node.successors[0]) if node and node.successors else None
            if node is None or node.op.flow_control != FlowControl.NEXT:
                break
            op = node.op
            if op.mnemonic == Mnemonic.CMP and _operand(op, 0) in holders:
                return Shows.WIDE_ERRNO if _immediate(op) in IS_ERR_BOUNDS else Shows.NOTHING
            if op.mnemonic == Mnemonic.TEST and {_operand(op, 0), _operand(op, 1)} <= holders:
                return Shows.ZERO
            copied = op.mnemonic == Mnemonic.MOV and _operand(op, 1) in holders
            written = x86.written_registers(op)
            holders = holders | written if copied else holders - written
        return Shows.NOTHING

    def _reaches(self, function: Spot, wanted: Shows) -> bool:
        seen, level = {function}, {function}
        for _ in range(DEPTH):
            following: set[Spot] = set()
            for outline in map(self.outline, sorted(level)):
                if outline.shows & wanted:
                    return True
                # It may be turning its callee's error pointer into NULL.
                hides = outline.tests_errors and Shows.ZERO in outline.shows
                if not (hides and wanted is Shows.WIDE_ERRNO):
                    following |= outline.passes_on
            level = following - seen
            seen |= level
        return False

    def can_return_errno(self, function: Spot) -> bool:
        """Can a function whose type is a signed number return a negative errno?"""
        return self._reaches(function, Shows.ERRNO)

    def can_return_error_pointer(self, function: Spot) -> bool:
        """Can a function whose type is a pointer return an ERR_PTR?"""
        return self._reaches(function, Shows.WIDE_ERRNO)


@lru_cache(1)
def results_of(providers: Providers) -> Results:
    return Results(providers)
