"""Reads a stretched rope from config.json, since onnxruntime-genai's builder gets some of them wrong."""

import dataclasses

from genloop.converter.config import Config
from genloop.converter.rope import global_rope_settings, local_rope_settings, read_rope, rope_settings, rope_type
from genloop.errors import ModelError
from genloop.loading.configs import ModelConfigs
from genloop.manifest import Manifest, StatedRope

_STRETCHED = {"linear", "llama3", "yarn"}


def with_stated_ropes(manifest: Manifest, configs: ModelConfigs) -> Manifest:
    if manifest.layout != "onnxruntime-genai" or not manifest.head_dim:
        return manifest
    try:
        by_layers = _settings_by_layers(Config(configs.text, configs.folder))
        if not _STRETCHED.intersection(map(rope_type, by_layers.values())):
            return manifest
        ropes = {layers: _stated_rope(settings, manifest) for layers, settings in by_layers.items()}
    except ModelError:  # the export does not need config.json, so one that cannot be used counts as absent
        return manifest
    return dataclasses.replace(manifest, ropes=ropes)


def _settings_by_layers(config: Config) -> dict[str, Config]:
    if config.get("model_type") in ("gemma3", "gemma3_text"):
        return {"global": global_rope_settings(config), "local": local_rope_settings(config)}
    return {"all": rope_settings(config)}


def _stated_rope(settings: Config, manifest: Manifest) -> StatedRope:
    rope = read_rope(settings, manifest.head_dim, manifest.context_length, partial=True)
    plain_settings = settings.with_values({"rope_type": "default"})
    plain = read_rope(plain_settings, manifest.head_dim, manifest.context_length, partial=True)
    original = settings.size("original_max_position_embeddings", manifest.context_length)
    return StatedRope(
        frequencies=tuple(map(float, rope.frequencies)),
        unstretched=tuple(map(float, plain.frequencies)),
        amplitude=rope.amplitude,
        queries_scaled_from=original if settings.get("llama_4_scaling_beta") else 0,
    )
