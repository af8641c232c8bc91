"""Gemma 3's text model: local and global layers with a rope each, and norms on both sides of every block."""

import onnx_ir as ir

from genloop.converter.architectures.llama import Llama
from genloop.converter.architectures.qwen3 import normed_qkv
from genloop.converter.config import FULL, SLIDING, Config
from genloop.converter.decoder import DecoderBuilder
from genloop.converter.layers import Layers, ResidualStream
from genloop.converter.rope import Rope, global_rope_settings, local_rope_settings, read_rope


class Gemma3(Llama):
    DEFAULTS = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    }
    ACTIVATION = "hidden_activation"
    GAIN_OFFSET = 1

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.refuse("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention", "mlp_bias")
        self.scale = self.config.number("query_pre_attn_scalar") ** -0.5

    def layer_kinds(self) -> list[str]:
        if listed := self.listed_kinds():
            return listed
        period = self.config.size("sliding_window_pattern")
        return [SLIDING if (index + 1) % period else FULL for index in range(self.dims.layers)]

    def rope(self, kind: str) -> Rope:
        settings = global_rope_settings(self.config) if kind == FULL else local_rope_settings(self.config)
        return read_rope(settings, self.dims.head_dim, self.dims.context)

    def embed(self, layers: Layers) -> ir.Value:
        return layers.op("Mul", super().embed(layers), layers.floats("embed.scale", self.dims.hidden**0.5))

    def layer(self, layers: Layers, decoder: DecoderBuilder, stream: ResidualStream, index: int) -> None:
        layer = f"model.layers.{index}"

        def add(norm: str, update: ir.Value) -> None:
            stream.add(self.stream(layers, update, self.dims.hidden).rms_norm(f"{layer}.{norm}"))

        x = stream.rms_norm(f"{layer}.input_layernorm")
        add("post_attention_layernorm", self.attention(layers, decoder, index, x))
        x = stream.rms_norm(f"{layer}.pre_feedforward_layernorm")
        add("post_feedforward_layernorm", self.mlp(layers, f"{layer}.mlp", x))

    def qkv(self, layers: Layers, name: str, x: ir.Value) -> list[ir.Value]:
        return normed_qkv(self, layers, name, x)
