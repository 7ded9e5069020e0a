"""A bundle with a strict fixture, and the ways to drive it."""

import re
from functools import cached_property

from kofferdam.inputs.tree import load_module
from tests.harness.bundles import machine_of_fixtures
from tests.harness.faults import Driver, request_line, watching
from tests.harness.setups.vendor_fault import BALANCE, CORE_FILE, CORE_VARIABLE, bystander_entry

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
    names = ("vendor_strict", "strict_caller", "bystander")
    return machine_of_fixtures(stock, folder, POLICY, names)


def signed(address):
    return address - (1 << 64) if address >> 63 else address


def request(name, first=0, second=0):
    return request_line("vendor_strict", name, signed(first), signed(second))


class StrictDriver(Driver):
    """vendor_strict, whose requests pass through strict_caller. It also stands for its guest."""

    may_fail = False
    parameters = PARAMETERS

    def __init__(self, guest, machine):
        super().__init__(guest, "vendor_strict")
        self.machine = machine

    def __getattr__(self, name):
        return getattr(self.guest, name)

    def line(self, *words):
        return request(*words)

    def address(self, name):
        """An address in the fixture, which negates it so that the analysis sees no escape."""
        return -self(name) % (1 << 64)

    def outcome(self, *words):
        return self.commit(*words).status

    @property
    def bystander(self):
        return int(self.parameter("object")) % (1 << 64)

    @cached_property
    def writes_of_pkrs(self):
        """By gatekeeper routine that has a WRMSR: the routine's address, then each WRMSR's."""
        file = load_module(self.machine.bundle.folder / "kofferdam.ko").module.elf
        text, found = file.index(".text"), {}
        start = int(self.run("cat /sys/module/kofferdam/sections/.text"), 16)
        for symbol in (symbol for symbol in file.symbols if symbol.section == text):
            code = file.sections[text].data[symbol.value : symbol.value + symbol.size]
            if offsets := [match.start() for match in re.finditer(WRMSR, code)]:
                found[symbol.name] = [start + symbol.value + at for at in (0, *offsets)]
        return found

    def heap_write(self, *words):
        """The shell's status, and whether the core's heap object has changed."""
        self("core_put", self.bystander, 1)
        return self.outcome(*words), self("core_get", self.bystander) != 1

    def checksums(self, cell):
        self("core_put", cell, 0)
        return [self("forms", cell, seed) for seed in (1, -0x7FFF_0000_1234_5678, 0x5A5A_5A5A_5A5A)]

    def stack_write(self, *words):
        self("nine")
        return self.outcome(*words), self.parameter("damaged") == "Y"

    def handing_on(self, address, shown_in):
        with watching(self, shown_in) as changed:
            result = self.outcome("hand_on", address)
        return result, *changed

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
        """By kind of fault: the shell's status, and whether a bystander was corrupted."""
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
