"""The monitor's tables about vmlinux: its functions, and the patches to it."""

from __future__ import annotations

import struct
from itertools import accumulate

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.code import PREFIX_SYMBOLS
from kofferdam.rewriter.layouts.code import EXCUSE, PLANNED
from kofferdam.rewriter.plan.kernel_patches import KernelPatches
from kofferdam.sgt.table import Sgt

BUCKET_SHIFT = 10
FUNCTION_IS_HELPER = 0x8000


def _starts(kernel: Kernel) -> list[int]:
    named = (s for s in kernel.symbols if not s.name.startswith(PREFIX_SYMBOLS))
    return sorted({symbol.address for symbol in named if symbol.address in kernel.text})


def encode_function_modules(kernel: Kernel, sgt: Sgt) -> bytes:
    """For each function, its module's number in the SGT from 1 if it is confined, or else 0."""
    numbers = {
        kernel.text.start + function.place.offset: number
        for number, module in enumerate(sgt.modules, 1)
        for function in (module.built_in.functions if module.built_in else ())
    }
    return b"".join(numbers.get(start, 0).to_bytes(2, "little") for start in _starts(kernel))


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
        rows.append(
            PLANNED.pack(
                site=site,
                stub=stub,
                loose=mask,
                size=size,
                when=when,
                field=field,
                old=patch.old,
                new=patch.new.code,
            )
        )
    excuses = (EXCUSE.pack(site=site, reason=reason) for site, reason in patches.unguarded)
    return b"".join(rows), b"".join(excuses)
