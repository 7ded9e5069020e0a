"""Choose which of a compartment's calls to deny.

An allow-list would break with the next release, which renames hundreds of imports, or with a
workload that takes another path. So the policy gets a deny-list, with a reason for each entry.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from kofferdam.kallsyms.btf import AGGREGATES, Btf, Kind
from kofferdam.learn.audit import Training
from kofferdam.lifter.modules.crossings import Route, Way, module_btf
from kofferdam.lifter.modules.imports import Providers
from kofferdam.lifter.modules.returns import results_of
from kofferdam.sgt.resolve.refusal import deniable, refusal_value
from kofferdam.sgt.rules import CORE
from kofferdam.sgt.table import ModuleGates

# Powerful functions, by what they let a caller do. Names are matched without leading underscores.
POWERS = {
    "load modules": r"request_module",
    "run programs": r"call_usermodehelper\w* | kernel_execve | fork_usermode_driver",
    "change credentials": r"""
        (commit|prepare|override|revert)_creds | prepare_kernel_cred | set_(current_)?groups
        | set_security_override\w* | set_create_files_as
        """,
    "change page permissions": r"""
        set_(memory|pages|direct_map)_\w+ | text_poke\w* | apply_to_page_range | lookup_address
        """,
    "map physical memory": r"(io|mem)remap(_\w+)? | (io_)?remap_pfn_range | vm_iomap_memory",
    "write MSRs or control registers": r"""
        wrmsr\w* | msr_(set|clear)_bit | \w*write_cr\d | cr4_update\w*
        """,
    "start threads": r"kthread_create\w* | kernel_thread | smpboot_register_percpu_thread",
    "discard or erase blocks": r"blkdev_issue_(discard|secure_erase|zeroout)",
    "open files or sockets": r"filp_open | file_open_root | sock_create(_kern|_lite)?",
    "find or hook the kernel's functions": r"""
        kallsyms_\w+ | symbol_get | register_(k|kret|f)probes?\w* | register_ftrace_\w+
        | ftrace_set_filter\w* | klp_enable_patch | register_\w+_hw_breakpoint
        """,
    "reach into other processes": r"""
        access_(process|remote)_vm | (get|pin)_user_pages_remote | kthread_use_mm
        | kill_(pid|pgrp)\w* | send_sig(_info)?
        """,
    "stop the machine": r"""
        (kernel|emergency|machine)_(restart|halt|power_off) | orderly_(poweroff|reboot)
        | stop_machine | handle_sysrq
        """,
}
_POWERS = {power: re.compile(names, re.VERBOSE) for power, names in POWERS.items()}
# A module that has used a powerful function needs these to undo it, perhaps only on unloading.
RESTORES = re.compile(r"set_(memory|pages)_(rw|nx|p|wb|array_wb|encrypted)|revert_creds")
ALLOCATES = re.compile(r"\w*(alloc|dup)\w*|(get_)?(free|zeroed)_pages?\w*")
# Common functions, which any change of workload or of release may bring into use.
EVERYDAY = re.compile(
    r"""
      \w*(print|scanf|_log|ratelimit)\w* | (sized_)?(str|mem|kstrto|match_|utf\d|hex|bin2|seq_)\w*
    | \w*_(to|from)_user\w* | sysfs_emit\w* | (bitmap|find|idr|ida|xas?|radix_tree|rb|rh\w+)_\w+
    | (nla|nlmsg|crc\w*|csum|get_random|ktime|time|jiffies\w*)_\w+ | \w*capable\w* | \w*_in_group_p
    | _?dev_(emerg|alert|crit|err|warn|notice|info)\w* | netdev_(err|warn|notice|info)
    | (proc|sysfs|debugfs|kobject|device|param|ethtool|netdev|rtnl|genl\w*|netlink)_\w+
    """,
    re.VERBOSE,
)
# Set-up functions. An audit that starts while a module is already in use sees none of them.
SETS_UP = re.compile(r"(\w+_)?(register|init|create|setup|parse|mount|get_tree)(_\w+)?")
SECTIONS = {Way.INIT: ".init.text", Way.EXIT: ".exit.text"}
UNUSED = "Never called, and unlike all that was"
UNUSED_TIGHT = "Never called"


@dataclass(frozen=True)
class Calls:
    """One compartment's direct calls to functions outside it."""

    reach: tuple[str, ...]
    made: frozenset[str]
    # Patterns for deny_calls, by the reason for them.
    denied: dict[str, list[str]]
    # Calls that were never made, but stay allowed.
    spared: tuple[str, ...]
    # How many of the spared calls --tight would deny.
    refusable: int
    # The powerful calls that stay allowed, because they were made or for another reason.
    powerful: tuple[str, ...]


def power_of(name: str) -> str | None:
    bare = name.lstrip("_").removesuffix("_noprof")
    return next((power for power, names in _POWERS.items() if names.fullmatch(bare)), None)


def _family(name: str) -> str:
    return name.lstrip("_").partition("_")[0]


def _objects(btf: Btf | None, function: str) -> Iterator[str]:
    """The structures that a function is handed or returns, by pointer."""
    for signature in btf.signatures(function) if btf else ():
        for type_ in (*(type_ for _, type_ in signature.arguments), signature.result):
            target = btf.describe(type_.inner) if btf and type_.kind == Kind.PTR else None
            if target and target.kind in (*AGGREGATES, Kind.FWD):
                yield target.name


def _untried(module: ModuleGates, training: Training) -> Iterator[str]:
    """What a module calls as it is loaded or unloaded, if training did not see that happen."""
    ran = (e for e in module.entries if (module.name, e.function.name) in training.entry_records)
    ways = {way for entry in ran for way in entry.ways}
    unseen = [section for way, section in SECTIONS.items() if way not in ways]
    for site in module.lifted.exits:
        if module.lifted.module.section_name(site.instruction) in unseen:
            yield site.name


class _Usage:
    """What a compartment did in training: the function families and structures that it used."""

    def __init__(
        self, providers: Providers, modules: Collection[ModuleGates], training: Training
    ) -> None:
        self.providers, self.modules = providers, modules
        names = {module.name for module in modules}
        self.made = frozenset(name for module, name in training.calls if module in names)
        self.families = set(map(_family, self.made))
        self.powers = set(map(power_of, self.made))
        self.objects = {kind for name in self.made for kind in self._objects_of(name)}
        self.untried = {name for module in modules for name in _untried(module, training)}
        for module in modules:
            btf = module_btf(providers.kernel, module.lifted.module)
            for owner, entry in training.entry_records:
                self.objects.update(_objects(btf, entry) if owner == module.name else ())

    def _objects_of(self, name: str) -> Iterator[str]:
        kernel, provider = self.providers.kernel, self.providers.module_of(name)
        return _objects(module_btf(kernel, provider) if provider else kernel.btf, name)

    def is_familiar(self, name: str) -> bool:
        bare = name.lstrip("_")
        return (
            any(names.fullmatch(bare) for names in (ALLOCATES, EVERYDAY, SETS_UP))
            or _family(name) in self.families
            or not self.objects.isdisjoint(self._objects_of(name))
        )

    def can_fail(self, name: str) -> bool:
        """Is the caller ready for an error? If not, it would go on with a wrong result."""
        results = results_of(self.providers)
        function = results.exported(name)
        if function is None or not refusal_value(self.providers, name):
            return False
        if results.can_return_errno(function) or results.can_return_error_pointer(function):
            return True
        # The result may come from an indirect call, as with security hooks. Then go by whether the
        # module's call sites test it.
        tests = (
            not site.is_tail and results.tested_for(results.spot(m.lifted.module, site.instruction))
            for m in self.modules
            for site in m.lifted.exits
            if site.name == name
        )
        return not EVERYDAY.fullmatch(name.lstrip("_")) and all(tests)

    def reason_to_deny(self, name: str, tight: bool) -> str | None:
        if name in self.untried:
            return None
        if power := power_of(name):
            restores = power in self.powers and RESTORES.fullmatch(name)
            return None if restores else f"Never called, and can {power}"
        if tight:
            return UNUSED_TIGHT if self.can_fail(name) else None
        return UNUSED if not self.is_familiar(name) and self.can_fail(name) else None


def pattern_for(name: str, allowed: Iterable[str]) -> str | None:
    """A glob that matches `name` and nothing in `allowed`, or None if there is none.

    A plain name would be an error on a kernel that lacks it. A trailing star also covers suffixes
    such as _noprof. If the star would match an allowed call, brackets make an exact glob instead.
    """
    plain = re.sub(r"[^\w.$]", "?", name, flags=re.ASCII)
    exact = plain if "?" in plain else f"{plain[:-1]}[{plain[-1]}]"
    others = list(allowed)
    clear = (p for p in (f"{plain}*", exact) if not any(fnmatchcase(n, p) for n in others))
    return next(clear, None)


def choose_calls(
    providers: Providers,
    modules: Collection[ModuleGates],
    training: Training,
    already_denied: Collection[str],
    tight: bool,
) -> Calls:
    """Choose what to deny to one compartment's `modules`, beyond its `already_denied` patterns."""
    usage = _Usage(providers, modules, training)
    (own,) = {module.compartment.name for module in modules}

    def compartment_of(name: str) -> str:
        provider = providers.module_of(name)
        member = training.members.get(provider.name) if provider else None
        return member.compartment if member else CORE

    by_pointer = (to for m, to in training.pointer_calls if training.members[m].compartment == own)
    reach = {*map(compartment_of, usage.made), *by_pointer} - {own, CORE}
    gates = {g.name: g for module in modules for g in module.exits if g.route is Route.DIRECT}
    outward = {name for name in gates if compartment_of(name) != own}
    unused = {
        name
        for name in outward - usage.made
        if compartment_of(name) in (CORE, *reach)
        and not any(fnmatchcase(name, p) for p in already_denied)
    }
    refusable = {name for name in unused if deniable(providers, gates[name])}
    reasons = {name: reason for name in refusable if (reason := usage.reason_to_deny(name, tight))}
    denied: dict[str, list[str]] = {}
    allowed = gates.keys() - reasons.keys()
    for name in sorted(reasons, key=lambda name: (power_of(name) is None, name)):
        if pattern := pattern_for(name, allowed):
            denied.setdefault(reasons[name], []).append(pattern)
            unused.remove(name)
    return Calls(
        reach=(CORE, *sorted(reach)),
        made=usage.made & outward,
        denied=denied,
        spared=tuple(sorted(unused)),
        refusable=sum(bool(usage.reason_to_deny(name, True)) for name in unused & refusable),
        powerful=tuple(sorted(filter(power_of, usage.made & outward | unused))),
    )
