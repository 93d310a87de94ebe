import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from trainvitals.cli.main import main

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        required = os.environ.get("TRAINVITALS_REQUIRE_TOOLS") == "1"
        (pytest.fail if required else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def open_file(browser):
    """Opens a page, which must raise no error and ask for no other file."""
    troubles = []

    def open_page(path, **options):
        page = browser.new_page(offline=True, **options)
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda asked: asked.url == path.as_uri() or troubles.append(asked.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert troubles == []


@pytest.fixture
def visit(open_file, tmp_path):
    def write_and_open(root, command="report", **options):
        assert main([command, str(root), "--html", str(tmp_path / "page.html")]) == 0
        return open_file(tmp_path / "page.html", **options)

    return write_and_open
