"""Make compressed files and unified kernel images, as inputs for `kofferdam`."""

import struct
import subprocess

from kofferdam.bundle.manifest import sha256
from kofferdam.support import host
from tests.harness.cli import MEMORY_CAP

# As the kernel's build runs them, but at their fastest levels.
PACKERS = {
    "gzip": ["gzip", "-n", "-1"],
    "bzip2": ["bzip2", "-1"],
    "lzma": ["xz", "--format=lzma", "-0"],
    "xz": ["xz", "--check=crc32", "--x86", "--lzma2=preset=0"],
    "lzo": ["lzop", "-1"],
    "lz4": ["lz4", "-l", "-1"],
    "zstd": ["zstd", "-1"],
}


def pack(name, data):
    packed = subprocess.run(PACKERS[name], input=data, capture_output=True, check=True).stdout
    return packed if name == "gzip" else packed + struct.pack("<I", len(data))


def bomb(name, start=b""):
    """A file that unpacks to more than MEMORY_CAP. Making one takes seconds, so it is cached."""

    def make(folder):
        (folder / "start").write_bytes(start)
        line = f"{{ cat start; head -c {MEMORY_CAP} /dev/zero; }} | {' '.join(PACKERS[name])} >bomb"
        host.run("sh", "-c", line, cwd=folder)

    return (host.cached(f"bombs/{name}-{sha256(start)[:8]}", make) / "bomb").read_bytes()


def unified_image(kernel, initramfs):
    """A PE file with only a section table and these two sections."""
    table, at = b"", 256
    for name, data in ((b".linux", kernel), (b".initrd", initramfs)):
        table += struct.pack("<8sI4xII16x", name, len(data), len(data), at)
        at += len(data)
    head = b"MZ".ljust(0x3C, b"\0") + struct.pack("<I4s2xH16x", 0x40, b"PE", 2) + table
    return head.ljust(256, b"\0") + kernel + initramfs
