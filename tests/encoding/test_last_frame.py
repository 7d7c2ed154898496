"""First-and-last-frame conditions, against what Wan's pipeline hands its denoiser."""

import pytest
import torch
from PIL import Image

import wdsgen
from tests.encoding import pipelines
from tests.encoding.direct import assert_close, shrink
from tests.encoding.test_video import CAPTION, FRAMES, HEIGHT, WIDTH, grey_noise, write
from tests.videos import video_of

OPTIONS = {"size": (WIDTH, HEIGHT), "frames": [1, FRAMES]}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    frames = grey_noise(FRAMES + 3)
    samples = {"a": {"mp4": video_of(frames)}, "b": {"mp4": video_of(frames[::-1])}}
    return write(tmp_path_factory.mktemp("clips") / "set", samples)


def flf2v():
    torch.manual_seed(0)
    pipeline = pipelines.wan_i2v(pos_embed_seq_len=10)
    pipeline.transformer.condition_embedder.image_embedder.pos_embed.data.normal_()
    for part in (pipeline.text_encoder, pipeline.image_encoder, pipeline.transformer, pipeline.vae):
        part.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def denoiser_call(pipeline, clip):
    """The arguments and the result of the pipeline's first step, given this clip's two ends."""
    first, last = (Image.fromarray(clip[:, i].permute(1, 2, 0).numpy()) for i in (0, -1))
    calls = []
    options = {"width": WIDTH, "height": HEIGHT, "num_frames": FRAMES, "guidance_scale": 1}
    hook = pipeline.transformer.register_forward_hook
    with hook(lambda _, arguments, given, result: calls.append((given, result[0])), with_kwargs=True):
        pipeline(first, CAPTION, last_image=last, num_inference_steps=1, output_type="latent", **options)
    return calls[0]


@torch.no_grad()
@pytest.mark.parametrize("name", ["flf2v", "wan_a14b"])
def test_a_batch_gives_the_denoiser_what_the_pipeline_does_also_when_flipped(name, clips, tmp_path):
    pipeline = flf2v() if name == "flf2v" else pipelines.build(name)
    pipeline.save_pretrained(tmp_path / "model")
    options = OPTIONS if name == "flf2v" else OPTIONS | {"last_frame": True}
    wdsgen.encode(clips, tmp_path / "set", model=tmp_path / "model", flip=True, keep_images=True, **options)
    decode = wdsgen.decode(size=(WIDTH, HEIGHT), frames=FRAMES, fps=16, exact=True, flip=True)
    loader, seen = wdsgen.Loader(tmp_path / "set", wdsgen.bucket_batch(2), decode, threads=0), set()
    for batch in (batch for _ in range(3) for batch in loader):
        calls, results = zip(*(denoiser_call(pipeline, clip) for clip in batch["video"]), strict=True)
        states = torch.cat([given["hidden_states"] for given in calls])
        assert_close(batch["condition"], states[:, 4:])
        embeds = None
        assert ("image_embeds" in batch) == (name == "flf2v")
        if name == "flf2v":
            embeds = batch["image_embeds"].flatten(0, 1)
            assert_close(embeds, torch.cat([given["encoder_hidden_states_image"] for given in calls]))
        joined = torch.cat([states[:, :4], batch["condition"]], dim=1)
        result = pipeline.transformer(joined, calls[0]["timestep"].expand(2), batch["text"], embeds)
        assert_close(result.sample, torch.cat(results))
        seen |= {clip.numpy().tobytes() for clip in batch["video"]}
    assert len(seen) > 2


def test_a_picture_is_its_own_last_frame(tmp_path):
    write(tmp_path / "pictures", {"a": {"png": Image.fromarray(grey_noise(1)[0])}})
    wdsgen.encode(tmp_path / "pictures", tmp_path / "set", model=flf2v(), **OPTIONS)
    sample = wdsgen.Dataset(tmp_path / "set")["a"]
    assert sample["condition"].shape == (8, 1, 4, 8) and sample["condition"][:4].all()
    assert torch.equal(*sample["image_embeds"])


def test_an_update_follows_the_option_and_remembers_it(clips, tmp_path):
    def has_last_frame(**options):
        wdsgen.encode(clips, tmp_path / "set", **options)
        return bool(wdsgen.Dataset(tmp_path / "set")["a"]["condition"][3, -1].all())

    pipelines.build("wan_a14b").save_pretrained(tmp_path / "model")
    assert not has_last_frame(model=tmp_path / "model", **OPTIONS)
    assert "last_frame" not in (tmp_path / "set/.wdsgen/manifest.json").read_text()
    assert has_last_frame(update=True, last_frame=True)
    assert has_last_frame(update=True)
    assert not has_last_frame(update=True, last_frame=False)


def test_encoding_in_place_records_the_option_only_where_it_is_given(tmp_path):
    url = write(tmp_path / "set", {"a": {"mp4": video_of(grey_noise(FRAMES))}})
    options = OPTIONS | {"model": pipelines.build("wan_a14b"), "only": "latents"}
    wdsgen.encode(url, **options)
    assert "last_frame" not in (url / ".wdsgen/manifest.json").read_text()
    wdsgen.encode(url, last_frame=True, **options)
    assert wdsgen.Dataset(url)["a"]["condition"][3, -1].all()


@pytest.mark.parametrize("name", ["wan", "wan_i2v", "wan_5b", "ltx", None])
def test_a_model_that_takes_no_last_frame_refuses_it(name, clips, tmp_path):
    model = {"model": pipelines.build(name)} if name else {"vae": shrink}
    with pytest.raises(wdsgen.WdsgenError, match=r"takes no last frame\. Pass --no-last-frame"):
        wdsgen.encode(clips, tmp_path / "set", last_frame=True, **model, **OPTIONS)


def test_a_model_that_needs_the_last_frame_cannot_go_without(clips, tmp_path):
    with pytest.raises(wdsgen.WdsgenError, match="always takes a last frame"):
        wdsgen.encode(clips, tmp_path / "set", model=flf2v(), last_frame=False, **OPTIONS)
