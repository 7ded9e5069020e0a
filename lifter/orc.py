"""ORC unwind data: how deep the stack is at each instruction."""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables
from kofferdam.lifter.module import Module, Place
from kofferdam.support.errors import UnsupportedError

# struct orc_entry: sp_offset, bp_offset, and the bit fields, of which sp_reg is the lowest.
STATE = struct.Struct("<hhH")
SP_REG_MASK, TYPE_SHIFT = 0xF, 8
RETURN_ADDRESS = 8
# An ordinary C function that every kernel with modules has.
MODEL_FUNCTION = "__module_get"


class Frame(NamedTuple):
    """Where the caller's stack pointer is: `depth` bytes above rsp, or else above rbp."""

    from_rsp: bool
    depth: int


@dataclass(frozen=True)
class OrcFormat:
    """The bit fields of a frame that is found from rsp.

    Their numbering differs between kernels and is not in BTF, so it is copied from the state
    at the first instruction of one of the kernel's own functions.
    """

    call_flags: int
    # The bit fields of a frame that is found from rbp, and in which rbp is saved.
    framed_flags: int

    def encode(self, depth: int | None) -> bytes:
        """An ORC entry. A positive depth counts from rsp, a negative from rbp; None ends code."""
        if depth is None:
            return bytes(STATE.size)
        if depth < 0:
            return STATE.pack(-depth, depth, self.framed_flags)
        return STATE.pack(depth, 0, self.call_flags)

    def decode(self, depth: int, flags: int) -> Frame | None:
        if not flags & SP_REG_MASK:
            return None
        return Frame(flags & SP_REG_MASK == self.call_flags & SP_REG_MASK, depth)


def orc_format(kernel: Kernel) -> OrcFormat:
    addresses = kernel.vmlinux.index(tables.ORC_ADDRESSES)
    if addresses is None:
        raise UnsupportedError("the kernel has no ORC tables; CONFIG_UNWINDER_ORC is needed")
    section = kernel.vmlinux.sections[addresses]
    offsets = memoryview(section.data).cast("i")
    function = kernel.address(MODEL_FUNCTION)
    row = bisect_right(
        range(len(offsets)), function, key=lambda i: section.address + 4 * i + offsets[i]
    )
    states = kernel.vmlinux.data(tables.ORC_STATES)
    depth, _, flags = STATE.unpack_from(states, (row - 1) * STATE.size)
    if depth != RETURN_ADDRESS or kernel.field("orc_entry").size != STATE.size:
        raise UnsupportedError("the kernel's ORC tables are in an unknown format")
    # Functions that align their stack or take their frame's address have such a frame.
    framed = (
        other
        for depth, saved, other in STATE.iter_unpack(states)
        if depth == -saved == 2 * RETURN_ADDRESS and (other ^ flags) & SP_REG_MASK
        if other & SP_REG_MASK and not (other ^ flags) >> TYPE_SHIFT
    )
    if (framed_flags := next(framed, None)) is None:
        raise UnsupportedError("the kernel's ORC tables are in an unknown format")
    return OrcFormat(flags, framed_flags)


class Frames:
    """Looks up the frame at a place."""

    def __init__(self, rows: Iterable[tuple[Place, Frame | None]]) -> None:
        # Where a section's end mark and a real state share a place, the real one counts.
        ordered = sorted(rows, key=lambda row: (row[0], row[1] is not None))
        self._places = [place for place, _ in ordered]
        self._frames = [frame for _, frame in ordered]

    def at(self, place: Place) -> Frame | None:
        row = bisect_right(self._places, place) - 1
        if row < 0 or self._places[row].section != place.section:
            return None
        return self._frames[row]


def module_states(kernel: Kernel, module: Module) -> Callable[[Place], bytes]:
    """A function that gives the ORC entry which applies at a place."""
    data = module.elf.data(tables.ORC_STATES)
    states = (data[at : at + STATE.size] for at in range(0, len(data), STATE.size))
    pairs = zip(tables.code_places(kernel, module, tables.ORC_ADDRESSES), states, strict=True)
    # Where a section's end mark and a real state share a place, the real one counts.
    rows = sorted(pairs, key=lambda row: (row[0], any(row[1])))
    places = [place for place, _ in rows]

    def state_at(place: Place) -> bytes:
        row = bisect_right(places, place) - 1
        is_known = row >= 0 and places[row].section == place.section
        return rows[row][1] if is_known else bytes(STATE.size)

    return state_at


def module_frames(kernel: Kernel, module: Module) -> Frames:
    layout = orc_format(kernel)
    places = tables.code_places(kernel, module, tables.ORC_ADDRESSES)
    states = STATE.iter_unpack(module.elf.data(tables.ORC_STATES))
    return Frames(
        (place, layout.decode(depth, flags))
        for place, (depth, _, flags) in zip(places, states, strict=True)
    )
