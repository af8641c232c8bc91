"""The variants of each architecture that the converter is checked on: a name, an architecture and its settings."""

import re

from tests.support.architectures import ABSENT, TEXT, long_rope, yarn

FULL, SLIDING = "full_attention", "sliding_attention"


def renamed(*pairs):
    def rename(name):
        return next((re.sub(old, new, name, count=1) for old, new in pairs if re.match(old, name)), name)

    return {"rename": rename}


def without(*keys):
    return dict.fromkeys(keys, ABSENT)


NEW_LLAVA_NAMES = renamed(
    (r"language_model\.lm_head", "lm_head"),
    (r"language_model\.model", "model.language_model"),
    (r"vision_tower\.vision_model", "model.vision_tower"),
    ("multi_modal", "model.multi_modal"),
)
_PHI4 = {"hidden_size": 256, "partial_rotary_factor": 0.75, "rope_scaling": long_rope(24), "tie_word_embeddings": True}
_NEW_LONG_ROPE = long_rope(8, rope_type="longrope", rope_theta=500.0, factor=8.0, partial_rotary_factor=1.0)
_LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
_GEMMA_ROPES = {
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    SLIDING: {"rope_type": "default", "rope_theta": 50.0},
}
_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 175}
_OLD_GEMMA = ("rope_theta", "rope_local_base_freq", "sliding_window_pattern")

TEXT_CASES = {name: (name, {}) for name in TEXT} | {
    "llama without its prefix": ("llama", {"tie_word_embeddings": True, **renamed((r"model\.", ""))}),
    "llama with gelu": ("llama", {"hidden_act": "gelu"}),
    "phi3 with a window": ("phi3", {"rope_scaling": None, "sliding_window": 7, **without("rms_norm_eps")}),
    "phi3 with heads of 96": ("phi3", {"hidden_size": 384, "rope_scaling": long_rope(48, attention_factor=1.1)}),
    "phi3 su": ("phi3", {"rope_scaling": long_rope(8, type="su", original_max_position_embeddings=16)}),
    "phi3 new spelling": ("phi3", {"rope_parameters": _NEW_LONG_ROPE, **without("rope_scaling", "rope_theta")}),
    "phi3 below its threshold": ("phi3", without("original_max_position_embeddings")),
    "phi4 mini": ("phi3", _PHI4),
    "mistral without a window": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mistral with layer types": ("mistral", {"layer_types": [FULL, SLIDING], "head_dim": 16}),
    "qwen2 with its window off": ("qwen2", {"sliding_window": 8, "max_window_layers": 0, **without("rms_norm_eps")}),
    "qwen2 with a late window": ("qwen2", _LATE_WINDOW),
    "qwen3 with layer types": ("qwen3", {**_LATE_WINDOW, "layer_types": [SLIDING, FULL], "attention_bias": True}),
    "qwen3 defaults": ("qwen3", without("head_dim", "rope_theta", "tie_word_embeddings", "rms_norm_eps")),
    "gemma3 scaled rope": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3 new spelling": (
        "gemma3_text",
        {"rope_parameters": _GEMMA_ROPES, "layer_types": [FULL, SLIDING, SLIDING], **without(*_OLD_GEMMA)},
    ),
    "gemma3 defaults": (
        "gemma3_text",
        {"num_hidden_layers": 6, **without(*_OLD_GEMMA, "head_dim", "query_pre_attn_scalar", "tie_word_embeddings")},
    ),
    "gemma3 large with new names": ("gemma3", NEW_LLAVA_NAMES),
    "gemma3 large untied": ("gemma3", {"tie_word_embeddings": False}),
    "gemma3 yarn": ("gemma3_text", {"rope_scaling": yarn(truncate=False)}),
    "smollm3 defaults": (
        "smollm3",
        {"num_hidden_layers": 5, "num_key_value_heads": 4}
        | without("no_rope_layers", "rope_theta", "tie_word_embeddings", "rms_norm_eps"),
    ),
    "smollm3 with an interval": ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}),
    "smollm3 with a window": ("smollm3", _LATE_WINDOW),
    "smollm3 with layer types": ("smollm3", {**_LATE_WINDOW, "layer_types": [SLIDING, FULL]}),
    "smollm3 yarn": ("smollm3", {"rope_scaling": yarn(), "attention_bias": True, "mlp_bias": True}),
    "granite defaults": ("granite", without(*_MULTIPLIERS)),
    "granite with biases": ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "granite 4 without a rope": ("granitemoehybrid", {"position_embedding_type": "nope", "attention_bias": True}),
    "granite 4 new spelling": ("granitemoehybrid", {"layer_types": [FULL] * 2, **without("position_embedding_type")}),
    "yarn as qwen spells it": ("qwen2", {"max_position_embeddings": 175, "rope_scaling": _OLD_YARN}),
    "yarn with its own bounds": ("qwen3", {"rope_scaling": yarn(beta_fast=8, beta_slow=2, truncate=False)}),
    "yarn with an attention factor": ("llama", {"rope_scaling": yarn(attention_factor=0.8, mscale=3)}),
    "yarn with two mscales": ("llama", {"rope_scaling": yarn(mscale=2.0, mscale_all_dim=0.5)}),
    "yarn with an implied factor": ("llama", {"rope_scaling": yarn(factor=None)}),
    "yarn without an original length": ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 3.0}}),
    "yarn new spelling": ("mistral", {"rope_parameters": yarn(rope_theta=300.0), **without("rope_theta")}),
    "gpt2 without its prefix": ("gpt2", {"n_inner": 100, **renamed((r"transformer\.", ""))}),
    "gpt2 scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
    "gpt2 unscaled": ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
}

_SIGLIP = {"model_type": "siglip_vision_model", "image_size": 30, "patch_size": 7}
_LLAVA_DECODERS = ("phi3", "mistral", "gemma3_text", "granite")
VISION_CASES = {
    "idefics3": ("idefics3", {}),
    "idefics3 with 26 patches": ("idefics3", {"vision_config": {"image_size": 52, "patch_size": 2}}),
    "smolvlm with 27 patches": ("smolvlm", {"vision_config": {"image_size": 83, "patch_size": 3}, "scale_factor": 3}),
    "smolvlm with qwen3": ("smolvlm", {"text_config": TEXT["qwen3"]}),
    "llava": ("llava", {}),
    "llava with new names": ("llava", NEW_LLAVA_NAMES),
    "llava with siglip": (
        "llava",
        {"vision_config": _SIGLIP, "vision_feature_layer": -1, "text_config": TEXT["qwen2"]},
    ),
    "llava with gpt2": ("llava", {"text_config": TEXT["gpt2"] | {"tie_word_embeddings": False}}),
    "llava with two states": (
        "llava",
        {"vision_feature_layer": [0, -2], "vision_feature_select_strategy": "full", "multimodal_projector_bias": False},
    ),
} | {f"llava with {name}": ("llava", {"text_config": TEXT[name]}) for name in _LLAVA_DECODERS}

SPEECH_CASES = {
    "whisper": ("whisper", {}),
    "whisper with 128 mels": ("whisper", {"num_mel_bins": 128, "max_source_positions": 50, "encoder_layers": 2}),
    "whisper untied": ("whisper", {"tie_word_embeddings": False, "max_source_positions": 50}),
}
