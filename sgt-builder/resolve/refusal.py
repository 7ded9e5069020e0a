"""Which calls can be refused, and what the caller gets instead."""

from __future__ import annotations

import errno
import re

from kofferdam.lifter.modules.crossings import Route, module_btf
from kofferdam.lifter.modules.imports import Providers
from kofferdam.lifter.modules.returns import Shows, results_of
from kofferdam.lifter.modules.signatures import Returns, Signature, signatures
from kofferdam.sgt.table import ExitGate, ModuleGates

# Functions that are never refused, by reason. Names are matched without leading underscores.
VITAL = {
    "takes or releases a lock, or marks a critical section": r"""
          (?!\w*_lock_file)(\w+_)?(un|try)?lock(_\w+)? | (raw_)?spin_\w+ | queued_\w+_slowpath
        | (percpu_)?(down|up)(_read|_write)?(_(killable|interruptible|timeout|non_owner))?
        | downgrade_write | rtnl_is_locked | release_sock | local_bh_\w+ | preempt_\w+
        | migrate_(en|dis)able | (en|dis)able_irq\w* | kernel_fpu_\w+ | do_once_\w+
        | blk_mq_(un)?(freeze|quiesce)_\w+ | blk_(start|finish)_plug | napi_(en|dis)able\w*
        | mnt_drop_write\w* | rhashtable_walk_(enter|start_check|stop|exit)
        """,
    "is part of RCU": r"(\w+_)?s?rcu_(read|barrier|irq|all)\w* | (\w+_)?call_s?rcu\w*",
    "waits for other code, or lets it go on": r"""
          complete(_all)? | (\w+_)?wait_(for|on)_\w+ | \w*wake_(up|queue|bit|function)\w*
        | (prepare_to|finish)_s?wait\w* | (add|remove)_wait_queue\w* | out_of_line_wait\w+
        | (io_)?schedule(_(hr)?timeout\w*)? | cond_resched\w* | synchronize_\w+ | inode_dio_wait
        | (cancel|disable|flush)_(delayed_)?work\w* | (del_timer|timer_(delete|shutdown))\w*
        | try_to_del_timer_sync | hrtimer_cancel | tasklet_kill | kthread_(should_)?(stop|park)\w*
        | bio_endio | blk_mq_(start|end|complete|requeue)_request\w* | scsi_done\w*
        | (folio_end|end_page)_\w+ | (generic|block)_write_end | napi_(complete_done|schedule\w*)
        | netif_(tx_)?(wake|schedule)_\w+
        """,
    "sets up something that is used without a test": r"""
          (rt_)?mutex_init\w* | init_(rwsem|s?waitqueue_head|wait_entry|timer_key)
        | hrtimer_(init|setup)\w* | tasklet_(init|setup) | inode_init_once | sg_init_\w+
        | rb_(insert_color|insert_augmented|erase|erase_color)
        """,
    "steps a loop, which would never end": r"find_(first|next|last)\w*_bit | cpumask_next\w*",
    "takes back pointers that the kernel would go on using": r"""
          \w*(un|de)register\w* | remove_proc_\w+ | proc_remove | (debugfs|sysfs)_remove\w*
        | device_(remove_\w+|del|destroy) | (cdev|kobject|netif_napi)_del\w* | del_gendisk
        | free_irq | destroy_workqueue | cpuhp_(remove_state|state_remove_instance)\w*
        | netlink_kernel_release | virtio_reset_device | clear_inode | truncate_inode_pages_final
        """,
    "is put in by the compiler or by the kernel's own checks": r"""
          mem(cpy|move|set) | fentry__ | stack_chk_fail | (k?asan|ubsan|tsan|msan|sanitizer)_\w+
        | list_\w+_valid\w* | check_object_size | refcount_warn_saturate | warn_printk
        | might_\w+ | fortify_\w+
        """,
    "has a calling convention of its own": r"""
          (get|put)_user_(nocheck_)?[1248] | sw_hweight(32|64) | rep_(movs|stos)_alternative
        | copy_user_\w+ | clear_(page|user)_(orig\w*|rep\w*|erms) | raw_callee_save_\w+
        | \w+_thunk(_\w+)? | \w*cmpxchg\w+_emu
        """,
}
_VITAL = {reason: re.compile(names, re.VERBOSE) for reason, names in VITAL.items()}
# Functions that return how many bytes were left undone, so that 0 would mean success.
COUNTS_FAILURES = re.compile(r"_*(copy_(from|to)|clear)_user")


def _signatures(providers: Providers, name: str) -> tuple[Signature, ...]:
    module = providers.module_of(name)
    btf = module_btf(providers.kernel, module) if module else providers.kernel.btf
    return signatures(btf, name) if btf else ()


def _returns(providers: Providers, name: str) -> Returns | None:
    """What kind of result a function has, or None if its static namesakes disagree."""
    kinds = {signature.returns for signature in _signatures(providers, name)}
    return kinds.pop() if len(kinds) == 1 else None


def why_vital_by_name(name: str) -> str | None:
    bare = name.lstrip("_")
    return next((reason for reason, names in _VITAL.items() if names.fullmatch(bare)), None)


def why_vital(providers: Providers, name: str) -> str | None:
    """What keeps calls of this function from being refused, if anything does."""
    if reason := why_vital_by_name(name):
        return reason
    results = results_of(providers)
    function = results.exported(name)
    if function is None:
        return None
    if not results.outline(function).returns:
        return "never returns"
    if _returns(providers, name) is Returns.STRUCTURE:
        return "returns a structure, which cannot say that it failed"
    is_typed = function.module or _signatures(providers, name)
    if not is_typed and providers.core.body_after_ftrace(function.offset) is None:
        return "has no C prototype, and may have a calling convention of its own"
    return None


def deniable(providers: Providers, gate: ExitGate) -> bool:
    return gate.route is Route.DIRECT and why_vital(providers, gate.name) is None


def is_void(providers: Providers, name: str) -> bool:
    return _returns(providers, name) is Returns.VOID


def never_null(providers: Providers, name: str) -> bool:
    """Does it return a pointer, with no sign in its code that it can fail?"""
    results = results_of(providers)
    function = results.exported(name)
    if function is None or _returns(providers, name) is not Returns.POINTER:
        return False
    outline = results.outline(function)
    return not (outline.shows or outline.passes_on)


def refusal_value(providers: Providers, name: str) -> int:
    """-EPERM where the result can hold an error, and otherwise 0, false or NULL."""
    results, returns = results_of(providers), _returns(providers, name)
    function = results.exported(name)
    if function and returns is None and not results.can_return_errno(function):
        sources = (results.name(callee) for callee in results.outline(function).passes_on)
        if any(_returns(providers, source) is Returns.POINTER for source in sources):
            returns = Returns.POINTER
    if returns is Returns.POINTER:
        holds_errors = function is not None and results.can_return_error_pointer(function)
    else:
        holds_errors = returns in (Returns.SIGNED, None) or bool(COUNTS_FAILURES.fullmatch(name))
    return -errno.EPERM if holds_errors else 0


def gate_refusal(providers: Providers, module: ModuleGates, gate: ExitGate) -> int:
    """Like `refusal_value`, but a pointer result follows what the call sites test for."""
    if _returns(providers, gate.name) is Returns.POINTER:
        results = results_of(providers)
        calls = (site.instruction for site in gate.sites if not site.is_tail)
        tests = {results.tested_for(results.spot(module.lifted.module, call)) for call in calls}
        if Shows.WIDE_ERRNO in tests:
            return -errno.EPERM
        if Shows.ZERO in tests:
            return 0
    return refusal_value(providers, gate.name)
