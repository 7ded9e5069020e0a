"""The tables that the monitor reads, as bytes. The C that reads each has its layout."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Mapping
from itertools import accumulate

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.code import PREFIX_SYMBOLS
from kofferdam.rewriter.gates import Rewritten
from kofferdam.rewriter.kernel_patches import KernelPatches
from kofferdam.rewriter.monitor_abi import DIGEST_SIZE, PATCH_SIZE
from kofferdam.sgt.table import FORMAT, Sgt

MAGIC = int.from_bytes(b"KSGT", "little")
HEADER = struct.Struct("<IIII")
COUNTS = struct.Struct("<IIII")
COMPARTMENT = struct.Struct("<56sII")
MODULE = struct.Struct(f"<56s{DIGEST_SIZE}sIIII")
GATE = struct.Struct("<II")
GRANT = struct.Struct("<II")
PLANNED = struct.Struct(f"<IIIBBBx{PATCH_SIZE}s{PATCH_SIZE}s")
EXCUSE = struct.Struct("<II")

BUCKET_SHIFT = 10
FUNCTION_IS_HELPER = 0x8000


def encode_sgt(kernel: Kernel, sgt: Sgt, rewritten: Mapping[str, Rewritten]) -> bytes:
    modules: list[bytes] = []
    gates: list[bytes] = []
    for module in sgt.modules:
        result = rewritten[module.name]
        placement = (sgt.compartments.index(module.compartment), len(gates), len(result.rows))
        modules.append(
            MODULE.pack(module.name.encode(), result.digest, *placement, result.gates_size)
        )
        gates += [GATE.pack(*row) for row in result.rows]
    compartments = [COMPARTMENT.pack(c.name.encode(), c.key, c.rights) for c in sgt.compartments]
    grants = [
        GRANT.pack(kernel.address(grant.symbol) + grant.offset - kernel.text.start, grant.size)
        for grant in sgt.grants
    ]
    parts = (compartments, modules, gates, grants)
    body = COUNTS.pack(*map(len, parts)) + b"".join(row for part in parts for row in part)
    return HEADER.pack(MAGIC, FORMAT, HEADER.size + len(body), zlib.crc32(body)) + body


def encode_functions(kernel: Kernel, sgt: Sgt) -> tuple[bytes, bytes]:
    """Where vmlinux's functions start: for each bucket of text its first row, and the rows."""
    text = kernel.text
    starts = sorted(
        {a for a, _, name in kernel.symbols if a in text and not name.startswith(PREFIX_SYMBOLS)}
    )
    counts = [0] * ((len(text) >> BUCKET_SHIFT) + 2)
    rows = []
    for address in starts:
        bucket, offset = divmod(address - text.start, 1 << BUCKET_SHIFT)
        counts[bucket + 1] += 1
        rows.append(offset | (FUNCTION_IS_HELPER if address in sgt.helpers else 0))
    return struct.pack(f"<{len(counts)}I", *accumulate(counts)), struct.pack(
        f"<{len(rows)}H", *rows
    )


def encode_patches(patches: KernelPatches) -> tuple[bytes, bytes]:
    """The planned patches, in the order of their stubs; and the instructions left unguarded."""
    rows = []
    for patch, when, loose in patches.planned:
        site, size = patch.place.offset, len(patch.old)
        (field,) = (field.offset for field in patch.new.fields) if patch.stub else (0,)
        stub, mask = patches.stubs.starts.get(patch, 0), sum(1 << at - site for at in loose)
        rows.append(PLANNED.pack(site, stub, mask, size, when, field, patch.old, patch.new.code))
    return b"".join(rows), b"".join(EXCUSE.pack(*row) for row in patches.unguarded)
