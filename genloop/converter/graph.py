"""One ONNX graph under construction: its nodes, constants and matrices."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.converter.forms import ConversionTarget
from genloop.errors import ModelError
from genloop.graph.quantize import BLOCK, quantize
from genloop.graph.weights import WeightFile

_CONTRIB = {
    "GroupQueryAttention",
    "MatMulNBits",
    "MultiHeadAttention",
    "QuickGelu",
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
}
_SLAB = 1 << 22  # numbers of a float matrix that are converted at a time


@dataclass(frozen=True)
class StoredMatrix:
    """A stored `[rows, columns]` weight: transposed floats, or codes and scales."""

    rows: int
    columns: int
    bits: int | None  # None for floats
    tensors: tuple[ir.Value, ...]


class Graph:
    def __init__(self, role: str, weights: WeightFile, target: ConversionTarget) -> None:
        self.target = target
        self.type = ir.DataType.from_numpy(target.floats)
        self.kept: dict[str, str] = {}  # the matrices that are not in the target's precision, and what they are in
        self._weights = weights
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": 21, "com.microsoft": 1}, name=role)

    def model(self) -> ir.Model:
        return ir.Model(self._graph, ir_version=10, producer_name="genloop")

    def input(self, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
        self._graph.inputs.append(ir.val(name, dtype, shape))
        return self._graph.inputs[-1]

    def output(self, name: str, value: ir.Value, *shape: int | str, dtype: ir.DataType | None = None) -> None:
        """`value` is in the graph's float type, and is cast if another `dtype` is wanted."""
        if dtype not in (None, self.type):
            value = self.op("Cast", value, to=dtype)
        value.name = name
        value.dtype = dtype or self.type
        value.shape = ir.Shape(shape)
        self._graph.outputs.append(value)

    def node(self, kind: str, inputs: list[ir.Value | None], outputs: int, **attributes: Any) -> list[ir.Value]:
        domain = "com.microsoft" if kind in _CONTRIB else ""
        node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=outputs)
        self._graph.append(node)
        return list(node.outputs)

    def op(self, kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.node(kind, list(inputs), 1, **attributes)[0]

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        return self.op("Reshape", x, self.integers(*shape))

    def slice(self, x: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        return self.op("Slice", x, self.integers(start), self.integers(end), self.integers(axis))

    def constant(self, name: str, array: Any) -> ir.Value:
        """`name` must be new: onnx-ir refuses a second initializer of the same name."""
        return self._register(name, self._weights.add(name, array))

    def integers(self, *values: int) -> ir.Value:
        name = f"integers{list(values)}"
        return self._graph.initializers.get(name) or self.constant(name, np.array(values, np.int64))

    def floats(self, name: str, array: Any) -> ir.Value:
        """A constant in the graph's float type."""
        if np.size(array) <= _SLAB:
            return self.constant(name, self.rounded(array))
        stride = max(1, _SLAB * len(array) // array.size)
        slabs = (self.rounded(array[start : start + stride]) for start in range(0, len(array), stride))
        return self._register(name, self._weights.add_slabs(name, self.type, array.shape, slabs))

    def rounded(self, array: Any) -> NDArray[Any]:
        """`array` in the graph's float type, which must be able to hold it."""
        with np.errstate(over="ignore"):
            floats = np.asarray(array).astype(self.target.floats, "C")
        if not np.isfinite(floats).all():
            raise ModelError(f"A weight is too large for {self.target.floats}. Convert to bf16 or fp32.")
        return floats

    def matrix(self, name: str, weight: NDArray[Any], bits: int | None) -> StoredMatrix:
        """Stores `weight`, `[outputs, inputs]`, quantized to `bits` or as floats."""
        rows, columns = weight.shape
        if bits != self.target.bits:
            self.kept[name] = f"int{bits}" if bits else self.target.float_precision
        if bits is None:
            return StoredMatrix(rows, columns, None, (self.floats(f"{name}.weight", weight.T),))
        packed = quantize(weight, bits)
        tensors = self.constant(f"{name}.codes", packed.codes), self.floats(f"{name}.scales", packed.scales)
        return StoredMatrix(rows, columns, bits, tensors)

    def multiply(self, x: ir.Value, matrix: StoredMatrix) -> ir.Value:
        """From `[..., columns]` to `[..., rows]`."""
        if matrix.bits is None:
            return self.op("MatMul", x, *matrix.tensors)
        shape = {"N": matrix.rows, "K": matrix.columns, "bits": matrix.bits, "block_size": BLOCK}
        return self.op("MatMulNBits", x, *matrix.tensors, accuracy_level=self.target.accuracy_level, **shape)

    def _register(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        self._graph.register_initializer(ir.val(name, const_value=tensor))
        return self._graph.initializers[name]
