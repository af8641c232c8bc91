"""The tensors in which a decoder keeps its keys and values: the native attention's, and each stock layer's."""

from typing import Any, NamedTuple

import numpy as np

from genloop.kv.cache import Format
from genloop.loading.decoder import Decoder
from genloop.manifest import native_cache_name

_BYTES: np.dtype[Any] = np.dtype(np.uint8)


class CacheTensor(NamedTuple):
    past: str
    present: str | None  # the native attention writes into its input
    format: Format


def cache_tensors(decoder: Decoder) -> list[CacheTensor]:
    """In the order of a cache's buffers."""
    manifest = decoder.manifest
    inputs = decoder.stage.inputs
    tensors = []
    for index, (heads, head_dim) in enumerate(decoder.prepared.native_caches):
        position_bytes = _position_bytes(decoder, head_dim)
        tensors.append(CacheTensor(native_cache_name(index), None, Format(heads, position_bytes, _BYTES)))
    for (past, present), (heads, head_dim) in zip(manifest.names.cache, manifest.cache_shapes, strict=True):
        if past in inputs:
            tensors.append(CacheTensor(past, present, Format(heads, head_dim, inputs[past].dtype)))
    return tensors


def _position_bytes(decoder: Decoder, head_dim: int) -> int:
    """Of one head's key and value, which tell the kernel the format.

    The formats are those of kernels/cpu/attention.h: int8, int16 for other quantized models, and float32.
    """
    if decoder.kv_cache == "int8":
        return 2 * head_dim + 8 + head_dim // 8
    is_quantized = "native matmuls" in decoder.prepared.rewrites and "int" in decoder.prepared.precision
    return 4 * head_dim + 8 if is_quantized else 8 * head_dim
