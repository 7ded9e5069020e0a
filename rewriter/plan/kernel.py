"""The patch plan for vmlinux: which calls the monitor takes over, and who may do what."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, IntFlag
from typing import NamedTuple

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.code import PREFIX_SYMBOLS
from kofferdam.lifter.modules.stack import prototype_slots
from kofferdam.lifter.vmlinux.core import CALL_SIZE, CoreCode
from kofferdam.lifter.vmlinux.kernel_data import core_data, idle_stack
from kofferdam.rewriter.plan.creds import Credentials, plan_credentials
from kofferdam.rewriter.plan.kernel_patches import KernelPatches, plan_sequences
from kofferdam.rewriter.plan.paging import MAPS_MANY, HookSite, Paging, plan_paging
from kofferdam.support.errors import UnsupportedError


class Trap(Enum):
    """How the monitor wraps a handler. Each is a macro in the monitor's trap/entry.S."""

    PLAIN = "plain"
    PAGE_FAULT = "page_fault"
    DEBUG = "debug"
    # An NMI or machine check can interrupt a single step, which must then continue.
    UNMASKABLE = "unmaskable"
    # The handler reads code if the kernel trapped, and may be on a stack that cannot nest.
    READER = "reader"
    # Like READER; guards also raise this trap.
    INVALID_OP = "invalid_op"


HANDLER = re.compile(r"(\w+_)?exc_\w+|sysvec_\w+|(common|spurious)_interrupt")
TRAPS = {
    "exc_page_fault": Trap.PAGE_FAULT,
    "exc_debug": Trap.DEBUG,
    "exc_nmi": Trap.UNMASKABLE,
    "exc_machine_check": Trap.UNMASKABLE,
    "exc_double_fault": Trap.READER,
    "exc_invalid_op": Trap.INVALID_OP,
}

# Every call of these goes to the gatekeeper's kd_hook_NAME instead.
HOOKS = (
    "__switch_to_asm",
    "arch_ftrace_update_trampoline",
    "change_page_attr_set_clr",
    "cpu_startup_entry",
    "cr4_init",
    "ftrace_replace_code",
    "remove_vm_area",
)

# Hooked like HOOKS, if the kernel has them.
HANDOVER_HOOKS = ("machine_kexec", "swsusp_arch_resume", "swsusp_arch_suspend", "syscore_resume")
# Also hooked if present. If a livepatch's call bypasses one, no protection is silently lost.
CODE_HOOKS = (
    "arch_static_call_transform",
    "bpf_int_jit_compile",
    "jump_label_text_reserved",
    "stack_trace_save_tsk_reliable",
)

# Hooks that give a new mapping its pages' keys. Kernels have one or the other of VMAP_HOOKS.
VMAP_HOOKS = ("vmap_small_pages_range_noflush", "map_kernel_range_noflush")
ALIAS_HOOKS = (*VMAP_HOOKS, "ioremap_page_range")

# Hooked only for a bundle with private stacks. PUT_OFF functions are skipped on such a stack. The
# unwinder calls get_stack_info to learn which stack an address is on.
PUT_OFF = ("preempt_schedule", "preempt_schedule_notrace", "rcu_read_unlock_special")
STRICT_HOOKS = (*PUT_OFF, "get_stack_info")

# Every page is freed by one of these functions. Tail calls of them are hooked too.
FREES = ("__free_pages_ok", "free_unref_page", "free_unref_page_list", "free_unref_folios")
# The slab allocator gets its pages in these functions; their page-allocator calls are hooked.
NEW_SLAB = "allocate_slab"
PAGE_USERS = re.compile(rf"{NEW_SLAB}|_*kmalloc_large_node(_noprof)?")
PAGE_SOURCES = ("alloc_pages", "__alloc_pages", "alloc_frozen_pages", "__alloc_frozen_pages")

# Software checks need the hooks that keep the owners of pages right, besides those for page tables.
SOFTWARE_HOOKS = (
    *("change_page_attr_set_clr", "remove_vm_area", NEW_SLAB, *FREES, *PAGE_SOURCES, *ALIAS_HOOKS),
)
# These tell kprobes and livepatches about checked copies, for as long as a task can be in one.
COPY_HOOKS = ("jump_label_text_reserved", "stack_trace_save_tsk_reliable")

# These read much code, or read it often. The runtime kpatch opens the code key for the whole call.
WRAPPED_READERS = (
    "__text_poke",
    "arch_jump_label_transform_queue",
    "arch_prepare_kprobe",
    "arch_prepare_optimized_kprobe",
    "arch_static_call_transform",
    "bpf_arch_text_poke",
    "bpf_prog_get_info_by_fd",
    "read_kcore",
    "read_kcore_iter",
    "smp_text_poke_batch_finish",
    "swsusp_save",
    "text_poke_bp_batch",
)

# Code may be read, one access at a time, while one of these is on the stack. A reader that ends
# in a tail call is no longer there, so its callee must be listed too.
READERS = re.compile(
    "|".join(WRAPPED_READERS)
    + r"""
    | text_poke\w* | smp_text_poke\w* | __jump_label_patch | arch_jump_entry_size
    | __static_call_(validate|transform|fixup) | arch_ftrace_(update_trampoline|trampoline_func)
    | ftrace_(verify_code|replace_code|make_nop|make_call|modify_call|bug|update_ftrace_func)
    | (un)?register_k(ret)?probes? | arch_adjust_kprobe_addr | kprobe_on_func_entry
    | kprobe_int3_handler | arch_(un)?optimize_kprobes? | get_entry_ip
    | apply_(alternatives|retpolines|returns|seal_endbr|relocate_add) | clear_relocate_add
    | alternatives_(enable_smp|smp_module_add) | callthunks_patch_module_calls
    | its_(allocate_thunk|fini_mod) | bpf_(int_jit_compile|jit_free|prog_pack_free)
    | bpf_jit_binary_(pack_)?free | bpf_prog_kallsyms_add | bpf_arch_poke_desc_update
    | arch_(prepare_bpf_trampoline|bpf_trampoline_size) | search_bpf_extables | fixup_exception
    | is_valid_bugaddr | show_opcodes | is_prefetch | exc_general_protection | get_kernel_gp_address
    | addr_from_call | __bpf_arch_text_poke | perf_event_text_poke\w* | is_copy_from_user
    | mce_severity\w* | (get_)?branch_type(_fused)? | intel_pmu_pebs_fixup_ip
    | machine_kexec(_prepare)? | swsusp_arch_resume
    """,
    re.VERBOSE,
)

# The kernel runs these functions in the middle of any code, with that code's rights. Their writes
# to the core's data are emulated or single-stepped, one at a time.
INTERPOSERS = re.compile(
    r"""
      ftrace_(regs_)?call(er)?\w* | (arch_)?ftrace_ops_(list|assist)_func | ftrace_graph_func
    | _*ftrace_return_to_handler | prepare_ftrace_return | optimized_callback
    | arch_rethook_trampoline_callback | trampoline_handler
    | __schedule | preempt_schedule\w*
    | rcu_read_unlock_special | _?printk | __warn_printk | panic
    """,
    re.VERBOSE,
)

# With sealed page tables, POKERS may map code as writable, and LINKERS may link a page table that
# did not come from the monitor's pool.
POKERS = re.compile(r"__text_poke|apply_retpolines|its_allocate_thunk")
LINKERS = re.compile(
    r"handle_mm_fault|vmemmap_populate\w*|_*kernel_physical_mapping_init|init_espfix_ap"
)
# Skipping a CR3 load here would run the next task in the previous task's address space.
SWITCHERS = re.compile(r"switch_mm_irqs_off")

# The slab allocator and RCU keep words of their own inside objects, private ones too.
HOUSEKEEPERS = re.compile(
    r"""
      \w*(slab|kmem_cache|kmalloc|krealloc|freelist|_partials)\w* | kv?free(_sensitive)?
    | _*(kvfree_)?call_rcu\w* | kv?free_rcu\w* | rcu_(seg)?cblist_\w+ | rcu_(do_batch|core)
    """,
    re.VERBOSE,
)

# `mov function_trace_op(%rip), %rdx`, which ftrace copies into each of its trampolines.
FTRACE_LOADS = (
    ("ftrace_caller", "ftrace_caller_op_ptr"),
    ("ftrace_regs_caller", "ftrace_regs_caller_op_ptr"),
)
FTRACE_LOAD = b"\x48\x8b\x15"


class Privilege(IntFlag):
    READER = 1
    INTERPOSER = 2
    POKER = 4
    LINKER = 8
    SWITCHER = 16


PRIVILEGED = {
    Privilege.READER: READERS,
    Privilege.INTERPOSER: INTERPOSERS,
    Privilege.POKER: POKERS,
    Privilege.LINKER: LINKERS,
    Privilege.SWITCHER: SWITCHERS,
}


class Sealing(NamedTuple):
    """The part of a policy's [seal] that is built into the gatekeeper."""

    page_tables: bool = False
    credentials: bool = True


class TrapSite(NamedTuple):
    site: int
    handler: int
    trap: Trap


class Caller(NamedTuple):
    code: range
    privilege: Privilege


class Wrapper(NamedTuple):
    function: str
    # Past the ftrace site, where the function can be entered without coming back to the wrapper.
    body: int


@dataclass(frozen=True)
class Plan:
    traps: tuple[TrapSite, ...]
    hooks: tuple[HookSite, ...]
    callers: tuple[Caller, ...]
    wrappers: tuple[Wrapper, ...]
    # None if the kernel has no livepatches, and so no runtime kpatch.
    enable_patch: Wrapper | None
    core_data: tuple[range, ...]
    idle_stack: range
    sequences: KernelPatches
    port_inputs: tuple[int, ...]
    housekeepers: tuple[range, ...]
    paging: Paging
    wrapped_batch: Wrapper | None
    # None unless credentials are sealed.
    credentials: Credentials | None

    @property
    def has_keys(self) -> bool:
        return bool(self.traps)

    @property
    def software_hooks(self) -> set[str]:
        return {*SOFTWARE_HOOKS, *(source.name for source in self.paging.sources)}

    def without_keys(self) -> Plan:
        """The part that software checks need."""
        names = {*self.software_hooks, *COPY_HOOKS}
        hooks = tuple(hook for hook in self.hooks if hook.name in names)
        return replace(self, traps=(), hooks=hooks, sequences=KernelPatches(), credentials=None)


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what}; this kernel is not supported")


def _traps(core: CoreCode) -> tuple[TrapSite, ...]:
    kernel = core.kernel
    text = kernel.between("__entry_text_start", "__entry_text_end")
    found = {}
    for site, target in core.calls_in(text):
        name = kernel.symbol_at(target).name
        if HANDLER.fullmatch(name):
            found[TrapSite(site, target, TRAPS.get(name, Trap.PLAIN))] = name
    # A handler that is left out would run with the rights of whatever it interrupts.
    stubs = {s.name.removeprefix("asm_") for s in kernel.symbols if s.address in text}
    for name in sorted({*filter(HANDLER.fullmatch, stubs), "exc_page_fault", "exc_debug"}):
        if (
            kernel.addresses(name)
            and kernel.address(name) not in text
            and name not in found.values()
        ):
            raise _unsupported(f"the entry code has no plain call of {name}")
    return tuple(found)


def _hooks(core: CoreCode) -> Iterator[HookSite]:
    optional = (*CODE_HOOKS, *STRICT_HOOKS, *ALIAS_HOOKS)
    for name in (*HOOKS, *filter(core.kernel.addresses, (*HANDOVER_HOOKS, *optional))):
        sites = list(core.calls_to(address := core.kernel.address(name)))
        if name in (*PUT_OFF, *ALIAS_HOOKS, "cpu_startup_entry"):
            sites = [op.ip for op in core.branches_to(address) if op.len == CALL_SIZE]
        if not sites and name not in optional:
            raise _unsupported(f"the kernel has no plain call of {name}")
        yield from (HookSite(site, address, name) for site in sites)


def _heap_hooks(core: CoreCode) -> Iterator[HookSite]:
    kernel = core.kernel
    for name in (NEW_SLAB, *filter(kernel.addresses, FREES)):
        for op in core.branches_to(kernel.address(name)):
            if op.len != CALL_SIZE:
                raise _unsupported(f"the kernel reaches {name} by a short or conditional jump")
            yield HookSite(op.ip, op.near_branch_target, name)
    sources = {kernel.address(name): name for name in filter(kernel.addresses, PAGE_SOURCES)}
    for address, _, name in kernel.symbols:
        if address in kernel.text and PAGE_USERS.fullmatch(name):
            for site, target in core.calls_in(range(address, kernel.end_of(address))):
                if target in sources:
                    yield HookSite(site, target, sources[target])


def _callers(kernel: Kernel) -> Iterator[Caller]:
    for address, _, name in kernel.symbols:
        if address in kernel.text:
            original = name.partition(".")[0]
            if held := sum(p.value for p, names in PRIVILEGED.items() if names.fullmatch(original)):
                yield Caller(range(address, kernel.end_of(address)), Privilege(held))


def _wrapper(core: CoreCode, name: str) -> Wrapper | None:
    addresses = core.kernel.addresses(name)
    if len(addresses) != 1 or prototype_slots(core.kernel.btf.prototypes(name)) != 0:
        return None
    body = core.body_after_ftrace(addresses[0])
    return None if body is None else Wrapper(name, body)


def plan_kernel(core: CoreCode, sealing: Sealing) -> Plan:
    kernel = core.kernel
    if not kernel.addresses("ftrace_regs_caller"):
        raise _unsupported("the kernel is built without CONFIG_DYNAMIC_FTRACE, which hooks need")
    enable_patch = _wrapper(core, "klp_enable_patch")
    if enable_patch is None and kernel.addresses("klp_enable_patch"):
        raise _unsupported("klp_enable_patch has no ftrace site")
    if any(kernel.read(kernel.address(load), 3) != FTRACE_LOAD for _, load in FTRACE_LOADS):
        raise _unsupported("ftrace's trampolines are of an unknown form")
    paging = plan_paging(core, sealing.page_tables)
    traps, hooks = _traps(core), (*_hooks(core), *_heap_hooks(core), *paging.hooks)
    credentials = plan_credentials(core) if sealing.credentials else None
    hooks += credentials.hooks if credentials else ()
    calls = (*traps, *hooks, *(credentials.system_calls if credentials else ()))
    return Plan(
        traps=traps,
        hooks=hooks,
        callers=tuple(_callers(kernel)),
        wrappers=tuple(filter(None, (_wrapper(core, name) for name in WRAPPED_READERS))),
        enable_patch=enable_patch,
        core_data=core_data(kernel),
        idle_stack=idle_stack(kernel),
        sequences=plan_sequences(kernel, [site for site, *_ in calls], credentials),
        port_inputs=tuple(core.port_inputs()),
        credentials=credentials,
        paging=paging,
        wrapped_batch=_wrapper(core, MAPS_MANY) if paging.hooks_setters else None,
        housekeepers=tuple(
            range(address, kernel.end_of(address))
            for address, _, name in kernel.symbols
            if address in kernel.text and HOUSEKEEPERS.fullmatch(name.partition(".")[0])
            if not name.startswith(PREFIX_SYMBOLS)
        ),
    )
