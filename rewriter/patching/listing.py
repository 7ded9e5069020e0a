"""Each instruction that was rewritten, before and after, as text for people."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from iced_x86 import Decoder, FormatMnemonicOptions, Formatter, FormatterSyntax

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import x86
from kofferdam.lifter.module import Import, Module, Place, Target
from kofferdam.lifter.modules.crossings import Route
from kofferdam.rewriter.emit.pieces import Field, Piece
from kofferdam.rewriter.gates.code import GateCode
from kofferdam.rewriter.patching.eliminate import Patch

GATE = "gate"
RELATIVE = (elf.R_PC32, elf.R_PLT32)
# Mnemonics by the opcode byte before a rel32. Any other opcode is a conditional jump.
BRANCHES = {0xE8: "call", 0xE9: "jmp"}

_FORMATTER = Formatter(FormatterSyntax.INTEL)
_FORMATTER.hex_prefix, _FORMATTER.hex_suffix, _FORMATTER.uppercase_hex = "0x", "", False
_FORMATTER.space_after_operand_separator = _FORMATTER.rip_relative_addresses = True

Namer = Callable[[Place], str]


class Line(NamedTuple):
    # The bytes in hex, before the loader applies relocations.
    code: str
    text: str


class Rewrite(NamedTuple):
    tactic: str
    places: tuple[str, ...]
    before: tuple[Line, ...]
    after: tuple[Line, ...]
    # Where `after` jumps to.
    stub: tuple[Line, ...] = ()


def _plus(name: str, distance: int) -> str:
    return f"{name}{distance:+#x}" if distance else name


def module_namer(module: Module) -> Namer:
    known = sorted((Place(s.section, s.value), s.name) for s in module.elf.symbols if s.name)
    places = [place for place, _ in known]

    def name(place: Place) -> str:
        row = bisect_right(places, place) - 1
        if row < 0 or places[row].section != place.section:
            return _plus(module.section_name(place), place.offset)
        return _plus(known[row][1], place.offset - places[row].offset)

    return name


def name_in_kernel(kernel: Kernel, place: Place) -> str:
    symbol = kernel.symbol_at(kernel.text.start + place.offset)
    return _plus(symbol.name, kernel.text.start + place.offset - symbol.address)


def _lines(piece: Piece, place: Place | None, name: Namer) -> Iterator[Line]:
    """Disassemble a piece. Without `place`, an unrelocated branch is shown relative to itself."""
    for op in Decoder(64, piece.code):
        text = _FORMATTER.format(op)
        targets: list[Target] = []
        for field in (field for field in piece.fields if op.ip <= field.offset < op.next_ip):
            bias = field.addend + (op.next_ip - field.offset if field.type in RELATIVE else 0)
            target = field.target
            targets.append(
                target.plus(bias)
                if isinstance(target, Place)
                else Import(target.name, target.addend + bias)
            )
        if x86.is_direct_branch(op) and not targets and place:
            targets = [place.plus(x86.signed(op.near_branch_target))]
        names = ", ".join(name(t) if isinstance(t, Place) else _plus(*t) for t in targets)
        if x86.is_direct_branch(op):
            distance = _plus(".", x86.signed(op.near_branch_target) - op.ip)
            text = (
                f"{_FORMATTER.format_mnemonic(op, FormatMnemonicOptions.NONE)} {names or distance}"
            )
        elif names:
            text += f"  ; {names}"
        yield Line(piece.code[op.ip : op.next_ip].hex(" "), text)


def _of_patch(patch: Patch, fields: tuple[Field, ...], name: Namer) -> Rewrite:
    stub = (piece for step in patch.stub for piece in step.pieces)
    return Rewrite(
        patch.tactic.value,
        (name(patch.place),),
        tuple(_lines(Piece(patch.old, fields), patch.place, name)),
        tuple(_lines(patch.new, patch.place, name)),
        tuple(line for piece in stub for line in _lines(piece, None, name)),
    )


def of_kernel_patch(kernel: Kernel, patch: Patch) -> Rewrite:
    return _of_patch(patch, (), partial(name_in_kernel, kernel))


def of_module_patches(module: Module, patches: list[Patch]) -> Iterator[Rewrite]:
    name = module_namer(module)
    by_section: dict[int, Mapping[int, elf.Relocation]] = {
        section: {item.offset: item for item in module.elf.relocations_of(section)}
        for section in {patch.place.section for patch in patches}
    }
    for patch in patches:
        found = filter(None, map(by_section[patch.place.section].get, patch.span))
        fields = (Field(r.offset - patch.place.offset, r.type, module.target(r)) for r in found)
        yield _of_patch(patch, tuple(fields), name)


def of_gates(code: GateCode) -> Iterator[Rewrite]:
    """The instructions that now refer to a gate. Identical changes share a row."""
    module, symbols = code.gates.lifted.module, code.symbols
    name = module_namer(module)
    changes: dict[tuple[str, ...], list[Place]] = {}
    for label, _, gate in code.exits:
        callee = x86.INDIRECT_THUNK * (gate.route is Route.INDIRECT) + gate.name
        for site in gate.sites:
            opcode = module.elf.sections[site.field.section].data[site.field.offset - 1]
            texts = (f"{BRANCHES.get(opcode, 'jcc')} {to}" for to in (callee, symbols[label]))
            changes.setdefault(tuple(texts), []).append(site.instruction)
    for number, entry in enumerate(code.entries):
        texts = (f"address of {to}" for to in (entry.function.name, symbols[f"entry{number}"]))
        if fields := [pointer.field for pointer in entry.pointers if module.is_code(pointer.field)]:
            changes[tuple(texts)] = fields
    for (before, after), places in changes.items():
        yield Rewrite(GATE, tuple(map(name, places)), (Line("", before),), (Line("", after),))
