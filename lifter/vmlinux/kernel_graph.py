"""The control-flow graph of vmlinux."""

from __future__ import annotations

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.flow.graph import SideEdges
from kofferdam.lifter.flow.linked_graph import LinkedGraph, Segment
from kofferdam.lifter.module import Place
from kofferdam.lifter.vmlinux.kernel_text import KernelText

# The graph knows these by name, so no alias may hide them.
THUNKS = (x86.RETURN_THUNK, x86.FENTRY, x86.PARAVIRT_PLACEHOLDER)


def _functions(kernel: Kernel, segments: list[Segment]) -> dict[int, str]:
    spans = (range(s.address, s.address + len(s.data)) for s in segments if s.is_code)
    found = {address: name for span in spans for address, _, name in kernel.symbols_in(span)}
    # A function can have several names, and modules know it by the exported one.
    found |= {e.address: name for name, e in kernel.exports.items() if e.address in found}
    return found | {address: name for name in THUNKS for address in kernel.addresses(name)}


def kernel_graph(kernel: Kernel) -> LinkedGraph:
    text = KernelText(kernel)
    segments = [
        Segment(section.name, section.address, section.data, section.is_code)
        for section in kernel.vmlinux.sections
        if section.is_loaded and section.data
    ]
    fixups = {
        text.base + place.offset: text.base + fixup.offset
        for place, entry in text.exceptions.items()
        if isinstance(fixup := entry.fields[tables.DESTINATION], Place)
    }
    side = SideEdges(text.labels, fixups, text.alternatives())
    return LinkedGraph(segments, _functions(kernel, segments), side)
