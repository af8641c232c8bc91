"""Some exporters leave out a model's sliding window, and nothing in the graph shows that it is missing."""

import dataclasses
from pathlib import Path
from typing import Any

from genloop.files import read_json
from genloop.loading.layouts import configs, genai
from genloop.loading.manifest import Manifest


def with_stated_windows(manifest: Manifest) -> Manifest:
    window = _stated_window(manifest.folder)
    return dataclasses.replace(manifest, window=window if type(window) is int and window > 0 else 0)


def _stated_window(folder: Path) -> object:
    config = configs.text_config(folder)
    if "sliding_window" in config:
        return config["sliding_window"] if _has_sliding_layers(config) else None
    # Its list of layers says nothing: that is empty just where the builder has lost the window.
    setting: Any = read_json(folder / genai.CONFIG, optional=True)
    for key in ("model", "decoder", "sliding_window", "window_size"):
        setting = setting.get(key) if isinstance(setting, dict) else None
    return setting


def _has_sliding_layers(config: dict[str, Any]) -> bool:
    if not config.get("use_sliding_window", True):
        return False
    if isinstance(kinds := config.get("layer_types"), list):
        return "sliding_attention" in kinds
    first, layers = config.get("max_window_layers"), config.get("num_hidden_layers")
    return not (isinstance(first, int) and isinstance(layers, int) and first >= layers)
