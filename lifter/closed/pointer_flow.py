"""Follow a pointer through linked code, to prove that no other module can get it.

The analysis tracks the registers that may hold the pointer or anything computed from it, across
branches and direct calls. It errs one way only: whatever it cannot follow counts as an escape.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from operator import or_
from typing import NamedTuple

from iced_x86 import (
    FlowControl,
    Instruction,
    Mnemonic,
    OpAccess,
    OpKind,
    Register,
    RegisterExt,
)

from kofferdam.kallsyms.btf import POINTER_SIZE, Prototype
from kofferdam.lifter import x86
from kofferdam.lifter.flow.dataflow import solve
from kofferdam.lifter.flow.graph import Flow, Node
from kofferdam.lifter.flow.linked_graph import LinkedGraph
from kofferdam.lifter.flow.stores import writes_operand
from kofferdam.lifter.x86 import mask

# How many calls deep a pointer is followed.
MAX_DEPTH = 10
# These functions may store a pointer while they run, but only where no module finds it.
KEEPS_NOTHING = re.compile(
    r"""
      _raw_(spin|read|write)_(try|un)?lock\w* | mutex_(try|un)?lock\w* | (down|up)_(read|write)\w*
    | _?printk | _dev_(emerg|alert|crit|err|warn|notice|info) | __warn_printk | panic
    | seq_(printf|puts|write) | v?(s|sn|scn)printf | sysfs_emit(_at)? | sscanf | ___ratelimit
    | _copy_(from|to)_user | simple_read_from_buffer | kv?free(_sensitive)? | vfree
    | static_key_(enable|disable|slow_inc|slow_dec)\w* | strn?len | strn?(case)?cmp | memcmp
    | sysfs_streq | (sized_)?strscpy | kstrto(u?ll|u?int|[su](8|16)|bool)
    | (kstrn?dup|kmemdup(_nul)?)(_noprof)?
    """,
    re.VERBOSE,
)
# These give the page or the frame at an address, by which others can write it.
TRANSLATES = re.compile(r"vmalloc_to_(page|pfn)|\w+_to_phys|lookup_address\w*")
# These functions keep no pointer either, but return their first argument.
RETURNS_FIRST = re.compile(r"_*mem(cpy|move|set)")
# These take no argument, and some of them keep every register.
TAKES_NOTHING = re.compile(rf"{x86.FENTRY}|{x86.STATIC_CALL}\w*(resched|preempt_schedule)\w*")
REDIRECTS = (x86.STATIC_CALL, x86.INDIRECT_THUNK)
COMPARISONS = frozenset({Mnemonic.CMP, Mnemonic.TEST, Mnemonic.BT})

ARGUMENTS, CALLEE_SAVED = mask(x86.ARGUMENTS), mask(x86.CALLEE_SAVED)
RAX, RDX, RDI, RSP = (mask([r]) for r in (Register.RAX, Register.RDX, Register.RDI, Register.RSP))


class Fate(NamedTuple):
    """What can become of a pointer from some place on, until the function there returns."""

    escapes: bool = False
    # The registers that may hold it at a return.
    returned: int = 0
    # The addresses of the variables in which it is stored by name.
    stored_at: frozenset[int] = frozenset()


ESCAPED = Fate(escapes=True)


class _Escape(Exception):
    """Ends the search as soon as one path lets the pointer escape."""


class _Effect(NamedTuple):
    """What one instruction does with the values in registers, as opposed to what they point to."""

    reads: int
    writes: int
    # The registers that lose their old value whatever happens.
    replaces: int
    # What the instruction reads goes somewhere other than a register.
    leaks: bool


def named_address(op: Instruction) -> int | None:
    """The address in a memory operand that names a variable, perhaps with an index."""
    is_named = op.memory_displacement >> 32 == 0xFFFFFFFF and op.memory_displ_size >= 4
    return op.memory_displacement if is_named and not x86.is_per_cpu(op) else None


def is_indexed(op: Instruction) -> bool:
    return not op.is_ip_rel_memory_operand and bool(op.memory_base or op.memory_index)


@x86.cached_by_form
def _effect(op: Instruction) -> _Effect:
    info = x86.info(op)
    memory = info.used_memory()
    explicit = {op.op_register(i) for i in range(op.op_count) if op.op_kind(i) == OpKind.REGISTER}
    addressing = {r for used in memory for r in (used.base, used.index)} - explicit
    used = [(u.register, u.access) for u in info.used_registers() if RegisterExt.is_gpr(u.register)]
    # A part of a pointer counts as the whole, since the parts can be put together again.
    reads = mask(r for r, access in used if access in x86.READS and r not in addressing)
    writes = mask(r for r, access in used if access in x86.WRITES) & ~RSP
    replaces = mask(r for r, access in used if access == OpAccess.WRITE and RegisterExt.is_gpr64(r))
    stores = any(each.access in x86.WRITES for each in memory)
    return _Effect(
        reads, writes, replaces, op.mnemonic not in COMPARISONS and (stores or not writes)
    )


class LinkedCode(NamedTuple):
    """Code with its relocations applied."""

    graph: LinkedGraph
    prototypes: Callable[[str], tuple[Prototype, ...]]
    # Functions that are in a compartment, so that a pointer escapes by reaching one.
    confined: frozenset[int] = frozenset()


class PointerFlow:
    def __init__(self, code: LinkedCode, paravirt: range, kernel: PointerFlow | None = None):
        """`paravirt` is the table of paravirt operations. A module's imports lead into `kernel`."""
        self._graph, self._confined = code.graph, code.confined
        self._prototypes = cache(code.prototypes)
        self._paravirt, self._kernel = paravirt, kernel
        self._summaries: dict[tuple[int, int], Fate] = {}
        self._results: dict[tuple[int, int], Fate] = {}

    def for_module(self, code: LinkedCode) -> PointerFlow:
        return PointerFlow(code, self._paravirt, self)

    def is_confined(self, address: int) -> bool:
        return self._graph.function_at(address) in self._confined

    def after(self, op: Instruction, held: int) -> Fate:
        """The fate of a pointer that is in the registers `held` after an instruction.

        The pointer escapes if the instruction's function can return it.
        """
        if (key := (op.next_ip, held)) not in self._results:
            fate = self._follow(op.next_ip, held, MAX_DEPTH)
            sizes = [p.return_size for p in self._prototypes(self._graph.family_at(op.ip))]
            size = max(sizes, default=2 * POINTER_SIZE)
            result = RAX * (size > 0) | RDX * (size > POINTER_SIZE)
            self._results[key] = ESCAPED if fate.returned & result else fate
        return self._results[key]

    def _arguments(self, name: str) -> int:
        prototypes = self._prototypes(name)
        if not prototypes or any(prototype.variadic for prototype in prototypes):
            return ARGUMENTS
        count = max(
            sum(-(-size // POINTER_SIZE) for size in p.argument_sizes)
            + (p.return_size > 2 * POINTER_SIZE)
            for p in prototypes
        )
        return mask(x86.ARGUMENTS[:count])

    def _call(self, function: int, held: int, depth: int) -> Fate:
        """The fate of a pointer in a call. `returned` has all registers that hold it afterwards."""
        name, saved = self._graph.functions.get(function), held & CALLEE_SAVED
        if name is None and self._kernel:
            return self._kernel._call(function, held, depth)
        if held == saved or (name and TAKES_NOTHING.fullmatch(name)):
            return Fate(returned=held)
        if name is None or name.startswith(REDIRECTS) or function in self._confined:
            return Fate(bool(held & ARGUMENTS), saved)
        if TRANSLATES.fullmatch(name):
            return Fate(bool(held & ARGUMENTS), saved)
        if KEEPS_NOTHING.fullmatch(name):
            return Fate(returned=saved)
        if RETURNS_FIRST.fullmatch(name):
            return Fate(returned=saved | (RAX if held & RDI else 0))
        is_compiled = self._graph.has_ftrace_site(function)
        given = held & (
            self._arguments(name) if self._prototypes(name) or is_compiled else ~CALLEE_SAVED
        )
        fate = self._summary(function, given, depth) if given else Fate()
        kept = fate.returned & (RAX | RDX) if is_compiled else fate.returned | held & ~given
        return fate._replace(returned=saved | kept)

    def _summary(self, function: int, held: int, depth: int) -> Fate:
        if (key := (function, held)) not in self._summaries:
            if not depth:
                return ESCAPED
            # Assume an escape meanwhile, in case the function is recursive.
            self._summaries[key] = ESCAPED
            self._summaries[key] = self._follow(function, held, depth - 1)
        return self._summaries[key]

    def _branch(self, node: Node[int], held: int, depth: int) -> tuple[Fate, int]:
        """The pointer's fate at a branch or a trap, and the registers that hold it afterwards."""
        op, target = node.op, node.target
        if node.flow is Flow.RETURN:
            return Fate(returned=held), held
        if node.flow is Flow.STAYS:
            # A hypercall or a system call can read any register.
            return Fate(op.flow_control == FlowControl.CALL), held
        if isinstance(target, int):
            fate = self._call(target, held, depth)
            is_tail = node.flow is Flow.TAIL_CALL
            return (fate, held) if is_tail else (fate._replace(returned=0), fate.returned)
        if node.flow is Flow.UNKNOWN:
            return ESCAPED, held
        if op.memory_displacement in self._paravirt:
            return Fate(), held | RAX if held & RDI else held
        return Fate(bool(held & ARGUMENTS)), held & CALLEE_SAVED

    def _follow(self, start: int, held: int, depth: int) -> Fate:
        node_at, returned, stored_at = self._graph.node, 0, set[int]()

        def step(address: int, held: int) -> list[tuple[int, int]]:
            nonlocal returned
            if not held:
                return []
            if (node := node_at(address)) is None:
                raise _Escape
            op = node.op
            if op.flow_control != FlowControl.NEXT:
                fate, after = self._branch(node, held, depth)
                if fate.escapes:
                    raise _Escape
                returned |= fate.returned
                stored_at.update(fate.stored_at)
                return node.pass_on(held, after)
            reads, writes, replaces, leaks = _effect(op)
            if not reads & held:
                return node.pass_on(held, held & ~replaces)
            if leaks:
                variable = named_address(op) if writes_operand(op) and not is_indexed(op) else None
                if not variable:
                    raise _Escape
                stored_at.add(variable)
            return node.pass_on(held, held | writes)

        try:
            solve([(start, held)], step, or_)
        except _Escape:
            return ESCAPED
        return Fate(False, returned, frozenset(stored_at))
