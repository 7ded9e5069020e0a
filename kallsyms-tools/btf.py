"""BTF type information: structure layouts, enumerators and function prototypes."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from kofferdam.kallsyms.elf import c_string
from kofferdam.support.errors import InputError, UnsupportedError

MAGIC = 0xEB9F
HEADER = struct.Struct("<HBBIIIII")
TYPE = struct.Struct("<III")
POINTER_SIZE = 8


class Kind(IntEnum):
    VOID = 0
    INT = 1
    PTR = 2
    ARRAY = 3
    STRUCT = 4
    UNION = 5
    ENUM = 6
    FWD = 7
    TYPEDEF = 8
    VOLATILE = 9
    CONST = 10
    RESTRICT = 11
    FUNC = 12
    FUNC_PROTO = 13
    VAR = 14
    DATASEC = 15
    FLOAT = 16
    DECL_TAG = 17
    TYPE_TAG = 18
    ENUM64 = 19


# Bytes that follow a type's record: a fixed part, and a part for each member.
TRAILERS = {
    Kind.INT: (4, 0),
    Kind.ARRAY: (12, 0),
    Kind.STRUCT: (0, 12),
    Kind.UNION: (0, 12),
    Kind.ENUM: (0, 8),
    Kind.FUNC_PROTO: (0, 8),
    Kind.VAR: (4, 0),
    Kind.DATASEC: (0, 12),
    Kind.DECL_TAG: (4, 0),
    Kind.ENUM64: (0, 12),
}
ALIASES = frozenset({Kind.TYPEDEF, Kind.VOLATILE, Kind.CONST, Kind.RESTRICT, Kind.TYPE_TAG})
AGGREGATES = (Kind.STRUCT, Kind.UNION)
ENUMS = (Kind.ENUM, Kind.ENUM64)
INT_SIGNED, INT_BOOL = 1, 4
# Only its typedef's name tells that a number is in network order.
BIG_ENDIAN = ("__be16", "__be32", "__be64")


class _Type(NamedTuple):
    kind: int
    size_or_type: int
    # A structure has bit fields, an enum is signed, or a forward declaration is of a union.
    flag: bool
    trailer: bytes
    name: int = 0


class Field(NamedTuple):
    bit_offset: int
    bit_size: int
    type: int

    @property
    def offset(self) -> int:
        return self.bit_offset // 8

    @property
    def size(self) -> int:
        return self.bit_size // 8


class Prototype(NamedTuple):
    argument_sizes: tuple[int, ...]
    return_size: int
    variadic: bool
    passes_writable_memory: bool
    # A bit for each argument that points to memory which is not const.
    writable_arguments: int = 0


class CType(NamedTuple):
    """A type, seen through its typedefs and qualifiers."""

    number: int
    kind: Kind
    # The type as it is declared, for messages.
    name: str
    size: int
    signed: bool
    big_endian: bool
    is_bool: bool
    is_const: bool
    # What a pointer points to, or an array holds.
    inner: int


class Signature(NamedTuple):
    arguments: tuple[tuple[str, CType], ...]
    result: CType
    variadic: bool


class Btf:
    """The types of vmlinux, or of a module when `base` is those of its vmlinux."""

    def __init__(self, data: bytes, base: Btf | None = None) -> None:
        magic, _, _, start, types_at, types_size, strings_at, strings_size = HEADER.unpack_from(
            data
        )
        if magic != MAGIC:
            raise InputError("damaged BTF header; copy the file again from its package")
        self._base = base
        self._first_id: int = base._first_id + len(base._types) if base else 0
        self._first_string: int = len(base._strings) if base else 0
        self._strings: bytes = data[start + strings_at : start + strings_at + strings_size]
        self._types: list[_Type] = [] if base else [_Type(Kind.VOID, 0, False, b"")]
        self._named: dict[tuple[int, str], list[int]] = {}
        self._read_types(data[start + types_at : start + types_at + types_size])

    def _read_types(self, data: bytes) -> None:
        at = 0
        trailers = [TRAILERS.get(kind, (0, 0)) for kind in Kind]
        while at < len(data):
            name, info, size_or_type = TYPE.unpack_from(data, at)
            kind = info >> 24 & 0x1F
            if kind >= len(trailers):
                raise UnsupportedError(f"its BTF has types of kind {kind}, which is too new")
            fixed, each = trailers[kind]
            start = at + TYPE.size
            at = start + fixed + each * (info & 0xFFFF)
            if name:
                number = self._first_id + len(self._types)
                self._named.setdefault((kind, self._string(name)), []).append(number)
            self._types.append(_Type(kind, size_or_type, bool(info >> 31), data[start:at], name))

    def _string(self, offset: int) -> str:
        if self._base and offset < self._first_string:
            return self._base._string(offset)
        return c_string(self._strings, offset - self._first_string)

    def _type(self, number: int) -> _Type:
        if self._base and number < self._first_id:
            return self._base._type(number)
        return self._types[number - self._first_id]

    def _resolve(self, number: int) -> _Type:
        return self._type(self.resolved(number))

    def resolved(self, number: int) -> int:
        """The type behind any typedefs and qualifiers."""
        found = self._type(number)
        return self.resolved(found.size_or_type) if found.kind in ALIASES else number

    def function_types(self, function: str) -> list[int]:
        """The type of each function of this name; static functions can share a name."""
        return [self._type(n).size_or_type for n in self._named.get((Kind.FUNC, function), ())]

    def parts(self, function_type: int) -> list[int]:
        """The type of a function's result, and then those of its arguments."""
        found = self._resolve(function_type)
        return [found.size_or_type, *(t for _, t in struct.iter_unpack("<II", found.trailer))]

    def _struct(self, name: str) -> int | None:
        numbers = self._named.get((Kind.STRUCT, name))
        return numbers[0] if numbers else None

    @property
    def structures(self) -> set[str]:
        return {name for kind, name in self._named if kind == Kind.STRUCT}

    def members(self, number: int) -> Iterator[tuple[str, Field]]:
        """The members of a structure, with those of its anonymous parts lifted into it."""
        aggregate = self._resolve(number)
        if aggregate.kind not in AGGREGATES:
            return
        for name, type_, place in TYPE.iter_unpack(aggregate.trailer):
            offset, bits = (place & 0xFFFFFF, place >> 24) if aggregate.flag else (place, 0)
            if name:
                yield self._string(name), Field(offset, bits or 8 * self._size(type_), type_)
            else:
                for inner, field in self.members(type_):
                    yield inner, field._replace(bit_offset=offset + field.bit_offset)

    def _size(self, number: int) -> int:
        found = self._resolve(number)
        if found.kind == Kind.PTR:
            return POINTER_SIZE
        if found.kind == Kind.ARRAY:
            element, _, count = TYPE.unpack(found.trailer)
            return self._size(element) * int(count)
        return found.size_or_type

    def _points_to_writable(self, number: int) -> bool:
        pointer = self._resolve(number)
        return pointer.kind == Kind.PTR and not self._is_const(pointer.size_or_type)

    def _is_const(self, number: int) -> bool:
        found = self._type(number)
        if found.kind in (Kind.CONST, Kind.FUNC_PROTO):
            return True
        return found.kind in ALIASES and self._is_const(found.size_or_type)

    def field(self, struct_name: str, *path: str) -> Field | None:
        """The place of a member, or of a member's member, from the start of the structure."""
        number = self._struct(struct_name)
        if number is None:
            return None
        found = Field(0, 8 * self._size(number), number)
        for name in path:
            member = next((f for n, f in self.members(found.type) if n == name), None)
            if member is None:
                return None
            found = member._replace(bit_offset=found.bit_offset + member.bit_offset)
        return found

    def enumerator(self, enum_name: str, name: str) -> int | None:
        for number in self._named.get((Kind.ENUM, enum_name), ()):
            for string, value in struct.iter_unpack("<Ii", self._type(number).trailer):
                if self._string(string) == name:
                    return int(value)
        return None

    def prototypes(self, function: str) -> tuple[Prototype, ...]:
        """One prototype for each function of this name; static functions can share one."""
        found = []
        for number in self._named.get((Kind.FUNC, function), ()):
            proto = self._resolve(self._type(number).size_or_type)
            types = [type_ for _, type_ in struct.iter_unpack("<II", proto.trailer)]
            found.append(
                Prototype(
                    argument_sizes=tuple(self._size(t) for t in types if t),
                    return_size=self._size(proto.size_or_type),
                    variadic=0 in types,
                    passes_writable_memory=any(
                        map(self._points_to_writable, (*types, proto.size_or_type))
                    ),
                    writable_arguments=sum(
                        self._points_to_writable(t) << i for i, t in enumerate(types)
                    ),
                )
            )
        return tuple(found)

    def _spelling(self, number: int) -> str:
        found = self._type(number)
        if found.kind in (*AGGREGATES, *ENUMS, Kind.FWD):
            word = "enum" if found.kind in ENUMS else "union" if found.kind == Kind.UNION else ""
            return f"{word or 'struct'} {self._string(found.name)}".strip()
        if found.kind == Kind.PTR:
            return f"{self._spelling(found.size_or_type)} *".replace("* *", "**")
        if found.kind == Kind.ARRAY:
            element, _, count = TYPE.unpack(found.trailer)
            return f"{self._spelling(element)}[{count or ''}]"
        if found.kind in ALIASES and found.kind != Kind.TYPEDEF:
            return self._spelling(found.size_or_type)
        return "function" if found.kind == Kind.FUNC_PROTO else self._string(found.name) or "void"

    def _definitions(self, kind: Kind, name: str) -> list[int]:
        own = self._named.get((kind, name), [])
        return own or (self._base._definitions(kind, name) if self._base else [])

    def _is_big_endian(self, number: int) -> bool:
        found = self._type(number)
        return found.kind in ALIASES and (
            self._string(found.name) in BIG_ENDIAN or self._is_big_endian(found.size_or_type)
        )

    def describe(self, number: int) -> CType:
        """Describe a type. A forward declaration stands for its definition, if that is unique."""
        found, is_const = self._resolve(number), self._is_const(number)
        if found.kind == Kind.FWD:
            defined = self._definitions(AGGREGATES[found.flag], self._string(found.name))
            if len(defined) == 1:
                return self.describe(defined[0])._replace(is_const=is_const)
        encoding = found.trailer[3] if found.kind == Kind.INT else 0
        return CType(
            number,
            Kind(found.kind),
            self._spelling(number),
            size=0 if found.kind == Kind.FUNC_PROTO else self._size(number),
            signed=found.flag if found.kind in ENUMS else bool(encoding & INT_SIGNED),
            big_endian=self._is_big_endian(number),
            is_bool=bool(encoding & INT_BOOL),
            is_const=is_const,
            inner=TYPE.unpack(found.trailer)[0] if found.kind == Kind.ARRAY else found.size_or_type,
        )

    def signatures(self, function: str) -> Iterator[Signature]:
        """Like `prototypes`, with names and types."""
        for number in self._named.get((Kind.FUNC, function), ()):
            proto = self._resolve(self._type(number).size_or_type)
            pairs = list(struct.iter_unpack("<II", proto.trailer))
            arguments = tuple((self._string(name), self.describe(t)) for name, t in pairs if t)
            yield Signature(
                arguments, self.describe(proto.size_or_type), len(pairs) > len(arguments)
            )
