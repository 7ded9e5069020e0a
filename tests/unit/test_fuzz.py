"""Damaged input to each parser. `make fuzz` runs the same cases, and many after them."""

import json
import re
import shutil
import struct
import subprocess
from dataclasses import replace
from itertools import accumulate

import pytest

from kofferdam.bundle.manifest import Bundle
from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.inputs.tree import ModuleTree, Source
from kofferdam.kallsyms import btf, elf
from kofferdam.kallsyms.compression import FORMATS
from kofferdam.kallsyms.elf_writer import write_elf
from kofferdam.kallsyms.image import HEADER_MAGIC, PAYLOAD, SECTOR, SETUP_SECTORS
from kofferdam.kallsyms.kernel import parse_kernel
from kofferdam.lifter import tables
from kofferdam.lifter.module import EXPORT_TABLES, parse_module
from kofferdam.lifter.modules.crossings import lift_module
from kofferdam.lifter.modules.imports import Providers
from kofferdam.lifter.vmlinux.core import CoreCode
from kofferdam.pipeline.stages import check_fit, claim_for
from kofferdam.report import command
from kofferdam.retrofit.command import make_bundle
from kofferdam.rewriter.layouts.c_header import layouts_header
from kofferdam.rewriter.layouts.common import HEADER, with_header
from kofferdam.rewriter.monitor import build, sources
from kofferdam.rewriter.monitor.header import generate_header
from kofferdam.rewriter.plan.attach import plan_attachment
from kofferdam.rewriter.plan.kernel import Sealing, plan_kernel
from kofferdam.rewriter.rewrite import rewrite_module
from kofferdam.rewriter.tables.policy_module import SECTION
from kofferdam.rewriter.tables.sgt import encode_sgt
from kofferdam.rewriter.tables.vmlinux import encode_functions
from kofferdam.rewriter.verify.module import verify_module
from kofferdam.sgt.build import build_sgt
from kofferdam.support import host
from tests.harness.file_formats import pack, unified_image
from tests.harness.fuzzing import chances, fuzz, mutate, mutate_document
from tests.harness.repository import PROGRAMS

pytestmark = [pytest.mark.fuzz, pytest.mark.xdist_group("fuzz")]

TEXT = 0xFFFFFFFF81000000
POLICY = """format = 1
[compartment.one]
modules = ["dummy"]
on_violation = "quarantine"
deny_calls = ["ether_setup"]
[compartment.two]
modules = ["nf_nat_tftp", "nls_utf8"]
[compartment.three]
modules = ["brd"]
level = "strict"
[[check]]
function = "do_sys_openat2"
argument = "dfd"
allow = [[-100, 100]]
otherwise = "-EINVAL"
[[block]]
function = "vfs_symlink"
returns = "-EROFS"
[outside]
trusted = ["agent"]
"""


@pytest.fixture
def cases(request):
    """As many as CI has time for, times --fuzz."""
    return lambda count: range(count * request.config.getoption("fuzz"))


@pytest.fixture(scope="module")
def core(oldest):
    return CoreCode(load_kernel(oldest.vmlinuz))


@pytest.fixture(scope="module")
def plan(core):
    return plan_kernel(core, Sealing())


def kallsyms_tables(names):
    """As the kernel's build lays them out, with each byte as its own token."""

    def padded(data):
        return data + bytes(-len(data) % 8)

    packed = [bytes([len(name) + 1]) + b"T" + name.encode() for name in names]
    markers = list(accumulate(map(len, packed), initial=0))[:-1:256]
    parts = (
        struct.pack(f"<{len(names)}I", *range(len(names))),
        struct.pack("<QQ", TEXT, len(names)),
        b"".join(packed),
        struct.pack(f"<{len(markers)}I", *markers),
        b"".join(bytes([code or 1, 0]) for code in range(256)),
        struct.pack("<256H", *range(0, 512, 2)),
    )
    return list(map(padded, parts))


def small_vmlinux(rodata):
    sections = [
        elf.Section("", 0, 0, b""),
        elf.Section(".text", elf.SHT_PROGBITS, 6, bytes(2048), address=TEXT),
        elf.Section(".rodata", elf.SHT_PROGBITS, 2, rodata, address=TEXT + 4096),
        elf.Section(".shstrtab", elf.SHT_STRTAB, 0, b""),
    ]
    return write_elf(elf.ET_EXEC, sections, 3)


# A real kernel takes a second to parse, and this one milliseconds.
NAMES = ["_stext", *(f"f{number}" for number in range(1400))]
TABLES = kallsyms_tables(NAMES)


def bz_image(payload):
    setup = bytearray(2 * SECTOR)
    setup[SETUP_SECTORS], setup[HEADER_MAGIC : HEADER_MAGIC + 4] = 1, b"HdrS"
    struct.pack_into("<II", setup, PAYLOAD, 0, len(payload))
    return bytes(setup) + payload


def test_images(cases):
    vmlinux = small_vmlinux(b"".join(TABLES))
    seeds = [(vmlinux, [range(64), range(len(vmlinux) - 300, len(vmlinux))])] * 4
    for name, *_ in FORMATS:
        image = bz_image(pack(name, vmlinux))
        header, start = range(SETUP_SECTORS, PAYLOAD + 8), range(2 * SECTOR, 2 * SECTOR + 64)
        seeds.append((image, [header, start, range(len(image))]))
    seeds += [(unified_image(seeds[-1][0], b"files"), [range(256)])] * 3
    for image, _ in seeds:
        assert [symbol.name for symbol in parse_kernel(image).symbols] == NAMES
    fuzz(parse_kernel, lambda chance: mutate(*chance.choice(seeds), chance), cases(300))


def test_kallsyms(cases):
    ends = list(accumulate(map(len, TABLES), initial=0))
    spans, rodata = list(map(range, ends, ends[1:])), b"".join(TABLES)
    fuzz(parse_kernel, lambda chance: small_vmlinux(mutate(rodata, spans, chance)), cases(150))


def test_btf(oldest, core, cases):
    module = ModuleTree.scan(oldest.modules).load("loop").module
    data, base = module.elf.data(".BTF"), core.kernel.btf
    functions = [symbol.name for symbol in module.elf.symbols if symbol.type == elf.STT_FUNC]

    def ask_all(data):
        types = btf.Btf(data, base)
        for name in types.structures:
            for _, member in types.members(types.field(name).type):
                types.describe(member.type)
        for name in functions:
            types.prototypes(name)
            list(types.signatures(name))

    spans = [
        range(btf.HEADER.size),
        *[range(btf.HEADER.unpack_from(data)[5])] * 5,
        range(len(data)),
    ]
    fuzz(ask_all, lambda chance: mutate(data, spans, chance), cases(200))


def section_spans(image, names):
    """Where these sections, their relocations and their headers lie in the file."""
    table = elf.HEADER.unpack_from(image)[6]
    for number, section in enumerate(elf.parse_elf(image).sections):
        if section.name.removeprefix(".rela") in names and section.data:
            header = table + number * elf.SECTION.size
            start = elf.SECTION.unpack_from(image, header)[4]
            yield range(header, header + elf.SECTION.size)
            yield from [range(start, start + section.size)] * 3


@pytest.mark.parametrize(
    "sections",
    [
        (*tables.SIDE_TABLES, tables.ORC_STATES),
        (".symtab", ".text", ".data", ".rodata", ".modinfo", "__versions", *EXPORT_TABLES),
    ],
    ids=["side-tables", "the-rest"],
)
def test_modules(oldest, core, plan, cases, sections):
    tree, kernel, seeds = ModuleTree.scan(oldest.modules), core.kernel, []
    for name in ("dummy", "brd", "dm_bufio"):
        image = tree.load(name).module.image
        others = [source.module for source in tree.closure([name]).values()][:-1]
        seeds.append((image, list(section_spans(image, sections)), others))

    def rewrite(case):
        module = parse_module(case[0])
        providers = Providers(kernel, [module, *case[1]], core)
        check_fit(providers, Source(tree.folder, module))
        lifted = lift_module(kernel, module, providers.stack_slots)
        sgt = build_sgt(providers, [lifted], {module.name: "fuzzed"})
        (gates,) = sgt.modules
        result = rewrite_module(kernel, gates)
        verify_module(result.image, claim_for(kernel, gates, result))
        encode_sgt(kernel, sgt, {module.name: result}, [plan_attachment(kernel, gates, plan)])

    def make(chance):
        (image, spans, others), *_ = chance.choices(seeds, (6, 3, 1))
        return mutate(image, spans, chance), others

    fuzz(rewrite, make, cases(25))


@pytest.fixture(scope="module")
def made(oldest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "policy").write_text(POLICY)
    result = make_bundle(oldest.given, [], folder / "policy", folder / "bundle")
    return result, Bundle.open(folder / "bundle")


def test_the_gate_table_as_the_workstation_reads_it(made, cases, tmp_path):
    bundle = made[1]
    table = json.loads((bundle.folder / "sgt.json").read_text())
    files = {name: bundle.manifest["files"][name] for name in ("sgt.json", "rewrites.json")}
    copy = replace(bundle, folder=tmp_path, manifest=bundle.manifest | {"files": files})
    shutil.copy(bundle.folder / "rewrites.json", tmp_path)

    def draw(document):
        (tmp_path / "sgt.json").write_text(json.dumps(document))
        command.render(replace(copy), {})

    fuzz(draw, lambda chance: mutate_document(table, chance), cases(25))


def build_loader(core, plan, result, folder):
    kernel, sgt = core.kernel, result.sgt
    attachments = [plan_attachment(kernel, gates, plan) for gates in sgt.modules]
    names = ("tables/sgt", "tables/policy", "pks/domain", "pks/owner", "main/policy_store")
    units = [*(sources.MONITOR / f"{name}.c" for name in names), PROGRAMS / "fuzz_loader.c"]
    texts = (path.read_text() for path in sources.with_headers(units))
    files = {"functions.bin": encode_functions(kernel, sgt)[1]}
    header = generate_header(kernel, plan, sgt, attachments, texts, files)
    identity = result.built.gatekeeper_identity
    (folder / "facts.h").write_text(f'{header}#define KD_IDENTITY "{identity}"\n')
    (folder / "layouts.h").write_text(layouts_header())
    # Locks, keys and the log have no part in parsing.
    idle = ("mutex_lock", "mutex_unlock", "_printk", "kd_open", "kofferdam_close", "kd_retag")
    # Nor have the kernel's addresses and page tables.
    idle += ("_stext", "_etext", "page_offset_base", "phys_base")
    idle += ("init_top_pgt", "kd_top_shift", "kd_direct_address")
    stubs = "".join(f".globl {name}\n{name}: ret\n" for name in idle)
    (folder / "idle.s").write_text(stubs)
    host.run(
        *("gcc", *build.COMMON_FLAGS, "-ffreestanding", "-fno-strict-aliasing", "-no-pie", "-g"),
        *("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wa,--noexecstack"),
        "-Werror",
        *(*build.INCLUDE_FLAGS, *units, "idle.s", "-l:libz.so.1", "-o", "loader"),
        cwd=folder,
    )
    return folder / "loader"


def test_the_monitors_loader(core, plan, made, cases, tmp_path):
    result, bundle = made
    loader = build_loader(core, plan, result, tmp_path)
    gatekeeper = elf.parse_elf((bundle.folder / "kofferdam.ko").read_bytes())
    start = next(symbol for symbol in gatekeeper.symbols if symbol.name == "kofferdam_sgt")
    sgt = gatekeeper.sections[start.section].data[start.value :]
    sgt = sgt[: HEADER.type.from_buffer_copy(sgt).size]
    policy = elf.parse_elf(result.policy.image).data(SECTION)

    def offer(file, is_policy, data):
        file.write(struct.pack("<II", is_policy, len(data)) + data)

    for is_policy, table in enumerate((sgt, policy)):
        header, body = HEADER.type.from_buffer_copy(table), table[HEADER.size :]
        spans = [range(min(size, len(body))) for size in (64, 1024, len(body), len(body))]
        for batch in cases(1):
            with (tmp_path / "cases").open("w+b") as file:
                offer(file, False, sgt)
                offer(file, is_policy, table)
                for _, chance in chances(range(3000 * batch, 3000 * batch + 3000)):
                    # With a checksum that is right, or nothing behind it would be reached.
                    changed = with_header(header.magic, header.format, mutate(body, spans, chance))
                    offer(file, is_policy, changed)
                for size in range(200):
                    offer(file, is_policy, table[:size])
                    offer(file, is_policy, with_header(header.magic, header.format, body[:size]))
                file.seek(0)
                ran = subprocess.run(
                    loader, stdin=file, capture_output=True, text=True, check=False
                )
            assert (ran.returncode, ran.stderr) == (0, ""), (
                f"after {len(ran.stdout)} of batch {batch}"
            )
            assert re.fullmatch("tt(?=.*t)[tr]{3000}r{400}", ran.stdout)
