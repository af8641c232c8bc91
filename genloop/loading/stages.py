"""Opens the graphs of a pipeline other than its decoder."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.converter.forms import precision_for
from genloop.loading.manifest import Manifest
from genloop.loading.native.library import choose_library
from genloop.loading.prepare import Edit, prepare_stage
from genloop.loading.session import Settings, open_prepared, recipe_for
from genloop.loading.vetting import vetted
from genloop.runtime.device import Device
from genloop.runtime.dtypes import ONNX_TYPES, is_float
from genloop.runtime.stage import Stage, TensorSpec

_PROBE_TOKENS = 64


def open_stage(
    role: str,
    manifest: Manifest,
    device: Device,
    settings: Settings,
    edit: Edit | None = None,
    output_types: Mapping[str, int] | None = None,
) -> Stage:
    """The graph `manifest.stages[role]`, or else `manifest.decoder`.

    Its 16-bit outputs become float32, unless `output_types` names an ONNX type for them.
    """
    library = choose_library(settings.kernels) if device.is_cpu else None
    prepared = prepare_stage(role, manifest, recipe_for(device, library, settings), edit, output_types or {})
    if (asked := precision_for(settings.precision, role)) not in (None, prepared.precision):
        logging.getLogger("genloop").info("The %s stage is kept in %s, not %s.", role, prepared.precision, asked)
    return open_prepared(role, prepared, device.without_capture(), library, settings)


def open_encoder(manifest: Manifest, device: Device, settings: Settings, decoder: Stage) -> Stage:
    """Its outputs get the types in which the decoder takes them."""
    types = declared_types(decoder.inputs)
    return vetted(
        functools.partial(open_stage, "encoder", manifest, settings=settings, output_types=types), device, _probe
    )


def _probe(encoder: Stage) -> list[NDArray[Any]]:
    """Each float output for a made-up source, as one row."""
    rng, feeds = np.random.default_rng(0), {}
    for name, spec in encoder.inputs.items():
        # Only Whisper's encoder takes floats, and an export of it may leave their axes unsized.
        usual = (1, 80, 3000) if len(spec.shape) == 3 else (1, _PROBE_TOKENS)
        shape = [axis if isinstance(axis, int) else size for axis, size in zip(spec.shape, usual, strict=False)]
        feeds[name] = (
            rng.uniform(-1, 1, shape) if is_float(spec.dtype) else rng.integers(1, 32 if "ids" in name else 2, shape)
        )
    return [output.reshape(1, -1) for output in encoder.run(feeds).values() if is_float(output.dtype)]


def declared_types(specs: Mapping[str, TensorSpec]) -> dict[str, int]:
    return {name: ONNX_TYPES[spec.dtype.name] for name, spec in specs.items()}
