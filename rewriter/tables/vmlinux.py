"""The tables about vmlinux that the monitor reads. The C that reads each has its layout."""

from __future__ import annotations

import struct
from itertools import accumulate

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.code import PREFIX_SYMBOLS
from kofferdam.rewriter.abi import PATCH_SIZE
from kofferdam.rewriter.plan.kernel_patches import KernelPatches
from kofferdam.sgt.table import Sgt

PLANNED = struct.Struct(f"<IIIBBBx{PATCH_SIZE}s{PATCH_SIZE}s")
EXCUSE = struct.Struct("<II")

BUCKET_SHIFT = 10
FUNCTION_IS_HELPER = 0x8000


def _starts(kernel: Kernel) -> list[int]:
    named = (s for s in kernel.symbols if not s.name.startswith(PREFIX_SYMBOLS))
    return sorted({symbol.address for symbol in named if symbol.address in kernel.text})


def encode_function_modules(kernel: Kernel, sgt: Sgt) -> bytes:
    """For each function, the number from 1 of the built-in code that has it."""
    homes = {
        kernel.text.start + function.place.offset: number
        for number, module in enumerate(sgt.modules, 1)
        for function in (module.built_in.functions if module.built_in else ())
    }
    return b"".join(homes.get(start, 0).to_bytes(2, "little") for start in _starts(kernel))


def encode_functions(kernel: Kernel, sgt: Sgt) -> tuple[bytes, bytes]:
    """Where vmlinux's functions start: for each bucket of text its first row, and the rows."""
    text = kernel.text
    counts = [0] * ((len(text) >> BUCKET_SHIFT) + 2)
    rows = []
    for address in _starts(kernel):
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
