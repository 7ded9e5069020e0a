"""The manual's links resolve, its prose is wrapped, and its guides name no invariant by number."""

import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
DOCS = REPOSITORY / "docs"
PAGES = sorted((*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md")))
GUIDES = [REPOSITORY / "README.md", *sorted((DOCS / "guides").iterdir())]
WIDTH = 100
CODE_BLOCK = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)")
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
# Matched in any case, since a link's anchor is in lower case.
INVARIANT = re.compile(r"\bI\d+\b", re.IGNORECASE)


def name_of(page):
    return str(page.relative_to(REPOSITORY))


def without_code(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors_in(page):
    """The anchors that GitHub makes from the page's headings."""
    titles = HEADING.findall(without_code(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(page, path, anchor):
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    links = RELATIVE_LINK.findall(without_code(page))
    assert [link for link in links if not resolves(page, *link)] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_prose_is_wrapped(page):
    prose = (line for line in without_code(page).splitlines() if not line.startswith("|"))
    assert [line for line in prose if len(line) > WIDTH] == []


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide_names_no_invariant_by_number(page):
    assert INVARIANT.findall(page.read_text()) == []


def test_the_index_lists_every_page_and_names_are_unique():
    index = DOCS / "README.md"
    listed = {DOCS / path for path, _ in RELATIVE_LINK.findall(index.read_text())}
    pages = set(DOCS.rglob("*.md")) - {index}
    assert pages - listed == set()
    assert len({page.name for page in pages}) == len(pages)
