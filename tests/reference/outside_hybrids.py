"""Runs in the reference environment: `outside_hybrids.py FOLDER`.

FOLDER has `tokens.npy`, and a checkpoint `llama` for its tokenizer. This adds tiny hybrids, and transformers' results.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import Lfm2Config, Lfm2ForCausalLM, Qwen3_5Config, Qwen3_5ForConditionalGeneration

COMMON = {
    "vocab_size": 300,
    "max_position_embeddings": 700,
    "initializer_range": 0.1,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


def lfm2():
    layers = ["conv", "full_attention", "full_attention", "conv"]
    return Lfm2ForCausalLM(Lfm2Config(**COMMON, layer_types=layers, block_auto_adjust_ff_dim=False))


def qwen3_5():
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
    text = {
        **COMMON,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "head_dim": 64,
        "rope_parameters": {**rope, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mtp_num_hidden_layers": 1,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    return Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text, vision_config=vision))


def add_drafting_head(path):
    """Qwen3.5's checkpoints have one, which transformers ignores. It adds a graph and an output to the export."""
    weights = load_file(path)
    for name, weight in list(weights.items()):
        if ".layers.1." in name:
            weights[f"mtp.layers.0.{name.split('.layers.1.')[1]}"] = weight.clone()
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        weights[f"mtp.{name}.weight"] = torch.zeros(64)
    weights["mtp.fc.weight"] = torch.randn(64, 128)
    save_file(weights, path, {"format": "pt"})


def vary(model):
    """Gains all begin alike, which would hide a mix-up of two norms. And a state that fades at once would hide all."""
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight += 0.2 * torch.randn_like(weight)
        elif name.endswith("A_log"):
            weight.uniform_(-5, -1)


@torch.no_grad()
def main(folder):
    tokens = torch.from_numpy(np.load(folder / "tokens.npy"))
    found = {}
    for make in (lfm2, qwen3_5):
        name = make.__name__
        torch.manual_seed(0)
        model = make().eval()
        vary(model)
        model.save_pretrained(folder / name)
        for path in (folder / "llama").glob("tokenizer*"):
            shutil.copy(path, folder / name)
        result = model(tokens[None], use_cache=False, output_hidden_states=True)
        found[name] = result.logits[0].numpy()
        found[f"{name} hidden"] = torch.cat(result.hidden_states).numpy()
    add_drafting_head(folder / "qwen3_5" / "model.safetensors")
    np.savez(folder / "results.npz", **found)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]))
