"""Of the files that a tree has for one module, choose the one that modprobe would load."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from kofferdam.inputs import roots
from kofferdam.lifter.module import canonical

MODULE_FILE = re.compile(r"(.+)\.ko(\.(xz|zst|gz))?")
# A file in an earlier folder hides one of the same name in a later.
CONFIGURATION = tuple(
    f"{top}/depmod.d" for top in ("etc", "run", "usr/local/lib", "usr/lib", "lib")
)
# In depmod's search order, this word stands for every folder that the order does not name.
REST = "built-in"
WEAK = "weak-updates"
# With no configuration, depmod puts `updates` first, and leaves the others to chance.
DEFAULT_ORDER = ("updates", "extra", REST, WEAK)


def module_name(file_name: str) -> str | None:
    match = MODULE_FILE.fullmatch(file_name)
    return canonical(match[1]) if match else None


def rows(listing: Path) -> list[list[str]]:
    """The words on each line of one of depmod's files; none if it is not there."""
    text = listing.read_text(errors="replace") if listing.is_file() else ""
    lines = text.replace("\\\n", " ").replace(":", " ").splitlines()
    return [words for line in lines if (words := line.partition("#")[0].split())]


def _settings(folders: Sequence[Path]) -> Iterator[list[str]]:
    files: dict[str, Path] = {}
    for folder, root in product(CONFIGURATION, filter(None, map(roots.root_of, folders))):
        for path in roots.matching(root, folder, "*.conf"):
            files.setdefault(path.name, path)
    for name in sorted(files):
        yield from rows(files[name])


def _applies(pattern: str, release: str) -> bool:
    """Match an override's kernel pattern.

    Of depmod's regex syntax, only what is used in practice.
    """
    parts = re.split(r"\.?\*", pattern)
    return all(part.strip("^$").replace("\\", "") in release for part in parts)


class _Order:
    def __init__(self, folder: Path, *others: Path) -> None:
        self.search: list[str] = []
        self.overrides: dict[str, str] = {}
        for keyword, *words in _settings((folder, *others)):
            if keyword == "search":
                self.search += words
            elif keyword == "override" and len(words) == 3 and _applies(words[1], folder.name):
                self.overrides[canonical(words[0])] = words[2]
        self.search = self.search or list(DEFAULT_ORDER)
        self.chosen = {row[0] for row in rows(folder / "modules.dep")}

    def rank(self, name: str, path: Path) -> tuple[bool, bool, int, bool]:
        """The sort key of a module file, whose `path` is relative to the tree. The lowest wins."""
        rest = self.search.index(REST) if REST in self.search else len(self.search)
        named = (i for i, folder in enumerate(self.search) if path.is_relative_to(folder))
        overridden = name in self.overrides and path.is_relative_to(self.overrides[name])
        return (
            bool(self.chosen) and str(path) not in self.chosen,
            not overridden,
            next(named, rest),
            path.parts[0] == WEAK,
        )


def _files(folder: Path) -> Iterator[Path]:
    for top, folders, names in os.walk(folder):
        folders[:] = (
            name for name in folders if Path(top) != folder or name not in ("build", "source")
        )
        yield from (Path(top, name) for name in names)


def _target(path: Path, folder: Path) -> Path:
    """Resolve a symlink, such as one in weak-updates, against the root that holds the tree."""
    root = roots.root_of(folder)
    return roots.within(root, path.relative_to(root)) if root and path.is_symlink() else path


def choose(folders: Sequence[Path], weak: Sequence[Path] = ()) -> dict[str, Path]:
    """Choose a file for each module name, as if all folders had been installed into the first.

    The `weak` folders lie in other releases' trees, and count as linked into weak-updates.
    """
    order, found = _Order(*folders, *(folder.parent for folder in weak)), []
    for number, folder in enumerate((*folders, *weak)):
        inside = Path(WEAK if folder in weak else "")
        for path in _files(folder):
            if (name := module_name(path.name)) and (target := _target(path, folder)).is_file():
                is_stale, *rank = order.rank(name, inside / path.relative_to(folder))
                # modules.dep knows nothing of the other folders.
                found.append(((is_stale and not number, *rank, number, path), name, target))
    paths: dict[str, Path] = {}
    for _, name, path in sorted(found):
        paths.setdefault(name, path)
    return paths
