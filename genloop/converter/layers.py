"""The layers that decoder architectures share, as ONNX nodes in the dialect that onnxruntime-genai runs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.converter.forms import Form
from genloop.converter.quantize import BLOCK, quantize
from genloop.converter.weights import WeightFile
from genloop.errors import ModelError

_CONTRIB = {"MatMulNBits", "GroupQueryAttention", "SkipSimplifiedLayerNormalization"}
_FLOAT, _INT32, _INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
PAST, PRESENT = "past_key_values.%d.", "present.%d."


@dataclass(frozen=True)
class Dimensions:
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int


@dataclass(frozen=True)
class Matrix:
    """A stored `[rows, columns]` weight: transposed floats, or codes and scales."""

    rows: int
    columns: int
    bits: int | None
    tensors: tuple[ir.Value, ...]


class DecoderBuilder:
    def __init__(self, weights: WeightFile, dims: Dimensions, form: Form) -> None:
        self.dims = dims
        self._weights = weights
        self._bits = form.bits
        self._form, self._type = form, ir.DataType.from_numpy(form.floats)
        # Rounding the embedding and the head costs far more quality than rounding any other matrix.
        self._vocab_bits = self._bits and 8
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": 21, "com.microsoft": 1}, name="decoder")
        self._ids = self._input("input_ids", _INT64, "batch_size", "sequence_length")
        self._lengths = self._read_mask(self._input("attention_mask", _INT64, "batch_size", "total_sequence_length"))

    def embedding(self, weight: NDArray[Any]) -> tuple[ir.Value, Matrix | None]:
        """The embedded tokens, and the stored matrix if a tied head can share it."""
        if self._vocab_bits is None:
            return self.op("Gather", self.constant("embed.weight", self._floats(weight)), self._ids), None
        matrix = self._store("embed", weight, self._vocab_bits)
        codes, scales = (self.op("Gather", tensor, self._ids) for tensor in matrix.tensors)
        levels = self.op("Sub", self.op("Cast", codes, to=self._type), self.constant("embed.zero", self._floats(128)))
        blocks = self.op("Mul", levels, self.op("Unsqueeze", scales, self._integers(-1)))
        rows = self.op("Reshape", blocks, self._integers(0, 0, -1))
        if matrix.columns % BLOCK:
            rows = self.op("Slice", rows, self._integers(0), self._integers(matrix.columns), self._integers(-1))
        return rows, matrix

    def linear(self, name: str, x: ir.Value, weight: NDArray[Any], bias: NDArray[Any] | None = None) -> ir.Value:
        y = self._multiply(x, self._store(name, weight, self._bits))
        return y if bias is None else self.op("Add", y, self.constant(f"{name}.bias", self._floats(bias)))

    def head(self, x: ir.Value, weight: NDArray[Any] | Matrix) -> ir.Value:
        matrix = weight if isinstance(weight, Matrix) else self._store("lm_head", weight, self._vocab_bits)
        return self._multiply(x, matrix)

    def rms_norm(
        self, name: str, x: ir.Value, update: ir.Value | None, weight: NDArray[Any], epsilon: float
    ) -> tuple[ir.Value, ir.Value]:
        """Adds `update` to the residual stream `x`. Returns the normalized sum, and the sum."""
        gain = self.constant(f"{name}.weight", self._floats(weight))
        if update is None:
            return self.op("SimplifiedLayerNormalization", x, gain, epsilon=epsilon, axis=-1, stash_type=1), x
        normal, mean, deviation, total = self._node(
            "SkipSimplifiedLayerNormalization", [x, update, gain], {"epsilon": epsilon}, outputs=4
        )
        mean.name = deviation.name = ""
        return normal, total

    def rotary_tables(self, frequencies: NDArray[np.float32]) -> tuple[ir.Value, ir.Value]:
        angles = np.outer(np.arange(self.dims.context, dtype=np.float32), frequencies)  # float32, as in transformers
        return self.constant("cos_cache", self._floats(np.cos(angles))), self.constant(
            "sin_cache", self._floats(np.sin(angles))
        )

    def attention(self, layer: int, qkv: ir.Value, rotary: tuple[ir.Value, ir.Value]) -> ir.Value:
        dims = self.dims
        past = [
            self._input(
                PAST % layer + kind, self._type, "batch_size", dims.kv_heads, "past_sequence_length", dims.head_dim
            )
            for kind in ("key", "value")
        ]
        settings = {
            "num_heads": dims.heads,
            "kv_num_heads": dims.kv_heads,
            "scale": dims.head_dim**-0.5,
            "do_rotary": 1,
        }
        y, *present = self._node("GroupQueryAttention", [qkv, None, None, *past, *self._lengths, *rotary], settings, 3)
        for value, kind in zip(present, ("key", "value"), strict=True):
            self._output(
                value, PRESENT % layer + kind, self._type, dims.kv_heads, "total_sequence_length", dims.head_dim
            )
        return y

    def swiglu(self, gate: ir.Value, up: ir.Value) -> ir.Value:
        return self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)

    def finish(self, logits: ir.Value) -> ir.Model:
        if self._type != _FLOAT:
            logits = self.op("Cast", logits, to=_FLOAT)
        self._output(logits, "logits", _FLOAT, "sequence_length", self.dims.vocab)
        self._graph.outputs.insert(0, self._graph.outputs.pop())
        return ir.Model(self._graph, ir_version=10, producer_name="genloop")

    def op(self, kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self._node(kind, list(inputs), attributes)[0]

    def constant(self, name: str, array: Any) -> ir.Value:
        if name not in self._graph.initializers:
            self._graph.register_initializer(ir.val(name, const_value=self._weights.add(name, array)))
        return self._graph.initializers[name]

    def _floats(self, array: Any) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            floats = np.asarray(array).astype(self._form.floats, "C")
        if not np.isfinite(floats).all():
            raise ModelError(f"A weight is too large for {self._form.floats}. Convert to bf16 or fp32.")
        return floats

    def _integers(self, *values: int) -> ir.Value:
        return self.constant(f"integers{list(values)}", np.array(values, np.int64))

    def _node(
        self, kind: str, inputs: list[ir.Value | None], attributes: dict[str, Any], outputs: int = 1
    ) -> list[ir.Value]:
        domain = "com.microsoft" if kind in _CONTRIB else ""
        node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=outputs)
        self._graph.append(node)
        return list(node.outputs)

    def _input(self, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
        self._graph.inputs.append(ir.val(name, dtype, shape))
        return self._graph.inputs[-1]

    def _output(self, value: ir.Value, name: str, dtype: ir.DataType, *shape: int | str) -> None:
        value.name, value.dtype, value.shape = name, dtype, ir.Shape(["batch_size", *shape])
        self._graph.outputs.append(value)

    def _read_mask(self, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
        """GroupQueryAttention's two lengths: each row's last position, and the mask's width."""
        one = self._integers(1)
        last = self.op("Sub", self.op("ReduceSum", mask, one, keepdims=0), one)
        width = self.op("Gather", self.op("Shape", mask), self.constant("one", np.int64(1)))
        return self.op("Cast", last, to=_INT32), self.op("Cast", width, to=_INT32)

    def _store(self, name: str, weight: NDArray[Any], bits: int | None) -> Matrix:
        rows, columns = weight.shape
        if bits is None:
            return Matrix(rows, columns, None, (self.constant(f"{name}.weight", self._floats(weight.T)),))
        packed = quantize(weight, bits)
        tensors = (
            self.constant(f"{name}.codes", packed.codes),
            self.constant(f"{name}.scales", self._floats(packed.scales)),
        )
        return Matrix(rows, columns, bits, tensors)

    def _multiply(self, x: ir.Value, matrix: Matrix) -> ir.Value:
        if matrix.bits is None:
            return self.op("MatMul", x, *matrix.tensors)
        shape = {"N": matrix.rows, "K": matrix.columns, "bits": matrix.bits, "block_size": BLOCK}
        return self.op("MatMulNBits", x, *matrix.tensors, accuracy_level=self._form.accuracy_level, **shape)
