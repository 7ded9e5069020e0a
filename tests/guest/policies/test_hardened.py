"""The call graph behind kernel views must have every call that really happens."""

import pytest

from kofferdam.validation.guests import programs
from kofferdam.validation.guests.machine import Mode
from tests.harness.setups import views
from tests.harness.status import events

pytestmark = [pytest.mark.guest, pytest.mark.soak]

CLASSES = "filesystem network memory os scheduler"


def test_stress_ng_runs_hardened_with_no_violation(stock, tmp_path):
    """With an empty profile every function is judged, and in an audit none is refused."""
    modules = sorted({path.name.partition(".")[0] for path in stock.modules.rglob("*.ko*")})
    policy = f'format = 1\n[program.all]\ncgroup = "/"\nmodules = {modules}\nreached.read = []\n'
    machine = views.make_machine(stock, tmp_path / "bundle", policy)
    root = machine.root()
    root.copy(programs.program("stress-ng"), "opt/stress-ng")
    with views.booted(machine, root) as guest:
        machine.start(guest, Mode.AUDIT)
        try:
            guest.run(f"/workloads/stress-ng none {CLASSES} >/dev/console", 3600)
        finally:
            print(guest.console()[-12000:])
        seen = events(guest)
    # One stressor makes 32-bit system calls, which have no view of their own.
    narrow = {(e["pid"], "outside_calls") for e in seen if "int80" in e["source"]}
    found = {
        (e["access"], e["source"], e["target"], e["system_call"])
        for e in seen
        if (e["pid"], e["system_call"]) not in narrow
    }
    # The module loader of newer kernels calls these through a pointer, which takes a profile.
    found -= {e for e in found if e[2].startswith("set_memory_") and e[3].endswith("init_module")}
    assert not found, "\n".join(map(str, sorted(found)))
