"""Link a self-contained module into this process, with or without its software checks."""

from __future__ import annotations

import ctypes
import mmap

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import x86
from kofferdam.lifter.code import decode_bare
from kofferdam.lifter.module import Import, Place, Target
from kofferdam.rewriter import abi
from kofferdam.rewriter.copier import probes
from kofferdam.rewriter.copier.checks import CHECK_HELPER, CHECK_STORE, EXIT, Checks
from kofferdam.rewriter.copier.functions import copy_functions
from kofferdam.rewriter.copier.link import Part
from kofferdam.rewriter.copier.redirects import plan_redirects
from kofferdam.rewriter.copier.source import Source
from kofferdam.sgt.table import ModuleGates

LIBC = ctypes.CDLL(None)
ROOM, FILTER_SIZE = 16 << 20, 1 << 20
MAP_32BIT, SYS_ARCH_PRCTL, ARCH_SET_GS = 0x40, 158, 0x1001
RET, UD2 = b"\xc3", b"\x0f\x0b"
# What the kernel makes of a branch to one of these, on a CPU that needs no return thunk.
PATCHED = {x86.FENTRY: b"\x0f\x1f\x44\0\0", x86.RETURN_THUNK: RET + b"\xcc" * 4}
REGISTERS = (
    "rax",
    "rcx",
    "rdx",
    "rbx",
    "rsp",
    "rbp",
    "rsi",
    "rdi",
    *(f"r{n}" for n in range(8, 16)),
)
# The code of each import that is not libc's. Any other ends the process.
STUBS = {
    **dict.fromkeys(("kernel_fpu_begin_mask", "kernel_fpu_end", "xxh64_reset"), RET),
    **dict.fromkeys(("ZSTD_customFree", CHECK_STORE.name), RET),
    # cmp %eax, %eax: the call may go ahead.
    CHECK_HELPER.name: b"\x39\xc0" + RET,
    probes.FILTER.name: bytes(FILTER_SIZE),
    probes.TARGETS.name: bytes(8 << abi.TARGET_BITS),
    **{name: bytes([0x40 | n >> 3, 0xFF, 0xE0 | n & 7]) for n, name in enumerate(REGISTERS)},
}


class NativeModule:
    """No page is protected, so each test takes its quick path."""

    def __init__(self, kernel: Kernel, gates: ModuleGates, *, checked: bool) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_32BIT
        self._memory = mmap.mmap(-1, ROOM, flags, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._gates, self._module = gates, gates.lifted.module
        self._imports: dict[str, int] = {}
        file = self._module.elf
        loaded = {index: each for index, each in enumerate(file.sections) if each.is_loaded}
        self._starts = {
            i: self._add(each.data.ljust(each.size, b"\0")) for i, each in loaded.items()
        }
        for index in loaded:
            for row in file.relocations_of(index):
                self._fill(Place(index, row.offset), row.type, self._module.target(row))
        if checked:
            self._add_copy(Source(kernel, decode_bare(self._module)))

    def _add(self, data: bytes) -> int:
        self._memory.seek(start := elf.align_up(self._memory.tell(), 64))
        self._memory.write(data)
        return self._base + start

    def _write(self, address: int, data: bytes) -> None:
        self._memory[address - self._base : address - self._base + len(data)] = data

    def _import(self, name: str) -> int:
        if name.startswith(EXIT):
            name = self._gates.exits[int(name.removeprefix(EXIT)) - self._gates.first_exit].name
        if name not in self._imports:
            code = STUBS.get(name.removeprefix(x86.INDIRECT_THUNK), UD2)
            if name in ("memcpy", "memmove", "memset"):
                # jmp *0(%rip)
                code = b"\xff\x25\0\0\0\0" + bytes(ctypes.cast(LIBC[name], ctypes.c_void_p))
            self._imports[name] = self._add(code)
        return self._imports[name]

    def _address(self, target: Target) -> int:
        if isinstance(target, Import):
            return self._import(target.name) + target.addend
        return self._starts[target.section] + target.offset

    def _fill(self, field: Place, kind: int, target: Target, addend: int = 0) -> None:
        at = self._address(field)
        if isinstance(target, Import) and target.name in PATCHED:
            self._write(at - 1, PATCHED[target.name])
        else:
            value = self._address(target) + addend - at * (kind in elf.PC_RELATIVE)
            self._write(at, value.to_bytes(elf.RELOCATION_SIZES[kind], "little", signed=True))

    def _add_copy(self, source: Source) -> None:
        checks = Checks(source, self._gates)
        functions = source.with_relatives(checks.functions)
        redirects = plan_redirects(source, functions, checks)
        copy = copy_functions(source, functions, checks, redirects)
        self._starts |= {part: self._add(bytes(code)) for part, code in copy.code.items()}
        for part, (offset, kind, target, addend), _ in copy.uses:
            self._fill(Place(part, offset), kind, target, addend)
        for place, is_jump in redirects.items():
            self._write(self._address(place), b"\xe9" if is_jump else UD2)
            if is_jump:
                self._fill(place.plus(1), elf.R_PC32, Place(Part.TEXT, copy.entries[place]), -4)

    def call(self, function: str, *arguments: int) -> int:
        symbol = next(each for each in self._module.elf.symbols if each.name == function)
        # The stack protector reads its canary through %gs.
        LIBC.syscall(SYS_ARCH_PRCTL, ARCH_SET_GS, ctypes.c_ulong(self._base))
        signature = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_long] * len(arguments))
        return int(signature(self._address(Place(symbol.section, symbol.value)))(*arguments))
