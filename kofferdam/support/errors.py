"""The errors that reach a user, each with its exit status."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class KofferdamError(Exception):
    """A check or comparison failed."""

    status = 1


class InputError(KofferdamError):
    """Wrong usage, or an input that cannot be used."""

    status = 2


class UnsupportedError(KofferdamError):
    """The input is sound, but this kernel, module or machine cannot do what was asked."""

    status = 3


def printable(text: str) -> str:
    """Escape control characters, so that a name from a binary cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def some(names: Sequence[str], shown: int = 8) -> str:
    """Join the first few names for a message, and count the rest."""
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Name the file in errors raised while parsing it.

    The parsers index straight into the bytes, so an offset that points nowhere arrives here as
    one of Python's own look-up errors. With None for a name, errors name their own place.
    """
    prefix = "" if name is None else f"{name}: "
    try:
        yield
    except KofferdamError as error:
        raise type(error)(f"{prefix}{error}") from error
    except OSError as error:
        raise InputError(f"{prefix}{error.strerror or error}") from error
    except MemoryError as error:
        raise InputError(f"{prefix}there is not enough memory to read it") from error
    except (struct.error, LookupError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{prefix}damaged ({error}); copy it again from its package") from error
