"""Check and use the BTF and the System.map that a vendor ships apart from an image."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.kallsyms.table import KernelSymbol
from kofferdam.support.errors import InputError

MAP_LINE = re.compile(r"^([0-9a-f]{16}) ([\w?]) (\S+)\r?$", re.MULTILINE)
# kallsyms would not list these: constants, and what only the linker needs.
UNLISTED_KINDS = "aANUw"


def with_map(listed: Sequence[KernelSymbol], text: str) -> tuple[KernelSymbol, ...]:
    """The symbols of kallsyms, and the others of a System.map that agrees with them."""
    mapped = [KernelSymbol(int(at, 16), kind, name) for at, kind, name in MAP_LINE.findall(text)]
    places = {(symbol.address, symbol.name) for symbol in mapped}
    if len(mapped) < len(listed) // 2:
        raise InputError(
            f"has {len(mapped)} symbols, where the kernel has {len(listed)}; Debian ships a stub, "
            "and the true System.map in its -dbg package"
        )
    for address, kind, name in listed:
        if kind == "T" and (address, name) not in places:
            raise InputError(f"is of another build: it does not have {name} at {address:#x}")
    known = {(symbol.address, symbol.name) for symbol in listed}
    more = (
        s for s in mapped if s.kind not in f"{UNLISTED_KINDS}t" and (s.address, s.name) not in known
    )
    return tuple(sorted((*listed, *more), key=lambda symbol: symbol.address))


def check_types(kernel: Kernel) -> None:
    """Types have no build ID, so check that they describe what the image holds."""

    def holds(symbol: str, *path: str) -> bytes:
        field = kernel.field(*path)
        return kernel.read(kernel.address(symbol) + field.offset, field.size)

    def points_to(address: int, symbol: str, *path: str) -> bool:
        return holds(symbol, *path) == address.to_bytes(8, "little")

    task = kernel.address("init_task")
    if not (
        holds("init_task", "task_struct", "comm").startswith(b"swapper")
        and points_to(task, "init_task", "task_struct", "real_parent")
        and points_to(kernel.address("init_signals"), "init_task", "task_struct", "signal")
        and points_to(kernel.address("init_top_pgt"), "init_mm", "mm_struct", "pgd")
    ):
        raise InputError(
            "its types are those of another build; give the file that belongs to this kernel"
        )
