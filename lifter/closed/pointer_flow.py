"""Follow a pointer through linked code, to prove that it reaches no other code's hands.

The analysis tracks the registers that may hold the pointer or anything computed from it, across
branches and direct calls. It errs one way only: whatever it cannot follow counts as an escape.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from iced_x86 import (
    Decoder,
    FlowControl,
    Instruction,
    InstructionInfoFactory,
    Mnemonic,
    OpAccess,
    OpKind,
    Register,
    RegisterExt,
)

from kofferdam.kallsyms.btf import POINTER_SIZE, Prototype
from kofferdam.lifter import x86
from kofferdam.lifter.vmlinux.core import LONGEST_INSTRUCTION

# How many calls deep a pointer is followed.
MAX_DEPTH = 10
# These may store a pointer while they run, but only where no module finds it.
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
# These also return their first argument, and take three.
RETURNS_FIRST = re.compile(r"_*mem(cpy|move|set)")
# These take no argument, and some of them keep every register.
TAKES_NOTHING = re.compile(rf"{x86.FENTRY}|{x86.STATIC_CALL}\w*(resched|preempt_schedule)\w*")
REDIRECTS = (x86.STATIC_CALL, x86.INDIRECT_THUNK)
COMPARISONS = frozenset({Mnemonic.CMP, Mnemonic.TEST, Mnemonic.BT})
READS = frozenset(
    {OpAccess.READ, OpAccess.COND_READ, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE}
)

_INFO = InstructionInfoFactory()


def mask(registers: Iterable[Any]) -> int:
    """A set of general registers, as a bit for each 64-bit one."""
    whole: set[int] = set(map(RegisterExt.full_register, registers))
    return sum(1 << register - Register.RAX for register in whole)


IN_ORDER = (Register.RDI, Register.RSI, Register.RDX, Register.RCX, Register.R8, Register.R9)
ARGUMENTS, CALLEE_SAVED = mask(IN_ORDER), mask(x86.CALLEE_SAVED)
RAX, RDX, RDI, RSP = (mask([r]) for r in (Register.RAX, Register.RDX, Register.RDI, Register.RSP))


class Fate(NamedTuple):
    """What can become of a pointer from some place on, until the function there returns."""

    escapes: bool = False
    # The registers that may hold it at a return.
    returned: int = 0
    # The addresses of the variables in which it is stored by name.
    stored_at: frozenset[int] = frozenset()


ESCAPED = Fate(escapes=True)


class _Effect(NamedTuple):
    """What one instruction does with the values in registers, as opposed to what they point to."""

    op: Instruction
    reads: int
    writes: int
    # The registers that lose their old value whatever happens.
    replaces: int
    # What it reads goes somewhere other than a register.
    leaks: bool


def named_address(op: Instruction) -> int | None:
    """The address in a memory operand that names a variable, perhaps with an index."""
    is_named = op.memory_displacement >> 32 == 0xFFFFFFFF and op.memory_displ_size >= 4
    return op.memory_displacement if is_named and not x86.is_per_cpu(op) else None


def is_indexed(op: Instruction) -> bool:
    return not op.is_ip_rel_memory_operand and bool(op.memory_base or op.memory_index)


def _effect(op: Instruction) -> _Effect:
    info = _INFO.info(op)
    memory = info.used_memory()
    explicit = {op.op_register(i) for i in range(op.op_count) if op.op_kind(i) == OpKind.REGISTER}
    addressing = {r for used in memory for r in (used.base, used.index)} - explicit
    used = [(u.register, u.access) for u in info.used_registers() if RegisterExt.is_gpr(u.register)]
    # A part of a pointer counts as the whole, since the parts can be put together again.
    reads = mask(r for r, access in used if access in READS and r not in addressing)
    writes = mask(r for r, access in used if access in x86.WRITES) & ~RSP
    replaces = mask(r for r, access in used if access == OpAccess.WRITE and RegisterExt.is_gpr64(r))
    stores = any(each.access in x86.WRITES for each in memory)
    return _Effect(
        op, reads, writes, replaces, op.mnemonic not in COMPARISONS and (stores or not writes)
    )


@dataclass(frozen=True)
class LinkedCode:
    """Code with its relocations applied."""

    read: Callable[[int, int], bytes]
    # The name at each address where a function, a part of one or its padding starts.
    functions: Mapping[int, str]
    # Where else an instruction can lead: a jump label's target, or a fault's fix-up.
    side_edges: Mapping[int, int]
    prototypes: Callable[[str], tuple[Prototype, ...]]
    # Functions that are in a compartment, so that a pointer escapes by reaching one.
    confined: frozenset[int] = frozenset()


class PointerFlow:
    def __init__(self, code: LinkedCode, paravirt: range, kernel: PointerFlow | None = None):
        """`paravirt` is the table of paravirt operations. A module's imports lead into `kernel`."""
        self._code, self._paravirt, self._kernel = code, paravirt, kernel
        self._starts = sorted(code.functions)
        self._effects: dict[int, _Effect] = {}
        self._summaries: dict[tuple[int, int], Fate] = {}

    def for_module(self, code: LinkedCode) -> PointerFlow:
        return PointerFlow(code, self._paravirt, self)

    def _function_at(self, address: int) -> int:
        return self._starts[bisect_right(self._starts, address) - 1]

    def is_confined(self, address: int) -> bool:
        return self._function_at(address) in self._code.confined

    def after(self, op: Instruction, held: int) -> Fate:
        """The fate of a pointer that is in these registers after an instruction.

        It escapes if its function can return it.
        """
        fate = self._follow(op.next_ip, held, MAX_DEPTH)
        name = self._code.functions[self._function_at(op.ip)]
        sizes = [p.return_size for p in self._code.prototypes(name.partition(".cold")[0])]
        size = max(sizes, default=2 * POINTER_SIZE)
        result = RAX * (size > 0) | RDX * (size > POINTER_SIZE)
        return fate._replace(escapes=fate.escapes or bool(fate.returned & result))

    def _at(self, address: int) -> _Effect:
        if address not in self._effects:
            code = self._code.read(address, LONGEST_INSTRUCTION)
            self._effects[address] = _effect(Decoder(64, code, ip=address).decode())
        return self._effects[address]

    def _is_compiled(self, function: int) -> bool:
        """Has it an ftrace site? Its callers then assume nothing but the C calling convention."""
        op = self._at(function).op
        op = self._at(op.next_ip).op if op.mnemonic == Mnemonic.ENDBR64 else op
        return op.is_call_near and self._name_of(op.near_branch_target) == x86.FENTRY

    def _name_of(self, address: int) -> str:
        known = self._code.functions.get(address, "")
        return known or (self._kernel._name_of(address) if self._kernel else "")

    def _arguments(self, name: str) -> int:
        prototypes = self._code.prototypes(name)
        if not prototypes or any(prototype.variadic for prototype in prototypes):
            return ARGUMENTS
        count = max(
            sum(-(-size // POINTER_SIZE) for size in p.argument_sizes)
            + (p.return_size > 2 * POINTER_SIZE)
            for p in prototypes
        )
        return mask(IN_ORDER[:count])

    def _call(self, function: int, held: int, depth: int) -> Fate:
        """The fate of a pointer in a call. `returned` has all registers that hold it afterwards."""
        name, saved = self._code.functions.get(function), held & CALLEE_SAVED
        if name is None and self._kernel:
            return self._kernel._call(function, held, depth)
        if held == saved or (name and TAKES_NOTHING.fullmatch(name)):
            return Fate(returned=held)
        if name is None or name.startswith(REDIRECTS) or function in self._code.confined:
            return Fate(bool(held & ARGUMENTS), saved)
        if TRANSLATES.fullmatch(name):
            return Fate(bool(held & ARGUMENTS), saved)
        if KEEPS_NOTHING.fullmatch(name):
            return Fate(returned=saved)
        if RETURNS_FIRST.fullmatch(name):
            return Fate(returned=saved | (RAX if held & RDI else 0))
        is_compiled = self._is_compiled(function)
        given = held & (
            self._arguments(name) if self._code.prototypes(name) or is_compiled else ~CALLEE_SAVED
        )
        fate = self._summary(function, given, depth) if given else Fate()
        kept = fate.returned & (RAX | RDX) if is_compiled else fate.returned | held & ~given
        return fate._replace(returned=saved | kept)

    def _summary(self, function: int, held: int, depth: int) -> Fate:
        if (key := (function, held)) not in self._summaries:
            if not depth:
                return ESCAPED
            # That is the answer for a recursive call, too.
            self._summaries[key] = ESCAPED
            self._summaries[key] = self._follow(function, held, depth - 1)
        return self._summaries[key]

    def _leaves(self, target: int) -> bool:
        """Is a jump there a tail call? Cold parts and code with no symbol share the frame."""
        name = self._name_of(target)
        is_part = ".cold" in name or name.startswith(".")
        return not is_part if name else not self._code.read(target, 1)

    def _step(self, effect: _Effect, held: int, depth: int) -> tuple[Fate, list[tuple[int, int]]]:
        """What one instruction does to the pointer, and where it goes on, in which registers."""
        op, flow = effect.op, effect.op.flow_control
        if flow == FlowControl.NEXT:
            if not effect.reads & held:
                return Fate(), [(op.next_ip, held & ~effect.replaces)]
            onward = [(op.next_ip, held | effect.writes)]
            if not effect.leaks:
                return Fate(), onward
            place = named_address(op) if x86.stores(op) and not is_indexed(op) else None
            return Fate(stored_at=frozenset({place})) if place else ESCAPED, onward
        if flow == FlowControl.INDIRECT_CALL and op.memory_displacement in self._paravirt:
            return Fate(), [(op.next_ip, held | RAX if held & RDI else held)]
        if flow == FlowControl.INDIRECT_CALL:
            return Fate(bool(held & ARGUMENTS)), [(op.next_ip, held & CALLEE_SAVED)]
        if flow in (FlowControl.EXCEPTION, FlowControl.INTERRUPT) and not op.is_invalid:
            # The kernel goes on after the ud2 of a warning.
            return Fate(), [(op.next_ip, held)] * (op.mnemonic == Mnemonic.UD2)
        if flow == FlowControl.RETURN:
            return Fate(returned=held), []
        if not x86.is_direct_branch(op):
            return ESCAPED, []
        target = op.near_branch_target
        if flow == FlowControl.CALL:
            fate = self._call(target, held, depth)
            return fate._replace(returned=0), [(op.next_ip, fate.returned)]
        onward = [(op.next_ip, held)] * (flow != FlowControl.UNCONDITIONAL_BRANCH)
        if self._name_of(target) == x86.RETURN_THUNK:
            return Fate(returned=held), onward
        if self._leaves(target):
            return self._call(target, held, depth), onward
        return Fate(), [*onward, (target, held)]

    def _runs_off(self, op: Instruction, address: int) -> bool:
        """Has a path reached the next function, after a call that does not return?"""
        ends = op.mnemonic in (Mnemonic.CALL, Mnemonic.UD2, Mnemonic.NOP)
        return ends and address == op.next_ip and address in self._code.functions

    def _follow(self, start: int, held: int, depth: int) -> Fate:
        seen: dict[int, int] = {}
        pending = [(start, held)]
        returned, stored_at = 0, frozenset[int]()
        while pending:
            address, held = pending.pop()
            known = seen.get(address, 0)
            if not held & ~known:
                continue
            held = seen[address] = held | known
            effect = self._at(address)
            fate, onward = self._step(effect, held, depth)
            if fate.escapes:
                return ESCAPED
            returned, stored_at = returned | fate.returned, stored_at | fate.stored_at
            pending += (each for each in onward if not self._runs_off(effect.op, each[0]))
            if other := self._code.side_edges.get(address):
                pending.append((other, held))
                # A jump label that is a jump on disk can become a nop.
                if effect.op.flow_control == FlowControl.UNCONDITIONAL_BRANCH:
                    pending.append((effect.op.next_ip, held))
        return Fate(False, returned, stored_at)
