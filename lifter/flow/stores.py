"""Classify every instruction that writes memory at a virtual address.

Not counted are the frame that an interrupt pushes, shadow stacks, and what the virtualisation
instructions write by physical address.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from iced_x86 import Code, Instruction, MemorySize, MemorySizeExt, Mnemonic, OpKind, Register

from kofferdam.lifter import x86
from kofferdam.lifter.code import Insn, Role
from kofferdam.lifter.module import Target

CACHE_LINE = 64


class Kind(Enum):
    """How the bytes that a store writes relate to its address and its size."""

    # `size` bytes at the address. Vector stores, fxsave and movdir64b are among these.
    PLAIN = auto()
    # Like PLAIN, just below %rsp: push, call and enter. For enter, the size is an upper bound.
    PUSH = auto()
    # Those of the `size` bytes at the address that a mask selects.
    MASKED = auto()
    # One element of `size` bytes: stos, movs or ins.
    STRING = auto()
    # %rcx such elements. The first is at the address, and DF gives the direction.
    REPEATED = auto()
    # An element of `size` bytes for each lane of the index, which is a vector register.
    SCATTER = auto()
    # bts, btr or btc with the bit's number in a register, which can lead far from the address.
    BIT_STRING = auto()
    # The xsave family. The CPU's features decide the size.
    XSAVE = auto()
    # clzero: the aligned `size` bytes that hold the address.
    CACHE_LINE = auto()
    # Neither the address nor the size says what is written: tiles, PadLock, SGX and the like.
    UNKNOWN = auto()


# These write nothing outside the `size` bytes at their address.
BOUNDED = frozenset({Kind.PLAIN, Kind.PUSH, Kind.MASKED, Kind.STRING})


@dataclass(frozen=True)
class Store:
    """Its address is `segment:displacement(base, index, scale)`, before the instruction runs.

    One that is relative to %rip has no base, and the whole address as its displacement. In a
    module's file, a relocation may yet fill the displacement in.
    """

    kind: Kind
    # None where the kind has no fixed size.
    size: int | None = None
    base: int = Register.NONE
    index: int = Register.NONE
    scale: int = 1
    displacement: int = 0
    # Register.GS for per-CPU data, Register.FS, or else Register.NONE.
    segment: int = Register.NONE
    # The address is the instruction's ModRM or absolute memory operand.
    is_explicit: bool = False
    # It is atomic, by a lock prefix or by being an xchg.
    is_locked: bool = False

    @property
    def is_on_stack(self) -> bool:
        """Does it write only at a constant distance from %rsp?"""
        is_plain = not self.index and not self.segment
        return self.kind in BOUNDED and self.base == Register.RSP and is_plain

    def variable(self, insn: Insn) -> Target | None:
        """The address that a module's instruction stores to by name, with no register added."""
        memory = insn.reference(Role.MEMORY)
        is_fixed = self.kind in BOUNDED and not (self.base or self.index or self.segment)
        return memory.target if memory and is_fixed else None


def _mnemonics(*names: str) -> frozenset[int]:
    return frozenset(getattr(Mnemonic, name) for name in names)


_MASKED = _mnemonics(
    *("MASKMOVQ", "MASKMOVDQU", "VMASKMOVDQU"),
    *("VMASKMOVPS", "VMASKMOVPD", "VPMASKMOVD", "VPMASKMOVQ"),
)
_BIT_STRINGS = _mnemonics("BTS", "BTR", "BTC")
# These write through addresses that they find in memory or choose by a leaf number.
_OPAQUE = _mnemonics(
    *("INVALID", "ENCLS", "ENCLU", "ENCLV", "BNDSTX", "MONTMUL", "SENDUIPI"),
    *("LLWPCB", "SLWPCB", "LWPINS", "LWPVAL"),
)
_XSAVE_AREAS = (MemorySize.XSAVE, MemorySize.XSAVE64)


@x86.cached_by_form
def writes_operand(op: Instruction) -> bool:
    """Is it an explicit store? A quick test, for code that cares about no other kind."""
    operands = (i for i in range(op.op_count) if op.op_kind(i) == OpKind.MEMORY)
    return any(x86.info(op).op_access(i) in x86.WRITES for i in operands)


@x86.cached_by_form
def _kind(op: Instruction) -> Kind | None:
    if op.mnemonic in _OPAQUE:
        return Kind.UNKNOWN
    if op.mnemonic == Mnemonic.CLZERO:  # iced lists no access for it
        return Kind.CACHE_LINE
    written = [used for used in x86.info(op).used_memory() if used.access in x86.WRITES]
    if not written:
        return None
    if op.stack_pointer_increment < 0:
        return Kind.PUSH
    if op.is_string_instruction:
        return Kind.REPEATED if op.has_rep_prefix or op.has_repne_prefix else Kind.STRING
    if written[0].memory_size in _XSAVE_AREAS:
        return Kind.XSAVE
    if len(written) > 1 or not MemorySizeExt.size(written[0].memory_size):
        return Kind.UNKNOWN
    if op.is_vsib:
        return Kind.SCATTER
    if op.op_mask or op.mnemonic in _MASKED:
        return Kind.MASKED
    is_far = op.mnemonic in _BIT_STRINGS and op.op1_kind == OpKind.REGISTER
    return Kind.BIT_STRING if is_far else Kind.PLAIN


def only_pushes(op: Instruction) -> bool:
    """Does it write nothing, or only just below %rsp? A quick test, as that is most code."""
    return _kind(op) in (None, Kind.PUSH)


def _segment(register: int) -> int:
    """Only %fs and %gs have a base in 64-bit mode."""
    return register if register in (Register.FS, Register.GS) else Register.NONE


def classify(op: Instruction) -> Store | None:
    """The store that an instruction makes; None if it makes none."""
    kind = _kind(op)
    if kind is None:
        return None
    if kind is Kind.UNKNOWN:
        return Store(kind, is_explicit=writes_operand(op))
    if kind is Kind.PUSH:
        step = op.stack_pointer_increment
        return Store(kind, -step, Register.RSP, displacement=step)
    if kind is Kind.CACHE_LINE:
        base = Register.RAX if op.code == Code.CLZEROQ else Register.EAX
        return Store(kind, CACHE_LINE, base, segment=_segment(op.segment_prefix))
    (used,) = (used for used in x86.info(op).used_memory() if used.access in x86.WRITES)
    size = MemorySizeExt.size(op.memory_size if kind is Kind.REPEATED else used.memory_size)
    return Store(
        kind,
        size or None,
        used.base,
        used.index,
        used.scale,
        used.displacement_i64,
        _segment(used.segment),
        writes_operand(op),
        op.has_lock_prefix or op.mnemonic == Mnemonic.XCHG,
    )
