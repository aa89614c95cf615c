import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from fedthorn.reporting.report import write_report


@pytest.fixture(scope="module")
def browser():
    path = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if not path and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser):
    """Opens a folder's report, and fails on any request or error."""
    page, faults = browser.new_page(offline=True), []
    page.on(
        "request",
        lambda r: r.is_navigation_request() or r.url.startswith("data:") or faults.append(r.url),
    )
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))

    def open_report(folder):
        page.goto(write_report(folder).as_uri())
        return page

    yield open_report
    assert page.evaluate("window.hacked") is None
    assert faults == []
    page.close()
