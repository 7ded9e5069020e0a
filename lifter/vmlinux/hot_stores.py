"""The stores to the core's static data that the kernel makes all the time on a module's behalf."""

from __future__ import annotations

import re

from iced_x86 import Decoder, Instruction, Mnemonic

from kofferdam.kallsyms.kernel import Kernel

COUNTERS = ("vm_node_stat", "vm_zone_stat")
# These fold a CPU's count of pages into a global one, every few pages.
FOLDERS = re.compile(r"_*(mod|inc|dec)_(node|zone)_(page_)?state(\.[\w.]+)?")
# These set a flag in the task that a wake-up displaces, which on an idle boot CPU is init_task.
WAKERS = re.compile(r"_*resched_curr(\.[\w.]+)?")
# Each sets all arithmetic flags, so a test may come before it.
OPERATIONS = (Mnemonic.ADD, Mnemonic.OR, Mnemonic.CMPXCHG)
# A displacement from here on is an address in the image, and no offset in a structure.
IMAGE = 0xFFFFFFFF80000000


def page_counters(kernel: Kernel) -> list[range]:
    return [range(at, kernel.end_of(at)) for name in COUNTERS for at in kernel.addresses(name)]


def names_address(op: Instruction) -> bool:
    """Does its memory operand hold an absolute address, which KASLR changes?"""
    return op.memory_displacement >= IMAGE and not op.is_ip_rel_memory_operand


def _locked_stores(kernel: Kernel, functions: re.Pattern[str]) -> list[Instruction]:
    starts = sorted({s.address for s in kernel.symbols if functions.fullmatch(s.name)})
    return [
        op
        for start in starts
        for op in Decoder(64, kernel.read(start, kernel.end_of(start) - start), ip=start)
        if op.has_lock_prefix and op.mnemonic in OPERATIONS
    ]


def hot_stores(kernel: Kernel) -> list[int]:
    folds = (op for op in _locked_stores(kernel, FOLDERS) if op.memory_displacement >= IMAGE)
    return sorted(op.ip for op in (*folds, *_locked_stores(kernel, WAKERS)))
