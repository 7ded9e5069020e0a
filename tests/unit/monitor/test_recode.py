"""The monitor's search for sequences and its recoding of instructions, built for the host."""

import ctypes
import mmap
import random
import re
from collections import Counter
from itertools import combinations, product

import pytest
from iced_x86 import (
    Decoder,
    FlowControl,
    InstructionInfoFactory,
    Mnemonic,
    Register,
    RegisterExt,
)

from kofferdam.inputs.tree import load_module
from kofferdam.kallsyms import elf
from kofferdam.lifter import x86
from kofferdam.lifter.flow.stores import writes_operand
from kofferdam.lifter.sequences import sensitive
from kofferdam.rewriter.monitor.build import COMMON_FLAGS, INCLUDE_FLAGS, KERNEL_FLAGS
from kofferdam.rewriter.monitor.sources import MONITOR
from kofferdam.rewriter.patching.proof import proves_equal
from kofferdam.support import host
from tests.harness.emulation import assert_same_behaviour

UNITS = tuple(MONITOR / f"x86/{name}.c" for name in ("sequence", "operand", "recode"))
SEQUENCES = tuple(
    map(bytes.fromhex, ("0f30", "0f22", "0f01c6", "0f0110", "0f0198", "0f01f0", "0f00d0", "0f0018"))
)
LONG_SEQUENCES = (bytes.fromhex("c4e77af6c0"), bytes.fromhex("62f77e08f6c7"))
NOP, INT3, JMP = b"\x90", b"\xcc", b"\xe9"
# Addresses in the image, in a module, and low enough for proofs.
KERNEL, SLOT, LOW = 0xFFFF_FFFF_9A43_2100, 0xFFFF_FFFF_C065_4340, 0x4143_2100
MODULES = ("fat", "loop", "nf_tables", "virtio_net", "kvm", "ipip")
# The prover models base integer instructions that cannot trap. These run only in Unicorn.
BEYOND_THE_PROVER = {
    *(Mnemonic.DIV, Mnemonic.CMPXCHG8B, Mnemonic.MOVBE, Mnemonic.PREFETCHT0),
    *(Mnemonic.MOVDQU, Mnemonic.PXOR, Mnemonic.PALIGNR),
}

# M is each memory operand, and K a constant.
WITH_MEMORY = (
    *("mov M, %rdx", "mov M, %esi", "mov %rsi, M", "mov %r14w, M", "mov M, %rbp", "mov M, %r12"),
    *("mov %ah, M", "mov M, %dh", "mov M, %bh", "mov %sil, M", "movzbl M, %ebx", "movslq M, %rcx"),
    *("lea M, %rsi", "lea M, %eax", "add %ebx, M", "sbb M, %rsi", "cmp M, %rcx", "test %esi, M"),
    *("xchg %rsi, M", "lock xadd %ebx, M", "lock cmpxchg %rsi, M", "lock cmpxchg8b M", "sete M"),
    *("lock incl M", "negq M", "mulq M", "divl M", "shlq %cl, M", "shrl $15, M", "cmovb M, %esi"),
    *("lock btsq $48, M", "shld %cl, %rsi, M", "imul M, %rbx", "imul $48, M, %esi", "pushq M"),
    *("movb $48, M", "orb $48, M", "testb $15, M", "cmpq $34, M", "prefetcht0 M", "nopl M"),
    *("movdqu M, %xmm6", "pxor M, %xmm4", "palignr $48, M, %xmm1", "movbe M, %esi"),
    *("movq $K, M", "movl $K, M", "movw $0x300f, M", "lock orl $K, M", "adcq $K, M", "cmpq $K, M"),
    *("testl $K, M", "imul $K, M, %rsi"),
)
MEMORY = (
    *("K(%rip)", "%gs:K(%rip)", "K", "%gs:K", "K(,%rax,8)", "K(%rsi)", "K(%r13,%r12,2)", "K(%rsp)"),
    *("K(%rsp,%rsi)", "K(%r12)", "K(%rsi,%rbx,4)", "48(%rdi,%rcx)", "15(%rbp)", "(%rdi)"),
)
ALU = ("add", "or", "adc", "sbb", "and", "sub", "xor", "cmp", "test", "mov")
WITHOUT_MEMORY = (
    *(f"{name} $K, %{to}" for name in ALU for to in ("eax", "rax", "rsi", "ebp", "r12", "r14d")),
    *("mov $0x300f, %r9w", "cmp $0x220f, %r8w", "push $K", "imul $K, %rbx, %rsi"),
    *("imul $K, %r9d, %r10d", "imul $0x300f, %si, %si", "movabs $K, %rsi", "movabs $K, %r11"),
)
REFUSED = (
    *("call .+64", "jmp .+999", "je .+999", "call *8(%rip)", "jmp *K(,%rax,8)", "lcall *K(%rax)"),
    *("xbegin .+64", "ud1 K(%rax), %eax", "lgdt 8(%rip)", "sidt 8(%rip)", "verw 8(%rip)"),
    *("invlpg K(%rax)", "xrstors K(%rax)", "invpcid K(%rax), %rax", "vmptrld K(%rax)"),
    *("mov K(%rax), %ss", "sub $0x300f, %rsp", "mov $0x300f, %esp", "mov %rsp, 0x300f(%rax)"),
    *("lea 0x300f(%rsp), %rsp", "mov 0x300f(%rax), %spl", "popq 0x300f(%rsp)", "pushw 0x300f"),
    *("mov 0x300f(%eax), %eax", "vmovdqa 0x300f(%rax), %ymm0", "movabs 0x300f, %al"),
)
MOVED_ONLY = (
    *("vmovdqa K(%rip), %ymm0", "vpalignr $1, K(%rip), %ymm1, %ymm9", "popq K(%rip)"),
    *("vpxord K(%rip), %zmm1, %zmm2", "mov K(%eax), %eax", "mov %gs:K(%rip), %rsp"),
    *("sub $K, %rsp", "movabs K, %al"),
)


class Frame(ctypes.Structure):
    _fields_ = [(name, ctypes.c_ubyte) for name in ("offset", "extra", "after")]


class Slot(ctypes.Structure):
    _fields_ = [("code", ctypes.c_ubyte * 64), ("frames", Frame * 4)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("recode") / "recode.so"
    host.run(
        "gcc", *COMMON_FLAGS, *INCLUDE_FLAGS, "-Werror", "-shared", "-fPIC", *UNITS, "-o", path
    )
    loaded = ctypes.CDLL(path)
    pointer, address = ctypes.c_void_p, ctypes.c_ulong
    for function, result, arguments in (
        (loaded.kd_find_sequence, pointer, [pointer] * 3),
        (loaded.kd_recode, ctypes.c_bool, [pointer] * 3 + [address] * 2),
        (loaded.kd_recode_jump, ctypes.c_bool, [pointer, address, address]),
    ):
        function.restype, function.argtypes = result, arguments
    return loaded


@pytest.fixture
def rng():
    return random.Random(0)


def sequences_in(code):
    return [(m.offset, m.size) for m in sensitive.find(code) if not m.kind.is_neighbour]


def assemble(lines):
    with host.scratch() as folder:
        text = "".join(f"{line}\n" for line in lines).replace("K", "0x12345678")
        (folder / "code.s").write_text(text)
        host.run("as", "code.s", "-o", "code.o", cwd=folder)
        code = elf.parse_elf((folder / "code.o").read_bytes()).data(".text")
    return [code[op.ip : op.next_ip] for op in Decoder(64, code)]


def decode(code, address=0):
    return Decoder(64, code, ip=address).decode()


def fields_of(code):
    """The displacement and the immediate, each as an offset and a size."""
    decoder = Decoder(64, code)
    at = decoder.get_constant_offsets(decoder.decode())
    return (at.displacement_offset, at.displacement_size), (at.immediate_offset, at.immediate_size)


def layout_of(code):
    opcode = sensitive.PREFIXES.match(code).end()
    modrm = sensitive.OPCODE.match(code, opcode).end()
    displacement, immediate = fields_of(code)
    has_modrm = modrm not in (len(code), displacement[0], immediate[0])
    return bytes((len(code), opcode, modrm * has_modrm, *displacement, *immediate))


def overwrite(code, offset, new):
    return code[:offset] + new + code[offset + len(new) :]


def planted(code, offset, size, rng, sequences=SEQUENCES):
    """With each sequence at each place in a field that is otherwise random."""
    for sequence in sequences:
        for at in range(size - len(sequence) + 1):
            yield overwrite(code, offset, overwrite(rng.randbytes(size), at, sequence))


def variants(code, rng):
    """As it is, with a sequence in each wide field, with one in both, and with one across them."""
    wide = [field for field in fields_of(code) if field[1] >= 4]
    yield code
    for field in wide:
        yield from planted(code, *field, rng, (SEQUENCES[0], rng.choice(SEQUENCES[2:])))
    if len(wide) == 2:
        yield from planted(overwrite(code, wide[0][0], SEQUENCES[0]), *wide[1], rng, SEQUENCES[:1])
        yield overwrite(code, wide[1][0] - 1, SEQUENCES[0])


def growth(op):
    if op.mnemonic == Mnemonic.LEA and op.op0_register == op.memory_base == Register.RSP:
        return -x86.displacement(op)
    return -op.stack_pointer_increment


def check_frames(slot, original, ops, to):
    rows = [(row.offset, row.extra, row.after) for row in slot.frames]
    assert rows == sorted(rows)
    assert rows[0] == (0, 0, 0)
    assert {row[0] for row in rows} <= {op.ip - to for op in ops}
    assert len(set(rows)) == len({row[0] for row in rows})
    depth = 0
    for op in ops:
        _, extra, after = max(row for row in rows if row[0] <= op.ip - to)
        assert depth == extra + after * growth(original)
        depth += growth(op)
    assert (extra, after) == (0, 1)
    pushed = {op.op0_register for op in ops if op.mnemonic == Mnemonic.PUSH} - {Register.NONE}
    assert pushed - {original.op0_register} <= {Register.RSI, Register.RBX, Register.RCX}


def accesses(ops):
    """What Unicorn cannot see of the accesses to memory that is not on the stack."""
    return [
        (op.memory_size, op.has_lock_prefix, op.segment_prefix, writes_operand(op))
        for op in ops
        if x86.has_memory_operand(op)
        and op.mnemonic != Mnemonic.LEA
        and op.memory_base != Register.RSP
    ]


def recode(library, code, address, to):
    """The programs before and after, or None. Checks all that takes no execution."""
    slot = Slot()
    done = library.kd_recode(ctypes.byref(slot), code, layout_of(code), address, to)
    if not done:
        assert bytes(slot.code) == INT3 * len(slot.code)
        return None
    assert sequences_in(bytes(slot.code)) == []
    ops = []
    for op in Decoder(64, bytes(slot.code), ip=to):
        ops.append(op)
        if op.flow_control != FlowControl.NEXT:
            break
    size, original = ops[-1].next_ip - to, decode(code, address)
    assert set(slot.code[size:]) == set(INT3)
    assert (ops[-1].mnemonic, ops[-1].near_branch_target) == (Mnemonic.JMP, original.next_ip)
    check_frames(slot, original, ops, to)
    if original.memory_base != Register.RSP:
        assert accesses(ops) == accesses([original])
    return ((address, code),), ((to, bytes(slot.code[:size])),)


def recode_nearby(library, code, address):
    """A rip-relative displacement keeps its upper bytes in so near a slot, sequences and all."""
    programs = recode(library, code, address, address + 16)
    assert programs, f"{decode(code)} ({code.hex()})"
    return programs


def recode_variants(library, forms, address, rng):
    pairs = [recode_nearby(library, code, address) for f in forms for code in variants(f, rng)]
    rng.shuffle(pairs)
    return pairs


def shape(program):
    """Its instructions, without their registers and numbers."""
    ((_, code),) = program
    return tuple(op.code for op in Decoder(64, code) if op.mnemonic != Mnemonic.NOP)


def distinct(pairs):
    return list(
        {(shape(before), shape(after)): (before, after) for before, after in pairs}.values()
    )


def relocated_forms(paths):
    """Count (code, offset, size) for each relocated field, but for those of direct branches."""
    found = Counter()
    for path in paths:
        file = load_module(path).module.elf
        for index, relocations in file.relocations.items():
            if not file.sections[index].is_code:
                continue
            fields = {
                r.offset: elf.RELOCATION_SIZES[r.type] for r in relocations if r.type != elf.R_PLT32
            }
            data = bytearray(file.sections[index].data)
            for at, size in fields.items():  # Left at zero, some would point into the code.
                data[at : at + size] = b"\x12" * size
            data = bytes(data)
            for op in Decoder(64, data):
                for at in filter(fields.__contains__, range(op.ip, op.next_ip)):
                    code, field = data[op.ip : op.next_ip], (at - op.ip, fields[at])
                    if not x86.is_direct_branch(op) and field in fields_of(code):
                        found[code, *field] += 1
    return found


@pytest.fixture(scope="module")
def forms():
    lines = [
        line.replace("M", operand)
        for line in WITH_MEMORY
        for operand in MEMORY
        # A high-byte register cannot go with REX.
        if not (re.search("%[a-d]h", line) and "%r1" in operand)
    ]
    return [code for code in assemble([*lines, *WITHOUT_MEMORY]) if len(code) >= 5]


def search(library, start, end):
    """Each sequence between two addresses."""
    found, size, at = [], ctypes.c_uint(), start
    while at := library.kd_find_sequence(at, end, ctypes.byref(size)):
        found.append((at - start, size.value))
        at += 1
    return found


def search_bytes(library, code):
    buffer = ctypes.create_string_buffer(code)
    return search(library, ctypes.addressof(buffer), ctypes.addressof(buffer) + len(code))


def test_search_agrees_with_the_lifter(library, rng):
    telling = b"".join((*SEQUENCES, *LONG_SEQUENCES))
    near_misses = b"".join(
        overwrite(sequence, at, bytes([byte])) + rng.randbytes(rng.randrange(12))
        for sequence in (*SEQUENCES, *LONG_SEQUENCES)
        for at in range(len(sequence))
        for byte in range(256)
    )
    assert {m.kind for m in sensitive.find(near_misses)} >= {
        kind for kind in sensitive.KINDS if not kind.is_neighbour
    }
    for code in (near_misses, rng.randbytes(1 << 22), bytes(rng.choices(telling, k=1 << 18))):
        assert search_bytes(library, code) == sequences_in(code)


def test_search_keeps_within_its_bounds(library):
    """Each length and place, cut off at either end, up against pages that cannot be read."""
    memory = mmap.mmap(-1, 3 * mmap.PAGESIZE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (base, base + 2 * mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), mmap.PAGESIZE, 0) == 0
    for sequence in (*SEQUENCES, *LONG_SEQUENCES):
        padded = bytes(32) + sequence + bytes(32)
        for low, high in combinations(range(len(padded)), 2):
            code = padded[low : high - 1]
            for at in (mmap.PAGESIZE, 2 * mmap.PAGESIZE - len(code)):
                memory[at : at + len(code)] = code
                assert search(library, base + at, base + at + len(code)) == sequences_in(code)


@pytest.mark.parametrize("returns", ["keep", "thunk-extern"])
@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)
def test_own_code_holds_no_sequence(unit, returns, tmp_path):
    flags = (*KERNEL_FLAGS, *INCLUDE_FLAGS, "-Werror", f"-mfunction-return={returns}")
    host.run("gcc", *flags, "-c", unit, "-o", tmp_path / "unit.o")
    code = [s.data for s in elf.parse_elf((tmp_path / "unit.o").read_bytes()).sections if s.is_code]
    assert any(code)
    assert sequences_in(b"".join(code)) == []


def test_generated_forms(library, forms, rng):
    pairs = recode_variants(library, forms, KERNEL, rng)
    for before, after in (*distinct(pairs), *pairs[:300]):
        assert_same_behaviour(before, after, rng, trials=2)


def test_each_form_is_proved(library, forms, rng):
    provable = (form for form in forms if decode(form).mnemonic not in BEYOND_THE_PROVER)
    pairs = recode_variants(library, provable, LOW, rng)
    assert [pair for pair in distinct(pairs) if not proves_equal(*pair)] == []


def test_relocated_fields_of_real_modules(library, tree, rng):
    pairs = distinct(
        recode_nearby(library, code, KERNEL)
        for form, *field in sorted(relocated_forms(tree.paths[name] for name in MODULES))
        if decode(form).flow_control == FlowControl.NEXT
        for code in planted(form, *field, rng)
    )
    assert len(pairs) > 50
    for before, after in pairs:
        assert_same_behaviour(before, after, rng, trials=2)


def test_sequence_made_by_the_move_itself(library, rng):
    """The recomputed displacement would hold one, at each place in turn."""
    for form in assemble(["mov %gs:K(%rip), %rax", "cmpl $7, K(%rip)", "movq $0x300f, K(%rip)"]):
        (offset, size), _ = fields_of(form)
        for moved in planted(form, offset, size, rng):
            old = int.from_bytes(moved[offset : offset + size], "little", signed=True) + 0x12_3440
            code = overwrite(form, offset, old.to_bytes(size, "little", signed=True))
            assert_same_behaviour(*recode(library, code, KERNEL, KERNEL + 0x12_3440), rng, trials=2)


def test_long_sequences_and_all_of_a_64_bit_constant(library, rng):
    (form,) = assemble(["movabs $K, %r9"])
    every = planted(form, 2, 8, rng, (*SEQUENCES[:3], *LONG_SEQUENCES))
    for code in (*every, form[:2] + SEQUENCES[0] * 4):
        assert_same_behaviour(*recode(library, code, KERNEL, SLOT), rng, trials=1)


def test_the_plainest_tactic_is_taken(library):
    """These need no scratch register: a move or a wider displacement is enough."""
    for code in assemble(["mov $0x0f000000, %eax", "lea 0x300f(%rip), %rax", "movb $48, 15(%rsp)"]):
        assert len(shape(recode(library, code, KERNEL, SLOT)[1])) == 2


def test_refusals(library):
    for line, code in zip(REFUSED, assemble(REFUSED), strict=True):
        assert len(code) >= 5, line
        assert recode(library, code, KERNEL, SLOT) is None, line
    near, far = assemble(["mov $1, %eax", "mov -0x7fffff00(%rip), %esp"])
    assert recode(library, near, KERNEL, LOW) is None
    assert recode(library, far, KERNEL, SLOT) is None


def test_some_can_only_be_moved(library):
    for code in assemble(MOVED_ONLY):
        _, ((_, moved),) = recode(library, code, KERNEL, KERNEL + 4096)
        assert decode(moved, KERNEL + 4096) == decode(code, KERNEL)


def test_every_opcode(library, rng):
    """Whatever is accepted is no branch or system instruction, and keeps clear of the scratch."""
    heads = [
        prefix + rex + escape + bytes([opcode])
        for prefix in (b"", b"\x66", b"\xf2", b"\xf3")
        for rex in (b"", bytes([rng.randrange(0x48, 0x50)]))
        for escape in (b"", b"\x0f", b"\x0f\x38", b"\x0f\x3a")
        for opcode in range(256)
    ]
    info, accepted = InstructionInfoFactory(), 0
    for head, reg in product(heads, range(8)):
        for operand in (bytes([0x80 | reg << 3]) + SEQUENCES[0], bytes([0xC0 | reg << 3])):
            code = head + operand + bytes(12)
            op = decode(code)
            if op.is_invalid or op.len < 5 or head.endswith((b"\xc4", b"\xc5", b"\x62")):
                continue
            if not (programs := recode(library, code[: op.len], KERNEL, SLOT)):
                continue
            accepted += 1
            assert op.flow_control == FlowControl.NEXT, op
            assert not op.is_privileged, op
            first = decode(programs[1][0][1].lstrip(NOP))
            if first.mnemonic == Mnemonic.PUSH and op.mnemonic != Mnemonic.PUSH:
                used = {
                    RegisterExt.full_register(u.register) for u in info.info(op).used_registers()
                }
                assert first.op0_register not in used - {op.memory_base, op.memory_index}, op
    assert accepted > 10_000


def test_jumps(library, rng):
    def jump(distance):
        slot, target = Slot(), LOW + 5 + distance
        if not library.kd_recode_jump(ctypes.byref(slot), LOW, target):
            return False
        code = bytes(slot.code)
        assert sequences_in(code) == []
        op = decode(code.lstrip(NOP), LOW + len(code) - len(code.lstrip(NOP)))
        assert (op.mnemonic, op.near_branch_target) == (Mnemonic.JMP, target % (1 << 64))
        assert set(code[op.next_ip - LOW :]) == set(INT3)
        assert not any(bytes(slot.frames))
        return True

    for sequence in SEQUENCES:
        assert jump(int.from_bytes(overwrite(b"\0\0\0\xff", 0, sequence), "little", signed=True))
    assert all(jump(rng.randrange(-0x30_0000, 0x22_0000)) for _ in range(1000))
    assert jump(-1 << 31)
    assert not jump(0x30_0F80)
    assert not jump(1 << 32)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("mov $K, %eax", "mov $K-1, %eax; inc %eax"),
        ("mov $K, %eax", "mov $K, %esi; mov %esi, %eax"),
        ("movl $K, (%rdi)", "movq $K, (%rdi)"),
        ("mov %gs:8(%rdi), %rax", "mov 8(%rdi), %rax"),
        ("mov 8(%rsp), %rax", "push %rsi; mov 8(%rsp), %rax; pop %rsi"),
        ("push $K", "push $K+1"),
        ("cmp $K, %rax; sete %al; cmp %eax, %eax", "mov $0, %al; cmp %eax, %eax"),
        ("cmpl $K, (%rdi); sete %al; cmp %eax, %eax", "mov $0, %al; cmp %eax, %eax"),
        ("pxor %xmm1, %xmm2", "pxor %xmm1, %xmm3"),
        ("nop", "nop; jmp .+99"),
        ("nop", "ud2"),
    ],
)
def test_emulation_notices_a_wrong_replacement(right, wrong, rng):
    def program(text, address):
        code = b"".join(assemble([text]))
        distance = KERNEL + 4096 - (address + len(code) + 5)
        return ((address, code + JMP + distance.to_bytes(4, "little", signed=True)),)

    assert_same_behaviour(program(right, KERNEL), program(right, SLOT), rng)
    with pytest.raises(AssertionError, match="differ"):
        assert_same_behaviour(program(right, KERNEL), program(wrong, SLOT), rng)
