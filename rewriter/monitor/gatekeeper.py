"""Build a bundle's gatekeeper, its runtime kpatch, and the template of its policy module."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache as cache_of
from pathlib import Path

from iced_x86 import Decoder

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.module import Place, Target
from kofferdam.lifter.orc import orc_format
from kofferdam.lifter.vmlinux.kernel_text import PER_CPU
from kofferdam.rewriter import abi
from kofferdam.rewriter.emit.editor import ObjectEditor, relative_row
from kofferdam.rewriter.emit.pieces import REL32
from kofferdam.rewriter.layouts.c_header import layouts_header
from kofferdam.rewriter.monitor.build import annotated, bind, compile_units, link, link_objects
from kofferdam.rewriter.monitor.header import generate_header
from kofferdam.rewriter.monitor.sources import (
    KPATCH,
    POLICY_MODULE,
    THIS_MODULE,
    Feature,
    kernel_sources,
    monitor_units,
    with_headers,
)
from kofferdam.rewriter.patching.stubs import add_stub_symbol, install
from kofferdam.rewriter.plan.attach import Attachment, add_gates, plan_attachment, verify_gates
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

SEPARATE_SECTIONS = ("-ffunction-sections", "-fdata-sections")
# What the gatekeeper without keys is used by, besides the sections that module.lds keeps.
ROOTS = ("__this_module", "kd_unbound", "kd_attached_gates")
WORD = re.compile(r"\w+")
# The gatekeeper is built with this for its identity, which is then made from the finished files.
NO_IDENTITY = hashlib.sha256(b"no identity yet").hexdigest()[:32]
CALL = re.compile(r"(\w+)\(|\b(?:call|j\w+)\t(\w+)")


@dataclass(frozen=True)
class Monitor:
    gatekeeper: bytes
    # The same for software checks alone, if the bundle can have those.
    without_keys: bytes | None
    # None for a kernel without livepatches.
    kpatch: bytes | None
    # A policy module that lacks only its table.
    policy_template: bytes
    # Tells one gatekeeper from another on the target.
    identity: str
    calls: MonitorCalls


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


class _Gatekeepers:
    """Builds a bundle's gatekeeper, and then one without keys from mostly the same objects."""

    def __init__(
        self,
        kernel: Kernel,
        sgt: Sgt,
        attachments: Sequence[Attachment],
        files: Mapping[str, bytes],
        folder: Path,
    ) -> None:
        self.kernel, self.sgt, self.attachments, self.folder = kernel, sgt, attachments, folder
        self.files, self._header = dict(files), ""

    def _units(self, plan: Plan) -> list[Path]:
        wanted = {
            Feature.STRICT: bool(self.sgt.routines),
            Feature.VIRTUAL_KEYS: bool(self.sgt.vkey_compartments),
            Feature.VIEWS: "returns.bin" in self.files,
            Feature.CREDS: bool(plan.credentials),
            Feature.SEALED_TABLES: plan.paging.is_sealed,
        }
        return [*monitor_units([feature for feature in Feature if wanted[feature]]), THIS_MODULE]

    def _write_inputs(self, plan: Plan) -> str:
        """Returns the text of facts.h."""
        self.files["moved.bin"] = bytes(plan.sequences.stubs.code)
        self.files["planned.bin"], self.files["excuses.bin"] = encode_patches(plan.sequences)
        sources = with_headers((*self._units(plan), KPATCH, POLICY_MODULE))
        texts = [path.read_text() for path in sources]
        header = generate_header(self.kernel, plan, self.sgt, self.attachments, texts, self.files)
        (self.folder / "facts.h").write_text(f'{header}#define KD_IDENTITY "{NO_IDENTITY}"\n')
        (self.folder / "layouts.h").write_text(layouts_header())
        for name, data in self.files.items():
            (self.folder / name).write_bytes(data)
        return header

    def _finish(self, linked: elf.Elf, plan: Plan) -> bytes:
        editor = annotated(self.kernel, linked)
        if plan.has_keys:
            _describe_moved_code(self.kernel, editor, plan.sequences)
        add_gates(self.kernel, editor, self.attachments)
        return bind(self.kernel, linked, editor, has_keys=plan.has_keys)

    def with_keys(self, plan: Plan) -> tuple[bytes, MonitorCalls]:
        self._header = self._write_inputs(plan)
        linked = link(self.kernel, self.folder, abi.GATEKEEPER, self._units(plan))
        return self._finish(linked, plan), _calls_of(self.kernel, linked)

    def without_keys(self, plan: Plan) -> bytes:
        """Compile again what names a fact that differs, and let the linker drop what is unused."""
        before, after = (
            set(text.split("#define ")) for text in (self._header, self._write_inputs(plan))
        )
        changed = {WORD.findall(definition)[0] for definition in after - before}
        units, words = self._units(plan), cache_of(lambda path: set(WORD.findall(path.read_text())))
        stale = [unit for unit in units if any(changed & words(p) for p in with_headers([unit]))]
        compile_units(self.kernel, self.folder, abi.GATEKEEPER, stale, *SEPARATE_SECTIONS)
        roots = (f"--undefined={name}" for name in ROOTS)
        linked = link_objects(self.folder, abi.GATEKEEPER, units, "--gc-sections", *roots)
        return self._finish(linked, plan)


def build_monitor(
    kernel: Kernel,
    plan: Plan,
    sgt: Sgt,
    rewritten: Mapping[str, Rewritten],
    has_views: bool = False,
    *,
    for_software: bool = False,
) -> Monitor:
    """With `for_software`, also build a gatekeeper that lacks the parts which serve keys."""
    attachments = [plan_attachment(kernel, gates, plan) for gates in sgt.modules]
    verify_gates(attachments)
    files = {"sgt.bin": encode_sgt(kernel, sgt, rewritten, attachments)}
    files["buckets.bin"], files["functions.bin"] = encode_functions(kernel, sgt)
    if len(sgt.files) < len(sgt.modules):
        files["function_modules.bin"] = encode_function_modules(kernel, sgt)
    if has_views:
        files["returns.bin"] = encode_returns(kernel)

    with host.scratch() as folder:

        def small_module(name: str, source: Path) -> bytes:
            return bind(kernel, link(kernel, folder, name, [source, THIS_MODULE]))

        gatekeepers = _Gatekeepers(kernel, sgt, attachments, files, folder)
        gatekeeper, calls = gatekeepers.with_keys(plan)
        kpatch = small_module(abi.KPATCH, KPATCH) if plan.enable_patch else None
        template = small_module(abi.POLICY, POLICY_MODULE)
        without_keys = gatekeepers.without_keys(plan.without_keys()) if for_software else None

    # The identity follows from the modules' bytes, however they came about.
    identity = cache.digest(gatekeeper, kpatch, template)[: len(NO_IDENTITY)]

    def named(image: bytes) -> bytes:
        return image.replace(NO_IDENTITY.encode(), identity.encode())

    others = without_keys and named(without_keys), kpatch and named(kpatch), named(template)
    return Monitor(named(gatekeeper), *others, identity, calls)
