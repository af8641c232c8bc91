"""Repairs two kinds of rotary tables from onnxruntime-genai's builder.

It stretches Gemma 3's local rope along with the global one. And it begins and ends yarn's ramp between two pairs of
features, where transformers rounds to whole ones.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.graph.analysis import is_from_builder
from genloop.graph.nodes import constant
from genloop.manifest import Manifest, StatedRope

_COMPARED_ROWS = 1024  # further on, the rounding of the angles shows


def repair_rope_tables(model: ir.Model, manifest: Manifest) -> bool:
    stated = manifest.stated_rope
    tables = _tables(model, stated.suffix) if stated else {}
    if not stated or not _fits(tables, stated):
        return False
    cosines, sines = tables.values()
    frequencies = np.array(stated.frequencies, np.float32)
    angles = np.outer(np.arange(len(cosines), dtype=np.float32), frequencies)  # float32, as in transformers
    right = [wave(angles) * np.float32(stated.amplitude) for wave in (np.cos, np.sin)]
    if np.allclose(sines[:_COMPARED_ROWS].astype(np.float32), right[1][:_COMPARED_ROWS], rtol=0, atol=1e-4):
        return False
    for value, table in zip(tables, right, strict=True):
        value.const_value = ir.tensor(table.astype(cosines.dtype), name=value.name)
    return True


def has_unchecked_yarn(model: ir.Model, manifest: Manifest) -> bool:
    """Whether the tables are amplified, as yarn's are, and no config says what they should be."""
    tables = _tables(model, "")
    if not tables or manifest.long_rope or (manifest.stated_rope and _fits(tables, manifest.stated_rope)):
        return False
    cosines, _ = tables.values()
    return float(cosines[0, 0]) != 1


def _tables(model: ir.Model, suffix: str) -> dict[ir.Value, NDArray[Any]]:
    """The builder's cosines and sines, `[positions, pairs]`, or nothing."""
    tables = {}
    for name in (f"cos_cache{suffix}", f"sin_cache{suffix}"):
        value = model.graph.initializers.get(name)
        tensor = constant(value)
        if value is None or tensor is None or len(tensor.shape) != 2 or tensor.shape.numpy()[0] < 2 or not tensor.size:
            return {}
        tables[value] = tensor.numpy()
    is_pair = len({table.shape for table in tables.values()}) == 1
    return tables if is_pair and is_from_builder(model) else {}


def _fits(tables: dict[ir.Value, NDArray[Any]], stated: StatedRope) -> bool:
    """Neither fault changes the ratio of the fastest pair to the slowest. If it differs, this is another rope."""
    if not tables:
        return False
    cosines, sines = tables.values()
    frequencies = stated.frequencies
    if cosines.shape[1] != len(frequencies) or not all(frequencies):
        return False
    ratios = []
    for pair in (0, -1):
        row = int(np.clip(1 / frequencies[pair], 1, len(cosines) - 1))  # about one radian, which 16 bits resolve
        angle = np.arctan2(float(sines[row, pair]), float(cosines[row, pair]))
        ratios.append(angle / row / frequencies[pair])
    return bool(np.isclose(ratios[0], ratios[1], rtol=0.02, atol=0))
