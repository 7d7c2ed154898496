"""Tiny models of sd-scripts' own classes, and diffusers pipelines with the same encoders for wdsgen."""

import json
import string

import diffusers
import torch
import transformers
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from library import flux_models, original_unet, sdxl_original_unet

from examples import tiny_pipelines as tiny


def save_tokenizers(folder):
    """Saves them under the names that --tokenizer_cache_dir looks for, and returns them."""
    letters = "!," + string.ascii_lowercase + string.digits
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    first = transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)
    second = transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77, pad_token="!")
    core = tiny.tokenizer().backend_tokenizer
    t5 = transformers.T5TokenizerFast(tokenizer_object=core, extra_ids=0, unk_token="<pad>")
    first.save_pretrained(folder / "openai_clip-vit-large-patch14")
    second.save_pretrained(folder / "laion_CLIP-ViT-bigG-14-laion2B-39B-b160k")
    t5.save_pretrained(folder / "google_t5-v1_1-xxl")
    return first, second, t5


def _clip(tokenizer, width, kind=transformers.CLIPTextModel):
    # sd-scripts takes layer 11 of SDXL's first encoder, which is the penultimate only if there are 12.
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "projection_dim"), width)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    layers = {"num_hidden_layers": 12, "num_attention_heads": 2}
    return kind(transformers.CLIPTextConfig(vocab_size=len(tokenizer), **sizes, **ids, **layers)).eval()


def _without_variance(layer):
    """Both sides sample latents with their own noise, so the VAE is given next to none."""
    half = len(layer.bias) // 2
    layer.weight.data[half:], layer.bias.data[half:] = 0, -30


def _vae(scale):
    vae = tiny.vae(scaling_factor=scale)
    _without_variance(vae.quant_conv)
    return vae


def sd(first, second, t5):
    """The pipeline, and what the trainer's `load_target_model` returns."""
    vae, encoder = _vae(0.18215), _clip(first, 16)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(
        vae, encoder, first, tiny.unet(16), scheduler, None, None, requires_safety_checker=False
    )
    vars(original_unet).update(BLOCK_OUT_CHANNELS=(32,) * 4, TIMESTEP_INPUT_DIM=32, TIME_EMBED_DIM=128)
    return pipeline, ("sd_v1", encoder, vae, original_unet.UNet2DConditionModel(8, 2, 16))


def sdxl(first, second, t5):
    vae = _vae(0.13025)
    encoders = [_clip(first, 8), _clip(second, 24, transformers.CLIPTextModelWithProjection)]
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionXLPipeline(vae, *encoders, first, second, tiny.unet(32), scheduler)
    vars(sdxl_original_unet).update(MODEL_CHANNELS=32, TIME_EMBED_DIM=128, ADM_IN_CHANNELS=6 * 256 + 24)
    unet = sdxl_original_unet.SdxlUNet2DConditionModel()
    for name, module in list(unet.named_modules()):
        if name.endswith("attn2"):  # the text's width is a literal in its source
            module.to_k, module.to_v = (torch.nn.Linear(32, module.to_k.out_features) for _ in range(2))
    return pipeline, ("sdxl_base_v1-0", encoders, vae, unet)


def flux(first, second, t5):
    ae = flux_models.AutoEncoder(flux_models.AutoEncoderParams(64, 3, 32, 3, [1] * 4, 1, 16, 0.3611, 0.1159))
    _without_variance(ae.encoder.conv_out)
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[32] * 4,
        latent_channels=16,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    vae.load_state_dict(convert_ldm_vae_checkpoint(ae.state_dict(), vae.config))
    encoders = [_clip(first, 16), tiny.t5().eval()]
    parts = {"vae": vae, "tokenizer": first, "tokenizer_2": t5}
    parts |= {"text_encoder": encoders[0], "text_encoder_2": encoders[1]}
    pipeline = diffusers.FluxPipeline(**tiny.flux().components | parts)
    model = flux_models.Flux(flux_models.FluxParams(64, 16, 16, 16, 1, 2, 1, 1, [4, 2, 2], 10000, True, True))
    return pipeline, ("flux1", encoders, ae, model.to(torch.float32))
