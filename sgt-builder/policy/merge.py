"""Merge several policy files into one policy, or say where two of them conflict."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, groupby
from typing import Any, cast

from kofferdam.sgt.policy import writer
from kofferdam.sgt.policy.parse import Policy, read_policy, top_level
from kofferdam.sgt.policy.toml import Line, Node, decode, load, wrong
from kofferdam.sgt.policy.values import matches
from kofferdam.sgt.rules import Checked, Test
from kofferdam.support.errors import InputError, reading

RULES = ("check", "block")
TABLE_LISTS = (*RULES, "grant")
NAMED_TABLES = ("compartment", "program")
# Keys whose text is case-sensitive. Every other text is a choice, in any letter case.
PATH_KEYS = ("executable", "cgroup")

_Path = tuple[str, ...]
# The lines of each file, by its name.
_Sources = Mapping[str, Sequence[str]]


def _line(node: Node) -> Line:
    return cast(Line, node.line)


def _keys(node: Node) -> dict[str, Node]:
    return cast(dict[str, Node], node.value)


def _items(node: Node) -> list[Node]:
    return cast(list[Node], node.value)


def _marked(node: Node, file: str) -> Node:
    value = node.value
    if isinstance(value, dict):
        value = {key: _marked(item, file) for key, item in value.items()}
    elif isinstance(value, list):
        value = [_marked(item, file) for item in value]
    return Node(value, Line(node.line, file, node.line), node.key)


def _plain(node: Node) -> Any:
    """The value without its lines. Types are kept apart, since Python takes true for 1."""
    if isinstance(node.value, dict):
        return {key: _plain(item) for key, item in node.value.items()}
    if isinstance(node.value, list):
        return [_plain(item) for item in node.value]
    return node.value.strip() if isinstance(node.value, str) else (type(node.value), node.value)


def _conflict(line: int, other: int, cause: str) -> InputError:
    return wrong(line, f"conflicts with line {other}: {cause}; make them agree, or remove one")


def _is_exhaustive(path: _Path) -> bool:
    """Does this list allow only what it names? Adding to it would weaken the other file's rule."""
    return path[::2] == ("compartment", "can_call") or path[:2] == ("seal", "symbols")


def _merge(first: Node, second: Node, path: _Path = ()) -> Node:
    if isinstance(first.value, dict) and isinstance(second.value, dict):
        keys = dict(first.value)
        for key, item in second.value.items():
            keys[key] = _merge(keys[key], item, (*path, key)) if key in keys else item
        return first._replace(value=keys)
    one, other = _plain(first), _plain(second)
    if isinstance(one, list) and isinstance(other, list):
        added = [item for item in _items(second) if _plain(item) not in one]
        if _is_exhaustive(path) and (added or any(item not in other for item in one)):
            cause = f"both list all that {'.'.join(path)} allows, and the lists differ"
            raise _conflict(second.line, first.line, cause)
        return first._replace(value=[*_items(first), *added])
    if isinstance(one, str) and isinstance(other, str) and path[-1] not in PATH_KEYS:
        one, other = one.lower(), other.lower()
    if one != other:
        here, there = writer.value(second), writer.value(first)
        cause = f"{'.'.join(path)} is {here:.80} here, and {there:.80} there"
        raise _conflict(second.line, first.line, cause)
    return first


def _are_apart(line: int, other: int) -> bool:
    return isinstance(line, Line) and isinstance(other, Line) and line.file != other.file


def _check_seals(policy: Policy) -> None:
    """Refuse one file's seal.exclude of what another includes. Within a file, that is allowed."""
    for included in policy.seal.include:
        for excluded in policy.seal.exclude:
            one, other = (pattern.text.partition(".")[0] for pattern in (included, excluded))
            if "." in included.text and "." in excluded.text:
                one, other = included.text, excluded.text
            overlap = matches(one, [other]) or matches(other, [one])
            if overlap and _are_apart(included.line, excluded.line):
                cause = f"{excluded.text} is excluded here, and {included.text} included there"
                raise _conflict(excluded.line, included.line, cause)


def _pair(path: _Path, node: Node) -> Iterator[str]:
    """Write a key and its value. Each line has one source, so items from two lines stay apart."""
    if isinstance(node.value, dict) and node.value:
        for item in node.value.values():
            yield from _pair((*path, item.key), item)
        return
    items = node.value if isinstance(node.value, list) else []
    runs = [list(run) for _, run in groupby(items, lambda item: str(item.line))]
    if len(runs) > 1:
        yield from (
            f"{writer.key(*path)} = [",
            *(row for run in runs for row in writer.rows(run)),
            "]",
        )
    else:
        yield from writer.pair(path, node.value)


def _table(header: str, node: Node, sources: _Sources) -> Iterator[str]:
    line, keys = _line(node), _keys(node)
    yield ""
    if header.startswith("[["):
        yield from writer.remarks(sources[line.file], node)
    yield header
    for key, item in keys.items():
        yield from _pair((key,), item) if key != "origin" else ()
    if header.strip("[]") in RULES:
        earlier = f", from {keys['origin'].value}" if "origin" in keys else ""
        yield from writer.pair("origin", f"{line.file}:{line.number}{earlier}")


def _write(document: Node, sources: _Sources) -> Iterator[str]:
    """The lines of a merged policy that has been checked."""
    keys = _keys(document)
    yield from writer.comment(f"Merged by `kofferdam retrofit` from {', '.join(sources)}.")
    for key, node in keys.items():
        yield from () if isinstance(node.value, dict | list) else _pair((key,), node)
    for key, node in keys.items():
        if key in NAMED_TABLES:
            for item in _keys(node).values():
                yield from _table(f"[{writer.key(key, item.key)}]", item, sources)
        elif isinstance(node.value, dict):
            yield from _table(f"[{key}]", node, sources)
    # Keep the order of the files and their lines, since the rules on one function run in it.
    order = {file: place for place, file in enumerate(sources)}
    tables = [(key, item) for key in TABLE_LISTS if key in keys for item in _items(keys[key])]
    for key, item in sorted(tables, key=lambda pair: (order[_line(pair[1]).file], pair[1].line)):
        yield from _table(f"[[{key}]]", item, sources)


def _traced(written: Node, source: Node) -> Node:
    """Give each node of `written`, which was read back from the text of `source`, its origin."""
    value = written.value
    if isinstance(value, dict):
        value = {key: _traced(item, _keys(source).get(key, source)) for key, item in value.items()}
    elif isinstance(value, list):
        value = [_traced(*pair) for pair in zip(value, _items(source), strict=True)]
    return Node(value, Line(written.line, _line(source).file, _line(source).number), written.key)


def merge_policies(files: Mapping[str, bytes]) -> Policy:
    """Merge policy files.

    The result is parsed from its own text, which so gives the same bundle.
    """
    sources, documents = {}, []
    for name, data in files.items():
        with reading(name):
            content = decode(data)
            top_level(document := load(content))
        sources[name] = content.split("\n")
        documents.append(_marked(document, name))
    merged, *others = documents
    for document in others:
        merged = _merge(merged, document)
    _check_seals(read_policy(merged, ""))
    written = "\n".join(_write(merged, sources)) + "\n"
    return read_policy(_traced(load(written), merged), written)


def _disagreement(one: Test, other: Test) -> str | None:
    if one.reading != other.reading:
        return None
    if one.reading is None:
        return "the blocks return different values" if one.otherwise != other.otherwise else None
    pairs = [(first, second) for first in one.ranges for second in other.ranges]
    if pairs and not any(a[0] <= b[1] and b[0] <= a[1] for a, b in pairs):
        return f"no value of {other.subject} passes both checks"
    return None


def require_agreement(functions: Sequence[Checked]) -> None:
    """Refuse conflicting rules.

    Names must be resolved first, as files can spell them differently.
    """
    for function in functions:
        for one, other in combinations(function.tests, 2):
            if _are_apart(one.line, other.line) and (cause := _disagreement(one, other)):
                raise _conflict(other.line, one.line, f"on {function.name}, {cause}")
