"""Take values of the expected kind out of a policy, or say what is wrong with them."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from kofferdam.sgt.policy.toml import Node, wrong


class Pattern(NamedTuple):
    """A name or a glob, and where the policy gives it."""

    text: str
    line: int


class Number(NamedTuple):
    value: int
    line: int


def suggestion(name: str, valid: Iterable[str]) -> str:
    spelled = {other.lower(): other for other in valid}
    nearest = difflib.get_close_matches(name.lower(), spelled, n=1)
    return f"; did you mean {spelled[nearest[0]]}?" if nearest else ""


def way_out(name: str, valid: Collection[str], plural: str) -> str:
    return suggestion(name, valid) or f"; the {plural} are {', '.join(valid)}"


def spelling(name: str, real: Collection[str]) -> str | None:
    """The real name that is meant: this one, or the only one that differs just in case."""
    if name in real:
        return name
    alike = {other for other in real if other.lower() == name.lower()}
    return alike.pop() if len(alike) == 1 else None


def is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")


def matches(glob: str, names: Collection[str]) -> set[str]:
    exact = {name for name in names if fnmatchcase(name, glob)}
    return exact or {name for name in names if fnmatchcase(name.lower(), glob.lower())}


def table(node: Node, example: str, keys: Collection[str] | None) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise wrong(node.line, f"{node.key} must be a table, as in {example}")
    for key, item in node.value.items():
        if keys is not None and key not in keys:
            raise wrong(item.line, f"unknown key {item.key}{way_out(key, keys, 'keys here')}")
    return node.value


def items(node: Node, example: str) -> list[Node]:
    if not isinstance(node.value, list):
        raise wrong(node.line, f"{node.key} must be a list, as in {example}")
    return node.value


def name(node: Node) -> Pattern:
    if not isinstance(node.value, str) or not node.value.strip():
        raise wrong(node.line, f"{node.key} takes a name in quotes")
    text = node.value.strip()
    if "," in text:
        raise wrong(node.line, f'"{text}" is not one name; give each its own quotes, in a list')
    return Pattern(text, node.line)


def names(node: Node) -> tuple[Pattern, ...]:
    return tuple(map(name, items(node, f'{node.key} = ["NAME", ...]')))


def choice(node: Node, valid: Collection[str]) -> str:
    if not isinstance(node.value, str):
        raise wrong(node.line, f"{node.key} takes one of {', '.join(valid)}, in quotes")
    word = node.value.strip().lower()
    if word not in valid:
        raise wrong(
            node.line, f'{node.key} cannot be "{node.value}"{way_out(word, valid, "choices")}'
        )
    return word


def number(node: Node, low: int = -(1 << 63), high: int = (1 << 64) - 1) -> Number:
    if type(node.value) is not int:
        raise wrong(node.line, f"{node.key} takes whole numbers, without quotes")
    if node.value.bit_length() > 64:
        raise wrong(node.line, f"{node.key} has a number of more than 64 bits")
    if not low <= node.value <= high:
        raise wrong(node.line, f"{node.key} takes numbers from {low} to {high}, not {node.value}")
    return Number(node.value, node.line)
