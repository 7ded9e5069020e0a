"""Could the original code still need what a check overwrites?

Only a function with an ftrace site is taken to follow the C calling convention. No import takes
input in %r11 or in the flags, and none keeps the flags.
"""

from __future__ import annotations

from kofferdam.rewriter.verify.effects import FLAGS, R11, effect
from kofferdam.rewriter.verify.listing import Line
from kofferdam.rewriter.verify.program import DESTINATION, EXCEPTIONS, Point, Program

THROUGH_R11 = "__x86_indirect_thunk_r11"
FENTRY = "__fentry__"
# A function can end in one of these, with the next one right behind it.
NEVER_FALL_INTO_NEXT = frozenset({"call", "ud2", "nop", "int3"})


class Liveness:
    def __init__(self, program: Program) -> None:
        self._program = program
        # What has been shown to be dead at each point, in code that follows the convention or not.
        self._dead: dict[tuple[Point, bool], int] = {}

    def _effect(self, line: Line, trusting: bool) -> tuple[int, int]:
        program, target = self._program, line.branch
        if line.mnemonic == "call" and target and program.listing.is_code(target):
            return (0, FLAGS | R11) if trusting or program.is_traced(target) else (FLAGS | R11, 0)
        if line.mnemonic == "call":
            name = target.base if target else ""
            is_read = name == THROUGH_R11 or "r11" in line.operands
            return R11 * is_read, FLAGS | R11 * (name == FENTRY)
        # C saves the flags only for the sake of the interrupt flag.
        if trusting and line.mnemonic == "pushfq":
            return 0, 0
        reads, kills = effect(line.mnemonic, line.operands, program.listing.code_of(line))
        return reads | R11 * bool(target and target.base == THROUGH_R11), kills

    def is_dead(self, start: Point, wanted: int, is_c: bool, *, trusting: bool = False) -> bool:
        """`is_c`: the function follows the convention. `trusting`: so do all that it calls."""
        program, functions = self._program, self._program.listing.functions
        pending, seen = [(start, wanted)], dict[tuple[Point, bool], int]()
        while pending:
            point, left = pending.pop()
            key = point, is_c
            left &= ~(seen.get(key, 0) | self._dead.get(key, 0))
            if not left:
                continue
            seen[key] = seen.get(key, 0) | left
            if choices := program.choices(point):
                pending += ((choice, left) for choice in choices)
                continue
            if (line := program.lines.get(point.at)) is None:
                continue
            if fault := program.row(point.runs_at, EXCEPTIONS):
                pending.append((Point(fault.fields[DESTINATION]), left))
            reads, kills = self._effect(line, trusting)
            if reads & left:
                return False
            if not (left := left & ~kills):
                continue
            is_tail = line.branch and not program.listing.is_code(line.branch)
            if (line.mnemonic == "ret" or (is_tail and line.mnemonic != "call")) and not is_c:
                return False
            for to in program.onward(point, line):
                if to.at not in functions or ".cold" in program.listing.names[to.at]:
                    pending.append((to, left))
                elif line.mnemonic not in NEVER_FALL_INTO_NEXT and not trusting:
                    # A tail call, or a loop: the callee must not read it, and nor may the caller.
                    pending.append((to, left))
                    if not is_c and program.is_traced(to.at):
                        return False
        if not trusting:
            for key, bits in seen.items():
                self._dead[key] = self._dead.get(key, 0) | bits
        return True
