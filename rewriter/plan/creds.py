"""The part of the plan that seals credentials: who may write them, and how to avoid faults."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.vmlinux.core import CALL_SIZE, CoreCode
from kofferdam.lifter.vmlinux.credentials import FREE, PREPARERS, CredCode, Use
from kofferdam.rewriter.plan.paging import HookSite
from kofferdam.support.errors import UnsupportedError

ALLOCATORS = (*PREPARERS, "cred_alloc_blank")
# These functions are diverted at their start to the gatekeeper's kd_hook_NAME.
DIVERTED = (*ALLOCATORS, "commit_creds", "copy_creds", "exit_creds", FREE)
# Diverted like DIVERTED, if the kernel has them.
OPTIONAL = ("key_change_session_keyring",)
# The hooks of these only open the sealed key, to save faults, so bypassing one is harmless.
OPENED = ("cap_bprm_creds_from_file", "cap_task_fix_setuid")
# Hooked like OPENED, but at its call sites: it begins with a call, which cannot be moved.
EXEC = "prepare_exec_creds"
# Functions that fill in a cred, besides those that prepare or commit one.
FILLERS = ("userns_install", "create_user_ns", "set_cred_ucounts", "bprm_fill_uid")
SYSTEM_CALLS = ("do_syscall_64",)
SYSTEM_CALLS_32 = (
    *("do_fast_syscall_32", "do_SYSENTER_32", "do_int80_syscall_32"),
    *("int80_emulation", "do_int80_emulation"),
)
# The fields of struct cred that say who a task is, and what it may do.
IDENTITY = (
    *("uid", "gid", "suid", "sgid", "euid", "egid", "fsuid", "fsgid", "securebits"),
    *("cap_inheritable", "cap_permitted", "cap_effective", "cap_bset", "cap_ambient"),
    *("user_ns", "group_info"),
)


@dataclass(frozen=True)
class Credentials:
    hooks: tuple[HookSite, ...] = ()
    # Calls in the entry code, each with the name of its macro in creds/entry.S.
    system_calls: tuple[HookSite, ...] = ()
    # For each hooked function, the address just after its ftrace site.
    entries: Mapping[str, int] = field(default_factory=dict)
    opened: tuple[str, ...] = ()
    stores: Mapping[int, Use] = field(default_factory=dict)
    # The code that may write an uncommitted cred. `makers` allocate or commit one; `writers` are
    # all the other functions.
    makers: tuple[range, ...] = ()
    writers: tuple[range, ...] = ()
    # A livepatch of one of these functions would bypass the monitor.
    irreplaceable: tuple[str, ...] = ()


def unsealable(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"credentials cannot be sealed in this kernel: {what}; "
        "put credentials = false under [seal] in the policy"
    )


def _calls(core: CoreCode, callers: Collection[int], callee: str, hook: str) -> list[HookSite]:
    target = core.kernel.address(callee)
    found = [op for f in callers for op in core.instructions(f) if op.near_branch_target == target]
    if not found or any(op.len != CALL_SIZE for op in found):
        raise unsealable(f"their calls of {callee} are of an unknown form")
    return [HookSite(op.ip, target, hook) for op in found]


def _system_calls(core: CoreCode) -> Iterator[HookSite]:
    kernel = core.kernel
    calls = list(core.calls_in(kernel.between("__entry_text_start", "__entry_text_end")))
    for names, macro in ((SYSTEM_CALLS, "system_call"), (SYSTEM_CALLS_32, "system_call_32")):
        targets = {address for name in names for address in kernel.addresses(name)}
        yield from (HookSite(site, target, macro) for site, target in calls if target in targets)


def _with_parts(kernel: Kernel, functions: Collection[int], names: Collection[str]) -> set[int]:
    """The addresses of `functions` and `names`, with their clones and cold parts."""
    wanted = {*names, *(kernel.symbol_at(address).name.partition(".")[0] for address in functions)}
    symbols = (symbol for symbol in kernel.symbols if symbol.address in kernel.text)
    return {symbol.address for symbol in symbols if symbol.name.partition(".")[0] in wanted}


def _extents(kernel: Kernel, functions: Collection[int]) -> tuple[range, ...]:
    return tuple(range(address, kernel.end_of(address)) for address in sorted(functions))


def _body(core: CoreCode, name: str) -> int | None:
    addresses = core.kernel.addresses(name)
    return core.body_after_ftrace(addresses[0]) if len(addresses) == 1 else None


def plan_credentials(core: CoreCode) -> Credentials:
    kernel = core.kernel
    if kernel.btf.field("cred", "subscribers"):
        raise unsealable("CONFIG_DEBUG_CREDENTIALS makes it write to those in use")
    entries = {}
    for name in (*DIVERTED, *filter(kernel.addresses, OPTIONAL)):
        if (body := _body(core, name)) is None:
            raise unsealable(f"it has no function {name} with an ftrace site")
        entries[name] = body
    opened = {name: body for name in OPENED if (body := _body(core, name))}
    system_calls = tuple(_system_calls(core))
    if not any(site.name == "system_call" for site in system_calls):
        raise unsealable(f"the entry code has no plain call of {SYSTEM_CALLS[0]}")

    code = CredCode(core)
    hooked = _with_parts(kernel, (), (*entries, *opened, EXEC))
    makers = _with_parts(kernel, (), (*ALLOCATORS, "commit_creds"))
    releasers = code.releasers()
    fillers = code.callers(*ALLOCATORS, "commit_creds")
    stores = dict.fromkeys(code.fillings(), Use.OTHER) | code.counts()
    return Credentials(
        hooks=(
            *_calls(core, sorted(hooked), "kmem_cache_alloc", "new_cred"),
            *_calls(core, kernel.addresses(FREE), "kmem_cache_free", "free_cred"),
            *_calls(core, sorted(releasers), "call_rcu", "retire_cred"),
            *_calls(core, sorted(code.callers(EXEC)), EXEC, EXEC),
        ),
        system_calls=system_calls,
        entries=entries | opened,
        opened=tuple(opened),
        stores={
            place: use
            for place, use in sorted(stores.items())
            if kernel.symbol_at(place).address not in hooked
        },
        makers=_extents(kernel, makers),
        writers=_extents(kernel, (hooked | _with_parts(kernel, fillers, FILLERS)) - makers),
        irreplaceable=tuple(sorted({*entries, *(kernel.symbol_at(f).name for f in releasers)})),
    )
