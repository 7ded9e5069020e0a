"""Prove, from a rewritten module's bytes alone, that no crossing or sequence is left unguarded.

This shares nothing with the lifter or the rewriter: it reads the file with pyelftools and decodes
it with Capstone, so that a mistake of theirs is not repeated here.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from elftools.common.exceptions import ELFError

from kofferdam.rewriter.verify.arguments import check_copies, without_copies
from kofferdam.rewriter.verify.listing import Address, Line, Listing
from kofferdam.rewriter.verify.readers import check_readers
from kofferdam.rewriter.verify.sequences import (
    ROUTINES,
    STUB_SECTIONS,
    check_sequences,
    check_stub_frames,
)
from kofferdam.rewriter.verify.shapes import Shapes
from kofferdam.sgt.keys import CORE_RIGHTS as ARMED
from kofferdam.support.errors import InputError, KofferdamError

MAIN_GATES = ".text.kofferdam"
GATE_SECTIONS = (MAIN_GATES, ".init.text.kofferdam")
TRAMPOLINES = ".static_call.text"
# Sections that point to code only to patch or describe it; nothing is called through them.
DESCRIPTIVE = re.compile(
    r"\.(altinstructions|parainstructions|smp_locks|orc_unwind_ip|ibt_endbr_seal|\w+_sites)"
    r"|__(jump|ex|bug)_table|__mcount_loc|__patchable_function_entries"
    r"|_error_injection_whitelist|_kprobe_blacklist|\.kofferdam\.descriptor"
)
SWITCH = re.compile(r"qword ptr \[r\w+\*8\]")
INDIRECT_THUNK = "__x86_indirect_thunk_"
RETURN_THUNK = "__x86_return_thunk"
FRAMED, FRAME_ENDS = -16, ("kofferdam_leave", "kofferdam_resume")


@dataclass(frozen=True)
class Claim:
    """What the monitor will believe about a module."""

    own_rights: int
    core_rights: int
    # The offset and kind, in lower case, of each gate in the main gate section.
    rows: Sequence[tuple[int, str]]
    ibt: bool
    # For a strict module: by exit, the offset at which the monitor resumes with the core's rights.
    departures: Mapping[int, int] | None = None
    # The module's checked copy confines it, so no entry gate may take the compartment's rights.
    uses_software: bool = False


class _Verifier:
    def __init__(self, image: bytes, claim: Claim) -> None:
        self.listing = listing = Listing(image)
        self.claim = claim
        self.kinds = {Address(MAIN_GATES, offset): kind for offset, kind in claim.rows}
        self.kinds |= {a: "entry" for a in listing.functions if a.base == GATE_SECTIONS[1]}
        self.original = [line for line in listing.lines if line.at.base not in GATE_SECTIONS]
        self.functions = {
            a for a in listing.functions if a.base not in (*GATE_SECTIONS, TRAMPOLINES)
        }

    def _is_switch(self, line: Line) -> bool:
        """Whether this is a jump through a read-only table. pointers() checks the targets."""
        if (
            line.mnemonic != "jmp"
            or not SWITCH.fullmatch(line.operands)
            or self.claim.departures is not None
        ):
            return False
        first = [a for field, a in self.listing.data_pointers() if (field,) == line.addresses]
        return any(map(self.listing.is_code, first)) and line.addresses[0].base.startswith(
            ".rodata"
        )

    def branches(self) -> Iterator[tuple[Address, str]]:
        ftrace_sites = set(self.listing.table("__mcount_loc", 8))
        for line in self.original:
            target = line.branch
            if line.is_indirect:
                is_paravirt = [a.base for a in line.addresses] == [
                    "pv_ops"
                ] and line.mnemonic == "call"
                if not (is_paravirt or self._is_switch(line)):
                    yield line.at, "an indirect branch has no gate"
            elif target is None:
                continue
            elif line.at.base == TRAMPOLINES:
                if target in self.functions:
                    yield line.at, "a static call leads past an entry gate"
            elif target.base in GATE_SECTIONS:
                if self.kinds.get(target) not in ("helper", "borrow", "switch"):
                    yield line.at, "a branch leads to no exit gate"
            elif target.base == TRAMPOLINES or not self.listing.is_code(target):
                in_place = {
                    RETURN_THUNK: line.mnemonic != "call",
                    "__fentry__": line.at in ftrace_sites,
                    "BUG_func": line.at.base == ".altinstr_replacement",
                }
                checks = line.at.base in STUB_SECTIONS and target.base in ROUTINES
                if not (in_place.get(target.base) or (checks and not target.offset)):
                    yield line.at, f"the branch to {target.base} has no gate"

    def pointers(self) -> Iterator[tuple[Address, str]]:
        held = [(line.at, address) for line in self.original for address in line.addresses]
        held += [
            (f, a) for f, a in self.listing.data_pointers() if not DESCRIPTIVE.fullmatch(f.base)
        ]
        for place, address in held:
            if address in self.functions:
                yield place, "a function's address leaves without an entry gate"
            elif address.base in GATE_SECTIONS and self.kinds.get(address) != "entry":
                yield place, "a pointer leads to no entry gate"

    def gates(self) -> Iterator[tuple[Address, str]]:
        bodies: dict[Address, list[Line]] = {}
        for line in self.listing.lines:
            if line.at.base in GATE_SECTIONS:
                if line.at in self.kinds:
                    body = bodies[line.at] = []
                elif not bodies:
                    yield line.at, "gate code is in no row of the table"
                    return
                body.append(line)
        for missing in self.kinds.keys() - bodies.keys():
            yield missing, "a row of the table starts inside an instruction"
        bodies = {start: without_copies(self.listing, body) for start, body in bodies.items()}
        yield from check_copies(self.listing, [line for body in bodies.values() for line in body])
        shapes = Shapes(
            self.claim.own_rights,
            self.claim.core_rights,
            self.claim.ibt,
            self.kinds,
            self.functions,
            self.claim.departures,
            uses_software=self.claim.uses_software,
        )
        for start, body in bodies.items():
            if not shapes.matches(self.kinds[start], body):
                yield start, f"this is not a sound {self.kinds[start]} gate"
        yield from check_readers(self.listing, shapes.readers)
        if shapes.departures != (self.claim.departures or {}):
            yield Address(MAIN_GATES, 0), "the monitor would not come back to where a gate left"

    def side_tables(self) -> Iterator[tuple[Address, str]]:
        branches = {line.at: line.branch for line in self.listing.lines if line.branch}
        for table, size, prefix in (
            (".return_sites", 4, RETURN_THUNK),
            (".retpoline_sites", 4, INDIRECT_THUNK),
            (".static_call_sites", 8, "__SCT__"),
        ):
            listed = self.listing.table(table, size)
            for site in listed:
                target = branches.get(site)
                name = self.listing.names.get(target, target.base) if target else ""
                if not name.startswith(prefix) and site.base != TRAMPOLINES:
                    yield site, f"the entry in {table} is stale"
            if table != ".static_call_sites":
                thunks = {at for at, target in branches.items() if target.base.startswith(prefix)}
                for site in thunks - set(listed):
                    if site.base in (*GATE_SECTIONS, *STUB_SECTIONS):
                        yield site, f"the branch is missing from {table}"

    def unwinding(self) -> Iterator[tuple[Address, str]]:
        """In a gate, ORC must agree with the pushes and pops on every edge between instructions."""
        for line in self.listing.lines:
            if line.at.base not in GATE_SECTIONS or line.mnemonic in ("int3", "ud2"):
                continue
            depth = self.listing.depth_at(line.at)
            after = depth if depth < 0 else depth + line.stack_growth
            if (line.mnemonic, line.operands) == ("mov", "rbp, rsp"):
                after = -depth
            expected = {}
            if line.mnemonic not in ("jmp", "ret"):
                expected[Address(line.at.base, line.at.offset + line.size)] = after
            leaves = line.mnemonic == "ret"
            if line.branch and line.branch.base in GATE_SECTIONS:
                expected[line.branch] = 8 if line.mnemonic == "call" else after
            elif line.branch and line.mnemonic != "call":
                leaves = True
            # The monitor's routines in FRAME_ENDS pop the gate's frame themselves.
            due = FRAMED if line.branch and line.branch.base in FRAME_ENDS else 8
            if (leaves and depth != due) or any(
                self.listing.depth_at(a) != d for a, d in expected.items()
            ):
                yield line.at, "ORC does not match the stack"


def find_problems(image: bytes, claim: Claim) -> list[str]:
    try:
        verifier = _Verifier(image, claim)
    except ELFError as error:
        raise InputError(f"damaged ({error}); copy it again from its package") from error
    checks = (
        verifier.branches,
        verifier.pointers,
        verifier.gates,
        verifier.side_tables,
        verifier.unwinding,
        lambda: check_sequences(verifier.listing, GATE_SECTIONS, ARMED),
        lambda: check_stub_frames(verifier.listing),
    )
    problems = [*verifier.listing.undecoded, *(problem for check in checks for problem in check())]
    return [f"{at.base}+{at.offset:#x}: {what}" for at, what in problems]


def verify_module(image: bytes, claim: Claim) -> None:
    if problems := find_problems(image, claim):
        raise KofferdamError(
            f"the rewritten module failed verification ({problems[0]}); "
            "leave it out of --isolate, and please report this"
        )
