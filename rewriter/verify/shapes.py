"""What a sound gate of each kind looks like, as patterns over a normalised listing."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from kofferdam.rewriter.verify.listing import NUMBER, Address, Line
from kofferdam.sgt.keys import CORE_RIGHTS, IS_VKEY, VKEY_SHIFT

WIDTH = re.compile(r"[dq]word ptr ")
IMPORTS = {
    Address("kofferdam_cpu", 0): "WORD",
    Address("kofferdam_cpu", 8): "WRITES",
    Address("kofferdam_core", 0): "ARMED",
    Address("kofferdam_patched", 0): "PATCHED",
    Address("kofferdam_switch", 0): "monitor_switch",
    Address("kofferdam_sort_call", 0): "monitor_sort",
    Address("kofferdam_ask", 0): "monitor_ask",
    Address("kofferdam_allocate", 0): "monitor_allocate",
    Address("kofferdam_enter", 0): "monitor_enter",
    Address("kofferdam_enter_slowly", 0): "monitor_enter_slowly",
    Address("kofferdam_strict", 0): "STRICT_ARMED",
    **{Address("kofferdam_cpu", 96 + 8 * index): f"SPARE{index}" for index in range(5)},
    Address("kofferdam_leave", 0): "monitor_leave",
    Address("kofferdam_depart", 0): "monitor_depart",
    Address("kofferdam_resume", 0): "monitor_resume",
    Address("__x86_return_thunk", 0): "return",
}

RETURN = "(jmp return|ret);"
NOT_OWN = "cmp WORD, OWN;jne {};"
# copies.py has checked each argument copy, and collapsed it into one line.
COPY = r"(copy \d+;)?"
DROP = r"(lea rsp, \[rsp \+ \w+\];)?"
LOWER = (
    "mov eax, OWN;inc WRITES;mov WORD, eax;mov ecx, 0x6e1;xor edx, edx;wrmsr;"
    "cmp ecx, 0x6e1;jne abused;cmp WORD, eax;jne abused;"
)
LOWER_VKEY = (
    "inc WRITES;mov WORD, OWN;cmp byte ptr USES, 0xff;je on;inc byte ptr USES;"
    "mov eax, VKEY_PKRS;mov ecx, 0x6e1;xor edx, edx;wrmsr;"
    "cmp ecx, 0x6e1;jne abused;cmp WORD, OWN;jne abused;cmp VKEY_PKRS, eax;jne back;"
)
RAISE = (
    "cmp WORD, OWN;jne on;mov ecx, 0x6e1;mov eax, CORE;xor edx, edx;wrmsr;"
    "cmp ecx, 0x6e1;jne abused;cmp eax, CORE;jne abused;cmp WORD, OWN;jne abused;"
    "mov WORD, eax;inc WRITES;"
)
NOT_CORE = "mov eax, ARMED;cmp WORD, eax;jne on;"
ABUSED = "cmp ARMED, CORE;jne back;ud2;"
SAVE, RESTORE = "mov r10, rcx;mov r11, rdx;", "mov rcx, r10;mov rdx, r11;"

SUPPORT = {
    "enter": f"{NOT_CORE}{SAVE}{LOWER}{RESTORE}{RETURN}mov eax, OWN;jmp monitor_switch;{ABUSED}",
    "resume": r"push rax;mov rax, \[rsp \+ 8\];cmp rax, (FIRST_ENTRY|END);jae on;"
    f"{NOT_CORE}push rcx;push rdx;{LOWER}pop rdx;pop rcx;pop rax;{RETURN}"
    f"mov eax, OWN;call monitor_switch;pop rax;{RETURN}"
    f"cmp rax, END;jae back;pop rax;{RETURN}{ABUSED}",
    "depart": f"{SAVE}{RAISE}{RESTORE}{RETURN}{ABUSED}",
    "leave": f"mov r10, rax;mov r11, rdx;{RAISE}mov rdx, r11;pop rax;cmp eax, CORE;jne on;"
    f"mov rax, r10;{RETURN}call monitor_switch;mov rax, r10;{RETURN}{ABUSED}",
}
FOR_VKEYS = {name: shape.replace(LOWER, LOWER_VKEY) for name, shape in SUPPORT.items()}
BESIDE_STRICT = {
    "enter": "mov eax, OWN;jmp monitor_switch;",
    "resume": f"push rax;mov eax, OWN;call monitor_switch;pop rax;{RETURN}",
    "depart": "mov eax, CORE;jmp monitor_switch;",
    "leave": f"mov r10, rax;pop rax;call monitor_switch;mov rax, r10;{RETURN}",
}
TARGET = r"(?P<target>outside\d+)"
WATCH = "cmp WATCHED, 0;jne on;"
ASK = r"push {};call monitor_ask;lea rsp, \[rsp \+ 8\];je back;" + RETURN
BORROWED = f"{COPY}call (?P=target);{DROP}{NOT_OWN.format('resume')}{RETURN}"
GATES = {
    "entry": (
        "(?P<ibt>endbr64;)?"
        r"(cmp byte ptr PATCHED, 0;jne on;test byte ptr WORD, 4;jne (?P<reads>function\d+);)?"
        rf"cmp WORD, OWN;je (?P<target>(?(reads)(?P=reads)|function\d+));push WORD;{COPY}"
        f"call enter;call (?P=target);{DROP}jmp leave;",
    ),
    "helper": (
        f"{WATCH}{COPY}call {TARGET};{DROP}{RETURN}{ASK.format('rax')}",
        rf"{COPY}call thunk_\w+;{DROP}{RETURN}",
    ),
    "switch": (
        f"{WATCH}{NOT_OWN.format(TARGET)}{COPY}call depart;call (?P=target);{DROP}jmp resume;"
        f"{ASK.format('rax')}",
    ),
    "borrow": (
        f"{WATCH}{NOT_OWN.format(TARGET)}{BORROWED}{ASK.format('rax')}",
        rf"{WATCH}mov r10d, \w+;lea r11, {TARGET};{NOT_OWN.format('monitor_allocate')}{COPY}"
        f"call monitor_allocate;{DROP}{NOT_OWN.format('resume')}{RETURN}{ASK.format('rax')}",
        r"cmp (?P<register>\w+), (FIRST_ENTRY|END);jb on;cmp (?P=register), END;jae on;"
        r"jmp (?P<target>thunk_(?P=register));"
        f"{WATCH}{NOT_OWN.format('back')}push (?P=register);call monitor_sort;"
        rf"cmp \[rsp\], 1;lea rsp, \[rsp \+ 8\];je helper;ja on;{BORROWED}"
        f"mov rax, (-1|0xf+);{RETURN}{ASK.format('(?P=register)')}",
    ),
}
SOFTWARE_GATES = GATES | {"entry": (r"(?P<ibt>endbr64;)?jmp function\d+;",)}

FRAME = "push rbp;mov rbp, rsp;"
DEPART = rf"{FRAME}push \w+;call monitor_depart;"
VET = r"push {};call monitor_ask;lea rsp, \[rsp \+ 8\];jne monitor_resume;"
ALLOCATOR = r"mov r10d, \w+;lea r11, {};"


def _strict_exit(before: str, callee: str, plain: str) -> str:
    return (
        f"{NOT_OWN.format('on')}{DEPART}((?P<watched>{WATCH})|{VET.format('rax')}){before}{COPY}"
        f"call {callee};{DROP}jmp monitor_resume;(?(watched){VET.format('rax')}jmp back;)"
        f"{WATCH}{plain};{ASK.format('rax')}"
    )


STRICT_GATES = {
    "support": ("ud2;",),
    "entry": (
        "(?P<ibt>endbr64;)?mov r10d, STRICT_ARMED;cmp WORD, r10d;jne on;"
        rf"xchg SPARE(?P<index>\d), r10;test r10, r10;jns on;{FRAME}call monitor_enter;{COPY}"
        rf"call (?P<target>function\d+);jmp monitor_leave;cmp WORD, OWN;je (?P=target);{FRAME}"
        "mov r10d, (?P=index);call monitor_enter_slowly;jmp back;",
    ),
    "helper": (
        GATES["helper"][0],
        rf"{WATCH}{COPY}call thunk_(?P<register>\w+);{DROP}{RETURN}{ASK.format('(?P=register)')}",
    ),
    "switch": (
        _strict_exit("", TARGET, "jmp (?P=target)"),
        _strict_exit(
            ALLOCATOR.format(TARGET),
            "monitor_allocate",
            f"{ALLOCATOR.format('(?P=target)')}jmp monitor_allocate",
        ),
        r"cmp (?P<register>\w+), (FIRST_ENTRY|END);jb on;cmp (?P=register), END;jae on;"
        f"jmp thunk_(?P=register);{NOT_OWN.format('helper')}push (?P=register);call monitor_sort;"
        r"cmp \[rsp\], 1;lea rsp, \[rsp \+ 8\];je helper;ja on;mov r11, (?P=register);"
        f"{DEPART}{VET.format('r11')}{COPY}call thunk_r11;{DROP}jmp monitor_resume;"
        f"mov rax, (-1|0xf+);{RETURN}",
    ),
}


class Shapes:
    """Matches gates against the patterns. Match in layout order: support routines come first."""

    def __init__(
        self,
        own: int,
        core: int,
        ibt: bool,
        kinds: Mapping[Address, str],
        functions: Collection[Address],
        departures: Mapping[int, int] | None,
        *,
        uses_software: bool = False,
    ) -> None:
        guarded = SOFTWARE_GATES if uses_software else GATES
        self._shapes = guarded if departures is None else STRICT_GATES
        self._support = FOR_VKEYS if own & IS_VKEY else SUPPORT
        if core != CORE_RIGHTS:
            self._support = BESIDE_STRICT
        row = Address("kofferdam_vkeys", 8 * (own >> VKEY_SHIFT))
        self._imports = IMPORTS | {row: "VKEY_PKRS", row._replace(offset=row.offset + 4): "USES"}
        # Filled in by matches().
        self.departures: dict[int, int] = {}
        self.readers: set[Address] = set()
        self._rights = {hex(own): "OWN", hex(core): "CORE"}
        self._ibt, self._kinds, self._functions = ibt, kinds, functions
        self._routines: dict[Address, str] = {}
        self._numbers: dict[Address, int] = {}

    def _branch(self, target: Address, line: Line, body: Sequence[Line]) -> str:
        if known := IMPORTS.get(target) or self._routines.get(target):
            return known
        inside = [other.at for other in body]
        if target in inside:
            rest = [
                other.mnemonic for other in body[inside.index(target) :] if other.mnemonic != "int3"
            ]
            if rest == ["cmp", "jne", "ud2"]:
                return "abused"
            return "on" if target > line.at else "back"
        if target.base.startswith("__x86_indirect_thunk_"):
            return target.base.removeprefix("__x86_indirect_")
        if target.base == line.at.base:
            return self._kinds.get(target, "astray")
        number = self._numbers.setdefault(target, len(self._numbers))
        return f"function{number}" if target in self._functions else f"outside{number}"

    def _bound(self, address: Address) -> str:
        """Name a bound of a fast path's address range, which may cover only entry gates."""
        kinds = {
            kind for at, kind in self._kinds.items() if at.base == address.base and at >= address
        }
        if not kinds:
            return "END"
        return "FIRST_ENTRY" if kinds == {"entry"} else "astray"

    def _token(self, line: Line, body: Sequence[Line]) -> str:
        if line.branch:
            return f"{line.mnemonic} {self._branch(line.branch, line, body)}"
        operands = [self._rights.get(o, o) for o in WIDTH.sub("", line.operands).split(", ") if o]
        for address in line.addresses:
            name = self._imports.get(address)
            if address.base == "kofferdam_watched":
                operands = ["WATCHED" if o == "byte ptr [rip]" else o for o in operands]
            elif name is None and line.mnemonic == "lea":
                operands[-1] = self._branch(address, line, body)
            elif name is None:
                operands[-1] = self._bound(address)
            else:
                operand = (
                    "[rip]"
                    if name.endswith(("ARMED", "PATCHED", "VKEY_PKRS", "USES"))
                    else "gs:[rip]"
                )
                named = {operand: name, f"byte ptr {operand}": f"byte ptr {name}"}
                operands = [named.get(o, o) for o in operands]
        return f"{line.mnemonic} {', '.join(operands)}".strip()

    def matches(self, kind: str, body: Sequence[Line]) -> bool:
        text = "".join(f"{self._token(line, body)};" for line in body if line.mnemonic != "int3")
        for push, call in pairwise(body):
            if call.branch and IMPORTS.get(call.branch) == "monitor_depart":
                number = int(push.operands, 0) // 2 if NUMBER.fullmatch(push.operands) else -1
                self.departures[number] = call.at.offset + call.size
        if kind == "support" and self._shapes is not STRICT_GATES:
            for name, pattern in self._support.items():
                if re.fullmatch(pattern, text):
                    self._routines[body[0].at] = name
                    return True
            return False
        patterns = self._shapes.get(kind, ())
        match = next(filter(None, (re.fullmatch(pattern, text) for pattern in patterns)), None)
        if match is None or (kind == "entry" and self._ibt and not match["ibt"]):
            return False
        if match.groupdict().get("reads"):
            self.readers.add(
                next(line.branch for line in body if line.branch and line.branch in self._functions)
            )
        return True
