"""Prepares and opens a model's graphs other than its decoder, such as an encoder."""

import logging
from collections.abc import Mapping

from genloop.converter.forms import precision_for
from genloop.loading.prepare import GraphEdit, prepare_stage
from genloop.loading.session import Settings, open_prepared, recipe_for
from genloop.manifest import Manifest
from genloop.runtime.device import Device
from genloop.runtime.dtypes import ONNX_TYPES
from genloop.runtime.library import choose_library
from genloop.runtime.stage import Stage, TensorSpec


def open_stage(
    role: str,
    manifest: Manifest,
    device: Device,
    settings: Settings,
    edit: GraphEdit | None = None,
    output_types: Mapping[str, int] | None = None,
) -> Stage:
    """The graph `manifest.stages[role]`, or else `manifest.decoder`.

    Its 16-bit outputs become float32, unless `output_types` names an ONNX type for them.
    """
    library = choose_library(settings.kernels) if device.runs_native_kernels else None
    prepared = prepare_stage(role, manifest, recipe_for(device, library, settings), edit, output_types or {})
    asked = precision_for(settings.precision, role)
    if asked not in (None, prepared.precision):
        logging.getLogger("genloop").info("The %s stage is kept in %s, not %s.", role, prepared.precision, asked)
    return open_prepared(role, prepared, device.without_capture(), library, settings)


def declared_types(specs: Mapping[str, TensorSpec]) -> dict[str, int]:
    """The ONNX type of each tensor, as `output_types` takes them."""
    return {name: ONNX_TYPES[spec.dtype.name] for name, spec in specs.items()}
