"""The verifier's own proof that the function behind a gate with no switch writes nothing."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from kofferdam.rewriter.verify.listing import Address, Line, Listing

RETURN, FENTRY = Address("__x86_return_thunk", 0), Address("__fentry__", 0)
ONLY_READS = re.compile(r"cmp|test|bt|nop|endbr64|i?div|mul|c[dqw][deoq]+")
WRITES_FIRST = re.compile(
    r"ad[cd]|and|bswap|cmov\w+|dec|imul|inc|lea|mov(abs|sxd?|zx)?|neg|not|x?or|ro[lr]|s[ah][lr]"
    r"|sbb|set\w+|sub"
)
REGISTER = re.compile(r"(?!([re]?spl?|[cd]r\d+|[c-gs]s)$)\w+")
IN_FRAME = re.compile(r"(?P<width>\w+) ptr \[rsp( \+ (?P<at>(0x)?[\da-f]+))?\]")
WHOLE_WORD = re.compile(r"r(?!sp)(\d+|[a-z]{2})|qword ptr .*|-?(0x)?[\da-f]+")
BY_A_CONSTANT = re.compile(r"(add|sub) rsp, (-?(0x)?[\da-f]+)")
WIDTHS = {"byte": 1, "word": 2, "dword": 4, "qword": 8}
LARGEST_FRAME = 1024


def _growth(line: Line, depth: int) -> int | None:
    """How much a line grows a frame of `depth` bytes. None if it may write or return elsewhere."""
    first = line.operands.partition(", ")[0]
    if line.mnemonic == "ret" or line.branch == RETURN:
        return None if depth or line.mnemonic == "call" or (first and not line.branch) else 0
    if line.branch:
        return None if line.branch == FENTRY and line.mnemonic != "call" else 0
    # The operand of a one-operand imul is only read.
    if ONLY_READS.fullmatch(line.mnemonic) or (line.mnemonic, first) == ("imul", line.operands):
        return 0
    if moved := BY_A_CONSTANT.fullmatch(f"{line.mnemonic} {line.operands}"):
        return int(moved[2], 0) * (1 if moved[1] == "sub" else -1)
    if line.mnemonic == "push":
        return 8 if WHOLE_WORD.fullmatch(first) else None
    if line.mnemonic == "pop":
        return -8 if WHOLE_WORD.fullmatch(first) and REGISTER.fullmatch(first) else None
    store = IN_FRAME.fullmatch(first)
    fits = store and int(store["at"] or "0", 0) + WIDTHS.get(store["width"], 64) <= depth
    return (
        0 if WRITES_FIRST.fullmatch(line.mnemonic) and (fits or REGISTER.fullmatch(first)) else None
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
        # In both tables, an instruction's address is followed by its alternative destination.
        fields = {field.offset: to for field, to in listing.data_pointers() if field.base == table}
        pairs = ((to, fields.get(offset + 4)) for offset, to in fields.items())
        detours |= {
            at: to for at, to in pairs if to and listing.is_code(at) and listing.is_code(to)
        }
    pending = [(start, 0) for start in starts]
    seen = set(pending)
    while pending:
        at, depth = pending.pop()
        line = lines.get(at)
        growth = None if line is None or at in replaced else _growth(line, depth)
        if line is None or growth is None or not 0 <= depth + growth <= LARGEST_FRAME:
            yield at, "this may write, though its entry gate changes no rights"
            continue
        following = {(detours[at], depth)} if at in detours else set()
        if at in detours or line.mnemonic not in ("jmp", "ret"):
            following.add((Address(at.base, at.offset + line.size), depth + growth))
        if line.branch and line.branch not in (RETURN, FENTRY):
            following.add((line.branch, 0 if line.mnemonic == "call" else depth))
        pending += following - seen
        seen |= following
