"""The machine's own Chromium, driven by Playwright. It can reach nothing but loopback."""

import os
import shutil
from contextlib import contextmanager

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--autoplay-policy=no-user-gesture-required",
]

PICTURES_ARE_IN = """() => {
    const tiles = [...document.querySelectorAll('.layer .tile')];
    const inSight = tiles.filter((tile) => tile.getBoundingClientRect().top < innerHeight);
    const isLoading = (tile) => tile.querySelector('.thumb:not(.loaded, .damaged, .absent)');
    const isDone = (tile) => !tile.matches('.waiting') && !isLoading(tile);
    return tiles.length > 0 && inSight.every(isDone) && !document.querySelector('.samples[aria-busy]');
}"""


def find_chromium():
    return shutil.which("chromium") or shutil.which("google-chrome")


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # Chromium refuses to start its sandbox as root.
        browser = playwright.chromium.launch(
            executable_path=find_chromium(), args=_FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        try:
            yield browser
        finally:
            browser.close()


def wait_for(page, condition, seconds=30):
    """Playwright's own waiting evaluates text in the page, which the page's security policy forbids."""
    for _ in range(seconds * 100):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(10)
    raise TimeoutError(condition)
