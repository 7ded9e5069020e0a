"""Find the one function that a policy means by a name. Nothing is picked by guesswork."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from kofferdam.kallsyms.btf import Signature
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.module import Module, Place, canonical
from kofferdam.lifter.modules import stack
from kofferdam.sgt.policy.toml import wrong
from kofferdam.sgt.policy.values import Pattern, spelling, suggestion
from kofferdam.sgt.resolve.hook_sites import (
    VMLINUX,
    ModuleCode,
    Site,
    Vmlinux,
    is_declared,
    stem,
)
from kofferdam.support.errors import InputError, some

REFERENCE = re.compile(r"(?:([\w-]+):)?([\w$][\w.$]*)(?:#([0-9]{1,4}))?", re.ASCII)

Owner = Vmlinux | ModuleCode


class ModuleIndex(Protocol):
    """All the modules of the inputs."""

    def names(self) -> Collection[str]: ...

    def load(self, name: str) -> Module: ...

    def defining(self, function: str) -> Sequence[str]:
        """The modules with a function whose name, up to its first ".", is this."""

    def importing(self, symbol: str) -> Sequence[str]: ...

    def functions(self) -> Iterable[str]: ...


class Symbol(NamedTuple):
    owner: Owner
    name: str
    place: Place
    # The function's number among those of this name in its owner, from 1; 0 if it is the only one.
    rank: int

    @property
    def label(self) -> str:
        """The name that identifies this function unambiguously in a policy."""
        return f"{self.owner.name}:{self.name}" + (f"#{self.rank}" if self.rank else "")

    @property
    def is_clone(self) -> bool:
        return "." in self.name

    @property
    def is_cold(self) -> bool:
        return "cold" in self.name.split(".")[1:]


class Function(NamedTuple):
    symbol: Symbol
    site: Site
    signature: Signature | None
    slots: int
    # The compiler's clones of the function, which a rule on it does not cover.
    clones: tuple[Symbol, ...]

    @property
    def label(self) -> str:
        return self.symbol.label

    @property
    def why_untyped(self) -> str:
        if self.symbol.is_clone:
            return f"{self.label} is a compiler's clone, which has no prototype"
        if self.symbol.rank:
            return f"BTF does not tell {self.label} from its namesakes"
        return f"{self.label} has no BTF"


def _labels(symbols: Iterable[Symbol]) -> str:
    return some([f'"{symbol.label}"' for symbol in symbols])


def _symbols(owner: Owner, source_name: str) -> list[Symbol]:
    pairs = list(dict.fromkeys(owner.named(source_name)))
    found = []
    for name, place in pairs:
        namesakes = [at for other, at in pairs if other == name]
        rank = namesakes.index(place) + 1 if len(namesakes) > 1 else 0
        found.append(Symbol(owner, name, place, rank))
    return found


def _signature(symbol: Symbol, site: Site) -> Signature | None:
    """The function's prototype, if certain. BTF has no addresses to tell namesakes apart by."""
    btf = symbol.owner.btf
    if btf is None or symbol.is_clone or symbol.rank:
        return None
    found = list(btf.signatures(symbol.name))
    may_be_assembly = site.probed and not is_declared(btf, symbol.name)
    return found[0] if len(found) == 1 and not may_be_assembly else None


def _slots(symbol: Symbol, signature: Signature | None) -> int:
    btf = symbol.owner.btf
    if btf and signature:
        slots = stack.prototype_slots(btf.prototypes(symbol.name))
    else:
        slots = symbol.owner.slots(symbol.place)
    return stack.OPEN_ENDED if slots is None else slots


class Finder:
    def __init__(self, kernel: Kernel, index: ModuleIndex) -> None:
        self.index = index
        self.vmlinux = Vmlinux(kernel)
        self._modules: dict[str, ModuleCode] = {}

    def _module(self, name: str) -> ModuleCode:
        if name not in self._modules:
            self._modules[name] = ModuleCode(self.vmlinux, self.index.load(name))
        return self._modules[name]

    def _owner(self, name: str, line: int) -> Owner:
        if name.lower() == VMLINUX:
            return self.vmlinux
        real = spelling(canonical(name), self.index.names())
        if real is None:
            way_out = suggestion(name, (VMLINUX, *self.index.names()))
            raise wrong(line, f"no module {name} (what is built in is in {VMLINUX}){way_out}")
        return self._module(real)

    def _family(self, owner: Owner | None, name: str) -> list[Symbol]:
        """Every symbol that comes from a function of this name."""
        if owner:
            return _symbols(owner, stem(name))
        modules = map(self._module, sorted(self.index.defining(stem(name))))
        owners: list[Owner] = [self.vmlinux, *modules]
        return [symbol for each in owners for symbol in _symbols(each, stem(name))]

    def _respell(self, owner: Owner | None, name: str, line: int) -> str:
        """The real name of a function that was not found as it is written."""
        known = {stem(pair[0]) for pair in (owner or self.vmlinux).functions}
        if owner is None:
            known.update(map(stem, self.index.functions()))
        if real := spelling(stem(name), known):
            return real + name[len(real) :]
        if owner and (elsewhere := self._family(None, name)):
            raise wrong(line, f"{owner.name} has no function {name}; there is {_labels(elsewhere)}")
        where = owner.name if owner else "the kernel or its modules"
        way_out = suggestion(name, sorted(known)) or "; name a function that calls it"
        raise wrong(line, f"no function {name} in {where} (an inlined one has no symbol){way_out}")

    def _pick(self, family: list[Symbol], name: str, rank: str | None, line: int) -> Symbol:
        name = spelling(name, [symbol.name for symbol in family]) or name
        named = [symbol for symbol in family if symbol.name == name]
        if not named:
            entries = _labels(symbol for symbol in family if not symbol.is_cold)
            cause = "does not exist" if "." in name else "exists only as the compiler's clones"
            raise wrong(line, f"{name} {cause}; name each that you mean: {entries}")
        picked = [s for s in named if rank is None or int(rank) == (s.rank or 1)]
        if not picked:
            raise wrong(line, f"there is no {name}#{rank}; there is {_labels(named)}")
        if len(picked) > 1 or len({symbol.owner for symbol in named}) > 1:
            cause = f"{len(named)} functions are named {name}"
            raise wrong(line, f"{cause}; name each that you mean: {_labels(named)}")
        return picked[0]

    def find(self, reference: Pattern) -> Function:
        text, line = reference
        match = REFERENCE.fullmatch(text)
        if match is None:
            forms = '"NAME", "MODULE:NAME" or "MODULE:NAME#2", with no glob'
            raise wrong(line, f'"{text}" does not name a function; write {forms}')
        owner, name = self._owner(match[1], line) if match[1] else None, match[2]
        family = self._family(owner, name)
        if not family:
            name = self._respell(owner, name, line)
            family = self._family(owner, name)
        symbol = self._pick(family, name, match[3], line)
        if symbol.is_cold:
            whole = symbol.name.partition(".cold")[0]
            raise wrong(
                line, f"{symbol.label} is a part of {whole}, and is never called; name that"
            )
        try:
            site = symbol.owner.site(symbol.place)
        except InputError as error:
            raise wrong(line, f"{symbol.label} {error}") from error
        signature = _signature(symbol, site)
        clones = tuple(s for s in family if s.is_clone and not s.is_cold and s != symbol)
        return Function(symbol, site, signature, _slots(symbol, signature), clones)
