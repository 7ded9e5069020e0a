"""Jump tables: `jmp *TABLE(,%reg,8)`, with a constant table that leads to the module's code."""

from __future__ import annotations

from typing import NamedTuple

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.btf import POINTER_SIZE
from kofferdam.lifter import x86
from kofferdam.lifter.code import Code, Role
from kofferdam.lifter.module import Place


class Switch(NamedTuple):
    table: Place
    cases: tuple[Place, ...]

    @property
    def fields(self) -> list[Place]:
        return [self.table.plus(POINTER_SIZE * row) for row in range(len(self.cases))]


def switches(code: Code) -> dict[Place, Switch]:
    """Each table, by the place of its jump. It ends with its pointers, or at other named data."""
    module, found = code.module, {}
    for insn in code.referring:
        if not x86.is_table_jump(insn.op):
            continue
        memory = insn.reference(Role.MEMORY)
        table = memory.target if memory else None
        if (
            not isinstance(table, Place)
            or module.elf.sections[table.section].flags != elf.SHF_ALLOC
        ):
            continue
        fields, cases = module.references(table.section), list[Place]()
        while isinstance(case := fields.get(table.offset + POINTER_SIZE * len(cases)), Place):
            if not module.is_code(case) or (
                cases and table.plus(POINTER_SIZE * len(cases)) in code.named_data
            ):
                break
            cases.append(case)
        if cases:
            found[insn.place] = Switch(table, tuple(cases))
    return found
