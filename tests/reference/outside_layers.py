"""Runs where transformers is: `outside_layers.py TASK FOLDER RESULT.npy`, with the argument as JSON on stdin."""

import json
import sys

import numpy as np
import torch
import transformers


def hidden_states(folder, job):
    """For each subfolder, [layers + 1, tokens, hidden]. They are flattened and joined."""
    results = []
    for name in job["names"]:
        model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/{name}").float()
        states = model(torch.tensor([job["tokens"]]), use_cache=False, output_hidden_states=True).hidden_states
        results.append(torch.cat(states).numpy().ravel())
    return np.concatenate(results)


def decoder_hidden_states(name, job):
    """[layers + 1, tokens, hidden]"""
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    source = {key: torch.tensor(value) for key, value in job["source"].items()}
    result = model(**source, decoder_input_ids=torch.tensor([job["tokens"]]), output_hidden_states=True)
    return torch.cat(result.decoder_hidden_states).numpy()


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad():
        np.save(sys.argv[3], globals()[sys.argv[1]](sys.argv[2], json.load(sys.stdin)))
