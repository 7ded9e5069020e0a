"""Unpack the kernel's files from packages, collected archives and initramfs images."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from kofferdam.inputs import roots
from kofferdam.kallsyms.compression import SIZE_LIMIT, limit_for
from kofferdam.kallsyms.elf import LONGEST_NAME
from kofferdam.support.errors import InputError, UnsupportedError

# These limits leave room for a vendor's debug package, the largest kind of input.
TOTAL_LIMIT, MOST_ENTRIES = 32 << 30, 500_000
BLOCK = 1 << 16
WANTED = re.compile(
    r"(usr/)?lib/modules/[^/]+/(.+\.ko(\.\w+)?|modules\.\w+|vmlinuz[^/]*|System\.map)"
    r"|boot/(vmlinuz|System\.map)-[^/]+|(boot|efi)/(.+/)?EFI/Linux/[^/]+\.efi"
    r"|.+/depmod\.d/[^/]+|usr/lib/debug/(boot/vmlinux-[^/]+|lib/modules/[^/]+/vmlinux)"
)
DEB, RPM, PLAIN_CPIO = b"!<arch>\n", b"\xed\xab\xee\xdb", b"07070"
TAR_MAGIC_AT = 257
AGAIN = "copy it again, or give a .deb, an .rpm, a root folder or what collect has made"


class _Member(io.RawIOBase):
    """The content of an archive entry, as a readable file."""

    def __init__(self, entry: Any) -> None:
        self._blocks = entry.get_blocks(BLOCK)
        self.error: Exception | None = None

    def readinto(self, buffer: Any) -> int:
        try:
            block = next(self._blocks, b"")
        except Exception as error:  # noqa: BLE001 - it cannot pass through the library's C
            self.error, block = error, b""
        memoryview(buffer).cast("B")[: len(block)] = block
        return len(block)


def is_archive(head: bytes, name: str) -> bool:
    """Recognise an archive. A compressed one goes by its name, as kernels are compressed too."""
    is_tar = head.startswith(b"ustar", TAR_MAGIC_AT) or re.search(r"\.(tar\.\w+|t[gx]z)$", name)
    return bool(is_tar) or head.startswith((DEB, RPM, PLAIN_CPIO))


def _library() -> Any:
    try:
        import libarchive
    except (OSError, AttributeError, TypeError) as error:
        raise UnsupportedError(
            "libarchive is not installed; `kofferdam doctor` lists what is needed"
        ) from error
    return libarchive


def _entries(archive: Any) -> Iterator[Any]:
    """The entries of an archive. For a .deb, the entries of its inner data.tar."""
    for entry in archive:
        if not archive.format_name.startswith(b"ar"):
            yield entry
        elif str(entry.pathname).startswith("data.tar"):
            member = _Member(entry)
            with _library().stream_reader(member, "tar", block_size=BLOCK) as inner:
                yield from inner
            if member.error:
                raise member.error


def _inside(name: str | bytes) -> PurePosixPath:
    return roots.follow(PurePosixPath(os.fsdecode(name)), lambda _: None) or PurePosixPath()


@dataclass
class _Unpacker:
    """Unpacks entries. It creates no symlink, so nothing outside `root` is written or read."""

    root: Path
    room: int
    entries: int = 0
    links: dict[PurePosixPath, str] = field(default_factory=dict)

    def _spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0 or self.entries > MOST_ENTRIES:
            raise InputError("unpacks to far more than any kernel's package of its size")

    def take(self, entry: Any) -> None:
        if max(len(entry.pathname or ""), len(entry.linkpath or "")) >= LONGEST_NAME:
            raise InputError(f"has a name of over {LONGEST_NAME - 1} bytes; {AGAIN}")
        path = _inside(entry.pathname)
        self.entries += 1
        self._spend(entry.size or 0)
        if entry.issym:
            self.links[path] = os.fsdecode(entry.linkpath)
        elif entry.islnk and not entry.size:
            self.links[path] = f"/{_inside(entry.linkpath)}"
        elif (entry.isreg or entry.islnk) and WANTED.fullmatch(str(path)):
            if (entry.size or 0) >= SIZE_LIMIT and "debug" not in path.parts:
                raise InputError(f"its {path} is over {SIZE_LIMIT >> 20} MiB")
            # In cpio the data comes with the last name of a file.
            if entry.islnk:
                self.links[_inside(entry.linkpath)] = f"/{path}"
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            with (self.root / path).open("wb") as file:
                for block in entry.get_blocks(BLOCK):
                    self._spend(0 if entry.size else len(block))
                    file.write(block)

    def finish(self) -> None:
        for path in self.links:
            target = roots.follow(path, self.links.get) if WANTED.fullmatch(str(path)) else None
            if target and (self.root / target).is_file():
                (self.root / path).parent.mkdir(parents=True, exist_ok=True)
                (self.root / path).unlink(missing_ok=True)
                (self.root / path).hardlink_to(self.root / target)


def _unpack_from(file: io.BufferedIOBase, unpacker: _Unpacker) -> bool:
    """Unpack one archive. Return whether another follows, as after an initramfs's microcode."""
    start = file.tell()
    is_plain = file.read(len(PLAIN_CPIO)) == PLAIN_CPIO
    file.seek(start)
    with _library().stream_reader(_Forward(file), block_size=BLOCK) as archive:
        for entry in _entries(archive):
            unpacker.take(entry)
        file.seek(start + archive.bytes_read)
    while is_plain and (block := file.read(BLOCK)):
        if rest := block.lstrip(b"\0"):
            file.seek(-len(rest), os.SEEK_CUR)
            return True
    return False


class _Forward(io.RawIOBase):
    """A file from its current position, with no seek(). libarchive would seek from offset 0."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer)


def unpack(file: io.BufferedIOBase, root: Path) -> None:
    unpacker = _Unpacker(root, limit_for(file.seek(0, os.SEEK_END), TOTAL_LIMIT))
    file.seek(0)
    try:
        while _unpack_from(file, unpacker):
            pass
    except _library().ArchiveError as error:
        raise InputError(f"cannot be unpacked ({error.msg}); {AGAIN}") from error
    unpacker.finish()
