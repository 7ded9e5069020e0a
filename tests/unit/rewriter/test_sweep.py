"""A seeded sample of what `make sweep` does to every module."""

import random
import shutil

import pytest

from kofferdam.inputs.tree import ModuleTree, load_module
from kofferdam.lifter.code import Cause
from kofferdam.lifter.sequences.survey import survey_module
from kofferdam.pipeline.screen import Outcome
from kofferdam.rewriter.verify.listing import WINDOW, Listing
from kofferdam.support import host
from tools.sweep import Scan, Sweep, scan_tree, sweep

SEED = 1
HOLDERS, OTHERS = 3, 16
# The few modules with more bytes than this would take most of the time.
LARGEST = 400_000


def sample(tree):
    """Modules that hold a sequence, and modules that hold none."""
    holders, others = [], []
    for name in random.Random(SEED).sample(sorted(tree.paths), len(tree.paths)):
        if tree.paths[name].stat().st_size < LARGEST:
            module = load_module(tree.paths[name]).module
            if len(module.image) < LARGEST:
                (holders if survey_module(module).findings else others).append(name)
        if len(holders) >= HOLDERS and len(others) >= OTHERS:
            break
    return holders[:HOLDERS], others[:OTHERS]


def test_a_sample_is_rewritten_and_verified(stock, tree, tmp_path):
    holders, others = sample(tree)
    for name in holders + others:
        shutil.copy(tree.paths[name], tmp_path)
    scan = scan_tree(ModuleTree.scan(tmp_path))
    assert (scan.holders, len(holders)) == (set(holders), HOLDERS)
    result = sweep(stock, scan, holders + others, workers=1, with_copies=True)
    assert result.failures == result.uncopied == {}
    assert len(result.refusals) <= 1
    assert all(any(c.value in why for c in Cause) for why in result.refusals.values())


@pytest.mark.parametrize(
    ("refused", "holders", "failed", "missed"),
    [
        (10, 5, 0, []),
        (11, 0, 0, ["Refused"]),
        (6, 6, 0, ["Refused, holding a sequence"]),
        (0, 0, 1, ["Failed"]),
    ],
)
def test_a_missed_limit_is_named(refused, holders, failed, missed):
    outcomes = {f"r{n}": Outcome(refusal="why") for n in range(refused)}
    outcomes |= {f"f{n}": Outcome(failure="why") for n in range(failed)}
    result = Sweep(Scan(frozenset(f"r{n}" for n in range(holders)), 1), outcomes, 1, 1)
    assert [figure.title for figure in result.figures() if figure.missed] == missed
    assert sum("(holds a sequence)" in line for line in result.report()) == holders


@pytest.mark.parametrize("code", ["0fb9cc", "0f01e8", "0f01c6", "f30f38f802"])
def test_the_verifier_keeps_in_step_where_capstone_does_not(code, tmp_path):
    """As an instruction and inside one, at each place around the edge of Capstone's window."""
    known = bytes.fromhex(code)
    for lead in range(WINDOW - 16, WINDOW + 2):
        ops = [*[b"\x90"] * lead, known, b"\x48\xb8" + known.ljust(8, b"\0"), known, b"\xc3"]
        (tmp_path / "code").write_bytes(b"".join(ops))
        (tmp_path / "code.s").write_text('f: .incbin "code"\n')
        host.run("as", "code.s", "-o", "code.o", cwd=tmp_path)
        listing = Listing((tmp_path / "code.o").read_bytes())
        assert [line.size for line in listing.lines] == list(map(len, ops))


def test_only_bytes_that_the_loader_fills_are_unknown(tmp_path):
    source = "mov $a, %eax; movabs $a, %rax; .reloc ., R_X86_64_NONE, a; wrmsr; nop; nop\n"
    (tmp_path / "code.s").write_text(source)
    host.run("as", "code.s", "-o", "code.o", cwd=tmp_path)
    code = dict(Listing((tmp_path / "code.o").read_bytes()).known_code())[".text"]
    assert code.hex() == f"b8{'cc' * 4}48b8{'cc' * 8}0f309090"
