"""A tiny pipeline of each family, with random weights.

Each VAE's config also has the numbers that its pipeline ignores, so that using one of them is caught.
"""

import diffusers
import torch
import transformers

from examples import tiny_pipelines
from examples.tiny_pipelines import VOCABULARY, WIDTH, clip, t5, tokenizer, unet, vae

STATISTICS = {"latents_mean": [0.5, -0.25, 0.125, 0.0], "latents_std": [2.0, 0.5, 1.5, 3.0]}
EVERY_NUMBER = {"scaling_factor": 0.4, "shift_factor": 0.1, **STATISTICS}
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
CHAT = (
    "{% for message in messages %}[{{ message.role }}]"
    "{{ message.content if message.content is string else message.content[0].text }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}{% if enable_thinking %}[think]{% endif %}"
)


def language_model(layers=2):
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 8,
        "num_hidden_layers": layers,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": WIDTH,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def flow():
    return diffusers.FlowMatchEulerDiscreteScheduler()


def gemma():
    return transformers.Gemma2Model(transformers.Gemma2Config(**language_model()))


def sd():
    return diffusers.StableDiffusionPipeline(
        vae(**EVERY_NUMBER),
        clip(),
        tokenizer(77),
        unet(WIDTH),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def sdxl():
    return tiny_pipelines.sdxl(shift_factor=0.1)


def playground():
    """SDXL with statistics for each channel, and a null that is not zeros."""
    pipeline = tiny_pipelines.sdxl(**STATISTICS)
    pipeline.register_to_config(force_zeros_for_empty_prompt=False)
    return pipeline


def sd3():
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=40,
        caption_projection_dim=8,
        pooled_projection_dim=2 * WIDTH,
    )
    first, second = (clip(transformers.CLIPTextModelWithProjection) for _ in range(2))
    texts = first, tokenizer(77), second, tokenizer(77), t5(40), tokenizer()
    return diffusers.StableDiffusion3Pipeline(transformer, flow(), vae(**EVERY_NUMBER), *texts)


def _flux2(kind, text_encoder):
    autoencoder = vae(diffusers.AutoencoderKLFlux2)
    autoencoder.bn.running_mean.normal_()
    autoencoder.bn.running_var.uniform_(0.001, 2)
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=3 * WIDTH,
        axes_dims_rope=(2, 2, 2, 2),
        guidance_embeds=kind is diffusers.Flux2Pipeline,
    )
    return kind(flow(), autoencoder, text_encoder, tokenizer(chat_template=CHAT), transformer)


def flux2():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Mistral3Config(
        text_config={"model_type": "mistral", **language_model(31)},
        vision_config={"model_type": "pixtral", "image_size": 28, **vision},
    )
    return _flux2(diffusers.Flux2Pipeline, transformers.Mistral3ForConditionalGeneration(config))


def klein():
    config = transformers.Qwen3Config(**language_model(28))
    return _flux2(diffusers.Flux2KleinPipeline, transformers.Qwen3ForCausalLM(config))


class PictureProcessor(transformers.Qwen2VLProcessor):
    """Qwen's own processor without its part for videos, which needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None):
        self.image_token, self.video_token = QWEN_TOKENS[:2]
        self.image_token_id, self.video_token_id = tokenizer.convert_tokens_to_ids(QWEN_TOKENS[:2])
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer)


def _qwen_parts():
    rope = {"rope_type": "default", "mrope_section": [2, 2, 4], "rope_theta": 10000.0}
    config = transformers.Qwen2_5_VLConfig(
        text_config=language_model() | {"rope_parameters": rope, "vocab_size": VOCABULARY + 4},
        image_token_id=VOCABULARY,
        video_token_id=VOCABULARY + 1,
        vision_start_token_id=VOCABULARY + 2,
        vision_end_token_id=VOCABULARY + 3,
        vision_config={
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 1,
            "out_hidden_size": WIDTH,
        },
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(4, 2, 2),
    )
    autoencoder = diffusers.AutoencoderKLQwenImage(4, 4, [1, 1, 1, 1], num_res_blocks=1, **STATISTICS)
    text_encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return {"scheduler": flow(), "vae": autoencoder, "text_encoder": text_encoder, "transformer": transformer}


def qwen_image():
    return diffusers.QwenImagePipeline(tokenizer=tokenizer(), **_qwen_parts())


def qwen_edit(kind=diffusers.QwenImageEditPipeline):
    words = tokenizer()
    words.add_tokens(QWEN_TOKENS, special_tokens=True)
    # It shrinks what it is given to a few tokens.
    pictures = transformers.Qwen2VLImageProcessorPil(min_pixels=56**2, max_pixels=112**2)
    return kind(tokenizer=words, processor=PictureProcessor(pictures, words), **_qwen_parts())


def qwen_edit_plus():
    return qwen_edit(diffusers.QwenImageEditPlusPipeline)


def kontext():
    return diffusers.FluxKontextPipeline(**tiny_pipelines.flux().components)


def sana():
    levels = {"block_types": "ResBlock", "block_out_channels": (8,) * 4, "layers_per_block": (1,) * 4}
    levels["qkv_multiscales"] = ((),) * 4
    sides = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in levels.items()}
    transformer = diffusers.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=4,
        num_layers=1,
        num_cross_attention_heads=2,
        cross_attention_head_dim=4,
        cross_attention_dim=8,
        caption_channels=WIDTH,
        sample_size=8,
    )
    autoencoder = diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.41, **sides)
    return diffusers.SanaPipeline(tokenizer(), gemma(), autoencoder, transformer, flow())


def pixart():
    transformer = diffusers.PixArtTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=6,
        num_layers=1,
        cross_attention_dim=12,
        sample_size=8,
        caption_channels=WIDTH,
    )
    scheduler = diffusers.DDIMScheduler()
    return diffusers.PixArtSigmaPipeline(tokenizer(), t5(), vae(**EVERY_NUMBER), transformer, scheduler)


def z_image():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=16,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=1,
        n_kv_heads=1,
        cap_feat_dim=WIDTH,
        axes_dims=[8, 4, 4],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)  # they start as torch.empty
    text_encoder = transformers.Qwen3Model(transformers.Qwen3Config(**language_model()))
    words = tokenizer(chat_template=CHAT)
    return diffusers.ZImagePipeline(flow(), vae(**EVERY_NUMBER), text_encoder, words, transformer)


def lumina2():
    transformer = diffusers.Lumina2Transformer2DModel(
        sample_size=8,
        in_channels=4,
        hidden_size=8,
        num_layers=1,
        num_refiner_layers=1,
        num_attention_heads=1,
        num_kv_heads=1,
        multiple_of=8,
        axes_dim_rope=(4, 2, 2),
        cap_feat_dim=WIDTH,
    )
    return diffusers.Lumina2Pipeline(transformer, flow(), vae(**EVERY_NUMBER), gemma(), tokenizer())


def wan_i2v(**denoiser):
    """Wan 2.1's, which shows the first frame to CLIP too."""
    sides = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
    config = transformers.CLIPVisionConfig(num_hidden_layers=2, num_attention_heads=1, **sides)
    return diffusers.WanImageToVideoPipeline(
        **tiny_pipelines.wan_parts(in_channels=12, image_dim=8, added_kv_proj_dim=12, **denoiser),
        image_encoder=transformers.CLIPVisionModel(config),
        image_processor=transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
    )


def wan_a14b():
    parts = tiny_pipelines.wan_parts(in_channels=12)
    return diffusers.WanImageToVideoPipeline(**parts, transformer_2=parts["transformer"], boundary_ratio=0.9)


def wan_5b():
    """Saved as a `WanPipeline`, like the real one. Its VAE shrinks each side 16 times."""
    folding = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    parts = tiny_pipelines.wan_parts(vae_config=folding | {"is_residual": True})
    return diffusers.WanPipeline(**parts, expand_timesteps=True)


def hunyuan():
    autoencoder = diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
    )
    transformer = diffusers.HunyuanVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=1,
        attention_head_dim=8,
        num_layers=1,
        num_single_layers=1,
        num_refiner_layers=1,
        text_embed_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        rope_axes_dim=(4, 2, 2),
    )
    llama = transformers.LlamaModel(transformers.LlamaConfig(**language_model(3)))
    # With a token for each byte, the pipeline's template would leave no room for the caption.
    words = tokenizer()
    template = diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video.DEFAULT_PROMPT_TEMPLATE["template"]
    words.add_tokens([template.partition("{}")[0][93:]])
    llama.resize_token_embeddings(len(words), mean_resizing=False)
    return diffusers.HunyuanVideoPipeline(
        llama, words, transformer, autoencoder, flow(), clip(), tokenizer(77)
    )


def ltx():
    levels = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 5}
    levels |= {f"decoder_{name}": value for name, value in levels.items()}
    autoencoder = diffusers.AutoencoderKLLTXVideo(
        latent_channels=4, scaling_factor=0.7, timestep_conditioning=True, **levels
    )
    autoencoder.latents_mean.normal_()
    autoencoder.latents_std.uniform_(0.5, 2)
    transformer = diffusers.LTXVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=1,
        attention_head_dim=12,
        cross_attention_dim=12,
        num_layers=1,
        caption_channels=WIDTH,
    )
    return diffusers.LTXPipeline(flow(), autoencoder, t5(), tokenizer(), transformer)


EDITORS = {builder.__name__: builder for builder in (kontext, qwen_edit, qwen_edit_plus)}
VIDEO_BUILDERS = {
    builder.__name__: builder for builder in (tiny_pipelines.wan, wan_i2v, wan_a14b, wan_5b, hunyuan, ltx)
}
BUILDERS = {
    builder.__name__: builder
    for builder in (
        sd,
        sdxl,
        playground,
        sd3,
        tiny_pipelines.flux,
        flux2,
        klein,
        qwen_image,
        sana,
        pixart,
        z_image,
        lumina2,
    )
}


def build(name):
    torch.manual_seed(0)
    pipeline = (BUILDERS | EDITORS | VIDEO_BUILDERS)[name]()
    pipeline.set_progress_bar_config(disable=True)
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    return pipeline
