"""Modules whose local symbols and ftrace table are gone, against their unstripped truth."""

import json
import os
import re
import shutil

import pytest

from kofferdam.inputs import ghidra
from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.inputs.tree import ModuleTree, load_module
from kofferdam.lifter.code import Refusal, decode_bare, decode_module
from kofferdam.lifter.module import Import, Place
from kofferdam.lifter.modules.crossings import lift_module
from kofferdam.lifter.modules.imports import Providers
from kofferdam.lifter.modules.recovery import Claims, recover_functions
from kofferdam.retrofit.command import make_bundle
from kofferdam.rewriter.emit.restore import lift_restored
from kofferdam.support import host
from kofferdam.support.errors import UnsupportedError
from kofferdam.validation.guests import debian
from kofferdam.validation.guests.machine import Machine
from kofferdam.validation.guests.qemu import boot_qemu
from kofferdam.validation.guests.stock import FIXTURES, StockKernel
from tests.harness.bundles import OLDEST
from tests.harness.cli import assert_refused, kofferdam
from tests.harness.ghidra_jar import ghidra_jar
from tests.harness.status import status

LEAST_STARTS = 0.995
SLOW = pytest.mark.deployment


@pytest.fixture
def with_ghidra(monkeypatch):
    if ghidra.INSTALLED not in os.environ:
        monkeypatch.setenv(ghidra.SINGLE_JAR, str(ghidra_jar()))


def stripped(path, folder, *, keeps_table=False):
    copy = folder / f"{load_module(path).module.name}.ko"
    copy.write_bytes(load_module(path).module.image)
    table = () if keeps_table else ("--remove-section", "__mcount_loc")
    host.run("objcopy", "--strip-unneeded", "--discard-all", *table, copy)
    return copy


def named(module, place):
    """Stripping renumbers the sections."""
    return module.section_name(place), place.offset


def crossings(providers, module):
    lifted = lift_module(providers.kernel, module, providers.stack_slots)
    entries = {named(module, e.function.place): e for e in lifted.entries}
    return (
        {(at, named(module, p.field)): e.slots for at, e in entries.items() for p in e.pointers},
        {(named(module, e.instruction), e.name): e.slots for e in lifted.exits},
        {at for at, entry in entries.items() if entry.ftrace_site},
    )


def assert_recovered(stock, path, folder):
    tree, kernel = ModuleTree.scan(stock.modules), load_kernel(stock.vmlinuz)
    truth = tree.load(tree.add(path)).module
    providers = Providers(kernel, (s.module for s in tree.closure([truth.name]).values()))
    bare = load_module(stripped(path, folder)).module
    with pytest.raises(Refusal, match="code-outside-functions"):
        decode_module(bare)
    restored = lift_restored(providers, bare, ghidra.analyse).module

    true, found = (
        {named(m, f.place) for f in decode_module(m).functions} for m in (truth, restored)
    )
    print(f"{truth.name}: {len(true & found)} of {len(true)} starts, and {len(found - true)} false")
    assert len(true & found) >= LEAST_STARTS * len(true), sorted(true - found)
    assert len(found - true) <= (1 - LEAST_STARTS) * len(true), sorted(found - true)
    *wanted, sites = crossings(providers, truth)
    *got, recovered_sites = crossings(providers, restored)
    assert sites <= recovered_sites
    for needs, has in zip(wanted, got, strict=True):
        assert needs.keys() == has.keys()
        assert [at for at in needs if has[at] < needs[at]] == []


@pytest.mark.parametrize(
    ("kernel_name", "name"),
    [
        (OLDEST, "loop"),
        *(
            pytest.param(kernel_name, name, marks=SLOW)
            for kernel_name, name in (
                (OLDEST, "nf_tables"),
                ("5.10-cloud", "fat"),
                ("6.12-cloud", "virtio_net"),
                ("6.12-cloud", "overlay"),
                ("7.x-cloud", "bridge"),
            )
        ),
    ],
)
@pytest.mark.usefixtures("with_ghidra")
def test_functions_and_crossings_are_recovered(kernel_name, name, tmp_path):
    stock = StockKernel.fetch(kernel_name)
    assert_recovered(stock, ModuleTree.scan(stock.modules).paths[name], tmp_path)


@pytest.fixture(scope="module")
def bare(newest, tmp_path_factory):
    return stripped(ModuleTree.scan(newest.modules).paths["dummy"], tmp_path_factory.mktemp("bare"))


def test_without_ghidra_a_stripped_module_is_refused(newest, bare, tmp_path):
    env = {k: v for k, v in os.environ.items() if k not in (ghidra.INSTALLED, ghidra.SINGLE_JAR)}
    arguments = "--kernel", newest.vmlinuz, "--isolate", bare, "-o", tmp_path / "bundle"
    assert_refused(kofferdam("retrofit", *arguments, env=env), 3, bare, ghidra.INSTALLED)


@pytest.mark.parametrize(
    "script",
    [
        "echo 'ERROR REPORT SCRIPT ERROR: no such class'",
        "exit 1",
        'for last; do :; done; echo \'{"format": 1, "functions": [\' >"$last"',
        """for last; do :; done; echo '{"format": 1, "sha256": "of another file", "branches": [],
            "cases": [], "functions": [[".text", 16]]}' >"$last" """,
    ],
    ids=["status-0", "status-1", "half-written", "other-file"],
)
def test_a_failure_of_ghidra_is_never_a_result(bare, script, tmp_path, monkeypatch):
    launcher = tmp_path / "support/analyzeHeadless"
    launcher.parent.mkdir()
    launcher.write_text(f"#!/bin/sh\necho >>{tmp_path}/runs\n{script}\n")
    launcher.chmod(0o755)
    monkeypatch.setenv(ghidra.INSTALLED, str(tmp_path))
    for _ in range(2):
        with pytest.raises(UnsupportedError, match="Ghidra failed"):
            ghidra.analyse(load_module(bare).module)
    assert (tmp_path / "runs").read_text() == "\n\n"


def test_ghidras_claims_are_checked(newest, bare):
    kernel, code = load_kernel(newest.vmlinuz), decode_bare(load_module(bare).module)
    sound = recover_functions(kernel, code, Claims(frozenset(), (), ()))
    everywhere = frozenset(
        Place(f.place.section, f.place.offset + at) for f in sound for at in range(f.size)
    )
    assert recover_functions(kernel, code, Claims(everywhere, (), ())) == sound
    call = next(insn for insn in code.referring if isinstance(insn.branch_target, Import))
    for claim in ((call.place, Import("other")), (call.place.plus(1), call.branch_target)):
        with pytest.raises(Refusal, match="recovery-disputed"):
            recover_functions(kernel, code, Claims(frozenset(), [claim], ()))
    with pytest.raises(Refusal, match="another jump table"):
        recover_functions(kernel, code, Claims(frozenset(), (), [(call.place, call.place)]))


def test_a_module_that_keeps_some_of_its_symbols(newest, tmp_path):
    """As a closed object does once it is linked with its open glue."""
    truth = ModuleTree.scan(newest.modules).load("dummy").module
    (tmp_path / "dummy.ko").write_bytes(truth.image)
    host.run("objcopy", "--strip-unneeded", "--keep-symbol=dummy_xmit", tmp_path / "dummy.ko")
    partly, providers = (
        load_module(tmp_path / "dummy.ko").module,
        Providers(load_kernel(newest.vmlinuz), []),
    )
    with pytest.raises(Refusal, match="code-outside-functions"):
        decode_module(partly)
    restored = lift_restored(providers, partly, lambda _: Claims(frozenset(), (), ())).module
    assert crossings(providers, restored) == crossings(providers, truth)


@SLOW
def test_a_module_that_clang_built_with_kcfi_is_refused_by_name(newest, tmp_path):
    """Only the object is clang's: Debian's kernels have no kCFI for a whole module to go with."""
    (tmp_path / "one.c").write_text(
        "static int one(int (*f)(void)) { return f(); } void *keep = one;"
    )
    host.run("clang-16", "-fsanitize=kcfi", "-O2", "-c", "one.c", cwd=tmp_path)
    host.run("ld", "-r", newest.fixture("bystander"), "one.o", "-o", "linked.ko", cwd=tmp_path)
    for path in (tmp_path / "linked.ko", stripped(tmp_path / "linked.ko", tmp_path)):
        arguments = "--kernel", newest.vmlinuz, "--isolate", path, "-o", tmp_path / "bundle"
        assert_refused(kofferdam("retrofit", *arguments), 3, "refused (kcfi)")


def dkms_module(stock, folder):
    package = debian.unpacked("dm-writeboost", "bookworm", ["dm-writeboost-dkms"], lambda _: False)
    shutil.copytree(next(package.glob("usr/src/dm-writeboost-*")), folder / "source")
    source = next((folder / "source").rglob("dm-writeboost-target.c")).parent
    stock.kbuild(source)
    return source / "dm-writeboost.ko"


def switch_module(stock, folder):
    """Both objtool and the compiler are told that there are no retpolines."""
    shutil.copy(FIXTURES / "jump_table/vendor_switch.c", folder)
    flags = "-mindirect-branch=keep -fjump-tables"
    (folder / "Kbuild").write_text(f"obj-m := vendor_switch.o\nccflags-y := {flags}\n")
    stock.kbuild(folder, "CONFIG_RETPOLINE=")
    return folder / "vendor_switch.ko"


WRITEBOOST = """
    cd /tmp; truncate -s 16M slow fast; losetup /dev/loop0 slow; losetup /dev/loop1 fast
    dmsetup --noudevsync create boosted --table '0 32768 writeboost /dev/loop0 /dev/loop1'
    dd if=/bin/busybox of=/dev/dm-0 bs=4096 count=200 oflag=direct 2>/dev/null
    dmsetup --noudevsync suspend boosted; dmsetup --noudevsync resume boosted
    dmsetup --noudevsync message boosted 0 drop_caches; dmsetup --noudevsync remove boosted
    cmp -n 819200 slow /bin/busybox
"""


@SLOW
@pytest.mark.guest
@pytest.mark.usefixtures("with_ghidra")
def test_closed_modules_work_in_compartments(tmp_path):
    stock = StockKernel.fetch(OLDEST)
    for name in ("built", "bare"):
        (tmp_path / name).mkdir()
    built = [make(stock, tmp_path / "built") for make in (switch_module, dkms_module)]
    assert_recovered(stock, built[1], tmp_path)
    tree = ModuleTree.scan(stock.modules)
    files = [stripped(path, tmp_path / "bare") for path in (*built, tree.paths["fat"])]
    files.append(stripped(tree.paths["vfat"], tmp_path / "bare", keeps_table=True))
    make_bundle(stock.given, [*map(str, files)], None, tmp_path / "bundle")
    assert len(ghidra.analyse(load_module(files[0]).module).cases) >= 6

    machine = Machine.of(tmp_path / "bundle")
    root = machine.root()
    root.add_program(host.PACKAGE / host.require("dmsetup"), "usr/bin/dmsetup")
    with boot_qemu(machine.kernel, root) as guest:
        guest.run("modprobe loop; modprobe crc32c; modprobe vfat")
        expected = guest.run("/workloads/files")
        assert "too stripped" in guest.attempt("kofferdam-ctl apply").stderr
        guest.run("rmmod vfat fat; kofferdam-ctl apply; kofferdam-ctl load fat; modprobe vfat")
        assert "hooks on entries" in guest.attempt("! kofferdam-ctl status").stdout
        guest.run("rmmod vfat; kofferdam-ctl load vfat")
        guest.run("kofferdam-ctl load dm_writeboost; kofferdam-ctl load vendor_switch")
        assert guest.run("/workloads/files") == expected
        guest.run(WRITEBOOST)
        chosen = "for word in b14 d f; do echo $word >result; done; cat result"
        assert guest.run(f"cd /sys/module/vendor_switch/parameters; {chosen}") == "-42"
        assert [event for event in guest.events() if event["kind"] == "violation"] == []
        modules = status(guest)["compartments"]["fat"]["modules"]
        assert {module["state"] for module in modules.values()} == {"rewritten"}

    places = json.loads((tmp_path / "bundle/rewrites.json").read_text())["rewrites"]["fat"]
    image = (tmp_path / "bundle/modules/fat.ko").read_bytes()
    said = ghidra.run_script(image, "ShowBundle.java", str(tmp_path / "bundle"))
    marked, missed = map(int, re.search(r"(\d+) places marked, (\d+) not", said).groups())
    assert marked > sum(len(rewrite["places"]) for rewrite in places) * 0.9
    print(f"{marked} marked, {missed} not")
    assert missed < marked * 0.1
