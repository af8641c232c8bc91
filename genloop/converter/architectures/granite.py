"""Dense Granite: Llama with a factor on the embedding, the attention's scores, each block's result and the logits."""

import onnx_ir as ir

from genloop.converter.architectures.llama import Llama
from genloop.converter.config import FULL, Config
from genloop.converter.decoder import DecoderBuilder
from genloop.converter.layers import Layers
from genloop.converter.rope import Rope


class Granite(Llama):
    """The factors stay out of the weights, since they also apply to what an adapter adds."""

    DEFAULTS = {
        **Llama.DEFAULTS,
        "embedding_multiplier": 1,
        "attention_multiplier": 1,
        "residual_multiplier": 1,
        "logits_scaling": 1,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.scale = self.config.number("attention_multiplier")
        self.logit_scale = 1 / self.config.number("logits_scaling")
        self._embedding_scale = self.config.number("embedding_multiplier")
        self._residual_scale = self.config.number("residual_multiplier")

    def body(self, layers: Layers, decoder: DecoderBuilder, x: ir.Value) -> ir.Value:
        # Here and not in `embed`, because a pipeline's image features are scaled too.
        return super().body(layers, decoder, layers.scaled("embed", x, self._embedding_scale))

    def attention(self, layers: Layers, decoder: DecoderBuilder, index: int, x: ir.Value) -> ir.Value:
        x = super().attention(layers, decoder, index, x)
        return layers.scaled(f"model.layers.{index}.self_attn", x, self._residual_scale)

    def mlp(self, layers: Layers, name: str, x: ir.Value) -> ir.Value:
        return layers.scaled(name, super().mlp(layers, name, x), self._residual_scale)


class Granite4(Granite):
    """Granite 4 has one model type for all its sizes. The dense ones have neither experts nor Mamba layers."""

    DEFAULTS = {**Granite.DEFAULTS, "num_local_experts": 8, "shared_intermediate_size": 1024}
    ALIASES = {"layers_block_type": "layer_types"}
    GENAI_TYPE = "granite"
    MLP = "shared_mlp"
    DOWN = "output_linear"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config = self.config
        if config.get("num_local_experts"):
            raise config.unsupported("a mixture of experts (num_local_experts)")
        config.refuse("mlp_bias")
        if config.get("normalization_function") not in (None, "rmsnorm"):
            raise config.unsupported(f"the normalization_function {config.get('normalization_function')!r}")
        positions = config.get("position_embedding_type")
        if positions not in ("rope", "nope", None):
            raise config.unsupported(f"the position_embedding_type {positions!r}")
        self._has_rope = positions == "rope"
        self.inner = config.size("shared_intermediate_size")

    def layer_kinds(self) -> list[str]:
        if self.config.get("layer_types") is None:
            raise self.config.unsupported("Mamba layers (the default of layer_types)")
        self.listed_kinds(known=("attention", FULL))
        return [FULL] * self.dims.layers

    def layer_rope(self, index: int) -> Rope | None:
        return super().layer_rope(index) if self._has_rope else None

    def gate_and_up(self, layers: Layers, name: str, x: ir.Value) -> list[ir.Value]:
        return self.fused_gate_and_up(layers, name, "input_linear", x)
