"""Every module of a stock kernel is rewritten and verified, or refused by name."""

import pytest

from kofferdam.lifter.code import Refusal
from kofferdam.lifter.crossings import lift_module
from kofferdam.lifter.imports import Providers
from kofferdam.pipeline import check_fit, claim_for
from kofferdam.rewriter.gates import rewrite_module
from kofferdam.rewriter.verify import find_problems
from kofferdam.sgt.build import build_sgt

pytestmark = pytest.mark.sweep


def test_every_module(kernel, tree):
    sources = tree.closure(tree.paths)
    providers = Providers(kernel, (source.module for source in sources.values()))
    refused, problems = {}, {}
    for name, source in sources.items():
        check_fit(providers, source)
        try:
            lifted = lift_module(kernel, source.module, providers.stack_slots)
        except Refusal as refusal:
            refused[name] = str(refusal)
            continue
        (gates,) = build_sgt(providers, [lifted], {name: "swept"}).modules
        result = rewrite_module(kernel, gates)
        if found := find_problems(result.image, claim_for(kernel, gates, result)):
            problems[name] = found[0]
    print(f"\n{kernel.release}: {len(sources) - len(refused)} of {len(sources)} rewritten")
    print(*(f"{name}: {why}" for name, why in refused.items()), sep="\n")
    assert problems == {}
    assert len(refused) < len(sources) / 100
