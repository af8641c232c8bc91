"""Runs in the reference environment: `outside_kinds.py FOLDER`.

FOLDER has tiny checkpoints and `tokens.npy`. This adds a hybrid checkpoint, a PEFT adapter for each other one, and
transformers' results for all of them.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM, Lfm2Config


def results(model, tokens):
    """Each row is from a run of its own, since a long rope's tables depend on the length."""
    runs = [model(tokens[None, : n + 1], use_cache=False, output_hidden_states=True) for n in range(len(tokens))]
    return np.stack([run.logits[0, -1] for run in runs]), runs[-1].hidden_states[-1][0, -1].numpy()


def write_hybrid(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
    layers = {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}
    config = Lfm2Config(vocab_size=300, max_position_embeddings=700, initializer_range=0.15, **sizes, **layers)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "lfm2")
    for path in (folder / "llama").glob("tokenizer*"):
        shutil.copy(path, folder / "lfm2")


def main(folder):
    tokens, found = torch.from_numpy(np.load(folder / "tokens.npy")), {}
    write_hybrid(folder)
    for name in sorted(path.name for path in folder.iterdir() if path.is_dir()):
        model = AutoModelForCausalLM.from_pretrained(folder / name, dtype=torch.float32).eval()
        found[name], found[f"{name} hidden"] = results(model, tokens)
        if name != "lfm2":
            patterns = {"rank_pattern": {"o_proj": 2}, "alpha_pattern": {"down_proj": 1, "c_fc": 5}}
            config = peft.LoraConfig(
                r=4, lora_alpha=3, target_modules="all-linear", init_lora_weights=False, **patterns
            )
            adapted = peft.get_peft_model(model, config).eval()
            adapted.save_pretrained(folder / f"{name}-adapter")
            found[f"{name} adapted"], _ = results(adapted, tokens)
    np.savez(folder / "results.npz", **found)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.no_grad():
        main(Path(sys.argv[1]))
