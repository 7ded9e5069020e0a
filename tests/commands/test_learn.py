"""Policies learned from saved events, for real modules."""

import json
import re
import tomllib
from fnmatch import fnmatchcase

import pytest

from kofferdam.inputs.kernel_file import KernelFile
from kofferdam.inputs.selection import assign_modules
from kofferdam.inputs.tree import ModuleTree, TreeIndex
from kofferdam.kallsyms.elf import parse_elf
from kofferdam.learn.audit import Training, read_members
from kofferdam.learn.calls import pattern_for
from kofferdam.learn.command import derive
from kofferdam.lifter.code import decode_module
from kofferdam.lifter.flow.graph import SideEdges
from kofferdam.lifter.flow.module_graph import ModuleGraph
from kofferdam.lifter.module import Module, Place
from kofferdam.lifter.modules.comparisons import argument_uses
from kofferdam.lifter.modules.rejections import rejection
from kofferdam.pipeline.stages import Job, gate_table
from kofferdam.retrofit.command import make_bundle
from kofferdam.sgt.policy import writer
from kofferdam.sgt.policy.parse import parse_policy
from kofferdam.sgt.resolve.checks import resolve_checks
from kofferdam.sgt.resolve.compartments import resolve_compartments
from kofferdam.support import host
from kofferdam.support.errors import InputError
from kofferdam.validation.guests.machine import Machine
from tests.harness.cli import assert_refused, kofferdam

# They share one bundle.
pytestmark = pytest.mark.xdist_group("learn")

OWN_POLICY = """\
Format = 1
doubtful_writes = "refuse"
[compartment.files]
modules = ["fat", "vfa?"]
on_violation = "log"
deny_calls = ["generic_block_bmap"]
[compartment.netlink]
modules = ["nfnetlink"]
doubtful_writes = "report"
[compartment.tables]
modules = ["nf_tables"]

# Advisory 7: no sets.
[[Block]]
function = "nf_tables_newset"
returns = "-EPERM"  # until the fix

[[check]]
function = "vfat_rename2"
argument = "flags"
mask = 0x1
otherwise = "-EINVAL"

[outside]
trusted = ["agent"]
"""
COMPARTMENTS = {"fat": "files", "vfat": "files", "nfnetlink": "netlink", "nf_tables": "tables"}
HOSTILE = 'x"]\n[outside]\r\x1b[2J\\\u2028\ud800 \x7f' + "y" * 200 + "\nformat = 2"


def seen(what, module, **rest):
    common = {"format": 1, "kind": "observation", "count": 3}
    return {**common, "seen": what, "compartment": COMPARTMENTS[module], "module": module, **rest}


def called(module, *functions):
    return [seen("call", module, function=function) for function in functions]


def entered(module, function, **spans):
    ranges = (spans.get(name, [-5, -5]) for name in ("rdi", "rsi", "rdx", "rcx", "r8", "r9"))
    arguments = [{"narrow": span, "wide": span} for span in ranges]
    return seen("entry", module, function=function, arguments=arguments)


def violation(access, target, owner, **rest):
    place = "fat_fill_super+0x1c/0x90 [fat]"
    return {
        "format": 1,
        "kind": "violation",
        "sequence": 1,
        "time": "2026-01-01T00:00:00Z",
        "compartment": "files",
        "access": access,
        "target": target,
        "owner": owner,
        "source": place,
        "caller": place,
        "address": "0x1",
        "task": "sh",
        "pid": 9,
        "action": "logged",
        "count": 2,
        **rest,
    }


SAMPLE = [
    *called("fat", "__bread_gfp", "mark_buffer_dirty", "new_inode", "cont_write_begin"),
    *called("vfat", "fat_add_entries", "d_instantiate"),
    *called("nf_tables", "nfnetlink_subsys_register", "nla_put", "__alloc_skb"),
    *called("nfnetlink", "netlink_ack", "__request_module"),
    seen("pointer_call", "nfnetlink", into="tables"),
    entered("fat", "fat_fallocate", rsi=[0, 1]),
    entered("vfat", "vfat_cmpi", rsi=[1, 25]),
    entered("vfat", "vfat_rename2", r9=[0, 0]),
    entered("vfat", "vfat_revalidate_ci", rsi=[0, 16]),
]


def saved(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


@pytest.fixture(scope="module")
def audited(newest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learn")
    (folder / "own.toml").write_text(OWN_POLICY)
    make_bundle(newest.given, [], folder / "own.toml", folder / "bundle")
    return Machine.of(folder / "bundle")


def trained(machine, *files):
    training = Training(read_members(machine.bundle))
    for data in files:
        training.read(data)
    return training


@pytest.fixture(scope="module")
def learned(audited):
    return derive(audited, trained(audited, saved(SAMPLE)))


def denies(text, compartment, function):
    patterns = tomllib.loads(text)["compartment"][compartment].get("deny_calls", ())
    return any(fnmatchcase(function, pattern) for pattern in patterns)


def prose(text):
    return text.replace("\n# ", " ")


def enabled(text):
    """With the suggested checks uncommented."""
    return re.sub(r"^#(?! |modules)", "", text, flags=re.MULTILINE)


def test_the_policy_is_short_and_names_no_address(learned):
    assert len(learned.text.splitlines()) < 90
    assert not re.search(r"\+0x|0x[0-9a-f]{6}|offset", learned.text)


def test_unused_powers_are_denied_and_everyday_calls_are_not(learned):
    assert denies(learned.text, "files", "blkdev_issue_discard")
    assert denies(learned.text, "tables", "__request_module")
    assert denies(learned.text, "tables", "security_secctx_to_secid")
    for sibling in ("sync_dirty_buffer", "setattr_prepare", "_printk", "mutex_lock", "fat_scan"):
        assert not denies(learned.text, "files", sibling)


def test_what_an_audit_of_a_mounted_file_system_cannot_see_stays_allowed(learned):
    for name in ("register_filesystem", "get_tree_bdev", "__fs_parse", "current_umask"):
        assert not denies(learned.text, "files", name)


def test_a_power_that_was_used_is_flagged_and_not_denied(learned):
    assert not denies(learned.text, "netlink", "__request_module")
    (flag,) = (flag for flag in learned.flags if "__request_module" in flag)
    assert flag.startswith("netlink called")
    assert f"FLAG: {flag}" in prose(learned.text)


def test_can_call_lists_the_compartments_that_were_called(learned):
    groups = tomllib.loads(learned.text)["compartment"]
    assert {name: group["can_call"] for name, group in groups.items()} == {
        "files": ["core"],
        "netlink": ["core", "tables"],
        "tables": ["core", "netlink"],
    }


def test_tight_denies_more_but_nothing_that_was_called_or_is_vital(audited):
    text = derive(audited, trained(audited, saved(SAMPLE)), tight=True).text
    assert denies(text, "files", "setattr_prepare")
    for name in ("cont_write_begin", "mutex_lock", "kfree", "register_filesystem", "fat_scan"):
        assert not denies(text, "files", name)


def test_the_bundles_own_rules_are_kept_with_their_comments(learned):
    policy = tomllib.loads(learned.text)
    files = policy["compartment"]["files"]
    assert (files["modules"], files["on_violation"]) == (["fat", "vfa?"], "log")
    assert "generic_block_bmap" in files["deny_calls"]
    assert policy["block"] == [{"function": "nf_tables_newset", "returns": "-EPERM"}]
    assert policy["outside"] == {"trusted": ["agent"]}
    assert policy["doubtful_writes"] == "refuse"
    assert "doubtful_writes" not in files
    assert policy["compartment"]["netlink"]["doubtful_writes"] == "report"
    renames = [check for check in policy["check"] if "vfat_rename2" in check["function"]]
    assert renames == tomllib.loads(OWN_POLICY)["check"]
    assert "# Advisory 7: no sets.\n# until the fix\n[[block]]" in learned.text


def test_a_check_is_active_only_if_the_callee_refuses_the_same(learned):
    active = {check["function"]: check for check in tomllib.loads(learned.text)["check"]}
    assert active.keys() == {"vfat_rename2", "fat:fat_fallocate"}
    check = active["fat:fat_fallocate"]
    assert check == {
        "function": "fat:fat_fallocate",
        "argument": "mode",
        "allow": [[0, 1]],
        "otherwise": "-EOPNOTSUPP",
    }


def test_a_check_is_not_active_if_training_went_beyond_it(audited):
    events = saved([entered("fat", "fat_fallocate", rsi=[0, 3])])
    result = derive(audited, trained(audited, events))
    assert len(tomllib.loads(result.text)["check"]) == 1
    assert any("never ran" in flag and "nf_tables" in flag for flag in result.flags)
    assert tomllib.loads(result.text)["compartment"]["tables"] == {"modules": ["nf_tables"]}


def test_an_index_that_is_never_compared_is_flagged(learned):
    assert any("len of vfat:vfat_cmpi is used as an index" in flag for flag in learned.flags)
    checks = tomllib.loads(enabled(learned.text))["check"]
    assert [c["allow"] for c in checks if c["function"] == "vfat:vfat_cmpi"] == [[[0, 25]]]


def test_the_policy_and_its_suggestions_resolve_on_each_release(stock, learned):
    policy, tree = parse_policy(enabled(learned.text).encode()), ModuleTree.scan(stock.modules)
    placed, _ = assign_modules(tree, policy)
    assert placed == COMPARTMENTS
    job = Job(KernelFile(stock.vmlinuz), tree.closure(placed), set(placed), placed)
    sgt = gate_table(job, lambda _: None)
    compiled = resolve_compartments(job.providers, sgt, policy, TreeIndex(tree)).compartments
    exits = {module.name: module.exits for module in sgt.modules}
    denied = {exits[module][index].name for module, index, _ in compiled["files"].denied}
    assert {"blkdev_issue_discard", "generic_block_bmap"} <= denied
    assert len(resolve_checks(job.image.kernel, policy, TreeIndex(tree)).functions) >= 4


def test_a_doubtful_access_is_listed_and_is_no_violation(audited, learned):
    event = violation("write", "init_net+0x8/0x40", "core", kind="doubtful", action="allowed")
    training = trained(audited, saved([*SAMPLE, event]))
    result = derive(audited, training)
    assert not training.violations
    assert tomllib.loads(result.text) == tomllib.loads(learned.text)
    (flag,) = set(result.flags) - set(learned.flags)
    assert flag.startswith("files made a doubtful write of init_net (from fat_fill_super [fat])")


def test_observations_that_found_no_room_are_flagged(audited, learned):
    lost = [{"format": 1, "kind": "unobserved", "count": count} for count in (3, 7)]
    result = derive(audited, trained(audited, saved(SAMPLE + lost)))
    (flag,) = set(result.flags) - set(learned.flags)
    assert "no room for 7 observations" in flag


def test_violations_are_flagged_and_allow_nothing(audited, learned):
    rule = {"line": 12, "subject": "", "value": "0"}
    events = [
        violation("write", "vm_swappiness+0x0/0x4", "core"),
        violation("write", "table+0x8/0x40 [nfnetlink]", "netlink"),
        violation("read", "commit_creds+0x5/0x80", "code"),
        violation("instruction", "cr4", "monitor"),
        violation("call", "0xffffffffc0001234", "code"),
        violation("call", "generic_block_bmap", "core"),
        violation("block", "nf_tables_newset [nf_tables]", "core", **rule),
        violation("write", HOSTILE, HOSTILE, compartment=HOSTILE, caller=HOSTILE),
        {"format": 1, "kind": "dropped", "time": "2026-01-01T00:00:00Z", "count": 41},
    ]
    result = derive(audited, trained(audited, saved(SAMPLE + events), saved(events)))
    assert tomllib.loads(result.text) == tomllib.loads(learned.text)
    assert result.text.replace("\n", "").isprintable()
    for words in (
        "wrote to vm_swappiness, which belongs to the core (from fat_fill_super [fat], 2 times)",
        "read code, at commit_creds",
        "privileged use of cr4",
        "an address with no symbol through a pointer",
        "generic_block_bmap, which the bundle's policy denies",
        "in spite of a block (line 12",
        "dropped 41 events",
        "remove [compartment.netlink]",
    ):
        assert words in prose(result.text)
        assert any(words in flag for flag in result.flags)
    assert '\n#modules = ["fat", "nfnetlink", "vfat"]\n' in result.text


def test_no_name_leaves_its_string():
    whole = HOSTILE.replace("\ud800", "")
    assert tomllib.loads("\n".join(writer.pair("a", [whole] * 2))) == {"a": [whole] * 2}
    assert tomllib.loads("\n".join(writer.pair("a", HOSTILE))).keys() == {"a"}
    lines = writer.pair(("a", whole), whole) + writer.comment(HOSTILE)
    assert tomllib.loads("\n".join(lines)) == {"a": {whole: whole}}
    assert all(line.isprintable() for line in lines)


def test_a_pattern_takes_in_no_allowed_call():
    assert fnmatchcase("vmap_noprof", pattern_for("vmap", ["kfree"]))
    for name in ("vmap", "v*", "v[m],"):
        pattern = pattern_for(name, ["vmap_pfn"])
        assert fnmatchcase(name, pattern)
        assert not fnmatchcase("vmap_pfn", pattern)
    assert pattern_for("v*", ["vm"]) is None


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.rstrip(),
        lambda data: data + b"\xef\xbb\xbf" + data,
        lambda data: b"".join(reversed(data.splitlines(keepends=True))),
    ],
)
def test_events_read_the_same_however_they_were_saved(audited, resave):
    assert trained(audited, resave(saved(SAMPLE))) == trained(audited, saved(SAMPLE))


def test_ranges_of_several_audits_are_joined(audited):
    files = (saved([entered("vfat", "vfat_cmpi", rsi=span)]) for span in ([4, 30], [1, 9]))
    assert trained(audited, *files).entry_records["vfat", "vfat_cmpi"].arguments[1].narrow == (
        1,
        30,
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2026-01-01T00:00:00Z files: write of x (core) by y", "not JSON.*--json"),
        ("{", "not a whole JSON object"),
        ("[" * 100_000, "not JSON"),
        ("[1]", "not an event"),
        ('{"format": 1, "mode": "audit"}', "not an event"),
        ('{"format": 2, "kind": "observation"}', "has format 2"),
        (json.dumps(seen("call", "fat")), "'function' is a required"),
        (json.dumps(seen("call", "fat", function="nla_put")), "another bundle"),
        (json.dumps(seen("pointer_call", "fat", into="loop")), "another bundle"),
        (json.dumps({**SAMPLE[0], "compartment": "fat"}), "another bundle"),
        (json.dumps({**SAMPLE[0], "module": "loop"}), "another bundle"),
        (json.dumps(entered("fat", "lo_ioctl")), "another bundle"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_line_gets_its_number_and_cause(audited, line, cause):
    with pytest.raises(InputError, match=f"^line 2: .*{cause}"):
        trained(audited, f"\n{line}\n".encode() + saved(SAMPLE))


def test_the_command_writes_a_policy_that_can_take_over(audited, newest, learned, tmp_path):
    (tmp_path / "first").write_bytes(saved(SAMPLE[5:]) + b'{"format": 1, "ki')
    (tmp_path / "second").write_bytes(saved(SAMPLE[:5]))
    events = ("--events", tmp_path / "first", "--events", tmp_path / "second")
    result = kofferdam("learn", audited.bundle.folder, *events, "-o", tmp_path / "new.toml")
    assert result.returncode == 0, result.stderr
    assert "warning: the events end in the middle of a line" in result.stderr
    assert "warning: netlink called __request_module" in result.stderr
    paragraphs = (tmp_path / "new.toml").read_text().split("\n\n")
    assert [p for p in paragraphs if "middle of a line" not in p] == learned.text.split("\n\n")

    make_bundle(newest.given, [], tmp_path / "new.toml", tmp_path / "next")
    following = Machine.of(tmp_path / "next")
    assert following.bundle.manifest["gatekeeper"] == audited.bundle.manifest["gatekeeper"]
    again = derive(following, trained(following, saved(SAMPLE))).text
    assert tomllib.loads(again) == tomllib.loads(learned.text)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-o new", "either --events"),
        ("--events quiet -o new -- true", "either --events"),
        ("--events quiet --copy quiet -o new", "--copy"),
        ("--events absent -o new", "absent"),
        ("--events quiet --events empty -o new", "apply --audit"),
        ("--events quiet -o quiet", "is an input"),
        ("--events quiet -o .", "is a folder"),
        ("-o absent/new -- true", "not a folder"),
        ("--events quiet -o BUNDLE/policy.toml", "lies in the bundle"),
    ],
)
def test_wrong_usage_writes_nothing(audited, tmp_path, arguments, words):
    (tmp_path / "quiet").write_bytes(saved([violation("write", "x", "core")]))
    (tmp_path / "empty").touch()
    folder = str(audited.bundle.folder)
    arguments = [word.replace("BUNDLE", folder) for word in arguments.split()]
    assert_refused(kofferdam("learn", folder, *arguments, cwd=tmp_path), 2, words)
    assert {path.name for path in tmp_path.iterdir()} == {"quiet", "empty"}


def assembled(folder, body):
    """A function whose path through `bad` returns -EINVAL, and whose other has an effect."""
    source = f"""
        .intel_syntax noprefix; .text; .type f, @function
        f: call __fentry__; {body}
        good: mov dword ptr [rsi], 1; xor eax, eax; ret
        bad: mov eax, -22; jmp __x86_return_thunk
        .size f, . - f
        """
    (folder / "f.s").write_text(source)
    host.run("as", folder / "f.s", "-o", folder / "f.o")
    image = (folder / "f.o").read_bytes()
    code = decode_module(Module(image, parse_elf(image)))
    return ModuleGraph(code, SideEdges()), code.functions[0]


TOP = (1 << 32) - 1


@pytest.mark.parametrize(
    ("body", "accepted", "forbidden"),
    [
        ("cmp edi, 7; ja bad", ((0, 7),), 0),
        ("cmp edi, 7; jg bad", ((0, 7), (1 << 31, TOP)), 0),
        ("test edi, edi; js bad; cmp edi, 8; jge bad", ((0, 7),), 0),
        ("mov ebx, edi; xor edi, edi; lea eax, [rbx - 8]; cmp eax, 15; ja bad", ((8, 23),), 0),
        ("cmp edi, 2; je good; sub edi, 9; jne bad", ((2, 2), (9, 9)), 0),
        ("mov eax, edi; and eax, -6; jne bad", ((0, TOP),), TOP - 5),
        ("test dil, 0x40; mov ecx, 3; jne bad", ((0, TOP),), 0x40),
    ],
)
def test_the_values_that_a_function_refuses(tmp_path, body, accepted, forbidden):
    assert rejection(*assembled(tmp_path, body), 0, 32) == (accepted, forbidden, 22)


@pytest.mark.parametrize(
    "body",
    [
        "mov dword ptr [rdx], 0; cmp edi, 7; ja bad",
        "mov ebx, edi; call other; cmp ebx, 7; ja bad",
        "test rdx, rdx; je good; cmp edi, 7; ja bad",
        "mov edi, [rdx]; cmp edi, 7; ja bad",
        "cmp edi, 7; add ecx, edx; ja bad",
        "cmp dil, 7; ja bad",
        "movzx edi, dil; cmp edi, 7; ja bad",
        "mov dil, 0; cmp edi, 7; ja bad",
        "cmp edi, 7; jbe good; mov eax, 1; ret",
        "cmp edi, 7; jbe good; mov eax, -22; jmp other",
        "1: add edi, 1; cmp edx, ecx; jne 1b; cmp edi, 7; ja bad",
    ],
)
def test_a_doubt_gives_no_limit(tmp_path, body):
    assert rejection(*assembled(tmp_path, body), 0, 32) is None


def test_code_that_the_kernel_patches_gives_no_limit(tmp_path):
    graph, function = assembled(tmp_path, "nop; cmp edi, 7; ja bad")
    label = {Place(function.place.section, 5): Place(function.place.section, 6)}
    assert rejection(ModuleGraph(graph.code, SideEdges(label)), function, 0, 32) is None


@pytest.mark.parametrize(
    ("body", "constants", "masks", "unchecked"),
    [
        ("movsxd rax, edi; mov eax, [rdx + rax * 4]", set(), set(), True),
        ("mov eax, edi; shl rax, 4; add rax, [rdx]; mov ecx, [rax]", set(), set(), True),
        ("mov edi, edi; mov al, [rdi + table]", set(), set(), True),
        ("test edx, edx; je 1f; cmp edi, 3; ja bad; 1: mov eax, [rdx + rdi]", {3}, set(), True),
        ("cmp edi, [rcx]; jae bad; mov eax, [rdx + rdi * 4]", set(), set(), False),
        ("and edi, 15; mov eax, [rdx + rdi * 4]", set(), {15}, False),
        ("mov eax, [rdi + 8]", set(), set(), False),
        ("mov ebx, edi; call other; cmp edi, 1; cmp ebx, 2", {2}, set(), False),
        ("lea eax, [rdi - 8]; cmp eax, 15", {8, 23}, set(), False),
    ],
)
def test_what_an_argument_is_used_for(tmp_path, body, constants, masks, unchecked):
    uses = argument_uses(*assembled(tmp_path, body), 0, 32)
    assert (uses.constants, uses.masks, uses.unchecked_index) == (constants, masks, unchecked)
