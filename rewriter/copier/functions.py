"""Copy functions of a module, with changes of any length.

    copy = copy_functions(Source(kernel, code), functions, edits)

The original stays where it is, and keeps its identity. A copy calls other functions at their
original addresses, and any address that it takes is the original's. At each instruction boundary,
the copy has the same registers and stack as the original, so control can pass between the two.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from iced_x86 import FlowControl, Mnemonic

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.btf import POINTER_SIZE
from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import Function, Insn, Reference, Role
from kofferdam.lifter.module import Place, Target
from kofferdam.rewriter.copier.link import Copy, Linker
from kofferdam.rewriter.copier.source import Alternatives, Source, Variant
from kofferdam.rewriter.copier.stream import (
    Condition,
    Item,
    Labels,
    Row,
    Stream,
    branch_field,
    is_label,
    label_of,
)
from kofferdam.rewriter.emit.pieces import INT3, JUMP_SIZE, REL32, Field, jump, verbatim

# The only nop that the kernel accepts at a jump label.
NOP5 = b"\x0f\x1f\x44\x00\x00"
# The offset in a jump label's entry of its key, whose low bits are flags.
KEY, KEY_FLAGS, KEY_INVERTS = 8, 3, 1
# cmpl $0, DISTANCE(%rip)
TEST_KEY = b"\x83\x3d" + bytes(REL32 + 1)


class Edits:
    """What to change in a copy. This base class changes nothing."""

    # Keep each function's ftrace site. A copy that is entered past the original's needs none.
    keeps_ftrace_sites = False

    def changes(self, insn: Insn) -> bool:
        """Would emit() put anything but this one instruction in its place?"""
        return False

    def emit(self, block: Sequence[Insn], out: Output) -> None:
        """Emit a basic block. Only its first instruction is a target, and its last may branch."""
        for insn in block:
            out.copy(insn, out.hot)


class Output:
    """Where Edits put a function's code. The cold stream will lie after the hot one."""

    def __init__(self, source: Source, copied: Collection[Function], edits: Edits) -> None:
        self.source, self._copied, self._edits = source, frozenset(copied), edits
        self.labels = Labels()
        self.hot, self.cold = Stream(self.labels), Stream(self.labels)
        # What the loader copies over alternatives, and the copies of jump tables.
        self.replacements, self.jump_tables = Stream(self.labels), Stream(self.labels)
        # While a replacement is emitted out of line: the labels of its instructions and its end.
        self.local_labels: dict[Target, Place] = {}

    def origin(self, insn: Insn) -> Place:
        return self.source.runs_at.get(insn.place, insn.place)

    def destination(self, insn: Insn, target: Target) -> Target:
        """Where the copy of a branch leads: to a label, or out of the copy."""
        if target in self.local_labels:
            return self.local_labels[target]
        if not isinstance(target, Place) or self.source.leads_to_entry(insn, target):
            return target
        return label_of(target) if self.source.function_at(target) in self._copied else target

    def fields(self, insn: Insn, code: bytes) -> list[Field]:
        found = []
        for reference, field in zip(insn.references, verbatim(insn, code).fields, strict=True):
            if reference.role is Role.BRANCH:
                target = self.destination(insn, reference.target)
                found.append(field._replace(type=elf.R_PLT32, target=target))
            else:
                found.append(field)
        return found

    def code_of(self, place: Place, size: int) -> bytes:
        data = self.source.module.elf.sections[place.section].data
        return data[place.offset : place.offset + size]

    def rows(self, place: Place, origin: Place) -> dict[str, tables.Entry]:
        """An instruction's entries. An exception entry holds for whatever runs at its address."""
        found = dict(self.source.entries.get(place, {}))
        if exception := self.source.entries.get(origin, {}).get(tables.EXCEPTIONS):
            fields = dict(exception.fields)
            fields[tables.DESTINATION] = self._label(origin, fields[tables.DESTINATION])
            found[tables.EXCEPTIONS] = tables.Entry(exception.data, fields)
        # The loader cannot register a key of the original's. Its trampoline is kept up to date.
        site = found.get(tables.STATIC_CALL_SITES)
        if site and not self.source.is_in_vmlinux(site.fields[tables.DESTINATION]):
            del found[tables.STATIC_CALL_SITES]
        return found

    def _label(self, origin: Place, target: Target) -> Place:
        if not isinstance(target, Place) or self.source.function_at(target) not in self._copied:
            raise self.source.refuse(origin, "has a side-table entry that leads out of the code")
        return label_of(target)

    def copy(self, insn: Insn, stream: Stream) -> None:
        """Emit an instruction that does what the original does. This may be done more than once."""
        place, op, references = insn
        origin = self.origin(insn)
        has_rows = place in self.source.entries or origin in self.source.entries
        rows = self.rows(place, origin) if has_rows else {}
        if tables.JUMP_LABELS in rows:
            self._copy_jump_label(origin, rows[tables.JUMP_LABELS], op.mnemonic, stream)
        elif self._is_left_out(op.mnemonic, rows):
            pass
        elif not references:
            item = Item(self.code_of(place, op.len), origin, (), _listed(rows))
            item.is_call = op.mnemonic == Mnemonic.CALL
            stream.add(item)
        elif (branch := insn.reference(Role.BRANCH)) and _can_resize(insn, rows):
            self._copy_jump(insn, branch, stream)
        else:
            code = self.code_of(place, op.len)
            fields = self.fields(insn, code)
            if place in self.source.graph.switches:
                fields = [field._replace(target=self._copy_jump_table(place)) for field in fields]
            stream.add(Item(code, origin, fields, _listed(rows), is_call=x86.is_call(op)))

    def retarget(self, insn: Insn, target: Target, stream: Stream) -> None:
        """Emit a call or a jump that leads elsewhere than the original. Nothing patches it."""
        origin, condition = self.origin(insn), insn.op.condition_code
        if x86.is_call(insn.op):
            stream.call(target, origin)
        else:
            stream.jump(target, origin, condition - 1 if condition else None)
        rows = _listed(self.rows(insn.place, origin))
        stream.items[-1].rows = [row for row in rows if row.table == tables.EXCEPTIONS]

    def _is_left_out(self, mnemonic: int, rows: Collection[str]) -> bool:
        if mnemonic == Mnemonic.NOP:
            return not rows
        is_prologue = mnemonic == Mnemonic.ENDBR64 or tables.FTRACE_SITES in rows
        return is_prologue and not self._edits.keeps_ftrace_sites

    def _copy_jump(self, insn: Insn, branch: Reference, stream: Stream) -> None:
        op, origin, target = insn.op, self.origin(insn), self.destination(insn, branch.target)
        if op.flow_control == FlowControl.UNCONDITIONAL_BRANCH:
            stream.jump(target, origin)
        elif op.is_jcc_short_or_near:
            stream.jump(target, origin, op.condition_code - 1)
        else:
            # loop and jrcxz have only a short form, so they branch to a jump.
            opcode, skipped = self.code_of(insn.place, op.len - 1), self.labels.new()
            stream.add(Item(opcode + bytes([JUMP_SIZE]), origin))
            stream.add(Item(jump(skipped).code, origin, jump(skipped).fields))
            stream.jump(target, origin)
            stream.mark(skipped)

    def _copy_jump_label(
        self, origin: Place, entry: tables.Entry, mnemonic: int, stream: Stream
    ) -> None:
        target, key = self._label(origin, entry.fields[tables.DESTINATION]), entry.fields[KEY]
        if self.source.is_in_vmlinux(key):
            entry = tables.Entry(entry.data, entry.fields | {tables.DESTINATION: target})
            code, fields = (NOP5, ()) if mnemonic == Mnemonic.NOP else jump(target)[:2]
            stream.add(Item(code, origin, fields, [Row(tables.JUMP_LABELS, entry)]))
            return
        # The loader cannot register a key of a module that is absent, so the copy reads the key.
        # A compiler keeps nothing in the flags across a jump label.
        flags = key[1] & KEY_FLAGS
        field = Field(2, elf.R_PC32, key, -flags - REL32 - 1)
        stream.add(Item(TEST_KEY, origin, [field]))
        stream.jump(target, origin, Condition.EQUAL if flags & KEY_INVERTS else Condition.NOT_EQUAL)

    def _copy_jump_table(self, place: Place) -> Place:
        label = self.labels.new()
        self.jump_tables.mark(label)
        for case in self.source.graph.switches[place].cases:
            field = Field(0, elf.R_64, self._label(place, case))
            self.jump_tables.add(Item(bytes(POINTER_SIZE), place, [field]))
        return label


def _listed(rows: dict[str, tables.Entry], offset: int = 0) -> list[Row]:
    return [Row(table, entry, offset) for table, entry in rows.items()] if rows else []


def _can_resize(insn: Insn, rows: Collection[str]) -> bool:
    """Is it a jump that the kernel does not patch?"""
    return not rows and insn.op.mnemonic not in (Mnemonic.CALL, Mnemonic.XBEGIN)


class _Copier:
    def __init__(
        self,
        source: Source,
        functions: Sequence[Function],
        edits: Edits,
        entered: Collection[Place],
    ) -> None:
        self.source, self.edits = source, edits
        self.out = Output(source, functions, edits)
        self.targets = {*entered, *(target for _, target in source.edges)}

    def _blocks(self, instructions: Sequence[Insn]) -> Iterator[Sequence[Insn]]:
        start, labels = 0, self.source.graph.side.labels
        for number, (place, op, _) in enumerate(instructions):
            if number > start and place in self.targets:
                yield instructions[start:number]
                start = number
            if op.flow_control != FlowControl.NEXT or place in labels:
                yield instructions[start : number + 1]
                start = number + 1
        if start < len(instructions):
            yield instructions[start:]

    def _emit(self, instructions: Sequence[Insn]) -> None:
        for block in self._blocks(instructions):
            first = block[0].place
            if first in self.targets:
                self.out.hot.mark(self.out.local_labels.get(first) or label_of(first))
            self.edits.emit(block, self.out)

    def _stays_inside(self, reference: Reference, start: Place, size: int) -> bool:
        """Is it a branch within a stretch of code, or to its end? Its bytes can then stay."""
        target = reference.target
        is_near = isinstance(target, Place) and start <= target <= start.plus(size)
        return is_near and reference.role is Role.BRANCH

    def _can_stay(self, start: Place, size: int) -> bool:
        """Can one variant of an alternative keep its bytes? The loader must fill in its fields."""
        for insn in self.source.code.between(start, size):
            if self.edits.changes(insn) or insn.place in self.source.graph.side.labels:
                return False
            for reference in insn.references:
                target = reference.target
                if reference.role is Role.BRANCH:
                    target = self.out.destination(insn, target)
                is_known = is_label(target) or self.source.is_in_vmlinux(target)
                can_relocate = is_known and reference.size >= REL32
                if not (can_relocate or self._stays_inside(reference, start, size)):
                    return False
        return True

    def _unchanged(self, start: Place, size: int, origin: Place) -> Item:
        code, fields, rows = self.out.code_of(start, size), [], []
        for insn in self.source.code.between(start, size):
            offset = insn.place.offset - start.offset
            own = self.out.fields(insn, code[offset : offset + insn.op.len])
            for reference, field in zip(insn.references, own, strict=True):
                if not self._stays_inside(reference, start, size):
                    fields.append(field._replace(offset=offset + field.offset))
        for offset in range(size):
            rows += _listed(self.out.rows(start.plus(offset), start.plus(offset)), offset)
        return Item(code, origin, fields, rows, is_alternative=True)

    def _row(self, variant: Variant, replacement: Item, data: bytes, offset: int = 0) -> Row:
        label = self.out.labels.new()
        self.out.replacements.mark(label)
        self.out.replacements.add(replacement)
        return Row(tables.ALTERNATIVES, tables.Entry(data, {tables.DESTINATION: label}), offset)

    def _keep_alternatives(self, group: Alternatives) -> None:
        item = self._unchanged(group.start, group.size, group.start)
        rows = list(item.rows)
        for variant in group.variants:
            replacement = self._unchanged(variant.first, variant.size, variant.site)
            offset = variant.site.offset - group.start.offset
            rows.append(self._row(variant, replacement, variant.entry.data, offset))
        item.rows = rows
        self.out.hot.add(item)
        for offset in range(group.size):
            self.out.labels.marked[label_of(group.start.plus(offset))] = item, offset

    def _check_expandable(self, group: Alternatives) -> None:
        inside = {group.start.plus(offset) for offset in range(group.size)}
        entries = self.source.entries
        is_patched_twice = any(tables.PARAVIRT_SITES in entries.get(at, ()) for at in inside)
        if is_patched_twice or any(variant.site != group.start for variant in group.variants):
            raise self.source.refuse(group.start, "must change, but the kernel patches it twice")
        interior = inside - {group.start}
        if interior & self.targets and any(
            target in interior and at not in inside for at, target in self.source.edges
        ):
            raise self.source.refuse(group.start, "must change, but a branch leads into it")

    def _expand_alternatives(self, group: Alternatives) -> None:
        """Emit the variants one after another. The loader then only chooses a jump to one."""
        self._check_expandable(group)
        out, end, rows = self.out, self.out.labels.new(), []
        starts = [out.labels.new() if variant.size else end for variant in group.variants]
        for variant, start in zip(group.variants, starts, strict=True):
            data = bytearray(variant.entry.data)
            for at in tables.alternative_size_fields(self.source.kernel):
                data[at] = JUMP_SIZE
            replacement = Item(jump(start).code, group.start, [branch_field(b"\xe9", start)])
            rows.append(self._row(variant, replacement, bytes(data)))
        out.hot.mark(label_of(group.start))
        out.hot.add(Item(NOP5, group.start, (), rows))
        out.local_labels = {group.start: out.labels.new()}
        self._emit(self.source.code.between(group.start, group.size))
        for (_, _, first, size), start in zip(group.variants, starts, strict=True):
            if instructions := self.source.code.between(first, size):
                out.hot.jump(end, group.end)
                out.hot.mark(start)
                out.local_labels = {insn.place: out.labels.new() for insn in instructions}
                out.local_labels[first.plus(size)] = end
                self._emit(instructions)
        out.local_labels = {}
        out.hot.mark(end)

    def _copy_alternatives(self, group: Alternatives) -> None:
        spans = [(group.start, group.size), *((v.first, v.size) for v in group.variants)]
        if all(self._can_stay(*span) for span in spans):
            self._keep_alternatives(group)
        else:
            self._expand_alternatives(group)

    def function(self, function: Function) -> list[Item]:
        out, body, end = self.out, self.source.body(function), function.place.plus(function.size)
        done = 0
        for number, insn in enumerate(body):
            if group := self.source.alternatives.get(insn.place):
                self._emit(body[done:number])
                self._copy_alternatives(group)
                done = number + len(self.source.code.between(group.start, group.size))
        self._emit(body[done:])
        # Assembly can run on into the next function. A call that never returns needs room too.
        last = body[-1]
        may_go_on = last.op.flow_control not in x86.ENDS or last.place in self.source.graph.listed
        if may_go_on and self.source.code.is_boundary(end):
            out.hot.jump(out.destination(last, end) if end in self.targets else end, last.place)
        out.hot.add(Item(bytes([INT3]), last.place))
        items = out.hot.items + out.cold.items
        out.hot.items, out.cold.items = [], []
        return items


def copy_functions(
    source: Source,
    functions: Collection[Function],
    edits: Edits,
    entered: Collection[Place] = (),
) -> Copy:
    """Copy the functions, and any that share code with them. Raises NotCopyable.

    `entered` are the instructions whose copies the caller will send control to.
    """
    wanted = source.with_relatives(functions)
    copier = _Copier(source, wanted, edits, entered)
    linker = Linker(source, copier.out.labels)
    for function in wanted:
        linker.add_function(function, copier.function(function))
    return linker.link(copier.out.replacements.items, copier.out.jump_tables.items, entered)
