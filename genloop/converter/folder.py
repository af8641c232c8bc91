"""Writes a whole model folder: graph, weights, genai_config.json and the tokenizer's files."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from genloop.converter import llama
from genloop.converter.checkpoint import Checkpoint
from genloop.converter.format import FORMAT_FILE, FORMAT_VERSION, TEXT_FILES, end_tokens
from genloop.converter.forms import Form
from genloop.converter.layers import PAST, PRESENT, Dimensions
from genloop.converter.unsupported import unsupported
from genloop.converter.weights import WeightFile
from genloop.errors import GenloopError, ModelError
from genloop.files import damaged, read_json, read_text, write_json

ARCHITECTURES = {"llama": llama.build}


def check_convertible(config: dict[str, Any], source: Path | str) -> None:
    """What can be refused from config.json alone, before any weights are downloaded or read."""
    if str(config.get("model_type")) not in ARCHITECTURES:
        raise unsupported(source, f"the architecture {config.get('model_type')!r} (known: {', '.join(ARCHITECTURES)})")
    if config.get("quantization_config"):
        raise unsupported(source, "a quantized checkpoint")


def write_folder(source: Path, output: Path, form: Form) -> None:
    """Converts the checkpoint in `source` into the empty folder `output`."""
    check_convertible(read_json(source / "config.json"), source)
    if not (source / "tokenizer.json").exists():
        raise ModelError(f"{source} has no tokenizer.json. Save the model's fast tokenizer there.")
    for name in TEXT_FILES:
        if (source / name).exists():
            if name.endswith(".json"):
                read_json(source / name)  # so that damage is reported in the user's file, not in our copy
            (output / name).write_bytes(read_text(source / name).encode())
    checkpoint = Checkpoint(source)
    with (output / "model.onnx.data").open("wb") as file:
        try:
            model, dims = ARCHITECTURES[checkpoint.config["model_type"]](checkpoint, WeightFile(file), form)
        except GenloopError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(checkpoint.config_path, f"a setting is missing or malformed ({error})") from error
    if unused := sorted(name for name in checkpoint.unread if not name.endswith("rotary_emb.inv_freq")):
        raise unsupported(source, f"the tensor {unused[0]}, for which its config.json has no place")
    (output / "model.onnx").write_bytes(ir.to_proto(model).SerializeToString())
    write_json(output / "genai_config.json", _genai_config(checkpoint, dims, form))
    write_json(
        output / FORMAT_FILE,
        {"format": FORMAT_VERSION, "precision": form.precision, "device": form.device, "checkpoint": checkpoint.digest},
    )


def _genai_config(checkpoint: Checkpoint, dims: Dimensions, form: Form) -> dict[str, Any]:
    config = checkpoint.config
    ends = end_tokens(checkpoint.folder, config)
    special = {key: config[key] for key in ("bos_token_id", "pad_token_id") if type(config.get(key)) is int}
    if ends:
        special = {"pad_token_id": ends[0], **special, "eos_token_id": ends if len(ends) > 1 else ends[0]}
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": [] if form.device == "cpu" else [{form.device: {}}]},
        "head_size": dims.head_dim,
        "hidden_size": dims.hidden,
        "num_attention_heads": dims.heads,
        "num_hidden_layers": dims.layers,
        "num_key_value_heads": dims.kv_heads,
        "inputs": {
            "input_ids": "input_ids",
            "attention_mask": "attention_mask",
            "past_key_names": PAST + "key",
            "past_value_names": PAST + "value",
        },
        "outputs": {"logits": "logits", "present_key_names": PRESENT + "key", "present_value_names": PRESENT + "value"},
    }
    model = {"type": config["model_type"], "vocab_size": dims.vocab, "context_length": dims.context}
    return {
        "model": {**model, **special, "decoder": decoder},
        "search": {"max_length": dims.context, "past_present_share_buffer": True},
    }
