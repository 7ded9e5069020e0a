"""Stock modules that are in use are put into their compartments, and taken out again."""

import errno
import re
from collections import Counter
from contextlib import contextmanager
from itertools import count

import pytest

from kofferdam.inputs.tree import load_module
from kofferdam.validation.witness.memory import observe
from tests.harness.bundles import NEWEST
from tests.harness.cli import document
from tests.harness.faults import KILLED, watching
from tests.harness.guests import NO_PKS
from tests.harness.setups.incident import (
    FAULT,
    HOOKED,
    ISOLATED,
    PAST_THE_END,
    REFUSED,
    SETTLE,
    TABLE,
    Outcome,
    changed_bytes,
    code_pages,
)
from tests.harness.setups.vendor_fault import (
    CORE_FILE,
    CORE_VARIABLE,
    DROPPED,
    LANDED,
    MARK,
    STOPPED,
    commit,
    fault_command,
    stray_write,
)
from tests.harness.status import new_events, status

pytest_plugins = ["tests.harness.setups.incident_guests"]
pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(NEWEST)]

PEER = "ip netns exec peer"
# One round of each kind of work. `working` repeats each, and notes the rounds that went well.
WORK = {
    "written": "{ echo $round; cat /tmp/block; } >/mnt/file.$((round % 50)) && "
    "echo $round >>/mnt/log && sync",
    "download": f"{PEER} wget -q -O - http://192.0.2.1:8080/block | cmp - /tmp/block",
    "ping": " && ".join([f"{PEER} ping -c 1 -W 80 192.0.2.1"] * 5),
}
# The work alone moves the total by some tens of KiB.
SLAB_SLACK = 96 << 10


def rounds_done(target):
    return [
        int(n)
        for n in target.run(f"cd /tmp; for w in {' '.join(WORK)}; do wc -l <$w; done").split()
    ]


def wait_for_progress(target):
    for name, done in zip(WORK, rounds_done(target), strict=True):
        target.wait_for(f"[ $(wc -l </tmp/{name}) -gt {done} ]")


@contextmanager
def working(target):
    target.run(f"cd /tmp; rm -f stop /mnt/*; for w in {' '.join(WORK)}; do : >$w; done")
    jobs = [
        target.spawn(
            f"round=0; until [ -e /tmp/stop ]; do round=$((round + 1)); {work} || exit 1;"
            f" echo $round >>/tmp/{name}; sleep 0.2; done"
        )
        for name, work in WORK.items()
    ]
    wait_for_progress(target)
    yield
    target.run("touch /tmp/stop")
    assert [target.join(job) for job in jobs] == [0] * len(WORK)
    assert_nothing_lost(target)


def assert_nothing_lost(target):
    target.run("echo 3 >/proc/sys/vm/drop_caches")
    target.run(
        "cmp /mnt/log /tmp/written; for round in $(tail -50 /mnt/log); do"
        " { echo $round; cat /tmp/block; } | cmp - /mnt/file.$((round % 50)); done"
    )
    near, far = "cat /sys/class/net/eth0/statistics", f"{PEER} cat /sys/class/net/eth1/statistics"
    for one, other in ((near, far), (far, near)):
        target.wait_for(f"[ $({one}/tx_bytes) = $({other}/rx_bytes) ]")


@contextmanager
def in_service(target):
    target.run("head -c 100000 /bin/busybox >/tmp/block; /workloads/link up")
    server = target.spawn("exec httpd -f -p 8080 -h /tmp")
    with target.mounted():
        yield
    target.run(f"kill {server}; /workloads/link down")


def footprint(target):
    lists = f"cut -d' ' -f1-4 /proc/modules | sort; {HOOKED}; cat /sys/kernel/debug/kprobes/list"
    return target.run(lists), observe(target)


def assert_as_before(target, before):
    """The same modules and hooks, no key, and no byte of code changed or added."""
    (old_lists, old), (lists, now) = before, footprint(target)
    assert lists == old_lists
    assert (now.pks_enabled, [m for m in now.mappings if m.key]) == ([False, False], [])
    assert [f"{at:#x}" for at in sorted(changed_bytes(old, now) - target.static_keys)] == []
    if added := code_pages(now).keys() - code_pages(old).keys():
        # The kernel keeps its first pages for the instructions of kprobes.
        kept = target.run("awk '/ kprobe_.*insn_page/ { print $1 }' /proc/kallsyms").split()
        assert added <= {int(address, 16) for address in kept}


def memory_in_use(target):
    """The bytes of vmalloc by who asked for them, and those of the general slabs."""
    target.run("sleep 3; echo 3 >/proc/sys/vm/drop_caches; sleep 1")
    areas = Counter()
    for size, caller in re.findall(r"(\d+) (\w+)\+0x", target.run("cat /proc/vmallocinfo")):
        areas[caller] += int(size)
    # Each CPU keeps a few stacks of tasks that have ended.
    stacks = ("copy_process", "dup_task_struct", "alloc_thread_stack_node", "kernel_clone")
    # A slab that a CPU holds counts as full, so each reading is an upper bound.
    reading = (
        "for slab in /sys/kernel/slab/kmalloc-*; do echo 1 >$slab/shrink; done;"
        "awk '/^kmalloc-/ { sum += $2 * $4 } END { print sum }' /proc/slabinfo"
    )
    slabs = min(int(target.run(reading)) for _ in range(8))
    return Counter({k: size for k, size in areas.items() if k not in stacks}), slabs


def attach_and_revert(target, cycles):
    with working(target):
        for _ in range(cycles):
            target.use("plain")
            report = status(target)
            counter = "slow_checks" if report["software"] else "pkrs_writes"
            before = report["counters"][counter]
            wait_for_progress(target)
            report = status(target)
            assert report["counters"][counter] > before
            assert (report["counters"]["events"], report["problems"]) == (0, [])
            assert {row["state"] for row in target.modules().values()} == {"attached"}
            target.revert()
            assert "kofferdam" not in target.run("cat /proc/modules")
            wait_for_progress(target)


@pytest.mark.boots
def test_attach_and_revert_under_load(idle):
    with in_service(idle):
        # First uses switch some of the modules' static keys.
        attach_and_revert(idle, 0)
        before = footprint(idle)
        attach_and_revert(idle, 1)
        assert_as_before(idle, before)


@pytest.mark.boots
@pytest.mark.parametrize(
    ("options", "cycles"), [("", 20), ("spectre_v2=off", 4), ("preempt=full", 4)]
)
@pytest.mark.parametrize("cpu", ["max", NO_PKS])
def test_many_cycles_under_load_leak_nothing(boot, cpu, options, cycles):
    with boot(cpu=cpu, options=options) as target, in_service(target):
        attach_and_revert(target, 0)
        before = footprint(target)
        attach_and_revert(target, 2)
        areas, slabs = memory_in_use(target)
        attach_and_revert(target, cycles)
        later_areas, later_slabs = memory_in_use(target)
        print(f"{cycles} cycles; kmalloc grew by {later_slabs - slabs} bytes")
        assert_as_before(target, before)
        assert later_areas - areas == {}
        assert later_slabs - slabs < SLAB_SLACK
        target.use("plain")
        assert stray_write(target, "indirect_memcpy") == STOPPED


@pytest.mark.boots
@pytest.mark.parametrize("cpu", ["max", NO_PKS])
def test_many_cycles_with_tracers_and_a_livepatch_on_confined_functions(boot, cpu):
    tracing = "cd /sys/kernel/tracing"

    def assert_all_work():
        target.run(f"{tracing}; echo >trace; echo hash >/proc/vendor_fault")
        trace = target.run(f"{tracing}; cat trace")
        assert [trace.count(each) for each in (" in: ", " out: ", " fault_hash <-")] == [1, 1, 1]
        assert " fat_write_end <-" in target.run(f"{tracing}; echo >>/mnt/traced; cat trace")
        assert target.table("store", 3) == [Outcome(1003)]

    with boot(cpu=cpu) as target, in_service(target), target.livepatched("vendor_fix"):
        target.run(
            f"{tracing}; echo p:in vendor_fault:request >>kprobe_events;"
            " echo r:out vendor_fault:request >>kprobe_events; echo 1 >events/kprobes/enable;"
            " echo fault_hash fat_write_end >set_ftrace_filter; echo function >current_tracer"
        )
        with working(target):
            for _ in range(20):
                target.use("plain")
                assert_all_work()
                assert (stray_write(target), status(target)["problems"]) == (STOPPED, [])
                assert target.revert() == "Protection is off."
                assert_all_work()


@pytest.mark.parametrize("fault", ["write", "memcpy", "indirect_memcpy", "raise_then_write"])
def test_an_attached_module_is_confined(idle, attached, fault):
    assert stray_write(idle, fault) == LANDED
    attached.use("plain")
    raises = status(attached)["counters"]["raises"]
    with new_events(attached) as found:
        assert stray_write(attached, fault) == STOPPED
    (event,) = found
    assert (event["compartment"], event["access"]) == ("vendor_fault", "write")
    assert event["caller"].endswith("[vendor_fault]")
    assert ("memcpy" in event["source"]) == ("memcpy" in fault)
    if fault == "raise_then_write":
        assert status(attached)["counters"]["raises"] > raises


def test_status_says_what_an_attached_module_lacks(keyed, request):
    keyed.use("plain")
    state, modules = request.node.callspec.params["keyed"], keyed.modules()
    assert {name: row["state"] for name, row in modules.items()} == dict.fromkeys(ISOLATED, state)
    lacks = modules["virtio_net"].get("lacks", [])
    assert any("static call" in sentence for sentence in lacks) == (state == "attached")
    text = keyed.run("kofferdam-ctl status")
    assert all(sentence in text for sentence in lacks)


def waiting_fault(target):
    return target.held(FAULT, fault_command("wait_then_write", target.symbol(CORE_VARIABLE), MARK))


def test_tasks_that_are_inside_at_apply_and_at_revert(idle):
    with watching(idle, CORE_FILE) as written:
        with waiting_fault(idle) as early:
            idle.use("plain")
            inside = {name: row["tasks_inside"] for name, row in idle.modules().items()}
            assert inside == dict.fromkeys(ISOLATED, 0) | {"vendor_fault": 1}
            assert stray_write(idle) == STOPPED
        assert idle.join(early) == 0
    assert written == [True]
    assert idle.modules()["vendor_fault"]["tasks_inside"] == 0

    with watching(idle, CORE_FILE) as written:
        with waiting_fault(idle) as confined:
            assert idle.modules()["vendor_fault"]["tasks_inside"] == 0
        assert idle.join(confined) == KILLED
    assert written == [False]

    with watching(idle, CORE_FILE):
        with waiting_fault(idle) as late:
            said = idle.attempt("kofferdam-ctl revert")
            assert f"sh[{late}]" in said.stdout + said.stderr
            report = status(idle)
            assert report["mode"] == "off"
            assert any(f"sh[{late}]" in note for note in report["notes"])
            assert idle.attempt("rmmod kofferdam").status != 0
            assert stray_write(idle) == LANDED
        assert idle.join(late) == 0


@pytest.mark.boots
def test_a_modules_thread_is_confined_and_does_not_hold_up_a_revert(idle):
    idle.use("plain")
    with new_events(idle) as found:
        assert stray_write(idle, "thread_write") == DROPPED
        commit(idle, "stop_thread", 0)
        assert stray_write(idle, "thread_write") == DROPPED
    assert [(event["task"], event["action"]) for event in found] == [
        ("vendor_thread", "blocked")
    ] * 2
    assert idle.modules()["vendor_fault"]["tasks_inside"] == 0
    assert idle.revert() == "Protection is off."
    assert stray_write(idle, "thread_write") == LANDED
    idle.use("plain")
    assert any("vendor_thread[" in lack for lack in idle.modules()["vendor_fault"]["lacks"])
    commit(idle, "stop_thread", 0)


@pytest.mark.parametrize("operation", ["find", "twice"])
def test_a_task_asleep_in_a_checked_function_outlasts_a_revert(idle, operation):
    idle.use("checks_only")
    with idle.held(TABLE, f"echo {operation} 3 >/proc/vendor_table") as sleeper:
        idle.attempt("kofferdam-ctl revert")
        assert any(f"sh[{sleeper}]" in note for note in status(idle)["notes"])
        assert idle.attempt("rmmod kofferdam").status != 0
    assert idle.join(sleeper) == 0
    assert idle.run(f"cat {TABLE}/neighbour") == "0"


def inside_a_call(target, installed):
    """The second byte of a call that vendor_fault makes to the kernel."""
    file = installed.load("vendor_fault").module.elf
    calls = file.relocations_of(file.index(".text"))
    offset = next(r.offset for r in calls if file.symbols[r.symbol].name == "msleep")
    return int(target.run("cat /sys/module/vendor_fault/sections/.text"), 16) + offset


@pytest.mark.parametrize("flags", ["--gates-only", pytest.param("", marks=pytest.mark.boots)])
def test_a_stalled_transition_names_the_task_and_rolls_back(idle, installed, flags):
    apply = idle.apply_command("rules", flags, "--timeout 2")
    with idle.loaded("parked", f"address={inside_a_call(idle, installed)}"):
        pid, before = idle.run("cat /sys/module/parked/parameters/pid"), footprint(idle)
        result = idle.attempt(apply, timeout=180)
        assert (result.status, result.stderr.count("\n")) == (1, 1), result
        assert f"parked/1[{pid}]" in result.stderr
        assert_as_before(idle, before)
        assert idle.table("store", PAST_THE_END) == [Outcome(0, MARK)]
    idle.run(idle.apply_command("rules", flags))
    assert idle.table("store", PAST_THE_END) == [Outcome(REFUSED)]


def test_a_stock_module_that_is_loaded_later_is_attached(attached):
    attached.use("rules")
    for _ in range(2):
        attached.run("rmmod vendor_fault vendor_client vendor_table")
        report = status(attached)
        assert {r["state"] for r in report["rules"] if r["module"] == "vendor_table"} == {"waiting"}
        assert attached.modules()["vendor_fault"]["state"] == "absent"
        with attached.no_events():
            attached.run("modprobe -a vendor_fault vendor_client")
        assert {row["state"] for row in attached.modules().values()} == {"attached"}
        assert stray_write(attached) == STOPPED
        assert attached.table("store", PAST_THE_END) == [Outcome(REFUSED)]
        assert attached.table("untraced", PAST_THE_END) == [Outcome(REFUSED)]


def send_changed(target, source, module, section, old, new):
    """Make /tmp/changed.ko from the guest's own copy of the module."""
    data = module.elf.data(section)
    at = module.image.index(data) + data.index(old)
    escaped = "".join(f"\\{byte:03o}" for byte in new)
    target.run(f"cp {source} /tmp/changed.ko")
    target.run(f"printf '{escaped}' | dd of=/tmp/changed.ko bs=1 seek={at} conv=notrunc")


@pytest.fixture(params=["build ID", "code"])
def change_the_stock_module(request, installed):
    module = installed.load("vendor_table").module
    build_id = bytes.fromhex(module.elf.build_id)
    change = {
        "build ID": (".note.gnu.build-id", build_id, build_id[::-1]),
        # mov %rdi, %rax becomes mov %rsi, %rax.
        "code": (".text", b"\x48\x89\xf8", b"\x48\x89\xf0"),
    }[request.param]
    return lambda target: send_changed(target, "$(modinfo -n vendor_table)", module, *change)


def test_a_changed_module_stops_apply(idle, change_the_stock_module):
    change_the_stock_module(idle)
    idle.run("rmmod vendor_client vendor_table; insmod /tmp/changed.ko")
    before = footprint(idle)
    result = idle.attempt(idle.apply_command("plain", "--gates-only"))
    assert (result.status, "vendor_table" in result.stderr) == (1, True), result
    assert_as_before(idle, before)
    idle.run("rmmod vendor_table; modprobe vendor_client")


def test_a_changed_module_loads_unconfined_and_is_named(attached, change_the_stock_module):
    change_the_stock_module(attached)
    attached.use("plain")
    attached.run("rmmod vendor_client vendor_table")
    with new_events(attached) as found:
        attached.run("insmod /tmp/changed.ko; modprobe vendor_client")
    assert ["vendor_table stays unconfined" in event["message"] for event in found] == [True]
    result = attached.attempt("kofferdam-ctl status --json")
    modules = document(result.stdout, "status")["compartments"]["vendor_table"]["modules"]
    assert (result.status, modules["vendor_table"]["state"]) == (1, "unconfined")
    attached.run("rmmod vendor_client vendor_table; modprobe vendor_client")


def test_a_policy_that_refuses_keeps_a_changed_module_out_unless_audited(
    attached, change_the_stock_module
):
    change_the_stock_module(attached)
    attached.use("refusing")
    attached.run("rmmod vendor_client vendor_table")
    with new_events(attached) as found:
        assert attached.attempt("insmod /tmp/changed.ko").status != 0
        attached.use("refusing", audit=True)
        attached.run("insmod /tmp/changed.ko")
    assert ["vendor_table" in event["message"] for event in found] == [True, True]
    report = document(attached.attempt("kofferdam-ctl status --json").stdout, "status")
    assert (
        report["compartments"]["vendor_table"]["modules"]["vendor_table"]["state"] == "unconfined"
    )
    attached.run("rmmod vendor_table; modprobe vendor_client")


def test_a_rewritten_module_with_a_changed_gate_is_kept_out(attached, bundles):
    path = "plain/modules/vendor_table.ko"
    # mov $MSR_PKRS, %ecx
    change = (".text.kofferdam", b"\xb9\xe1\x06\x00\x00", b"\xb9\xe0\x06\x00\x00")
    send_changed(attached, f"/bundles/{path}", load_module(bundles / path).module, *change)
    attached.use("plain")
    attached.run("rmmod vendor_client vendor_table")
    with new_events(attached) as found:
        assert attached.attempt("insmod /tmp/changed.ko").status != 0
    assert ["vendor_table" in event["message"] for event in found] == [True]
    attached.run(f"insmod /bundles/{path}; rmmod vendor_table; modprobe vendor_client")


def killed_at(target, step, command):
    """Kill the command at that step. Returns False if it ended before."""
    target.applied = None
    return "killed at" in target.run(f"meddle kill {step} 'exec {command}'")


def assert_explained_and_cleared(target, before):
    report = document(target.attempt("kofferdam-ctl status --json").stdout, "status")
    if report["mode"] == "off":
        assert target.table("store", PAST_THE_END) == [Outcome(0, MARK)]
        if "kofferdam" in target.run("cat /proc/modules"):
            assert any("revert" in note for note in report["notes"]), report["notes"]
    else:
        assert target.table("store", PAST_THE_END) == [Outcome(REFUSED)]
        assert report["problems"] == []
        assert report["gates_only"] or stray_write(target) == STOPPED
    target.revert()
    assert_as_before(target, before)


def test_a_killed_apply_and_a_killed_revert(idle):
    before = footprint(idle)
    assert killed_at(idle, 3, idle.apply_command("rules"))
    assert_explained_and_cleared(idle, before)
    idle.use("rules")
    assert killed_at(idle, 2, "kofferdam-ctl revert")
    assert_explained_and_cleared(idle, before)


@pytest.mark.boots
@pytest.mark.parametrize("flags", ["", "--gates-only"])
@pytest.mark.parametrize("command", ["apply", "revert"])
def test_killed_at_every_step(idle, command, flags):
    before, apply = footprint(idle), idle.apply_command("rules", flags)
    for step in count(1):
        if command == "revert":
            idle.run(apply)
        killed = killed_at(idle, step, "kofferdam-ctl revert" if command == "revert" else apply)
        assert_explained_and_cleared(idle, before)
        if not killed:
            break
    assert step > 2


@pytest.mark.boots
@pytest.mark.parametrize("flags", ["", "--gates-only"])
def test_killed_while_it_waits_for_a_task(idle, installed, flags):
    before = footprint(idle)
    with idle.loaded("parked", f"address={inside_a_call(idle, installed)}"):
        apply = idle.spawn("exec " + idle.apply_command("rules", flags, "--timeout 60"))
        idle.wait_for("[ -e /proc/kofferdam ]")
        idle.run(f"sleep 5; kill -9 {apply}")
        assert idle.join(apply) == KILLED
        assert status(idle)["notes"]
    idle.run(SETTLE)
    assert_explained_and_cleared(idle, before)


@pytest.mark.boots
def test_a_killed_replacement_leaves_one_policy_whole(attached):
    old, new = [Outcome(0), Outcome(REFUSED)], [Outcome(-errno.E2BIG)] * 2
    for step in count(1):
        attached.use("rules")
        identity = status(attached)["policy"]
        killed = killed_at(attached, step, attached.apply_command("narrow"))
        expected = old if status(attached)["policy"] == identity else new
        assert attached.table("store", 5, PAST_THE_END) == expected
        if not killed:
            break
    assert (step > 2, expected) == (True, new)
