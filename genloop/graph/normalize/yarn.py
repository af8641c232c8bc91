"""Repairs the tables of a yarn rope from onnxruntime-genai's builder.

Yarn stretches slow pairs of features, keeps fast ones, and has a ramp between them. transformers rounds the ramp's ends
to whole pairs, unless a config turns that off. The builder never does.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.errors import ModelError
from genloop.graph.analysis import is_from_builder
from genloop.graph.nodes import constant
from genloop.manifest import Manifest, Yarn

_COMPARED_ROWS = 1024  # further on, the rounding of the angles shows


def repair_yarn(model: ir.Model, manifest: Manifest) -> bool:
    stated = manifest.yarn
    tables = _tables(model)
    if not stated or not _fits(tables, stated):
        _refuse_unchecked(tables, manifest)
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


def _refuse_unchecked(tables: dict[ir.Value, NDArray[Any]], manifest: Manifest) -> None:
    """The builder amplifies the tables only for yarn, and for Phi's long rope."""
    if not tables or manifest.long_rope or manifest.family.startswith("phi"):
        return
    cosines, _ = tables.values()
    if float(cosines[0, 0]) != 1:
        raise ModelError(
            f"{manifest.decoder} uses yarn rope, whose tables onnxruntime-genai's builder gets wrong for most models. "
            "Copy the config.json of the checkpoint that it was made from beside it, to have them checked and repaired."
        )


def _tables(model: ir.Model) -> dict[ir.Value, NDArray[Any]]:
    """The builder's cosines and sines, `[positions, pairs]`, or nothing."""
    tables = {}
    for name in ("cos_cache", "sin_cache"):
        value = model.graph.initializers.get(name)
        tensor = constant(value)
        if value is None or tensor is None or len(tensor.shape) != 2 or tensor.shape.numpy()[0] < 2 or not tensor.size:
            return {}
        tables[value] = tensor.numpy()
    is_pair = len({table.shape for table in tables.values()}) == 1
    return tables if is_pair and is_from_builder(model) else {}


def _fits(tables: dict[ir.Value, NDArray[Any]], stated: Yarn) -> bool:
    """The fault leaves the fastest and the slowest pair alone. If they differ, the config is of another rope."""
    if not tables:
        return False
    cosines, sines = tables.values()
    frequencies = stated.frequencies
    if cosines.shape[1] != len(frequencies) or not all(frequencies):
        return False
    for pair in (0, -1):
        row = int(np.clip(1 / frequencies[pair], 1, len(cosines) - 1))  # about one radian, which 16 bits resolve
        angle = np.arctan2(float(sines[row, pair]), float(cosines[row, pair]))
        if not np.isclose(angle, row * frequencies[pair], rtol=0.02, atol=0):
            return False
    return True
