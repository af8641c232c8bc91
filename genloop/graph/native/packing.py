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

    def add_matrices(self, matrices: Sequence[Matrix]) -> Packed:
        """One matrix, or a gate and its `up` matrix."""
        offset = self._add_codes(matrices)
        magnitude, headers = (1.0, []) if matrices[0].bits == 32 else _headers(matrices)
        if headers:
            self._file.write(
                np.concatenate([self._panels(header).swapaxes(1, 2) for header in headers], axis=2).tobytes()
            )
        bias = None
        if any(matrix.bias is not None for matrix in matrices):
            bias = self.add(self._panels([matrix.biases()[:, None] for matrix in matrices]))
        return Packed(offset, magnitude, len(headers) == 2, bias)

    def _add_codes(self, matrices: Sequence[Matrix]) -> int:
        first, offset, codes = matrices[0], self.add(np.empty(0)), [matrix.codes() for matrix in matrices]
        pairs, width = first.depth * first.bits // 32, 2 * self.lanes // len(matrices)
        planes, words = min(pairs, _PLANES), -(-first.inputs // first.depth) * pairs
        share = words // planes * 8 * self.lanes  # the bytes of one panel in one plane
        panels, stride = -(-first.columns // width), max(1, _SLAB_BYTES // (share * planes))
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
    first, scales = matrices[0], [matrix.scales() for matrix in matrices]
    magnitude = 2.0 ** max(math.frexp(max(float(np.abs(part).max()) for part in scales))[1] - 15, -120)
    headers = [[(part / np.float32(magnitude)).astype(np.float16) for part in scales]]
    shifts = [matrix.zero_shifts() for matrix in matrices]
    if any(part.view(np.uint16).any() for part in shifts):
        headers.append(shifts)
    if first.block_size > first.depth:
        within = np.arange(0, first.inputs, first.depth) // first.block_size
        headers = [[part[:, within] for part in header] for header in headers]
    return magnitude, headers
