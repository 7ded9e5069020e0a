"""Hold the unguarded sequences that `status` lists against tests/data/unguarded_sequences.toml."""

import tomllib

from kofferdam.lifter.vmlinux.core import CALL_SIZE, CoreCode
from tests.harness.repository import DATA

ALLOWED = tomllib.loads((DATA / "unguarded_sequences.toml").read_text())


def is_in_ftrace_call(kernel, address):
    """Whether a link-time address lies in the distance of its function's ftrace call."""
    function = kernel.symbol_at(address)
    body = CoreCode(kernel).body_after_ftrace(function.address)
    return body is not None and body - CALL_SIZE < address < body


def assert_only_allowed_sequences(listed, kernel, slide):
    """Returns the allowed sequences that are listed: each one's address, and its function's.

    Two kinds are outside the claim: those in modules outside and in generated code, and one that
    KASLR happens to make of the distance in a hook's ftrace call, which only ftrace may rewrite.
    """
    found = {}
    for item in (item for item in listed if item["area"] not in ("outside", "generated")):
        assert item["area"] == "kernel", item
        address = int(item["address"], 16)
        if not is_in_ftrace_call(kernel, address - slide):
            function = kernel.symbol_at(address - slide)
            assert function.name in ALLOWED, item
            assert item["reason"].startswith(ALLOWED[function.name]), item
            found[address] = function.address + slide
    return found
