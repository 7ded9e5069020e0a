"""Where vmlinux keeps its writable data."""

from __future__ import annotations

from kofferdam.kallsyms.kernel import Kernel

PAGE_SIZE = 4096


def pages_of(span: range) -> range:
    """The numbers of the pages that a range of addresses touches."""
    return range(span.start // PAGE_SIZE, -(-span.stop // PAGE_SIZE))


def core_data(kernel: Kernel) -> tuple[range, ...]:
    # What lies between the two parts, and after the second, goes to the page allocator at boot.
    unused = kernel.addresses("__start_bss_decrypted_unused")
    bss_end = unused[0] if unused else kernel.address("__bss_stop")
    return kernel.between("_sdata", "__init_begin"), range(
        kernel.address("__nosave_begin"), bss_end
    )


def idle_stack(kernel: Kernel) -> range:
    (end,) = kernel.addresses("__end_init_stack") or (kernel.address("__end_init_task"),)
    return range(kernel.address("init_stack"), end)


def read_mostly(kernel: Kernel) -> range:
    """The numbers of the pages that hold only read-mostly data. `system_state` is linked first."""
    start, end = kernel.address("system_state"), kernel.address("_edata")
    return range(-(-start // PAGE_SIZE), -(-end // PAGE_SIZE))
