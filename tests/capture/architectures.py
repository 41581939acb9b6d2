"""Tiny transformers models with random weights, by model type, and inputs for each."""

import torch
import transformers as hf

SIZES = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
TEXT = SIZES | dict(vocab_size=50, pad_token_id=0, bos_token_id=1, eos_token_id=2)
GROUPED = TEXT | dict(num_key_value_heads=1, head_dim=8)
EXPERTS = GROUPED | dict(num_experts_per_tok=2, moe_intermediate_size=16)
VISION = SIZES | dict(image_size=32, patch_size=8)
T5 = dict(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
PAIRED = dict(vocab_size=50, d_model=16, pad_token_id=0, bos_token_id=1, eos_token_id=2) | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in dict(layers=2, attention_heads=2, ffn_dim=32).items()
}
SPEECH = SIZES | dict(
    conv_dim=(8, 8), conv_stride=(4, 2), conv_kernel=(8, 3), num_conv_pos_embedding_groups=2
)


def tokens():
    return {"input_ids": torch.randint(3, 50, (2, 8))}


def padded():
    return tokens() | {"attention_mask": torch.tensor([[1] * 8, [1] * 5 + [0] * 3])}


def pixels():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def decoded():
    return {"decoder_input_ids": torch.randint(3, 50, (2, 4))}


def waves():
    return {"input_values": torch.randn(2, 200)}


def spectra():
    return {"input_features": torch.randn(2, 8, 20)}


ARCHITECTURES = {
    # Text encoders
    "bert": (TEXT, padded),
    "roberta": (TEXT, padded),
    "distilbert": (dict(vocab_size=50, dim=16, hidden_dim=32, n_layers=2, n_heads=2), padded),
    "albert": (TEXT | dict(embedding_size=8), padded),
    "deberta-v2": (TEXT | dict(relative_attention=True, pos_att_type=["c2p", "p2c"]), padded),
    "modernbert": (TEXT | dict(cls_token_id=1, sep_token_id=2), padded),
    "longformer": (TEXT | dict(attention_window=4), padded),
    # Decoders
    "gpt2": (TEXT, padded),
    "gpt_neox": (TEXT, padded),
    "bloom": (dict(vocab_size=50, hidden_size=16, n_layer=2, n_head=2), padded),
    "opt": (TEXT | dict(ffn_dim=32, word_embed_proj_dim=16), padded),
    "llama": (GROUPED, padded),
    "gemma2": (GROUPED | dict(sliding_window=4), padded),
    "qwen3": (GROUPED, padded),
    # Mixtures of experts
    "mixtral": (GROUPED | dict(num_local_experts=4), padded),
    "qwen3_moe": (EXPERTS | dict(num_experts=4), padded),
    "switch_transformers": (
        T5 | dict(num_experts=2, num_decoder_layers=2, num_sparse_encoder_layers=1),
        padded,
        decoded,
    ),
    # State spaces and recurrences
    "mamba": (dict(vocab_size=50, hidden_size=16, state_size=4, num_hidden_layers=2), tokens),
    "mamba2": (
        dict(vocab_size=50, hidden_size=16, state_size=4, num_hidden_layers=2)
        | dict(num_heads=4, head_dim=8, n_groups=1, chunk_size=4),
        tokens,
    ),
    "rwkv": (dict(vocab_size=50, hidden_size=16, num_hidden_layers=2), tokens),
    # Encoder-decoders
    "t5": (T5, padded, decoded),
    "bart": (PAIRED, padded, decoded),
    # Vision
    "vit": (VISION, pixels),
    "dinov2": (VISION, pixels),
    "resnet": (dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]), pixels),
    "convnext": (dict(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]), pixels),
    "swin": (
        dict(image_size=32, embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=4),
        pixels,
    ),
    "mobilenet_v2": (dict(depth_multiplier=0.1, image_size=32), pixels),
    "clip": (dict(text_config=TEXT, vision_config=VISION, projection_dim=8), padded, pixels),
    # Audio
    "wav2vec2": (SPEECH, waves),
    "hubert": (SPEECH, waves),
    "whisper": (
        PAIRED | dict(num_mel_bins=8, max_source_positions=10, decoder_start_token_id=1),
        spectra,
        decoded,
    ),
}


def build(name, auto=hf.AutoModel, **settings):
    config, *makers = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = auto.from_config(hf.AutoConfig.for_model(name, **config), **settings)
    return model.eval(), {key: value for make in makers for key, value in make().items()}
