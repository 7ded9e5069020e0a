"""Prove, from the two files' bytes alone, that a copy does what its original does, with checks.

The verifier runs through both programs side by side, from each redirect and along every path. The
copy may add only tests and calls of the monitor, which must overwrite nothing that is still needed.
What a test establishes travels along the path, so a branch past it leaves its store unchecked.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kofferdam.rewriter.verify import links
from kofferdam.rewriter.verify.effects import FLAGS, written_registers
from kofferdam.rewriter.verify.listing import RIP_RELATIVE, Address, Line, Listing
from kofferdam.rewriter.verify.liveness import Liveness
from kofferdam.rewriter.verify.needs import (
    INDIRECT_THUNK,
    RETURN_THUNK,
    exit_of,
    helper_need,
    store_need,
)
from kofferdam.rewriter.verify.probes import Fact, Test, find_tests, text
from kofferdam.rewriter.verify.program import (
    BUGS,
    DESTINATION,
    EXCEPTIONS,
    FTRACE_SITES,
    JUMP_LABELS,
    KEY,
    PARAVIRT_SITES,
    RETPOLINE_SITES,
    RETURN_SITES,
    STATIC_CALL_SITES,
    Formats,
    Point,
    Program,
    plus,
)
from kofferdam.rewriter.verify.redirects import check_old_code, check_windows

CHECK_STORE, CHECK_HELPER = (
    Address("kofferdam_check_store", 0),
    Address("kofferdam_check_helper", 0),
)
# A copy's entry in these tables must be there if the original's is, with the same constants.
MIRRORED = (BUGS, PARAVIRT_SITES, RETURN_SITES)
TEST_KEY = "cmp dword ptr [rip], 0"
# Stands for any fact, for the one instruction after a call of the monitor.
ASKED = "asked"


@dataclass(frozen=True)
class CopyClaim:
    formats: Formats
    # The bits of the filter that the compartment must test. None for a copy with no checks.
    mask: int | None
    # The import or the register of each exit, by its number.
    exits: Mapping[int, str]
    # The description of each import that writes where its caller points, and of each register
    # through which such an import may be called.
    helpers: Mapping[str, int]


class _Differs(Exception):
    pass


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise _Differs(problem)


def _string(listing: Listing, address: Address) -> bytes:
    return listing.data(address.base)[address.offset :].partition(b"\0")[0]


def _skip(program: Program, point: Point) -> Point:
    """Go past what has no effect: nops, a function's prologue, and jumps within the program."""
    seen = set()
    while (line := program.lines.get(point.at)) and line.mnemonic in (
        "nop",
        "jmp",
        "endbr64",
        "call",
    ):
        rows = program.rows.get(line.at, ())
        if JUMP_LABELS in rows or program.choices(point):
            break
        if line.mnemonic == "jmp" and line.branch and program.listing.is_code(line.branch):
            if point in seen:
                break
            seen.add(point)
            point = point.towards(line.branch)
        elif line.mnemonic in ("nop", "endbr64") or FTRACE_SITES in rows:
            point = program.following(point, line)
        else:
            break
    return point


class _Comparison:
    def __init__(self, original: Program, copy: Program, claim: CopyClaim) -> None:
        self.original, self.copy, self.claim = original, copy, claim
        self.tests = find_tests(copy, claim.mask) if claim.mask else {}
        self.liveness = Liveness(original)
        self.goes_downwards = any(line.mnemonic == "std" for line in original.listing.lines)
        # Where the copy goes on in the original.
        self.exits_to_old_code: set[Address] = set()
        self._pending: list[tuple[Point, Point, bool]] = []
        self._seen: set[tuple[Point, Point, bool]] = set()
        self._is_c = False
        self._facts: list[Fact | str] = []

    def _later(self, old: Point, new: Point, *, is_asked: bool = False) -> None:
        if (pair := (old, new, is_asked)) not in self._seen:
            self._seen.add(pair)
            self._pending.append(pair)

    def _check_frame(self, old: Point, new: Address, pushed: int = 0) -> None:
        wanted = self.original.listing.state_at(old.runs_at, pushed)
        _require(self.copy.listing.state_at(new) == wanted, "ORC differs from the original's")

    def _pass_test(self, old: Point, test: Test) -> Point:
        is_dead = self.liveness.is_dead(old, test.clobbers, self._is_c)
        _require(is_dead, "a check overwrites what is still needed")
        for line, pushed in zip(test.lines, test.pushed, strict=True):
            self._check_frame(old, line.at, pushed)
            _require(line.at not in self.copy.variants, "the loader may replace part of a check")
        self._later(old, Point(test.failed))
        self._facts.append(test.fact)
        return Point(test.passed)

    def _ask_for_helper(self, old: Point, line: Line, call: Line) -> None:
        """After the call come the helper's description, and a jump for each answer."""
        note = self.copy.lines[plus(call.at, call.size)]
        allowed = self.copy.lines[plus(note.at, note.size)]
        description = self.claim.helpers.get(exit_of(self.original.listing, line) or "")
        is_noted = self.copy.listing.code_of(note) == b"\x0f\x1f\x80" + (description or 0).to_bytes(
            4, "little"
        )
        _require(description is not None and is_noted, "a helper is wrongly described")
        _require(allowed.mnemonic == "je" and allowed.branch, "the monitor's answer is ignored")
        assert allowed.branch
        self._later(old, Point(allowed.branch), is_asked=True)
        refused = self.copy.lines[plus(allowed.at, allowed.size)]
        if line.mnemonic == "call":
            self._later(self.original.following(old, line), Point(refused.at))
        else:
            is_thunk = refused.branch == (RETURN_THUNK, 0) and self.copy.row(
                refused.at, RETURN_SITES
            )
            _require(is_thunk or text(refused) == "ret ", "a refused tail call does not return")

    def _compare_labels(self, old: Point, line: Line, new: Point, other: Line) -> None:
        label = self.original.rows[line.at][JUMP_LABELS].fields
        key, taken = links.as_in_copy(self.original.listing, label[KEY]), Point(label[DESTINATION])
        if row := self.copy.row(other.at, JUMP_LABELS):
            target = row.fields[DESTINATION]
            is_same = other.mnemonic == line.mnemonic and other.branch in (None, target)
            _require(is_same and row.fields[KEY] == key, "a jump label differs")
        else:
            is_test = text(other) == TEST_KEY and other.addresses == ((key.base, key.offset & ~3),)
            other = self.copy.lines[plus(other.at, other.size)]
            condition = "je" if key.offset & 1 else "jne"
            _require(is_test and other.mnemonic == condition, "a jump label is not followed")
            is_dead = self.liveness.is_dead(old, FLAGS, True, trusting=True)
            _require(is_dead, "the flags are needed after a jump label")
            assert other.branch
            target = other.branch
        self._later(taken, Point(target))
        self._later(self.original.following(old, line), self.copy.following(new, other))

    def _compare_rows(self, old: Point, new: Point) -> None:
        original, copy = self.original, self.copy
        fault, twin = original.row(old.runs_at, EXCEPTIONS), copy.row(new.runs_at, EXCEPTIONS)
        _require((fault and fault.data) == (twin and twin.data), "an exception entry differs")
        if fault and twin:
            self._later(Point(fault.fields[DESTINATION]), Point(twin.fields[DESTINATION]))
        for table in MIRRORED:
            row, twin = original.row(old.at, table), copy.row(new.at, table)
            _require((row and row.data) == (twin and twin.data), f"an entry in {table} differs")
            for at in row.fields.keys() - {0} if row and twin else ():
                assert row
                assert twin
                texts = (
                    _string(original.listing, row.fields[at]),
                    _string(copy.listing, twin.fields[at]),
                )
                _require(texts[0] == texts[1], "a bug entry names another file")
        site, twin = original.row(old.at, STATIC_CALL_SITES), copy.row(new.at, STATIC_CALL_SITES)
        is_same = site and twin and site.fields[DESTINATION] == twin.fields[DESTINATION]
        _require(is_same or not twin, "a static call has another key")
        branch = copy.lines[new.at].branch
        is_retpoline = bool(branch and branch.base.startswith(INDIRECT_THUNK))
        is_listed = is_retpoline and original.row(old.at, RETPOLINE_SITES) is not None
        _require(is_listed == bool(copy.row(new.at, RETPOLINE_SITES)), "a retpoline site differs")

    def _is_covered(self, need: tuple[Fact, int]) -> bool:
        facts, highest = [fact for fact in self._facts if isinstance(fact, Fact)], need[0]
        has_start = not highest.is_range or Fact("", highest.base, "", 1, "", "", False, 0) in facts
        return ASKED in self._facts or (has_start and any(fact.covers(*need) for fact in facts))

    def _compare_branches(self, old: Point, line: Line, new: Point, other: Line) -> None:
        listing, target, twin = self.original.listing, line.branch, other.branch
        assert target
        _require(twin and line.mnemonic == other.mnemonic, "a branch differs")
        assert twin
        name = exit_of(listing, line) if self.claim.mask else None
        if listing.is_code(target):
            self._later(old.towards(target), new.towards(twin))
        elif name and twin == (links.THROUGH_EXIT + name, 0):
            need = helper_need(self.claim.helpers[name]) if name in self.claim.helpers else None
            # The monitor's answer comes in the flags, which a conditional call still needs.
            is_exempt = line.mnemonic not in ("call", "jmp") and target.base.startswith(
                INDIRECT_THUNK
            )
            _require(
                not need or is_exempt or self._is_covered(need), "a helper's buffer is unchecked"
            )
        else:
            _require(twin == target, "a branch leads elsewhere")
            _require(name is None or name in self._facts, "a call is unchecked")

    def _compare_plain(self, line: Line, other: Line) -> None:
        listing = self.original.listing
        if not (line.addresses or other.addresses):
            is_same = listing.code_of(line) == self.copy.listing.code_of(other)
        elif cases := self.original.cases(line):
            twins = self.copy.cases(other)
            is_same = text(line) == text(other) and len(cases) == len(twins)
            for case, twin in zip(cases, twins, strict=False):
                self._later(Point(case), Point(twin))
        else:
            wanted = tuple(links.as_in_copy(listing, address) for address in line.addresses)
            is_same = other.addresses == wanted and RIP_RELATIVE.sub(
                "[rip]", text(line)
            ) == RIP_RELATIVE.sub("[rip]", text(other))
        _require(is_same, "an instruction differs")
        if self.claim.mask and (need := store_need(listing, line)):
            may_be_inline = not (need[0].is_range and self.goes_downwards)
            is_checked = ASKED in self._facts or (may_be_inline and self._is_covered(need))
            _require(is_checked, "a store is unchecked")

    def _forget(self, line: Line) -> None:
        if line.branch or line.mnemonic == "call":
            self._facts = []
            return
        code = self.original.listing.code_of(line)
        written = written_registers(line.mnemonic, line.operands, code)
        self._facts = [
            fact
            for fact in self._facts
            if isinstance(fact, Fact)
            and written.isdisjoint((fact.base, fact.index_register, fact.bit))
        ]

    def _leaves_copy(self, old: Point, address: Address) -> None:
        target = Address(address.base.removeprefix(links.ORIGINAL), address.offset)
        _require(_skip(self.original, Point(target)) == old, "a branch leads elsewhere")
        self.exits_to_old_code.add(target)

    def _step(self, old: Point, new: Point) -> tuple[Point, Point] | None:
        """Compare one instruction, or pass one check. Returns the points that follow, if any."""
        original, copy = self.original, self.copy
        old, new = _skip(original, old), _skip(copy, new)
        line, other = original.lines.get(old.at), copy.lines.get(new.at)
        is_site = bool(copy.choices(new))
        is_patched = is_site or copy.row(new.at, JUMP_LABELS)
        target = other.branch if other and other.mnemonic == "jmp" and not is_patched else None
        if target and target.base.startswith(links.ORIGINAL):
            new = Point(target)
        if new.at.base.startswith(links.ORIGINAL):
            self._leaves_copy(old, new.at)
            return None
        _require(other, "control runs off the copy")
        assert other
        if line is None:
            _require(other.mnemonic == "int3", "the copy goes on where the original ends")
            return None
        if not is_site and (test := self.tests.get(new.at)):
            return old, self._pass_test(old, test)
        if (choices := original.choices(old)) or is_site:
            features = (
                [variant.feature for variant in program.variants.get(point.at, ())]
                for program, point in ((original, old), (copy, new))
            )
            _require(choices and next(features) == next(features), "an alternative differs")
            for pair in zip(choices, copy.choices(new), strict=True):
                self._later(*pair)
            return None
        if original.row(line.at, JUMP_LABELS):
            self._compare_labels(old, line, new, other)
            return None
        self._check_frame(old, new.runs_at)
        if other.mnemonic == "call" and other.branch == CHECK_STORE:
            self._facts.append(ASKED)
            return old, copy.following(new, other)
        if other.mnemonic == "call" and other.branch == CHECK_HELPER:
            self._ask_for_helper(old, line, other)
            return None
        if old.runs_at in original.rows or new.runs_at in copy.rows or line.branch or old.variant:
            self._compare_rows(old, new)
        if line.branch:
            self._compare_branches(old, line, new, other)
        else:
            self._compare_plain(line, other)
        if self._facts:
            self._forget(line)
        if original.ends_path(line):
            return None
        following = original.following(old, line), copy.following(new, other)
        if line.branch:
            self._later(*following)
            return None
        return following

    def compare_from(self, old: Address, new: Address, is_c: bool) -> Iterator[tuple[Address, str]]:
        self._is_c = is_c
        self._later(Point(old), Point(new))
        while self._pending:
            here, there, is_asked = self._pending.pop()
            self._facts = [ASKED] if is_asked else []
            try:
                while following := self._step(here, there):
                    here, there = following
            except _Differs as problem:
                yield here.at, str(problem)


def _problems(image: bytes, copy_image: bytes, claim: CopyClaim) -> Iterator[tuple[Address, str]]:
    original, listing = Program(Listing(image), claim.formats), Listing(copy_image)
    redirects = links.bind(original, listing, claim.exits)
    comparison = _Comparison(original, Program(listing, claim.formats), claim)
    yield from (*original.listing.undecoded, *listing.undecoded)
    yield from check_windows(original, redirects)
    is_checked, names = claim.mask is not None, original.listing.names
    roots, done = [at for at, name in names.items() if ".cold" not in name], set[Address]()
    while roots:
        for root in roots:
            reached, problems = check_old_code(original, root, redirects, is_checked)
            yield from problems
            for at in reached:
                yield from comparison.compare_from(
                    at, redirects[at].target, original.is_traced(root)
                )
        done.update(roots)
        roots = sorted(comparison.exits_to_old_code - done)


def find_copy_problems(image: bytes, copy_image: bytes, claim: CopyClaim) -> list[str]:
    problems = _problems(image, copy_image, claim)
    return [f"{at.base}+{at.offset:#x}: {what}" for at, what in problems]
