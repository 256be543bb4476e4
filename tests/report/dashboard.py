"""Serve the dashboard, and use it as a person or a program would."""

import json
import threading
import urllib.request
from contextlib import contextmanager

from autotune.study.dashboard import open_dashboard
from tests.support.browser import PATIENCE_MS


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def dashboard(folder, storage=None):
    server, url = open_dashboard(folder, 0, storage)
    with serving(server):
        yield url


def api(url, method, action="", body=None):
    """On the study whose page is at `url`."""
    address, data = url.replace("/dashboard/", "/api/") + action, body and json.dumps(body).encode()
    request = urllib.request.Request(address, data, {"Content-Type": "application/json"}, method=method)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.loads(response.read() or "null")


def open_page(browser, url):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_default_timeout(PATIENCE_MS)
    page.goto(url)
    return page


def rename(page, name):
    page.get_by_label("rename study").click()
    page.get_by_role("dialog").get_by_role("textbox").fill(name)
    page.get_by_role("button", name="Rename", exact=True).click()


def delete(page):
    page.get_by_label("delete study").click()
    page.get_by_role("button", name="Yes").click()


def open_trial(browser, url, number=0):
    page = open_page(browser, f"{url}/trials?numbers={number}")
    page.get_by_text("Ending:").first.wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280
    return page
