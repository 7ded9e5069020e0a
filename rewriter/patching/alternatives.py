"""Guard a privileged instruction that the loader would put into a module as an alternative.

The replacement becomes a jump to a stub, which does its work and goes on after the original.
"""

from __future__ import annotations

from collections.abc import Iterator

from iced_x86 import Decoder

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables
from kofferdam.lifter.code import Insn
from kofferdam.lifter.module import Module, Place
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.rewriter.emit.pieces import INT3, JUMP_SIZE, jump, long_nop, sequences
from kofferdam.rewriter.patching.eliminate import STUB, Eliminator, Patch, Text

REPLACEMENT = 4


def _as_applied(original: Place, code: bytes) -> Text | None:
    """Decode a replacement at the place where it would run. None if it holds an address."""
    ops = list(Decoder(64, code, ip=original.offset))
    if any(op.is_ip_rel_memory_operand or op.near_branch_target for op in ops):
        return None
    instructions = [Insn(Place(original.section, op.ip), op, ()) for op in ops]
    return Text(instructions, code, original.offset, (), (), (), {})


def divert_alternatives(kernel: Kernel, module: Module, editor: ObjectEditor) -> Iterator[Patch]:
    """Yield a patch for each new replacement. Skips alternatives that cannot be diverted."""
    table, entry_size = editor.index(tables.ALTERNATIVES) or 0, kernel.field("alt_instr").size
    size_at, length_at = (
        kernel.field("alt_instr", f).offset for f in ("instrlen", "replacementlen")
    )
    for row, (data, fields) in enumerate(tables.entries(kernel, module, tables.ALTERNATIVES)):
        original, old, size = fields[0], fields[REPLACEMENT], data[size_at]
        if not (isinstance(original, Place) and isinstance(old, Place)):
            continue
        span = range(old.offset, old.offset + data[length_at])
        code = module.elf.sections[old.section].data[span.start : span.stop]
        if (
            size < JUMP_SIZE
            or not sequences(code)
            or any(at in editor.relocations.get(old.section, ()) for at in span)
        ):
            continue
        text = _as_applied(original, code + long_nop(size - len(code)))
        if patch := text and Eliminator().move(text, text.instructions):
            replacements = editor.data(old.section)
            new = Place(old.section, len(replacements))
            replacements[span.start : span.stop] = [INT3] * len(span)
            replacements += jump(STUB).code
            editor.relocate(Place(table, row * entry_size + REPLACEMENT), elf.R_PC32, new)
            editor.data(table)[row * entry_size + length_at] = JUMP_SIZE
            yield patch._replace(place=new, old=bytes(JUMP_SIZE), new=jump(STUB))
