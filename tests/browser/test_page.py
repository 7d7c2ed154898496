"""The page in a real Chromium."""

import os
import re
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

import wdsgen
from tests.browser.chromium import PICTURES_ARE_IN, chromium, find_chromium, wait_for
from tests.browser.served import record, served
from tests.pictures import scene
from tests.sets import write
from tests.videos import numbered_video, sweep, with_sound

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
expect.set_options(timeout=30_000)

RECORDS = [record(i) for i in range(40)]


@pytest.fixture(scope="module")
def browser():
    if not find_chromium() and not os.environ.get("CI"):
        pytest.skip("chromium is not on the PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens tabs that share their storage. No script may fail, and no request may leave the server."""
    context, faults = browser.new_context(viewport={"width": 1280, "height": 800}), []

    def open_tab(url):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        own = f"http://{urlsplit(url).netloc}/"
        page.on(
            "request", lambda sent: sent.url.removeprefix("blob:").startswith(own) or faults.append(sent.url)
        )
        page.goto(url)
        return page

    yield open_tab
    context.close()
    assert not faults


def tiles(page):
    return page.locator(".layer .tile")


def count(page):
    return page.locator(".count")


def caption_box(page):
    return page.get_by_role("textbox", name="Caption", exact=True)


def button(page, name):
    return page.get_by_role("button", name=name)


def captions(root):
    return [one["caption"] for one in wdsgen.ls(root)]


def test_the_view_is_in_the_url_so_reload_and_back_work(photos, serve, visit):
    page = visit(serve(photos).url)
    wait_for(page, PICTURES_ARE_IN)
    assert page.evaluate("document.querySelector('#tile-0 img').naturalWidth") > 100
    page.keyboard.press("/")
    page.keyboard.type("cat\n")
    expect(count(page)).to_have_text("20 of 40 samples")
    button(page, "poodle: 6 samples").click()
    expect(count(page)).to_have_text("6 of 40 samples")
    page.get_by_label("Sort by").select_option("key")
    expected = sorted(one["key"] for one in RECORDS if "cat" in one["caption"] and one["cls"] == 1)
    for _ in range(2):
        expect(page.locator("#tile-0")).to_have_attribute("data-key", expected[0])
        expect(page.get_by_label("Search")).to_have_value("cat")
        page.reload()
    page.locator("#tile-1").click()
    expect(page.locator("#viewer")).to_contain_text(expected[1])
    page.go_back()
    expect(page.locator("#viewer")).to_be_hidden()
    page.go_back()
    page.go_back()
    expect(count(page)).to_have_text("20 of 40 samples")
    page.get_by_label("Condition").fill("width = 3")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Equality is written ==")
    page.get_by_label("Condition").fill("width > 9000")
    page.keyboard.press("Enter")
    button(page, "Clear search and filters").click()
    expect(count(page)).to_have_text("40 samples")


def test_captions_are_fixed_by_keyboard_in_a_list_that_stays_still(photos, serve, visit):
    page = visit(serve(photos).url + "?search=indoors")
    expect(tiles(page)).to_have_count(8)
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    for i in (5, 10):
        expect(caption_box(page)).to_have_value(RECORDS[i]["caption"])
        expect(caption_box(page)).to_be_focused()
        page.keyboard.press("Control+a")
        page.keyboard.type(f"fixed {i}\n")
    expect(caption_box(page)).to_have_value(RECORDS[15]["caption"])
    page.keyboard.press("Escape")
    expect(page.locator("#tile-2")).to_contain_text("fixed 10")
    expect(page.locator("#banner")).to_be_empty()
    assert captions(photos) == [
        f"fixed {i}" if i in (5, 10) else one["caption"] for i, one in enumerate(RECORDS)
    ]
    for left in (7, 8):
        page.keyboard.press("Control+z")
        expect(count(page)).to_have_text(f"{left} of 40 samples")
    assert captions(photos) == [one["caption"] for one in RECORDS]


def test_typed_text_outlives_a_reload_a_failed_save_and_a_restart(photos, visit):
    with served(photos, port=None) as client:
        page = visit(f"{client.url}?sample={RECORDS[2]['key']}")
        caption_box(page).fill("my text")
        page.reload()
        expect(caption_box(page)).to_have_value("my text")
    page.keyboard.type(", and more\n")
    expect(page.get_by_role("alert")).to_contain_text("Not saved")
    expect(caption_box(page)).to_have_value("my text, and more")
    page.close()
    with served(photos, port=None) as client:
        page = visit(client.url)
        button(page, "1 unsaved").click()
        button(page, "Open").click()
        button(page, "Save and next").click()
        expect(button(page, "unsaved")).to_have_count(0)
    assert captions(photos)[2] == "my text, and more"


def test_two_tabs_on_one_caption_meet_in_a_conflict_that_keeps_both_texts(photos, serve, visit):
    url = f"{serve(photos).url}?sample={RECORDS[2]['key']}"
    first, second = visit(url), visit(url)
    expect(caption_box(second)).to_be_visible()
    caption_box(first).fill("from the first")
    caption_box(second).fill("from the second")
    caption_box(second).press("Control+Enter")
    expect(second.locator("#toasts")).to_contain_text("Caption saved")
    caption_box(first).press("Enter")
    for _ in range(2):
        expect(first.get_by_role("alert")).to_contain_text(re.compile("Conflict.*from the second"))
        expect(caption_box(first)).to_have_value("from the first")
        first.reload()
    assert captions(photos)[2] == "from the second"
    button(first, "Save mine").click()
    expect(first.locator("#toasts")).to_contain_text("Caption saved")
    assert captions(photos)[2] == "from the first"
    expect(second.locator("#banner")).to_contain_text("has changed the set")


def test_text_for_a_sample_that_has_been_removed_can_still_be_read(photos, serve, visit):
    page = visit(f"{serve(photos).url}?sample={RECORDS[2]['key']}")
    caption_box(page).fill("too late")
    wdsgen.remove(photos, keys=[RECORDS[2]["key"]])
    caption_box(page).press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("may have been removed")
    page.reload()
    button(page, "1 unsaved").click()
    expect(page.get_by_role("dialog")).to_contain_text("too late")


def test_a_selection_is_previewed_changed_and_restored_from_the_history(photos, serve, visit):
    page = visit(serve(photos).url)
    page.locator("#tile-1 .check").click()
    page.locator("#tile-6").click(modifiers=["Shift"])
    page.locator("#tile-2").click()
    button(page, "Edit words").click()
    page.get_by_label("Words", exact=True).fill("dog")
    page.get_by_label("With").fill("wolf")
    expect(page.get_by_role("dialog")).to_contain_text(
        "This affects 3 samples. 2 selected samples stay the same."
    )
    expect(page.locator("dialog ins")).to_have_text(["wolf"] * 3)
    assert len(wdsgen.history(photos)) == 1
    button(page, "Change 3 samples").click()
    expect(page.locator("#tile-5")).to_contain_text("wolf")
    assert [i for i, caption in enumerate(captions(photos)) if "wolf" in caption] == [1, 3, 5]

    page.get_by_label("Search").fill("cat")
    expect(count(page)).to_have_text("20 of 40 samples")
    for key in ("ArrowDown", "Control+a", "Delete"):
        page.keyboard.press(key)
    button(page, "Remove 20 samples").click()
    expect(page.get_by_role("heading", name="No sample matches")).to_be_visible()
    assert len(captions(photos)) == 20
    page.get_by_role("link", name="History").click()
    expect(page.locator("tbody tr").first).to_contain_text("remove: 20 removed")
    button(page, "Restore version 1").click()
    expect(page.locator("tbody tr").first).to_contain_text("revert to version 1")
    assert captions(photos) == [one["caption"] for one in RECORDS]


def test_markup_in_a_set_stays_text(tmp_path, serve, visit):
    markup = "<img src=x onerror=alert(1)><script>alert(2)<x>"
    sample = {
        "png": scene(16, 16),
        "caption.txt": f"{markup}, a",
        "cls": 0,
        "json": {markup: markup, "scores": {markup: 1}},
    }
    root = write(tmp_path / markup, [sample, sample], classes=[markup])
    page = visit(serve(root).url)
    for selector in ("h1", "#tile-0", "aside"):
        expect(page.locator(selector)).to_contain_text(markup)
    page.locator("#tile-0").click()
    expect(caption_box(page)).to_have_value(f"{markup}, a")
    expect(page.locator(".details")).to_contain_text(f'"{markup}": "{markup}"')
    page.get_by_role("link", name="Duplicates").click()
    button(page, "Find duplicates").click()
    expect(page.locator(".copy").nth(1)).to_contain_text(re.compile(f"Exact copy.*{re.escape(markup)}"))
    assert page.locator("x, img[src=x], body script").count() == 0


def test_a_damaged_picture_is_one_marked_tile(photos, serve, visit):
    [shard] = (photos / "train").glob("*.tar")
    data = bytearray(shard.read_bytes())
    data[data.index(b"JFIF") + 300] ^= 1
    shard.write_bytes(data)
    page = visit(serve(photos).url)
    wait_for(page, PICTURES_ARE_IN)
    expect(page.locator(".damaged")).to_have_count(1)
    expect(page.locator("#tile-0")).to_contain_text("Cannot be read")
    assert page.locator(".thumb.loaded").count() > 10


def test_a_clip_plays_with_its_sound(tmp_path, serve, visit):
    video = with_sound(numbered_video(32), sweep(np.arange(96_000) / 48_000)[None], 48_000, "ac3", "mkv")
    page = visit(serve(write(tmp_path / "set", [{"__key__": "a", "mkv": video}], video=True)).url)
    expect(page.locator("#tile-0")).to_contain_text("2.0 s")
    page.locator("#tile-0").click()
    wait_for(page, "() => document.querySelector('video')?.readyState >= 2")
    page.evaluate("document.querySelector('video').play()")
    wait_for(
        page,
        "() => document.querySelector('video').currentTime > 0.2",
    )
    assert page.evaluate("document.querySelector('video').webkitAudioDecodedByteCount") > 0
    assert page.evaluate("document.querySelector('video').duration") == pytest.approx(2, abs=0.1)


def test_a_long_grid_reaches_its_last_sample_and_holds_only_what_is_in_sight(tmp_path, serve, visit):
    total = 70_001  # in one column, these are taller than a browser can lay out
    page = visit(
        serve(write(tmp_path / "set", ({"caption.txt": f"prompt {i}."} for i in range(total)))).url
        + "?size=large"
    )
    page.set_viewport_size({"width": 600, "height": 700})
    expect(count(page)).to_have_text("70,001 samples")
    grid = page.get_by_role("listbox", name="Samples")
    grid.evaluate("grid => grid.scrollTop = grid.scrollHeight")
    expect(page.get_by_text("prompt 70000.")).to_be_in_viewport()
    grid.evaluate("grid => grid.scrollTop = (grid.scrollHeight - grid.clientHeight) / 2")
    middle = page.get_by_text("prompt 35000.")
    expect(middle).to_be_in_viewport()
    wait_for(page, "() => history.state?.place > 34990 && history.state.place <= 35000")
    top = middle.bounding_box()["y"]
    place = "document.querySelector('#tile-35000 .caption').getBoundingClientRect().y"
    grid.evaluate("grid => grid.scrollTop += 50")
    wait_for(
        page,
        f"() => Math.abs({place} - {top - 50}) < 2",
    )
    assert tiles(page).count() < 12
    page.reload()
    expect(middle).to_be_in_viewport()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_read_only_page_offers_no_change_and_fits_a_tablet(photos, serve, visit, scheme):
    page = visit(serve(photos, read_only=True).url)
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 768, "height": 1024})
    button(page, "Filters").click()
    button(page, "Zebra").click()
    expect(count(page)).to_have_text("13 of 40 samples")
    assert page.locator(".check").count() == 0
    page.locator("#tile-0").click()
    expect(caption_box(page)).not_to_be_editable()
    expect(button(page, "Remove")).to_have_count(0)
    assert page.evaluate(
        "[...document.querySelectorAll('html, #viewer, .body')].every(one => one.scrollWidth <= 768)"
    )
    red = int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red < 50) == (scheme == "dark")


def test_keys_that_are_typed_between_two_captions_go_to_the_next(photos, serve, visit):
    page, held = visit(f"{serve(photos).url}?sample={RECORDS[2]['key']}&at=2"), []
    caption_box(page).fill("fixed")
    page.route("**/api/save", lambda route: held.append(route))
    page.keyboard.type("\n, why? x")
    page.keyboard.press("Backspace")
    while not held:
        page.wait_for_timeout(10)
    held[0].continue_()
    expect(caption_box(page)).to_have_value(f"{RECORDS[3]['caption']}, why? ")
    assert captions(photos)[2] == "fixed"


def test_moving_on_skips_nothing_after_the_list_has_changed(photos, serve, visit):
    page = visit(serve(photos).url + "?search=indoors")
    page.locator("#tile-0").click()
    for i in (0, 5):
        expect(caption_box(page)).to_have_value(RECORDS[i]["caption"])
        caption_box(page).fill("fixed")
        caption_box(page).press("Enter")
    expect(caption_box(page)).to_have_value(RECORDS[10]["caption"])
    page.reload()
    expect(page.locator(".position")).to_have_text("1 of 6")
    button(page, "Remove").click()
    button(page, "Remove 1 sample").click()
    expect(caption_box(page)).to_have_value(RECORDS[15]["caption"])
    expect(page.locator(".position")).to_have_text("1 of 5")
    page.keyboard.press("PageDown")
    expect(caption_box(page)).to_have_value(RECORDS[20]["caption"])


def test_unsaved_text_follows_its_sample_to_another_split(photos, serve, visit):
    page = visit(f"{serve(photos).url}?sample={RECORDS[2]['key']}")
    caption_box(page).fill("mine")
    button(page, "Move…").first.click()
    button(page, "Move 1 sample").click()
    expect(count(page)).to_have_text("39 samples")
    for name in ("1 unsaved", "Open", "Use it", "Save and next"):
        button(page, name).click()
    expect(button(page, "unsaved")).to_have_count(0)
    assert wdsgen.ls(photos, split="val")[0]["caption"] == "mine"


def test_a_group_of_duplicates_goes_with_its_copy_and_comes_back_with_an_undo(tmp_path, serve, visit):
    root = write(tmp_path / "set", [{"__key__": str(i), "png": scene(32, 32, i // 2)} for i in range(4)])
    page = visit(serve(root).url + "?page=duplicates")
    button(page, "Find duplicates").click()
    page.locator(".copy .tile").first.click()
    expect(page.locator("#viewer")).to_contain_text("Fields")
    page.keyboard.press("Escape")
    for left in (1, 0):
        page.locator(".copy").first.get_by_role("button", name="Remove").click()
        button(page, "Remove 1 sample").click()
        expect(page.locator(".group")).to_have_count(left)
    page.keyboard.press("Control+z")
    page.keyboard.press("Control+z")
    expect(page.locator(".group")).to_have_count(2)
    assert len(wdsgen.Dataset(root)) == 4
