"""Find the vmlinux ELF file inside whatever the vendor ships."""

from __future__ import annotations

import struct

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.compression import decompress
from kofferdam.support.errors import InputError

# Offsets in the x86 boot protocol's set-up header.
SETUP_SECTORS = 0x1F1
HEADER_MAGIC = 0x202
PAYLOAD = 0x248
SECTOR = 512

PE_MAGIC, PE_POINTER = b"MZ", 0x3C
# The number of sections, and the size of the header that lies before their table.
PE_HEADER = struct.Struct("<6xH12xH2x")
# The name, the size in memory and in the file, and the place in the file.
PE_SECTION = struct.Struct("<8sI4xII16x")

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


def unified_sections(image: bytes) -> dict[str, bytes]:
    """The kernel and the initramfs of a unified kernel image; none of any other file."""
    start = int.from_bytes(image[PE_POINTER : PE_POINTER + 4], "little")
    if not (image.startswith(PE_MAGIC) and image.startswith(b"PE\0\0", start)):
        return {}
    count, optional_size = PE_HEADER.unpack_from(image, start)
    table = start + PE_HEADER.size + optional_size
    found: dict[str, bytes] = {}
    for number in range(count):
        name, size, stored, at = PE_SECTION.unpack_from(image, table + number * PE_SECTION.size)
        if (title := name.rstrip(b"\0").decode("latin-1")) in {".linux", ".initrd"} - found.keys():
            if at + min(size, stored) > len(image):
                raise InputError("truncated unified kernel image; copy it again")
            found[title] = image[at : at + min(size, stored)]
    return found if ".linux" in found else {}


def extract_vmlinux(image: bytes) -> elf.Elf:
    """Take a unified kernel image, a bzImage or an ELF vmlinux, compressed or not."""
    image = unified_sections(image).get(".linux", image)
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
