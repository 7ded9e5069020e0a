"""Find the kernel and its modules in whatever the user has named."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kofferdam.inputs import archives, roots
from kofferdam.inputs.files import file_digest, read_file
from kofferdam.inputs.given import Given
from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.inputs.tree import ModuleTree
from kofferdam.kallsyms.image import PE_MAGIC, unified_sections
from kofferdam.support import host
from kofferdam.support.errors import InputError, KofferdamError, reading, some

UNIFIED_FOLDERS = ("boot/EFI/Linux", "boot/efi/EFI/Linux", "efi/EFI/Linux")
# Where a unified image's kernel is put, beside the files of its initramfs.
UNIFIED_KERNEL = "boot/vmlinuz-unified"
# Installing a package that was built for one release links these folders into other releases.
LINKED_FOLDERS = ("extra", "updates")


def _head(path: Path) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(512)


def _is_unified(path: Path) -> bool:
    with reading(path):
        return _head(path).startswith(PE_MAGIC) and bool(unified_sections(read_file(path)))


def is_container(path: Path) -> bool:
    """Is this a folder or an archive for --from, rather than a kernel image?"""
    return path.is_dir() or (path.is_file() and archives.is_archive(_head(path), path.name))


def _root_for(source: Path) -> Path:
    """The root folder of a --from source. A file is unpacked into the cache, under its hash."""

    def unpack(root: Path) -> None:
        if not _is_unified(source):
            with source.open("rb") as file:
                archives.unpack(file, root)
            return
        sections = unified_sections(read_file(source))
        (root / UNIFIED_KERNEL).parent.mkdir()
        if initramfs := sections.get(".initrd"):
            archives.unpack(io.BytesIO(initramfs), root)
        (root / UNIFIED_KERNEL).write_bytes(sections[".linux"])

    if source.is_dir():
        return source.absolute()
    digest = file_digest(source)
    with reading(source):
        return host.cached(f"unpacked/{digest[:32]}", unpack)


def _images(root: Path) -> Iterator[Path]:
    yield from roots.matching(root, "boot", "vmlinuz-*")
    for library in roots.LIBRARIES:
        for folder in roots.matching(root, library, "*"):
            yield from roots.matching(root, str(folder.relative_to(root)), "vmlinuz*")
    for name in UNIFIED_FOLDERS:
        yield from roots.matching(root, name, "*.efi")


def _plain(image: Path) -> Path:
    """The kernel in a unified image, which an emulator cannot boot; other images as they are."""
    return _root_for(image) / UNIFIED_KERNEL if image.is_file() and _is_unified(image) else image


def _running_kernel() -> Path:
    release = os.uname().release
    for path in (Path("/boot", f"vmlinuz-{release}"), Path("/lib/modules", release, "vmlinuz")):
        if path.exists():
            return path
    raise InputError(
        f"/boot/vmlinuz-{release}: the running kernel's image is not there; give --kernel"
    )


def _only_kernel(given: Given, tops: Sequence[Path], build_id: str | None) -> Path:
    """Find the one kernel in the sources. If they have several, `build_id` chooses."""
    builds: dict[str | None, Path] = {}
    unusable = None
    for image in dict.fromkeys(image for root in tops for image in _images(root)):
        try:
            builds.setdefault(KernelFile(_plain(image)).build.build_id, image)
        except KofferdamError as error:
            unusable = unusable or error
    names = " and ".join(map(str, given.sources))
    if build_id in builds:
        return builds[build_id]
    if len(builds) > 1:
        images = some([str(image) for image in builds.values()])
        raise InputError(f"{names}: has several kernels; give one as the kernel: {images}")
    if not builds:
        raise unusable or InputError(
            f"{names}: has no kernel image; give its package with another --from, or --kernel"
        )
    return next(iter(builds.values()))


def _beside(tops: Sequence[Path], *names: str) -> Path | None:
    paths = (roots.within(root, name) for name in names for root in tops)
    return next(filter(Path.is_file, paths), None)


def _roots(given: Given) -> list[Path]:
    return [_root_for(source) for source in given.sources]


def find_kernel(given: Given, build_id: str | None = None) -> KernelFile:
    tops = _roots(given)
    if given.kernel and is_container(given.kernel):
        raise InputError(f"{given.kernel}: a package or a folder; give it with --from")
    path = given.kernel or (_only_kernel(given, tops, build_id) if tops else _running_kernel())
    image = KernelFile(_plain(path), given.btf, given.system_map)
    if not tops or image.build.is_whole:
        return image
    release = image.build.release
    debug = _beside(
        tops,
        f"usr/lib/debug/boot/vmlinux-{release}",
        f"usr/lib/debug/lib/modules/{release}/vmlinux",
    )
    maps = (f"{library}/{release}/System.map" for library in roots.LIBRARIES)
    system_map = given.system_map or debug or _beside(tops, f"boot/System.map-{release}", *maps)
    return KernelFile(image.path, given.btf or debug, system_map)


def _folders(given: Given, image: KernelFile) -> list[Path]:
    release, tops = image.build.release, _roots(given)
    found = [given.modules] if given.modules else []
    found += filter(None, (roots.modules_in(root, release) for root in tops))
    # The kernel's own modules come first, since depmod's files are with them.
    found.sort(key=lambda folder: folder != given.modules and not (folder / "kernel").is_dir())
    if not found and not tops:
        # Look beside the kernel's boot folder, as in an unpacked package; then on this machine;
        # then in the unpacked unified image.
        named = (given.kernel or image.path).absolute()
        beside = (
            roots.root_of(named.parent),
            named.parent.parent,
            Path("/"),
            image.path.parent.parent,
        )
        found = [f for root in filter(None, beside) if (f := roots.modules_in(root, release))][:1]
    if not found:
        way_out = "the package that has them with another --from" if tops else "--modules"
        raise InputError(
            f"/lib/modules/{release}: the kernel's modules are not there; give {way_out}"
        )
    return found


def _weak_updates(given: Given, release: str) -> Iterator[Path]:
    """The modules of packages that are built for another release, and have no kernel."""
    for source, root in zip(given.sources, _roots(given), strict=True):
        if not source.is_dir() and not roots.modules_in(root, release) and not any(_images(root)):
            for library in roots.LIBRARIES:
                yield from (
                    f for name in LINKED_FOLDERS for f in sorted(root.glob(f"{library}/*/{name}"))
                )


def find_modules(given: Given, image: KernelFile) -> ModuleTree:
    weak = list(_weak_updates(given, image.build.release))
    return ModuleTree.scan(*_folders(given, image), weak=weak)
