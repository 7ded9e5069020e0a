"""The static calls of vmlinux that can be set only to functions that its code names."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from iced_x86 import Instruction, Mnemonic, Register

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import x86
from kofferdam.lifter.vmlinux.core import IMMEDIATES

KEY = "__SCK__"
UPDATE = "__static_call_update"


def _sets_only_constants(body: Sequence[Instruction], register: int) -> bool:
    writes = [op for op in body if register in x86.written_registers(op)]
    return bool(writes) and all(
        (op.mnemonic == Mnemonic.MOV and op.op1_kind in IMMEDIATES)
        or (op.mnemonic == Mnemonic.XOR and op.op0_register == op.op1_register)
        for op in writes
    )


class StaticCalls:
    """Pass every function to see() and every pointer in data to lose(), then ask known()."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._update = kernel.addresses(UPDATE)
        self._names = {s.address: s.name for s in kernel.symbols if s.name.startswith(KEY)}
        self._targets: dict[int, set[int]] = {key: set() for key in self._names}
        self.lose([export.address for export in kernel.exports.values()])

    def lose(self, addresses: Collection[int]) -> None:
        """Forget the keys at these addresses: code that does not name them can set them."""
        for key in self._targets.keys() & addresses:
            del self._targets[key]

    def see(self, body: Sequence[Instruction], named: set[int]) -> None:
        """Record what a function sets static calls to. `named` has the addresses that it takes."""
        if not (keys := self._targets.keys() & named):
            return
        updates = any(op.near_branch_target in self._update for op in body)
        if updates and _sets_only_constants(body, Register.RDX):
            for key in keys:
                self._targets[key] |= named
        else:
            self.lose(keys)

    def known(self) -> dict[int, set[int]]:
        """For each trampoline whose key is still tracked, the addresses that it may be set to."""
        return {
            trampoline: targets
            for key, targets in self._targets.items()
            for trampoline in self._kernel.addresses(self._names[key].replace(KEY, x86.STATIC_CALL))
        }
