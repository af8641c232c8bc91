"""Reads which layers have a sliding window, as transformers does. Some exporters leave it out of the graph."""

import dataclasses
from typing import Any

from genloop.converter.format import MAX_LAYERS
from genloop.loading.configs import ModelConfigs
from genloop.manifest import Manifest

Layers = tuple[int, ...] | None  # None where nothing tells which they are

# By model type, for a config that has no `layer_types`.
_NO_LAYER = {"llama", "gemma", "gpt2", "granite", "olmo", "olmo2", "phi"}  # these do not read `sliding_window`
_EVERY_LAYER = {"mistral", "ministral", "ministral3", "mixtral", "starcoder2", "qwen3_moe"}
_EVERY_LAYER |= {"phi3", "phi3_v", "phi3v", "phimoe", "phi4mm", "phi4_multimodal"}
# One layer in so many has full attention.
_PERIODS = {"gemma2": 2, "gpt_oss": 2, "gemma3": 6, "gemma3_text": 6, "cohere2": 4, "olmo3": 4}
_LATER_LAYERS = {"qwen2", "qwen3"}  # from `max_window_layers` on
_OFF_BY_DEFAULT = {"qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "smollm3"}
# transformers leaves its defaults out of a text_config.
_DEFAULT_WINDOWS = {"mistral": 4096}
_DEFAULT_MAX_WINDOW_LAYERS = 28
# The shortest window that published models of a type have, for a folder that does not tell its own. Phi-3's is that
# of its 4k models, which are also published as Mistrals. Its longer ones, and Phi-4, have none within their context.
_PUBLISHED_WINDOWS = {"mistral": 4096, "gemma2": 4096, "starcoder2": 4096, "gemma3": 512, "gemma3_text": 512}
_PHI3_CONTEXT, _PHI3_WINDOW = 4096, 2047
_ALL = tuple(range(MAX_LAYERS))


def with_stated_windows(manifest: Manifest, configs: ModelConfigs) -> Manifest:
    """config.json goes first. onnxruntime-genai's builder does not copy it, and notes the window in its own config."""
    config = configs.text
    noted = _genai_section(configs)
    family = str(config.get("model_type") or manifest.family)
    if not (noted or config.get("model_type") or "sliding_window" in config):
        return dataclasses.replace(manifest, possible_window=_published_window(family, manifest.context_length))
    if "sliding_window" in config or not noted:
        default = _DEFAULT_WINDOWS.get(family) if config.get("model_type") else None
        window = config.get("sliding_window", default)
        layers = _config_layers(config, family)
    else:
        window = noted.get("window_size")
        layers = _genai_layers(noted, family)
    if type(window) is not int or window <= 0 or layers == ():
        return manifest
    return dataclasses.replace(manifest, window=window, sliding_layers=layers)


def _published_window(family: str, context: int) -> int:
    if family in ("phi3", "mistral") and context <= _PHI3_CONTEXT:
        return _PHI3_WINDOW
    return _PUBLISHED_WINDOWS.get(family, 0)


def _config_layers(config: dict[str, Any], family: str) -> Layers:
    if family in _NO_LAYER or not config.get("use_sliding_window", family not in _OFF_BY_DEFAULT):
        return ()
    kinds = config.get("layer_types")
    if isinstance(kinds, list):
        return tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
    if family in _EVERY_LAYER:
        return _ALL
    first = config.get("max_window_layers", _DEFAULT_MAX_WINDOW_LAYERS)
    if family in _LATER_LAYERS and type(first) is int:
        return tuple(layer for layer in _ALL if layer >= first)
    period = config.get("sliding_window_pattern", _PERIODS.get(family))
    if family in _PERIODS and type(period) is int and period > 0:
        return tuple(layer for layer in _ALL if (layer + 1) % period)
    return None


def _genai_layers(noted: dict[str, Any], family: str) -> Layers:
    """The builder lists the sliding ones of `layer_types`, so it lists none for a model that has no such setting."""
    listed = noted.get("layers")
    if isinstance(listed, list) and listed:
        return tuple(layer for layer in _ALL if layer in listed)
    if family in _EVERY_LAYER:
        return _ALL
    if family in _NO_LAYER or (listed == [] and family in _LATER_LAYERS):
        return ()
    return None


def _genai_section(configs: ModelConfigs) -> dict[str, Any]:
    section: Any = configs.genai
    for key in ("model", "decoder", "sliding_window"):
        section = section.get(key) if isinstance(section, dict) else None
    # With `slide_inputs`, the size is that of a prompt's chunks on an NPU.
    return section if isinstance(section, dict) and not section.get("slide_inputs") else {}
