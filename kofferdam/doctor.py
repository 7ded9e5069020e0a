"""`kofferdam doctor`: can this machine build and test bundles?"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from ctypes.util import find_library
from functools import partial
from typing import NamedTuple

import click

from kofferdam.rewriter.monitor.build import CTL_LIBRARIES, KERNEL_FLAGS
from kofferdam.support import host
from kofferdam.support.errors import KofferdamError, UnsupportedError
from kofferdam.validation.guests import debian, qemu

FORMAT = 1


class Check(NamedTuple):
    name: str
    needed_for: str
    package: str
    probe: Callable[[], object]


def _compiles(source: str, *flags: str) -> bool:
    with host.scratch() as folder:
        (folder / "probe.c").write_text(source)
        host.run("gcc", "probe.c", *flags, cwd=folder)
    return True


def _qemu_has_pks() -> bool:
    return "pks" in host.run(qemu.PROGRAM, "-cpu", "help").split()


def _checks() -> Iterator[Check]:
    yield Check(
        "gcc 11 or later, for x86-64",
        "retrofit",
        "gcc",
        partial(_compiles, "int x;", "-c", *KERNEL_FLAGS),
    )
    for header, package, library in zip(
        ("jansson.h", "sha2.h"), ("libjansson-dev", "libmd-dev"), CTL_LIBRARIES, strict=True
    ):
        program = f"#include <{header}>\nint main(void) {{ return 0; }}\n"
        yield Check(
            f"static {package.removesuffix('-dev')}",
            "retrofit",
            package,
            partial(_compiles, program, "-static", library),
        )
    yield Check("libarchive", "retrofit", "libarchive-tools", partial(find_library, "archive"))
    yield Check("QEMU with PKS", "vm", "qemu-system-x86", _qemu_has_pks)
    yield Check("Debian's archive keys", "demo", "debian-archive-keyring", debian.KEYRING.exists)
    for needed_for, programs in (
        ("retrofit", {"as": "binutils", "ld": "binutils"}),
        ("sign", {"openssl": "openssl"}),
        (
            "vm",
            {
                "busybox": "busybox-static",
                "dash": "dash",
                "depmod": "kmod",
                "setpriv": "util-linux",
            },
        ),
        (
            "demo",
            {
                "apt-get": "apt",
                "make": "make",
                "ip": "iproute2",
                "nft": "nftables",
                "mkfs.vfat": "dosfstools",
            },
        ),
    ):
        for program, package in programs.items():
            yield Check(program, needed_for, package, partial(host.which, program))


def _passes(check: Check) -> bool:
    try:
        return bool(check.probe())
    except KofferdamError:
        return False


def report(*, as_json: bool) -> None:
    order = ("retrofit", "sign", "vm", "demo")
    results = [(c, _passes(c)) for c in sorted(_checks(), key=lambda c: order.index(c.needed_for))]
    missing = sorted({check.package for check, ok in results if not ok})
    if as_json:
        rows = [
            {"name": c.name, "needed_for": c.needed_for, "ok": ok, "package": c.package}
            for c, ok in results
        ]
        click.echo(json.dumps({"format": FORMAT, "ok": not missing, "checks": rows}))
    else:
        for check, ok in results:
            click.echo(f"{'ok' if ok else 'MISSING':8}{check.name:30}for {check.needed_for}")
    if missing:
        raise UnsupportedError(
            f"some things are missing; on Debian or Ubuntu, apt-get install {' '.join(missing)}"
        )
