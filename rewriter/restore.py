"""Give a module back the symbols and the ftrace table that its vendor has stripped."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from kofferdam.kallsyms import elf
from kofferdam.kallsyms.btf import POINTER_SIZE
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.lifter import tables, x86
from kofferdam.lifter.code import Cause, Code, Refusal, decode_bare, decode_module
from kofferdam.lifter.crossings import KFUNC, check_kind
from kofferdam.lifter.module import Module, parse_module
from kofferdam.lifter.recovery import Claims, recover_functions, tracing_calls
from kofferdam.rewriter.editor import ObjectEditor

PREFIX = b"\x90" * 16


def lacks_ftrace_table(module: Module) -> bool:
    return x86.FENTRY in module.imports and not module.elf.data(tables.FTRACE_SITES)


def _is_stripped(module: Module) -> bool:
    if any(s.type == elf.STT_FUNC and s.bind == elf.STB_LOCAL for s in module.elf.symbols):
        return False
    try:
        decode_module(module)
    except Refusal as refusal:
        return f"({Cause.UNOWNED.value})" in str(refusal)
    return False


def _symbols(kernel: Kernel, code: Code, claims: Claims) -> Iterator[elf.Symbol]:
    module = code.module
    for name, place, size in recover_functions(kernel, code, claims):
        yield elf.Symbol(name, elf.STB_LOCAL, elf.STT_FUNC, *place, size)
        before = place.plus(-len(PREFIX))
        if module.elf.sections[place.section].data.endswith(PREFIX, 0, place.offset):
            yield elf.Symbol(f"__pfx_{name}", elf.STB_LOCAL, elf.STT_FUNC, *before, len(PREFIX))
    # There is no telling which functions BPF may call by name, so each that has one gets a gate.
    ids = module.elf.index(".BTF_ids")
    if ids and not any(KFUNC.fullmatch(symbol.name) for symbol in module.elf.symbols):
        for function in code.functions:
            if function.name not in ("init_module", "cleanup_module", *module.exports):
                yield elf.Symbol(
                    f"__BTF_ID__func__{function.name}__0", elf.STB_LOCAL, elf.STT_NOTYPE, ids, 0
                )


def restore(kernel: Kernel, module: Module, analyse: Callable[[Module], Claims]) -> Module:
    """No code moves, so what is planned for the result holds for the vendor's file too."""
    check_kind(module)
    is_stripped = _is_stripped(module)
    if not (is_stripped or lacks_ftrace_table(module)):
        return module
    code, editor = decode_bare(module), ObjectEditor(module.elf)
    for symbol in _symbols(kernel, code, analyse(module)) if is_stripped else ():
        editor.add_symbol(symbol)
    if lacks_ftrace_table(module):
        rows = ((bytes(POINTER_SIZE), [(0, elf.R_64, site)]) for site, _ in tracing_calls(code))
        editor.append_rows(tables.FTRACE_SITES, rows)
    return parse_module(editor.write())
