"""Gemma 3 from 4B on, whose checkpoints also hold a vision tower. Only the text model is converted."""

from typing import Any

from genloop.converter.architectures.base import Architecture
from genloop.converter.architectures.gemma3 import Gemma3
from genloop.converter.architectures.text import choose
from genloop.converter.config import Config
from genloop.converter.conversion import Conversion


class Gemma3Large(Architecture):
    DEFAULTS = {"tie_word_embeddings": True}
    GENAI_TYPE = "gemma3_text"
    renames = {
        r"(model\.)?language_model\.lm_head\.": "lm_head.",
        r"(model\.)?language_model\.(model\.)?": "model.",
    }
    unused = Gemma3.unused + r"|^(model\.)?(vision_tower|multi_modal_projector)\."

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        text = self.config.section("text_config").with_defaults({"model_type": "gemma3_text"})
        # The head belongs to the outer model, so its config says whether that is tied.
        text = text.with_values({"tie_word_embeddings": self.config.get("tie_word_embeddings")})
        self._text = choose(text, {"gemma3_text": Gemma3}, "text model")(text)
        self.dims = self._text.dims

    def write(self, conversion: Conversion) -> None:
        self._text.write(conversion)

    def special_tokens(self) -> dict[str, Any]:
        own = {key: token for key, token in super().special_tokens().items() if token is not None}
        return self._text.special_tokens() | own
