"""What models that read pictures share: a vision stage, an embedding stage, and any text model as the decoder."""

from abc import abstractmethod
from typing import Any

import onnx_ir as ir

from genloop.converter.architectures.base import Architecture
from genloop.converter.architectures.text import TEXT_MODELS, choose
from genloop.converter.config import Config
from genloop.converter.conversion import Conversion
from genloop.converter.decoder import TOKENS
from genloop.converter.layers import Layers


class VisionModel(Architecture):
    ROLES = ("vision", "embedding", "decoder")

    rows: int  # feature vectors for each tile
    image_token: int

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        text = self.config.section("text_config").with_defaults({"model_type": "llama"})
        self.text = choose(text, TEXT_MODELS, "text model")(text)
        self.dims = self.text.dims
        self.unused = self.text.unused

    @abstractmethod
    def features(self, layers: Layers) -> ir.Value:
        """From the graph's input, pixel_values, to `[tiles, rows, hidden]`."""

    def write(self, conversion: Conversion) -> None:
        tied = bool(self.config.get("tie_word_embeddings") or self.text.config.get("tie_word_embeddings"))
        if tied:
            conversion.checkpoint.tie(self.text.EMBEDDING, "lm_head")
        with conversion.stage("vision") as layers:
            layers.output("image_features", self.features(layers), "tiles", self.rows, self.dims.hidden)
        with conversion.stage("embedding") as layers:
            layers.output("inputs_embeds", self.text.embed(layers), *TOKENS, self.dims.hidden)
        with conversion.stage("decoder") as layers:
            embeds = layers.input("inputs_embeds", layers.type, *TOKENS, self.dims.hidden)
            self.text.decode(layers, embeds, tied)

    def special_tokens(self) -> dict[str, Any]:
        own = {key: token for key, token in super().special_tokens().items() if token is not None}
        return self.text.special_tokens() | own | {"image_token_id": self.image_token}
