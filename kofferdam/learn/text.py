"""The parts of a learned policy's text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from kofferdam.sgt.policy import toml
from kofferdam.sgt.policy.text import INDENT, comment, pair, remarks, rows, table, value

__all__ = ["INDENT", "comment", "counted", "disabled", "kept_tables", "pair", "rows", "table"]
__all__ += ["value"]


def disabled(lines: Iterable[str]) -> list[str]:
    """Lines that take effect once their first character is removed."""
    return [f"#{line}" for line in lines]


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def kept_tables(policy_text: str) -> Iterator[list[str]]:
    """The tables of a sound policy but its compartments, each below its comments."""
    document, lines = toml.load(policy_text).value, policy_text.split("\n")
    assert isinstance(document, dict)
    for name in ("check", "block", "grant", "outside", "seal"):
        if found := document.get(name):
            several = isinstance(found.value, list)
            for node in found.value if several else [found]:
                keys = {key: item.value for key, item in node.value.items()}
                yield [
                    *remarks(lines, node),
                    *table(f"[[{name}]]" if several else f"[{name}]", keys),
                ]
