"""What each kind of crossing costs, counted from outside, and tuning by a running profile."""

import json

import pytest

from kofferdam.inputs.kernel_file import load_kernel
from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.bench import counting
from kofferdam.validation.bench.suite import MEASURE
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import boot_qemu
from tests.harness.cli import document, kofferdam
from tests.harness.status import cost_of, new_events, status

pytestmark = pytest.mark.guest

CALLS, MANY_CALLS = 100, 1000
PARAMETERS = "/sys/module/vendor_busy/parameters"
KEYS = 'format = 1\n[compartment.busy]\nmodules = ["vendor_busy"]\nenforcement = "keys"'
ENTRIES = ("only_reads", "writes", "ends_in_the_core", "comes_back")
CALLING_EACH = (
    f"measure command 1 sh -c 'for entry in {' '.join(ENTRIES)};"
    f" do dd if=/dev/zero of={PARAMETERS}/$entry bs=1 count={{}}; done'"
)


def calling(entry):
    return f"measure command 1 dd if=/dev/zero of={PARAMETERS}/{entry} bs=1 count={CALLS}"


@pytest.mark.boots
def test_cheap_crossings_and_a_gate_that_the_profile_changes(stock, tmp_path):
    fixture = str(stock.fixture("vendor_busy"))
    make_bundle(stock.given, [fixture], None, tmp_path / "plain")
    machine = Machine.of(tmp_path / "plain")
    root = machine.root(only=())
    root.compile(MEASURE)
    root.copy(stock.fixture("vendor_patch"), "root/patch.ko")
    extra = counting.qemu_arguments(counting.build_counter(tmp_path), tmp_path / "counts")
    with boot_qemu(machine.kernel, root, options=counting.KERNEL_OPTIONS, extra=extra) as guest:
        machine.start(guest, Mode.ENFORCE)
        symbols = counting.Symbols(guest, load_kernel(machine.kernel), {})
        guest.run("; ".join(map(calling, ENTRIES)))
        by_the_monitor = cost_of(guest, CALLING_EACH, MANY_CALLS)
        with new_events(guest) as found:
            assert guest.attempt(f"echo >{PARAMETERS}/reads_code").status == 0
        guest.run(f"insmod patch.ko; {calling('only_reads')}")
        windows = counting.windows(tmp_path / "counts")
        # `cost_of` has three windows: to warm up, with one call, and with many.
        *totals, _, one, many, patched = [counting.Counts.of(w, symbols).totals for w in windows]

        guest.run(f"kofferdam-ctl apply --profile; {calling('comes_back')}")
        guest.run(calling("ends_in_an_entry"))
        assert (status(guest)["mode"], status(guest)["profile"]) == ("enforce", True)
        events = guest.run("kofferdam-ctl events --json")

    # The first entry makes no write, so its count is what the fork of each command adds.
    for_fork = totals[0]["pkrs_writes"]
    assert round(for_fork / CALLS) == 0
    # An entry costs two writes. A raise costs two more, unless the call is the entry's tail call.
    assert [round((each["pkrs_writes"] - for_fork) / CALLS) for each in totals[1:]] == [2, 2, 4]
    # The monitor's own counter agrees with the emulator's.
    assert by_the_monitor == pytest.approx(many["pkrs_writes"] - one["pkrs_writes"], rel=0.05)
    assert [round((e["faults"] - totals[0]["faults"]) / CALLS) for e in totals] == [0, 0, 1, 1]
    # An entry that makes no switch is still charged with its own faults. Livepatched, it switches.
    assert [(e["compartment"], e["access"]) for e in found] == [("vendor_busy", "read")]
    assert round((patched["pkrs_writes"] - for_fork) / CALLS) == 2

    seen = [document(line, "event") for line in events.splitlines()]
    (call,) = (event for event in seen if event.get("function") == "net_ratelimit")
    assert (call["count"], call["raises"]) == (CALLS, CALLS)
    entries = {e["function"]: (e["count"], e["gated"]) for e in seen if e.get("seen") == "entry"}
    assert (entries["ends_in_an_entry"], entries["writes"]) == ((CALLS, CALLS), (CALLS, 0))
    (tmp_path / "events").write_text(events)
    options = ("--kernel", stock.vmlinuz, "--isolate", fixture, "--profile", tmp_path / "events")
    result = kofferdam("retrofit", *options, "-o", tmp_path / "cheapest")
    assert "vendor_busy: software checks; the profiled work would cost" in result.stdout
    (tmp_path / "keys").write_text(KEYS)
    result = kofferdam(
        "retrofit", *options, "--policy", tmp_path / "keys", "-o", tmp_path / "tuned"
    )
    assert "a switch gate for net_ratelimit, which was raised in 100%" in result.stdout
    for name, kind in (("plain", "borrow"), ("tuned", "switch")):
        (module,) = json.loads((tmp_path / name / "sgt.json").read_text())["modules"]
        assert [g["kind"] for g in module["exits"] if g["target"] == "net_ratelimit"] == [kind]
