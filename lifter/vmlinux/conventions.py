"""What a kernel keeps only in macros, read from the code that uses them."""

from __future__ import annotations

from iced_x86 import Decoder, OpKind

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.support.errors import UnsupportedError

# The values of HARDIRQ_OFFSET. The larger leaves room to count how often interrupts were disabled.
HARDIRQ_OFFSETS = (1 << 16, 1 << 24)
IMMEDIATES = (OpKind.IMMEDIATE32, OpKind.IMMEDIATE32TO64)
# and $-2, %rax
CLEARS_LOWEST_BIT = b"\x48\x83\xe0\xfe"


def _code_from(kernel: Kernel, symbol: str) -> bytes:
    start = kernel.address(symbol)
    return kernel.read(start, kernel.end_of(start) - start)


def hardirq_offset(kernel: Kernel) -> int:
    """What an interrupt adds to the preemption count."""
    for op in Decoder(64, _code_from(kernel, "irq_enter_rcu")):
        if op.op1_kind in IMMEDIATES and op.immediate(1) in HARDIRQ_OFFSETS:
            return op.immediate(1)
    raise UnsupportedError("the kernel's preemption count has an unknown layout")


def odd_means_jump(kernel: Kernel) -> bool:
    """Does ftrace jump to a direct call's target if its address is odd?"""
    return CLEARS_LOWEST_BIT in _code_from(kernel, "ftrace_regs_caller_end")


def has_kexec_page(kernel: Kernel) -> bool:
    """Is kexec's last step data, which is copied to an executable page as a kernel is loaded?"""
    return any(address not in kernel.text for address in kernel.addresses("relocate_kernel"))


def tracing_breaks_stuffing(kernel: Kernel) -> bool:
    """Does ftrace copy the count of call depth into its trampolines without relocating it?

    Under retbleed=stuff, the first hook then crashes the kernel.
    """
    template, makers = (
        "skl_call_thunk_template",
        ("create_trampoline", "arch_ftrace_update_trampoline"),
    )
    if not kernel.addresses(template) or not any(
        op.is_ip_rel_memory_operand for op in Decoder(64, _code_from(kernel, template))
    ):
        return False
    ops = (
        op
        for name in filter(kernel.addresses, makers)
        for op in Decoder(64, _code_from(kernel, name), ip=kernel.address(name))
    )
    callees = (kernel.symbol_at(op.near_branch_target).name for op in ops if op.is_call_near)
    return not any(name.endswith("apply_relocation") for name in callees)
