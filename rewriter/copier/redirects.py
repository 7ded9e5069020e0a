"""Choose where a jump to the copy can overwrite the original, while that is in use.

The jump goes after the ftrace site, so tracers, livepatches and rules still see each call. A
function with no such site keeps its first instruction if it can, for a kprobe. The jump may
go later, as long as every path meets a jump before it meets an instruction that the copy changes.
Where none fits, that instruction gets a breakpoint.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cached_property

from iced_x86 import Mnemonic

from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import PREFIX_SYMBOLS, Function, Insn
from kofferdam.lifter.module import Place
from kofferdam.rewriter.copier.functions import Edits
from kofferdam.rewriter.copier.source import Source
from kofferdam.rewriter.emit.pieces import JUMP_SIZE

# The kernel does nothing more with an instruction in these tables once the module is loaded.
SETTLED = frozenset({tables.RETURN_SITES, tables.LOCK_PREFIXES})


class _Planner:
    def __init__(self, source: Source, edits: Edits, reserved: Collection[Place]) -> None:
        self.source, self.edits, self.reserved = source, edits, reserved
        # For each redirect, whether it is a jump.
        self.redirects: dict[Place, bool] = {}
        self._covered: set[Place] = set()

    @cached_property
    def _targets(self) -> frozenset[Place]:
        """Where a task that is still in the old code can arrive."""
        return frozenset({*self.source.starts, *(target for _, target in self.source.edges)})

    @cached_property
    def _kernels(self) -> frozenset[Place]:
        """The bytes that the kernel may write: alternatives, and the room for call thunks."""
        spans = [(group.start, group.size) for group in self.source.alternatives.values()]
        symbols = (s for s in self.source.module.elf.symbols if s.name.startswith(PREFIX_SYMBOLS))
        spans += ((Place(s.section, s.value), s.size) for s in symbols)
        return frozenset(start.plus(at) for start, size in spans for at in range(size))

    def _can_overwrite(self, insn: Insn, end: Place) -> bool:
        listed = self.source.entries.get(insn.place, {}).keys()
        if insn.op.mnemonic == Mnemonic.ENDBR64 or not listed <= SETTLED:
            return False
        # A call must return past the jump. The loader shortens only those that it has listed.
        return not x86.is_call(insn.op) or insn.place.plus(insn.op.len) >= end

    def _fits(self, start: Place) -> bool:
        end, code = start.plus(JUMP_SIZE), self.source.code
        instructions, function = code.between(start, JUMP_SIZE), self.source.function_at(start)
        span = [start.plus(at) for at in range(JUMP_SIZE)]
        return (
            bool(instructions)
            and function is not None
            and instructions[-1].op.next_ip >= end.offset
            and all(self._can_overwrite(insn, end) for insn in instructions)
            and all(code.function_at(insn.place) in (function, None) for insn in instructions)
            and self._targets.isdisjoint(span[1:])
            and not any(at in self._kernels or at in self.reserved for at in span)
            and self._covered.isdisjoint(span)
        )

    def _harms_nothing(self, place: Place) -> list[Place] | None:
        """Where the old code goes from an instruction; None if the copy changes that one."""
        insn, node = self.source.code.at(place), self.source.graph.node(place)
        if insn is None or node is None:
            return []
        group = self.source.alternatives.get(place)
        spans = [(place, group.size), *((v.first, v.size) for v in group.variants)] if group else []
        variants = (each for span in spans for each in self.source.code.between(*span))
        if any(map(self.edits.changes, (insn, *variants))):
            return None
        found = [*node.successors, *node.detours]
        # A subroutine with no symbol is part of its caller.
        if isinstance(node.target, Place) and node.target not in self.source.starts:
            found += [node.target] if x86.is_call(insn.op) else []
        return found

    def cut(self, start: Place) -> None:
        """Put a redirect on each path from `start`."""
        pending, seen = [start], {start}
        head = self.source.code.at(start)
        first = start.plus(head.op.len) if head and head.op.mnemonic == Mnemonic.ENDBR64 else start
        kept = first if self._harms_nothing(first) else None
        while pending:
            place = pending.pop()
            if place in self.redirects:
                continue
            if place != kept and place not in self.source.runs_at and self._fits(place):
                self.redirects[place] = True
                self._covered.update(place.plus(at) for at in range(JUMP_SIZE))
            elif (onward := self._harms_nothing(place)) is not None:
                pending += (to for to in onward if to not in seen)
                seen.update(onward)
            elif place in self.reserved or place in self._covered:
                raise self.source.refuse(place, "leaves no room for a redirect")
            else:
                self.redirects[place] = False
                self._covered.add(place)


def plan_redirects(
    source: Source, functions: Iterable[Function], edits: Edits, reserved: Collection[Place] = ()
) -> dict[Place, bool]:
    """Each redirect, and whether it is a jump. None may overwrite a byte in `reserved`."""
    planner = _Planner(source, edits, reserved)
    for function in functions:
        if function.place in source.starts:
            planner.cut(function.place)
    return planner.redirects
