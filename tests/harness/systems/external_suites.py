"""Test suites that others have written, from Debian's sources, for a whole Debian system."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from kofferdam.support import host
from kofferdam.validation.guests import debian
from kofferdam.validation.guests.guest import Guest
from tests.harness import lean
from tests.harness.systems.debian_system import SECONDS, SUITE

PACKAGES = (
    *("conntrack", "cryptsetup-bin", "dmsetup", "ethtool", "iptables", "iputils-ping", "keyutils"),
    *("netcat-openbsd", "nftables", "procps", "socat", "xxd", "xz-utils"),
)
SELFTESTS = "tools/testing/selftests"
# By folder. The others need more programs, take many minutes in an emulator, or fail on stock.
SCRIPTS = {
    "cryptsetup/tests": "00modules-test device-test discards-test keyring-compat-test mode-test",
    "selftests/net": (
        "fib_rule_tests.sh gre_gso.sh l2tp.sh test_vxlan_under_vrf.sh vrf_strict_mode_test.sh"
    ),
    "selftests/netfilter": (
        "conntrack_icmp_related.sh ipip-conntrack-mtu.sh nft_fib.sh nft_meta.sh nft_nat.sh"
    ),
}
VERDICT = re.compile(r"\b(?:PASS|OK|FAIL(?:ED)?|ERROR|SKIP|N/A)\b")


class Verdicts(NamedTuple):
    status: int
    # A script passes over what the kernel lacks, so its status alone would hide a difference.
    counts: Counter[str]


def _fetch(folder: Path, linux: Path) -> None:
    (folder / "cryptsetup").mkdir()
    debian.Archive.open(SUITE, "deb-src").unpack_source("cryptsetup", folder / "cryptsetup")
    members = (f"{lean.SOURCE}/{SELFTESTS}/{name}" for name in ("net", "netfilter"))
    host.run("tar", "-xf", linux, "--strip-components=3", *members, cwd=folder)


def sources() -> Path:
    linux = lean.source_archive()
    return host.cached("packages/suites", lambda folder: _fetch(folder, linux))


def run_all(guest: Guest, place: str) -> dict[str, Verdicts]:
    found = {}
    for folder, names in SCRIPTS.items():
        for name in names.split():
            line = f"cd {place}/{folder} && CRYPTSETUP_PATH=/usr/sbin bash {name} </dev/null 2>&1"
            result = guest.attempt(line, 2 * SECONDS)
            found[name] = Verdicts(result.status, Counter(VERDICT.findall(result.stdout)))
            print(name, *found[name], result.stdout[-2000:] * bool(result.status))
    return found
