"""What several test files need."""

import json
import re
import resource
import shutil
import struct
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import jsonschema
import pytest

from kofferdam.bundle.manifest import schema, sha256
from kofferdam.inputs.tree import load_module
from kofferdam.retrofit.command import make_bundle
from kofferdam.support import host
from kofferdam.support.errors import KofferdamError
from kofferdam.validation.bench.suite import MEASURE
from kofferdam.validation.guests import debian
from kofferdam.validation.guests.machine import Machine
from kofferdam.validation.guests.stock import kernel_list

ISOLATED = ("fat", "vfat", "loop", "nf_tables", "nfnetlink", "virtio_net", "dummy")
ISOLATED_FIXTURES = ("vendor_fault", "bystander", "vendor_privileged", "vendor_hidden")
OUTSIDE_FIXTURES = (
    *("vendor_patch", "vendor_bypass", "vendor_outside"),
    *("clears_buffers", "reads_tables", "parked", "skips_guard"),
)
KILLED = 128 + 9
REFUSING = "refusing"
REPOSITORY = Path(__file__).parents[2]
PROGRAMS = REPOSITORY / "tests/programs"
BALANCE = "/sys/module/bystander/parameters/balance"
# A plain int in the core's static data, and where its value shows.
CORE_VARIABLE, CORE_FILE = "vm_swappiness", "/proc/sys/vm/swappiness"
OLDEST, *_, NEWEST = kernel_list()
MEMORY_CAP = 768 << 20
# As the kernel's build runs them, but at their fastest levels.
PACKERS = {
    "gzip": ["gzip", "-n", "-1"],
    "bzip2": ["bzip2", "-1"],
    "lzma": ["xz", "--format=lzma", "-0"],
    "xz": ["xz", "--check=crc32", "--x86", "--lzma2=preset=0"],
    "lzo": ["lzop", "-1"],
    "lz4": ["lz4", "-l", "-1"],
    "zstd": ["zstd", "-1"],
}


def slow_but_on(name):
    """CI has time for one kernel, and `make boots` takes the others."""
    each = [pytest.param(k, marks=[pytest.mark.boots] * (k != name)) for k in kernel_list()]
    return pytest.mark.parametrize("stock", each, indirect=True)


def kofferdam(*arguments, **settings):
    command = [sys.executable, "-m", "kofferdam", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **settings)


def assert_refused(result, status, *words):
    """An error is one line that names its cause, after any lines of progress."""
    lines = [line for line in result.stderr.splitlines() if not line.startswith("[")]
    assert (result.returncode, len(lines), result.stdout) == (status, 1, ""), result.stderr
    for word in words:
        assert str(word) in lines[0]


def make_bundles(stock, modules, folder, **settings):
    """Two that replace each other live: the default, and one that refuses doubtful writes."""
    (folder / "policy").write_text('format = 1\ndoubtful_writes = "refuse"\n')
    make_bundle(stock.given, modules, None, folder / "default", **settings)
    make_bundle(stock.given, modules, folder / "policy", folder / REFUSING, **settings)
    return Machine.of(folder / "default")


def add_refusing(root, machine):
    root.copy(machine.bundle.folder.parent / REFUSING, REFUSING)


@contextmanager
def refusing(guest, *options):
    """For the block, doubtful accesses are refused. The guest's root needs `add_refusing`."""
    guest.run(f"/{REFUSING}/kofferdam-ctl apply {' '.join(options)}", timeout=900)
    try:
        yield
    finally:
        guest.run("kofferdam-ctl apply", timeout=900)


def guest_root(stock, machine):
    root = machine.root()
    add_refusing(root, machine)
    for name in OUTSIDE_FIXTURES:
        root.copy(stock.fixture(name), f"root/{name}.ko")
    root.compile(PROGRAMS / "probe.c")
    root.compile(MEASURE)
    kpatch = debian.unpacked("kpatch", "trixie", ["kpatch"], lambda _: False)
    root.copy(kpatch / "usr/sbin/kpatch", "usr/bin/kpatch")
    root.add_program(Path(shutil.which("bash")), "bin/bash")
    root.add_program(Path(host.require("readelf")), "usr/bin/readelf")
    return root


def forget_if_dead(running, name):
    """A guest that a failed test has killed is booted again for the next."""
    if name in running:
        try:
            running[name][0].run("true", timeout=30)
        except KofferdamError:
            running.pop(name)[1].close()


def slide_of(guest, kernel):
    return int(guest.run("grep -m1 ' _stext$' /proc/kallsyms").split()[0], 16) - kernel.text.start


def attach_symbols(guest, machine):
    """Give a guest `symbol(name, module)`. Reading all of /proc/kallsyms there takes seconds."""
    kernel = machine.image.kernel
    slide = slide_of(guest, kernel)

    def symbol(name, module=None):
        if module is None:
            return kernel.address(name) + slide
        path = machine.tree.paths.get(module, machine.bundle.folder / f"{module}.ko")
        file = load_module(path).module.elf
        found = next(symbol for symbol in file.symbols if symbol.name == name)
        section = guest.run(
            f"cat /sys/module/{module}/sections/{file.sections[found.section].name}"
        )
        return int(section, 16) + found.value

    guest.symbol = symbol


@cache
def _validator(name):
    jsonschema.Draft202012Validator.check_schema(schema(name))
    return jsonschema.Draft202012Validator(schema(name))


@cache
def _validate(text, name):
    """Each reading of the events has all the earlier ones too."""
    _validator(name).validate(json.loads(text))


def document(text, name):
    _validate(text, name)
    return json.loads(text)


def status(guest):
    return document(guest.run("kofferdam-ctl status --json"), "status")


def cost_of(guest, line, count):
    """The PKRS writes and single steps of `line` with `count` in it, beyond those with 1.

    Each new process opens the sealed key a few times, and so do those that ask for the counters.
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


def pkrs_writes(guest):
    """Less the two for each opening of the sealed key, of which each new process makes a few."""
    report = status(guest)
    openings = report["counters"]["neighbour_writes"] + report["credentials"]["openings"]
    return report["counters"]["pkrs_writes"] - 2 * openings


def events(guest):
    lines = guest.run("kofferdam-ctl events --json").splitlines()
    # An audit's observations, and the count of dropped events, have no number.
    return [event for line in lines if "sequence" in (event := document(line, "event"))]


@contextmanager
def new_events(guest):
    """Yield a list that afterwards holds the events of the block."""
    last = max((event["sequence"] for event in events(guest)), default=0)
    found = []
    yield found
    found += [event for event in events(guest) if event["sequence"] > last]


@contextmanager
def no_events(guest):
    with new_events(guest) as found:
        yield
    assert found == [], found
    assert status(guest)["problems"] == []


@contextmanager
def loaded(guest, fixture, parameters=""):
    """Load one of OUTSIDE_FIXTURES for the block."""
    guest.run(f"insmod /root/{fixture}.ko {parameters}")
    try:
        yield
    finally:
        guest.run(f"rmmod {fixture}")


def parked_at(guest, address):
    """For the block, a runnable thread on the second CPU has this address in its stack trace."""
    return loaded(guest, "parked", f"address={address:#x}")


def fault_command(fault, address, number=0):
    """The shell prints "survived" only if it lives to return from the write."""
    return f"echo {fault} {address:x} {number} >/proc/vendor_fault; echo survived"


def commit(guest, fault, address, number=0):
    return guest.attempt(fault_command(fault, address, number))


def fault_result(guest):
    return int(guest.run("cat /sys/module/vendor_fault/parameters/result"))


def bystander_entry(guest):
    return int(guest.run("cat /sys/module/bystander/parameters/entry"))


def assert_lands(guest, fault, address, shown_in, number=7):
    before = guest.run(f"cat {shown_in}")
    result = commit(guest, fault, address, number)
    after = guest.run(f"cat {shown_in}; echo {before} >{shown_in}")
    assert (result.status, result.stdout) == (0, "survived\n")
    assert after != before


def assert_stopped(guest, fault, address, shown_in, number=7):
    """The write or call has no effect, its task dies, and one event tells of it."""
    before = guest.run(f"cat {shown_in}")
    with new_events(guest) as found:
        result = commit(guest, fault, address, number)
    assert (result.status, result.stdout) == (KILLED, "")
    assert guest.run(f"cat {shown_in}") == before
    (event,) = found
    assert (event["compartment"], event["action"], event["task"]) == (
        "vendor_fault",
        "killed",
        "sh",
    )
    assert event["caller"].endswith("[vendor_fault]")
    assert int(event["address"], 16) == address
    return event


def key_pair(folder, name="owner"):
    """A key and its certificate, as the docs make them."""
    key, certificate = folder / f"{name}.key", folder / f"{name}.pem"
    host.run(
        *("openssl", "req", "-new", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "3650"),
        *("-subj", f"/CN={name}/", "-keyout", key, "-out", certificate),
    )
    return key, certificate


def pack(name, data):
    packed = subprocess.run(PACKERS[name], input=data, capture_output=True, check=True).stdout
    return packed if name == "gzip" else packed + struct.pack("<I", len(data))


def bomb(name, start=b""):
    """It unpacks to more than the cap. Making that takes seconds, so it is kept."""

    def make(folder):
        (folder / "start").write_bytes(start)
        line = f"{{ cat start; head -c {MEMORY_CAP} /dev/zero; }} | {' '.join(PACKERS[name])} >bomb"
        host.run("sh", "-c", line, cwd=folder)

    return (host.cached(f"bombs/{name}-{sha256(start)[:8]}", make) / "bomb").read_bytes()


def capped(*arguments):
    return kofferdam(
        *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP,) * 2)
    )


def unified_image(kernel, initramfs):
    """No more of a PE file than its sections."""
    table, at = b"", 256
    for name, data in ((b".linux", kernel), (b".initrd", initramfs)):
        table += struct.pack("<8sI4xII16x", name, len(data), len(data), at)
        at += len(data)
    head = b"MZ".ljust(0x3C, b"\0") + struct.pack("<I4s2xH16x", 0x40, b"PE", 2) + table
    return head.ljust(256, b"\0") + kernel + initramfs


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def sequences_to_answer_for(listed):
    """Not those of code outside, nor one that KASLR has made of the distance in an ftrace call."""
    return [
        item
        for item in listed
        if item["area"] not in ("outside", "generated")
        and not (
            item["reason"].startswith("the kernel patches")
            and re.fullmatch(r"[\w.]+\+0x[1-8]/\w+", item["place"])
        )
    ]
