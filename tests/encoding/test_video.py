"""Clips through `encode`, against what each video pipeline's `__call__` hands its denoiser and its VAE."""

import inspect
import io
import weakref
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.encoding.direct import assert_close, shrink
from tests.encoding.pipelines import VIDEO_BUILDERS, build
from tests.videos import all_frames, numbered_video, numbers_in, video_of
from wdsgen.codecs.video import clips
from wdsgen.codecs.video import codec as video_codec
from wdsgen.encoding import source
from wdsgen.encoding.models.vae.decoder import LatentDecoder
from wdsgen.encoding.options import EncodeOptions

WIDTH, HEIGHT, FRAMES = 64, 32, 9
# Entities, a ligature and spaces show whether a caption is cleaned as the pipeline cleans it.
CAPTION = "  A ﬁne  Cat &amp;amp; a DOG "
RATES = {"wan": 16, "wan_i2v": 16, "wan_a14b": 16, "wan_5b": 24, "hunyuan": 24, "ltx": 25}


def grey_noise(count):
    """Frames [H,W,3] without colour, whose pixels depend on no one's way of scaling chroma."""
    coarse = np.random.default_rng(0).integers(0, 256, (count, 4, 8), np.uint8)
    return [np.asarray(Image.fromarray(one).resize((WIDTH, HEIGHT)).convert("RGB")) for one in coarse]


def write(folder, samples, **options):
    with wdsgen.Writer(folder, video=True, **options) as writer:
        for key, sample in samples.items():
            writer.write({"__key__": key, "caption.txt": CAPTION} | sample)
    return folder


def batches(url, *stages, **decoding):
    """By key, a batch of that sample alone."""
    loader = wdsgen.Loader(url, wdsgen.bucket_batch(1), wdsgen.decode(**decoding), *stages, threads=0)
    return {batch["__key__"][0]: batch for batch in loader}


def normalised_means(url, key):
    dataset = wdsgen.Dataset(url)
    stage = wdsgen.sample_latents(scale=dataset.latent_scale, shift=dataset.latent_shift)
    [batch] = stage([{"__key__": [key], "latents": dataset[key]["latents"][None]}])
    return batch["latents"]


@pytest.fixture(scope="module", params=VIDEO_BUILDERS)
def case(request, tmp_path_factory):
    """A pipeline, and the set made from its folder: a video at the family's rate, and a picture."""
    folder, pipeline = tmp_path_factory.mktemp(request.param), build(request.param)
    pipeline.save_pretrained(folder / "model")
    for weights in folder.glob("model/transformer*/*.safetensors"):
        weights.unlink()
    video = video_of(grey_noise(FRAMES + 2), RATES[request.param])
    pixels = clips.read_clip(video_codec.video_of(video), FRAMES, None, None, exact=True)
    frames = np.stack([frame for _, frame in all_frames(video)[:FRAMES]])
    assert np.abs(pixels.transpose(1, 2, 3, 0) - frames.astype(int)).max() <= 2
    first = Image.fromarray(pixels[:, 0].transpose(1, 2, 0))
    write(folder / "clips", {"clip": {"mp4": video}, "picture": {"png": first}})
    options = {"size": (WIDTH, HEIGHT), "frames": [1, FRAMES, 17]}
    wdsgen.encode(folder / "clips", folder / "set", model=folder / "model", **options)
    if request.param == "wan_5b":
        pipeline = diffusers.WanImageToVideoPipeline(**pipeline.components, expand_timesteps=True)
        pipeline.set_progress_bar_config(disable=True)
    clip = torch.tensor(pixels)[None] / 127.5 - 1
    return SimpleNamespace(
        name=request.param, pipeline=pipeline, folder=folder, url=folder / "set", clip=clip, first=first
    )


def call(case, frames=FRAMES):
    """One step of the pipeline with CFG. Returns its video, and the denoiser's arguments in each call."""
    pipeline, calls = case.pipeline, []
    options = {"image": case.first} if "image" in inspect.signature(pipeline.__call__).parameters else {}
    options |= {"negative_prompt": "", "true_cfg_scale": 2} if case.name == "hunyuan" else {}
    options |= {"width": WIDTH, "height": HEIGHT, "num_frames": frames}
    with pipeline.transformer.register_forward_pre_hook(lambda _, a, k: calls.append(k), with_kwargs=True):
        video = pipeline(prompt=CAPTION, num_inference_steps=1, output_type="pt", **options).frames[0]
    return video.transpose(0, 1), calls


def test_text_null_and_conditions_are_what_the_pipeline_hands_its_denoiser(case):
    read, dropped = batches(case.url, wdsgen.sample_latents()), batches(case.url, wdsgen.cfg_dropout(1))
    for key, frames in (("clip", FRAMES), ("picture", 1)):
        calls = call(case, frames)[1]
        rows = [(calls[0], 1), (calls[0], 0)] if case.name == "ltx" else [(one, 0) for one in calls]
        for batch, (given, row) in zip((read[key], dropped[key]), rows, strict=True):
            text = given["encoder_hidden_states"][row]
            if "encoder_attention_mask" in given:
                assert torch.equal(batch["mask"][0], given["encoder_attention_mask"][row].bool())
                text = text * batch["mask"][0, :, None]
            assert_close(batch["text"][0], text)
            for ours, theirs in (
                ("pooled", "pooled_projections"),
                ("image_embeds", "encoder_hidden_states_image"),
            ):
                assert (ours in batch) == (given.get(theirs) is not None)
                if ours in batch:
                    assert_close(batch[ours], given[theirs])

        batch, given = read[key], calls[0]
        assert batch["mask"].sum() > dropped[key]["mask"].sum()
        assert ("condition" in batch) == (case.name in ("wan_i2v", "wan_a14b", "wan_5b"))
        if "condition" in batch:
            states = given["hidden_states"]
            assert_close(batch["condition"], states[:, :, :1] if case.name == "wan_5b" else states[:, 4:])
        if case.name == "ltx":
            assert given["rope_interpolation_scale"][0] == pytest.approx(8 / batch["frame_rate"].item())
            assert batch["latents"].shape[2:] == (given["num_frames"], given["height"], given["width"])
        else:
            assert batch["latents"].shape[2:] == given["hidden_states"].shape[2:]


@torch.no_grad()
def test_latents_come_back_through_the_pipeline_and_preview_as_the_vaes_own_round_trip(case, monkeypatch):
    pipeline, latents = case.pipeline, normalised_means(case.url, "clip")
    posterior = pipeline.vae.encode(case.clip)[0]
    level = [torch.zeros(1)] if case.name == "ltx" else []
    expected = (pipeline.vae.decode(posterior.mean, *level)[0][0] / 2 + 0.5).clamp(0, 1)
    assert expected.shape == (3, FRAMES, HEIGHT, WIDTH) and expected.std() > 0.01

    final = pipeline._pack_latents(latents) if case.name == "ltx" else latents
    monkeypatch.setattr(pipeline.scheduler, "step", lambda *arguments, **options: (final,))
    assert_close(call(case)[0], expected)
    dataset = wdsgen.Dataset(case.url)
    assert_close(dataset["clip"]["latents"], posterior.mean[0])
    assert_close(dataset["clip"]["latents_std"], posterior.std[0])
    assert_close(dataset["picture"]["latents"], pipeline.vae.encode(case.clip[:, :, :1])[0].mean[0])

    for name in ("model", "model/vae"):
        decoder = LatentDecoder(case.folder / name, latents.shape[1])
        assert decoder.agrees_with(dataset.latent_scale, dataset.latent_shift)
    torch.testing.assert_close(decoder(latents[0]) / 255, expected, atol=1 / 255, rtol=0)


def test_a_video_vae_alone_takes_clips_and_pictures_and_its_strides_are_known(case, tmp_path):
    vae, expected = case.folder / "model/vae", wdsgen.Dataset(case.url)
    options = {"vae": vae, "size": (WIDTH, HEIGHT)}
    wdsgen.encode(case.folder / "clips", tmp_path / "clips", frames=FRAMES, **options)
    assert_close(normalised_means(tmp_path / "clips", "clip"), normalised_means(case.url, "clip"))
    with pytest.raises(wdsgen.WdsgenError, match=r"it is a video.* Give --frames"):
        wdsgen.encode(case.folder / "clips", tmp_path / "stops", **options)
    wdsgen.encode(case.folder / "clips", tmp_path / "pictures", on_error="skip", **options)
    assert_close(
        wdsgen.Dataset(tmp_path / "pictures")["picture"]["latents"], expected["picture"]["latents"][:, 0]
    )

    _, frames, _, width = expected["clip"]["latents"].shape
    side, step = WIDTH // width, (FRAMES - 1) // (frames - 1)
    with pytest.raises(wdsgen.WdsgenError, match=f"multiples of {side}\\."):
        wdsgen.encode(case.folder / "clips", tmp_path / "no", vae=vae, size=side + side // 2)
    with pytest.raises(wdsgen.WdsgenError, match=rf"{step}k\+1 frames, and 16 .* {17 - step} or 17"):
        wdsgen.encode(case.folder / "clips", tmp_path / "no", frames="9,16", **options)


def test_the_default_size_and_length_are_the_pipelines_own(case):
    options = EncodeOptions(model=case.folder / "model")
    usual = {name: one.default for name, one in inspect.signature(case.pipeline.__call__).parameters.items()}
    if case.name == "wan_5b":  # it shares its class with Wan 2.1
        usual = {"width": 1280, "height": 704, "num_frames": 121}
    size = usual["width"], usual["height"]
    [number], _ = options.aspect_buckets.assign(np.array(size[:1]) * 2, np.array(size[1:]) * 2)
    assert options.aspect_buckets[int(number)] == size
    assert (options.frames, options.fps) == ([usual["num_frames"]], RATES[case.name])


def unchanged(clips):
    """A stand-in for a VAE, whose latents are the pixels."""
    return (clips + 1) * 127.5


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    samples = {
        "long": {"mp4": numbered_video(40, 32)},
        "medium": {"webm": numbered_video(8, 16, "webm", first=100)},
        "slow": {"mkv": numbered_video(3, 8, "mkv", first=200)},
        "short": {"mp4": numbered_video(4, 16)},
        "picture": {"png": Image.new("RGB", (64, 48))},
    }
    return write(tmp_path_factory.mktemp("numbered") / "set", samples)


def test_each_video_takes_the_longest_length_that_it_fills_at_the_rate(numbered, tmp_path):
    options = {"vae": unchanged, "size": (64, 48), "frames": [1, 5, 9], "fps": 16, "flip": True}
    with pytest.raises(
        wdsgen.WdsgenError, match=r"has 4 frames in 0.25 s, too few for a clip of 5 at 16 fps"
    ):
        wdsgen.encode(numbered, tmp_path / "stops", **options)
    report = wdsgen.encode(numbered, tmp_path / "set", on_error="skip", **options)
    read = batches(tmp_path / "set")
    assert {key: numbers_in(batch["latents"][0]) for key, batch in read.items()} == {
        "long": [0, 2, 4, 6, 8, 10, 12, 14, 16],
        "medium": [100, 101, 102, 103, 104],
        "slow": [200, 200, 201, 201, 202],
        "picture": [0],
    }
    assert report.skipped == 1 and report.counts["videos slower than --fps, whose frames repeat"] == 1
    assert (report.counts["clips of 9 frames"], report.counts["clips of 5 frames"]) == (1, 2)
    assert not {"mp4", "webm", "mkv", "image"} & read["long"].keys()
    assert len(wdsgen.Dataset(tmp_path / "set", where=lambda s: s.frames == 40)) == 1

    [stored] = (
        one for one in wdsgen.read_shards()(wdsgen.Dataset(tmp_path / "set").urls) if one["__key__"] == "long"
    )
    mirrored = np.load(io.BytesIO(stored["latents@flip.npy"]))
    assert np.array_equal(mirrored, read["long"]["latents"][0].flip(-1))


def test_a_folders_videos_are_checked_and_their_first_frames_stay_aligned(tmp_path):
    video = numbered_video(30, suffix="mkv")
    for folder in ("clips", "first"):
        (tmp_path / folder).mkdir()
    for name, data in (("whole", video), ("cut", video[: len(video) * 3 // 4])):
        (tmp_path / f"clips/{name}.mkv").write_bytes(data)
        (tmp_path / f"clips/{name}.txt").write_text(name)
        Image.fromarray(all_frames(video)[3][1]).save(tmp_path / f"first/{name}.png")
    options = {"vae": unchanged, "size": 32, "frames": 5, "images": {"key_frame": tmp_path / "first"}}
    with pytest.raises(wdsgen.WdsgenError, match=r"cut\.mkv: the video is cut"):
        wdsgen.encode(tmp_path / "clips", tmp_path / "stops", **options)
    wdsgen.encode(tmp_path / "clips", tmp_path / "set", on_error="skip", keep_images=True, **options)
    [batch] = batches(tmp_path / "set", size=32, frames=5, exact=True).values()
    assert_close(batch["latents"], batch["video"].float())
    assert_close(batch["key_frame_latents"], batch["key_frame"][:, :, None].float())
    assert (batch["key_frame_latents"] - batch["latents"][:, :, 3:4]).abs().max() <= 4


def test_vaes_without_a_family_have_their_own_strides_and_posteriors(numbered, tmp_path):
    sides = {"block_out_channels": (8, 16, 32, 64), "decoder_block_out_channels": (8, 8, 8)}
    sides |= {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 4}
    ltx2 = diffusers.AutoencoderKLLTX2Video(latent_channels=4, **sides)
    sides = {"encoder_block_out_channels": (8,) * 4, "decode_block_out_channels": (8,) * 4}
    cosmos = diffusers.AutoencoderKLCosmos(num_layers=1, **sides)
    options = {"size": 96, "frames": 9, "fps": 32, "on_error": "skip"}
    wdsgen.encode(numbered, tmp_path / "ltx2", vae=ltx2, **options)
    with pytest.warns(wdsgen.WdsgenWarning, match="statistics for each frame and channel"):
        wdsgen.encode(numbered, tmp_path / "cosmos", vae=cosmos, **options)
    assert wdsgen.Dataset(tmp_path / "ltx2")["long"]["latents_std"].shape == (4, 2, 3, 3)
    stored = wdsgen.Dataset(tmp_path / "cosmos")["long"]
    assert stored["latents"].shape == (16, 2, 12, 12) and "latents_std" not in stored


def test_a_vae_for_pictures_takes_first_frames_only_when_told(numbered, pipeline, tmp_path):
    with pytest.raises(wdsgen.WdsgenError, match=r"takes pictures, and no clips.*--frames 1"):
        wdsgen.encode(numbered, tmp_path / "no", vae=pipeline, size=16, frames=[1, 5])
    wdsgen.encode(numbered, tmp_path / "set", vae=pipeline, size=16, frames=1)
    assert [batch["latents"].shape for batch in batches(tmp_path / "set").values()] == [(1, 4, 4, 4)] * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vae": shrink, "frames": "5,x"}, "A clip length must be"),
        ({"vae": shrink, "fps": 16}, "Give their lengths with --frames"),
        ({"vae": shrink, "frames": 5, "fps": 0}, "fps must be a number above 0"),
        ({"vae": shrink, "frames": 5, "teacher": shrink}, "--teacher takes pictures"),
        ({"text_encoder": shrink, "frames": 5}, "clips for a VAE, and none runs"),
    ],
)
def test_wrong_options_for_clips_are_refused(numbered, tmp_path, options, message):
    with pytest.raises(wdsgen.WdsgenError, match=message):
        wdsgen.encode(numbered, tmp_path / "set", size=16, **options)


def test_decoded_clips_take_no_more_memory_than_allowed(tmp_path, monkeypatch):
    video, alive, most = numbered_video(5), [], []
    write(tmp_path / "clips", {str(i): {"mp4": video} for i in range(30)})

    def read_clip(*arguments, read=clips.read_clip, **options):
        clip = read(*arguments, **options)
        alive.append(weakref.ref(clip))
        most.append(sum(one() is not None for one in alive))
        return clip

    monkeypatch.setattr(clips, "read_clip", read_clip)
    monkeypatch.setattr(source, "_HELD_BYTES", 2 * 3 * 5 * 64 * 48)
    wdsgen.encode(
        tmp_path / "clips", tmp_path / "set", vae=unchanged, size=(64, 48), frames=5, batch_size=500
    )
    assert len(most) >= 30 and max(most) <= 8
