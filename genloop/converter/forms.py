"""Which types a graph gets, for a precision and a device."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from genloop import arguments
from genloop.errors import DeviceError

DEFAULT_PRECISION = "int8"

Precision = str | Mapping[str, str] | None  # for all stages, or by role

# The float type that each device computes in. CUDA's attention is 16-bit only; a WebGPU adapter may lack float16.
_FLOATS = {
    "cpu": {"int8": "float32", "int4": "float32", "fp32": "float32"},
    "cuda": {"int8": "float16", "int4": "float16", "fp16": "float16", "bf16": "bfloat16"},
    "webgpu": {"int8": "float32", "int4": "float32", "fp32": "float32", "fp16": "float16"},
    "dml": {"int8": "float16", "int4": "float16", "fp32": "float32", "fp16": "float16"},
}


@dataclass(frozen=True)
class Form:
    precision: str
    device: str

    @property
    def bits(self) -> int | None:
        return {"int8": 8, "int4": 4}.get(self.precision)

    @property
    def floats(self) -> np.dtype[Any]:
        import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)

        return np.dtype(_FLOATS[self.device][self.precision])

    @property
    def accuracy_level(self) -> int:
        """Level 4 rounds activations to int8, without which the CPU is many times slower. GPUs do without."""
        return 4 if self.device == "cpu" else 0


def precision_for(precision: Precision, role: str) -> str | None:
    """What was asked for one stage, if anything."""
    return precision.get(role) if isinstance(precision, Mapping) else precision


def form_for(precision: str | None, device: str) -> Form:
    kind = arguments.choice("device", re.sub(r":\d+$", "", device) if isinstance(device, str) else device, _FLOATS)
    precision = precision or DEFAULT_PRECISION
    if precision not in _FLOATS[kind]:
        raise DeviceError(f"onnxruntime has no {precision} operators on {kind}. Use {', '.join(_FLOATS[kind])}.")
    return Form(precision, kind)
