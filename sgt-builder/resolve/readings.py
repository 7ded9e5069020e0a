"""Work out where the number that a check names is, and what type it has."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from kofferdam.kallsyms.btf import AGGREGATES, ENUMS, POINTER_SIZE, Btf, CType, Kind, Signature
from kofferdam.lifter.modules.stack import LARGEST_IN_REGISTERS, SLOT
from kofferdam.sgt.policy.checks import MAX_OFFSET, RETURN, TYPES, Check, Scalar
from kofferdam.sgt.policy.toml import wrong
from kofferdam.sgt.policy.values import Number, Pattern, spelling, suggestion
from kofferdam.sgt.resolve.functions import Function
from kofferdam.sgt.rules import MAX_OFFSETS, REGISTERS, Reading
from kofferdam.support.errors import some

STEP = re.compile(r"\[(\d+)\]|(\w+)")
SIZES = (1, 2, 4, 8)
WORD_BITS = 8 * SLOT


@dataclass(frozen=True)
class _Cursor:
    """A value on the way from an argument to the number."""

    subject: str
    type: CType | None
    position: int | None
    # The offsets of the pointers that lead here from the argument; None while still inside it.
    offsets: tuple[int, ...] | None = None
    bit: int = 0
    # The value's width if it is a bit field, and otherwise 0.
    bits: int = 0
    # What the argument points to, once that has been followed.
    pointee: CType | None = None


class Located(NamedTuple):
    subject: str
    reading: Reading
    is_bool: bool
    pointee: CType | None


def is_scalar(type_: CType) -> bool:
    return type_.kind in (Kind.INT, Kind.PTR, *ENUMS) and type_.size in SIZES


def positions(signature: Signature) -> Iterator[range]:
    """The registers or stack slots of each argument, under the System V ABI."""
    # A large result goes through a hidden pointer, which comes first.
    register, slot = int(signature.result.size > LARGEST_IN_REGISTERS), len(REGISTERS)
    for _, type_ in signature.arguments:
        words = -(-type_.size // SLOT)
        if type_.size <= LARGEST_IN_REGISTERS and register + words <= len(REGISTERS):
            yield range(register, register := register + words)
        else:
            yield range(slot, slot := slot + words)


def _untyped_argument(function: Function, argument: Pattern) -> _Cursor:
    text, line = argument
    if text == RETURN or text in REGISTERS:
        return _Cursor(text, None, None if text == RETURN else REGISTERS.index(text))
    if function.symbol.is_clone:
        raise wrong(line, f"{function.why_untyped}; give the argument's register, such as rdi")
    if not text.isdigit():
        raise wrong(line, f"{function.why_untyped}; give the position of {text}, from 1, and type")
    if int(text) > len(REGISTERS) + function.slots:
        raise wrong(line, f"the code of {function.label} reads no argument {text}")
    return _Cursor(f"argument {text}", None, int(text) - 1)


def _argument(function: Function, argument: Pattern) -> _Cursor:
    (text, line), signature = argument, function.signature
    if signature is None:
        return _untyped_argument(function, argument)
    if text == RETURN:
        if signature.result.kind == Kind.VOID:
            raise wrong(line, f"{function.label} returns nothing to check")
        return _Cursor(text, signature.result, None)
    places = list(positions(signature))
    cursors = [
        _Cursor(name or f"argument {number}", type_, place.start)
        for number, ((name, type_), place) in enumerate(
            zip(signature.arguments, places, strict=True), 1
        )
    ]
    names = [cursor.subject for cursor in cursors]
    named = cursors[names.index(real)] if (real := spelling(text, names)) else None
    if text in REGISTERS:
        position = REGISTERS.index(text)
        if named and named.position != position:
            raise wrong(line, f"{text} is a register and also another argument; give a position")
        holder = next((c for c, at in zip(cursors, places, strict=True) if position in at), None)
        if holder and holder.type and holder.type.size <= SLOT:
            return holder
        if holder or signature.variadic:
            return _Cursor(text, None, position)
    elif text.isdigit() and int(text) <= len(cursors):
        return cursors[int(text) - 1]
    elif named:
        return named
    way_out = suggestion(text, names) or f"; it takes {', '.join(names) or 'none'}"
    raise wrong(line, f"{function.label} has no argument {text}{way_out}")


def _word(cursor: _Cursor) -> int | None:
    """The register or slot that holds a part of a structure that is passed by value."""
    return None if cursor.position is None else cursor.position + cursor.bit // WORD_BITS


def _follow(cursor: _Cursor, target: CType | None) -> _Cursor:
    if cursor.offsets is None:
        return _Cursor(cursor.subject, target, _word(cursor), (), pointee=target)
    return replace(cursor, type=target, offsets=(*cursor.offsets, cursor.bit // 8), bit=0)


def _element(btf: Btf, cursor: _Cursor, type_: CType, index: int, line: int) -> _Cursor:
    element = btf.describe(type_.inner) if type_.kind in (Kind.PTR, Kind.ARRAY) else None
    if element is None or not element.size:
        raise wrong(line, f"{cursor.subject} ({type_.name}) has no elements")
    if type_.kind == Kind.PTR:
        cursor = _follow(cursor, element)
    elif 0 < type_.size <= index * element.size:
        raise wrong(line, f"{cursor.subject} ({type_.name}) has no element {index}")
    bit = cursor.bit + 8 * index * element.size
    return replace(cursor, subject=f"{cursor.subject}[{index}]", type=element, bit=bit, bits=0)


def _member(btf: Btf, cursor: _Cursor, type_: CType, name: str, line: int) -> _Cursor:
    arrow = "."
    if type_.kind == Kind.PTR:
        arrow, type_ = "->", btf.describe(type_.inner)
        cursor = _follow(cursor, type_)
    members = dict(btf.members(type_.number))
    if not members:
        raise wrong(line, f"BTF gives {type_.name} no fields; read {cursor.subject} by offset")
    real = spelling(name, members)
    if real is None:
        way_out = suggestion(name, members) or f"; it has {some(list(members))}"
        raise wrong(line, f"{type_.name} has no field {name}{way_out}")
    field = members[real]
    member = btf.describe(field.type)
    whole = field.bit_size == 8 * member.size and not field.bit_offset % 8
    return replace(
        cursor,
        subject=cursor.subject + arrow + real,
        type=member,
        bit=cursor.bit + field.bit_offset,
        bits=0 if whole else field.bit_size,
    )


def _field(function: Function, cursor: _Cursor, field: Pattern) -> _Cursor:
    btf = function.symbol.owner.btf
    for index, name in STEP.findall(field.text):
        if btf is None or cursor.type is None:
            raise wrong(field.line, f"{_why_untyped(function, cursor)}; give offset and type")
        cursor = (
            _member(btf, cursor, cursor.type, name, field.line)
            if name
            else _element(btf, cursor, cursor.type, int(index), field.line)
        )
    if len(cursor.offsets or ()) >= MAX_OFFSETS:
        raise wrong(field.line, f"{cursor.subject} follows more than {MAX_OFFSETS} pointers")
    if max((*(cursor.offsets or ()), cursor.bit // 8)) > MAX_OFFSET:
        raise wrong(field.line, f"{cursor.subject} is more than {MAX_OFFSET} bytes in")
    return cursor


def _scalars_at(btf: Btf, type_: CType, offset: int) -> Iterator[CType]:
    """The numbers that start at an offset in a type; in a union there can be several."""
    if is_scalar(type_) and not offset:
        yield type_
    elif type_.kind == Kind.ARRAY and (element := btf.describe(type_.inner)).size:
        yield from _scalars_at(btf, element, offset % element.size)
    elif type_.kind in AGGREGATES:
        for _, field in btf.members(type_.number):
            if 0 <= offset - field.offset < field.size:
                member = btf.describe(field.type)
                if member.size == field.size:
                    yield from _scalars_at(btf, member, offset - field.offset)


def _offset(function: Function, cursor: _Cursor, offset: Number, typed: bool) -> _Cursor:
    btf, type_ = function.symbol.owner.btf, cursor.type
    if type_ and type_.size != POINTER_SIZE:
        raise wrong(offset.line, f"{cursor.subject} ({type_.name}) is not a pointer; remove offset")
    target = btf.describe(type_.inner) if btf and type_ and type_.kind == Kind.PTR else None
    found = set(_scalars_at(btf, target, offset.value)) if btf and target and not typed else set()
    return replace(
        _follow(cursor, target),
        subject=f"{cursor.subject}+{offset.value}",
        type=found.pop() if len(found) == 1 else None,
        bit=8 * offset.value,
    )


def _why_untyped(function: Function, cursor: _Cursor) -> str:
    return f"BTF gives {cursor.subject} no type" if function.signature else function.why_untyped


def _scalar(function: Function, cursor: _Cursor, check: Check) -> Scalar:
    declared = cursor.type
    if check.type is None:
        if declared is None:
            cause = _why_untyped(function, cursor)
            raise wrong(check.argument.line, f'{cause}; add type = "u32", or whichever it is')
        if not is_scalar(declared):
            line, what = (check.field or check.argument).line, f"{cursor.subject} ({declared.name})"
            raise wrong(line, f"{what} is not a number; name a part of it with field, or add type")
        return Scalar(declared.size, declared.signed, declared.big_endian)
    given = TYPES[check.type.text]
    if cursor.bits:
        raise wrong(check.type.line, f"{cursor.subject} is a bit field; remove type")
    # A narrower type would leave bytes unchecked, and a wider one would read what is not there.
    if declared and (
        given.size != declared.size if is_scalar(declared) else 0 < declared.size < given.size
    ):
        what = f"{cursor.subject} ({declared.name}) has {8 * declared.size} bits"
        raise wrong(check.type.line, f"{what}, so it cannot be {check.type.text}; remove type")
    return given


def _reading(cursor: _Cursor, scalar: Scalar, line: int) -> Reading:
    size, signed, big_endian = scalar
    if cursor.offsets is None:
        position, offsets, shift = _word(cursor), (), cursor.bit % WORD_BITS
        bits = cursor.bits or (8 * size if shift else 0)
        if shift + bits <= WORD_BITS and not (bits and big_endian):
            return Reading(
                position, offsets, SLOT if bits else size, signed, big_endian, shift, bits
            )
    elif not cursor.bits:
        return Reading(cursor.position, (*cursor.offsets, cursor.bit // 8), *scalar)
    elif not big_endian:
        # The smallest aligned word that holds the bit field, so as to stay inside the structure.
        for size in SIZES:
            word, shift = divmod(cursor.bit, 8 * size)
            if shift + cursor.bits <= 8 * size:
                path = (*cursor.offsets, word * size)
                return Reading(cursor.position, path, size, signed, False, shift, cursor.bits)
    raise wrong(line, f"{cursor.subject} cannot be read on its own; test its word with mask")


def locate(function: Function, check: Check) -> Located:
    cursor = _argument(function, check.argument)
    if check.field:
        cursor = _field(function, cursor, check.field)
    if check.offset:
        cursor = _offset(function, cursor, check.offset, check.type is not None)
    scalar = _scalar(function, cursor, check)
    reading = _reading(cursor, scalar, (check.field or check.argument).line)
    is_bool = bool(cursor.type and cursor.type.is_bool and not check.type)
    return Located(cursor.subject, reading, is_bool, cursor.pointee)
