"""Several policy files for one bundle, and options that are given twice."""

import pickle
import re

import pytest

from kofferdam.sgt.policy.merge import merge_policies
from kofferdam.sgt.policy.parse import parse_policy
from kofferdam.support.errors import InputError
from tests.harness.bundles import contents
from tests.harness.cli import assert_refused, document, kofferdam
from tests.harness.repository import REPOSITORY, doc_page

BASE = """\
format = 1

[compartment.Files]
modules = ["fat"]
on_violation = "quarantine"
deny_calls = ["setattr_prepare"]

# Advisory 7.
[[block]]
function = "nf_tables_newset"
returns = "-EPERM"
"""
MORE = """\
FORMAT = 1
doubtful_writes = "refuse"
[[check]]
function = "fat_fallocate"
argument = "mode"
allow = [0]
otherwise = "-EINVAL"
[compartment.files]
on_violation = "Quarantine"
deny_calls = [
    "setattr_prepare",
    "blkdev_issue_discard",
]
"""


def merged(*texts):
    return merge_policies(
        {f"{n}.toml": text.encode() for n, text in zip("abc", texts, strict=False)}
    )


def without_places(policy):
    return re.sub(r"line=(Line\(.*?\)|\d+)|origin='.*?'", "", repr(vars(policy) | {"text": ""}))


@pytest.fixture
def retrofit(oldest, tmp_path):
    def run(*texts, output="bundle"):
        options = []
        for name, text in zip("ab", texts, strict=False):
            (tmp_path / f"{name}.toml").write_text(text)
            options += ["--policy", f"{name}.toml"]
        return kofferdam(
            "retrofit", "--kernel", oldest.vmlinuz, *options, "-o", output, cwd=tmp_path
        )

    return run


def test_each_file_adds_to_the_others():
    policy = merged(BASE, MORE)
    (group,), (check,), (block,) = policy.groups, policy.checks, policy.blocks
    assert (group.name, policy.refuses_doubtful) == ("Files", True)
    assert [(text, str(line)) for text, line in group.deny_calls] == [
        ("setattr_prepare", "6 (a.toml)"),
        ("blkdev_issue_discard", "12 (b.toml)"),
    ]
    assert (block.origin, check.origin) == ("a.toml:9", "b.toml:3")
    assert block.line < check.line
    assert "# Advisory 7.\n[[block]]" in policy.text
    assert parse_policy(policy.text.encode()) == policy
    assert str(pickle.loads(pickle.dumps(policy)).blocks[0].line) == "9 (a.toml)"


@pytest.mark.parametrize(
    "name", sorted(p.name for p in REPOSITORY.glob("fixtures/policies/*.toml"))
)
def test_a_policy_merged_with_itself_means_the_same(name):
    text = (REPOSITORY / "fixtures/policies" / name).read_text()
    assert without_places(merged(text, text)) == without_places(parse_policy(text.encode()))


def test_every_example_of_the_reference_survives_a_merge():
    page = doc_page("policy.md").read_text()
    first, *examples = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    examples += [
        '[seal.symbols]\n"a.b" = ["f"]\nc = []\n[seal]\nexclude = []\npage_tables = true\n',
        '[program.p]\nexecutable = "/A b"\nreached.read = ["f"]\n[views]\n',
    ]
    whole = merge_policies({str(n): (first + text).encode() for n, text in enumerate(examples)})
    assert without_places(whole) == without_places(
        parse_policy((first + "".join(examples)).encode())
    )


def test_a_files_name_stays_text():
    name = 'x"\n[outside]\ntrusted = ["agent"]\n\x1b'
    policy = merge_policies({name: BASE.encode(), "b": b"format = 1"})
    assert parse_policy(policy.text.encode()).trusted == ()
    assert policy.blocks[0].origin == f"{name}:9"
    assert str(policy.blocks[0].line).isprintable()


@pytest.mark.parametrize(
    ("header", "one", "other", "cause"),
    [
        ("", "doubtful_writes = 'refuse'", "doubtful_writes = 'report'", "report.* here"),
        ("[compartment.a]", "on_violation = 'log'", "on_violation = 'kill'", "on_violation is"),
        ("[compartment.a]", "can_call = ['core']", "can_call = ['core', 'b']", "lists differ"),
        ("[compartment.a]", "can_call = ['core']", "can_call = []", "lists differ"),
        ("[compartment.a]", "can_call = ['f']", "deny_calls = ['f']\nmodules = ['x']", "both"),
        ("[compartment.a]", "level = 'strict'", "heap = 'general'\nmodules = ['x']", "strict"),
        ("[compartment.a]", "modules = ['x']", "modules = 'x'", "modules is"),
        ("[seal]", "credentials = true", "credentials = false", "false here"),
        ("[seal]", "credentials = true", "credentials = 1", "1 here"),
        ("[seal]", "symbols.v = ['f']", "symbols.v = ['g']", "lists differ"),
        ("[seal]", "include = ['kptr_restrict']", "exclude = ['kptr*']", "excluded here"),
        ("[program.p]", "executable = '/a'", "executable = '/A'", "executable is"),
    ],
)
def test_a_conflict_names_both_files_and_lines(header, one, other, cause):
    with pytest.raises(InputError, match=rf"^line 5 \(b.toml\): .*{cause}") as caught:
        merged(f"format = 1\n{header}\n{one}", f"format = 1\n\n\n{header}\n{other}")
    assert "line 3 (a.toml)" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("[outside]", "b.toml: line 1: the policy must start"),
        ("format = 1\n\n[outside", "b.toml: line 3: not valid TOML"),
        ("format = 1\n[[block]]\nfunction = 'f'\nretruns = 0", "line 4 (b.toml): unknown key"),
        ("format = 1\n[compartment.new]\nlevel = 'strict'", "line 2 (b.toml): compartment new"),
    ],
)
def test_an_error_in_one_file_names_it(text, start):
    with pytest.raises(InputError, match=f"^{re.escape(start)}"):
        merged(BASE, text)


def test_the_bundle_has_both_and_its_policy_gives_the_same_bundle(retrofit, tmp_path):
    result = retrofit(BASE, MORE.replace('"blkdev_issue_discard"', '"zz*"'))
    assert result.returncode == 0, result.stderr
    assert "line 12 (b.toml) of the policy: zz* matches nothing" in result.stderr
    assert "line 9 (a.toml): blocked" in result.stdout
    first = contents(tmp_path / "bundle")
    rules = document(first["manifest.json"], "manifest")["policy"]["summary"]["rules"]
    lines = first["policy.toml"].decode().splitlines()
    assert [(r["function"], r["origin"], lines[r["line"] - 1]) for r in rules] == [
        ("nf_tables_newset", "a.toml:9", "[[block]]"),
        ("fat_fallocate", "b.toml:3", "[[check]]"),
    ]
    again = retrofit(first["policy.toml"].decode(), output="again")
    assert f"line {rules[0]['line']}: blocked" in again.stdout
    assert contents(tmp_path / "again") == first


@pytest.mark.parametrize(
    ("first", "text", "words"),
    [
        (BASE, "[compartment.other]\nmodules = ['fa?']", ("line 3 (b.toml)", "line 4 (a.toml)")),
        (BASE, "[outside]\ntrusted = ['fat']", ("line 3 (b.toml)", "line 4 (a.toml)")),
        (
            BASE,
            "[[block]]\nfunction = 'nf_tables:nf_tables_newset'\nreturns = 0",
            ("line 2 (b.toml)", "line 9 (a.toml)", "different values"),
        ),
        (
            MORE.partition("[compartment")[0],
            "[[check]]\nfunction = 'fat_fallocate'\nargument = 2\nallow = [1]\notherwise = 0",
            ("line 2 (b.toml)", "line 3 (a.toml)", "no value of mode passes both"),
        ),
        (BASE, "[[block]]\nfunction = 'fat_falocate'", ("kofferdam: line 3 (b.toml)", "did you")),
    ],
)
def test_what_only_the_kernel_shows_is_traced_to_its_files(retrofit, tmp_path, first, text, words):
    assert_refused(retrofit(first, f"format = 1\n{text}\n"), 2, *words)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    "line",
    [
        "retrofit --kernel a --kernel=b -o c",
        "retrofit -o a --output b",
        "vm bundle --timeout 1 --timeout 2 -- true",
        "sign bundle --key a --cert b --key c",
        "validate bundle --min-coverage 90 --min-coverage 0",
    ],
)
def test_no_option_drops_a_value(line, tmp_path):
    assert_refused(kofferdam(*line.split(), cwd=tmp_path), 2, "is given twice")


@pytest.mark.parametrize("line", ["vm bundle --copy", "retrofit --isolate fat -o", "scan"])
def test_an_empty_path_is_not_the_working_folder(line, tmp_path):
    assert_refused(kofferdam(*line.split(), "", cwd=tmp_path), 2, "it is empty")
