"""The fault driver: have a fixture module commit a fault, and read the outcome.

A fixture takes a request as a line written to /proc/MODULE, and answers in its parameters.
"""

from contextlib import contextmanager
from dataclasses import dataclass

from kofferdam.validation.guests.guest import COMMAND_SECONDS, Guest
from tests.harness.status import new_events, status

# The status of a shell that the monitor has killed.
KILLED = 128 + 9


def request_line(module, *words):
    return f"echo {' '.join(map(str, words))} >/proc/{module}"


def fault_line(module, fault, address=0, number=0):
    """A request for the fixtures that take a fault, an address in hexadecimal and a number."""
    return request_line(module, fault, f"{address:x}", number)


@dataclass
class Driver:
    """One fixture module in one guest."""

    guest: Guest
    module: str

    # Whether a request may return an error, as when a refused call fails inside the fixture.
    may_fail = True
    timeout = COMMAND_SECONDS

    @property
    def parameters(self):
        return f"/sys/module/{self.module}/parameters"

    @property
    def report(self):
        """What `status` says of the compartment that is named after the module."""
        return status(self.guest)["compartments"][self.module]

    def line(self, *words):
        return request_line(self.module, *words)

    def parameter(self, name):
        return self.guest.read(f"{self.parameters}/{name}")

    def result(self):
        return int(self.parameter("result"))

    def __call__(self, *words, before=":"):
        """Make a request that must succeed, and return its result.

        The command `before` runs first in the same shell, for example to pin it to a CPU.
        """
        line = f"{before} >/dev/null; {self.line(*words)}; cat {self.parameters}/result"
        return int(self.guest.run(line, self.timeout))

    def command(self, *words):
        """A request, after which the shell prints "survived" unless it has been killed."""
        return f"{self.line(*words)}{';' if self.may_fail else ' &&'} echo survived"

    def commit(self, *words):
        """Make a request that may kill its shell. Returns the shell's status and output."""
        return self.guest.attempt(self.command(*words))

    def stopped(self, *words):
        """Commit a fault that must kill its shell and cause one event. Returns the event."""
        with new_events(self.guest) as found:
            result = self.commit(*words)
        assert (result.status, result.stdout) == (KILLED, ""), words
        (event,) = found
        return event


class AddressDriver(Driver):
    """A fixture whose requests are those of `fault_line`."""

    def line(self, *words):
        return fault_line(self.module, *words)


@contextmanager
def watching(guest, file):
    """Yield a list that afterwards says whether the file's value changed. It is then put back."""
    before, changed = guest.read(file), []
    yield changed
    changed.append(guest.run(f"cat {file}; echo {before} >{file}") != before)
