"""Build the gatekeeper, the runtime kpatch and kofferdam-ctl, with no kernel headers."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from iced_x86 import Decoder

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.module import Place, Target
from kofferdam.lifter.orc import orc_format
from kofferdam.lifter.vmlinux.kernel_text import PER_CPU
from kofferdam.rewriter import abi
from kofferdam.rewriter.emit.annotate import annotate
from kofferdam.rewriter.emit.editor import ObjectEditor, relative_row
from kofferdam.rewriter.emit.pieces import REL32
from kofferdam.rewriter.layouts.c_header import layouts_header
from kofferdam.rewriter.monitor.header import explain_failure, generate_header, plain_header
from kofferdam.rewriter.monitor.sources import (
    CTL,
    INCLUDE_PATH,
    KPATCH,
    LINKER_SCRIPT,
    POLICY_MODULE,
    SHARED_HEADERS,
    SOURCES,
    THIS_MODULE,
    Feature,
    kernel_sources,
    monitor_units,
    with_headers,
)
from kofferdam.rewriter.patching.module_patches import patch_monitor
from kofferdam.rewriter.patching.stubs import add_stub_symbol, install
from kofferdam.rewriter.plan.attach import add_gates, plan_attachment
from kofferdam.rewriter.plan.kernel import Plan
from kofferdam.rewriter.plan.kernel_patches import KernelPatches
from kofferdam.rewriter.rewrite import Rewritten
from kofferdam.rewriter.tables.sgt import encode_sgt
from kofferdam.rewriter.tables.views import encode_returns
from kofferdam.rewriter.tables.vmlinux import (
    encode_function_modules,
    encode_functions,
    encode_patches,
)
from kofferdam.sgt.table import Sgt
from kofferdam.sgt.views.classify import MonitorCalls
from kofferdam.support import cache, host
from kofferdam.support.errors import UnsupportedError

# What the unwind_hint macro of asm.h leaves.
HINT = re.compile(r"hint\.(\d+|framed)\.\d+")
FRAMED = -16
CALL = re.compile(r"(\w+)\(|\b(?:call|j\w+)\t(\w+)")

# The tests set this. Each release of gcc has new warnings, and none may stop a user's build.
WERROR_VARIABLE = "KOFFERDAM_WERROR"
COMMON_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-Wall",
    "-Wextra",
    # Before gcc 14, a call of an undeclared function would cut its result to 32 bits.
    "-Werror=implicit-function-declaration",
    f"-ffile-prefix-map={SOURCES}=.",
)
KERNEL_FLAGS = (
    *COMMON_FLAGS,
    *("-ffreestanding", "-nostdinc", "-U_FORTIFY_SOURCE", "-fno-pie", "-mcmodel=kernel"),
    *("-mno-red-zone", "-mgeneral-regs-only", "-mpreferred-stack-boundary=3"),
    *("-fno-stack-protector", "-fno-stack-clash-protection", "-fno-asynchronous-unwind-tables"),
    *("-fno-strict-aliasing", "-fno-strict-overflow", "-fno-delete-null-pointer-checks"),
    *("-fcf-protection=branch", "-mindirect-branch=thunk-extern", "-mindirect-branch-register"),
    *("-mindirect-branch-cs-prefix", "-fno-jump-tables", "-Wframe-larger-than=1024"),
    # So that a fact which the kernel lacks is never taken for 0.
    "-Werror=undef",
    # What annotate() needs in order to derive ORC.
    *("-fomit-frame-pointer", "-ffixed-rbp", "-fno-reorder-blocks-and-partition"),
)
# The generated headers, facts.h and layouts.h, lie in the working folder.
INCLUDE_FLAGS = ("-I.", *(f"-I{folder}" for folder in INCLUDE_PATH))
CTL_LIBRARIES = ("-ljansson", "-lmd")
# The gatekeeper is built with this for its identity, which is then made from the finished files.
NO_IDENTITY = hashlib.sha256(b"no identity yet").hexdigest()[:32]


@dataclass(frozen=True)
class Monitor:
    gatekeeper: bytes
    # None for a kernel without livepatches.
    kpatch: bytes | None
    # A policy module that lacks only its table.
    policy_template: bytes
    # Tells one gatekeeper from another on the target.
    identity: str
    calls: MonitorCalls


def werror() -> list[str]:
    return ["-Werror"] if os.environ.get(WERROR_VARIABLE) else []


def _identified(
    gatekeeper: bytes, kpatch: bytes | None, template: bytes, calls: MonitorCalls
) -> Monitor:
    """The identity follows from the bytes of the three modules, however they came about."""
    identity = cache.digest(gatekeeper, kpatch, template)[: len(NO_IDENTITY)]

    def named(image: bytes) -> bytes:
        return image.replace(NO_IDENTITY.encode(), identity.encode())

    return Monitor(named(gatekeeper), kpatch and named(kpatch), named(template), identity, calls)


def _describe_moved_code(kernel: Kernel, editor: ObjectEditor, patches: KernelPatches) -> None:
    own = {s.name: Place(s.section, s.value) for s in editor.symbols if s.section != elf.SHN_UNDEF}

    def resolve(target: Target) -> Target:
        if isinstance(target, Place):
            return abi.in_kernel(kernel, kernel.text.start + target.offset)
        if target.name == PER_CPU:
            return abi.in_kernel(kernel, kernel.address(PER_CPU) + target.addend)
        return own[target.name].plus(target.addend) if target.name in own else target

    install(editor, own["kd_moved"], patches.stubs, resolve)
    for patch, offset in patches.stubs.starts.items():
        function = kernel.symbol_at(kernel.text.start + patch.place.offset).name
        add_stub_symbol(editor, own["kd_moved"].plus(offset), function)
    # The monitor fills these rows in when it uses a slot.
    slots = (own["kd_slots"].plus(slot * abi.SLOT_BYTES) for slot in range(abi.SLOTS))
    rows = [slot.plus(row) for slot in slots for row in range(abi.SLOT_ROWS)]
    editor.append_rows(tables.ORC_ADDRESSES, map(relative_row, rows))
    editor.append_rows(tables.ORC_STATES, [(orc_format(kernel).encode(None), ())] * len(rows))


def _annotated(kernel: Kernel, linked: elf.Elf) -> ObjectEditor:
    """Do the work of objtool."""
    editor = ObjectEditor(linked)
    hints = {
        Place(symbol.section, symbol.value): FRAMED if match[1] == "framed" else int(match[1])
        for symbol in linked.symbols
        if (match := HINT.fullmatch(symbol.name))
    }
    annotate(editor, [linked.index(".text") or 0], orc_format(kernel), hints)
    return editor


def _bind(kernel: Kernel, linked: elf.Elf, editor: ObjectEditor | None = None) -> bytes:
    """Do the work of modpost, and resolve what the kernel does not export."""
    editor = editor or _annotated(kernel, linked)
    distances = {}
    for number, symbol in enumerate(linked.symbols):
        if (
            symbol.section != elf.SHN_UNDEF
            or not symbol.name
            or symbol.name.startswith("kofferdam_")
        ):
            continue
        export = kernel.exports.get(name := kernel.spelling(symbol.name))
        if export and not export.namespace:
            editor.symbols[number] = symbol._replace(name=name)
            continue
        explain_failure(kernel, name)
        target = abi.in_kernel(kernel, kernel.address(name))
        if isinstance(target, Place):
            editor.symbols[number] = symbol._replace(section=target.section, value=target.offset)
        else:
            distances[number] = target
    for index, relocations in linked.relocations.items():
        for offset, kind, number, addend in relocations:
            if number in distances:
                editor.relocate(Place(index, offset), kind, distances[number], addend)
    if "modversions" in kernel.vermagic.split():
        imports = [
            symbol.name
            for number, symbol in enumerate(editor.symbols)
            if symbol.section == elf.SHN_UNDEF and symbol.name and number not in distances
        ]
        editor.add_versions(
            {name: abi.crc_of(kernel, name) for name in ("module_layout", *imports)}
        )
    hints = (number for number, symbol in enumerate(linked.symbols) if HINT.fullmatch(symbol.name))
    return patch_monitor(kernel, editor.write(dropped_symbols=frozenset({*distances, *hints})))


def called_names() -> set[str]:
    """More than the functions that the monitor calls, but known before it is built."""
    found = (CALL.findall(path.read_text()) for path in kernel_sources())
    return {name for pairs in found for pair in pairs for name in pair}


def _calls_of(kernel: Kernel, linked: elf.Elf) -> MonitorCalls:
    index = linked.index(".text") or 0
    fields = {row.offset: row for row in linked.relocations[index]}
    found: dict[bool, set[int]] = {True: set(), False: set()}
    for op in filter(x86.is_direct_branch, Decoder(64, linked.sections[index].data)):
        if op.len > REL32 and (row := fields.get(op.next_ip - REL32)):
            name = kernel.spelling(linked.symbols[row.symbol].name)
            # Those counted from _stext are what a patched call led to, which the graph has.
            if linked.symbols[row.symbol].section == elf.SHN_UNDEF and name != "_stext":
                found[op.is_call_near].update(kernel.addresses(name))
    return MonitorCalls(frozenset(found[True] | found[False]), frozenset(found[False]))


def compile_units(kernel: Kernel, folder: Path, name: str, sources: Sequence[Path]) -> list[Path]:
    """Make an object file of each source of the module `name`, in a folder that has facts.h."""
    flags = [*KERNEL_FLAGS, *werror(), *INCLUDE_FLAGS, f'-DKD_MODULE_NAME="{name}"']
    if x86.RETURN_THUNK in kernel.exports:
        flags.append("-mfunction-return=thunk-extern")

    def compile_one(number: int, source: Path) -> Path:
        # Sources in different folders can have the same name.
        output = f"{name}-{number}-{source.name}.o"
        try:
            host.run("gcc", *flags, "-c", source, "-o", output, cwd=folder)
        except UnsupportedError as error:
            explain_failure(kernel, str(error))
            raise
        return folder / output

    with ThreadPoolExecutor() as pool:
        return list(pool.map(compile_one, range(len(sources)), sources))


def _link(kernel: Kernel, folder: Path, name: str, sources: Sequence[Path]) -> elf.Elf:
    # The linker records these names, so they must not have the folder's.
    objects = [path.name for path in compile_units(kernel, folder, name, sources)]
    host.run(
        "ld",
        "-r",
        "-z",
        "noexecstack",
        "--build-id=sha1",
        "-T",
        LINKER_SCRIPT,
        *objects,
        "-o",
        name,
        cwd=folder,
    )
    return elf.parse_elf((folder / name).read_bytes())


def build_monitor(
    kernel: Kernel,
    plan: Plan,
    sgt: Sgt,
    rewritten: Mapping[str, Rewritten],
    has_views: bool = False,
) -> Monitor:
    wanted = {
        Feature.STRICT: bool(sgt.routines),
        Feature.VIRTUAL_KEYS: bool(sgt.vkey_compartments),
        Feature.VIEWS: has_views,
        Feature.CREDS: bool(plan.credentials),
        Feature.SEALED_TABLES: plan.paging.is_sealed,
    }
    gatekeeper = [*monitor_units([feature for feature in Feature if wanted[feature]]), THIS_MODULE]
    kpatch, policy = [KPATCH, THIS_MODULE], [POLICY_MODULE, THIS_MODULE]
    texts = [path.read_text() for path in with_headers((*gatekeeper, KPATCH, POLICY_MODULE))]
    attachments = [plan_attachment(kernel, gates, plan) for gates in sgt.modules]
    files = {
        "sgt.bin": encode_sgt(kernel, sgt, rewritten, attachments),
        "moved.bin": bytes(plan.sequences.stubs.code),
    }
    files["buckets.bin"], files["functions.bin"] = encode_functions(kernel, sgt)
    files["planned.bin"], files["excuses.bin"] = encode_patches(plan.sequences)
    if len(sgt.files) < len(sgt.modules):
        files["function_modules.bin"] = encode_function_modules(kernel, sgt)
    if has_views:
        files["returns.bin"] = encode_returns(kernel)
    header = generate_header(kernel, plan, sgt, attachments, texts, files)

    with host.scratch() as folder:
        (folder / "facts.h").write_text(f'{header}#define KD_IDENTITY "{NO_IDENTITY}"\n')
        (folder / "layouts.h").write_text(layouts_header())
        for name, data in files.items():
            (folder / name).write_bytes(data)
        linked = _link(kernel, folder, abi.GATEKEEPER, gatekeeper)
        editor = _annotated(kernel, linked)
        _describe_moved_code(kernel, editor, plan.sequences)
        add_gates(kernel, editor, attachments)
        return _identified(
            _bind(kernel, linked, editor),
            _bind(kernel, _link(kernel, folder, abi.KPATCH, kpatch)) if plan.enable_patch else None,
            _bind(kernel, _link(kernel, folder, abi.POLICY, policy)),
            _calls_of(kernel, linked),
        )


def build_module(kernel: Kernel, name: str, sources: Sequence[Path]) -> bytes:
    """A small module that needs no gatekeeper, and so loads on the stock kernel too."""
    units = [*sources, THIS_MODULE]
    header = plain_header(kernel, (path.read_text() for path in with_headers(units)))
    with host.scratch() as folder:
        (folder / "facts.h").write_text(f'{header}#define KD_IDENTITY "{name}"\n')
        return _bind(kernel, _link(kernel, folder, name, units))


def build_static(sources: Sequence[Path], libraries: Sequence[str] = ()) -> bytes:
    """A program that runs on any x86-64 Linux, with nothing installed."""
    with host.scratch() as folder:
        options = (*COMMON_FLAGS, *werror(), "-D_GNU_SOURCE", "-static", "-s", "-o", "program")
        host.run("gcc", *options, *sources, *libraries, cwd=folder)
        return (folder / "program").read_bytes()


def build_ctl() -> bytes:
    options = (f"-iquote{SHARED_HEADERS}", f"-Wa,-I{CTL}", *CTL_LIBRARIES)
    return build_static(sorted(CTL.glob("*.[cS]")), options)
