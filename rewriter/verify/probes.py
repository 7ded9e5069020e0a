"""Recognise the inline tests in a copy, and say what each has established once it has passed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kofferdam.rewriter.verify.effects import FLAGS, R11, WHOLE, memory_operand
from kofferdam.rewriter.verify.links import FILTER_NAME
from kofferdam.rewriter.verify.listing import Address, Line
from kofferdam.rewriter.verify.program import Program, plus

PAGE_SIZE, SLOT = 4096, 8
# Each push, in order, with its pop and what it saves.
SAVES = (("pushfq ", "popfq ", FLAGS), ("push r11", "pop r11", R11))
PER_CPU = "add r11d, dword ptr gs:[rip]", (Address("this_cpu_off", 0),)
HASH_FACTOR, HASH_SHIFT = "0x61c88647", "shr r11d, 0x17"
TARGETS = Address(".data", 0)


class Fact(NamedTuple):
    """The page's worth of bytes that ends at this address is open to the compartment."""

    segment: str
    base: str
    index_register: str
    scale: int
    symbol: str
    # A register whose value, divided by eight, is added to the address.
    bit: str
    # The index counts elements, and they are known to fit in a page.
    is_range: bool
    displacement: int

    def covers(self, highest: Fact, size: int) -> bool:
        below = self.displacement - highest.displacement
        is_exact = self.is_range or self.bit
        return self[:-1] == highest[:-1] and 0 <= below <= (0 if is_exact else PAGE_SIZE - size)


class Test(NamedTuple):
    lines: Sequence[Line]
    # The bytes that are pushed as each line starts.
    pushed: Sequence[int]
    # What the test overwrites and does not put back.
    clobbers: int
    # What holds if it passes: a Fact, or the register with a target that may be called.
    fact: Fact | str
    # Where control goes if it passes, and if it does not, past the pops on either path.
    passed: Address
    failed: Address


def text(line: Line) -> str:
    return f"{line.mnemonic} {line.operands}"


def _lines_from(copy: Program, address: Address | None, count: int) -> list[Line]:
    found: list[Line] = []
    while address and len(found) < count and (line := copy.lines.get(address)):
        found.append(line)
        address = plus(address, line.size)
    return found


def _fact(lines: Sequence[Line], test: int) -> tuple[int, Fact] | None:
    """What the lines before a test of the filter compute, and the first of those lines."""
    is_per_cpu = (text(lines[test - 2]), lines[test - 2].addresses) == PER_CPU
    first = test - 2 - is_per_cpu
    lea, bit, is_range = lines[first], "", False
    operand = memory_operand(lea.operands)
    is_lea = text(lea).startswith("lea r11d, [") and "rip" not in lea.operands
    if text(lines[test - 1]) != "shr r11d, 0xc" or operand is None or not is_lea:
        return None
    _, _, base, index, scale, displacement = operand
    symbol, addend = lea.addresses[0] if lea.addresses else ("", 0)
    before, limit = text(lines[first - 2]), f"cmp {index}, {PAGE_SIZE // scale:#x}"
    if text(lines[first - 1]) == "sar r11, 3" and before.startswith("mov r11, r") and scale == 1:
        registers = [base, index]
        if registers.count("r11") == 1 and before.removeprefix("mov r11, ") in WHOLE:
            registers.remove("r11")
            bit, base, index, first = before.removeprefix("mov r11, "), registers[0], "", first - 2
    elif before == limit and lines[first - 1].mnemonic == "ja":
        if lines[first - 1].branch != lines[test + 1].branch:
            return None
        is_range, first = True, first - 2
    segment = "gs" * is_per_cpu
    return first, Fact(segment, base, index, scale, symbol, bit, is_range, displacement + addend)


def _filter_test(copy: Program, lines: Sequence[Line], test: int) -> Test | None:
    found, jump = _fact(lines, test), lines[test + 1]
    if found is None or jump.mnemonic != "jne" or jump.branch is None:
        return None
    first, fact = found
    # What the test has pushed is what both ways out of it pop.
    slow, saves = _lines_from(copy, jump.branch, len(SAVES)), list[tuple[str, str, int]]()
    for save in reversed(SAVES):
        ways = [*slow[len(saves) :][:1], lines[test + 2 + len(saves)]]
        if text(lines[first - 1]) == save[0] and [*map(text, ways)] == [save[1]] * 2:
            saves.append(save)
            first -= 1
    count, end = len(saves), test + 2 + len(saves)
    if fact.base == "rsp":
        fact = fact._replace(displacement=fact.displacement - SLOT * count)
    popping = range(count, 0, -1)
    slots = [*range(count), *[count] * (test + 2 - first - count), *popping, *popping]
    failed = plus(jump.branch, sum(line.size for line in slow[:count]))
    clobbers = (FLAGS | R11) & ~sum(saved for *_, saved in saves)
    own = [*lines[first:end], *slow[:count]]
    return Test(own, [SLOT * each for each in slots], clobbers, fact, lines[end].at, failed)


def _target_test(lines: Sequence[Line], compare: int) -> Test | None:
    multiply, shift, _, jump = own = lines[compare - 2 : compare + 2]
    register = lines[compare].operands.removeprefix("qword ptr [r11*8], ")
    parts = multiply.operands.split(", ")
    is_hash = multiply.mnemonic == "imul" and parts[::2] == ["r11d", HASH_FACTOR]
    if not (is_hash and WHOLE.get(parts[1]) == register and text(shift) == HASH_SHIFT):
        return None
    if jump.mnemonic != "jne" or jump.branch is None:
        return None
    return Test(own, [0] * len(own), FLAGS | R11, register, lines[compare + 2].at, jump.branch)


def _tests(copy: Program, mask: int) -> Iterator[Test | None]:
    lines = copy.listing.lines
    for number, line in enumerate(lines):
        if line.addresses == (Address(FILTER_NAME, 0),):
            if text(line) == f"test byte ptr [r11], {mask:#x}":
                yield _filter_test(copy, lines, number)
        elif line.addresses == (TARGETS,) and line.mnemonic == "cmp":
            yield _target_test(lines, number)


def find_tests(copy: Program, mask: int) -> dict[Address, Test]:
    """The sound tests, by their first instruction. Any other will differ from the original."""
    return {test.lines[0].at: test for test in _tests(copy, mask) if test}
