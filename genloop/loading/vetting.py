"""Keeps an encoder on an accelerator only if that computes what the CPU does."""

import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop import store
from genloop.errors import InputError, ModelError, NumericsError
from genloop.files import read_json, write_json
from genloop.runtime.device import Device
from genloop.runtime.stage import Stage

# Runs a stage on made-up inputs. Each row of each 2-D result is compared by itself.
Probe = Callable[[Stage], list[NDArray[Any]]]


def allowed_difference(precision: str) -> float:
    """The root-mean-square difference that rounding may cause in a row, as a share of its result's spread."""
    return {"fp32": 0.002, "fp16": 0.03}.get(precision, 0.2)


def vetted(open_on: Callable[[Device], Stage], device: Device, probe: Probe) -> Stage:
    stage = open_on(device)
    if device.is_cpu:
        return stage

    def check(folder: Path) -> list[Path]:
        wanted = probe(open_on(Device()))
        try:
            worst = max(map(_difference, probe(stage), wanted))
        except (ModelError, NumericsError):
            worst = 1.0
        write_json(folder / "result.json", {"difference": worst})
        return list(map(Path, stage.sources))

    code = store.code_digest("loading", "runtime", "speech", "vision")
    key = [stage.name, stage.sources, device.identity, device.options, ort.__version__, code]
    name = stage.name if stage.name == "encoder" else f"{stage.name} stage"
    try:
        difference = read_json(store.cached("checks", key, check) / "result.json")["difference"]
    except (InputError, ModelError, NumericsError) as error:
        warnings.warn(f"The {name} on {device.name} cannot be checked against the CPU: {error}", stacklevel=6)
        return stage
    if difference <= allowed_difference(stage.precision):
        return stage
    warnings.warn(
        f"{device.name} computes the {name} wrongly (its output is off by {difference:.1%} of its spread). "
        "Running it on the CPU, which is slower.",
        stacklevel=6,
    )
    return open_on(Device())


def _difference(got: NDArray[Any], want: NDArray[Any]) -> float:
    """Of the worst row. What is no number, or of another shape, is off by the whole spread."""
    if got.shape != want.shape or not (finite := np.isfinite(want)).any():
        return 1.0
    least = want[finite].min()  # CTC's logits may be -inf
    got, want = (np.maximum(each, least).astype(np.float64) for each in (got, want))
    share = math.sqrt(((got - want) ** 2).mean(axis=1).max()) / max(float(want.std()), 1e-30)
    return share if math.isfinite(share) else 1.0
