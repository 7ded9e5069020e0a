"""The prover accepts what is equal, and nothing that is nearly so."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import pytest

from kofferdam.rewriter.patching.proof import Program, proves_equal
from kofferdam.support import host

WINDOW, STUB = 0x400000, 0x500000
SYMBOLS = {"window": WINDOW, "stub": STUB, "far": 0x600000, "other": 0x600010, "data": 0x700000}

# A window, an equal replacement, and near misses.
CASES = {
    "re-encoding": ("add %ecx,%eax", "{load} add %ecx,%eax", "add %rcx,%rax", "add %eax,%ecx"),
    "split constant": (
        "mov $0x300f,%eax",
        "mov $0x2000,%eax; lea 0x100f(%rax),%eax",
        "mov $0x2000,%eax; lea 0x100e(%rax),%eax",
        "mov $0x2000,%eax; add $0x100f,%eax",
        "mov $0x300f,%ecx; mov %ecx,%eax",
        "mov $0x300f,%ax",
    ),
    "inverted constant": (
        "movabs $0x1122300f55667788,%r9",
        "movabs $~0x1122300f55667788,%r9; not %r9",
        "movabs $~0x1122300f55667788,%r9; neg %r9",
        "movabs $~0x1122300f55667788,%r9; not %r9d",
    ),
    "scratch register": (
        "cmpl $0x300f,(%rsp)",
        "push %rsi; mov $0x3000,%esi; lea 15(%rsi),%esi; cmp %esi,8(%rsp); pop %rsi",
        "push %rsi; mov $0x300f,%esi; cmp %esi,(%rsp); pop %rsi",
        "push %rsi; mov $0x300f,%esi; cmp 8(%rsp),%esi; pop %rsi",
        "push %rsi; mov $0x300f,%esi; cmp %rsi,8(%rsp); pop %rsi",
        "push %rsi; mov $0x300f,%esi; cmp %esi,8(%rsp); pop %rdi",
        "push %rsi; mov $0x300f,%esi; cmp %esi,8(%rsp); mov (%rsp),%rsi",
        "mov %rsi,-8(%rsp); mov $0x300f,%esi; cmp %esi,(%rsp); mov -8(%rsp),%rsi",
    ),
    "indexed stack": (
        "movl $0x300f,(%rsp,%rax,4)",
        "push %rsi; mov $0x300f,%esi; mov %esi,8(%rsp,%rax,4); pop %rsi",
        "push %rsi; mov $0x300f,%esi; mov %esi,(%rsp,%rax,4); pop %rsi",
    ),
    "imul": (
        "imul $0x61c8300f,%edi,%eax",
        "push %rsi; mov $0x61c8300f,%esi; imul %edi,%esi; mov %esi,%eax; pop %rsi",
        "push %rsi; mov $0x61c8300e,%esi; imul %edi,%esi; mov %esi,%eax; pop %rsi",
    ),
    "wide imul": (
        "imul $-0x61c8300f,8(%rdi),%rax",
        "mov $~-0x61c8300f,%rax; not %rax; imul 8(%rdi),%rax",
        "mov $-0x61c8300f,%eax; imul 8(%rdi),%rax",
    ),
    "mul's carry": (
        "mov $-1,%eax; mov $1,%edx; mul %edx; setc %al; cmp %eax,%eax",
        "mov $-256,%eax; mov $0,%edx; cmp %eax,%eax",
        "mov $-255,%eax; mov $0,%edx; cmp %eax,%eax",
    ),
    "branch": (
        "testb $1,0xf(%rbx); jne far",
        "testb $1,0xf(%rbx); nop; je 1f; jmp far; 1:",
        "testb $1,0xf(%rbx); nop; jne other",
        "testb $1,0xf(%rbx); nop; je far",
        "testb $2,0xf(%rbx); nop; jne far",
        "testb $1,0xf(%rbx)",
    ),
    "flags from before": ("jl far", "jge 1f; jmp far; 1:", "jb far", "jle far", "js far"),
    "back to the start": ("dec %ecx; jne window", "dec %ecx; nop; jne window", "dec %ecx"),
    "carry kept": ("inc %eax", "nop; inc %eax", "add $1,%eax"),
    "carry used": ("adc $0,%eax", "{disp32} jmp 1f; 1: adc $0,%eax", "add $0,%eax"),
    "undefined flag": ("cmp $0,%eax", "nop; cmp $0,%eax", "test %eax,%eax"),
    "shift": ("shl %cl,%eax", "nop; shl %cl,%eax", "shr %cl,%eax", "stc; shl %cl,%eax"),
    "high byte": ("mov $15,%ah", "mov $~15,%ah; not %ah", "mov $15,%al"),
    "tzcnt": ("tzcnt %rdi,%rax", "nop; tzcnt %rdi,%rax", "bsf %rdi,%rax", "tzcnt %edi,%eax"),
    "per-CPU": (
        "incl %gs:0x300f(%rax)",
        "lea 15(%rax),%rax; incl %gs:0x3000(%rax); lea -15(%rax),%rax",
        "incl 0x300f(%rax)",
        "incl %fs:0x300f(%rax)",
    ),
    "rip-relative": ("mov data(%rip),%eax", "nop; mov data(%rip),%eax", "mov data+1(%rip),%eax"),
    "locks": (
        "lock orb $1,(%rdi); lock andb $0xfb,(%rdi)",
        "lock orb $1,(%rdi); nop; lock andb $0xfb,(%rdi)",
        "orb $1,(%rdi); lock andb $0xfb,(%rdi)",
        "lock orb $1,(%rdi); andb $0xfb,(%rdi)",
        "lock orb $3,(%rdi); lock andb $0xfb,(%rdi)",
    ),
    "cmpxchg": ("lock cmpxchg %ecx,(%rdi)", "nop; lock cmpxchg %ecx,(%rdi)", "cmpxchg %ecx,(%rdi)"),
    "xchg": ("xchg %rax,(%rdi)", "lock xchg %rax,(%rdi)", "push (%rdi); mov %rax,(%rdi); pop %rax"),
    "barrier": (
        "lock addl $0,-4(%rsp); cmp %eax,%eax",
        "lock addl $0,-4(%rsp); nop; cmp %eax,%eax",
        "addl $0,-4(%rsp); cmp %eax,%eax",
        "cmp %eax,%eax",
    ),
    "stores": (
        "mov %eax,(%rdi); mov %ecx,(%rsi)",
        "mov %eax,(%rdi); nop; mov %ecx,(%rsi)",
        "mov %ecx,(%rsi); mov %eax,(%rdi)",
        "mov %eax,(%rdi); mov %cx,(%rsi)",
        "mov %eax,(%rdi)",
    ),
    "unused load": ("andl $0,(%rdi)", "nop; andl $0,(%rdi)", "testl $0,%eax; movl $0,(%rdi)"),
    "two reads": (
        "mov (%rdi),%eax; mov (%rdi),%ecx",
        "mov (%rdi),%ecx; mov (%rdi),%eax; xchg %eax,%ecx",
        "mov (%rdi),%ecx; mov (%rdi),%eax",
        "mov (%rdi),%eax; mov %eax,%ecx",
    ),
    "push": ("push $0x300f", "push $~0x300f; notq (%rsp)", "push $0x300e", "lea -8(%rsp),%rsp"),
    "return": ("pop %rbx; ret", "pop %rbx; nop; ret", "pop %rbx; ret $8", "pop %rbx; jmp far"),
    "indirect jump": ("jmp *%rax", "push %rax; ret", "jmp *%rcx", "jmp *(%rax)"),
}
UNMODELLED = (
    *("int3", "ud2", "syscall", "hlt", "cli", "wrmsr", "rdtsc", "cpuid", "swapgs", "in %dx,%al"),
    *("std", "rep movsb", "pushf", "popf", "mov %ds,%eax", "mov %cr3,%rax", "sgdt (%rax)"),
    *("pxor %xmm0,%xmm0", "fld1", "lfence", "pause", "endbr64", "div %ecx", "lretq", "iretq"),
    *("nop; 1: jmp 1b", "nop; 1: dec %ecx; jne 1b", ".byte 0x06", ".byte 0xb8,1"),
    *("mov -4(%rsp),%rax", "push %rax; mov (%rsp,%rcx),%rdx; pop %rax", "bt %rdx,%rax"),
)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("KOFFERDAM_CACHE", str(tmp_path))


def piece(address: int, text: str, **symbols: int) -> tuple[int, bytes]:
    defined = [f"--defsym={name}={value}" for name, value in (SYMBOLS | symbols).items()]
    with host.scratch() as folder:
        (folder / "a.s").write_text(f"{text}\n")
        host.run("as", "a.s", "-o", "a.o", cwd=folder)
        host.run("ld", f"-Ttext={address:x}", "--oformat=binary", *defined, "a.o", cwd=folder)
        return address, (folder / "a.out").read_bytes()


def detour(window: str, replacement: str) -> tuple[Program, Program]:
    _, code = original = piece(WINDOW, f".nops 5; {window}")
    jump = piece(WINDOW, "jmp stub")[1].ljust(len(code), b"\xcc")
    stub = piece(STUB, f"{replacement}; jmp end", end=WINDOW + len(code))
    return (original,), ((WINDOW, jump), stub)


@pytest.mark.parametrize("name", CASES)
def test_equal_code_is_proved_and_near_misses_are_not(name: str) -> None:
    window, equal, *misses = CASES[name]
    assert proves_equal(*detour(window, equal))
    assert [miss for miss in misses if proves_equal(*detour(window, miss))] == []


def test_a_call_keeps_its_return_address() -> None:
    before = (piece(WINDOW, "call far"),)
    call, jump = piece(WINDOW, "call stub"), piece(WINDOW, "jmp stub")
    assert proves_equal(before, (call, piece(STUB, "jmp far")))
    assert proves_equal((call, piece(STUB, "jmp far")), before)
    assert proves_equal(before, (jump, piece(STUB, "push $window+5; jmp far")))
    assert not proves_equal(before, (call, piece(STUB, "jmp other")))
    assert not proves_equal(before, (jump, piece(STUB, "call far")))
    assert not proves_equal(before, (jump, piece(STUB, "jmp far")))


def test_a_return_into_the_program_is_followed() -> None:
    before = (piece(WINDOW, "mov $1,%eax; inc %ecx"),)
    stub = piece(STUB, "mov $1,%eax; ret")
    assert proves_equal(before, (piece(WINDOW, "call stub; inc %ecx"), stub))
    assert not proves_equal(before, (piece(WINDOW, "call stub; dec %ecx"), stub))


@pytest.mark.parametrize("text", UNMODELLED)
def test_what_is_not_modelled_is_not_even_equal_to_itself(text: str) -> None:
    program = (piece(WINDOW, text),)
    assert not proves_equal(program, program)


@pytest.mark.parametrize("program", [(), ((WINDOW, b""),), ((WINDOW, b"\x90"), (WINDOW, b"\x90"))])
def test_malformed_programs_are_not_proved(program: Program) -> None:
    assert not proves_equal(program, program)


def test_angr_is_silent_and_not_imported_for_a_known_proof() -> None:
    script = (
        "import sys; from kofferdam.rewriter.patching.proof import proves_equal\n"
        "for code in (b'\\x90', b'\\xf9', b'\\x06'):\n"
        "    print(proves_equal(((1, b'\\x90'),), ((1, code),)))\n"
        "print('angr' in sys.modules)"
    )
    for imported in ("True", "False"):
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert (result.stdout.split(), result.stderr) == (["True", "False", "False", imported], "")
