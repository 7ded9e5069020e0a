"""A copy does what its original does, and the verifier notices each way of getting one wrong."""

import random
import re
from types import SimpleNamespace

import pytest

from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.kallsyms import elf
from kofferdam.lifter import tables
from kofferdam.lifter.code import decode_bare
from kofferdam.lifter.module import Import, Place
from kofferdam.lifter.modules.crossings import lift_module
from kofferdam.lifter.modules.imports import Providers
from kofferdam.pipeline.copies import copy_claim_for
from kofferdam.rewriter import abi
from kofferdam.rewriter.copier import probes
from kofferdam.rewriter.copier.checks import CHECK_STORE, Checks
from kofferdam.rewriter.copier.functions import Edits, copy_functions
from kofferdam.rewriter.copier.link import Part
from kofferdam.rewriter.copier.module import build_copy_module, name_of_copy
from kofferdam.rewriter.copier.source import Source
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.rewriter.rewrite import rewrite_module
from kofferdam.rewriter.verify.copy_module import find_copy_problems
from kofferdam.sgt.build import build_sgt
from tests.harness.assembling import assembled
from tests.harness.emulation import assert_same_behaviour

SEEDS = range(24)
TEXT, MONITOR = 0x400000, 0x480000
ADDRESSES = {
    Import("elsewhere"): 0x900000,
    Import("variable"): 0xA00000,
    probes.PER_CPU_BASE: 0xA00100,
    probes.FILTER: 0x40000000,
    CHECK_STORE: MONITOR,
}
# The checks borrow r11, so it comes up most often.
REGISTERS = ("rax", "rcx", "rdx", "rbx", "rsi", "rdi", "r8", "r12", "r11", "r11", "r11")


class Generator(random.Random):
    def register(self):
        return "%" + self.choice(REGISTERS)

    def memory(self):
        offset, base = self.choice((0, 8, -8, 0x80, 0xFFC, 0x12340)), self.register()
        indexed = f"{offset}({base},{self.register()},{self.choice((1, 4, 8))})"
        return self.choice((*[f"{offset}({base})"] * 3, indexed, "variable(%rip)", "8(%rsp)"))

    def statement(self, label):
        one, other, memory = self.register(), self.register(), self.memory()
        condition = self.choice(("e", "ne", "b", "le", "s", "o"))
        return self.choice(
            (
                f"mov {one}, {memory}",
                f"mov {one}, 8({other}); movl $1, 24({other}); movb $2, ({other})",
                f"{self.choice(('add', 'adc', 'sbb', 'xor', 'xchg', 'xadd'))} {one}, {memory}",
                f"cmp {one}, {other}; mov {one}, {memory}; j{condition} {label}",
                f"cmp {one}, {other}; set{condition} {memory}",
                f"lock cmpxchg {one}, {memory}",
                f"lock incl {memory}",
                f"and $0xfff, {one}; lock bts {one}, ({other}); adc $0, {one}",
                f"movups %xmm1, {memory}",
                f"and $0x1f, %ecx; rep {self.choice(('stosb', 'stosq', 'movsb'))}",
                "movsq",
                f"mov {one}, %gs:8({other})",
                f"push {one}; mov {other}, ({one}); pop {other}",
                f"pushf; pop {one}",
                f"mov {memory}, {one}",
                f"{self.choice(('add', 'adc', 'mov', f'cmov{condition}'))} {one}, {other}",
                f"j{condition} {label}",
            )
        )

    def function(self):
        blocks = (
            "; ".join((*(self.statement(f".L{n}") for _ in range(5)), f".L{n}:")) for n in range(5)
        )
        # A tail call keeps neither r11 nor the flags, so they are put where they are compared.
        return "\n".join(
            (*blocks, "pushf; pop %r14; mov %r11, %r15; sub %r11, %r11; jmp elsewhere")
        )


def program(code, fields):
    """Link code at TEXT, beside a monitor that allows everything."""
    code = bytearray(code)
    for offset, kind, target, addend in fields:
        start = ADDRESSES[Import(target.name)] if isinstance(target, Import) else TEXT
        value = start + target[1] + addend - (TEXT + offset) * (kind in elf.PC_RELATIVE)
        code[offset : offset + 4] = value.to_bytes(4, "little", signed=True)
    return (TEXT, bytes(code)), (MONITOR, b"\xc3")


def original_program(module):
    file, index = module.elf, module.elf.index(".text")
    rows = file.relocations_of(index)
    fields = ((r.offset, r.type, Import(file.symbols[r.symbol].name), r.addend) for r in rows)
    return program(file.sections[index].data, fields)


@pytest.fixture(scope="module")
def sources(newest, tmp_path_factory):
    kernel, folder = load_kernel(newest.vmlinuz), tmp_path_factory.mktemp("generated")
    modules = (assembled(kernel, folder, Generator(seed).function()) for seed in SEEDS)
    return [Source(kernel, decode_bare(module)) for module in modules]


@pytest.mark.parametrize("checked", [False, True])
def test_a_copy_behaves_as_its_original(sources, checked, monkeypatch):
    # The filter holds random bytes. With one bit to test, both paths are as likely.
    monkeypatch.setattr(abi, "filter_mask", lambda _: 1)
    gates = SimpleNamespace(compartment=SimpleNamespace(key=0), exits=(), first_exit=0)
    for seed, source in zip(SEEDS, sources, strict=True):
        edits = Checks(source, gates) if checked else Edits()
        copy = copy_functions(source, source.functions, edits)
        assert any(use.field.target == probes.FILTER for use in copy.uses) == checked
        after = program(copy.code[Part.TEXT], (use.field for use in copy.uses))
        assert_same_behaviour(original_program(source.module), after, random.Random(seed))


def gates_of(kernel, tree, name):
    module = tree.load(name).module
    providers = Providers(kernel, (s.module for s in tree.closure([name]).values()))
    lifted = lift_module(kernel, module, providers.stack_slots)
    (gates,) = build_sgt(providers, [lifted], {}).modules
    return gates


def copy_of(kernel, gates, **how):
    return build_copy_module(kernel, gates, rewrite_module(kernel, gates), **how)


@pytest.fixture(scope="module")
def copied(kernel, tree):
    gates = gates_of(kernel, tree, "veth")
    return gates.lifted.module.image, copy_of(kernel, gates), copy_claim_for(kernel, gates)


def test_a_checked_copy_verifies(copied):
    assert find_copy_problems(*copied) == []


@pytest.mark.parametrize("name", ["veth", "nfnetlink", "cast_common"])
def test_a_plain_copy_verifies_as_plain(kernel, tree, name):
    gates = gates_of(kernel, tree, name)
    images = gates.lifted.module.image, copy_of(kernel, gates, checked=False)
    assert find_copy_problems(*images, copy_claim_for(kernel, gates, checked=False)) == []


def test_a_plain_copy_does_not_pass_for_a_checked_one(kernel, tree, copied):
    original, _, claim = copied
    plain = copy_of(kernel, gates_of(kernel, tree, "veth"), checked=False)
    assert any("unchecked" in each for each in find_copy_problems(original, plain, claim))


TEST = rb"\x41\xc1\xeb\x0c\x41\xf6\x83....."


def in_text(pattern, change):
    def damage(editor):
        text = editor.data(editor.index(abi.COPY_TEXT))
        match = re.search(pattern, bytes(text), re.DOTALL)
        text[match.start(1) : match.end(1)] = change(match[1])

    return damage


def moved_on(code):
    return bytes([(code[0] + 1) % 256])


def without_table(name):
    def damage(editor):
        index = editor.index(name)
        editor.relocate(Place(index, 0), elf.R_PC32, Place(editor.index(abi.COPY_TEXT), 1))

    return damage


def other_frames(editor):
    data = editor.data(editor.index(".orc_unwind"))
    data[::6] = bytes(byte ^ 0x40 for byte in data[::6])


DAMAGES = {
    "another mask": in_text(rb"\x41\xf6\x83....(.)", moved_on),
    "another shift": in_text(rb"\x41\xc1\xeb(\x0c)\x41\xf6", moved_on),
    "another address": in_text(
        rb"\x44\x8d[\x58-\x5b\x5d-\x5f]([\x01-\x7f])" + TEST, lambda _: b"\x80"
    ),
    "another register": in_text(rb"\x44\x8d(\x5b)." + TEST, lambda _: b"\x5d"),
    "a range that is tested only at its end": in_text(
        rb"\x44\x8d\x5f(\0)" + TEST + rb"\x0f\x85....\x48\x81", lambda _: b"\x10"
    ),
    "an inverted test": in_text(TEST + rb"\x0f(\x85)", lambda _: b"\x84"),
    "no jump": in_text(TEST + rb"(\x0f\x85....)", lambda _: b"\x66\x0f\x1f\x44\0\0"),
    "a slow path that starts late": in_text(
        TEST + rb"\x0f\x85(....)",
        lambda distance: (int.from_bytes(distance, "little") + 5).to_bytes(4, "little"),
    ),
    "a live register is borrowed": in_text(rb"\x44\x8d(\x5b)." + TEST, lambda _: b"\x63"),
    "another instruction": in_text(rb"\x48(\x89)\xdf", lambda _: b"\x8b"),
    "another return site": without_table(tables.RETURN_SITES),
    "another bug entry": without_table(tables.BUGS),
    "other frames": other_frames,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_copy_fails(copied, damage):
    original, image, claim = copied
    editor = ObjectEditor(elf.parse_elf(image))
    DAMAGES[damage](editor)
    assert find_copy_problems(original, editor.write(), claim)


def test_long_names_that_start_alike_have_different_copies():
    names = {name_of_copy("n" * 50 + end) for end in "ab"}
    assert (len(names), {len(name) for name in names}) == (2, {55})
