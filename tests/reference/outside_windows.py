"""Runs in the reference environment: `outside_windows.py FOLDER`. Exports tiny random models that have a window."""

import runpy
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

SIZES = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "sliding_window": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MODELS = {
    "mistral": {},
    "phi3": {"original_max_position_embeddings": 128},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1},
}


def save_checkpoint(name, folder):
    """With the logits of one run with no cache."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder / name)
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).save_pretrained(folder / name)
    tokens = np.random.default_rng(0).integers(3, 300, 60)
    with torch.no_grad():
        logits = model(torch.tensor(tokens[None]), use_cache=False).logits[0]
    np.savez(folder / f"{name}.npz", tokens=tokens, logits=logits)


def run(module, *arguments):
    """In this process, since importing torch takes longer than an export."""
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name in MODELS:
        save_checkpoint(name, root)
        places = ["-i", root / name, "-o", root / f"genai-{name}", "-c", root / "scratch"]
        run("onnxruntime_genai.models.builder", *places, "-p", "fp32", "-e", "cpu", "--extra_options", "hf_token=false")
        for provider in ("cpu", "default"):
            options = ["--dtype", "f32", "--ep", provider, "--runtime", "ort-genai"]
            run("mobius", "build", "--config", root / name, *options, root / f"mobius-{provider}-{name}")
