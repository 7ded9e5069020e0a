"""Open a report in Chromium."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from kofferdam.support import host


@contextmanager
def opened(path):
    """The page must fetch nothing, open no dialog, and make the browser complain of nothing."""
    trouble = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=host.require("chromium"))
        page = browser.new_page(viewport={"width": 1040, "height": 900})
        page.on("request", lambda sent: sent.url == path.as_uri() or trouble.append(sent.url))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.goto(path.as_uri())
        yield page
    assert trouble == []


def rows(page, section):
    """The text of each cell, in the rows that show."""
    script = """rows => rows.filter(row => row.checkVisibility() && row.querySelector("td"))
        .map(row => [...row.cells].map(cell => cell.innerText.trim()))"""
    return page.locator(f"#{section} tr").evaluate_all(script)
