"""What a policy's [seal] table comes to, on the stock kernels."""

import tomllib

import pytest

from kofferdam.learn.policy import kept_tables
from kofferdam.lifter.vmlinux.core import CoreCode
from kofferdam.lifter.vmlinux.credentials import Use
from kofferdam.rewriter.plan.creds import plan_credentials
from kofferdam.sgt.policy.parse import parse_policy
from kofferdam.sgt.resolve.seals import resolve_seals
from kofferdam.support.errors import InputError
from tests.harness.repository import REPOSITORY

HEAD = "format = 1\n[seal]\n"


@pytest.fixture(scope="module")
def resolve(kernel):
    core = CoreCode(kernel)
    return lambda text="": resolve_seals(core, parse_policy((HEAD + text).encode()).seal)


def by_name(resolved):
    return {seal.name: seal for seal in resolved.seals}


def writers_of(kernel, seal):
    return {kernel.symbol_at(kernel.text.start + code.start).name for code in seal.writers}


def test_the_defaults_keep_off_busy_pages(kernel, resolve):
    found = resolve()
    seals = by_name(found)
    assert {"modprobe_path", "core_pattern"} <= seals.keys()
    assert {"kptr_restrict", "sysctl_unprivileged_bpf_disabled"} <= seals.keys()
    assert len(seals["modprobe_path"].span) == 256
    pages = {(kernel.text.start + seal.span.start) >> 12 for seal in found.seals}
    for busy in ("tk_core", "init_cred", "aa_buffers_lock", "css_set_lock", "jiffies"):
        assert kernel.address(busy) >> 12 not in pages
    cache = kernel.address("selinux_avc")
    assert pages.isdisjoint(range(cache >> 12, (kernel.end_of(cache) - 1 >> 12) + 1))
    assert "kernel_locked_down" in found.report[1]
    assert "selinux_state.enforcing" in found.report[1]


def test_selinux_is_sealed_on_request(resolve):
    seals = by_name(resolve('include = ["selinux_state"]'))
    assert (
        len(seals["selinux_state.enforcing"].span),
        len(seals["selinux_state.policy"].span),
    ) == (1, 8)


def test_what_shares_a_sealed_page_comes_free(resolve):
    seals = by_name(resolve('include = ["Kernel_Locked_Down"]\nexclude = ["selinux_state", "k*t"]'))
    assert {"kernel_locked_down", "aa_g_profile_mode", "ptrace_scope"} <= seals.keys()
    assert {"selinux_state.policy", "kptr_restrict"}.isdisjoint(seals)


def test_a_listed_variable_has_only_its_own_writers(kernel, resolve):
    found = resolve('symbols = { modprobe_path = ["proc_dostring", "nothing_like*"] }')
    (seal,) = (seal for seal in found.seals if seal.name == "modprobe_path")
    assert {name.partition(".")[0] for name in writers_of(kernel, seal)} == {"proc_dostring"}
    assert found.warnings == ("line 3 of the policy: nothing_like* matches no function of vmlinux",)


def test_a_writer_that_ends_in_a_jump_takes_its_callee_along(kernel, resolve):
    seal = by_name(resolve('symbols.vm_swappiness = ["__x64_sys_setuid"]'))["vm_swappiness"]
    assert "__sys_setuid" in writers_of(kernel, seal)
    assert "commit_creds" not in writers_of(kernel, seal)


def test_read_only_data_needs_no_seal(resolve):
    found = resolve("symbols.apparmor_hooks = []")
    assert "apparmor_hooks" not in by_name(found)
    assert "read-only already" in found.warnings[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("symbols.modprobe_pth = []", "did you mean modprobe_path"),
        ("symbols.vfs_read = []", "it is a function"),
        ("symbols.sig_enforce = []", "2 symbols named"),
        ("symbols.runqueues = []", "per-CPU"),
        ("symbols.init_top_pgt = []", "no fault can be taken"),
        ("symbols.init_stack = []", "on a stack"),
        ("symbols.'fat:x' = []", "only variables of vmlinux"),
        ("symbols.core_pattern = ['proc_dostrin']", "did you mean proc_dostring"),
        ("include = ['jiffies']", "list it under symbols"),
        ("exclude = ['core_patern']", "did you mean core_pattern"),
    ],
)
def test_errors_give_the_line_and_the_cause(resolve, text, cause):
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        resolve(text)


def test_the_example_resolves(kernel):
    policy = parse_policy((REPOSITORY / "fixtures/policies/seals.toml").read_bytes())
    found = resolve_seals(CoreCode(kernel), policy.seal)
    assert (found.warnings, found.report[0].endswith("page tables")) == ((), True)


@pytest.mark.parametrize(
    ("text", "is_sealed", "asks_for_keys"),
    [("", True, False), ("credentials = true", True, True), ("credentials = false", False, False)],
)
def test_credentials_are_sealed_unless_the_policy_says_otherwise(text, is_sealed, asks_for_keys):
    rules = parse_policy((HEAD + text).encode()).seal
    assert (rules.seals_credentials, rules.asks_for_keys) == (is_sealed, asks_for_keys)


def test_the_lifter_finds_who_counts_and_fills_in_creds(kernel):
    plan = plan_credentials(CoreCode(kernel))
    names = {use: set() for use in Use}
    for place, use in plan.stores.items():
        names[use].add(kernel.symbol_at(place).name.partition(".")[0])
    assert {"override_creds", "__ptrace_link"} <= names[Use.GET]
    assert {"revert_creds", "abort_creds"} <= names[Use.PUT]
    assert {"__sys_setuid", "do_faccessat"} <= names[Use.OTHER]
    writers = {kernel.symbol_at(code.start).name for code in plan.writers}
    assert {"__sys_setresuid", "begin_new_exec", "userns_install"} <= writers
    assert writers.isdisjoint({"bprm_execve", "vfs_write", "revert_creds"})


def test_learn_keeps_the_table():
    text = HEAD + 'page_tables = true\nexclude = ["a"]\n[seal.symbols]\n"B.1" = ["f", "g"]\nc = []'
    (lines,) = kept_tables(text)
    assert tomllib.loads("\n".join(lines))["seal"] == tomllib.loads(text)["seal"]
