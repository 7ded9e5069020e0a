"""Give a module back the symbols and the ftrace table that its vendor has stripped."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.btf import POINTER_SIZE
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import Cause, Code, Refusal, decode_bare
from kofferdam.lifter.module import Module, parse_module
from kofferdam.lifter.modules.crossings import KFUNC, Lifted, check_kind, lift_module
from kofferdam.lifter.modules.imports import Providers
from kofferdam.lifter.modules.recovery import Claims, recover_functions, tracing_calls
from kofferdam.rewriter.emit.editor import ObjectEditor

PREFIX = b"\x90" * 16


def _lacks_ftrace_table(module: Module) -> bool:
    return x86.FENTRY in module.imports and not module.elf.data(tables.FTRACE_SITES)


def _symbols(kernel: Kernel, code: Code, claims: Claims) -> Iterator[elf.Symbol]:
    module = code.module
    for name, place, size in recover_functions(kernel, code, claims):
        yield elf.Symbol(name, elf.STB_LOCAL, elf.STT_FUNC, *place, size)
        before = place.plus(-len(PREFIX))
        if module.elf.sections[place.section].data.endswith(PREFIX, 0, place.offset):
            yield elf.Symbol(f"__pfx_{name}", elf.STB_LOCAL, elf.STT_FUNC, *before, len(PREFIX))
    # The list of kfuncs is stripped, so treat each named function as one, which gives it a gate.
    ids = module.elf.index(".BTF_ids")
    if ids and not any(KFUNC.fullmatch(symbol.name) for symbol in module.elf.symbols):
        for function in code.functions:
            if function.name not in ("init_module", "cleanup_module", *module.exports):
                yield elf.Symbol(
                    f"__BTF_ID__func__{function.name}__0", elf.STB_LOCAL, elf.STT_NOTYPE, ids, 0
                )


def _restore(kernel: Kernel, module: Module, analyse: Callable[[Module], Claims] | None) -> Module:
    if not (analyse or _lacks_ftrace_table(module)):
        return module
    code, editor = decode_bare(module), ObjectEditor(module.elf)
    for symbol in _symbols(kernel, code, analyse(module)) if analyse else ():
        editor.add_symbol(symbol)
    if _lacks_ftrace_table(module):
        rows = ((bytes(POINTER_SIZE), [(0, elf.R_64, site)]) for site, _ in tracing_calls(code))
        editor.append_rows(tables.FTRACE_SITES, rows)
    return parse_module(editor.write())


def lift_restored(
    providers: Providers, module: Module, analyse: Callable[[Module], Claims]
) -> Lifted:
    """Lift a module, restoring what is stripped. No code moves, so plans fit the vendor's file."""
    kernel = providers.kernel
    check_kind(module)
    try:
        return lift_module(kernel, _restore(kernel, module, None), providers.stack_slots)
    except Refusal as refusal:
        if f"({Cause.UNOWNED.value})" not in str(refusal):
            raise
    return lift_module(kernel, _restore(kernel, module, analyse), providers.stack_slots)
