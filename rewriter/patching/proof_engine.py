"""Run two programs symbolically on angr's VEX engine, and ask z3 where their results differ.

A program runs until it leaves its pieces or comes back to its start. angr's memory would pick
values for symbolic addresses, so it is not used. Accesses are recorded instead: both programs must
make the same ones in the same order, and the k-th gives both the same unknown value.

Slots at a fixed distance below the initial rsp are the exception. Other pointers are taken to miss
them, and they count only while rsp covers them: the kernel has no red zone.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import archinfo
import claripy
import pyvex
import z3
from angr.engines.vex.claripy.datalayer import ClaripyDataMixin
from iced_x86 import (
    CpuidFeature,
    Decoder,
    Instruction,
    Mnemonic,
    OpKind,
    RegisterExt,
    RflagsBits,
)

if TYPE_CHECKING:
    from kofferdam.rewriter.patching.proof import Program

Term: TypeAlias = Any  # a claripy expression

STEP_LIMIT = 128  # instructions, over all paths of a program
SOLVER_LIMIT = 5_000_000  # in z3's own units, which unlike seconds give one answer everywhere

ARCH = archinfo.ArchAMD64()
GPRS = ("rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", *(f"r{n}" for n in range(8, 16)))
INPUTS = (*GPRS, "fs", "gs")
# VEX keeps the last operation and its operands in place of the flags.
THUNK = ("cc_op", "cc_dep1", "cc_dep2", "cc_ndep")
REGISTER_AT = {ARCH.registers[name][0]: name for name in (*INPUTS, *THUNK, "rip")}
START = {name: claripy.BVS(name, 64, explicit_name=True) for name in INPUTS}
ZERO = claripy.BVV(0, 64)
PLAIN_JUMPS = ("Ijk_Boring", "Ijk_Call", "Ijk_Ret")

FLAG_BITS: dict[int, int] = {
    RflagsBits.CF: 0,
    RflagsBits.PF: 2,
    RflagsBits.AF: 4,
    RflagsBits.ZF: 6,
    RflagsBits.SF: 7,
    RflagsBits.OF: 11,
}
ARITHMETIC = sum(FLAG_BITS)
START_FLAGS = {flag: claripy.BVS(f"flag{flag}", 1, explicit_name=True) for flag in FLAG_BITS}
# Mixed into a flag that the CPU leaves undefined, so that VEX's guess cannot pass for a value.
UNDEFINED = {flag: claripy.BVS(f"undefined{flag}", 1, explicit_name=True) for flag in FLAG_BITS}

# The only instructions modelled. VEX treats many others as no-ops: cli, prefetches, endbr64.
INTEGER_FEATURES = frozenset(
    (
        CpuidFeature.INTEL8086,
        CpuidFeature.INTEL186,
        CpuidFeature.INTEL386,
        CpuidFeature.INTEL486,
        CpuidFeature.X64,
        CpuidFeature.CMOV,
        CpuidFeature.BMI1,
        CpuidFeature.LZCNT,
        CpuidFeature.POPCNT,
        CpuidFeature.MULTIBYTENOP,
    )
)
MAY_TRAP = (Mnemonic.DIV, Mnemonic.IDIV)


class UndecidedError(Exception):
    """The program does something that is not modelled."""


def _require(condition: object) -> None:
    if not condition:
        raise UndecidedError


class Access(NamedTuple):
    is_write: bool
    is_locked: bool
    address: Term
    value: Term


@dataclass
class State:
    """One path through a program."""

    rip: Term
    registers: dict[str, Term] = field(default_factory=START.copy)
    flags: dict[int, Term] = field(default_factory=START_FLAGS.copy)
    # The bytes written below the initial rsp, by their distance from it.
    slots: dict[int, Term] = field(default_factory=dict)
    accesses: tuple[Access, ...] = ()
    conditions: tuple[Term, ...] = ()
    may_alias_slots: bool = False

    def fork(self) -> State:
        return replace(self, registers=self.registers.copy(), slots=self.slots.copy())

    def slot(self, distance: int) -> Term:
        if distance in self.slots:
            return self.slots[distance]
        return claripy.BVS(f"slot{distance}", 8, explicit_name=True)


def _is_on_stack(address: Term) -> bool:
    return "rsp" in address.variables


def _distance(address: Term) -> int | None:
    """An address's distance from the initial rsp, or None if that is not a constant."""
    if address is START["rsp"]:
        return 0
    if not _is_on_stack(address):
        return None
    difference = claripy.simplify(address - START["rsp"])
    if difference.op != "BVV":
        return None
    return int.from_bytes(difference.args[0].to_bytes(8), signed=True)


def _is_modelled(instruction: Instruction) -> bool:
    operands = [n for n in range(instruction.op_count) if instruction.op_kind(n) == OpKind.REGISTER]
    return (
        not instruction.is_invalid
        and not instruction.is_privileged
        and instruction.mnemonic not in MAY_TRAP
        and INTEGER_FEATURES.issuperset(instruction.cpuid_features())
        and not (instruction.rflags_read | instruction.rflags_modified) & ~ARITHMETIC
        and all(RegisterExt.is_gpr(instruction.op_register(n)) for n in operands)
    )


@functools.lru_cache(maxsize=1024)
def _lift(address: int, code: bytes) -> tuple[Instruction, Any]:
    """Lift one instruction, unoptimised, since VEX would drop a load whose value is unused."""
    instruction = Decoder(64, code, ip=address).decode()
    _require(_is_modelled(instruction))
    block = pyvex.lift(code[: instruction.len], address, ARCH, max_inst=1, opt_level=0)
    _require(block.size == instruction.len and block.jumpkind in PLAIN_JUMPS)
    return instruction, block


class Engine(ClaripyDataMixin):  # type: ignore[misc]
    """angr evaluates VEX operations; this class tracks the registers and memory."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(arch=ARCH))  # all that it needs of a project
        self.state = SimpleNamespace(options=())  # and of its own state

    def step(self, state: State, instruction: Instruction, block: Any) -> list[State]:
        """Execute one instruction symbolically, and return the next states. Modifies `state`."""
        self.path, self.instruction = state, instruction
        self.is_locked = instruction.has_lock_prefix or instruction.mnemonic == Mnemonic.XCHG
        self.loaded: Term = None
        self.successors: list[State] = []
        flags = ZERO
        if (instruction.rflags_read | instruction.rflags_modified) & ARITHMETIC:
            bits = {FLAG_BITS[flag]: value for flag, value in state.flags.items()}
            low = (bits.get(bit, ZERO[0]) for bit in reversed(range(max(bits) + 1)))
            flags = claripy.Concat(ZERO[63 : max(bits) + 1], *low)
        state.registers |= zip(THUNK, (ZERO, flags, ZERO, ZERO), strict=True)
        self.handle_vex_block(block)
        return self.successors

    def _leave(self, state: State, target: Term) -> None:
        state.rip = target if target.op == "BVV" else claripy.simplify(target)
        if self.instruction.rflags_modified:
            state.flags = self._flags(state)
        if state.slots and (top := _distance(state.registers["rsp"])) is not None:
            # An interrupt may overwrite what rsp does not cover.
            state.slots |= {at: claripy.BVS("lost", 8) for at in state.slots if at < top}
        self.successors.append(state)

    def _flags(self, state: State) -> dict[int, Term]:
        thunk = [state.registers[name] for name in THUNK]
        rflags = self._perform_vex_expr_CCall("amd64g_calculate_rflags_all", "Ity_I64", thunk)
        flags = {flag: rflags[bit] for flag, bit in FLAG_BITS.items()}
        if self.instruction.mnemonic == Mnemonic.MUL:  # angr loses the product's high half
            width = self.product.size() // 2
            overflow = claripy.If(self.product[:width] == 0, ZERO[0], ~ZERO[0])
            flags[RflagsBits.CF] = flags[RflagsBits.OF] = overflow
        for flag in FLAG_BITS:
            if not self.instruction.rflags_modified & flag:
                flags[flag] = state.flags[flag]
            elif self.instruction.rflags_undefined & flag:
                flags[flag] ^= UNDEFINED[flag]
        return flags

    def _private(self, address: Term, size: int) -> range | None:
        """The slots that an access covers, or None if it is to be recorded."""
        distance = _distance(address)
        if distance is None:
            self.path.may_alias_slots |= _is_on_stack(address) and bool(self.path.slots)
            return None
        slots = range(distance, distance + size)
        if distance >= 0:
            return None
        if self.is_locked:  # a barrier, wherever it points
            _require(self.path.slots.keys().isdisjoint(slots))
            self.path.may_alias_slots = True
            return None
        _require(slots.stop <= 0)
        return slots

    # angr calls the methods below.

    def _perform_vex_expr_Op(self, op: str, args: list[Term]) -> Term:
        result = super()._perform_vex_expr_Op(op, args)
        if op.startswith("Iop_MullU"):
            self.product: Term = result
        return result

    def _perform_vex_expr_Get(self, offset: Term, ty: str) -> Term:
        byte = offset.concrete_value % 8
        register = self.path.registers[REGISTER_AT[offset.concrete_value - byte]]
        return register[8 * byte + pyvex.get_type_size(ty) - 1 : 8 * byte]

    def _perform_vex_stmt_Put(self, offset: Term, data: Term) -> None:
        byte = offset.concrete_value % 8
        name = REGISTER_AT[offset.concrete_value - byte]
        if data.size() != 64:
            old, top = self.path.registers[name], 8 * byte + data.size()
            data = claripy.Concat(old[63:top], data, *([old[8 * byte - 1 : 0]] if byte else []))
        self.path.registers[name] = data

    def _perform_vex_expr_Load(self, address: Term, ty: str, endness: str) -> Term:
        bits = pyvex.get_type_size(ty)
        if slots := self._private(address, bits // 8):
            return claripy.Concat(*map(self.path.slot, reversed(slots)))
        name = f"read{len(self.path.accesses)}_{bits}"
        self.loaded = claripy.BVS(name, bits, explicit_name=True)
        self.path.accesses += (Access(False, self.is_locked, address, self.loaded),)
        return self.loaded

    def _perform_vex_stmt_Store(self, address: Term, data: Term, endness: str) -> None:
        if slots := self._private(address, data.size() // 8):
            self.path.slots |= zip(reversed(slots), data.chop(8), strict=True)
        else:
            self.path.accesses += (Access(True, self.is_locked, address, data),)

    def _handle_vex_stmt_CAS(self, statement: Any) -> None:
        """VEX spells a locked update as a load, and a swap that is retried. The CPU reads once."""
        _require(self.is_locked and statement.dataHi is None)
        address, expected, new = map(
            self._handle_vex_expr, (statement.addr, statement.expdLo, statement.dataLo)
        )
        if self.loaded is None:
            self._perform_vex_expr_Load(address, f"Ity_I{new.size()}", statement.endness)
        old = self.tmps[statement.oldLo] = self.loaded
        stored = claripy.If(old == expected, new, old)
        self._perform_vex_stmt_Store(address, stored, statement.endness)

    def _perform_vex_stmt_Exit(self, guard: Term, target: Term, jumpkind: str) -> None:
        if guard.op == "BVV" and not guard.concrete_value:
            return
        _require(jumpkind in PLAIN_JUMPS and not self.is_locked)
        taken = self.path.fork()
        taken.conditions += (guard != 0,)
        self.path.conditions += (guard == 0,)
        self._leave(taken, target)

    def _perform_vex_defaultexit(self, target: Term, jumpkind: str) -> None:
        self._leave(self.path, target)

    def _refuse(self, _: object) -> None:
        raise UndecidedError

    _handle_vex_stmt_Dirty = _handle_vex_stmt_MBE = _handle_vex_stmt_LLSC = _refuse
    _handle_vex_stmt_LoadG = _handle_vex_stmt_StoreG = _refuse
    _handle_vex_stmt_PutI = _handle_vex_expr_GetI = _refuse


def _code_at(program: Program, rip: Term) -> bytes | None:
    if rip.op == "BVV":
        for address, code in program:
            if 0 <= rip.concrete_value - address < len(code):
                return code[rip.concrete_value - address :]
    return None


def run(program: Program) -> Iterator[State]:
    """The state at the end of each path."""
    _require(all(a + len(code) <= b for (a, code), (b, _) in pairwise(sorted(program))))
    engine, (start, first) = Engine(), program[0]
    pending = [(State(claripy.BVV(start, 64)), first)]
    for _ in range(STEP_LIMIT):
        state, code = pending.pop()
        for successor in engine.step(state, *_lift(state.rip.concrete_value, code)):
            following = _code_at(program, successor.rip)
            if following is None or successor.rip.concrete_value == start:
                yield successor
            else:
                pending.append((successor, following))
        if not pending:
            return
    raise UndecidedError


def _shape(state: State) -> list[tuple[bool, bool, int]]:
    return [(access.is_write, access.is_locked, access.value.size()) for access in state.accesses]


def _differences(one: State, other: State) -> list[Term]:
    """Conditions under any of which the two final states differ."""
    if _shape(one) != _shape(other):
        return [claripy.true()]
    pairs = [(one.rip, other.rip)]
    pairs += [(one.registers[name], other.registers[name]) for name in INPUTS]
    pairs += [(one.flags[flag], other.flags[flag]) for flag in FLAG_BITS]
    for mine, theirs in zip(one.accesses, other.accesses, strict=True):
        pairs += [(mine.address, theirs.address), (mine.value, theirs.value)]
    if written := sorted(one.slots.keys() | other.slots.keys()):
        top = _distance(one.registers["rsp"])
        pairs += [(one.slot(at), other.slot(at)) for at in written if top is None or at >= top]
    return [mine != theirs for mine, theirs in pairs if mine is not theirs]


def _is_impossible(conditions: list[Term]) -> bool:
    terms = [claripy.backends.z3.convert(condition) for condition in conditions]
    # A fresh context, so that the work counted against rlimit is independent of earlier proofs.
    context = z3.Context()
    solver = z3.SolverFor("QF_BV", ctx=context)
    solver.set(rlimit=SOLVER_LIMIT, ctrl_c=False)
    solver.add(*(term.translate(context) for term in terms))
    return bool(solver.check() == z3.unsat)


def prove(before: Program, after: Program) -> bool:
    try:
        originals = list(run(before))
        # Surrounding code may point into the original's slots, though not the replacement's.
        _require(not any(state.may_alias_slots and state.slots for state in originals))
        cases = [
            claripy.And(*one.conditions, *other.conditions, claripy.Or(*differences))
            for one, other in product(originals, run(after))
            if (differences := _differences(one, other))
        ]
        return not cases or _is_impossible([claripy.Or(*cases)])
    except Exception:  # noqa: BLE001  angr has no one class for what it cannot do
        return False
