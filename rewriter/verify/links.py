"""Do what the monitor will do to a copy module, with symbols in place of addresses."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

from kofferdam.rewriter.verify.listing import Address, Listing
from kofferdam.rewriter.verify.program import JUMP_LABELS, KEY, Program, plus

SECTION, TEXT = ".kofferdam.copy", ".kprobes.text"
HEADER = struct.Struct("<100x4I4x")
ANCHOR, PAIR = struct.Struct("<IIiI"), struct.Struct("<II")
CODE, RELATIVE, SIGNED, WORD, LABEL_KEY, IMPORT, EXIT, FILTER = range(8)
LINK_BITS, FORMS = 2, 2
IN_INIT = BY_BREAKPOINT = 1 << 31
JUMP_SIZE = 5
# In the copy's listing, these start the name of a section of the original, and that of an exit.
ORIGINAL, THROUGH_EXIT = "original ", "exit "
FILTER_NAME = "the filter"


class Redirect(NamedTuple):
    target: Address
    size: int


def as_in_copy(original: Listing, address: Address) -> Address:
    is_section = original.has_section(address.base)
    return Address(ORIGINAL + address.base, address.offset) if is_section else address


def _anchor(
    original: Program, row: tuple[int, ...], pool: bytes, exits: Mapping[int, str]
) -> Address:
    kind, place, addend, name_at = row
    name = pool[name_at : pool.index(0, name_at)].decode("latin-1")
    if kind in (IMPORT, FILTER):
        return Address(name if kind == IMPORT else FILTER_NAME, addend)
    if kind == EXIT:
        return Address(THROUGH_EXIT + (name if exits.get(place) == name else "of another"), addend)
    listing = original.listing
    address = listing.in_region(place & ~IN_INIT, init=bool(place & IN_INIT))
    if kind == LABEL_KEY:
        base, offset = original.rows[address][JUMP_LABELS].fields[KEY]
        address = Address(base, offset & ~3)
    elif kind != CODE:
        is_relative, address = listing.fields(address.base)[address.offset]
        if is_relative != (kind == RELATIVE):
            raise ValueError("an anchor misreads its field")
    return as_in_copy(listing, plus(address, addend))


def bind(original: Program, copy: Listing, exits: Mapping[int, str]) -> dict[Address, Redirect]:
    """Fill in the copy's links for the vendor's module. Returns where each redirect leads."""
    data = copy.data(SECTION)
    anchor_count, link_count, redirect_count, origin_count = HEADER.unpack_from(data)
    links_at = HEADER.size + FORMS * ANCHOR.size * anchor_count
    redirects_at = links_at + PAIR.size * link_count
    origins_at = redirects_at + PAIR.size * redirect_count
    pool = data[origins_at + PAIR.size * origin_count :]
    rows = list(ANCHOR.iter_unpack(data[HEADER.size : links_at]))[::FORMS]
    anchors = [_anchor(original, row, pool, exits) for row in rows]
    fields = []
    for offset, number in PAIR.iter_unpack(data[links_at:redirects_at]):
        kind = number % (1 << LINK_BITS)
        fields.append((offset, 8 if kind == 2 else 4, kind == 0, anchors[number >> LINK_BITS]))
    copy.add_fields(TEXT, fields)
    place = original.listing.in_region
    return {
        place(at & ~IN_INIT, init=bool(at & IN_INIT)): Redirect(
            Address(TEXT, offset & ~BY_BREAKPOINT), 1 if offset & BY_BREAKPOINT else JUMP_SIZE
        )
        for offset, at in PAIR.iter_unpack(data[redirects_at:origins_at])
    }
