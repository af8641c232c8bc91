"""Arrays from any library, and their pixels as 8 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.errors import InputError

_ROUNDING = 0.01  # by which float pixels may pass 0 or 1


def as_array(name: str, value: Any) -> NDArray[Any]:
    """A NumPy array, nested lists, or a torch tensor of any type and device."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.float() if value.is_floating_point() else value  # NumPy cannot take its bfloat16
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} must be one rectangular array: {error}") from error
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be an array of numbers, not of {array.dtype}.")
    return array


def channels_last(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """A view as `[height, width, channels]`."""
    if array.ndim == 2:
        return array[:, :, None]
    if array.ndim == 3 and 1 <= array.shape[2] <= 4:
        return array
    if array.ndim == 3 and 1 <= array.shape[0] <= 4:
        return array.transpose(1, 2, 0)
    raise InputError(
        f"{name} has the shape {list(array.shape)}. An image is [height, width], or has 1 to 4 channels first or last."
    )


def eight_bits(name: str, array: NDArray[Any]) -> NDArray[np.uint8]:
    """uint16 runs to 65535, floats and bools to 1, and other whole numbers to 255."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        return ((array.astype(np.uint32) + 128) // 257).astype(np.uint8)
    low, high = float(array.min()), float(array.max())
    if array.dtype.kind in "fb" and low >= -_ROUNDING and high <= 1 + _ROUNDING:
        array = np.rint(array.astype(np.float32).clip(0, 1) * 255)
    elif not (low >= 0 and high <= 255) or (array.dtype.kind == "f" and (array != np.rint(array)).any()):
        raise InputError(
            f"{name} holds {array.dtype} values from {low:g} to {high:g}. "
            "Pass uint8, uint16, or floats from 0 to 1, without normalizing them."
        )
    return array.astype(np.uint8)
