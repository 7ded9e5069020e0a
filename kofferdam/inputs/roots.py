"""Paths in a root file system that is not the running one, whose links must not lead out of it."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

LIBRARIES = ("lib/modules", "usr/lib/modules")
MODULES_FOLDER = re.compile(r"(.*?)/(usr/)?lib/modules/[^/]+")
MOST_LINKS = 40


def follow(
    path: PurePosixPath, link_at: Callable[[PurePosixPath], str | None]
) -> PurePosixPath | None:
    """Resolve a path as chroot would. Return None if its symlinks form a loop."""
    done, pending, links = PurePosixPath(), list(reversed(path.parts)), 0
    while pending:
        part = pending.pop()
        if part.startswith("/") or part == "..":
            done = done.parent if part == ".." else PurePosixPath()
        elif (target := link_at(done / part)) is None:
            done /= part
        elif (links := links + 1) > MOST_LINKS:
            return None
        else:
            pending += reversed(PurePosixPath(target).parts)
    return done


def within(root: Path, name: str | Path) -> Path:
    """The file that `name` means inside `root`. It need not exist."""

    def link_at(path: PurePosixPath) -> str | None:
        return str((root / path).readlink()) if (root / path).is_symlink() else None

    return root / (follow(PurePosixPath(name), link_at) or "/nonexistent")


def matching(root: Path, folder: str, glob: str) -> list[Path]:
    """The existing files that match `glob` in a folder inside `root`."""
    try:
        names = sorted(path.name for path in within(root, folder).glob(glob))
        return [path for name in names if (path := within(root, f"{folder}/{name}")).exists()]
    except PermissionError:  # as /boot/efi often is, to all but root
        return []


def root_of(modules: Path) -> Path | None:
    """The root that holds a lib/modules/RELEASE folder, or None for any other path."""
    match = MODULES_FOLDER.fullmatch(modules.as_posix())
    return Path(match[1] or "/") if match else None


def modules_in(root: Path, release: str) -> Path | None:
    folders = (within(root, f"{library}/{release}") for library in LIBRARIES)
    return next(filter(Path.is_dir, folders), None)
