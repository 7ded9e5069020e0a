"""The monitor's folders depend one way, in the order that its layers.toml gives."""

import tomllib

import pytest

from kofferdam.kallsyms import elf
from kofferdam.pipeline import stages
from kofferdam.retrofit.command import make_bundle
from kofferdam.rewriter.monitor import build, gatekeeper
from kofferdam.rewriter.monitor.sources import MONITOR, Feature, included_by, monitor_units
from kofferdam.support import cache

DATA = tomllib.loads((MONITOR / "layers.toml").read_text())
LAYERS = list(DATA["layers"])
LISTED = {(file, symbol) for symbol, entry in DATA["upward"].items() for file in entry["files"]}
EVERY_FEATURE = """format = 1
[compartment.strict]
modules = ["dummy"]
level = "strict"
[compartment.built_in]
functions = ["ndisc_mc_map"]
[seal]
page_tables = true
"""
# Small modules, and more of them than there are keys.
MODULES = [f"nls_cp{page}" for page in (437, 737, 775, 850, 852, 855, 857, 860, 861, 862, 863)]


def name_of(path):
    return str(path.relative_to(MONITOR))


def upward(uses, layers=LAYERS):
    """Of (user, what it uses, where that is defined), those that lead to a higher layer."""

    def height(file):
        return layers.index(file.partition("/")[0])

    return {(user, used) for user, used, home in uses if height(home) > height(user)}


@pytest.fixture(scope="module")
def includes():
    return [
        (name_of(source), name_of(header), name_of(header))
        for source in MONITOR.rglob("*.[chS]")
        for header in included_by(source)
        if header.is_relative_to(MONITOR)
    ]


@pytest.fixture(scope="module")
def references(newest, tmp_path_factory):
    """From the objects of a gatekeeper that has every optional feature."""
    symbols = {}
    compile_units, stage = build.compile_units, cache.stage

    def compile_and_read(kernel, folder, name, sources):
        objects = compile_units(kernel, folder, name, sources)
        for source, path in zip(sources, objects, strict=True):
            if source.is_relative_to(MONITOR):
                found = elf.parse_elf(path.read_bytes()).symbols
                symbols[name_of(source)] = [s for s in found if s.bind != elf.STB_LOCAL]
        return objects

    def build_afresh(kind, key, compute):
        return compute() if kind == "retrofit" else stage(kind, key, compute)

    def build_with_views(kernel, plan, sgt, rewritten, _, **_options):
        """No policy may have both views and a strict compartment, but the two compile together."""
        return gatekeeper.build_monitor(kernel, plan, sgt, rewritten, has_views=True)

    folder = tmp_path_factory.mktemp("layers")
    (folder / "policy").write_text(EVERY_FEATURE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "compile_units", compile_and_read)
        patch.setattr(cache, "stage", build_afresh)
        patch.setattr(stages, "build_monitor", build_with_views)
        make_bundle(newest.given, MODULES, folder / "policy", folder / "bundle")
    assert set(symbols) == set(map(name_of, monitor_units(tuple(Feature))))
    homes = {s.name: f for f, each in symbols.items() for s in each if s.section != elf.SHN_UNDEF}
    return [
        (file, symbol.name, homes[symbol.name])
        for file, each in symbols.items()
        for symbol in each
        if symbol.section == elf.SHN_UNDEF and symbol.name in homes
    ]


def test_each_folder_is_a_layer():
    assert {name_of(path).partition("/")[0] for path in MONITOR.rglob("*.[chS]")} == set(LAYERS)


def test_no_header_is_from_a_higher_layer(includes):
    assert upward(includes) == set()


def test_only_the_listed_symbols_are_from_a_higher_layer(references):
    """This also fails for a listed use that has gone."""
    assert upward(references) == LISTED
    assert all(entry["reason"] for entry in DATA["upward"].values())


def test_a_wrong_order_is_noticed(includes, references):
    wrong = [*(layer for layer in LAYERS if layer != "pks"), "pks"]
    assert ("trap/entry.S", "pks/pkrs.h") in upward(includes, wrong)
    assert ("trap/trap.c", "kd_write_pkrs") in upward(references, wrong)
