"""The policy reader."""

import pytest
from support import REPOSITORY

from kofferdam.errors import InputError
from kofferdam.sgt.policy import parse_policy

EXAMPLE = (REPOSITORY / "fixtures/grouping.toml").read_bytes()


def test_the_example():
    groups = {g.name: [m.text for m in g.modules] for g in parse_policy(EXAMPLE).groups}
    assert groups == {"storage": ["fat", "vfat", "loop"], "netfilter": ["nf_tables", "nfnetlink"]}


def test_as_saved_on_windows():
    assert parse_policy(b"\xef\xbb\xbf" + EXAMPLE.replace(b"\n", b"\r\n")) == parse_policy(EXAMPLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[compartment.a]\nmodules = ['x']", "line 1: .* format = 1"),
        (b"\nformat = 2", "line 2: format is 2"),
        (b"format = true", "line 1: format is True"),
        (b"format = 1\n[compartmnt.a]", "line 2: unknown key compartmnt; did you mean compartment"),
        (b"format = 1\n[compartment.a]\n\nmodule = ['x']", "line 4: .* did you mean modules"),
        (b"format = 1\n[compartment.a]\nmodules = 'x'", "line 3: .* needs modules"),
        (b"format = 1\n[compartment.a]\nmodules = []", "line 3: .* needs modules"),
        (b"format = 1\n[compartment.core]\nmodules = ['x']", "line 2: 'core' cannot name"),
        (b"format = 1\n[[compartment]]", "line 2: compartment must be a table"),
        (b"format = 1\n[compartment.a]\nmodules = [x]", "not valid TOML.*line 3"),
        (b"format = 1\n# \xe9", "line 2: not UTF-8"),
        # A rule that is not enforced must not be taken in silence.
        (
            b"format = 1\n[compartment.a]\nmodules = ['x']\ndeny_calls = ['f']",
            "line 4: unknown key",
        ),
    ],
)
def test_a_wrong_policy_gets_its_line_and_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_policy(text)
