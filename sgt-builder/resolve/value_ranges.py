"""Check a rule's numbers against their C types: what it allows, and what it returns."""

from __future__ import annotations

from typing import NamedTuple

from kofferdam.kallsyms.btf import POINTER_SIZE, CType, Kind
from kofferdam.lifter.modules.rejections import merged
from kofferdam.sgt.policy.checks import Block, Check, Form, Outcome
from kofferdam.sgt.policy.toml import wrong
from kofferdam.sgt.resolve.functions import Function
from kofferdam.sgt.resolve.readings import Located

MAX_ERRNO = 4095


class Allowed(NamedTuple):
    ranges: tuple[tuple[int, int], ...]
    forbidden: int
    is_everything: bool


def _limits(bits: int, signed: bool) -> tuple[int, int]:
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)


def _passes_mask(low: int, high: int, forbidden: int) -> bool:
    """Is there a number in the range that has none of these bits?"""
    while low <= high and (clash := low & forbidden):
        top = clash.bit_length() - 1
        low = (low >> top) + 1 << top
    return low <= high


def allowed(check: Check, located: Located) -> Allowed:
    subject, reading = located.subject, located.reading
    bits = 1 if located.is_bool else reading.bits or 8 * reading.size
    least, most = _limits(bits, reading.signed)
    for low, high, line in check.allow:
        if low < least or high > most:
            value = low if low < least else high
            raise wrong(line, f"{subject} is from {least} to {most}, so it is never {value}")
    ranges, forbidden = merged((low, high) for low, high, _ in check.allow), 0
    if check.mask:
        mask, line = check.mask
        if mask >> bits:
            raise wrong(line, f"{subject} has {bits} bits, and mask {mask:#x} has more")
        forbidden = (1 << bits) - 1 & ~mask
        if ranges and not any(_passes_mask(low, high, forbidden) for low, high in ranges):
            raise wrong(line, "no value passes both allow and mask; to refuse all, use a [[block]]")
    return Allowed(ranges, forbidden, not forbidden and ranges in ((), ((least, most),)))


def _suits(outcome: Outcome, result: CType) -> bool:
    form, value = outcome.form, outcome.value
    if result.kind == Kind.PTR:
        return form is not Form.TRUTH and -MAX_ERRNO <= value <= 0
    if result.is_bool:
        return form in (Form.TRUTH, Form.NUMBER) and value in (0, 1)
    least, most = _limits(8 * result.size, result.signed)
    takes_errno = result.kind == Kind.INT and result.signed
    return (form is Form.NUMBER or (form is Form.ERRNO and takes_errno)) and least <= value <= most


def _choices(result: CType) -> str:
    if result.kind == Kind.PTR:
        return '"NULL", or an errno if its callers expect ERR_PTR'
    if result.is_bool:
        return "false or true"
    least, most = _limits(8 * result.size, result.signed)
    errno = 'an errno such as "-EPERM", or ' if result.kind == Kind.INT and result.signed else ""
    return f"{errno}a number from {least} to {most}"


def refusal(function: Function, rule: Check | Block) -> tuple[int, str | None]:
    """What the caller of a refused function gets, and any warning about that value."""
    outcome, key = rule.outcome, "otherwise" if isinstance(rule, Check) else "returns"
    if function.signature is None:
        warning = (
            f"{function.why_untyped}; with no {key}, its caller gets 0, which may mean success"
        )
        return (outcome.value, None) if outcome else (0, warning)
    result = function.signature.result
    returns = f"{function.label} returns {result.name}"
    if result.size > POINTER_SIZE:
        raise wrong(rule.line, f"{returns}, which a rule cannot make up; check its callers instead")
    if not result.size:
        if outcome:
            raise wrong(outcome.line, f"{returns}; remove {key}")
        return 0, None
    if outcome is None:
        raise wrong(rule.line, f"{returns}; add {key}, with {_choices(result)}")
    if not _suits(outcome, result):
        raise wrong(outcome.line, f"{returns}, not {outcome.text}; give {_choices(result)}")
    if result.kind == Kind.PTR and outcome.value:
        return outcome.value, f"{returns}; each caller must expect ERR_PTR({outcome.text})"
    return outcome.value, None
