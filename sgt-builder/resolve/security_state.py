"""Variables of vmlinux that decide what programs may do, each with the functions that write it.

A writer is the outermost function that serves only such writes, since inner ones are inlined in
some kernels and not in others.
"""

from __future__ import annotations

from typing import NamedTuple

SYSCTL, PARAMETER = ("proc_sys_call_handler",), ("param_attr_store",)
SELINUX_POLICY = ("sel_write_load", "sel_commit_bools_write")

# Variables that every CPU keeps writing. Each miss in SELinux's access cache takes its locks.
BUSY = ("selinux_avc",)


class State(NamedTuple):
    # A variable, or a member of one whose structure has its name.
    name: str
    writers: tuple[str, ...]
    # If true, the variable is sealed unless its page holds one of BUSY. If false, it is sealed by
    # default only on a page that is known to be seldom written, since each write there faults.
    is_always_sealed: bool = False


def _each(writers: tuple[str, ...], names: str, always: bool = False) -> tuple[State, ...]:
    return tuple(State(name, writers, always) for name in names.split())


KNOWN = (
    *_each(SYSCTL, "modprobe_path core_pattern", always=True),
    State("uevent_helper", (*SYSCTL, "uevent_helper_store"), True),
    State("selinux_state.enforcing", ("sel_write_enforce",), True),
    *_each(SELINUX_POLICY, "selinux_state.initialized selinux_state.policy", always=True),
    *_each((), "apparmor_initialized root_ns"),
    *_each(PARAMETER, "aa_g_profile_mode aa_g_lock_policy sig_enforce"),
    State("kernel_locked_down", ("lockdown_write",)),
    *_each(
        SYSCTL,
        """
        poweroff_cmd usermodehelper_bset usermodehelper_inheritable modules_disabled
        kexec_load_disabled kptr_restrict dmesg_restrict randomize_va_space mmap_min_addr
        dac_mmap_min_addr ptrace_scope suid_dumpable unprivileged_userns_clone bpf_jit_harden
        sysctl_unprivileged_bpf_disabled sysctl_perf_event_paranoid sysctl_io_uring_disabled
        sysctl_unprivileged_userfaultfd sysctl_protected_symlinks sysctl_protected_hardlinks
        sysctl_protected_fifos sysctl_protected_regular
        """,
    ),
)
