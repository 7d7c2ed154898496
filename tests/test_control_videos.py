"""Control videos, from each source to batches and latents. Each frame spells its number."""

import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from PIL import Image

import wdsgen
from tests.videos import numbered_frame, numbered_video, numbers_in, video_of
from wdsgen.cli.main import main
from wdsgen.read import reads

SHIFT = 1000
"""A control's frames count from this number."""
UNEVEN = np.cumsum([0, *np.random.default_rng(0).integers(15, 110, 39)]).tolist()


def control(frames=40, fps=16, suffix="mp4", **options):
    return numbered_video(frames, fps, suffix, first=SHIFT, **options)


def files(root, contents):
    for name, data in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(data, np.ndarray):
            Image.fromarray(data).save(root / name)
        else:
            (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def written(url, *samples, **options):
    with wdsgen.Writer(url, video=True, images={"control": "aligned"}, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return url


def samples(url, epochs=1, **decoding):
    loader = wdsgen.Loader(url, wdsgen.bucket_batch(1), wdsgen.decode(**decoding), threads=0)
    batches = [batch for _ in range(epochs) for batch in loader]
    return [{key: one[0] for key, one in batch.items() if not isinstance(one, int)} for batch in batches]


def assert_paired(read, count, target="video", key="control"):
    assert len(read) == count
    for sample in read:
        assert sample[key].shape == sample[target].shape
        assert numbers_in(sample[key]) == [number + SHIFT for number in numbers_in(sample[target])]


def unchanged(clips):
    return (clips + 1) * 127.5


@pytest.fixture
def mixed(tmp_path):
    """A folder with a picture and two videos, whose controls have three formats."""
    targets = {"a.mp4": numbered_video(20), "b.webm": numbered_video(12, 16, "webm", first=50)}
    controls = {"a.mkv": control(20, 25, "mkv"), "b.mp4": numbered_video(12, first=SHIFT + 50)}
    targets |= {"c.png": numbered_frame(7), "a.txt": "a", "b.txt": "b", "c.txt": "c"}
    controls["c.png"] = numbered_frame(SHIFT + 7)
    files(tmp_path / "src/target", targets), files(tmp_path / "src/control", controls)
    return tmp_path / "src"


CLIPS = {"frames": [1, 9], "size": (64, 48), "clip": "random"}


@pytest.mark.parametrize("fps", [None, 7, 30])
@pytest.mark.parametrize(
    ("target", "made"),
    [
        ({}, {"size": (128, 96), "suffix": "webm"}),
        ({}, {"fps": 25, "suffix": "mov"}),
        ({"times": UNEVEN, "suffix": "mkv"}, {"fps": 30}),
        ({}, {"times": [time + 500 for time in UNEVEN], "suffix": "mkv"}),
    ],
)
def test_equally_many_frames_pair_up_by_number_whatever_their_times(tmp_path, target, made, fps):
    sample = {target.get("suffix", "mp4"): numbered_video(40, **target)}
    sample[f"control.{made.get('suffix', 'mp4')}"] = control(**made)
    read = samples(written(tmp_path, sample), 5, frames=9, fps=fps, clip="random")
    assert_paired(read, 5)
    assert read[0]["control"].dtype == torch.uint8
    assert len({numbers_in(one["video"])[0] for one in read}) > 1


@pytest.mark.parametrize(("frames", "fps"), [(80, 32), (20, 8), (41, 16), (10, 4)])
def test_another_rate_pairs_up_by_time(tmp_path, frames, fps):
    written(tmp_path, {"mp4": numbered_video(40), "control.mkv": control(frames, fps, "mkv")})
    for sample in samples(tmp_path, 5, frames=9, fps=12, clip="random"):
        assert numbers_in(sample["control"]) == [SHIFT + n * fps // 16 for n in numbers_in(sample["video"])]


@pytest.mark.parametrize("size", [(192, 128), (96, 64), (192, 120)])
def test_a_control_gets_its_targets_crop_and_flip(tmp_path, size):
    coarse = np.random.default_rng(0).integers(0, 256, (5, 4, 6), np.uint8)

    def video(size):
        return video_of([np.asarray(Image.fromarray(one).resize(size).convert("RGB")) for one in coarse])

    written(tmp_path, {"mp4": video((192, 128)), "control.mp4": video(size)})
    read = samples(tmp_path, 8, frames=5, size=32, crop="random", flip=True)
    assert max((one["control"].float() - one["video"]).abs().mean() for one in read) < 3
    assert max((one["video"].float() - read[0]["video"]).abs().mean() for one in read) > 20


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        (
            {"control.mp4": control(39)},
            r"control: it has 39 frames in 2\.44 s, and its target has 40 in 2\.5",
        ),
        ({"control.mp4": control(60)}, "same number of frames, or the same duration"),
        ({"control.mp4": control(size=(48, 64))}, "48×64, and cannot be aligned"),
        ({"control.mkv": control(suffix="mkv")[:-900]}, "control: the video is cut"),
        ({"control.mp4": control(), "mp4": None, "png": numbered_frame(0)}, "its target is a picture"),
        ({"control.mp4": control(), "control.png": numbered_frame(0)}, "would both be 'control'"),
        ({}, "lacks the picture control"),
    ],
)
def test_a_control_that_cannot_line_up_is_refused(tmp_path, sample, cause):
    with pytest.raises(wdsgen.WdsgenError, match=cause):
        written(tmp_path, {"mp4": numbered_video(40)} | sample)


@pytest.mark.parametrize("layout", ["folder", "table", "parquet", "musubi", "musubi table", "diffusion-pipe"])
def test_each_source_gives_control_videos(tmp_path, layout):
    media = {f"videos/{name}.mp4": numbered_video(10, first=n) for n, name in enumerate("ab")}
    media |= {"depth/a.mp4": control(10), "depth/b.webm": numbered_video(10, 30, "webm", first=SHIFT + 1)}
    pairs = [("videos/a.mp4", "depth/a.mp4"), ("videos/b.mp4", "depth/b.webm")]
    rows = "\n".join(json.dumps({"video_path": a, "control_path": b, "caption": "x"}) for a, b in pairs)
    captions = {"videos/a.txt": "a", "videos/b.txt": "b"}
    musubi = '[general]\ncaption_extension = ".txt"\n[[datasets]]\n'
    more, place = {
        "folder": (captions, "depth/"),
        "table": ({"metadata.jsonl": rows}, "control_path"),
        "parquet": ({}, "depth"),
        "musubi": (
            captions | {"d.toml": musubi + 'video_directory="videos"\ncontrol_directory="depth"'},
            None,
        ),
        "musubi table": ({"v.jsonl": rows, "d.toml": musubi + 'video_jsonl_file = "v.jsonl"'}, None),
        "diffusion-pipe": (captions | {"d.toml": '[[directory]]\npath="videos"\ncontrol_path="depth"'}, None),
    }[layout]
    src = files(tmp_path / "src", media | more)
    if layout == "parquet":
        table = pa.Table.from_pylist([{"video": media[a], "depth": media[b], "text": "x"} for a, b in pairs])
        pq.write_table(table, src := tmp_path / "a.parquet")
    wdsgen.convert(src, tmp_path / "set", **({"images": {"control": place}} if place else {}))
    assert_paired(samples(tmp_path / "set", frames=5, clip="random"), 2)


def test_a_folder_of_control_videos_is_pointed_out(mixed, tmp_path):
    for path in mixed.glob("*/c.*"):
        path.unlink()
    with pytest.warns(wdsgen.WdsgenWarning) as caught:
        wdsgen.convert(mixed, tmp_path / "set")
    assert any("--images control=control/" in str(one.message) for one in caught)


def test_a_still_beside_a_video_stays_a_picture(tmp_path):
    written(tmp_path, {"mp4": numbered_video(9), "control.png": numbered_frame(3)})
    assert samples(tmp_path, frames=9)[0]["control"].shape == (3, 48, 64)


def test_a_mixed_set_is_read_changed_and_copied_whole(mixed, tmp_path):
    url = tmp_path / "set"
    wdsgen.convert(mixed, url, images={"control": "control/"})
    assert_paired(samples(url, 2, **CLIPS), 6)
    assert_paired(samples(url, fields=["video", "control"], **CLIPS), 3)
    with pytest.raises(wdsgen.WdsgenError, match='follows the clips in "video"'):
        samples(url, fields=["control"], frames=[1, 9])
    with pytest.warns(wdsgen.WdsgenWarning):
        assert [one["control"].shape for one in samples(url, size=32)] == [(3, 32, 32)]
    dataset = wdsgen.Dataset(url)
    stock = list(webdataset.WebDataset(dataset.urls, shardshuffle=False))
    assert sum("control@aligned.mkv" in one for one in stock) == 1 and len(stock) == 3
    assert sum("control@aligned.mp4" in dataset[i] for i in range(3)) == 1
    for sample in stock:
        if "control@aligned.mkv" in sample:
            bare = {name: value for name, value in sample.items() if not name.endswith("pages")}
            assert_paired(list(wdsgen.decode(frames=9)([sample, bare])), 2)

    files(
        mixed, {"target/d.mp4": numbered_video(9), "control/d.mov": control(9, 8, "mov"), "target/d.txt": "d"}
    )
    files(mixed, {"control/a.mkv": control(20, 10, "mkv", size=(32, 24))})
    wdsgen.convert(mixed, url, update=True)
    assert_paired(samples(url, **CLIPS), 4)
    wdsgen.compact(url)
    with wdsgen.Writer(url, append=True) as writer:
        writer.write({"mp4": numbered_video(9), "control.webm": control(9, 8, "webm"), "caption.txt": "e"})
    other = written(tmp_path / "other", {"png": numbered_frame(1), "control.png": numbered_frame(SHIFT + 1)})
    assert_paired(samples(wdsgen.Mixture([url, other]), fields=["video", "control"], **CLIPS), 6)
    wdsgen.merge([url, other], tmp_path / "merged")
    assert_paired(samples(tmp_path / "merged", **CLIPS), 6)
    wdsgen.convert(dataset.urls, tmp_path / "from_tars")
    assert_paired(samples(tmp_path / "from_tars", **CLIPS), 3)


def test_the_commands_work_on_a_mixed_set(mixed, tmp_path, capsys):
    url = str(tmp_path / "set")
    same = {"target/same.mp4": numbered_video(20), "control/same.mkv": (mixed / "control/a.mkv").read_bytes()}
    other = {"target/other.mp4": numbered_video(20), "control/other.mp4": numbered_video(20, first=40000)}
    wdsgen.convert(files(mixed, same | other), url, images={"control": "control/"})
    for command in (["verify"], ["inspect"], ["preview", "-o", str(tmp_path / "sheet.png")], ["dupes"]):
        assert not main([*command, url])
    said = capsys.readouterr().out
    assert "is sound" in said and 'batch["control"]' in said and "1 duplicate among 5" in said


@pytest.mark.parametrize("made", [{"fps": 25}, {"times": UNEVEN}, {"frames": 80, "fps": 32}])
def test_the_controls_of_spans_follow_them_and_are_stored_once(tmp_path, made):
    rows = [{"video": "a.mp4", "depth": "a.mkv", "start": start, "end": start + 1} for start in (0.25, 1.5)]
    table = {"metadata.jsonl": "\n".join(json.dumps(row | {"text": "x"}) for row in rows)}
    src = files(
        tmp_path / "src", table | {"a.mp4": numbered_video(40), "a.mkv": control(suffix="mkv", **made)}
    )
    images, step, url = {"control": "depth"}, made.get("frames", 40) // 40, tmp_path / "set"

    def check(read, target="video", key="control"):
        assert len(read) == 2 and len({numbers_in(one[target])[0] // 24 for one in read}) == 2
        for one in read:
            assert numbers_in(one[key]) == [SHIFT + step * number for number in numbers_in(one[target])]

    wdsgen.convert(src, url, images=images)
    assert sorted(path.suffix for path in url.glob(".wdsgen/videos/*.m??")) == [".mkv", ".mp4"]
    check(samples(url, **CLIPS))
    check(samples(url, frames=16))
    check(list(wdsgen.decode(frames=9)(webdataset.WebDataset(wdsgen.Dataset(url).urls, shardshuffle=False))))
    wdsgen.merge([url], tmp_path / "copy")
    check(samples(tmp_path / "copy", **CLIPS))
    for command in (["verify"], ["dupes"], ["preview", "-o", str(tmp_path / "sheet.png")]):
        assert not main([*command, str(tmp_path / "copy")])
    options = {"vae": unchanged, "frames": 5, "size": (64, 48)}
    wdsgen.encode(src, tmp_path / "encoded", images=images, **options)
    wdsgen.encode(url, **options)
    for encoded in (tmp_path / "encoded", url):
        check(samples(encoded), "latents", "control_latents")


def test_a_control_may_have_only_its_rows_span(tmp_path):
    row = {"video": "a.mp4", "depth": "b.mp4", "start": 1, "end": 2, "text": "x"}
    videos = {"a.mp4": numbered_video(40), "b.mp4": numbered_video(16, 30, first=SHIFT + 16)}
    src = files(tmp_path / "src", videos | {"metadata.jsonl": json.dumps(row)})
    wdsgen.convert(src, tmp_path / "set", images={"control": "depth"})
    assert_paired(samples(tmp_path / "set", 3, **CLIPS), 3)
    wdsgen.add(tmp_path / "set", lambda batch: {"pose@aligned.mp4": [videos["b.mp4"]]}, frames=1)
    assert_paired(samples(tmp_path / "set", 3, **CLIPS), 3, key="pose")
    files(src, {"b.mp4": control(9)})
    with pytest.raises(wdsgen.WdsgenError, match=r"control: it has 9 frames .* its target has 40"):
        wdsgen.convert(src, tmp_path / "no", images={"control": "depth"})


def test_cutting_a_video_into_clips_cuts_its_control(tmp_path):
    scene = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 24, 3), np.uint8)).resize((192, 48))
    frames = [np.ascontiguousarray(np.asarray(scene)[:, left : left + 64]) for left in range(48)]
    videos = {"target/a.mp4": video_of(frames), "control/a.mp4": control(48, 30), "target/a.txt": "a"}
    images = {"control": "control/"}
    wdsgen.convert(files(tmp_path / "src", videos), tmp_path / "whole", images=images)
    wdsgen.convert(tmp_path / "src", tmp_path / "seconds", images=images, clips=1)
    wdsgen.convert(tmp_path / "whole", tmp_path / "from_set", clips=1)
    wdsgen.convert(tmp_path / "seconds", tmp_path / "halves", clips=0.5)
    for name, length in (("seconds", 16), ("from_set", 16), ("halves", 8)):
        clips = sorted(numbers_in(one["control"]) for one in samples(tmp_path / name, frames=length))
        assert clips == np.arange(SHIFT, SHIFT + 48).reshape(-1, length).tolist()


def test_a_control_loses_its_position_tag(tmp_path):
    plain, tagged = tmp_path / "plain.mp4", tmp_path / "tagged.mp4"
    plain.write_bytes(control())
    with av.open(plain) as given, av.open(tagged, "w") as output:
        output.metadata["location"] = "+48.8577+002.2950/"
        stream = output.add_stream_from_template(given.streams.video[0])
        for packet in given.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    written(tmp_path / "set", {"mp4": numbered_video(40), "control.mp4": tagged.read_bytes()})
    with (
        av.open(tagged) as before,
        av.open(io.BytesIO(wdsgen.Dataset(tmp_path / "set")[0]["control@aligned.mp4"])) as after,
    ):
        assert "location" in before.metadata and "location" not in after.metadata


def test_a_long_control_is_read_by_its_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(reads, "_LONG_VIDEO", 100)
    written(tmp_path, {"mp4": numbered_video(40), "control.mp4": control()})
    located = wdsgen.Dataset(tmp_path)._table.reader.locate(np.arange(1), by_page=True)
    assert sum(one.stays_unread for one in located.reads) == 2
    assert_paired(samples(tmp_path, 2, **CLIPS), 2)


@pytest.mark.parametrize("start", ["folder", "set", "in place"])
def test_latents_come_from_the_same_clip_in_every_variant(mixed, tmp_path, start):
    images, url = {"images": {"control": "control/"}}, tmp_path / "encoded"
    options = {"vae": unchanged, "frames": [1, 5], "fps": 8, "resolutions": [64, 32], "flip": True}
    if start == "folder":
        wdsgen.encode(mixed, url, **options, **images)
    else:
        wdsgen.convert(mixed, url if start == "in place" else tmp_path / "set", **images)
        wdsgen.encode(*([url] if start == "in place" else [tmp_path / "set", url]), **options)
    for resolution in (64, 32):
        read = samples(wdsgen.Dataset(url, resolution=resolution))
        assert_paired(read, 3, "latents", "control_latents")
    if start != "in place":
        for sample in webdataset.WebDataset(wdsgen.Dataset(url).urls, shardshuffle=False).decode():
            mirrored = sample["control_latents@32px@flip.npy"][..., ::-1]
            assert np.array_equal(mirrored, sample["control_latents@32px.npy"])
            assert not any("aligned" in name for name in sample)


@pytest.mark.filterwarnings("ignore:The clips use")
def test_kept_controls_are_encoded_again_when_they_change(mixed, tmp_path):
    options = {"vae": unchanged, "frames": [1, 5], "size": (64, 48)}
    wdsgen.encode(mixed, tmp_path / "set", images={"control": "control/"}, keep_images=True, **options)
    files(mixed, {"control/b.mp4": numbered_video(12, first=300)})
    wdsgen.encode(mixed, tmp_path / "set", update=True, vae=unchanged)
    read = {one["caption"]: one for one in samples(tmp_path / "set", frames=[1, 5], size=(64, 48))}
    assert numbers_in(read["b"]["control_latents"]) == numbers_in(read["b"]["control"]) == [*range(300, 305)]
    assert_paired([read["a"], read["c"]], 2, "latents", "control_latents")


def test_add_pairs_a_control_with_the_stored_video(tmp_path):
    with wdsgen.Writer(tmp_path, video=True) as writer:
        writer.write({"mp4": numbered_video(20)})

    def add(name, data):
        wdsgen.add(tmp_path, lambda batch: {name: [data]}, frames=1)

    with pytest.raises(wdsgen.WdsgenError, match="its target has 20"):
        add("control@aligned.mp4", control(9))
    add("control@aligned.mp4", control(20, 30))
    assert_paired(samples(tmp_path, 2, **CLIPS), 2)
    with pytest.raises(wdsgen.WdsgenError, match="paired with the stored video"):
        add("mp4", numbered_video(20, 8))
    with pytest.raises(wdsgen.WdsgenError, match="cannot replace"):
        add("control@aligned.mkv", control(20, 30, "mkv"))
