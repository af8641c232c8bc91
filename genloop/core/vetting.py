"""Keeps an encoder on an accelerator only if that computes what the CPU does."""

import functools
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.errors import DeviceError, InputError, ModelError, NumericsError
from genloop.loading.session import Settings
from genloop.loading.stages import declared_types, open_stage
from genloop.manifest import Manifest
from genloop.runtime.device import Device
from genloop.runtime.dtypes import is_float
from genloop.runtime.stage import Stage
from genloop.storage import store
from genloop.storage.files import read_json, write_json

_PROBE_TOKENS = 64
# Runs a stage on made-up inputs. Each row of each 2-D result is compared by itself.
Probe = Callable[[Stage], list[NDArray[Any]]]


def allowed_difference(precision: str, device: Device) -> float:
    """The root-mean-square difference that rounding may cause in a row, as a share of its result's spread."""
    if precision == "fp32" and device.keeps_float32:
        return 0.002
    return 0.03 if precision in ("fp32", "fp16") else 0.2


def vetted(open_on: Callable[[Device], Stage], device: Device, probe: Probe) -> Stage:
    """Raises a DeviceError if the device fails, and the CPU cannot take its place."""
    stage = open_on(device)
    if not device.needs_self_check:
        return stage

    def check(folder: Path) -> list[Path]:
        write_json(folder / "result.json", _judge(stage, open_on, probe))
        return [stage.graph, *map(Path, stage.sources)]

    code = store.code_digest("loading", "runtime", "speech", "vision")
    key = [stage.name, stage.graph, device.identity, device.options, ort.__version__, code]
    entry = store.cached("checks", key, check)
    verdict = read_json(entry / "result.json")
    fault = verdict["fault"]
    cpu_failure = verdict["cpu failure"]
    name = stage.name if stage.name == "encoder" else f"{stage.name} stage"
    if not fault:
        if cpu_failure:
            warnings.warn(
                f"The {name} on {device.name} agrees with itself, but cannot be checked against the CPU: {cpu_failure}",
                stacklevel=6,
            )
        return stage
    found = f"{device.name} computes the {name} wrongly ({fault})."
    if cpu_failure:
        found = f"The {name} failed its self-check on {device.name} ({fault}) and on the CPU ({cpu_failure})."
    try:
        stage = open_on(Device())
    except ModelError as error:
        raise DeviceError(f"{found} Use another export. To have it checked again, delete {entry}.") from error
    warnings.warn(f"{found} Running it on the CPU, which is slower.", stacklevel=6)
    return stage


def _judge(stage: Stage, open_on: Callable[[Device], Stage], probe: Probe) -> dict[str, str | None]:
    """Where the CPU cannot run the probe, the device must at least give numbers, and the same ones twice."""
    wanted = None
    cpu_failure = None
    try:
        wanted = probe(open_on(Device()))
    except (InputError, ModelError, NumericsError) as error:
        cpu_failure = str(error)
    try:
        worst = max(map(_difference, probe(stage), wanted or probe(stage)))
    except (InputError, ModelError, NumericsError) as error:
        return {"fault": str(error).rstrip("."), "cpu failure": cpu_failure}
    is_right = worst <= allowed_difference(stage.precision, stage.device)
    fault = None if is_right else f"its output is off by {worst:.1%} of its spread"
    return {"fault": fault, "cpu failure": cpu_failure}


def _difference(got: NDArray[Any], want: NDArray[Any]) -> float:
    """Of the worst row. What is no number, or of another shape, is off by the whole spread."""
    if got.shape != want.shape or not (finite := np.isfinite(want)).any():
        return 1.0
    least = want[finite].min()  # CTC's logits may be -inf
    got, want = (np.maximum(each, least).astype(np.float64) for each in (got, want))
    share = math.sqrt(((got - want) ** 2).mean(axis=1).max()) / max(float(want.std()), 1e-30)
    return share if math.isfinite(share) else 1.0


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
