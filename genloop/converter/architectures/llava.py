"""LLaVA: inner states of a CLIP or SigLIP tower, through a two-layer projector."""

import onnx_ir as ir

from genloop.converter.architectures.text import choose
from genloop.converter.architectures.vision import VisionModel
from genloop.converter.config import Config
from genloop.converter.layers import Layers, activation
from genloop.converter.towers import CLIP, SIGLIP, TOWER, Tower

_TOWERS = {"clip_vision_model": CLIP, "siglip_vision_model": SIGLIP}


class LlavaModel(VisionModel):
    DEFAULTS = {
        "image_token_index": 32000,
        "projector_hidden_act": "gelu",
        "vision_feature_select_strategy": "default",
        "vision_feature_layer": -2,
        "multimodal_projector_bias": True,
        "vision_config": {
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_hidden_layers": 24,
            "num_attention_heads": 16,
            "image_size": 336,
            "patch_size": 14,
        },
    }
    ALIASES = {"image_token_id": "image_token_index"}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config = self.config
        self.image_token = config.size("image_token_index")
        vision = config.section("vision_config").with_defaults({"model_type": "clip_vision_model"})
        defaults = choose(vision, _TOWERS, "vision tower")
        self._tower = Tower(vision.with_defaults(defaults), class_token=defaults is CLIP)
        self._activation = activation(config, "projector_hidden_act")
        strategy = config.get("vision_feature_select_strategy")
        if strategy not in ("default", "full"):
            raise config.unsupported(f"the vision_feature_select_strategy {strategy!r}")
        drops_first_row = strategy == "default"
        self.rows = self._tower.rows - 1 if drops_first_row else self._tower.rows
        self._depths = self._chosen_depths()
        self.renames = {
            r"(model\.)?language_model\.lm_head\.": "lm_head.",
            r"(model\.)?language_model\.(model\.|transformer\.)?": f"{self.text.BODY}.",
            r"(model\.)?vision_tower\.(vision_model\.)?": f"{TOWER}.",
            r"model\.multi_modal_projector\.": "multi_modal_projector.",
        }
        deeper = [rf"encoder\.layers\.{index}" for index in range(max(self._depths), self._tower.depth)]
        unused_modules = "|".join([*deeper, "post_layernorm", "head"])
        self.unused += rf"|^{TOWER}\.({unused_modules})\.|\.position_ids$"

    def features(self, layers: Layers) -> ir.Value:
        tower = self._tower
        hidden = self.dims.hidden
        bias = bool(self.config.get("multimodal_projector_bias"))
        states = tower.states(layers, self._depths)
        chosen = [states[depth] for depth in self._depths]
        x = layers.op("Concat", *chosen, axis=-1) if len(chosen) > 1 else chosen[0]
        if self.rows < tower.rows:
            x = layers.slice(x, 1, 1, tower.rows)
        x = layers.linear("multi_modal_projector.linear_1", x, hidden, len(chosen) * tower.width, bias)
        x = layers.activate(self._activation, x)
        return layers.linear("multi_modal_projector.linear_2", x, hidden, hidden, bias)

    def _chosen_depths(self) -> list[int]:
        """vision_feature_layer indexes the tower's input, followed by each layer's output."""
        chosen = self.config.get("vision_feature_layer")
        count = self._tower.depth + 1
        indices = chosen if isinstance(chosen, list) else [chosen]
        if not indices or not all(type(index) is int and -count <= index < count for index in indices):
            raise self.config.damaged(f"vision_feature_layer {chosen!r} names none of the tower's {count} states")
        return [index % count for index in indices]
