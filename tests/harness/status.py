"""Read the monitor's status, counters and events in a guest."""

from contextlib import contextmanager

from kofferdam.validation.guests.guest import COMMAND_SECONDS
from tests.harness.cli import document


def status(guest):
    return document(guest.run("kofferdam-ctl status --json"), "status")


def cost_of(guest, line, count):
    """The PKRS writes and single steps of `line` with `count` in it, beyond those with 1.

    Each new process writes PKRS a few times for its credentials, and so does `status` itself.
    Both runs start the same processes, so the difference leaves those writes out.
    """

    def total():
        counters = status(guest)["counters"]
        return counters["pkrs_writes"] + counters["single_steps"]

    def cost(number):
        before = total()
        guest.run(line.format(number))
        return total() - before

    # A first run also pays for what is done only once.
    guest.run(line.format(1))
    baseline = cost(1)
    return cost(count) - baseline


def _filter_events(guest, script, timeout=COMMAND_SECONDS):
    """Run awk on the events, with the sequence number in $2. All would take seconds to send."""
    awk = f"awk -F '\"sequence\": *' '{script}' /run/events"
    return guest.run(f"kofferdam-ctl events --json >/run/events; {awk}", timeout)


def events(guest, after=0, timeout=COMMAND_SECONDS):
    """The events with a higher sequence number. Audit records and counts of drops have none."""
    lines = _filter_events(guest, f"$2 + 0 > {after}", timeout).splitlines()
    return [document(line, "event") for line in lines]


@contextmanager
def new_events(guest):
    """Yield a list that afterwards holds the events of the block."""
    last = int(_filter_events(guest, "$2 + 0 > last { last = $2 + 0 } END { print last + 0 }"))
    found = []
    yield found
    found += events(guest, last)


@contextmanager
def no_events(guest):
    """The block must cause no event, and leave no problem in `status`."""
    with new_events(guest) as found:
        yield
    assert found == [], found
    assert status(guest)["problems"] == []
