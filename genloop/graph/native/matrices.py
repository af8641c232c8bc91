"""Constant weights, as the graph's nodes give them. They are read only when they are packed."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.nodes import attribute, constant, input_at

_FLOAT = ir.DataType.FLOAT
_UINT8 = ir.DataType.UINT8
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Part:
    """Some of the columns of MatMulNBits' tensors or, with no scales, of MatMul's `[inputs, columns]`."""

    wanted: range  # the columns that are used
    columns: int  # how many the tensors have
    codes: ir.TensorProtocol
    scales: ir.TensorProtocol | None = None
    zero_points: ir.TensorProtocol | None = None
    factor: float = 1  # on every weight

    def read(self, tensor: ir.TensorProtocol) -> NDArray[Any]:
        """One row for each wanted column."""
        rows = _mapped(tensor).T if self.scales is None else _mapped(tensor).reshape(self.columns, -1)
        rows = rows[self.wanted.start : self.wanted.stop]
        bears_factor = tensor is (self.codes if self.scales is None else self.scales)
        return rows * np.float32(self.factor) if bears_factor and self.factor != 1 else rows


@dataclass(frozen=True)
class Matrix:
    """The `[inputs, columns]` weight of one product, and its bias."""

    inputs: int
    bits: int  # 4 or 8, or 32 for floats
    block_size: int
    parts: tuple[Part, ...]  # side by side
    bias: Floats | None = None

    @property
    def columns(self) -> int:
        return sum(len(part.wanted) for part in self.parts)

    @property
    def depth(self) -> int:
        """How many inputs one of the kernel's blocks has."""
        return min(self.block_size, 32)

    @property
    def form(self) -> tuple[int, int, int]:
        """What matrices must have in common to be packed together."""
        return self.inputs, self.bits, self.block_size

    def plus(self, bias: Floats | None) -> "Matrix":
        return self if bias is None else dataclasses.replace(self, bias=self.biases() + bias)

    def times(self, factor: float) -> "Matrix":
        parts = tuple(dataclasses.replace(part, factor=part.factor * factor) for part in self.parts)
        bias = None if self.bias is None else self.bias * np.float32(factor)
        return dataclasses.replace(self, parts=parts, bias=bias)

    def cut(self, columns: slice) -> "Matrix":
        (part,) = self.parts
        parts = (dataclasses.replace(part, wanted=part.wanted[columns]),)
        return dataclasses.replace(self, parts=parts, bias=None if self.bias is None else self.bias[columns])

    def biases(self) -> Floats:
        return np.zeros(self.columns, np.float32) if self.bias is None else self.bias

    def codes(self) -> NDArray[Any]:
        """[columns, bytes or floats]"""
        parts = [part.read(part.codes) for part in self.parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def scales(self) -> Floats:
        """[columns, the file's blocks]"""
        return np.concatenate([part.read(part.scales) for part in self.parts if part.scales is not None])

    def zero_shifts(self) -> NDArray[np.float16]:
        """[columns, the file's blocks]: how far each zero point lies below the middle code."""
        return np.concatenate(list(map(self._zero_shifts, self.parts)))

    def _zero_shifts(self, part: Part) -> NDArray[np.float16]:
        blocks = -(-self.inputs // self.block_size)
        if part.zero_points is None:
            return np.zeros((len(part.wanted), blocks), np.float16)
        points = part.read(part.zero_points)
        if points.dtype == np.uint8 and self.bits == 4:
            points = np.stack([points & 15, points >> 4], axis=-1).reshape(len(points), -1)
        return np.asarray(2 ** (self.bits - 1) - points[:, :blocks].astype(np.float32), np.float16)


def side_by_side(matrices: Sequence[Matrix]) -> Matrix:
    biased = any(matrix.bias is not None for matrix in matrices)
    bias = np.concatenate([matrix.biases() for matrix in matrices]) if biased else None
    return Matrix(*matrices[0].form, tuple(part for matrix in matrices for part in matrix.parts), bias)


def _mapped(tensor: ir.TensorProtocol) -> NDArray[Any]:
    """A mapping that ends with the array. The tensor's own would keep the whole model resident, and a file open."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    return np.asarray(np.memmap(tensor.path, tensor.dtype.numpy(), "r", tensor.offset or 0, tensor.shape.numpy()))


def vector(value: ir.Value | None, size: int | None = None) -> Floats | None:
    """A constant of one axis, and of that size if one is given."""
    tensor = constant(value)
    if (
        tensor is None
        or len(tensor.shape) != 1
        or not tensor.size
        or not _is_sized(tensor, _FLOAT, size or tensor.size)
    ):
        return None
    return np.array(_mapped(tensor))


def matrix_of(node: ir.Node) -> Matrix | None:
    """The node's weight, if the kernels cover it. What is malformed is left for onnxruntime to explain."""
    if node.op_type == "MatMul":
        return _dense(node)
    return _quantized(node) if node.op_type == "MatMulNBits" else None


def _dense(node: ir.Node) -> Matrix | None:
    weight = constant(node.inputs[1])
    if weight is None or weight.dtype != _FLOAT or len(weight.shape) != 2 or not weight.size:
        return None
    inputs, columns = weight.shape.numpy()
    return Matrix(inputs, 32, 32, (Part(range(columns), columns, weight),))


def _quantized(node: ir.Node) -> Matrix | None:
    inputs = attribute(node, "K", 0)
    columns = attribute(node, "N", 0)
    bits = attribute(node, "bits", 4)
    block_size = attribute(node, "block_size", 0)
    values = [input_at(node, index) for index in range(1, 6)]
    tensors = list(map(constant, values))
    codes, scales, points, groups, bias = tensors
    if (
        node.attributes.keys() - {"K", "N", "bits", "block_size", "accuracy_level"}
        or any(value is not None and tensor is None for value, tensor in zip(values, tensors, strict=True))
        or codes is None
        or scales is None
        or groups is not None
        or bits not in (4, 8)
        or min(inputs, columns, block_size) <= 0
        or (block_size != 16 and block_size % 32)
    ):
        return None
    blocks = -(-inputs // block_size)
    if not (
        _is_sized(codes, _UINT8, columns * blocks * block_size * bits // 8)
        and _is_sized(scales, _FLOAT, columns * blocks)
        and np.isfinite(_mapped(scales)).all()
        and (bias is None or vector(values[4], columns) is not None)
        and (
            points is None
            or _is_sized(points, _FLOAT, columns * blocks)
            or _is_sized(points, _UINT8, columns * -(-blocks * bits // 8))
        )
    ):
        return None
    return Matrix(inputs, bits, block_size, (Part(range(columns), columns, codes, scales, points),), vector(values[4]))


def _is_sized(tensor: ir.TensorProtocol, dtype: ir.DataType, size: int) -> bool:
    return tensor.dtype == dtype and tensor.size == size
