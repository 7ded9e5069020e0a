"""Suggest checks on the arguments of entries, from their own code and from what audit saw."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import reduce
from operator import or_
from typing import NamedTuple

from kofferdam.kallsyms.btf import ENUMS, CType, Kind
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.learn.audit import Argument, EntryRecord, Span
from kofferdam.lifter.code import Function, decode_module
from kofferdam.lifter.flow.module_graph import ModuleGraph, module_graph
from kofferdam.lifter.module import Module
from kofferdam.lifter.modules.comparisons import Uses, argument_uses, wrap
from kofferdam.lifter.modules.rejections import Ranges, Rejection, merged, rejection
from kofferdam.sgt.policy.values import Pattern
from kofferdam.sgt.resolve import functions
from kofferdam.sgt.resolve.readings import positions
from kofferdam.sgt.rules import REGISTERS
from kofferdam.support.errors import InputError, counted, some

# Errors that mean a bad argument. Others, such as ECHILD and EAGAIN, are steps of a protocol.
BAD_VALUE = frozenset(
    {errno.EINVAL, errno.ERANGE, errno.EDOM, errno.E2BIG, errno.EOVERFLOW, errno.EOPNOTSUPP}
)
# With no type to go by, a register that held anything further from 0 is taken for a pointer.
LARGEST_NUMBER = 1 << 32
ERROR_NAMES = {**errno.errorcode, errno.EOPNOTSUPP: "EOPNOTSUPP"}


class Evidence(IntEnum):
    """Why a check is suggested, most important first."""

    UNCHECKED_INDEX = 0
    REJECTED = 1
    BOUNDED = 2
    MASKED = 3


class Suggestion(NamedTuple):
    evidence: Evidence
    function: str
    position: int
    reason: str
    keys: dict[str, object]

    @property
    def is_safe(self) -> bool:
        return self.evidence is Evidence.REJECTED


class _Number(NamedTuple):
    """An integer argument."""

    name: str | int
    position: int
    bits: int
    signed: bool
    seen: Span

    def read(self, value: int) -> int:
        return wrap(value, self.bits, signed=self.signed)

    def ranges(self, unsigned: Ranges) -> Ranges:
        half = 1 << self.bits - 1
        parts = ((low, min(high, half - 1)) for low, high in unsigned)
        upper = ((max(low, half), high) for low, high in unsigned)
        return merged((self.read(a), self.read(b)) for a, b in (*parts, *upper) if a <= b)


def _number(name: str | int, position: int, bits: int, signed: bool, seen: Argument) -> _Number:
    least, most = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
    low, high = seen.wide if bits > 32 else seen.narrow
    if high < 0 and not signed and bits >= 32:
        low, high = low + (1 << bits), high + (1 << bits)
    # The monitor records signed bounds. If they do not fit this type, assume its whole range.
    span = Span(low, high) if least <= low <= high <= most else Span(least, most)
    return _Number(name, position, bits, signed, span)


def _is_integer(type_: CType) -> bool:
    plain = not (type_.is_bool or type_.big_endian)
    return plain and type_.kind in (Kind.INT, *ENUMS) and type_.size in (1, 2, 4, 8)


def _numbers(
    graph: ModuleGraph, body: Function, function: functions.Function, seen: Sequence[Argument]
) -> Iterator[_Number]:
    if signature := function.signature:
        places = zip(signature.arguments, positions(signature), strict=True)
        for count, ((name, type_), place) in enumerate(places, 1):
            if _is_integer(type_) and (at := place.start) < len(seen):
                yield _number(name or count, at, 8 * type_.size, type_.signed, seen[at])
        return
    for at, argument in enumerate(seen):
        if max(map(abs, argument.wide)) <= LARGEST_NUMBER:
            bits = 64 if argument_uses(graph, body, at, 32).wide else 32
            label = REGISTERS[at] if function.symbol.is_clone else at + 1
            yield _number(label, at, bits, True, argument)


def _otherwise(function: functions.Function, error: int = errno.EINVAL) -> dict[str, object]:
    result = function.signature.result if function.signature else None
    if result is None or (result.kind == Kind.INT and result.signed):
        return {"otherwise": f"-{ERROR_NAMES[error]}"}
    if not result.size:
        return {}
    return {"otherwise": "NULL" if result.kind == Kind.PTR else False if result.is_bool else 0}


def _allow(ranges: Ranges) -> dict[str, object]:
    return {"allow": [low if low == high else [low, high] for low, high in ranges]}


def _own_limits(number: _Number, found: Rejection) -> dict[str, object] | None:
    """The keys of a check that repeats the function's own test, if all recorded values pass it."""
    ranges, (low, high) = number.ranges(found.accepted), number.seen
    # Only the lowest and highest values are known, so assume that any bit which varies between them
    # was set.
    bits_seen = low | (1 << (low ^ high).bit_length()) - 1 if low >= 0 else -1
    if bits_seen & found.forbidden or not any(a <= low and high <= b for a, b in ranges):
        return None
    everything = (1 << number.bits) - 1
    keys = {} if found.accepted == ((0, everything),) else _allow(ranges)
    return keys | ({"mask": everything & ~found.forbidden} if found.forbidden else {})


def _guess(number: _Number, uses: Uses) -> tuple[Evidence, str, dict[str, object]] | None:
    low, high = number.seen
    if uses.unchecked_index:
        finding = "is used as an index, and the function does not compare it with anything first"
        return Evidence.UNCHECKED_INDEX, finding, _allow(((min(low, 0), high),))
    constants = sorted(set(map(number.read, uses.constants)))
    finding = f"is compared with {some([str(constant) for constant in constants])}"
    if len(constants) > 2 and low in constants and high in constants:  # the cases of a switch
        return Evidence.BOUNDED, finding, _allow(merged((case, case) for case in constants))
    if constants and constants[-1] >= max(high, 1):
        return Evidence.BOUNDED, finding, _allow(((min(low, 0), constants[-1]),))
    tested = reduce(or_, uses.masks, 0)
    mask = tested | (1 << high.bit_length()) - 1
    if tested and low >= 0 and not mask >> number.bits - 1:
        return Evidence.MASKED, f"has its bits {tested:#x} tested", {"mask": mask}
    return None


class Adviser:
    """Suggests checks for the entries of one module."""

    def __init__(self, kernel: Kernel, finder: functions.Finder, module: Module) -> None:
        self.finder, self.module = finder, module
        self.graph = module_graph(kernel, decode_module(module))

    def suggest(self, entry: str, record: EntryRecord) -> Iterator[Suggestion]:
        try:
            function = self.finder.find(Pattern(f"{self.module.name}:{entry}", 0))
        except InputError:  # such as an init function, or one of two with this name
            return
        body = self.graph.code.function_at(function.symbol.place)
        if body is None or (function.signature and function.signature.result.size > 8):
            return
        for number in _numbers(self.graph, body, function, record.arguments):
            if advice := self._advise(function, body, number):
                evidence, finding, test = advice
                low, high = number.seen
                saw = f"only {low}" if low == high else f"{low} to {high}"
                reason = (
                    f"argument {number.name} of {function.label} {finding}. "
                    f"Training saw {saw}, in {counted(record.times, 'call')}."
                )
                keys: dict[str, object] = {"function": function.label, "argument": number.name}
                if function.signature is None:
                    keys["type"] = f"s{number.bits}"
                yield Suggestion(evidence, function.label, number.position, reason, keys | test)

    def _advise(
        self, function: functions.Function, body: Function, number: _Number
    ) -> tuple[Evidence, str, dict[str, object]] | None:
        where = self.graph, body, number.position, number.bits
        found = rejection(*where)
        if found and found.error in BAD_VALUE and (test := _own_limits(number, found)):
            outcome = _otherwise(function, found.error)
            # A clone's name and arguments are the compiler's, and change with the next build.
            if str(outcome.get("otherwise")).startswith("-") and not function.symbol.is_clone:
                finding = "is held to these limits by the function itself, so this only adds events"
                return Evidence.REJECTED, finding, test | outcome
        guess = _guess(number, argument_uses(*where))
        return guess and (guess[0], guess[1], guess[2] | _otherwise(function))
