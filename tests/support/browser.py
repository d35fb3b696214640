"""Headless Chromium, for the pages."""

import shutil
from contextlib import contextmanager

from outside import skip_without
from playwright.sync_api import sync_playwright


@contextmanager
def opened(path, width=1280):
    """Fails if the page raises an error or asks for anything beyond its own file."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        skip_without("Chromium")
    complaints = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(offline=True, viewport={"width": width, "height": 900})
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("request", lambda request: request.url != path.as_uri() and complaints.append(request.url))
        page.goto(path.as_uri())
        yield page
        browser.close()
    assert not complaints, complaints
