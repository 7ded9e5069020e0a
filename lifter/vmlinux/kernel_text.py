"""What must be known about vmlinux's text before an instruction of it is moved.

Places are offsets from `_stext`, in a section numbered TEXT.
"""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter

from iced_x86 import Decoder, Instruction, OpKind

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import Insn, Reference, Role
from kofferdam.lifter.flow.graph import Alternative
from kofferdam.lifter.module import Import, Place, Target
from kofferdam.lifter.orc import STATE

TEXT = 0
PER_CPU = "gdt_page"
DISTANCE, DISTANCES = struct.Struct("<i"), struct.Struct("<ii")
# The low bits that a virtual and a physical address in the image share.
IMAGE_MASK = 0x7FFFFFFF
WIDE_IMMEDIATES = frozenset({OpKind.IMMEDIATE32, OpKind.IMMEDIATE32TO64, OpKind.IMMEDIATE64})
# Tables of instructions that the kernel patches or looks at: their bounds, and the module's
# section of the same layout.
JUMP_LABELS = ("__start___jump_table", "__stop___jump_table", tables.JUMP_LABELS)
RELATIVE_SITES = (
    JUMP_LABELS,
    ("__start_static_call_sites", "__stop_static_call_sites", tables.STATIC_CALL_SITES),
    ("__retpoline_sites", "__retpoline_sites_end", tables.RETPOLINE_SITES),
)
ABSOLUTE_SITES = (
    ("__start_mcount_loc", "__stop_mcount_loc", tables.FTRACE_SITES),
    ("__parainstructions", "__parainstructions_end", ".parainstructions"),
)
TARGET = attrgetter("memory_displacement")
RUNTIME_CONSTANTS = ("runtime_ptr_", "runtime_shift_", "runtime_mask_")


class KernelText:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.base = kernel.text.start
        self.code = kernel.read(self.base, len(kernel.text))
        self._image = range(self.base & IMAGE_MASK, (kernel.address("_end") & IMAGE_MASK) + 1)

    def _rows(self, start: str, stop: str, table: str) -> Iterator[tuple[int, bytes]]:
        # A kernel that has no use for a table can have its bounds, and not its type.
        if self.kernel.addresses(start) and (span := self.kernel.between(start, stop)):
            size = tables.entry_size(self.kernel, table)
            data = self.kernel.read(span.start, len(span))
            yield from ((span.start + at, data[at : at + size]) for at in range(0, len(span), size))

    def _named(self, address: int, row: bytes, at: int = 0) -> int:
        distance: int = DISTANCE.unpack_from(row, at)[0]
        return address + at + distance - self.base

    @cached_property
    def patched(self) -> frozenset[int]:
        """A byte of each instruction that the kernel patches, except lock prefixes and returns."""
        found = {self._named(*row) for bounds in RELATIVE_SITES for row in self._rows(*bounds)}
        for bounds in ABSOLUTE_SITES:
            rows = self._rows(*bounds)
            found.update(int.from_bytes(row[:8], "little") - self.base for _, row in rows)
        for section in self.kernel.vmlinux.sections:
            if section.name.startswith(RUNTIME_CONSTANTS):
                fields = range(0, section.size, DISTANCE.size)
                found.update(self._named(section.address, section.data, at) for at in fields)
        trampolines = self.kernel.between("__static_call_text_start", "__static_call_text_end")
        return frozenset({*found, *(address - self.base for address in trampolines)})

    @cached_property
    def locks(self) -> frozenset[int]:
        """Lock prefixes, which the kernel takes out while it has only one CPU."""
        rows = self._rows("__smp_locks", "__smp_locks_end", ".smp_locks")
        return frozenset(self._named(*row) for row in rows)

    @cached_property
    def counted_calls(self) -> frozenset[int]:
        rows = self._rows("__call_sites", "__call_sites_end", tables.CALL_SITES)
        return frozenset(self._named(*row) for row in rows)

    @cached_property
    def exceptions(self) -> dict[Place, tables.Entry]:
        found = {}
        # Some kernels name a function to handle the fault, where others have a number.
        handler = self.kernel.btf.field("exception_table_entry", "handler")
        offsets = (0, 4, handler.offset) if handler else (0, 4)
        for address, row in self._rows(
            "__start___ex_table", "__stop___ex_table", tables.EXCEPTIONS
        ):
            places = [Place(TEXT, self._named(address, row, at)) for at in offsets]
            found[places[0]] = tables.Entry(row, dict(zip(offsets, places, strict=True)))
        return found

    @cached_property
    def entries(self) -> frozenset[int]:
        """Where a symbol, a branch, a fix-up or a pointer in data leads."""
        found = {symbol.address for symbol in self.kernel.symbols}
        for section in self.kernel.vmlinux.sections:
            if section.is_code:
                # iced keeps a branch's target and a rip-relative address in the same field.
                found.update(map(TARGET, Decoder(64, section.data, ip=section.address)))
            elif section.name in (".rodata", ".data"):
                found.update(memoryview(section.data[: section.size & -8]).cast("Q"))
        offsets = {address - self.base for address in found if address in self.kernel.text}
        offsets.update(self._named(*row, 4) for row in self._rows(*JUMP_LABELS))
        fixups = (entry.fields[4] for entry in self.exceptions.values())
        return frozenset({*offsets, *(f.offset for f in fixups if isinstance(f, Place))})

    @cached_property
    def returns(self) -> frozenset[int]:
        """Jumps to the return thunk, which are some form of return once the kernel has booted."""
        rows = self._rows("__return_sites", "__return_sites_end", tables.RETURN_SITES)
        return frozenset(self._named(*row) for row in rows)

    @cached_property
    def labels(self) -> dict[int, int]:
        """The address of each jump label, with that of its target."""
        rows = self._rows(*JUMP_LABELS)
        return {self.base + self._named(*r): self.base + self._named(*r, 4) for r in rows}

    def alternatives(self) -> list[Alternative[int]]:
        """Each alternative, with addresses in place of offsets."""
        size_at, replacement_size_at = tables.alternative_size_fields(self.kernel)
        found = []
        for at, row in self._rows(
            "__alt_instructions", "__alt_instructions_end", tables.ALTERNATIVES
        ):
            to_start, to_first = DISTANCES.unpack_from(row)
            start, first = at + to_start, at + tables.DESTINATION + to_first
            found.append(
                Alternative(start, start + row[size_at], first, first + row[replacement_size_at])
            )
        return found

    @cached_property
    def settled_labels(self) -> dict[int, int]:
        """The jump labels whose key cannot change after boot, with their targets."""
        frozen = self.kernel.between("__start_ro_after_init", "__end_ro_after_init")
        return {
            self._named(address, row): self._named(address, row, 4)
            for address, row in self._rows(*JUMP_LABELS)
            if address + 8 + int.from_bytes(row[8:], "little", signed=True) in frozen
        }

    def pointers_in(self, op: Instruction) -> list[int]:
        """The offsets that an instruction's constants name, if they are taken as addresses."""
        values = (op.immediate(i) for i in range(op.op_count) if op.op_kind(i) in WIDE_IMMEDIATES)
        return [(value - self.base) & IMAGE_MASK for value in values]

    def state_at(self, place: Place) -> bytes:
        """The ORC entry that applies at a place."""
        file = self.kernel.vmlinux
        section = file.sections[file.index(tables.ORC_ADDRESSES) or 0]
        row = bisect_right(
            range(0, section.size, DISTANCE.size),
            place.offset,
            key=lambda at: self._named(section.address, section.data, at),
        )
        return file.data(tables.ORC_STATES)[(row - 1) * STATE.size : row * STATE.size]

    def holds_address(self, op: Instruction) -> bool:
        """Might KASLR change an instruction? A constant that looks like an address counts too."""
        values = [self.base + offset for offset in self.pointers_in(op)]
        if x86.has_memory_operand(op) and not op.is_ip_rel_memory_operand:
            values.append(op.memory_displacement)
        return any(value & IMAGE_MASK in self._image for value in values)

    def _target(self, op: Instruction) -> Target:
        """What an instruction refers to. The return thunk and per-CPU data become imports."""
        if op.ip in self.returns:
            return Import(x86.RETURN_THUNK)
        address = (self.base + op.memory_displacement) % (1 << 64)
        if address < self.base:
            return Import(PER_CPU, address - self.kernel.address(PER_CPU))
        return Place(TEXT, address - self.base)

    def decode(self, code: bytes, start: int) -> Iterator[Insn]:
        decoder = Decoder(64, code, ip=start)
        for op in decoder:
            references: tuple[Reference, ...] = ()
            if (branches := x86.is_direct_branch(op)) or op.is_ip_rel_memory_operand:
                layout = decoder.get_constant_offsets(op)
                role, at, size = (
                    (Role.BRANCH, layout.immediate_offset, layout.immediate_size)
                    if branches
                    else (Role.MEMORY, layout.displacement_offset, layout.displacement_size)
                )
                references = (Reference(role, op.ip + at, size, self._target(op)),)
            yield Insn(Place(TEXT, op.ip), op, references)
