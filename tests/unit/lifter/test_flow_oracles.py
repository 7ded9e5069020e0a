"""Liveness and the classifier of stores, against Unicorn and Capstone."""

import random

import capstone
import pytest
import unicorn
from iced_x86 import (
    Code,
    Decoder,
    Instruction,
    OpAccess,
    OpCodeInfo,
    OpCodeOperandKind,
    OpKind,
    Register,
    RegisterExt,
    RflagsBits,
)
from unicorn import x86_const

from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.inputs.tree import ModuleTree
from kofferdam.lifter import x86
from kofferdam.lifter.code import decode_module
from kofferdam.lifter.flow.graph import SideEdges
from kofferdam.lifter.flow.linked_graph import LinkedGraph, Segment
from kofferdam.lifter.flow.liveness import Liveness
from kofferdam.lifter.flow.module_graph import module_graph
from kofferdam.lifter.flow.stores import Kind, classify
from kofferdam.lifter.modules.imports import Providers
from kofferdam.support import host

NAMES = ("rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", *(f"r{n}" for n in range(8, 16)))
UNICORN = {
    getattr(Register, n.upper()): getattr(x86_const, f"UC_X86_REG_{n.upper()}") for n in NAMES
}
EFLAGS = {
    RflagsBits.CF: 1,
    RflagsBits.PF: 1 << 2,
    RflagsBits.ZF: 1 << 6,
    RflagsBits.SF: 1 << 7,
    RflagsBits.OF: 1 << 11,
}
OPERAND_KINDS = {value: name for name, value in vars(OpCodeOperandKind).items() if name.isupper()}
DIRECTION = 1 << 10
CODE, DATA, SIZE = 0x100000, 0x1000, 0x80000


def assembled(folder, lines):
    (folder / "code.s").write_text("\n".join([*lines, ""]))
    host.run("as", "code.s", "-o", "code.o", cwd=folder)
    host.run("objcopy", "-O", "binary", "-j", ".text", "code.o", "code.bin", cwd=folder)
    return (folder / "code.bin").read_bytes()


class Emulator:
    def __init__(self, code):
        self.cpu, self.writes = unicorn.Uc(unicorn.UC_ARCH_X86, unicorn.UC_MODE_64), []
        self.cpu.mem_map(0, CODE + SIZE)
        self.cpu.mem_write(CODE, code)
        self.cpu.hook_add(unicorn.UC_HOOK_MEM_WRITE, self._note)

    def _note(self, cpu, access, address, size, value, data):
        self.writes.append((address, size, value))

    def run(self, start, end, registers, flags):
        for address, size, _ in self.writes:
            self.cpu.mem_write(address, bytes(size))
        self.writes.clear()
        for register, value in registers.items():
            self.cpu.reg_write(UNICORN[register], value)
        self.cpu.reg_write(x86_const.UC_X86_REG_EFLAGS, flags)
        self.cpu.emu_start(start, end)
        return {register: self.cpu.reg_read(number) for register, number in UNICORN.items()}


# %rbp, %rsi and %rdi stay pointers, and %rcx stays small where it counts repeats.
VALUES = [
    ("rax", "eax", "ax", "al"),
    ("rcx", "ecx", "cx", "cl"),
    ("rdx", "edx", "dx", "dl"),
    *((f"r{n}", f"r{n}d", f"r{n}w", f"r{n}b") for n in (8, 9, 10)),
]
ANY_WIDTH = (
    *(f"{name} %B, %A" for name in ("mov", "mov", "add", "adc", "sbb", "xor", "cmp", "test")),
    *(f"{name} %B, %A" for name in ("xchg", "xadd", "cmpxchg")),
    *(f"{name} %A" for name in ("inc", "neg", "not", "mul")),
    *(f"{name} {n}, %A" for name in ("shl", "sar", "rol", "rcr") for n in ("%cl", "$1", "$32")),
    *("xor %A, %A", "mov $0, %A", "mov %A, 8(%rbp)", "mov 8(%rbp), %A"),
)
WIDE = ("cmovz %B, %A", "cmovc %B, %A", "bsf %B, %A", "bt %B, %A", "imul %B, %A", "shld %B, %A")
FIXED = (
    *("setc %al", "seto %r8b", "setp %dh", "sets %cl", "mov %dl, %ah", "cqo", "cwd", "stc", "cmc"),
    *("sahf", "xor %ecx, %ecx", "push %r9; pop %r10", "lea 1(%r8,%r9), %r10d", "lodsb"),
    *(
        f"and $1, %ecx; cmp %r8, %r9; {string}"
        for string in ("repe cmpsb", "rep lodsq", "rep stosb")
    ),
)


def random_instruction(chance):
    width = chance.randrange(4)
    form = chance.choice((*ANY_WIDTH, *FIXED, *WIDE * (width < 3)))
    first, second = (chance.choice(VALUES)[width] for _ in range(2))
    return form.replace("A", first).replace("B", second)


def random_function(chance):
    """It starts with an ftrace site, and has a forward branch."""
    body = [random_instruction(chance) for _ in range(10)]
    body.insert(chance.randrange(8), f"j{chance.choice(('z', 'c', 'l', 'p'))} 1f")
    body.insert(chance.randrange(8, 12), "1:")
    return ["call fentry", *body, "ret"]


@pytest.mark.parametrize("seed", range(4))
def test_changing_what_is_dead_changes_no_result(tmp_path, seed):
    chance = random.Random(seed)
    functions = [line for _ in range(150) for line in random_function(chance)]
    code = assembled(tmp_path, ["fentry: ret", *functions])
    ops = list(Decoder(64, code, ip=CODE))[1:]
    starts = [op.ip for op in ops if op.is_call_near]
    names = {CODE: x86.FENTRY, **dict.fromkeys(starts, "f")}
    graph = LinkedGraph([Segment(".text", CODE, code, True)], names, SideEdges())
    emulator, changed = Emulator(code), 0
    pointers = {Register.RSP: 0x8000, Register.RBP: 0x2000, Register.RSI: 0x3000}
    pointers[Register.RDI] = 0x4000

    def value():
        return chance.choice((0, 0, 1, 32, chance.getrandbits(64)))

    def result(start, end, registers, flags):
        after = emulator.run(start, end, registers, flags)
        kept = (Register.RAX, Register.RDX, Register.RSP, *x86.CALLEE_SAVED)
        return [after[register] for register in kept], list(emulator.writes)

    for start, following in zip(starts, [*starts[1:], CODE + len(code)], strict=True):
        liveness, end = Liveness(graph, start), following - 1
        for op in (op for op in ops if start < op.ip < end):
            live = liveness.before(op.ip)
            registers = {register: value() for register in UNICORN} | pointers
            registers[Register.RCX] %= 64
            flags = sum(bit for bit in EFLAGS.values() if chance.getrandbits(1))
            dead = {r: chance.getrandbits(64) for r in UNICORN if r not in live.registers}
            dead_flags = sum(bit for flag, bit in EFLAGS.items() if not live.flags & flag)
            expected = result(op.ip, end, registers, flags)
            found = result(op.ip, end, registers | dead, flags ^ dead_flags)
            assert found == expected, [str(each) for each in ops if op.ip <= each.ip < end]
            changed += bool(dead_flags) and len(dead.keys() & {Register.RAX, Register.RDX}) > 0
    assert changed > 50


MEMORY = ("(%rdi)", "-8(%rsp)", "24(%rbx,%rcx,4)", "0x3000", "16(%esi)", "-0x8000(%rip)")
ON_MEMORY = (
    *("movb $1, M", "mov %ax, M", "add %eax, M", "lock incq M", "xchg %rax, M", "setc M", "notw M"),
    *("lock cmpxchg %rcx, M", "cmpxchg8b M", "xadd %cl, M", "btsl $37, M", "shlq %cl, M"),
    *("movups %xmm0, M", "movq %mm0, M", "movss %xmm1, M", "movnti %eax, M", "pextrb $1, %xmm0, M"),
    *("fstpt M", "fnstcw M", "fnstenv M", "stmxcsr M", "sgdt M", "mov %ds, M", "popq M", "pushq M"),
    *("mov M, %eax", "cmp %eax, M", "lea M, %rax", "btl $3, M", "nopl M", "prefetcht0 M"),
)
IMPLICIT = (
    *("push %rax", "pushw $1", "pushf", "call .+5", "enter $0, $0", "enter $16, $2", "pop %rax"),
    *("stosb", "stosq", "movsw", "rep stosl", "rep movsq", "repne stosb", "lodsb", "repe cmpsb"),
    *("pcmpeqb %xmm1, %xmm1", "maskmovdqu %xmm1, %xmm1", "movabs %eax, 0x3000"),
)


def claimed_bytes(store, registers, is_downward):
    def value(register):
        return registers[RegisterExt.full_register(register)] if register else 0

    start = store.displacement + value(store.base) + value(store.index) * store.scale
    count = registers[Register.RCX] if store.kind is Kind.REPEATED else 1
    step = -store.size if is_downward else store.size
    return {start + step * n + byte for n in range(count) for byte in range(store.size)}


def test_a_store_writes_what_it_is_said_to(tmp_path):
    lines = [form.replace("M", memory) for form in ON_MEMORY for memory in MEMORY]
    code, chance = assembled(tmp_path, [*lines, *IMPLICIT]), random.Random(0)
    emulator = Emulator(code)
    for op in list(Decoder(64, code, ip=CODE)) * 4:
        registers = {register: chance.randrange(DATA, DATA * 8) for register in UNICORN}
        registers[Register.RCX], flags = chance.randrange(1, 9), chance.choice((0, DIRECTION))
        emulator.run(op.ip, op.next_ip, registers, flags)
        written = {at + n for at, size, _ in emulator.writes for n in range(size)}
        store = classify(op)
        claimed = claimed_bytes(store, registers, flags) if store else set()
        may_write_less = str(op).startswith(("enter", "lock cmpxchg", "cmpxchg"))
        assert written <= claimed if may_write_less else written == claimed, str(op)


# Unicorn cannot run most of these, so the CPU manuals are the oracle.
@pytest.mark.parametrize(
    ("line", "kind", "size", "base"),
    [
        ("vmovdqu64 %zmm0, (%rdx)", Kind.PLAIN, 64, "RDX"),
        ("movdir64b (%rdi), %rbx", Kind.PLAIN, 64, "RBX"),
        ("enqcmds (%rdi), %rbx", Kind.PLAIN, 64, "RBX"),
        ("fxsave64 (%rdx)", Kind.PLAIN, 512, "RDX"),
        ("vmovdqu8 %ymm0, (%rdx){%k1}", Kind.MASKED, 32, "RDX"),
        ("vpcompressd %zmm0, (%rdx){%k1}", Kind.MASKED, 64, "RDX"),
        ("vpmaskmovd %ymm0, %ymm1, (%rdx)", Kind.MASKED, 32, "RDX"),
        ("vpscatterdq %zmm0, (%rdx,%ymm1,8){%k1}", Kind.SCATTER, 8, "RDX"),
        ("lock bts %rax, (%rdx)", Kind.BIT_STRING, 8, "RDX"),
        ("insw", Kind.STRING, 2, "RDI"),
        ("rep insl", Kind.REPEATED, 4, "RDI"),
        ("xsaves64 (%rdx)", Kind.XSAVE, None, "RDX"),
        ("xsaveopt (%rdx)", Kind.XSAVE, None, "RDX"),
        ("clzero", Kind.CACHE_LINE, 64, "RAX"),
        ("tilestored %tmm0, (%rdx,%rax)", Kind.UNKNOWN, None, "NONE"),
        ("rep xcryptcbc", Kind.UNKNOWN, None, "NONE"),
        ("encls", Kind.UNKNOWN, None, "NONE"),
    ],
)
def test_unusual_stores(tmp_path, line, kind, size, base):
    store = classify(Decoder(64, assembled(tmp_path, [line])).decode())
    assert (store.kind, store.size, store.base) == (kind, size, getattr(Register, base))


def test_every_opcode_that_writes_memory_is_classified():
    for code in (code for name, code in vars(Code).items() if name.isupper()):
        op = Instruction()
        op.code = code
        if OpCodeInfo(code).is_instruction and OpCodeInfo(code).mode64:
            for operand, kind in enumerate(OpCodeInfo(code).op_kinds()):
                if "MEM" in OPERAND_KINDS[kind]:
                    op.set_op_kind(operand, OpKind.MEMORY)
            op.memory_base = Register.RDI
            reads = (OpAccess.READ, OpAccess.COND_READ, OpAccess.NO_MEM_ACCESS)
            if any(used.access not in reads for used in x86.info(op).used_memory()):
                store = classify(op)
                assert store.size or store.kind in (Kind.XSAVE, Kind.UNKNOWN), str(op)


@pytest.fixture(scope="module")
def stock_module(newest):
    kernel, module = load_kernel(newest.vmlinuz), ModuleTree.scan(newest.modules).load("fat").module
    return Providers(kernel, [module]), module_graph(kernel, decode_module(module))


def capstone_view(graph):
    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    decoder.detail = True
    index = graph.code.module.elf.index(".text")
    for line in decoder.disasm(graph.code.module.elf.sections[index].data, 0):
        yield graph.code.at((index, line.address)), line


def test_capstone_sees_the_same_stores_in_a_stock_module(stock_module):
    # Capstone's own access flags are wrong for test, setcc and others, so go by the text.
    only_reads = ("cmp", "test", "nop", "bt", "div", "idiv", "mul", "imul", "jmp", "prefetcht0")
    count = 0
    for insn, line in capstone_view(stock_module[1]):
        store, first = classify(insn.op), line.operands[0] if line.operands else None
        if line.mnemonic in ("push", "call", "pushfq"):
            assert (store.kind, store.is_on_stack) == (Kind.PUSH, True)
        elif first and first.type == capstone.CS_OP_MEM and line.mnemonic not in only_reads:
            base, count = line.reg_name(first.mem.base, "none").upper(), count + 1
            assert store.size == first.size
            assert store.base == getattr(Register, base.replace("RIP", "NONE"))
            assert store.is_locked == line.mnemonic.startswith(("lock", "xchg"))
            assert store.is_on_stack == (base == "RSP" and not first.mem.index)
        else:
            assert store is None, line
    assert count > 500


def test_what_capstone_sees_read_in_a_stock_module_is_live(stock_module):
    _, graph = stock_module
    functions = (f for f in graph.code.functions if ".cold" not in f.name)
    liveness = {f: Liveness(graph, f.place) for f in functions}
    has_room = []
    for insn, line in capstone_view(graph):
        if (function := graph.code.function_at(insn.place)) not in liveness:
            continue
        live = liveness[function].before(insn.place)
        clears = line.mnemonic in ("xor", "sub") and len(set(line.op_str.split(", "))) == 1
        if not clears and line.mnemonic != "nop":
            names = (line.reg_name(number).upper() for number in line.regs_access()[0])
            read = {RegisterExt.full_register(getattr(Register, n, 0)) for n in names}
            assert read.intersection(x86.GENERAL_REGISTERS) <= live.registers, line
        if (store := classify(insn.op)) and not store.is_on_stack:
            has_room.append(len(live.registers) < len(x86.GENERAL_REGISTERS) and not live.flags)
    assert sum(has_room) > len(has_room) / 2
