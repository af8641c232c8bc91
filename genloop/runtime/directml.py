"""DirectML, on Windows. The limits here are read from the provider's source in onnxruntime 1.24, its last release."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.errors import DeviceError
from genloop.runtime.device import is_on
from genloop.runtime.installing import DIRECTML_COMMAND, wheel_conflict
from genloop.runtime.opaque import Handle, OpaqueDevice

_CAPTURE_OPTION = "enable_graph_capture"  # among the provider options, where users give it
_CAPTURE_ENTRY = "ep.dml.enable_graph_capture"  # in the session options, where the provider reads it
# Windows translates an error's words, but not its code.
_RESET = "Windows has reset the GPU, perhaps because a pass took too long. Restart the program, or use device='cpu'."
_FAULTS = {
    "887A0002": "There is no such adapter. They count from dml:0, and device='dml' takes the fastest.",
    "887A0004": "It found no GPU with DirectX 12. Install the GPU's driver, or use device='cpu'.",
    "887A0005": _RESET,
    "887A0006": _RESET,
    "887A0007": _RESET,
}


class DirectMlDevice(OpaqueDevice):
    """The provider itself refuses software adapters.

    An OrtValue that Python makes, reads or writes always lies on adapter 0. So helper sessions do all of that.
    """

    name = kind = "dml"
    provider = "DmlExecutionProvider"
    is_numbered = True
    honours_windows = False
    needs_plain_operators = True
    appends_chunks = False
    has_static_shapes = True
    captures_for_each_thread = False
    replays_windows = True  # no window ever acts: the context ends there

    def __init__(self, provider_options: Mapping[str, Any] | None = None) -> None:
        super().__init__(provider_options)
        if self.provider not in ort.get_available_providers():
            remedy = "It exists only on Windows; try device='webgpu'."
            if sys.platform == "win32":
                remedy = wheel_conflict() or f"Run `{DIRECTML_COMMAND}`."
            raise DeviceError(f"This onnxruntime has no DirectML. {remedy}")
        if "device_id" in self.options:
            self.name = f"dml:{self.options['device_id']}"
        else:  # adapter 0 is a laptop's integrated GPU
            self.options.setdefault("performance_preference", "high_performance")
        self.captures = is_on(self.options.get(_CAPTURE_OPTION, True))

    @classmethod
    def open(cls, options: Mapping[str, Any] | None, index: int | None, *, named: bool) -> Self:
        device = cls(options if index is None else {**(options or {}), "device_id": index})
        try:
            with device.scope():
                device._helper("Identity", np.dtype(np.float32))  # the first session finds the adapter
        except Exception as error:  # onnxruntime's errors have no common base
            raise device.known_fault(error) or DeviceError(f"{device.name} cannot start: {error!r}") from error
        return device

    @property
    def identity(self) -> str:
        adapters = [each.device for each in ort.get_ep_devices() if each.ep_name == self.provider]
        return ", ".join([self.name, *(f"{adapter.vendor} {adapter.device_id}" for adapter in adapters)])

    def known_fault(self, error: Exception) -> DeviceError | None:
        text = repr(error).upper()  # translated words can make it a UnicodeDecodeError, whose `str` lacks them
        for code, meaning in _FAULTS.items():
            if code in text:
                return DeviceError(f"DirectML failed on {self.name} with error {code}. {meaning}")
        return None

    def open_session(self, graph: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        return self._open(graph, options, self.captures)

    def _open_helper(self, graph: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        return self._open(graph, options, False)

    def _open(self, graph: Path, options: ort.SessionOptions, capture: bool) -> ort.InferenceSession:
        if capture != _asks_for_capture(options):  # setting an entry again logs a warning
            options.add_session_config_entry(_CAPTURE_ENTRY, str(int(capture)))
        options.enable_mem_pattern = False  # the provider requires it
        settings = {name: str(value) for name, value in self.options.items() if name != _CAPTURE_OPTION}
        return ort.InferenceSession(str(graph), options, providers=[(self.provider, settings)], enable_fallback=False)

    def _new_value(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> ort.OrtValue:
        return self._run_helper("Expand", np.zeros((), dtype), None, shape)

    def write(self, buffer: Handle, array: NDArray[Any]) -> None:
        self._run_helper("Identity", array, buffer)

    def _download(self, buffer: Handle) -> NDArray[Any]:
        array = self.host_array(buffer.shape, buffer.dtype)
        self._run_helper("Identity", buffer, array)
        return array


def _asks_for_capture(options: ort.SessionOptions) -> bool:
    try:
        return is_on(options.get_session_config_entry(_CAPTURE_ENTRY))
    except RuntimeError:  # there is no such entry
        return False
