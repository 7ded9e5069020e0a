"""The inline part of a software check: code that finds a store's slot in the filter.

The filter has a byte for each page, by bits 12 to 31 of its address. The byte also speaks for the
page before. So one test of the highest byte that is written covers the page's worth below it.
"""

from __future__ import annotations

from typing import NamedTuple

from iced_x86 import Register

from kofferdam.kallsyms import elf
from kofferdam.lifter.code import Insn, Role
from kofferdam.lifter.flow import stores
from kofferdam.lifter.flow.stores import Kind, Store
from kofferdam.lifter.module import Import, Target
from kofferdam.lifter.x86 import GENERAL_REGISTERS
from kofferdam.rewriter import abi
from kofferdam.rewriter.emit.pieces import REL32, Field, Piece

PAGE_SIZE = 4096
SCRATCH = Register.R11
FILTER = Import("kofferdam_filter")
# The addresses that a module's indirect calls have been allowed to lead to, hashed.
TARGETS = Import("kofferdam_targets")
PER_CPU_BASE = Import("this_cpu_off")
SIGNED_32 = range(-(1 << 31) + PAGE_SIZE, (1 << 31) - PAGE_SIZE)
WORD = 8


class Probe(NamedTuple):
    """The address `displacement(base, index, scale)` of the highest byte that is written."""

    base: int = Register.NONE
    index_register: int = Register.NONE
    scale: int = 1
    displacement: int = 0
    # What the displacement counts from, if a relocation fills it in.
    symbol: Target | None = None
    is_per_cpu: bool = False
    # The index is a count of elements, and the probe holds only while they fit in a page.
    is_range: bool = False
    # A register with the number of a bit, which moves the address on by an eighth of that.
    bit: int = Register.NONE

    @property
    def registers(self) -> frozenset[int]:
        return frozenset({self.base, self.index_register, self.bit} - {Register.NONE})

    @property
    def is_plain(self) -> bool:
        """Is it a register plus a constant? One test can serve several such stores."""
        return self == Probe(self.base, displacement=self.displacement) and bool(self.base)


def probes_for(probe: Probe) -> tuple[Probe, ...]:
    """The tests of one write. A range has two, as a byte may not speak for the page before."""
    return (Probe(probe.base), probe) if probe.is_range else (probe,)


def range_probe(start: int, count: int, size: int) -> Probe:
    return Probe(start, count, size, -1, is_range=True)


def is_proved(insn: Insn, store: Store) -> bool:
    """Does it write its own stack frame, a variable of its module, or a per-CPU one by name?"""
    memory = insn.reference(Role.MEMORY)
    is_named = store.kind in stores.BOUNDED and not (store.base or store.index)
    if store.segment:
        return is_named and store.segment == Register.GS
    return store.is_on_stack or bool(is_named and memory and not isinstance(memory.target, Import))


def probe_of(insn: Insn, store: Store) -> Probe | None:
    """None if the store is of a kind that only the monitor can locate."""
    memory = insn.reference(Role.MEMORY)
    registers = {store.base, store.index} - {Register.NONE}
    if store.segment == Register.FS or not all(r in GENERAL_REGISTERS for r in registers):
        return None
    if store.size is None or store.size > PAGE_SIZE:
        return None
    # Such as movdir64b, whose memory operand is its source.
    if store.kind in (Kind.PLAIN, Kind.MASKED) and not store.is_explicit:
        return None
    if store.kind is Kind.REPEATED:
        return range_probe(Register.RDI, Register.RCX, store.size)
    displacement = (0 if memory else store.displacement) + store.size - 1
    symbol, is_per_cpu = memory.target if memory else None, store.segment == Register.GS
    probe = Probe(store.base, store.index, store.scale, displacement, symbol, is_per_cpu)
    if displacement not in SIGNED_32 or (memory and memory.size != REL32):
        return None
    if store.kind is Kind.BIT_STRING and store.size == WORD and not store.index:
        return probe._replace(bit=insn.op.op1_register) if store.base != SCRATCH else None
    return probe if store.kind in stores.BOUNDED else None


def number_of(register: int) -> int:
    return register - Register.RAX


def _lea(probe: Probe, pushed: int) -> Piece:
    """`lea ADDRESS, %r11d`"""
    base, index, scale, displacement, symbol, *_ = probe
    displacement += pushed * (base == Register.RSP)
    is_wide = bool(symbol) or not base or displacement not in range(-128, 128)
    mode = 0 if not base else 2 if is_wide else 1
    # The numbers that mean "none" in a SIB byte.
    b, x = number_of(base) if base else 5, number_of(index) if index else 4
    code = bytes([0x44 | x >> 3 << 1 | b >> 3, 0x8D])
    if index or not base or b & 7 == 4:
        code += bytes([mode << 6 | 0x1C, (scale.bit_length() - 1) << 6 | (x & 7) << 3 | b & 7])
    else:
        code += bytes([mode << 6 | 0x18 | b & 7])
    if symbol:
        return Piece(code + bytes(REL32), (Field(len(code), elf.R_32S, symbol, displacement),))
    return Piece(code + displacement.to_bytes(REL32 if is_wide else 1, "little", signed=True))


def count_test(probe: Probe) -> Piece:
    """`cmp $MOST, %COUNT`, which leaves "above" if a range is longer than a page."""
    number, most = number_of(probe.index_register), PAGE_SIZE // probe.scale
    return Piece(bytes([0x48 | number >> 3, 0x81, 0xF8 | number & 7]) + most.to_bytes(4, "little"))


def filter_test(probe: Probe, mask: int, pushed: int) -> list[Piece]:
    """Code that leaves "not equal" if the page may be closed to the compartment with this mask."""
    pieces = []
    if probe.bit:
        number = number_of(probe.bit)
        # mov %BIT, %r11; sar $3, %r11
        move = bytes([0x49 | number >> 3 << 2, 0x89, 0xC3 | (number & 7) << 3])
        pieces += [Piece(move), Piece(b"\x49\xc1\xfb\x03")]
        probe = probe._replace(index_register=SCRATCH)
    pieces.append(_lea(probe, pushed))
    if probe.is_per_cpu:
        # add %gs:this_cpu_off(%rip), %r11d
        field = Field(4, elf.R_PC32, PER_CPU_BASE, -REL32)
        pieces.append(Piece(b"\x65\x44\x03\x1d" + bytes(REL32), (field,)))
    # shr $12, %r11d; testb $MASK, FILTER(%r11)
    test = Piece(b"\x41\xf6\x83" + bytes(REL32) + bytes([mask]), (Field(3, elf.R_32S, FILTER),))
    return [*pieces, Piece(b"\x41\xc1\xeb\x0c"), test]


def target_test(register: int) -> list[Piece]:
    """Code that leaves "equal" if the monitor has allowed a call of the register's address."""
    number = number_of(register)
    high, low = number >> 3, number & 7
    # imul $FACTOR, %REGISTERd, %r11d; shr $SHIFT, %r11d; cmp %REGISTER, TARGETS(, %r11, 8)
    factor = abi.TARGET_HASH_FACTOR.to_bytes(REL32, "little")
    compare = bytes([0x4A | high << 2, 0x39, 4 | low << 3, 0xDD])
    return [
        Piece(bytes([0x44 | high, 0x69, 0xD8 | low]) + factor),
        Piece(b"\x41\xc1\xeb" + bytes([32 - abi.TARGET_BITS])),
        Piece(compare + bytes(REL32), (Field(len(compare), elf.R_32S, TARGETS),)),
    ]
