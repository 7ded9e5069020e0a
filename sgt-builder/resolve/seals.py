"""Look up what is to be sealed: the known security state, and a policy's own variables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import x86
from kofferdam.lifter.code import PREFIX_SYMBOLS
from kofferdam.lifter.vmlinux.core import CoreCode
from kofferdam.lifter.vmlinux.kernel_data import (
    PAGE_SIZE,
    core_data,
    idle_stack,
    pages_of,
    read_mostly,
)
from kofferdam.sgt.policy.seal import SealRules
from kofferdam.sgt.policy.toml import wrong
from kofferdam.sgt.policy.values import Pattern, is_glob, matches, spelling, suggestion
from kofferdam.sgt.resolve.security_state import BUSY, KNOWN, State
from kofferdam.sgt.rules import Seal
from kofferdam.support.graph import reachable

# Suffixes of variables that cannot be sealed: the CPU or the monitor writes them where no fault can
# be taken, or they have a key of their own.
UNSEALABLE = ("_pgt", "_pgts", "idt_table", "in_suspend", "saved_context")


class ResolvedSeals(NamedTuple):
    seals: tuple[Seal, ...] = ()
    warnings: tuple[str, ...] = ()
    report: tuple[str, ...] = ()


class _Resolver:
    def __init__(self, core: CoreCode) -> None:
        self.core, self.kernel = core, core.kernel
        self.data = core_data(self.kernel)
        self.warnings: list[str] = []

    def warn(self, line: int, text: str) -> None:
        self.warnings.append(f"line {line} of the policy: {text}")

    @cached_property
    def functions(self) -> dict[str, list[int]]:
        """The addresses of each function of vmlinux, including its clones and cold parts."""
        found: dict[str, list[int]] = {}
        for address, _, name in self.kernel.symbols:
            if address in self.kernel.text and not name.startswith(PREFIX_SYMBOLS):
                found.setdefault(name.partition(".")[0], []).append(address)
        return found

    @cached_property
    def _exported(self) -> set[int]:
        return {export.address for export in self.kernel.exports.values()}

    def code_of(self, names: Iterable[str]) -> tuple[range, ...]:
        """The code of these writers, and of the unexported functions that they tail-call.

        A function that ends in a jump has left the stack, so the monitor sees only its callee.
        """
        kernel = self.kernel

        def tail_callees(address: int) -> set[int]:
            code = self.core.instructions(address)
            jumps = (op for op in code if x86.is_direct_branch(op) and not x86.is_call(op))
            return {
                start
                for start, _, name in (kernel.symbol_at(op.near_branch_target) for op in jumps)
                if start not in self._exported and not name.startswith(x86.STATIC_CALL)
            }

        found = reachable({at for name in names for at in self.functions[name]}, tail_callees)
        return tuple(self._from_text(range(at, kernel.end_of(at))) for at in sorted(found))

    def _from_text(self, span: range) -> range:
        return range(span.start - self.kernel.text.start, span.stop - self.kernel.text.start)

    def is_writable(self, address: int) -> bool:
        return any(address in span for span in self.data)

    def seal(self, name: str, span: range, writers: Iterable[str]) -> Seal:
        return Seal(name, self._from_text(span), self.code_of(writers))

    def spans(self, state: State) -> Iterator[range]:
        """A variable's addresses; none if it is read-only, or it or a writer is missing."""
        kernel = self.kernel
        variable, _, member = state.name.partition(".")
        field = kernel.btf.field(variable, member) if member else None
        if (field or not member) and all(name in self.functions for name in state.writers):
            for address in filter(self.is_writable, kernel.addresses(variable)):
                whole = range(address, kernel.end_of(address))
                yield whole[field.offset : field.offset + field.size] if field else whole

    def known(self, patterns: Iterable[Pattern]) -> set[str]:
        names = {
            state.name.partition(".")[0]: [s.name for s in KNOWN if _is_part(s, state)]
            for state in KNOWN
        } | {state.name: [state.name] for state in KNOWN}
        found: set[str] = set()
        for text, line in patterns:
            if is_glob(text):
                if not (chosen := matches(text, names)):
                    self.warn(line, f"{text} matches no known security state")
            elif name := spelling(text, names):
                chosen = {name}
            else:
                way_out = suggestion(text, names) or "; list it under symbols, with its writers"
                raise wrong(line, f"{text} is not known security state{way_out}")
            found.update(part for name in chosen for part in names[name])
        return found

    def _variable(self, pattern: Pattern) -> tuple[str, range]:
        kernel, (text, line) = self.kernel, pattern
        text = text.removeprefix("vmlinux:")
        if ":" in text:
            raise wrong(line, f"{text} is a module's; only variables of vmlinux can be sealed")
        names = {s.name for s in kernel.symbols if s.address not in kernel.text}
        if (name := spelling(text, names)) is None:
            way_out = "; it is a function" if kernel.addresses(text) else suggestion(text, names)
            raise wrong(line, f"vmlinux has no variable {text}{way_out}")
        address, *others = kernel.addresses(name)
        if others:
            raise wrong(line, f"vmlinux has {len(others) + 1} symbols named {name}")
        return name, range(address, kernel.end_of(address))

    def _why_not(self, span: range) -> str | None:
        kernel = self.kernel
        if not any(span.start in data and span.stop <= data.stop for data in self.data):
            return "it is per-CPU data, or is freed after boot"
        if not set(pages_of(span)).isdisjoint(pages_of(idle_stack(kernel))):
            return "it is on a stack"
        pages = pages_of(span)
        for address, _, name in kernel.symbols:
            if address // PAGE_SIZE in pages and name.endswith(UNSEALABLE):
                return f"its page holds {name}, which is written where no fault can be taken"
        return None

    def _writers(self, patterns: Iterable[Pattern]) -> Iterator[str]:
        for text, line in patterns:
            text = text.removeprefix("vmlinux:")
            if is_glob(text):
                if not (names := matches(text, self.functions)):
                    self.warn(line, f"{text} matches no function of vmlinux")
                yield from names
            elif name := spelling(text.partition(".")[0], self.functions):
                yield name
            else:
                way_out = suggestion(text, self.functions) or "; if it was inlined, name its caller"
                raise wrong(line, f"vmlinux has no function {text}{way_out}")

    def listed(self, pattern: Pattern, writers: Iterable[Pattern]) -> Iterator[Seal]:
        name, span = self._variable(pattern)
        names = list(self._writers(writers))
        if span.start in self.kernel.between("__start_rodata", "__end_rodata"):
            self.warn(pattern.line, f"{name} is read-only already, and needs no seal")
        elif problem := self._why_not(span):
            raise wrong(pattern.line, f"{name} cannot be sealed: {problem}")
        else:
            yield self.seal(name, span, names)


def _is_part(state: State, other: State) -> bool:
    return state.name.partition(".")[0] == other.name.partition(".")[0]


def _pages(kernel: Kernel, seals: Iterable[Seal]) -> set[int]:
    base = kernel.text.start
    return {p for s in seals for p in pages_of(range(base + s.span.start, base + s.span.stop))}


def resolve_seals(core: CoreCode, rules: SealRules) -> ResolvedSeals:
    resolver, kernel = _Resolver(core), core.kernel
    seals = [seal for item in rules.symbols for seal in resolver.listed(*item)]
    own = {seal.name for seal in seals}
    included, excluded = resolver.known(rules.include), resolver.known(rules.exclude)
    offered = [
        (state, span)
        for state in KNOWN
        if state.name.partition(".")[0] not in own and state.name not in excluded
        for span in resolver.spans(state)
    ]
    busy = {
        page
        for name in BUSY
        for address in kernel.addresses(name)
        for page in pages_of(range(address, kernel.end_of(address)))
    }
    later = []
    for state, span in offered:
        if (state.is_always_sealed and busy.isdisjoint(pages_of(span))) or state.name in included:
            seals.append(resolver.seal(state.name, span, state.writers))
        else:
            later.append((state, span))
    paid_for, left = _pages(kernel, seals) | set(read_mostly(kernel)), set()
    for state, span in later:
        if paid_for.issuperset(pages_of(span)):
            seals.append(resolver.seal(state.name, span, state.writers))
        else:
            left.add(state.name)

    report = [f"Sealed: {', '.join(sorted({seal.name for seal in seals})) or 'no variable'}"]
    others = ["credentials"] * rules.seals_credentials + ["page tables"] * rules.page_tables
    if others:
        report[0] += f"; and {' and '.join(others)}"
    if left:
        report.append(
            "  left out, as their pages may be busy ([seal] include takes them): "
            + ", ".join(sorted(left))
        )
    seals.sort(key=lambda seal: seal.span.start)
    return ResolvedSeals(tuple(seals), tuple(resolver.warnings), tuple(report))
