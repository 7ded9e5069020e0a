"""Read a policy file."""

from __future__ import annotations

import difflib
import re
import tomllib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kofferdam.errors import InputError
from kofferdam.lifter.module import NAME, canonical

FORMAT = 1
RESERVED_NAMES = ("core", "monitor", "all")


class Pattern(NamedTuple):
    """A module's name or a glob, and where the policy gives it."""

    text: str
    line: int


class Group(NamedTuple):
    name: str
    modules: tuple[Pattern, ...]


@dataclass(frozen=True)
class Policy:
    groups: tuple[Group, ...] = ()
    text: str = f"format = {FORMAT}\n"


def suggestion(name: str, valid: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name.lower(), list(valid), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


class _Reader:
    def __init__(self, text: str) -> None:
        self.lines = [line.partition("#")[0] for line in text.split("\n")]

    def line_of(self, word: str, start: int = 1) -> int:
        """tomllib keeps no positions, so look for the first mention from `start` on."""
        mention = re.compile(rf"(?<![\w-]){re.escape(word)}(?![\w-])")
        numbers = range(start, len(self.lines) + 1)
        return next((n for n in numbers if mention.search(self.lines[n - 1])), start)

    def table(
        self, value: object, name: str, keys: Collection[str] | None, line: int
    ) -> dict[str, object]:
        if not isinstance(value, dict):
            raise InputError(f"line {line}: {name} must be a table, as in [compartment.NAME]")
        for key in value:
            if keys is not None and key not in keys:
                way_out = suggestion(key, keys) or f"; the keys here are {', '.join(keys)}"
                raise InputError(f"line {self.line_of(key, line)}: unknown key {key}{way_out}")
        return value

    def group(self, name: str, value: object, start: int) -> Group:
        line = self.line_of(name, start)
        if not NAME.fullmatch(canonical(name)) or name.lower() in RESERVED_NAMES:
            raise InputError(
                f"line {line}: {name!r} cannot name a compartment; use up to 55 letters, digits, "
                f"- and _, and none of {', '.join(RESERVED_NAMES)}"
            )
        modules = self.table(value, f"compartment.{name}", ("modules",), line).get("modules")
        line = self.line_of("modules", line)
        if not (isinstance(modules, list) and modules and all(isinstance(m, str) for m in modules)):
            raise InputError(f'line {line}: compartment {name} needs modules = ["NAME", ...]')
        return Group(name, tuple(Pattern(m, self.line_of(m, line)) for m in modules))


def parse_policy(data: bytes) -> Policy:
    try:
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
        document = tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: not UTF-8 text; save the policy as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"not valid TOML: {error}") from error
    reader = _Reader(text)
    version = document.get("format")
    if version is not None and (type(version) is not int or version != FORMAT):
        line = reader.line_of("format")
        raise InputError(
            f"line {line}: format is {version!r}, but this release reads format = {FORMAT}"
        )
    reader.table(document, "the policy", ("format", "compartment"), 1)
    if version is None:
        raise InputError(f"line 1: the policy must start with format = {FORMAT}")
    start = reader.line_of("compartment")
    compartments = reader.table(document.get("compartment", {}), "compartment", None, start)
    return Policy(tuple(reader.group(n, value, start) for n, value in compartments.items()), text)
