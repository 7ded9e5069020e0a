"""The edits that make a copy check its own stores and calls.

A few instructions in front of a store test the filter. If the page may be closed, they jump to a
slow path: the same instructions again, out of line, with a call of the monitor before each store.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from iced_x86 import FlowControl, Mnemonic

from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import Function, Insn
from kofferdam.lifter.flow import stores
from kofferdam.lifter.flow.liveness import Live, Liveness
from kofferdam.lifter.module import Import, Place
from kofferdam.lifter.modules.crossings import Route
from kofferdam.lifter.modules.stack import SLOT
from kofferdam.rewriter import abi
from kofferdam.rewriter.copier import probes
from kofferdam.rewriter.copier.functions import Edits, Output
from kofferdam.rewriter.copier.helpers import Helper, called_through, helper_named
from kofferdam.rewriter.copier.probes import SCRATCH, Probe
from kofferdam.rewriter.copier.source import Source
from kofferdam.rewriter.copier.stream import Condition, Item, Row, Stream, branch_field
from kofferdam.rewriter.emit.pieces import REL32, Piece
from kofferdam.sgt.table import ExitGate, ModuleGates

CHECK_STORE, CHECK_HELPER = Import("kofferdam_check_store"), Import("kofferdam_check_helper")
# A call that leaves the module goes to the import with this name and the exit's number.
EXIT = "kofferdam_exit_"
# How many instructions a test may come before its first store, or lie between two of its stores.
FURTHEST = 8
# How far apart the stores of one test may write.
WIDEST = 256
# Each is a push and its pop.
SAVE_FLAGS, SAVE_SCRATCH = (b"\x9c", b"\x9d"), (b"\x41\x53", b"\x41\x5b")
# nopl DISPLACEMENT(%rax), which carries a number for the monitor.
NOTE = b"\x0f\x1f\x80"

Saves = tuple[tuple[bytes, bytes], ...]


class _Test(NamedTuple):
    """A test of the filter. The numbers are those of instructions in the block."""

    before: int
    last_store: int
    probe: Probe
    saves: Saves


class _Exit(NamedTuple):
    gate: ExitGate
    target: Import
    helper: Helper | None


def _saves(live: Live) -> Saves:
    return (SAVE_FLAGS,) * bool(live.flags) + (SAVE_SCRATCH,) * (SCRATCH in live.registers)


def _add(stream: Stream, pieces: Iterable[Piece], origin: Place, pushed: int = 0) -> None:
    for piece in pieces:
        stream.add(Item(piece.code, origin, piece.fields, (), pushed))


def _restore(stream: Stream, saves: Saves, origin: Place) -> None:
    for count, (_, pop) in reversed(list(enumerate(saves, 1))):
        stream.add(Item(pop, origin, pushed=SLOT * count))


class Checks(Edits):
    def __init__(self, source: Source, gates: ModuleGates) -> None:
        self._source, self._mask = source, abi.filter_mask(gates.compartment.key)
        self._exits: dict[Place, _Exit] = {}
        for number, gate in enumerate(gates.exits, gates.first_exit):
            if gate.route in (Route.DIRECT, Route.INDIRECT):
                helper = helper_named(gate.name) if gate.name in source.kernel.exports else None
                exit_ = _Exit(gate, Import(f"{EXIT}{number}"), helper)
                self._exits |= {site.instruction: exit_ for site in gate.sites}
        # For each store to check, its probe, or None if the monitor must be asked each time.
        self.stores: dict[Place, Probe | None] = {}
        for insn in source.code.instructions:
            store = None if stores.only_pushes(insn.op) else stores.classify(insn.op)
            if store and not probes.is_proved(insn, store):
                self.stores[insn.place] = probes.probe_of(insn, store)
        # A string instruction goes downwards only after an `std`, which C never has.
        if any(insn.op.mnemonic == Mnemonic.STD for insn in source.code.instructions):
            self.stores |= {at: None for at, p in self.stores.items() if p and p.is_range}
        self._liveness: tuple[Function, Liveness[Place]] | None = None

    @property
    def functions(self) -> set[Function]:
        """Those that have something to check."""
        found = map(self._source.function_at, (*self.stores, *self._exits))
        return {function for function in found if function}

    def changes(self, insn: Insn) -> bool:
        return insn.place in self.stores or insn.place in self._exits

    def _live(self, insn: Insn) -> Live:
        function = self._source.owner(insn.place)
        if not self._liveness or self._liveness[0] != function:
            self._liveness = function, Liveness(self._source.graph, function.place)
        return self._liveness[1].before(insn.place)

    def _position(self, block: Sequence[Insn], store: int, probe: Probe) -> tuple[int, Saves]:
        """The nearest point before a store at which its test must save the least."""
        best = store, _saves(self._live(block[store]))
        for number in reversed(range(max(store - FURTHEST, 0), store)):
            if not best[1] or probe.registers & x86.written_registers(block[number].op):
                break
            saves = _saves(self._live(block[number]))
            if (SAVE_FLAGS in saves, len(saves)) < (SAVE_FLAGS in best[1], len(best[1])):
                best = number, saves
        return best

    def _sharing(self, block: Sequence[Insn], first: int, probe: Probe) -> dict[int, Probe]:
        """The stores from `first` on that write near it, through the same value of its base."""
        found = {first: probe}
        for number in range(first + 1, len(block) if probe.is_plain else 0):
            is_changed = probe.base in x86.written_registers(block[number - 1].op)
            if is_changed or number - max(found) > FURTHEST:
                break
            other = self.stores.get(block[number].place)
            is_alike = other and other.is_plain and other.base == probe.base
            if other and is_alike and abs(other.displacement - probe.displacement) <= WIDEST:
                found[number] = other
        return found

    def _tests(self, block: Sequence[Insn]) -> list[_Test]:
        tests, covered = [], set[int]()
        for number, insn in enumerate(block):
            if number not in covered and (probe := self.stores.get(insn.place)):
                sharing = self._sharing(block, number, probe)
                covered.update(sharing)
                highest = max(sharing.values(), key=lambda each: each.displacement)
                before, saves = self._position(block, number, probe)
                tests.append(_Test(before, max(sharing), highest, saves))
        return sorted(tests, key=lambda test: test.before)

    def _emit_test(self, out: Output, origin: Place, probe: Probe, saves: Saves) -> Place:
        """Returns the label that the test jumps to, which is still to be marked."""
        slow, pushed = out.labels.new(), SLOT * len(saves)
        for each in probes.probes_for(probe):
            for count, (push, _) in enumerate(saves):
                out.hot.add(Item(push, origin, pushed=SLOT * count))
            if each.is_range:
                _add(out.hot, [probes.count_test(each)], origin, pushed)
                out.hot.jump(slow, origin, Condition.ABOVE, pushed)
            _add(out.hot, probes.filter_test(each, self._mask, pushed), origin, pushed)
            out.hot.jump(slow, origin, Condition.NOT_EQUAL, pushed)
            _restore(out.hot, saves, origin)
        return slow

    def _emit_region(
        self, block: Sequence[Insn], span: range, tests: Sequence[_Test], out: Output
    ) -> None:
        """Emit instructions whose tests overlap, and the slow path that they share."""
        detours = []
        for number in span:
            insn = block[number]
            origin = out.origin(insn)
            for test in (test for test in tests if test.before == number):
                slow = self._emit_test(out, origin, test.probe, test.saves)
                if test.saves:
                    detours.append((slow, test.saves, origin, slow := out.labels.new()))
                out.cold.mark(slow)
            self._emit_plain(insn, out)
            if insn.place in self.stores:
                out.cold.call(CHECK_STORE, origin)
            out.copy(insn, out.cold)
        out.hot.mark(back := out.labels.new())
        out.cold.jump(back, origin.plus(insn.op.len))
        for slow, saves, origin, onward in detours:
            out.cold.mark(slow)
            _restore(out.cold, saves, origin)
            out.cold.jump(onward, origin)

    def _emit_plain(self, insn: Insn, out: Output) -> None:
        if self.stores.get(insn.place, True) is None:
            out.hot.call(CHECK_STORE, out.origin(insn))
        out.copy(insn, out.hot)

    def emit(self, block: Sequence[Insn], out: Output) -> None:
        exit_ = self._exits.get(block[-1].place)
        body, done = block[:-1] if exit_ else block, 0
        tests = self._tests(body)
        while tests:
            region, end = [tests[0]], tests.pop(0).last_store + 1
            while tests and tests[0].before < end:
                region.append(tests.pop(0))
                end = max(end, region[-1].last_store + 1)
            for insn in body[done : region[0].before]:
                self._emit_plain(insn, out)
            self._emit_region(body, range(region[0].before, done := end), region, out)
        for insn in body[done:]:
            self._emit_plain(insn, out)
        if exit_ and exit_.gate.route is Route.INDIRECT:
            self._emit_indirect(block[-1], exit_, out)
        elif exit_ and exit_.helper:
            self._emit_helper(block[-1], exit_, exit_.helper, out)
        elif exit_:
            out.retarget(block[-1], exit_.target, out.hot)

    def _ask(self, insn: Insn, helper: Helper, out: Output, allowed: Place) -> None:
        """Have the monitor judge a call's buffer. If it refuses, go on as if the call were over."""
        origin = out.origin(insn)
        out.cold.call(CHECK_HELPER, origin)
        out.cold.add(Item(NOTE + helper.description.to_bytes(REL32, "little"), origin))
        out.cold.jump(allowed, origin, Condition.EQUAL)
        if x86.is_call(insn.op):
            out.hot.mark(refused := out.labels.new())
            out.cold.jump(refused, origin.plus(insn.op.len))
        elif x86.RETURN_THUNK in self._source.kernel.exports:
            field = branch_field(b"\xe9", Import(x86.RETURN_THUNK))
            row = Row(tables.RETURN_SITES, tables.Entry(bytes(REL32), {}))
            out.cold.add(Item(b"\xe9" + bytes(REL32), origin, [field], [row]))
        else:
            out.cold.add(Item(b"\xc3", origin))

    def _emit_indirect(self, insn: Insn, exit_: _Exit, out: Output) -> None:
        """Call a target that was allowed before at once, and any other by way of its gate."""
        origin, helper = out.origin(insn), called_through(exit_.gate.name)
        if insn.op.flow_control == FlowControl.CONDITIONAL_BRANCH:
            out.retarget(insn, exit_.target, out.hot)
            return
        slow, allowed = out.labels.new(), out.labels.new()
        if SCRATCH in self._live(insn).registers:
            out.hot.jump(slow, origin)
        else:
            _add(out.hot, probes.target_test(helper.buffer), origin)
            out.hot.jump(slow, origin, Condition.NOT_EQUAL)
            out.copy(insn, out.hot)
        out.cold.mark(slow)
        self._ask(insn, helper, out, allowed)
        out.cold.mark(allowed)
        out.retarget(insn, exit_.target, out.cold)
        if x86.is_call(insn.op):
            out.hot.mark(back := out.labels.new())
            out.cold.jump(back, origin.plus(insn.op.len))

    def _emit_helper(self, insn: Insn, exit_: _Exit, helper: Helper, out: Output) -> None:
        if insn.op.flow_control == FlowControl.CONDITIONAL_BRANCH:
            raise self._source.refuse(insn.place, f"is a conditional call of {exit_.gate.name}")
        origin, saves = out.origin(insn), _saves(self._live(insn))
        slow, allowed = self._emit_test(out, origin, helper.probe, saves), out.labels.new()
        out.hot.mark(allowed)
        out.retarget(insn, exit_.target, out.hot)
        out.cold.mark(slow)
        _restore(out.cold, saves, origin)
        self._ask(insn, helper, out, allowed)
