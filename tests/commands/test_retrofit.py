"""`kofferdam retrofit` and `doctor`, as a user runs them."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from kofferdam.bundle.manifest import Bundle
from kofferdam.inputs.tree import ModuleTree
from kofferdam.kallsyms.elf import parse_elf
from kofferdam.retrofit.command import make_bundle
from kofferdam.rewriter.emit.editor import ObjectEditor
from kofferdam.rewriter.monitor import build
from tests.harness.bundles import contents
from tests.harness.cli import assert_refused, document, kofferdam
from tests.harness.repository import REPOSITORY

ELEVEN = ",".join(
    f"nls_cp{page}" for page in (437, 737, 775, 850, 852, 855, 857, 860, 861, 862, 863)
)

RULES = 'on_violation = "quarantine"\ndeny_calls = ["setattr_prepare"]\n'
BLOCK = '[[block]]\nfunction = "nf_tables_newset"\nreturns = "-EPERM"\n'


@pytest.fixture
def retrofit(oldest, tmp_path):
    return lambda *arguments, output=tmp_path / "bundle", **settings: kofferdam(
        "retrofit", "--kernel", oldest.vmlinuz, *arguments, "-o", output, **settings
    )


@pytest.fixture
def afresh(tmp_path_factory):
    """An environment with an empty cache, in which everything is really computed."""
    return {**os.environ, "KOFFERDAM_CACHE": str(tmp_path_factory.mktemp("cache"))}


def test_a_bundle_is_whole_and_repeatable(retrofit, oldest, afresh, tmp_path):
    result = retrofit("--isolate", "vfat, virtio-net")
    assert result.returncode == 0, result.stderr
    assert "Compartment vfat (key 6)" in result.stdout
    shares = r"the core: ([\d,]+) of ([\d,]+) variables"
    closed, total = (int(n.replace(",", "")) for n in re.search(shares, result.stdout).groups())
    assert total / 2 < closed < total
    assert re.search(r"vfat: \d+ of \d+ variables.*allocating calls", result.stdout)
    assert "A hot one stops faulting, unless" in result.stdout
    assert "Rewriting vfat" in result.stderr
    first = contents(tmp_path / "bundle")
    manifest = document(first["manifest.json"], "manifest")
    document(first["sgt.json"], "sgt")
    assert document(first["tactics.json"], "tactics")["tactics"]["vmlinux"]["guard"] > 0
    assert first.keys() == {"manifest.json", *manifest["files"]}
    assert manifest["kernel"]["release"] == oldest.release
    assert first["modules/fat.ko"] == (oldest.modules / "kernel/fs/fat/fat.ko").read_bytes()
    described = subprocess.run(
        ["readelf", "-d", tmp_path / "bundle/kofferdam-ctl"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "no dynamic section" in described.stdout

    assert retrofit("--isolate", "virtio_net", "--isolate", "vfa[t]", env=afresh).returncode == 0
    assert contents(tmp_path / "bundle") == first
    assert retrofit("--isolate", "absent").returncode == 2
    assert contents(tmp_path / "bundle") == first
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]


@pytest.mark.boots
def test_the_cache_changes_nothing_but_the_time(retrofit, oldest, afresh, tmp_path):
    results = Path(afresh["KOFFERDAM_CACHE"], "results")
    vendor, policy = tmp_path / "vendor.ko", tmp_path / "policy"
    shutil.copy(oldest.modules / "kernel/drivers/net/dummy.ko", vendor)
    policy.write_text('format = 1\n[compartment.one]\nmodules = ["fat", "zz*"]\n')

    def entries():
        return {(path.name, path.stat().st_ino) for path in results.glob("*")}

    def run(isolate=vendor):
        """What the user gets, and the kinds of result that were computed for it."""
        before = entries()
        result = retrofit("--isolate", isolate, "--policy", policy, env=afresh)
        assert result.returncode == 0, result.stderr
        computed = {name.partition("-")[0] for name, _ in entries() - before} - {"proof"}
        return (result.stdout, result.stderr, contents(tmp_path / "bundle")), computed

    first, computed = run()
    assert computed == {"build", "closed", "ctl", "modules", "plan", "seals", "table", "retrofit"}
    assert first[1].count("warning: ") == 2
    assert run() == (first, set())

    (whole,) = results.glob("retrofit-*")
    whole.write_bytes(whole.read_bytes()[:-1])
    assert run() == (first, {"retrofit"})

    assert run(f"{vendor},loop")[1] == {"table", "retrofit"}
    vendor.write_bytes(vendor.read_bytes().replace(b"rtnl-link-dummy", b"rtnl-link-tummy"))
    (_, _, files), computed = run()
    assert computed == {"table", "retrofit"}
    assert b"rtnl-link-tummy" in files["modules/dummy.ko"]

    # Rules change the policy's module, and nothing that took long to build.
    policy.write_text(f"{policy.read_text()}{RULES}{BLOCK}")
    ruled, computed = run()
    assert computed == {"checks", "compartments"}
    changed = {name for name, data in ruled[2].items() if data != files[name]}
    assert changed == {"kofferdam_policy.ko", "policy.toml", "manifest.json"}
    assert run() == (ruled, set())
    policy.write_text(policy.read_text().replace("one", "two"))
    assert "Compartment two" in run()[0][0]


@pytest.mark.boots
def test_other_compiler_flags_give_another_gatekeeper(oldest, tmp_path, monkeypatch):
    """With the same identity, apply would keep a loaded gatekeeper that lacks a fix."""

    def identity(name):
        monkeypatch.setenv("KOFFERDAM_CACHE", str(tmp_path / f"{name}-cache"))
        result = make_bundle(oldest.given, ["dummy"], None, tmp_path / name)
        return result.built.gatekeeper_identity

    usual = identity("usual")
    monkeypatch.setattr(build, "KERNEL_FLAGS", (*build.KERNEL_FLAGS, "-falign-functions=64"))
    assert identity("aligned") != usual


def test_a_policy_reaches_the_manifest_and_the_summary(retrofit, oldest, tmp_path):
    policy = tmp_path / "policy"
    outside = '[outside]\ntrusted = ["vendor-edr"]\n'
    policy.write_text(f'format = 1\n{BLOCK}{outside}[compartment.one]\nmodules = ["FAT"]\n{RULES}')
    result = retrofit("--policy", policy)
    assert result.returncode == 0, result.stderr
    for words in ("violation: quarantine", "entries fail", "setattr_prepare", "nf_tables_newset"):
        assert words in result.stdout
    first = contents(tmp_path / "bundle")
    manifest = document(first["manifest.json"], "manifest")
    build_id = ModuleTree.scan(oldest.modules).load("nf_tables").module.elf.build_id
    checked = {"module": "nf_tables", "function": "nf_tables_newset", "build_id": build_id}
    assert manifest["policy"]["functions"] == [checked]
    assert manifest["policy"]["trusted"] == ["vendor_edr"]
    assert manifest["policy"]["identity"].encode() in first["kofferdam_policy.ko"]
    assert list(manifest["modules"]) == ["fat"]

    # The rules are looked up again, in a process that orders its sets differently.
    policy.write_bytes(b"\xef\xbb\xbf" + policy.read_bytes().replace(b'"FAT"', b'"fat"'))
    assert retrofit("--policy", policy).returncode == 0
    assert contents(tmp_path / "bundle")["kofferdam_policy.ko"] == first["kofferdam_policy.ko"]


def test_enforcement_decides_which_copies_and_gatekeepers_there_are(retrofit, tmp_path):
    ways = {"dummy": "Keys", "loop": "software"}
    groups = (f'[compartment.{m}]\nmodules = ["{m}"]\nenforcement = "{w}"' for m, w in ways.items())
    (tmp_path / "policy").write_text("\n".join(["format = 1", *groups]))
    result = retrofit("--policy", tmp_path / "policy")
    assert "Compartment loop (software checks)" in result.stdout
    assert "needs PKS" not in result.stderr
    manifest = Bundle.open(tmp_path / "bundle").manifest
    assert {name: manifest["modules"][name]["software"] for name in ways} == {
        "dummy": False,
        "loop": True,
    }
    nested = {name for name in manifest["files"] if name.startswith(("copies/", "software/"))}
    assert nested == {"copies/kofferdam_copy_loop.ko"}


def test_checks_and_blocks_need_nothing_isolated(retrofit, tmp_path):
    (tmp_path / "policy").write_text(f"format = 1\n{BLOCK}")
    result = retrofit("--policy", tmp_path / "policy")
    assert result.returncode == 0, result.stderr
    assert "sequences" not in result.stdout
    bundle = Bundle.open(tmp_path / "bundle")
    assert bundle.manifest["modules"] == {}
    assert document((bundle.folder / "sgt.json").read_text(), "sgt")["modules"] == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BLOCK.replace("newset", "newsett"), "did you mean nf_tables_newset?"),
        ('[outside]\ntrusted = ["an agent"]', "not a module's name"),
        ('[outside]\ntrusted = ["dummy"]', "dummy is isolated"),
        ('[compartment.x]\ndeny_calls = ["ether_setpu"]\nmodules = ["dummy"]', "ether_setup?"),
    ],
)
def test_a_wrong_rule_fails_before_anything_is_built(retrofit, tmp_path, text, cause):
    (tmp_path / "policy").write_text(f"format = 1\n{text}\n")
    result = retrofit("--isolate", "dummy", "--policy", tmp_path / "policy")
    assert_refused(result, 2, f"{tmp_path / 'policy'}: line 3: ", cause)
    assert "Planning" not in result.stderr


def test_an_lsmod_listing_and_dependents_outside(retrofit, tmp_path):
    (tmp_path / "lsmod").write_bytes(
        b"Module  Size  Used by\r\nfat  90112  1 vfat\r\n\r\ndummy 1 0\r\n"
    )
    result = retrofit("--isolate", f"@{tmp_path / 'lsmod'}")
    assert "stay outside, with the core's rights: msdos, vfat" in result.stderr
    assert json.loads((tmp_path / "bundle/manifest.json").read_text())["modules"].keys() == {
        "fat",
        "dummy",
    }


def test_all_takes_each_module_that_can_be_isolated(oldest, tmp_path):
    paths = ModuleTree.scan(oldest.modules).paths
    (tree := tmp_path / "modules").mkdir()
    # The first is refused, and the second lacks fat.
    for name in ("irqbypass", "kvm", "vfat", *ELEVEN.split(",")):
        shutil.copy(paths[name], tree)
    (tree / "damaged.ko").write_bytes(b"no module")
    (tmp_path / "policy").write_text('format = 1\n[compartment.x]\nmodules = ["zz*"]\n')
    options = ("--kernel", oldest.vmlinuz, "--modules", tree, "--policy", tmp_path / "policy")
    result = kofferdam("retrofit", *options, "--isolate", "all", "-o", tmp_path / "bundle")
    assert (result.returncode, result.stdout.count("(borrows a key)")) == (0, 12), result.stderr
    assert "Keys 6 to 14 are shared in turns by 12 compartments" in result.stdout
    assert re.findall(r"(\w+) stays outside", result.stderr) == ["damaged", "kvm", "vfat"]
    assert "line 3 of the policy: zz* matches no module" in result.stderr


@pytest.mark.parametrize(
    ("isolate", "status", "cause"),
    [
        ("", 2, "nothing to isolate"),
        ("vfta", 2, "did you mean vfat?"),
        ("ext4", 2, "built into this kernel"),
        ("zz*", 2, "matches zz*"),
        ("@/absent", 2, "No such file"),
        ("/absent.ko", 2, "No such file"),
        ("/bin/sh", 2, "not a kernel module"),
        ("kvm", 3, "refused (odd-code-address)"),
    ],
)
def test_what_cannot_be_isolated(retrofit, tmp_path, isolate, status, cause):
    assert_refused(retrofit("--isolate", isolate), status, cause)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        (lambda data: data[: len(data) // 2], 2, "truncated"),
        (lambda data: data[:18] + b"\xb7\x00" + data[20:], 2, "arm64"),
        (lambda data: data.replace(b"name=dummy", b"name=\x1b[2Jy"), 3, "\\x1b[2Jy"),
        (lambda data: data.replace(b"depends=\0", b"depends=z"), 2, "needs module z"),
    ],
)
def test_a_bad_module_file(retrofit, oldest, tmp_path, change, status, cause):
    path = tmp_path / "vendor.ko"
    path.write_bytes(change((oldest.modules / "kernel/drivers/net/dummy.ko").read_bytes()))
    assert_refused(retrofit("--isolate", path), status, path, cause)
    assert list(tmp_path.iterdir()) == [path]


def test_damage_in_a_dependency_is_not_blamed_on_the_kernel(retrofit, oldest, tmp_path):
    for name in ("fat.ko", "vfat.ko"):
        shutil.copy(oldest.modules / "kernel/fs/fat" / name, tmp_path)
    editor = ObjectEditor(parse_elf((tmp_path / "fat.ko").read_bytes()))
    editor.relocations[editor.index("__ksymtab_gpl")].clear()
    (tmp_path / "fat.ko").write_bytes(editor.write())
    result = retrofit("--modules", tmp_path, "--isolate", "vfat", output=tmp_path.parent / "b")
    assert_refused(result, 2, tmp_path / "fat.ko", "damaged")


def test_a_module_of_another_kernel(retrofit, oldest, newest):
    foreign = ModuleTree.scan(newest.modules).paths["dummy"]
    assert_refused(retrofit("--isolate", foreign), 2, foreign, newest.release, oldest.release)


def test_a_policy_that_names_no_module(retrofit, tmp_path):
    (tmp_path / "policy").write_text('format = 1\n[compartment.x]\nmodules = [\n"fat",\n"lop"]\n')
    result = retrofit("--policy", tmp_path / "policy")
    assert_refused(result, 2, tmp_path / "policy", "line 5", "did you mean loop?")


def test_a_users_folder_is_never_replaced(retrofit, oldest, machine_for, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert_refused(retrofit("--isolate", "dummy", output=tmp_path), 2, "not a bundle")
    assert_refused(retrofit("--isolate", "dummy", output=tmp_path / "notes"), 2, "not a folder")
    assert_refused(retrofit("--isolate", "dummy", output=tmp_path / "notes/b"), 2, "not a folder")
    assert_refused(kofferdam("retrofit", "-o", ".", cwd=tmp_path), 2, "the working folder")
    shutil.copytree(machine_for(oldest).bundle.folder, tmp_path, dirs_exist_ok=True)
    assert_refused(retrofit("--isolate", "dummy", output=tmp_path), 2, "notes is not part")
    assert (tmp_path / "notes").read_text() == "mine"
    assert_refused(
        retrofit("--isolate", "dummy", output=oldest.modules / "b"), 2, "among the input"
    )


def test_vm_checks_the_bundle_and_its_inputs(oldest, newest, machine_for, tmp_path):
    bundle = shutil.copytree(machine_for(oldest).bundle.folder, tmp_path / "bundle")
    assert_refused(
        kofferdam("vm", bundle, "--kernel", newest.vmlinuz, "--", "true"), 2, "not the build"
    )
    assert_refused(
        kofferdam("vm", bundle, "--modules", tmp_path / "bundle/modules", "--", "true"),
        2,
        "was made from",
    )
    assert_refused(kofferdam("vm", bundle, "--stock", "--audit", "--", "true"), 2, "--audit")
    assert_refused(kofferdam("vm", bundle), 2, "COMMAND")
    (bundle / "modules/vfat.ko").write_bytes(b"")
    assert_refused(kofferdam("vm", bundle, "--", "true"), 2, "vfat.ko", "damaged")
    (bundle / "manifest.json").write_text('{"format": 1}')
    assert_refused(kofferdam("vm", bundle, "--", "true"), 2, "manifest.json", "damaged")
    (bundle / "manifest.json").write_text("{")
    assert_refused(kofferdam("vm", bundle, "--", "true"), 2, "make the bundle again")


def test_doctor(tmp_path):
    assert document(kofferdam("doctor", "--json").stdout, "doctor")["ok"]
    result = kofferdam("doctor", "--json", env={**os.environ, "PATH": str(tmp_path)})
    assert result.returncode == 3
    assert "qemu-system-x86" in result.stderr
    assert not document(result.stdout, "doctor")["ok"]


def test_installed_from_a_git_url_it_builds_the_same_bundle(retrofit, oldest, afresh, tmp_path):
    """pip builds a wheel from the URL, so this covers wheels too."""
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(
        REPOSITORY,
        source,
        symlinks=True,
        ignore=shutil.ignore_patterns(".venv", ".git", ".*_cache"),
    )
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Test")):
        subprocess.run(["git", *command], cwd=source, capture_output=True, check=True)
    install = (
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        target,
        f"git+file://{source}",
    )
    subprocess.run([sys.executable, "-m", "pip", *install], capture_output=True, check=True)
    shutil.rmtree(source)

    # -S leaves out the editable install; the dependencies come from this environment.
    env = {**afresh, "PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"}
    arguments = ("retrofit", "--kernel", oldest.vmlinuz, "--isolate", "dummy", "-o", "there")
    subprocess.run(
        [sys.executable, "-S", target / "bin/kofferdam", *arguments],
        cwd=tmp_path,
        env=env,
        check=True,
    )
    assert retrofit("--isolate", "dummy").returncode == 0
    assert contents(tmp_path / "there") == contents(tmp_path / "bundle")
    for folder in ("validation", "fixtures"):
        shipped = {p for p in contents(target / "kofferdam" / folder) if "__pycache__" not in p}
        assert shipped == {p for p in contents(REPOSITORY / folder) if "__pycache__" not in p}
