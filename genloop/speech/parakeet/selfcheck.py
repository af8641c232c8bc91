"""Keeps the encoder on an accelerator only if that computes what the CPU does."""

import math
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort

from genloop import store
from genloop.errors import ModelError, NumericsError
from genloop.files import read_json, write_json
from genloop.runtime.device import Device
from genloop.speech.audio import RATE, Samples
from genloop.speech.parakeet.encoding import Encoder, Frames

_PROBE_SECONDS = (1, 5, 40)  # providers choose their kernels by the length
# The root-mean-square difference that rounding may cause in a frame, as a share of the frames' spread.
_ALLOWED = {"fp32": 0.002, "fp16": 0.03}
_ALLOWED_OTHERWISE = 0.2


def checked_encoder(open_on: Callable[[Device], Encoder], device: Device) -> Encoder:
    encoder = open_on(device)
    if device.is_cpu:
        return encoder

    def check(folder: Path) -> list[Path]:
        probes = list(map(_probe, _PROBE_SECONDS))
        try:
            wanted = list(map(open_on(Device()).encode, probes))
        except (ModelError, NumericsError) as error:
            write_json(folder / "result.json", {"obstacle": str(error)})
        else:
            worst = max(_difference(encoder, probe, want) for probe, want in zip(probes, wanted, strict=True))
            write_json(folder / "result.json", {"difference": worst})
        return list(map(Path, encoder.stage.sources))

    code = store.code_digest("loading", "runtime", "speech")
    key = [encoder.stage.sources, encoder.settings, device.identity, device.options, ort.__version__, code]
    result = read_json(store.cached("checks", key, check) / "result.json")
    if "obstacle" in result:
        message = f"The encoder on {device.name} cannot be checked against the CPU: {result['obstacle']}"
        warnings.warn(message, stacklevel=6)
    elif result["difference"] > _ALLOWED.get(encoder.stage.precision, _ALLOWED_OTHERWISE):
        warnings.warn(
            f"{device.name} computes the encoder wrongly (frames are off by {result['difference']:.1%} of their "
            "spread). Running it on the CPU, which is slower.",
            stacklevel=6,
        )
        return open_on(Device())
    return encoder


def _probe(seconds: int) -> Samples:
    """Ten notes a second over hiss, so that no two frames are alike."""
    rng = np.random.default_rng(0)
    pitch, level = np.repeat(rng.random((2, 10 * seconds)), RATE // 10, axis=1)
    notes = level / 2 * np.sin(np.cumsum(pitch) * np.pi / 2)  # up to a quarter of the rate
    return np.asarray(notes + rng.normal(0, 0.01, len(notes)), np.float32)


def _difference(encoder: Encoder, probe: Samples, want: Frames) -> float:
    """Of the worst frame. A device that fails outright is off by the whole spread."""
    try:
        got = encoder.encode(probe)
    except (ModelError, NumericsError):
        return 1.0
    if got.shape != want.shape:
        return 1.0
    got, want = (np.maximum(each, want[np.isfinite(want)].min()) for each in (got, want))  # CTC's logits may be -inf
    return math.sqrt(((got - want) ** 2).mean(axis=1).max()) / max(float(want.std()), 1e-30)
