"""Five fixtures whose virtual keys share four hardware keys, and checks for any emulator."""

import time

from kofferdam.retrofit.command import make_bundle
from kofferdam.sgt.keys import EVICTION_KEY
from kofferdam.sgt.tuning import Tuning
from kofferdam.validation.guests.machine import Machine
from tests.harness.faults import KILLED, fault_line
from tests.harness.status import new_events, no_events, status

FIXTURES = tuple(f"tenant_{letter}" for letter in "abcde")
# A profile has found these busy, so they keep keys of their own.
OWNERS = ("nls_ascii", "nls_cp437", "nls_cp850", "nls_utf8", "dummy")
ROUTES = ("store", "interrupt", "copy")
BUSY = 100


def make_machine(stock, folder):
    modules = [*OWNERS, "loop", "fat", "vfat", *(str(stock.fixture(name)) for name in FIXTURES)]
    # The fixtures hand their data to the kernel, so only a policy keeps them from each other's.
    policy = folder.parent / f"{folder.name}.toml"
    policy.write_text('format = 1\ndoubtful_writes = "refuse"\n')
    make_bundle(stock.given, modules, policy, folder, Tuning(entered=tuple((n, 1) for n in OWNERS)))
    return Machine.of(folder)


def keys(guest):
    states = status(guest)["compartments"]
    return {name: states[name]["key"] for name in FIXTURES}


def command(name, route="store", address=0, count=1):
    return fault_line(name, route, address, count)


def tallies(guest, name):
    """A fixture's two tallies: the one in its static data, and the one in its heap."""
    return list(
        map(int, guest.run(f"cat /sys/module/{name}/parameters/tally /proc/{name}").split())
    )


def tally_addresses(guest, name):
    return guest.symbol("tally", name), int(guest.read(f"/sys/module/{name}/parameters/object"))


def work(guest, name):
    for address in tally_addresses(guest, name):
        guest.run(command(name, address=address, count=BUSY))


def evict_all(guest):
    """Once no hardware key is free, the monitor evicts every idle compartment."""
    for _ in range(20):
        for name in FIXTURES:
            guest.run(f"{command(name, count=BUSY)}; sleep 0.3")
            if set(keys(guest).values()) == {EVICTION_KEY}:
                return
        time.sleep(0.1)
    raise AssertionError(f"not all are evicted: {keys(guest)}")


def assert_cannot_write(guest, name, victim, routes=ROUTES):
    """Try from both CPUs, since each may have the page in its TLB."""
    before = tallies(guest, victim)
    for cpu, address in enumerate(tally_addresses(guest, victim)):
        for route in routes:
            with new_events(guest) as found:
                line = f"{command(name, route, address)}; true"
                ended = guest.attempt(f"taskset {1 << cpu} sh -c '{line}'").status
            assert [(e["compartment"], e["owner"]) for e in found] == [(name, victim)]
            assert ended == (0 if route == "interrupt" else KILLED)
    assert tallies(guest, victim) == before


def assert_one_key_keeps_two_apart(guest):
    first, second = FIXTURES[:2]
    evict_all(guest)
    assert_cannot_write(guest, first, second, ROUTES[:1])

    for cpu in (1, 2):
        for address in tally_addresses(guest, first):
            guest.run(f"taskset {cpu} sh -c '{command(first, address=address, count=BUSY)}'")
    key = keys(guest)[first]
    assert key != EVICTION_KEY
    evict_all(guest)
    work(guest, second)
    assert (keys(guest)[first], keys(guest)[second]) == (EVICTION_KEY, key)
    assert_cannot_write(guest, second, first)
    assert_cannot_write(guest, first, second)


def assert_no_write_is_lost(guest, count, rounds):
    """More fixtures are busy than there are keys, so keys change hands on both CPUs."""
    before, loans = [tallies(guest, name) for name in FIXTURES], key_loans(guest)
    each = (
        f"for i in $(seq {rounds}); do {command(name, count=count)};"
        f"{command(name, 'interrupt', tally_addresses(guest, name)[1], count)};"
        f" sleep 0.{number}; done &"
        for number, name in enumerate(FIXTURES)
    )
    with no_events(guest):
        guest.run(f"{' '.join(each)} wait", 900)
    expected = [[tally + count * rounds for tally in pair] for pair in before]
    assert [tallies(guest, name) for name in FIXTURES] == expected
    assert key_loans(guest) - loans > len(FIXTURES)


def key_loans(guest):
    return status(guest)["counters"]["key_loans"]
