"""Read a policy's [[check]] and [[block]] tables, as far as that needs no kernel."""

from __future__ import annotations

import errno
import re
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from kofferdam.sgt.policy import values
from kofferdam.sgt.policy.toml import Node, wrong
from kofferdam.sgt.policy.values import Number, Pattern
from kofferdam.sgt.rules import MAX_COPY, MAX_SLOTS, REGISTERS

RETURN = "return"
CHECK_KEYS = (
    *("function", "argument", "field", "offset", "type"),
    *("allow", "mask", "copy", "otherwise", "origin"),
)
BLOCK_KEYS = ("function", "returns", "origin")
MAX_OFFSET = (1 << 31) - 1
ERRNOS: dict[str, int] = {f"-{n}": -v for n, v in vars(errno).items() if n.startswith("E")}
FIELD = re.compile(r"\w+((\.|->)\w+|\[[0-9]{1,9}\])*", re.ASCII)
INTEGER = re.compile(r"-?(0x[0-9a-f]{1,16}|0|[1-9][0-9]{0,19})", re.IGNORECASE)


class Scalar(NamedTuple):
    size: int
    signed: bool
    big_endian: bool = False


TYPES = {
    f"{prefix}{8 * size}": Scalar(size, prefix == "s", prefix == "be")
    for prefix in ("u", "s", "le", "be")
    for size in (1, 2, 4, 8)
    if size > 1 or prefix in ("u", "s")
}


class Range(NamedTuple):
    low: int
    high: int
    line: int


class Form(Enum):
    """How an outcome is written, which decides the return types that it suits."""

    ERRNO = "errno"
    NUMBER = "number"
    NULL = "null"
    TRUTH = "truth"


class Outcome(NamedTuple):
    """What the caller of a refused function gets."""

    form: Form
    value: int
    text: str
    line: int


@dataclass(frozen=True)
class Check:
    line: int
    functions: tuple[Pattern, ...]
    # The argument's name, its position in digits, one of REGISTERS, or RETURN.
    argument: Pattern
    field: Pattern | None
    offset: Number | None
    # A key of TYPES.
    type: Pattern | None
    allow: tuple[Range, ...]
    mask: Number | None
    copy: Number | None
    outcome: Outcome | None
    # Where the rule is from, in words that status and events repeat.
    origin: str = ""


@dataclass(frozen=True)
class Block:
    line: int
    functions: tuple[Pattern, ...]
    outcome: Outcome | None
    origin: str = ""


def _origin(node: Node | None) -> str:
    if node and not isinstance(node.value, str):
        raise wrong(node.line, f"{node.key} takes text in quotes")
    return str(node.value) if node else ""


def _functions(rule: Node, keys: dict[str, Node]) -> tuple[Pattern, ...]:
    node = keys.get("function")
    if node is None or node.value == []:
        raise wrong((node or rule).line, f'this {rule.key.lower()} needs function = "NAME"')
    return values.names(node) if isinstance(node.value, list) else (values.name(node),)


def _outcome(node: Node | None) -> Outcome | None:
    if node is None:
        return None
    if not isinstance(node.value, str | int):
        raise wrong(node.line, f'{node.key} takes one value, such as "-EPERM", 0, "NULL" or false')
    if type(node.value) is int:
        return Outcome(Form.NUMBER, values.number(node).value, str(node.value), node.line)
    word = str(node.value).strip().upper()
    if INTEGER.fullmatch(word):
        return _outcome(node._replace(value=int(word, 0)))
    if word in ERRNOS:
        return Outcome(Form.ERRNO, ERRNOS[word], word, node.line)
    if word == "NULL":
        return Outcome(Form.NULL, 0, word, node.line)
    if word in ("FALSE", "TRUE"):
        return Outcome(Form.TRUTH, int(word == "TRUE"), word.lower(), node.line)
    way_out = values.suggestion(word, (*ERRNOS, "NULL", "false", "true"))
    way_out = way_out or '; give an errno such as "-EPERM", a number, "NULL" or false'
    raise wrong(node.line, f'{node.key} cannot be "{node.value}"{way_out}')


def _argument(node: Node) -> Pattern:
    if isinstance(node.value, str) and INTEGER.fullmatch(node.value.strip()):
        node = node._replace(value=int(node.value, 0))
    if type(node.value) is int:
        return Pattern(str(values.number(node, 1, len(REGISTERS) + MAX_SLOTS).value), node.line)
    if not isinstance(node.value, str):
        raise wrong(node.line, f'{node.key} takes one name, position or register, or "{RETURN}"')
    text, line = values.name(node)
    if not (text.isascii() and text.isidentifier()):
        raise wrong(line, f'"{text}" is not an argument; name a member of one with field = "NAME"')
    return Pattern(text.lower() if text.lower() in (*REGISTERS, RETURN) else text, line)


def _field(node: Node) -> Pattern:
    field = values.name(node)
    if not FIELD.fullmatch(field.text):
        raise wrong(node.line, f'"{field.text}" is not a field; write "a", "a.b", "a->b" or "a[1]"')
    return field


def _range(node: Node) -> Range:
    ends = node.value if isinstance(node.value, list) else [node, node]
    if len(ends) != 2:
        raise wrong(node.line, "a range is [LOW, HIGH]; single values need no brackets")
    low, high = (values.number(end).value for end in ends)
    if low > high:
        raise wrong(node.line, f"the range [{low}, {high}] is empty; put its low end first")
    return Range(low, high, node.line)


def _allow(node: Node) -> tuple[Range, ...]:
    ranges = tuple(map(_range, values.items(node, "allow = [[0, 4], 7]")))
    if not ranges:
        raise wrong(node.line, "allow is empty; to refuse every call, use a [[block]]")
    return ranges


def _check_together(rule: Node, keys: dict[str, Node]) -> None:
    if "argument" not in keys:
        raise wrong(rule.line, f'this check needs argument = "NAME", a position or "{RETURN}"')
    if "allow" not in keys and "mask" not in keys:
        raise wrong(rule.line, "this check needs allow = [[LOW, HIGH]] or mask = BITS")
    if "field" in keys and "offset" in keys:
        line = max(keys["field"].line, keys["offset"].line)
        raise wrong(line, "field and offset both say where to read; keep one")
    if "copy" in keys and "field" not in keys and "offset" not in keys:
        raise wrong(keys["copy"].line, "copy is for a read through a pointer; add field or offset")
    if "copy" in keys and _argument(keys["argument"]).text == RETURN:
        raise wrong(keys["copy"].line, "a return value cannot be copied; remove copy")


def read_check(rule: Node) -> Check:
    keys = values.table(rule, "[[check]]", CHECK_KEYS)
    functions = _functions(rule, keys)
    _check_together(rule, keys)
    type_ = keys.get("type")
    return Check(
        rule.line,
        functions,
        _argument(keys["argument"]),
        _field(keys["field"]) if "field" in keys else None,
        values.number(keys["offset"], 0, MAX_OFFSET) if "offset" in keys else None,
        Pattern(values.choice(type_, TYPES), type_.line) if type_ else None,
        _allow(keys["allow"]) if "allow" in keys else (),
        values.number(keys["mask"], 0) if "mask" in keys else None,
        values.number(keys["copy"], 1, MAX_COPY) if "copy" in keys else None,
        _outcome(keys.get("otherwise")),
        _origin(keys.get("origin")),
    )


def read_block(rule: Node) -> Block:
    keys = values.table(rule, "[[block]]", BLOCK_KEYS)
    return Block(
        rule.line,
        _functions(rule, keys),
        _outcome(keys.get("returns")),
        _origin(keys.get("origin")),
    )
