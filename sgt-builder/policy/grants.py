"""Read a policy's [[grant]] tables."""

from __future__ import annotations

from typing import NamedTuple

from kofferdam.sgt.policy import values
from kofferdam.sgt.policy.toml import Node, wrong
from kofferdam.sgt.policy.values import Pattern
from kofferdam.sgt.rules import NAMED_MEMORY, Memory

KEYS = ("function", "cache", "variable", "memory", "type", "fields")
PLACES = KEYS[1:4]


class GrantRule(NamedTuple):
    line: int
    functions: tuple[Pattern, ...]
    memory: Memory
    # The name of the cache or the variable.
    name: Pattern | None
    type: Pattern | None
    fields: tuple[Pattern, ...]


def _one_or_more(node: Node) -> tuple[Pattern, ...]:
    found = values.names(node) if isinstance(node.value, list) else (values.name(node),)
    if not found:
        raise wrong(node.line, f"{node.key} is empty; give a name")
    return found


def read_grant(node: Node) -> GrantRule:
    keys = values.table(node, "[[grant]]", KEYS)
    if "function" not in keys:
        raise wrong(node.line, 'a grant needs function = "NAME"')
    places = [key for key in PLACES if key in keys]
    if len(places) > 1:
        raise wrong(keys[places[1]].line, f"a grant has {places[0]} or {places[1]}, not both")
    if not places and "type" not in keys:
        raise wrong(node.line, "a grant needs a cache, a type, a variable or a kind of memory")
    if "fields" in keys and "type" not in keys:
        raise wrong(keys["fields"].line, 'fields need type = "NAME"')
    if "memory" in keys and "type" in keys:
        raise wrong(keys["type"].line, "a kind of memory has no type; remove one of the two")
    memory = Memory.VARIABLE if "variable" in keys else Memory.OBJECT
    if "memory" in keys:
        memory = NAMED_MEMORY[values.choice(keys["memory"], NAMED_MEMORY)]
    name = keys.get("cache") or keys.get("variable")
    return GrantRule(
        node.line,
        _one_or_more(keys["function"]),
        memory,
        values.name(name) if name else None,
        values.name(keys["type"]) if "type" in keys else None,
        _one_or_more(keys["fields"]) if "fields" in keys else (),
    )
