import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from rlserve.serving.worker import Summariser

OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A script's error, or anything that the page's own policy blocks, fails the test."""
    problems = []

    def logged(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            problems.append(message.text)

    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", logged)
        yield page
    assert problems == []


@pytest.fixture
def unpaced(monkeypatch):
    """Every share gets its previews."""
    monkeypatch.setattr(Summariser, "_previews_due", lambda self: True)
