"""Find the values of an argument that a function refuses before it has done anything.

Every path from the entry is walked, with the values that can take it, until it has an effect or
returns. Whatever is not understood counts as accepting them, so the result is never too narrow.
"""

from __future__ import annotations

import errno
from collections.abc import Hashable, Iterable, Mapping
from functools import reduce
from itertools import count
from operator import and_
from typing import NamedTuple

from iced_x86 import ConditionCode, FlowControl, Mnemonic, Register

from kofferdam.lifter import x86
from kofferdam.lifter.code import Function, Insn
from kofferdam.lifter.flow.dataflow import keep_first, solve
from kofferdam.lifter.flow.graph import Flow, Node
from kofferdam.lifter.flow.module_graph import NOWHERE, ModuleGraph
from kofferdam.lifter.flow.stores import writes_operand
from kofferdam.lifter.module import Import, Place
from kofferdam.lifter.modules import comparisons
from kofferdam.lifter.modules.comparisons import (
    Copies,
    Copy,
    held,
    immediate,
    register,
    width,
    wrap,
)

Ranges = tuple[tuple[int, int], ...]
# The instructions that a path may hold and still have done nothing, if they store nowhere.
HARMLESS = comparisons.MOVES | {
    getattr(Mnemonic, name)
    for name in (
        *("ADD", "AND", "BT", "CDQE", "CMP", "ENDBR64", "IMUL", "LEA", "LEAVE", "NEG", "NOP"),
        *("NOT", "OR", "POP", "PUSH", "SAR", "SBB", "SHL", "SHR", "SUB", "TEST", "XOR"),
    )
}


class Rejection(NamedTuple):
    """The function returns an error, and does nothing else, unless both of these hold."""

    # The argument, read as unsigned, is in one of these inclusive ranges,
    accepted: Ranges
    # and has none of these bits.
    forbidden: int
    error: int


class _Values(NamedTuple):
    ranges: Ranges
    clear: int = 0


class _Flags(NamedTuple):
    """The flags were set by `argument + bias - number`, or with no bias by `argument & number`."""

    number: int
    bias: int | None


class _Path(NamedTuple):
    place: Place | None
    values: _Values
    copies: Copies
    constants: Mapping[int, int]
    flags: _Flags | None = None
    # A branch on the argument led here.
    decided: bool = False


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    found: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if found and low <= found[-1][1] + 1:
            low, high = found[-1][0], max(high, found.pop()[1])
        found.append((low, high))
    return tuple(found)


def _span(low: int, high: int, bits: int) -> Ranges:
    """The numbers from low to high, which may wrap round, as unsigned ranges."""
    if low > high:
        return ()
    low, high = (wrap(end, bits, signed=False) for end in (low, high))
    return ((low, high),) if low <= high else ((0, high), (low, (1 << bits) - 1))


def _common(first: Ranges, second: Ranges) -> Ranges:
    pairs = ((max(a, c), min(b, d)) for a, b in first for c, d in second)
    return merged((low, high) for low, high in pairs if low <= high)


def _satisfying(condition: int, number: int, bits: int) -> tuple[int, int] | None:
    """The span of x for which a jump after `cmp x, number` is taken."""
    top, half, unsigned = (1 << bits) - 1, 1 << bits - 1, wrap(number, bits, signed=False)
    spans: dict[int, tuple[int, int]] = {
        ConditionCode.E: (number, number),
        ConditionCode.NE: (number + 1, number + top),
        ConditionCode.B: (0, unsigned - 1),
        ConditionCode.BE: (0, unsigned),
        ConditionCode.A: (unsigned + 1, top),
        ConditionCode.AE: (unsigned, top),
        ConditionCode.L: (-half, number - 1),
        ConditionCode.LE: (-half, number),
        ConditionCode.G: (number + 1, half - 1),
        ConditionCode.GE: (number, half - 1),
        ConditionCode.S: (number - half, number - 1),
        ConditionCode.NS: (number, number + half - 1),
    }
    return spans.get(condition)


def _narrowed(path: _Path, condition: int, bits: int) -> _Path:
    flags, values = path.flags, path.values
    if flags is None:
        return path
    if flags.bias is None:
        if condition == ConditionCode.E:
            values = values._replace(clear=values.clear | flags.number)
    elif span := _satisfying(condition, flags.number, bits):
        taken = _span(span[0] - flags.bias, span[1] - flags.bias, bits)
        values = values._replace(ranges=_common(values.ranges, taken))
    return path._replace(values=values, decided=True)


def _flags_after(insn: Insn, path: _Path, bits: int) -> _Flags | None:
    op, number = insn.op, immediate(insn)
    if not op.rflags_modified:
        return path.flags
    copy = held(path.copies, op, 0)
    if copy is None or copy.bias is None or width(op) > bits:
        return None
    if op.mnemonic in (Mnemonic.TEST, Mnemonic.AND) and number is not None and not copy.bias:
        return _Flags(wrap(number, width(op), signed=False), None)
    if width(op) < bits:
        return None
    if op.mnemonic == Mnemonic.TEST and register(op, 0) == register(op, 1):
        return _Flags(0, copy.bias)
    compares = op.mnemonic in (Mnemonic.CMP, Mnemonic.SUB)
    return _Flags(number, copy.bias) if compares and number is not None else None


def _constants_after(insn: Insn, constants: Mapping[int, int]) -> Mapping[int, int]:
    op, written = insn.op, x86.written_registers(insn.op)
    kept = {r: value for r, value in constants.items() if r not in written}
    target = register(op, 0)
    if target and op.mnemonic in (Mnemonic.MOV, Mnemonic.MOVSXD) and width(op) >= 32:
        value = constants.get(register(op, 1) or Register.NONE, immediate(insn))
        if value is not None:
            kept[target] = value
    return kept


def _steps(insn: Insn, node: Node[Place], path: _Path, bits: int) -> list[_Path] | None:
    """The paths that lead on from an instruction; None if it may have an effect."""
    op, target = insn.op, insn.branch_target
    onward = path._replace(place=next(iter(node.successors), None))
    jumped = path._replace(place=target if isinstance(target, Place) else None)
    if target == Import(x86.STACK_CHECK_FAIL):
        return []
    if comparisons.is_fentry(insn):
        return [onward]
    if op.flow_control == FlowControl.UNCONDITIONAL_BRANCH:
        return [jumped]
    if op.is_jcc_short_or_near:
        opposite = op.copy()
        opposite.negate_condition_code()
        return [
            _narrowed(jumped, op.condition_code, bits),
            _narrowed(onward, opposite.condition_code, bits),
        ]
    if op.mnemonic not in HARMLESS or (writes_operand(op) and op.memory_base != Register.RSP):
        return None
    return [
        onward._replace(
            copies=comparisons.copies_after(insn, path.copies, bits),
            constants=_constants_after(insn, path.constants),
            flags=_flags_after(insn, path, bits),
        )
    ]


def _point(path: _Path) -> Hashable:
    return tuple(frozenset(part.items()) if isinstance(part, dict) else part for part in path)


def _ends(graph: ModuleGraph, start: _Path, bits: int) -> list[tuple[_Path, int | None]]:
    """Each path's end, with the error that it returns, or None if it accepts its values."""
    ends: list[tuple[_Path, int | None]] = []
    visits = count(1)

    def step(_: Hashable, path: _Path) -> list[tuple[Hashable, _Path]]:
        at, error = path.place or NOWHERE, None
        insn, node = graph.code.at(at), graph.node(at)
        # An instruction with a side edge may differ from the file, or branch without saying so.
        if next(visits) <= comparisons.MAX_STEPS and insn and node and at not in graph.listed:
            if node.flow is Flow.RETURN and not node.successors:
                error = -path.constants.get(Register.RAX, 0)
            elif (paths := _steps(insn, node, path, bits)) is not None:
                return [(_point(each), each) for each in paths if each.values.ranges]
        ends.append((path, error if error in errno.errorcode else None))
        return []

    solve([(_point(start), start)], step, keep_first)
    return ends


def rejection(graph: ModuleGraph, function: Function, position: int, bits: int) -> Rejection | None:
    """`position` counts argument registers from 0, and `bits` is the argument's width."""
    everything = ((0, (1 << bits) - 1),)
    start = _Path(function.place, _Values(everything), {x86.ARGUMENTS[position]: Copy()}, {})
    ends = _ends(graph, start, bits)
    accepting = [path.values for path, error in ends if error is None]
    if not accepting:
        return None
    accepted = merged(span for values in accepting for span in values.ranges)
    forbidden = reduce(and_, (values.clear for values in accepting))
    errors = {
        error
        for path, error in ends
        if error and path.decided
        if _common(path.values.ranges, accepted) != path.values.ranges
        or forbidden & ~path.values.clear
    }
    return Rejection(accepted, forbidden, errors.pop()) if len(errors) == 1 else None
