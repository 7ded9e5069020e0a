"""The compression formats of kernel images and modules, recognised by their magic numbers."""

from __future__ import annotations

import bz2
import lzma
import struct
import zlib
from collections.abc import Callable
from typing import Any

import lz4.block
import lzallright
import zstandard

from kofferdam.support.errors import InputError

# The x86-64 kernel image cannot be mapped if it is larger.
SIZE_LIMIT = 1 << 30
# Any file may unpack to SMALL_LIMIT bytes, or to RATIO_LIMIT times its size if that is more. Real
# kernels and modules reach a fifth of that ratio.
SMALL_LIMIT, RATIO_LIMIT = 64 << 20, 100
# The largest window of a decompressor. The kernel's build uses up to half of this.
WINDOW_LIMIT = 256 << 20

LZ4_LEGACY_MAGIC = b"\x02\x21\x4c\x18"
LZ4_LEGACY_BLOCK = 8 << 20

LZOP_MAGIC = b"\x89LZO\x00\r\n\x1a\n"
LZOP_DATA_CHECKSUMS = 0x001 | 0x100
LZOP_PACKED_CHECKSUMS = 0x002 | 0x200
LZOP_HAS_FILTER = 0x800

TRUNCATED = "the compressed data is cut short; copy the file again from its package"


def limit_for(packed: int, most: int) -> int:
    return min(max(SMALL_LIMIT, RATIO_LIMIT * packed), most)


def _check_size(size: int, data: bytes) -> None:
    if size >= (limit := limit_for(len(data), SIZE_LIMIT)):
        raise InputError(
            f"unpacks to over {limit >> 20} MiB, more than any kernel or module of its size"
        )


def _stream(decompressor: Any, data: bytes) -> bytes:
    out: bytes = decompressor.decompress(data, limit_for(len(data), SIZE_LIMIT))
    _check_size(len(out), data)
    if not decompressor.eof:
        raise InputError(TRUNCATED)
    return out


def _lzma(data: bytes) -> bytes:
    return _stream(lzma.LZMADecompressor(memlimit=WINDOW_LIMIT), data)


def _zstd(data: bytes) -> bytes:
    # This decompressor takes no output limit, so it is fed in pieces that give 32 MiB at most.
    piece = 1024
    decompressor = zstandard.ZstdDecompressor(max_window_size=WINDOW_LIMIT).decompressobj()
    out = bytearray()
    for start in range(0, len(data), piece):
        out += decompressor.decompress(data[start : start + piece])
        _check_size(len(out), data)
        if decompressor.eof:
            return bytes(out)
    raise InputError(TRUNCATED)


def _lz4_legacy(data: bytes) -> bytes:
    # The format has no end mark. The kernel's build appends the unpacked size, four bytes.
    out = bytearray()
    at = len(LZ4_LEGACY_MAGIC)
    while at + 4 < len(data):
        (size,) = struct.unpack_from("<I", data, at)
        block = data[at + 4 : at + 4 + size]
        if len(block) < size:
            raise InputError(TRUNCATED)
        out += lz4.block.decompress(block, uncompressed_size=LZ4_LEGACY_BLOCK)
        _check_size(len(out), data)
        at += 4 + size
    return bytes(out)


def _lzop(data: bytes) -> bytes:
    at = len(LZOP_MAGIC) + 8  # three versions, the method and the level
    (flags,) = struct.unpack_from(">I", data, at)
    at += 4 + (4 if flags & LZOP_HAS_FILTER else 0) + 12  # then the mode and the time
    at += 1 + data[at] + 4  # the file name and the header's checksum
    out = bytearray()
    while size := struct.unpack_from(">I", data, at)[0]:
        _check_size(len(out) + size, data)
        (packed,) = struct.unpack_from(">I", data, at + 4)
        checksums = LZOP_DATA_CHECKSUMS | (LZOP_PACKED_CHECKSUMS if packed < size else 0)
        at += 8 + 4 * (flags & checksums).bit_count()
        block = data[at : at + packed]
        out += lzallright.LZOCompressor.decompress(block, size) if packed < size else block
        at += packed
    return bytes(out)


FORMATS: tuple[tuple[str, bytes, Callable[[bytes], bytes]], ...] = (
    ("gzip", b"\x1f\x8b", lambda data: _stream(zlib.decompressobj(wbits=31), data)),
    ("bzip2", b"BZh", lambda data: _stream(bz2.BZ2Decompressor(), data)),
    ("lzma", b"\x5d\x00\x00", _lzma),
    ("xz", b"\xfd7zXZ\x00", _lzma),
    ("lzo", LZOP_MAGIC, _lzop),
    ("lz4", LZ4_LEGACY_MAGIC, _lz4_legacy),
    ("zstd", b"\x28\xb5\x2f\xfd", _zstd),
)

LIBRARY_ERRORS = (
    zlib.error,
    lzma.LZMAError,
    OSError,
    lz4.block.LZ4BlockError,
    lzallright.LZOError,
    zstandard.ZstdError,
)


def decompress(data: bytes) -> bytes:
    """Unpack `data`, or return it as it is if it is in none of the formats."""
    for name, magic, unpack in FORMATS:
        if data.startswith(magic):
            try:
                return unpack(data)
            except LIBRARY_ERRORS as error:
                raise InputError(
                    f"damaged {name} data ({error}); copy the file again from its package"
                ) from error
    return data
