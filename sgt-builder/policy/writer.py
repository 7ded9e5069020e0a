"""Write a policy's lines. Names come from binaries, so none may end a string or a comment."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

import tomlkit

from kofferdam.sgt.policy import toml
from kofferdam.sgt.policy.toml import Node
from kofferdam.support.errors import printable

WIDTH = 100
INDENT = "    "


def _visible(quoted: str) -> str:
    """Escape the unprintable characters beyond ASCII, which tomlkit leaves as they are."""
    # TOML has no way to write a lone surrogate.
    whole = re.sub(r"[\ud800-\udfff]", "\ufffd", quoted)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in whole)


def key(*names: str) -> str:
    """A key, which is dotted if there are several names."""
    return _visible(tomlkit.key(names).as_string())


def value(item: object) -> str:
    if isinstance(item, Node):
        return value(item.value)
    if isinstance(item, dict):
        pairs = (f"{key(node.key)} = {value(node)}" for node in item.values())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(item, list | tuple):
        return f"[{', '.join(map(value, item))}]"
    return _visible(tomlkit.item(item).as_string())


def pair(name: str | tuple[str, ...], item: object) -> list[str]:
    """A key and its value, on several lines if it is a long list. A tuple makes a dotted key."""
    left = key(name) if isinstance(name, str) else key(*name)
    line = f"{left} = {hex(item) if left == 'mask' and isinstance(item, int) else value(item)}"
    if len(line) <= WIDTH or not isinstance(item, list | tuple):
        return [line]
    return [f"{left} = [", *rows(item), "]"]


def rows(items: Iterable[object]) -> list[str]:
    """The inside of a list, with as many items on a line as fit."""
    lines: list[str] = []
    for word in (f"{value(item)}," for item in items):
        if lines and len(lines[-1]) + len(word) < WIDTH:
            lines[-1] += f" {word}"
        else:
            lines.append(INDENT + word)
    return lines


def table(header: str, keys: Mapping[str, object]) -> list[str]:
    return [header, *(line for name, item in keys.items() for line in pair(name, item))]


def comment(text: str, indent: str = "") -> list[str]:
    start = f"{indent}# "
    return textwrap.wrap(
        printable(text), WIDTH, initial_indent=start, subsequent_indent=start,
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip


def disabled(lines: Iterable[str]) -> list[str]:
    """Lines that take effect once their first character is removed."""
    return [f"#{line}" for line in lines]


def _last_line(node: Node) -> int:
    inner = node.value.values() if isinstance(node.value, dict) else node.value
    nodes = inner if isinstance(node.value, dict | list) and isinstance(inner, Iterable) else ()
    return max((node.line, *map(_last_line, nodes)))


def remarks(lines: Sequence[str], node: Node) -> Iterator[str]:
    """The comments directly above a table, and those inside it."""
    first = node.line - 1
    while first and lines[first - 1].lstrip().startswith("#"):
        first -= 1
    for token in toml.TOKEN.finditer("\n".join(lines[first : _last_line(node)])):
        if token[0].startswith("#"):
            yield printable(token[0].expandtabs())
