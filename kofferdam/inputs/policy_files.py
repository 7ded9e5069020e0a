"""Read the files that --policy names."""

from __future__ import annotations

from pathlib import Path

from kofferdam.inputs.files import read_file
from kofferdam.sgt.policy.merge import merge_policies
from kofferdam.sgt.policy.parse import Policy, parse_policy
from kofferdam.support.errors import reading


def load_policy(*paths: Path) -> Policy:
    """Read the policy. Several files are merged, and each line then remembers its own file."""
    contents = {}
    for path in paths:
        with reading(path):
            contents[str(path)] = read_file(path)
    if len(paths) > 1:
        return merge_policies(contents)
    for name, data in contents.items():
        with reading(name):
            return parse_policy(data)
    return Policy()
