"""`make scale`: how the time and memory of `retrofit` grow with the number of modules."""

from __future__ import annotations

import random
import sys
from typing import NamedTuple

from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.inputs.tree import ModuleTree
from kofferdam.pipeline import screen
from kofferdam.support import host, progress
from kofferdam.validation.guests.stock import StockKernel, kernel_list
from tools.benchmark import KOFFERDAM, timed

COUNTS = (16, 160, 1000)
# The most that a MiB of code may cost in the last step, as a multiple of its cost in the first.
LIMIT = 1.5
MIB = 1 << 20


class Point(NamedTuple):
    code: float
    seconds: float
    memory: float


def _measure(stock: StockKernel, tree: ModuleTree, names: list[str]) -> Point:
    """Retrofit these modules with an empty cache."""
    progress.say(f"Retrofitting {len(names)} modules")
    sections = (section for name in names for section in tree.load(name).module.elf.sections)
    code = sum(section.size for section in sections if section.is_code) / MIB
    with host.scratch() as folder:
        options = ("--kernel", stock.vmlinuz, "--isolate", ",".join(names), "-o", folder / "bundle")
        return Point(code, *timed(*KOFFERDAM, "retrofit", *options, cache=folder / "cache"))


def main() -> int:
    stock = StockKernel.fetch(kernel_list()[-1])
    tree = ModuleTree.scan(stock.modules)
    names = sorted(tree.paths.keys() - screen.obstacles(KernelFile(stock.vmlinuz), tree).keys())
    random.Random(0).shuffle(names)
    few, some, many = points = [_measure(stock, tree, names[:count]) for count in COUNTS]
    for count, (code, seconds, memory) in zip(COUNTS, points, strict=True):
        print(f"{count} modules, {code:.1f} MiB of code: {seconds:.0f} s, {memory:.0f} MiB")
    missed = False
    for index, what in enumerate(Point._fields[1:], 1):
        first, last = (
            (b[index] - a[index]) / (b.code - a.code) for a, b in ((few, some), (some, many))
        )
        missed |= (is_over := last > LIMIT * first)
        print(f"{what} for each MiB of code: {first:.1f}, then {last:.1f}{', MISSED' * is_over}")
    return missed


if __name__ == "__main__":
    sys.exit(main())
