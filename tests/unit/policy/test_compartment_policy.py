"""Call rules, what a refused call returns, and which entries a quarantine fails."""

import errno

import pytest

from kofferdam.inputs.selection import assign_modules
from kofferdam.inputs.tree import ModuleTree, TreeIndex
from kofferdam.lifter.modules.crossings import Route, lift_module
from kofferdam.lifter.modules.imports import Providers
from kofferdam.sgt.build import build_sgt
from kofferdam.sgt.policy.parse import parse_policy
from kofferdam.sgt.resolve.compartments import resolve_compartments
from kofferdam.sgt.resolve.refusal import deniable, refusal_value, why_vital
from kofferdam.sgt.rules import CompartmentPolicy, Response
from kofferdam.support.errors import InputError
from tests.harness.bundles import ISOLATED

FIXTURES = ("vendor_fault", "vendor_table", "vendor_client")
# The line of a compartment's first rule, as `World.resolve` writes it.
LINE = 4


class World:
    """Each module is in a compartment of its own name."""

    def __init__(self, stock, kernel):
        self.tree = ModuleTree.scan(stock.modules)
        names = [*ISOLATED, *(self.tree.add(stock.fixture(name)) for name in FIXTURES)]
        sources = self.tree.closure(names)
        self.providers = Providers(kernel, (source.module for source in sources.values()))
        lifted = [lift_module(kernel, sources[n].module, self.providers.stack_slots) for n in names]
        self.sgt = build_sgt(self.providers, lifted, {name: name for name in names})
        self.gates = {module.name: module for module in self.sgt.modules}

    def resolve(self, name, rules):
        text = f'format = 1\n[compartment.{name}]\nmodules = ["{name}"]\n{rules}\n'
        policy = parse_policy(text.encode())
        return resolve_compartments(self.providers, self.sgt, policy, TreeIndex(self.tree))

    def denied(self, name, rules):
        found = self.resolve(name, rules).compartments[name].denied
        return {self.gates[module].exits[gate].name: value for module, gate, value in found}

    def failing(self, name):
        """The entries that fail, and those that do not."""
        found = self.resolve(name, 'on_violation = "quarantine"').compartments[name].failing
        names = [entry.function.name for entry in self.gates[name].entries]
        failing = {names[number] for _, number in found}
        return failing, set(names) - failing


@pytest.fixture(scope="session")
def world(stock, kernel):
    return World(stock, kernel)


def test_with_no_rules_nothing_is_denied_or_failed(world):
    compiled, warnings, _ = world.resolve("fat", 'on_violation = "log"')
    assert (compiled, warnings) == ({"fat": CompartmentPolicy(Response.LOG)}, ())


def test_deny_calls_takes_names_and_globs_in_any_case(world):
    denied = world.denied("fat", 'deny_calls = ["SetAttr_Prepare", "load_nl?"]')
    assert denied == {"setattr_prepare": -errno.EPERM, "load_nls": 0}
    assert world.denied("fat", 'deny_calls = ["LOAD_NL*"]').keys() == {"load_nls"}


def test_can_call_goes_by_who_provides_a_function(world):
    to_fat = {g.name for g in world.gates["vfat"].exits if world.providers.module_of(g.name)}
    assert "fat_add_entries" in to_fat
    assert world.denied("vfat", 'can_call = ["core"]').keys() == to_fat
    assert world.denied("vfat", 'can_call = ["Core", "FAT"]') == {}
    to_core = world.denied("vfat", 'can_call = ["fat", "iput", "d_*"]').keys()
    assert "kfree" in to_core
    assert to_core.isdisjoint({*to_fat, "iput", "d_instantiate", "mutex_lock"})
    both = 'can_call = ["core", "fat"]\ndeny_calls = ["fat_scan"]'
    assert world.denied("vfat", both).keys() == {"fat_scan"}


def test_can_call_bounds_calls_through_a_pointer(world, kernel):
    rules = 'can_call = ["fat", "iput", "kfree"]\ndeny_calls = ["kfre?"]'
    compiled = world.resolve("vfat", rules).compartments["vfat"]
    assert compiled.reach == {"fat", "vfat"}
    assert compiled.callable == {kernel.address("iput") - kernel.text.start}
    assert world.resolve("vfat", 'deny_calls = ["iput"]').compartments["vfat"].reach is None


def test_an_empty_can_call_spares_what_cannot_be_skipped(world):
    resolved = world.resolve("nf_tables", "can_call = []")
    gates = world.gates["nf_tables"].exits
    refused = {gates[number] for _, number, _ in resolved.compartments["nf_tables"].denied}
    assert refused == {gate for gate in gates if deniable(world.providers, gate)}
    assert {gate.route for gate in refused} == {Route.DIRECT}
    spared = {gate.name for gate in gates if gate.route is Route.DIRECT and gate not in refused}
    assert {"mutex_unlock", "__rcu_read_lock", "nfnl_lock", "__stack_chk_fail"} <= spared
    assert "__request_module" not in spared
    assert any(f"skip them: {len(spared)} " in line for line in resolved.report["nf_tables"])
    assert world.denied("nf_tables", 'deny_calls = ["*"]').keys() == {g.name for g in refused}


def test_which_calls_are_vital(world):
    vital = (
        "_raw_spin_unlock_irqrestore up_read __local_bh_enable_ip synchronize_rcu complete "
        "__wake_up finish_wait blk_mq_end_request unregister_filesystem __mutex_init memcpy "
        "__get_user_4 __sw_hweight64 panic __module_put_and_kthread_exit"
    )
    others = (
        "__request_module call_usermodehelper commit_creds filp_open kernel_write vfs_lock_file "
        "block_truncate_page register_filesystem kfree strlen security_locked_down"
    )
    assert [name for name in vital.split() if not why_vital(world.providers, name)] == []
    assert [name for name in others.split() if why_vital(world.providers, name)] == []


def test_a_refused_call_returns_what_its_caller_tests_for(world):
    errors = (
        "__request_module kernel_write filp_open memdup_user d_splice_alias kthread_create_on_node "
        "_copy_from_user fat_build_inode table_lend"
    )
    zeros = "capable try_module_get kstrdup __alloc_skb fget new_inode d_make_root iput load_nls"
    for names, value in ((errors, -errno.EPERM), (zeros, 0)):
        assert [n for n in names.split() if refusal_value(world.providers, n) != value] == []


def test_the_caller_decides_between_null_and_an_error_pointer(world):
    """The code that makes a cache handles error pointers, but returns none."""
    denied = world.denied("fat", 'deny_calls = ["*kmem_cache_create*", "d_obtain_alias"]')
    assert denied.pop("d_obtain_alias") == -errno.EPERM
    assert list(denied.values()) == [0]
    assert set(world.denied("loop", 'deny_calls = ["*alloc_disk"]').values()) == {-errno.EPERM}


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ('deny_calls = ["setattr_prepar"]', "did you mean setattr_prepare?"),
        ('deny_calls = ["call_usermodehelpr"]', "did you mean call_usermodehelper?"),
        ('deny_calls = ["mutex_unlock"]', "cannot be denied, since it takes or releases a lock"),
        ('deny_calls = ["panic"]', "never returns"),
        ('deny_calls = ["jiffies"]', "is a variable"),
        ('deny_calls = ["loop"]', "deny_calls takes functions"),
        ('writable_by = ["nf_tabels"]', "did you mean nf_tables?"),
        ('can_call = ["nf_tabels"]', "did you mean nf_tables?"),
        ('can_call = ["nf_conntrack"]', "is a module, not a compartment; write core"),
    ],
)
def test_a_wrong_name_gets_its_line_and_cause(world, rules, cause):
    with pytest.raises(InputError, match=f"^line {LINE}: ") as caught:
        world.resolve("fat", rules)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ('deny_calls = ["call_usermodehelper"]', "no direct call of call_usermodehelper"),
        ('deny_calls = ["nf_ct_delete"]', "no direct call of nf_ct_delete"),
        ('deny_calls = ["zz*"]', "zz* matches nothing"),
        ('writable_by = ["core"]', "may write compartment fat anyway"),
        ('deny_calls = ["iput"]', "return nothing"),
        ('can_call = ["core", "zz*"]', "zz* matches nothing"),
    ],
)
def test_a_rule_that_does_little_is_a_warning(world, rules, cause):
    (warning,) = world.resolve("fat", rules).warnings
    assert warning.startswith(f"line {LINE} of the policy: ")
    assert cause in warning


def test_denying_what_never_returns_null_is_a_warning(world):
    (warning,) = world.resolve("nf_tables", 'deny_calls = ["skb_put", "kstrdup"]').warnings
    assert warning.endswith("returns: skb_put")


@pytest.mark.parametrize(
    ("module", "fail", "run"),
    [
        (
            "fat",
            "fat_write_begin fat_setattr fat_readdir fat_generic_ioctl fat_file_fsync",
            "fat_write_end fat_write_inode fat_writepages fat_read_folio fat_alloc_inode "
            "fat_put_super fat_file_release init_fat_fs",
        ),
        ("vfat", "vfat_lookup vfat_create vfat_unlink vfat_mkdir", "vfat_hash init_vfat_fs"),
        ("loop", "lo_ioctl loop_control_ioctl", "loop_queue_rq lo_release loop_init"),
        (
            "virtio_net",
            "virtnet_open virtnet_probe virtnet_set_mac_address",
            "virtnet_close virtnet_poll start_xmit virtnet_restore virtnet_cpu_dead virtnet_xdp",
        ),
        (
            "nf_tables",
            "nf_tables_newtable nf_tables_newrule",
            "nf_tables_abort nf_tables_commit nft_do_chain nf_tables_netdev_event nft_chain_hash",
        ),
        ("vendor_fault", "request", "write_in_timer"),
        ("vendor_table", "table_request", "table_version"),
    ],
)
def test_a_quarantine_fails_requests_and_lets_work_finish(world, module, fail, run):
    failing, running = world.failing(module)
    assert set(fail.split()) <= failing
    assert set(run.split()) <= running


def test_a_mount_fails_by_way_of_the_core(world):
    """Whichever entry starts it does nothing but jump to a function of vmlinux."""
    assert world.failing("vfat")[0] & {"vfat_mount", "vfat_get_tree"}


def test_a_quarantine_that_can_stop_nothing_is_a_warning(world):
    (warning,) = world.resolve("vendor_client", 'on_violation = "quarantine"').warnings
    assert "will stop none" in warning


def test_the_index_knows_every_module(world):
    index = TreeIndex(world.tree)
    assert (index.defining("fat_scan"), index.defining("table_lend")) == (["fat"], ["vendor_table"])
    assert index.importing("fat_scan") == ["msdos", "vfat"]
    assert "lo_ioctl" in index.functions()


def test_a_modules_name_may_be_in_another_case(tree):
    policy = parse_policy(b'format = 1\n[compartment.x]\nmodules = ["VFAT", "Virtio-Net", "LOO?"]')
    assert assign_modules(tree, policy) == (dict.fromkeys(("vfat", "virtio_net", "loop"), "x"), [])
    with pytest.raises(InputError, match="did you mean vfat"):
        tree.closure(["vfta"])
