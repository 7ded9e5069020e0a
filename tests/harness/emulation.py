"""Compare two programs in Unicorn.

A program is a tuple of (address, bytes) pieces. It starts at the first, and runs until control
leaves them. It must not use its own bytes as data.
"""

from contextlib import suppress

import unicorn
from iced_x86 import Decoder, OpKind
from unicorn import x86_const

PAGE = 4096
WORD = (1 << 64) - 1
GENERAL = ("rax", "rcx", "rdx", "rbx", "rbp", "rsi", "rdi", *(f"r{n}" for n in range(8, 16)))
VECTORS = tuple(f"xmm{n}" for n in range(16))
REGISTERS = {
    name: getattr(x86_const, f"UC_X86_REG_{name.upper()}")
    for name in (*GENERAL, *VECTORS, "rsp", "rflags", "fs_base", "gs_base")
}
# CF, PF, AF, ZF, SF, DF and OF
FLAGS = 0xCD5
INVALID_OPCODE = 6
MAX_BLOCKS = 10_000


def _instructions(program):
    return (op for address, code in program for op in Decoder(64, code, ip=address))


def _constants(program):
    found = {0}
    for op in _instructions(program):
        for operand in range(op.op_count):
            with suppress(ValueError):
                found.add(op.immediate(operand))
    return sorted(found)


class _Start:
    """A random state, with values near the constants so that comparisons go both ways."""

    def __init__(self, rng, constants):
        self.rng, self.constants, self.pages = rng, constants, {}
        self.bias = rng.choice((0, 0.5, 1))
        self.registers = {
            **{name: self.value() for name in GENERAL},
            **{name: rng.getrandbits(128) for name in VECTORS},
            "rsp": 0xFFFF_C900_0000_0000 + 8 * rng.getrandbits(32),
            "rflags": rng.getrandbits(12) & FLAGS | 2,
            "fs_base": rng.getrandbits(46),
            "gs_base": 0xFFFF_8880_0000_0000 + rng.getrandbits(40),
        }

    def value(self):
        if self.rng.random() >= self.bias:
            return self.rng.getrandbits(64)
        return self.rng.choice(self.constants) + self.rng.choice((-1, 0, 0, 1)) & WORD

    def page(self, address):
        """A random page, with a `value` at the address where the first program first reads it."""
        offset = address % PAGE
        if address - offset not in self.pages:
            content = bytearray(self.rng.randbytes(PAGE))
            content[offset : offset + 8] = self.value().to_bytes(8, "little")
            self.pages[address - offset] = bytes(content[:PAGE])
        return self.pages[address - offset]


class _Machine:
    def __init__(self, program):
        self.program = program
        self.code_pages = {
            page
            for address, code in program
            for page in range(address & -PAGE, address + len(code) + 1, PAGE)
        }
        self.cpu = cpu = unicorn.Uc(unicorn.UC_ARCH_X86, unicorn.UC_MODE_64)
        cpu.ctl_set_cpu_model(x86_const.UC_CPU_X86_BROADWELL)
        cpu.ctl_set_tcg_buffer_size(1 << 20)
        # Otherwise addresses are cut to the width of physical ones.
        cpu.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)
        # Unicorn translates ahead, and aborts on some random bytes. So it is told the known exits.
        exits = {address + len(code) for address, code in program}
        exits |= {
            op.near_branch_target
            for op in _instructions(program)
            if op.op0_kind == OpKind.NEAR_BRANCH64
        }
        cpu.ctl_exits_enabled(True)
        cpu.ctl_set_exits([address for address in exits if not self.holds(address)])

    def holds(self, address):
        return any(0 <= address - start < len(code) for start, code in self.program)

    def run(self, start):
        """The exception's vector or None, the registers, and the pages that were mapped."""
        cpu, mapped, vectors, blocks = self.cpu, {}, [], []

        def map_page(address, rights=unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE):
            page = address & -PAGE
            if page not in mapped:
                mapped[page] = start.page(address)
                cpu.mem_map(page, PAGE, rights)
                cpu.mem_write(page, mapped[page])

        def on_unmapped(_cpu, _access, address, size, *_):
            map_page(address)
            map_page(address + size - 1 & WORD)
            return True

        def on_block(_cpu, address, *_):
            blocks.append(address)
            if not self.holds(address) or len(blocks) > MAX_BLOCKS:
                cpu.emu_stop()

        def on_exception(_cpu, vector, _):
            vectors.append(vector)
            cpu.emu_stop()

        for page in self.code_pages:
            map_page(page, unicorn.UC_PROT_ALL)
        for address, code in self.program:
            cpu.mem_write(address, bytes(code))
        for name, value in start.registers.items():
            cpu.reg_write(REGISTERS[name], value)
        unmapped = unicorn.UC_HOOK_MEM_READ_UNMAPPED | unicorn.UC_HOOK_MEM_WRITE_UNMAPPED
        hooks = (
            cpu.hook_add(unmapped, on_unmapped),
            cpu.hook_add(unicorn.UC_HOOK_BLOCK, on_block),
            cpu.hook_add(unicorn.UC_HOOK_INTR, on_exception),
        )
        clean = cpu.context_save()
        try:
            cpu.emu_start(self.program[0][0], 0)
        except unicorn.UcError as error:
            if error.errno == unicorn.UC_ERR_INSN_INVALID:
                vectors.append(INVALID_OPCODE)
            elif error.errno not in (unicorn.UC_ERR_FETCH_UNMAPPED, unicorn.UC_ERR_FETCH_PROT):
                raise
        assert len(blocks) <= MAX_BLOCKS, "the program does not end"

        registers = {name: cpu.reg_read(number) for name, number in REGISTERS.items()}
        registers["rip"] = cpu.reg_read(x86_const.UC_X86_REG_RIP)
        pages = {page: cpu.mem_read(page, PAGE) for page in mapped}
        # A second exception would otherwise count as a double fault.
        cpu.context_restore(clean)
        for page in mapped:
            cpu.mem_unmap(page, PAGE)
        for hook in hooks:
            cpu.hook_del(hook)
        return next(iter(vectors), None), registers, pages


def _changes(start, pages, ignored):
    changed = {}
    for page, content in pages.items():
        initial = start.pages[page]
        for span in ignored:
            low, high = max(span.start - page, 0), min(span.stop - page, PAGE)
            if low < high:
                content[low:high] = initial[low:high]
        if content != initial:
            pairs = enumerate(zip(initial, content, strict=True), page)
            changed |= {hex(address): new for address, (old, new) in pairs if old != new}
    return changed


def assert_same_behaviour(before, after, rng, trials=16):
    """Both reach the same exit, registers, flags and memory, but for the stack below rsp.

    Of an exception only the vector is compared, so trials that end in one are not counted.
    """
    machines, constants = (_Machine(before), _Machine(after)), _constants(before)
    code = [range(address, address + len(piece)) for address, piece in (*before, *after)]
    listing = "\n".join(
        "; ".join(f"{op.ip:#x}: {op}" for op in _instructions(program))
        for program in (before, after)
    )
    finished = 0
    for _ in range(64 * trials):
        start, results = _Start(rng, constants), []
        for machine in machines:
            vector, registers, pages = machine.run(start)
            ignored = [*code, range(registers["rsp"] - PAGE, registers["rsp"])]
            state = registers | _changes(start, pages, ignored) if vector is None else {}
            results.append({"exception": vector, **state})
        old, new = results
        differences = {
            name: (old.get(name), new.get(name))
            for name in old | new
            if old.get(name) != new.get(name)
        }
        assert not differences, f"{differences} differ after\n{listing}"
        finished += old["exception"] is None
        if finished == trials:
            return
    assert finished, f"every trial ends in an exception:\n{listing}"
