"""What an architecture is: it reads a config, and writes a conversion's stages."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import onnx_ir as ir

from genloop.converter.config import Config
from genloop.converter.conversion import Conversion
from genloop.converter.decoder import TOKENS, DecoderBuilder, Dimensions
from genloop.converter.format import WEIGHTS, WEIGHTS_INDEX
from genloop.converter.layers import Layers


class Architecture(ABC):
    """The constructor reads only the config, and refuses whatever in it cannot be converted."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {}  # transformers' own, for the settings that matter here
    ALIASES: ClassVar[Mapping[str, str]] = {}  # other names that transformers takes for a setting, and prefers
    ROLES: ClassVar[tuple[str, ...]] = ("decoder",)
    GENAI_TYPE: ClassVar[str] = ""  # in genai_config.json, if not the model_type

    dims: Dimensions  # of the decoder
    renames: Mapping[str, str] = {}  # see Checkpoint
    unused = r"rotary_emb\.inv_freq$"  # a pattern for the tensors that are known to play no part

    def __init__(self, config: Config) -> None:
        aliased = {own: config.get(alias) for alias, own in self.ALIASES.items() if config.get(alias) is not None}
        self.config = config.with_values(aliased).with_defaults(self.DEFAULTS)
        if config.get("quantization_config"):
            raise config.unsupported("a quantized checkpoint")
        config.refuse("per_layer_config")
        if config.get("transformers_weights") not in (None, WEIGHTS, WEIGHTS_INDEX):
            raise config.unsupported("a file of weights with a name of its own (transformers_weights)")
        causal = config.get("is_causal")  # transformers applies it to every attention, an encoder's too
        changes_nothing = causal is None or (causal and self.ROLES == ("decoder",))
        if not changes_nothing:
            raise config.unsupported("attention in another direction than the architecture's (is_causal)")

    @abstractmethod
    def write(self, conversion: Conversion) -> None:
        """Builds one stage for each role."""

    def special_tokens(self) -> dict[str, Any]:
        """The special tokens' ids, under their names in genai_config.json."""
        return {key: self.config.get(key) for key in ("bos_token_id", "pad_token_id", "eos_token_id")}


class TextModel(Architecture):
    """A decoder that stands alone, or within a pipeline that embeds for it."""

    BODY: ClassVar[str] = "model"  # the module that holds all but the head
    EMBEDDING: ClassVar[str] = "model.embed_tokens"

    logit_scale: float = 1  # of its own head. In transformers, a pipeline has another, which is never scaled

    def write(self, conversion: Conversion) -> None:
        if self.config.get("tie_word_embeddings"):
            conversion.checkpoint.tie(self.EMBEDDING, "lm_head")
        with conversion.stage("decoder") as layers:
            self.decode(layers, self.embed(layers), scale=self.logit_scale)

    def embed(self, layers: Layers) -> ir.Value:
        ids = layers.input("input_ids", ir.DataType.INT64, *TOKENS)
        return layers.embed(self.EMBEDDING, ids, self.dims.vocab, self.dims.hidden)

    def decode(self, layers: Layers, x: ir.Value, tied: bool = False, scale: float = 1) -> None:
        """From embedded tokens to logits. `tied` ties the head even if this config does not, and `scale` multiplies."""
        decoder = DecoderBuilder(layers, self.dims)
        tied = tied or self.config.get("tie_word_embeddings")
        decoder.finish(self.body(layers, decoder, x), "lm_head", self.EMBEDDING if tied else None, scale)

    @abstractmethod
    def body(self, layers: Layers, decoder: DecoderBuilder, x: ir.Value) -> ir.Value:
        """From embedded tokens to what the head reads."""
