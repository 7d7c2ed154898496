"""`wdsgen browse` on a million samples, with the page in Chromium.

Each sample has a class, a score and a caption of 12 tags. The first 200, which the first grid shows, are
1536×1024 photographs, and the others are tiny JPEGs. Every round starts a new server, which does each job
once, so no answer comes from a cache. The first grid lasts from the printed address until every picture in
sight is drawn. The other times are those of the page's own requests. The page is measured after a
collection. Its heap is that of its scripts, since the browser's own grows with Playwright's log of requests.
"""

import io
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import urllib3
from PIL import Image

import wdsgen
from benchmarks import pictures
from benchmarks.processes import Usage
from benchmarks.rows import Row, require
from benchmarks.run import Run
from benchmarks.timing import Median, ratio, seconds_of
from tests.browser.chromium import PICTURES_ARE_IN, chromium, wait_for

_PHOTOGRAPHS, _TAGS, _LEAPS = 200, 12, 15
_VIEWS = {
    "a filter by condition": {"where": "aesthetic > 6 and width < 30"},
    "a filter by histogram": {"filters": {"class": ["7"], "score:aesthetic": ["4..6"]}},
    "a sort by score": {"sort": "aesthetic", "descending": True},
    "a sort by key": {"sort": "key"},
    "a word search": {"search": "Tag17 -tag3"},
    "a sort by caption": {"sort": "caption"},
    "a condition on captions": {"where": '"tag170" in caption'},
}
_TARGETS = {"the first grid": 2, "a word search": 2, "a saved edit": 0.5} | dict.fromkeys(
    list(_VIEWS)[:4], 0.5
)


def measure(run: Run) -> Iterator[Row]:
    total = run.size(1_000_000, 3000)
    original = run.kept(f"browse-{total}", lambda folder: _write(run, folder, total))
    with run.temporary() as folder, chromium() as browser:
        root = shutil.copytree(original, folder / "set", copy_function=_linked)
        rounds = [_round(browser, root, total, number) for number in range(run.effort.rounds)]
    found = {name: Median.of(one[name] for one in rounds) for name in rounds[0]}
    title = f"`browse` on {total:,} samples"
    yield Row(f"{title}, the server's peak memory", {}, "", found.pop("server"), " MB", most=500)
    for what, unit in (("heap", "MB"), ("nodes", "nodes")):
        early, late = found.pop(f"early {what}"), found.pop(f"late {what}")
        sizes = {f"after {_LEAPS} leaps": early, f"after {4 * _LEAPS}": late}
        yield Row(f"{title}, the page's {what} when scrolling far", sizes, unit, ratio(late, early), most=1.2)
    for name, seconds in found.items():
        yield Row(f"{title}, {name}", {}, "", seconds, " s", most=_TARGETS.get(name))


def _linked(source: str, target: str) -> None:
    if source.endswith(".tar"):
        Path(target).hardlink_to(source)
    else:
        shutil.copy2(source, target)


def _write(run: Run, folder: Path, total: int) -> None:
    random, photographs = (
        np.random.default_rng(0),
        pictures.encoded((1536, 1024), run.size(24, 2), run.photos),
    )
    tiny = []
    for number in range(16):
        Image.fromarray(random.integers(0, 256, (16, 16 + 2 * number, 3), np.uint8)).save(
            data := io.BytesIO(), "JPEG"
        )
        tiny.append(data.getvalue())
    tags, scores = random.zipf(1.3, (total, _TAGS)) % 5000, random.normal(5, 1, total).round(3)
    with wdsgen.Writer(folder) as writer:
        for number, key in enumerate(random.permutation(total).tolist()):
            files = photographs if number < _PHOTOGRAPHS else tiny
            caption = ", ".join(f"a tag{tag}" for tag in tags[number].tolist())
            fields = {"jpg": files[number % len(files)], "caption.txt": caption, "cls": number % 1000}
            writer.write(
                {"__key__": f"image-{key:09}", **fields, "json": {"scores": {"aesthetic": scores[number]}}}
            )


def _round(browser: Any, root: Path, total: int, number: int) -> dict[str, float]:
    page, usage, found = browser.new_page(viewport={"width": 1440, "height": 900}), Usage(), {}
    command = [sys.executable, "-m", "wdsgen", "browse", str(root), "--no-open", "--port", "0", "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            found["starting the server"] = time.perf_counter() - start
            found["the first grid"] = seconds_of(lambda: (page.goto(url), wait_for(page, PICTURES_ARE_IN)))
            require(page.locator(".thumb.loaded").count() >= 15, "The grid lacks pictures.")
            wait_for(page, "() => document.querySelector('aside [aria-label=Tags]')")
            found |= _requests(url, total, number)
            found |= _scrolling(page)
            usage.observe(server.pid)
        finally:
            page.close()
            server.terminate()
    return found | {"server": usage.largest}


def _requests(url: str, total: int, number: int) -> dict[str, float]:
    seconds = {}

    def ask(name: str, work: str = "", **values: Any) -> Any:
        start = time.perf_counter()
        response = urllib3.request("POST", f"{url}api/{name}", json=values, timeout=120)
        if work:
            seconds[work] = time.perf_counter() - start
        require(response.status == 200, response.data.decode())
        return response.json()

    view = {"split": "train", "version": ask("about")["version"]}
    for work, own in _VIEWS.items():
        listed = ask("tiles", work, view=view | own, first=0, count=100)
        require(
            listed["tiles"] and (listed["total"] == total) == ("sort" in own),
            f"{work} lists the wrong samples.",
        )
    ask("histograms", "the histograms of numbers", view=view | {"where": "cls > 0"})
    ask("histograms", "the histogram of tags", view=view | {"where": "cls > 0"}, of_tags=True)
    for tile in listed["tiles"][:4]:  # several, since each leaves a version behind in the server
        place = {"split": "train", "key": tile["key"], "likely": tile["number"]}
        earlier = ask("sample", "opening a sample", **place)["captions"]
        typed = [f"{earlier[0]}, round {number}"]
        ask("save", "a saved edit", **place, earlier=earlier, typed=typed)
    require(ask("sample", **place)["captions"] == typed, "The caption was not saved.")
    selection = {"view": view | {"search": f"tag{100 + number},"}, "places": [[0, total]]}
    action = {"kind": "replace_words", "text": f"tag{100 + number}", "replacement": "a fixed tag"}
    plan = ask("preview", selection=selection, action=action)
    made = ask(
        "apply", "replacing a word in all that have it", selection=selection, action=action, base=plan["base"]
    )
    require(made["version"] > made["before"], "No word was replaced.")
    return seconds


def _scrolling(page: Any) -> dict[str, float]:
    session, random = page.context.new_cdp_session(page), np.random.default_rng(0)

    def after(leaps: int, when: str) -> dict[str, float]:
        for share in random.random(leaps).tolist():
            page.locator(".grid").evaluate(
                "(grid, share) => grid.scrollTop = share * grid.scrollHeight", share
            )
            page.wait_for_timeout(30)
            wait_for(page, PICTURES_ARE_IN)
        session.send("HeapProfiler.collectGarbage")
        heap, nodes = (
            session.send("Runtime.getHeapUsage")["usedSize"],
            session.send("Memory.getDOMCounters")["nodes"],
        )
        return {f"{when} heap": heap / 1e6, f"{when} nodes": nodes}

    return after(_LEAPS, "early") | after(3 * _LEAPS, "late")
