"""Turn a policy's checks and blocks into what the monitor runs, and say what they cover."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kofferdam.kallsyms.btf import POINTER_SIZE, CType
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter.module import Place
from kofferdam.sgt import rules
from kofferdam.sgt.policy.checks import Block, Check
from kofferdam.sgt.policy.parse import Policy
from kofferdam.sgt.policy.toml import wrong
from kofferdam.sgt.resolve.functions import Finder, Function, ModuleIndex, Owner
from kofferdam.sgt.resolve.hook_sites import Callers, Vmlinux, stem
from kofferdam.sgt.resolve.readings import locate
from kofferdam.sgt.resolve.refusal import why_vital_by_name
from kofferdam.sgt.resolve.value_ranges import allowed, refusal
from kofferdam.sgt.rules import Checked, Reading, Test
from kofferdam.support.errors import printable, some

LONGEST_CALLERS = 40
# BTF does not mark user pointers, but most of them point to one of these types.
UNTYPED = ("char", "void")
INLINING = (
    "A rule covers its function's entry. Copies that the compiler inlined into other functions "
    "cannot be ruled out, and are not covered."
)

Rule = Check | Block


class Resolved(NamedTuple):
    functions: tuple[Checked, ...] = ()
    warnings: tuple[str, ...] = ()
    report: tuple[str, ...] = ()


class _Applied(NamedTuple):
    """A rule, on one of its functions."""

    rule: Rule
    test: Test
    pointee: CType | None = None


@dataclass
class _Target:
    function: Function
    applied: list[_Applied] = field(default_factory=list)


# Warnings, each with its line in the policy.
_Warnings = list[tuple[int, str]]


def _apply(function: Function, rule: Rule, warnings: _Warnings) -> _Applied:
    located = locate(function, rule) if isinstance(rule, Check) else None
    otherwise, warning = refusal(function, rule)
    if warning:
        warnings.append(((rule.outcome or rule).line, warning))
    if vital := why_vital_by_name(stem(function.symbol.name)):
        warnings.append(
            (rule.line, f"{function.label} {vital}, so refusing it may hang or crash the machine")
        )
    if located is None or isinstance(rule, Block):
        return _Applied(rule, Test(rule.line, "", None, (), 0, otherwise))
    ranges, forbidden, is_everything = allowed(rule, located)
    if is_everything:
        warning = f"every value of {located.subject} passes this check on {function.label}"
        warnings.append((rule.line, warning))
    if located.pointee and located.pointee.name in UNTYPED:
        warning = "if that can be a user's pointer, the check refuses every such call"
        warnings.append(
            (rule.line, f"{located.subject} is read through {located.pointee.name} *; {warning}")
        )
    test = Test(rule.line, located.subject, located.reading, ranges, forbidden, otherwise)
    return _Applied(rule, test, located.pointee)


def _covers(test: Test, reading: Reading, size: int, line: int) -> None:
    end = reading.offsets[0] + (reading.size if len(reading.offsets) == 1 else POINTER_SIZE)
    if end > size:
        way_out = f"copy at least {end}" if end <= rules.MAX_COPY else "remove copy"
        raise wrong(line, f"{test.subject} needs {end} bytes, and {size} are copied; {way_out}")


def _copy_risks(label: str, pointee: CType, size: int, line: int) -> Iterator[str]:
    if pointee.size > size:
        way_out = f"copy {pointee.size}" if pointee.size <= rules.MAX_COPY else "remove copy"
        cause = f"{pointee.name} has {pointee.size} bytes, so {label} could read past the copy"
        raise wrong(line, f"{cause}; {way_out}")
    if not pointee.is_const:
        yield f"the pointer is not const, and whatever {label} writes to the copy is lost"


def _copy(target: _Target, warnings: _Warnings) -> tuple[int, int] | None:
    """The one copy that serves all of a function's checks."""
    position, size, label = None, 0, target.function.label
    for rule, test, pointee in target.applied:
        if isinstance(rule, Block) or rule.copy is None or test.reading is None:
            continue
        wanted, line = rule.copy
        if len(test.reading.offsets) != 1:
            raise wrong(line, f"{test.subject} is not behind exactly one pointer; remove copy")
        if position not in (None, test.reading.position):
            raise wrong(line, f"only one argument of {label} can be copied; remove this copy")
        _covers(test, test.reading, wanted, line)
        position, size = test.reading.position, max(size, wanted)
        if pointee:
            warnings.extend((line, risk) for risk in _copy_risks(label, pointee, wanted, line))
    if position is None:
        return None
    for _, test, _ in target.applied:
        if test.reading and test.reading.offsets and test.reading.position == position:
            _covers(test, test.reading, size, test.line)
    return position, size


def _idle(target: _Target) -> Iterator[tuple[int, str]]:
    """Rules that a block keeps from ever being reached."""
    tests = [applied.test for applied in target.applied]
    first = next((i for i, test in enumerate(tests) if test.reading is None), None)
    for index, test in enumerate(tests):
        on_return = test.reading is not None and test.reading.position is None
        if first is not None and (index > first or on_return):
            block = f"the block of {target.function.label} at line {tests[first].line}"
            yield test.line, f"this rule can refuse nothing, because of {block}"


def _checked(target: _Target, warnings: _Warnings) -> Checked:
    symbol, site, _, slots, _ = target.function
    tests = tuple(applied.test for applied in target.applied)
    if slots > rules.MAX_SLOTS:
        cause = f"{symbol.label} takes more than {rules.MAX_SLOTS} words on the stack"
        raise wrong(tests[0].line, f"{cause}; check its callers instead")
    warnings.extend(_idle(target))
    module = "" if isinstance(symbol.owner, Vmlinux) else symbol.owner.name
    copy = _copy(target, warnings)
    return Checked(module, symbol.owner.build_id, symbol.name, *site, slots, tests, copy)


def _check_room(functions: Sequence[Checked]) -> None:
    tests = [test for function in functions for test in function.tests]
    # For each limit: what is counted, the most that fit, and the policy line of each item.
    needs = (
        ("functions", rules.MAX_FUNCTIONS, [f.tests[0].line for f in functions]),
        (
            "functions with no ftrace site",
            rules.MAX_PROBED,
            [f.tests[0].line for f in functions if f.probed],
        ),
        ("rules, counted for each function", rules.MAX_TESTS, [test.line for test in tests]),
        ("ranges", rules.MAX_RANGES, [test.line for test in tests for _ in test.ranges]),
    )
    for what, most, lines in needs:
        if len(lines) > most:
            cause = f"the policy has {len(lines)} {what}, and the monitor has room for {most}"
            raise wrong(sorted(lines)[most], f"{cause}; remove some")


def _describe(applied: _Applied, copy: tuple[int, int] | None) -> Iterator[str]:
    rule, test, pointee = applied
    result = f"returns {rule.outcome.text}" if rule.outcome else "returns"
    if isinstance(rule, Block) or test.reading is None:
        yield f"line {rule.line}: blocked; it {result} at once"
        return
    spans = (str(low) if low == high else f"{low} to {high}" for low, high in test.ranges)
    needs = [f"be {' or '.join(spans)}"] if test.ranges else []
    if rule.mask:
        needs.append(f"have no bit outside {rule.mask.value:#x}")
    yield f"line {rule.line}: {test.subject} must {' and '.join(needs)}; otherwise it {result}"
    position, depth = test.reading.position, len(test.reading.offsets)
    if copy and copy[0] == position and depth == 1:
        yield f"  the function is handed the checked copy, of {copy[1]} bytes"
    elif depth:
        fits = pointee is None or pointee.size <= rules.MAX_COPY
        reader = "caller" if position is None else "function"
        way_out = "; see copy" if depth == 1 and position is not None and fits else ""
        yield f"  the {reader} reads it again, and it may have changed by then{way_out}"


def _reached(callers: Callers, index: ModuleIndex) -> Iterator[str]:
    if callers.direct is None:
        yield "direct callers: unknown, as its module's code cannot be decoded"
    else:
        yield f"direct callers: {some(sorted(callers.direct), LONGEST_CALLERS) or 'none'}"
    if callers.exported_as:
        users = sorted({user for name in callers.exported_as for user in index.importing(name)})
        yield f"exported, and imported by: {some(users, LONGEST_CALLERS) or 'no module'}"
    if callers.address_taken:
        yield "its address is taken; calls through a pointer are covered too"


def _report(
    targets: Sequence[_Target], functions: Sequence[Checked], index: ModuleIndex
) -> Iterator[str]:
    places: dict[Owner, list[Place]] = {}
    for target in targets:
        places.setdefault(target.function.symbol.owner, []).append(target.function.symbol.place)
    callers = {owner: dict(owner.callers(own)) for owner, own in places.items()}
    for target, checked in zip(targets, functions, strict=True):
        function, symbol = target.function, target.function.symbol
        yield function.label + (" (no ftrace site, so a kprobe hooks it)" if checked.probed else "")
        lines = [line for applied in target.applied for line in _describe(applied, checked.copy)]
        if function.signature is None:
            lines.append(f"{function.why_untyped}, so types are as the policy gives them")
        lines += _reached(callers[symbol.owner][symbol.place], index)
        yield from (f"  {line}" for line in lines)
    yield INLINING


def resolve_checks(kernel: Kernel, policy: Policy, index: ModuleIndex) -> Resolved:
    in_order: list[Rule] = [*policy.checks, *policy.blocks]
    in_order.sort(key=lambda rule: rule.line)
    if not in_order:
        return Resolved()
    finder = Finder(kernel, index)
    # Targets are keyed by address, because a function can have several names.
    targets: dict[tuple[Owner, Place], _Target] = {}
    warnings: _Warnings = []
    for rule in in_order:
        for function in map(finder.find, rule.functions):
            symbol = function.symbol
            target = targets.setdefault((symbol.owner, symbol.place), _Target(function))
            if not any(applied.rule is rule for applied in target.applied):
                target.applied.append(_apply(function, rule, warnings))
    for target in targets.values():
        function = target.function
        if left := [c.label for c in function.clones if (c.owner, c.place) not in targets]:
            warning = f"a rule on {function.label} does not cover the compiler's clones"
            warnings.append((target.applied[0].rule.line, f"{warning}: {some(left)}"))
    functions = tuple(_checked(target, warnings) for target in targets.values())
    _check_room(functions)
    return Resolved(
        functions,
        tuple(
            printable(f"line {line} of the policy: {text}") for line, text in sorted(set(warnings))
        ),
        tuple(map(printable, _report(list(targets.values()), functions, index))),
    )
