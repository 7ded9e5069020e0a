"""Compile a policy's rules into a module of their own."""

from __future__ import annotations

import hashlib
import struct
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from kofferdam.kallsyms import elf
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.rewriter.layouts.common import (
    HEADER,
    ROWS,
    build_id,
    extend,
    with_counts,
    with_header,
)
from kofferdam.rewriter.layouts.policy import (
    ANY_CACHE,
    ARRAYS,
    COMPARTMENT,
    DENIAL,
    FORMAT,
    FUNCTION,
    MAGIC,
    NAMED,
    PERMIT,
    PREAMBLE,
    RANGE,
    SEAL,
    SUMMARY_ROW,
    TEST,
    WRITER,
    TestKind,
)
from kofferdam.rewriter.tables.views import MOST_BYTES, add_views
from kofferdam.sgt import rules as limits
from kofferdam.sgt.rules import CORE, Checked, CompartmentPolicy, Permit, Reading, Rules, Seal, Test
from kofferdam.sgt.table import Sgt
from kofferdam.sgt.views.classify import Views
from kofferdam.support.errors import UnsupportedError

SECTION = ".policy"
IDENTITY_DIGITS = 32
NUMBER = struct.Struct("<I")
MOST_SUMMARY_BYTES = 32 << 20
WORD = 1 << 64


@dataclass(frozen=True)
class PolicyModule:
    image: bytes
    identity: str


def _most_listed(sgt: Sgt) -> int:
    return limits.MAX_CALLABLE + 2 * limits.MAX_NAMED_WRITERS * len(sgt.compartments)


def largest_table(sgt: Sgt, has_views: bool) -> int:
    size = HEADER.size + PREAMBLE.size + len(ARRAYS) * NUMBER.size
    size += len(sgt.compartments) * COMPARTMENT.size
    size += limits.MAX_TESTS * TEST.size + limits.MAX_RANGES * RANGE.size
    size += limits.MAX_FUNCTIONS * FUNCTION.size + limits.MAX_TRUSTED * NAMED.size
    size += sum(len(m.exits) * DENIAL.size + len(m.entries) * NUMBER.size for m in sgt.modules)
    size += limits.MAX_SEALS * SEAL.size + limits.MAX_WRITERS * WRITER.size
    size += MOST_BYTES * has_views + MOST_SUMMARY_BYTES
    if sgt.routines:
        size += limits.MAX_PERMITS * PERMIT.size + limits.MAX_CACHES * NAMED.size
        size += (len(sgt.routines) + sum(len(m.exits) for m in sgt.modules)) * NUMBER.size
    return elf.align_up(size + _most_listed(sgt) * NUMBER.size, 8)


def _test(test: Test, ranges: list[bytes]) -> bytes:
    reading = test.reading or Reading(0, (), 8, signed=False)
    kind = TestKind.RESULT if reading.position is None else TestKind.ARGUMENT
    allowed = [RANGE.pack(low=low % WORD, high=high % WORD) for low, high in test.ranges]
    return TEST.pack(
        forbidden=test.forbidden % WORD,
        otherwise=test.otherwise % WORD,
        line=test.line,
        ranges=extend(ranges, allowed),
        offsets=array("i", reading.offsets).tobytes(),
        kind=TestKind.BLOCK if test.reading is None else kind,
        position=reading.position or 0,
        depth=len(reading.offsets),
        size=reading.size,
        is_signed=reading.signed,
        big_endian=reading.big_endian,
        shift=reading.shift,
        bits=reading.bits,
        subject=test.subject,
    )


def _function(function: Checked, tests: list[bytes], ranges: list[bytes]) -> bytes:
    copy_position, copy_size = function.copy or (0, 0)
    return FUNCTION.pack(
        module=function.module,
        build_id=build_id(function.build_id),
        name=function.name,
        offset=function.offset,
        tests=extend(tests, [_test(test, ranges) for test in function.tests]),
        probed=function.probed,
        slots=function.slots,
        copy_position=copy_position,
        copy_size=copy_size,
    )


def _numbers(values: Iterable[int]) -> list[bytes]:
    return [NUMBER.pack(value) for value in sorted(values)]


def _permit(permit: Permit, caches: list[str]) -> bytes:
    routines, memory, cache, type_size, span = permit
    return PERMIT.pack(
        routines=ROWS.pack(first=routines.start, count=len(routines)),
        memory=memory,
        cache=caches.index(cache) if cache else ANY_CACHE,
        type_size=type_size,
        offset=span.start,
        size=len(span),
    )


def _seal(seal: Seal, writers: list[bytes]) -> bytes:
    name, span, code = seal
    rows = extend(writers, [WRITER.pack(offset=each.start, size=len(each)) for each in code])
    return SEAL.pack(offset=span.start, size=len(span), writers=rows, name=name)


def _add_compartments(arrays: dict[str, list[bytes]], sgt: Sgt, rules: Rules) -> None:
    def listed(values: Iterable[int]) -> bytes:
        return extend(arrays["listed"], _numbers(values))

    policies = {
        c.name: rules.compartments.get(c.name, CompartmentPolicy()) for c in sgt.compartments
    }
    # The core's number is the one after the last.
    numbers = {name: at for at, name in enumerate([*policies, CORE])}
    arrays["compartments"] += (
        COMPARTMENT.pack(
            response=policy.response,
            is_restricted=policy.reach is not None,
            reach=listed(numbers[other] for other in policy.reach or ()),
            callable=listed(policy.callable),
            writers=listed(numbers[other] for other in policy.writers),
            private_heap=policy.private_heap,
            refuses_doubtful=name in rules.refusing,
        )
        for name, policy in policies.items()
    )
    first_exit = {module.name: module.first_exit for module in sgt.modules}
    starts = accumulate((len(module.entries) for module in sgt.modules), initial=0)
    first_entry = dict(zip(first_exit, starts, strict=False))
    denied = ((first_exit[m] + i, value) for p in policies.values() for m, i, value in p.denied)
    arrays["denials"] = [DENIAL.pack(exit=number, result=value) for number, value in sorted(denied)]
    arrays["failing"] = _numbers(
        first_entry[m] + i for p in policies.values() for m, i in p.failing
    )


def _arrays(sgt: Sgt, rules: Rules, views: Views | None, summary: bytes) -> bytes:
    arrays: dict[str, list[bytes]] = {name: [] for name in ARRAYS}
    tests, ranges, listed, writers = (arrays[n] for n in ("tests", "ranges", "listed", "writers"))
    _add_compartments(arrays, sgt, rules)
    permits, shared, unvetted = rules.openings
    caches = sorted({permit.cache for permit in permits} - {""})
    width = SUMMARY_ROW.size
    arrays.update(
        functions=[_function(function, tests, ranges) for function in rules.functions],
        trusted=[NAMED.pack(name=name) for name in rules.trusted],
        permits=[_permit(permit, caches) for permit in permits],
        caches=[NAMED.pack(name=name) for name in caches],
        shared=_numbers(shared),
        unvetted=_numbers(unvetted),
        seals=[_seal(seal, writers) for seal in rules.seals],
        summary=[summary[at : at + width].ljust(width) for at in range(0, len(summary), width)],
    )
    for what, count, most in (
        ("sealed variables", len(rules.seals), limits.MAX_SEALS),
        ("writers of sealed variables", len(writers), limits.MAX_WRITERS),
        ("granted ranges", len(permits), limits.MAX_PERMITS),
        ("granted caches", len(caches), limits.MAX_CACHES),
        ("functions with rules", len(rules.functions), limits.MAX_FUNCTIONS),
        ("rules", len(tests), limits.MAX_TESTS),
        ("ranges", len(ranges), limits.MAX_RANGES),
        ("names in can_call and writable_by", len(listed), _most_listed(sgt)),
        ("trusted modules", len(rules.trusted), limits.MAX_TRUSTED),
        ("bytes of names", len(summary), MOST_SUMMARY_BYTES),
    ):
        if count > most:
            raise UnsupportedError(f"the policy has {count} {what}; the monitor takes {most}")
    if views:
        add_views(arrays, views, cache(lambda values: extend(listed, _numbers(values))))
    return with_counts(ARRAYS, arrays)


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
    preamble = PREAMBLE.pack(
        gatekeeper=gatekeeper,
        identity=identity,
        refuses_sensitive=outside[0],
        outside_refuses_doubtful=outside[1],
    )
    editor = ObjectEditor(elf.parse_elf(template))
    editor.data(editor.index(SECTION) or 0)[:] = with_header(MAGIC, FORMAT, preamble + arrays)
    return PolicyModule(editor.write(), identity)
