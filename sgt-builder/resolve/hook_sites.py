"""The functions of vmlinux or of one module: where each can be hooked, and what leads to it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from iced_x86 import Decoder, FlowControl, Instruction, Mnemonic

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.btf import Btf
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import FUNCTIONLESS, PREFIX_SYMBOLS, Code, Role, decode_module
from kofferdam.lifter.layout import text_region
from kofferdam.lifter.module import EXPORT_TABLES, Module, Place
from kofferdam.lifter.modules import stack
from kofferdam.lifter.modules.crossings import module_btf
from kofferdam.lifter.modules.imports import Providers
from kofferdam.lifter.orc import module_frames
from kofferdam.lifter.vmlinux.core import CALL_SIZE, CoreCode
from kofferdam.lifter.vmlinux.kernel_text import KernelText
from kofferdam.support.errors import InputError, UnsupportedError

VMLINUX = "vmlinux"
# What runs while a rule is evaluated: the hook, its reads, and the fault that a bad read takes.
EVALUATION = re.compile(
    r"copy_from_kernel_nofault.*|(__)?memcpy(_orig|_erms)?|__fentry__|rcu_is_watching"
    r"|ftrace_(regs_)?(call|jmp).*|ftrace_(ops_(assist|list|test)|stub).*|arch_ftrace_ops_list_func"
    r"|preempt_(count_(add|sub)|schedule_notrace.*)|__rcu_read_(un)?lock"
    r"|(get|opt|aggr)_(kprobe|pre_handler)|optimized_callback|kprobe_(int3|ftrace)_handler"
    r"|fixup_exception|ex_handler_.*|search_(extable|\w*exception_tables?|\w+_extables)"
    r"|kernelmode_fixup_or_oops|do_kern_addr_fault|_*bad_area_nosemaphore"
)
THUNKS = ("__x86_indirect", x86.RETURN_THUNK, x86.STATIC_CALL)
# What kprobes refuses: stretches of vmlinux, a module's sections, and instructions in its tables.
UNPROBED_TEXT = ("noinstr", "entry", "kprobes", "cpuidle")
UNPROBED_SECTIONS = (".noinstr.text", ".kprobes.text")
UNPROBED_TABLES = (
    *("_kprobe_blacklist", "__bug_table", ".smp_locks"),
    *(tables.JUMP_LABELS, tables.STATIC_CALL_SITES),
)
INIT_CODE = "is init code, which is freed once it has run; check a function that it calls"
NO_PROBE = "has no ftrace site, and kprobes cannot take it; check its callers instead"


class Site(NamedTuple):
    offset: int
    probed: bool


class Callers(NamedTuple):
    # Functions of the same object that call it or jump to it; None if its code cannot be read.
    direct: frozenset[str] | None
    address_taken: bool
    exported_as: tuple[str, ...]


def stem(name: str) -> str:
    """The function in the source that a symbol, such as a compiler's clone, comes from."""
    return name.partition(".")[0]


def is_declared(btf: Btf, name: str) -> bool:
    """Has BTF a real prototype? It gives every assembly function as void f(void)."""
    return any(p.argument_sizes or p.return_size for p in btf.prototypes(name))


def _refuse_loop(code: Iterable[Instruction], start: range) -> None:
    """Refuse a function that jumps back to its start, which a kprobe would take for a new call."""
    if any(
        not x86.is_call(op) and op.near_branch_target in start
        for op in code
        if x86.is_direct_branch(op)
    ):
        raise InputError("has no ftrace site, and loops back to its start; check its callers")


def _whole(name: str) -> str:
    return name.partition(".cold")[0]


class Vmlinux:
    """The functions of vmlinux. Each Place has section 0, and an address for its offset."""

    name, build_id = VMLINUX, ""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.core = CoreCode(kernel)

    @property
    def btf(self) -> Btf | None:
        return self.kernel.btf

    @cached_property
    def functions(self) -> list[tuple[str, int]]:
        return [
            (name, address)
            for address, kind, name in self.kernel.symbols
            if kind in "tTwW" and not name.startswith(PREFIX_SYMBOLS)
        ]

    def named(self, source_name: str) -> list[tuple[str, Place]]:
        alike = (pair for pair in self.functions if pair[0].startswith(source_name))
        return [(name, Place(0, at)) for name, at in alike if stem(name) == source_name]

    def _span(self, start: str, end: str) -> range:
        return self.kernel.between(start, end) if self.kernel.addresses(start) else range(0)

    @cached_property
    def _reserved(self) -> frozenset[int]:
        """Functions on the blacklist of kprobes, and instructions that the kernel patches."""
        span = self._span("__start_kprobe_blacklist", "__stop_kprobe_blacklist")
        listed = memoryview(self.kernel.read(span.start, len(span))).cast("Q")
        text = KernelText(self.kernel)
        return frozenset({*listed, *(text.base + at for at in text.patched | text.locks)})

    def _returns(self, address: int) -> bool:
        body = range(address, self.kernel.end_of(address))

        def leaves(op: Instruction) -> bool:
            if x86.is_direct_branch(op):
                return not x86.is_call(op) and op.near_branch_target not in body
            return op.flow_control in (FlowControl.RETURN, FlowControl.INDIRECT_BRANCH)

        return any(map(leaves, self.core.instructions(address)))

    def _probe(self, address: int) -> int:
        first = next(
            op for op in self.core.instructions(address) if op.mnemonic != Mnemonic.ENDBR64
        )
        spans = (self._span(f"__{n}_text_start", f"__{n}_text_end") for n in UNPROBED_TEXT)
        if any(address in span for span in spans) or {address, first.ip} & self._reserved:
            raise InputError(NO_PROBE)
        _refuse_loop(self.core.instructions(address), range(address, first.next_ip))
        return first.ip

    def site(self, place: Place) -> Site:
        address = place.offset
        names = [name for name, at in self.functions if at == address]
        if address not in self.kernel.text:
            raise InputError(INIT_CODE)
        if any(EVALUATION.fullmatch(stem(name)) for name in names):
            raise InputError("runs while a rule is evaluated; check its callers instead")
        if any(name.startswith(THUNKS) for name in names):
            raise InputError("is a thunk; name the function that it leads to")
        body = self.core.body_after_ftrace(address)
        hook = self._probe(address) if body is None else body - CALL_SIZE
        compiled = any(name.find(".") > 0 or is_declared(self.kernel.btf, name) for name in names)
        if body is None and not compiled:
            raise InputError("has no ftrace site or prototype, as if assembly; check its callers")
        if not self._returns(address):
            raise InputError("never returns, so its callers cannot take a refusal; check those")
        return Site(hook - self.kernel.text.start, body is None)

    def slots(self, place: Place) -> int | None:
        """Stack slots that a function with no prototype takes, if its code shows that."""
        return 0 if self.core.ignores_stack(place.offset) else None

    def _address_taken(self, address: int) -> bool:
        pointer = address.to_bytes(8, "little")
        return any(
            pointer[:4] in section.data
            if section.is_code
            else section.name in (".rodata", ".data") and pointer in section.data
            for section in self.kernel.vmlinux.sections
        )

    def callers(self, places: Collection[Place]) -> Iterator[tuple[Place, Callers]]:
        direct: dict[int, set[str]] = {place.offset: set() for place in places}
        for section in self.kernel.vmlinux.sections:
            if section.name in (".text", ".init.text"):
                code = Decoder(64, section.data, ip=section.address)
                for op in [op for op in code if op.near_branch_target in direct]:
                    direct[op.near_branch_target].add(_whole(self.kernel.symbol_at(op.ip).name))
        for address, names in direct.items():
            exports = tuple(n for n, e in self.kernel.exports.items() if e.address == address)
            yield (
                Place(0, address),
                Callers(frozenset(names), self._address_taken(address), exports),
            )


class ModuleCode:
    def __init__(self, vmlinux: Vmlinux, module: Module) -> None:
        self.kernel, self.core, self.module = vmlinux.kernel, vmlinux.core, module
        self.name, self.build_id = module.name, module.elf.build_id
        self.btf = module_btf(self.kernel, module)

    @cached_property
    def functions(self) -> list[tuple[str, Place]]:
        symbols = (s for s in self.module.elf.symbols if s.type == elf.STT_FUNC)
        return [
            (name, place)
            for place, name in sorted((Place(s.section, s.value), s.name) for s in symbols)
            if self.module.is_code(place)
            and self.module.section_name(place) not in FUNCTIONLESS
            and not name.startswith(PREFIX_SYMBOLS)
        ]

    def named(self, source_name: str) -> list[tuple[str, Place]]:
        return [(name, place) for name, place in self.functions if stem(name) == source_name]

    def _listed(self, *names: str) -> set[Place]:
        return {p for name in names for p in tables.code_places(self.kernel, self.module, name)}

    def site(self, place: Place) -> Site:
        region, section = text_region(self.module), self.module.elf.sections[place.section]
        if place not in region:
            raise InputError(INIT_CODE)
        if not self.build_id:
            raise InputError("is in a module with no build ID, by which the monitor would know it")
        marked = section.data.startswith(x86.ENDBR64, place.offset)
        first = place.plus(len(x86.ENDBR64)) if marked else place
        if first in self._listed(tables.FTRACE_SITES):
            return Site(region.offset(first), False)
        if section.name in UNPROBED_SECTIONS or {place, first} & self._listed(*UNPROBED_TABLES):
            raise InputError(NO_PROBE)
        size = max(s.size for s in self.module.elf.symbols if (s.section, s.value) == place)
        code = Decoder(64, section.data[place.offset : place.offset + size], ip=place.offset)
        _refuse_loop(code, range(place.offset, first.offset + 1))
        return Site(region.offset(first), True)

    @cached_property
    def _code(self) -> Code | None:
        """The decoded module, or None. A module that cannot be decoded can still have rules."""
        try:
            return decode_module(self.module)
        except UnsupportedError:
            return None

    @cached_property
    def _stack(self) -> stack.StackModel | None:
        if self._code is None or self.module.elf.index(tables.ORC_STATES) is None:
            return None
        providers = Providers(self.kernel, (), self.core)
        frames = module_frames(self.kernel, self.module)
        return stack.StackModel(self._code, frames, providers.stack_slots)

    def slots(self, place: Place) -> int | None:
        function = self._code.function_at(place) if self._code else None
        return self._stack.incoming(function) if function and self._stack else None

    def callers(self, places: Collection[Place]) -> Iterator[tuple[Place, Callers]]:
        code, module = self._code, self.module
        direct: dict[object, set[str]] = {place: set() for place in places}
        taken: set[object] = set()
        for insn in code.referring if code else ():
            for role, _, _, target in insn.references:
                if role is not Role.BRANCH:
                    taken.add(target)
                elif code and target in direct:
                    direct[target].add(_whole(code.describe(insn.place).rpartition("+")[0]))
        for index, section in enumerate(module.elf.sections):
            listing = section.name in (*tables.SIDE_TABLES, *EXPORT_TABLES)
            if section.is_loaded and not section.is_code and not listing:
                taken.update(module.references(index).values())
        for place in places:
            exports = tuple(name for name, target in module.exports.items() if target == place)
            yield (
                place,
                Callers(frozenset(direct[place]) if code else None, place in taken, exports),
            )
