"""What apply, install, status and validate say of rules that would go, or that never ran."""

import pytest

from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.guests.machine import Machine
from kofferdam.validation.guests.qemu import boot_qemu
from tests.harness.bundles import NEWEST
from tests.harness.cli import document, kofferdam

pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(NEWEST)]

BLOCK = '[[block]]\nfunction = "vmlinux:version_proc_show"\nreturns = "-EPERM"\n'


def check(test, field="d_name.len"):
    rule = f'[[check]]\nfunction = "vfs_mkdir"\nargument = "dentry"\nfield = "{field}"\n'
    return f'{rule}{test}\notherwise = "-EMLINK"\n'


FIRST = check("allow = [[0, 15]]")
# Each bundle's files, and the rules of "first" that it removes or weakens.
REPLACEMENTS = {
    "first": ([BLOCK, FIRST], []),
    "respelled": ([check("mask = 0xf") + BLOCK.replace("vmlinux:", "")], []),
    "in_two": ([BLOCK + check("allow = [[0, 9], [20, 30]]"), check("allow = [[1, 19]]")], []),
    "wider": ([BLOCK, check("allow = [[0, 16]]")], ["weakened: check dentry->d_name.len"]),
    "elsewhere": ([BLOCK, check("mask = 0xf", "d_name.hash")], ["removed: check"]),
    "none": ([""], ["removed: block version_proc_show", "removed: check"]),
}


@pytest.fixture(scope="module")
def made(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replacement")
    others = {"calls": ['[compartment.dummy]\nmodules = ["dummy"]\ncan_call = ["core"]\n']}
    for name, texts in ({name: item[0] for name, item in REPLACEMENTS.items()} | others).items():
        paths = [folder / f"{name}{number}.toml" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(f"format = 1\n{text}")
        make_bundle(stock.given, ["dummy"], paths, folder / "bundles" / name)
    return folder


def booted(made):
    machine = Machine.of(made / "bundles/first")
    root = machine.root(only=())
    root.copy(made / "bundles", "b")
    return boot_qemu(machine.kernel, root)


@pytest.fixture
def guest(made, file_guests):
    return file_guests.get("bare", lambda: booted(made), lambda g: g.run("kofferdam-ctl revert"))


def ctl(guest, bundle, line):
    return guest.attempt(f"/b/{bundle}/kofferdam-ctl {line}")


def is_blocked(guest):
    return guest.attempt("cat /proc/version").status != 0


def test_only_a_flag_takes_away_a_check_or_a_block(guest):
    for name, (_, lost) in REPLACEMENTS.items():
        assert ctl(guest, "first", "apply --gates-only --allow-removal").status == 0
        checked = ctl(guest, name, "check --gates-only --json")
        listed = [item["description"] for item in document(checked.stdout, "check")["removals"]]
        assert [line[: len(start)] for line, start in zip(listed, lost, strict=True)] == lost
        applied = ctl(guest, name, "apply --gates-only")
        assert (checked.status, applied.status) == (bool(lost),) * 2, applied
        assert all(line in applied.stderr for line in listed)
        assert is_blocked(guest)
        assert guest.attempt(f"mkdir /tmp/{'n' * 16}").status != 0
    # An audit does not bypass the flag.
    assert ctl(guest, "none", "apply --gates-only --audit").status == 1
    assert (
        "are only audited: 1 check, 1 block"
        in ctl(guest, "first", "apply --gates-only --audit").stdout
    )
    assert ctl(guest, "none", "apply --gates-only").status == 1
    assert ctl(guest, "none", "check --gates-only --allow-removal").status == 0
    applied = ctl(guest, "none", "apply --gates-only --allow-removal")
    assert "Taken away:\n  removed: block version_proc_show" in applied.stdout
    assert not is_blocked(guest)


def test_other_losses_are_listed_and_need_no_flag(guest):
    guest.run("/b/calls/kofferdam-ctl apply")
    for command in ("check", "apply"):
        said = guest.run(f"/b/none/kofferdam-ctl {command} --gates-only")
        assert "no longer limited by can_call: dummy" in said
        assert "switched off: the memory keys" in said


def test_status_and_events_lead_to_the_rules_own_file(guest, made):
    guest.run("/b/first/kofferdam-ctl apply --gates-only")
    assert is_blocked(guest)
    origins = [f"{made}/first{number}.toml:2" for number in range(2)]
    rules = document(guest.run("kofferdam-ctl status --json"), "status")["rules"]
    assert [rule["origin"] for rule in rules] == origins
    assert f"of policy.toml, from {origins[1]}: check" in guest.run("kofferdam-ctl status")
    event = document(guest.run("kofferdam-ctl events --json | tail -1"), "event")
    assert (event["line"], event["origin"]) == (rules[0]["line"], origins[0])
    assert f"from {origins[0]})" in guest.run("kofferdam-ctl events")


def test_monitoring_can_require_what_is_in_force(guest):
    for bundle, line, met, words in (
        ("none", "revert", 0, "Nothing is enforced: no bundle"),
        ("none", "apply --gates-only", 1, "Nothing is enforced: there are no memory keys"),
        ("calls", "apply --gates-only", 2, "Enforced: call rules for 1 compartment."),
        ("first", "apply --audit", 1, "Nothing is enforced: these are only audited"),
        ("first", "apply", 3, "Enforced: memory keys for 1 compartment"),
    ):
        said = guest.run(f"/b/{bundle}/kofferdam-ctl {line}")
        assert ("Protection is on" in said) == (met > 1)
        assert words in guest.run("kofferdam-ctl status")
        levels = "for level in audit enforce keys; do kofferdam-ctl status --require $level"
        assert guest.run(f"{levels} >/dev/null && echo 0 || echo $?; done").split() == [
            *"0" * met,
            *"1" * (3 - met),
        ]
    for line in ("status --require on", "status --require", "revert --timeout 1 --timeout 2"):
        assert ctl(guest, "first", line).status == 2


def test_install_needs_a_flag_to_take_away_a_rule(guest, stock):
    guest.run("mkdir -p /usr/lib/systemd; touch /usr/lib/systemd/systemd")
    guest.run("/b/first/kofferdam-ctl apply --gates-only")
    assert "removed: block" in ctl(guest, "none", "install").stderr
    guest.run("kofferdam-ctl revert; /b/first/kofferdam-ctl install")
    assert ctl(guest, "wider", "install").status == 1
    guest.run(f"cmp /b/first/manifest.json /usr/lib/kofferdam/{stock.release}/manifest.json")
    guest.run("/b/respelled/kofferdam-ctl install")
    assert "weakened: check" in guest.run("/b/wider/kofferdam-ctl install --allow-removal")
    # As the first release wrote it, a manifest has no summary.
    guest.run(f"sed -i s/summary/other/ /usr/lib/kofferdam/{stock.release}/manifest.json")
    assert "all rules on vfs_mkdir" in ctl(guest, "none", "install").stderr
    guest.run("/b/first/kofferdam-ctl install; kofferdam-ctl uninstall")


@pytest.mark.boots
def test_validate_fails_a_rule_that_never_ran_and_no_module_for_its_taint(stock, tmp_path):
    def script(name, text):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        return tmp_path / name

    def validate(*options):
        result = kofferdam("validate", tmp_path / "bundle", "--json", *options)
        checks = document(result.stdout, "validate")["checks"]
        return result.returncode, [
            (c["group"], c["name"]) for c in checks if c["verdict"] != "passed"
        ]

    (tmp_path / "policy").write_text(f"format = 1\n{BLOCK}{FIRST}")
    make_bundle(
        stock.given, [str(stock.fixture("vendor_table"))], tmp_path / "policy", tmp_path / "bundle"
    )
    work = ("--workload", script("work", "mkdir /tmp/short; echo store 1 >/proc/vendor_table"))
    assert validate(*work, "--refused", script("idle", "true")) == (
        1,
        [("refused", "idle"), ("rule", "block version_proc_show (line 2)")],
    )
    assert validate(*work, "--refused", script("read", "cat /proc/version")) == (0, [])
    # With --min-entered, some rules may stay idle, but not all.
    idle = ("--workload", script("store", "echo store 1 >/proc/vendor_table"))
    assert [validate(*each, "--min-entered", 1)[0] for each in (work, idle)] == [0, 1]
