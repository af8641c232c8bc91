"""An onnxruntime-genai folder, which is also what the converter writes. genai_config.json names the graphs."""

from pathlib import Path
from typing import Any

from genloop.converter.format import FORMAT_FILE, MAX_LAYERS, check_format
from genloop.errors import ModelError
from genloop.loading.layouts import configs, genai_transducer
from genloop.loading.layouts.wanted import Files, Graphs, Wanted
from genloop.manifest import Manifest, Pairs, TensorNames
from genloop.storage.files import damaged, positive_setting, read_json

CONFIG = "genai_config.json"
_STAGES = ("vision", "embedding", "encoder")


def pick(files: Files, wanted: Wanted) -> Graphs | None:
    """Only the config tells the roles, so every graph that belongs to no other export is picked, under its own name."""
    if CONFIG not in files and FORMAT_FILE not in files:
        return None
    others = tuple(name.removesuffix(CONFIG) for name in files if name.endswith(f"/{CONFIG}"))
    graphs = {name: name for name in files if name.endswith(".onnx") and not name.startswith(others)}
    return graphs | {CONFIG: CONFIG} | ({"decoder": wanted.graph} if wanted.graph else {})


def read(folder: Path, graphs: Graphs) -> Manifest:
    path = folder / CONFIG
    check_format(folder)

    def entry(parent: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
        value = parent.get(key, default)
        if not isinstance(value, kind):
            raise damaged(path, f"{key!r} must be a JSON {'object' if kind is dict else 'string'}, not {value!r}")
        return value

    def size(parent: dict[str, Any], key: str) -> int:
        return positive_setting(parent, key, path) if key in parent else 0

    def cache() -> Pairs:
        layers = size(decoder, "num_hidden_layers")
        if layers > MAX_LAYERS:
            raise damaged(path, f"num_hidden_layers is {layers}, and the limit is {MAX_LAYERS}")
        if "layer_types" in decoder or any("conv" in key or "recurrent" in key for key in inputs):
            return ()  # only the graph knows which layers have keys and values
        return tuple(
            (
                entry(inputs, f"past_{kind}_names", str, f"past_key_values.%d.{kind}").replace("%d", str(layer)),
                entry(outputs, f"present_{kind}_names", str, f"present.%d.{kind}").replace("%d", str(layer)),
            )
            for layer in range(layers)
            for kind in ("key", "value")
        )

    model = entry(read_json(path), "model", dict)
    if "joiner" in model:
        return genai_transducer.read(path, model)
    decoder = entry(model, "decoder", dict)
    if "speech" in model or decoder.get("pipeline"):
        what = "takes audio into a text decoder" if "speech" in model else "has its decoder cut up for an NPU"
        raise ModelError(f"{folder} {what}, which genloop does not support. Use a text or vision export for the CPU.")
    inputs, outputs = entry(decoder, "inputs", dict, {}), entry(decoder, "outputs", dict, {})
    stages = {role: folder / entry(entry(model, role, dict), "filename", str) for role in _STAGES if role in model}
    vocab_size = size(model, "vocab_size")
    return Manifest(
        folder=folder,
        layout="onnxruntime-genai",
        decoder=folder / (graphs.get("decoder") or entry(decoder, "filename", str, "model.onnx")),
        names=TensorNames(
            ids=entry(inputs, "input_ids", str, "input_ids"),
            embeds=entry(inputs, "inputs_embeds", str, "inputs_embeds"),
            mask=entry(inputs, "attention_mask", str, "attention_mask"),
            positions=entry(inputs, "position_ids", str, "position_ids"),
            logits=entry(outputs, "logits", str, "logits"),
            cache=cache(),
        ),
        vocab_size=vocab_size,
        context_length=positive_setting(model, "context_length", path),
        kv_heads=size(decoder, "num_key_value_heads"),
        head_dim=size(decoder, "head_size"),
        eos_ids=configs.end_ids(folder, model, vocab_size),
        family=entry(model, "type", str, "") or configs.family(folder),
        stages=stages,
        start_id=configs.start_id(folder) if "encoder" in stages else None,
        long_rope=configs.long_rope(folder),
    )
