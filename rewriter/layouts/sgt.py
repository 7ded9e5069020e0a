"""The switch gate table. A pool of names and fingerprints follows its arrays."""

from __future__ import annotations

from enum import IntEnum

from kofferdam.lifter.modules.escapes import DATA_SECTIONS
from kofferdam.rewriter.abi import DIGEST_SIZE
from kofferdam.rewriter.layouts.common import BUILD_ID, NAME, ROWS, Arrays
from kofferdam.rewriter.layouts.layout import BOOL, U8, U16, U32, Layout

MAGIC = int.from_bytes(b"KSGT", "little")
# A `place` is an offset in a module's text, or with this bit set, in its init text.
IN_INIT = 1 << 31
NO_SITE, NO_PLACE = 0xFFFF, 0xFFFFFFFF
# Each byte of a fingerprint is a Step, above a count of this many bits.
COUNT_BITS = 5


class Step(IntEnum):
    # Bytes that count towards the function's checksum.
    FIXED = 0
    # Bytes that the loader or the kernel may change.
    LOOSE = 1
    # A distance, which counts as its target's offset from _stext.
    ANCHORED = 2
    # The end of a function, before its checksum. With a count, the end of the fingerprint.
    CHECK = 3
    # The distance of a call inside the module.
    CALLED = 4
    # Nops in front of a function, or its call thunk.
    PADDING = 5


COMPARTMENT = Layout(
    "kd_sgt_compartment",
    name=NAME,
    # The keys differ only at the strict level, where the core may not write memory with `key`.
    # Each key after `open_key`, up to `last_key`, is a sharing group's.
    key=U32,
    open_key=U32,
    last_key=U32,
    rights=U32,
    # The PKRS bits that other compartments' sharing groups take out of `rights`.
    opened=U32,
    strict_index=U32,
    # Its modules run their checked copies even where there are keys, with their callers' rights.
    uses_software=U32,
)
# A module's code as it is when rewritten, or when attached. The fingerprints are in the pool.
FORM = Layout("kd_sgt_form", gates=ROWS, gates_size=U32, fingerprint=U32, init_fingerprint=U32)
# Static data that no other module has a pointer to. The core's counts from _stext, and a module's
# from its section.
CLOSED = Layout("kd_sgt_closed", offset=U32, size=U32)
# A module's data section. The monitor finds it by the name of a variable at this offset in it.
DATA = Layout("kd_sgt_data", anchor=U32, anchor_offset=U32, closed=ROWS)
MODULE = Layout(
    "kd_sgt_module",
    name=NAME,
    digest=U8 * DIGEST_SIZE,
    build_id=BUILD_ID,
    compartment=U32,
    rewritten=FORM,
    attached=FORM,
    exits=ROWS,
    entries=ROWS,
    calls=ROWS,
    named_grants=ROWS,
    routines=ROWS,
    data=DATA * len(DATA_SECTIONS),
    ungated_calls=U32,
    # Built-in code is only ever attached. Its places and its grants count from _stext.
    is_built_in=U16,
    uses_inodes=BOOL,
    # The module's imports give it pointers to page-table entries.
    sets_entries=BOOL,
)
# The module's gate code is of this kind from `offset` to the next row's. An exit is numbered
# within the SGT, and an entry within its module.
GATE = Layout("kd_sgt_gate", offset=U32, kind=U32, exit_or_entry=U32)
# Bytes of vmlinux, from _stext, that every compartment may write.
GRANT = Layout("kd_sgt_grant", offset=U32, size=U32)
EXIT = Layout(
    "kd_sgt_exit",
    # Here and below, a name is an offset in the pool.
    name=U32,
    is_indirect=U16,
    # The callee's key.
    key=U16,
    # Where an attached module's gates hold distances to the callee, or 0.
    fields=U32 * 2,
    module=U16,
    # From here to `nodes`, the members are for an allocator: see Allocator in allocators.py.
    # `allocator` numbers it among the exits that have a `way`.
    allocator=U16,
    has_slots=BOOL,
    size_is_narrow=BOOL,
    way=U8,
    size=U8,
    flags=U8,
    subject=U8,
    node=U8,
    nodes=U8,
    # At the strict level, a bit for each pointer argument to vet.
    pointers=U8,
    # The lifter has proved that no pointer to what the callee allocates leaves the compartment.
    never_escapes=BOOL,
    # At the strict level, where the gate has the core's rights. For built-in code, the callee.
    departed_or_callee=U32,
)
# Entries are sorted by place. `site` is the ftrace site's offset in the function.
ENTRY = Layout("kd_sgt_entry", name=U32, place=U32, site=U16, slots=U16)
# An instruction of the stock module, which attaching sends to a gate. An optional one is there
# only if the loader has chosen its alternative.
CALL = Layout(
    "kd_sgt_call", place=U32, gate=U32, exit=U32, opcode_size=U8, optional=U8, opcode=U8 * 2
)
# Bytes of an exported variable that an attached module may write.
NAMED_GRANT = Layout("kd_sgt_named_grant", name=U32, offset=U32, size=U32)
# A strict module's functions, sorted by place. What one allocates gets its tag and its key, unless
# the key is the private one and the policy shares it. Its stubs begin at `moved` in the moved code.
ROUTINE = Layout("kd_sgt_routine", name=U32, place=U32, size=U32, tag=U16, key=U16, moved=U32)

ARRAYS: Arrays = {
    "compartments": COMPARTMENT,
    "modules": MODULE,
    "gates": GATE,
    "grants": GRANT,
    "exits": EXIT,
    "entries": ENTRY,
    "calls": CALL,
    "named_grants": NAMED_GRANT,
    "routines": ROUTINE,
    "core_closed": CLOSED,
    "closed": CLOSED,
}
