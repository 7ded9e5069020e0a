"""The lifter against binutils on real modules, and against small modules that it must refuse."""

import gzip
import re
import subprocess
from collections import Counter

import pytest
import zstandard

from kofferdam.lifter import orc
from kofferdam.lifter.code import Cause, Refusal
from kofferdam.lifter.module import parse_module
from kofferdam.lifter.modules import stack
from kofferdam.lifter.modules.crossings import Route, Way, lift_module, module_btf
from kofferdam.lifter.modules.imports import Providers
from kofferdam.lifter.modules.named_stores import NamedStore
from kofferdam.rewriter.rewrite import rewrite_module
from kofferdam.sgt.build import build_sgt
from kofferdam.support import host
from tests.harness.bundles import ISOLATED
from tests.harness.repository import doc_page

IN_PLACE = {"__fentry__", "__x86_return_thunk", "BUG_func"}


@pytest.fixture(scope="session")
def providers(kernel, tree):
    return Providers(kernel, (s.module for s in tree.closure([*ISOLATED, "tcp_bbr"]).values()))


@pytest.fixture(scope="session")
def lift(kernel, tree, providers):
    return lambda name: lift_module(kernel, tree.load(name).module, providers.stack_slots)


@pytest.mark.parametrize("name", ISOLATED)
def test_exits_agree_with_objdump(lift, name, tmp_path):
    lifted = lift(name)
    (tmp_path / "module.ko").write_bytes(lifted.module.image)
    listing = host.run("objdump", "-dr", "--no-show-raw-insn", tmp_path / "module.ko")
    targets = re.findall(
        r"\t(?:cs )?(?:call|j\w+) +[0-9a-f]+ .*\n\s+\w+: R_\w+\t(\w+)-0x4", listing
    )
    expected = Counter(t for t in targets if t in lifted.module.imports and t not in IN_PLACE)
    found = Counter(e.target.name for e in lifted.exits if e.route is not Route.PARAVIRT)
    assert found == expected
    assert sum(e.route is Route.PARAVIRT for e in lifted.exits) == listing.count("\tcall   *")


def test_every_kind_of_crossing_is_found(lift):
    lifted = [lift(name) for name in ("fat", "nf_tables", "virtio_net", "cpuid")]
    exits = [exit_ for module in lifted for exit_ in module.exits]
    assert {exit_.route for exit_ in exits} == set(Route)
    assert {exit_.is_tail for exit_ in exits} == {False, True}
    ways = {entry.function.name: entry.ways for entry in lifted[0].entries}
    assert ways["fat_write_end"] == {Way.CALLBACK}
    assert Way.EXPORT in ways["fat_fill_super"]
    assert Way.INIT in ways["init_fat_fs"] - ways["exit_fat_fs"]
    assert Way.EXIT in ways["exit_fat_fs"] - ways["init_fat_fs"]
    assert any(Way.KFUNC in entry.ways for entry in lift("tcp_bbr").entries)


def test_stack_arguments_agree_with_btf(kernel, lift):
    fat = lift("fat")
    slots = {entry.function.name: entry.slots for entry in fat.entries}
    assert (slots["fat_write_end"], slots["fat_getattr"]) == (1, 0)
    assert slots["__fat_fs_error"] == stack.VARIADIC
    btf = module_btf(kernel, fat.module)
    for name, count in slots.items():
        declared = stack.prototype_slots(btf.prototypes(name))
        assert declared is None or count <= declared
    assert {e.slots for e in fat.exits if e.name == "cont_write_begin"} == {2}


def test_compressed_and_signed_modules_read_alike(tree):
    signed = tree.load("vfat").module
    assert signed.is_signed
    xz = subprocess.run(
        ["xz", "--check=crc32"], input=signed.image, capture_output=True, check=True
    )
    for packed in (xz.stdout, gzip.compress(signed.image), zstandard.compress(signed.image)):
        assert parse_module(packed) == signed


SKELETON = """
    .section .gnu.linkonce.this_module, "aw"; .zero 1024
    .section .modinfo, "a"; .asciz "name=small"
    .macro depth bytes
9:  .pushsection .orc_unwind_ip, "a"; .long 9b - .; .popsection
    .pushsection .orc_unwind, "a"; .short \\bytes, 0, {flags}; .popsection
    .endm
    .data; .quad f
    .text; .type f, @function
f:  {body}
    ret
    .size f, . - f
    {after}
"""


@pytest.fixture
def lift_text(kernel, providers, tmp_path):
    def lift(body, after=""):
        flags = orc.orc_format(kernel).call_flags
        (tmp_path / "small.s").write_text(SKELETON.format(flags=flags, body=body, after=after))
        host.run("as", "small.s", "-o", "small.ko", cwd=tmp_path)
        module = parse_module((tmp_path / "small.ko").read_bytes())
        return lift_module(kernel, module, providers.stack_slots)

    return lift


# What the linker leaves of a weak function that another has overridden.
OVERRIDDEN = '1: call __fentry__; ret; .section __mcount_loc, "a"; .quad 1b'

REFUSED = [
    (Cause.UNDECODABLE, ".byte 0x06", ""),
    (Cause.UNOWNED, "nop", "xor %eax, %eax"),
    (Cause.UNOWNED, "call 1f", OVERRIDDEN),
    (Cause.UNOWNED, "nop", f"label: {OVERRIDDEN}"),
    (Cause.UNOWNED, "nop", f"{OVERRIDDEN}; .data; .quad 1b + 5"),
    (Cause.UNOWNED, "nop", f"{OVERRIDDEN}; .text; jmp kfree"),
    (Cause.UNOWNED, "nop", f'{OVERRIDDEN}; .section __ex_table, "a"; .long f - ., 1b - ., 0'),
    (Cause.MISALIGNED, "jmp 1f + 1; 1: mov $1, %eax", ""),
    (Cause.MISALIGNED, "depth 8; call kfree + 5", ""),
    (Cause.MISALIGNED, "1: mov $1, %eax", '.section .smp_locks, "a"; .long 1b + 1 - .'),
    (Cause.RELOCATION, ".byte 0x90; .long kfree", ""),
    (Cause.RAW_INDIRECT, "call *%rax", ""),
    (Cause.RAW_INDIRECT, "jmp *8(%rdi)", ""),
    (Cause.COMPUTED_JUMP, "push %rbx; depth 16; jmp __x86_indirect_thunk_rax", ""),
    (Cause.CODE_ADDRESS, "mov f(%rip), %eax", ""),
    (Cause.CODE_ADDRESS, "add $f, %rax", ""),
    (Cause.CODE_ADDRESS, "nop", ".data; .quad f + 1"),
    (Cause.CODE_ADDRESS, "nop", '.section .unknown_sites, "a"; .long f - .'),
    (Cause.NO_ORC, "call _printk", ""),
    (Cause.NO_ORC, "insw", ""),
    (Cause.RESERVED, "call kofferdam_switch", ""),
    (Cause.KCFI, "__cfi_f:", ""),
    (Cause.LIVEPATCH, "nop", '.section .modinfo; .asciz "livepatch=Y"'),
]


@pytest.mark.parametrize(("cause", "body", "after"), REFUSED)
def test_what_cannot_be_accounted_for_is_refused(lift_text, cause, body, after):
    with pytest.raises(Refusal, match=cause.value):
        lift_text(body, after)


def test_an_overridden_weak_function_is_left_alone(lift_text):
    lifted = lift_text("nop", OVERRIDDEN)
    assert ([entry.function.name for entry in lifted.entries], lifted.exits) == (["f"], ())


def test_an_ins_that_the_monitor_can_find_is_taken(lift_text):
    assert lift_text("depth 8; insw").module.name == "small"


def test_a_sequence_that_cannot_be_removed_is_refused(kernel, providers, lift_text):
    (gates,) = build_sgt(providers, [lift_text("depth 8; lmsw %ax")], {}).modules
    with pytest.raises(Refusal, match=f"{Cause.SEQUENCE.value}.*lmsw"):
        rewrite_module(kernel, gates)


def test_every_refusal_is_tested_and_documented():
    assert {cause for cause, _, _ in REFUSED} | {Cause.SEQUENCE, Cause.DISPUTED} == set(Cause)
    manual = doc_page("refusals.md").read_text()
    assert [cause for cause in Cause if f"`{cause.value}`" not in manual] == []


@pytest.mark.parametrize(
    ("body", "incoming", "outgoing"),
    [
        ("depth 8; call _printk", 0, 0),
        ("depth 8; mov 24(%rsp), %rax; call kfree", 3, 0),
        ("depth 8; push %rax; depth 16; push %rdx; depth 24; call _printk", 0, 2),
        ("depth 8; push %rbx; depth 16; call __x86_indirect_thunk_rax", 0, 0),
        ("depth 8; sub $16, %rsp; depth 24; mov %rax, (%rsp); call __x86_indirect_thunk_rax", 0, 1),
        ("depth 8; sub $32, %rsp; depth 40; mov %rsp, %rdi; call __x86_indirect_thunk_rax", 0, 4),
        ("depth 8; jmp cont_write_begin", 2, 2),
        ("depth 8; jmp __x86_indirect_thunk_rax", stack.OPEN_ENDED, stack.OPEN_ENDED),
        ("depth 8; mov 160(%rsp), %rax; jmp __x86_indirect_thunk_rax", 20, 20),
        ("depth 8; lea 8(%rsp), %rdi; call kfree", stack.VARIADIC, 0),
        ("depth 8; mov 8(%rsp,%rdi,8), %rdi; call kfree", stack.VARIADIC, 0),
    ],
)
def test_stack_arguments_without_prototypes(lift_text, body, incoming, outgoing):
    lifted = lift_text(body)
    assert [entry.slots for entry in lifted.entries] == [incoming]
    assert [exit_.slots for exit_ in lifted.exits] == [outgoing]


def test_only_stores_by_name_count(lift_text):
    lifted = lift_text(
        "movl $1, a + 4(%rip); mov b(%rip), %eax; mov $c, %rdi; movb $0, 2(%rdi);"
        "mov %rax, d(,%rcx,8); mov $e, %rsi; mov %rax, %rsi; movb $0, (%rsi); incl %gs:g(%rip)"
    )
    assert lifted.stores == (NamedStore("a", 4, 4), NamedStore("c", 2, 1), NamedStore("d", 0, None))
