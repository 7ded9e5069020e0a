"""The part of a policy's table that is about views; the monitor's views.h has the layouts."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Collection, Iterable

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.vmlinux.kernel_text import KernelText
from kofferdam.sgt.rules import MAX_PATH, SYSTEM_CALLS
from kofferdam.sgt.views.classify import Program, Trait, Views
from kofferdam.support.errors import UnsupportedError

PROGRAM = struct.Struct(f"<56s{MAX_PATH}sQ10I{SYSTEM_CALLS}H")
NODE = struct.Struct("<6I")
SYSTEM_CALL = struct.Struct("<32sII")
NAME = struct.Struct("<56s")
# The most that they may add to a policy's table.
MOST_BYTES = 64 << 20

# Adds a sorted list of numbers to the table, and gives its rows.
Lister = Callable[[frozenset[int]], tuple[int, int]]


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


def _names(names: Collection[str], rows: list[bytes]) -> tuple[int, int]:
    rows += (NAME.pack(name.encode("latin-1", "replace")[: NAME.size - 1]) for name in names)
    return len(rows) - len(names), len(names)


def view_arrays(views: Views | None, listed: Lister) -> list[list[bytes]]:
    if views is None:
        return [[], [], [], [], []]
    if len(set(map(_tag, views.programs))) < len(views.programs):
        raise UnsupportedError("the names of two programs have one checksum; change either")
    layout = views.layout
    bitmaps: dict[frozenset[int], int] = {frozenset(): 0}
    modules: list[bytes] = []

    def encode(program: Program) -> bytes:
        rules = program.rules
        reached = (program.reached.get(call, frozenset()) for call in range(SYSTEM_CALLS))
        return PROGRAM.pack(
            rules.name.encode(),
            rules.cgroup.encode(errors="replace"),
            _path_hash(rules.executable),
            *(_tag(program), rules.user, rules.on_violation, bool(program.reached)),
            *_names(program.modules, modules),
            *listed(program.callable),
            *listed(program.via_modules),
            *(bitmaps.setdefault(functions, len(bitmaps)) for functions in reached),
        )

    programs = list(map(encode, views.programs))
    rows = zip(layout.sites, layout.traits, *layout.edges, strict=True)
    nodes = [
        NODE.pack(
            site, traits + Trait.UNCHECKED * (n in views.unchecked), *listed(out), *listed(labels)
        )
        for n, (site, traits, out, labels) in enumerate(rows)
    ]
    names = layout.call_names
    calls = [
        SYSTEM_CALL.pack(
            names.get(call, str(call)).encode("latin-1", "replace")[:31],
            *listed(layout.possible.own.get(call, frozenset())),
        )
        for call in range(SYSTEM_CALLS)
    ]
    return [programs, [_bitmap(each, len(nodes)) for each in bitmaps], nodes, calls, modules]
