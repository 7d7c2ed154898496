"""`encode` on a GPU that is too small. The card is simulated, except in the tests marked `gpu`."""

import gc
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import accelerate
import diffusers
import pytest
import torch
import transformers
from diffusers.hooks import apply_group_offloading
from PIL import Image

import wdsgen
from tests.encoding import newer_pipelines
from tests.encoding.card import simulated_card
from tests.encoding.direct import by_origin, cropped, shrink
from tests.encoding.pipelines import build
from tests.encoding.sound_pipelines import build_with_sound
from tests.encoding.test_gpus import assert_alike, gpu
from wdsgen.cli.main import main
from wdsgen.conversion.model_source import IN_TILES
from wdsgen.encoding.models import devices
from wdsgen.encoding.models.contents import model_contents
from wdsgen.encoding.models.pipeline import Pipeline
from wdsgen.encoding.models.vae.decoder import LatentDecoder
from wdsgen.encoding.models.vae.encoder import is_video_vae
from wdsgen.encoding.models.vae.tiling import Tiles
from wdsgen.runtime.gpus import one_gpu_each
from wdsgen.runtime.identity import callable_identity

MB = 1 << 20
VAES = dict.fromkeys(["sd", "flux2", "sana", "qwen_image", "wan", "wan_5b", "hunyuan", "ltx"], build)
VAES |= {"qwen_image21": newer_pipelines.build, "ltx2": build_with_sound, "minimax": build_with_sound}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def encode(*places, **options):
    """The report, and the warnings about the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = wdsgen.encode(*places, model_dtype="float32", **options)
    return report, [str(one.message) for one in caught if "GPU" in str(one.message)]


def save_t5(folder, pipeline, width=2048, layers=8):
    """A T5 of 4 MB in layers, unless it is made larger."""
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=80, d_model=32, d_kv=8, d_ff=width, num_layers=layers, num_heads=2
    )
    transformers.T5EncoderModel(config).save_pretrained(folder)
    return {"text_encoder": folder, "tokenizer": pipeline / "tokenizer"}


def photos(folder, sides):
    folder.mkdir(exist_ok=True)
    for number, side in enumerate(sides):
        Image.effect_mandelbrot((side, side), (-2, -1, number / 50, 1), 30).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"cat {number}")
    return folder


def test_models_that_fit_together_are_sent_once(pictures, pipeline, tmp_path):
    options = save_t5(tmp_path / "t5", pipeline) | {"vae": pipeline, "size": 32, "shard_size": "40KB"}
    with simulated_card() as card:
        report, said = encode(pictures, tmp_path / "set", **options)
    assert report.shards > 1 and not said
    assert 4 * MB < card.uploaded < 4.6 * MB


def test_models_that_do_not_fit_together_swap_for_a_window_and_not_a_batch(pipeline, tmp_path):
    source = photos(tmp_path / "source", [32] * 8)
    options = save_t5(tmp_path / "t5", pipeline) | {"vae": pipeline, "size": 160, "batch_size": 1}
    encode(source, tmp_path / "cpu", **options)
    with simulated_card(6 * MB) as card:
        report, said = encode(source, tmp_path / "set", **options)
    assert not said and IN_TILES not in report.counts
    assert 8 * MB < card.uploaded < 14 * MB  # for the first sample, and then for the window
    assert_alike(tmp_path / "set", tmp_path / "cpu", **CLOSE)


def test_an_encoder_larger_than_the_card_is_partly_offloaded(pictures, pipeline, tmp_path):
    options = save_t5(tmp_path / "t5", pipeline) | {"vae": pipeline, "size": 16, "batch_size": 2}
    encode(pictures, tmp_path / "cpu", **options)
    with simulated_card(3 * MB):
        _, said = encode(pictures, tmp_path / "set", **options)
    assert sum("t5, so some of its layers wait in RAM" in one for one in said) == 1
    assert_alike(tmp_path / "set", tmp_path / "cpu", **CLOSE)


@pytest.mark.parametrize("name", ["sd3", "wan_i2v"])
def test_every_encoder_of_a_pipeline_and_the_teacher_share_a_small_card(pictures, tmp_path, name):
    (built := build(name)).save_pretrained(tmp_path / "model")
    options = {"model": tmp_path / "model", "size": 32, "text_length": 8, "batch_size": 4}
    if name == "sd3":
        config = transformers.Dinov2Config(
            hidden_size=48, num_hidden_layers=8, num_attention_heads=2, image_size=28
        )
        transformers.Dinov2Model(config).save_pretrained(tmp_path / "dino")
        options["teacher"] = tmp_path / "dino"
    encode(pictures, tmp_path / "cpu", **options)
    with simulated_card() as roomy:
        encode(pictures, tmp_path / "roomy", **options | {"batch_size": 1})
    with simulated_card(roomy.peak - built.text_encoder.get_memory_footprint() // 2):
        encode(pictures, tmp_path / "set", **options)
    assert_alike(tmp_path / "set", tmp_path / "cpu", **CLOSE)


def test_weights_that_cannot_fit_are_named(pictures, pipeline, tmp_path):
    options = save_t5(tmp_path / "t5", pipeline)
    with (
        simulated_card(1000),
        pytest.raises(wdsgen.WdsgenError, match=r"no room for .*t5, whose weights take"),
    ):
        encode(pictures, tmp_path / "set", **options)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_only_samples_that_do_not_fit_are_tiled_and_the_set_says_so(tmp_path, capsys, is_in_place):
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8],
        norm_num_groups=4,
        mid_block_add_attention=False,
        sample_size=128,
    ).eval()
    vae.save_pretrained(tmp_path / "vae")
    source, dest = photos(tmp_path / "source", [320, 320]), tmp_path / "set"
    options = {"vae": tmp_path / "vae", "resolutions": [64, 320]}
    if is_in_place:
        wdsgen.convert(source, dest, image_format="png")
    with simulated_card(6 * MB):
        report, said = encode(*([dest] if is_in_place else [source, dest]), **options)
    assert report.counts[IN_TILES] == 2
    assert sum("in tiles" in one for one in said) == 1
    for side in (64, 320):
        vae.use_tiling = side == 320
        for sample in wdsgen.Dataset(dest, resolution=side):
            pixels = cropped(source / f"{sample['caption'][-1]}.png", side, side) * 2 - 1
            torch.testing.assert_close(sample["latents"], vae.encode(pixels)[0].mean[0], **CLOSE)

    # On a larger machine, an update encodes only what is new, and the record lasts.
    photos(tmp_path / "more", [320] * 3).joinpath("2.png").rename(source / "2.png")
    (source / "2.txt").write_text("cat 2")
    assert wdsgen.update(dest).changes["unchanged"] == 2
    main(["inspect", str(dest)])
    assert "in tiles" in capsys.readouterr().out

    with simulated_card(8 * MB), pytest.warns(wdsgen.WdsgenWarning, match="in tiles"):
        assert LatentDecoder(str(tmp_path / "vae"), 4)(torch.zeros(4, 160, 160)).shape == (3, 320, 320)


@pytest.mark.filterwarnings("ignore:A sample of")
@pytest.mark.parametrize("name", VAES)
def test_every_vae_has_the_same_shape_in_tiles_and_is_left_as_it_was(name):
    vae, tiles = VAES[name](name).vae, Tiles()
    pixels = torch.zeros(1, 4 if vae.config.get("in_channels") == 4 else 3, 32, 224)
    pixels = pixels[:, :, None] if is_video_vae(vae) else pixels
    before = model_contents(vae)
    with pytest.raises(RuntimeError), tiles.applied(vae, pixels.shape[1:]):
        raise RuntimeError("MPS backend out of memory")
    assert tiles.shrink()
    with torch.no_grad(), tiles.applied(vae, pixels.shape[1:]) as tiled:
        outputs = [one.encode(pixels)[0] for one in (vae, tiled)]
    whole, in_tiles = (one if torch.is_tensor(one) else one.mode() for one in outputs)
    assert tiles.were_used and whole.shape == in_tiles.shape and not torch.equal(whole, in_tiles)
    assert model_contents(vae) == before


def test_a_vae_that_the_user_has_set_to_tile_is_recorded(pictures, pipeline, tmp_path):
    vae = diffusers.AutoencoderKL.from_pretrained(pipeline / "vae")
    vae.enable_tiling()
    for side, is_tiled in ((32, False), (64, True)):
        wdsgen.encode(pictures, tmp_path / str(side), vae=vae, size=side)
        assert ("tiled" in wdsgen.inspect(tmp_path / str(side))["models"]["vae"]) == is_tiled


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 17.9 GB)",
        "Invalid buffer size: 36.00 GB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
        "miopenStatusAllocFailed",
    ],
)
def test_other_words_for_no_memory_halve_the_batch_and_free_the_failed_one(pictures, tmp_path, message):
    used = []

    def vae(images):
        used.append(card.used)
        circle = [images.new_zeros(MB)]
        if len(images) > 3:
            circle.append(circle)
            raise RuntimeError(message)
        return shrink(images)

    with simulated_card() as card:
        report, said = encode(pictures, tmp_path / "set", vae=lambda images: vae(images), size=16)
    assert report.samples == {"train": 12} and len(said) == 1 and max(used) < MB


def offload(pipeline, how, device):
    for part in (pipeline.text_encoder, pipeline.text_encoder_2, pipeline.vae):
        if how == "model":
            accelerate.cpu_offload_with_hook(part, device)
        elif how == "sequential":
            accelerate.cpu_offload(part, device)
        else:
            apply_group_offloading(part, device, offload_type="leaf_level")


@contextmanager
def real_card(size=None):
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((size or total) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("card", [simulated_card, pytest.param(real_card, marks=[pytest.mark.gpu, NO_GPU])])
@pytest.mark.parametrize("how", ["model", "sequential", "group"])
def test_an_offloaded_pipeline_is_the_same_model_and_is_left_as_it_was(pictures, tmp_path, how, card):
    pipeline = build("sdxl")
    encode(pictures, tmp_path / "plain", model=pipeline, size=32)
    with card():
        offload(pipeline, how, torch.device("cuda", 0))
        weights = lambda: [*pipeline.vae.parameters(), *pipeline.text_encoder_2.parameters()]  # noqa: E731
        places = [weight.device for weight in weights()]
        encode(pictures, tmp_path / "set", model=pipeline, size=32)
        assert [weight.device for weight in weights()] == places
        assert not any(weight.is_inference() for weight in weights())
    assert_alike(tmp_path / "set", tmp_path / "plain", atol=0.01, rtol=0.01)
    plain, offloaded = (wdsgen.inspect(tmp_path / name)["models"] for name in ("plain", "set"))
    assert all(plain[role]["identity"] == offloaded[role]["identity"] for role in ("vae", "text_encoder"))


def test_offloaded_modules_are_told_apart_by_their_weights():
    first, second = (accelerate.cpu_offload(torch.nn.Conv2d(3, 4, 8, 8), "cpu") for _ in range(2))
    assert callable_identity(first) != callable_identity(second)


def test_weights_without_values_are_refused(pictures, tmp_path):
    with pytest.raises(wdsgen.WdsgenError, match="meta device"):
        wdsgen.encode(pictures, tmp_path / "set", vae=torch.nn.Conv2d(3, 4, 8, 8, device="meta"), size=16)


@gpu()
def test_a_real_card_offloads_an_encoder_and_tiles_a_vae(pipeline, tmp_path):
    source = photos(tmp_path / "source", [2048] * 2)
    options = save_t5(tmp_path / "t5", pipeline, width=1 << 17, layers=24) | {"vae": pipeline, "size": 2048}
    with real_card(400 * MB):  # the encoder takes 800 MB
        report, said = encode(source, tmp_path / "small", workers=1, **options)
    assert report.counts[IN_TILES] == 2 and any("wait in RAM" in one for one in said)
    encode(source, tmp_path / "large", workers=1, **options | {"vae": None, "size": None})
    for origin, sample in by_origin(tmp_path / "large").items():
        torch.testing.assert_close(by_origin(tmp_path / "small")[origin]["text"], sample["text"], **CLOSE)


@pytest.mark.parametrize(
    ("hip", "card", "expected"),
    [
        (None, {"major": 7}, torch.float32),
        (None, {"major": 8}, torch.bfloat16),
        ("6.2", {"major": 10, "gcnArchName": "gfx1030"}, torch.float32),
        ("6.2", {"major": 9, "gcnArchName": "gfx90a:sramecc+"}, torch.bfloat16),
    ],
)
def test_bfloat16_is_used_only_where_it_is_not_emulated(monkeypatch, hip, card, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(**card))
    assert devices.default_dtype("bfloat16", torch.device("cuda")) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({"HIP": "2,3", "CUDA": "0,1"}, [2, 3]), ({"ROCR": "4,5"}, [0, 1]), ({"CUDA": "6,7"}, [6, 7])],
)
def test_rocm_workers_get_a_card_each(monkeypatch, variables, expected):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in ("HIP", "ROCR", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    for environment, card in zip(one_gpu_each(), expected, strict=True):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        assert torch.cuda._parse_visible_devices() == [card]


def test_apples_gpu_is_used_unless_gpus_are_hidden(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.default_device().type == "mps"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.default_device().type == "cpu"


def test_an_old_stable_diffusion_config_gets_the_size_that_its_pipeline_corrects_it_to():
    pipeline = build("sd")
    pipeline.unet.register_to_config(sample_size=32, _diffusers_version="0.6.0")
    side = 64 * pipeline.vae_scale_factor
    assert (side, side) in Pipeline(pipeline).default_buckets()
