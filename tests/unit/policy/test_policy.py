"""The policy reader."""

import re
from dataclasses import replace

import pytest

from kofferdam.sgt.keys import Level
from kofferdam.sgt.policy.parse import parse_policy
from kofferdam.sgt.rules import Response
from kofferdam.support.errors import InputError
from tests.harness.repository import REPOSITORY, doc_page

WHOLE = """\
format = 1

[compartment.Net]
modules = ["nf_tables", "nft_*"]  # "not a name", [nor a table]
level = "guarded"
on_violation = "quarantine"
can_call = [
    "core",
    "kmalloc*",
]
deny_calls = ["__request_module"]

[[check]]
function = ["f", "m:g"]
argument = "rsi"
offset = 4
type = "be32"
allow = [[0, 4], 7]
copy = 8
otherwise = "-ERANGE"

[[block]]
function = "h"
returns = false

[[check]]
function = "f"
argument = "return"
mask = 0xff
otherwise = "NULL"

[outside]
on_sensitive = "refuse"
trusted = ["agent"]
"""
NAMES = ("Net", "nf_tables", "nft_*", "kmalloc*", "__request_module", "f", "m:g", "h", "agent")
GROUP = "format = 1\n[compartment.a]\nmodules = ['x']\n"
GOOD = "[[check]]\nfunction = 'f'\nargument = 1\nallow = [1]\n"
# A second check, whose header is line 6 and whose next line is 8.
SECOND = f"format = 1\n{GOOD}[[check]]\nfunction = 'f'\n"


def meaning(data):
    return replace(parse_policy(data), text="")


def test_every_key_is_read_with_its_line():
    policy = parse_policy(WHOLE.encode())
    (group,), (first, second), (block,) = policy.groups, policy.checks, policy.blocks
    assert (group.name, group.on_violation) == ("Net", Response.QUARANTINE)
    assert group.modules == (("nf_tables", 4), ("nft_*", 4))
    assert group.can_call == (("core", 8), ("kmalloc*", 9))
    assert group.deny_calls == (("__request_module", 11),)
    assert (first.line, block.line, second.line) == (13, 22, 26)
    assert first.functions == (("f", 14), ("m:g", 14))
    assert (first.argument, first.offset, first.type) == (("rsi", 15), (4, 16), ("be32", 17))
    assert (first.allow, first.copy) == (((0, 4, 18), (7, 7, 18)), (8, 19))
    assert [rule.outcome.value for rule in (first, block, second)] == [-34, 0, 0]
    assert second.mask == (255, 29)
    assert (policy.trusted, policy.refuses_sensitive) == ((("agent", 34),), True)


def test_the_defaults():
    policy = parse_policy((REPOSITORY / "fixtures/grouping.toml").read_bytes())
    assert [group.name for group in policy.groups] == ["storage", "netfilter"]
    assert {group[2:] for group in policy.groups} == {
        (Response.KILL, None, (), (), True, Level.GUARDED, (), (), (), (), (), (), None, "auto")
    }
    assert (policy.trusted, policy.refuses_sensitive) == ((), False)


def test_who_may_write_a_compartment_and_which_heap_it_has():
    (group,) = parse_policy(f"{GROUP}Writable_By = ['b']\nheap = 'General'".encode()).groups
    assert (group.writable_by, group.private_heap) == ((("b", 4),), False)


def test_an_empty_can_call_is_not_the_default():
    assert parse_policy(f"{GROUP}can_call = []".encode()).groups[0].can_call == ()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_saved_on_windows(encoding):
    assert parse_policy(WHOLE.replace("\n", "\r\n").encode(encoding)) == parse_policy(
        WHOLE.encode()
    )


@pytest.mark.parametrize("change", [str.upper, str.lower, str.title])
def test_its_own_words_in_any_case(change):
    text = re.sub(r"[\w*:]+", lambda word: word[0] if word[0] in NAMES else change(word[0]), WHOLE)
    assert text != WHOLE
    assert meaning(text.encode()) == meaning(WHOLE.encode())


def test_tables_in_mixed_case_add_up():
    text = f"{GROUP}{GOOD}[Compartment.b]\n\"Modules\" = ['y']\n{GOOD.upper()}{GOOD}"
    policy = parse_policy(text.encode())
    assert [group.name for group in policy.groups] == ["a", "b"]
    assert [check.line for check in policy.checks] == [4, 10, 14]


def test_the_reference_shows_policies_that_read():
    examples = re.findall(r"```toml\n(.*?)```", doc_page("policy.md").read_text(), re.DOTALL)
    policy = parse_policy("".join(examples).encode())
    assert all((policy.groups, policy.checks, policy.blocks, policy.trusted))


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("[compartment.a]\nmodules = ['x']", 1, "format = 1"),
        (f"{GROUP}heap = 'privat'", 4, "private"),
        ("\nformat = 2\nnew_key = 1", 2, "format is 2"),
        ("format = true", 1, "whole numbers"),
        ("format = 1\n[compartmnt.a]", 2, "unknown key compartmnt; did you mean compartment"),
        ("format = 1\n[compartment.a]\n\nmodule = ['x']", 4, "did you mean modules"),
        ("format = 1\n[compartment.a]\nmodules = 'x'", 3, "needs modules"),
        ("format = 1\n[compartment.a]\nmodules = []", 3, "needs modules"),
        ("format = 1\n[compartment.a]\nmodules = ['x, y']", 3, "not one name"),
        ("format = 1\n[compartment]\nmodules = ['x']", 3, r"\[compartment.NAME\]"),
        ("format = 1\n[compartment.Core]\nmodules = ['x']", 2, "'Core' cannot name"),
        ("format = 1\n[[compartment]]", 2, "compartment must be a table"),
        ("format = 1\n[check]\nfunction = 'f'", 2, "two brackets"),
        ("format = 1\n[outside]\non_sensitive = 'refused'", 3, "did you mean refuse"),
        (GROUP + "on_violation = 'quarantaine'", 4, "did you mean quarantine"),
        (GROUP + "can_call = [\n'f', # 3\n\n3,\n]", 7, "takes a name"),
        (GROUP + "can_call = ['f']\ndeny_calls = ['g',\n'f']", 6, "both can_call and deny_calls"),
        # A rule that is not enforced must not be taken in silence.
        (GROUP + "level = 'Strikt'", 4, "did you mean strict?"),
        (GROUP + "[seal]\npage_tables = 'true'", 5, "true or false"),
        (GROUP + "[seal]\npagetables = true", 5, "did you mean page_tables"),
        (GROUP + "[[seal]]", 4, "seal must be a table"),
        (GROUP + "[seal]\nsymbols = ['a']", 5, "symbols must be a table"),
        (GROUP + "[seal.symbols]\na = 'f'", 5, "must be a list"),
        (GROUP + "[seal.symbols]\na.1 = ['f']", 5, "quote a name that has a dot"),
        (GROUP + "MODULES = [\n'y',\n]", 4, "given twice"),
        (GROUP + "'Modules' = ['y']", 4, "Modules is given twice"),
        (GROUP + "[compartment.A]\nmodules = ['y']", 4, "given twice"),
        (GROUP + "objects = ['v']", 4, "objects needs functions"),
        (GROUP + "functions = ['f']\nlevel = 'Strict'", 5, "cannot have strict"),
        (GROUP + "functions = ['f']\nenforcement = 'Software'", 5, "cannot have software"),
        (GROUP + "level = 'strict'\nenforcement = 'software'", 5, "strict compartment needs keys"),
        (GROUP + "enforcement = 'pks'", 4, "keys"),
        (GROUP + "functions = ['f']\ndeny_calls = ['g']", 5, "cannot have deny_calls"),
        (GROUP + "[program.p]\nmodules = []", 4, "needs an executable, a cgroup or a user"),
        (GROUP + "[program]\nuser = 1", 5, r"\[program.NAME\]"),
        (GROUP + "[program.p]\nexecutable = 'nginx'", 5, 'starts with "/"'),
        (GROUP + "[program.p]\ncgroup = '/sys/fs/cgroup/a'", 5, "without /sys/fs/cgroup"),
        (GROUP + "[program.p]\nuser = 'root'", 5, "whole numbers"),
        (GROUP + "[program.p]\nuser = 1\non_violation = 'quarantine'", 6, "kill, log, panic"),
        (GROUP + "[program.p]\nuser = 1\nreached = ['f']", 6, "must be a table"),
        (GROUP + "[views]\nunchecked = ['f']", 4, "needs a"),
        (SECOND + "allow = [1]", 6, "needs argument"),
        (SECOND + "argument = 1", 6, "needs allow"),
        (SECOND + "argument = 0\nmask = 1", 8, "from 1 to"),
        (SECOND + "argument = 'a->b'\nmask = 1", 8, "with field"),
        (SECOND + "argument = 1\nalow = [1]", 9, "did you mean allow"),
        (SECOND + "argument = 1\nallow = []", 9, r"use a \[\[block"),
        (SECOND + "argument = 1\nallow = [\n[1, 2],\n[4, 3],\n]", 11, "is empty"),
        (SECOND + "argument = 1\nallow = [[1, 2, 3]]", 9, "a range is"),
        (SECOND + "argument = 1\nallow = [1.5]", 9, "whole numbers"),
        (SECOND + "argument = 1\nmask = 0x10000000000000000", 9, "64 bits"),
        (SECOND + "argument = 1\nmask = 1\ntype = 'be23'", 10, "did you mean be"),
        (SECOND + "argument = 1\nmask = 1\nfield = 'a'\noffset = 0", 11, "keep one"),
        (SECOND + "argument = 1\nmask = 1\nfield = 'a..b'", 10, "not a field"),
        (SECOND + "argument = 1\nmask = 1\ncopy = 8", 10, "add field or offset"),
        (SECOND + "argument = 1\nmask = 1\noffset = 0\ncopy = 65", 11, "from 1 to 64"),
        (SECOND + "argument = 'return'\nmask = 1\noffset = 0\ncopy = 8", 11, "cannot be copied"),
        (SECOND + "argument = 1\nmask = 1\notherwise = 'ERANGE'", 10, "did you mean -ERANGE"),
        (
            "format = 1\nblock = [\n{function = 'f'},\n{function = 'g', return = 1},\n]",
            4,
            "returns",
        ),
        ("format = 1\ncompartment.a.modules = ['''\nx''']\ncompartment.b.level = 1", 4, "b needs"),
        (GROUP + "level = guarded\n", 4, "text in quotes"),
        (GROUP + 'level = "guarded\n\n', 4, "quote is not closed"),
        (GROUP + "level = 'guarded\n\n[outside]\n", 4, "quote is not closed"),
        (GROUP + "level = \u201cguarded\u201d", 4, "not a plain quote"),
        (GROUP + "can_call = ['f'\n\nlevel = 'guarded'", 4, "closing bracket after 'f'"),
        (GROUP + "can_call = [\n'f'\n'g']", 5, "no comma"),
        (GROUP + "can_call = ['f',\n\n\n", 4, "bracket is not closed"),
        (GROUP + "```", 4, "cannot start with `"),
        (GROUP + 'level = "\\u001b[2J"', 4, r"\\x1b"),
    ],
)
def test_a_wrong_policy_gets_its_line_and_cause(text, line, cause):
    with pytest.raises(InputError, match=f"^line {line}: .*{cause}"):
        parse_policy(text.encode())


def test_another_encoding_is_named():
    with pytest.raises(InputError, match="line 2: not UTF-8"):
        parse_policy(b"\xef\xbb\xbfformat = 1\n# \xe9")


def test_no_slip_of_one_character_escapes_as_another_error():
    causes = []
    for at in range(len(WHOLE)):
        for typed in ("", "[", '"', "\n", "."):
            try:
                parse_policy((WHOLE[:at] + typed + WHOLE[at + 1 :]).encode())
            except InputError as error:
                causes.append(str(error))
    assert causes
    assert all(re.fullmatch(r"line \d+: .+", cause) for cause in causes)
