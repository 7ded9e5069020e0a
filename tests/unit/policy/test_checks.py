"""Checks and blocks, looked up in the stock kernels. Nothing boots."""

import json
from collections import Counter

import pytest

from kofferdam.inputs.selection import assign_modules
from kofferdam.inputs.tree import ModuleTree, TreeIndex
from kofferdam.lifter.code import Role, decode_module
from kofferdam.lifter.layout import text_region
from kofferdam.lifter.module import Import
from kofferdam.lifter.vmlinux.core import CoreCode
from kofferdam.sgt import rules
from kofferdam.sgt.policy.parse import parse_policy
from kofferdam.sgt.resolve.checks import resolve_checks
from kofferdam.sgt.resolve.hook_sites import Callers, Vmlinux
from kofferdam.sgt.rules import Reading
from kofferdam.support.errors import InputError
from kofferdam.validation.guests.stock import kernel_list
from tests.harness.repository import REPOSITORY

EXAMPLES = sorted((REPOSITORY / "fixtures/policies").glob("*.toml"))
REGISTER_PARSERS = {"nft_parse_register_load", "nft_parse_register_store"}
# What each example amounts to: its compartments with their modules, the functions that it has
# rules on, and whether it asks for seals.
EFFECTS = {
    "ipv6": ({"ipv6": set()}, set(), False),
    "nft-no-new-sets": ({}, {"nf_tables_newset"}, False),
    "nft-registers": ({}, REGISTER_PARSERS, False),
    "nft-registers-narrow": ({}, REGISTER_PARSERS, False),
    "outside": ({"loop": {"loop"}}, set(), False),
    "seals": ({}, set(), True),
    "strict": ({"storage": {"fat", "vfat"}, "netfilter": {"nf_tables", "nfnetlink"}}, set(), False),
    "vfat-quarantine": ({"fat": {"fat", "vfat"}}, set(), False),
}


def rule(kind, function, **keys):
    """Its header is line 2 if it comes first, and its keys follow one a line."""
    pairs = {"function": function, **keys}.items()
    return f"[[{kind}]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in pairs)


def block(function, returns="-EPERM"):
    return rule("block", function, **({} if returns is None else {"returns": returns}))


def check(function, argument, **keys):
    keys = {"allow": [1], "otherwise": "-EINVAL"} | keys
    return rule(
        "check", function, argument=argument, **{k: v for k, v in keys.items() if v is not None}
    )


@pytest.fixture(scope="session")
def index(stock):
    tree = ModuleTree.scan(stock.modules)
    tree.add(stock.fixture("vendor_table"))
    return TreeIndex(tree)


@pytest.fixture
def reported(kernel, index):
    def resolve(*texts):
        return resolve_checks(kernel, parse_policy(f"format = 1\n{''.join(texts)}".encode()), index)

    return resolve


@pytest.fixture
def resolved(reported, monkeypatch):
    """Without the search of vmlinux for callers, which takes a second each time."""
    nobody = Callers(frozenset(), False, ())
    monkeypatch.setattr(Vmlinux, "callers", lambda _, places: ((p, nobody) for p in places))
    return reported


@pytest.fixture(scope="session")
def names(kernel):
    """How many symbols each name in the text has."""
    return Counter(symbol.name for symbol in kernel.symbols if symbol.address in kernel.text)


def only_test(result):
    (function,) = result.functions
    (test,) = function.tests
    return test


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_examples_resolve(kernel, tree, index, path):
    policy = parse_policy(path.read_bytes())
    placed, warnings = assign_modules(tree, policy)
    result = resolve_checks(kernel, policy, index)
    members = {g.name: {m for m in placed if placed[m] == g.name} for g in policy.groups}
    checked = {function.name for function in result.functions}
    assert (members, checked, policy.seal.asks_for_keys) == EFFECTS[path.stem]
    assert [*warnings, *result.warnings] == []
    imported = {name for module in placed for name in tree.load(module).module.imports}
    assert {name for group in policy.groups for name, _ in group.deny_calls} <= imported


def test_the_papers_rule(kernel, index):
    policy = parse_policy((REPOSITORY / "fixtures/policies/nft-registers.toml").read_bytes())
    result = resolve_checks(kernel, policy, index)
    module = index.load("nf_tables")
    code, region = decode_module(module), text_region(module)
    hooks = {
        region.offset(insn.place): code.function_at(insn.place).name
        for insn in code.referring
        if insn.place in region
        and (branch := insn.reference(Role.BRANCH))
        and branch.target == Import("__fentry__")
    }
    assert len(result.functions) == 2
    for function in result.functions:
        ((_, _, reading, ranges, _, otherwise),) = function.tests
        assert (hooks[function.offset], function.probed) == (function.name, False)
        assert function.build_id == module.elf.build_id
        assert reading == Reading(function.copy[0], (4,), 4, False, big_endian=True)
        assert (ranges, otherwise, function.copy[1]) == (((0, 4), (8, 23)), -34, 8)
    report = "\n".join(result.report)
    assert all(word in report for word in ("nft_cmp_init", "nft_nat", "inlined"))
    assert "again" not in report


def test_hooks_in_vmlinux(kernel, resolved):
    traced, probed = resolved(block(["vfs_read", "kstrtoint"])).functions
    core = CoreCode(kernel)
    call = next(core.instructions(kernel.text.start + traced.offset))
    assert kernel.symbol_at(call.ip).name == "vfs_read"
    assert (call.near_branch_target, traced.probed) == (kernel.address("__fentry__"), False)
    assert (traced.module, traced.build_id, probed.probed) == ("", "", True)
    assert kernel.text.start + probed.offset - kernel.address("kstrtoint") in (0, 4)


def test_the_report_says_what_leads_to_a_function(reported):
    lines = reported(check("vfs_read", "file", field="f_flags"), block("proc_dostring")).report
    split = lines.index("vmlinux:proc_dostring")
    first, second = "\n".join(lines[:split]), "\n".join(lines[split:])
    assert "ksys_read" in first
    assert "reads it again" in first
    assert "address is taken" not in first
    assert "address is taken" in second


def test_a_tail_jump_is_a_caller(reported):
    assert "table_lend" in "".join(reported(block("table_store")).report)


@pytest.mark.parametrize(
    ("text", "reading", "slots"),
    [
        (check("vfs_read", "count"), Reading(2, (), 8, False), 0),
        (check("VMLINUX:VFS_Read", "COUNT"), Reading(2, (), 8, False), 0),
        (check("vfs_read", 3), Reading(2, (), 8, False), 0),
        (check("vfs_read", "rdx"), Reading(2, (), 8, False), 0),
        (check("vfs_read", "return"), Reading(None, (), 8, True), 0),
        (check("vfs_read", "pos", offset=0), Reading(3, (0,), 8, True), 0),
        (check("vfs_read", "pos", offset=2, type="le16"), Reading(3, (2,), 2, False), 0),
        # sockptr_t takes two registers.
        (check("ip_setsockopt", "optlen"), Reading(5, (), 4, False), 0),
        (check("ip_setsockopt", 4, field="is_kernel"), Reading(4, (), 8, False, False, 0, 1), 0),
        # The second sockptr_t does not fit in the one register that is left.
        (check("do_ip_getsockopt", "optlen", field="kernel"), Reading(6, (), 8, False), 2),
        (check("arp_send", "dest_ip", otherwise=None), Reading(2, (), 4, False, True), 2),
        (check("arp_send", "target_hw", otherwise=None), Reading(7, (), 8, False), 2),
        (
            check("nft_parse_register_store", "attr", field="NLA_TYPE"),
            Reading(1, (2,), 2, False),
            0,
        ),
        (check("nft_parse_register_store", "attr", offset=2), Reading(1, (2,), 2, False), 0),
        (check("Vendor-Table:table_store", 1, type="s32"), Reading(0, (), 4, True), 0),
        (check("table_store_far", 8, type="s32"), Reading(7, (), 4, True), 2),
    ],
)
def test_where_a_number_is_read(resolved, text, reading, slots):
    result = resolved(text)
    assert (only_test(result).reading, result.functions[0].slots) == (reading, slots)


def test_fields_through_pointers_and_structures(kernel, resolved):
    test = only_test(resolved(check("vfs_read", "file", field="f_path.dentry->d_name.name[2]")))
    dentry, name = (
        kernel.field("file", "f_path", "dentry"),
        kernel.field("dentry", "d_name", "name"),
    )
    assert test.reading == Reading(0, (dentry.offset, name.offset, 2), 1, False)
    assert test.subject == "file->f_path.dentry->d_name.name[2]"


def test_a_bit_field_and_a_field_in_network_order(kernel, resolved):
    checks = (check("netif_rx", "skb", field=name) for name in ("ip_summed", "protocol"))
    bits, order = (test.reading for test in resolved(*checks).functions[0].tests)
    field = kernel.field("sk_buff", "ip_summed")
    assert (8 * bits.offsets[0] + bits.shift, bits.bits) == (field.bit_offset, 2)
    assert bits.shift + bits.bits <= 8 * bits.size
    assert order == Reading(0, (kernel.field("sk_buff", "protocol").offset,), 2, False, True)


def test_ranges_sets_and_masks(resolved):
    test = only_test(resolved(check("ip_setsockopt", "level", allow=[9, [-2, 3], 4], mask=0xF)))
    assert (test.ranges, test.forbidden) == (((-2, 4), (9, 9)), 0xFFFFFFF0)


def test_rules_on_one_function_keep_their_order(resolved):
    twice = ["vfs_read", "vmlinux:vfs_read"]
    result = resolved(check(twice, "count"), block("vfs_read"), check("vfs_read", "pos"))
    assert [test.subject for test in result.functions[0].tests] == ["count", "", "pos"]
    (warning,) = result.warnings
    assert warning.startswith(f"line {result.functions[0].tests[2].line} ")
    assert "can refuse nothing" in warning


def test_a_module_without_btf_or_an_ftrace_site(resolved):
    result = resolved(block("table_store_untraced"))
    assert (result.functions[0].module, result.functions[0].probed) == ("vendor_table", True)
    assert not result.warnings


@pytest.mark.parametrize(
    ("text", "value", "warning"),
    [
        (block("capable", False), 0, None),
        (block("filp_open", "null"), 0, None),
        (block("filp_open"), -1, "ERR_PTR(-EPERM)"),
        (block("arp_send", None), 0, None),
        (block("table_mark", None), 0, "may mean success"),
        (check("ip_setsockopt", "optlen", allow=[[0, 9], [10, 2**32 - 1]]), -22, "every value"),
        (check("ip_setsockopt", "optlen", allow=None, mask=2**32 - 1), -22, "every value"),
        (check("vfs_read", "pos", offset=0, copy=8), -22, "writes to the copy is lost"),
        (check("vfs_write", "buf", offset=0), -22, "a user's pointer"),
        (block("mutex_lock", None), 0, "may hang or crash"),
    ],
)
def test_results_and_warnings(resolved, text, value, warning):
    result = resolved(text)
    assert only_test(result).otherwise == value
    assert [warning in given for given in result.warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (block("nf_tables_newsett"), 3, "did you mean nf_tables_newset"),
        (block("nf_table:nf_tables_newset"), 3, "did you mean nf_tables"),
        (block("vfat:fat_getattr"), 3, '"fat:fat_getattr"'),
        (block("nft_*"), 3, "no glob"),
        (block("vfs_read#2"), 3, "no vfs_read#2"),
        (block("start_kernel"), 3, "init code"),
        (block("vfat:init_module"), 3, "init code"),
        (block("exc_page_fault"), 3, "kprobes cannot"),
        (block("notify_die"), 3, "kprobes cannot"),
        (block("stpcpy", "NULL"), 3, "loops back"),
        (block("__get_user_4"), 3, "assembly"),
        (block("__SCT__cond_resched"), 3, "thunk"),
        (block("memcpy"), 3, "while a rule is evaluated"),
        (block("copy_from_kernel_nofault"), 3, "while a rule is evaluated"),
        (block("do_group_exit", None), 3, "never returns"),
        (block("vfs_read", None), 2, "add returns"),
        (block("vfs_read", "NULL"), 4, "returns ssize_t, not NULL"),
        (block("netif_rx", 2**31), 4, "to 2147483647"),
        (block("arp_send"), 4, "returns void"),
        (block("capable"), 4, "false or true"),
        (block("get_random_u32"), 4, "from 0 to"),
        (block("handle_irq_event"), 4, "irqreturn_t, not -EPERM"),
        (block("filp_open", 1), 4, "NULL"),
        (block("current_time", 0), 2, "cannot make up"),
        (check("vfs_read", "cuont"), 4, "did you mean count"),
        (check("vfs_read", 5), 4, "it takes file, buf, count, pos"),
        (check("vfs_read", "r8"), 4, "no argument r8"),
        (check("arp_send", "return"), 4, "nothing to check"),
        (check("ip_setsockopt", "optval"), 4, "not a number"),
        (check("vfs_read", "count", allow=[-1]), 5, "never -1"),
        (check("netif_rx", "skb", field="ip_summed", allow=[4]), 5, "from 0 to 3"),
        (check("ip_setsockopt", "level", mask=2**32), 7, "has 32 bits"),
        (check("ip_setsockopt", "level", allow=[[1, 3], [-9, -1]], mask=4), 7, "no value passes"),
        (check("ip_setsockopt", "level", offset=0), 7, "not a pointer"),
        (check("vfs_read", "count", type="u32"), 7, "has 64 bits"),
        (check("vfs_read", "file", field="f_flag"), 7, "did you mean f_flags"),
        (check("vfs_read", "count", field="a"), 7, "no fields"),
        (check("netif_rx", "skb", field="cb[48]"), 7, "no element 48"),
        (check("netif_rx", "skb", field="next->next->next->next->len"), 7, "more than 4"),
        (check("nft_parse_register_store", "attr", offset=4), 4, "add type"),
        (check("vfs_getattr", "path", field="mnt", copy=8), 8, "past the copy; copy 16"),
        (check("vfs_read", "pos", offset=0, copy=4), 8, "at least 8"),
        (check("vfs_read", "file", field="f_inode->i_ino", copy=64), 8, "exactly one pointer"),
        (
            check("vfs_read", 4, offset=0, copy=8) + check("vfs_read", 4, offset=8, type="u64"),
            9,
            "at least 16",
        ),
        (
            check("vfs_read", 4, offset=0, copy=8) + check("vfs_read", 2, offset=0, copy=1),
            15,
            "only one",
        ),
        (check("table_store", "index"), 4, "no BTF; give the position"),
        (check("table_store", 1), 4, "no BTF; add type"),
        (check("table_store", 7, type="u8"), 4, "reads no argument 7"),
        (check("table_submit", 1, field="index"), 7, "no BTF; give offset and type"),
    ],
)
def test_a_wrong_rule_gets_its_line_and_cause(resolved, text, line, cause):
    with pytest.raises(InputError, match=f"^line {line}: .*{cause}"):
        resolved(text)


def test_namesakes_must_be_told_apart(kernel, resolved):
    with pytest.raises(InputError, match='"vmlinux:address_show#1", "vmlinux:address_show#2"'):
        resolved(block("address_show"))
    functions = resolved(block(["vmlinux:address_show#1", "vmlinux:address_show#2"])).functions
    starts = [kernel.symbol_at(kernel.text.start + f.offset).address for f in functions]
    assert starts == sorted(kernel.addresses("address_show"))
    with pytest.raises(InputError, match="namesakes"):
        resolved(check("vmlinux:address_show#1", "buf"))


def test_a_name_in_two_modules(resolved):
    with pytest.raises(InputError, match=r'"msdos:setup", .*"vfat:setup"'):
        resolved(block("setup"))
    assert resolved(block("vfat:setup", None)).functions[0].module == "vfat"


def clones(kernel, names):
    """Those with an ftrace site and a name of their own."""
    core = CoreCode(kernel)
    for name, count in names.items():
        if (
            count == 1
            and name.endswith((".isra.0", ".part.0", ".constprop.0"))
            and core.body_after_ftrace(kernel.address(name))
        ):
            yield name, name.partition(".")[0]


def test_a_clone_is_covered_only_by_its_own_name(kernel, names, resolved):
    clone, source = next(pair for pair in clones(kernel, names) if not kernel.addresses(pair[1]))
    with pytest.raises(InputError, match=f'only as the compiler.*"vmlinux:{clone}"'):
        resolved(block(f"vmlinux:{source}"))
    with pytest.raises(InputError, match="register"):
        resolved(check(f"vmlinux:{clone}", 1, type="u64"))
    assert only_test(resolved(check(f"vmlinux:{clone}", "rsi", type="u64"))).reading.position == 1


def test_clones_beside_a_function_are_a_warning(resolved):
    plain, clone = block("__tcp_send_ack", None), block("__tcp_send_ack.part.0", 0)
    (warning,) = resolved(plain).warnings
    assert "vmlinux:__tcp_send_ack.part.0" in warning
    assert not resolved(plain, clone).warnings


# The later kernel is built without them.
@pytest.mark.parametrize("stock", kernel_list()[:1], indirect=True)
def test_a_cold_part_is_no_function(names, resolved):
    cold = next(name for name, count in names.items() if name.endswith(".cold") and count == 1)
    with pytest.raises(InputError, match="is a part of"):
        resolved(block(f"vmlinux:{cold}"))


@pytest.mark.parametrize("limit", ["MAX_FUNCTIONS", "MAX_PROBED", "MAX_TESTS", "MAX_RANGES"])
def test_the_rule_that_finds_no_room_is_named(resolved, monkeypatch, limit):
    monkeypatch.setattr(rules, limit, 1)
    first, second = (check(name, "base") for name in ("kstrtoint", "kstrtouint"))
    assert resolved(first).functions
    with pytest.raises(InputError, match=r"^line 7: .*room for 1"):
        resolved(first, second)
