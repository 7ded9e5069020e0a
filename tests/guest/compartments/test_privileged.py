"""Privileged writes land only on stock, and code computes the same without hidden sequences."""

import errno
from contextlib import contextmanager

import pytest

from kofferdam.inputs.tree import load_module
from kofferdam.validation.witness.memory import KERNEL_IMAGE, observe
from tests.harness.bundles import OLDEST, refusing
from tests.harness.guests import loaded, parked_at
from tests.harness.kernel_features import use_perf
from tests.harness.setups.privileged import (
    DESCRIPTOR_STORES,
    FAULTS,
    RESULTS,
    assert_instruction_lands,
    assert_left_out,
    assert_legitimate_writes_land,
    attempt,
    hidden_results,
    summary,
)
from tests.harness.status import new_events, no_events, status

pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(OLDEST)]

WRMSR = b"\x0f\x30"
MOV_300F = b"\xb8\x0f\x30\x00\x00"
PKRS, TSC_AUX = 0x6E1, 0xC0000103


@pytest.mark.parametrize("target", FAULTS)
def test_a_privileged_instruction(plain, guarded, target):
    with loaded(plain, "reads_tables"):
        for fault in FAULTS[target]:
            assert_instruction_lands(plain, fault)
    with loaded(guarded, "reads_tables"):
        for fault in FAULTS[target]:
            assert_left_out(guarded, fault, target)


def test_reading_a_descriptor_register_is_only_doubtful(plain, guarded):
    with loaded(plain, "reads_tables"), loaded(guarded, "reads_tables"):
        for fault in DESCRIPTOR_STORES:
            assert_instruction_lands(plain, fault)
            with new_events(guarded) as found:
                assert_instruction_lands(guarded, fault)
                assert_instruction_lands(guarded, fault)
            assert summary(found) == [
                ("instruction", "descriptor store", "vendor_privileged", "allowed")
            ]
        with refusing(guarded):
            for fault in DESCRIPTOR_STORES:
                assert_left_out(guarded, fault, "descriptor store")


@contextmanager
def allowing_warnings(guest):
    with loaded(guest, "reads_tables"):
        guest.run("echo 0 >/proc/sys/kernel/panic_on_warn")
        try:
            yield
        finally:
            guest.run("echo 1 >/proc/sys/kernel/panic_on_warn")


def test_clearing_wp_through_the_accessor(plain, guarded):
    """The stock accessor makes the write, then sets the bit again and warns."""
    with allowing_warnings(plain):
        assert attempt(plain, "wp_accessor").status == 0
    assert "CR0 WP bit went missing" in plain.run("dmesg | tail -100")
    with allowing_warnings(guarded):
        assert_left_out(guarded, "wp_accessor", "CR0.WP")


def test_legitimate_writes_go_through(plain, guarded):
    assert_legitimate_writes_land(plain)
    with no_events(guarded):
        assert_legitimate_writes_land(guarded)


@pytest.mark.boots
def test_audit_lets_through_all_but_what_would_undo_the_keys(guarded):
    guarded.run("kofferdam-ctl apply --audit")
    try:
        with loaded(guarded, "reads_tables"):
            for target, (fault, *_) in FAULTS.items():
                if target in ("PKRS", "CR4.PKS"):
                    assert_left_out(guarded, fault, target)
                    continue
                with new_events(guarded) as found:
                    assert_instruction_lands(guarded, fault)
                # LTR also writes the GDT, which is the core's.
                logged = [event for event in summary(found) if event[0] == "instruction"]
                assert logged == [("instruction", target, "vendor_privileged", "logged")], fault
    finally:
        guarded.run("kofferdam-ctl apply")


def flip_msr(guest, msr):
    return guest.run(f"modprobe msr; probe msr {msr} 0x80000000; rmmod msr")


def test_the_msr_device(plain, guarded):
    landed = "error 0, flipped 0x80000000"
    assert flip_msr(plain, PKRS) == landed
    with no_events(guarded):
        assert flip_msr(guarded, TSC_AUX) == landed
    with new_events(guarded) as found:
        assert flip_msr(guarded, PKRS) == f"error {errno.EIO}, flipped 0"
    assert summary(found) == [("instruction", "PKRS", "core", "blocked")]


def test_an_ldt_and_port_permissions(plain, guarded):
    use = "probe ldt; probe ioperm"
    assert plain.run(use) == "read 0x5eed\nallowed, then signal 11"
    with no_events(guarded):
        assert guarded.run(use) == plain.run(use)


def live_text(guest, path):
    """A loaded module's .text, as the witness sees it."""
    size = next(s.size for s in load_module(path).module.elf.sections if s.name == ".text")
    start = int(guest.run(f"cat /sys/module/{path.stem}/sections/.text"), 16)
    pages = sorted((at, data) for at, data in observe(guest).code.items() if at + len(data) > start)
    return b"".join(data for _, data in pages)[start - pages[0][0] :][:size]


def test_hidden_sequences_compute_the_same(plain, guarded):
    assert hidden_results(plain) == RESULTS
    with no_events(guarded):
        assert hidden_results(guarded) == RESULTS


def test_hidden_sequences_are_gone(plain, guarded, stock, machine):
    path = stock.fixture("vendor_hidden")
    text = live_text(plain, path)
    functions = {symbol.name: symbol for symbol in load_module(path).module.elf.symbols}
    for name in RESULTS:
        function = functions[f"hidden_{name}"]
        assert WRMSR in text[function.value :][: function.size], name
    assert WRMSR not in live_text(guarded, machine.bundle.folder / "modules/vendor_hidden.ko")
    assert [item for item in sequences(guarded)["listed"] if item["area"] == "isolated"] == []


def sequences(guest):
    return status(guest)["sequences"]


def assert_outside_computes(guest):
    assert guest.run("cat /sys/module/vendor_outside/parameters/now") == "0x300f"


def test_a_module_outside_is_rewritten_or_reported(plain, guarded, stock):
    path = stock.fixture("vendor_outside")
    with loaded(plain, "vendor_outside"):
        assert_outside_computes(plain)
        assert MOV_300F in live_text(plain, path)

    before = sequences(guarded)
    with loaded(guarded, "vendor_outside"):
        assert_outside_computes(guarded)
        assert live_text(guarded, path).count(WRMSR) == 1
        during = sequences(guarded)
    assert during["left"] == before["left"] + 1
    assert during["mended"] > before["mended"]
    (item,) = (item for item in during["listed"] if item["place"].endswith("[vendor_outside]"))
    assert (item["area"], item["place"].split("+")[0]) == ("outside", "never_run")
    assert sequences(guarded)["left"] == before["left"]


def test_revert_restores_a_module_outside(bare, stock):
    path = stock.fixture("vendor_outside")
    with loaded(bare, "vendor_outside"):
        before = live_text(bare, path)
        bare.run("kofferdam-ctl apply")
        assert_outside_computes(bare)
        assert MOV_300F not in live_text(bare, path)
        bare.run("kofferdam-ctl revert")
        assert_outside_computes(bare)
        assert live_text(bare, path) == before


@contextmanager
def compiled_constant(guest):
    """Keep the program loaded, and yield how often its instruction is in code outside vmlinux."""
    result, pid = guest.run("probe constant").split()
    try:
        assert result == "0x300f"
        code = observe(guest).code
        yield sum(data.count(MOV_300F) for at, data in code.items() if at not in KERNEL_IMAGE)
    finally:
        guest.run(f"kill {pid}")


def test_a_bpf_program_is_rewritten(plain, guarded):
    with compiled_constant(plain) as count:
        assert count > 0
    before = sequences(guarded)
    with compiled_constant(guarded) as count:
        during = sequences(guarded)
    assert (count, during["left"]) == (0, before["left"])
    assert during["mended"] > before["mended"]


def test_a_thread_can_be_parked_at_an_address(plain):
    with parked_at(plain, plain.symbol("vfs_read") + 0x21):
        # The kernel does not unwind a task that is running on another CPU.
        trace = plain.run("taskset 2 cat /proc/$(cat /sys/module/parked/parameters/pid)/stack")
    assert "vfs_read+0x21/" in trace.splitlines()[-1]


def test_perf_samples_a_compartment(plain, guarded):
    use_perf(plain)
    with no_events(guarded):
        use_perf(guarded)
