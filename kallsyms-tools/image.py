"""Find the vmlinux ELF file inside whatever the vendor ships."""

from __future__ import annotations

import struct

from kofferdam.errors import InputError
from kofferdam.kallsyms import elf
from kofferdam.kallsyms.compression import decompress

# Offsets in the x86 boot protocol's set-up header.
SETUP_SECTORS = 0x1F1
HEADER_MAGIC = 0x202
PAYLOAD = 0x248
SECTOR = 512

FOREIGN_IMAGES = (
    (0x38, b"ARM\x64", "arm64"),
    (0x24, b"\x18\x28\x6f\x01", "arm"),
    (0x38, b"RSC\x05", "riscv"),
    (0x04, b"zimg", "an architecture that uses EFI zboot"),
)


def _payload(image: bytes) -> bytes:
    offset, size = struct.unpack_from("<II", image, PAYLOAD)
    start = ((image[SETUP_SECTORS] or 4) + 1) * SECTOR + offset
    if start + size > len(image):
        raise InputError(
            f"truncated bzImage ({len(image)} of at least {start + size} bytes); "
            "copy it again from its package"
        )
    return image[start : start + size]


def extract_vmlinux(image: bytes) -> elf.Elf:
    """Take a bzImage or an ELF vmlinux, compressed or not."""
    data = decompress(_payload(image) if image.startswith(b"HdrS", HEADER_MAGIC) else image)
    if not data.startswith(elf.MAGIC):
        for offset, magic, architecture in FOREIGN_IMAGES:
            if data.startswith(magic, offset):
                raise InputError(f"a kernel for {architecture}; only x86-64 is supported")
        raise InputError("not a kernel image; give a bzImage (vmlinuz) or an ELF vmlinux")
    vmlinux = elf.parse_elf(data)
    if vmlinux.type == elf.ET_REL:
        raise InputError("a module or object file, not a kernel; give the vmlinuz it belongs to")
    return vmlinux
