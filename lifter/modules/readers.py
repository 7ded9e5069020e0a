"""Prove that a function writes only its own stack frame, and calls nothing outside its module."""

from __future__ import annotations

from functools import partial

from iced_x86 import ConditionCode, Instruction, Mnemonic, OpKind, Register, RegisterExt

from kofferdam.lifter import x86
from kofferdam.lifter.flow import stores
from kofferdam.lifter.flow.depth import UnknownDepth, growth, stack_depths
from kofferdam.lifter.flow.graph import Flow, Node
from kofferdam.lifter.flow.module_graph import ModuleGraph
from kofferdam.lifter.module import Import, Place
from kofferdam.lifter.orc import RETURN_ADDRESS

# None of these writes anything but its first operand, registers that it implies, and the stack.
PLAIN = frozenset(
    getattr(Mnemonic, name)
    for name in (
        *("ADC", "ADD", "AND", "BSWAP", "BT", "CDQ", "CDQE", "CMP", "CQO", "CWDE", "DEC", "DIV"),
        *("ENDBR64", "IDIV", "IMUL", "INC", "LEA", "MOV", "MOVSX", "MOVSXD", "MOVZX", "MUL"),
        *("NEG", "NOP", "NOT", "OR", "POP", "PUSH", "ROL", "ROR", "SAR", "SBB", "SHL", "SHR"),
        *("SUB", "TEST", "XOR"),
    )
)
LARGEST_FRAME = 1024


def _is_harmless(op: Instruction, frame: int) -> bool:
    """For an instruction that is no direct branch. Conditional moves and sets count as plain."""
    is_plain = op.mnemonic in PLAIN or op.condition_code != ConditionCode.NONE
    if not is_plain or op.is_privileged or op.has_lock_prefix:
        return False
    if (
        op.op0_kind == OpKind.MEMORY
        and op.mnemonic != Mnemonic.PUSH
        and (store := stores.classify(op))
    ):
        fits = 0 <= store.displacement <= frame - (store.size or 0)
        return store.is_on_stack and fits and not (op.is_stack_instruction or op.segment_prefix)
    if RegisterExt.full_register(op.op0_register) == Register.RSP:
        return op.mnemonic in (Mnemonic.ADD, Mnemonic.SUB)
    return not RegisterExt.is_segment_register(op.op0_register)


def _only_reads(graph: ModuleGraph, node: Node[Place], frame: int) -> bool:
    """`frame` is the number of bytes between the stack pointer and the return address."""
    op, target = node.op, node.target
    if node.flow is Flow.RETURN:
        is_plain = op.mnemonic == Mnemonic.RET and not op.op_count
        return not frame and (is_plain or target is not None)
    if not node.successors and node.flow is not Flow.TAIL_CALL:
        return False
    if isinstance(target, Import):
        return node.flow is Flow.CALL and target == Import(x86.FENTRY)
    return _is_harmless(op, frame) if target is None else graph.node(target) is not None


def _depth_after(graph: ModuleGraph, at: Place, node: Node[Place], depth: int) -> int:
    frame, step = depth - RETURN_ADDRESS, growth(node.op)
    # The verifier repeats this proof, and does not look into alternatives.
    is_own = at not in graph.replacements and graph.code.function_at(at)
    if step is None or not 0 <= frame + step <= LARGEST_FRAME:
        raise UnknownDepth("the stack pointer leaves the frame")
    if not is_own or not _only_reads(graph, node, frame):
        raise UnknownDepth("an instruction may write outside the frame")
    return depth + step


def only_reads(graph: ModuleGraph, function: Place) -> bool:
    try:
        stack_depths(graph, [function], partial(_depth_after, graph), {})
    except UnknownDepth:
        return False
    return True
