"""The cache of results saves time, and is never the cause of an error or a wrong answer."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.inputs.tree import ModuleTree, TreeIndex
from kofferdam.pipeline import stages
from kofferdam.support import cache, host
from kofferdam.support.errors import KofferdamError


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("KOFFERDAM_CACHE", str(tmp_path / "cache"))
    return cache.folder()


def ask(answer, key="key"):
    return cache.remember("test", (key,), lambda: answer)


def test_a_result_is_computed_once_for_each_key(results):
    assert [ask(False), ask(True), ask(2, "other"), ask(3, b"key")] == [False, False, 2, 3]
    assert cache.digest(b"ab", b"c") != cache.digest(b"a", b"bc")


def test_a_failure_is_not_remembered(results):
    with pytest.raises(ZeroDivisionError):
        cache.remember("test", ("key",), lambda: 1 / 0)
    assert ask(1) == 1


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-1], lambda data: data.replace(b"old", b"odd")]
)
def test_a_damaged_entry_is_replaced(results, damage):
    ask("old")
    (entry,) = results.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [ask("new"), ask("newer")] == ["new", "new"]


def test_an_entry_answers_only_under_its_own_name(results):
    ask(1, "one"), ask(2, "two")
    first, second = results.iterdir()
    first.replace(second)
    assert [ask(3, "one"), ask(3, "two")] == [3, 3]


@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_a_folder_that_others_can_write_is_not_used(results, mode):
    ask(1)
    results.chmod(mode)
    assert [ask(2), ask(3)] == [2, 3]
    results.chmod(0o700)
    assert ask(4) == 1


def test_nor_is_another_users_folder(results, monkeypatch):
    ask(1)
    monkeypatch.setattr(os, "geteuid", lambda: results.stat().st_uid + 1)
    assert ask(2) == 2


def test_nor_an_entry_that_others_can_write(results):
    ask(1)
    next(results.iterdir()).chmod(0o666)
    assert ask(2) == 2


def test_a_cache_that_cannot_be_made_is_no_error(results):
    results.parent.write_text("a file")
    assert [ask(1), ask(2)] == [1, 2]


def test_the_entries_used_longest_ago_make_room(results, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 4 * cache.BLOCK)
    ask("kept", "favourite")
    (results / "notes").write_text("mine")
    for number in range(10):
        for entry in results.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 60))
        assert ask(None, "favourite") == "kept"
        ask(number, number)
    assert len(list(results.glob("test-*"))) == 4
    assert (results / "notes").exists()
    assert [ask(None, 9), ask(None, 0)] == [9, None]


def test_processes_can_share_it_while_they_evict(results):
    script = (
        "from kofferdam.support import cache; cache.SIZE_LIMIT = 1 << 18\n"
        "for n in [*range(8)] * 40:\n"
        "    assert cache.remember('test', (n,), lambda: [n] * 30000) == [n] * 30000"
    )
    with ThreadPoolExecutor() as pool:
        runs = pool.map(subprocess.call, [[sys.executable, "-c", script]] * 3)
    assert list(runs) == [0, 0, 0]


@pytest.mark.parametrize(
    "name", ["rewriter/plan/kernel.py", "rewriter/gates/gates.S", "gatekeeper/monitor/main/main.c"]
)
def test_a_changed_source_file_misses(results, tmp_path, name):
    package = tmp_path / "kofferdam"
    shutil.copytree(host.PACKAGE, package)

    def run(answer):
        script = (
            f"from kofferdam.support import cache; print(cache.stage('test', (), lambda: {answer}))"
        )
        return int(host.run(sys.executable, "-c", script, cwd=tmp_path))

    assert [run(1), run(2)] == [1, 1]
    with (package / name).open("a") as file:
        file.write("\n")
    assert run(3) == 3


def test_nothing_is_kept_if_the_source_changed_meanwhile(results, monkeypatch):
    monkeypatch.setattr(cache, "SOURCES", "as it was at import")
    assert [cache.stage("test", (), lambda n=n: n) for n in (1, 2)] == [1, 2]


def test_another_assembler_or_library_misses(tmp_path, monkeypatch):
    seen = {stages.toolchain(), stages.toolchain()}
    (tmp_path / "as").write_text("#!/bin/sh\necho GNU assembler 9\n")
    (tmp_path / "as").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    seen.add(stages.toolchain())
    monkeypatch.setattr(stages, "CTL_LIBRARIES", ["-lmine"])
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path))
    for content in ("old", "new"):
        (tmp_path / "libmine.a").write_text(content)
        seen.add(stages.toolchain())
    assert len(seen) == 4


def test_a_changed_kernel_misses(newest, results, tmp_path):
    path = tmp_path / "vmlinuz"
    shutil.copy(newest.vmlinuz, path)
    assert KernelFile(path).build.release == newest.release
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(KofferdamError):
        _ = KernelFile(path).build


def test_a_changed_module_tree_misses(newest, results, tmp_path):
    image = ModuleTree.scan(newest.modules).load("vfat").module.image
    (tmp_path / "empty.ko").touch()
    digests = set()
    for needed, dependents in ((b"fat", ["vfat"]), (b"fit", [])):
        (tmp_path / "vfat.ko").write_bytes(image.replace(b"depends=fat", b"depends=" + needed))
        tree = ModuleTree.scan(tmp_path)
        assert tree.dependents({"fat"}) == dependents
        assert TreeIndex(tree).defining("vfat_lookup") == ["vfat"]
        digests.add(tree.digest)
    assert len(digests) == 2
