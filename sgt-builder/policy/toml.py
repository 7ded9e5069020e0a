"""Read TOML whose keys may be in any letter case, and keep the line of each value."""

from __future__ import annotations

import json
import re
import tomllib
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple, Self

from kofferdam.support.errors import InputError, printable

TOKEN = re.compile(
    r"""
      (?P<blank> [ \t]+ | \#.* )
    | (?P<string> "{3} (?:\\[\s\S]|[^\\])*? "{3,5} | '{3} [\s\S]*? '{3,5}
                | " (?:\\.|[^"\\\n])* " | ' [^'\n]* ' )
    | (?P<word> [A-Za-z0-9_-]+ )
    | (?P<mark> [\s\S] )
    """,
    re.VERBOSE,
)
# Before Python 3.14, tomllib gives a position only in its message.
POSITION = re.compile(r"(.*) \(at (?:line (\d+), column (\d+)|end of document)\)", re.DOTALL)
REPEATS = ("Cannot overwrite", "Cannot declare", "Duplicate inline")
UNCLOSED = ("Unclosed array", "Unclosed inline table")

_Path = tuple[str | int, ...]


class Line(int):
    """A line of a merged policy. Messages show the file and the line that it was taken from."""

    file: str
    number: int

    def __new__(cls, merged: int, file: str, number: int) -> Self:
        line = super().__new__(cls, merged)
        line.file, line.number = file, number
        return line

    def __reduce__(self) -> tuple[type[Self], tuple[int, str, int]]:
        return type(self), (int(self), self.file, self.number)

    def __repr__(self) -> str:
        return f"Line({int(self)}, {self.file!r}, {self.number})"

    def __str__(self) -> str:
        return f"{self.number} ({printable(self.file)})"


class Node(NamedTuple):
    """A value. Arrays hold nodes, and so do tables, under their keys in lower case."""

    value: object
    line: int
    # The value's key as it is spelled. An item of an array has the array's key.
    key: str


class _Token(NamedTuple):
    text: str
    line: int
    column: int


def wrong(line: int, cause: str) -> InputError:
    return InputError(f"line {line}: {printable(cause)}")


def decode(data: bytes) -> str:
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise wrong(line, "not UTF-8 text; save the policy as UTF-8") from error


def _tokens(text: str) -> Iterator[_Token]:
    line, start = 1, 0
    for match in TOKEN.finditer(text):
        if match.lastgroup != "blank":
            yield _Token(match[0], line, match.start() - start + 1)
        if "\n" in match[0]:
            line += match[0].count("\n")
            start = text.rindex("\n", 0, match.end()) + 1


def _fold(text: str) -> str:
    """Lower the case of all that is not quoted, so that [[Check]] adds to [[check]]."""
    return TOKEN.sub(lambda match: match[0].lower() if match["word"] else match[0], text)


class _Locator:
    """Finds where each value is in a document that tomllib, which keeps no positions, has read."""

    def __init__(self, text: str) -> None:
        self.tokens = deque(_tokens(text + "\n"))
        self.found: dict[_Path, tuple[int, str]] = {(): (1, "the policy")}
        self.lengths: Counter[_Path] = Counter()
        table: _Path = ()
        while self.tokens:
            if self.take("["):
                table = self.header()
            elif not self.take("\n", "]"):
                self.pair(table)

    def take(self, *marks: str) -> bool:
        return self.tokens[0].text in marks and bool(self.tokens.popleft())

    def key(self, path: _Path) -> _Path:
        while True:
            if path in self.lengths:
                path = (*path, self.lengths[path] - 1)
            spelled, line, _ = self.tokens.popleft()
            (name,) = tomllib.loads(f"{_fold(spelled)} = 0")
            path = (*path, name)
            self.found.setdefault(path, (line, name if spelled[0] in "\"'" else spelled))
            if not self.take("."):
                return path

    def header(self) -> _Path:
        line, in_array = self.tokens[0].line, self.take("[")
        path = self.key(())
        if not in_array:
            return path
        item = (*path, self.lengths[path])
        self.lengths[path] += 1
        self.found[item] = line, self.found[path][1]
        return item

    def pair(self, table: _Path) -> None:
        path = self.key(table)
        self.take("=")
        self.value(path)

    def value(self, path: _Path) -> None:
        if self.take("{"):
            while not self.take("}"):
                if not self.take(",", "\n"):
                    self.pair(path)
        elif self.take("["):
            index = 0
            while not self.take("]"):
                if not self.take(",", "\n"):
                    self.found[*path, index] = self.tokens[0].line, self.found[path][1]
                    self.value((*path, index))
                    index += 1
        else:
            while self.tokens[0].text not in (",", "]", "}", "\n"):
                self.tokens.popleft()

    def node(self, value: object, path: _Path = ()) -> Node:
        if isinstance(value, list):
            value = [self.node(item, (*path, index)) for index, item in enumerate(value)]
        elif isinstance(value, dict):
            table: dict[str, Node] = {}
            for key, item in value.items():
                node = self.node(item, (*path, key))
                if table.setdefault(key.lower(), node) is not node:
                    raise wrong(node.line, f"{node.key} is given twice; keep one")
            value = table
        return Node(value, *self.found[path])


def _statement(text: str, before: tuple[int, int]) -> list[_Token]:
    """The tokens of the header or key-value pair that contains a position, up to that position."""
    statement: list[_Token] = []
    depth = 0
    for token in _tokens(text):
        if (token.line, token.column) >= before:
            break
        depth += (token.text in ("[", "{")) - (token.text in ("]", "}"))
        if token.text != "\n":
            statement.append(token)
        elif not depth:
            statement = []
    return statement


def _syntax_error(text: str, message: str) -> InputError:
    match = POSITION.fullmatch(message)
    if match is None:
        return wrong(1, f"not valid TOML: {message}")
    cause, lines = match[1], text.split("\n")
    line, column = (int(match[2]), int(match[3])) if match[2] else (len(lines), len(lines[-1]) + 1)
    statement = _statement(text, (line, column)) or [_Token("", line, column)]
    first, last = statement[0], statement[-1]
    found = lines[line - 1][column - 1 : column]
    if cause.startswith(REPEATS):
        what = "this table" if first.text == "[" else "a key"
        hint = "for each rule write [[check]] or [[block]], and " if first.text == "[" else ""
        return wrong(first.line, f"{what} is given twice (letter case aside); {hint}keep one")
    if not (found.isascii() and found.isprintable()):
        return wrong(line, f"not valid TOML: {found!a} is not a plain quote, dash or space")
    if cause.startswith(UNCLOSED):
        return wrong(last.line, f"not valid TOML: no comma or closing bracket after {last.text}")
    quote = next((token for token in _tokens(text) if token.text in ('"', "'")), None)
    if quote and (quote.line, quote.column) <= (line, column):
        line, cause = quote.line, "a quote is not closed"
    elif not match[2] and first.line < line:
        line, cause = first.line, "a bracket is not closed"
    elif first.line < line and cause == "Invalid value":
        cause += f"; put text in quotes, or close the [ of line {first.line}"
    elif cause == "Invalid value":
        cause += "; give a number, a list in [ ], or text in quotes"
    elif cause == "Invalid statement":
        cause = f"a line cannot start with {found}; write KEY = VALUE, [TABLE] or # COMMENT"
    return wrong(line, f"not valid TOML: {cause[0].lower()}{cause[1:]}")


def load(text: str) -> Node:
    try:
        document = tomllib.loads(_fold(text))
        return _Locator(text).node(document)
    except ValueError as error:
        raise _syntax_error(text, str(error)) from error
    except RecursionError as error:
        raise wrong(1, "lists or tables are nested too deeply for a policy") from error
