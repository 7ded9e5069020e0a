"""Whether doing the same many times over leaves memory behind in a guest."""

import re

from tests.harness.status import status

LOADS = 100


def in_use(guest):
    """In KiB: the pools, vmalloc's space, and the slabs that cannot be reclaimed."""
    guest.run("sleep 6; echo 3 >/proc/sys/vm/drop_caches; sleep 1")
    guest.run("for slab in /sys/kernel/slab/*; do echo 1 >$slab/shrink || true; done; sleep 1")
    compartments = status(guest)["compartments"].values()
    memory = dict(re.findall(r"(\w+): +(\d+)", guest.run("cat /proc/meminfo")))
    ours = guest.run("awk '/^kofferdam-/ { sum += $2 } END { print sum + 0 }' /proc/slabinfo")
    return {
        "pools": sum(item["pool_bytes"] for item in compartments) // 1024,
        "objects": int(ours),
        **{name: int(memory[name]) for name in ("VmallocUsed", "SUnreclaim", "Percpu")},
    }


def assert_no_leak(rounds):
    """`rounds(count)` does the work that many times, and returns what is then in use."""
    before, after = rounds(5), rounds(LOADS)
    print(before, after)
    assert (before["objects"], after["objects"]) == (0, 0), (before, after)
    # Less than a page a round; the slack is for the stacks and slabs that each CPU keeps.
    assert max(after[name] - before[name] for name in before) < 3 * LOADS
