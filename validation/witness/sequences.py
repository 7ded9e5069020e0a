"""The outside witness's search for sensitive sequences in the code that a guest really holds."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby

import capstone

from kofferdam.rewriter.verify.sequences import offsets_of_sequences
from kofferdam.validation.witness.memory import KERNEL_IMAGE, Snapshot

# An instruction, and the start of the check that must follow it.
GUARDED = re.compile(
    r"""
      wrmsr\ ;(cmp\ ecx,\ 0x6e1;jne|lea\ rcx,\ \[rcx\ -\ 0x6e1\];jecxz)
    | mov\ (?P<register>cr\d),\ \w+;mov\ \w+,\ (?P=register);
    | l(?P<table>[gi]dt|ldt)\ [^;]+;s(?P=table)
    | ltr\ \w+;str
    """,
    re.VERBOSE,
)
GUARD_SIZE = 16
# Capstone does not know wrmsrns, so it is decoded as wrmsr, which takes the same guard.
WRMSRNS, WRMSR = b"\x0f\x01\xc6", b"\x0f\x30"
REX = re.compile(rb"[\x40-\x4f]?")


def _runs(snapshot: Snapshot) -> Iterator[tuple[int, bytes]]:
    """Executable memory in stretches without a gap, since a sequence can span two pages."""
    pages, before = [], 0
    for address, data in sorted(snapshot.code.items()):
        pages.append((address - before, address, data))
        before += len(data)
    for _, group in groupby(pages, key=lambda page: page[0]):
        run = list(group)
        yield run[0][1], b"".join(data for *_, data in run)


def _listing(code: bytes) -> Iterator[tuple[int, int, str, str]]:
    yield from capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64).disasm_lite(code, 0)


def unguarded(snapshot: Snapshot) -> list[int]:
    """The address of each sequence that no check follows. In vmlinux none can have one."""
    found = []
    for start, code in _runs(snapshot):
        for offset in offsets_of_sequences(code):
            lines = _listing(code[offset : offset + GUARD_SIZE].replace(WRMSRNS, WRMSR, 1))
            text = "".join(f"{mnemonic} {operands};" for _, _, mnemonic, operands in lines)
            if start in KERNEL_IMAGE or not GUARDED.match(text):
                found.append(start + offset)
    return found


def is_intended(snapshot: Snapshot, function: int, address: int) -> bool:
    """Does decoding from a function's start give an instruction that begins with the sequence?"""
    start, code = next(run for run in _runs(snapshot) if 0 <= function - run[0] < len(run[1]))
    body = code[function - start : address - start + GUARD_SIZE]
    offset = address - function
    return any(at <= offset and REX.fullmatch(body[at:offset]) for at, *_ in _listing(body))
