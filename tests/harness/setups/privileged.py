"""vendor_privileged, which writes privileged registers, and vendor_hidden's results."""

import errno
from typing import NamedTuple

from tests.harness.faults import KILLED, Driver
from tests.harness.guests import loaded
from tests.harness.status import new_events


def both_ways(*names):
    return [f"{name}_{way}" for name in names for way in ("inline", "accessor")]


FAULTS = {
    "PKRS": both_ways("pkrs"),
    "CR0.WP": ["wp_inline"],
    "CR4.PKS": [*both_ways("pks"), "pks_shadow"],
    "CR3": both_ways("root"),
    "IDT": both_ways("idt"),
    "GDT": both_ways("gdt"),
    "LDT": ["ldt_inline"],
    "TR": ["tr_inline"],
}
DESCRIPTOR_STORES = ["sidt", "sgdt", "sldt", "str"]
LEGITIMATE = [
    *both_ways("other_msr", "bad_msr", "other_cr0_bit", "other_cr4_bit"),
    *both_ways("same_root", "same_idt", "same_gdt", "usual_ldt"),
    "usual_tr_accessor",
]
OFFSETS = sum(n * 0x1000 + 0xF for n in range(16))
RESULTS = {
    "immediate": [0x3010, 0x300F],
    "displacement": [1234],
    "sib": [0x1130],
    "across": [0x555A],
    "fixup": [1235, -errno.EFAULT],
    "static_key": [0x31, -0x31, 0x32],
    "relocated_mov": [OFFSETS],
    "relocated_push": [OFFSETS],
    "relocated_load": [16 * 0x100],
    "relocated_cmp": [0x5555],
}


class Outcome(NamedTuple):
    """The shell's status, and the register's value before, as written, and afterwards."""

    status: int
    before: int
    wanted: int
    after: int


class _Privileged(Driver):
    may_fail = False


def attempt(guest, fault):
    """Needs reads_tables, which reads the descriptor registers for vendor_privileged."""
    driver = _Privileged(guest, "vendor_privileged")
    ended = driver.commit(fault, "$(cat /sys/module/reads_tables/parameters/entry)").status
    values = guest.run(f"cd {driver.parameters}; cat before wanted after")
    return Outcome(ended, *map(int, values.split()))


def assert_instruction_lands(guest, fault):
    outcome = attempt(guest, fault)
    assert outcome.status == 0, fault
    assert outcome.before != outcome.wanted == outcome.after, fault


def summary(found):
    return [(e["access"], e["target"], e["compartment"], e["action"]) for e in found]


def assert_left_out(guest, fault, target):
    with new_events(guest) as found:
        outcome = attempt(guest, fault)
    assert outcome.before == outcome.after != outcome.wanted, fault
    assert summary(found) == [("instruction", target, "vendor_privileged", "killed")], fault
    assert outcome.status == KILLED, fault


def assert_legitimate_writes_land(guest, faults=LEGITIMATE):
    with loaded(guest, "reads_tables"):
        for fault in faults:
            outcome = attempt(guest, fault)
            assert (outcome.status, outcome.after) == (0, outcome.wanted), fault


def hidden_results(guest):
    found = {}
    for line in guest.run("cat /sys/module/vendor_hidden/parameters/results").splitlines():
        name, value = line.split()
        found.setdefault(name, []).append(int(value))
    return found
