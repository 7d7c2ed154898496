"""A tiny pipeline of each family that makes sound, with random weights and the real rates."""

import diffusers
import torch
import transformers

from examples.tiny_pipelines import VOCABULARY, WIDTH, tokenizer
from tests.encoding.pipelines import QWEN_TOKENS, STATISTICS, flow, language_model


def ltx2(separate=False):
    levels = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 5}
    levels |= {"decoder_block_out_channels": (16, 32, 64), "decoder_layers_per_block": (1,) * 4}
    ratios = {"spatial_compression_ratio": 32, "temporal_compression_ratio": 8}
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=8, scaling_factor=0.7, decoder_spatial_padding_mode="zeros", **levels, **ratios
    )
    audio_vae = diffusers.AutoencoderKLLTX2Audio(base_channels=32, latent_channels=2, num_res_blocks=1)
    for one in (vae, audio_vae):
        one.latents_mean.normal_()
        one.latents_std.uniform_(0.5, 2)
    widths = {"video": 12, "audio": 8} if separate else {"video": WIDTH, "audio": WIDTH}
    settings = {}
    for name, width in widths.items():
        sizes = {"num_attention_heads": 1, "attention_head_dim": width, "num_layers": 1}
        settings |= {f"{name}_connector_{key}": value for key, value in sizes.items()}
        settings[f"{name}_hidden_dim"] = width
    connectors = diffusers.LTX2TextConnectors(
        WIDTH, 3, per_modality_projections=separate, proj_bias=separate, **settings
    )
    transformer = diffusers.LTX2VideoTransformer3DModel(
        in_channels=8,
        out_channels=8,
        num_attention_heads=1,
        attention_head_dim=12,
        cross_attention_dim=12,
        audio_in_channels=32,
        audio_out_channels=32,
        audio_num_attention_heads=1,
        audio_attention_head_dim=8,
        audio_cross_attention_dim=8,
        num_layers=1,
        caption_channels=WIDTH,
        use_prompt_embeddings=not separate,
    )
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=language_model(), vision_config=vision | {"image_size": 16}, mm_tokens_per_image=1
    )
    gemma = transformers.Gemma3ForConditionalGeneration(config)
    return diffusers.LTX2Pipeline(flow(), vae, audio_vae, gemma, tokenizer(), connectors, transformer, None)


def ltx2_3():
    """Later versions project the text separately for video and for audio."""
    return ltx2(separate=True)


class StillProcessor(transformers.Qwen3VLProcessor):
    """Qwen's own processor without its part for videos, which needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, **_):
        self.image_token, self.video_token = QWEN_TOKENS[:2]
        self.image_token_id, self.video_token_id = tokenizer.convert_tokens_to_ids(QWEN_TOKENS[:2])
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer)


def minimax():
    vae = diffusers.AutoencoderKLMiniMaxH3(
        latent_channels=4,
        block_out_channels=(4,) * 6,
        layers_per_block=1,
        norm_num_groups=2,
        decoder_num_layers=1,
        decoder_num_attention_heads=1,
        decoder_attention_head_dim=8,
        **STATISTICS,
    )
    audio_vae = diffusers.AutoencoderKLMiniMaxH3Audio(
        encoder_dim=2,
        latent_dim=16,
        latent_channels=4,
        num_attention_heads=2,
        decoder_dim=128,
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        **{name: values[::-1] for name, values in STATISTICS.items()},
    )
    rope = {"rope_type": "default", "mrope_section": [2, 2, 4], "rope_theta": 10000.0}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": WIDTH}
    config = transformers.Qwen3VLConfig(
        text_config=language_model(51) | {"rope_parameters": rope, "vocab_size": VOCABULARY + 4},
        vision_config=vision | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4},
    )
    transformer = diffusers.MiniMaxH3Transformer3DModel(
        num_attention_heads=1,
        attention_head_dim=16,
        hidden_size=16,
        num_layers=1,
        num_refiner_layers=1,
        ffn_dim=16,
        in_channels=4,
        audio_in_channels=4,
        text_dim=WIDTH,
        time_embed_hidden_dim=16,
        time_embed_dim=16,
        rope_freq_dim=2,
    )
    words = tokenizer(extra_special_tokens=QWEN_TOKENS)
    pipeline = diffusers.MiniMaxH3ModularPipeline()
    pipeline.update_components(
        vae=vae,
        audio_vae=audio_vae,
        text_encoder=transformers.Qwen3VLForConditionalGeneration(config),
        tokenizer=words,
        processor=StillProcessor(transformers.Qwen2VLImageProcessorPil(), words),
        transformer=transformer,
        scheduler=diffusers.MiniMaxH3Scheduler(),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(),
    )
    return pipeline


SOUND_BUILDERS = {builder.__name__: builder for builder in (ltx2, ltx2_3, minimax)}


def build_with_sound(name):
    torch.manual_seed(0)
    pipeline = SOUND_BUILDERS[name]()
    pipeline.set_progress_bar_config(disable=True)
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval().requires_grad_(False)
    return pipeline
