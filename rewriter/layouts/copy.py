"""The descriptor of a copy module. Its arrays follow it, in order, and then a pool of names."""

from __future__ import annotations

from enum import IntEnum

from kofferdam.rewriter.abi import DIGEST_SIZE
from kofferdam.rewriter.layouts.common import NAME
from kofferdam.rewriter.layouts.layout import S32, U8, U32, U64, Layout

# The low bits of a link's `anchor` are its LinkKind.
LINK_BITS = 2
# In a redirect's `copy`: there is room only for a breakpoint.
BY_BREAKPOINT = 1 << 31
ANCHOR_STATE_SIZE = 16


class AnchorKind(IntEnum):
    """What an anchor's address is, before its addend. A `place` is as in the SGT."""

    # That of the place itself.
    CODE = 0
    # What the field at the place names: by a distance from itself, by 32 bits or by 64.
    RELATIVE, SIGNED, WORD = 1, 2, 3
    # That of the key of the jump label at the place.
    KEY = 4
    # That of the exported symbol with the anchor's name.
    IMPORT = 5
    # The same, or that of its gate if the monitor must see the calls. The place numbers the exit.
    EXIT = 6
    FILTER = 7


class LinkKind(IntEnum):
    """The field to which a link adds its anchor's address. A relative one counts from itself."""

    RELATIVE, SIGNED, WORD = range(3)


COPY = Layout(
    "kd_copy_descriptor",
    # That of the rewritten module, which ties the copy to a row of the SGT.
    digest=U8 * DIGEST_SIZE,
    module=NAME,
    text=U64,
    # The table of allowed targets of indirect calls, or 0.
    targets=U64,
    # Zeroed room for the monitor: two words for each anchor, and then a redirect's old bytes each.
    state=U64,
    text_size=U32,
    anchors=U32,
    links=U32,
    redirects=U32,
    origins=U32,
    reserved=U32,
)
# Each anchor has two rows: for the attached module, and for the rewritten one.
ANCHOR = Layout("kd_anchor", kind=U32, place=U32, addend=S32, name=U32)
# Links are sorted by their offset in the copy's text.
LINK = Layout("kd_link", offset=U32, anchor=U32)
# An offset in the copy's text, and a place in the original. Redirects are sorted by the place, and
# origins by the offset.
PAIR = Layout("kd_copy_pair", copy=U32, original=U32)
