"""Symmetric block quantization, in the layout of onnxruntime's MatMulNBits."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK = 32
_SLAB = 1 << 17  # weights handled at a time, few enough to stay in the processor's cache
_MAX_THREADS = 8  # more would only wait for the interpreter's lock
# For 4 bits, the levels that a block's largest weight may be mapped to. Clipping it often serves the other 31 better.
_INT4_PEAKS = np.linspace(7.0, 9.4, 13, dtype=np.float32)


@dataclass(frozen=True)
class Quantized:
    """weight = (code - 2 ** (bits - 1)) * scale"""

    codes: NDArray[np.uint8]  # [rows, blocks, BLOCK * bits / 8]; of two nibbles, the low one comes first
    scales: NDArray[np.float32]  # [rows, blocks]


def quantize(weight: NDArray[Any], bits: int) -> Quantized:
    """Quantizes `[rows, columns]` along the columns, which are padded with zeros to whole blocks."""
    rows, columns = weight.shape
    blocks = -(-columns // BLOCK)
    codes = np.empty((rows, blocks, BLOCK * bits // 8), np.uint8)
    scales = np.empty((rows, blocks), np.float32)
    stride = max(1, _SLAB // columns)

    def fill(start: int) -> None:
        slab = np.pad(weight[start : start + stride].astype(np.float32), ((0, 0), (0, -columns % BLOCK)))
        values = np.ascontiguousarray(slab.reshape(-1, BLOCK).T)  # [BLOCK, n]: NumPy reduces a first axis fastest
        scale = _fit_half(_search_int4(values) if bits == 4 else np.abs(values).max(0) / 127)
        code = (_levels(values, scale, bits) + 2 ** (bits - 1)).astype(np.uint8)
        if bits == 4:
            code = code[0::2] | code[1::2] << 4
        codes[start : start + stride] = code.T.reshape(len(slab), blocks, -1)
        scales[start : start + stride] = scale.reshape(len(slab), blocks)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
    try:
        list(pool.map(fill, range(0, rows, stride)))
    finally:
        pool.shutdown(cancel_futures=True)
    return Quantized(codes, scales)


def _levels(values: NDArray[Any], scale: NDArray[Any], bits: int) -> NDArray[Any]:
    levels: NDArray[Any] = np.rint(values / np.where(scale == 0, 1, scale))
    return levels.clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=levels)


def _fit_half(scale: NDArray[Any]) -> NDArray[Any]:
    """Rounds scales to values that float16 holds, so that kernels can store them at half the size without loss."""
    representable = (np.abs(scale) > 2**-20) & (np.abs(scale) < 2**15)
    return np.where(representable, (scale * representable).astype(np.float16), scale)


def _search_int4(values: NDArray[Any]) -> NDArray[Any]:
    """For each block, the least-squares scale of whichever candidate rounding leaves the smallest error."""
    high = values.max(0)
    low = values.min(0)
    peak = np.where(high > -low, high, low)
    best_scale: NDArray[Any] = np.zeros_like(peak)
    best_gain = np.zeros_like(peak)
    for level in _INT4_PEAKS:
        levels = _levels(values, peak / -level, 4)
        overlap = np.einsum("ij,ij->j", levels, values)
        scale = overlap / np.maximum(np.einsum("ij,ij->j", levels, levels), 1)
        gain = scale * overlap  # the squared error is |values|^2 - gain
        best_scale = np.where(gain > best_gain, scale, best_scale)
        best_gain = np.maximum(gain, best_gain)
    return best_scale
