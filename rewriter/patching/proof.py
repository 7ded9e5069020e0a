"""Prove that two short pieces of code are equivalent, as proof_engine.py defines it."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from kofferdam.support import cache

# (address, code) pieces. Execution starts at the first one's address.
Program = tuple[tuple[int, bytes], ...]

# angr pins its own parts, and z3.
LIBRARIES = ("angr", "iced-x86")
LOGGERS = ("angr", "archinfo", "claripy", "cle", "pyvex")


@functools.cache
def _identity() -> str:
    sources = sorted(Path(__file__).parent.glob("proof*.py"))
    return cache.digest(*map(Path.read_bytes, sources), *map(version, LIBRARIES))


@functools.cache
def _prover() -> Callable[[Program, Program], bool]:
    """Import the prover on the first cache miss, since importing angr takes seconds."""
    for logger in map(logging.getLogger, LOGGERS):
        logger.addHandler(logging.NullHandler())
        logger.propagate = False
    handlers = logging.root.handlers[:]
    with warnings.catch_warnings(action="ignore"):
        from kofferdam.rewriter.patching.proof_engine import prove
    logging.root.handlers[:] = handlers
    return prove


def proves_equal(before: Program, after: Program) -> bool:
    """Whether, from any state, both leave at one address with equal registers, flags and memory.

    False also means that it could not be decided.
    """
    return cache.remember("proof", (_identity(), before, after), lambda: _prover()(before, after))
