"""Runs in the reference environment: `outside_conversions.py JOBS.json OUTPUT`.

A job is a checkpoint's folder, an .npz file of inputs, and the name under which its logits are saved in OUTPUT.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers


def logits(folder, inputs):
    inputs = {name: torch.from_numpy(array) for name, array in inputs.items()}
    inputs["input_ids"] = inputs["input_ids"][None]
    auto = transformers.AutoModelForCausalLM
    if "input_features" in inputs:
        auto, inputs["decoder_input_ids"] = transformers.AutoModelForSpeechSeq2Seq, inputs.pop("input_ids")
    elif "pixel_values" in inputs:
        auto = transformers.AutoModelForImageTextToText
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], (folder, report)
    if model.config.model_type in ("idefics3", "smolvlm"):
        inputs["pixel_values"] = inputs["pixel_values"][None]
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits[0].numpy()


if __name__ == "__main__":
    for folder, inputs, name in json.loads(Path(sys.argv[1]).read_text()):
        np.save(Path(sys.argv[2], f"{name}.npy"), logits(folder, np.load(inputs)))
