"""The verifier's check that a sensitive sequence occurs only where a sound guard follows it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

from kofferdam.rewriter.verify.listing import Address, Line, Listing

STUB_SECTIONS = (".text.kofferdam.moved", ".init.text.kofferdam.moved")
MAY_STORE = "kofferdam_may_store"
LOADS = ("cr0", "cr2", "cr3", "cr4", "gdt", "idt", "ldt", "tr")
ROUTINES = frozenset({MAY_STORE, "kofferdam_store", *(f"kofferdam_load_{name}" for name in LOADS)})
STORES = ("sgdt", "sidt", "sldt", "str")

# Deliberately not shared with the lifter, so that a mistake there is caught here.
SEQUENCE = re.compile(
    rb"""\x0f(?= [\x30\x22]
        | \x01[\xc6\x10-\x1f\x50-\x5f\x90-\x9f\x30-\x37\x70-\x77\xb0-\xb7\xf0-\xf7]
        | \x00[\x10-\x1f\x50-\x5f\x90-\x9f\xd0-\xdf] )
    """,
    re.VERBOSE,
)
IMMEDIATE_WRMSRNS = re.compile(rb"(?:\xc4(.)\x7a|\x62(.)\x7e\x08)\xf6[\xc0-\xc7]", re.DOTALL)

# In these patterns, a branch's target is the number of lines that it goes forward or back.
MSR_GUARD = re.compile(
    r"lea rcx, \[rcx - 0x6e1\];jecxz 6;lea rcx, \[rcx \+ 0x6e1\];(wrmsr|misread);"
    r"lea rcx, \[rcx - 0x6e1\];jecxz 4;jmp 7;"
    r"cmp kofferdam_armed, (?P<core>\w+);jne -6;cmp kofferdam_armed, (?P=core);jne 3;"
    r"ud2;nop dword ptr \[rax \+ 0x4b44\w\w00\];lea rcx, \[rcx \+ 0x6e1\];"
)
MSR_LINES = range(-3, 11)
STORE_GUARD = re.compile(rf"pushfq;call {MAY_STORE};jne 4;popfq;s[^;]+;jmp 2;popfq;")
STORE_LINES = range(-4, 3)


def offsets_of_sequences(code: bytes) -> list[int]:
    found = [match.start() for match in SEQUENCE.finditer(code)]
    for match in IMMEDIATE_WRMSRNS.finditer(code) if b"\xf6" in code else ():
        if (match[1][0] & 0x1F if match[1] else match[2][0] & 7) == 7:
            found.append(match.start())
    return sorted(found)


def _text(lines: Sequence[Line], centre: int, around: range) -> str:
    body = lines[max(centre + around.start, 0) : centre + around.stop + 1]
    numbers = {line.at: number for number, line in enumerate(body)}
    tokens = []
    for number, line in enumerate(body[: len(around)]):
        operands = line.operands
        if line.branch:
            operands = (
                str(numbers[line.branch] - number) if line.branch in numbers else line.branch.base
            )
        elif line.addresses and line.addresses[0].offset == 0:
            operands = operands.replace("dword ptr [rip]", line.addresses[0].base)
        tokens.append(f"{line.mnemonic} {operands}".strip() + ";")
    return "".join(tokens)


def check_sequences(
    listing: Listing, gate_sections: Collection[str], core_rights: int
) -> Iterator[tuple[Address, str]]:
    """Report unguarded sequences. A gate's wrmsr is left to shapes.py, which checks the gate."""
    stubs = [line for line in listing.lines if line.at.base in STUB_SECTIONS]
    guarded = set()
    for number, line in enumerate(stubs):
        if line.mnemonic in STORES and STORE_GUARD.fullmatch(_text(stubs, number, STORE_LINES)):
            guarded.add(line.at)
        elif line.mnemonic in ("wrmsr", "misread"):
            guard = MSR_GUARD.fullmatch(_text(stubs, number, MSR_LINES))
            if guard and int(guard["core"], 0) == core_rights:
                guarded.add(line.at)
    for line in listing.lines:
        if line.mnemonic == "wrmsr" and line.at.base in gate_sections:
            guarded.add(line.at)
        elif line.mnemonic in STORES and line.at not in guarded:
            yield line.at, "a descriptor store has no guard"
    for section, code in listing.known_code():
        for offset in offsets_of_sequences(code):
            if Address(section, offset) not in guarded:
                yield Address(section, offset), "a sensitive sequence has no guard"


def check_stub_frames(listing: Listing) -> Iterator[tuple[Address, str]]:
    """ORC must give the same depth on both sides of a jump into a stub, or out of one."""
    for line in listing.lines:
        target = line.branch
        if target and (line.at.base in STUB_SECTIONS) != (target.base in STUB_SECTIONS):
            depth = 8 if line.mnemonic == "call" else listing.depth_at(line.at)
            # An alternative has no ORC of its own.
            if (
                line.at.base != ".altinstr_replacement"
                and listing.is_code(target)
                and abs(listing.depth_at(target)) != abs(depth)
            ):
                yield line.at, "ORC does not match across a stub's jump"
