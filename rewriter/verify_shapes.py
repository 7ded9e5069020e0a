"""What a sound gate of each kind looks like, as patterns over a normalised listing."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from kofferdam.rewriter.verify_listing import Address, Line

WIDTH = re.compile(r"[dq]word ptr ")
IMPORTS = {
    Address("kofferdam_cpu", 0): "WORD",
    Address("kofferdam_cpu", 8): "WRITES",
    Address("kofferdam_core", 0): "ARMED",
    Address("kofferdam_switch", 0): "monitor_switch",
    Address("kofferdam_sort_call", 0): "monitor_sort",
    Address("kofferdam_ask", 0): "monitor_ask",
    Address("kofferdam_allocate", 0): "monitor_allocate",
    Address("__x86_return_thunk", 0): "return",
}

RETURN = "(jmp return|ret);"
NOT_OWN = "cmp WORD, OWN;jne {};"
# Pushes of one distance, which the check of each gate compares with their number.
COPY = r"(push \[rsp \+ \w+\];)*"
DROP = r"(lea rsp, \[rsp \+ \w+\];)?"
LOWER = (
    "mov eax, OWN;inc WRITES;mov WORD, eax;mov ecx, 0x6e1;xor edx, edx;wrmsr;"
    "cmp ecx, 0x6e1;jne abused;cmp WORD, eax;jne abused;"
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
    "resume": f"push rax;{NOT_CORE}push rcx;push rdx;{LOWER}pop rdx;pop rcx;pop rax;{RETURN}"
    f"mov eax, OWN;call monitor_switch;pop rax;{RETURN}{ABUSED}",
    "depart": f"{SAVE}{RAISE}{RESTORE}{RETURN}{ABUSED}",
    "leave": f"mov r10, rax;mov r11, rdx;{RAISE}mov rdx, r11;pop rax;cmp eax, CORE;jne on;"
    f"mov rax, r10;{RETURN}call monitor_switch;mov rax, r10;{RETURN}{ABUSED}",
}
TARGET = r"(?P<target>outside\d+)"
WATCH = "cmp WATCHED, 0;jne on;"
ASK = r"push {};call monitor_ask;lea rsp, \[rsp \+ 8\];je back;" + RETURN
BORROWED = f"{COPY}call (?P=target);{DROP}{NOT_OWN.format('resume')}{RETURN}"
GATES = {
    "entry": (
        rf"(?P<ibt>endbr64;)?cmp WORD, OWN;je (?P<target>function\d+);push WORD;{COPY}"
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


class Shapes:
    """Support routines must be matched before the gates that use them, as they are laid out."""

    def __init__(
        self,
        own: int,
        core: int,
        ibt: bool,
        kinds: Mapping[Address, str],
        functions: Collection[Address],
    ) -> None:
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
        """An indirect gate's fast path may take in nothing but entry gates."""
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
            name = IMPORTS.get(address)
            if address.base == "kofferdam_watched":
                operands = ["WATCHED" if o == "byte ptr [rip]" else o for o in operands]
            elif name is None and line.mnemonic == "lea":
                operands[-1] = self._branch(address, line, body)
            elif name is None:
                operands[-1] = self._bound(address)
            else:
                operand = "[rip]" if name == "ARMED" else "gs:[rip]"
                operands = [name if o == operand else o for o in operands]
        return f"{line.mnemonic} {', '.join(operands)}".strip()

    def matches(self, kind: str, body: Sequence[Line]) -> bool:
        text = "".join(f"{self._token(line, body)};" for line in body if line.mnemonic != "int3")
        if kind == "support":
            for name, pattern in SUPPORT.items():
                if re.fullmatch(pattern, text):
                    self._routines[body[0].at] = name
                    return True
            return False
        match = next(filter(None, (re.fullmatch(pattern, text) for pattern in GATES[kind])), None)
        if match is None or (kind == "entry" and self._ibt and not match["ibt"]):
            return False
        copies = [int(distance, 0) for distance in re.findall(r"push \[rsp \+ (\w+)\]", text)]
        return set(copies) <= {8 * (len(copies) + (kind == "entry"))}
