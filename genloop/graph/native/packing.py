"""Rearranges weights into the panels that kernels/cpu/matmul.h draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from genloop.graph.native.matrices import Matrix

_ALIGNMENT = 64
_PLANES = 4
_SLAB_BYTES = 1 << 18  # rearranged at a time, so that the temporary arrays stay in the processor's cache


@dataclass(frozen=True)
class Packed:
    """Where one step's matrices are in the file."""

    offset: int  # of the codes, which the scales follow
    magnitude: float  # the power of two by which the stored float16 scales are to be multiplied
    zero_shifts: bool  # whether those are stored beside the scales
    bias: int | None  # its offset


class PackedWeights:
    """The one file that holds the weights of all of a graph's steps."""

    def __init__(self, file: BinaryIO, lanes: int) -> None:
        self._file = file
        self.lanes = lanes

    @property
    def size(self) -> int:
        return self._file.tell()

    def add(self, array: NDArray[Any]) -> int:
        """Returns its offset."""
        self._file.write(bytes(-self.size % _ALIGNMENT))
        offset = self.size
        self._file.write(array.tobytes())
        return offset

    def add_matrices(self, matrices: Sequence[Matrix]) -> Packed:
        """One matrix, or a gate and its `up` matrix."""
        offset = self._add_codes(matrices)
        magnitude, headers = (1.0, []) if matrices[0].bits == 32 else _headers(matrices)
        if headers:
            by_block = [self._panels(header).swapaxes(1, 2) for header in headers]  # each [panels, blocks, 2 * lanes]
            self._file.write(np.concatenate(by_block, axis=2).tobytes())
        bias = None
        if any(matrix.bias is not None for matrix in matrices):
            bias = self.add(self._panels([matrix.biases()[:, None] for matrix in matrices]))
        return Packed(offset, magnitude, len(headers) == 2, bias)

    def _add_codes(self, matrices: Sequence[Matrix]) -> int:
        """Writes `[planes, panels, words / planes, 2 * lanes]` 32-bit words, and returns their offset."""
        first = matrices[0]
        offset = self.add(np.empty(0))  # only aligns the file
        codes = [matrix.codes() for matrix in matrices]
        block_words = first.depth * first.bits // 32
        words = -(-first.inputs // first.depth) * block_words  # of one column
        planes = min(block_words, _PLANES)
        width = 2 * self.lanes // len(matrices)  # each matrix's columns in one panel
        panels = -(-first.columns // width)
        share = words // planes * 8 * self.lanes  # the bytes of one panel in one plane
        stride = max(1, _SLAB_BYTES // (share * planes))  # panels at a time
        for start in range(0, panels, stride):
            slab = self._panels([_words(rows[start * width : (start + stride) * width], words) for rows in codes])
            if first.bits == 4:
                _pair_nibbles(slab)
            for plane in range(planes):
                self._file.seek(offset + (plane * panels + start) * share)
                self._file.write(slab[..., plane::planes].swapaxes(1, 2).copy().data)
        return offset

    def _panels(self, parts: list[NDArray[Any]]) -> NDArray[Any]:
        """`[columns, n]` for each matrix as a new `[panels, 2 * lanes, n]`, with zeros past the last column."""
        width = 2 * self.lanes // len(parts)
        padded = [np.pad(part, ((0, -len(part) % width), (0, 0))) if len(part) % width else part for part in parts]
        return np.concatenate([part.reshape(-1, width, part.shape[1]) for part in padded], axis=1)


def _words(rows: NDArray[Any], count: int) -> NDArray[np.uint32]:
    """The first `count` 32-bit words of each row, with zeros past its end."""
    words = np.ascontiguousarray(rows).view("<u4")[:, :count]
    return words if words.shape[1] == count else np.pad(words, ((0, 0), (0, count - words.shape[1])))


def _pair_nibbles(words: NDArray[np.uint32]) -> None:
    """Reorders each word's nibbles from 01234567 to 04152637, by two exchanges."""
    for distance, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
        differing = (words ^ words >> distance) & mask
        words ^= differing | differing << distance


def _headers(matrices: Sequence[Matrix]) -> tuple[float, list[list[NDArray[np.float16]]]]:
    """The magnitude; and the scales, then the zero shifts if there are any, for each matrix and kernel block."""
    first = matrices[0]
    scales = [matrix.scales() for matrix in matrices]
    largest = max(float(np.abs(part).max()) for part in scales)
    _, exponent = math.frexp(largest)
    magnitude = 2.0 ** max(exponent - 15, -120)  # brings the largest scale just below 2 ** 15
    headers = [[(part / np.float32(magnitude)).astype(np.float16) for part in scales]]
    shifts = [matrix.zero_shifts() for matrix in matrices]
    if any(part.view(np.uint16).any() for part in shifts):
        headers.append(shifts)
    if first.block_size > first.depth:
        file_blocks = np.arange(0, first.inputs, first.depth) // first.block_size
        headers = [[part[:, file_blocks] for part in header] for header in headers]
    return magnitude, headers
