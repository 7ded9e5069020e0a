"""Progress and warnings, on standard error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from kofferdam.support.errors import printable

CONSOLE = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    CONSOLE.print(printable(message))


def warn(message: str) -> None:
    say(f"warning: {message}")


@contextmanager
def steps(total: int) -> Iterator[Callable[[str], None]]:
    """Yield a function to call as each step begins: a bar on a terminal, and else a line each."""
    numbers = count(1)
    if not CONSOLE.is_terminal:
        yield lambda title: say(f"[{next(numbers)}/{total}] {title}")
        return
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=CONSOLE, transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda title: bar.update(
            task, description=printable(title), completed=next(numbers) - 1
        )
