"""Idefics3 and SmolVLM: a SigLIP tower, whose neighbouring patches are joined and projected."""

import numpy as np
import onnx_ir as ir

from genloop.converter.architectures.vision import VisionModel
from genloop.converter.config import Config
from genloop.converter.layers import Layers
from genloop.converter.towers import SIGLIP, TOWER, Tower

_TOWER = SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


class Idefics3(VisionModel):
    DEFAULTS = {"image_token_id": 128257, "scale_factor": 2, "text_config": {"rms_norm_eps": 1e-5}}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.renames = {r"model\.text_model\.": f"{self.text.BODY}.", r"model\.vision_model\.": f"{TOWER}."}
        self.image_token = self.config.size("image_token_id")
        self._tower = Tower(self.config.section("vision_config").with_defaults(_TOWER))
        self._joined, side = self.config.size("scale_factor"), self._tower.side
        self.rows = (side // self._joined) ** 2
        if side % self._joined:
            raise config.damaged(f"a tile's side of {side} patches is not a multiple of scale_factor")
        if not _positions_are_in_order(side):
            raise config.unsupported(f"tiles with a side of {side} patches, whose positions depend on torch's rounding")

    def features(self, layers: Layers) -> ir.Value:
        joined, width = self._joined, self._tower.width
        side = self._tower.side // joined
        x = layers.reshape(self._tower.encode(layers), 0, side, joined, side, joined * width)
        x = layers.reshape(layers.op("Transpose", x, perm=[0, 1, 3, 2, 4]), 0, self.rows, -1)
        name = "model.connector.modality_projection.proj"
        return layers.linear(name, x, self.dims.hidden, joined**2 * width, bias=False)


def _positions_are_in_order(side: int) -> bool:
    """transformers finds a patch's position by comparing float32 fractions of the side, which can round to a neighbour.

    That does not happen for the published sides: 26, 27 and 32.
    """
    steps = np.arange(1, side)
    return bool((steps.astype(np.float32) * np.float32(1 / side) >= (steps / side).astype(np.float32)).all())
