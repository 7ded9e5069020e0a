"""`kofferdam validate`: run the same work on the stock kernel and under a bundle, and compare."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kofferdam.bundle import results
from kofferdam.bundle.gate_profile import Profile
from kofferdam.kallsyms.kernel import Kernel
from kofferdam.support import progress
from kofferdam.support.errors import KofferdamError, UnsupportedError
from kofferdam.validation.guests.bochs import boot_bochs
from kofferdam.validation.guests.guest import Guest
from kofferdam.validation.guests.initramfs import Initramfs
from kofferdam.validation.guests.machine import Machine, Mode, Setting, violations_of
from kofferdam.validation.guests.qemu import QemuGuest, boot_qemu
from kofferdam.validation.validate import checks, faults
from kofferdam.validation.validate.checks import Check, Verdict, judged
from kofferdam.validation.validate.fault_checks import fault_checks
from kofferdam.validation.validate.targets import Addresses
from kofferdam.validation.validate.witness_checks import witness_checks
from kofferdam.validation.workloads.catalog import Needs, Workload

# The guests' logs must hold all that a long suite says.
KERNEL_OPTIONS = "log_buf_len=8M"


class Options(NamedTuple):
    setting: Setting = Setting()
    least_coverage: float = 0
    gates_only: bool = False
    attach: bool = False
    bochs: bool = False
    least_entered: int | None = None
    # Scripts that a check or a block must refuse.
    refused: Sequence[Workload] = ()
    software: bool = False


@dataclass
class _Validation:
    machine: Machine
    workloads: Sequence[Workload]
    options: Options
    kernel: Kernel
    table: Any
    deadline: float
    # The stock guest, and the retrofitted one.
    guests: list[Guest] = field(default_factory=list)
    profile: Profile = field(default_factory=Profile)
    status: Any = None

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def has_keys(self) -> bool:
        return self.machine.bundle.needs_keys and not self.options.gates_only

    def root(self) -> Initramfs:
        modules = [name for workload in self.workloads for name in workload.needs.modules]
        root = self.machine.root_with(self.options.setting.copies, modules)
        for workload in (*self.workloads, *self.options.refused):
            workload.provide(root)
        if self.has_keys:
            faults.provide(root, self.kernel)
        return root

    def boot(self, root: Initramfs) -> AbstractContextManager[Guest]:
        if self.options.bochs:
            return boot_bochs(self.machine.kernel, root)
        extra = self.options.setting.qemu_arguments
        return boot_qemu(
            self.machine.kernel, root, options=KERNEL_OPTIONS, extra=extra, timeout=self.left
        )

    def on_both(self, command: str) -> list[str]:
        return [guest.run(command, self.left) for guest in self.guests]

    def start(self) -> None:
        stock, retrofit = self.guests
        how = {"gates_only": self.options.gates_only, "attach": self.options.attach}
        how["software"] = self.options.software
        self.on_both("dmesg -c >/dev/null")
        self.machine.start(stock, Mode.STOCK, self.left)
        self.machine.start(retrofit, Mode.ENFORCE, self.left, profile=True, **how)
        needs = Needs.of_all(workload.needs for workload in self.workloads)
        self.on_both(needs.load(self.machine))

    def work(self) -> Iterator[Check]:
        at_start = Profile.of_events(self.guests[1].events())
        for workload in self.workloads:
            progress.say(f"Running {workload.name}")
            for guest in self.guests:
                guest.start(f"PATH=$PATH:/root; {workload.command}")
            outcomes = [guest.finish(self.left) for guest in self.guests]
            yield checks.compare_results(workload.name, *outcomes)
        events = self.guests[1].events()
        self.profile = Profile.of_events(events) - at_start
        yield judged("monitor", "events", violations_of(self.guests[1], events), "no violation")
        yield checks.list_doubtful(events)

    def _errors(self, guest: Guest) -> Counter[str]:
        taint = int(guest.read("/proc/sys/kernel/tainted"))
        return checks.read_counters(guest.attempt(checks.COUNTERS).stdout, taint)

    def _read_status(self) -> Any:
        return json.loads(self.guests[1].attempt("kofferdam-ctl status --json", self.left).stdout)

    def refuse(self) -> Iterator[Check]:
        """Run the --refused scripts.

        Not on stock, where they may trigger the bug behind the rule.
        """
        guest = self.guests[1]
        for workload in self.options.refused:
            progress.say(f"Running {workload.name}, which must be refused")
            # A repeat adds to the count of an earlier event.
            before = {event.get("sequence"): event.get("count") for event in guest.events()}
            guest.attempt(f"PATH=$PATH:/root; {workload.command}", self.left)
            numbered = (event for event in guest.events() if "sequence" in event)
            new = [e for e in numbered if before.get(e["sequence"]) != e.get("count")]
            yield checks.judge_refusals(workload.name, new)

    def compare(self) -> Iterator[Check]:
        self.status = self._read_status()
        problems = list(self.status["problems"])
        if self.status["mode"] != Mode.ENFORCE.value:
            problems.append(f"a workload has left the mode at {self.status['mode']}")
        yield judged("monitor", "status", problems, "all that was applied is in force")
        yield checks.compare_counters(*map(self._errors, self.guests))

    def test_keys(self, names: Collection[str]) -> Iterator[Check]:
        if not self.has_keys:
            for group in ("witness", "faults"):
                yield Check(group, "all", Verdict.SKIPPED, "there are no keys")
            return
        progress.say("Checking the keys from outside, and injecting faults")
        stock, retrofit = (
            Addresses(g, self.kernel, self.machine.bundle, self.left) for g in self.guests
        )
        if isinstance(retrofit.guest, QemuGuest):
            yield from witness_checks(retrofit.guest, retrofit, self.status)
        else:
            yield Check("witness", "all", Verdict.SKIPPED, "it needs QEMU")
        states = self.status["compartments"]
        keyed = [name for name in names if not states[name].get("software")]
        if len(keyed) < len(names):
            why = "an injected fault is in no checked copy, so only PKS could stop it"
            yield Check("faults", "software checks", Verdict.SKIPPED, why)
        yield from fault_checks(stock, retrofit, self.table, states, keyed)

    def revert(self) -> Iterator[Check]:
        result = self.guests[1].attempt("kofferdam-ctl revert", self.left)
        yield judged("monitor", "revert", result.stderr.splitlines() if result.status else [])

    def run(self) -> Iterator[Check]:
        self.start()
        has_rules = bool(self.machine.bundle.functions)
        idle_rules = self._read_status()["rules"] if has_rules else []
        yield from self.work()
        yield from self.compare()
        yield from self.refuse()
        found = checks.coverage(self.table, self.profile)
        least = self.options.least_entered
        if found or not has_rules:
            yield from checks.judge_coverage(found, self.options.least_coverage, least)
        if has_rules:
            # Where --min-entered counts compartments, one rule at least must have run.
            least_rules = 1 if least and found else least
            rules = self._read_status()["rules"]
            yield from checks.judge_rules(idle_rules, rules, least_rules)
        # Injecting a fault clears the log, so read it first.
        logs = self.on_both("dmesg -r")
        yield from self.test_keys([n for n in found if least is None or found[n]["entered"]])
        yield from self.revert()
        rest = self.on_both("dmesg -r")
        yield checks.compare_logs(*map("\n".join, zip(logs, rest, strict=True)))


def run_validation(
    machine: Machine, workloads: Sequence[Workload], skipped: dict[str, str], options: Options
) -> tuple[dict[str, Any], dict[str, str]]:
    """Run the validation. Return the results, and each guest's console."""
    table = machine.bundle.table
    deadline = time.monotonic() + options.setting.timeout
    validation = _Validation(machine, workloads, options, machine.image.kernel, table, deadline)
    verdicts = [Check("workload", name, Verdict.SKIPPED, why) for name, why in skipped.items()]
    if not (workloads or options.refused):
        verdicts.append(
            judged("workload", "all", ["none uses these modules; give one with --workload"])
        )
    root = validation.root()
    with ExitStack() as stack:
        for side in ("stock", "retrofit"):
            progress.say(f"Booting {machine.bundle.release} ({side})")
            validation.guests.append(stack.enter_context(validation.boot(root)))
        try:
            verdicts.extend(validation.run())
        except UnsupportedError:
            raise
        except KofferdamError as error:
            verdicts.append(judged("run", "to the end", [str(error)]))
        consoles = {
            "stock": validation.guests[0].console(),
            "retrofit": validation.guests[1].console(),
        }
    document = results.heading("validate", machine.bundle) | {
        "passed": all(check.verdict is not Verdict.FAILED for check in verdicts),
        "emulator": "bochs" if options.bochs else "qemu",
        "gates_only": not validation.has_keys,
        "software": bool(validation.status and validation.status.get("software")),
        "attached": options.attach,
        "checks": [check._asdict() for check in verdicts],
        "coverage": checks.coverage(table, validation.profile),
        "gates": validation.profile.to_json(),
        "status": validation.status,
    }
    return document, consoles
