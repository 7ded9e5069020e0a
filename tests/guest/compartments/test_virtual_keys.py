"""More compartments than hardware keys, so that some have virtual keys."""

import pytest

from kofferdam.retrofit.command import make_bundle
from kofferdam.sgt.keys import EVICTION_KEY
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.guests.qemu import boot_qemu
from tests.harness.bundles import NEWEST
from tests.harness.cli import document, kofferdam
from tests.harness.guests import boot_machine
from tests.harness.repository import REPOSITORY
from tests.harness.setups import virtual_keys
from tests.harness.setups.virtual_keys import FIXTURES, ROUTES, command, tallies, tally_addresses
from tests.harness.status import no_events, status

pytestmark = pytest.mark.guest

LISTING = f"@{REPOSITORY}/fixtures/lsmod.txt"
USED = ("fat", "vfat", "loop", "nf_tables", "nfnetlink", "virtio_net")


@pytest.fixture(scope="module")
def machine(stock, tmp_path_factory):
    return virtual_keys.make_machine(stock, tmp_path_factory.mktemp("virtual_keys"))


@pytest.fixture
def guest(machine, file_guests):
    return file_guests.get(
        "few keys", lambda: boot_machine(machine, machine.root(["nls_iso8859_1"]), Mode.ENFORCE)
    )


@pytest.mark.ci_kernel(NEWEST)
class TestFewKeys:
    def test_the_busiest_keep_their_keys(self, guest):
        states = status(guest)["compartments"]
        owners = {name: state["key"] for name, state in states.items() if not state["borrows_keys"]}
        assert owners.keys() == set(virtual_keys.OWNERS)
        assert len({*owners.values()} - {EVICTION_KEY}) == len(owners)

    @pytest.mark.parametrize("route", ROUTES)
    def test_an_evicted_compartment_writes_its_own_memory(self, guest, route):
        virtual_keys.evict_all(guest)
        name, before = FIXTURES[2], tallies(guest, FIXTURES[2])
        for address in tally_addresses(guest, name):
            guest.run(command(name, route, address))
        written = [n & ~0xFF | ord("c") if route == "copy" else n + 1 for n in before]
        assert (tallies(guest, name), virtual_keys.keys(guest)[name]) == (written, EVICTION_KEY)

    def test_a_busy_compartment_stops_faulting(self, guest):
        virtual_keys.work(guest, FIXTURES[0])
        before = status(guest)["counters"]["parked_writes"]
        guest.run(command(FIXTURES[0], count=5000))
        assert status(guest)["counters"]["parked_writes"] - before < 50

    def test_one_key_keeps_two_apart(self, guest):
        virtual_keys.assert_one_key_keeps_two_apart(guest)

    def test_no_write_is_lost_while_keys_change_hands(self, guest):
        virtual_keys.assert_no_write_is_lost(guest, count=200, rounds=8)
        assert "20 files" in guest.run("/workloads/files")

    def test_the_faults_land_after_a_revert(self, guest):
        first, second = FIXTURES[:2]
        guest.run("kofferdam-ctl revert")
        for route in ROUTES:
            before = tallies(guest, second)
            for address in tally_addresses(guest, second):
                guest.run(command(first, route, address))
            assert all(a != b for a, b in zip(before, tallies(guest, second), strict=True))

    @pytest.mark.boots
    def test_one_key_keeps_two_attached_modules_apart(self, guest):
        names = " ".join(FIXTURES)
        guest.run(f"kofferdam-ctl revert; rmmod {names}; kofferdam-ctl apply")
        guest.run(f"for n in {names}; do insmod $(find /lib/modules -name $n.ko); done")
        assert (
            status(guest)["compartments"]["tenant_a"]["modules"]["tenant_a"]["state"] == "attached"
        )
        virtual_keys.assert_one_key_keeps_two_apart(guest)


@pytest.fixture(scope="module")
def crowded(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crowded")
    make_bundle(stock.given, [LISTING], None, folder)
    return folder


@pytest.mark.boots
def test_160_modules_pass_validation(crowded):
    result = kofferdam("validate", crowded, "--min-entered", 24, "--json")
    found = document(result.stdout, "validate")
    assert [check for check in found["checks"] if check["verdict"] == "failed"] == []
    states = found["status"]["compartments"].values()
    loaded = sum(module["loaded"] for state in states for module in state["modules"].values())
    entered = sum(item["entered"] for item in found["coverage"].values())
    print(f"{loaded} modules in {len(states)} compartments, of which {entered} were entered")
    assert (loaded, len(states) >= 100, entered >= 24) == (160, True, True)


@pytest.mark.boots
def test_modules_that_are_not_used_cost_under_a_point(stock, crowded, tmp_path):
    """The stock kernel's own work varies by more than a point, so it is left out."""
    make_bundle(stock.given, USED, None, tmp_path / "few")

    def overheads(bundle):
        result = kofferdam(
            "bench", bundle, "--only", "read,append,packet,nginx-ipv4,redis", "--json"
        )
        return {
            row["name"]: sum(
                v for k, v in row["profile"]["added_cycles"].items() if k != "other_code"
            )
            * 100
            / row["stock"]["cycles"]
            for row in document(result.stdout, "bench")["benchmarks"]
        }

    few, many = overheads(tmp_path / "few"), overheads(crowded)
    print(few, many)
    assert {name for name in few if many[name] > few[name] + 1} == set()


@pytest.mark.boots
def test_a_whole_tree_is_applied(newest, tmp_path):
    make_bundle(newest.given, ["all"], None, tmp_path / "bundle")
    machine = Machine.of(tmp_path / "bundle")
    wanted = [*USED[:3], "nls_ascii", "nls_cp437", "nls_iso8859_1"]
    with boot_qemu(machine.kernel, machine.root(wanted)) as guest:
        guest.run("kofferdam-ctl apply", 1800)
        for name in wanted:
            guest.run(f"kofferdam-ctl load {name}", 600)
        with no_events(guest):
            assert "20 files" in guest.run("/workloads/files", 600)
        states = status(guest)["compartments"].values()
    modules = [module for state in states for module in state["modules"].values()]
    print(
        f"{len(modules)} modules in {len(states)} compartments;",
        f"{sum(module['loaded'] for module in modules)} are loaded",
    )
    assert len(modules) > 1000
