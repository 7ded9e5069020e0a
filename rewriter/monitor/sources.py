"""Which files of gatekeeper-kmod/ go into each product. Run it to count a gatekeeper's lines."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from enum import Enum
from pathlib import Path

from kofferdam.support import host

SOURCES = host.PACKAGE / "gatekeeper"
MONITOR = SOURCES / "monitor"
CTL = SOURCES / "ctl"
SHARED_HEADERS = SOURCES / "include"
INCLUDE_PATH = (SHARED_HEADERS, MONITOR)
# Every module is linked with these two.
THIS_MODULE = SOURCES / "link/this_module.S"
LINKER_SCRIPT = SOURCES / "link/module.lds"
KPATCH = SOURCES / "kpatch/kpatch.c"
POLICY_MODULE = SOURCES / "policy-module/policy_module.c"
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


class Feature(Enum):
    """An optional part of the monitor. The value names its folders, in whichever layer."""

    STRICT = "strict"
    VIRTUAL_KEYS = "vkeys"
    VIEWS = "views"
    CREDS = "creds"
    SEALED_TABLES = "sealed_tables"


# What a bundle has if its policy asks for nothing, and each compartment can have a key of its own.
DEFAULT_FEATURES = (Feature.CREDS,)


def monitor_units(features: Collection[Feature]) -> list[Path]:
    """The monitor's C and assembly files, without the folders of the features that are off."""
    unused = {feature.value for feature in Feature if feature not in features}
    units = sorted(MONITOR.rglob("*.[cS]"))
    return [path for path in units if unused.isdisjoint(path.relative_to(MONITOR).parts)]


def kernel_sources() -> list[Path]:
    """Every source file and header of the three modules."""
    return sorted(path for path in SOURCES.rglob("*.[chS]") if not path.is_relative_to(CTL))


def included_by(source: Path) -> list[Path]:
    """The headers that a file includes itself, under any condition, but for generated ones."""
    found = []
    for name in INCLUDE.findall(source.read_text()):
        candidates = (folder / name for folder in (source.parent, *INCLUDE_PATH))
        found += [path for path in candidates if path.is_file()][:1]
    return found


def with_headers(units: Iterable[Path]) -> list[Path]:
    """The files, and all that they include, directly or not."""
    found = list(units)
    for source in found:
        found += (header for header in included_by(source) if header not in found)
    return found


def count_lines(features: Collection[Feature]) -> int:
    """Of the files that a gatekeeper is compiled from, with comments and blank lines."""
    files = with_headers((*monitor_units(features), THIS_MODULE))
    return sum(path.read_text().count("\n") for path in files)


if __name__ == "__main__":
    print(f"default gatekeeper: {count_lines(DEFAULT_FEATURES)} lines")
    print(f"with every feature: {count_lines(tuple(Feature))} lines")
