"""The tables that describe changed code: the patches to vmlinux, and a rewritten module."""

from __future__ import annotations

from kofferdam.rewriter.abi import DIGEST_SIZE, PATCH_SIZE
from kofferdam.rewriter.layouts.layout import U8, U32, U64, Layout

PLANNED = Layout(
    "kd_planned",
    # Offsets from _stext and from kd_moved.
    site=U32,
    stub=U32,
    # A bit for each old byte that differs between boots.
    loose=U32,
    size=U8,
    when=U8,
    # The offset in `new` of the distance to the stub, or 0.
    field=U8,
    reserved=U8,
    old=U8 * PATCH_SIZE,
    new=U8 * PATCH_SIZE,
)
# Why an instruction of vmlinux is left without a guard.
EXCUSE = Layout("kd_excuse", site=U32, reason=U32)

SPAN = Layout("kd_span", start=U64, size=U64)
# The rewriter adds this to a module, and the loader relocates its addresses. The spans are
# variables, by kind: others' that the module writes by name; and at the strict level, all that it
# imports, and its private ones.
SPAN_KINDS = ("GRANTED", "IMPORTED", "PRIVATE")
DESCRIPTOR = Layout(
    "kd_descriptor",
    digest=U8 * DIGEST_SIZE,
    gates=U64,
    moved=SPAN,
    counts=U64 * len(SPAN_KINDS),
    spans=SPAN * 0,
)
