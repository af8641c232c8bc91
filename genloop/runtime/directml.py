"""DirectML, on Windows."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.errors import DeviceError
from genloop.runtime.device import is_on
from genloop.runtime.opaque import Handle, OpaqueDevice

_CAPTURE = "enable_graph_capture"


class DirectMlDevice(OpaqueDevice):
    """The provider itself refuses software adapters."""

    name = kind = "dml"
    provider = "DmlExecutionProvider"
    is_numbered = True
    honours_windows = False

    def __init__(self, provider_options: Mapping[str, Any] | None = None) -> None:
        super().__init__(provider_options)
        if self.provider not in ort.get_available_providers():
            swap = "`pip uninstall -y onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-directml`"
            remedy = f"Run {swap}." if sys.platform == "win32" else "It exists only on Windows; try device='webgpu'."
            raise DeviceError(f"This onnxruntime has no DirectML. {remedy}")
        self._index = int(self.options.get("device_id", 0))
        self.captures = is_on(self.options.get(_CAPTURE))

    @classmethod
    def open(cls, options: Mapping[str, Any] | None, index: int, *, named: bool) -> Self:
        return cls({"device_id": index, **(options or {})})

    def open_session(self, graph: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        return self._open(graph, options, self.captures)

    def _open_helper(self, graph: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        return self._open(graph, options, False)

    def _open(self, graph: Path, options: ort.SessionOptions, capture: bool) -> ort.InferenceSession:
        settings = self.options | {_CAPTURE: str(capture).lower()}
        options.enable_mem_pattern = False  # the provider requires it
        return ort.InferenceSession(str(graph), options, providers=[(self.provider, settings)], enable_fallback=False)

    def _new_value(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype.type, "dml", self._index)

    def write(self, buffer: Handle, array: NDArray[Any]) -> None:
        buffer.value.update_inplace(array)

    def _download(self, buffer: Handle) -> NDArray[Any]:
        return np.asarray(buffer.value.numpy())
