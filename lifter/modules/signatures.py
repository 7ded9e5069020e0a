"""What a function's C type says about how it can report an error."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from kofferdam.kallsyms.btf import AGGREGATES, POINTER_SIZE, Btf, CType, Kind


class Returns(Enum):
    VOID = auto()
    SIGNED = auto()
    POINTER = auto()
    # A structure or union that does not fit in rax.
    STRUCTURE = auto()
    # A bool, an enum or an unsigned number.
    OTHER = auto()


class Signature(NamedTuple):
    returns: Returns
    # The structures that its parameters point to, and those of them that it may write.
    sees: frozenset[str]
    holds: frozenset[str]


def _returns(result: CType) -> Returns:
    if result.kind is Kind.VOID:
        return Returns.VOID
    if result.kind is Kind.PTR:
        return Returns.POINTER
    if result.kind in AGGREGATES and result.size > POINTER_SIZE:
        return Returns.STRUCTURE
    return Returns.SIGNED if result.kind is Kind.INT and result.signed else Returns.OTHER


def signatures(btf: Btf, function: str) -> tuple[Signature, ...]:
    """A signature for each function of this name; static functions can share a name."""
    found = []
    for arguments, result, _ in btf.signatures(function):
        targets = (btf.describe(type_.inner) for _, type_ in arguments if type_.kind is Kind.PTR)
        names = [(t.name.removeprefix("struct "), t.is_const) for t in targets]
        sees, holds = (name for name, _ in names), (name for name, const in names if not const)
        found.append(Signature(_returns(result), frozenset(sees), frozenset(holds)))
    return tuple(found)
