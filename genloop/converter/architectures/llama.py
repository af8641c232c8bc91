"""Llama, which most other text architectures vary."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import onnx_ir as ir

from genloop.converter.architectures.base import TextModel
from genloop.converter.config import FULL, SLIDING, Config
from genloop.converter.decoder import DecoderBuilder, Dimensions
from genloop.converter.layers import Layers, ResidualStream, activation
from genloop.converter.rope import Rope, read_rope, rope_settings


class Llama(TextModel):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
    }
    ACTIVATION: ClassVar[str] = "hidden_act"  # the setting that names it
    GAIN_OFFSET: ClassVar[float] = 0  # what is added to each norm's stored weight
    MLP: ClassVar[str] = "mlp"  # the feed-forward module's name
    DOWN: ClassVar[str] = "down_proj"  # and that of its last projection
    renames: Mapping[str, str] = {r"(?=(embed_tokens|layers|norm)\.)": "model."}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config = self.config
        config.refuse("rope_interleaved")
        hidden = config.size("hidden_size")
        heads = config.size("num_attention_heads")
        self.dims = Dimensions(
            vocab=config.size("vocab_size"),
            hidden=hidden,
            layers=config.size("num_hidden_layers"),
            heads=heads,
            kv_heads=config.size("num_key_value_heads", heads),
            head_dim=config.size("head_dim", hidden // heads),
            context=config.size("max_position_embeddings", self.DEFAULTS["max_position_embeddings"]),
        ).checked(config)
        self.query_width = heads * self.dims.head_dim
        self.kv_width = self.dims.kv_heads * self.dims.head_dim
        self.inner = config.size("intermediate_size")
        self.epsilon = config.number("rms_norm_eps")
        self.activation = activation(config, self.ACTIVATION)
        self.scale: float = self.dims.head_dim**-0.5
        self.qkv_bias = self.output_bias = bool(config.get("attention_bias"))
        self.mlp_bias = bool(config.get("mlp_bias"))
        self.kinds = self.layer_kinds()
        self.windows = {SLIDING: config.size("sliding_window")} if SLIDING in self.kinds else {}
        self.ropes = {kind: self.rope(kind) for kind in dict.fromkeys(self.kinds)}
        if len({rope for rope in self.ropes.values() if rope.long}) > 1:
            raise config.unsupported("two different long ropes")
        context = max(self.dims.context, *(rope.reach for rope in self.ropes.values()))
        self.dims = replace(self.dims, context=context).checked(config)

    def layer_kinds(self) -> list[str]:
        return [FULL] * self.dims.layers

    def listed_kinds(self, known: tuple[str, ...] = (FULL, SLIDING)) -> list[str] | None:
        """The config's layer_types, for the architectures that heed them."""
        kinds = self.config.get("layer_types")
        if kinds is not None and (not isinstance(kinds, list) or len(kinds) != self.dims.layers):
            raise self.config.damaged(f"layer_types must be a list of {self.dims.layers} names")
        if unknown := [kind for kind in kinds or () if kind not in known]:
            raise self.config.unsupported(f"layers of the type {unknown[0]!r} (layer_types)")
        return kinds

    def rope(self, kind: str) -> Rope:
        return read_rope(rope_settings(self.config), self.dims.head_dim, self.dims.context)

    def layer_rope(self, index: int) -> Rope | None:
        return self.ropes[self.kinds[index]]

    def stream(self, layers: Layers, x: ir.Value, width: int) -> ResidualStream:
        return ResidualStream(layers, x, width, self.epsilon, self.GAIN_OFFSET)

    def body(self, layers: Layers, decoder: DecoderBuilder, x: ir.Value) -> ir.Value:
        stream = self.stream(layers, x, self.dims.hidden)
        for index in layers.each(self.dims.layers):
            self.layer(layers, decoder, stream, index)
        return stream.rms_norm("model.norm")

    def layer(self, layers: Layers, decoder: DecoderBuilder, stream: ResidualStream, index: int) -> None:
        layer = f"model.layers.{index}"
        x = stream.rms_norm(f"{layer}.input_layernorm")
        stream.add(self.attention(layers, decoder, index, x))
        x = stream.rms_norm(f"{layer}.post_attention_layernorm")
        stream.add(self.mlp(layers, f"{layer}.{self.MLP}", x))

    def attention(self, layers: Layers, decoder: DecoderBuilder, index: int, x: ir.Value) -> ir.Value:
        name = f"model.layers.{index}.self_attn"
        window = self.windows.get(self.kinds[index])
        x = decoder.attention(index, self.qkv(layers, name, x), self.scale, self.layer_rope(index), window)
        return layers.linear(f"{name}.o_proj", x, self.dims.hidden, self.query_width, self.output_bias)

    def qkv(self, layers: Layers, name: str, x: ir.Value) -> list[ir.Value]:
        parts = {"q_proj": self.query_width, "k_proj": self.kv_width, "v_proj": self.kv_width}
        return [layers.joined(name, x, self.dims.hidden, parts if self.qkv_bias else (), **parts)]

    def mlp(self, layers: Layers, name: str, x: ir.Value) -> ir.Value:
        gate, up = self.gate_and_up(layers, name, x)
        x = layers.op("Mul", layers.activate(self.activation, gate), up)
        return layers.linear(f"{name}.{self.DOWN}", x, self.dims.hidden, self.inner, self.mlp_bias)

    def gate_and_up(self, layers: Layers, name: str, x: ir.Value) -> list[ir.Value]:
        gate = layers.linear(f"{name}.gate_proj", x, self.inner, self.dims.hidden, self.mlp_bias)
        up = layers.linear(f"{name}.up_proj", x, self.inner, self.dims.hidden, self.mlp_bias)
        return [gate, up]

    def fused_gate_and_up(self, layers: Layers, name: str, module: str, x: ir.Value) -> list[ir.Value]:
        """For a checkpoint in which one module holds both, without biases."""
        both = layers.read(f"{name}.{module}.weight", 2 * self.inner, self.dims.hidden)
        return [
            layers.affine(f"{name}.gate_proj", x, both[: self.inner]),
            layers.affine(f"{name}.up_proj", x, both[self.inner :]),
        ]
