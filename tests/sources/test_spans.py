"""Samples that are spans of a file: from tables, and cut by `clips=`."""

import csv
import json
import pickle
import tarfile
import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset as wds
from PIL import Image

import wdsgen
from tests.videos import all_frames, numbered_frame, numbered_video, numbers_in, video_of
from wdsgen import Dataset, Loader, WdsgenError, bucket_batch, decode
from wdsgen.codecs.video import films as film_module
from wdsgen.sources import spans

each = pytest.mark.parametrize
COLOURS = [(200, 40, 40), (30, 160, 60), (40, 60, 210), (220, 200, 40)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("src").mkdir()


def table(header, *rows, name="src/metadata.csv"):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([["video", "caption", *header.split(",")], *rows])


def film(frames=168, fps=24, name="film.mp4", **options):
    Path("src", name).write_bytes(data := numbered_video(frames, fps, name.rpartition(".")[2], **options))
    return data


def clips(url="set", split="train", **options):
    loader = Loader(Dataset(url, split), bucket_batch(1), decode(**options), shuffle=False)
    return {batch["caption"][0]: numbers_in(batch["video"][0]) for batch in loader}


def whole_spans(url="set"):
    return clips(url, frames=range(2, 200))


def stored_films(url="set"):
    return sorted(path for path in Path(url, ".wdsgen/videos").glob("*") if path.suffix != ".pages")


def column(name, url="set"):
    return [row[name] for row in wdsgen.ls(url, columns=["origin", name])]


@each(
    ("header", "first", "second"),
    [
        ("start,end", ("0", "2"), ("4E+00", "6")),
        ("Start Time,End Time", ("0.0", "2,0"), ("4.0s", "6.000")),
        ("start_time,end_time", ("", "00:00:02,000"), ("0:04", "00:06.0")),
        ("start_tc,end_tc", ("00:00:00:00", "00:00:02:00"), ("00:00:04:00", "00:00:06:00")),
        ("start_ms,end_ms", ("0", "2000"), ("4000", "6000")),
        ("startFrame,endFrame", ("0", "48"), ("96", "144")),
        ("start,duration", ("0", "2"), ("4", "2")),
        ("start_frame,num_frames", ("0", "48"), ("96", "48")),
        ("timestamp", ("['0:00:00.000', '0:00:02.000']",), ("[4, 6]",)),
    ],
)
def test_a_row_gives_exactly_the_frames_of_its_span(header, first, second):
    data = film()
    table(header, ["film.mp4", "one", *first], ["film.mp4", "two", *second])
    report = wdsgen.convert("src", "set", workers=1)
    assert whole_spans() == {"one": list(range(48)), "two": list(range(96, 144))}
    assert [path.stat().st_size for path in stored_films()] == [len(data)]
    assert "The clips use 57% of their videos' footage: 4.0 of 7.0 s." in report.notes
    assert report.size > len(data)


def test_a_drop_frame_timecode_counts_frames_as_an_editor_does():
    film(1830, Fraction(30000, 1001), g="250")
    table("start,end", ["film.mp4", "one", "00:00:59;28", "00:01:00;05"])
    wdsgen.convert("src", "set", workers=1)
    assert whole_spans() == {"one": list(range(1798, 1803))}


@each("name", ["film.mp4", "film.mkv", "film.webm"])
def test_random_clips_stay_inside_their_span(name):
    film(name=name)
    table("start_frame,end_frame", *([name, str(start), start, start + 11] for start in range(1, 150, 13)))
    wdsgen.convert("src", "set", workers=1)
    for seed in range(3):
        for caption, numbers in clips(frames=9, clip="random", seed=seed).items():
            assert numbers == list(range(numbers[0], numbers[0] + 9))
            assert int(caption) <= numbers[0] <= int(caption) + 2


@each("holds", ["paths", "bytes"])
def test_the_rows_of_a_parquet_file_share_their_video(holds):
    data = film()
    cell = data if holds == "bytes" else "film.mp4"
    rows = {"video": [cell] * 2, "caption": ["one", "two"], "start": [0.0, 4.0], "end": [2.0, 6.0]}
    pq.write_table(pa.table(rows), "src/data.parquet")
    wdsgen.convert("src", "set", kind="parquet", workers=1)
    assert whole_spans() == {"one": list(range(48)), "two": list(range(96, 144))}
    assert len(stored_films()) == 1


def test_a_file_is_decoded_once_for_all_its_spans_wherever_the_table_lists_them(monkeypatch):
    for name in "abcdefg":
        film(48, name=f"{name}.mp4", first=ord(name))
    table("start,end", *([f"{name}.mp4", name, i / 4, 2] for i in range(4) for name in "abcdefg"))
    scans, scan = [], film_module.scan_video
    monkeypatch.setattr(film_module, "scan_video", lambda *given: scans.append(1) or scan(*given))
    assert wdsgen.convert("src", "set", workers=1, shard_size=3000).shards >= 7
    assert len(scans) <= 8  # the first may be looked at again
    assert len(Dataset("set")) == 28


def test_a_video_that_was_cut_already_is_taken_whole():
    film(48)
    table("start,end", ["film.mp4", "one", 131.5, 133.5])
    report = wdsgen.convert("src", "set", workers=1)
    assert whole_spans() == {"one": list(range(48))}
    assert report.counts["videos that were already cut to their start and end"] == 1
    assert "mp4" in Dataset("set").fields


@each(
    ("cells", "cause"),
    [
        (("96", "144"), "passes the video's end"),
        (("3", "1"), "has no frame"),
        (("soon", "2"), "'soon' is no"),
    ],
)
def test_a_span_that_is_not_in_its_file_is_refused_with_the_cure(cells, cause):
    film()
    table("start,end", ["film.mp4", "one", *cells])
    with pytest.raises(WdsgenError, match=f"film.mp4.*{cause}.*--no-spans"):
        wdsgen.convert("src", "set", workers=1)
    wdsgen.convert("src", "set", workers=1, spans=False)
    assert whole_spans() == {"one": list(range(168))}


def test_the_spans_of_one_file_stay_on_one_side_of_a_split():
    for number in range(8):
        film(48, name=f"{number}.mp4", first=100 * number)
    table("start,end", *([f"{n}.mp4", f"{n} {i}", i / 2, i / 2 + 0.5] for n in range(8) for i in range(4)))
    wdsgen.convert("src", "set", workers=1, split="train=0.5,val=0.5")
    train, val = ({caption[0] for caption in clips(split=split, frames=2)} for split in ("train", "val"))
    assert len(train) + len(val) == len(train | val) == 8


@pytest.fixture
def two_spans():
    film()
    table("start,end", ["film.mp4", "one", 0, 2], ["film.mp4", "two", 4, 6])
    wdsgen.convert("src", "set", workers=1)
    return {"one": list(range(48)), "two": list(range(96, 144))}


def test_spans_are_read_in_plain_pipelines_and_found_by_other_readers(two_spans):
    urls = Dataset("set").urls
    stock = wds.WebDataset(urls, shardshuffle=False)
    copies = pickle.loads(pickle.dumps(list(wdsgen.read_shards()(Dataset("set")))))
    for samples in wdsgen.read_shards()(urls), stock, copies:
        batches = decode(frames=48)(bucket_batch(1)(samples))
        assert {batch["caption"][0]: numbers_in(batch["video"][0]) for batch in batches} == two_spans
    for sample in stock:
        span = json.loads(sample["video.span"])
        frames = all_frames(Path("set/.wdsgen/videos", span["file"]).read_bytes())
        inside = [
            pixels for time, pixels in frames if 0 <= time - span["first_time"] + 1e-3 < span["duration"]
        ]
        assert numbers_in(np.stack(inside).transpose(3, 0, 1, 2)) == two_spans[sample["caption.txt"].decode()]


def test_spans_go_to_other_sets_with_their_file(two_spans):
    wdsgen.convert("set", "copy", workers=1)
    with wdsgen.Writer("written") as writer:
        for sample in wdsgen.read_shards()(Dataset("set")):
            writer.write(sample)
    for path in stored_films():
        path.unlink()
    assert whole_spans("copy") == whole_spans("written") == two_spans
    assert not wdsgen.verify("copy").problems
    assert "no such file" in wdsgen.verify("set").problems[0]


def test_a_damaged_film_is_never_decoded_and_converting_again_mends_it(two_spans):
    [path] = stored_films()
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(WdsgenError, match="does not match its checksum"):
        whole_spans()
    assert len(wdsgen.verify("set").problems) == 1
    wdsgen.convert("src", "set", workers=1, overwrite=True)
    assert whole_spans() == two_spans


def test_changes_do_not_copy_a_film_and_pruning_deletes_it_with_its_last_span(two_spans):
    [path] = stored_films()
    written = path.stat().st_mtime_ns
    keys = dict(zip(column("caption"), column("key"), strict=True))
    wdsgen.edit("set", {keys["one"]: {"caption": "by hand"}})
    film(48, name="other.mp4", first=500)
    rows = [["other.mp4", "new", 1, 2], ["film.mp4", "2", 4, 6], ["film.mp4", "one", "0.0", "2.0"]]
    table("start,end", *rows)
    wdsgen.update("set", workers=1)
    wdsgen.compact("set", prune=True, workers=1)
    assert whole_spans() == {"by hand": two_spans["one"], "2": two_spans["two"], "new": list(range(524, 548))}
    assert path.stat().st_mtime_ns == written

    wdsgen.remove("set", keys=[keys["one"]])
    wdsgen.compact("set", prune=True, workers=1)
    assert whole_spans().keys() == {"2", "new"}
    wdsgen.remove("set", keys=[keys["two"]])
    wdsgen.compact("set", workers=1)
    assert path.exists()
    wdsgen.compact("set", prune=True, workers=1)
    assert len(list(path.parent.iterdir())) == 2
    assert not path.exists()
    wdsgen.update("set", workers=1)
    assert whole_spans().keys() == {"new"}


def shot(number, frames, speed=2):
    """Stripes of one colour that drift, under a frame's number in the corner."""
    for i in range(frames):
        wave = 0.6 + 0.4 * np.sin(
            (np.arange(96) + speed * i) / (5 + number) + np.arange(64)[:, None] / 9 * number
        )
        yield (wave[..., None] * COLOURS[number]).astype(np.uint8)


@pytest.fixture
def edited_film():
    """At 12 fps: 3 s, 1.5 s of black, 2.5 s of fast motion, 2 s frozen, and 1.5 s."""
    black = [np.zeros((64, 96, 3), np.uint8)] * 18
    pictures = [*shot(0, 36, 1), *black, *shot(1, 30, 4), *shot(2, 24, 0), *shot(3, 18)]
    Path("src/film.mp4").write_bytes(video_of(pictures, 12))
    Path("src/film.txt").write_text("a film")


def colours_of(url="set", **options):
    """For each clip, the shots that its frames are from."""
    found = []
    for batch in Loader(url, bucket_batch(1), decode(frames=range(2, 99), **options), shuffle=False):
        means = batch["video"][0].float().mean((2, 3)).T.numpy() / 0.6
        found.append(set(np.abs(means[:, None] - np.array(COLOURS)).sum(2).argmin(1).tolist()))
    return sorted(found, key=min)


@pytest.mark.usefixtures("edited_film")
def test_scenes_end_at_cuts_and_leave_out_black_and_frozen_stretches():
    report = wdsgen.convert("src", "set", clips="scenes", workers=1)
    assert list(zip(column("start_time"), column("end_time"), strict=True)) == [(0, 3), (4.5, 7), (9, 10.5)]
    assert colours_of() == [{0}, {1}, {3}]
    assert report.counts["black stretches left out"] == report.counts["frozen stretches left out"] == 1
    assert "The clips use 67% of their videos' footage: 7.0 of 10.5 s." in report.notes
    slow, fast, _ = column("motion")
    assert len(Dataset("set", where=f"motion > {2 * slow} and motion <= {fast}")) in (1, 2)
    assert wdsgen.update("set", workers=1).changes["unchanged"] == 3


@pytest.mark.usefixtures("edited_film")
def test_even_clips_cross_no_cut_and_a_set_can_be_cut_again():
    wdsgen.convert("src", "whole", workers=1)
    wdsgen.convert("src", "scenes", clips="scenes", workers=1)
    for source in "src", "whole", "scenes":
        wdsgen.convert(source, "set", clips=1, workers=1, overwrite=True)
        assert sorted(column("start_time")) == [0, 1, 2, 4.5, 5.5, 9]
        assert set(column("frames")) == {12}
        assert colours_of() == [{0}, {0}, {0}, {1}, {1}, {3}]


@pytest.mark.usefixtures("edited_film")
def test_a_clips_caption_never_goes_to_another_clip():
    wdsgen.convert("src", "set", clips=1, workers=1)
    wdsgen.edit("set", {key: {"caption": "by hand"} for key in column("key")})
    wdsgen.convert("src", "set", clips=1.5, update=True, workers=1)
    assert column("caption") == ["a film"] * 4


def test_a_video_that_is_one_shot_stays_in_its_tar_beside_pictures_and_a_black_video_is_counted():
    Path("src/a.mp4").write_bytes(video_of(shot(0, 20), 12))
    Path("src/b.mp4").write_bytes(video_of([np.zeros((64, 96, 3), np.uint8)] * 20, 12))

    Image.fromarray(numbered_frame(3)).save("src/c.png")
    report = wdsgen.convert("src", "set", clips="scenes", workers=1)
    assert (report.samples, report.counts["videos without a clip"]) == ({"train": 2}, 1)
    assert not stored_films()
    assert wdsgen.encode("src", "latents", vae=vae, size=32, frames=[1, 5], clips=1, workers=1).samples == {
        "train": 2
    }


def vae(clips):
    return torch.nn.functional.avg_pool3d(clips, (1, 8, 8))


@pytest.mark.usefixtures("edited_film")
def test_encode_says_how_much_footage_it_uses_and_cuts_as_convert_does():
    options = {"vae": vae, "size": (48, 32), "frames": [21], "fps": 12, "workers": 1}
    with pytest.warns(UserWarning, match="17% of their videos' footage.*--clips"):
        wdsgen.encode("src", "one", **options)
    report = wdsgen.encode("src", "direct", clips="scenes", **options)
    assert report.counts["videos too short for --frames left out"] == 1
    assert "33% of their videos' footage" in report.notes[-1]
    assert not stored_films("direct")

    wdsgen.convert("src", "set", clips="scenes", workers=1)
    wdsgen.encode("set", "later", **options)
    assert "33% of their videos' footage" in wdsgen.encode("set", **options).notes[-1]
    assert wdsgen.encode("set", **options).changes == {"changed": 0}
    assert not Dataset("set").pending
    assert Loader("set", bucket_batch(1), decode()).summary().too_short == 1
    assert wdsgen.update("direct", vae=vae, workers=1).changes["added"] == 0
    decoding = decode(size=(48, 32), frames=21, fps=12, exact=True, fields=["video"])
    pixels = [batch["video"] for batch in Loader("set", bucket_batch(1), decoding)]
    expected = sorted(float(vae(clip / 127.5 - 1).sum()) for clip in pixels)
    for dataset in Dataset("direct"), Dataset("later"), Dataset("set"):
        latents = [batch["latents"] for batch in Loader(dataset, bucket_batch(1), decode(fields=["latents"]))]
        assert sorted(float(one.sum()) for one in latents) == pytest.approx(expected, abs=0.01)


@each("clips", [0, -1, "shots", True, float("nan")])
def test_other_values_of_clips_are_refused(clips):
    with pytest.raises(WdsgenError, match="'scenes' or a number of seconds"):
        wdsgen.convert("src", "set", clips=clips)


@pytest.fixture
def long_file():
    """48 MB, nearly all of it padding, which takes no time to decode."""
    data = film(48) + (48 << 20).to_bytes(4, "big") + b"free" + bytes((48 << 20) - 8)
    Path("src/film.mp4").write_bytes(data)
    Path("src/film.txt").write_text("one")
    return data


def test_a_long_file_goes_into_its_tar_without_being_held_in_memory(long_file):
    wdsgen.convert("src", "warm", workers=1)
    tracemalloc.start()
    wdsgen.convert("src", "set", workers=1)
    wdsgen.convert("set", "copy", workers=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(long_file) / 2
    with tarfile.open(Dataset("copy").urls[0]) as tar:
        assert [tar.extractfile(one).read() for one in tar if one.name.endswith(".mp4")] == [long_file]
    assert not wdsgen.verify("copy").problems


def test_a_long_file_has_the_hashes_that_it_would_have_in_memory(long_file, monkeypatch):
    wdsgen.convert("src", "set", workers=1)
    monkeypatch.setattr(spans, "LARGE", 2 * len(long_file))
    wdsgen.convert("src", "held", workers=1)
    catalogs = [next(Path(url).rglob("*.catalog.parquet")).read_bytes() for url in ("set", "held")]
    assert catalogs[0] == catalogs[1]


def test_a_file_that_is_too_large_for_a_tar_lies_beside_the_tars(long_file, monkeypatch):
    monkeypatch.setattr(spans, "LARGEST_RECORD", spans._OTHER_MEMBERS + len(long_file) - 1)
    wdsgen.convert("src", "set", workers=1)
    assert [path.read_bytes() for path in stored_films()] == [long_file]
    assert whole_spans() == {"one": list(range(48))}
