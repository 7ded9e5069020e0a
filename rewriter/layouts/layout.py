"""A C structure that Python can both fill in and declare. ctypes works out the offsets."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from typing import Any

CHAR, BOOL, S32 = ctypes.c_char, ctypes.c_bool, ctypes.c_int32
U8, U16, U32, U64 = ctypes.c_uint8, ctypes.c_uint16, ctypes.c_uint32, ctypes.c_uint64
C_NAMES = {CHAR: "char", BOOL: "bool", S32: "s32", U8: "u8", U16: "u16", U32: "u32", U64: "u64"}
# In C, a member named `a_or_b` is an anonymous union of `a` and `b`.
UNION = "_or_"


def _c_name(kind: Any) -> str:
    return C_NAMES.get(kind) or f"struct {kind.__name__}"


class Layout:
    """`struct tag`. Each member is a ctypes type or another layout, or an array of either."""

    def __init__(self, tag: str, /, **members: Any) -> None:
        self.members = {n: m.type if isinstance(m, Layout) else m for n, m in members.items()}
        self.type: Any = type(tag, (ctypes.Structure,), {"_fields_": [*self.members.items()]})
        self.size = ctypes.sizeof(self.type)
        self._zeros = {n: 0 if kind in C_NAMES else b"" for n, kind in self.members.items()}
        codes, end = "", 0
        for name, kind in self.members.items():
            start, size = self.offset(name), ctypes.sizeof(kind)
            codes += f"{start - end}x" + (kind._type_ if kind in C_NAMES else f"{size}s")
            end = start + size
        self._struct = struct.Struct(f"{codes}{self.size - end}x")

    def __mul__(self, length: int) -> Any:
        return self.type * length

    def __str__(self) -> str:
        return _c_name(self.type)

    def offset(self, member: str) -> int:
        return int(getattr(self.type, member).offset)

    def pack(self, **values: int | bytes | str) -> bytes:
        """Arrays and inner structures are given as bytes, and members left out are zero.

        Text is cut to leave room for its NUL. An unknown member, or a number that does not fit,
        raises struct.error.
        """
        for name, value in values.items():
            if isinstance(value, str):
                room = ctypes.sizeof(self.members[name]) - 1
                values[name] = value.encode("latin-1", "replace")[:room]
        return self._struct.pack(*(self._zeros | values).values())

    def declaration(self) -> Iterator[str]:
        """The lines of C. An array of length 0 is a flexible one."""
        yield f"{self} {{"
        for name, kind in self.members.items():
            if issubclass(kind, ctypes.Array):
                yield f"\t{_c_name(kind._type_)} {name}[{kind._length_ or ''}];"
            elif UNION in name:
                yield f"\tunion {{ {_c_name(kind)} {name.replace(UNION, ', ')}; }};"
            else:
                yield f"\t{_c_name(kind)} {name};"
        yield "};"
        yield f'_Static_assert(sizeof({self}) == {self.size}, "gcc and ctypes disagree");'
