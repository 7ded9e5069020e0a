"""The verifier's own proof that the function behind a gate with no switch writes nothing."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from kofferdam.rewriter.verify_listing import Address, Line, Listing

RETURN, FENTRY = Address("__x86_return_thunk", 0), Address("__fentry__", 0)
ONLY_READS = re.compile(r"cmp|test|bt|nop|endbr64|push|ret|i?div|mul|c[dqw][deoq]+")
WRITES_FIRST = re.compile(
    r"ad[cd]|and|bswap|cmov\w+|dec|imul|inc|lea|mov(abs|sxd?|zx)?|neg|not|x?or|pop|ro[lr]|s[ah][lr]"
    r"|sbb|set\w+|sub"
)
REGISTER_OR_FRAME = re.compile(
    r"(?!rsp|esp|[cd]r\d|[c-gs]s$)\w+|\w+ ptr \[rsp( [+-] (0x)?[\da-f]+)?\]"
)
BY_A_CONSTANT = re.compile(r"(add|sub) rsp, -?(0x)?[\da-f]+")


def _may_write(line: Line) -> bool:
    if line.branch or ONLY_READS.fullmatch(line.mnemonic):
        return False
    if BY_A_CONSTANT.fullmatch(f"{line.mnemonic} {line.operands}"):
        return False
    first = line.operands.partition(", ")[0]
    # With one operand, that is a source.
    is_source = line.mnemonic == "imul" and first == line.operands
    return not (
        is_source or (WRITES_FIRST.fullmatch(line.mnemonic) and REGISTER_OR_FRAME.fullmatch(first))
    )


def check_readers(listing: Listing, starts: Collection[Address]) -> Iterator[tuple[Address, str]]:
    if not starts:
        return
    lines = {line.at: line for line in listing.lines}
    replaced = {
        target for field, target in listing.data_pointers() if field.base == ".altinstructions"
    }
    detours: dict[Address, Address] = {}
    for table in ("__jump_table", "__ex_table"):
        # In both, the field of an instruction is followed by that of where it may go instead.
        fields = {field.offset: to for field, to in listing.data_pointers() if field.base == table}
        pairs = ((to, fields.get(offset + 4)) for offset, to in fields.items())
        detours |= {
            at: to for at, to in pairs if to and listing.is_code(at) and listing.is_code(to)
        }
    seen, pending = {*starts, RETURN, FENTRY}, list(starts)
    while pending:
        at = pending.pop()
        line = lines.get(at)
        if line is None or at in replaced or _may_write(line):
            yield at, "this may write, though its entry gate changes no rights"
            continue
        ends = line.mnemonic in ("jmp", "ret") and at not in detours
        after = None if ends else Address(at.base, at.offset + line.size)
        following = {place for place in (after, line.branch, detours.get(at)) if place} - seen
        seen |= following
        pending += following
