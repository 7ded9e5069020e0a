"""Sequences planted in generated code are rewritten away, and the code does what it did."""

import random
from collections import Counter

import pytest

from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.kallsyms import elf
from kofferdam.lifter import tables
from kofferdam.lifter.code import Refusal
from kofferdam.lifter.flow.depth import stack_depths
from kofferdam.lifter.module import Place, parse_module
from kofferdam.lifter.orc import module_frames
from kofferdam.rewriter import abi
from kofferdam.rewriter.emit.annotate import _checked_depth_after, _NewCode
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.rewriter.emit.pieces import Tactic
from kofferdam.rewriter.patching import eliminate
from kofferdam.rewriter.patching.module_patches import patch_module
from kofferdam.rewriter.verify.listing import Listing
from kofferdam.rewriter.verify.sequences import check_sequences, offsets_of_sequences
from kofferdam.sgt.keys import CORE_RIGHTS
from kofferdam.support import host
from tests.harness.assembling import assembled
from tests.harness.emulation import assert_same_behaviour

SEEDS = range(24)
REGISTERS = {
    8: ("rax", "rcx", "rdx", "rbx", "rsi", "rdi", "r8", "r9", "r12", "r15"),
    4: ("eax", "ecx", "edx", "ebx", "esi", "edi", "r8d", "r9d", "r12d", "r15d"),
    2: ("ax", "cx", "dx", "bx", "si", "di", "r8w"),
    1: ("al", "cl", "dl", "bl"),
}
SUFFIXES = {1: "b", 2: "w", 4: "l", 8: "q"}
PLANTS = ("0f30", "0f22", "0f01c6", "0f0110", "0f015b", "0f01f2", "0f00d1", "0f0018")
ARITHMETIC = ("add", "adc", "sub", "sbb", "and", "or", "xor", "cmp", "test", "mov")


@pytest.fixture(scope="module")
def kernel(newest):
    return load_kernel(newest.vmlinuz)


class Generator(random.Random):
    def register(self, size=8):
        return "%" + self.choice(REGISTERS[size])

    def planted(self, size):
        plant = bytes.fromhex(self.choice([p for p in PLANTS if len(p) <= 2 * size]))
        data, at = bytearray(self.randbytes(size)), self.randint(0, size - len(plant))
        data[at : at + len(plant)] = plant
        return int.from_bytes(data, "little", signed=True)

    def memory(self, displacement=None):
        if displacement is None:
            displacement = self.randrange(0, 0x100, 8)
        index = f"{self.register()},{self.register()},{self.choice((1, 2, 8))}"
        return f"{displacement}({self.choice((self.register(), index))})"

    def place(self, size):
        on_stack = f"{self.randrange(0, 64, 8)}(%rsp)"
        return self.choice((self.register(size), self.memory(), on_stack, "variable(%rip)"))

    def operation(self, size):
        return self.choice(ARITHMETIC) + SUFFIXES[size]

    def ordinary(self):
        size = self.choice((4, 8))
        return f"{self.operation(size)} {self.register(size)}, {self.place(size)}"

    def hiding(self, label):
        size, condition = self.choice((2, 4, 8)), self.choice(("e", "ne", "b", "le"))
        constant = self.planted(min(size, 4))
        return self.choice(
            (
                f"{self.operation(size)} ${constant}, {self.place(size)}",
                f"{self.operation(size)} ${constant}, {self.place(size)}",
                f"movabs ${self.planted(8)}, {self.register()}",
                f"imul ${self.planted(4)}, {self.place(4)}, {self.register(4)}",
                f"push ${self.planted(4)}; pop {self.register()}",
                f"{self.operation(size)} {self.register(size)}, {self.memory(self.planted(4))}",
                f"lea {self.memory(self.planted(4))}, {self.register()}",
                f"{self.operation(1)} $0x30, 0xf({self.choice(('%rsp', self.register()))})",
                f"add 0x30(%rdi,%rcx), {self.register()}",
                "lock orl $0x1000, (%rdi)",
                f"and $0xf, %eax; xor {self.register(1)}, {self.register(1)}",
                f"j{condition} 1f; 1: shl $0xf, %edx; and (%rsi), %cl",
                f"and $0xfffff, %ecx; push {self.register()}; pop {self.register()}",
                f"testb $1, 0xf(%rbx); je {label}",
                f"j{condition} 1f; jmp {label}; .skip 0x300f - 5, 0xcc; 1:",
            )
        )

    def function(self):
        blocks = (
            f"{self.ordinary()}; {self.hiding(f'.L{n}')}; {self.ordinary()}; .L{n}:"
            for n in range(6)
        )
        return "\n".join((*blocks, "jmp elsewhere"))


def rewritten(kernel, module):
    editor, patches, *_ = patch_module(kernel, module, ObjectEditor(module.elf))
    return parse_module(editor.write()), patches


def linked(folder, module):
    """The program that ld makes of it. Stubs are kept apart, as the loader keeps them."""
    (folder / "module.o").write_bytes(module.image)
    (folder / "layout").write_text(
        "elsewhere = 0x900000; variable = 0xa00000; kofferdam_armed = 0xa00040;"
        "SECTIONS { .text 0x400000 : { *(.text) }"
        f" .stubs 0x480000 : {{ *({abi.MOVED_SECTION}) }}"
        " .rest 0x500000 : { *(*) } }"
    )
    host.run("ld", "-T", "layout", "module.o", "-o", "program", cwd=folder)
    file = elf.parse_elf((folder / "program").read_bytes())
    return tuple((s.address, s.data) for s in file.sections if s.name in (".text", ".stubs"))


def assert_orc_follows_the_stack(kernel, module):
    sections = [index for index, section in enumerate(module.elf.sections) if section.is_code]
    start = Place(module.elf.index(".text"), 0)
    code = _NewCode(ObjectEditor(module.elf), sections)
    depths = stack_depths(code, [start], _checked_depth_after, {})
    frames = module_frames(kernel, module)
    assert {place: frames.at(place).depth for place in depths} == depths


@pytest.fixture(scope="module")
def cases(kernel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    modules = (assembled(kernel, folder, Generator(seed).function()) for seed in SEEDS)
    return [(module, *rewritten(kernel, module)) for module in modules]


def test_planted_sequences_go_and_behaviour_stays(kernel, cases, tmp_path):
    for seed, (before, after, _) in zip(SEEDS, cases, strict=True):
        assert list(check_sequences(Listing(before.image), (), CORE_RIGHTS)), seed
        assert list(check_sequences(Listing(after.image), (), CORE_RIGHTS)) == [], seed
        assert_orc_follows_the_stack(kernel, after)
        assert_same_behaviour(
            linked(tmp_path, before), linked(tmp_path, after), random.Random(seed)
        )


def test_the_generated_code_needs_every_tactic(cases):
    used = Counter(patch.tactic for *_, patches in cases for patch in patches)
    assert used.keys() == set(Tactic) - {Tactic.GUARD, Tactic.ERASE, Tactic.CHECK, Tactic.HOOK}


def test_a_sequence_that_the_rewriting_makes_is_not_left(kernel, tmp_path):
    # Taking 0x10101 from this is the first thing that breaks its `0f 22`, and makes a `0f 30`.
    module = assembled(kernel, tmp_path, "mov $0x220f3110, %eax; jmp elsewhere")
    after, (patch,) = rewritten(kernel, module)
    assert patch.tactic is Tactic.SPLIT
    assert [offsets_of_sequences(code) for _, code in linked(tmp_path, after)] == [[], []]


def test_what_cannot_be_proved_is_not_used(kernel, tmp_path, monkeypatch):
    module = assembled(kernel, tmp_path, "mov $0x300f, %eax; jmp elsewhere")
    right = eliminate.variants
    first = eliminate.Variant(Tactic.REENCODE, (eliminate.Piece(b"\xb8\x10\x30\0\0"),))
    monkeypatch.setattr(eliminate, "variants", lambda *arguments: (first, *right(*arguments)))
    assert [patch.tactic for patch in rewritten(kernel, module)[1]] == [Tactic.SPLIT]
    monkeypatch.setattr(eliminate, "variants", lambda *_: (first,))
    with pytest.raises(Refusal, match=r"wrmsr at start\+0x1 cannot be removed"):
        rewritten(kernel, module)


def test_an_instruction_that_is_jumped_to_stays_reachable(kernel, tmp_path):
    body = (
        "test %edx, %edx; jne 1f; mov %rsi, %rdi; shl $0xf, %edx; 1: and (%rsi), %cl; jmp elsewhere"
    )
    before = assembled(kernel, tmp_path, body)
    after, (patch,) = rewritten(kernel, before)
    assert patch.span.stop <= before.elf.data(".text").index(b"\x22\x0e")
    assert_same_behaviour(linked(tmp_path, before), linked(tmp_path, after), random.Random(0), 64)


def test_an_exception_entry_follows_its_instruction(kernel, tmp_path):
    # The error goes to rsi, which would otherwise be the first choice of a scratch register.
    body = """1: mov 0x300f(%rdi), %eax; 2: jmp elsewhere
        .pushsection __ex_table, "a"; .long 1b - ., 2b - ., 0x600; .popsection"""
    after, _ = rewritten(kernel, assembled(kernel, tmp_path, body))
    (entry,) = tables.entries(kernel, after, "__ex_table")
    lines = {line.at.offset: line for line in Listing(after.image).lines if "moved" in line.at.base}
    access, recovery = (lines[entry.fields[at].offset] for at in (0, 4))
    assert (access.mnemonic, access.operands) == ("mov", "eax, dword ptr [rbx + 1]")
    assert (recovery.mnemonic, recovery.operands) == ("pop", "rbx")
    assert lines[recovery.at.offset + 1].branch == (".text", 6)


@pytest.mark.parametrize("prefix", ["", ".byte 0x3e;"])
def test_the_guard_of_another_msr_changes_nothing(kernel, tmp_path, prefix):
    """Unicorn has no PKRS, so the write becomes a nop here."""

    def program(module):
        pieces = linked(tmp_path, module)
        return tuple((at, code.replace(b"\x0f\x30", b"\x66\x90")) for at, code in pieces)

    before = assembled(kernel, tmp_path, f"or $0x800, %ecx; {prefix} wrmsr; jmp elsewhere")
    after, (patch,) = rewritten(kernel, before)
    assert patch.tactic is Tactic.GUARD
    assert list(check_sequences(Listing(after.image), (), CORE_RIGHTS)) == []
    assert_same_behaviour(program(before), program(after), random.Random(0))


@pytest.mark.parametrize(
    ("instruction", "old", "new", "problem"),
    [
        ("wrmsr", "0f30488d891ff9", "0f30488d891ef9", "sequence has no guard"),
        ("wrmsr", "0f0b0f1f80", "66900f1f80", "sequence has no guard"),
        ("sidt (%rdi)", "9ce8", "90e8", "store has no guard"),
    ],
)
def test_the_verifier_notices_a_damaged_guard(kernel, tmp_path, instruction, old, new, problem):
    body = f"mov $1, %eax; {instruction}; jmp elsewhere"
    after, _ = rewritten(kernel, assembled(kernel, tmp_path, body))
    assert list(check_sequences(Listing(after.image), (), CORE_RIGHTS)) == []
    damaged = after.image.replace(bytes.fromhex(old), bytes.fromhex(new))
    ((_, found),) = check_sequences(Listing(damaged), (), CORE_RIGHTS)
    assert problem in found


@pytest.mark.parametrize(
    "instruction", ["lgdt 0x300f(%rdi)", "sidt 0x300f(%rdi)", "mov %rax, %cr8"]
)
def test_what_no_guard_fits_is_refused(kernel, tmp_path, instruction):
    with pytest.raises(Refusal, match="unremovable-sequence"):
        rewritten(
            kernel, assembled(kernel, tmp_path, f"mov $1, %eax; {instruction}; jmp elsewhere")
        )


def test_the_guard_of_a_table_keeps_the_flags_and_finds_its_operand(kernel, tmp_path):
    body = "cmp %eax, %ebx; lidt 6(%rsp); jmp elsewhere"
    after, _ = rewritten(kernel, assembled(kernel, tmp_path, body))
    stub = [line for line in Listing(after.image).lines if "moved" in line.at.base]
    assert [line.mnemonic for line in stub[:6]] == ["push", "lea", "pushfq", "call", "popfq", "pop"]
    assert stub[1].operands == "rdi, [rsp + 0xe]"
    assert_orc_follows_the_stack(kernel, after)
