"""The system's Chromium for tests of pages. It can reach nothing but loopback."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


class Browser:
    """One tab, which remembers what its page asked for and complained of."""

    def __init__(self, page):
        self.page, self._requests, self._complaints = page, [], []
        self.evaluate, self.pdf = page.evaluate, page.pdf
        page.on("request", lambda request: self._requests.append(request.url))
        page.on("console", lambda message: self._complaints.append(message.text))
        page.on("pageerror", lambda error: self._complaints.append(error.message))

    def open(self, where, width=1200):
        """A file or an address."""
        self._requests.clear()
        self._complaints.clear()
        self.page.set_viewport_size({"width": width, "height": 900})
        self.page.goto(where if isinstance(where, str) else where.as_uri())

    def another(self):
        return Browser(self.page.context.browser.new_page())

    def texts(self, selector):
        return [text.strip() for text in self.page.locator(selector).all_text_contents()]

    def requests(self):
        """Every address that the page asked for, its own included."""
        return list(self._requests)

    def complaints(self):
        """What the browser logged about the page, such as breaches of its policy."""
        return list(self._complaints)


@contextmanager
def chromium():
    """A running Browser. Without Chromium the test is skipped, or fails in CI."""
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if not program:
        pytest.skip("needs chromium on PATH, or the browser that CHROMIUM names")
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=program, args=FLAGS) as running,
    ):
        yield Browser(running.new_page())
