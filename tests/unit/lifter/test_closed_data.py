"""The escape analysis closes only what no other module can get a pointer to."""

import pytest

from kofferdam.lifter.closed.analysis import EscapeAnalysis
from kofferdam.lifter.module import Place, parse_module
from kofferdam.support import host

SKELETON = """
    .section .gnu.linkonce.this_module, "aw"; .zero 1024
    .section .modinfo, "a"; .asciz "name=small"
    .macro variable name
    .type \\name, @object; .size \\name, 32
\\name: .zero 32
    .endm
    .macro function name
    .type \\name, @function
\\name: call __fentry__
    .endm
    .data; variable before; variable subject; variable holder
    .text; function f
    {body}
    xor %eax, %eax
    ret
    {after}
"""
KEEPS = "function g; mov %rdi, (%rsi); ret"
READS = "function g; mov (%rdi), %eax; ret"
RETURNS = "function g; lea 8(%rdi), %rax; ret"
JUMP_LABEL = '.section __jump_table, "aw"; .long 1b - ., 2f - .; .quad 0; .text'
FIX_UP = '.section __ex_table, "a"; .long 1b - ., 2f - ., 0; .text'
LEAK = "2: mov %rbx, (%rdx); ret"

# The code, what follows it, and whether `subject` is closed.
VARIABLES = {
    "by name": ("incl subject(%rip); mov %rax, subject(,%rdi,8)", "", True),
    "through a register": ("mov $subject, %rbx; mov %rdi, 8(%rbx); cmp %rbx, %rsi", "", True),
    "to a reader": ("mov $subject, %rdi; call g", READS, True),
    "to memset": ("mov $subject, %rdi; call memset", "", True),
    "to a leaf of vmlinux": ("mov $subject, %rdi; call memchr_inv; xor %edx, %edx", "", True),
    "kept by name": ("mov $subject, %rbx; mov %rbx, holder(%rip)", "", True),
    "overwritten": ("mov $subject, %rbx; mov $1, %ebx; mov %rbx, (%rdi)", "", True),
    "stored": ("mov $subject, %rbx; mov %rbx, (%rdi)", "", False),
    "stored at once": ("movq $subject, (%rdi)", "", False),
    "relative to rip": ("lea subject(%rip), %rbx; push %rbx", "", False),
    "computed with": ("mov $subject, %rbx; lea 8(%rbx,%rsi), %rcx; xchg %rcx, (%rdi)", "", False),
    "partly overwritten": ("mov $subject, %rbx; mov $1, %bl; mov %rbx, (%rdi)", "", False),
    "chosen": ("mov $subject, %rbx; cmove %rsi, %rbx; mov %rbx, (%rdi)", "", False),
    "returned": ("mov $subject, %rax; ret", "", False),
    "kept by a callee": ("mov $subject, %rdi; call g", KEEPS, False),
    "kept by a tail call": ("mov $subject, %rdi; jmp g", KEEPS, False),
    "returned by a callee": ("mov $subject, %rdi; call g; mov %rax, (%rbx)", RETURNS, False),
    "returned by memset": ("mov $subject, %rdi; call memset; mov %rax, (%rbx)", "", False),
    "across a call": ("mov $subject, %rbx; call g; mov %rbx, (%rax)", READS, False),
    "in a scatterlist": ("mov $subject, %rsi; call sg_init_one", "", False),
    "to another module": ("mov $subject, %rdi; call someones_function", "", False),
    "through a pointer": ("mov $subject, %rsi; call __x86_indirect_thunk_rax", "", False),
    "at a jump label": ("mov $subject, %rbx; 1: nop", f"{JUMP_LABEL}; {LEAK}", False),
    "past a jump label": (
        "mov $subject, %rbx; 1: jmp 2f; mov %rbx, (%rdx)",
        f"{JUMP_LABEL}; 2: ret",
        False,
    ),
    "past a test of the CPU": (
        "mov $subject, %rbx; jmp 1f; 2: mov %rbx, (%rdx)",
        '.section .altinstr_aux, "ax"; 1: jmp 2b',
        False,
    ),
    "returned in a pair": ("mov $subject, %rdx", "", False),
    "in a fix-up": ("mov $subject, %rbx; 1: mov (%rdi), %eax", f"{FIX_UP}; {LEAK}", False),
    "in data": ("nop", '.section .rodata, "a"; .byte 0; .quad subject + 8', False),
    "loaded again": (
        "mov $subject, %rbx; mov %rbx, holder(%rip)",
        "function g; mov holder(%rip), %rax; ret",
        False,
    ),
    "kept where a pointer leads": (
        "mov $subject, %rbx; mov %rbx, holder(%rip); mov $holder, %rdi; call g",
        READS,
        False,
    ),
    "by a folded index": ("lea subject - 8(,%rdi,8), %rbx; mov %rbx, (%rsi)", "", False),
    "by a larger fold": ("lea subject - 96(,%rdi,8), %rbx; mov %rbx, (%rsi)", "", False),
    "by a fold onto another": ("lea subject - 32(,%rdi,8), %rbx; mov %rbx, (%rsi)", "", False),
    "by a fold of many elements": ("add $subject - 2000, %rdi; mov %rdi, (%rsi)", "", False),
    "by a fold past its end": ("lea subject + 96(,%rdi,8), %rbx; mov %rbx, (%rsi)", "", False),
    "near a sum that stays": ("lea subject - 32(,%rdi,8), %rbx; mov %rsi, (%rbx)", "", True),
    "near an address that is pushed": ("push $before", "", True),
    "by its end alone": ("mov $subject + 32, %rdi; call g", KEEPS, False),
    "by its end in data": ("nop", ".data; .quad subject + 32", False),
    "from an element before": ("mov $subject - 8, %rbx; add $8, %rbx; mov %rbx, (%rsi)", "", False),
    "from an end that is open": (
        "mov $subject + 32, %rbx; sub $8, %rbx; mov %rbx, (%rsi)",
        ".data; .quad holder",
        False,
    ),
    "in halves": (
        "mov $subject, %rbx; mov %ebx, (%rdi); shr $32, %rbx; mov %ebx, 4(%rdi)",
        "",
        False,
    ),
    "in a narrow copy": ("mov $subject, %rbx; mov %ebx, %ecx; mov %rcx, (%rdi)", "", False),
    "as its page": ("mov $subject, %rdi; call vmalloc_to_page; xor %edx, %edx", "", False),
    "from its end": ("mov $subject + 32, %rbx; sub $8, %rbx; mov %rbx, (%rsi)", "", False),
}
# What follows the allocating call, what follows that, and whether the object stays.
OBJECTS = {
    "freed": ("movq $1, (%rax); mov %rax, %rdi; call kfree", "", True),
    "kept by name": (
        "mov %rax, holder(%rip)",
        "function g; mov holder(%rip), %rdi; jmp kfree",
        True,
    ),
    "linked": ("mov %rax, 8(%rbx)", "", False),
    "spilled": ("mov %rax, 8(%rsp)", "", False),
    "as a page": ("shr $12, %rax; shl $6, %rax; mov %rax, (%rbx)", "", False),
    "loaded by a folded index": (
        "mov %rax, holder(%rip)",
        "function g; mov holder - 8(,%rdi,8), %rax; ret",
        False,
    ),
    "loaded by halves": (
        "mov %rax, holder(%rip)",
        "function g; mov holder(%rip), %eax; ret",
        False,
    ),
    "loaded as a vector": (
        "mov %rax, holder(%rip)",
        "function g; movups holder(%rip), %xmm0",
        False,
    ),
    "stored by an index": ("mov %rax, holder - 8(,%rbx,8)", "", False),
    "handed on later": ("mov %rax, holder(%rip)", "function g; push holder(%rip)", False),
}


@pytest.fixture(scope="module")
def analysis(kernel):
    return EscapeAnalysis(kernel)


@pytest.fixture
def assemble(tmp_path):
    def build(body, after):
        (tmp_path / "small.s").write_text(SKELETON.format(body=body, after=after))
        host.run("as", "small.s", "-o", "small.ko", cwd=tmp_path)
        return parse_module((tmp_path / "small.ko").read_bytes())

    return build


def place_of(module, name):
    return next(Place(s.section, s.value) for s in module.elf.symbols if s.name == name)


@pytest.mark.parametrize(("body", "after", "is_closed"), VARIABLES.values(), ids=list(VARIABLES))
def test_a_variable(analysis, assemble, body, after, is_closed):
    module = assemble(body, after)
    closed = analysis.of_module(module, ()).variables
    assert ((place_of(module, "subject"), 32) in closed) == is_closed


@pytest.mark.parametrize(("body", "after", "stays"), OBJECTS.values(), ids=list(OBJECTS))
def test_an_allocation(analysis, assemble, body, after, stays):
    module = assemble(f"site: call kmemdup_nul; {body}", after)
    site = place_of(module, "site")
    assert (site in analysis.of_module(module, [site]).calls) == stays


def test_a_pointer_into_another_section_opens_no_variable(analysis, assemble):
    others = '.section .other, "aw"; other: .quad other; .section .data..read_mostly, "aw"'
    closed = analysis.of_module(assemble("movq $other, (%rdi)", f"{others}; variable last"), ())
    assert len(closed.variables) == closed.total_count == 4


def test_a_large_element_makes_a_large_fold(analysis, assemble):
    array = ".bss; .type array, @object; .size array, 8192; array: .zero 8192"
    module = assemble("shl $12, %rdi; add $array - 64 * 4096, %rdi; mov %rdi, (%rsi)", array)
    closed = analysis.of_module(module, ()).variables
    assert (place_of(module, "array"), 8192) not in closed
    assert (place_of(module, "subject"), 32) in closed


def test_a_small_array_that_code_names_only_by_its_end(analysis, assemble):
    small = ".bss; .type small, @object; .size small, 4; small: .zero 4; variable next"
    module = assemble("mov $small + 4, %rbx; dec %rbx; mov %rbx, (%rsi)", small)
    assert (place_of(module, "small"), 4) not in analysis.of_module(module, ()).variables


def test_the_core(kernel, analysis):
    closed = analysis.of_kernel()
    starts = {span.start for span in closed.variables}
    sysctls = ("randomize_va_space", "vm_swappiness", "panic_on_oops", "poweroff_cmd")
    assert [name for name in sysctls if kernel.address(name) not in starts] == []
    handed_out = ("init_uts_ns", "init_ipc_ns", "root_task_group", "super_blocks", "noop_qdisc")
    assert [name for name in handed_out if kernel.address(name) in starts] == []
    exported = {export.address for name, export in kernel.exports.items() if "__" not in name}
    assert starts.isdisjoint(exported)
    assert closed.total_count / 2 < len(starts) < closed.total_count


def test_a_pointer_escapes_into_built_in_code_that_is_confined(kernel, analysis, assemble):
    module = assemble("mov $subject, %rdi; call memchr_inv; xor %edx, %edx", "")
    confining = EscapeAnalysis(kernel, frozenset({kernel.address("memchr_inv")}))
    closed = [each.of_module(module, ()).variables for each in (analysis, confining)]
    assert [(place_of(module, "subject"), 32) in each for each in closed] == [True, False]
