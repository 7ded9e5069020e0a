"""A policy once every name in it has been looked up: all that the monitor is told."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from kofferdam.lifter.vmlinux.callgraph import MOST_SYSTEM_CALLS

# What the monitor has room for.
MAX_FUNCTIONS, MAX_PROBED, MAX_TESTS, MAX_RANGES, MAX_TRUSTED = 256, 32, 1024, 4096, 32
MAX_CALLABLE, MAX_NAMED_WRITERS = 16384, 32
MAX_PERMITS, MAX_CACHES, MAX_CACHE_NAME = 4096, 256, 55
MAX_SEALS, MAX_WRITERS = 256, 4096
# An object is less than this much larger than its type: a cache rounds up, and may serve several.
MAX_TYPE_SLACK = 64
MAX_OFFSETS, MAX_COPY, MAX_SLOTS = 4, 64, 16
MAX_PROGRAMS, MAX_PATH = 16, 256
NO_USER = (1 << 32) - 1
# The last view is for what a task does in the kernel outside any system call.
OUTSIDE_CALLS = MOST_SYSTEM_CALLS
SYSTEM_CALLS = OUTSIDE_CALLS + 1
REGISTERS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
CORE = "core"


class Response(IntEnum):
    """What follows a violation, once it is blocked and logged. The numbers are the monitor's."""

    LOG = 0
    KILL = 1
    QUARANTINE = 2
    PANIC = 3


class Reading(NamedTuple):
    """Where a checked number is, and how to read it."""

    # An index into REGISTERS, or past them for a stack slot; None for the return value.
    position: int | None
    # Each offset is added to the value so far, which is then dereferenced: as a pointer, or for the
    # last offset as `size` bytes. With no offsets, the number is the value's low `size` bytes.
    offsets: tuple[int, ...]
    size: int
    signed: bool
    big_endian: bool = False
    # For a bit field: where it starts in those bytes, and its width.
    shift: int = 0
    bits: int = 0


class Test(NamedTuple):
    """A check or, if `reading` is None, a block."""

    line: int
    # What is read, in the policy's words, such as attr->nla_len.
    subject: str
    reading: Reading | None
    # The number must lie in one of these inclusive ranges, if there are any.
    ranges: tuple[tuple[int, int], ...]
    # The number must have none of these bits.
    forbidden: int
    # What the caller gets if the test fails, as a signed or unsigned 64-bit number.
    otherwise: int


class Checked(NamedTuple):
    """A function, with all the tests on it in the policy's order."""

    # `module` and `build_id` are empty for vmlinux.
    module: str
    build_id: str
    name: str
    # The offset of the function's ftrace site from _stext, or from the start of its module's text.
    # A function with no site is `probed`, and the offset is of its first instruction after any
    # endbr64.
    offset: int
    probed: bool
    # How many stack slots the function's arguments take.
    slots: int
    tests: tuple[Test, ...]
    # The position of a pointer argument, and a size. That many bytes are copied, the tests read the
    # copy, and the function is handed it.
    copy: tuple[int, int] | None = None


class CompartmentPolicy(NamedTuple):
    """What a compartment may call, who may write it, and the response to its violations."""

    response: Response = Response.KILL
    # The compartments, CORE among them, that it may call through a pointer; None for all.
    reach: frozenset[str] | None = None
    # Functions, as offsets from _stext, that it may call through a pointer without CORE in reach.
    callable: frozenset[int] = frozenset()
    # Direct calls that are refused: the module, the gate's index in its exits, and the result
    # that the module gets instead, which fits in 32 signed bits.
    denied: frozenset[tuple[str, int, int]] = frozenset()
    # Entries that return -EIO in quarantine: the module, and the index in its entries.
    failing: frozenset[tuple[str, int]] = frozenset()
    # Other compartments that may write its memory.
    writers: frozenset[str] = frozenset()
    private_heap: bool = True


class Memory(IntEnum):
    """What a strict compartment can be granted. The numbers are the monitor's."""

    # An object in a slab cache, or a struct page.
    OBJECT = 0
    VARIABLE = 1
    PER_CPU_VARIABLE = 2
    STACK = 3
    PAGE_CACHE = 4
    PER_CPU = 5
    PAGES = 6
    VMALLOC = 7
    MODULES = 8
    # The data of a packet to which the compartment holds a pointer.
    PACKET = 9


def memory_word(memory: Memory) -> str:
    return memory.name.lower().replace("_", "-")


NAMED_MEMORY = {memory_word(memory): memory for memory in Memory if memory >= Memory.STACK}
WHOLE = range((1 << 32) - 1)


class Permit(NamedTuple):
    """A resolved [[grant]]: a range of the SGT's routines may write these bytes of such objects."""

    routines: range
    memory: Memory
    # An object is known by its cache's name if that is given, and otherwise by its type's size.
    cache: str
    type_size: int
    # The bytes. For a variable they count from _stext, or from the start of the per-CPU area.
    span: range


class Openings(NamedTuple):
    permits: tuple[Permit, ...] = ()
    # Routines whose memory the core may write, and exits whose pointers are not vetted.
    shared: frozenset[int] = frozenset()
    unvetted: frozenset[int] = frozenset()


class Seal(NamedTuple):
    """A variable of vmlinux, and the code that may write it. Both count from _stext."""

    name: str
    span: range
    writers: tuple[range, ...]


@dataclass(frozen=True)
class Rules:
    functions: tuple[Checked, ...] = ()
    # Each compartment's policy, by name. One that is left out has the defaults.
    compartments: Mapping[str, CompartmentPolicy] = field(default_factory=dict)
    trusted: tuple[str, ...] = ()
    refuses_sensitive: bool = False
    openings: Openings = field(default_factory=Openings)
    seals: tuple[Seal, ...] = ()
    # The compartments, CORE among them for all code outside, whose doubtful accesses are refused.
    refusing: frozenset[str] = frozenset()
