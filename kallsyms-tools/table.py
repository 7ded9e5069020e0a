"""Decode the kallsyms tables of a stripped vmlinux.

The tables have no header and their order has changed between kernels, so each layout is tried
and only one that puts `_stext` at the start of the text is accepted.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kofferdam.kallsyms.elf import Elf, Section, align_up
from kofferdam.support.errors import InputError

TOKENS = 256
NAMES_PER_MARKER = 256
# Every digit occurs in some name, so each is the token of its own character code.
DIGIT_TOKENS = b"".join(bytes((digit, 0)) for digit in b"0123456789")
LONGEST_TOKEN = 64
MOST_SYMBOLS = 1 << 21
# A packed name is at least a length and a token, and at most KSYM_NAME_LEN tokens.
MARKER_STEP = range(2 * NAMES_PER_MARKER, 514 * NAMES_PER_MARKER)
FALSE_MARKERS = 3
U64 = (1 << 64) - 1


class KernelSymbol(NamedTuple):
    address: int
    kind: str
    name: str


class _Tokens(NamedTuple):
    start: int
    index_end: int
    text: tuple[str, ...]


class _Names(NamedTuple):
    count_at: int
    packed: list[bytes]


def _u32(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + 4], "little")


def _token_tables(data: bytes) -> Iterator[_Tokens]:
    """Find kallsyms_token_table by its digits, and confirm it by the index that follows it."""
    for match in re.finditer(re.escape(DIGIT_TOKENS), data):
        rest = TOKENS - ord("0")
        window = data[match.start() : match.start() + rest * LONGEST_TOKEN]
        end = match.start() + sum(len(token) + 1 for token in window.split(b"\0", rest)[:rest])
        for index_at in sorted({align_up(end, 4), align_up(end, 8)}):
            if index_at + 2 * TOKENS > len(data):
                continue
            index = struct.unpack_from(f"<{TOKENS}H", data, index_at)
            start = match.start() - index[ord("0")]
            text = data[max(start, 0) : end - 1].decode("latin-1").split("\0")
            if len(text) == TOKENS and index[-1] == end - 1 - start - len(text[-1]):
                yield _Tokens(start, index_at + 2 * TOKENS, tuple(text))


def _marker_tables(data: bytes, before: int) -> Iterator[tuple[int, list[int]]]:
    """Find kallsyms_markers. A three-byte sort index per name may lie between it and `before`."""
    floor = max(0, before - 4 * MOST_SYMBOLS)
    at = before
    while (at := data.rfind(bytes(4), floor, at + 3)) >= 0:
        if at % 4:
            continue
        markers = [0]
        for place in range(at + 4, before, 4):
            if (marker := _u32(data, place)) - markers[-1] not in MARKER_STEP:
                break
            markers.append(marker)
        # The bytes after the last marker can look like more markers.
        for count in range(len(markers), max(len(markers) - FALSE_MARKERS - 1, 4), -1):
            yield at, markers[:count]


def _split_names(data: bytes, start: int, count: int, markers: list[int]) -> list[bytes] | None:
    packed = []
    at = start
    for number in range(count):
        if number % NAMES_PER_MARKER == 0 and at - start != markers[number // NAMES_PER_MARKER]:
            return None
        size = data[at]
        at += 1
        if size & 0x80:  # long names, added for Rust, have a two-byte length
            size = size & 0x7F | data[at] << 7
            at += 1
        packed.append(data[at : at + size])
        at += size
    return packed


def _find_names(data: bytes, tokens: _Tokens) -> _Names | None:
    for markers_at, markers in _marker_tables(data, tokens.start):
        latest = (markers_at - markers[-1]) & ~3
        for count_at in range(latest, max(0, latest - MARKER_STEP.stop), -4):
            count = _u32(data, count_at)
            if (count - 1) // NAMES_PER_MARKER != len(markers) - 1:
                continue
            for start in (count_at + 8, count_at + 4):
                if packed := _split_names(data, start, count, markers):
                    return _Names(count_at, packed)
    return None


def _address_tables(section: Section, tokens: _Tokens, names: _Names) -> Iterator[list[int]]:
    """Yield the addresses under each known layout."""
    data, count = section.data, len(names.packed)
    size = align_up(4 * count, 8)
    # The offsets lie before the names in older kernels, and after the token index in newer ones.
    for at in (names.count_at - 8 - size, align_up(tokens.index_end, 8), tokens.index_end):
        if at < 0 or at + size + 8 > len(data):
            continue
        offsets = struct.unpack_from(f"<{count}i", data, at)
        (base,) = struct.unpack_from("<Q", data, at + size)
        # KALLSYMS_ABSOLUTE_PERCPU: per-CPU offsets as they are, and the rest negated.
        yield [o if o >= 0 else base - 1 - o for o in offsets]
        # Without that option: unsigned offsets from the base.
        yield [base + (o & 0xFFFFFFFF) for o in offsets]
        # Without kallsyms_relative_base: each offset is relative to its own address.
        yield [section.address + at + 4 * i + o & U64 for i, o in enumerate(offsets)]


def decode_kallsyms(vmlinux: Elf) -> tuple[KernelSymbol, ...]:
    """Every symbol that the running kernel lists in /proc/kallsyms, in the same order."""
    text = vmlinux.index(".text")
    rodata = vmlinux.index(".rodata")
    if text is None or rodata is None:
        raise InputError("an ELF file, but not a Linux kernel; give a vmlinuz or vmlinux")
    section = vmlinux.sections[rodata]
    for tokens in _token_tables(section.data):
        found = _find_names(section.data, tokens)
        if found is None:
            continue
        names = [packed.decode("latin-1").translate(tokens.text) for packed in found.packed]
        anchor = next((i for i, name in enumerate(names) if name[1:] == "_stext"), None)
        if anchor is None:
            continue
        for addresses in _address_tables(section, tokens, found):
            if addresses[anchor] == vmlinux.sections[text].address:
                return tuple(
                    KernelSymbol(address, name[0], name[1:])
                    for address, name in zip(addresses, names, strict=True)
                )
    raise InputError("no kallsyms tables found; this must be a kernel built with CONFIG_KALLSYMS")
