"""A logit lens: what the model would say next if it stopped after each layer. For a Llama-like checkpoint.

Usage: python examples/logit_lens.py [CHECKPOINT]
"""

import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets NumPy hold the checkpoint's bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import genloop

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
weights = load_file(
    Path(name, "model.safetensors") if Path(name).is_dir() else hf_hub_download(name, "model.safetensors")
)
gain = weights["model.norm.weight"].astype(np.float32)
head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).astype(np.float32)  # [vocab, hidden]
layers = sum(key.endswith(".input_layernorm.weight") for key in weights)

model = genloop.load(name)
seq = model.sequence("The Eiffel Tower is in the city of")
last = min(4, len(seq))


def show(label, tokens):
    print(f"{label:>5}", *(f"{model.decode([token])!r:>14}" for token in tokens))


show("after", seq.tokens[-last:])
for layer in range(layers + 1):
    states = seq.output("hidden_states", layer=layer, last=last)  # [last, hidden]
    if layer < layers:  # the last layer's have been through the norm already
        states = gain * states / np.sqrt((states**2).mean(-1, keepdims=True) + 1e-5)
    show(layer, (states @ head.T).argmax(-1).tolist())
