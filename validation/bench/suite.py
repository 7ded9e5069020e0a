"""What `kofferdam bench` runs, and the folder that runs it on any machine."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from kofferdam.bundle.manifest import Bundle
from kofferdam.rewriter.monitor.build import build_static
from kofferdam.support.errors import InputError, reading
from kofferdam.validation.guests import programs
from kofferdam.validation.guests.machine import Machine
from kofferdam.validation.workloads.catalog import Needs, scripts_by_name

MEASURE = Path(__file__).with_name("measure.c")
SYSTEM, MODULES, APPLICATIONS, OWN = "system", "modules", "applications", "own"
# Overhead targets at the guarded level, in percent of the stock kernel's cycles.
TARGETS = {SYSTEM: 1, APPLICATIONS: 5, "append": 9, "packet": 15, "fork": 4, "exec": 4, "fault": 4}
SOFTWARE_TARGETS = {SYSTEM: 0.5, APPLICATIONS: 3, "append": 6, "packet": 3}
# With sealed page tables only these have a target, which is the BULKHEAD paper's figure.
SEALED_TARGETS = {"fork": 27, "fault": 40}


class Stage(NamedTuple):
    """What one of the set_up functions in bench.sh needs."""

    needs: Needs = Needs()
    programs: tuple[str, ...] = ()
    # QEMU's options for devices that the guest must have. A kit cannot run such a stage.
    devices: tuple[str, ...] = ()


NVME = (
    *("-blockdev", "null-co,node-name=nvme,size=67108864,read-zeroes=on"),
    *("-device", "nvme,serial=bench,drive=nvme"),
)
# An emulated disk answers in the host's time, so chance decides whether a lone request sleeps.
IN_BATCHES = "--ioengine=libaio --iodepth=50 --iodepth_batch=50 --iodepth_batch_complete=50"
E1000E = tuple(
    word
    for card in ("first", "second")
    for word in (
        "-netdev",
        f"hubport,id={card},hubid=1",
        "-device",
        f"e1000e,netdev={card},romfile=",
    )
)
STAGES = {
    "loopback": Stage(Needs(tools=("ip",))),
    "vfat": Stage(Needs(("loop", "vfat"), ("mkfs.vfat",))),
    "xfs": Stage(Needs(("loop", "xfs"), ("mkfs.xfs",))),
    "ext4": Stage(Needs(("loop", "ext4"), ("mkfs.ext4",))),
    "crypt": Stage(Needs(("loop", "dm_crypt"), ("dmsetup",))),
    "nvme": Stage(Needs(("nvme",)), devices=NVME),
    "e1000e": Stage(Needs(("e1000e",)), devices=E1000E),
    "wireguard": Stage(Needs(("wireguard",), ("wg",))),
    "network": Stage(Needs(("virtio_net", "nf_tables"), ("ip", "nft"))),
    "nginx": Stage(programs=("nginx", "ab")),
    "redis": Stage(programs=("redis-server", "redis-benchmark")),
}


class Benchmark(NamedTuple):
    name: str
    title: str
    group: str
    # A shell command, which finds its count in $n.
    command: str
    # Two runs, with these counts, give the cost of one operation.
    counts: tuple[int, int]
    stages: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    # The benchmark runs only if the bundle isolates this module.
    only_for: str = ""
    script: Path | None = None

    def describe(
        self, bundle: Bundle, stock: float, retrofit: float, *, software: bool
    ) -> dict[str, Any]:
        """The fields that counted and timed results share. The strict level has no targets."""
        is_strict = any(module["strict"] for module in bundle.manifest["modules"].values())
        targets = SEALED_TARGETS if bundle.manifest["policy"]["page_tables"] else TARGETS
        by_kind: Mapping[str, float] = SOFTWARE_TARGETS if software else targets
        kind = self.name.partition("-")[0] if self.group != OWN else OWN
        target = None if is_strict else by_kind.get(kind, by_kind.get(self.group))
        # Noise can make a difference of two times negative.
        is_sound = min(stock, retrofit) > 0
        return {
            "name": self.name,
            "title": self.title,
            "group": self.group,
            "overhead_percent": round(100 * (retrofit - stock) / stock, 2) if is_sound else None,
            "target_percent": target,
        }

    @property
    def needs(self) -> Needs:
        return Needs.of_all(STAGES[stage].needs for stage in self.stages)

    @property
    def devices(self) -> list[tuple[str, ...]]:
        return [STAGES[stage].devices for stage in self.stages if STAGES[stage].devices]


def _system(name: str, title: str, count: int, arguments: str = "") -> Benchmark:
    command = f"measure {name} $n {arguments}".strip()
    if name in ("udp", "tcp"):
        command, stages = f"ip netns exec kofferdam-alone {command}", ["loopback"]
    else:
        stages = []
    return Benchmark(name, title, SYSTEM, command, (count, 5 * count), tuple(stages))


def _nginx(version: int, address: str) -> Benchmark:
    command = f"$client measure command 1 ab -q -k -c 10 -n $n 'http://{address}/page'"
    title = f"nginx: a 100 KiB page over IPv{version}"
    stages = ("vfat", "network", "nginx")
    return Benchmark(f"nginx-ipv{version}", title, APPLICATIONS, command, (20, 100), stages)


def _fio(stage: str, only_for: str, device: str = "") -> Benchmark:
    """`device` is a block device to use in place of a file, with any options for it."""
    place = f"--filename={device}" if device else f'--directory="$work/{stage}"'
    command = (
        f"measure command 1 fio --name=data {place} --thread --size=4M"
        " --rw=randrw --bs=4k --direct=1 --norandommap --io_size=$((4 * n))k"
    )
    title = f"fio: a direct 4 KiB read or write on {only_for or stage}"
    counts = (200, 2200)
    return Benchmark(
        f"fio-{stage}", title, APPLICATIONS, command, counts, (stage,), ("fio",), only_for
    )


def _append(system: str, only_for: str = "") -> Benchmark:
    name, command = f"append-{only_for}".rstrip("-"), f'measure append $n "$work/{system}/log"'
    title = f"a 4 KiB append on {system}"
    return Benchmark(name, title, MODULES, command, (100, 600), (system,), only_for=only_for)


def _packet(address: str, only_for: str = "") -> Benchmark:
    name = f"packet-{only_for}".rstrip("-")
    title = "a UDP packet, sent and received" + f" through {only_for}" * bool(only_for)
    command = f"$client measure packet $n {address} /run/netns/kofferdam-server"
    stages = ("network", only_for) if only_for else ("network",)
    return Benchmark(name, title, MODULES, command, (100, 600), stages, only_for=only_for)


BENCHMARKS = (
    _system("null", "null call", 20000),
    _system("read", "read", 10000),
    _system("write", "write", 10000),
    _system("stat", "stat", 2000, '"$kit/plan"'),
    _system("open", "open and close", 2000, '"$kit/plan"'),
    _system("fork", "fork and exit", 40),
    _system("exec", "fork and exec", 20),
    _system("fault", "page fault", 2000),
    _system("pipe", "pipe, there and back", 1000),
    _system("udp", "UDP on loopback, there and back", 500),
    _system("tcp", "TCP on loopback, there and back", 500),
    _append("vfat"),
    _packet("192.0.2.2"),
    _nginx(4, "192.0.2.2"),
    _nginx(6, "[2001:db8::2]"),
    Benchmark(
        "redis",
        "redis: a SET and a GET",
        APPLICATIONS,
        "$client measure command 1 redis-benchmark -q -h 192.0.2.2 -t set,get -n $n",
        (100, 600),
        ("vfat", "network", "redis"),
    ),
    _fio("vfat", ""),
    *(_fio(system, system) for system in ("xfs", "ext4")),
    *(_append(system, system) for system in ("xfs", "ext4")),
    _fio("crypt", "dm_crypt", "/dev/mapper/kofferdam-bench"),
    _fio("nvme", "nvme", f"/dev/nvme0n1 {IN_BATCHES}"),
    _packet("203.0.113.2", "wireguard"),
    _packet("198.51.100.2", "e1000e"),
)


def own_benchmark(name: str, script: Path | None = None) -> Benchmark:
    command = f'measure command $((n / scale)) "$kit/own/"{shlex.quote(name)}'
    return Benchmark(name, f"{name}: one run", OWN, command, (0, 1), script=script)


def choose(
    machine: Machine, only: Sequence[str], scripts: Sequence[Path], *, in_guest: bool = True
) -> tuple[list[Benchmark], dict[str, str]]:
    """The benchmarks that can run, and the reason for each requested one that cannot."""
    own = scripts_by_name(scripts, {item.name for item in BENCHMARKS})
    known = [*BENCHMARKS, *map(own_benchmark, own, own.values())]
    patterns = [pattern for items in only for pattern in items.split(",")]
    usual = {item for item in known if item.only_for in ("", *machine.bundle.isolated)}
    asked = set() if patterns else usual
    for pattern in patterns:
        found = {b for b in known if fnmatchcase(b.name, pattern)}
        found |= {item for item in usual if item.group == pattern}
        if not found:
            names = dict.fromkeys(name for item in known for name in (item.group, item.name))
            raise InputError(f"no benchmark {pattern}; --only takes {', '.join(names)}")
        asked |= found
    lacking = {item: item.needs.lacking(machine) for item in known if item in asked}
    if not in_guest:
        lacking |= {item: "it needs QEMU's devices" for item in lacking if item.devices}
    chosen = [item for item, why in lacking.items() if not why]
    if not chosen:
        raise InputError(f"no benchmark can run: {next(iter(lacking.values()))}")
    return chosen, {item.name: why for item, why in lacking.items() if why}


def _plan(benchmarks: Sequence[Benchmark]) -> Iterator[str]:
    ready: set[str] = set()
    for item in benchmarks:
        yield from (f"set_up_{stage}" for stage in item.stages if stage not in ready)
        ready.update(item.stages)
        yield shlex.join(["benchmark", item.name, *map(str, item.counts), item.command])


def write_kit(benchmarks: Sequence[Benchmark], isolated: Sequence[str], folder: Path) -> None:
    def executable(name: str, content: bytes) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o755)

    executable("run", Path(__file__).with_name("bench.sh").read_bytes())
    executable("programs/measure/measure", build_static([MEASURE]))
    (folder / "plan").write_text("".join(f"{line}\n" for line in _plan(benchmarks)))
    (folder / "isolated").write_text("".join(f"{name}\n" for name in isolated))
    for item in benchmarks:
        if item.script:
            with reading(item.script):
                executable(f"own/{item.name}", item.script.read_bytes())
    stages = (STAGES[stage] for item in benchmarks for stage in item.stages)
    wanted = [*(item.programs for item in benchmarks), *(stage.programs for stage in stages)]
    for name in {name for names in wanted for name in names}:
        shutil.copytree(programs.program(name), folder / "programs" / name)
