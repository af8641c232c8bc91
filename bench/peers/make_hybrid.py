"""Runs in the reference environment: `-m bench.peers.make_hybrid NAME FOLDER` writes a checkpoint of random weights."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Lfm2Config, PreTrainedModel, Qwen3_5Config

SPECIAL_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}


def lfm2() -> PreTrainedModel:
    """LFM2-350M's shape."""
    config = Lfm2Config(
        vocab_size=65536,
        hidden_size=1024,
        intermediate_size=4608,
        block_auto_adjust_ff_dim=False,
        num_hidden_layers=16,
        layer_types=["full_attention" if index in (2, 5, 8, 10, 12, 14) else "conv" for index in range(16)],
        num_attention_heads=16,
        num_key_value_heads=8,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
        **SPECIAL_IDS,
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def qwen3_5() -> PreTrainedModel:
    """Qwen3.5-0.8B's shape. The export leaves the vision tower out, so that is tiny."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = {
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "full_attention_interval": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "rope_parameters": {**rope, "mrope_section": [11, 11, 10], "mrope_interleaved": True},
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
        **SPECIAL_IDS,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 1024}
    config = Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    return AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    torch.manual_seed(0)
    {"lfm2": lfm2, "qwen3_5": qwen3_5}[name]().save_pretrained(folder)
