"""Compile a policy's rules into a module of their own; the monitor's policy.h has the layouts."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate

from kofferdam.kallsyms import elf
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.rewriter.tables.sgt import BUILD_ID, HEADER, with_counts, with_header
from kofferdam.rewriter.tables.views import MOST_BYTES, view_arrays
from kofferdam.sgt import rules as limits
from kofferdam.sgt.rules import CORE, Checked, CompartmentPolicy, Permit, Reading, Rules, Seal, Test
from kofferdam.sgt.table import Sgt
from kofferdam.sgt.views.classify import Views
from kofferdam.support.errors import UnsupportedError

MAGIC = int.from_bytes(b"KPOL", "little")
FORMAT = 1
SECTION = ".policy"
IDENTITY_DIGITS = 32

# The gatekeeper's identity and the policy's own. Then, for code outside, whether sensitive modules
# are refused, and whether doubtful accesses are.
PREAMBLE = struct.Struct("<40s40sII")
COUNTS = struct.Struct("<20I")
TEST = struct.Struct(f"<QQIII{limits.MAX_OFFSETS}i8B56s4x")
RANGE = struct.Struct("<QQ")
FUNCTION = struct.Struct("<56s32s128sIIIBBBB")
CONDUCT = struct.Struct("<8IHH")
DENIAL = struct.Struct("<Ii")
PERMIT = struct.Struct("<IIHHIII")
SEAL = struct.Struct("<IIII56s")
WRITER = struct.Struct("<II")
NUMBER = struct.Struct("<I")
NAME = struct.Struct("<56s")
# The summary is JSON, in rows of this size with spaces after its end.
SUMMARY_ROW, MOST_SUMMARY_BYTES = 64, 32 << 20

BLOCK, ARGUMENT, RESULT = range(3)
ANY_CACHE = 0xFFFF
WORD = 1 << 64


@dataclass(frozen=True)
class PolicyModule:
    image: bytes
    identity: str


def _most_listed(sgt: Sgt) -> int:
    return limits.MAX_CALLABLE + 2 * limits.MAX_NAMED_WRITERS * len(sgt.compartments)


def largest_table(sgt: Sgt, has_views: bool) -> int:
    size = HEADER.size + PREAMBLE.size + COUNTS.size + len(sgt.compartments) * CONDUCT.size
    size += limits.MAX_TESTS * TEST.size + limits.MAX_RANGES * RANGE.size
    size += limits.MAX_FUNCTIONS * FUNCTION.size + limits.MAX_TRUSTED * NAME.size
    size += sum(len(m.exits) * DENIAL.size + len(m.entries) * NUMBER.size for m in sgt.modules)
    size += limits.MAX_SEALS * SEAL.size + limits.MAX_WRITERS * WRITER.size
    size += MOST_BYTES * has_views + MOST_SUMMARY_BYTES
    if sgt.routines:
        size += limits.MAX_PERMITS * PERMIT.size + limits.MAX_CACHES * NAME.size
        size += (len(sgt.routines) + sum(len(m.exits) for m in sgt.modules)) * NUMBER.size
    return elf.align_up(size + _most_listed(sgt) * NUMBER.size, 8)


def _text(text: str, room: int) -> bytes:
    return text.encode("latin-1", "replace")[: room - 1]


def _test(test: Test, ranges: list[bytes]) -> bytes:
    reading = test.reading or Reading(0, (), 8, signed=False)
    kind = BLOCK if test.reading is None else RESULT if reading.position is None else ARGUMENT
    ranges += (RANGE.pack(low % WORD, high % WORD) for low, high in test.ranges)
    return TEST.pack(
        test.forbidden % WORD,
        test.otherwise % WORD,
        test.line,
        len(ranges) - len(test.ranges),
        len(test.ranges),
        *(*reading.offsets, *[0] * (limits.MAX_OFFSETS - len(reading.offsets))),
        *(kind, reading.position or 0, len(reading.offsets), reading.size),
        *(reading.signed, reading.big_endian, reading.shift, reading.bits),
        _text(test.subject, 56),
    )


def _function(function: Checked, tests: list[bytes], ranges: list[bytes]) -> bytes:
    tests += (_test(test, ranges) for test in function.tests)
    return FUNCTION.pack(
        _text(function.module, 56),
        BUILD_ID.pack(bytes.fromhex(function.build_id)),
        _text(function.name, 128),
        function.offset,
        len(tests) - len(function.tests),
        len(function.tests),
        function.probed,
        function.slots,
        *(function.copy or (0, 0)),
    )


def _add_list(listed: list[bytes], values: Collection[int]) -> tuple[int, int]:
    listed.extend(map(NUMBER.pack, sorted(values)))
    return len(listed) - len(values), len(values)


def _conduct(
    numbers: Mapping[str, int],
    conduct: CompartmentPolicy,
    refuses_doubtful: bool,
    listed: list[bytes],
) -> bytes:
    rows = partial(_add_list, listed)
    return CONDUCT.pack(
        conduct.response,
        conduct.reach is not None,
        *rows([numbers[name] for name in conduct.reach or ()]),
        *rows(conduct.callable),
        *rows([numbers[name] for name in conduct.writers]),
        conduct.private_heap,
        refuses_doubtful,
    )


def _permit(permit: Permit, caches: list[str]) -> bytes:
    routines, memory, cache, type_size, span = permit
    number = caches.index(cache) if cache else ANY_CACHE
    return PERMIT.pack(
        routines.start, len(routines), memory, number, type_size, span.start, len(span)
    )


def _seal(seal: Seal, writers: list[bytes]) -> bytes:
    name, span, code = seal
    writers += (WRITER.pack(function.start, len(function)) for function in code)
    return SEAL.pack(span.start, len(span), len(writers) - len(code), len(code), _text(name, 56))


def _arrays(sgt: Sgt, rules: Rules, views: Views | None, summary: bytes) -> bytes:
    tests: list[bytes] = []
    ranges: list[bytes] = []
    listed: list[bytes] = []
    functions = [_function(function, tests, ranges) for function in rules.functions]
    every = [
        rules.compartments.get(compartment.name, CompartmentPolicy())
        for compartment in sgt.compartments
    ]
    # The core's number is the one after the last.
    numbers = {name: at for at, name in enumerate([*(c.name for c in sgt.compartments), CORE])}
    conduct = [
        _conduct(numbers, item, compartment.name in rules.refusing, listed)
        for compartment, item in zip(sgt.compartments, every, strict=True)
    ]
    first_exit = {module.name: module.first_exit for module in sgt.modules}
    starts = accumulate((len(module.entries) for module in sgt.modules), initial=0)
    first_entry = dict(zip(first_exit, starts, strict=False))
    denied = sorted((first_exit[m] + i, value) for item in every for m, i, value in item.denied)
    failing = sorted(first_entry[module] + i for item in every for module, i in item.failing)
    permits, shared, unvetted = rules.openings
    caches = sorted({permit.cache for permit in permits} - {""})
    writers: list[bytes] = []
    seals = [_seal(seal, writers) for seal in rules.seals]
    for what, count, most in (
        ("sealed variables", len(seals), limits.MAX_SEALS),
        ("writers of sealed variables", len(writers), limits.MAX_WRITERS),
        ("granted ranges", len(permits), limits.MAX_PERMITS),
        ("granted caches", len(caches), limits.MAX_CACHES),
        ("functions with rules", len(functions), limits.MAX_FUNCTIONS),
        ("rules", len(tests), limits.MAX_TESTS),
        ("ranges", len(ranges), limits.MAX_RANGES),
        ("names in can_call and writable_by", len(listed), _most_listed(sgt)),
        ("trusted modules", len(rules.trusted), limits.MAX_TRUSTED),
        ("bytes of names", len(summary), MOST_SUMMARY_BYTES),
    ):
        if count > most:
            raise UnsupportedError(f"the policy has {count} {what}; the monitor takes {most}")
    return with_counts(
        *view_arrays(views, cache(partial(_add_list, listed))),
        *(tests, ranges, functions, conduct),
        [DENIAL.pack(*row) for row in denied],
        [NUMBER.pack(entry) for entry in failing],
        listed,
        [NAME.pack(_text(name, 56)) for name in rules.trusted],
        [_permit(permit, caches) for permit in permits],
        [NAME.pack(_text(name, 56)) for name in caches],
        [NUMBER.pack(routine) for routine in sorted(shared)],
        [NUMBER.pack(exit_) for exit_ in sorted(unvetted)],
        seals,
        writers,
        [
            summary[at : at + SUMMARY_ROW].ljust(SUMMARY_ROW)
            for at in range(0, len(summary), SUMMARY_ROW)
        ],
    )


def build_policy(
    template: bytes,
    gatekeeper: str,
    sgt: Sgt,
    rules: Rules,
    views: Views | None = None,
    summary: bytes = b"",
) -> PolicyModule:
    arrays = _arrays(sgt, rules, views, summary)
    if len(arrays) > largest_table(sgt, bool(views)):
        raise UnsupportedError(f"the policy's views take more than {MOST_BYTES >> 20} MiB")
    outside = rules.refuses_sensitive, CORE in rules.refusing
    digest = hashlib.sha256(f"{gatekeeper}{outside}".encode() + arrays)
    identity = digest.hexdigest()[:IDENTITY_DIGITS]
    preamble = PREAMBLE.pack(gatekeeper.encode(), identity.encode(), *outside)
    editor = ObjectEditor(elf.parse_elf(template))
    editor.data(editor.index(SECTION) or 0)[:] = with_header(MAGIC, FORMAT, preamble + arrays)
    return PolicyModule(editor.write(), identity)
