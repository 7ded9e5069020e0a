"""The table in a policy module. Its arrays of numbers are sorted, and so are its denials."""

from __future__ import annotations

from enum import IntEnum

from kofferdam.rewriter.layouts.common import (
    BUILD_ID,
    CALL_NAME,
    IDENTITY,
    NAME,
    ROWS,
    TEXT,
    Arrays,
)
from kofferdam.rewriter.layouts.layout import CHAR, S32, U8, U16, U32, U64, Layout
from kofferdam.sgt.rules import MAX_OFFSETS, MAX_PATH, SYSTEM_CALLS

MAGIC = int.from_bytes(b"KPOL", "little")
FORMAT = 1
ANY_CACHE = 0xFFFF


class TestKind(IntEnum):
    BLOCK, ARGUMENT, RESULT = range(3)


# This lies between the table's header and its counts. The last two members are about modules
# outside: whether sensitive ones are refused, and whether their doubtful accesses are.
PREAMBLE = Layout(
    "kd_policy_preamble",
    gatekeeper=IDENTITY,
    identity=IDENTITY,
    refuses_sensitive=U32,
    outside_refuses_doubtful=U32,
)
# See Test and Reading in rules.py.
TEST = Layout(
    "kd_test",
    forbidden=U64,
    otherwise=U64,
    line=U32,
    ranges=ROWS,
    offsets=S32 * MAX_OFFSETS,
    kind=U8,
    position=U8,
    depth=U8,
    size=U8,
    is_signed=U8,
    big_endian=U8,
    shift=U8,
    bits=U8,
    subject=NAME,
)
RANGE = Layout("kd_range", low=U64, high=U64)
FUNCTION = Layout(
    "kd_function",
    module=NAME,
    build_id=BUILD_ID,
    name=TEXT,
    offset=U32,
    tests=ROWS,
    probed=U8,
    slots=U8,
    copy_position=U8,
    copy_size=U8,
)
# One for each compartment. The rows are of `listed`, where each list is sorted.
COMPARTMENT = Layout(
    "kd_compartment_policy",
    response=U32,
    # A restricted compartment may call only the compartments in `reach`, and through a pointer,
    # the functions in `callable`.
    is_restricted=U32,
    reach=ROWS,
    callable=ROWS,
    # The compartments that may write this one's memory.
    writers=ROWS,
    private_heap=U16,
    refuses_doubtful=U16,
)
DENIAL = Layout("kd_denial", exit=U32, result=S32)
NAMED = Layout("kd_named", name=NAME)
# See Permit in rules.py.
PERMIT = Layout(
    "kd_permit", routines=ROWS, memory=U16, cache=U16, type_size=U32, offset=U32, size=U32
)
# The offsets of a sealed variable and of its writers count from _stext.
SEAL = Layout("kd_seal", offset=U32, size=U32, writers=ROWS, name=NAME)
WRITER = Layout("kd_writer", offset=U32, size=U32)
# A piece of the bundle's rules.json, padded with spaces. The monitor keeps it for kofferdam-ctl.
SUMMARY_ROW = Layout("kd_summary_row", text=CHAR * 64)

# A function of vmlinux, for views: its ftrace site from _stext or 0, and its KD_NODE_* bits. It
# may call a function whose number, or one of whose labels, is among its targets.
NODE = Layout("kd_node", site=U32, traits=U32, targets=ROWS, labels=ROWS)
# `own` is what the system call can reach besides the functions that all can.
SYSTEM_CALL = Layout("kd_system_call", name=CALL_NAME, own=ROWS)
PROGRAM = Layout(
    "kd_program",
    name=NAME,
    cgroup=CHAR * MAX_PATH,
    # A hash of the path, or 0.
    executable=U64,
    # A hash of the name, so that a task's view state outlives a change of policy.
    tag=U32,
    user=U32,
    response=U32,
    has_profile=U32,
    modules=ROWS,
    # Rows of `listed`: what those modules can call, and what more that makes reachable.
    callable=ROWS,
    via_modules=ROWS,
    # For each system call, the number of its bitmap of reached functions. Bitmap 0 is empty.
    bitmaps=U16 * SYSTEM_CALLS,
)

ARRAYS: Arrays = {
    "programs": PROGRAM,
    # A bit for each function of this kernel; see tables/policy.h.
    "bitmaps": "struct kd_bitmap",
    "nodes": NODE,
    "system_calls": SYSTEM_CALL,
    "modules": NAMED,
    "tests": TEST,
    "ranges": RANGE,
    "functions": FUNCTION,
    "compartments": COMPARTMENT,
    "denials": DENIAL,
    "failing": "u32",
    "listed": "u32",
    "trusted": NAMED,
    "permits": PERMIT,
    "caches": NAMED,
    "shared": "u32",
    "unvetted": "u32",
    "seals": SEAL,
    "writers": WRITER,
    "summary": SUMMARY_ROW,
}
