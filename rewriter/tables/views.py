"""Fill in the arrays of a policy's table that are about views."""

from __future__ import annotations

import struct
import zlib
from array import array
from collections.abc import Callable, Iterable

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.vmlinux.kernel_text import KernelText
from kofferdam.rewriter.layouts.common import extend
from kofferdam.rewriter.layouts.policy import NAMED, NODE, PROGRAM, SYSTEM_CALL
from kofferdam.sgt.rules import SYSTEM_CALLS
from kofferdam.sgt.views.classify import Program, Trait, Views
from kofferdam.support.errors import UnsupportedError

# The most that views may add to a policy's table.
MOST_BYTES = 64 << 20

# Adds a sorted list of numbers to the table, and returns its ROWS.
Lister = Callable[[frozenset[int]], bytes]


def encode_returns(kernel: Kernel) -> bytes:
    offsets = sorted(at for at in KernelText(kernel).returns if 0 <= at < len(kernel.text))
    return struct.pack(f"<{len(offsets)}I", *offsets)


def _path_hash(path: str) -> int:
    """FNV-1a."""
    value = 0xCBF29CE484222325
    for byte in path.encode(errors="replace"):
        value = (value ^ byte) * 0x100000001B3 % (1 << 64)
    return value if path else 0


def _tag(program: Program) -> int:
    return zlib.crc32(program.rules.name.encode()) | 2


def _bitmap(numbers: Iterable[int], count: int) -> bytes:
    bits = bytearray((count + 63) // 64 * 8)
    for number in numbers:
        bits[number // 8] |= 1 << number % 8
    return bytes(bits)


def add_views(arrays: dict[str, list[bytes]], views: Views, listed: Lister) -> None:
    if len(set(map(_tag, views.programs))) < len(views.programs):
        raise UnsupportedError("the names of two programs have one checksum; change either")
    layout = views.layout
    bitmaps: dict[frozenset[int], int] = {frozenset(): 0}

    def encode(program: Program) -> bytes:
        rules = program.rules
        reached = (program.reached.get(call, frozenset()) for call in range(SYSTEM_CALLS))
        numbers = array("H", [bitmaps.setdefault(each, len(bitmaps)) for each in reached])
        return PROGRAM.pack(
            name=rules.name,
            cgroup=rules.cgroup.encode(errors="replace"),
            executable=_path_hash(rules.executable),
            tag=_tag(program),
            user=rules.user,
            response=rules.on_violation,
            has_profile=bool(program.reached),
            modules=extend(arrays["modules"], [NAMED.pack(name=name) for name in program.modules]),
            callable=listed(program.callable),
            via_modules=listed(program.via_modules),
            bitmaps=numbers.tobytes(),
        )

    arrays["programs"] += map(encode, views.programs)
    rows = zip(layout.sites, layout.traits, *layout.edges, strict=True)
    arrays["nodes"] += (
        NODE.pack(
            site=site,
            traits=traits + Trait.UNCHECKED * (n in views.unchecked),
            targets=listed(targets),
            labels=listed(labels),
        )
        for n, (site, traits, targets, labels) in enumerate(rows)
    )
    arrays["system_calls"] += (
        SYSTEM_CALL.pack(
            name=layout.call_names.get(call, str(call)),
            own=listed(layout.possible.own.get(call, frozenset())),
        )
        for call in range(SYSTEM_CALLS)
    )
    arrays["bitmaps"] += (_bitmap(each, len(layout.sites)) for each in bitmaps)
