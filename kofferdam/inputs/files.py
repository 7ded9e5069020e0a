"""Read an input file, within a size limit."""

from __future__ import annotations

import hashlib
from pathlib import Path

from kofferdam.kallsyms.compression import SIZE_LIMIT
from kofferdam.support.errors import InputError, reading


def read_file(path: Path) -> bytes:
    with path.open("rb") as file:
        # A pipe has no size, and asking for the limit at once would reserve that much.
        size = path.stat().st_size
        data = b"" if size >= SIZE_LIMIT else file.read(size + 1 if size else SIZE_LIMIT)
    if max(size, len(data)) >= SIZE_LIMIT:
        raise InputError(f"over {SIZE_LIMIT >> 20} MiB, more than any kernel or module")
    if not data:
        raise InputError("the file is empty")
    return data


def file_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
