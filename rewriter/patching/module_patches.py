"""Take the sensitive sequences out of a module that has its gates already."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from iced_x86 import Register

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables
from kofferdam.lifter.code import Cause, Insn, Refusal, decode_section
from kofferdam.lifter.module import Module, Place, parse_module
from kofferdam.lifter.orc import module_states, orc_format
from kofferdam.lifter.sequences import sensitive
from kofferdam.lifter.sequences.survey import Finding, survey_module
from kofferdam.rewriter import abi
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.rewriter.patching import listing, stores
from kofferdam.rewriter.patching.alternatives import divert_alternatives
from kofferdam.rewriter.patching.eliminate import STUB, Eliminator, Patch, Text
from kofferdam.rewriter.patching.stubs import (
    EXCEPTIONS,
    FIXUP,
    Origin,
    add_stub_symbol,
    install,
    lay_out,
)

# An entry in these tables can be dropped if its instruction changes: the instruction then keeps its
# lock prefix, or its call is left out of call depth tracking.
DISPENSABLE = (".smp_locks", tables.CALL_SITES)
# An entry in these tables follows its instruction into a stub.
MOVING = (EXCEPTIONS, tables.RETURN_SITES)
FOLLOWING = (*DISPENSABLE, *MOVING, tables.ORC_ADDRESSES)
# The byte of an exception-table entry whose low bits number the register that gets the error.
ERROR_REGISTER = 9
OWN_SECTIONS = (abi.GATE_SECTION, abi.INIT_GATE_SECTION)
# More bytes than any window reaches.
NEAR = 128

# The sequences found, by section index.
Found = Mapping[int, list[sensitive.Occurrence]]
# The functions whose stores are to be checked, with their sizes.
Checked = Sequence[tuple[Place, int]]


class Patched(NamedTuple):
    editor: ObjectEditor
    patches: Sequence[Patch] = ()
    # For each stub outside init code, in order: the place that it replaces, and its offset.
    stubs: Sequence[tuple[Place, int]] = ()
    # How many stores are checked, and how many should have been.
    stores: tuple[int, int] = (0, 0)
    rewrites: Sequence[listing.Rewrite] = ()


def _occurrences(module: Module, index: int) -> list[sensitive.Occurrence]:
    """The sequences to remove from a section, and its intended descriptor-table stores."""
    code = module.elf.sections[index].data
    matches = [
        m
        for m in sensitive.find(code)
        if not m.kind.is_neighbour or m.kind.name == "descriptor_store"
    ]
    if not matches:
        return []
    starts = sorted(
        s.value for s in module.elf.symbols if s.section == index and s.type == elf.STT_FUNC
    )
    found = [
        o
        for o in sensitive.classify(code, starts, matches)
        if o.intended or not o.match.kind.is_neighbour
    ]
    unknown = module.relocated(index) if found else frozenset()
    return [o for o in found if unknown.isdisjoint(o.match.span)]


def _symbol_at(module: Module, place: Place) -> tuple[str, int]:
    below = (
        s
        for s in module.elf.symbols
        if s.name and (place.section, 0) <= (s.section, s.value) <= place
    )
    nearest = max(below, key=lambda symbol: symbol.value, default=None)
    return (nearest.name, nearest.value) if nearest else (module.section_name(place), 0)


def _refusal(module: Module, place: Place, kind: str) -> Refusal:
    name, start = _symbol_at(module, place)
    return Refusal.of(
        Cause.SEQUENCE, f"the {kind} at {name}+{place.offset - start:#x} cannot be removed"
    )


class _Patcher:
    def __init__(self, kernel: Kernel, module: Module, found: Found, checked: Checked) -> None:
        self.kernel, self.module = kernel, module
        self.exceptions = {
            place: entry
            for entry in tables.entries(kernel, module, EXCEPTIONS)
            if isinstance(place := entry.fields[0], Place)
        }
        # A large module has millions of instructions, so only those near a sequence are kept.
        self.instructions: dict[int, list[Insn]] = {}
        self.named: set[object] = set()
        self.stores: dict[int, list[Insn]] = {}
        for index, section in enumerate(module.elf.sections):
            offsets = (occurrence.match.offset for occurrence in found.get(index, ()))
            near = {at for offset in offsets for at in range(offset - NEAR, offset + NEAR)}
            spans = (range(p.offset, p.offset + size) for p, size in checked if p.section == index)
            inside = {at for span in spans for at in span}
            near |= inside
            for insn in decode_section(module, index) if section.is_code else ():
                if insn.place.offset in inside and stores.may_need_grant(insn):
                    self.stores.setdefault(index, []).append(insn)
                if insn.place.offset in near:
                    self.instructions.setdefault(index, []).append(insn)
                for *_, target in insn.references:
                    if target[0] != index or target[1] in near:
                        self.named.add(target)

    @cached_property
    def _fixed(self) -> set[Place]:
        found: set[Place] = set()
        for table in tables.SIDE_TABLES.keys() - FOLLOWING:
            size = self.kernel.field("alt_instr", "instrlen").offset
            for entry in tables.entries(self.kernel, self.module, table):
                if isinstance(place := entry.fields.get(0), Place):
                    length = entry.data[size] if table == tables.ALTERNATIVES else 1
                    found.update(map(place.plus, range(length)))
        return found

    @cached_property
    def _entries(self) -> set[object]:
        module = self.module
        found = self.named | {Place(s.section, s.value) for s in module.elf.symbols}
        for index in module.elf.relocations:
            section = module.elf.sections[index]
            if section.is_loaded and not section.is_code and section.name not in FOLLOWING:
                found.update(module.references(index).values())
        return found | {entry.fields[FIXUP] for entry in self.exceptions.values()}

    def _text(self, index: int) -> Text:
        section = self.module.elf.sections[index]
        # The loader copies alternatives, and static calls' trampolines are the kernel's to write.
        is_patched = section.name in (tables.REPLACEMENTS, tables.STATIC_CALL_TRAMPOLINES)
        fixed = (
            range(section.size)
            if is_patched
            else {p.offset for p in self._fixed if p.section == index}
        )
        entries = {p.offset for p in self._entries if isinstance(p, Place) and p.section == index}
        faulting = {
            place.offset: [Register.RAX + entry.data[ERROR_REGISTER] % 16]
            for place, entry in self.exceptions.items()
            if place.section == index
        }
        can_check = {
            insn.place.offset: pieces
            for insn in self.stores.get(index, ())
            if insn.place.offset not in faulting and (pieces := stores.checked(insn))
        }
        code = self.instructions[index], section.data, 0
        return Text(*code, entries, fixed, self.module.relocated(index), faulting, stores=can_check)

    def patches(self, index: int, occurrences: Sequence[sensitive.Occurrence]) -> list[Patch]:
        text, eliminator = self._text(index), Eliminator()
        for match, intended, _, _ in occurrences:
            if not eliminator.remove(text, match, intended=intended):
                raise _refusal(self.module, Place(index, match.offset), match.kind.name)
        for insn in self.stores.get(index, ()):
            if insn.place.offset in text.stores:
                eliminator.check(text, insn.place.offset)
        return eliminator.patches

    def origin(self) -> Origin:
        state_at = module_states(self.kernel, self.module)
        return Origin(orc_format(self.kernel), state_at, self.exceptions)


def _runs_at(patch: Patch) -> Place:
    """Where a patch's code runs, which for an alternative is not where its bytes are."""
    return next((step.origin for step in patch.stub if step.origin), patch.place)


def _overwrite(editor: ObjectEditor, patch: Patch, stub: Place | None) -> None:
    section = patch.place.section
    for at in patch.span:
        editor.relocations.get(section, {}).pop(at, None)
    editor.data(section)[patch.span.start : patch.span.stop] = patch.new.code
    for offset, kind, target, addend in patch.new.fields:
        editor.relocate(
            patch.place.plus(offset), kind, stub if stub and target == STUB else target, addend
        )


def _add_stubs(
    editor: ObjectEditor, module: Module, name: str, patches: list[Patch], origin: Origin
) -> list[tuple[Place, int]]:
    stubs, index = lay_out(sorted(patches, key=_runs_at), origin), None
    if stubs.code:
        flags = elf.SHF_ALLOC | elf.SHF_EXECINSTR
        index = editor.add_section(elf.Section(name, elf.SHT_PROGBITS, flags, bytes(stubs.code)))
        install(editor, Place(index, 0), stubs, lambda target: target)
        for patch, offset in stubs.starts.items():
            add_stub_symbol(editor, Place(index, offset), _symbol_at(module, _runs_at(patch))[0])
    for patch in patches:
        _overwrite(
            editor, patch, Place(index, stubs.starts[patch]) if index and patch.stub else None
        )
    return [(_runs_at(patch), offset) for patch, offset in stubs.starts.items()]


def _found(module: Module) -> Found:
    return {
        index: occurrences
        for index, section in enumerate(module.elf.sections)
        if section.is_code and section.name not in OWN_SECTIONS
        if (occurrences := _occurrences(module, index))
    }


def _in_alternatives(module: Module) -> list[Finding]:
    """Sequences that are there only once the loader has put an alternative in place."""
    if module.elf.index(tables.ALTERNATIVES) is None:
        return []
    return [finding for finding in survey_module(module).findings if finding.alternative]


def _patch(
    kernel: Kernel, module: Module, found: Found, patches: list[Patch], checked: Checked = ()
) -> Patched:
    patcher, editor = _Patcher(kernel, module, found, checked), ObjectEditor(module.elf)
    for index in sorted({*found, *patcher.stores}):
        patches = patches + patcher.patches(index, found.get(index, ()))
    changed = {patch.place.plus(at) for patch in patches for at in range(len(patch.old))}
    moved = {p.place.plus(at) for p in patches if p.stub for at in range(len(p.old))}
    for table in (*DISPENSABLE, *MOVING):
        gone = moved if table in MOVING else changed
        editor.drop_rows(table, tables.entry_size(kernel, table), gone.__contains__)
    origin = patcher.origin()
    init = [p for p in patches if module.section_name(_runs_at(p)).startswith(".init")]
    stubs = _add_stubs(
        editor, module, abi.MOVED_SECTION, [p for p in patches if p not in init], origin
    )
    _add_stubs(editor, module, abi.INIT_MOVED_SECTION, init, origin)
    wanted = {insn.place for each in patcher.stores.values() for insn in each}
    done = {step.origin for patch in patches for step in patch.stub if step.is_guard}
    rewrites = tuple(listing.of_module_patches(module, patches))
    return Patched(editor, patches, stubs, (len(wanted & done), len(wanted)), rewrites)


def patch_module(
    kernel: Kernel, original: Module, gated: ObjectEditor, checked: Checked = ()
) -> Patched:
    varies = bool(_in_alternatives(original))
    if not (varies or checked or _found(original)):
        return Patched(gated)
    diverted = list(divert_alternatives(kernel, original, gated)) if varies else []
    module = parse_module(gated.write())
    if varies and (left := _in_alternatives(module)):
        place = Place(module.elf.index(left[0].section) or 0, left[0].offset)
        raise _refusal(module, place, left[0].kind)
    return _patch(kernel, module, _found(module), diverted, checked)


def patch_monitor(kernel: Kernel, image: bytes) -> bytes:
    """Remove unintended sequences from the monitor. Its intended ones have their own checks."""
    module = parse_module(image)
    hidden = (
        (index, [o for o in every if not o.intended]) for index, every in _found(module).items()
    )
    found = {index: occurrences for index, occurrences in hidden if occurrences}
    return _patch(kernel, module, found, []).editor.write() if found else image
