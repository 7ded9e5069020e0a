"""What `validate` aims its faults at and inspects, and where that lies in a guest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from kofferdam.bundle.manifest import Bundle
from kofferdam.inputs.tree import load_module
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import built_in
from kofferdam.lifter.module import THIS_MODULE
from kofferdam.rewriter.abi import GATEKEEPER
from kofferdam.support.errors import UnsupportedError
from kofferdam.validation.guests.guest import Guest
from kofferdam.validation.guests.machine import loaded_gatekeeper
from kofferdam.validation.validate.faults import Kind

# Numbers in the core's static data whose lowest bit may be wrong for a moment.
HARMLESS = ("vm_swappiness", "sysctl_vfs_cache_pressure")


class Target(NamedTuple):
    kind: Kind
    # A symbol of the kernel or the gatekeeper. With only `module`, the target is that module's
    # name.
    symbol: str = ""
    module: str = ""
    is_end: bool = False
    # The section and offset of a variable in `module`, to hit instead of the module's name.
    variable: tuple[str, int] | None = None
    # The access is expected to be allowed and reported.
    is_doubtful: bool = False


@dataclass
class Addresses:
    """Finds the run-time addresses of symbols in one guest."""

    guest: Guest
    kernel: Kernel
    bundle: Bundle
    timeout: float

    @cached_property
    def _slide(self) -> int:
        line = self.guest.run("grep -m1 ' _stext$' /proc/kallsyms", self.timeout)
        return int(line.split()[0], 16) - self.kernel.text.start

    def _section(self, module: str, name: str) -> int:
        return int(self.guest.read(f"/sys/module/{module}/sections/{name}"), 16)

    @cached_property
    def _gatekeeper(self) -> Path:
        return loaded_gatekeeper(self.guest, self.bundle)

    def of_monitor(self, name: str) -> range:
        file = load_module(self._gatekeeper).module.elf
        symbol = next(symbol for symbol in file.symbols if symbol.name == name)
        start = self._section(GATEKEEPER, file.sections[symbol.section].name) + symbol.value
        return range(start, start + symbol.size)

    def of_kernel(self, name: str) -> int:
        return self.kernel.address(name) + self._slide

    def of(self, target: Target) -> int:
        """A target's address.

        The last bytes of a module's name and of kofferdam_watched are unused.
        """
        if target.module == GATEKEEPER:
            return self.of_monitor(target.symbol)[-1]
        if target.variable:
            return self._section(target.module, target.variable[0]) + target.variable[1]
        if target.module:
            name = self.kernel.field("module", "name")
            return self._section(target.module, THIS_MODULE) + name.offset + name.size - 1
        if not target.symbol:
            return 0
        start = self.kernel.address(target.symbol)
        return (self.kernel.end_of(start) - 1 if target.is_end else start) + self._slide


def core_variable(kernel: Kernel) -> str:
    for name in HARMLESS:
        if len(kernel.addresses(name)) == 1:
            return name
    raise UnsupportedError(f"the kernel has no {HARMLESS[0]} to aim a stray write at")


def module_files(state: Mapping[str, Any]) -> list[str]:
    """A compartment's module files. Built-in code has no static data with the compartment's key."""
    return [name for name in state["modules"] if not name.startswith(built_in.PREFIX)]
