"""Decode a module's code, and refuse whatever cannot be accounted for."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from iced_x86 import Decoder, Instruction, Mnemonic, OpKind

from kofferdam.kallsyms import elf
from kofferdam.lifter import tables, x86
from kofferdam.lifter.module import Import, Module, Place, Target
from kofferdam.support.errors import UnsupportedError

PREFIX_SYMBOLS = ("__pfx_", "__cfi_")
FUNCTIONLESS = (tables.REPLACEMENTS, tables.BOOT_TESTS, tables.STATIC_CALL_TRAMPOLINES)
# This builds a named tuple in half the time that its class takes. A module can need millions.
_new = tuple.__new__


class Cause(Enum):
    """Why a module is refused. docs/reference/refusals.md has an entry for each."""

    UNDECODABLE = "undecodable-bytes"
    UNOWNED = "code-outside-functions"
    MISALIGNED = "target-inside-instruction"
    RELOCATION = "odd-relocation"
    RAW_INDIRECT = "indirect-branch-without-thunk"
    COMPUTED_JUMP = "computed-jump"
    CODE_ADDRESS = "odd-code-address"
    NO_ORC = "no-unwind-data"
    RESERVED = "reserved-name"
    KCFI = "kcfi"
    DISPUTED = "recovery-disputed"
    LIVEPATCH = "livepatch"
    SEQUENCE = "unremovable-sequence"


class Refusal(UnsupportedError):
    @classmethod
    def of(cls, cause: Cause, detail: str) -> Refusal:
        return cls(f"refused ({cause.value}): {detail}; leave this module out of --isolate")


class Role(Enum):
    BRANCH = "branch"
    MEMORY = "memory"
    IMMEDIATE = "immediate"


class Reference(NamedTuple):
    """An address that an instruction holds in the field at `field`."""

    role: Role
    field: int
    size: int
    target: Target


class Insn(NamedTuple):
    place: Place
    op: Instruction
    references: tuple[Reference, ...]

    def reference(self, role: Role) -> Reference | None:
        for reference in self.references:
            if reference.role is role:
                return reference
        return None

    @property
    def branch_target(self) -> Target | None:
        branch = self.reference(Role.BRANCH)
        return branch.target if branch else None


class Function(NamedTuple):
    name: str
    place: Place
    size: int


def decode_section(module: Module, index: int) -> Iterator[Insn]:
    section = module.elf.sections[index]
    pending = sorted(module.elf.relocations.get(index, ()), reverse=True)
    decoder = Decoder(64, section.data)
    for op in decoder:
        place = _new(Place, (index, op.ip))
        if op.is_invalid:
            raise Refusal.of(Cause.UNDECODABLE, f"no instruction at {section.name}+{op.ip:#x}")
        relocations = {}
        while pending and pending[-1].offset < op.next_ip:
            relocation = pending.pop()
            if relocation.type != elf.R_NONE:
                relocations[relocation.offset] = relocation
        if relocations or op.is_ip_rel_memory_operand or op.op0_kind == OpKind.NEAR_BRANCH64:
            yield _new(Insn, (place, op, _references(module, place, op, decoder, relocations)))
        else:
            yield _new(Insn, (place, op, ()))


def _references(
    module: Module,
    place: Place,
    op: Instruction,
    decoder: Decoder,
    relocations: dict[int, elf.Relocation],
) -> tuple[Reference, ...]:
    layout = decoder.get_constant_offsets(op)
    branch = x86.is_direct_branch(op)
    if branch and not relocations:  # the common case
        target = _new(Place, (place.section, x86.signed(op.near_branch_target)))
        field = op.ip + layout.immediate_offset
        return (_new(Reference, (Role.BRANCH, field, layout.immediate_size, target)),)
    # Each field: its role, place and size, and where it points if it is relative to rip.
    fields = (
        (
            Role.MEMORY,
            layout.displacement_offset,
            layout.displacement_size,
            op.ip_rel_memory_address if op.is_ip_rel_memory_operand else None,
        ),
        (
            Role.BRANCH if branch else Role.IMMEDIATE,
            layout.immediate_offset,
            layout.immediate_size,
            op.near_branch_target if branch else None,
        ),
    )
    found = []
    for role, offset, size, relative in fields:
        if not size:
            continue
        field = op.ip + offset
        relocation = relocations.get(field)
        if relocation is None:
            if relative is not None:
                found.append(
                    Reference(role, field, size, Place(place.section, x86.signed(relative)))
                )
        elif elf.RELOCATION_SIZES.get(relocation.type) == size and (
            relocation.type in elf.PC_RELATIVE
        ) == (relative is not None):
            bias = 0 if relative is None else op.next_ip - field
            found.append(Reference(role, field, size, module.target(relocation, bias)))
            del relocations[field]
    if relocations:
        where = f"{module.section_name(place)}+{min(relocations):#x}"
        raise Refusal.of(Cause.RELOCATION, f"the relocation at {where} fits no operand")
    return tuple(found)


@dataclass(frozen=True)
class Code:
    module: Module
    instructions: tuple[Insn, ...]
    functions: tuple[Function, ...]

    @cached_property
    def _places(self) -> list[Place]:
        return [insn.place for insn in self.instructions]

    @cached_property
    def _starts(self) -> list[Place]:
        return [function.place for function in self.functions]

    @cached_property
    def _ends(self) -> list[Place]:
        return [function.place.plus(function.size) for function in self.functions]

    @cached_property
    def referring(self) -> list[Insn]:
        """The instructions that hold an address."""
        return [insn for insn in self.instructions if insn.references]

    @cached_property
    def named_data(self) -> frozenset[Target]:
        """Every address that an instruction, a pointer in data or a symbol refers to."""
        module = self.module
        found = {r.target for insn in self.referring for r in insn.references}
        found.update(Place(symbol.section, symbol.value) for symbol in module.elf.symbols)
        loaded = (i for i in module.elf.relocations if not module.elf.sections[i].is_code)
        return frozenset(found.union(*(module.references(i).values() for i in loaded)))

    def at(self, place: Place) -> Insn | None:
        """The instruction that starts at a place, if one does."""
        row = bisect_left(self._places, place)
        is_found = row < len(self._places) and self._places[row] == place
        return self.instructions[row] if is_found else None

    def is_boundary(self, place: Place) -> bool:
        return self.at(place) is not None

    def between(self, start: Place, size: int) -> tuple[Insn, ...]:
        first, end = bisect_left(self._places, start), bisect_left(self._places, start.plus(size))
        return self.instructions[first:end]

    def function_at(self, place: Place) -> Function | None:
        at = bisect_right(self._starts, place) - 1
        return self.functions[at] if at >= 0 and place < self._ends[at] else None

    def gaps(self) -> Iterator[tuple[Insn, ...]]:
        """The instructions of each stretch that no function covers."""
        for index, section in enumerate(self.module.elf.sections):
            if section.is_code and section.name not in FUNCTIONLESS:
                own = [f for f in self.functions if f.place.section == index]
                starts = (0, *(f.place.offset + f.size for f in own))
                ends = (*(f.place.offset for f in own), section.size)
                for start, end in zip(starts, ends, strict=True):
                    yield self.between(Place(index, start), end - start)

    def describe(self, place: Place) -> str:
        if function := self.function_at(place):
            return f"{function.name}+{place.offset - function.place.offset:#x}"
        return f"{self.module.section_name(place)}+{place.offset:#x}"

    def refuse(self, cause: Cause, place: Place, what: str) -> Refusal:
        return Refusal.of(cause, f"{self.describe(place)} {what}")


def _functions(module: Module) -> tuple[Function, ...]:
    found: dict[Place, Function] = {}
    for symbol in module.elf.symbols:
        place = Place(symbol.section, symbol.value)
        if (
            symbol.type == elf.STT_FUNC
            and symbol.size
            and module.is_code(place)
            and module.section_name(place) not in FUNCTIONLESS
            and not symbol.name.startswith(PREFIX_SYMBOLS)
        ):
            # Of two names for one function, the first is the one in its source.
            found.setdefault(place, Function(symbol.name, place, symbol.size))
    return tuple(found[place] for place in sorted(found))


def _is_overridden(code: Code, body: list[Insn]) -> bool:
    """Is this what the linker leaves of overridden weak functions: code that nothing leads to?

    Their symbols are gone, but they still begin as compiled functions do.
    """
    module, first, last = code.module, body[0].place, body[-1].place
    opening = next((insn for insn in body if insn.op.mnemonic != Mnemonic.ENDBR64), body[0])
    if opening.branch_target != Import(x86.FENTRY):
        return False
    outside = (insn for insn in code.referring if not first <= insn.place <= last)
    named = [reference.target for insn in outside for reference in insn.references]
    symbols = (s for s in module.elf.symbols if s.name and not s.name.startswith(PREFIX_SYMBOLS))
    named += (Place(s.section, s.value) for s in symbols)
    for index, section in enumerate(module.elf.sections):
        if section.is_loaded and not section.is_code and section.name not in tables.PASSIVE:
            named += module.references(index).values()
    return not any(isinstance(place, Place) and first <= place <= last for place in named)


def decode_bare(module: Module) -> Code:
    """Decode a module, without checking that its function symbols cover its code."""
    sections = [i for i, section in enumerate(module.elf.sections) if section.is_code]
    instructions = tuple(insn for i in sections for insn in decode_section(module, i))
    return Code(module, instructions, _functions(module))


def decode_leniently(module: Module) -> Code:
    """Like decode_bare(), but each section is decoded only as far as it can be."""
    instructions: list[Insn] = []
    for index, section in enumerate(module.elf.sections):
        with suppress(Refusal):
            instructions.extend(decode_section(module, index) if section.is_code else ())
    return Code(module, tuple(instructions), _functions(module))


def decode_module(module: Module) -> Code:
    """Decode a module, and refuse it if some of its code belongs to no function."""
    code = decode_bare(module)
    for function in code.functions:
        if not code.is_boundary(function.place):
            raise code.refuse(Cause.MISALIGNED, function.place, "starts inside an instruction")
    for gap in code.gaps():
        body = [insn for insn in gap if insn.op.mnemonic not in x86.PADDING]
        if body and not _is_overridden(code, body):
            place = body[0].place
            raise code.refuse(Cause.UNOWNED, place, "is code that no function symbol covers")
    return code
