"""Save a tiny FLUX, SDXL or Wan pipeline with random weights, to try the commands on without a download.

python -m examples.tiny_pipelines flux FOLDER
"""

import argparse

import diffusers
import tokenizers
import torch
import transformers

WIDTH = 16
"""Of every text encoder."""
PAD, START, END = 0, 1, 2
VOCABULARY = 259


def tokenizer(length=512, **options):
    """A token for each byte of the text, between a start and an end token."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", START), ("</s>", END)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", model_max_length=length, **options
    )


def clip(kind=transformers.CLIPTextModel):
    config = transformers.CLIPTextConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        projection_dim=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=PAD,
        bos_token_id=START,
        eos_token_id=END,
    )
    return kind(config)


def t5(width=WIDTH):
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=width, d_kv=8, d_ff=16, num_layers=1, num_heads=1
    )
    return transformers.T5EncoderModel(config)


def vae(kind=diffusers.AutoencoderKL, **config):
    """Shrinks each side 8 times, to 4 channels."""
    return kind(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[4, 4, 4, 4],
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=2,
        mid_block_add_attention=False,
        **config,
    )


def unet(text_width, **config):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        block_out_channels=[8, 8],
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=text_width,
        **config,
    )


def sdxl(**vae_config):
    return diffusers.StableDiffusionXLPipeline(
        vae=vae(scaling_factor=0.13025, **vae_config),
        text_encoder=clip(),
        text_encoder_2=clip(transformers.CLIPTextModelWithProjection),
        tokenizer=tokenizer(77),
        tokenizer_2=tokenizer(77),
        unet=unet(
            2 * WIDTH,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=6 * 4 + WIDTH,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        add_watermarker=False,
    )


def flux():
    return diffusers.FluxPipeline(
        vae=vae(scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=clip(),
        text_encoder_2=t5(),
        tokenizer=tokenizer(77),
        tokenizer_2=tokenizer(),
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=8,
            num_attention_heads=2,
            joint_attention_dim=WIDTH,
            pooled_projection_dim=WIDTH,
            guidance_embeds=True,
            axes_dims_rope=(4, 2, 2),
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def wan_parts(vae_config=None, **transformer_config):
    """The VAE shrinks each side 8 times and the frames 4 times, to 4 channels."""
    statistics = {"latents_mean": [0.5, -0.25, 0.125, 0.0], "latents_std": [2.0, 0.5, 1.5, 3.0]}
    levels = {"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    text = transformers.UMT5Config(
        vocab_size=VOCABULARY, d_model=WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=1
    )
    sizes = {"in_channels": 4, "out_channels": 4, "num_attention_heads": 1, "attention_head_dim": 12}
    return {
        "vae": diffusers.AutoencoderKLWan(z_dim=4, **levels, **statistics, **vae_config or {}),
        "text_encoder": transformers.UMT5EncoderModel(text),
        "tokenizer": tokenizer(),
        "transformer": diffusers.WanTransformer3DModel(
            text_dim=WIDTH, freq_dim=8, ffn_dim=8, num_layers=1, **sizes | transformer_config
        ),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
    }


def wan():
    return diffusers.WanPipeline(**wan_parts())


def main():
    builders = {"flux": flux, "sdxl": sdxl, "wan": wan}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("family", choices=builders)
    parser.add_argument("folder")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    builders[arguments.family]().save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
