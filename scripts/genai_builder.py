"""onnxruntime-genai's model builder, with its arguments. Runs in the reference environment.

Release 0.18 stops with a Python error on three kinds of model. These changes get it past each, and touch no other kind.
"""

import runpy
import sys
from pathlib import Path
from typing import Any

import onnxruntime_genai

FOLDER = Path(onnxruntime_genai.__file__).with_name("models")
sys.path.insert(0, str(FOLDER))  # the builder imports its modules by these names

from builders import Gemma3Model, Gemma4Model, SmolLM3Model  # noqa: E402

_make_rope = SmolLM3Model.make_attention_qk_rope
_make_tables = Gemma3Model.make_rotary_embedding_caches_from_scratch
_read_rope = Gemma3Model.make_rope_init
_read_config = Gemma4Model.make_config_init


def rope_or_none(self: Any, layer_id: int, **kwargs: Any) -> Any:
    """The builder tries to rotate SmolLM3's layers that have no rope, by positions that its graph lacks."""
    return _make_rope(self, layer_id, **kwargs) if self.no_rope_layers[layer_id] else ("", "")


def read_both_ropes(self: Any, config: Any) -> None:
    """transformers 5 has a rope for each of Gemma 3's kinds of layer, and the builder expects one."""
    ropes = config.rope_parameters
    config.rope_parameters = ropes["full_attention"]
    config.rope_local_base_freq = ropes["sliding_attention"]["rope_theta"]
    self.rope_attrs["theta"] = ropes["full_attention"]["rope_theta"]
    _read_rope(self, config)


def tables_of_each_rope(self: Any) -> Any:
    """The global tables come first, and only they are stretched."""
    tables = _make_tables(self)
    self.rope_attrs["rescale_factors"] = 1
    return tables


def read_sizes_of_layers(self: Any, config: Any) -> None:
    """transformers now keeps Gemma 4's head sizes by layer, and the builder reads the fields of config.json."""
    text = config.text_config
    full = text.per_layer_config[text.layer_types.index("full_attention")]
    config.allow_global_per_layer_attribute_access = text.allow_global_per_layer_attribute_access = True
    config.global_head_dim, config.num_global_key_value_heads = full.head_dim, full.num_key_value_heads
    _read_config(self, config)


SmolLM3Model.make_attention_qk_rope = rope_or_none
Gemma3Model.make_rope_init = read_both_ropes
Gemma3Model.make_rotary_embedding_caches_from_scratch = tables_of_each_rope
Gemma4Model.make_config_init = read_sizes_of_layers

if __name__ == "__main__":
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
