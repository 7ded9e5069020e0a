"""Where the repository keeps what the tests read."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PROGRAMS, DATA = REPOSITORY / "tests/programs", REPOSITORY / "tests/data"


def doc_page(name):
    """The page with this file name, in whichever folder of docs/ it is."""
    found = list((REPOSITORY / "docs").rglob(name))
    assert len(found) == 1, f"docs/ has {len(found)} pages named {name}"
    return found[0]
