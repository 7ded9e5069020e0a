"""What is read from the image agrees with the booted kernel."""

import hashlib

import pytest

from tests.harness.cli import kofferdam

pytestmark = pytest.mark.guest


def test_symbols_agree_on_every_symbol(plain, stock, kernel):
    printed = [line.split() for line in kofferdam("symbols", stock.vmlinuz).stdout.splitlines()]
    slide = plain.symbol("_stext") - kernel.text.start
    # Per-CPU offsets do not move. The serial port is slow, so the guest sends only a hash.
    moved = "".join(
        f"{int(address, 16) + (0 if kind in 'Aa' else slide):016x} {kind} {name}\n"
        for address, kind, name in printed
    )
    own = "grep -v '\t\\[' /proc/kallsyms"
    assert int(plain.run(f"{own} | wc -l")) == len(printed) > 50_000
    assert plain.run(f"{own} | sha256sum").split()[0] == hashlib.sha256(moved.encode()).hexdigest()


def test_identity_and_types_agree(plain, kernel):
    assert plain.run("uname -r") == kernel.release
    assert kernel.build_id in plain.run("xxd -p /sys/kernel/notes | tr -d '\n'")
    assert len(kernel.build_id) == 40
    btf = hashlib.sha256(kernel.vmlinux.data(".BTF")).hexdigest()
    assert plain.run("sha256sum /sys/kernel/btf/vmlinux").split()[0] == btf
