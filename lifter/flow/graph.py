"""The control-flow graph, with one node for each instruction.

It has every edge that the running kernel can have: both states of a jump label, each replacement
of an alternative, exception fix-ups and the cases of jump tables. Calls and tail calls are not
edges, so an analysis stays in one function, with its cold parts, unless it follows `Node.target`.

A subclass supplies the code: ModuleGraph for an object file, LinkedGraph for code at addresses.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, TypeVar, cast

from iced_x86 import FlowControl, Instruction, Mnemonic

from kofferdam.lifter import x86
from kofferdam.lifter.module import Import, Place

# The type of an instruction's address.
A = TypeVar("A", bound=Place | int)
S = TypeVar("S")

# A function can end in one of these: a call that never returns, a BUG(), or padding.
CAN_END_FUNCTION = frozenset({Mnemonic.CALL, Mnemonic.UD2, Mnemonic.NOP})


class Flow(Enum):
    """How control can leave the function at an instruction."""

    STAYS = auto()
    CALL = auto()
    TAIL_CALL = auto()
    # By `ret` or through the return thunk.
    RETURN = auto()
    # An indirect jump whose targets are not all known.
    UNKNOWN = auto()


class Node(NamedTuple, Generic[A]):
    op: Instruction
    flow: Flow
    # Where a direct call or jump leads.
    target: A | Import | None
    # Where control goes once the instruction has run. Any fall-through comes first.
    successors: tuple[A, ...]
    # Where control goes in place of running it: to a replacement, or to a fix-up.
    detours: tuple[A, ...]

    def pass_on(self, before: S, after: S) -> list[tuple[A, S]]:
        """Pair each edge with the state that a forward analysis sends along it."""
        _, _, _, successors, detours = self
        if not detours and len(successors) == 1:  # the common case
            return [(successors[0], after)]
        onward = [(to, after) for to in successors]
        return onward + [(to, before) for to in detours] if detours else onward


class Alternative(NamedTuple, Generic[A]):
    """The kernel may copy the code of the replacement over that from `start` to `end`."""

    start: A
    end: A
    replacement: A
    replacement_end: A


class SideEdges(NamedTuple, Generic[A]):
    """The edges that only the kernel's tables show, by the instruction that they start from."""

    labels: Mapping[A, A] = {}
    fixups: Mapping[A, A] = {}
    alternatives: Sequence[Alternative[A]] = ()


class Graph(ABC, Generic[A]):
    """Nodes are made when they are first asked for."""

    # The kernel goes on after the ud2 of a WARN(), which looks like that of a BUG().
    resumes_after_traps = True

    def __init__(self, side: SideEdges[A]) -> None:
        self.side: SideEdges[A] = side
        self._nodes: dict[A, Node[A] | None] = {}
        # By an alternative's start, what can run in its place.
        self.replacements: dict[A, tuple[A, ...]] = {}
        # By a replacement's end, where control goes on.
        self._rejoins: dict[A, tuple[A, ...]] = {}
        for start, end, first, last in side.alternatives:
            is_empty = first == last
            others = self.replacements.get(start, ())
            self.replacements[start] = (*others, end if is_empty else first)
            if not is_empty:
                self._rejoins[last] = (*self._rejoins.get(last, ()), end)
        # The instructions that have a side edge.
        self.listed: frozenset[A] = frozenset({*side.labels, *side.fixups, *self.replacements})

    @abstractmethod
    def name(self, target: A | Import | None) -> str:
        """The import, or the function that starts at an address; empty if there is none."""

    @abstractmethod
    def _decode(self, at: A) -> Node[A] | None:
        """Decode one instruction and pass it to `_link`."""

    def _cases(self, at: A, op: Instruction) -> tuple[Flow, tuple[A, ...]]:
        """The known targets of an indirect jump, with Flow.STAYS if there can be no others."""
        return Flow.UNKNOWN, ()

    def _is_tail_call(self, target: A) -> bool:
        """Cold parts and code with no symbol share the frame of the function that jumps there."""
        name = self.name(target)
        return bool(name) and ".cold" not in name and not name.startswith(".")

    def node(self, at: A) -> Node[A] | None:
        """None if no valid instruction is known to start at the address."""
        node = self._nodes.get(at)
        if node is None:
            node = self._nodes[at] = self._decode(at)
        return node

    def has_ftrace_site(self, function: A) -> bool:
        """Such a function can be livepatched, so its callers assume only the C convention."""
        node = self.node(function)
        if node and node.op.mnemonic == Mnemonic.ENDBR64:
            node = self.node(node.successors[0])
        return bool(node and node.flow is Flow.CALL and self.name(node.target) == x86.FENTRY)

    def _link(self, at: A, op: Instruction, following: A, target: A | Import | None) -> Node[A]:
        """Make the node of an instruction, given the next address and any direct target."""
        onward = self._rejoins.get(following) or (following,)
        if op.mnemonic in CAN_END_FUNCTION and self.name(onward[0]):
            onward = ()
        if op.flow_control == FlowControl.NEXT and at not in self.listed:  # the common case
            return _new(Node, (op, _STAYS, None, onward, ()))
        flow, jumps = self._branch(at, op, target)
        # A jump label can be a nop or a jump, whichever the file holds.
        label = self.side.labels.get(at)
        if label is None and not self._falls_through(op):
            onward = ()
        elif label is not None and target is None:
            jumps = (label,)
        detours = self._detours(at) if at in self.listed else ()
        return _new(Node, (op, flow, target, onward + jumps, detours))

    def _detours(self, at: A) -> tuple[A, ...]:
        found = [to for to in self.replacements.get(at, ()) if not self._is_placeholder(to)]
        return (*found, self.side.fixups[at]) if at in self.side.fixups else tuple(found)

    def _branch(
        self, at: A, op: Instruction, target: A | Import | None
    ) -> tuple[Flow, tuple[A, ...]]:
        if op.mnemonic == Mnemonic.CALL:
            return Flow.CALL, ()
        if op.flow_control == FlowControl.INDIRECT_BRANCH:
            return self._cases(at, op)
        if target is None:
            return Flow.RETURN if op.flow_control == FlowControl.RETURN else Flow.STAYS, ()
        # A replacement can jump forward to its own end, where the next replacement starts.
        if target in self._rejoins and cast(Any, at) < target:
            return _STAYS, self._rejoins[target]
        if isinstance(target, Import) or self._is_tail_call(target):
            return Flow.RETURN if self.name(target) == x86.RETURN_THUNK else Flow.TAIL_CALL, ()
        return _STAYS, (target,)

    def _falls_through(self, op: Instruction) -> bool:
        if op.flow_control == FlowControl.EXCEPTION:
            return self.resumes_after_traps
        return op.flow_control not in x86.ENDS and op.mnemonic != Mnemonic.INT3

    def _is_placeholder(self, replacement: A) -> bool:
        """Does it stand for a direct call of what the original calls through a pointer?"""
        node = None if replacement in self.listed else self.node(replacement)
        return node is not None and self.name(node.target) == x86.PARAVIRT_PLACEHOLDER


# These halve the time that the commonest node takes to make. vmlinux needs a million.
_new, _STAYS = tuple.__new__, Flow.STAYS
