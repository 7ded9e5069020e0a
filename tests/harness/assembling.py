"""Make a module out of generated assembly."""

from kofferdam.kallsyms import elf
from kofferdam.lifter.module import parse_module
from kofferdam.lifter.orc import orc_format
from kofferdam.rewriter.emit.annotate import annotate
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.support import host

HEAD = """
    .section .modinfo, "a"
    .asciz "name=generated"
    .section .gnu.linkonce.this_module, "aw"
    .quad 0
    .text
    .globl start
    .type start, @function
start:
"""


def assembled(kernel, folder, body):
    """A module with one function, and ORC for it."""
    (folder / "code.s").write_text(f"{HEAD}{body}\n.size start, . - start\n")
    host.run("as", "code.s", "-o", "code.o", cwd=folder)
    editor = ObjectEditor(elf.parse_elf((folder / "code.o").read_bytes()))
    annotate(editor, [editor.index(".text")], orc_format(kernel), {})
    return parse_module(editor.write())
