"""Rearranges weights into the panels that kernels/cpu/matmul.h draws."""

import math
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

_ALIGNMENT = 64
_PLANES = 4
_SLAB_PANELS = 64  # rearranged at a time, which bounds the temporary arrays


@dataclass
class Matrix:
    """A weight as the file has it: MatMulNBits' codes and scales or, with 32 bits, MatMul's `[inputs, columns]`."""

    inputs: int
    columns: int
    bits: int
    block_size: int
    codes: ir.TensorProtocol
    scales: ir.TensorProtocol | None = None
    zero_points: ir.TensorProtocol | None = None
    bias: ir.TensorProtocol | None = None

    @property
    def depth(self) -> int:
        return min(self.block_size, 32)

    def code_rows(self, columns: slice) -> NDArray[np.uint8]:
        """The bytes of each of these columns, in whole blocks."""
        if self.bits < 32:
            return self.codes.numpy().reshape(self.columns, -1)[columns]
        floats = np.pad(self.codes.numpy()[:, columns].T, ((0, 0), (0, -self.inputs % self.depth)))
        return np.ascontiguousarray(floats).view(np.uint8)

    def zero_shifts(self) -> NDArray[np.float32]:
        """[columns, blocks]: how far each zero point lies below the middle code."""
        blocks = -(-self.inputs // self.block_size)
        if self.zero_points is None:
            return np.zeros((self.columns, blocks), np.float32)
        points = self.zero_points.numpy().reshape(self.columns, -1)
        if points.dtype == np.uint8 and self.bits == 4:
            points = _nibbles(points)
        return np.asarray(2 ** (self.bits - 1) - points[:, :blocks].astype(np.float32))

    def per_kernel_block(self, values: NDArray[Any]) -> NDArray[Any]:
        """Values for each of the file's blocks, repeated for the kernel's blocks that lie within it."""
        repeated = np.repeat(values.reshape(self.columns, -1), self.block_size // self.depth, axis=1)
        return repeated[:, : -(-self.inputs // self.depth)]


@dataclass(frozen=True)
class Packed:
    offset: int
    magnitude: float
    zero_shifts: bool
    bias: int | None


class PackedWeights:
    """The one file that holds the weights of all of a graph's steps."""

    def __init__(self, file: BinaryIO, lanes: int) -> None:
        self._file, self.lanes = file, lanes

    @property
    def size(self) -> int:
        return self._file.tell()

    def add(self, array: NDArray[Any]) -> int:
        self._file.write(bytes(-self.size % _ALIGNMENT))
        offset = self.size
        self._file.write(array.tobytes())
        return offset

    def add_matrices(self, matrices: list[Matrix]) -> Packed:
        """One matrix, or a gate and its `up` matrix."""
        first = matrices[0]
        magnitude, headers = (1.0, []) if first.bits == 32 else _headers(matrices)

        pairs = first.depth * first.bits // 32
        planes, stride = min(pairs, _PLANES), _SLAB_PANELS * 2 * self.lanes // len(matrices)
        slabs = [
            self._arranged(self._panels([matrix.code_rows(slice(start, start + stride)) for matrix in matrices]), first)
            for start in range(0, first.columns, stride)
        ]
        offset = self.add(np.empty(0))
        for plane in range(planes):
            for slab in slabs:
                self._file.write(slab.reshape(-1, planes, 8 * self.lanes)[:, plane].tobytes())
        if headers:
            self._file.write(
                np.concatenate([self._panels(header).swapaxes(1, 2) for header in headers], axis=2).tobytes()
            )
        bias = None
        if any(matrix.bias is not None for matrix in matrices):
            biases = [np.zeros(m.columns, np.float32) if m.bias is None else m.bias.numpy() for m in matrices]
            bias = self.add(self._panels([part.reshape(-1, 1) for part in biases]))
        return Packed(offset, magnitude, len(headers) == 2, bias)

    def _panels(self, parts: list[NDArray[Any]]) -> NDArray[Any]:
        """`[columns, n]` for each matrix as `[panels, 2 * lanes, n]`, with zeros past the last column."""
        width = 2 * self.lanes // len(parts)
        padded = [np.pad(part, ((0, -len(part) % width), (0, 0))).reshape(-1, width, part.shape[1]) for part in parts]
        return np.concatenate(padded, axis=1)

    @staticmethod
    def _arranged(codes: NDArray[np.uint8], matrix: Matrix) -> NDArray[np.uint8]:
        panels, width, _ = codes.shape
        blocks = -(-matrix.inputs // matrix.depth)
        codes = codes[..., : blocks * matrix.depth * matrix.bits // 8]
        if matrix.bits == 4:
            eights = _nibbles(codes).reshape(panels, width, -1, 2, 4)
            codes = np.asarray(eights[..., 0, :] | eights[..., 1, :] << 4, np.uint8)
        words = np.ascontiguousarray(codes).reshape(panels, width, -1).view(np.uint32)
        return words.swapaxes(1, 2).copy().view(np.uint8).reshape(panels, blocks, -1)


def _headers(matrices: list[Matrix]) -> tuple[float, list[list[NDArray[np.float16]]]]:
    """The magnitude; and the scales, then the zero shifts if there are any, for each matrix."""
    scales = [matrix.per_kernel_block(matrix.scales.numpy()) for matrix in matrices if matrix.scales is not None]
    magnitude = 2.0 ** max(math.frexp(max(float(np.abs(part).max()) for part in scales))[1] - 15, -120)
    headers = [[(part / np.float32(magnitude)).astype(np.float16) for part in scales]]
    shifts = [matrix.per_kernel_block(matrix.zero_shifts()).astype(np.float16) for matrix in matrices]
    if any(part.any() for part in shifts):
        headers.append(shifts)
    return magnitude, headers


def _nibbles(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    wide = packed.astype("<u2")
    return np.asarray((wide | wide << 4) & 0x0F0F).view(np.uint8)
