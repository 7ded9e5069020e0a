"""Build and verify each module's checked copy."""

from __future__ import annotations

from typing import NamedTuple

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables
from kofferdam.lifter.modules.crossings import Route
from kofferdam.rewriter import abi
from kofferdam.rewriter.copier.helpers import called_through, helper_named
from kofferdam.rewriter.copier.module import build_copy_module
from kofferdam.rewriter.copier.source import NotCopyable
from kofferdam.rewriter.rewrite import Rewritten
from kofferdam.rewriter.verify.copy_module import CopyClaim, find_copy_problems
from kofferdam.rewriter.verify.program import Formats
from kofferdam.sgt.table import ModuleGates

FOLDER = "copies"


class Copied(NamedTuple):
    """A copy module, or why there is none."""

    image: bytes = b""
    why_none: str = ""


def copy_claim_for(kernel: Kernel, gates: ModuleGates, *, checked: bool = True) -> CopyClaim:
    present = (name for name in tables.SIDE_TABLES if gates.lifted.module.elf.data(name))
    sizes = {name: tables.entry_size(kernel, name) for name in (*present, tables.RETURN_SITES)}
    formats = Formats(sizes, tables.alternative_size_fields(kernel)[0])
    exits = dict(enumerate((gate.name for gate in gates.exits), gates.first_exit))
    helpers = {name: helper_named(name) for name in exits.values() if name in kernel.exports}
    helpers |= {g.name: called_through(g.name) for g in gates.exits if g.route is Route.INDIRECT}
    descriptions = {name: helper.description for name, helper in helpers.items() if helper}
    mask = abi.filter_mask(gates.compartment.key) if checked else None
    return CopyClaim(formats, mask, exits, descriptions)


def checked_copy(kernel: Kernel, gates: ModuleGates, rewritten: Rewritten) -> Copied:
    if gates.strict:
        return Copied(why_none="it is strict")
    try:
        image = build_copy_module(kernel, gates, rewritten)
    except NotCopyable as obstacle:
        return Copied(why_none=str(obstacle))
    claim = copy_claim_for(kernel, gates)
    if problems := find_copy_problems(gates.lifted.module.image, image, claim):
        return Copied(why_none=f"its copy failed verification ({problems[0]}); please report this")
    return Copied(image)
