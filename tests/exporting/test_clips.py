"""A span of a film becomes a file with exactly its frames and its sound."""

import av
import numpy as np
import pytest

import wdsgen
from tests.exporting.test_layouts import converted, picture
from tests.videos import all_frames, numbered_video, sweep, time_in_sweep, with_sound
from wdsgen.sources import spans

TABLE = "video,caption,start_frame,end_frame,depth\n" + "".join(
    f"film.{{0}},{first}-{stop},{first},{stop},depth.mp4\n" for first, stop in ((0, 9), (21, 40), (40, 48))
)


@pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
@pytest.mark.parametrize("suffix", ["mp4", "webm"])
def test_clips_and_their_controls_have_their_frames(tmp_path, suffix):
    film, depth = numbered_video(48, 30, suffix), numbered_video(24, 15, first=100)
    contents = {f"film.{suffix}": film, "depth.mp4": depth, "metadata.csv": TABLE.format(suffix)}
    root = converted(tmp_path / "src", contents, images={"depth": "depth"})
    wdsgen.export(root, out := tmp_path / "out")
    whole, controls = all_frames(film), all_frames(depth)
    texts = list(out.rglob("*.txt"))
    assert len(texts) == 3
    for text in texts:
        first, stop = map(int, text.read_text().split("-"))
        clip = all_frames(text.with_suffix(".mp4").read_bytes())
        control = all_frames(
            (out / "controls/depth" / text.relative_to(out).with_suffix(".mp4")).read_bytes()
        )
        for number, (time, pixels), (_, beside) in zip(range(first, stop), clip, control, strict=True):
            assert time == pytest.approx(whole[number][0] - whole[first][0], abs=1e-4)
            assert np.array_equal(pixels, whole[number][1])
            assert np.array_equal(beside, controls[number // 2][1])
    assert list(wdsgen.export(root, out).changes) == ["unchanged"]
    wdsgen.convert(out, tmp_path / "again", workers=1)
    durations = wdsgen.Dataset(tmp_path / "again")._table.index.column("duration")
    assert sorted(durations) == pytest.approx([8 / 30, 9 / 30, 19 / 30], abs=2e-3)


def test_a_clip_has_its_sound(tmp_path):
    rate = 16000
    film = with_sound(numbered_video(48), np.stack([sweep(np.arange(3 * rate) / rate)] * 2), rate)
    table = "video,caption,start,end\nfilm.mp4,a,1.25,2.5\n"
    wdsgen.export(converted(tmp_path / "src", {"film.mp4": film, "metadata.csv": table}), tmp_path / "out")
    with av.open(str(next(tmp_path.glob("out/train/*/*.mp4")))) as file:
        samples = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], axis=1)[0] / 2**31
    assert len(samples) == 1.25 * rate
    assert time_in_sweep(samples, rate) == pytest.approx(1.25, abs=1e-3)


def test_a_rotated_film_gives_upright_clips(tmp_path):
    film = numbered_video(16, prepare=lambda stream: stream.set_display_rotation(90))
    table = "video,caption,start_frame,end_frame\nfilm.mp4,a,3,8\n"
    root = converted(tmp_path / "src", {"film.mp4": film, "metadata.csv": table})
    wdsgen.export(root, tmp_path / "out")
    clip = all_frames(next(tmp_path.glob("out/train/*/*.mp4")).read_bytes())
    for (_, pixels), (_, stored) in zip(clip, all_frames(film)[3:8], strict=True):
        assert np.abs(pixels.astype(int) - np.rot90(stored)).max() <= 3


@pytest.mark.parametrize("fits_a_tar", [True, False])
def test_a_long_video_is_copied(tmp_path, monkeypatch, fits_a_tar):
    monkeypatch.setattr(spans, "fits_a_tar", lambda size, limits: fits_a_tar)
    padding = 3 << 20
    film = numbered_video(16) + padding.to_bytes(4, "big") + b"free" + bytes(padding - 8)
    root = converted(tmp_path / "src", {"film.mp4": film, "film.txt": "a film"})
    wdsgen.export(root, tmp_path / "out")
    assert (tmp_path / "out/train/1_videos/film.mp4").read_bytes() == film
    assert bool(list(root.glob(".wdsgen/videos/*"))) != fits_a_tar


def test_an_image_folder_takes_pictures_or_videos(tmp_path):
    contents = {"a.mp4": numbered_video(4), "a.txt": "a", "b.jpg": picture(0), "b.txt": "b"}
    root = converted(tmp_path / "src", contents)
    with pytest.raises(wdsgen.WdsgenError, match="'not frames > 1'"):
        wdsgen.export(root, tmp_path / "out", to="imagefolder")
    for where, name in (("frames > 1", "a.mp4"), ("not frames > 1", "b.jpg")):
        wdsgen.export(root, tmp_path / "out", to="imagefolder", where=where)
        assert {path.name for path in tmp_path.glob("out/train/*")} == {name, "metadata.jsonl"}
