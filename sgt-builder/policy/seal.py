"""Read a policy's [seal] table."""

from __future__ import annotations

from typing import NamedTuple

from kofferdam.sgt.policy import values
from kofferdam.sgt.policy.toml import Node, wrong
from kofferdam.sgt.policy.values import Pattern

KEYS = ("credentials", "page_tables", "symbols", "include", "exclude")
EXAMPLE = 'symbols = { NAME = ["WRITER", ...] }'


class SealRules(NamedTuple):
    page_tables: bool = False
    # Each variable, with its writers.
    symbols: tuple[tuple[Pattern, tuple[Pattern, ...]], ...] = ()
    # Patterns that choose among the known variables of resolve/security_state.py.
    include: tuple[Pattern, ...] = ()
    exclude: tuple[Pattern, ...] = ()
    # None if the policy does not say. Credentials are then sealed whenever keys are in use.
    credentials: bool | None = None

    @property
    def seals_credentials(self) -> bool:
        return self.credentials is not False

    @property
    def asks_for_keys(self) -> bool:
        return bool(self.credentials or self.page_tables or self.symbols or self.include)


def _flag(node: Node) -> bool:
    if not isinstance(node.value, bool):
        raise wrong(node.line, f"{node.key} takes true or false, without quotes")
    return node.value


def _symbol(node: Node) -> tuple[Pattern, tuple[Pattern, ...]]:
    if isinstance(node.value, dict):
        raise wrong(node.line, f"{node.key} takes a list of writers; quote a name that has a dot")
    return Pattern(node.key.strip(), node.line), values.names(node)


def read_seal(node: Node | None) -> SealRules:
    keys = values.table(node, "[seal]", KEYS) if node else {}
    symbols = values.table(keys["symbols"], EXAMPLE, None) if "symbols" in keys else {}
    include, exclude = (values.names(keys[key]) if key in keys else () for key in KEYS[-2:])
    page_tables = "page_tables" in keys and _flag(keys["page_tables"])
    credentials = _flag(keys["credentials"]) if "credentials" in keys else None
    listed = tuple(map(_symbol, symbols.values()))
    return SealRules(page_tables, listed, include, exclude, credentials)
