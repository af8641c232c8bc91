"""Idefics3 and SmolVLM: a SigLIP tower, whose neighbouring patches are joined and projected."""

import onnx_ir as ir

from genloop.converter.architectures.vision import VisionModel
from genloop.converter.config import Config
from genloop.converter.layers import Layers
from genloop.converter.towers import SIGLIP, TOWER, Tower

_TOWER = SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
# transformers finds a patch's position by comparing float32 fractions of the tile's side, which can round to a
# neighbour. With these sides, among them the published 26, 27 and 32, every patch gets its own.
_ORDERED_SIDES = {*range(1, 33), 64, 128} - {19, 25, 29, 31}


class Idefics3Model(VisionModel):
    DEFAULTS = {"image_token_id": 128257, "scale_factor": 2, "text_config": {"rms_norm_eps": 1e-5}}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.renames = {r"model\.text_model\.": f"{self.text.BODY}.", r"model\.vision_model\.": f"{TOWER}."}
        self.image_token = self.config.size("image_token_id")
        self._tower = Tower(self.config.section("vision_config").with_defaults(_TOWER))
        self._joined = self.config.size("scale_factor")  # patches along each side that become one row
        side = self._tower.side
        self.rows = (side // self._joined) ** 2
        if side % self._joined:
            raise config.damaged(f"a tile's side of {side} patches is not a multiple of scale_factor")
        if side not in _ORDERED_SIDES:
            raise config.unsupported(f"tiles with a side of {side} patches, whose positions depend on torch's rounding")

    def features(self, layers: Layers) -> ir.Value:
        joined = self._joined
        width = self._tower.width
        side = self._tower.side // joined
        # Pixel shuffle: from [tiles, patches, width] to [tiles, rows, joined * joined * width].
        x = layers.reshape(self._tower.encode(layers), 0, side, joined, side, joined * width)
        x = layers.reshape(layers.op("Transpose", x, perm=[0, 1, 3, 2, 4]), 0, self.rows, -1)
        name = "model.connector.modality_projection.proj"
        return layers.linear(name, x, self.dims.hidden, joined**2 * width, bias=False)
