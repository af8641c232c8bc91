"""Reads an onnxruntime-genai folder, which is also what the converter writes."""

from pathlib import Path
from typing import Any

from genloop.converter.format import check_format, end_tokens
from genloop.errors import ModelError
from genloop.files import damaged, positive_setting, read_json
from genloop.loading.manifest import Manifest, TensorNames

_MAX_LAYERS = 1024


def read_manifest(source: Path) -> Manifest:
    """`source` is the folder, or the graph to use in it."""
    folder = source.parent if source.is_file() else source
    path = folder / "genai_config.json"
    if not path.exists():
        raise ModelError(f"{source} has no genai_config.json beside it. Keep the graph in the folder of its export.")
    check_format(folder)

    def entry(parent: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
        value = parent.get(key, default)
        if not isinstance(value, kind):
            raise damaged(path, f"{key!r} must be a JSON {'object' if kind is dict else 'string'}, not {value!r}")
        return value

    model = entry(read_json(path), "model", dict)
    if stages := [stage for stage in ("encoder", "vision", "speech", "embedding") if stage in model]:
        raise ModelError(f"{folder} is a pipeline with a {stages[0]} stage. Only text decoders are supported.")
    decoder = entry(model, "decoder", dict)
    inputs, outputs = entry(decoder, "inputs", dict, {}), entry(decoder, "outputs", dict, {})
    layers = positive_setting(decoder, "num_hidden_layers", path)
    if layers > _MAX_LAYERS:
        raise damaged(path, f"num_hidden_layers is {layers}, and the limit is {_MAX_LAYERS}")
    cache = tuple(
        (
            entry(inputs, f"past_{kind}_names", str, f"past_key_values.%d.{kind}").replace("%d", str(layer)),
            entry(outputs, f"present_{kind}_names", str, f"present.%d.{kind}").replace("%d", str(layer)),
        )
        for layer in range(layers)
        for kind in ("key", "value")
    )
    vocab_size = positive_setting(model, "vocab_size", path)
    return Manifest(
        folder=folder,
        layout="onnxruntime-genai",
        decoder=source if source.is_file() else folder / entry(decoder, "filename", str, "model.onnx"),
        names=TensorNames(
            ids=entry(inputs, "input_ids", str, "input_ids"),
            mask=entry(inputs, "attention_mask", str, "attention_mask"),
            positions=entry(inputs, "position_ids", str, "position_ids"),
            logits=entry(outputs, "logits", str, "logits"),
            cache=cache,
        ),
        vocab_size=vocab_size,
        context_length=positive_setting(model, "context_length", path),
        kv_heads=positive_setting(decoder, "num_key_value_heads", path),
        head_dim=positive_setting(decoder, "head_size", path),
        eos_ids=tuple(token for token in end_tokens(folder, model) if 0 <= token < vocab_size),
    )
