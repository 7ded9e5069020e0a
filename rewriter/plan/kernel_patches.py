"""The part of the patch plan that moves instructions of vmlinux, mostly for sensitive sequences.

The plan covers sequences that are the same at every boot, or in one of the kernel's alternatives.
The monitor finds the others in the live bytes.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum, IntFlag
from itertools import groupby
from typing import NamedTuple

from iced_x86 import Code, OpKind, Register

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import x86
from kofferdam.lifter.code import Insn, Reference, Role
from kofferdam.lifter.module import Import, Place
from kofferdam.lifter.orc import orc_format
from kofferdam.lifter.sequences import sensitive, survey
from kofferdam.lifter.vmlinux.credentials import Use
from kofferdam.lifter.vmlinux.hot_stores import hot_stores, names_address
from kofferdam.lifter.vmlinux.kernel_text import PER_CPU, TEXT, KernelText
from kofferdam.rewriter import abi
from kofferdam.rewriter.emit.pieces import (
    INT3,
    JUMP_SIZE,
    REL32,
    Piece,
    Tactic,
    known_bytes,
    long_nop,
    sequences,
    touches,
)
from kofferdam.rewriter.patching import stores
from kofferdam.rewriter.patching.eliminate import MARGIN, Eliminator, Patch, Text
from kofferdam.rewriter.patching.guards import STORES
from kofferdam.rewriter.patching.stubs import Origin, Stubs, lay_out
from kofferdam.rewriter.plan.creds import Credentials, unsealable
from kofferdam.sgt.keys import Key, write_bits

# Code that never runs again once modules can be loaded, or runs only on AMD's CPUs.
BOOT_ONLY = re.compile(r"startup_64|pvh_start_xen|sme_encrypt_kernel|__enc_copy|sev_verify_cbit")
# kexec and hibernation run these from a copy, or under page tables that map nothing else.
HANDOVER = re.compile(
    r"relocate_(kernel|range)|(identity|virtual)_mapped|restore_registers|core_restore_code"
)
# Code that a CPU runs during bring-up.
BRING_UP = re.compile(r"(secondary|common)_startup_64\w*|verify_cpu")
# Code that a CPU runs as it goes offline, on firmware that wakes CPUs by mailbox.
IDENTITY_MAPPED = re.compile(r"asm_acpi_mp_play_dead")
LONGEST_NOP = 15
LABEL_NOPS = {2: b"\x66\x90", JUMP_SIZE: b"\x0f\x1f\x44\x00\x00"}


class When(IntFlag):
    ALWAYS = 0
    # Only if the kernel has chosen the alternative that the patch was made for.
    CHOSEN = 1
    # Undone while the last CPU, with interrupts off, hands over for kexec or hibernation.
    UNTIL_HANDOVER = 2
    # The patch covers a jump label, whose table entry must be changed with it.
    WITH_LABEL = 4
    # Only without page-table isolation. With it, the entry code needs its CR3 loads, and cannot
    # reach a stub while it runs on user page tables.
    WITHOUT_PTI = 8


class Excuse(IntEnum):
    """Why an intended instruction has no guard. ctl/status.c has the message for each."""

    BRING_UP = 1
    IDENTITY_MAPPED = 2
    NO_GUARD_FITS = 3


class Planned(NamedTuple):
    patch: Patch
    when: When
    # Offsets of bytes that differ between boots without changing what the code does.
    loose: frozenset[int]


@dataclass(frozen=True)
class KernelPatches:
    planned: tuple[Planned, ...] = ()
    stubs: Stubs = field(default_factory=Stubs)
    unguarded: tuple[tuple[int, Excuse], ...] = ()
    # For each function that is diverted to a hook, the offset in the stubs at which it resumes.
    bodies: Mapping[str, int] = field(default_factory=dict)


class _View(NamedTuple):
    text: Text
    # Bytes that differ between boots without changing what the code does.
    loose: frozenset[int]


def _span(insn: Insn) -> range:
    return range(insn.place.offset, insn.op.next_ip)


def _stand_in(insn: Insn, use: Use) -> tuple[Piece, ...] | None:
    if use in (Use.GET, Use.PUT):
        return stores.counted(insn, f"kd_cred_{use.name.lower()}")
    short = stores.unless_clear(insn) if use is Use.CLEAR else None
    return short or (stores.checked(insn, "kd_cred_store") if stores.may_need_grant(insn) else None)


class _Planner:
    def __init__(self, kernel: Kernel, taken: Collection[int]) -> None:
        self.kernel, self.text = kernel, KernelText(kernel)
        self.names: dict[int, list[str]] = {}
        for address, _, name in kernel.symbols:
            if address in kernel.text:
                self.names.setdefault(address - self.text.base, []).append(name)
        self.starts = sorted(self.names)
        self.entry_text = kernel.between("__entry_text_start", "__entry_text_end")
        self.alternatives: dict[int, list[bytes]] = {}
        for place, code, _ in survey.kernel_alternatives(kernel):
            if kernel.vmlinux.sections[place.section].address == self.text.base:
                self.alternatives.setdefault(place.offset, []).append(code)
        areas = (range(at, at + max(map(len, c))) for at, c in self.alternatives.items())
        self.varying = {at for area in areas for at in area}
        self.patched = self.text.patched | {address - self.text.base for address in taken}
        self.faulting = {place.offset: () for place in self.text.exceptions}
        self.eliminator = Eliminator()
        self.planned: list[Planned] = []
        self.unguarded: dict[int, Excuse] = {}

    def _is(self, functions: re.Pattern[str], offset: int) -> bool:
        start = self.starts[bisect_right(self.starts, offset) - 1]
        return any(map(functions.fullmatch, self.names[start]))

    def _padded(self, area: range, variant: bytes) -> tuple[bytes, range]:
        """Pad a variant to fill `area`. The kernel picks its own nops, so model them as one."""
        real = (
            i.op.next_ip for i in self.text.decode(variant, area.start) if i.op.code != Code.NOPD
        )
        padding = range(max(real, default=area.start), area.stop)
        filler = long_nop(len(padding)) if len(padding) <= LONGEST_NOP else b""
        return (variant[: padding.start - area.start] + filler).ljust(len(area), b"\x90"), padding

    def _relocated(self, insn: Insn) -> Insn:
        """A store from a register, with the absolute address at its end as a reference."""
        target = Place(TEXT, insn.op.memory_displacement - self.text.base)
        reference = Reference(Role.MEMORY, insn.op.next_ip - REL32, REL32, target)
        return insn._replace(references=(reference,))

    def _view(
        self, span: range, area: range = range(0), variant: bytes = b"", store: int | None = None
    ) -> _View:
        """The functions that hold a span, with `variant` in `area`.

        The instruction at `store` can be moved even if KASLR changes its address operand.
        """
        start = self.starts[bisect_right(self.starts, span.start) - 1]
        following = bisect_left(self.starts, span.stop)
        stop = self.starts[following] if following < len(self.starts) else len(self.text.code)
        first = max(start - MARGIN, 0)
        code = bytearray(self.text.code[first : stop + MARGIN])
        is_label = area.start in self.text.settled_labels
        is_replaced = is_label or variant != self.text.code[area.start : area.stop]
        variant, padding = self._padded(area, variant)
        if area:
            code[area.start - first : area.stop - first] = variant
        instructions = list(self.text.decode(bytes(code[start - first : stop - first]), start))

        fixed, unknown, loose = set[int](), set(padding), set(padding)
        entries = {area.stop, *(at for at in range(start, stop) if at in self.text.entries)}
        for number, insn in enumerate(instructions):
            here, inside = _span(insn), insn.place.offset in area
            entries.update(self.text.pointers_in(insn.op))
            if inside and x86.is_direct_branch(insn.op):
                entries.add(insn.op.near_branch_target)
            if here.start == store and names_address(insn.op) and insn.op.op1_register:
                instructions[number] = self._relocated(insn)
                loose.update(here[-REL32:])
            elif self.text.holds_address(insn.op) or (inside and insn.references and not is_label):
                unknown.update(here[1:])
                fixed.add(here.start)
            for _, first_byte, size, target in insn.references:
                if isinstance(target, Import):
                    loose.update(
                        here
                        if x86.is_direct_branch(insn.op)
                        else range(first_byte, first_byte + size)
                    )
            # Do not move what may fault: a task asleep in the fault would pin the stub.
            if (
                (here.start in self.faulting and not insn.op.is_privileged)
                or not ((inside and is_replaced) or self.patched.isdisjoint(here))
                or not (inside or self.varying.isdisjoint(here))
            ):
                fixed.add(here.start)
        stackless = self._is(BRING_UP, span.start) or self.text.base + span.start in self.entry_text
        text = Text(
            instructions,
            bytes(code),
            first,
            entries,
            fixed,
            unknown | loose,
            self.faulting,
            stackless,
        )
        return _View(text, frozenset(loose))

    def _keep(self, patches: Iterable[Patch], when: When, loose: Container[int] = ()) -> None:
        for patch in patches:
            varies = (at for at in patch.span if at in loose or at in self.text.locks)
            label = When.WITH_LABEL * any(at in self.text.settled_labels for at in patch.span)
            in_entry = self.text.base + patch.place.offset in self.entry_text
            unreachable = When.WITHOUT_PTI * (in_entry and patch.tactic is not Tactic.GUARD)
            # Call depth tracking sends a call to a thunk in front of its function.
            call = When.CHOSEN * (patch.place.offset in self.text.counted_calls)
            flags = when | label | unreachable | call
            self.planned.append(Planned(patch, flags, frozenset(varies)))

    def _erase(self, match: sensitive.Match, when: When) -> None:
        old = self.text.code[match.offset : match.offset + match.size]
        patch = Patch(
            Place(TEXT, match.offset), old, Piece(bytes((INT3,)) * len(old)), (), Tactic.ERASE
        )
        self.eliminator.add(patch)
        self._keep([patch], when)

    def _remove(
        self, eliminator: Eliminator, view: _View, occurrence: sensitive.Occurrence, when: When
    ) -> bool:
        """Remove one sequence. Those in bytes that differ by boot are left to the monitor."""
        match, count = occurrence.match, len(eliminator.patches)
        if any(at in view.text.unknown for at in match.span):
            return True
        removed = eliminator.remove(view.text, match, intended=occurrence.intended)
        self._keep(eliminator.patches[count:], when, view.loose)
        return removed

    def _excuse(self, occurrence: sensitive.Occurrence) -> None:
        if occurrence.intended and not occurrence.match.kind.is_neighbour:
            at = occurrence.match.offset
            self.unguarded[at] = Excuse.BRING_UP if self._is(BRING_UP, at) else Excuse.NO_GUARD_FITS

    def _in_each(self, area: range, variants: Iterable[bytes], reach: range) -> None:
        """Patch each form that an area can have, for the sequences with a byte in `reach`."""
        code, written = self.text.code, dict[int, int]()
        first = reach.start - MARGIN
        for variant in dict.fromkeys(form.ljust(len(area), b"\x90") for form in variants):
            around = code[first : area.start] + variant + code[area.stop : area.stop + MARGIN]
            if not touches(around, range(MARGIN, MARGIN + len(reach))):
                continue
            view, eliminator = self._view(reach, area, variant), self.eliminator.branch()
            start = view.text.start
            starts = [insn.place.offset - start for insn in view.text.instructions]
            for found in sensitive.classify(view.text.code, starts, sequences(view.text.code)):
                found = found._replace(
                    match=found.match._replace(offset=start + found.match.offset)
                )
                is_near = any(at in reach for at in found.match.span)
                if is_near and not self._remove(eliminator, view, found, When.CHOSEN):
                    self._excuse(found)
            written.update((at, INT3) for patch in eliminator.patches for at in patch.span)
        self.eliminator.written.update(written)

    def _with_label(self, occurrence: sensitive.Occurrence) -> None:
        """Retry an instruction too short for a jump, using the jump label that follows it."""
        at = occurrence.instruction.next_ip
        if at not in self.text.settled_labels:
            self._excuse(occurrence)
            return
        size = next(self.text.decode(self.text.code[at : at + JUMP_SIZE], at)).op.len
        distance = self.text.settled_labels[at] - at - size
        taken = (b"\xe9" if size == JUMP_SIZE else b"\xeb") + distance.to_bytes(
            size - 1, "little", signed=True
        )
        self._in_each(
            range(at, at + size),
            (LABEL_NOPS[size], taken),
            range(occurrence.match.offset, at + size),
        )

    def _occurrences(self) -> Iterator[sensitive.Occurrence]:
        matches = sensitive.find(self.text.code)
        # Of the descriptor stores, only those into a register can hand a caller the result.
        wanted = (
            m for m in matches if not m.kind.is_neighbour or m.kind.name == "descriptor_store"
        )
        for occurrence in sensitive.classify(self.text.code, self.starts, wanted):
            op = occurrence.instruction
            returned = op.mnemonic in STORES and op.op0_kind == OpKind.REGISTER
            if not occurrence.match.kind.is_neighbour or (occurrence.intended and returned):
                yield occurrence

    def plan_constant_bytes(self) -> None:
        pending = []
        for occurrence in self._occurrences():
            match = occurrence.match
            # With page-table isolation off, the entry code jumps over its CR3 loads.
            isolates = (
                self.text.base + match.offset in self.entry_text
                and occurrence.instruction.op0_register == Register.CR3
            )
            if occurrence.intended and (isolates or self._is(BOOT_ONLY, match.offset)):
                self._erase(match, When.ALWAYS)
            elif self._is(HANDOVER, match.offset):
                self._erase(match, When.UNTIL_HANDOVER)
            elif self._is(IDENTITY_MAPPED, match.offset):
                self.unguarded[match.offset] = Excuse.IDENTITY_MAPPED
            elif match.offset not in self.varying:
                pending.append(occurrence)
        for occurrence in pending:
            view = self._view(occurrence.match.span)
            if not self._remove(self.eliminator, view, occurrence, When.ALWAYS):
                self._with_label(occurrence)

    def plan_alternatives(self) -> None:
        for start, replacements in self.alternatives.items():
            area = range(start, start + max(map(len, replacements)))
            self._in_each(area, (self.text.code[start : area.stop], *replacements), area)

    def plan_entries(self, credentials: Credentials) -> dict[str, Patch]:
        found = {}
        for name, address in credentials.entries.items():
            view = self._view(range(at := address - self.text.base, at + 1))
            if patch := self.eliminator.divert(view.text, at, Import(f"kd_hook_{name}")):
                self._keep([patch], When.ALWAYS, view.loose)
                found[name] = patch
            elif name not in credentials.opened:
                raise unsealable(f"there is no room for a jump at the start of {name}")
        return found

    def plan_hot_stores(self) -> None:
        """Have the monitor make each of these stores while it runs with a compartment's rights."""
        offset = self.kernel.field(PER_CPU).size - abi.CONSTANTS["CPU_SIZE"]
        domain = Import(PER_CPU, offset + abi.CONSTANTS["CPU_DOMAIN"])
        for at in (address - self.text.base for address in hot_stores(self.kernel)):
            view, count = self._view(range(at, at + 1), store=at), len(self.eliminator.patches)
            insn = next(insn for insn in view.text.instructions if insn.place.offset == at)
            code, bit = view.text.bytes_of(insn), write_bits([Key.CORE])
            if pieces := stores.checked_if(domain, bit, insn, code, "kd_hot_store"):
                self.eliminator.check(replace(view.text, stores={at: pieces}), at)
            self._keep(self.eliminator.patches[count:], When.ALWAYS, view.loose)

    def plan_stores(self, credentials: Credentials) -> None:
        """Have the monitor check stores to creds. A store that cannot be moved is left to fault."""
        uses = {address - self.text.base: use for address, use in credentials.stores.items()}
        for _, group in groupby(uses, key=lambda at: bisect_right(self.starts, at)):
            places = list(group)
            view, count = self._view(range(places[0], places[-1] + 1)), len(self.eliminator.patches)
            chosen = {
                at: pieces
                for insn in view.text.instructions
                if (at := insn.place.offset) in uses and (pieces := _stand_in(insn, uses[at]))
                if not sequences(known_bytes(pieces))
            }
            # A refcount update is too short for a jump, and may need the CLEAR beside it.
            for at in sorted(chosen, key=lambda at: uses[at] is Use.CLEAR):
                self.eliminator.check(replace(view.text, stores=chosen), at)
            self._keep(self.eliminator.patches[count:], When.ALWAYS, view.loose)


def plan_sequences(
    kernel: Kernel, taken: Collection[int], credentials: Credentials | None = None
) -> KernelPatches:
    """`taken` are the addresses of instructions that the monitor patches for other reasons."""
    planner = _Planner(kernel, taken)
    planner.plan_constant_bytes()
    planner.plan_alternatives()
    diverted = planner.plan_entries(credentials) if credentials else {}
    if credentials:
        planner.plan_stores(credentials)
    planner.plan_hot_stores()
    origin = Origin(orc_format(kernel), planner.text.state_at, planner.text.exceptions)
    stubs = lay_out((planned.patch for planned in planner.planned), origin)
    bodies = {name: stubs.starts[patch] + JUMP_SIZE for name, patch in diverted.items()}
    unguarded = tuple(sorted(planner.unguarded.items()))
    return KernelPatches(tuple(planner.planned), stubs, unguarded, bodies)
