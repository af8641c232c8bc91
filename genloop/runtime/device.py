"""A device owns memory. Nothing above this layer asks which device it has."""

import math
import mmap
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.errors import DeviceError

Buffer = NDArray[Any]


class Device:
    """The CPU. Its buffers are NumPy arrays, which onnxruntime reads and writes in place."""

    name = "cpu"

    def __init__(self, provider_options: Mapping[str, Any] | None = None) -> None:
        self.providers = [("CPUExecutionProvider", dict(provider_options or {}))]

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        """Zeros that take no memory until they are written. `np.zeros` asks for huge pages, which defeats that."""
        size = math.prod(shape) * dtype.itemsize
        try:
            memory = mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except (OSError, OverflowError, MemoryError) as error:
            raise DeviceError(
                f"Out of memory on {self.name}: {size / 2**20:,.0f} MiB were asked for. "
                "Close some sequences, or use shorter ones."
            ) from error
        return np.frombuffer(memory, dtype).reshape(shape)

    def value(self, buffer: Buffer, rows: range) -> ort.OrtValue:
        """A view of some rows of the first axis, for binding."""
        return ort.OrtValue.ortvalue_from_numpy(buffer[rows.start : rows.stop])

    def copy_prefix(self, source: Buffer, source_row: int, target: Buffer, target_row: int, length: int) -> None:
        """Copies the first positions of one row, between `[rows, heads, capacity, head_dim]` buffers."""
        target[target_row, :, :length] = source[source_row, :, :length]


def open_device(name: str, provider_options: Mapping[str, Any] | None = None) -> Device:
    if name not in ("auto", "cpu"):
        raise DeviceError(f"The device {name!r} is not supported. Use 'cpu' or 'auto'.")
    return Device(provider_options)
