"""The stock kernels that the demo and the tests run on, and the fixture modules built for them."""

from __future__ import annotations

import hashlib
import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kofferdam.inputs.given import Given
from kofferdam.rewriter.monitor.build import werror
from kofferdam.support import host
from kofferdam.validation.guests import debian

FIXTURES = host.PACKAGE / "fixtures"
KERNEL_PACKAGES = tuple(
    f"linux-{part}-" for part in ("image", "base", "binary", "modules", "headers", "kbuild")
)


def _entries() -> dict[str, dict[str, Any]]:
    return tomllib.loads((FIXTURES / "kernels.toml").read_text())


def kernel_list(use: Literal["guests", "sweep", "matrix", "stacks"] = "guests") -> list[str]:
    return [name for name, entry in _entries().items() if use in entry["uses"]]


@dataclass(frozen=True)
class StockKernel:
    root: Path

    @classmethod
    def fetch(cls, name: str) -> StockKernel:
        entry = _entries()[name]
        packages = [entry[kind] for kind in ("image", "headers") if kind in entry]
        return cls(
            debian.unpacked(
                f"linux-{name}", entry["suite"], packages, lambda p: p.startswith(KERNEL_PACKAGES)
            )
        )

    @property
    def vmlinuz(self) -> Path:
        return next(self.root.glob("boot/vmlinuz-*"), self.modules / "vmlinuz")

    @property
    def release(self) -> str:
        return self.modules.name

    @property
    def modules(self) -> Path:
        return next(
            path for lib in ("lib", "usr/lib") for path in self.root.glob(f"{lib}/modules/*")
        )

    @property
    def given(self) -> Given:
        return Given(self.vmlinuz, self.modules)

    def fixture(self, name: str) -> Path:
        """A fixture module, built with kbuild and stripped as a vendor would ship it.

        All the modules of its folder are built together.
        """
        (path,) = FIXTURES.glob(f"*/{name}.c")
        sources = [path.parent / "Kbuild", *sorted(path.parent.glob("*.[ch]"))]
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]

        def build(built: Path) -> None:
            with host.scratch() as folder:
                for source in sources:
                    shutil.copy(source, folder)
                self.kbuild(folder, f"ccflags-y={' '.join(werror())}")
                for module in folder.glob("*.ko"):
                    host.run("strip", "--strip-debug", module, "-o", built / module.name)

        return host.cached(f"fixtures/{self.release}-{digest}", build) / f"{name}.ko"

    def kbuild(self, folder: Path, *more: str) -> None:
        # The packages expect to be installed: their top Makefile only includes the common one.
        headers = self.root / "usr/src" / f"linux-headers-{self.release}"
        common = next((self.root / "usr/src").glob("linux-headers-*-common"))
        settings = (f"M={folder}", "CC=gcc", "CONFIG_DEBUG_INFO_BTF_MODULES=", "KCFLAGS=-g0")
        host.run(
            "make", "-j2", "-C", headers, "-f", common / "Makefile", *settings, *more, "modules"
        )
