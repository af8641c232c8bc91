"""The layouts that genai_config.json describes: onnxruntime-genai's, which the converter also writes, and mobius's.

mobius gives each stage of a model a folder. Its text models are plain genai folders, or lone graphs.
"""

import dataclasses
import os
from pathlib import Path
from typing import Any

from genloop.converter.format import FORMAT_FILE, MAX_LAYERS, check_format
from genloop.errors import ModelError
from genloop.loading.configs import GENAI_CONFIG, WHISPER_START, ModelConfigs
from genloop.loading.layouts.frames import frame_manifest
from genloop.loading.layouts.layout import ExportQuery, Files, Graphs, Layout
from genloop.loading.layouts.optimum import read_transformers_config
from genloop.manifest import Manifest, Pairs, TensorNames
from genloop.storage.files import damaged, positive_setting, require_file

_STAGES = ("vision", "embedding", "encoder")
_TRANSDUCER_SECTIONS = {"encoder": "encoder", "decoder": "decoder", "joint": "joiner"}  # by role
_MOBIUS_FOLDERS = {
    "decoder": ("decoder",),
    "encoder": ("encoder",),
    "vision": ("vision_encoder", "vision"),
    "embedding": ("embedding",),
}


class _Section:
    """A JSON object within the genai_config.json at `path`. Its getters check types."""

    def __init__(self, values: dict[str, Any], path: Path) -> None:
        self.values = values
        self.path = path

    def section(self, key: str, *, optional: bool = False) -> "_Section":
        value = self.values.get(key, {} if optional else None)
        if not isinstance(value, dict):
            raise damaged(self.path, f"{key!r} must be a JSON object, not {value!r}")
        return _Section(value, self.path)

    def string(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key, default)
        if not isinstance(value, str):
            raise damaged(self.path, f"{key!r} must be a JSON string, not {value!r}")
        return value

    def size(self, key: str) -> int:
        """0 if it is left out."""
        return positive_setting(self.values, key, self.path) if key in self.values else 0

    def find_string(self, *keys: str) -> str:
        """The string at the end of that chain of keys. Empty if there is none."""
        value: Any = self.values
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value if isinstance(value, str) else ""


def _pick_genai(files: Files, query: ExportQuery) -> Graphs | None:
    """Only the config tells the roles, so every graph that belongs to no other export is picked, under its own name."""
    if GENAI_CONFIG not in files and FORMAT_FILE not in files:
        return None
    other_exports = tuple(name.removesuffix(GENAI_CONFIG) for name in files if name.endswith(f"/{GENAI_CONFIG}"))
    graphs = {name: name for name in files if name.endswith(".onnx") and not name.startswith(other_exports)}
    graphs[GENAI_CONFIG] = GENAI_CONFIG  # so that a folder whose graphs are missing is still recognised
    if query.graph:
        graphs["decoder"] = query.graph
    return graphs


def _read_genai(configs: ModelConfigs, graphs: Graphs) -> Manifest:
    folder = configs.folder
    path = folder / GENAI_CONFIG
    check_format(folder)
    if not os.path.lexists(path):
        require_file(path)  # raises the usual error for a missing file
    model = _Section(configs.genai, path).section("model")
    if "joiner" in model.values:
        return _read_transducer(folder, model)
    decoder = model.section("decoder")
    if "speech" in model.values or decoder.values.get("pipeline"):
        what = "takes audio into a text decoder" if "speech" in model.values else "has its decoder cut up for an NPU"
        raise ModelError(f"{folder} {what}, which genloop does not support. Use a text or vision export for the CPU.")
    inputs = decoder.section("inputs", optional=True)
    outputs = decoder.section("outputs", optional=True)
    stages = {role: folder / model.section(role).string("filename") for role in _STAGES if role in model.values}
    vocab_size = model.size("vocab_size")
    return Manifest(
        folder=folder,
        layout="onnxruntime-genai",
        decoder=folder / (graphs.get("decoder") or decoder.string("filename", "model.onnx")),
        names=TensorNames(
            ids=inputs.string("input_ids", "input_ids"),
            embeds=inputs.string("inputs_embeds", "inputs_embeds"),
            mask=inputs.string("attention_mask", "attention_mask"),
            positions=inputs.string("position_ids", "position_ids"),
            logits=outputs.string("logits", "logits"),
            cache=_cache_names(decoder, inputs, outputs),
        ),
        vocab_size=vocab_size,
        context_length=positive_setting(model.values, "context_length", path),
        kv_heads=decoder.size("num_key_value_heads"),
        head_dim=decoder.size("head_size"),
        eos_ids=configs.end_ids(model.values, vocab_size),
        family=model.string("type", "") or configs.family(),
        stages=stages,
        start_id=configs.start_id() if "encoder" in stages else None,
        long_rope=configs.long_rope_threshold(),
        long_rope_settings=configs.long_rope_settings(),
    )


def _cache_names(decoder: _Section, inputs: _Section, outputs: _Section) -> Pairs:
    layers = decoder.size("num_hidden_layers")
    if layers > MAX_LAYERS:
        raise damaged(decoder.path, f"num_hidden_layers is {layers}, and the limit is {MAX_LAYERS}")
    if "layer_types" in decoder.values or any("conv" in key or "recurrent" in key for key in inputs.values):
        return ()  # a hybrid: only the graph knows which layers have keys and values
    pairs = []
    for layer in range(layers):
        for kind in ("key", "value"):
            past = inputs.string(f"past_{kind}_names", f"past_key_values.%d.{kind}")
            present = outputs.string(f"present_{kind}_names", f"present.%d.{kind}")
            pairs.append((past.replace("%d", str(layer)), present.replace("%d", str(layer))))
    return tuple(pairs)


def _read_transducer(folder: Path, model: _Section) -> Manifest:
    family = model.find_string("type")
    if not family.startswith("parakeet"):
        raise ModelError(f"{folder} holds a {family} transducer. Of genai's, genloop runs only Parakeet.")
    graphs = {role: model.find_string(section, "filename") for role, section in _TRANSDUCER_SECTIONS.items()}
    if not all(graphs.values()):
        raise damaged(model.path, "the encoder, the decoder and the joiner each need a filename")
    states = tuple(
        (model.find_string("decoder", "inputs", state), model.find_string("decoder", "outputs", state))
        for state in ("lstm_hidden_state", "lstm_cell_state")
    )
    are_states_named = all(past and present for past, present in states)
    return frame_manifest(
        folder,
        "onnxruntime-genai",
        graphs,
        "tokenizer.json" if (folder / "tokenizer.json").exists() else "vocab.txt",
        names=TensorNames(states=states if are_states_named else ()),
        settings={key: value for key, value in model.values.items() if not isinstance(value, dict)},
        width_last=True,
        frame_input=model.find_string("joiner", "inputs", "encoder_outputs"),
    )


def _pick_mobius(files: Files, query: ExportQuery) -> Graphs | None:
    graphs = {}
    for role, folders in _MOBIUS_FOLDERS.items():
        for folder in folders:
            if f"{folder}/model.onnx" in files:
                graphs[role] = f"{folder}/model.onnx"
    return graphs if "decoder" in graphs and query.graph in (None, graphs["decoder"]) else None


def _read_mobius(configs: ModelConfigs, graphs: Graphs) -> Manifest:
    """Its genai_config.json is optional. For Whisper it names no encoder, no model type and no end token."""
    manifest = read_transformers_config("mobius", configs, graphs)
    if (configs.folder / GENAI_CONFIG).exists():
        stated = _read_genai(configs, graphs)
        manifest = dataclasses.replace(
            stated,
            layout="mobius",
            stages={**manifest.stages, **stated.stages},
            start_id=manifest.start_id,
            family=manifest.family if stated.family == "unknown" else stated.family,
        )
    if "encoder" in graphs and not manifest.family and configs.added_token(WHISPER_START) is not None:
        end = configs.added_token("<|endoftext|>")
        return dataclasses.replace(manifest, family="whisper", eos_ids=() if end is None else (end,))
    return manifest


GENAI = Layout(_pick_genai, _read_genai)
MOBIUS = Layout(_pick_mobius, _read_mobius)
