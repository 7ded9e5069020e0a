"""Which general registers and status flags hold a value that may still be read.

Code that is put in front of an instruction may overwrite all the others. Whatever is not known
counts as live. Vector registers and the control flags (DF, IF, AC) are not tracked.
"""

from __future__ import annotations

from operator import or_
from typing import Generic, NamedTuple

from iced_x86 import FlowControl, Instruction, Mnemonic, OpAccess, Register, RegisterExt, RflagsBits

from kofferdam.lifter import x86
from kofferdam.lifter.flow.dataflow import backward, function_nodes
from kofferdam.lifter.flow.graph import A, Flow, Graph, Node
from kofferdam.lifter.module import Import

STATUS_FLAGS = (
    RflagsBits.OF | RflagsBits.SF | RflagsBits.ZF | RflagsBits.AF | RflagsBits.CF | RflagsBits.PF
)

# A state is an x86.mask() of registers, with the flags above it.
_FLAG_SHIFT = len(x86.GENERAL_REGISTERS)
_FLAGS = STATUS_FLAGS << _FLAG_SHIFT
_ALL = x86.mask(x86.GENERAL_REGISTERS) | _FLAGS
_STACK = x86.mask([Register.RSP])
_AT_C_RETURN = x86.mask([*x86.CALLEE_SAVED, Register.RAX, Register.RDX])
# %al counts a variadic call's vector arguments.
_C_CALL_READS = x86.mask([*x86.ARGUMENTS, Register.RAX])
# %r10 is left out, because a function that is declared preserve_most keeps it.
_R11 = x86.mask([Register.R11])
_C_CALL_KILLS = _R11 | _FLAGS

_ORDINARY = x86.ENDS | {FlowControl.NEXT, FlowControl.CONDITIONAL_BRANCH}
_SHIFTS = frozenset(
    getattr(Mnemonic, name)
    for name in ("RCL", "RCR", "ROL", "ROR", "SAL", "SAR", "SHL", "SHLD", "SHR", "SHRD")
)
# Privileged instructions that use only the registers which their manual names.
_PLAINLY_PRIVILEGED = frozenset({Mnemonic.CLI, Mnemonic.STI, Mnemonic.CLAC, Mnemonic.STAC})
# An older CPU runs these as bsf, bsr or a nop, which can leave the destination and flags alone.
_OPTIONAL = frozenset({Mnemonic.TZCNT, Mnemonic.LZCNT, Mnemonic.RDSSPD, Mnemonic.RDSSPQ})


class Live(NamedTuple):
    # 64-bit general registers. %rsp is always among them.
    registers: frozenset[int]
    # RflagsBits, of those in STATUS_FLAGS.
    flags: int


@x86.cached_by_form
def _register_effect(op: Instruction) -> tuple[int, int]:
    """The registers that an instruction may read, and those that it always overwrites in full."""
    used = [u for u in x86.info(op).used_registers() if RegisterExt.is_gpr(u.register)]
    # iced reports a write of 32 bits as one of all 64.
    whole = (u for u in used if u.access == OpAccess.WRITE and RegisterExt.is_gpr64(u.register))
    reads = x86.mask(u.register for u in used if u.access in x86.READS)
    return reads, x86.mask(u.register for u in whole)


def _killed_flags(op: Instruction) -> int:
    """A shift by %cl and a repeated comparison leave the flags alone if their count is 0."""
    by_cl = op.mnemonic in _SHIFTS and Register.CL in (op.op1_register, op.op2_register)
    if by_cl or (op.is_string_instruction and (op.has_rep_prefix or op.has_repne_prefix)):
        return 0
    # A CPU may keep a flag that is undefined. But nothing tests AF, which every `test` undefines.
    kept = op.rflags_undefined & ~RflagsBits.AF
    return op.rflags_modified & ~kept & STATUS_FLAGS


def _effect(op: Instruction) -> tuple[int, int]:
    """What an instruction that is no call reads and kills."""
    is_ordinary = op.flow_control in _ORDINARY or op.mnemonic == Mnemonic.UD2
    is_privileged = op.is_privileged and op.mnemonic not in _PLAINLY_PRIVILEGED
    if not is_ordinary or is_privileged or op.is_save_restore_instruction:
        return _ALL, 0  # a hypervisor or a trap's handler can read any register
    reads, kills = _register_effect(op)
    reads |= (op.rflags_read & STATUS_FLAGS) << _FLAG_SHIFT
    return reads, 0 if op.mnemonic in _OPTIONAL else kills | _killed_flags(op) << _FLAG_SHIFT


class Liveness(Generic[A]):
    """Of the function at `start`, with its cold parts and the replacements of its alternatives.

    The C calling convention is assumed only of functions that have an ftrace site. Any other
    function of the same code may read everything, as may its callers. An import may read and keep
    any register, except that none takes input in %r11 or the flags, and none keeps the flags.
    """

    def __init__(self, graph: Graph[A], start: A) -> None:
        self._graph: Graph[A] = graph
        nodes = function_nodes(graph, start)
        at_return = _AT_C_RETURN if graph.has_ftrace_site(start) else _ALL
        effects = {at: self._effect(node) for at, node in nodes.items()}

        def transfer(at: A, _: A | None, after: int) -> int:
            reads, kills = effects[at]
            return reads | after & ~kills | _STACK

        def seed(at: A, node: Node[A]) -> int:
            is_lost = not all(to in nodes for to in node.successors + node.detours)
            # The handler of a fault can read any register before it goes to the fix-up.
            if is_lost or node.flow is Flow.UNKNOWN or at in graph.side.fixups:
                return _ALL
            leaves = node.flow in (Flow.RETURN, Flow.TAIL_CALL) or not node.successors
            return transfer(at, None, at_return if leaves else 0)

        seeds = [(at, seed(at, node)) for at, node in nodes.items()]
        self._states: dict[A, int] = backward(nodes, seeds, transfer, or_)

    def _effect(self, node: Node[A]) -> tuple[int, int]:
        if node.flow not in (Flow.CALL, Flow.TAIL_CALL):
            return _effect(node.op)
        reads, kills = self._callee_effect(node)
        if node.flow is Flow.CALL:
            return reads, kills
        # A conditional tail call reads flags, and kills nothing when it falls through.
        return reads | _effect(node.op)[0], 0

    def _callee_effect(self, node: Node[A]) -> tuple[int, int]:
        target, name = node.target, self._graph.name(node.target)
        if name == x86.FENTRY:
            return _C_CALL_READS, _C_CALL_KILLS
        if target is None or isinstance(target, Import):
            through = _R11 if name == f"{x86.INDIRECT_THUNK}r11" else _register_effect(node.op)[0]
            return _ALL & ~_R11 & ~_FLAGS | through, _FLAGS
        return (_C_CALL_READS, _C_CALL_KILLS) if self._graph.has_ftrace_site(target) else (_ALL, 0)

    def before(self, at: A) -> Live:
        """What is live just before an instruction. All is, at one that the function never runs."""
        state = self._states.get(at, _ALL)
        registers = (r for bit, r in enumerate(x86.GENERAL_REGISTERS) if state >> bit & 1)
        return Live(frozenset(registers), state >> _FLAG_SHIFT)
