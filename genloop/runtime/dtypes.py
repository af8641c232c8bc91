"""Element types, between onnxruntime's names, ONNX's numbers and NumPy."""

from typing import Any

import numpy as np

ONNX_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "bfloat16": 16,
}


def dtype_of(declared: str) -> np.dtype[Any] | None:
    """For a type such as "tensor(float)"; None if it is not one that can be bound."""
    element = declared.removeprefix("tensor(").removesuffix(")")
    name = {"float": "float32", "double": "float64"}.get(element, element)
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401 (teaches NumPy that name)
    return np.dtype(name) if name in ONNX_TYPES else None


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_castable(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Numbers become any float, and integers and bools any integer or a bool."""
    if is_float(target):
        return is_float(source) or source.kind in "iub"
    if target.kind == "b":
        return source.kind in "iub"
    return bool(np.can_cast(source, target, "same_kind"))
