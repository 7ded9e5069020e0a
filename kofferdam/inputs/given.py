"""The inputs as a user names them."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Given(NamedTuple):
    kernel: Path | None = None
    modules: Path | None = None
    # Packages, root folders, collected archives and unified kernel images.
    sources: tuple[Path, ...] = ()
    btf: Path | None = None
    system_map: Path | None = None
