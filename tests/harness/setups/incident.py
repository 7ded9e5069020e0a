"""The policies of the incident-response tests, and the ways to drive a guest that has them."""

import errno
import struct
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.vmlinux.core import CALL_SIZE
from kofferdam.validation.guests.qemu import QemuGuest
from kofferdam.validation.witness.memory import PAGE_SIZE
from tests.harness.faults import request_line
from tests.harness.repository import REPOSITORY
from tests.harness.status import new_events, status

COMPARTMENTS = {
    "storage": ["fat", "vfat"],
    "network": ["virtio_net"],
    **{name: [name] for name in ("vendor_fault", "bystander", "vendor_table", "vendor_client")},
    **{name: [name] for name in ("vendor_heap", "heap_neighbour")},
}
ISOLATED = [module for modules in COMPARTMENTS.values() for module in modules]
TABLE, FAULT, CLIENT, AGENT = (
    f"/sys/module/vendor_{name}/parameters" for name in ("table", "fault", "client", "agent")
)
# vendor_table's first index that is out of range. It stores MARK there.
PAST_THE_END = 8
REFUSED = -errno.ERANGE
LONG_NAME = "n" * 21
SETTLE = "while grep -qs 1 /sys/kernel/livepatch/*/transition; do sleep 0.1; done"
HOOKED = "cat /sys/kernel/tracing/enabled_functions"


def check(function, argument, test, otherwise='"-ERANGE"'):
    lines = ["[[check]]", f'function = "{function}"', f"argument = {argument}", *test.split("; ")]
    return "\n".join([*lines, f"otherwise = {otherwise}" if otherwise else "", ""])


def block(function):
    return f'[[block]]\nfunction = "{function}"\nreturns = "-EPERM"\n'


def policy(*rules, compartments=COMPARTMENTS, **settings):
    """Policies with the same compartments share a gatekeeper, so one replaces another live."""
    groups = (
        f"[compartment.{name}]\nmodules = {modules}\n" + settings.get(name, "").replace("; ", "\n")
        for name, modules in compartments.items()
    )
    return "\n".join(["format = 1", *groups, *rules])


def example(name):
    return (REPOSITORY / "fixtures/policies" / name).read_text().replace("format = 1", "")


INDEX = 'type = "s32"; allow = [[0, 7]]'
SHORT = "allow = [[1, 20]]"
CHECKS = (
    check("vendor_table:table_store", 1, INDEX),
    check("table_store_untraced", '"rdi"', INDEX),
    check("table_mark", 1, INDEX, None),
    check("table_store_far", 8, INDEX),
    check("table_set_mode", 1, 'type = "s64"; allow = [-5, 1, [10, 12]]', '"-EINVAL"'),
    check("table_set_flags", 1, 'type = "u64"; mask = 0x100000005', '"-EINVAL"'),
    check("table_find", '"return"', INDEX),
    check("table_submit", 1, f"offset = 4; {INDEX}"),
    check("table_fetch_twice", 1, f"offset = 4; copy = 8; {INDEX}"),
    check("vfat_mkdir", '"dentry"', f'field = "d_name.len"; {SHORT}', '"-EMLINK"'),
    check("vfs_symlink", '"dentry"', f'field = "d_parent->d_name.len"; {SHORT}', '"-EMLINK"'),
    block("nf_tables_newset"),
    block("vmlinux:version_proc_show"),
)
DENY_LOADING = 'deny_calls = ["__request_module"]'


def policies():
    return {
        "plain": policy(),
        "refusing": policy().replace("format = 1", 'format = 1\ndoubtful_writes = "refuse"'),
        "checks_only": policy(*CHECKS, compartments={}),
        "rules": policy(
            *CHECKS,
            '[outside]\ntrusted = ["vendor_agent"]',
            vendor_fault=f'can_call = ["core", "bystander"]; {DENY_LOADING}',
            vendor_client='can_call = ["vendor_table", "simple_strto*"]',
            heap_neighbour='writable_by = ["vendor_heap"]',
        ),
        "narrow": policy(
            check("table_store", 1, 'type = "s32"; allow = [[0, 3]]', '"-E2BIG"'),
            example("nft-registers-narrow.toml"),
            # snprintf has no ftrace site, and the monitor calls it for every event.
            check("vmlinux:snprintf", '"size"', "allow = [[0, 0x7fffffff]]", "0"),
            '[outside]\non_sensitive = "refuse"',
            vendor_fault=f'on_violation = "log"; can_call = ["core"]; {DENY_LOADING}',
            vendor_client='on_violation = "log"; can_call = ["core"]',
            heap_neighbour='heap = "general"',
        ),
        "drastic": policy(
            storage='on_violation = "quarantine"; deny_calls = ["setattr_prepare"]',
            vendor_fault=f'on_violation = "quarantine"; {DENY_LOADING}',
            vendor_client='on_violation = "panic"; can_call = ["core"]',
        ),
    }


class Outcome(NamedTuple):
    """What an operation of vendor_table returned, and what its neighbour then held."""

    result: int
    neighbour: int = 0


@dataclass
class Target:
    """A guest, with a bundle for each policy in /bundles."""

    guest: QemuGuest
    kernel: Kernel
    # Without that, bundles are applied with --gates-only.
    confines: bool
    # The policy in force, and whether it is only audited.
    applied: tuple[str, bool] | None = None

    def __getattr__(self, name):
        return getattr(self.guest, name)

    @cached_property
    def static_keys(self):
        """The jump labels' bytes, which vmlinux rewrites unasked, as at a secret's first use."""
        table = self.kernel.between("__start___jump_table", "__stop___jump_table")
        size, start = self.kernel.field("jump_entry").size, self.symbol("__start___jump_table")
        rows = self.kernel.read(table.start, len(table))
        sites = (
            start + at + struct.unpack_from("<i", rows, at)[0] for at in range(0, len(rows), size)
        )
        return {site + byte for site in sites for byte in range(CALL_SIZE)}

    def apply_command(self, name, *flags):
        flags = (*flags, *(() if self.confines else ("--gates-only",)))
        return " ".join([f"/bundles/{name}/kofferdam-ctl apply --allow-removal", *flags])

    def use(self, name, *, audit=False):
        if self.applied != (name, audit):
            self.run(self.apply_command(name, *(["--audit"] if audit else [])))
            self.applied = name, audit

    def revert(self):
        self.applied = None
        return self.run("kofferdam-ctl revert")

    def table(self, operation, *numbers):
        """Ask vendor_table for the operation with each number, and return the outcomes."""
        lines = self.run(
            f"cd {TABLE}; for number in {' '.join(map(str, numbers))}; do"
            f" {request_line('vendor_table', operation, '$number')};"
            " read result <result; read neighbour <neighbour; echo $result $neighbour;"
            " echo 0 >neighbour; done"
        )
        return [Outcome(*map(int, line.split())) for line in lines.splitlines()]

    def wait_for(self, condition):
        self.run(f"until {condition}; do sleep 0.1; done", timeout=90)

    def spawn(self, command):
        """Start a command, and return its process ID for `join`."""
        job = f"/tmp/job.{time.monotonic_ns()}"
        inner = f"sh -c 'echo $$ >{job}; {command}'"
        self.run(f"({inner} && :; echo $? >/tmp/status.$(cat {job})) >/dev/null 2>&1 &")
        return int(self.run(f"until [ -s {job} ]; do sleep 0.05; done; cat {job}"))

    def join(self, pid):
        self.wait_for(f"[ -s /tmp/status.{pid} ]")
        return int(self.run(f"cat /tmp/status.{pid}"))

    @contextmanager
    def held(self, parameters, command):
        """For the block, a task sleeps inside a fixture. Yields its process ID."""
        self.run(f"echo 1 >{parameters}/hold")
        try:
            pid = self.spawn(command)
            self.wait_for(f"grep -q ') D' /proc/{pid}/stat && grep -q vendor_ /proc/{pid}/stack")
            yield pid
        finally:
            self.run(f"echo 0 >{parameters}/hold")

    @contextmanager
    def no_events(self):
        """Unlike `status.no_events`, this does not ask `status` for problems."""
        with new_events(self) as found:
            yield
        assert found == []

    def modules(self):
        """What status says of each isolated module."""
        compartments = status(self)["compartments"].values()
        return {name: row for item in compartments for name, row in item["modules"].items()}

    @contextmanager
    def mounted(self):
        """An empty vfat on /mnt, which must be sound afterwards."""
        self.run("truncate -s 32M /tmp/disk; mkfs.vfat /tmp/disk; mount -o loop /tmp/disk /mnt")
        yield
        self.run("umount /mnt; fsck.vfat -n /tmp/disk; rm /tmp/disk")

    @contextmanager
    def livepatched(self, name):
        self.run(f"modprobe {name}; {SETTLE}")
        yield
        self.run(f"{SETTLE}; echo 0 >/sys/kernel/livepatch/{name}/enabled")
        self.wait_for(f"rmmod {name}")

    @contextmanager
    def loaded(self, name, parameters=""):
        self.run(f"modprobe {name} {parameters}")
        yield
        self.run(f"rmmod {name}")


def code_pages(snapshot):
    """The pages of code by address, whether or not a large page has been split."""
    return {
        at + offset: code[offset : offset + PAGE_SIZE]
        for at, code in snapshot.code.items()
        for offset in range(0, len(code), PAGE_SIZE)
    }


def changed_bytes(before, after):
    """The addresses that differ, in pages that both snapshots have. Init code is freed late."""
    old, new = code_pages(before), code_pages(after)
    return {
        at + offset
        for at in old.keys() & new.keys()
        if old[at] != new[at]
        for offset in range(PAGE_SIZE)
        if old[at][offset] != new[at][offset]
    }


def summary(events):
    return [(event["access"], event["action"]) for event in events]
