"""Real work in isolated modules gives the stock results."""

import pytest

from tests.harness.bundles import ISOLATED, ISOLATED_FIXTURES
from tests.harness.status import cost_of, no_events, status

pytestmark = pytest.mark.guest

EXPECTED = {
    "files": "20 files, checksum ",
    "network": "download intact, port filtered, drop 1, accept 3",
    "dummy": "sent 2, dropped 1",
}


def test_the_guest_panics_on_warnings_and_has_two_cpus_and_kaslr(plain, guarded, kernel):
    settings = guarded.run(
        "cat /proc/sys/kernel/panic_on_warn /proc/sys/kernel/panic_on_oops; nproc"
    )
    assert settings.split() == ["1", "1", "2"]
    # With KASLR, one boot in some hundreds lands where the image was linked.
    assert {guest.symbol("_stext") for guest in (plain, guarded)} != {kernel.text.start}


def test_every_module_is_isolated_with_no_policy(guarded):
    report = status(guarded)
    groups = {frozenset(c["modules"]) for c in report["compartments"].values()}
    assert set().union(*groups) == {*ISOLATED, *ISOLATED_FIXTURES}
    assert {frozenset({"fat", "vfat"}), frozenset({"nf_tables", "nfnetlink"})} <= groups
    assert len({c["key"] for c in report["compartments"].values()}) == len(groups) == 9
    for compartment in report["compartments"].values():
        assert all(module["loaded"] for module in compartment["modules"].values())
    assert (report["mode"], report["kpatch"]) == ("enforce", "enabled")
    assert "P" in guarded.run("cat /sys/module/vendor_fault/taint")


def test_status_claims_no_whole_invariant(guarded):
    states = {name: item["state"] for name, item in status(guarded)["invariants"].items()}
    assert {name for name, state in states.items() if state == "off"} == {"I7"}
    assert "whole" not in states.values()
    assert "execute-only code" in guarded.run("kofferdam-ctl status")


@pytest.mark.parametrize("workload", EXPECTED)
def test_work_gives_the_stock_result(plain, guarded, workload):
    expected = plain.run(f"/workloads/{workload}")
    assert expected.startswith(EXPECTED[workload])
    writes = status(guarded)["counters"]["pkrs_writes"]
    with no_events(guarded):
        assert guarded.run(f"/workloads/{workload}") == expected
    assert status(guarded)["counters"]["pkrs_writes"] > writes + 100


def test_a_device_reaches_keyed_objects_by_dma(guarded):
    """The driver copies the address to its heap, and the card answers into another object."""

    def heap():
        return status(guarded)["compartments"]["virtio_net"]["modules"]["virtio_net"]["heap"]

    old, new, before = guarded.read("/sys/class/net/eth0/address"), "02:00:00:12:34:56", heap()
    with no_events(guarded):
        guarded.run(f"ip link set eth0 address {new}")
    assert new in {card["main-mac"] for card in guarded.qmp("query-rx-filter")}
    assert (heap()["keyed_bytes"] > before["keyed_bytes"], heap()["general"]) == (True, {})
    guarded.run(f"ip link set eth0 address {old}")


def test_work_in_parallel_under_full_preemption(preemptible, plain):
    guest = preemptible
    jobs = "for w in files files network dummy; do /workloads/$w >>/tmp/said 2>&1 & done; wait"
    with no_events(guest):
        said = guest.run(f"rm -f /tmp/said; {jobs}; sort /tmp/said").splitlines()
    files = plain.run("/workloads/files")
    assert said == sorted([files, files, EXPECTED["network"], EXPECTED["dummy"]])
    counters = status(guest)["counters"]
    assert counters["compartment_interrupts"] > 0
    assert counters["compartment_task_switches"] > 0


@pytest.mark.boots
def test_modules_unload_and_reload_20_times(guarded, machine):
    names = machine.bundle.isolated
    unload = f"rmmod {' '.join(reversed(names))}"
    load = "; ".join(f"kofferdam-ctl load {name}" for name in names)
    with no_events(guarded):
        guarded.run(f"for round in $(seq 20); do {unload}; {load}; done", timeout=400)
        for workload, expected in EXPECTED.items():
            assert guarded.run(f"/workloads/{workload}").startswith(expected)


def test_a_module_outside_can_use_an_isolated_one(guarded):
    """nft_ct hands nf_tables a list entry in its own static data."""
    rule = "add table ip t; add chain ip t c { type filter hook input priority 0; };"
    rule += "add rule ip t c ct state established counter"
    with no_events(guarded):
        guarded.run(f"nft '{rule}'; ping -c 2 -A 127.0.0.1")
        assert "packets 0" not in guarded.run("nft list table ip t")
        guarded.run("nft delete table ip t; sleep 1; rmmod nft_ct")


def test_load_passes_parameters(guarded):
    guarded.run("rmmod bystander; kofferdam-ctl load bystander balance=42")
    assert guarded.run("cat /sys/module/bystander/parameters/balance") == "42"


def test_system_calls_outside_compartments_write_no_pkrs(guarded):
    calls = 100_000
    # A driver's timer may write PKRS a few times.
    assert cost_of(guarded, "measure null {}", calls) < calls / 1000
