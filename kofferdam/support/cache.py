"""Results kept on disk, by the content of all that went into them.

An entry is a pickle, so it is read only from a folder that nobody else can write. Whatever is
wrong with the folder or an entry, the result is simply computed again.
"""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
import re
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar, cast

from kofferdam.support import host

T = TypeVar("T")

SIZE_LIMIT = 256 << 20
BLOCK = 4096  # what the smallest entry takes on disk
# A process evicts at its first write, and again whenever it has added this share of the limit.
EVICTION_SHARE = 64
CHECKSUM_SIZE = hashlib.sha256().digest_size
# Only files with such names are ever removed, in case the folder also holds a user's own.
ENTRY = re.compile(r"[a-z]+-[0-9a-f]{64}")
SOURCE_SUFFIXES = (".py", ".c", ".h", ".S", ".lds", ".json", ".sh", ".service")
# The libraries whose version can change a result.
LIBRARIES = ("angr", "capstone", "iced-x86", "lz4", "lzallright", "pyelftools", "zstandard")

_added: dict[Path, int] = {}


def folder() -> Path:
    return host.cache() / "results"


def digest(*parts: object) -> str:
    """Hash the parts, which must be bytes or plain values that repr() describes completely."""
    total = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        total.update(f"{type(part).__name__} {len(data)} ".encode())
        total.update(data)
    return total.hexdigest()


def _sources() -> str:
    parts: list[object] = []
    for top, _, names in sorted(os.walk(host.PACKAGE, followlinks=True)):
        for path in (Path(top, name) for name in sorted(names) if name.endswith(SOURCE_SUFFIXES)):
            with suppress(OSError):  # such as an editor's lock, which is a link to nowhere
                parts += (str(path.relative_to(host.PACKAGE)), path.read_bytes())
    return digest(*parts)


# The digest is taken at import, when the files are still those that this process runs.
SOURCES = _sources()


@functools.cache
def _runtime() -> str:
    return digest(sys.version, *map(version, LIBRARIES))


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextmanager
def _opened() -> Iterator[int]:
    """The folder, by descriptor, so that it cannot be swapped once it has been checked."""
    descriptor = os.open(folder(), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _is_private(os.fstat(descriptor)):
            raise PermissionError
        yield descriptor
    finally:
        os.close(descriptor)


def _checksum(name: str, payload: bytes) -> bytes:
    return bytes.fromhex(digest(name, payload))


def _read(name: str) -> object:
    with _opened() as entries:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(name, "rb", opener=lambda *_: os.open(name, flags, dir_fd=entries)) as file:
            if not _is_private(os.fstat(file.fileno())):
                raise PermissionError
            checksum, payload = file.read(CHECKSUM_SIZE), file.read()
            with suppress(OSError):
                os.utime(file.fileno())
    if checksum != _checksum(name, payload):
        raise ValueError
    return pickle.loads(payload)


def _write(name: str, payload: bytes) -> None:
    results = folder()
    results.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _opened() as entries:
        temporary = f"draft-{secrets.token_hex(32)}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            with os.fdopen(os.open(temporary, flags, 0o600, dir_fd=entries), "wb") as file:
                file.write(_checksum(name, payload) + payload)
            os.replace(temporary, name, src_dir_fd=entries, dst_dir_fd=entries)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=entries)
        _added[results] = _added.get(results, SIZE_LIMIT) + len(payload) + BLOCK
        if _added[results] > SIZE_LIMIT // EVICTION_SHARE:
            _added[results] = 0
            _evict(entries)


def _evict(entries: int) -> None:
    """Keep the entries that were used last, as many as fit."""
    found = []
    for name in filter(ENTRY.fullmatch, os.listdir(entries)):
        with suppress(FileNotFoundError):
            status = os.lstat(name, dir_fd=entries)
            found.append((status.st_mtime_ns, status.st_size, name))
    total = 0
    for _, size, name in sorted(found, reverse=True):
        total += size + -size % BLOCK
        if total > SIZE_LIMIT:
            with suppress(OSError):
                os.unlink(name, dir_fd=entries)


def remember(
    kind: str,
    key: tuple[object, ...],
    compute: Callable[[], T],
    still_holds: Callable[[], bool] = lambda: True,
) -> T:
    """The result of `compute`, which must follow from `key`. A failure is not remembered."""
    name = f"{kind}-{digest(*key)}"
    with suppress(Exception):  # unpickling can raise anything
        return cast(T, _read(name))
    result = compute()
    if still_holds():
        payload = pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
        with suppress(OSError, RuntimeError):  # the latter if there is no home folder
            _write(name, payload)
    return result


def stage(kind: str, key: tuple[object, ...], compute: Callable[[], T]) -> T:
    """Like `remember`, for a result that also follows from Kofferdam's source and libraries."""
    return remember(kind, (SOURCES, _runtime(), *key), compute, lambda: _sources() == SOURCES)
