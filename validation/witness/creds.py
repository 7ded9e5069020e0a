"""Find the cred of each process of a QEMU guest from outside."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.validation.guests.qemu import QemuGuest
from kofferdam.validation.witness.memory import KERNEL_IMAGE, PAGE_SIZE, stopped


class TaskLayout(NamedTuple):
    init_task: int
    # Offsets in struct task_struct.
    tasks: int
    real_cred: int
    cred_size: int


def task_layout(kernel: Kernel, address_of: Callable[[str], int]) -> TaskLayout:
    tasks, cred = (kernel.field("task_struct", name).offset for name in ("tasks", "real_cred"))
    return TaskLayout(address_of("init_task"), tasks, cred, kernel.field("cred").size)


def cred_keys(guest: QemuGuest, layout: TaskLayout) -> dict[int, set[int]]:
    """The keys on the first and last byte of each process's cred, except the static init_cred."""
    with stopped(guest) as view:
        snapshot, creds = view.snapshot(with_code=False), set()
        link = head = layout.init_task + layout.tasks
        for _ in range(len(view.ram) // PAGE_SIZE):
            if (link := snapshot.word(view.ram, link)) == head:
                break
            creds.add(snapshot.word(view.ram, link - layout.tasks + layout.real_cred))
    starts = [snapshot.physical(cred) for cred in creds if cred not in KERNEL_IMAGE]
    last = layout.cred_size - 1
    keys = snapshot.keys_of([*starts, *(start + last for start in starts)])
    return {start: keys[start] | keys[start + last] for start in starts}
