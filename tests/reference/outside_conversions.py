"""Runs in the reference environment: `outside_conversions.py JOBS.json OUTPUT`.

A job is a checkpoint's folder, an .npz file of inputs, and the name under which its logits are saved in OUTPUT.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

LARGE = 4 << 30  # bytes of weights, beyond which a float32 copy of them all is avoided


def widen_while_running(model):
    """Each module has float32 weights only while it runs, so the results are those of a float32 model."""
    stored = {parameter: parameter.data for parameter in model.parameters()}

    def widen(module, _):
        for parameter in module.parameters(recurse=False):
            parameter.data = stored[parameter].float()

    def restore(module, *_):
        for parameter in module.parameters(recurse=False):
            parameter.data = stored[parameter]

    for module in model.modules():
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(restore)


def logits(folder, inputs):
    inputs = {name: torch.from_numpy(array) for name, array in inputs.items()}
    inputs["input_ids"] = inputs["input_ids"][None]
    auto = transformers.AutoModelForCausalLM
    if "input_features" in inputs:
        auto, inputs["decoder_input_ids"] = transformers.AutoModelForSpeechSeq2Seq, inputs.pop("input_ids")
    elif "pixel_values" in inputs:
        auto = transformers.AutoModelForImageTextToText
    is_large = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors")) > LARGE
    model, report = auto.from_pretrained(folder, dtype="auto" if is_large else torch.float32, output_loading_info=True)
    if is_large:
        widen_while_running(model)
    assert not report["missing_keys"], (folder, report)
    if model.config.model_type in ("idefics3", "smolvlm"):
        inputs["pixel_values"] = inputs["pixel_values"][None]
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits[0].numpy()


if __name__ == "__main__":
    for folder, inputs, name in json.loads(Path(sys.argv[1]).read_text()):
        np.save(Path(sys.argv[2], f"{name}.npy"), logits(folder, np.load(inputs)))
