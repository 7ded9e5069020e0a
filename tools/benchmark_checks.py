"""`make checks`: time modules' code on this CPU, with and without software checks."""

from __future__ import annotations

import ctypes
import statistics
import sys
import time
from collections.abc import Callable

from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.inputs.tree import ModuleTree
from kofferdam.lifter.modules.crossings import lift_module
from kofferdam.lifter.modules.imports import Providers
from kofferdam.sgt.build import build_sgt
from kofferdam.validation.guests.stock import StockKernel
from tools.native_module import NativeModule

# This kernel has all of the modules below, where later ones have some built in.
KERNEL = "6.1-cloud"
SIZE, ROUNDS, DISKS, BLAKE2B_BLOCK = 1 << 20, 101, 8, 128
# The largest slowdown in "Fast Byte-Granularity Software Fault Isolation".
LIMIT_PERCENT = 16

SOURCE, OUTPUT, WORK, SMALL = (ctypes.create_string_buffer(n * SIZE) for n in (1, 2, 8, 1))
source, output, work, small = map(ctypes.addressof, (SOURCE, OUTPUT, WORK, SMALL))


def lz4(module: NativeModule) -> None:
    module.call("LZ4_compress_default", source, output, SIZE, len(OUTPUT), work)


def lz4hc(module: NativeModule) -> None:
    module.call("LZ4_compress_HC", source, output, SIZE // 4, len(OUTPUT), 4, work)


def zstd(module: NativeModule) -> None:
    module.call("zstd_get_params", small, 3, SIZE)
    context = module.call("zstd_init_cctx", work, module.call("zstd_cctx_workspace_bound", small))
    module.call("zstd_compress_cctx", context, output, len(OUTPUT), source, SIZE, small)


def raid6(function: str) -> Callable[[NativeModule], None]:
    size = SIZE // DISKS // 2
    starts = (*(source + size * n for n in range(DISKS)), output, output + size)
    disks = (ctypes.c_long * len(starts))(*(start + -start % 64 for start in starts))

    def run(module: NativeModule) -> None:
        for _ in range(8):
            module.call(function, len(disks), size - 256, ctypes.addressof(disks))

    return run


def blake2b(module: NativeModule) -> None:
    module.call("blake2b_compress_generic", output, source, SIZE // BLAKE2B_BLOCK, BLAKE2B_BLOCK)


CASES = {
    "LZ4 compression": ("lz4_compress", lz4),
    "LZ4HC compression": ("lz4hc_compress", lz4hc),
    "Zstandard compression": ("zstd_compress", zstd),
    "RAID 6 parity, in integers": ("raid6_pq", raid6("raid6_int8_gen_syndrome")),
    "RAID 6 parity, with SSE2": ("raid6_pq", raid6("raid6_sse24_gen_syndrome")),
    "BLAKE2b": ("blake2b_generic", blake2b),
}


def _timed(run: Callable[[NativeModule], None], module: NativeModule) -> tuple[int, bytes]:
    ctypes.memset(OUTPUT, 0, len(OUTPUT))
    start = time.thread_time_ns()
    run(module)
    return time.thread_time_ns() - start, OUTPUT.raw


def main() -> int:
    stock = StockKernel.fetch(KERNEL)
    kernel, tree = load_kernel(stock.vmlinuz), ModuleTree.scan(stock.modules)
    SOURCE.raw = kernel.read(kernel.text.start, SIZE)
    ratios = []
    for title, (name, run) in CASES.items():
        providers = Providers(kernel, (each.module for each in tree.closure([name]).values()))
        lifted = lift_module(kernel, tree.load(name).module, providers.stack_slots)
        (gates,) = build_sgt(providers, [lifted], {}).modules
        plain, checked = (NativeModule(kernel, gates, checked=each) for each in (False, True))
        rounds = []
        for _ in range(ROUNDS):
            (before, expected), (after, result) = _timed(run, plain), _timed(run, checked)
            if result != expected or not any(result):
                sys.exit(f"{title}: the output is empty, or differs with checks")
            rounds.append(after / before)
        ratios.append(statistics.median(rounds))
        print(f"{title:30}{100 * ratios[-1] - 100:6.1f}%", flush=True)
    mean = 100 * statistics.geometric_mean(ratios) - 100
    print(f"{'Geometric mean':30}{mean:6.1f}%  at most {LIMIT_PERCENT}")
    return mean > LIMIT_PERCENT


if __name__ == "__main__":
    sys.exit(main())
