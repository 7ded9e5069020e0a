"""Page tables and security state: each fault lands on stock, and the kernel's own work goes on."""

import pytest

from kofferdam.retrofit.command import make_bundle
from kofferdam.sgt.keys import Key
from kofferdam.validation.guests import debian
from kofferdam.validation.guests.machine import Machine, Mode
from kofferdam.validation.witness.memory import observe
from kofferdam.validation.witness.tables import landmarks, table_keys
from tests.harness import lean
from tests.harness.bundles import OLDEST
from tests.harness.cli import document, kofferdam
from tests.harness.faults import KILLED, fault_line
from tests.harness.guests import boot_machine
from tests.harness.kernel_features import (
    stop_ftrace,
    use_bpf,
    use_ftrace,
    use_kprobes,
    use_static_keys_and_calls,
)
from tests.harness.setups.seals import (
    INSIDE,
    OUTSIDE,
    POLICY,
    STORM,
    Pair,
    attempt,
    both_ways,
    bundle_for,
    each_work,
    started,
    stopped,
    variable,
)
from tests.harness.status import new_events, no_events, status
from tests.harness.systems.debian_system import FIRMWARE, SUITE

pytest_plugins = ["tests.harness.setups.seals"]
pytestmark = [pytest.mark.guest, pytest.mark.ci_kernel(OLDEST)]

PROFILE = "profile shy { file, deny /etc/passwd r, }"
APPARMOR = "/sys/module/apparmor/parameters/mode"
WORK = {
    "su": "su nobody -c 'id -u; probe ids'",
    "setuid": "cp $(which probe) /tmp/raised; chmod 4755 /tmp/raised;"
    " su nobody -c '/tmp/raised ids'",
    "user namespace": "su nobody -c 'unshare -r id -u'",
    "sysctl": "sysctl -w kernel.modprobe=/bin/modprobe kernel.core_pattern=here vm.swappiness=61"
    " kernel.kptr_restrict=0 fs.protected_symlinks=1; sysctl kernel.core_pattern vm.swappiness",
    "AppArmor": f"echo '{PROFILE}' | apparmor_parser -qrK 2>/dev/null; printf enforce >{APPARMOR};"
    "(printf 'changeprofile shy' >/proc/self/attr/current; ! cat /etc/passwd 2>&1)",
    "huge pages and swap": "echo 1 >/proc/sys/vm/nr_hugepages; truncate -s 4M /tmp/swap;"
    "mkswap /tmp/swap >/dev/null; losetup /dev/loop7 /tmp/swap; swapon /dev/loop7; probe memory;"
    "swapoff /dev/loop7; losetup -d /dev/loop7; echo 0 >/proc/sys/vm/nr_hugepages;"
    "grep -cE '^(pswpout|thp_fault_alloc|thp_split_pmd) [1-9]' /proc/vmstat",
    "modules and CPUs": "modprobe veth; rmmod veth; cd /sys/devices/system/cpu/cpu1;"
    "echo 0 >online; echo 1 >online; nproc",
}
EXPECTED = {
    "su": "65534 65534",
    "setuid": "65534 0",
    "user namespace": "0",
    "sysctl": "vm.swappiness = 61",
    "AppArmor": "Permission denied",
    "huge pages and swap": "\n3",
    "modules and CPUs": "2",
}


def code(guest):
    return guest.symbol("fault_write", INSIDE)


def assert_all_keyed(pair):
    guest, key = pair.guest, Key.SEALED if pair.is_sealed else Key.CORE
    report = status(guest)["page_tables"]
    found = table_keys(guest, landmarks(pair.machine.image.kernel, guest.symbol))
    assert (report["sealed"], report["unkeyed"]) == (pair.is_sealed, 0)
    assert {frozenset(keys) for keys in found.values()} == {frozenset({key})}
    assert report["checked"] > 0.9 * len(found) > 50
    return len(found)


@both_ways
class TestSeals:
    @pytest.mark.sealed_in_ci
    def test_the_witness_finds_every_table_keyed_and_none_on_stock(self, pair, guest):
        idle = assert_all_keyed(pair)
        guest.run("for i in $(seq 30); do sleep 100 >/dev/null 2>&1 & done")
        assert assert_all_keyed(pair) > idle + 100
        guest.run("kill $(pidof sleep | tr ' ' '\\n' | grep -vxf /tmp/early)")
        pair.stock.run("true")
        found = table_keys(pair.stock, landmarks(pair.machine.image.kernel, pair.stock.symbol))
        assert set().union(*found.values()) == {Key.HEAP}

    @pytest.mark.parametrize("fault", ["table", "root"])
    @pytest.mark.sealed_in_ci
    def test_a_compartment_writes_no_table(self, pair, guest, fault):
        event = stopped(pair, INSIDE, fault)
        assert (event["owner"], event["target"].startswith("page table+")) == ("page tables", True)

    @pytest.mark.sealed_in_ci
    def test_a_compartment_sets_an_entry_unless_it_is_sealed_or_has_a_key(self, pair, guest):
        if pair.is_sealed:
            assert stopped(pair, INSIDE, "set")["owner"] == "page tables"
        else:
            assert attempt(guest, INSIDE, "set") == (True, 0)
        for fault in ("change_key", "unmap", "make_writable"):
            assert stopped(pair, INSIDE, fault, code)["owner"] == "page tables"

    @pytest.mark.parametrize(
        ("fault", "address", "cause"),
        [
            ("table", lambda _: 0, "a module's own write"),
            ("change_key", code, "a change of key"),
            ("unmap", code, "a change of key"),
            ("map", variable("modprobe_path"), "a mapping without its page's key"),
            ("map_for_user", variable("modprobe_path"), "a keyed page in user space"),
            ("make_writable", code, "writable code"),
            ("link", lambda _: 0, "an unknown table"),
            ("load_root", lambda _: 0, "CR3"),
        ],
        ids=lambda value: value if str(value).isidentifier() else "",
    )
    @pytest.mark.sealed_in_ci
    def test_the_core_is_held_only_if_tables_are_sealed(self, pair, guest, fault, address, cause):
        if pair.is_sealed:
            assert stopped(pair, OUTSIDE, fault, address)["target"].endswith(cause)
        else:
            assert attempt(guest, OUTSIDE, fault, address(guest)) == (True, 0)

    @pytest.mark.sealed_in_ci
    def test_a_compartment_loads_only_a_known_root_if_tables_are_sealed(self, pair, guest):
        if pair.is_sealed:
            assert stopped(pair, INSIDE, "load_root")["target"] == "CR3"
        else:
            assert attempt(guest, INSIDE, "load_root") == (True, 0)

    @pytest.mark.sealed_in_ci
    def test_the_core_sets_a_harmless_entry(self, guest):
        with no_events(guest):
            assert attempt(guest, OUTSIDE, "set") == (True, 0)

    @pytest.mark.parametrize(
        ("module", "name"),
        [
            (INSIDE, "modprobe_path"),
            *((OUTSIDE, name) for name in ("modprobe_path", "core_pattern", "selinux_state")),
            *((OUTSIDE, name) for name in ("aa_g_profile_mode", "vm_swappiness")),
        ],
    )
    def test_writing_a_sealed_variable(self, pair, guest, module, name):
        event = stopped(pair, module, "write", variable(name))
        assert (event["owner"], event["target"].startswith(f"{name}+0x0/")) == ("sealed", True)

    def test_only_a_named_writer_writes(self, pair, guest):
        change = "cd /proc/sys/vm; echo 70000 >max_map_count; cat max_map_count"
        assert pair.stock.run(change) == "70000"
        with new_events(guest) as found:
            assert guest.attempt(change).status == KILLED
        assert [event["target"].partition("+")[0] for event in found] == ["sysctl_max_map_count"]
        assert guest.read("/proc/sys/vm/max_map_count") != "70000"

    @pytest.mark.parametrize(
        ("module", "fault", "address", "owner"),
        [
            (OUTSIDE, "vmap", variable("modprobe_path"), "sealed"),
            (OUTSIDE, "vmap", lambda guest: guest.symbol("fault_table", INSIDE), "code"),
            (INSIDE, "vmap", variable("panic_on_oops", 1), "core"),
            (OUTSIDE, "ioremap", variable("modprobe_path"), "sealed"),
        ],
        ids=["sealed", "code", "core", "ioremap"],
    )
    @pytest.mark.sealed_in_ci
    def test_a_new_mapping_has_the_key(self, pair, guest, module, fault, address, owner):
        assert attempt(pair.stock, module, fault, address(pair.stock)) == (True, 0)
        with new_events(guest) as found:
            assert attempt(guest, module, fault, address(guest)) == (False, KILLED)
        assert {event["owner"] for event in found} == {owner}
        assert "write" in {event["access"] for event in found}

    @pytest.mark.parametrize("name", each_work(WORK, "huge pages and swap", "modules and CPUs"))
    def test_work_gives_the_stock_result(self, pair, guest, name):
        expected = pair.stock.run(WORK[name])
        assert expected.endswith(EXPECTED[name])
        with no_events(guest):
            assert guest.run(WORK[name]) == expected

    @pytest.mark.boots
    def test_what_patches_code_works(self, pair, guest):
        with no_events(guest):
            use_static_keys_and_calls(guest)
            use_kprobes(guest)
            use_bpf(guest, pair.machine.image.kernel)
            use_ftrace(guest, "function_graph")
            guest.run(WORK["sysctl"])
            stop_ftrace(guest)

    @pytest.mark.boots
    def test_no_write_lands_while_the_pool_and_the_policy_change(self, pair, guest):
        """One CPU makes the pool grow and shrink, and moves seals. The other keeps trying."""
        faults = (
            fault_line(INSIDE, "root"),
            fault_line(OUTSIDE, "write", guest.symbol("modprobe_path")),
        )
        tries = "; ".join(f'sh -c "{fault}"' for fault in faults)
        landings = "cat /sys/module/seal_*/parameters/landings"
        before, violations = guest.run(landings), status(guest)["counters"]["violations"]
        loop = f"until [ -e /tmp/stop ]; do {tries}; done; touch /tmp/done"
        guest.run(f"rm -f /tmp/stop /tmp/done; taskset 2 sh -c '{loop}' >/dev/null 2>&1 &")
        for folder in ("other", "bundle") * 2:
            guest.run(f"taskset 1 sh -c '{STORM.format(100)}'; /{folder}/kofferdam-ctl apply", 600)
        guest.run("touch /tmp/stop; until [ -e /tmp/done ]; do sleep 0.1; done")
        assert guest.run(landings) == before
        assert status(guest)["counters"]["violations"] > violations + 100
        assert_all_keyed(pair)
        assert status(guest)["page_tables"]["pool_bytes"] < 3 << 20

    def test_another_policy_moves_the_seals_and_a_neighbour_works(self, pair, guest):
        beside = guest.symbol("core_pattern") + 64
        guest.run("/other/kofferdam-ctl apply")
        try:
            report = status(guest)
            assert {"core_pattern", "vm_swappiness"}.isdisjoint(report["sealed"])
            snapshot = observe(guest)
            keys = [snapshot.mapping_at(at).key for at in (beside, guest.symbol("root_ns"))]
            assert keys == [Key.SEALED, Key.CORE]
            with no_events(guest):
                assert attempt(guest, OUTSIDE, "stores", beside, 1 << 40 | 7) == (True, 0)
            counters = status(guest)["counters"]
            assert counters["neighbour_writes"] >= report["counters"]["neighbour_writes"] + 24
            assert counters["single_steps"] - report["counters"]["single_steps"] == 2
            assert stopped(pair, INSIDE, "write", variable("core_pattern"))["owner"] == "core"
        finally:
            guest.run("kofferdam-ctl apply")

    @pytest.mark.sealed_in_ci
    def test_audit_lets_through(self, pair, guest):
        guest.run("kofferdam-ctl apply --audit")
        try:
            with new_events(guest) as found:
                assert attempt(guest, INSIDE, "table") == (True, 0)
                assert attempt(guest, OUTSIDE, "write", guest.symbol("modprobe_path")) == (True, 0)
                assert attempt(guest, OUTSIDE, "change_key", code(guest)) == (True, 0)
            assert {event["action"] for event in found} == {"logged"}
            assert {event["owner"] for event in found} == {"page tables", "sealed"}
        finally:
            guest.run("kofferdam-ctl apply")

    @pytest.mark.sealed_in_ci
    def test_the_checker_finds_a_table_with_no_key(self, pair, guest):
        """An audit lets the core link a table that did not come from the pool."""
        guest.run(f"kofferdam-ctl apply --audit; {fault_line(OUTSIDE, 'keep_link')}")
        try:
            result = guest.attempt("kofferdam-ctl status --json")
            report = document(result.stdout, "status")
            assert (result.status, report["page_tables"]["unkeyed"]) == (1, 1)
            assert "1 page tables have no key" in report["problems"][0]
        finally:
            guest.run("kofferdam-ctl apply")
        assert_all_keyed(pair)
        guest.run(fault_line(OUTSIDE, "unlink"))

    def test_a_missing_iommu_is_reported(self, guest):
        check = document(guest.run("kofferdam-ctl check --json"), "check")
        for report in (check, status(guest)):
            assert report["iommu"] == "absent"
            assert any("no IOMMU" in note for note in report["notes"])

    @pytest.mark.boots
    def test_revert_leaves_no_key_and_apply_finds_the_tables_again(self, pair, guest):
        guest.run("kofferdam-ctl revert")
        assert {mapping.key for mapping in observe(guest).mappings} == {Key.HEAP}
        assert attempt(guest, OUTSIDE, "write", guest.symbol("modprobe_path")) == (True, 0)
        # The program takes a huge page, and splits it when it gets SIGCONT.
        guest.run("probe huge >/dev/null 2>&1 & sleep 0.5; kofferdam-ctl apply")
        with no_events(guest):
            guest.run("killall -CONT probe; sleep 0.5")
            assert_all_keyed(pair)
            guest.run(f"killall -KILL probe; {STORM.format(20)}")


@pytest.mark.boots
@pytest.mark.parametrize("options", ["", "iommu=pt"])
def test_an_iommu_is_recognised(newest, tmp_path, options):
    machine = Machine.of(bundle_for(newest, tmp_path / "bundle", POLICY, False))
    settings = {"options": f"intel_iommu=on {options}"}
    extra = ("-machine", "q35", "-device", "intel-iommu")
    with started(newest, machine, Mode.ENFORCE, extra=extra, **settings) as guest:
        report = status(guest)
    assert report["iommu"] == ("passthrough" if options else "translating")
    assert any("IOMMU" in note for note in report["notes"]) == bool(options)


@pytest.mark.boots
def test_selinux_changes_its_own_state(stock, tmp_path):
    machine = Machine.of(bundle_for(stock, tmp_path / "bundle", POLICY, False))
    with started(stock, machine, Mode.ENFORCE, options="security=selinux") as guest:
        with no_events(guest):
            guest.run("mount -t selinuxfs none /sys/fs/selinux; echo 1 >/sys/fs/selinux/enforce")
        assert attempt(guest, OUTSIDE, "write", guest.symbol("selinux_state")) == (False, KILLED)
        assert guest.read("/sys/fs/selinux/enforce") == "1"


@pytest.mark.boots
def test_a_policy_with_only_seals_validates(stock, tmp_path):
    (tmp_path / "policy").write_text(POLICY.format("true"))
    make_bundle(stock.given, [], tmp_path / "policy", tmp_path / "bundle")
    (tmp_path / "work").write_text(f"#!/bin/sh\n{WORK['sysctl']}\n")
    result = kofferdam("validate", tmp_path / "bundle", "--workload", tmp_path / "work")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "witness page tables: all" in result.stdout


@pytest.mark.boots
def test_firmware_is_called_under_sealed_tables(stock, tmp_path):
    """Before each call the kernel copies entries into the firmware's tables."""
    machine = Machine.of(bundle_for(stock, tmp_path / "bundle", POLICY, True))
    firmware = debian.unpacked("firmware", SUITE, FIRMWARE, lambda _: False)
    extra = ("-bios", str(firmware / "usr/share/ovmf/OVMF.fd"))
    with started(stock, machine, Mode.ENFORCE, extra=extra) as guest, no_events(guest):
        guest.run("modprobe -q efivarfs || true; mount -t efivarfs none /sys/firmware/efi/efivars")
        assert "eng" in guest.run("cat /sys/firmware/efi/efivars/Lang-* | strings -n 3")
        assert_all_keyed(Pair(True, machine, guest, guest))


@pytest.mark.matrix
@pytest.mark.wide
def test_tables_are_sealed_in_a_kernel_with_no_paravirt_calls(tmp_path):
    stock = lean.lean_kernel()
    (tmp_path / "policy").write_text("format = 1\n[seal]\npage_tables = true")
    extra = ("--btf", stock.root / lean.DEBUG_VMLINUX, "--system-map", stock.root / lean.SYSTEM_MAP)
    options = ("--isolate", "vfat", "--policy", tmp_path / "policy", "-o", tmp_path / "bundle")
    assert kofferdam("retrofit", "--from", stock.root, *extra, *options).returncode == 0
    machine = Machine.of(tmp_path / "bundle")
    with boot_machine(machine, machine.root(()), Mode.ENFORCE, extra=("-smp", "1")) as guest:
        with no_events(guest):
            guest.run(STORM.format(20))
        assert_all_keyed(Pair(True, machine, guest, guest))


@pytest.mark.boots
def test_hibernation_under_sealed_tables(stock, tmp_path):
    machine = Machine.of(bundle_for(stock, tmp_path / "bundle", POLICY, True))
    with started(stock, machine, Mode.ENFORCE) as guest:
        with no_events(guest):
            assert guest.run("probe hibernate") == "restored"
        assert_all_keyed(Pair(True, machine, guest, guest))
        assert attempt(guest, OUTSIDE, "table") == (False, KILLED)
