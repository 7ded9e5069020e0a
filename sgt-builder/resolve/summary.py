"""A policy in the form in which kofferdam-ctl tells what another one would take away.

The manifest has it, and so has the monitor, for the policy in force. ctl/removals.c reads both.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from kofferdam.sgt.policy.parse import Policy
from kofferdam.sgt.rules import CORE, Checked, Reading, Response, Rules, Test, memory_word
from kofferdam.sgt.table import Sgt
from kofferdam.support.errors import printable

WORD = 1 << 64

_Lists = Iterator[tuple[str, list[str]]]


def _refused(test: Test, reading: Reading) -> Iterator[tuple[int, int]]:
    """Inclusive ranges of the 64-bit words that fail a check. They may overlap."""
    allowed = []
    for low, high in test.ranges:
        allowed += (
            [(low % WORD, WORD - 1), (0, high)] if low < 0 <= high else [(low % WORD, high % WORD)]
        )
    start = 0
    for low, high in sorted(allowed):
        if low > start:
            yield start, low - 1
        start = max(start, high + 1)
    if allowed and start < WORD:
        yield start, WORD - 1
    # A number larger than the mask of allowed bits has a forbidden bit, unless it is negative.
    bits = reading.bits or 8 * reading.size
    largest = ~test.forbidden % (1 << bits)
    if test.forbidden and not (reading.signed and largest >> (bits - 1)):
        yield largest + 1, WORD - 1


def _rule(function: Checked, test: Test, origin: str, kernel_build: str) -> dict[str, Any]:
    """Summarise a check or block. JSON numbers cannot hold 64 bits, so those are hex strings."""
    rule: dict[str, Any] = {
        "kind": "check" if test.reading else "block",
        "module": function.module,
        "function": function.name,
        "build_id": function.build_id or kernel_build,
        "offset": function.offset,
        "line": int(test.line),
        "origin": printable(origin),
        "subject": test.subject,
    }
    if test.reading is None:
        return rule
    is_copied = function.copy and function.copy[0] == test.reading.position
    return rule | {
        "reading": json.dumps(test.reading),
        "refused": [[hex(low), hex(high)] for low, high in _refused(test, test.reading)],
        "forbidden": hex(test.forbidden % WORD),
        "copied": bool(is_copied and test.reading.offsets),
    }


def _limits(policy: Policy, sgt: Sgt, rules: Rules) -> _Lists:
    """Lists of restrictions. Each title says what it means when a name leaves its list."""
    policies = rules.compartments.items()
    yield "no longer isolated", [module.name for module in sgt.modules]
    yield "no longer strict", [item.name for item in sgt.compartments if item.level]
    yield "no longer limited by can_call", [n for n, c in policies if c.reach is not None]
    for module in sgt.modules:
        own = rules.compartments.get(module.compartment.name)
        gates = (gate for name, gate, _ in own.denied if name == module.name) if own else ()
        yield f"no longer denied to {module.name}", [module.exits[gate].name for gate in gates]
    names = {compartment.name for compartment in sgt.compartments}
    logging = {name for name, item in policies if item.response is Response.LOG}
    yield "no longer with a response beyond the log", list(names - logging)
    general = {name for name, item in policies if not item.private_heap}
    yield "no longer with a private heap", list(names - general)
    refusing = ["code outside" if name == CORE else name for name in rules.refusing]
    yield "doubtful accesses are no longer refused for", refusing
    sealed = [seal.name for seal in rules.seals] + ["page tables"] * policy.seal.page_tables
    has_keys = bool(sgt.compartments) or policy.seal.asks_for_keys
    yield (
        "no longer sealed",
        sealed + ["credentials"] * (has_keys and policy.seal.seals_credentials),
    )
    yield "no longer confined", [program.name for program in policy.views.programs]
    yield "no longer refused", ["modules with a sensitive sequence"] * rules.refuses_sensitive


def _permissions(policy: Policy, sgt: Sgt, rules: Rules) -> _Lists:
    """Lists of permissions. Each title says what it means when a name joins its list."""
    yield "newly trusted", list(rules.trusted)
    for name in (compartment.name for compartment in sgt.compartments):
        own = rules.compartments.get(name)
        yield f"newly allowed to write {name}", list(own.writers) if own else []
    for group in policy.groups:
        if group.can_call is not None:
            yield f"newly in the can_call of {group.name}", [item.text for item in group.can_call]
    granted = []
    for grant in policy.grants:
        named = grant.name or grant.type
        place = named.text if named else memory_word(grant.memory)
        places = [f"{place}.{field.text}" for field in grant.fields] or [place]
        granted += [f"{what} to {item.text}" for what in places for item in grant.functions]
    yield "newly granted", granted


def summarise(policy: Policy, sgt: Sgt, rules: Rules, kernel_build: str) -> dict[str, Any]:
    origins = {rule.line: rule.origin for rule in policy.checks}
    origins |= {rule.line: rule.origin for rule in policy.blocks}
    return {
        "rules": [
            _rule(function, test, origins[test.line], kernel_build)
            for function in rules.functions
            for test in function.tests
        ],
        "limits": {
            title: sorted(set(names)) for title, names in _limits(policy, sgt, rules) if names
        },
        "permissions": {
            title: sorted(set(names)) for title, names in _permissions(policy, sgt, rules)
        },
    }


def encode_summary(summary: dict[str, Any]) -> bytes:
    return json.dumps(summary, separators=(",", ":")).encode()
