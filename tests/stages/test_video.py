import numpy as np
import psutil
import pytest
import torch

import wdsgen
from tests.servers.files import http_server
from tests.sets import members
from tests.stages.helpers import in_a_plain_pipeline, keys, numbered, picture, pixels, rows, write
from tests.videos import numbered_frame, numbered_video, numbers_in, video_of
from wdsgen import Loader, WdsgenError, WdsgenWarning, bucket_batch, decode

pytestmark = pytest.mark.filterwarnings("ignore:A bucket that")
LENGTHS = [40, 9, 20, 3] * 3
"""Video i starts with the number 100·i. The pictures follow."""


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    suffixes = ["mp4", "webm", "mov", "mkv", "mp4"]
    samples = [
        {
            suffixes[i % 5]: numbered_video(
                count, 16, suffixes[i % 5], first=100 * i, size=(48, 64) if i > 7 else (64, 48)
            )
        }
        for i, count in enumerate(LENGTHS)
    ]
    samples += [{"png": picture(i, 64, 48)} for i in range(12, 17)]
    samples = [sample | {"caption.txt": f"number {i}"} for i, sample in enumerate(samples)]
    return write(tmp_path_factory.mktemp("mixed"), numbered(samples), video=True, shard_size="20KB")


def test_each_video_takes_the_longest_clip_that_it_fills_and_a_picture_has_one_frame(mixed, run):
    batching = bucket_batch({1: 5, 5: 2, 17: 1}, aspect=[(64, 48), (48, 64)])
    with pytest.warns(WdsgenWarning, match="Too short for a clip, and left out: 3 videos, such as"):
        batches = list(run(mixed, batching, decode(frames=[1, 5, 17], fps=16)))
    assert sorted(map(int, keys(batches))) == [i for i in range(17) if i not in (3, 7, 11)]
    assert {(len(batch["video"]), batch["video"].shape[2]) for batch in batches} == {(5, 1), (2, 5), (1, 17)}
    for row in rows(batches):
        i = int(row["__key__"])
        assert row.keys() >= {"caption"} and not row.keys() & {"image", "mp4", "webm"}
        assert row["video"].dtype == torch.uint8
        if i >= 12:
            assert torch.equal(row["video"][:, 0], pixels(picture(i, 64, 48)))
        else:
            assert numbers_in(row["video"]) == [100 * i + n for n in range(5 if LENGTHS[i] == 9 else 17)]
            assert row["video"].shape[2:] == ((64, 48) if i > 7 else (48, 64))


@pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
def test_the_summary_counts_videos_that_are_too_short(mixed):
    summary = Loader(mixed, bucket_batch(2), decode(size=16, frames=17, fps=8)).summary()
    assert summary.too_short == 9
    assert [(one.name, one.samples) for one in summary.buckets] == [("1 frame", 5), ("17 frames", 3)]
    assert "9 videos are too short" in str(summary)
    videos = wdsgen.Dataset(mixed.urls[0].rsplit("/", 2)[0], where=lambda s: s.frames > 1)
    with pytest.raises(WdsgenError, match="every video is too short"):
        Loader(videos, bucket_batch(2), decode(size=16, frames=99))


def test_random_clips_move_with_the_epoch_and_cover_the_video(tmp_path, run):
    dataset = write(tmp_path, [{"mp4": numbered_video(12, 16)}] * 30, video=True)
    pipeline = run(dataset, bucket_batch(6), decode(frames=3, fps=8, clip="random"))
    epochs = [{row["__key__"]: numbers_in(row["video"]) for row in rows(pipeline)} for _ in range(3)]
    assert epochs[0] != epochs[1]
    assert {tuple(clip) for one in epochs for clip in one.values()} == {(n, n + 2, n + 4) for n in range(8)}


def test_the_index_describes_videos_and_the_tar_has_their_bytes(mixed):
    root, seen = mixed.urls[0].rsplit("/", 2)[0], {}

    def look(s):
        seen.update({name: s[name].tolist() for name in ("frames", "fps", "duration", "width", "height")})
        return s.duration > 1

    assert len(wdsgen.Dataset(root, where=look)) == 6
    assert seen["frames"] == LENGTHS + [1] * 5
    assert seen["fps"][:12] == [16] * 12
    assert seen["duration"][:12] == [count / 16 for count in LENGTHS]
    assert (seen["width"][7:9], seen["height"][7:9]) == ([64, 48], [48, 64])
    assert members(mixed.urls[0])["0.mp4"] == numbered_video(40) == mixed["0"]["mp4"]
    assert mixed["12"].keys() == {"__key__", "group", "image", "caption"}


def test_without_frames_a_mixed_set_gives_its_pictures_and_says_so(mixed):
    with pytest.warns(WdsgenWarning, match=r"12 videos .* are left out"):
        loader = Loader(mixed, bucket_batch(5), decode(size=16))
    [batch] = loader
    assert sorted(batch["__key__"]) == ["12", "13", "14", "15", "16"]
    assert "mp4" not in batch
    assert loader.summary().videos_left_out == 12


@pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
def test_a_set_of_pictures_mixes_with_one_of_videos(tmp_path):
    videos = write(tmp_path / "a", [{"mp4": numbered_video(5)}] * 2, video=True)
    pictures = write(tmp_path / "b", [{"png": picture(0, 20, 20)}] * 2)
    loader = Loader(
        wdsgen.Mixture([videos, pictures]), bucket_batch(2), decode(size=16, frames=5, fields=["video"])
    )
    assert {(batch["dataset"][0].item(), batch["video"].shape[2]) for batch in loader} == {(0, 5), (1, 1)}


def test_videos_that_were_stored_as_plain_bytes_give_clips_and_are_never_padded(tmp_path, run):
    dataset = write(tmp_path, numbered([{"mp4": numbered_video(count)} for count in (9, 9, 4)]))
    assert {len(one) for batch in run(dataset, bucket_batch(1), decode()) for one in batch["mp4"]} == {
        len(numbered_video(count)) for count in (9, 4)
    }
    pipeline = run(dataset, bucket_batch(1), decode(frames=5))
    if run is in_a_plain_pipeline:
        with pytest.warns(WdsgenWarning, match="1 video, such as '2'"):
            assert [numbers_in(batch["video"][0]) for batch in pipeline] == [[0, 1, 2, 3, 4]] * 2
    else:
        with pytest.raises(WdsgenError, match=r"Sample '2': the video has 4 frames"):
            list(pipeline)


def test_a_cut_video_is_named_when_it_is_written(tmp_path):
    with pytest.raises(WdsgenError, match=r"\('beach'\) cannot be written: the video is cut"):
        write(tmp_path, [{"__key__": "beach", "webm": numbered_video(30, suffix="webm")[:-900]}], video=True)


@pytest.fixture(scope="module")
def long_video():
    """Its right half is noise, so that it is large."""
    rng = np.random.default_rng(0)
    frames = (
        np.hstack([numbered_frame(n), rng.integers(0, 256, (48, 64, 3), np.uint8)]) for n in range(1800)
    )
    return video_of(frames, 16, qp="1", preset="ultrafast")


def test_a_clip_of_a_long_file_reads_only_its_own_pages(tmp_path, long_video):
    write(
        tmp_path / "set",
        [
            {"mp4": long_video, "caption.txt": "long"},
            {"mp4": numbered_video(9, size=(128, 48)), "caption.txt": "short"},
        ],
        video=True,
    )
    assert len(long_video) > 7e6
    with http_server(tmp_path) as server:
        for url in (f"{server.url}/set", tmp_path / "set"):
            loader = Loader(url, bucket_batch(2), decode(frames=5, clip="random"), threads=0)
            starts = set()
            for _ in range(6):
                before = psutil.Process().io_counters().read_chars
                [batch] = loader
                read = psutil.Process().io_counters().read_chars - before
                numbers = numbers_in(batch["video"][batch["caption"].index("long"), ..., :64])
                assert numbers == list(range(numbers[0], numbers[0] + 5))
                starts.add(numbers[0])
            assert read < 1.5e6
            assert max(starts) > 600


def test_a_damaged_page_of_a_long_file_is_an_error(tmp_path, long_video):
    dataset = write(tmp_path, [{"__key__": "long", "mp4": long_video}], video=True)
    with open(dataset.urls[0], "r+b") as tar:
        tar.seek(20_000)
        tar.write(b"!!!!")
    with pytest.raises(WdsgenError, match=r"sample 'long' .* does not match its checksum"):
        list(Loader(dataset, bucket_batch(1), decode(frames=5)))


@pytest.mark.parametrize("options", [{"fps": 16}, {"clip": "random"}, {"frames": 0}, {"frames": 5, "fps": 0}])
def test_arguments_that_describe_no_clip_are_refused(options):
    with pytest.raises(WdsgenError, match=r"frames|fps"):
        decode(**options)


def test_the_recipes_take_a_null_for_imported_latents_and_name_a_missing_batch_size(tmp_path):
    text = {"text.npy": np.ones((2, 4), np.float32)}
    dataset = write(tmp_path, [text | {"latents.npy": np.ones((2, n, 2, 2), np.float32)} for n in (1, 3)])
    for recipe in (wdsgen.recipes.video_clips, wdsgen.recipes.packed_latents):
        batches = recipe(dataset, 3, dropout=1, null="zeros", threads=0)
        assert [batch["text"].any() for batch in batches] == [False, False]
    with pytest.raises(WdsgenError, match=r"3 latent frames\. Add the key 3"):
        wdsgen.recipes.video_clips(dataset, {1: 4, 9: 1})
