"""Who provides each symbol that a module imports, and what is known about it."""

from __future__ import annotations

from collections.abc import Iterable

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.btf import Btf, Prototype
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.module import Module, Place
from kofferdam.lifter.modules.crossings import module_btf
from kofferdam.lifter.modules.stack import prototype_slots
from kofferdam.lifter.vmlinux.core import CoreCode
from kofferdam.lifter.x86 import STATIC_CALL


class Providers:
    """The exports of a kernel and of a set of its modules."""

    def __init__(
        self, kernel: Kernel, modules: Iterable[Module], core: CoreCode | None = None
    ) -> None:
        """Pass `core` to share its cached analyses of the kernel's functions."""
        self.kernel = kernel
        self.core = core or CoreCode(kernel)
        self._exporters = {name: module for module in modules for name in module.exports}
        self._btf: dict[str, Btf | None] = {}
        self._slots: dict[str, int | None] = {}

    def module_of(self, name: str) -> Module | None:
        return self._exporters.get(name)

    def crc_of(self, name: str) -> int | None:
        if export := self.kernel.exports.get(name):
            return export.crc
        module = self.module_of(name)
        return module.crcs.get(name) if module else None

    def core_function(self, name: str) -> int | None:
        export = self.kernel.exports.get(name)
        return export.address if export and export.address in self.kernel.text else None

    def prototypes(self, name: str) -> tuple[Prototype, ...]:
        module = self.module_of(name)
        if module is None:
            return self.kernel.btf.prototypes(name) if name in self.kernel.exports else ()
        if module.name not in self._btf:
            self._btf[module.name] = module_btf(self.kernel, module)
        btf = self._btf[module.name]
        return btf.prototypes(name) if btf else ()

    def stack_slots(self, name: str) -> int | None:
        """Stack slots that a function takes; None if only its caller can tell."""
        if name not in self._slots:
            self._slots[name] = self._stack_slots(name)
        return self._slots[name]

    def _stack_slots(self, name: str) -> int | None:
        if prototypes := self.prototypes(name):
            return prototype_slots(prototypes)
        function = self.core_function(name)
        if function is not None and name.startswith(STATIC_CALL):
            default = self.core.static_call_default(function)
            return prototype_slots(self.kernel.btf.prototypes(default))
        return 0 if function is not None and self.core.ignores_stack(function) else None

    def writable_size(self, name: str) -> int:
        """The size of an exported static variable; 0 if the symbol is anything else."""
        if export := self.kernel.exports.get(name):
            static = export.address in self.kernel.between("_sdata", "_end")
            return self.kernel.end_of(export.address) - export.address if static else 0
        module = self.module_of(name)
        place = module.exports[name] if module else None
        if module is None or not isinstance(place, Place):
            return 0
        section = module.elf.sections[place.section]
        if not section.flags & elf.SHF_WRITE or section.name.startswith(".data..percpu"):
            return 0
        return max((s.size for s in module.elf.symbols if (s.section, s.value) == place), default=0)
