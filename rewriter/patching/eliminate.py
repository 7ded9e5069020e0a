"""Choose, for each sensitive sequence, the smallest proved change that gets rid of it.

Code never moves as a whole. An instruction is rewritten where it is if its size allows; otherwise
a window of instructions becomes a jump to a stub, which does their work and jumps back.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from typing import NamedTuple

from iced_x86 import Code, FlowControl, Mnemonic

from kofferdam.lifter import x86
from kofferdam.lifter.code import Insn, Role
from kofferdam.lifter.module import Import, Place
from kofferdam.lifter.sequences import sensitive
from kofferdam.rewriter.abi import PATCH_SIZE
from kofferdam.rewriter.emit.pieces import (
    INT3,
    JUMP_SIZE,
    NOP,
    REL32,
    Piece,
    StandIns,
    Tactic,
    encode,
    jump,
    known_bytes,
    sequences,
    touches,
    verbatim,
)
from kofferdam.rewriter.patching import guards
from kofferdam.rewriter.patching.proof import Program, proves_equal
from kofferdam.rewriter.patching.tactics import Variant, variants

# The placeholder target of a patch's jump, until its stub is laid out.
STUB = Import("the stub")
REACH = 4
ATTEMPTS = 4
UNPROVED = (Tactic.GUARD, Tactic.CHECK)
MARGIN = sensitive.LONGEST - 1


@dataclass(frozen=True)
class Text:
    """One section's instructions, in order, and the limits on patching them, all by offset."""

    instructions: Sequence[Insn]
    # The bytes from `start` on, which reach MARGIN past the instructions where there are any.
    code: bytes
    start: int
    # Offsets that control can reach other than by falling through.
    entries: Container[int]
    # Bytes that the kernel patches, or looks at, by their address.
    fixed: Container[int]
    # Bytes whose value only the running machine knows.
    unknown: Container[int]
    # Instructions in the exception table, each with the registers that its fix-up sets.
    faulting: Mapping[int, Collection[int]]
    stackless: bool = False
    # For each store that is to be checked, its replacement, used if the store can be moved.
    stores: Mapping[int, tuple[Piece, ...]] = field(default_factory=dict)

    def bytes_of(self, insn: Insn) -> bytes:
        return self.code[insn.place.offset - self.start : insn.op.next_ip - self.start]


class Step(NamedTuple):
    """The part of a stub that stands for the instruction at `origin`."""

    # None after a call, where the stack is that of a function's start.
    origin: Place | None
    pieces: tuple[Piece, ...]
    is_guard: bool = False


class Patch(NamedTuple):
    place: Place
    old: bytes
    new: Piece
    stub: tuple[Step, ...]
    tactic: Tactic

    @property
    def span(self) -> range:
        return range(self.place.offset, self.place.offset + len(self.old))


def _proved(text: Text, window: Sequence[Insn], patch: Patch, guarded: Container[Place]) -> bool:
    """Prove a patch equivalent, leaving out guards and their instructions: they have no model."""
    before = [
        Piece(b"\x90" * insn.op.len) if insn.place in guarded else _in_place(text, insn)
        for insn in window
    ]
    stub = [piece for step in patch.stub if not step.is_guard for piece in step.pieces]
    places = StandIns(patch.place, len(patch.old), STUB)
    was: Program = (places.link(before, places.WINDOW),)
    now: Program = (places.link([patch.new], places.WINDOW),)
    return proves_equal(was, (*now, places.link(stub, places.STUB)) if stub else now)


def _in_place(text: Text, insn: Insn) -> Piece:
    return verbatim(insn, text.bytes_of(insn))


def _is_privileged(text: Text, insn: Insn) -> bool:
    code = text.bytes_of(insn)
    found = sensitive.classify(code, (), sequences(code))
    return any(occurrence.intended for occurrence in found)


def _is_movable(insn: Insn) -> bool:
    op = insn.op
    if op.flow_control == FlowControl.NEXT:
        # Single nops are padding, in which the kernel may put thunks.
        return op.mnemonic != Mnemonic.ENDBR64 and (op.mnemonic != Mnemonic.NOP or op.len > 1)
    is_return = insn.branch_target == Import(x86.RETURN_THUNK)
    return op.is_jmp_short_or_near or (op.is_jcc_short_or_near and not is_return)


class Eliminator:
    """Patches one section, so that patches neither overlap nor form a sequence at their edges."""

    def __init__(self) -> None:
        self.patches: list[Patch] = []
        self.written: dict[int, int] = {}

    def branch(self) -> Eliminator:
        """A copy that avoids the patches so far, for code that the running kernel may lack."""
        other = Eliminator()
        other.written = dict(self.written)
        return other

    def add(self, patch: Patch) -> None:
        self.patches.append(patch)
        self.written.update(zip(patch.span, patch.new.known, strict=True))

    def _known(self, text: Text, span: range) -> bytes:
        def byte(at: int) -> int:
            inside = 0 <= at - text.start < len(text.code) and at not in text.unknown
            return self.written.get(at, text.code[at - text.start] if inside else INT3)

        return bytes(map(byte, span))

    def _fits(self, text: Text, patch: Patch) -> bool:
        start, stop = patch.span.start, patch.span.stop
        before, after = range(start - MARGIN, start), range(stop, stop + MARGIN)
        code = self._known(text, before) + patch.new.known + self._known(text, after)
        return not touches(code, range(MARGIN, MARGIN + len(patch.old)))

    def _is_free(self, text: Text, insn: Insn) -> bool:
        span = range(insn.place.offset, insn.op.next_ip)
        return not any(at in text.fixed or at in self.written for at in span)

    def _in_line(self, text: Text, insn: Insn) -> Iterator[Patch]:
        old = text.bytes_of(insn)
        branch = insn.reference(Role.BRANCH)
        # A relocated distance is not known yet, and a return must stay a plain jump.
        if branch and branch.size == REL32 and branch.field not in text.unknown:
            step = Step(None if x86.is_call(insn.op) else insn.place, (jump(branch.target),))
            yield Patch(insn.place, old, jump(STUB, old[:-REL32]), (step,), Tactic.VENEER)
        for tactic, pieces in () if branch else variants(insn):
            if len(pieces) == 1 and len(pieces[0].code) == len(old):
                yield Patch(insn.place, old, pieces[0], (), tactic)

    def _windows(self, text: Text, first: int, last: int) -> list[Sequence[Insn]]:
        """Runs of instructions that can become a jump, and include one of `first` to `last`."""
        found = []
        for start in range(max(first - REACH, 0), last + 1):
            window: list[Insn] = []
            for insn in text.instructions[start : last + REACH + 1]:
                if not (_is_movable(insn) and self._is_free(text, insn)) or (
                    window
                    and (insn.place.offset in text.entries or window[-1].op.is_jmp_short_or_near)
                ):
                    break
                window.append(insn)
                size = insn.op.next_ip - window[0].place.offset
                if start + len(window) > first and JUMP_SIZE <= size <= PATCH_SIZE:
                    # Rank last a window that a following privileged instruction may need.
                    following = text.instructions[start + len(window) : start + len(window) + 1]
                    strands = any(_is_privileged(text, other) for other in following)
                    found.append((strands, len(window), start, window.copy()))
        return [window for *_, window in sorted(found)]

    def _choices(self, text: Text, insn: Insn, guarded: bool) -> Iterator[Variant]:
        if insn.place.offset in text.stores:
            yield Variant(Tactic.CHECK, text.stores[insn.place.offset])
            return
        if guarded:
            pieces = guards.guard(insn, text.bytes_of(insn), stackless=text.stackless)
            faults = insn.place.offset in text.faulting
            if pieces and not (faults and all(piece.access is None for piece in pieces)):
                yield Variant(Tactic.GUARD, pieces)
            return
        if x86.is_direct_branch(insn.op):
            near = insn.op.copy()
            near.as_near_branch()
            yield Variant(Tactic.MOVE, (encode(near, insn),))
            return
        others = variants(insn, text.faulting.get(insn.place.offset, ()))
        for variant in (Variant(Tactic.MOVE, (_in_place(text, insn),)), *others):
            pushes = any(piece.depth for piece in variant.pieces)
            if not (sequences(known_bytes(variant.pieces)) or (pushes and text.stackless)):
                yield variant

    def _out_of_line(
        self, text: Text, window: Sequence[Insn], guarded: Container[Place]
    ) -> Iterator[Patch]:
        old = b"".join(map(text.bytes_of, window))
        start, end = window[0].place, window[0].place.plus(len(old))
        new = jump(STUB)._replace(code=jump(STUB).code.ljust(len(old), bytes((INT3,))))
        choices = (self._choices(text, insn, insn.place in guarded) for insn in window)
        for chosen in islice(product(*choices), ATTEMPTS):
            steps: list[Step] = []
            tactics, code = {variant.tactic for variant in chosen}, b""
            for insn, (tactic, pieces) in zip(window, chosen, strict=True):
                if touches(code + known_bytes(pieces), range(len(code), len(code))):
                    steps.append(Step(insn.place, (Piece(NOP),)))
                    tactics.add(Tactic.PAD)
                steps.append(Step(insn.place, pieces, tactic in UNPROVED))
                code = known_bytes(pieces)
            if not window[-1].op.is_jmp_short_or_near:
                steps.append(Step(end, (jump(end),)))
            # Name the patch MOVE only if it needed no other tactic.
            named = next((t for t in (Tactic.GUARD, *Tactic) if t in tactics), Tactic.MOVE)
            yield Patch(start, old, new, tuple(steps), named)

    def move(
        self, text: Text, window: Sequence[Insn], guard_at: Place | None = None
    ) -> Patch | None:
        """Move a window to a stub. Guards its privileged instructions and that at `guard_at`."""
        guarded = {i.place for i in window if i.place == guard_at or _is_privileged(text, i)}
        guarded |= {i.place for i in window if guarded and i.op.code == Code.MOV_R64_CR}
        guarded |= {i.place for i in window if i.place.offset in text.stores}
        patches = self._out_of_line(text, window, guarded)
        return next(
            (p for p in patches if self._fits(text, p) and _proved(text, window, p, guarded)), None
        )

    def remove(self, text: Text, match: sensitive.Match, *, intended: bool) -> bool:
        """Patch a sequence away, unless an earlier patch has. False if no tactic can."""
        span = match.span
        if any(at in self.written for at in span):
            return True
        first = bisect_right(text.instructions, span.start, key=lambda i: i.place.offset) - 1
        last = bisect_left(text.instructions, span.stop, key=lambda i: i.place.offset) - 1
        for insn in () if intended else text.instructions[first : last + 1]:
            if self._is_free(text, insn) and not _is_privileged(text, insn):
                for patch in self._in_line(text, insn):
                    if self._fits(text, patch) and _proved(text, [insn], patch, ()):
                        self.add(patch)
                        return True
        guard_at = text.instructions[first].place if intended else None
        for window in self._windows(text, first, last):
            if moved := self.move(text, window, guard_at):
                self.add(moved)
                return True
        return False

    def check(self, text: Text, offset: int) -> None:
        """Have the monitor check a store. If no jump fits there, the store is left to fault."""
        if offset not in self.written:
            at = bisect_left(text.instructions, offset, key=lambda i: i.place.offset)
            patches = (self.move(text, window) for window in self._windows(text, at, at))
            if patch := next(filter(None, patches), None):
                self.add(patch._replace(tactic=Tactic.CHECK))

    def divert(self, text: Text, offset: int, hook: Import) -> Patch | None:
        """Divert a function to a hook. The function resumes at the stub's second instruction."""
        at = bisect_left(text.instructions, offset, key=lambda i: i.place.offset)
        windows = (w for w in self._windows(text, at, at) if w[0].place.offset == offset)
        moved = next(filter(None, (self.move(text, window) for window in windows)), None)
        if moved is None or offset in text.entries:
            return None
        patch = moved._replace(stub=(Step(None, (jump(hook),)), *moved.stub), tactic=Tactic.HOOK)
        self.add(patch)
        return patch
