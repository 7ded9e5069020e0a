"""Kernel images in every form, and what is read from them."""

import struct
import subprocess

import pytest

from kofferdam.kallsyms import compression
from kofferdam.kallsyms.image import PAYLOAD, SECTOR, SETUP_SECTORS
from kofferdam.kallsyms.kernel import parse_kernel
from tests.harness.cli import assert_refused, capped, kofferdam
from tests.harness.file_formats import PACKERS, bomb, pack


@pytest.fixture(scope="module")
def parts(newest):
    """A bzImage's set-up code, the vmlinux in it, and the kernel that it is."""
    image = newest.vmlinuz.read_bytes()
    offset, size = struct.unpack_from("<II", image, PAYLOAD)
    start = (image[SETUP_SECTORS] + 1) * SECTOR + offset
    return image[:start], compression.decompress(image[start : start + size]), parse_kernel(image)


@pytest.mark.parametrize("name", PACKERS)
def test_every_compression(parts, name):
    setup, vmlinux, expected = parts
    payload = pack(name, vmlinux)
    image = bytearray(setup + payload)
    struct.pack_into("<I", image, PAYLOAD + 4, len(payload))
    assert parse_kernel(bytes(image)) == expected


def test_plain_elf(parts):
    assert parse_kernel(parts[1]) == parts[2]


@pytest.mark.parametrize("name", PACKERS)
def test_cut_compressed_data_is_refused(parts, name, tmp_path):
    (tmp_path / "cut").write_bytes(pack(name, parts[1][: 1 << 20])[:100_000])
    assert_refused(kofferdam("symbols", tmp_path / "cut"), 2, tmp_path / "cut", "again")


@pytest.mark.parametrize("name", PACKERS)
def test_a_bomb_is_refused_under_a_memory_cap(name, tmp_path):
    (tmp_path / "bomb").write_bytes(bomb(name))
    assert_refused(capped("symbols", tmp_path / "bomb"), 2, tmp_path / "bomb", "unpacks to over")


def test_exports_and_crcs_agree_with_the_vendors_list(stock, kernel):
    listing = stock.root / "usr/src" / f"linux-headers-{stock.release}" / "Module.symvers"
    rows = [line.split("\t") for line in listing.read_text().splitlines()]
    expected = {
        name: (int(crc, 16), kind.endswith("GPL"), namespace)
        for crc, name, module, kind, namespace in rows
        if module == "vmlinux"
    }
    assert {n: (e.crc, e.gpl_only, e.namespace) for n, e in kernel.exports.items()} == expected
    assert all(export.address in kernel.addresses(n) for n, export in kernel.exports.items())


def test_vermagic_and_types_agree_with_a_module(kernel, tree):
    module = tree.load("vfat").module
    assert kernel.vermagic == module.info["vermagic"]
    this_module = module.elf.data(".gnu.linkonce.this_module")
    assert len(this_module) == kernel.field("module").size
    assert this_module.startswith(b"vfat\0", kernel.field("module", "name").offset)


def test_binutils_reads_the_symbolised_elf(stock, kernel, tmp_path):
    assert kofferdam("symbols", stock.vmlinuz, "--elf", tmp_path / "vmlinux").returncode == 0
    listed = subprocess.run(
        ["nm", tmp_path / "vmlinux"], capture_output=True, text=True, check=True
    )
    found = {(int(line[:16], 16), line[19:]) for line in listed.stdout.splitlines()}
    assert found == {(symbol.address, symbol.name) for symbol in kernel.symbols}
    assert parse_kernel((tmp_path / "vmlinux").read_bytes()).symbols == kernel.symbols


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda setup, vmlinux: b"", "empty"),
        (lambda setup, vmlinux: b"hello\n" * 1000, "not a kernel image"),
        (lambda setup, vmlinux: setup + bytes(1000), "truncated bzImage"),
        (lambda setup, vmlinux: setup[:0x240], "damaged"),
        (lambda setup, vmlinux: vmlinux[: 1 << 20], "truncated ELF"),
        (lambda setup, vmlinux: vmlinux[:18] + b"\xb7\x00" + vmlinux[20:], "arm64"),
        (lambda setup, vmlinux: bytes(0x38) + b"ARM\x64" + bytes(4096), "arm64"),
        (lambda setup, vmlinux: vmlinux.replace(b"3\x004\x005\x00", bytes(6)), "no kallsyms"),
    ],
)
def test_unusable_images(parts, tmp_path, make, cause):
    (tmp_path / "vmlinuz").write_bytes(make(*parts[:2]))
    assert_refused(kofferdam("symbols", tmp_path / "vmlinuz"), 2, tmp_path / "vmlinuz", cause)


def test_other_files_are_not_kernels(newest, tmp_path):
    assert_refused(kofferdam("symbols", "/bin/sh"), 2, "no kallsyms")
    assert_refused(kofferdam("symbols", newest.fixture("bystander")), 2, "not a kernel")
    assert_refused(kofferdam("symbols", tmp_path), 2, "has no kernel image")
    assert_refused(kofferdam("symbols", tmp_path / "absent"), 2, "No such file")
