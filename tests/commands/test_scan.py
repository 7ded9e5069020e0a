"""`kofferdam scan`, against planted sequences and against Capstone at every offset."""

import random

import capstone
import pytest

from kofferdam.lifter.module import parse_module
from kofferdam.lifter.sequences import sensitive
from kofferdam.lifter.sequences.survey import survey_kernel, survey_module
from kofferdam.support import host
from tests.harness.cli import assert_refused, document, kofferdam

SKELETON = """
    .section .gnu.linkonce.this_module, "aw"; .zero 64
    .section .modinfo, "a"; .asciz "name=planted"
    .macro alternative old, new, feature_size=4
1:  \\old
2:  .pushsection .altinstr_replacement, "ax"
3:  \\new
4:  .section .altinstructions, "a"; .long 1b - ., 3b - .
    .zero \\feature_size; .byte 2b - 1b, 4b - 3b
    .popsection
    .endm
    .text; .byte 0xb8
f:  {}
    ret
"""
BY_MNEMONIC = {"wrmsr", "lgdt", "lidt", "lmsw", "lldt", "ltr"}


@pytest.fixture
def plant(tmp_path):
    """The byte before the function would swallow its start, if decoding ignored the symbol."""

    def build(body):
        (tmp_path / "planted.s").write_text(SKELETON.format(body))
        host.run("as", "planted.s", "-o", "planted.ko", cwd=tmp_path)
        return survey_module(parse_module((tmp_path / "planted.ko").read_bytes()))

    return build


@pytest.mark.parametrize(
    ("body", "kind", "field"),
    [
        ("wrmsr", "wrmsr", None),
        (".byte 0x3e; wrmsr", "wrmsr", None),
        (".byte 0x0f, 0x01, 0xc6", "wrmsrns", None),
        (".byte 0xc4, 0xe7, 0x7a, 0xf6, 0xc0; .long 0x6e1", "wrmsrns", None),
        ("mov %r8, %cr4", "mov_to_cr", None),
        ("lgdt (%rdi)", "lgdt", None),
        ("lidt 8(%rsp)", "lidt", None),
        ("lmsw %ax", "lmsw", None),
        ("lldt %di", "lldt", None),
        ("ltr %ax", "ltr", None),
        ("palignr $1, (%rax), %xmm6", "wrmsr", "opcode"),
        ("orb $0x30, (%rdi)", "wrmsr", "modrm"),
        ("mov 0x30(%rdi,%rcx,1), %rax", "wrmsr", "sib"),
        ("mov 0x220f(%rdi), %eax", "mov_to_cr", "displacement"),
        (".byte 0xe9; .long 0x300f", "wrmsr", "displacement"),
        ("mov $0x300f, %r13d", "wrmsr", "immediate"),
        ("mov $0x18000f, %eax", "ltr", "immediate"),
        ("mov $0x0f, %al; xor %al, %al", "wrmsr", "across"),
    ],
)
def test_each_kind_and_field(plant, body, kind, field):
    (found,) = plant(body).findings
    assert (found.kind, found.intended, found.function) == (kind, field is None, "f")
    assert found.field.value == (field or "opcode")


def test_neighbours_are_counted_and_not_listed(plant):
    survey = plant(
        "swapgs; wrgsbase %rax; mov %rax, %dr7; sidt (%rdi); mov $15, %eax; xgetbv; vmrun"
    )
    assert survey.findings == ()
    assert survey.neighbours == {
        **{(name, True): 1 for name in ("swapgs", "wrgsbase", "debug_register_move")},
        **{("descriptor_store", intended): 1 for intended in (True, False)},
    }


def test_bytes_that_the_loader_fills_are_not_judged(plant):
    assert plant("mov imported(%rdi,%rcx,1), %rax").neighbours == {}


@pytest.mark.parametrize("feature_size", [2, 4])
def test_sequences_that_an_alternative_makes(plant, feature_size):
    body = f'mov $0x0f, %al; alternative "xchg %ax, %ax", "xor %al, %al", {feature_size}'
    (found,) = plant(body).findings
    assert (found.function_offset, found.field.value, found.alternative) == (1, "across", True)

    findings = plant(f'alternative "xchg %ax, %ax", wrmsr, {feature_size}').findings
    assert [(f.section, f.intended, f.alternative) for f in findings] == [
        (".altinstr_replacement", True, False),
        (".text", True, True),
    ]


def test_nothing_that_capstone_sees_at_any_offset_is_missed():
    choose = random.Random(1).choice
    alphabet = [0x0F] * 40 + [0x00, 0x01] * 20 + [0x22, 0x30] * 4 + list(range(256))
    code = bytes(choose(alphabet) for _ in range(100_000))
    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    expected = {
        (at, name if name in BY_MNEMONIC else "mov_to_cr")
        for at in range(len(code) - 15)
        if code[at] == 0x0F
        for _, _, name, operands in decoder.disasm_lite(code[at : at + 15], 0, 1)
        if name in BY_MNEMONIC or (name == "mov" and operands.startswith("cr"))
    }
    found = {(m.offset, m.kind.name) for m in sensitive.find(code) if m.offset < len(code) - 15}
    assert {name for _, name in expected} == {*BY_MNEMONIC, "mov_to_cr"}
    assert {item for item in found if item[1] in BY_MNEMONIC} <= expected <= found


def test_a_kernel(kernel):
    findings = survey_kernel(kernel).findings
    text = kernel.vmlinux.data(".text")
    listed = {
        f.offset
        for f in findings
        if (f.section, f.kind, f.alternative) == (".text", "wrmsr", False)
    }
    assert len(listed) == text.count(b"\x0f\x30")
    meant = {(f.function, f.kind) for f in findings if f.intended}
    assert {("native_write_cr4", "mov_to_cr"), ("native_write_msr", "wrmsr")} <= meant
    assert any(not f.intended for f in findings)
    assert any(f.alternative for f in findings)


def test_the_command_on_a_folder_with_a_damaged_file(newest, tmp_path):
    folder = newest.modules / "kernel/arch/x86/kvm"
    report = document(kofferdam("scan", folder, "--json").stdout, "scan")
    occurrences = [found for file in report["files"] for found in file["occurrences"]]
    assert len(report["files"]) == len(list(folder.iterdir()))
    assert any(found["intended"] and found["kind"] == "mov_to_cr" for found in occurrences)

    (tmp_path / "cut.ko").write_bytes(newest.fixture("bystander").read_bytes()[:500])
    result = kofferdam("scan", folder, tmp_path)
    assert (result.returncode, "cut.ko: truncated" in result.stderr) == (2, True)
    assert f"{sum(found['intended'] for found in occurrences)} intended" in result.stdout
    assert_refused(kofferdam("scan", tmp_path / "absent"), 2, "No such file")
    assert_refused(kofferdam("scan", newest.root / "usr/share"), 2, "holds no module")
