"""Ghidra for the tests: the single-file build that Maven's repository has. It needs Java 17."""

from __future__ import annotations

import hashlib
from pathlib import Path

from kofferdam.support import host
from kofferdam.support.errors import UnsupportedError

VERSION = "10.3_PUBLIC_20230510"
SHA256 = "f5381bce06f561fa9fa6360c01a943f14c74950c97d0c5d16b339974f628c290"
NAME = f"ghidra-{VERSION}.jar"


def ghidra_jar() -> Path:
    def fetch(folder: Path) -> None:
        with host.scratch() as scratch:
            settings = f"-Dartifact=io.joern:ghidra:{VERSION}", f"-DoutputDirectory={folder}"
            repository = f"-Dmaven.repo.local={scratch}"
            host.run(
                "mvn",
                "--batch-mode",
                "--quiet",
                "dependency:copy",
                *settings,
                repository,
                cwd=scratch,
            )
        if hashlib.sha256((folder / NAME).read_bytes()).hexdigest() != SHA256:
            raise UnsupportedError(f"{NAME} is not the file that the tests were written for")

    return host.cached("packages/ghidra", fetch) / NAME
