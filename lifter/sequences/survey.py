"""The sensitive sequences of a whole kernel or module, with its alternatives applied too."""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables
from kofferdam.lifter.code import FUNCTIONLESS
from kofferdam.lifter.module import Module, Place
from kofferdam.lifter.sequences import sensitive
from kofferdam.lifter.sequences.sensitive import Field, Occurrence
from kofferdam.lifter.x86 import LONGEST_INSTRUCTION
from kofferdam.support.errors import UnsupportedError

# struct alt_instr: its size, and where its two lengths are. A module brings no kernel's BTF with
# it, so each layout is tried. The feature was 16 bits wide until flags were added to it.
ALTERNATIVE_LAYOUTS = ((14, 12), (12, 10), (13, 10))
NOP, CALL, JUMP = b"\x90", 0xE8, 0xE9
BRANCH = struct.Struct("<Bi")


class Finding(NamedTuple):
    section: str
    offset: int
    # The nearest symbol below, and the distance from it; empty where there is none.
    function: str
    function_offset: int
    kind: str
    intended: bool
    field: Field
    instruction: str
    # The sequence is there only once the loader has put an alternative in place.
    alternative: bool


class Survey(NamedTuple):
    findings: tuple[Finding, ...]
    # For each neighbouring kind, and for intended or not, how many there are.
    neighbours: Counter[tuple[str, bool]]


class Applied(NamedTuple):
    """An alternative, as it is once it has been put in place."""

    place: Place
    code: bytes
    # Offsets in `code` of the bytes that only the loader knows.
    unknown: frozenset[int] = frozenset()


@dataclass(frozen=True)
class _Section:
    name: str
    code: bytes
    starts: list[int]
    names: Mapping[int, str]
    relocated: frozenset[int]

    def start_of(self, offset: int) -> int:
        known = bisect_right(self.starts, offset)
        return self.starts[known - 1] if known else 0

    def finding(self, occurrence: Occurrence, base: int, *, alternative: bool) -> Finding:
        offset = base + occurrence.match.offset
        start = self.start_of(offset)
        op = occurrence.instruction
        op.ip += base
        return Finding(
            self.name,
            offset,
            self.names.get(start, ""),
            offset - start,
            occurrence.match.kind.name,
            occurrence.intended,
            occurrence.field,
            format(op, "gr"),
            alternative,
        )

    def occurrences(self) -> Iterator[Occurrence]:
        matches = (m for m in sensitive.find(self.code) if self.relocated.isdisjoint(m.span))
        return sensitive.classify(self.code, self.starts, matches)

    def findings_with(self, patch: Applied) -> Iterator[Finding]:
        """Sequences that have a byte in the patch, and that are not there without it."""
        start, end = patch.place.offset, patch.place.offset + len(patch.code)
        near = max(start - sensitive.LONGEST + 1, 0)
        window = self.code[near:start] + patch.code + self.code[end : end + sensitive.LONGEST - 1]
        base = self.start_of(near)
        matches = []
        for match in sensitive.find(window):
            at = near + match.offset
            new = window[match.offset : match.offset + match.size]
            unknown = any(
                i - start in patch.unknown if start <= i < end else i in self.relocated
                for i in range(at, at + match.size)
            )
            if not (match.kind.is_neighbour or unknown or self.code.startswith(new, at)):
                matches.append(match._replace(offset=at - base))
        if matches:
            code = self.code[base:start] + patch.code + self.code[end : end + LONGEST_INSTRUCTION]
            starts = [at - base for at in self.starts if base <= at <= start]
            for occurrence in sensitive.classify(code, starts, matches):
                yield self.finding(occurrence, base, alternative=True)


def _survey(sections: Mapping[int, _Section], patches: Iterator[Applied]) -> Survey:
    findings = []
    neighbours: Counter[tuple[str, bool]] = Counter()
    for section in sections.values():
        for occurrence in section.occurrences():
            if occurrence.match.kind.is_neighbour:
                neighbours[occurrence.match.kind.name, occurrence.intended] += 1
            else:
                findings.append(section.finding(occurrence, 0, alternative=False))
    for patch in patches:
        findings += sections[patch.place.section].findings_with(patch)
    return Survey(
        tuple(
            sorted(set(findings), key=lambda f: (f.section, f.offset, f.alternative, f.instruction))
        ),
        neighbours,
    )


def _alternatives(
    file: elf.Elf, resolve: Callable[[int], Place | None]
) -> list[tuple[Place, int, Place, int]]:
    """Each alternative's place and size, and its replacement's. `resolve` reads a field."""
    data = file.data(tables.ALTERNATIVES)
    for size, lengths in ALTERNATIVE_LAYOUTS:
        found = []
        for at in range(0, len(data) if len(data) % size == 0 else 0, size):
            original, replacement = resolve(at), resolve(at + 4)
            if (
                original is None
                or replacement is None
                or data[at + lengths + 1] > data[at + lengths]
            ):
                break
            found.append((original, data[at + lengths], replacement, data[at + lengths + 1]))
        if len(found) * size == len(data):
            return found
    raise UnsupportedError(f"{tables.ALTERNATIVES} is in an unknown format")


def _kernel_field(file: elf.Elf) -> Callable[[int], Place | None]:
    """In vmlinux, an alternative's fields are distances to code."""
    table = file.sections[file.index(tables.ALTERNATIVES) or 0]
    code = [(i, s.address, s.size) for i, s in enumerate(file.sections) if s.is_code]

    def resolve(at: int) -> Place | None:
        address = table.address + at + struct.unpack_from("<i", table.data, at)[0]
        # An empty replacement may lie at the very end of its section.
        inside = [Place(i, address - start) for i, start, n in code if 0 <= address - start <= n]
        return inside[-1] if inside else None

    return resolve


def kernel_alternatives(kernel: Kernel) -> Iterator[Applied]:
    file = kernel.vmlinux
    for original, size, replacement, length in _alternatives(file, _kernel_field(file)):
        source = file.sections[replacement.section].data
        code = source[replacement.offset : replacement.offset + length]
        if length == BRANCH.size and code[0] in (CALL, JUMP):
            was, now = (
                file.sections[p.section].address + p.offset for p in (replacement, original)
            )
            code = BRANCH.pack(code[0], BRANCH.unpack(code)[1] + was - now)
        yield Applied(original, code.ljust(size, NOP))


def survey_kernel(kernel: Kernel) -> Survey:
    file = kernel.vmlinux
    sections = {}
    for index, section in enumerate(file.sections):
        if section.is_code:
            # kallsyms has only the linker's marks for code that belongs to no function.
            size = 0 if section.name in FUNCTIONLESS else section.size
            span = range(section.address, section.address + size)
            names = {a - span.start: name for a, _, name in reversed(kernel.symbols) if a in span}
            sections[index] = _Section(
                section.name, section.data, sorted(names), names, frozenset()
            )
    return _survey(sections, kernel_alternatives(kernel))


def survey_module(module: Module) -> Survey:
    file = module.elf
    sections = {}
    for index, section in enumerate(file.sections):
        if section.is_code:
            names = {
                s.value: s.name
                for s in reversed(file.symbols)
                if s.section == index and s.name and s.value < section.size
            }
            relocated = module.relocated(index)
            sections[index] = _Section(section.name, section.data, sorted(names), names, relocated)

    def patches() -> Iterator[Applied]:
        table = file.index(tables.ALTERNATIVES)
        fields = {} if table is None else module.references(table)
        places = {
            at: p for at, p in fields.items() if isinstance(p, Place) and p.section in sections
        }
        for original, size, replacement, length in _alternatives(file, places.get):
            source = sections[replacement.section]
            code = source.code[replacement.offset : replacement.offset + length]
            unknown = frozenset(
                i for i in range(length) if replacement.offset + i in source.relocated
            )
            yield Applied(original, code.ljust(size, NOP), unknown)

    return _survey(sections, patches())
