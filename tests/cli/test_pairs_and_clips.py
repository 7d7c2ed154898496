"""The commands, on sets of edit pairs, preference pairs and videos."""

import io
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import wdsgen
from tests.pictures import encoded, scene
from tests.sources.text_layouts import write
from tests.videos import numbered_video, numbers_in, video_of
from wdsgen.preview import batches
from wdsgen.read.dataset import table_of

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


def photo(seed, size=(64, 48)):
    return encoded(scene(*size, seed), "JPEG", quality=95)


def film(seeds, size=(64, 48)):
    return video_of([np.asarray(scene(*size, seed)) for seed in seeds for _ in range(3)])


def shows(view, data):
    expected = np.asarray(Image.open(io.BytesIO(data)).resize(view.size), float)
    return np.abs(np.asarray(view) - expected).mean() < 4


EDITS = {f"target/{n}.jpg": photo(n % 2) for n in range(4)} | {f"target/{n}.txt": str(n) for n in range(4)}
EDITS |= {"control/0.jpg": photo(10), "control/1.jpg": photo(11), "control/2.jpg": photo(10, (32, 24))}
EDITS |= {"control/3.jpg": photo(13)} | {f"refs/{n}_0.jpg": photo(20, (24, 48)) for n in range(4)}
EDITS |= {"refs/1_1.jpg": photo(21, (48, 48))}
CLIPS = {
    "0.mp4": numbered_video(20),
    "100.webm": numbered_video(11, suffix="webm", first=100),
    "7.jpg": photo(7),
}
PICKS = [(0, 1, 1.0), (2, 0, 0.0), (1, 0, 0.0)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    further = {"source": "control", "ref": "refs"}
    wdsgen.convert(write(folder / "a", EDITS), folder / "sets/edits", images=further, workers=1)
    captions = {f"{name.partition('.')[0]}.txt": name for name in CLIPS}
    wdsgen.convert(write(folder / "b", CLIPS | captions), folder / "sets/clips", workers=1)
    rows = [
        {"jpg_0": photo(a), "jpg_1": photo(b), "label_0": label, "caption": str(n)}
        for n, (a, b, label) in enumerate(PICKS)
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / "pick.parquet")
    wdsgen.convert(folder / "pick.parquet", folder / "sets/picks", workers=1)
    return folder / "sets"


@pytest.fixture
def cards(run, built, monkeypatch):
    """Previews a set, and gives its cards by caption."""

    def of(name, *flags):
        drawn, draw = [], batches.draw_sheet
        monkeypatch.setattr(batches, "draw_sheet", lambda *parts: drawn.extend(parts[3]) or draw(*parts))
        result = run("preview", built / name, "--size=64x48", *flags)
        assert result.status == 0, result.err
        return {card.caption: card for row in drawn for card in row.cards}

    return of


def test_preview_draws_further_images_beside_their_target(cards):
    found = cards("edits")
    assert [list(found[caption].views) for caption in "01"] == [
        ["ref", "source", "image"],
        ["ref", "ref_2", "source", "image"],
    ]
    views = found["1"].views
    files = {
        "source": "control/1.jpg",
        "ref": "refs/1_0.jpg",
        "ref_2": "refs/1_1.jpg",
        "image": "target/1.jpg",
    }
    assert all(shows(views[key], EDITS[name]) for key, name in files.items())
    assert views["ref"].height > views["ref"].width


def test_preview_draws_a_pair_on_one_card_with_the_winner_first(cards, run, built):
    found = cards("picks")
    for number, (a, b, label) in enumerate(PICKS):
        winner, loser = (a, b) if label else (b, a)
        views = found[str(number)].views
        assert list(views) == ["winner", "loser"]
        assert shows(views["winner"], photo(winner)) and shows(views["loser"], photo(loser))
    key = run("ls", built / "picks", "--keys", "--where", 'caption == "1" and preferred == 0').out.strip()
    assert {text: list(card.views) for text, card in cards("picks", "--key", key).items()} == {
        "1": ["winner", "loser"]
    }


@pytest.mark.parametrize(
    ("flags", "long", "short"),
    [
        ((), [0, 2, 3, 5, 6, 8], [100, 102, 103, 105, 106, 108]),
        (("--frames=3,5", "--fps=4"), [0, 4, 8, 12, 16], [100, 104, 108]),
    ],
)
def test_preview_draws_a_clip_as_a_strip_of_its_frames(cards, flags, long, short):
    def spelt(card):
        pixels = np.asarray(card.views["video"])
        frames = [pixels[:, left : left + 64] for left in range(0, pixels.shape[1], 65)]
        return numbers_in(np.stack(frames).transpose(3, 0, 1, 2))

    found = cards("clips", *flags)
    assert (spelt(found["0.mp4"]), spelt(found["100.webm"])) == (long, short)
    assert shows(found["7.jpg"].views["video"], photo(7))


@pytest.mark.parametrize("name", ["edits", "clips", "picks"])
def test_the_python_that_inspect_prints_loads_every_sample(run, built, name):
    code, seen = run("inspect", built / name, "--json").json["python"], set()
    exec(f'{code}\n    seen.update(batch["__key__"])', {"seen": seen})
    assert len(seen) == len(wdsgen.Dataset(built / name))


def test_inspect_counts_a_batch_of_preferences_in_pairs(run, built):
    assert "wdsgen.group_by_prompt(2)" in run("inspect", built / "picks", "--batch-size=2").out


def test_inspect_and_ls_describe_the_videos(run, built):
    assert "2 videos" in (out := run("inspect", built / "clips").out) and "11 to 20 frames, 16 fps" in out
    rows = run("ls", built / "clips", "--json").json
    assert {row["origin"]: row["frames"] for row in rows} == {"0.mp4": 20, "100.webm": 11, "7.jpg": 1}


def copies(run, url):
    groups = run("dupes", url, "--json", "--sheet=dupes.png").json["groups"]
    return [sorted(sample["origin"] for sample in group["samples"]) for group in groups]


def test_dupes_takes_samples_for_copies_only_if_all_their_pictures_are(run, built):
    assert copies(run, built / "edits") == [["target/0.jpg", "target/2.jpg"]]
    assert copies(run, built / "picks") == [["pick.parquet, row 0, jpg_0", "pick.parquet, row 2, jpg_1"]]


def test_dupes_finds_a_smaller_copy_of_a_video_and_not_one_that_ends_otherwise(run):
    files = {"a.mp4": film([1, 2, 3]), "small.mp4": film([1, 2, 3], (48, 36)), "other.mp4": film([1, 2, 4])}
    wdsgen.convert(write("src", files | {"still.jpg": photo(2)}), "set", workers=1)
    assert copies(run, "set") == [["a.mp4", "small.mp4"]]


def scores(run, url):
    return {row["origin"]: row["score"] for row in run("ls", url, "--json").json}


def test_add_gives_a_function_clips_and_an_update_drops_the_score_of_a_changed_video(run):
    wdsgen.convert(write("src", CLIPS | {"short.mp4": numbered_video(4)}), "set", workers=1)

    def last_frame(batch):
        return {"score": [numbers_in(clip)[-1] if clip.shape[1] > 1 else -1 for clip in batch["video"]]}

    assert wdsgen.add("set", last_frame, frames=[5, 17]).counts["videos too short for --frames"] == 1
    expected = {"0.mp4": 16, "100.webm": 104, "7.jpg": -1, "short.mp4": None}
    assert scores(run, "set") == expected
    wdsgen.convert(write("src", {"0.mp4": numbered_video(6)}), "set", workers=1, update=True)
    assert scores(run, "set") == expected | {"0.mp4": None}


@pytest.mark.parametrize(("name", "key"), [("edits", "ref"), ("clips", "image"), ("picks", "image")])
def test_a_set_keeps_its_files_through_add_compact_and_merge(run, built, name, key):
    def contents(url):
        table = table_of(wdsgen.Dataset(url))
        return {one["__key__"]: one for one in table.reader.scan()}

    shutil.copytree(built / name, "set")
    wdsgen.add("set", lambda batch: {"score": [one.shape[1] for one in batch[key]]})
    assert set(scores(run, "set").values()) - {None} == {48}
    assert (
        run("compact", "set", "--workers=1").status == run("merge", "set", "again", "--workers=1").status == 0
    )
    assert contents("again") == contents(built / name) and scores(run, "again") == scores(run, "set")
    assert run("verify", "again").status == 0
