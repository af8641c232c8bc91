"""Checks and repairs the tables of a stretched rope from onnxruntime-genai's builder.

Yarn stretches slow pairs of features, keeps fast ones, and has a ramp between them. transformers rounds the ramp's ends
to whole pairs, unless a config turns that off. The builder never does. For Llama it does not stretch at all.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop.errors import ModelError
from genloop.graph.analysis import is_from_builder
from genloop.graph.nodes import constant
from genloop.manifest import Manifest, StatedRope

_SUFFIXES = {"all": "", "global": "_global", "local": "_local"}  # of the tables' names, by the layers that they serve
_ANGLE_TOLERANCE = 1e-5  # relative, for the rounding of float32 frequencies
_FREQUENCY_TOLERANCE = 0.02  # relative, for the rounding of 16-bit tables
_RAMP_TOLERANCE = 0.01  # as a share of its height. The ramp of Llama 3's rope is bent by three times as much


class _Tables(NamedTuple):
    """Each is `[positions, pairs]`."""

    values: list[ir.Value]
    cosines: NDArray[np.floating]
    sines: NDArray[np.floating]


def repair_stretched_ropes(model: ir.Model, manifest: Manifest) -> tuple[Manifest, bool]:
    """Also returns whether the graph changed."""
    if manifest.long_rope or not is_from_builder(model):
        return manifest, False
    changed = False
    for layers, suffix in _SUFFIXES.items():
        tables = _tables(model.graph, suffix)
        if tables is None:
            continue
        stated = manifest.ropes.get(layers)
        if stated is None:
            _refuse_yarn(tables, manifest)
            continue
        if not _is_same_rope(tables, stated):
            raise ModelError(
                f"The rotary tables of {manifest.decoder} are not those of the rope in its config.json. Copy the "
                "config.json of the checkpoint that it was made from beside it, or load that checkpoint instead."
            )
        changed |= _replace(tables, stated)
        if 0 < stated.queries_scaled_from < manifest.context_length:  # the builder leaves that scale out
            manifest = dataclasses.replace(manifest, context_length=stated.queries_scaled_from)
    return manifest, changed


def _tables(graph: ir.Graph, suffix: str) -> _Tables | None:
    values = []
    arrays = []
    for name in (f"cos_cache{suffix}", f"sin_cache{suffix}"):
        value = graph.initializers.get(name)
        tensor = constant(value)
        if value is None or tensor is None or len(tensor.shape) != 2 or min(tensor.shape.numpy()) < 2:
            return None
        values.append(value)
        arrays.append(tensor.numpy())
    cosines, sines = arrays
    return _Tables(values, cosines, sines) if cosines.shape == sines.shape else None


def _frequencies(tables: _Tables) -> NDArray[np.float64]:
    """Radians per position, for each pair. Each doubling of the position halves the error of the tables' rounding."""
    frequencies = np.zeros(tables.cosines.shape[1])
    position = 1
    while position < len(tables.cosines):
        angles = np.arctan2(tables.sines[position].astype(float), tables.cosines[position].astype(float))
        errors = (angles - position * frequencies + np.pi) % (2 * np.pi) - np.pi
        frequencies += errors / position
        position *= 2
    return frequencies


def _refuse_yarn(tables: _Tables, manifest: Manifest) -> None:
    """The builder amplifies the tables only for yarn, and for Phi's long rope."""
    if manifest.family.startswith("phi"):
        return
    if float(tables.cosines[0, 0]) != 1 or _has_straight_ramp(_frequencies(tables)):
        raise ModelError(
            f"{manifest.decoder} uses yarn rope, whose tables onnxruntime-genai's builder gets wrong for most models. "
            "Copy the config.json of the checkpoint that it was made from beside it, to have them checked and repaired."
        )


def _has_straight_ramp(frequencies: NDArray[np.float64]) -> bool:
    """A plain rope's frequencies are a geometric series. Yarn's fall below it by a share that grows in equal steps."""
    if not (frequencies > 0).all():
        return False
    ratios = frequencies[1:] / frequencies[:-1]
    # The fastest pairs are measured best, but the ramp may begin between them.
    ratio = ratios[-1] if ratios[-1] > ratios[0] * (1 + _FREQUENCY_TOLERANCE) else ratios[0]
    series = frequencies[0] * ratio ** np.arange(len(frequencies))
    lost = 1 - frequencies / series
    if lost[-1] < 5 * _FREQUENCY_TOLERANCE:
        return False
    heights = lost / lost[-1]
    (ramp,) = np.nonzero((heights > _FREQUENCY_TOLERANCE) & (heights < 1 - _FREQUENCY_TOLERANCE))
    if len(ramp) < 3:
        return False
    line = np.polyval(np.polyfit(ramp, heights[ramp], 1), ramp)
    return bool(np.abs(heights[ramp] - line).max() < _RAMP_TOLERANCE)


def _is_same_rope(tables: _Tables, stated: StatedRope) -> bool:
    """The builder's faults leave the fastest and the slowest pair either right or not stretched."""
    if tables.cosines.shape[1] != len(stated.frequencies):
        return False
    ends = _frequencies(tables)[[0, -1]]
    return any(
        np.allclose(ends, [frequencies[0], frequencies[-1]], rtol=_FREQUENCY_TOLERANCE, atol=0)
        for frequencies in (stated.frequencies, stated.unstretched)
    )


def _replace(tables: _Tables, stated: StatedRope) -> bool:
    """Tables that are right but for their rounding stay as they are."""
    dtype = tables.cosines.dtype
    positions = np.arange(len(tables.cosines), dtype=np.float32)
    angles = np.outer(positions, np.array(stated.frequencies, np.float32))  # float32, as in transformers
    cosines = np.cos(angles) * np.float32(stated.amplitude)
    sines = np.sin(angles) * np.float32(stated.amplitude)
    rounding = 2**-8 if dtype.itemsize == 2 else 1e-6
    errors = np.abs(tables.sines.astype(np.float32) - sines)
    if (errors <= stated.amplitude * (rounding + _ANGLE_TOLERANCE * angles)).all():
        return False
    for value, table in zip(tables.values, (cosines, sines), strict=True):
        value.const_value = ir.tensor(table.astype(dtype), name=value.name)
    return True
