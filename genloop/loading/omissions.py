"""Refuses an export that lacks a part of its model. onnxruntime-genai's builder leaves some out without a word."""

from genloop.errors import ModelError
from genloop.loading.configs import ModelConfigs
from genloop.manifest import Manifest

_GRANITE_4 = "granitemoehybrid"


def refuse_omissions(manifest: Manifest, configs: ModelConfigs) -> None:
    """Only config.json shows them, and the builder does not copy it."""
    config = configs.text
    is_granite_4 = manifest.family == _GRANITE_4 and config.get("model_type") == _GRANITE_4
    if manifest.layout != "onnxruntime-genai" or not is_granite_4:
        return
    if config.get("num_local_experts"):
        fault = "leaves out this model's experts"
    elif config.get("position_embedding_type") != "rope":
        fault = "adds a rope, which this model does not have"
    else:
        return
    raise ModelError(
        f"{configs.folder} would give wrong logits: onnxruntime-genai's builder {fault}. "
        "Load the checkpoint itself, or use another exporter."
    )
