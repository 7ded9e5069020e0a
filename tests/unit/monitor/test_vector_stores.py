"""The monitor finds what a vector store writes, as iced does. Built for the host."""

import ctypes
import random
import struct

import pytest
from iced_x86 import Decoder, EncodingKind, MemorySizeExt, Register

from kofferdam.lifter.flow.stores import Kind, classify
from kofferdam.rewriter import abi
from kofferdam.rewriter.monitor.build import COMMON_FLAGS, INCLUDE_FLAGS
from kofferdam.rewriter.monitor.header import HOT_VARIABLES, plain_header
from kofferdam.rewriter.monitor.sources import MONITOR, with_headers
from kofferdam.support import host

SAVED = ("R15", "R14", "R13", "R12", "RBP", "RBX", "R11", "R10", "R9", "R8", "RAX", "RCX", "RDX")
PT_REGS = (*SAVED, "RSI", "RDI", "orig_ax", "ip", "cs", "flags", "RSP", "ss")
Opmask = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint32, ctypes.c_bool)


@pytest.fixture(scope="module")
def locate(kernel, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("stores"), MONITOR / "x86/stores_decode.c"
    numbers = {f"STORE_{each.name}": each for each in abi.Store}
    numbers |= {"THREAD_SIZE": 1 << 14, "HARDIRQ_OFFSET": 1 << 16, "STACK_CALL_SIZE": 0}
    numbers |= {f"FORM_{each.name}": each for each in abi.Form}
    header = plain_header(kernel, (path.read_text() for path in with_headers([source])))
    header += "".join(f"#define KD_{name} {value:d}\n" for name, value in numbers.items())
    header += "".join(f'#define KD_{member.upper()} "{name}"\n' for name, member in HOT_VARIABLES)
    (folder / "facts.h").write_text(f"{header}#define KD_KTHREAD(X) X(0, 0)\n")
    path = folder / "stores.so"
    flags = (*COMMON_FLAGS, *INCLUDE_FLAGS, "-ffreestanding", '-DKD_MODULE_NAME="test"', "-shared")
    host.run("gcc", *flags, "-fPIC", source, "-o", path, cwd=folder)
    function = ctypes.CDLL(path).kd_vector_store_locate
    function.restype = ctypes.c_ulong
    return function


def vector_stores(chance):
    """Random bytes behind a prefix for the first or third map, where they happen to be a store."""
    while True:
        first = chance.choice(b"\xc5\xc4\x62")
        code = bytearray([first, *chance.randbytes(14)])
        if first != 0xC5:
            code[1] = code[1] & 0xF0 | chance.choice((1, 3))
        code[1 + (first != 0xC5)] |= 0x78
        if first == 0x62:
            code[2] |= 4
            code[3] = code[3] & 0x67 | 8
        op = Decoder(64, bytes(code)).decode()
        store = None if op.is_invalid else classify(op)
        is_vector = op.encoding in (EncodingKind.VEX, EncodingKind.EVEX)
        if store and is_vector and store.is_explicit and not op.is_ip_rel_memory_operand:
            yield bytes(code), op, store


def test_the_bytes_that_a_vector_store_writes(locate):
    chance, kinds = random.Random(1), set()
    for _, (code, op, store) in zip(range(3000), vector_stores(chance), strict=False):
        text = ctypes.create_string_buffer(code)
        values = {name: chance.getrandbits(40) for name in PT_REGS} | {"ip": ctypes.addressof(text)}
        registers = {getattr(Register, name): values[name] for name in PT_REGS if name.isupper()}
        start = store.displacement + registers.get(store.base, 0)
        start += registers.get(store.index, 0) * store.scale
        mask = chance.getrandbits(64) & chance.getrandbits(64) if op.op_mask else -1
        element = MemorySizeExt.element_size(op.memory_size) if op.op_mask else store.size
        written = [at for at in range(store.size) if mask >> at // element & 1]

        found = ctypes.c_ulong()
        regs = ctypes.create_string_buffer(struct.pack("21Q", *values.values()))
        size = locate(regs, Opmask(lambda _n, _wide, mask=mask: mask), ctypes.byref(found))
        assert size == (written[-1] - written[0] + 1 if written else 0), op
        assert not size or found.value == (start + written[0]) % (1 << 64), op
        kinds.add((op.mnemonic, store.kind is Kind.MASKED))
    assert len(kinds) > 50
