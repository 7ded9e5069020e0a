"""The control-flow graph of a module's file, whose addresses are Places."""

from __future__ import annotations

from functools import cached_property

from iced_x86 import Instruction

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables
from kofferdam.lifter.code import Code
from kofferdam.lifter.flow.graph import Alternative, Flow, Graph, Node, SideEdges
from kofferdam.lifter.module import Import, Module, Place
from kofferdam.lifter.switches import Switch, switches

# Stands for the destination of a table's entry that leads out of the module. It has no node.
NOWHERE = Place(elf.SHN_UNDEF, 0)


def _edges(kernel: Kernel, module: Module, table: str) -> dict[Place, Place]:
    found = {}
    for entry in tables.entries(kernel, module, table):
        source, to = entry.fields.get(tables.SOURCE), entry.fields.get(tables.DESTINATION)
        if isinstance(source, Place):
            found[source] = to if isinstance(to, Place) else NOWHERE
    return found


def side_edges(kernel: Kernel, module: Module) -> SideEdges[Place]:
    return SideEdges(
        _edges(kernel, module, tables.JUMP_LABELS),
        _edges(kernel, module, tables.EXCEPTIONS),
        [
            Alternative(original, original.plus(room), replacement, replacement.plus(size))
            for original, room, replacement, size in tables.alternatives(kernel, module)
        ],
    )


class ModuleGraph(Graph[Place]):
    def __init__(self, code: Code, side: SideEdges[Place]) -> None:
        super().__init__(side)
        self.code = code
        # Of two names for one function, the first is the one in its source.
        symbols = (s for s in reversed(code.module.elf.symbols) if s.type == elf.STT_FUNC)
        self._names = {Place(s.section, s.value): s.name for s in symbols}

    @cached_property
    def switches(self) -> dict[Place, Switch]:
        return switches(self.code)

    def name(self, target: Place | Import | None) -> str:
        if isinstance(target, Import):
            return "" if target.addend else target.name
        return self._names.get(target, "") if target else ""

    def _decode(self, at: Place) -> Node[Place] | None:
        insn = self.code.at(at)
        if insn is None:
            return None
        _, op, references = insn
        return self._link(at, op, at.plus(op.len), insn.branch_target if references else None)

    def _cases(self, at: Place, op: Instruction) -> tuple[Flow, tuple[Place, ...]]:
        switch = self.switches.get(at)
        return (Flow.STAYS, tuple(dict.fromkeys(switch.cases))) if switch else (Flow.UNKNOWN, ())


def module_graph(kernel: Kernel, code: Code) -> ModuleGraph:
    return ModuleGraph(code, side_edges(kernel, code.module))
