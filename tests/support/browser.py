"""A pytest plugin with the system's Chromium. A test that uses it is ``interop``."""

import shutil

import pytest


@pytest.fixture(scope="module")
def chromium():
    """Not for the whole session: while Playwright runs, ``asyncio.run`` can't."""
    if (path := shutil.which("chromium")) is None:
        pytest.skip("Needs the program 'chromium'.")

    from playwright.sync_api import sync_playwright

    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=[only_loopback, "--no-proxy-server"]
        )
        yield browser
        browser.close()


@pytest.fixture
def open_page(chromium):
    """Opens a page in a new profile. It takes the options of ``new_context``."""
    contexts = []

    def open(**options):
        contexts.append(chromium.new_context(**options))
        return contexts[-1].new_page()

    yield open

    for context in contexts:
        context.close()
