"""The depth of the stack at each instruction. As in ORC, it counts the return address."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from iced_x86 import FlowControl, Instruction, Mnemonic, OpKind, Register

from kofferdam.lifter import x86
from kofferdam.lifter.flow.dataflow import solve
from kofferdam.lifter.flow.graph import A, Flow, Graph, Node
from kofferdam.lifter.module import Import
from kofferdam.lifter.orc import RETURN_ADDRESS
from kofferdam.support.errors import KofferdamError

PUSHES = (Mnemonic.PUSH, Mnemonic.PUSHFQ)
POPS = (Mnemonic.POP, Mnemonic.POPFQ)
CONSTANTS = (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)
# The state of an instruction at which two different depths meet.
CONFLICT = 1 << 64


class UnknownDepth(KofferdamError):
    """Some instruction has no single depth."""


def growth(op: Instruction) -> int | None:
    """Bytes by which the stack is deeper at the next instruction; None if that is no constant."""
    is_balanced = x86.is_call(op) or op.flow_control == FlowControl.RETURN
    if is_balanced or Register.RSP not in x86.written_registers(op):
        return 0
    if op.op0_register != Register.RSP or op.mnemonic in PUSHES:
        return -op.stack_pointer_increment if op.mnemonic in (*PUSHES, *POPS) else None
    if op.mnemonic == Mnemonic.LEA and op.memory_base == Register.RSP and not op.memory_index:
        return -x86.displacement(op)
    if op.mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and op.op1_kind in CONSTANTS:
        amount = x86.signed(op.immediate(1) % (1 << 64))
        return amount if op.mnemonic == Mnemonic.SUB else -amount
    return None


def stack_depths(
    graph: Graph[A],
    functions: Iterable[A],
    depth_after: Callable[[A, Node[A], int], int],
    fixed: Mapping[A, int],
) -> dict[A, int]:
    """The depth before each instruction of some functions, and of their callees in the graph.

    `depth_after` gives the depth after an instruction, or raises UnknownDepth. `fixed` has depths
    that do not follow from the path that leads there.
    """

    def step(at: A, depth: int) -> list[tuple[A, int]]:
        node = graph.node(at)
        if depth == CONFLICT or node is None:
            raise UnknownDepth(f"two stack depths meet, or the code ends, at {at}")
        after, target = depth_after(at, node, depth), node.target
        onward = node.pass_on(depth, after)
        callee = None if isinstance(target, Import) else target
        if callee is not None and node.flow in (Flow.CALL, Flow.TAIL_CALL) and graph.node(callee):
            onward.append((callee, RETURN_ADDRESS if node.flow is Flow.CALL else after))
        return [(to, fixed.get(to, each)) for to, each in onward] if fixed else onward

    seeds = {**dict.fromkeys(functions, RETURN_ADDRESS), **fixed}
    return solve(seeds.items(), step, lambda old, new: CONFLICT)
