"""The layers that architectures share, as ONNX nodes in the dialect that onnxruntime-genai runs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.converter.checkpoint import Checkpoint
from genloop.converter.config import Config
from genloop.converter.forms import ConversionTarget
from genloop.converter.graph import Graph, StoredMatrix
from genloop.graph.quantize import BLOCK
from genloop.graph.weights import WeightFile
from genloop.progress import track

# transformers' names, and the function that each stands for.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "tanh gelu",
    "gelu_fast": "tanh gelu",
    "gelu_pytorch_tanh": "tanh gelu",
    "quick_gelu": "quick gelu",
    "relu": "relu",
}


def activation(config: Config, key: str) -> str:
    """The activation that this setting names, as `Layers.activate` takes it."""
    if str(config.get(key)) not in _ACTIVATIONS:
        raise config.unsupported(f"the activation {config.get(key)!r} ({key})")
    return _ACTIVATIONS[config.get(key)]


class Layers(Graph):
    """A graph whose layers find their weights in a checkpoint, under the name of their module."""

    def __init__(self, role: str, weights: WeightFile, target: ConversionTarget, checkpoint: Checkpoint) -> None:
        super().__init__(role, weights, target)
        self.checkpoint = checkpoint
        self.read = checkpoint.read
        self._role = role
        # Rounding the embedding and the head costs far more quality than rounding any other matrix.
        self._vocab_bits = 8 if target.bits else None
        self._embedding: StoredMatrix | None = None

    def each(self, count: int) -> Iterable[int]:
        """The layers' numbers, with a progress bar."""
        return track(range(count), f"Converting the {self._role} stage to {self.target.precision}")

    def embed(self, name: str, ids: ir.Value, vocab: int, width: int) -> ir.Value:
        """From ids, `[batch, tokens]`, to `[batch, tokens, width]`. Only the gathered rows are dequantized."""
        weight = self.read(f"{name}.weight", vocab, width)
        if self._vocab_bits is None:
            return self.op("Gather", self.floats("embed.weight", weight), ids)
        self._embedding = self.matrix("embed", weight, self._vocab_bits)
        codes, scales = (self.op("Gather", tensor, ids) for tensor in self._embedding.tensors)
        levels = self.op("Sub", self.op("Cast", codes, to=self.type), self.floats("embed.zero", 128))
        blocks = self.op("Mul", levels, self.op("Unsqueeze", scales, self.integers(-1)))  # [batch, tokens, n, BLOCK]
        rows = self.reshape(blocks, 0, 0, -1)
        return self.slice(rows, -1, 0, width) if width % BLOCK else rows

    def head(self, name: str, x: ir.Value, vocab: int, width: int, tied_to: str | None) -> ir.Value:
        """A head that the checkpoint stores is used even if the config ties it to the embedding."""
        if tied_to and f"{name}.weight" not in self.checkpoint:
            if self._embedding:
                return self.multiply(x, self._embedding)
            name = tied_to
        return self.multiply(x, self.matrix("lm_head", self.read(f"{name}.weight", vocab, width), self._vocab_bits))

    def affine(self, name: str, x: ir.Value, weight: NDArray[Any], bias: NDArray[Any] | None = None) -> ir.Value:
        y = self.multiply(x, self.matrix(name, weight, self.target.bits))
        return y if bias is None else self.op("Add", y, self.floats(f"{name}.bias", bias))

    def linear(self, name: str, x: ir.Value, rows: int, columns: int, bias: bool = True) -> ir.Value:
        weight = self.read(f"{name}.weight", rows, columns)
        return self.affine(name, x, weight, self.read(f"{name}.bias", rows) if bias else None)

    def joined(self, prefix: str, x: ir.Value, columns: int, biased: Iterable[str], **parts: int) -> ir.Value:
        """One matmul for several projections. `parts` has each one's rows, and `biased` names those with a bias."""
        weight = np.concatenate([self.read(f"{prefix}.{part}.weight", rows, columns) for part, rows in parts.items()])
        biases = {part: self.read(f"{prefix}.{part}.bias", parts[part]).astype(np.float32) for part in biased}
        bias = np.concatenate([biases.get(part, np.zeros(rows, np.float32)) for part, rows in parts.items()])
        return self.affine(f"{prefix}.{'+'.join(parts)}", x, weight, bias if biases else None)

    def scaled(self, name: str, x: ir.Value, factor: float) -> ir.Value:
        return x if factor == 1 else self.op("Mul", x, self.floats(f"{name}.multiplier", factor))

    def activate(self, kind: str, x: ir.Value) -> ir.Value:
        if kind == "silu":
            return self.op("Mul", x, self.op("Sigmoid", x))
        if kind == "quick gelu":
            return self.op("QuickGelu", x, alpha=1.702)
        if kind == "relu":
            return self.op("Relu", x)
        return self.op("Gelu", x, approximate="tanh" if kind == "tanh gelu" else "none")

    def mlp(self, prefix: str, x: ir.Value, width: int, inner: int, kind: str) -> ir.Value:
        x = self.activate(kind, self.linear(f"{prefix}.fc1", x, inner, width))
        return self.linear(f"{prefix}.fc2", x, width, inner)

    def full_attention(self, prefix: str, x: ir.Value, width: int, heads: int, key_bias: bool = True) -> ir.Value:
        """An encoder's attention, with its projections."""
        q = self.linear(f"{prefix}.q_proj", x, width, width)
        k = self.linear(f"{prefix}.k_proj", x, width, width, key_bias)
        v = self.linear(f"{prefix}.v_proj", x, width, width)
        return self.linear(f"{prefix}.out_proj", self.attend(q, k, v, heads, width // heads), width, width)

    def attend(self, q: ir.Value, k: ir.Value, v: ir.Value, heads: int, head_dim: int) -> ir.Value:
        """Every query sees every key."""
        return self.op("MultiHeadAttention", q, k, v, num_heads=heads, scale=head_dim**-0.5)


class ResidualStream:
    """The hidden states between layers. An addition is put off until the next norm, and fused into its node."""

    def __init__(self, layers: Layers, x: ir.Value, width: int, epsilon: float, gain_offset: float = 0) -> None:
        """An RMS norm's gain is its stored weight plus `gain_offset`."""
        self._layers = layers
        self._x = x  # [batch, tokens, width]
        self._width = width
        self._epsilon = epsilon
        self._gain_offset = gain_offset
        self._update: ir.Value | None = None  # not yet added to `_x`

    def add(self, update: ir.Value) -> None:
        self._x = self.total()
        self._update = update

    def total(self) -> ir.Value:
        if self._update is not None:
            self._x = self._layers.op("Add", self._x, self._update)
            self._update = None
        return self._x

    def rms_norm(self, name: str) -> ir.Value:
        gain = self._layers.read(f"{name}.weight", self._width).astype(np.float32) + self._gain_offset
        return self._normalized("SimplifiedLayerNormalization", self._layers.floats(f"{name}.weight", gain))

    def layer_norm(self, name: str) -> ir.Value:
        gain = self._layers.floats(f"{name}.weight", self._layers.read(f"{name}.weight", self._width))
        bias = self._layers.floats(f"{name}.bias", self._layers.read(f"{name}.bias", self._width))
        return self._normalized("LayerNormalization", gain, bias)

    def _normalized(self, kind: str, *weights: ir.Value) -> ir.Value:
        if self._update is None:
            return self._layers.op(kind, self._x, *weights, epsilon=self._epsilon, axis=-1, stash_type=1)
        inputs: list[ir.Value | None] = [self._x, self._update, *weights]
        normal, mean, deviation, self._x = self._layers.node(f"Skip{kind}", inputs, 4, epsilon=self._epsilon)
        mean.name = deviation.name = ""  # ONNX leaves out an output that has no name
        self._update = None
        return normal
