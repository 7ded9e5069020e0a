"""Generate facts.h, which gives the monitor's C what it needs of the kernel and of the plan."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from kofferdam.kallsyms.btf import POINTER_SIZE
from kofferdam.kallsyms.kernel import EXPORT_FLAGS, Kernel
from kofferdam.lifter import x86
from kofferdam.lifter.modules.escapes import DATA_SECTIONS
from kofferdam.lifter.modules.stack import VARIADIC
from kofferdam.lifter.orc import orc_format
from kofferdam.lifter.vmlinux import conventions, hot_stores
from kofferdam.rewriter import abi
from kofferdam.rewriter.copier.helpers import helper_named
from kofferdam.rewriter.plan.attach import Attachment
from kofferdam.rewriter.plan.creds import IDENTITY, Credentials
from kofferdam.rewriter.plan.fingerprint import call_thunk_size
from kofferdam.rewriter.plan.kernel import (
    COPY_HOOKS,
    FREES,
    HANDOVER_HOOKS,
    HOOKS,
    PUT_OFF,
    STRICT_HOOKS,
    VMAP_HOOKS,
    Plan,
    Privilege,
)
from kofferdam.rewriter.plan.kernel_patches import When
from kofferdam.rewriter.tables import policy_module, vmlinux
from kofferdam.sgt import allocators, keys, rules
from kofferdam.sgt.table import FORMAT, GateKind, Sgt
from kofferdam.sgt.views.classify import Trait
from kofferdam.support.errors import UnsupportedError

# The C source asks for facts by using these names, so no list has to be kept in step with it.
REQUEST = re.compile(r"\b(OFFSET|SIZE|ENUM|HAS|GFP|OPTIONAL|OPTIONAL_SIZE|ARGUMENTS|RESULT)__(\w+)")
MEMBER = re.compile(r"(?<!define )\bMEMBER\((\w+), (\w+),")
SEPARATOR = re.compile(r"(?<=[a-zA-Z0-9])__")

# Per-CPU variables that some kernels keep in one structure.
HOT_VARIABLES = (
    ("current_task", "current_task"),
    ("__preempt_count", "preempt_count"),
    ("cpu_number", "cpu_number"),
)
LIMITS = [name for name in vars(rules) if name.startswith("MAX_")]


def _gfp_flag(kernel: Kernel, name: str) -> int:
    """GFP flags are macros, so BTF lacks them; but the kernel has a table for printing them."""
    table = kernel.address("gfpflag_names")
    for mask, text in struct.iter_unpack("<QQ", kernel.read(table, kernel.end_of(table) - table)):
        if not text:
            break
        if kernel.string(text).lstrip("_") == f"GFP_{name}":
            return int(mask)
    raise UnsupportedError(f"the kernel has no flag __GFP_{name}; it is not supported")


def _shape(kernel: Kernel, kind: str, function: str) -> int:
    """How many arguments a function takes, or how many bytes its result has."""
    for prototype in kernel.btf.prototypes(kernel.spelling(function)):
        return len(prototype.argument_sizes) if kind == "ARGUMENTS" else prototype.return_size
    raise UnsupportedError(f"the kernel's BTF has no {function}; it is not supported")


def _fact(kernel: Kernel, kind: str, name: str) -> int:
    if kind == "HAS":
        return bool(kernel.addresses(name))
    if kind == "GFP":
        return _gfp_flag(kernel, name)
    if kind in ("ARGUMENTS", "RESULT"):
        return _shape(kernel, kind, name)
    path = SEPARATOR.split(name)
    if kind == "OPTIONAL":
        value = kernel.btf.enumerator(*path)
        return -1 if value is None else value
    if kind == "OPTIONAL_SIZE":
        optional = kernel.btf.field(*path)
        return optional.size if optional else 0
    if kind == "ENUM":
        value = kernel.btf.enumerator(*path)
        if value is None:
            raise UnsupportedError(f"the kernel's BTF has no {path[1]}; it is not supported")
        return value
    field = kernel.field(*path)
    return field.offset if kind == "OFFSET" else field.size


def _module_regions(kernel: Kernel) -> Iterator[tuple[int, int]]:
    """For each allocation of a module: the offsets of its base and size."""
    memory = kernel.btf.field("module", "mem")
    if memory is None:
        for layout in ("core_layout", "init_layout"):
            base, size = (kernel.field("module", layout, name).offset for name in ("base", "size"))
            yield base, size
        return
    stride = kernel.field("module_memory").size
    base, size = (kernel.field("module_memory", name).offset for name in ("base", "size"))
    for start in range(memory.offset, memory.offset + memory.size, stride):
        yield start + base, start + size


def _module_text(kernel: Kernel) -> Iterator[tuple[str, int]]:
    """The offsets in struct module that give its text and its init text."""
    regions = list(_module_regions(kernel))
    for name, kind, layout in (
        ("TEXT", "MOD_TEXT", "core_layout"),
        ("INIT_TEXT", "MOD_INIT_TEXT", "init_layout"),
    ):
        if text_size := kernel.btf.field("module", layout, "text_size"):
            base, size = kernel.field("module", layout, "base").offset, text_size.offset
        else:
            base, size = regions[_fact(kernel, "ENUM", f"mod_mem_type__{kind}")]
        yield f"MODULE_{name}_BASE", base
        yield f"MODULE_{name}_SIZE", size


def _numbers(kernel: Kernel, plan: Plan) -> dict[str, int]:
    notes = kernel.address("__start_notes")
    build_id = kernel.read(notes, kernel.address("__stop_notes") - notes).find(
        bytes.fromhex(kernel.build_id)
    )
    if not kernel.build_id or build_id < 0:
        raise UnsupportedError("the kernel has no build ID, so a bundle could not be tied to it")
    flags = kernel.address("x86_cap_flags")
    return {
        **{f"KEY_{key.name}": key for key in keys.Key},
        **{f"GATE_{kind.name}": kind for kind in GateKind},
        **{f"MAY_{privilege.name}": privilege for privilege in Privilege},
        **{f"WAY_{way.name}": way for way in allocators.Way},
        "NO_ARGUMENT": allocators.NONE,
        "KEYS": keys.KEY_COUNT,
        "TARGET_BITS": abi.TARGET_BITS,
        "TARGET_HASH_FACTOR": abi.TARGET_HASH_FACTOR,
        **{f"HELPER_{name}": shift for name, shift in abi.HELPER_FIELDS.items()},
        **{f"EXTENT_{extent.name}": extent for extent in abi.Extent},
        **{f"FAILURE_{failure.name}": failure for failure in abi.Failure},
        **abi.CONSTANTS,
        **{f"STORE_{operation.name}": operation for operation in abi.Store},
        **{f"FORM_{form.name}": form for form in abi.Form},
        **dict(_module_text(kernel)),
        "KEY_FIRST_COMPARTMENT": keys.COMPARTMENT_KEYS.start,
        **{f"MEMORY_{memory.name}": memory for memory in rules.Memory},
        "RIGHTS_OPEN": keys.CORE_RIGHTS,
        "RIGHTS_MONITOR": keys.MONITOR_RIGHTS,
        **{name: getattr(rules, name) for name in LIMITS},
        **{f"NODE_{trait.name}": trait for trait in Trait},
        "DATA_SECTIONS": len(DATA_SECTIONS),
        "VARIADIC_SLOTS": VARIADIC,
        "SYSTEM_CALLS": rules.SYSTEM_CALLS,
        "NO_USER": rules.NO_USER,
        "MAX_STRICT": len(keys.COMPARTMENT_KEYS) // 2,
        "KEY_EVICTED": keys.EVICTION_KEY,
        "IS_VKEY": keys.IS_VKEY,
        "VKEY_SHIFT": keys.VKEY_SHIFT,
        "SGT_FORMAT": FORMAT,
        **{f"WHEN_{when.name}": when for when in When},
        "PLANNED_PATCHES": len(plan.traps)
        + len(plan.hooks)
        + len(plan.credentials.system_calls if plan.credentials else ())
        + sum(1 + (When.WITH_LABEL in p.when) for p in plan.sequences.planned),
        "PKS": plan.has_keys,
        "SEALS_TABLES": plan.paging.is_sealed,
        "SEALS_CREDS": plan.credentials is not None,
        "HOOKS_SETTERS": plan.paging.hooks_setters,
        "HOOKS_VMAP": any(hook.name in VMAP_HOOKS for hook in plan.hooks),
        "TRAPS": len(plan.traps),
        "PATCH_SIZE": abi.PATCH_SIZE,
        "SLOTS": abi.SLOTS,
        "SLOT_BYTES": abi.SLOT_BYTES,
        "SLOT_ROWS": abi.SLOT_ROWS,
        "ORC_CALL_FLAGS": orc_format(kernel).call_flags,
        "ORC_FRAMED_FLAGS": orc_format(kernel).framed_flags,
        "DIGEST_SIZE": abi.DIGEST_SIZE,
        "BUCKET_SHIFT": vmlinux.BUCKET_SHIFT,
        "FUNCTION_IS_HELPER": vmlinux.FUNCTION_IS_HELPER,
        "EXPORT_CRC": abi.EXPORT_CRC,
        "MODVERSIONS": "modversions" in kernel.vermagic.split(),
        "EXPORT_FLAGS": kernel.vmlinux.index(EXPORT_FLAGS) is not None,
        "REAL_TIME": "preempt_rt" in kernel.vermagic.split(),
        "HARDIRQ_OFFSET": conventions.hardirq_offset(kernel),
        "ODD_MEANS_JUMP": conventions.odd_means_jump(kernel),
        "HAS_KEXEC_PAGE": conventions.has_kexec_page(kernel),
        "STACK_CALL_SIZE": sum(kernel.end_of(a) - a for a in kernel.addresses("asm_call_on_stack")),
        "TRACING_BREAKS_STUFFING": conventions.tracing_breaks_stuffing(kernel),
        "CALL_THUNK_SIZE": call_thunk_size(kernel),
        "THREAD_SIZE": len(plan.idle_stack),
        "BUILD_ID_OFFSET": build_id,
        "CPU_FLAG_COUNT": (kernel.end_of(flags) - flags) // POINTER_SIZE,
    }


def _sizes(sgt: Sgt, attachments: Sequence[Attachment]) -> dict[str, int]:
    """Once a policy is in force, the monitor allocates nothing that protection depends on."""
    entries = sum(len(module.entries) for module in sgt.modules)
    exits = sum(len(module.exits) for module in sgt.modules)
    return {
        "MODULES": len(sgt.modules),
        "COMPARTMENTS": len(sgt.compartments),
        "VKEYS": len(sgt.vkey_compartments),
        "OWNERS": max([keys.KEY_COUNT, *(each.key + 1 for each in sgt.vkey_compartments)]),
        "KEY_FIRST_SHARED": sgt.shared_keys.start if sgt.vkey_compartments else keys.KEY_COUNT,
        "RIGHTS_EVICTED": keys.compartment_rights(keys.Key.HEAP) | sgt.denied_bits,
        # Each compartment has a dozen caches, and half of the rows stay free.
        "CACHE_BITS": max(32 * len(sgt.compartments), 1023).bit_length(),
        "STRICT": sum(bool(compartment.level) for compartment in sgt.compartments),
        "ROUTINES": len(sgt.routines),
        "RIGHTS_CORE": keys.CORE_RIGHTS | sgt.denied_bits,
        "RIGHTS_READER": keys.reader_rights(sgt.denied_bits),
        "SOFTWARE_COMPARTMENTS": sum(c.uses_software for c in sgt.compartments),
        "ENTRIES": entries,
        "EXITS": exits,
        # A power of two, with a row for each exit and for the checked stores of each compartment.
        "DEPARTURES": 1 << (exits + len(sgt.compartments)).bit_length(),
        "ALLOCATORS": sum(gate.serves_heap for module in sgt.modules for gate in module.exits),
        "CALLS": sum(len(attachment.calls) for attachment in attachments),
        "NAMED_GRANTS": sum(len(module.grants) for module in sgt.modules),
        "HOOK_BITS": (2 * (entries + rules.MAX_FUNCTIONS)).bit_length(),
    }


def _string(text: str) -> str:
    """A C string. The text comes from the kernel image, so every byte is escaped."""
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode("latin-1")) + '"'


def _each(rows: Iterable[Iterable[object]]) -> str:
    """The body of a macro that applies X to each row."""
    return "".join(f" \\\n\tX({', '.join(map(str, row))})" for row in rows)


def _helpers(kernel: Kernel) -> list[tuple[int, int]]:
    """The address and the description of each helper that software checks know, by address."""
    found = ((export.address, helper_named(name)) for name, export in kernel.exports.items())
    return sorted({address: helper.description for address, helper in found if helper}.items())


def _lists(kernel: Kernel, plan: Plan, is_strict: bool) -> dict[str, str]:
    def at(address: int) -> str:
        return f"_stext + {address - kernel.text.start:#x}"

    def span(addresses: range) -> tuple[str, str]:
        return at(addresses.start), at(addresses.stop)

    # kthread() ends in a call, whose return address is just past it.
    kthread = kernel.address("kthread")
    hooks = [hook for hook in plan.hooks if is_strict or hook.name not in STRICT_HOOKS]
    makers = {source.name for source in plan.paging.sources}
    for_software = plan.software_hooks
    creds, bodies = plan.credentials or Credentials(), plan.sequences.bodies
    identity = (kernel.field("cred", name) for name in (IDENTITY if plan.credentials else ()))
    return {
        "HOUSEKEEPERS": _each(map(span, plan.housekeepers if is_strict else ())),
        "TRAP_SITES": _each(
            (at(t.site), at(t.handler), t.trap.value, f"KD_TRAP_{t.trap.name}") for t in plan.traps
        ),
        "PUT_OFF": _each((name,) for name in PUT_OFF if any(h.name == name for h in hooks)),
        "HOOK_SITES": _each((at(h.site), at(h.target), h.name) for h in hooks),
        "SOFTWARE_SITES": _each(
            (at(h.site), at(h.target), h.name) for h in hooks if h.name in for_software
        ),
        "COPY_SITES": _each(
            (at(h.site), at(h.target), h.name) for h in hooks if h.name in COPY_HOOKS
        ),
        "PAGE_COUNTERS": _each(map(span, hot_stores.page_counters(kernel))),
        "HELPERS": _each((at(address), description) for address, description in _helpers(kernel)),
        "FILTER_MASKS": _each((mask,) for mask in abi.FILTER_MASKS),
        "TABLE_SOURCES": _each(plan.paging.sources),
        "TABLE_SITES": _each((at(h.site),) for h in hooks if h.name in makers),
        "CRED_SITES": _each((at(h.site),) for h in creds.hooks if h.name == "new_cred"),
        "CRED_BODIES": _each(bodies.items()),
        "CRED_OPENED": _each((name,) for name in creds.opened if name in bodies),
        "CRED_MAKERS": _each((code.start - kernel.text.start, len(code)) for code in creds.makers),
        "CRED_WRITERS": _each(
            (code.start - kernel.text.start, len(code)) for code in creds.writers
        ),
        "CRED_IDENTITY": _each((member.offset, member.size) for member in identity),
        "SYSTEM_CALL_SITES": _each(
            (at(c.site), at(c.target), c.name, number)
            for number, c in enumerate(creds.system_calls)
        ),
        "IRREPLACEABLE": _each(
            (_string(name), int(name in plan.paging.irreplaceable))
            for name in (*creds.irreplaceable, *plan.paging.irreplaceable)
        ),
        "TABLE_BATCHES": _each((name,) for name in plan.paging.batches),
        "USER_PAGES": _each(map(span, plan.paging.user_pages)),
        "HOOKED_FUNCTIONS": _each(
            (kernel.spelling(name), int(name in for_software))
            for name in (*HOOKS, *HANDOVER_HOOKS, *FREES)
        ),
        "CALLERS": _each((*span(c.code), int(c.privilege)) for c in plan.callers),
        "WRAPPED_READERS": _each((w.function, at(w.body)) for w in plan.wrappers),
        "WRAPPED_BATCH": _each((w.function, at(w.body)) for w in [plan.wrapped_batch] if w),
        "WRAPPED_ENABLE_PATCH": _each((w.function, at(w.body)) for w in [plan.enable_patch] if w),
        "PORT_INPUTS": _each((at(opcode),) for opcode in plan.port_inputs),
        "CORE_DATA": _each(map(span, plan.core_data)),
        "IDLE_STACK": _each([span(plan.idle_stack)]),
        "KTHREAD": _each([span(range(kthread, kernel.end_of(kthread) + 1))]),
        "MODULE_REGIONS": _each(_module_regions(kernel)),
    }


def _requested(kernel: Kernel, sources: Iterable[str]) -> dict[str, str]:
    """What the sources ask for, and what every module needs."""
    requests = set()
    for source in sources:
        requests.update(REQUEST.findall(source))
        for struct_name, member in MEMBER.findall(source):
            requests.update((kind, f"{struct_name}__{member}") for kind in ("OFFSET", "SIZE"))
    facts = {}
    for kind, name in sorted(requests):
        # The code that asks may be left out for this kernel. If not, it fails to build.
        with suppress(UnsupportedError):
            facts[f"{kind}__{name}"] = f"{_fact(kernel, kind, name):d}"
    return {
        **facts,
        "KD_RETURN_THUNK": f"{x86.RETURN_THUNK in kernel.exports:d}",
        "KD_VERMAGIC": _string(kernel.vermagic),
    }


def explain_failure(kernel: Kernel, message: str) -> None:
    """If a compiler's message is about a fact that the kernel lacks, say which."""
    for kind, name in REQUEST.findall(message):
        _fact(kernel, kind, name)


def _defining(macros: Mapping[str, str]) -> str:
    return "#pragma once\n" + "".join(f"#define {name} {body}\n" for name, body in macros.items())


def plain_header(kernel: Kernel, sources: Iterable[str]) -> str:
    """facts.h for a module that is no part of the monitor."""
    return _defining(_requested(kernel, sources))


def generate_header(
    kernel: Kernel,
    plan: Plan,
    sgt: Sgt,
    attachments: Sequence[Attachment],
    sources: Iterable[str],
    files: Mapping[str, bytes],
) -> str:
    """`files` are the binary tables that the monitor's tables/data.S includes."""
    macros = _requested(kernel, sources)
    returns = files.get("returns.bin", b"")
    numbers = (
        _numbers(kernel, plan)
        | _sizes(sgt, attachments)
        | {
            "FUNCTIONS": len(files["functions.bin"]) // 2,
            "BUILT_IN": "function_modules.bin" in files,
            "RETURNS": len(returns) // 4,
            "VIEWS": bool(returns),
            "POLICY_BYTES": policy_module.largest_table(sgt, bool(returns)),
        }
    )
    macros |= {f"KD_{name}": f"{int(value):#x}" for name, value in numbers.items()}
    lists = _lists(kernel, plan, bool(sgt.routines))
    macros |= {f"KD_{name}(X)": body for name, body in lists.items()}
    for symbol, member in HOT_VARIABLES:
        hot = kernel.btf.field("pcpu_hot", member)
        place = macros[f"KD_{member.upper()}_PLACE"] = f"pcpu_hot + {hot.offset}" if hot else symbol
        macros[f"KD_{member.upper()}"] = f'"{place}"'
    macros["KD_BUILD_ID"] = _string(bytes.fromhex(kernel.build_id).decode("latin-1"))
    macros["KD_KPATCH_NAME"] = _string(abi.KPATCH)
    macros["KD_DESCRIPTOR_SYMBOL"] = _string(abi.DESCRIPTOR_SYMBOL)
    macros["KD_COPY_SYMBOL"] = _string(abi.COPY_SYMBOL)
    return _defining(macros)
