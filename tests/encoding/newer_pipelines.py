"""Tiny pipelines of the picture families whose text or latents need more than the usual handling.

With each comes a function that runs its denoiser on a Loader's batch, as docs/models.md says to.
"""

import diffusers
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from examples.tiny_pipelines import VOCABULARY, WIDTH, t5, tokenizer, vae
from tests.encoding.pipelines import CHAT, QWEN_TOKENS, STATISTICS, flow, language_model

HEADS = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 1}


class Qwen3VLProcessor(transformers.ProcessorMixin):
    """Stands in for Qwen's processor, whose part for videos needs torchvision."""

    __module__ = "transformers"

    def __init__(self, tokenizer=None, chat_template=None):
        super().__init__(tokenizer, chat_template=chat_template)

    def __call__(self, text, images=None, videos=None, audio=None, **options):
        return self.tokenizer([text] if isinstance(text, str) else text, **options)


def processor(template=CHAT):
    return Qwen3VLProcessor(tokenizer(), chat_template=template)


def qwen3_vl(kind, layers):
    rope = {"rope_type": "default", "mrope_section": [2, 2, 4], "rope_theta": 10000.0}
    sides = {"hidden_size": 8, "intermediate_size": 8, "out_hidden_size": WIDTH, "num_position_embeddings": 4}
    config = transformers.Qwen3VLConfig(
        text_config=language_model(layers)
        | {"rope_parameters": rope, "vocab_size": VOCABULARY + len(QWEN_TOKENS)},
        vision_config={"depth": 1, "num_heads": 1, "patch_size": 2, "deepstack_visual_indexes": [], **sides},
    )
    return kind(config)


def qwen_vae():
    return diffusers.AutoencoderKLQwenImage(4, 4, [1, 1, 1, 1], num_res_blocks=1, **STATISTICS)


def flux2_vae():
    autoencoder = vae(diffusers.AutoencoderKLFlux2, batch_norm_eps=0.1)
    autoencoder.bn.running_mean.normal_()
    autoencoder.bn.running_var.uniform_(0.001, 2)
    return autoencoder


def modular(name, **parts):
    kind = getattr(diffusers, name)
    blocks = getattr(diffusers, kind.default_blocks_name)()
    blocks.sub_blocks.pop("prompt_upsampler", None)  # it would rewrite the prompt
    pipeline = kind(blocks=blocks)
    pipeline.update_components(**{key: part for key, part in parts.items() if key in pipeline.components})
    return pipeline


def krea2(layers=(1, 3)):
    transformer = diffusers.Krea2Transformer2DModel(
        in_channels=16,
        num_key_value_heads=1,
        intermediate_size=8,
        timestep_embed_dim=8,
        text_hidden_dim=WIDTH,
        num_text_layers=2,
        text_num_attention_heads=1,
        text_num_key_value_heads=1,
        text_intermediate_size=8,
        axes_dims_rope=(4, 2, 2),
        **HEADS,
    )
    text_encoder = qwen3_vl(transformers.Qwen3VLModel, max(layers or [35]) + 1)
    # The pipeline counts on a template of 34 tokens, and 5 closing ones.
    words = tokenizer()
    pipeline = diffusers.Krea2Pipeline(flow(), qwen_vae(), text_encoder, words, transformer, layers)
    words.add_tokens(
        [pipeline.prompt_template_encode_prefix[32:], pipeline.prompt_template_encode_suffix[2:]]
    )
    return pipeline


def run_krea2(pipeline, batch, latents, time):
    text = batch["text"].unflatten(-1, (pipeline.transformer.config.num_text_layers, -1))
    positions = pipeline.prepare_position_ids(text.shape[1], 2, 4, "cpu")
    return pipeline.transformer(latents, text, time, positions, batch["mask"])[0]


def flux3():
    transformer = diffusers.Flux3Transformer2DModel(
        16, 16, num_single_layers=1, joint_attention_dim=8 * WIDTH, axes_dims_rope=(2, 2, 2, 2), **HEADS
    )
    text_encoder = qwen3_vl(transformers.Qwen3VLForConditionalGeneration, 33)
    parts = {"vae": flux2_vae(), "text_encoder": text_encoder, "tokenizer": processor()}
    return modular("Flux3ModularPipeline", transformer=transformer, scheduler=flow(), **parts)


def qwen_image21():
    transformer = diffusers.QwenImage21Transformer2DModel(
        in_channels=4, out_channels=4, context_in_dim=WIDTH, axes_dims_rope=(4, 2, 2), **HEADS
    )
    autoencoder = diffusers.AutoencoderKLQwenImage21(4, 4, 4, [1] * 5, num_res_blocks=1, **STATISTICS)
    text_encoder = qwen3_vl(transformers.Qwen3VLForConditionalGeneration, 2)
    words = processor()
    words.tokenizer.backend_tokenizer.post_processor = None  # as Qwen's, it adds no tokens of its own
    words.tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    return diffusers.QwenImage21Pipeline(flow(), autoencoder, text_encoder, words, transformer)


def run_qwen_image21(pipeline, batch, latents, time):
    text, mask = batch["text"], batch["mask"]
    is_picture = torch.cat([torch.zeros_like(mask), mask.new_ones(len(mask), latents.shape[1] // 4)], dim=1)
    output = pipeline.transformer(latents, text, time, [[(1, 2, 4)]] * len(text), is_picture, mask)[0]
    return output[:, -latents.shape[1] :]


def anima():
    transformer = diffusers.CosmosTransformer3DModel(
        4,
        4,
        2,
        12,
        1,
        text_embed_dim=WIDTH,
        adaln_lora_dim=4,
        max_size=(4, 16, 16),
        extra_pos_embed_type=None,
        concat_padding_mask=False,
    )
    conditioner = diffusers.AnimaTextConditioner(WIDTH, WIDTH, WIDTH, 1, 2, target_vocab_size=VOCABULARY)
    words = tokenizer()
    words.backend_tokenizer.post_processor = None  # so the empty prompt has no tokens, as with Qwen's
    return modular(
        "AnimaModularPipeline",
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**language_model())),
        tokenizer=words,
        t5_tokenizer=tokenizer(),
        text_conditioner=conditioner,
        transformer=transformer,
        vae=qwen_vae(),
        scheduler=flow(),
    )


def run_anima(pipeline, batch, latents, time):
    text = pipeline.text_conditioner(
        batch["text"], batch["text_t5_ids"], batch["text_t5_mask"], batch["mask"]
    )
    return pipeline.transformer(latents, time, text, padding_mask=torch.zeros(1, 1, 32, 64))[0]


def chroma():
    transformer = diffusers.ChromaTransformer2DModel(
        in_channels=16,
        num_single_layers=1,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(4, 2, 2),
        approximator_hidden_dim=8,
        approximator_layers=1,
        **HEADS,
    )
    return diffusers.ChromaPipeline(
        flow(), vae(scaling_factor=0.4, shift_factor=0.1), t5(), tokenizer(), transformer
    )


def run_chroma(pipeline, batch, latents, time):
    text, positions = batch["text"], pipeline._prepare_latent_image_ids(1, 2, 4, "cpu", torch.float32)
    mask = torch.cat([batch["mask"], batch["mask"].new_ones(latents.shape[:2])], dim=1)
    return pipeline.transformer(latents, text, time, positions, torch.zeros(text.shape[1], 3), mask)[0]


def ernie():
    transformer = diffusers.ErnieImageTransformer2DModel(
        16, 1, 1, 8, in_channels=16, out_channels=16, text_in_dim=WIDTH, rope_axes_dim=(8, 4, 4)
    )
    text_encoder = transformers.MistralModel(transformers.MistralConfig(**language_model()))
    return diffusers.ErnieImagePipeline(transformer, flux2_vae(), text_encoder, tokenizer(), flow())


def run_ernie(pipeline, batch, latents, time):
    return pipeline.transformer(latents, time, batch["text"], batch["mask"].sum(dim=1))[0]


def ideogram4():
    sides = {
        "intermediate_size": 8,
        "adaln_dim": 8,
        "llm_features_dim": 13 * WIDTH,
        "mrope_section": (2, 1, 1),
    }
    denoisers = [diffusers.Ideogram4Transformer2DModel(16, **sides, **HEADS) for _ in range(2)]
    text_encoder = qwen3_vl(transformers.Qwen3VLModel, 36)
    return diffusers.Ideogram4Pipeline(
        flow(), flux2_vae(), text_encoder, tokenizer(chat_template=CHAT), *denoisers
    )


def run_ideogram4(pipeline, batch, latents, time):
    texts = [text[mask] for text, mask in zip(batch["text"], batch["mask"], strict=True)]
    text = pad_sequence(texts, batch_first=True, padding_side="left")
    length = text.shape[1]
    ids = pipeline._prepare_ids(list(map(len, texts)), 2, 4, length, "cpu")
    text = torch.nn.functional.pad(text, (0, 0, 0, latents.shape[1]))
    return pipeline.transformer(torch.nn.functional.pad(latents, (0, 0, length, 0)), time, text, *ids)[0][
        :, length:
    ]


def run_flux3(pipeline, batch, latents, time):
    text = batch["text"]
    positions = pipeline(prompt="", width=64, height=32, num_inference_steps=1).get("img_ids")
    text_positions = torch.cartesian_prod(*map(torch.arange, (1, 1, 1, text.shape[1]))).float()
    return pipeline.transformer(latents, text, time, positions, text_positions)[0]


NEWER = {
    "krea2": (krea2, run_krea2),
    "flux3": (flux3, run_flux3),
    "qwen_image21": (qwen_image21, run_qwen_image21),
    "anima": (anima, run_anima),
    "chroma": (chroma, run_chroma),
    "ernie": (ernie, run_ernie),
    "ideogram4": (ideogram4, run_ideogram4),
}


@torch.no_grad()
def build(name, **options):
    torch.manual_seed(0)
    pipeline = NEWER[name][0](**options)
    pipeline.set_progress_bar_config(disable=True)
    for key, part in pipeline.components.items():
        if isinstance(part, torch.nn.Module):
            part.eval()
        if key == "transformer":  # some start with zeros, under which the text would not matter
            for weight in part.parameters():
                weight.normal_(std=0.3)
    return pipeline
