"""The control-flow graph of linked code: vmlinux, or a module with its relocations applied."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import count, takewhile
from typing import NamedTuple

from iced_x86 import Decoder, Instruction

from kofferdam.kallsyms.btf import POINTER_SIZE
from kofferdam.lifter import x86
from kofferdam.lifter.flow.graph import Flow, Graph, Node, SideEdges
from kofferdam.lifter.module import Import


class Segment(NamedTuple):
    name: str
    address: int
    data: bytes
    is_code: bool


class LinkedGraph(Graph[int]):
    def __init__(
        self,
        segments: Iterable[Segment],
        functions: Mapping[int, str],
        side: SideEdges[int],
        kernel: LinkedGraph | None = None,
    ) -> None:
        """`functions` names each address where a function, a cold part or padding starts.

        For a module, `kernel` names the addresses that its imports lead to.
        """
        super().__init__(side)
        self.segments = tuple(segments)
        self.functions = functions
        self._imports = kernel.functions if kernel else {}
        self._ordered = sorted(self.segments, key=lambda segment: segment.address)
        self._bases = [segment.address for segment in self._ordered]

    @cached_property
    def _starts(self) -> list[int]:
        return sorted(self.functions)

    def read(self, address: int, size: int) -> bytes:
        """The bytes at an address, up to the end of their segment."""
        number = bisect_right(self._bases, address) - 1
        if number < 0:
            return b""
        offset = address - self._bases[number]
        return self._ordered[number].data[offset : offset + size]

    def word(self, address: int, size: int = POINTER_SIZE) -> int:
        return int.from_bytes(self.read(address, size), "little")

    def function_at(self, address: int) -> int:
        """The start of the function or cold part that holds an address."""
        return self._starts[bisect_right(self._starts, address) - 1]

    def family_at(self, address: int) -> str:
        """The name of the function that holds an address, itself or in a cold part."""
        return self.functions[self.function_at(address)].partition(".cold")[0]

    def name(self, target: int | Import | None) -> str:
        if not isinstance(target, int):
            return ""
        return self.functions.get(target) or self._imports.get(target, "")

    def node_of(self, op: Instruction) -> Node[int]:
        """The node of an instruction that the caller has decoded. The graph does not keep it."""
        return self._link(op.ip, op, op.next_ip, op.near_branch_target or None)

    def _decode(self, at: int) -> Node[int] | None:
        op = Decoder(64, self.read(at, x86.LONGEST_INSTRUCTION), ip=at).decode()
        return None if op.is_invalid else self.node_of(op)

    def _is_tail_call(self, target: int) -> bool:
        return super()._is_tail_call(target) if self.name(target) else not self.read(target, 1)

    def _cases(self, at: int, op: Instruction) -> tuple[Flow, tuple[int, ...]]:
        """Nothing marks the end of a table in linked code, so there may always be more cases."""
        if not x86.is_table_jump(op):
            return Flow.UNKNOWN, ()
        family = self.family_at(at)
        rows = map(self.word, count(op.memory_displacement, POINTER_SIZE))
        cases = takewhile(lambda to: self.read(to, 1) and self.family_at(to) == family, rows)
        return Flow.UNKNOWN, tuple(dict.fromkeys(cases))
