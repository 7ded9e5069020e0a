"""Choose the modules to isolate, from --isolate and from the policy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from kofferdam.inputs.depmod import MODULE_FILE
from kofferdam.inputs.files import read_file
from kofferdam.inputs.tree import ModuleTree
from kofferdam.sgt.policy.parse import Policy
from kofferdam.support.errors import InputError, reading

ALL = "all"


def _listed_names(path: Path) -> Iterator[str]:
    """The first column of an lsmod listing."""
    with reading(path):
        rows = [line.split() for line in read_file(path).decode("utf-8-sig").splitlines()]
    return (row[0] for row in rows if row and row[:2] != ["Module", "Size"] and row[0][0] != "#")


def _items(isolate: Iterable[str]) -> list[str]:
    return [item.strip() for text in isolate for item in text.split(",") if item.strip()]


def wants_all(isolate: Iterable[str]) -> bool:
    return ALL in map(str.lower, _items(isolate))


def select(tree: ModuleTree, isolate: Iterable[str]) -> set[str]:
    """The modules that --isolate lists name."""
    items = [item for item in _items(isolate) if item.lower() != ALL]
    files = [
        item for item in items if item[0] != "@" and ("/" in item or MODULE_FILE.fullmatch(item))
    ]
    names = {tree.add(Path(item)) for item in files}
    for item in items:
        if item not in files:
            for pattern in _listed_names(Path(item[1:])) if item[0] == "@" else [item]:
                matches = tree.match(pattern)
                if not matches:
                    raise InputError(f"no module in {tree.folder} matches {pattern}")
                names.update(matches)
    return names


def assign_modules(tree: ModuleTree, policy: Policy) -> tuple[dict[str, str], list[str]]:
    """The compartment that a policy gives each module, and warnings about it."""
    assigned: dict[str, str] = {}
    lines: dict[str, int] = {}
    warnings = []
    for group in policy.groups:
        for text, line in group.modules:
            with reading(f"line {line}"):
                matches = tree.match(text)
                for name in matches:
                    first = lines.setdefault(name, line)
                    if assigned.setdefault(name, group.name) != group.name:
                        raise InputError(
                            f"{name} is in compartment {assigned[name]} already, by line {first}"
                        )
            if not matches:
                warnings.append(f"line {line} of the policy: {text} matches no module")
    return assigned, warnings
