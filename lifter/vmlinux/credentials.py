"""Find vmlinux's stores to a `struct cred`, most of which are inlined.

Safety does not depend on the result. A store that is missed faults instead, and the replacement of
a store that is wrongly listed does just what the instruction did.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice

from iced_x86 import Instruction, MemorySizeExt, Mnemonic, OpKind, Register, RegisterExt

from kofferdam.lifter import x86
from kofferdam.lifter.flow.stores import writes_operand
from kofferdam.lifter.vmlinux.core import CoreCode
from kofferdam.lifter.vmlinux.typeflow import TypeFlow

# Each of these functions returns a cred for its caller to fill in.
PREPARERS = ("prepare_creds", "prepare_kernel_cred")
# These take a reference without get_cred().
COUNTERS = ("override_creds", "get_task_cred")
FREE, RELEASE = "put_cred_rcu", "__put_cred"
# The two stores of get_cred() lie at most so many instructions apart.
REACH = 8
STEPS = {Mnemonic.INC: 1, Mnemonic.ADD: 1, Mnemonic.DEC: -1, Mnemonic.SUB: -1}


class Use(Enum):
    GET = auto()
    PUT = auto()
    # get_cred() clears a flag, which is nearly always clear already.
    CLEAR = auto()
    OTHER = auto()


def _stores_at(op: Instruction, offset: int) -> bool:
    return (
        writes_operand(op)
        and op.memory_index == Register.NONE
        and op.memory_base not in (Register.NONE, Register.RIP, Register.RSP)
        and not x86.is_per_cpu(op)
        and x86.displacement(op) == offset
    )


def _has_constant(op: Instruction, value: int) -> bool:
    return op.op_count == 2 and op.op1_kind != OpKind.REGISTER and op.immediate(1) == value


class CredCode:
    def __init__(self, core: CoreCode) -> None:
        self.core, self.kernel = core, core.kernel
        self._usage = self.kernel.field("cred", "usage")
        self._flag = self.kernel.field("cred", "non_rcu")
        self._text = self.kernel.read(self.kernel.text.start, len(self.kernel.text))

    def _holding(self, code: bytes) -> set[int]:
        """The functions in which these bytes occur."""
        places = (
            self.kernel.text.start + m.start() for m in re.finditer(re.escape(code), self._text)
        )
        return {self.kernel.symbol_at(place).address for place in places}

    def callers(self, *names: str) -> set[int]:
        targets = (address for name in names for address in self.kernel.addresses(name))
        branches = (op for target in targets for op in self.core.branches_to(target))
        return {self.kernel.symbol_at(op.ip).address for op in branches}

    def releasers(self) -> set[int]:
        """The functions that hand a dead cred to RCU: __put_cred(), and any that inlines it."""
        return self._holding((self.kernel.address(FREE) % (1 << 32)).to_bytes(4, "little"))

    def _counts(self, op: Instruction) -> bool:
        return (
            op.has_lock_prefix
            and _stores_at(op, self._usage.offset)
            and MemorySizeExt.size(op.memory_size) == self._usage.size
        )

    def _use(self, op: Instruction) -> Use:
        step = STEPS.get(op.mnemonic) if op.op_count == 1 or _has_constant(op, 1) else None
        return Use.OTHER if step is None else Use.GET if step > 0 else Use.PUT

    def _gets(self) -> Iterator[tuple[int, Use]]:
        """The stores of get_cred(). Its clearing of `non_rcu` tells it from other counters."""
        for function in self._holding(self._flag.offset.to_bytes(4, "little") + bytes(4)):
            body = list(self.core.instructions(function))
            for at, op in enumerate(body):
                if not (
                    op.mnemonic == Mnemonic.MOV
                    and _stores_at(op, self._flag.offset)
                    and _has_constant(op, 0)
                    and MemorySizeExt.size(op.memory_size) == self._flag.size
                ):
                    continue
                for other in body[max(at - REACH, 0) : at + REACH]:
                    if self._counts(other) and other.memory_base == op.memory_base:
                        yield from ((op.ip, Use.CLEAR), (other.ip, self._use(other)))

    def counts(self) -> dict[int, Use]:
        found, flow = dict(self._gets()), TypeFlow(self.kernel, self.core.graph)
        counters = (address for name in COUNTERS for address in self.kernel.addresses(name))
        for function in {*self.callers(RELEASE), *self.releasers(), *counters}:
            body = list(self.core.instructions(function))
            states = flow.states(body)
            for op in filter(self._counts, body):
                # fput() also counts at the start of a structure, and frees a cred.
                place = flow.place(op, states[op.ip])
                if place is None or place.type in (0, self.kernel.field("cred").type):
                    found[op.ip] = self._use(op)
        return found

    def _fillings(self, function: int) -> Iterator[int]:
        """One function's stores to a new cred. A callee-saved copy is taken to last throughout."""
        preparers = {address for name in PREPARERS for address in self.kernel.addresses(name)}
        body, kept = list(self.core.instructions(function)), set[int]()
        size, found = self.kernel.field("cred").size, []
        for at, call in enumerate(body):
            held: set[int] = {Register.RAX} if call.near_branch_target in preparers else set()
            for op in islice(body, at + 1, None):
                if not held or x86.is_call(op) or op.is_jmp_short_or_near:
                    break
                found += [op] * (op.memory_base in held)
                copies = op.mnemonic == Mnemonic.MOV and op.op1_register in held
                held -= x86.written_registers(op)
                if copies and RegisterExt.is_gpr64(op.op0_register):
                    held.add(op.op0_register)
                kept |= held & x86.CALLEE_SAVED
        for op in (*found, *(op for op in body if op.memory_base in kept)):
            if 0 <= x86.displacement(op) < size and _stores_at(op, x86.displacement(op)):
                yield op.ip

    def fillings(self) -> set[int]:
        """Stores by which a function fills in a cred that it has just had prepared."""
        return {place for f in self.callers(*PREPARERS) for place in self._fillings(f)}
