"""Packages, root folders and unified images, and the choice among a tree's files."""

import io
import shutil
import tarfile

import pytest

from kofferdam.inputs import archives, locate
from kofferdam.inputs.given import Given
from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.inputs.tree import ModuleTree, load_module
from kofferdam.lifter.modules.imports import Providers
from kofferdam.pipeline.stages import check_fit
from kofferdam.support import host
from kofferdam.support.errors import InputError
from kofferdam.validation.guests import debian
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import boot_qemu
from tests.harness import lean
from tests.harness.cli import MEMORY_CAP, assert_refused, capped, kofferdam
from tests.harness.file_formats import bomb, pack
from tests.harness.fuzzing import fuzz, mutate

pytestmark = pytest.mark.xdist_group("inputs")

MODULES = ("fat", "vfat", "dummy")
SPEC = """Name: kernel
Version: 1
Release: 1
Summary: A kernel
License: GPL
AutoReqProv: no
%define _binary_payload w1.zstdio
%define __os_install_post true
%description
%install
cp -a {root}/. %{{buildroot}}
%files
/*
"""


@pytest.fixture(scope="module")
def paths(oldest):
    return ModuleTree.scan(oldest.modules).paths


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def fill(root, stock, paths, library="lib", image="boot/vmlinuz-{}"):
    for name in MODULES:
        put(root / f"{library}/modules/{stock.release}/kernel/{name}.ko", paths[name].read_bytes())
    if image:
        put(root / image.format(stock.release), stock.vmlinuz.read_bytes())
    return root


def deb(root):
    control = "Package: kernel\nVersion: 1\nArchitecture: amd64\nMaintainer: -\nDescription: -\n"
    put(root / "DEBIAN/control", control.encode())
    host.run("dpkg-deb", "-Zgzip", "-z1", "--build", root, root.with_suffix(".deb"))
    return root.with_suffix(".deb")


def rpm(root):
    spec = put(root.with_suffix(".spec"), SPEC.format(root=root).encode())
    host.run("rpmbuild", "-bb", "--define", f"_topdir {root}-rpm", spec)
    return next(root.parent.glob(f"{root.name}-rpm/RPMS/*/*.rpm"))


def unified(root, stock):
    """With systemd's stub, and an initramfs that begins with microcode."""
    stub = debian.unpacked("systemd-boot-efi", "bookworm", ["systemd-boot-efi"], lambda _: False)
    put(root / "kernel/x86/microcode/GenuineIntel.bin", b"microcode")
    for name in ("kernel", "lib"):
        host.run("bsdtar", "--format=newc", "-cf", f"{name}.cpio", name, cwd=root)
    rest = pack("gzip", (root / "lib.cpio").read_bytes())
    put(root / "initrd", (root / "kernel.cpio").read_bytes() + rest)
    host.run(
        *("objcopy", "--add-section", f".linux={stock.vmlinuz}", "--add-section", ".initrd=initrd"),
        *("--change-section-vma", ".linux=0x2000000", "--change-section-vma", ".initrd=0x4000000"),
        *(stub / "usr/lib/systemd/boot/efi/linuxx64.efi.stub", "linux.efi"),
        cwd=root,
    )
    return root / "linux.efi"


FORMS = {
    "root": lambda top, *its: [fill(top / "root", *its, "usr/lib")],
    "deb": lambda top, *its: [deb(fill(top / "root", *its))],
    "rpms": lambda top, stock, paths: [
        rpm(fill(top / "modules", stock, paths, image=None)),
        rpm(
            put(
                top / f"core/lib/modules/{stock.release}/vmlinuz", stock.vmlinuz.read_bytes()
            ).parents[3]
        ),
    ],
    "unified": lambda top, *its: [unified(fill(top / "root", *its, image=None), its[0])],
}


@pytest.fixture(scope="module")
def from_loose_files(oldest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loose")
    made = kofferdam("retrofit", "--kernel", oldest.vmlinuz, "--isolate", "dummy", "-o", folder)
    assert made.returncode == 0, made.stderr
    return Machine.of(folder).bundle.manifest["files"], kofferdam("symbols", oldest.vmlinuz).stdout


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_what_loose_files_give(form, oldest, paths, from_loose_files, tmp_path):
    sources = FORMS[form](tmp_path, oldest, paths)
    options = [word for source in sources for word in ("--from", source)]
    made = kofferdam("retrofit", *options, "--isolate", "dummy", "-o", tmp_path / "bundle")
    assert made.returncode == 0, made.stderr
    machine = Machine.of(tmp_path / "bundle")
    assert machine.tree.paths.keys() == set(MODULES)
    found = machine.bundle.manifest["files"], kofferdam("symbols", sources[-1]).stdout
    assert found == from_loose_files


def test_what_is_wrong_with_a_source(oldest, newest, paths, tmp_path):
    def retrofit(*options):
        return kofferdam("retrofit", *options, "--isolate", "dummy", "-o", tmp_path / "bundle")

    package = deb(fill(tmp_path / "modules", oldest, paths, image=None))
    assert_refused(retrofit("--from", package), 2, package, "has no kernel image")
    assert_refused(retrofit("--kernel", package), 2, package, "--from")
    cut = put(tmp_path / "cut.deb", package.read_bytes()[:50_000])
    assert_refused(retrofit("--from", cut), 2, cut, "cannot be unpacked")
    assert_refused(retrofit("--from", oldest.root, "--from", newest.root), 2, "several kernels")
    image = put(tmp_path / "image/boot/vmlinuz-1", oldest.vmlinuz.read_bytes()).parents[1]
    assert_refused(retrofit("--from", image), 2, oldest.release, "another --from")
    assert not (tmp_path / "bundle").exists()


def tar(*entries):
    """Each entry is a name, with its content or the target of a link."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in entries:
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def test_an_archive_reaches_nothing_outside_its_folder(tmp_path):
    outside, root = put(tmp_path / "outside/secret.ko", b"secret").parent, tmp_path / "root"
    entries = (
        ("lib/modules/1/away", str(outside)),
        ("lib/modules/1/away/written.ko", b"one"),
        ("lib/modules/1/read.ko", str(outside / "secret.ko")),
        ("../lib/modules/1/above.ko", b"two"),
        ("lib/modules/1/round.ko", "round.ko"),
        ("lib/modules/1/weak.ko", "/lib/modules/1/above.ko"),
    )
    archives.unpack(io.BytesIO(tar(*entries)), root)
    found = {str(p.relative_to(tmp_path)): p.read_bytes() for p in tmp_path.rglob("*.ko")}
    assert found == {
        "outside/secret.ko": b"secret",
        "root/lib/modules/1/away/written.ko": b"one",
        "root/lib/modules/1/above.ko": b"two",
        "root/lib/modules/1/weak.ko": b"two",
    }


def test_a_name_beyond_all_reason(tmp_path):
    with pytest.raises(InputError, match="has a name of over"):
        archives.unpack(io.BytesIO(tar(("a/" * 200_000, b""))), tmp_path)


def test_a_bomb_in_an_archive(tmp_path):
    entry = tarfile.TarInfo("lib/modules/1/large.ko")
    entry.size = MEMORY_CAP
    path = put(tmp_path / "bomb.tar.zst", bomb("zstd", entry.tobuf()))
    assert_refused(capped("symbols", path), 2, path, "unpacks to far more")


@pytest.mark.fuzz
def test_damaged_archives(tmp_path, request):
    put(tmp_path / "files/lib/modules/1/one.ko", b"one").with_name("two.ko").symlink_to("one.ko")
    host.run("bsdtar", "--format=newc", "-cf", "../cpio", "lib", cwd=tmp_path / "files")
    seeds = [path.read_bytes() for path in (tmp_path / "cpio", deb(tmp_path / "files"))]

    def unpack(data):
        shutil.rmtree(tmp_path / "root", ignore_errors=True)
        archives.unpack(io.BytesIO(data), tmp_path / "root")

    def make(chance):
        seed = chance.choice(seeds)
        return mutate(seed, [range(len(seed))], chance)

    fuzz(unpack, make, range(300 * request.config.getoption("fuzz")))


@pytest.mark.parametrize(
    ("configuration", "folders"),
    [
        ("", ["kernel", "updates/dkms", "extra"]),
        ("search updates extra built-in weak-updates", ["kernel", "extra", "weak-updates"]),
        ("search updates extra built-in weak-updates", ["kernel", "weak-updates/vendor"]),
        ("search weak-updates \\\n built-in # vendor", ["kernel", "updates", "weak-updates"]),
        ("search updates built-in\noverride dummy * vendor", ["kernel", "updates", "vendor"]),
        ("search updates built-in\noverride dummy 2.6.* vendor", ["updates", "vendor"]),
    ],
)
def test_the_file_is_the_one_that_depmod_chooses(oldest, paths, tmp_path, configuration, folders):
    tree = tmp_path / "lib/modules" / oldest.release
    for name in folders:
        put(tree / name / "dummy.ko", paths["dummy"].read_bytes())
    put(tmp_path / "etc/depmod.d/vendor.conf", f"{configuration}\n".encode())
    chosen = ModuleTree.scan(tree).paths["dummy"]
    host.run("depmod", "-b", tmp_path, "-C", tmp_path / "etc/depmod.d", oldest.release)
    assert chosen == tree / (tree / "modules.dep").read_text().partition(":")[0]
    # Once it has run, its word is what counts.
    (tmp_path / "etc/depmod.d/vendor.conf").write_text(f"search {folders[0]}\n")
    assert ModuleTree.scan(tree).paths["dummy"] == chosen


@pytest.mark.parametrize("overrides", [False, True])
def test_a_drivers_own_package(oldest, paths, tmp_path, overrides):
    """It is built for another release, and replaces the kernel's module only if it says so."""
    entries = [("lib/modules/other/extra/vendor/dummy.ko", b"theirs")]
    entries += [("etc/depmod.d/vendor.conf", b"override dummy * weak-updates/vendor")] * overrides
    given = Given(
        sources=(fill(tmp_path / "root", oldest, paths), put(tmp_path / "kmod.tar", tar(*entries)))
    )
    chosen = locate.find_modules(given, locate.find_kernel(given)).paths["dummy"]
    assert (chosen.read_bytes() == b"theirs") == overrides


def test_a_link_never_leads_out_of_its_root(paths, tmp_path):
    tree = tmp_path / "lib/modules/1"
    tree.mkdir(parents=True)
    (tree / "dummy.ko").symlink_to(paths["dummy"])
    assert ModuleTree.scan(tree).paths == {}


@pytest.fixture
def weak(oldest, paths, tmp_path):
    """A root whose dummy was built for another release, and is linked into this one."""
    root, other = fill(tmp_path / "root", oldest, paths), "6.1.0-10-cloud-amd64"
    image = load_module(paths["dummy"]).module.image.replace(
        oldest.release.encode(), other.encode()
    )
    path = put(root / f"lib/modules/{other}/extra/dummy.ko", image)
    assert load_module(path).module.info["vermagic"].startswith(other)
    tree = root / "lib/modules" / oldest.release
    (tree / "kernel/dummy.ko").unlink()
    (tree / "weak-updates").mkdir()
    (tree / "weak-updates/dummy.ko").symlink_to(f"/{path.relative_to(root)}")
    return root, path


def test_another_releases_module_fits_by_its_crcs(oldest, weak):
    root, path = weak
    given = Given(sources=(root,))
    assert locate.find_modules(given, locate.find_kernel(given)).paths["dummy"] == path
    providers = Providers(load_kernel(oldest.vmlinuz), [])
    check_fit(providers, load_module(path))
    row = load_module(path).module.versions["ether_setup"].to_bytes(8, "little") + b"ether_setup"
    path.write_bytes(path.read_bytes().replace(row, bytes(8) + b"ether_setup"))
    with pytest.raises(InputError, match="the CRC of ether_setup differs"):
        check_fit(providers, load_module(path))


@pytest.mark.guest
@pytest.mark.deployment
def test_the_kernel_takes_that_module_too(weak, tmp_path):
    made = kofferdam("retrofit", "--from", weak[0], "--isolate", "dummy", "-o", tmp_path / "bundle")
    assert made.returncode == 0, made.stderr
    machine = Machine.of(tmp_path / "bundle")
    with boot_qemu(machine.kernel, machine.root()) as guest:
        machine.start(guest, Mode.ENFORCE)
        guest.run("ip link add one type dummy; ip link set one up")


@pytest.mark.matrix
@pytest.mark.wide
def test_a_kernel_without_types_or_data_symbols(oldest, tmp_path):
    stock = lean.lean_kernel()
    debug, system_map = (stock.root / name for name in (lean.DEBUG_VMLINUX, lean.SYSTEM_MAP))

    def retrofit(*options):
        return kofferdam(
            "retrofit", "--from", stock.root, *options, "--isolate", "loop", "-o", tmp_path / "b"
        )

    assert_refused(retrofit(), 3, "keys, gates and rules would all be lost", "--system-map")
    assert_refused(retrofit("--system-map", system_map), 3, "no BTF", "--btf")
    others = put(tmp_path / "other.btf", load_kernel(oldest.vmlinuz).vmlinux.data(".BTF"))
    assert_refused(
        retrofit("--system-map", system_map, "--btf", others), 2, others, "another build"
    )
    wrong = put(tmp_path / "other.map", kofferdam("symbols", oldest.vmlinuz).stdout.encode())
    assert_refused(retrofit("--system-map", wrong, "--btf", debug), 2, wrong, "another build")

    host.run("pahole", f"--btf_encode_detached={tmp_path / 'own.btf'}", debug)
    assert retrofit("--system-map", debug, "--btf", tmp_path / "own.btf").returncode == 0
    assert " D init_task\n" not in kofferdam("symbols", stock.root).stdout
    assert " D init_task\n" in kofferdam("symbols", stock.root, "--system-map", system_map).stdout
