"""Reachability in a graph that is given as a function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from typing import TypeVar

T = TypeVar("T")


def reachable(
    roots: Iterable[T], successors: Callable[[T], Set[T]], until: T | None = None
) -> set[T]:
    """The roots and all that they lead to. The search stops early once it has found `until`."""
    pending = list(roots)
    found = set(pending)
    while pending and until not in found:
        more = successors(pending.pop()) - found
        found |= more
        pending += more
    return found
