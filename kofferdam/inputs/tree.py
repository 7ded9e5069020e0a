"""A kernel's module tree: which file holds each module, and what the modules need and define."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from kofferdam.inputs import depmod
from kofferdam.inputs.depmod import module_name
from kofferdam.inputs.files import read_file
from kofferdam.kallsyms import elf
from kofferdam.lifter.code import PREFIX_SYMBOLS
from kofferdam.lifter.module import Module, canonical, parse_module
from kofferdam.sgt.policy.values import suggestion
from kofferdam.support import cache
from kofferdam.support.errors import InputError, KofferdamError, reading


class Source(NamedTuple):
    path: Path
    module: Module


class Facts(NamedTuple):
    name: str
    depends: tuple[str, ...]
    # Function names, without the suffixes that the compiler gives to clones.
    functions: frozenset[str]
    imports: frozenset[str]


def load_module(path: Path) -> Source:
    with reading(path):
        return Source(path.absolute(), parse_module(read_file(path)))


@dataclass
class ModuleTree:
    folder: Path
    paths: dict[str, Path]
    built_in: frozenset[str]
    _loaded: dict[str, Source] = field(default_factory=dict)

    @classmethod
    def scan(cls, folder: Path, *others: Path, weak: Sequence[Path] = ()) -> ModuleTree:
        """Index a modules folder.

        `others` hold more modules of that release, from other packages.
        """
        if not folder.is_dir():
            raise InputError(
                f"{folder}: no such folder; --modules takes a lib/modules/RELEASE folder"
            )
        folders = [path.absolute() for path in (folder, *others)]
        rows = (row for path in folders for row in depmod.rows(path / "modules.builtin"))
        built_in = filter(None, (module_name(Path(row[0]).name) for row in rows))
        return cls(folders[0], depmod.choose(folders, weak), frozenset(built_in))

    def add(self, path: Path) -> str:
        """Use a file from elsewhere, in place of any module of the same name."""
        source = load_module(path)
        name = source.module.name
        if name in self._loaded and not self._loaded[name].path.samefile(path):
            raise InputError(f"{path}: a second file for module {name}; give only one")
        self.paths[name], self._loaded[name] = source.path, source
        for stale in ("_digests", "facts"):
            vars(self).pop(stale, None)
        return name

    def load(self, name: str) -> Source:
        if name not in self._loaded:
            source = load_module(self.paths[name])
            if source.module.name != name:
                raise InputError(
                    f"{source.path}: holds module {source.module.name}; give it by its path"
                )
            self._loaded[name] = source
        return self._loaded[name]

    def closure(self, names: Iterable[str]) -> dict[str, Source]:
        """These modules and all that they depend on, each after its dependencies."""
        found: dict[str, Source] = {}

        def visit(name: str, chain: tuple[str, ...]) -> None:
            if name in chain:
                raise InputError(f"{self.paths[name]}: depends on itself, through {chain[-1]}")
            if name not in self.paths and not chain:
                raise self._absent(name)
            if name not in self.paths:
                raise InputError(
                    f"{self.paths[chain[-1]]}: needs module {name}, which is not in {self.folder}"
                )
            if name not in found:
                source = self.load(name)
                for needed in source.module.depends:
                    visit(needed, (*chain, name))
                found[name] = source

        for name in sorted(names):
            visit(name, ())
        return found

    def _absent(self, name: str) -> InputError:
        nearest = suggestion(canonical(name), self.paths)
        return InputError(f"no module {name} in {self.folder}{nearest}")

    def match(self, pattern: str) -> list[str]:
        """The modules that a name or glob means. Only a glob may mean none."""
        name = re.sub(r"\[[^]]*\]|-", lambda m: canonical(m[0]) if m[0] == "-" else m[0], pattern)
        if any(character in name for character in "*?["):
            exact = [other for other in self.paths if fnmatchcase(other, name)]
            return sorted(exact or (o for o in self.paths if fnmatchcase(o.lower(), name.lower())))
        if name in self.paths:
            return [name]
        # xt_MARK and xt_mark can both be there.
        alike = sorted(other for other in self.paths if other.lower() == name.lower())
        if len(alike) == 1:
            return alike
        if alike:
            raise InputError(f"{pattern} could be {' or '.join(alike)}; write one of those")
        if name.lower() in map(str.lower, self.built_in):
            raise InputError(f"{pattern} is built into this kernel; only modules can be isolated")
        raise self._absent(pattern)

    def dependents(self, names: set[str]) -> list[str]:
        """Modules that need one of these."""
        if rows := depmod.rows(self.folder / "modules.dep"):
            needs = ([module_name(Path(word).name) or "" for word in row] for row in rows)
            return sorted({row[0] for row in needs if names & set(row[1:])} - names)
        return sorted({n for n, facts in self.facts.items() if names & {*facts.depends}} - names)

    @cached_property
    def _digests(self) -> dict[Path, str | None]:
        return {path: _file_digest(path) for path in self.paths.values()}

    @property
    def digest(self) -> str:
        """A digest of every module's name and content."""
        return cache.digest(sorted((n, self._digests[path]) for n, path in self.paths.items()))

    @cached_property
    def facts(self) -> dict[str, Facts]:
        """The facts of each readable module. They are cached, as unpacking all takes seconds."""
        paths = sorted(path for path in self.paths.values() if path.is_relative_to(self.folder))

        def read() -> list[Facts | None]:
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                return list(pool.map(_facts, paths))

        digests = tuple(self._digests[path] for path in paths)
        known = dict(zip(paths, cache.stage("modules", digests, read), strict=True))
        found = ((n, known[p] if p in known else _facts(p)) for n, p in sorted(self.paths.items()))
        return {name: facts for name, facts in found if facts and facts.name == name}


@dataclass(frozen=True)
class TreeIndex:
    """The functions of a tree's modules, as a policy's names are looked up in them."""

    tree: ModuleTree

    def names(self) -> Collection[str]:
        return self.tree.paths.keys()

    def load(self, name: str) -> Module:
        return self.tree.load(name).module

    def defining(self, function: str) -> Sequence[str]:
        return [name for name, facts in self.tree.facts.items() if function in facts.functions]

    def importing(self, symbol: str) -> Sequence[str]:
        return [name for name, facts in self.tree.facts.items() if symbol in facts.imports]

    def functions(self) -> Iterable[str]:
        return sorted({name for facts in self.tree.facts.values() for name in facts.functions})


def _file_digest(path: Path) -> str | None:
    try:
        return cache.digest(read_file(path))
    except (OSError, InputError):
        return None


def _facts(path: Path) -> Facts | None:
    try:
        module = load_module(path).module
    except KofferdamError:  # a bad module that nobody asked for is not this run's concern
        return None
    names = (symbol.name for symbol in module.elf.symbols if symbol.type == elf.STT_FUNC)
    functions = (name.partition(".")[0] for name in names if not name.startswith(PREFIX_SYMBOLS))
    return Facts(module.name, module.depends, frozenset(functions), frozenset(module.imports))
