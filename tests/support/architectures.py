"""Tiny random checkpoints of every architecture that the converter knows, as transformers would save them."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support import pipelines
from tests.support.tiny import BOS, CONFIG, EOS, write_tokenizer
from tests.support.weights import text_weights


def long_rope(pairs, **more):
    short, long = np.linspace(1, 1.5, pairs).tolist(), np.linspace(1.2, 9, pairs).tolist()
    return {"type": "longrope", "short_factor": short, "long_factor": long, **more}


def yarn(**more):
    return {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 175, **more}


_GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.17, "residual_multiplier": 0.6, "logits_scaling": 1.5}
TEXT = {
    "llama": CONFIG,
    "phi3": CONFIG | {"model_type": "phi3", "original_max_position_embeddings": 16, "rope_scaling": long_rope(8)},
    "mistral": CONFIG | {"model_type": "mistral", "sliding_window": 8},
    "qwen2": CONFIG | {"model_type": "qwen2", "rope_theta": 1e6},
    "qwen3": CONFIG | {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "gemma3_text": CONFIG
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": 8,
        "sliding_window_pattern": 2,
        "rope_theta": 1e6,
        "rope_local_base_freq": 100.0,
        "tie_word_embeddings": True,
    },
    "smollm3": CONFIG | {"model_type": "smollm3", "no_rope_layers": [1, 0], "pad_token_id": 0},
    "granite": CONFIG | _GRANITE | {"model_type": "granite"},
    "granitemoehybrid": CONFIG
    | _GRANITE
    | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 96,
        "position_embedding_type": "rope",
        "tie_word_embeddings": True,
    },
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": 300,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 700,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    },
}
TEXT["gemma3"] = {
    "model_type": "gemma3",
    "text_config": TEXT["gemma3_text"] | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 8,
        "patch_size": 2,
        "vision_use_head": False,
    },
    "mm_tokens_per_image": 4,
    "eos_token_id": EOS,
}
PIPELINES = {
    "idefics3": pipelines.idefics3,
    "smolvlm": pipelines.smolvlm,
    "llava": pipelines.llava,
    "whisper": pipelines.whisper,
}
ABSENT = object()  # as a setting's value, leaves it out of config.json


def write_architecture(folder, name, *, seed=0, rename=None, **settings):
    """A transformers folder. `settings` replace entries of config.json, and `rename` maps each tensor's name.

    Phi-3's long rope starts past 16 tokens, and Mistral's and Gemma's windows are 8 wide. A vision model's
    `text_config` may be any flat config of TEXT, and entries of its `vision_config` replace those of the tiny one.
    """
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    if name in TEXT:
        config = {key: value for key, value in (TEXT[name] | settings).items() if value is not ABSENT}
        weights = text_weights(rng, config)
        write_tokenizer(folder)
    else:
        config, weights = PIPELINES[name](folder, rng, settings)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {(rename or str)(name): np.ascontiguousarray(weight, np.float32) for name, weight in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
