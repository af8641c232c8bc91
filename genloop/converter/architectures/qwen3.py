"""Qwen3: Qwen2 with a norm on each head's queries and keys, in place of the biases."""

import onnx_ir as ir

from genloop.converter.architectures.llama import Llama
from genloop.converter.architectures.qwen2 import Qwen2
from genloop.converter.config import Config
from genloop.converter.layers import Layers


class Qwen3(Qwen2):
    DEFAULTS = {**Qwen2.DEFAULTS, "head_dim": 128}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.qkv_bias = self.output_bias = bool(config.get("attention_bias"))

    def qkv(self, layers: Layers, name: str, x: ir.Value) -> list[ir.Value]:
        return normed_qkv(self, layers, name, x)


def normed_qkv(model: Llama, layers: Layers, name: str, x: ir.Value) -> list[ir.Value]:
    """Queries, keys and values, with an RMS norm on each head of the first two. Gemma 3 has the same."""

    def project(part: str, width: int) -> ir.Value:
        return layers.linear(f"{name}.{part}_proj", x, width, model.dims.hidden, model.qkv_bias)

    def normed(part: str, y: ir.Value, width: int) -> ir.Value:
        heads = model.stream(layers, layers.reshape(y, 0, -1, model.dims.head_dim), model.dims.head_dim)
        return layers.reshape(heads.rms_norm(f"{name}.{part}_norm"), 0, -1, width)

    q = project("q", model.query_width)
    k = project("k", model.kv_width)
    v = project("v", model.kv_width)
    return [normed("q", q, model.query_width), normed("k", k, model.kv_width), v]
