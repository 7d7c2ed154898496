"""For each family, a tiny pipeline, and musubi-tuner's caching functions with the same weights.

Its loaders build only full-size models, so these make its classes directly. The VAEs are its own code. Its
own copies of Wan's T5 and CLIP are replaced by transformers' models. Each VAE's posterior is made so narrow
that two draws from it are equal.
"""

import copy
import importlib
import tempfile
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import diffusers
import torch
import transformers

from tests.encoding import newer_pipelines, pipelines
from tests.encoding.single_files import ldm_vae, wan_vae

WAN_TEXT_WIDTH = 4096
CLIP_SIDE = 32
CPU = torch.device("cpu")
LDM = {"resolution": 32, "in_channels": 3, "ch": 32, "out_ch": 3, "ch_mult": [1] * 4, "num_res_blocks": 1}


class Family(NamedTuple):
    short: str
    pipeline: Any
    cache_latents: Callable
    cache_text: Callable
    trainer: type
    controls: int = 0
    has_clips: bool = False
    task: str | None = None
    """The --task with which Wan's training script is run."""
    size: tuple[int, int] = (48, 32)


def module(name):
    return importlib.import_module(f"musubi_tuner.{name}")


def cachers(prefix):
    names = ("cache_latents", "cache_text_encoder_outputs")
    return [module(prefix + name).encode_and_save_batch for name in names]


def without_loading(kind, **attributes):
    made = object.__new__(kind)
    if isinstance(made, torch.nn.Module):
        torch.nn.Module.__init__(made)
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def with_encoder(vae, weights):
    missing = vae.load_state_dict(weights, strict=False).missing_keys
    assert not [key for key in missing if "decoder" not in key and "post_quant" not in key], missing
    return vae.eval()


@torch.no_grad()
def narrow(last_layer):
    half = len(last_layer.bias) // 2
    last_layer.weight[half:], last_layer.bias[half:] = 0, -30


def widen_vae(pipeline, kind=diffusers.AutoencoderKL, latent_channels=4, **config):
    """musubi-tuner's VAEs have 32 groups of channels, and attention."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    sizes = {"block_out_channels": [32] * 4, "layers_per_block": 1, "latent_channels": latent_channels}
    pipeline.vae = vae = kind(**blocks, **sizes, **config).eval()
    narrow(vae.quant_conv or vae.encoder.conv_out)
    if hasattr(vae, "bn"):
        vae.bn.running_mean.normal_()
        vae.bn.running_var.uniform_(0.001, 2)
    return vae


def wan(name, task):
    pipeline, (latents, text) = pipelines.build(name), cachers("wan_")
    config = pipeline.text_encoder.config
    config.d_model = WAN_TEXT_WIDTH
    pipeline.text_encoder = t5 = transformers.UMT5EncoderModel(config).eval()
    vaes, about = module("wan.modules.vae"), pipeline.vae.config
    core = vaes.WanVAE_(4, 4, [1] * 4, 1, temperal_downsample=[False, True, True])
    scale = [torch.tensor(about.latents_mean), 1 / torch.tensor(about.latents_std)]
    core = with_encoder(core, wan_vae(pipeline.vae))
    vae = without_loading(vaes.WanVAE, model=core, scale=scale, dtype=torch.float32, device=CPU)
    with tempfile.TemporaryDirectory() as folder:
        pipeline.tokenizer.save_pretrained(folder)
        words = module("wan.modules.tokenizers").HuggingfaceTokenizer(folder, 512, "whitespace")
    encoder = without_loading(
        module("wan.modules.t5").T5EncoderModel, tokenizer=words, model=lambda ids, mask: t5(ids, mask)[0]
    )
    latents = partial(latents, vae, wan_clip(pipeline) if name == "wan_i2v" else None, name != "wan")
    text = partial(text, encoder, device=CPU, accelerator=None)
    trainer = module("wan_train_network").WanNetworkTrainer
    family = Family("wan", pipeline, latents, text, trainer, has_clips=True, task=task)
    return family._replace(size=(CLIP_SIDE, CLIP_SIDE)) if name == "wan_i2v" else family


def wan_clip(pipeline):
    """It resizes without antialiasing, and the pipeline with it. So the frames have CLIP's own size."""
    config = pipeline.image_encoder.config
    config.image_size, config.patch_size = CLIP_SIDE, 16
    pipeline.image_encoder = encoder = transformers.CLIPVisionModel(config).eval()
    pipeline.image_processor = processor = transformers.CLIPImageProcessorPil(
        size={"height": CLIP_SIDE, "width": CLIP_SIDE}, do_center_crop=False
    )
    mean, std = (torch.tensor(one)[:, None, None] for one in (processor.image_mean, processor.image_std))

    def visual(pixels, use_31_block):
        return encoder(pixels, output_hidden_states=True).hidden_states[-2]

    return without_loading(
        module("wan.modules.clip").CLIPModel,
        device=CPU,
        model=SimpleNamespace(image_size=CLIP_SIDE, visual=visual),
        transforms=SimpleNamespace(transforms=[lambda pixels: (pixels - mean) / std]),
    )


def hunyuan():
    pipeline, (latents, text) = pipelines.build("hunyuan"), cachers("")
    narrow(pipeline.vae.quant_conv)
    vae = module("hunyuan_model.autoencoder_kl_causal_3d").AutoencoderKLCausal3D(
        down_block_types=["DownEncoderBlockCausal3D"] * 4,
        up_block_types=["UpDecoderBlockCausal3D"] * 4,
        block_out_channels=[4] * 4,
        norm_num_groups=2,
    )
    loaders, encoders = module("hunyuan_model.text_encoder"), []
    for suffix, load in (
        ("", partial(loaders.load_text_encoder_1, fp8_llm=False)),
        ("_2", loaders.load_text_encoder_2),
    ):
        model, words = (getattr(pipeline, part + suffix) for part in ("text_encoder", "tokenizer"))
        with (
            mock.patch.object(loaders, "load_text_encoder", return_value=(model, "")),
            mock.patch.object(loaders, "load_tokenizer", return_value=(words, "")),
        ):
            encoders.append(load("", CPU))

    def both(batch):
        for encoder in encoders:
            text(encoder, batch, encoder is encoders[0], None)

    latents = partial(latents, with_encoder(vae, pipeline.vae.state_dict()))
    trainer = module("hv_train_network").HunyuanVideoNetworkTrainer
    return Family("hv", pipeline, latents, both, trainer, has_clips=True)


def kontext():
    pipeline, (latents, text) = pipelines.build("kontext"), cachers("flux_kontext_")
    own = widen_vae(pipeline, use_quant_conv=False, scaling_factor=0.3611, shift_factor=0.1159)
    models = module("flux.flux_models")
    vae = models.AutoEncoder(
        models.AutoEncoderParams(**LDM, z_channels=4, scale_factor=0.3611, shift_factor=0.1159)
    )
    parts = pipeline.tokenizer_2, pipeline.text_encoder_2, pipeline.tokenizer, pipeline.text_encoder
    latents, text = partial(latents, with_encoder(vae, ldm_vae(own))), partial(text, *parts, device=CPU)
    return Family(
        "fk", pipeline, latents, text, module("flux_kontext_train_network").FluxKontextNetworkTrainer, 1
    )


def flux2_vae(pipeline, models, channels):
    own = widen_vae(pipeline, diffusers.AutoencoderKLFlux2, channels)
    weights = {key if key[0] != "q" else f"encoder.{key}": one for key, one in ldm_vae(own).items()}
    return with_encoder(models.AutoEncoder(models.AutoEncoderParams(**LDM, z_channels=channels)), weights)


def flux2(name, short, controls):
    pipeline, (latents, text) = pipelines.build(name), cachers("flux_2_")
    vae, utils = flux2_vae(pipeline, module("flux_2.flux2_models"), 4), module("flux_2.flux2_utils")
    if name == "klein":
        encoder = utils.Qwen3Embedder(pipeline.tokenizer, pipeline.text_encoder)
    else:
        encoder = without_loading(
            utils.Mistral3Embedder, mistral3=pipeline.text_encoder, tokenizer=pipeline.tokenizer
        )
    latents, text = partial(latents, vae, arch_full=name), partial(text, encoder, device=CPU, arch_full=name)
    return Family(
        short, pipeline, latents, text, module("flux_2_train_network").Flux2NetworkTrainer, controls
    )


def qwen_vae(pipeline):
    kind = module("qwen_image.qwen_image_autoencoder_kl").AutoencoderKLQwenImage
    return with_encoder(kind(4, 4, [1] * 4, 1, **pipelines.STATISTICS), pipeline.vae.state_dict())


def qwen(name, short, controls):
    pipeline, (latents, text) = pipelines.build(name), cachers("qwen_image_")
    parts = pipeline.tokenizer, pipeline.text_encoder, pipeline.processor if controls else None, "edit-2509"
    latents = partial(latents, qwen_vae(pipeline), is_layered=False)
    text = partial(text, *parts, device=CPU, accelerator=None)
    return Family(
        short, pipeline, latents, text, module("qwen_image_train_network").QwenImageNetworkTrainer, controls
    )


def z_image():
    pipeline, (latents, text) = pipelines.build("z_image"), cachers("zimage_")
    own = widen_vae(pipeline, scaling_factor=0.3611, shift_factor=0.1159)
    vae = module("zimage.zimage_autoencoder").AutoencoderKL(block_out_channels=[32] * 4)
    latents = partial(latents, with_encoder(vae, own.state_dict()))
    text = partial(text, pipeline.tokenizer, pipeline.text_encoder, device=CPU)
    return Family("zi", pipeline, latents, text, module("zimage_train_network").ZImageNetworkTrainer)


def krea2():
    pipeline, (latents, text) = newer_pipelines.build("krea2"), cachers("krea2_")

    def with_positions(model, given, named):
        """transformers 4.57, which musubi-tuner requires, gives padding no positions. Later ones do."""
        return given, named | {
            "position_ids": (named["attention_mask"].cumsum(-1) - 1).clamp(min=0).expand(3, -1, -1)
        }

    model = copy.deepcopy(pipeline.text_encoder)
    model.register_forward_pre_hook(with_positions, with_kwargs=True)
    parts = model, pipeline.tokenizer, pipeline.tokenizer
    encoder = module("krea2.krea2_encoder").Qwen3VLConditioner(
        *parts, 512, pipeline.text_encoder_select_layers
    )
    latents, text = partial(latents, qwen_vae(pipeline)), partial(text, encoder)
    return Family("kr2", pipeline, latents, text, module("krea2_train_network").Krea2NetworkTrainer)


def ideogram4():
    pipeline, (latents, text) = newer_pipelines.build("ideogram4"), cachers("ideogram4_")
    vae = flux2_vae(pipeline, module("ideogram4.ideogram4_autoencoder"), 32)
    options = {"cache_dtype_name": "float32", "validate_caption_structure": False, "warn_only": False}
    text = partial(text, pipeline.tokenizer, pipeline.text_encoder, device=CPU, **options)
    trainer = module("ideogram4_train_network").Ideogram4NetworkTrainer
    return Family("i4", pipeline, partial(latents, vae), text, trainer)


FAMILIES = {
    "wan": partial(wan, "wan", "t2v-1.3B"),
    "wan-i2v-a14b": partial(wan, "wan_a14b", "i2v-A14B"),
    "wan-i2v-14b": partial(wan, "wan_i2v", None),
    "hunyuan": hunyuan,
    "kontext": kontext,
    "flux2": partial(flux2, "flux2", "f2d", 0),
    "klein": partial(flux2, "klein", "f2k4b", 2),
    "qwen-image": partial(qwen, "qwen_image", "qi", 0),
    "qwen-image-edit-plus": partial(qwen, "qwen_edit_plus", "qie", 2),
    "z-image": z_image,
    "krea2": krea2,
    "ideogram4": ideogram4,
}
