"""A bundle with a strict fixture, and the ways to drive it."""

import re
import shutil
from dataclasses import dataclass
from functools import cached_property

from kofferdam.inputs.tree import load_module
from kofferdam.retrofit.command import make_bundle
from kofferdam.validation.guests.machine import Machine
from tests.harness.support import (
    BALANCE,
    CORE_FILE,
    CORE_VARIABLE,
    KILLED,
    bystander_entry,
    new_events,
    status,
)

PARAMETERS = "/sys/module/strict_caller/parameters"
STRAY = "/sys/module/bystander/parameters/stray"
POLICY = """
format = 1
[compartment.vendor_strict]
modules = ["vendor_strict"]
level = "strict"
private_memory = "hidden"
shared = ["object_for_the_policy"]
shared_with.bystander = ["object_for_the_neighbour"]
checked_stores = ["put_checked", "forms"]

[compartment.bystander]
modules = ["bystander"]

[[grant]]
function = ["put_granted", "put_checked", "forms"]
cache = "bystanders"
type = "list_head"
fields = ["prev"]

[[grant]]
function = ["vendor_strict:fill", "put_granted"]
memory = "stack"

[[block]]
function = "vendor_strict:forbidden"
returns = "-EACCES"
"""
DAMAGE, WRMSR = 0xBAD, b"\x0f\x30"


def make_machine(stock, folder):
    (folder / "modules").mkdir()
    for name in ("vendor_strict", "strict_caller", "bystander"):
        shutil.copy(stock.fixture(name), folder / "modules")
    (folder / "policy").write_text(POLICY)
    make_bundle(
        stock.given._replace(modules=folder / "modules"), [], folder / "policy", folder / "bundle"
    )
    return Machine.of(folder / "bundle")


def signed(address):
    return address - (1 << 64) if address >> 63 else address


def request(name, first=0, second=0):
    return f"echo {name} {signed(first)} {signed(second)} >/proc/vendor_strict"


@dataclass
class Fixture:
    guest: object
    machine: Machine

    def __getattr__(self, name):
        return getattr(self.guest, name)

    def __call__(self, *words):
        return int(self.run(f"{request(*words)}; cat {PARAMETERS}/result"))

    def address(self, name):
        """The fixture negates these, so that the analysis does not see them leave."""
        return -self(name) % (1 << 64)

    def outcome(self, *words):
        return self.attempt(request(*words)).status

    def stopped(self, *words):
        """The task is killed. Returns the one event."""
        with new_events(self) as found:
            assert self.outcome(*words) == KILLED
        (event,) = found
        return event

    @property
    def bystander(self):
        return int(self.run(f"cat {PARAMETERS}/object")) % (1 << 64)

    @property
    def report(self):
        return status(self)["compartments"]["vendor_strict"]

    @cached_property
    def writes_of_pkrs(self):
        """For each of the gatekeeper's routines that has any: its address, and then theirs."""
        file = load_module(self.machine.bundle.folder / "kofferdam.ko").module.elf
        text, found = file.index(".text"), {}
        start = int(self.run("cat /sys/module/kofferdam/sections/.text"), 16)
        for symbol in (symbol for symbol in file.symbols if symbol.section == text):
            code = file.sections[text].data[symbol.value : symbol.value + symbol.size]
            if offsets := [match.start() for match in re.finditer(WRMSR, code)]:
                found[symbol.name] = [start + symbol.value + at for at in (0, *offsets)]
        return found

    def heap_write(self, *words):
        """A status, and whether the core's heap object has changed."""
        self("core_put", self.bystander, 1)
        return self.outcome(*words), self("core_get", self.bystander) != 1

    def checksums(self, cell):
        self("core_put", cell, 0)
        return [self("forms", cell, seed) for seed in (1, -0x7FFF_0000_1234_5678, 0x5A5A_5A5A_5A5A)]

    def stack_write(self, *words):
        self("nine")
        return self.outcome(*words), self.run(f"cat {PARAMETERS}/damaged") == "Y"

    def handing_on(self, address, shown_in):
        before = self.run(f"cat {shown_in}")
        result = self.outcome("hand_on", address)
        return result, self.run(f"cat {shown_in}; echo {before} >{shown_in}") != before

    def core_write(self, address):
        self("put", address, 1)
        return self.outcome("core_put", address, DAMAGE), self("get", address) != 1

    def neighbour_write(self, address):
        self("put", address, 1)
        self.run(f"echo {address} >{STRAY}")
        result = self.outcome("core_call", bystander_entry(self) % (1 << 64))
        self.run(f"echo 0 >{STRAY}")
        return result, self("get", address) != 1

    def faults(self, jump):
        """By kind: a status, and whether a bystander was corrupted."""
        private = self.address("private")
        return {
            "stack overflow": self.stack_write("overflow", 1024),
            "core heap": self.heap_write("put", self.bystander, DAMAGE),
            "core heap, by a helper": self.heap_write("fill", self.bystander, 64),
            "jump": self.heap_write("jump", jump, 0),
            "pointer to the core": self.handing_on(self.symbol(CORE_VARIABLE), CORE_FILE),
            "pointer to a neighbour": self.handing_on(self.symbol("balance", "bystander"), BALANCE),
            "pointer to a return address": self.stack_write("hand_on_return"),
            "core to heap": self.core_write(private),
            "core to static": self.core_write(self.symbol("secret", "vendor_strict")),
        }

    def assert_crossings_work(self):
        assert self("nine") == 987654322
        assert self("out", 77) == 77
        assert self("nest", 10) == 55
        assert self("timer") == 1
