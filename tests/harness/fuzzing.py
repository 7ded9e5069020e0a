"""A seeded mutator, and a runner that holds each case to a time and all to a memory cap."""

import multiprocessing
import random
import resource
import signal
import traceback
from collections import Counter
from pathlib import Path

from kofferdam.support.errors import KofferdamError, reading

CPU_SECONDS = 20
MORE_MEMORY = 1 << 30
EDGES = (
    0,
    1,
    2,
    4,
    8,
    0x7F,
    0x80,
    0xFF,
    0xFFFF,
    1 << 20,
    1 << 31,
    (1 << 31) - 1,
    (1 << 32) - 1,
    -1,
)


def mutate(data, spans, chance):
    """Make a few changes to the data, each inside one of the spans."""
    out = bytearray(data)
    for _ in range(chance.choice((1, 1, 1, 2, 4, 8))):
        span, width = chance.choice(spans), chance.choice((1, 1, 2, 4, 4, 8))
        at = span.start + chance.randrange(len(span)) // width * width
        old, other = int.from_bytes(out[at : at + width], "little"), chance.choice(span)
        value = chance.choice(
            (
                chance.choice(EDGES),
                chance.getrandbits(64),
                old + chance.randint(-16, 16),
                old ^ 1 << chance.randrange(8 * width),
                int.from_bytes(data[other // width * width :][:width], "little"),
            )
        )
        out[at : at + width] = (value % (1 << 8 * width)).to_bytes(width, "little")
    return bytes(out[: chance.randrange(len(out))] if chance.random() < 0.03 else out)


def mutate_document(value, chance):
    """Drop or replace one value somewhere in a JSON document."""
    if not (value and isinstance(value, dict | list)) or chance.random() < 0.03:
        near = {str: ("", "core", f"{value}x"), int: EDGES, bool: (not value,)}
        return chance.choice((None, [], {}, *near.get(type(value), ()) * 3))
    copy = value.copy()
    key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if chance.random() < 0.05:
        del copy[key]
    else:
        copy[key] = mutate_document(copy[key], chance)
    return copy


def chances(cases):
    """A random generator for each case. Case N is the same in every run."""
    return ((number, random.Random(number)) for number in cases)


class _TooSlow(BaseException):
    pass


def _interrupt(*_):
    raise _TooSlow


def _work(parse, make, cases, pipe):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + MORE_MEMORY,) * 2)
    signal.signal(signal.SIGVTALRM, _interrupt)
    outcomes, failures = Counter(), {}
    for number, chance in chances(cases):
        data = make(chance)
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            try:
                with reading("input"):
                    parse(data)
                outcomes["taken"] += 1
            except KofferdamError as error:
                if isinstance(error.__cause__, MemoryError):
                    raise error.__cause__ from None
                outcomes["refused"] += 1
        except (Exception, _TooSlow) as error:  # noqa: BLE001 - these are the findings
            place = traceback.extract_tb(error.__traceback__)[-1][:2]
            failures.setdefault(place, f"case {number}: {traceback.format_exc(-4)}")
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    pipe.send((outcomes, failures))


def fuzz(parse, make, cases):
    """Each input must be taken or refused with one of our errors, and both must happen."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=_work, args=(parse, make, cases, theirs)
    )
    child.start()
    theirs.close()
    outcomes, failures = ours.recv()
    child.join()
    print(dict(outcomes))
    assert not failures, "\n".join(failures.values())
    assert outcomes.keys() == {"taken", "refused"}
