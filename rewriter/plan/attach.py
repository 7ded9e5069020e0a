"""Plan how the monitor confines a stock module that is in memory already.

Its exits get the same gates as a rewritten module's, in the gatekeeper. Its function pointers
have been handed out, so the monitor hooks its entries at their ftrace sites.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables
from kofferdam.lifter.module import Place, Target
from kofferdam.lifter.modules.crossings import Route
from kofferdam.lifter.vmlinux.core import CALL_SIZE
from kofferdam.rewriter import abi
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.rewriter.emit.pieces import REL32
from kofferdam.rewriter.gates.code import GateCode
from kofferdam.rewriter.plan.fingerprint import patched_spans
from kofferdam.rewriter.plan.kernel import Plan
from kofferdam.rewriter.verify.module import Claim, find_problems, verify_module
from kofferdam.sgt.table import ModuleGates
from kofferdam.support.errors import reading

# The kernel rewrites a static call's site whenever the call changes, so no gate can stay there.
ROUTES = (Route.DIRECT, Route.INDIRECT)
LONGEST_OPCODE = 2
POINTER = 8


class Call(NamedTuple):
    """A call or jump that the monitor must redirect to a gate."""

    place: Place
    # The instruction's bytes before its rel32, as in the file.
    opcode: bytes
    exit: int
    gate: int
    # The instruction may be absent from memory, as when the loader chose another alternative.
    optional: bool


@dataclass(frozen=True)
class Attachment:
    code: GateCode
    calls: tuple[Call, ...]
    # For each exit, the offsets of the rel32 fields that the monitor must point at the import.
    fields: dict[int, list[int]]
    ungated: int


def _calls(kernel: Kernel, code: GateCode) -> Iterator[Call | None]:
    """A module's exit sites. Yields None for each site that can have no gate."""
    module, offsets = code.gates.lifted.module, code.offsets
    spans = patched_spans(kernel, module, tables.ALTERNATIVES)
    varying = {place.plus(at) for place, size in spans for at in range(size)}
    copies: dict[Place, list[Place]] = {}
    for original, _, replacement, size in tables.alternatives(kernel, module):
        for at in range(size):
            copies.setdefault(replacement.plus(at), []).append(original.plus(at))
    for label, number, gate in code.exits:
        for site in gate.sites:
            data = module.elf.sections[site.field.section].data
            opcode = data[site.instruction.offset : site.field.offset]
            optional = site.instruction in copies or site.instruction in varying
            if len(opcode) > LONGEST_OPCODE or (optional and gate.route is Route.INDIRECT):
                yield None
                continue
            for place in copies.get(site.instruction, [site.instruction]):
                yield Call(place, opcode, number, offsets[label], optional)


def _built_in_calls(kernel: Kernel, code: GateCode, plan: Plan) -> Iterator[Call | None]:
    """Like _calls(), for built-in code. The kernel may replace any direct call, for some CPUs."""
    base = kernel.text.start
    spans = [(item.patch.place.offset, len(item.patch.old)) for item in plan.sequences.planned]
    spans += ((hook.site - base, CALL_SIZE) for hook in plan.hooks)
    taken, offsets = {start + at for start, size in spans for at in range(size)}, code.offsets
    for label, number, gate in code.exits:
        for site in gate.sites:
            start, field = site.instruction.offset, site.field.offset
            opcode, is_direct = kernel.read(base + start, field - start), gate.route is Route.DIRECT
            fits = len(opcode) <= LONGEST_OPCODE and taken.isdisjoint(range(start, field + REL32))
            yield (
                Call(site.instruction, opcode, number, offsets[label], is_direct) if fits else None
            )


def attached_code(kernel: Kernel, gates: ModuleGates) -> GateCode:
    # A strict module is never attached: a hook at its ftrace site comes too late to change stacks.
    return GateCode(kernel, gates, (), () if gates.strict else ROUTES)


def gates_alone(code: GateCode) -> tuple[bytes, Claim]:
    """For the verifier: an object with nothing but these gates and their side tables."""
    empty = tuple(replace(s, name="", flags=0) if s.is_loaded else s for s in code.file.sections)
    editor = ObjectEditor(elf.Elf(elf.ET_REL, empty, code.file.names_index))
    code.add_to(editor, {})
    own, rows = code.gates.compartment, [(r.offset, r.kind.name.lower()) for r in code.rows]
    departures = code.departures if own.level else None
    return editor.write(), Claim(own.rights, own.core_rights, rows, False, departures)


def attached_problems(kernel: Kernel, gates: ModuleGates) -> list[str]:
    """What the verifier finds wrong with the gates that attach a module."""
    return find_problems(*gates_alone(attached_code(kernel, gates)))


def plan_attachment(kernel: Kernel, gates: ModuleGates, plan: Plan) -> Attachment:
    code = attached_code(kernel, gates)
    numbers = {f"{label}_target": number for label, number, _ in code.exits}
    fields: dict[int, list[int]] = {}
    for relocation in code.file.relocations_of(code.file.index(abi.GATE_SECTION) or 0):
        if (name := code.file.symbols[relocation.symbol].name) in numbers:
            fields.setdefault(numbers[name], []).append(relocation.offset)
    found = list(_built_in_calls(kernel, code, plan) if gates.built_in else _calls(kernel, code))
    found += [None] * (gates.built_in.ungated if gates.built_in else 0)
    static = sum(len(gate.sites) for gate in gates.exits if gate.route is Route.STATIC_CALL)
    calls = tuple(dict.fromkeys(filter(None, found)))
    return Attachment(code, calls, fields, static + found.count(None))


def verify_gates(attachments: Sequence[Attachment]) -> None:
    for attachment in attachments:
        with reading(attachment.code.gates.name):
            verify_module(*gates_alone(attachment.code))


def add_gates(kernel: Kernel, editor: ObjectEditor, attachments: Sequence[Attachment]) -> None:
    """Put each module's gates in the gatekeeper, and their addresses in its table of them."""
    own = {s.name: Place(s.section, s.value) for s in editor.symbols if s.section != elf.SHN_UNDEF}
    state = kernel.address("gdt_page") + kernel.field("gdt_page").size - abi.CONSTANTS["CPU_SIZE"]
    targets: dict[str, Target] = {name: own[name] for name in own if name.startswith("kofferdam_")}
    targets["kofferdam_cpu"] = abi.in_kernel(kernel, state)
    for index, attachment in enumerate(attachments):
        unbound = dict.fromkeys(attachment.code.targets, own["kd_unbound"])
        section = attachment.code.add_to(editor, targets | unbound)["entries_start"].section
        name = f"{abi.GATE_SECTION}.{index}"
        editor.sections[section] = replace(editor.sections[section], name=name)
        field = own["kd_attached_gates"].plus(index * POINTER)
        editor.relocate(field, elf.R_64, Place(section, 0))
