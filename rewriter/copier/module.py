"""Build a copy module: the copies of one module's functions, as a file that the kernel loads.

The loader registers the copies' side tables, and binds what they patch in vmlinux. It cannot bind
the rest, since the original need not be loaded yet. The monitor does that, from a table of links.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables
from kofferdam.lifter.code import decode_bare
from kofferdam.lifter.module import THIS_MODULE, Import, Module, Place, Target, parse_module
from kofferdam.rewriter import abi
from kofferdam.rewriter.copier import probes
from kofferdam.rewriter.copier.anchors import Anchor, Form
from kofferdam.rewriter.copier.checks import CHECK_HELPER, CHECK_STORE, EXIT, Checks
from kofferdam.rewriter.copier.functions import KEY, Edits, copy_functions
from kofferdam.rewriter.copier.link import ALIGNMENT, Copy, Part, Use
from kofferdam.rewriter.copier.redirects import plan_redirects
from kofferdam.rewriter.copier.source import NotCopyable, Source
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.rewriter.emit.pieces import JUMP_SIZE
from kofferdam.rewriter.layouts import copy as layouts
from kofferdam.rewriter.layouts.common import SIZES
from kofferdam.rewriter.layouts.copy import AnchorKind, LinkKind
from kofferdam.rewriter.rewrite import Rewritten
from kofferdam.sgt.table import ModuleGates

CODE, DATA = elf.SHF_ALLOC | elf.SHF_EXECINSTR, elf.SHF_ALLOC | elf.SHF_WRITE
SECTIONS = {
    Part.TEXT: (abi.COPY_TEXT, CODE),
    Part.REPLACEMENTS: (tables.REPLACEMENTS, CODE),
    Part.JUMP_TABLES: (".rodata", elf.SHF_ALLOC),
}
# The relocation of a side table's field, unless it is a distance of 32 bits.
WIDE_FIELDS = {
    (tables.FTRACE_SITES, 0): elf.R_64,
    (tables.PARAVIRT_SITES, 0): elf.R_64,
    (tables.JUMP_LABELS, KEY): elf.R_PC64,
}
LINK_KINDS = {
    elf.R_PC32: LinkKind.RELATIVE,
    elf.R_PLT32: LinkKind.RELATIVE,
    elf.R_32S: LinkKind.SIGNED,
    elf.R_64: LinkKind.WORD,
}
# Older kernels count a bug entry's file name from the entry's start, so it is named this much late.
BUG_FILE_BIAS = 4
# The parts of .modinfo that decide what a module may import.
INHERITED = ("license", "import_ns", "retpoline", "vermagic")


def name_of_copy(name: str) -> str:
    whole, room = f"{abi.COPY_PREFIX}{name}", SIZES["NAME_SIZE"] - 1
    suffix = hashlib.sha256(name.encode()).hexdigest()[:8]
    return whole if len(whole) <= room else whole[: room - len(suffix)] + suffix


def _empty_module(kernel: Kernel, original: Module) -> ObjectEditor:
    name, this_module = name_of_copy(original.name), bytearray(kernel.field("module").size)
    at = kernel.field("module", "name").offset
    this_module[at : at + len(name)] = name.encode()
    items = original.elf.data(".modinfo").split(b"\0")
    info = [item for item in items if item.partition(b"=")[0].decode("latin-1") in INHERITED]
    description = f"description=The functions of {original.name}, with software checks"
    info += (line.encode() for line in (f"name={name}", f"depends={abi.GATEKEEPER}", description))
    sections = (
        elf.Section("", 0, 0, b""),
        elf.Section(".symtab", elf.SHT_SYMTAB, 0, bytes(elf.SYMBOL.size), link=2),
        elf.Section(".strtab", elf.SHT_STRTAB, 0, b"\0"),
        elf.Section(".shstrtab", elf.SHT_STRTAB, 0, b""),
        elf.Section(THIS_MODULE, elf.SHT_PROGBITS, DATA, bytes(this_module), align=64),
        elf.Section(".modinfo", elf.SHT_PROGBITS, elf.SHF_ALLOC, b"\0".join((*info, b""))),
    )
    return ObjectEditor(elf.Elf(elf.ET_REL, sections, 3))


class _Builder:
    def __init__(
        self, source: Source, gates: ModuleGates, rewritten: Rewritten, forms: Sequence[Form]
    ) -> None:
        self.source, self.gates, self.rewritten, self.forms = source, gates, rewritten, forms
        self.editor = _empty_module(source.kernel, source.module)
        self.sections: dict[int, int] = {}
        self.entry_numbers = {entry.function.place: n for n, entry in enumerate(gates.entries)}
        # Each anchor has a row for each form.
        self.anchors: dict[tuple[Anchor, ...], int] = {}
        self.links: list[bytes] = []
        self._strings: dict[Place, Place] = {}
        self._targets: Place | None = None

    def _add(self, name: str, flags: int, data: bytes, align: int = 8) -> int:
        return self.editor.add_section(elf.Section(name, elf.SHT_PROGBITS, flags, data, align))

    def _own(self, target: Target) -> Target:
        if isinstance(target, Place):
            return Place(self.sections[target.section], target.offset)
        if target != probes.TARGETS:
            return target
        if self._targets is None:
            self._targets = Place(self._add(".data", DATA, bytes(8 << abi.TARGET_BITS)), 0)
        return self._targets

    def _anchors(self, target: Target, is_branch: bool) -> tuple[tuple[Anchor, ...], int]:
        """The anchor of a target in each form, and the target's distance from it."""
        if isinstance(target, Import):
            if target == probes.FILTER:
                anchor = Anchor(AnchorKind.FILTER)
            elif target.name.startswith(EXIT):
                number = int(target.name.removeprefix(EXIT))
                name = self.gates.exits[number - self.gates.first_exit].name
                anchor = Anchor(AnchorKind.EXIT, number, name=name)
            else:
                anchor = Anchor(AnchorKind.IMPORT, name=target.name)
            return (anchor,) * len(self.forms), target.addend
        if is_branch or target not in self.entry_numbers:
            return tuple(form.section(target.section) for form in self.forms), target.offset
        # In the rewritten module, a pointer to a function is that of its entry gate.
        places = target, self.rewritten.entry_gates[self.entry_numbers[target]]
        pairs = zip(self.forms, places, strict=True)
        return tuple(Anchor(AnchorKind.CODE, form.offset(place)) for form, place in pairs), 0

    def _bind(self, use: Use) -> None:
        part, (offset, kind, target, addend), is_for_loader = use
        field = Place(self.sections[part], offset)
        is_own = target[0] in self.sections or target == probes.TARGETS
        if is_own or is_for_loader or target in (CHECK_STORE, CHECK_HELPER):
            self.editor.relocate(field, kind, self._own(target), addend)
            return
        anchors, distance = self._anchors(target, kind == elf.R_PLT32)
        size = elf.RELOCATION_SIZES[kind]
        value = (distance + addend).to_bytes(size, "little", signed=True)
        self.editor.data(field.section)[offset : offset + size] = value
        number = self.anchors.setdefault(anchors, len(self.anchors))
        self.links.append(
            layouts.LINK.pack(offset=offset, anchor=number << layouts.LINK_BITS | LINK_KINDS[kind])
        )

    def _string(self, place: Place) -> Place:
        """A copy of the text that a bug entry names."""
        if place not in self._strings:
            data = self.source.module.elf.sections[place.section].data
            start, index = max(place.offset - BUG_FILE_BIAS, 0), self.sections[Part.JUMP_TABLES]
            own = self.editor.data(index)
            self._strings[place] = Place(index, len(own) + place.offset - start)
            own += data[start : data.index(b"\0", place.offset) + 1]
        return self._strings[place]

    def _add_table(self, name: str, entries: Sequence[tables.Entry]) -> None:
        def fields(entry: tables.Entry) -> Iterator[tuple[int, int, Target]]:
            for at, target in entry.fields.items():
                is_text = target[0] not in self.sections
                own = (
                    self._string(target)
                    if is_text and isinstance(target, Place)
                    else self._own(target)
                )
                yield at, WIDE_FIELDS.get((name, at), elf.R_PC32), own

        file = self.source.module.elf
        index = file.index(name)
        self._add(name, elf.SHF_ALLOC if index is None else file.sections[index].flags & DATA, b"")
        self.editor.append_rows(name, ((entry.data, fields(entry)) for entry in entries))

    def _add_descriptor(self, copy: Copy, redirects: Mapping[Place, bool]) -> None:
        pool = bytearray(b"\0")

        def row(anchor: Anchor) -> bytes:
            name = len(pool) if anchor.name else 0
            pool.extend(anchor.name.encode("latin-1") + b"\0" if anchor.name else b"")
            return layouts.ANCHOR.pack(**anchor._asdict() | {"name": name})

        def pairs(rows: Iterable[tuple[int, Place]]) -> list[bytes]:
            stock = self.forms[0]
            return [layouts.PAIR.pack(copy=at, original=stock.offset(place)) for at, place in rows]

        arrays = {
            "anchors": [row(anchor) for anchors in self.anchors for anchor in anchors],
            "links": self.links,
            "redirects": pairs(
                (copy.entries[place] | layouts.BY_BREAKPOINT * (not redirects[place]), place)
                for place in sorted(redirects, key=self.forms[0].offset)
            ),
            "origins": pairs(copy.origins),
        }
        data = layouts.COPY.pack(
            digest=self.rewritten.digest,
            module=self.source.module.name,
            text_size=len(copy.code[Part.TEXT]),
            anchors=len(self.anchors),
            **{name: len(rows) for name, rows in arrays.items() if name != "anchors"},
        )
        data += b"".join(each for rows in arrays.values() for each in rows) + pool
        index = self._add(abi.COPY_SECTION, elf.SHF_ALLOC, data)
        symbol = elf.Symbol(abi.COPY_SYMBOL, elf.STB_LOCAL, elf.STT_OBJECT, index, 0, len(data))
        self.editor.add_symbol(symbol)
        size = layouts.ANCHOR_STATE_SIZE * len(self.anchors) + JUMP_SIZE * len(redirects)
        state = elf.Section(".bss", elf.SHT_NOBITS, DATA, b"", align=8, bss_size=size)
        pointers = {
            "text": Place(self.sections[Part.TEXT], 0),
            "targets": self._targets,
            "state": Place(self.editor.add_section(state), 0),
        }
        for member, target in pointers.items():
            if target:
                self.editor.relocate(Place(index, layouts.COPY.offset(member)), elf.R_64, target)
        # This makes the module depend on the gatekeeper, even if it has no check.
        self.editor.add_import(CHECK_STORE.name)

    def build(self, copy: Copy, redirects: Mapping[Place, bool]) -> bytes:
        editor, kernel = self.editor, self.source.kernel
        for part, (name, flags) in SECTIONS.items():
            self.sections[part] = self._add(name, flags, bytes(copy.code[part]), ALIGNMENT)
        for function, span in copy.functions.items():
            place = self.sections[Part.TEXT], span.start
            name = f"{function.name}{abi.COPY_SUFFIX}"
            editor.add_symbol(elf.Symbol(name, elf.STB_LOCAL, elf.STT_FUNC, *place, len(span)))
        for use in copy.uses:
            self._bind(use)
        for name, entries in copy.tables.items():
            self._add_table(name, entries)
        self._add_descriptor(copy, redirects)
        if "modversions" in kernel.vermagic.split():
            imports = [s.name for s in editor.symbols if s.section == elf.SHN_UNDEF and s.name]
            names = ("module_layout", *imports)
            editor.add_versions({name: abi.crc_of(kernel, name) for name in names})
        return editor.write()


def _rewritten_bytes(source: Source, rewritten: Module) -> set[Place]:
    """The bytes of code that differ in the rewritten module, where a sequence was removed."""
    found: set[Place] = set()
    for index, old in enumerate(source.module.elf.sections):
        if old.is_code and not (new := rewritten.elf.sections[index].data).startswith(old.data):
            relocated = source.module.relocated(index) & rewritten.relocated(index)
            pairs = enumerate(zip(old.data, new, strict=False))
            found.update(Place(index, at) for at, (a, b) in pairs if a != b and at not in relocated)
    return found


def build_copy_module(
    kernel: Kernel, gates: ModuleGates, rewritten: Rewritten, *, checked: bool = True
) -> bytes:
    """Without `checked`, all functions are copied unchanged. Raises NotCopyable."""
    module, other = gates.lifted.module, parse_module(rewritten.image)
    source = Source(kernel, decode_bare(module))
    stock, _ = forms = Form(kernel, module), Form(kernel, other)
    if not stock.text.starts.items() <= forms[1].text.starts.items():
        raise NotCopyable("its code lies differently once it is rewritten")
    edits = Checks(source, gates) if checked else Edits()
    wanted = edits.functions if isinstance(edits, Checks) else source.functions
    functions = source.with_relatives(wanted)
    redirects = plan_redirects(source, functions, edits, _rewritten_bytes(source, other))
    copy = copy_functions(source, functions, edits, redirects)
    return _Builder(source, gates, rewritten, forms).build(copy, redirects)
