"""Headless Chromium, kept from making requests of its own."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

PATIENCE_MS = 180_000
QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


def open_report(browser, path, **options):
    """The page once its plots are drawn, the addresses that it asked for, and its errors."""
    page = browser.new_page(**{"viewport": {"width": 1280, "height": 800}} | options)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.set_default_timeout(PATIENCE_MS)
    page.goto(path.resolve().as_uri())
    assert page.locator("body[data-drawn]").count(), errors
    return page, requests, errors
