"""The control-flow graph has every edge, and the analyses on it follow them."""

import pytest
from iced_x86 import Register, RflagsBits

from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.kallsyms.elf import parse_elf
from kofferdam.lifter import x86
from kofferdam.lifter.closed.linked import ModuleLinker
from kofferdam.lifter.code import decode_module
from kofferdam.lifter.flow import stores
from kofferdam.lifter.flow.dataflow import function_nodes
from kofferdam.lifter.flow.liveness import Liveness
from kofferdam.lifter.flow.module_graph import module_graph
from kofferdam.lifter.module import Module, Place
from kofferdam.lifter.modules.escapes import Follower
from kofferdam.lifter.modules.imports import Providers
from kofferdam.lifter.modules.readers import only_reads
from kofferdam.lifter.modules.returns import Results, Shows
from kofferdam.support import host

SKELETON = """
    .section .modinfo, "a"; .asciz "name=small"
    .macro function name
    .type \\name, @function
\\name: call __fentry__
    .endm
    .macro label from, to
    .pushsection __jump_table, "aw"; .long \\from - ., \\to - .; .quad 0; .popsection
    .endm
    .macro fixup from, to
    .pushsection __ex_table, "a"; .long \\from - ., \\to - ., 0; .popsection
    .endm
    .macro alternative old, new
7:  \\old
8:  .pushsection .altinstr_replacement, "ax"
77: \\new
88: .popsection
    .pushsection .altinstructions, "a"; .long 7b - ., 77b - .
    .zero {padding}; .byte 8b - 7b, 88b - 77b; .popsection
    .endm
    .text; function f
    {body}
    .size f, . - f
    function traced; ret; .size traced, . - traced
    .type untraced, @function; untraced: ret; .size untraced, . - untraced
"""
TABLE = '.pushsection .rodata, "a"; table: .quad 1f, 2f; .popsection; jmp *table(,%rdx,8)'
# In each, only an edge that the instructions do not show leads to the code at {}.
HIDDEN = {
    "jump label": "1: nop; ret; 2: {}; ret; label 1b, 2b",
    "jump label that is a jump": "1: jmp 2f; {}; 2: ret; label 1b, 2b",
    "fix-up": "1: mov (%rdx), %edx; ret; 2: {}; ret; fixup 1b, 2b",
    "alternative": 'alternative ".nops 16", "{}"; ret',
    "after a replacement": 'alternative "ret", "nop"; {}; ret',
    "after an empty replacement": 'alternative "ret", ""; {}; ret',
    "after a jump to a replacement's end": 'alternative "ret; int3", "jmp 88f"; {}; ret',
    "jump table": TABLE + "; 1: ret; 2: {}; ret",
    "warning": "ud2; {}; ret",
}
hidden = pytest.mark.parametrize("body", HIDDEN.values(), ids=list(HIDDEN))


@pytest.fixture(scope="module")
def providers(newest):
    return Providers(load_kernel(newest.vmlinuz), ())


@pytest.fixture
def assemble(providers, tmp_path):
    """Gives a module's graph, and the place of its function f."""

    def build(body):
        padding = providers.kernel.field("alt_instr", "instrlen").offset - 8
        (tmp_path / "small.s").write_text(SKELETON.format(body=body, padding=padding))
        host.run("as", "small.s", "-o", "small.ko", cwd=tmp_path)
        image = (tmp_path / "small.ko").read_bytes()
        graph = module_graph(providers.kernel, decode_module(Module(image, parse_elf(image))))
        return graph, graph.code.functions[0].place

    return build


@hidden
def test_both_forms_of_a_module_have_the_edge(assemble, providers, body):
    graph, start = assemble(body.format("hlt"))
    linker = ModuleLinker(providers.kernel, graph.code.module)
    linked = linker.link(providers.core.graph).code.graph
    nodes = function_nodes(graph, start)
    assert "hlt" in {str(node.op) for node in nodes.values()}
    assert set(function_nodes(linked, linker.address(start))) == set(map(linker.address, nodes))


def test_a_call_that_ends_a_function_does_not_lead_into_the_next(assemble):
    assert len(function_nodes(*assemble("call panic"))) == 2


@hidden
def test_an_object_escapes_behind_the_edge(assemble, body):
    def escapes(code):
        graph, start = assemble(f"call kmalloc; mov %rax, %rdi; {body.format(code)}")
        written = {"keep": frozenset({Register.RDI})}
        follower = Follower(graph, (), lambda name: written.get(name, frozenset()))
        return follower.result_escapes(start.plus(5))

    assert (escapes("call keep"), escapes("call look")) == (True, False)


@hidden
def test_an_errno_shows_behind_the_edge(assemble, providers, body):
    graph, start = assemble(f"xor %eax, %eax; {body.format('mov $-22, %eax')}")
    results = Results(providers)
    assert Shows.ERRNO in results.outline(results.spot(graph.code.module, start)).shows


@pytest.mark.parametrize(
    ("test", "is_returned"),
    [
        ("cmp $-4096, %rax; ja 1f", False),
        ("cmp $-4096, %rax; jbe 2f; jmp 1f", False),
        ("mov %rax, %rdx; cmp $-4096, %rdx; ja 1f", False),
        ("cmp $-4096, %rax; jbe 1f", True),
        ("cmp $-4096, %rax; ja 2f; jmp 1f", True),
    ],
)
def test_an_error_pointer_that_becomes_null_is_not_returned(assemble, providers, test, is_returned):
    body = f"movslq %edi, %rax; {test}; 2: ret; 1: xor %eax, %eax; ret"
    graph, start = assemble(body)
    results = Results(providers)
    assert results.can_return_error_pointer(results.spot(graph.code.module, start)) == is_returned


@hidden
def test_a_store_behind_the_edge_is_no_read(assemble, body):
    assert not only_reads(*assemble(body.format("incl (%rdi)")))


@pytest.mark.parametrize(
    ("body", "reads"),
    [
        (HIDDEN["jump label"].format("inc %eax"), True),
        ("sub $8, %rsp; mov %rax, (%rsp); call traced; add $8, %rsp; jmp untraced", True),
        ("sub $8, %rsp; mov %rax, 8(%rsp); add $8, %rsp; ret", False),
        ("je 1f; push %rax; 1: pop %rax; ret", False),
        ("push %rax; jmp untraced", False),
    ],
)
def test_a_reader_keeps_to_its_frame(assemble, body, reads):
    assert only_reads(*assemble(body)) == reads


def test_vmlinux_has_its_side_edges(providers):
    graph, kernel = providers.core.graph, providers.kernel
    sources = [*graph.side.labels, *graph.side.fixups, *graph.replacements]
    assert min(map(len, graph.side)) > 100
    nodes = [graph.node(at) for at in sources[::10]]
    assert all(graph.node(to) for node in nodes for to in node.successors + node.detours)
    # Only a fix-up leads to the -EFAULT of this function.
    results = Results(providers)
    assert results.can_return_errno(results.exported("__get_user_nocheck_8"))
    live = Liveness(graph, kernel.address("kfree"))
    registers = live.before(kernel.address("kfree")).registers
    assert Register.RDI in registers
    assert Register.R11 not in registers


def live_at_start(assemble, providers, body):
    graph, start = assemble(body)
    return Liveness(graph, start).before(start.plus(5))


@hidden
def test_a_register_is_live_behind_the_edge(assemble, providers, body):
    live = live_at_start(assemble, providers, body.format("adc %r11, %rax"))
    assert Register.R11 in live.registers
    assert live.flags & RflagsBits.CF


@pytest.mark.parametrize(
    ("body", "register", "is_live"),
    [
        ("ret", "RAX", True),
        ("ret", "RBX", True),
        ("jmp __x86_return_thunk", "RCX", False),
        ("call kfree; ret", "R9", True),
        ("call kfree; ret", "R11", False),
        ("call traced; ret", "R11", False),
        ("call memcpy; mov %r10, %rax; ret", "R10", True),
        ("call untraced; ret", "R11", True),
        ("call __get_user_8; mov %r11, %rax; ret", "R11", True),
        ("call someones_function; ret", "R10", True),
        ("call __x86_indirect_thunk_rax; ret", "R11", False),
        ("call __x86_indirect_thunk_r11; ret", "R11", True),
        ("call *%r11; ret", "R11", True),
        ("cli; ret", "R11", False),
        ("jmp kfree", "R11", False),
        ("jmp kfree", "R12", True),
        ("jne kfree; mov %r11, %rax; ret", "R11", True),
        ("jmp untraced", "R11", True),
        ("jmp *%rax", "R11", True),
        ("vmcall; ret", "R11", True),
        ("in %dx, %eax; ret", "R11", True),
        ("call __stack_chk_fail", "R11", False),
        ("tzcnt %rdi, %rax; ret", "RAX", True),
        ("1: mov (%rdi), %ecx; 2: ret; fixup 1b, 2b", "RCX", True),
        ('alternative "xor %eax, %eax", ""; ret', "RAX", True),
        ('alternative "xor %eax, %eax", "mov %edi, %eax"; ret', "RAX", False),
        (f"{TABLE}; 1: ret; 2: ret", "R11", False),
    ],
)
def test_liveness_where_control_leaves(assemble, providers, body, register, is_live):
    live = live_at_start(assemble, providers, body)
    assert (getattr(Register, register) in live.registers) == is_live


def test_all_is_live_where_a_function_with_no_ftrace_site_returns(assemble, providers):
    graph, _ = assemble("ret")
    start = graph.code.functions[-1].place
    live = Liveness(graph, start).before(start)
    assert live.registers == set(x86.GENERAL_REGISTERS)


def test_a_store_names_a_variable_only_with_no_register(assemble):
    body = "incl v(%rip); incl v + 4; incl v(%rdi); incl %gs:v(%rip); push v(%rip); bts %eax, v"
    graph, _ = assemble(f"{body}; ret; .data; v: .quad 0; .text")
    named = [stores.classify(i.op).variable(i) for i in graph.code.instructions[1:7]]
    variable = Place(graph.code.module.elf.index(".data"), 0)
    assert named == [variable, variable.plus(4), None, None, None, None]
