"""`kofferdam vm` and `kofferdam demo`, as a user runs them."""

import pytest

from tests.harness.cli import kofferdam
from tests.harness.faults import KILLED

pytestmark = pytest.mark.guest

STRAY_WRITE = (
    "address=$(grep -m1 ' vm_swappiness$' /proc/kallsyms | cut -d' ' -f1);"
    "echo write $address 7 >/proc/vendor_fault; cat /proc/sys/vm/swappiness"
)


@pytest.fixture
def bundle(newest, machine_for):
    return machine_for(newest).bundle.folder


def test_vm_passes_files_output_and_status(bundle, tmp_path):
    script = tmp_path / "my script"
    script.write_text(
        '#!/bin/sh\necho "$1"; echo warned >&2; cat /proc/modules >/out/modules; exit 7\n'
    )
    script.chmod(0o755)
    out = tmp_path / "out"
    result = kofferdam("vm", bundle, "--copy", script, "--out", out, "--", "./my script", "a $b; c")
    assert (result.returncode, result.stdout) == (7, "a $b; c\n")
    assert result.stderr.endswith("warned\n")
    assert "vendor_fault" in (out / "modules").read_text()
    assert (out / "console.log").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (KILLED, "")),
        pytest.param(["--audit"], (0, "7\n"), marks=pytest.mark.boots),
        pytest.param(["--stock"], (0, "7\n"), marks=pytest.mark.boots),
    ],
)
def test_vm_modes(bundle, flags, expected):
    result = kofferdam("vm", bundle, *flags, "--", STRAY_WRITE)
    assert (result.returncode, result.stdout) == expected


def test_vm_reports_a_time_out(bundle):
    assert kofferdam("vm", bundle, "--timeout", "2", "--", "sleep", "1000").returncode == 124


def test_vm_reports_a_guest_that_died(bundle):
    result = kofferdam("vm", bundle, "--stock", "--", "echo c >/proc/sysrq-trigger")
    assert result.returncode == 125
    assert "Kernel panic" in result.stderr


def test_demo():
    result = kofferdam("demo")
    assert result.returncode == 0, result.stderr
    for words in ("2 -> 0, CORRUPTED", "2 -> 2, intact", "killed", "vendor_fault"):
        assert words in result.stdout
    assert (result.stdout.count("2 -> 2, intact"), "Without PKS" in result.stdout) == (2, True)
