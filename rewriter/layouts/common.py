"""What the switch gate table and a policy's table share.

A table is a header, the number of rows of each array, and then the arrays in the same order.
"""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Mapping, Sequence

from kofferdam.rewriter.layouts.layout import CHAR, U8, U32, Layout

# kofferdam-ctl needs these too, so abi.h has them, and the generated header checks that it agrees.
SIZES = {"NAME_SIZE": 56, "TEXT_SIZE": 128, "CALL_NAME_SIZE": 32, "IDENTITY_SIZE": 40}
NAME, TEXT, CALL_NAME, IDENTITY = (CHAR * size for size in SIZES.values())

# The CRC is of all that follows the header.
HEADER = Layout("kd_table_header", magic=U32, format=U32, size=U32, crc=U32)
# A run of rows in an array.
ROWS = Layout("kd_rows", first=U32, count=U32)
BUILD_ID = Layout("kd_build_id", size=U8, bytes=U8 * 31)

# A table's arrays, in order: each one's name, and the layout or C type of its rows.
Arrays = Mapping[str, Layout | str]


def with_header(magic: int, version: int, body: bytes) -> bytes:
    size = HEADER.size + len(body)
    return HEADER.pack(magic=magic, format=version, size=size, crc=zlib.crc32(body)) + body


def with_counts(order: Arrays, rows: Mapping[str, Sequence[bytes]]) -> bytes:
    counts = array("I", [len(rows[name]) for name in order])
    return counts.tobytes() + b"".join(row for name in order for row in rows[name])


def extend(rows: list[bytes], new: Sequence[bytes]) -> bytes:
    """Add rows to an array, and return the ROWS that say where they are."""
    rows += new
    return ROWS.pack(first=len(rows) - len(new), count=len(new))


def build_id(digits: str) -> bytes:
    kept = bytes.fromhex(digits)[: BUILD_ID.size - 1]
    return BUILD_ID.pack(size=len(kept), bytes=kept)
