"""Find every way into and out of a module."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from iced_x86 import Mnemonic, Register

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.btf import Btf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import (
    Cause,
    Code,
    Function,
    Insn,
    Reference,
    Refusal,
    Role,
    decode_module,
)
from kofferdam.lifter.flow.module_graph import module_graph
from kofferdam.lifter.module import EXPORT_TABLES, THIS_MODULE, Module, Place, Target
from kofferdam.lifter.modules import stack
from kofferdam.lifter.modules.named_stores import NamedStore, is_paravirt_call, named_stores
from kofferdam.lifter.modules.readers import only_reads
from kofferdam.lifter.orc import RETURN_ADDRESS, Frame, module_frames

RESERVED = re.compile(r"_*kofferdam_|\.(init\.text\.|text\.)?kofferdam")
# BPF programs call these functions by name, through kallsyms.
KFUNC = re.compile(r"__BTF_ID__func__(.+)__\d+")
ADDRESS_HOLDERS = frozenset({Mnemonic.MOV, Mnemonic.CMP, Mnemonic.PUSH})
# A module's types are asked for again by each module that imports from it.
_split_btf = lru_cache(16)(Btf)


class Way(Enum):
    """How a function's address leaves the module."""

    EXPORT = "export"
    CALLBACK = "callback"
    INIT = "init"
    EXIT = "exit"
    KFUNC = "kfunc"


class Route(Enum):
    """How control leaves the module."""

    DIRECT = "direct"
    STATIC_CALL = "static_call"
    INDIRECT = "indirect"
    PARAVIRT = "paravirt"


class Pointer(NamedTuple):
    """A field that holds a function's address, as the relocation that would fill it."""

    field: Place
    type: int
    addend: int = 0


class Entry(NamedTuple):
    function: Function
    ways: frozenset[Way]
    pointers: tuple[Pointer, ...]
    slots: int
    ftrace_site: Place | None
    # The function is proved to write only its own frame, and to call nothing outside.
    only_reads: bool = False


class Exit(NamedTuple):
    route: Route
    # An import or static call by name, or the register of an indirect call.
    name: str
    target: Target
    instruction: Place
    field: Place
    slots: int
    is_tail: bool


@dataclass(frozen=True)
class Lifted:
    module: Module
    # In the order of their addresses, with those in init code last.
    entries: tuple[Entry, ...]
    exits: tuple[Exit, ...]
    stores: tuple[NamedStore, ...]
    # The module has jump tables, whose jumps have no gate.
    has_switches: bool = False


def module_btf(kernel: Kernel, module: Module) -> Btf | None:
    """A module's types, if it has any and they extend this very kernel's."""
    data = module.elf.data(".BTF")
    same_build = module.info.get("intree") == "Y" and module.info.get("vermagic") == kernel.vermagic
    # Types that were given apart may be numbered in another way.
    return _split_btf(data, kernel.btf) if data and same_build and not kernel.given_types else None


def check_kind(module: Module) -> None:
    if module.info.get("livepatch"):
        raise Refusal.of(Cause.LIVEPATCH, "a livepatch runs as part of the code that it patches")
    for name in (*(s.name for s in module.elf.sections), *(s.name for s in module.elf.symbols)):
        if RESERVED.match(name):
            raise Refusal.of(Cause.RESERVED, f"it has {name}, so it may be rewritten already")
        if name.startswith(("__cfi_", "__kcfi_typeid_", ".kcfi_traps", ".cfi_sites")):
            raise Refusal.of(Cause.KCFI, "it is built with kCFI")


class _Lifter:
    def __init__(
        self, kernel: Kernel, module: Module, import_slots: Callable[[str], int | None]
    ) -> None:
        self.kernel, self.module, self.import_slots = kernel, module, import_slots
        self.code: Code = decode_module(module)
        self.stack = stack.StackModel(self.code, module_frames(kernel, module), import_slots)
        self.btf = module_btf(kernel, module)
        self.ftrace_sites = set(tables.code_places(kernel, module, tables.FTRACE_SITES))
        self.graph = module_graph(kernel, self.code)
        self.origins = dict(self._origins())
        self.switches = self.graph.switches
        self.trampoline_sections = {
            index
            for index, section in enumerate(module.elf.sections)
            if section.name == tables.STATIC_CALL_TRAMPOLINES
        }
        self.trampolines = {
            Place(s.section, s.value): s.name
            for s in module.elf.symbols
            if s.name.startswith(x86.STATIC_CALL) and s.section != elf.SHN_UNDEF
        }

    def _origins(self) -> Iterator[tuple[Place, Place]]:
        """Pair each instruction of an alternative with the place where it will run."""
        for original, _, first, end in self.graph.side.alternatives:
            for insn in self.code.between(first, end.offset - first.offset):
                yield insn.place, original.plus(insn.place.offset - first.offset)

    def check_targets(self) -> None:
        boundaries = {insn.place for insn in self.code.instructions}
        for table in tables.SIDE_TABLES.keys() - {tables.ORC_ADDRESSES}:
            for place in tables.code_places(self.kernel, self.module, table):
                at_end = place.offset == self.module.elf.sections[place.section].size
                if not at_end and place not in boundaries:
                    raise self.code.refuse(Cause.MISALIGNED, place, f"is listed in {table}")
        for insn in self.code.referring:
            target = insn.branch_target
            if not isinstance(target, Place) or target in boundaries:
                continue
            # A branch in an alternative may lead to the alternative's own end.
            if insn.place not in self.origins or target.section != insn.place.section:
                raise self.code.refuse(Cause.MISALIGNED, insn.place, "branches to no instruction")
        for place, switch in self.switches.items():
            owners = [self.code.function_at(at) for at in (place, *switch.cases)]
            families = {stack.family(owner) if owner else None for owner in owners}
            if len(families) > 1 or None in families or not boundaries.issuperset(switch.cases):
                raise self.code.refuse(
                    Cause.COMPUTED_JUMP, place, "has a table that leads elsewhere"
                )

    def check_port_input(self) -> None:
        """The monitor is sure to find and trap an `ins` only where ORC says that there is code."""
        for insn in self.code.instructions:
            if insn.op.mnemonic in x86.PORT_INPUT:
                self.stack.frame(self.origins.get(insn.place, insn.place))

    def _incoming(self, function: Function) -> int:
        read = self.stack.incoming(function)
        declared = stack.prototype_slots(self.btf.prototypes(function.name)) if self.btf else None
        if read is None and declared is None:
            return self.stack.open_ended(function)
        # A livepatch or a tracer may read an argument that the function does not.
        return max(read or 0, declared or 0)

    def _exit_slots(self, insn: Insn, route: Route, name: str) -> int:
        place = self.origins.get(insn.place, insn.place)
        function = self.code.function_at(place)
        if function is None:
            raise self.code.refuse(Cause.UNOWNED, place, "leaves the module from no function")
        is_tail = not x86.is_call(insn.op)
        if is_tail and self.stack.frame(place) != Frame(from_rsp=True, depth=RETURN_ADDRESS):
            raise self.code.refuse(Cause.COMPUTED_JUMP, place, "jumps away with its frame in place")
        known = None if route is Route.INDIRECT else self.import_slots(name)
        if known is not None:
            return known
        if is_tail:
            return self._incoming(function)
        variadic = any(prototype.variadic for prototype in self.kernel.btf.prototypes(name))
        return self.stack.outgoing(function, place, scalars_only=variadic)

    def _route(self, insn: Insn, target: Target) -> tuple[Route, str] | None:
        if isinstance(target, Place):
            name = self.trampolines.get(target)
            return (Route.STATIC_CALL, name) if name else None
        if target.addend:
            raise self.code.refuse(Cause.MISALIGNED, insn.place, f"branches into {target.name}")
        if (
            (target.name == x86.RETURN_THUNK and not x86.is_call(insn.op))
            or (target.name == x86.FENTRY and insn.place in self.ftrace_sites)
            or (target.name == x86.PARAVIRT_PLACEHOLDER and insn.place in self.origins)
        ):
            return None  # the loader replaces these in place
        register = target.name.removeprefix(x86.INDIRECT_THUNK)
        if register in x86.THUNK_REGISTERS and register != target.name:
            return Route.INDIRECT, register
        if target.name.startswith("__x86_indirect"):
            raise self.code.refuse(
                Cause.RAW_INDIRECT, insn.place, f"branches through {target.name}"
            )
        static = target.name.startswith(x86.STATIC_CALL)
        return Route.STATIC_CALL if static else Route.DIRECT, target.name

    def exits(self) -> Iterator[Exit]:
        for insn in self.code.instructions:
            if insn.op.flow_control in x86.INDIRECT and insn.place not in self.switches:
                memory = insn.reference(Role.MEMORY)
                if memory is None or not is_paravirt_call(insn):
                    raise self.code.refuse(Cause.RAW_INDIRECT, insn.place, "has no room for a gate")
                field = Place(insn.place.section, memory.field)
                yield Exit(
                    Route.PARAVIRT, x86.PARAVIRT_TABLE, memory.target, insn.place, field, 0, False
                )
            branch = insn.reference(Role.BRANCH) if insn.references else None
            # The kernel rewrites a static call's trampoline, so its callers are gated instead.
            if branch is None or insn.place.section in self.trampoline_sections:
                continue
            if found := self._route(insn, branch.target):
                route, name = found
                field = Place(insn.place.section, branch.field)
                slots = self._exit_slots(insn, route, name)
                is_tail = not x86.is_call(insn.op)
                yield Exit(route, name, branch.target, insn.place, field, slots, is_tail)

    def _function_starting(self, place: Place) -> Function | None:
        function = self.code.function_at(place)
        return function if function and function.place == place else None

    def _own_code(self, target: Target) -> Place | None:
        if isinstance(target, Place) and self.module.is_code(target):
            return None if target.section in self.trampoline_sections else target
        return None

    def _data_pointers(self) -> Iterator[tuple[Function, Way, Pointer]]:
        init = self.kernel.field("module", "init").offset
        cases = {field for switch in self.switches.values() for field in switch.fields}
        for index, relocations in self.module.elf.relocations.items():
            section = self.module.elf.sections[index]
            if section.is_code or not section.is_loaded or section.name in tables.SIDE_TABLES:
                continue
            for relocation in relocations:
                target = self._own_code(self.module.target(relocation))
                if target is None or (index, relocation.offset) in cases:
                    continue
                function = self._function_starting(target)
                exported = section.name in EXPORT_TABLES
                if function is None or not (exported or relocation.type == elf.R_64):
                    raise self.code.refuse(
                        Cause.CODE_ADDRESS, target, f"is named in {section.name}"
                    )
                way = Way.EXPORT if exported else Way.CALLBACK
                if section.name == THIS_MODULE:
                    way = Way.INIT if relocation.offset == init else Way.EXIT
                yield function, way, Pointer(Place(index, relocation.offset), relocation.type)

    def _code_pointer(self, insn: Insn, reference: Reference, target: Place) -> Function | None:
        op = insn.op
        if reference.role is Role.BRANCH:
            return self._function_starting(target)
        if reference.role is Role.MEMORY:
            plain = op.mnemonic == Mnemonic.LEA and op.memory_base == Register.RIP
        else:
            plain = op.mnemonic in ADDRESS_HOLDERS
        if not plain:
            raise self.code.refuse(Cause.CODE_ADDRESS, insn.place, "reads or computes with code")
        if function := self._function_starting(target):
            return function
        # _THIS_IP_ names a place in the function itself, for messages.
        owner = self.code.function_at(target)
        here = self.code.function_at(self.origins.get(insn.place, insn.place))
        if owner is None or here is None or stack.family(owner) != stack.family(here):
            raise self.code.refuse(Cause.CODE_ADDRESS, insn.place, "names a place in other code")
        return None

    def _code_pointers(self) -> Iterator[tuple[Function, Way, Pointer]]:
        for insn in self.code.referring:
            in_trampoline = insn.place.section in self.trampoline_sections
            for reference in insn.references:
                if reference.role is Role.BRANCH and not in_trampoline:
                    continue
                target = self._own_code(reference.target)
                if target and (function := self._code_pointer(insn, reference, target)):
                    field = Place(insn.place.section, reference.field)
                    if reference.role is not Role.IMMEDIATE:
                        pointer = Pointer(field, elf.R_PC32, reference.field - insn.op.next_ip)
                    else:
                        pointer = Pointer(field, elf.R_64 if reference.size == 8 else elf.R_32S)
                    yield function, Way.CALLBACK, pointer

    def _ftrace_site(self, function: Function) -> Place | None:
        start = function.place
        if self.module.elf.sections[start.section].data.startswith(x86.ENDBR64, start.offset):
            start = start.plus(len(x86.ENDBR64))
        return start if start in self.ftrace_sites else None

    def entries(self) -> Iterator[Entry]:
        ways: dict[Function, set[Way]] = {}
        pointers: dict[Function, list[Pointer]] = {}
        for function, way, pointer in (*self._data_pointers(), *self._code_pointers()):
            ways.setdefault(function, set()).add(way)
            pointers.setdefault(function, []).append(pointer)
        kfuncs = {m[1] for s in self.module.elf.symbols if (m := KFUNC.fullmatch(s.name))}
        for function in self.code.functions:
            if function.name in kfuncs:
                ways.setdefault(function, set()).add(Way.KFUNC)
            if function in ways:
                found = tuple(pointers.get(function, ()))
                slots, site = self._incoming(function), self._ftrace_site(function)
                reads = only_reads(self.graph, function.place)
                yield Entry(function, frozenset(ways[function]), found, slots, site, reads)


def lift_module(
    kernel: Kernel, module: Module, import_slots: Callable[[str], int | None]
) -> Lifted:
    """`import_slots` gives the stack slots that an import takes, or None if that is unknown."""
    check_kind(module)
    lifter = _Lifter(kernel, module, import_slots)
    lifter.check_targets()
    lifter.check_port_input()
    return Lifted(
        module,
        tuple(sorted(lifter.entries(), key=lambda entry: module.is_init(entry.function.place))),
        tuple(lifter.exits()),
        tuple(dict.fromkeys(named_stores(lifter.code))),
        bool(lifter.switches),
    )
