"""vmlinux and modules in one form: bytes at addresses, with every relocation applied."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables
from kofferdam.lifter.closed.pointer_flow import LinkedCode
from kofferdam.lifter.flow.graph import Alternative, SideEdges
from kofferdam.lifter.flow.linked_graph import LinkedGraph, Segment
from kofferdam.lifter.flow.module_graph import side_edges
from kofferdam.lifter.module import Module, Place, Target
from kofferdam.lifter.modules.escapes import DATA_SECTIONS
from kofferdam.lifter.vmlinux.kernel_data import PAGE_SIZE, core_data
from kofferdam.lifter.vmlinux.kernel_graph import kernel_graph

# Where a module is linked, and where its imports from other modules lead.
MODULE_BASE = 0xFFFFFFFFC0000000
UNKNOWN_IMPORT = MODULE_BASE - PAGE_SIZE
# The compiler folds constants into addresses, so that of `array[i - 1]` lies before the array.
LARGEST_FOLD = 1 << 20
# Tables that the build makes, and variables that the macros for static calls, tracing, dynamic
# debugging and security hooks do. Pointers to them abound, but only vmlinux has code to write them.
CORE_SECTIONS = (".orc_", "__bug_table")
CORE_VARIABLES = (
    *("__SCK__", "__tracepoint_", "__bpf_trace_tp_map_", "__UNIQUE_ID_ddebug", "print_fmt_"),
    *("trace_event_fields_", "trace_event_type_funcs_", "event_class_", "security_hook_active_"),
)


class Linked(NamedTuple):
    code: LinkedCode
    # The writable static variables, in the order of their addresses.
    variables: tuple[range, ...]
    exported: frozenset[int]
    # Where the variables start that are in CORE_SECTIONS or among CORE_VARIABLES.
    core_only: frozenset[int]


def _kernel_variables(kernel: Kernel) -> Iterator[range]:
    """kallsyms has no sizes, so each reaches to the next symbol."""
    for span in core_data(kernel):
        inside = sorted({symbol.address for symbol in kernel.symbols_in(span)})
        yield from map(range, inside, [*inside[1:], span.stop])


def link_kernel(kernel: Kernel, confined: frozenset[int]) -> Linked:
    graph = kernel_graph(kernel)
    core_only = {address for address, _, name in kernel.symbols if name.startswith(CORE_VARIABLES)}
    for segment in graph.segments:
        if segment.name.startswith(CORE_SECTIONS):
            span = range(segment.address, segment.address + len(segment.data))
            core_only.update(s.address for s in kernel.symbols_in(span))
    return Linked(
        LinkedCode(graph, kernel.btf.prototypes, confined),
        tuple(_kernel_variables(kernel)),
        frozenset(export.address for export in kernel.exports.values()),
        frozenset(core_only),
    )


class ModuleLinker:
    """Gives each section of a module pages of its own, with a gap before the next.

    Variables get a wide gap, so that an address with a constant folded in keeps to its section.
    """

    def __init__(self, kernel: Kernel, module: Module) -> None:
        self._kernel, self._module = kernel, module
        self._bases: list[int] = []
        end = MODULE_BASE
        for section in module.elf.sections:
            gap = LARGEST_FOLD * (section.name in DATA_SECTIONS)
            self._bases.append(elf.align_up(end + gap, PAGE_SIZE))
            end = self._bases[-1] + (section.size if section.is_loaded else 0) + gap + 1

    def address(self, target: Target) -> int:
        if isinstance(target, Place):
            is_placed = target.section < len(self._module.elf.sections)
            return (self._bases[target.section] if is_placed else 0) + target.offset
        export = self._kernel.exports.get(target.name)
        return (export.address if export else UNKNOWN_IMPORT) + target.addend

    def place(self, address: int) -> Place:
        section = bisect_right(self._bases, address) - 1
        return Place(section, address - self._bases[section])

    def _segment(self, index: int) -> Segment:
        section, base = self._module.elf.sections[index], self._bases[index]
        data = bytearray(section.data)
        for relocation in self._module.elf.relocations_of(index):
            size, at = elf.RELOCATION_SIZES.get(relocation.type, 0), relocation.offset
            value = self.address(self._module.target(relocation))
            value -= base + at if relocation.type in elf.PC_RELATIVE else 0
            data[at : at + size] = (value % (1 << 8 * size)).to_bytes(size, "little")
        return Segment(section.name, base, bytes(data), section.is_code)

    def _side_edges(self) -> SideEdges[int]:
        labels, fixups, alternatives = side_edges(self._kernel, self._module)
        return SideEdges(
            {self.address(at): self.address(to) for at, to in labels.items()},
            {self.address(at): self.address(to) for at, to in fixups.items()},
            [Alternative(*map(self.address, places)) for places in alternatives],
        )

    def link(self, kernel: LinkedGraph) -> Linked:
        """`kernel` is the graph of vmlinux, into which the module's imports lead."""
        module, sections = self._module, self._module.elf.sections
        segments = tuple(
            self._segment(index)
            for index, section in enumerate(sections)
            if section.is_loaded and section.name not in tables.SIDE_TABLES
        )
        symbols = [(s, self.address(Place(s.section, s.value))) for s in module.elf.symbols]
        functions = {segment.address: segment.name for segment in segments if segment.is_code}
        functions |= {
            address: s.name
            for s, address in symbols
            if s.type == elf.STT_FUNC and s.section != elf.SHN_UNDEF
        }
        data = {index for index, section in enumerate(sections) if section.name in DATA_SECTIONS}
        variables = {
            address: range(address, address + s.size)
            for s, address in symbols
            if s.type == elf.STT_OBJECT and s.size and s.section in data
        }
        return Linked(
            LinkedCode(LinkedGraph(segments, functions, self._side_edges(), kernel), lambda _: ()),
            tuple(variables[address] for address in sorted(variables)),
            frozenset(map(self.address, module.exports.values())),
            frozenset(address for s, address in symbols if s.name.startswith(CORE_VARIABLES)),
        )
