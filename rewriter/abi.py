"""What rewritten modules and the monitor agree on. The monitor gets the numbers in its header."""

from __future__ import annotations

import zlib
from enum import IntEnum
from itertools import combinations

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables
from kofferdam.lifter.module import Import, Place, Target
from kofferdam.sgt.keys import COMPARTMENT_KEYS

VERSION = 7
GATEKEEPER = "kofferdam"
KPATCH = "kofferdam_kpatch"
POLICY = "kofferdam_policy"
# Symbols that the kernel does not export are bound as a distance from this one, which it does.
ANCHOR = "kfree"

GATE_SECTION = ".text.kofferdam"
INIT_GATE_SECTION = ".init.text.kofferdam"
MOVED_SECTION = ".text.kofferdam.moved"
INIT_MOVED_SECTION = ".init.text.kofferdam.moved"
# The most bytes that one patch replaces.
PATCH_SIZE = 24
# The gatekeeper's room for what it moves at run time. It spans 128 KiB, so that a branch whose
# distance spells a sequence in its upper half can always find a slot where it does not.
SLOTS, SLOT_BYTES, SLOT_ROWS = 2048, 64, 4

# See DESCRIPTOR in layouts/code.py.
DESCRIPTOR_SECTION = ".kofferdam.descriptor"
DESCRIPTOR_SYMBOL = "__kofferdam_descriptor"
DIGEST_SIZE = 16

# A copy module's name starts with the prefix, and its functions' names end with the suffix.
COPY_PREFIX, COPY_SUFFIX = "kofferdam_copy_", ".checked"
# The kernel lets no kprobe into a section of this name, so the monitor may patch it freely.
COPY_TEXT = ".kprobes.text"
# See COPY in layouts/copy.py.
COPY_SECTION, COPY_SYMBOL = ".kofferdam.copy", "__kofferdam_copy_descriptor"
# An indirect call's target is hashed to so many bits, as the top of its product with the factor.
TARGET_BITS, TARGET_HASH_FACTOR = 9, 0x61C88647
# No mask is part of another. A page's byte in the filter has the bits that its owner's mask lacks.
FILTER_MASKS = [sum(1 << bit for bit in bits) for bits in combinations(range(8), 4)]
# Where each part of a helper's description lies. Each has four bits.
HELPER_FIELDS = {"BUFFER": 0, "COUNT": 4, "SHIFT": 8, "EXTENT": 12, "FAILURE": 16}

GUARDS = ("PKRS", "CR0", "CR3", "CR4", "GDT", "IDT", "LDT", "TR", "STORE")

CONSTANTS = {
    # Room for struct kd_cpu, and offsets in it
    "CPU_SIZE": 192,
    "CPU_DOMAIN": 0,
    "CPU_WRITES": 8,
    "CPU_SPARES": 96,
    # struct kd_vkey
    "VKEY_SIZE": 8,
    "VKEY_USES": 4,
    # What kofferdam_sort_call answers; gates rely on this order.
    "VERDICT_BORROW": 0,
    "VERDICT_HELPER": 1,
    "VERDICT_REFUSED": 2,
    # A guard's trap is a ud2 and a nop whose displacement is the mark plus the guard's number.
    "GUARD_MARK": 0x4B440000,
    **{f"GUARD_{name}": number for number, name in enumerate(GUARDS)},
}


class Store(IntEnum):
    """What a checked store does. The tests of bits come last."""

    MOV, XCHG, ADD, INC, XADD, SUB, DEC, AND, OR, XOR, CMPXCHG, BTS, BTR = range(13)


class Form(IntEnum):
    """Added to that: SIZE times the logarithm of its bytes, and the other two if they hold."""

    SIZE, LOCKED, PER_CPU = 0x10, 0x40, 0x80


class Extent(IntEnum):
    """How much of a helper's buffer is checked."""

    # A count of elements, in a whole register or in its lower half.
    COUNT, NARROW_COUNT = 0, 1
    PAGE = 2
    # Only the first byte: always, or unless the count is 0.
    BYTE, BYTE_IF_COUNT = 3, 4
    # The call is indirect, through the register in BUFFER. Its target may be any helper, or none.
    INDIRECT = 5


class Failure(IntEnum):
    """What a refused call of a helper returns."""

    BUFFER, COUNT, ZERO, EFAULT = range(4)


def filter_mask(owner: int) -> int:
    """The bits of the filter that a compartment tests. Without a mask of its own, it tests all."""
    number = owner - COMPARTMENT_KEYS.start
    return FILTER_MASKS[number] if number < len(FILTER_MASKS) else 0xFF


# The CRC of each of the gatekeeper's exports, so that the loader rejects a mismatched pair.
EXPORT_CRC = zlib.crc32(f"{GATEKEEPER} {VERSION}".encode())


def crc_of(kernel: Kernel, name: str) -> int:
    export = kernel.exports.get(name)
    return EXPORT_CRC if export is None else export.crc or 0


def in_kernel(kernel: Kernel, address: int) -> Target:
    """How a module names an address of the kernel's. KASLR does not move a per-CPU offset."""
    if address < kernel.text.start:
        return Place(elf.SHN_ABS, address)
    return Import(ANCHOR, address - kernel.address(ANCHOR))


def has_ibt(kernel: Kernel) -> bool:
    return kernel.vmlinux.index(tables.ENDBR_SEALS) is not None
