"""The precision and device that a checkpoint is converted for, and the types that follow from them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from genloop import arguments
from genloop.errors import DeviceError, InputError

PRECISIONS = ("int4", "int8", "fp32", "fp16", "bf16")  # in the order in which variant folders are preferred
DEFAULT_PRECISION = "int8"
_ROLES = ("decoder", "embedding", "vision", "encoder")
_FLOAT_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}

Precision = str | Mapping[str, str] | None  # for all stages, or by role

# The float type that each device computes in. CUDA's attention is 16-bit only; a WebGPU adapter may lack float16.
_FLOATS = {
    "cpu": {"int8": "float32", "int4": "float32", "fp32": "float32"},
    "cuda": {"int8": "float16", "int4": "float16", "fp16": "float16", "bf16": "bfloat16"},
    "webgpu": {"int8": "float32", "int4": "float32", "fp32": "float32", "fp16": "float16"},
    "dml": {"int8": "float16", "int4": "float16", "fp32": "float32", "fp16": "float16"},
}


@dataclass(frozen=True)
class ConversionTarget:
    precision: str  # of the weights
    device: str  # its kind, without a number
    stages: tuple[tuple[str, str], ...] = ()  # (role, precision) for the stages that were given their own

    def of(self, role: str) -> "ConversionTarget":
        """One stage's target. Unless it was given its own, the embedding has the decoder's."""
        asked = dict(self.stages)
        fallback = asked.get("decoder", self.precision) if role == "embedding" else self.precision
        return ConversionTarget(asked.get(role, fallback), self.device)

    def check_roles(self, roles: tuple[str, ...]) -> None:
        if absent := [role for role, _ in self.stages if role not in roles]:
            raise InputError(f"precision names the {absent[0]} stage, but this model has only: {', '.join(roles)}.")

    @property
    def bits(self) -> int | None:
        return {"int8": 8, "int4": 4}.get(self.precision)

    @property
    def floats(self) -> np.dtype[Any]:
        """The type of the activations, and of the weights that are not quantized."""
        import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)

        return np.dtype(_FLOATS[self.device][self.precision])

    @property
    def float_precision(self) -> str:
        return _FLOAT_PRECISIONS[_FLOATS[self.device][self.precision]]

    @property
    def accuracy_level(self) -> int:
        """MatMulNBits' attribute. Level 4 rounds activations to int8, without which the CPU is many times slower."""
        return 4 if self.device == "cpu" else 0


def precision_for(precision: Precision, role: str) -> str | None:
    """What was asked for one stage, if anything."""
    return precision.get(role) if isinstance(precision, Mapping) else precision


def form_for(precision: Precision, device: str) -> ConversionTarget:
    """Checks the `precision` and `device` arguments of a conversion."""
    unnumbered = re.sub(r":\d+$", "", device) if isinstance(device, str) else device
    kind = arguments.choice("device", unnumbered, _FLOATS)
    if isinstance(precision, Mapping):
        roles = sorted(arguments.choice("A stage in precision", role, _ROLES) for role in precision)
        stages = ((role, form_for(precision[role], device).precision) for role in roles if precision[role] is not None)
        return ConversionTarget(DEFAULT_PRECISION, kind, tuple(stages))
    precision = arguments.choice("precision", DEFAULT_PRECISION if precision is None else precision, PRECISIONS)
    if precision not in _FLOATS[kind]:
        raise DeviceError(f"onnxruntime has no {precision} operators on {kind}. Use {', '.join(_FLOATS[kind])}.")
    return ConversionTarget(precision, kind)
