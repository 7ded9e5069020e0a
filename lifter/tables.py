"""The side tables in which a module lists its own code addresses, described once, as data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.module import Module, Place, Target


class SideTable(NamedTuple):
    # Bytes in an entry, or the BTF structure that gives them where kernels differ.
    entry: int | str
    # Offsets in an entry of the fields that name an instruction.
    code_fields: tuple[int, ...] = (0,)


ALTERNATIVES = ".altinstructions"
BUGS = "__bug_table"
CALL_SITES = ".call_sites"
ENDBR_SEALS = ".ibt_endbr_seal"
EXCEPTIONS = "__ex_table"
FTRACE_SITES = "__mcount_loc"
JUMP_LABELS = "__jump_table"
LOCK_PREFIXES = ".smp_locks"
ORC_ADDRESSES = ".orc_unwind_ip"
ORC_STATES = ".orc_unwind"
PARAVIRT_SITES = ".parainstructions"
PATCHABLE_ENTRIES = "__patchable_function_entries"
RETPOLINE_SITES = ".retpoline_sites"
RETURN_SITES = ".return_sites"
STATIC_CALL_SITES = ".static_call_sites"

# In an alternative, a jump label or an exception entry: the offsets of the field that names the
# instruction, and of the one that names its replacement, target or fix-up.
SOURCE, DESTINATION = 0, 4

SIDE_TABLES = {
    ALTERNATIVES: SideTable("alt_instr", (SOURCE, DESTINATION)),
    CALL_SITES: SideTable(4),
    ENDBR_SEALS: SideTable(4),
    EXCEPTIONS: SideTable("exception_table_entry", (SOURCE, DESTINATION)),
    FTRACE_SITES: SideTable(8),
    JUMP_LABELS: SideTable(16, (SOURCE, DESTINATION)),
    ORC_ADDRESSES: SideTable(4),
    PATCHABLE_ENTRIES: SideTable(8),
    RETPOLINE_SITES: SideTable(4),
    RETURN_SITES: SideTable(4),
    STATIC_CALL_SITES: SideTable(8),
    PARAVIRT_SITES: SideTable("paravirt_patch_site"),
    LOCK_PREFIXES: SideTable(4),
    BUGS: SideTable("bug_entry"),
    "_error_injection_whitelist": SideTable("error_injection_entry"),
    "_kprobe_blacklist": SideTable(8),
}

# Tables that never send control to the places that they list.
PASSIVE = frozenset(
    {CALL_SITES, ENDBR_SEALS, FTRACE_SITES, ORC_ADDRESSES, RETURN_SITES, PATCHABLE_ENTRIES}
)

# Code that belongs to no function.
REPLACEMENTS = ".altinstr_replacement"
BOOT_TESTS = ".altinstr_aux"
STATIC_CALL_TRAMPOLINES = ".static_call.text"


class Entry(NamedTuple):
    data: bytes
    fields: dict[int, Target]


def entry_size(kernel: Kernel, table: str) -> int:
    entry = SIDE_TABLES[table].entry
    return entry if isinstance(entry, int) else kernel.field(entry).size


def entries(kernel: Kernel, module: Module, table: str) -> list[Entry]:
    index = module.elf.index(table)
    if index is None:
        return []
    size = entry_size(kernel, table)
    data = module.elf.sections[index].data
    found = [Entry(data[at : at + size], {}) for at in range(0, len(data), size)]
    for offset, target in module.references(index).items():
        found[offset // size].fields[offset % size] = target
    return found


def code_places(kernel: Kernel, module: Module, table: str) -> Iterator[Place]:
    index = module.elf.index(table)
    if index is None:
        return
    fields, size = module.references(index), module.elf.sections[index].size
    if fields and max(fields) >= size:
        raise ValueError(f"a relocation lies outside {table}")
    for start in range(0, size, entry_size(kernel, table)):
        for offset in SIDE_TABLES[table].code_fields:
            if isinstance(place := fields.get(start + offset), Place):
                yield place


def alternative_size_fields(kernel: Kernel) -> tuple[int, int]:
    """The offsets in an alternative of the original's size and of the replacement's."""
    return (
        kernel.field("alt_instr", "instrlen").offset,
        kernel.field("alt_instr", "replacementlen").offset,
    )


def alternatives(kernel: Kernel, module: Module) -> Iterator[tuple[Place, int, Place, int]]:
    """Each alternative's place and size, and those of its replacement."""
    if rows := entries(kernel, module, ALTERNATIVES):
        size_at, replacement_size_at = alternative_size_fields(kernel)
        for data, fields in rows:
            original, replacement = fields[SOURCE], fields[DESTINATION]
            if isinstance(original, Place) and isinstance(replacement, Place):
                yield original, data[size_at], replacement, data[replacement_size_at]
