"""What makes a graph a decoder: its mask, positions, caches and logits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from genloop.converter.config import Config
from genloop.converter.format import MAX_LAYERS
from genloop.converter.layers import Layers
from genloop.converter.rope import Rope

# Prefixes of each layer's "key" and "value" tensors.
PAST = "past_key_values.%d."
PRESENT = "present.%d."
CROSS = "cross.%d."
TOKENS = ("batch_size", "sequence_length")  # the first two axes of every tensor that has a row for each token
_MAX_HEAD_DIM = 4096
_MAX_CONTEXT = 1 << 24  # beyond which float32 cannot tell positions apart
_INT32 = ir.DataType.INT32
_INT64 = ir.DataType.INT64


@dataclass(frozen=True)
class Dimensions:
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int

    def checked(self, config: Config) -> "Dimensions":
        if self.heads % self.kv_heads:
            raise config.damaged(f"{self.heads} attention heads cannot share {self.kv_heads} num_key_value_heads")
        if self.layers > MAX_LAYERS:
            raise config.damaged(f"it has {self.layers} layers, and the limit is {MAX_LAYERS}")
        if self.context > _MAX_CONTEXT:
            raise config.damaged(f"it has {self.context} positions, and the limit is {_MAX_CONTEXT}")
        if self.head_dim > _MAX_HEAD_DIM:
            raise config.damaged(f"its heads have size {self.head_dim}, and the limit is {_MAX_HEAD_DIM}")
        if self.head_dim % 16:
            raise config.unsupported(f"heads of size {self.head_dim} (onnxruntime needs a multiple of 16)")
        return self


class DecoderBuilder:
    """Adds a decoder's inputs, attention and outputs to the graph `layers`."""

    def __init__(self, layers: Layers, dims: Dimensions) -> None:
        self._layers = layers
        self._dims = dims
        mask = layers.input("attention_mask", _INT64, "batch_size", "total_sequence_length")
        one = layers.integers(1)
        last = layers.op("Sub", layers.op("ReduceSum", mask, one, keepdims=0), one)
        self._width = layers.op("Gather", layers.op("Shape", mask), layers.constant("one", np.int64(1)))
        # GroupQueryAttention's two lengths: each row's last position, and the mask's width.
        self._lengths = [layers.op("Cast", length, to=_INT32) for length in (last, self._width)]
        self._tables: dict[Rope, list[ir.Value]] = {}
        self._presents: dict[str, ir.Value] = {}

    def add_positions(self, name: str, x: ir.Value) -> ir.Value:
        """Adds the learned position embedding `name`."""
        layers = self._layers
        table = layers.floats(f"{name}.weight", layers.read(f"{name}.weight", self._dims.context, self._dims.hidden))
        return layers.op("Add", x, layers.op("Gather", table, layers.input("position_ids", _INT64, *TOKENS)))

    def attention(
        self, index: int, qkv: list[ir.Value], scale: float, rope: Rope | None = None, window: int | None = None
    ) -> ir.Value:
        """Causal attention, as `[batch, tokens, heads * head_dim]`. A window includes the token itself.

        `qkv` has the queries, keys and values, or one tensor that holds all three side by side.
        """
        layers = self._layers
        dims = self._dims
        shape = ("batch_size", dims.kv_heads, "past_sequence_length", dims.head_dim)
        past = [layers.input(PAST % index + kind, layers.type, *shape) for kind in ("key", "value")]
        settings: dict[str, Any] = {"num_heads": dims.heads, "kv_num_heads": dims.kv_heads, "scale": scale}
        settings["do_rotary"] = int(rope is not None)
        if window is not None and window < dims.context:
            settings["local_window_size"] = window
        absent = [None] * (3 - len(qkv))
        tables = self._rotary(rope) if rope else []
        inputs = [*qkv, *absent, *past, *self._lengths, *tables]
        y, key, value = layers.node("GroupQueryAttention", inputs, 3, **settings)
        self._presents |= {PRESENT % index + "key": key, PRESENT % index + "value": value}
        return y

    def finish(self, x: ir.Value, head: str, tied_to: str | None, scale: float = 1) -> None:
        """Adds the head on `x`, `[batch, tokens, hidden]`, and declares the logits and presents as outputs."""
        layers = self._layers
        dims = self._dims
        logits = layers.scaled("logits", layers.head(head, x, dims.vocab, dims.hidden, tied_to), scale)
        layers.output("logits", logits, *TOKENS, dims.vocab, dtype=ir.DataType.FLOAT)
        for name, value in self._presents.items():
            layers.output(name, value, "batch_size", dims.kv_heads, "total_sequence_length", dims.head_dim)

    def _rotary(self, rope: Rope) -> list[ir.Value]:
        """The cosine and sine tables, `[positions, pairs]`. A long rope picks one of two sets by the mask's width."""
        layers = self._layers
        context = self._dims.context
        if rope in self._tables:
            return self._tables[rope]
        if rope.long and rope.threshold < context:
            beyond = layers.op("Greater", self._width, layers.constant("rope_threshold", np.int64(rope.threshold)))
            long = self._branch("long", rope.tables(context, long=True))
            short = self._branch("short", rope.tables(rope.threshold))
            self._tables[rope] = layers.node("If", [beyond], 2, then_branch=long, else_branch=short)
        else:
            suffix = f"_{len(self._tables)}" if self._tables else ""
            tables = rope.tables(context).items()
            self._tables[rope] = [layers.floats(f"{kind}_cache{suffix}", table) for kind, table in tables]
        return self._tables[rope]

    def _branch(self, regime: str, tables: dict[str, Any]) -> ir.Graph:
        nodes = []
        for kind, table in tables.items():
            output = ir.val(f"{kind}_cache_{regime}", self._layers.type, table.shape)
            value = ir.Tensor(self._layers.rounded(table))
            nodes.append(ir.node("Constant", [], {"value": value}, outputs=[output], name=output.name))
        return ir.Graph([], [node.outputs[0] for node in nodes], nodes=nodes, name=f"{regime}_rope")
