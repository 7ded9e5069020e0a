"""What an instruction writes and reads, going by Capstone's text and by Intel's manual."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

import capstone

CF, PF, AF, ZF, SF, OF = (1 << bit for bit in range(6))
FLAGS = CF | PF | AF | ZF | SF | OF
# Liveness treats %r11 as one more flag.
R11 = 1 << 6

SIZES = {
    "byte": 1,
    "word": 2,
    "dword": 4,
    "qword": 8,
    "xword": 10,
    "tbyte": 10,
    "xmmword": 16,
    "ymmword": 32,
    "zmmword": 64,
}
MEMORY = re.compile(r"(?:(\w+) ptr |ptr )?(?:(\w\w):)?\[([^\]]*)\]")
TERM = re.compile(r"([+-]?) ?(\w+)(?:\*(\d))?")
# Capstone's own record of which operands are written has gaps. So a memory operand that comes first
# counts as written, unless the instruction is one of these.
ONLY_READS = re.compile(
    r"cmp|test|bt|push|nop|call|jmp|lcall|ljmp|i?(mul|div)|prefetch\w*|cl(flush\w*|wb|demote)"
    r"|v?ldmxcsr|fx?rstor(64)?|xrstors?(64)?|l[gil]dt|ltr|lmsw|ver[rw]|invlpg|vmptrld|vmclear|vmxon"
    r"|f(i?(ld|add|sub|subr|mul|div|divr|com|comp)|bld|ldcw|ldenv)|ptwrite|(rep\w* )?cmps[bwdq]"
)
# These write through a register that is not written as a memory operand.
HIDDEN_STORES = re.compile(
    r"v?maskmov(q|dqu)|clzero|movdir64b|misread|encl[suv]"
    r"|(rep\w* )?(xstore|xcrypt\w+|xsha\w+|montmul)"
)
# The size that Capstone prints for these says too little.
UNSIZED = re.compile(r"xsave\w*|\w*scatter\w*")
TRUE_SIZES = {"fxsave(64)?": 512, "fn?save": 108, "fn?stenv": 28, "s[gi]dt": 10}
CONDITIONS = {
    **dict.fromkeys(("o", "no"), OF),
    **dict.fromkeys(("b", "ae"), CF),
    **dict.fromkeys(("e", "ne"), ZF),
    **dict.fromkeys(("be", "a"), CF | ZF),
    **dict.fromkeys(("s", "ns"), SF),
    **dict.fromkeys(("p", "np"), PF),
    **dict.fromkeys(("l", "ge"), SF | OF),
    **dict.fromkeys(("le", "g"), ZF | SF | OF),
}
CONDITIONAL = re.compile(rf"(?:j|set|f?cmov|loop)({'|'.join(CONDITIONS)})")
READERS = {
    r"adcx?|sbb|rc[lr]|cmc": CF,
    "adox": OF,
    r"pushf\w*|lahf|fcmov\w+": FLAGS,
    r"vm\w*call|tdcall|seamcall|syscall|int\w*": FLAGS | R11,
}
SHIFT = re.compile(r"s[ah][lr]d?|r[oc][lr]")
WRITERS = {
    r"ad[dc]|sub|sbb|cmp|test|andn?|x?or|neg|xadd|cmpxchg|popf\w*|popcnt|bs[fr]|i?mul|i?div|bextr"
    r"|bls\w+|bzhi|v?ptest|v?u?comis[sd]|rdrand|rdseed|k(or)?test\w|s[ah][lr]d?"
    r"|(cmps|scas)[bwq]": FLAGS,
    "inc|dec": FLAGS & ~CF,
    "bt[src]?": FLAGS & ~ZF,
    "r[oc][lr]": CF | OF,
    "stc|clc|cmc|adcx": CF,
    "adox": OF,
    "sahf": FLAGS & ~OF,
    "cmpxchg(8|16)b|lar|lsl|ver[rw]": ZF,
}
WHOLE = {
    part: f"r{name}"
    for name, parts in {
        **{f"{c}x": (f"e{c}x", f"{c}x", f"{c}l", f"{c}h") for c in "abcd"},
        **{name: (f"e{name}", name, f"{name}l") for name in ("si", "di", "bp", "sp")},
        **{str(n): (f"r{n}d", f"r{n}w", f"r{n}b") for n in range(8, 16)},
    }.items()
    for part in (f"r{name}", *parts)
}

_decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
_decoder.detail = True


class Operand(NamedTuple):
    size: int | None
    segment: str
    base: str
    index_register: str
    scale: int
    displacement: int


@cache
def memory_operand(operands: str) -> Operand | None:
    """The first one."""
    if (match := MEMORY.search(operands)) is None:
        return None
    registers, scale, displacement = ["", ""], 1, 0
    for sign, term, factor in TERM.findall(match[3]):
        if term[0].isdigit():
            displacement = int(sign + term, 0)
        elif term not in ("rip", "riz"):
            registers[bool(factor or registers[0])] = term
            scale = int(factor or 1)
    segment = match[2] if match[2] in ("fs", "gs") else ""
    return Operand(SIZES.get(match[1]), segment, registers[0], registers[1], scale, displacement)


@cache
def store_of(mnemonic: str, operands: str) -> Operand | None:
    """What an instruction writes, besides what it pushes. With no size, that could be anything."""
    bare = mnemonic.removeprefix("lock ")
    if HIDDEN_STORES.fullmatch(bare):
        return Operand(None, "", "unknown", "", 1, 0)
    operand = memory_operand(operands)
    is_first = operand and "[" in operands.partition(",")[0]
    if operand is None or ONLY_READS.fullmatch(bare) or not (is_first or bare == "xchg"):
        return None
    if size := _look_up(TRUE_SIZES, bare):
        return operand._replace(size=size)
    return operand._replace(size=None) if UNSIZED.fullmatch(bare) else operand


def _look_up(table: dict[str, int], mnemonic: str) -> int:
    return next((bits for names, bits in table.items() if re.fullmatch(names, mnemonic)), 0)


@cache
def _flag_effect(mnemonic: str, counts_by_cl: bool) -> tuple[int, int]:
    bare = mnemonic.removeprefix("lock ")
    condition = CONDITIONAL.fullmatch(bare)
    reads = CONDITIONS[condition[1]] if condition else _look_up(READERS, bare)
    return reads, 0 if counts_by_cl and SHIFT.fullmatch(bare) else _look_up(WRITERS, bare)


@cache
def _accesses(code: bytes) -> tuple[frozenset[str], frozenset[str]]:
    for instruction in _decoder.disasm(code, 0, 1):
        read, written = (map(instruction.reg_name, each) for each in instruction.regs_access())
        return frozenset(read), frozenset(written)
    return frozenset(WHOLE), frozenset(WHOLE)


def effect(mnemonic: str, operands: str, code: bytes) -> tuple[int, int]:
    """Of the flags and R11, those that an instruction may read, and those that it overwrites."""
    reads, kills = _flag_effect(mnemonic, operands.endswith("cl"))
    if "r11" not in operands:
        return reads, kills
    first, _, rest = operands.partition(", ")
    is_whole = first in ("r11", "r11d")
    if is_whole and mnemonic in ("xor", "sub") and rest == first:
        return reads, kills | R11
    is_read = (
        "r11" in rest or "[" in first or any(WHOLE.get(r) == "r11" for r in _accesses(code)[0])
    )
    if is_read or mnemonic.startswith("cmov"):
        return reads | R11, kills
    return reads, kills | R11 * is_whole


def written_registers(mnemonic: str, operands: str, code: bytes) -> set[str]:
    names, parts = set(_accesses(code)[1]), operands.split(", ")
    if not ONLY_READS.fullmatch(mnemonic):
        names.update(parts if "xchg" in mnemonic and "cmp" not in mnemonic else parts[:1])
    names.update(("rax",) if "cmpxchg" in mnemonic else ())
    return {WHOLE[name] for name in names if name in WHOLE}
