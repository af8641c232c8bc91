"""Phi-3, Phi-3.5 and Phi-4: fused projections, long rope, and a rotary that may cover only part of a head."""

import onnx_ir as ir

from genloop.converter.architectures.llama import Llama
from genloop.converter.config import FULL, SLIDING, Config
from genloop.converter.layers import Layers
from genloop.converter.rope import Rope, read_rope, rope_settings, rope_type


class Phi3(Llama):
    DEFAULTS = {
        **Llama.DEFAULTS,
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.refuse("attention_bias", "mlp_bias", "lm_head_bias")

    def layer_kinds(self) -> list[str]:
        return [FULL if self.config.get("sliding_window") is None else SLIDING] * self.dims.layers

    def rope(self, kind: str) -> Rope:
        settings = rope_settings(self.config)
        if rope_type(settings) in ("su", "yarn"):  # the first releases' names for longrope
            settings = settings.with_values({"rope_type": "longrope"})
        return read_rope(settings, self.dims.head_dim, self.dims.context, partial=True)

    def qkv(self, layers: Layers, name: str, x: ir.Value) -> list[ir.Value]:
        return [
            layers.linear(f"{name}.qkv_proj", x, self.query_width + 2 * self.kv_width, self.dims.hidden, bias=False)
        ]

    def gate_and_up(self, layers: Layers, name: str, x: ir.Value) -> list[ir.Value]:
        return self.fused_gate_and_up(layers, name, "gate_up_proj", x)
