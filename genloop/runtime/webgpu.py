"""WebGPU, through Microsoft's plug-in provider."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.errors import DeviceError
from genloop.runtime.device import is_on
from genloop.runtime.installing import extra_command
from genloop.runtime.opaque import Handle, OpaqueDevice

_CAPTURE = "enableGraphCapture"


@functools.cache
def _adapters() -> list[Any]:
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError as error:
        raise DeviceError(f"WebGPU needs its provider. Run `{extra_command('webgpu')}`.") from error
    try:
        if not any(device.ep_name == WebGpuDevice.provider for device in ort.get_ep_devices()):
            ort.register_execution_provider_library("genloop-webgpu", plugin.get_library_path())
    except Exception as error:
        raise DeviceError(
            f"onnxruntime {ort.__version__} cannot load the WebGPU provider: {error} "
            f"Run `{extra_command('webgpu')} --upgrade`."
        ) from error
    return [device for device in ort.get_ep_devices() if device.ep_name == WebGpuDevice.provider]


class WebGpuDevice(OpaqueDevice):
    name = kind = "webgpu"
    provider = "WebGpuExecutionProvider"
    exposes_layers = False  # with those outputs, it replays a quantized model's captured step wrongly

    def __init__(self, provider_options: Mapping[str, Any] | None = None, *, allow_software: bool = True) -> None:
        super().__init__(provider_options)
        adapters = _adapters()
        real = [adapter for adapter in adapters if adapter.device.type != ort.OrtHardwareDeviceType.CPU]
        if adapters and not real and not allow_software:
            raise DeviceError("WebGPU has only a software adapter, which is far slower than the CPU device.")
        if not adapters:
            raise DeviceError(
                "WebGPU found no GPU. Install its driver, on Linux with Vulkan (`apt install libvulkan1 "
                "mesa-vulkan-drivers`). For a software adapter, set ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1."
            )
        self._adapter = (real or adapters)[0]
        self._memory = self._adapter.memory_info(ort.OrtDeviceMemoryType.DEFAULT)
        self.captures = is_on(self.options.get(_CAPTURE, True))

    @classmethod
    def open(cls, options: Mapping[str, Any] | None, index: int | None, *, named: bool) -> Self:
        return cls(options, allow_software=named)

    @property
    def identity(self) -> str:
        hardware = self._adapter.device
        version = self._adapter.ep_metadata.get("version")
        return f"{hardware.vendor} {hardware.type.name} {hardware.device_id}, provider {version}"

    def open_session(self, graph: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        return self._open(graph, options, self.captures)

    def _open_helper(self, graph: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        return self._open(graph, options, False)

    def _open(self, graph: Path, options: ort.SessionOptions, capture: bool) -> ort.InferenceSession:
        # The provider is passed by name. Adding it to `options` would tie those to this device and choice of capture.
        settings = {name: str(value) for name, value in self.options.items()} | {_CAPTURE: str(int(capture))}
        options.enable_mem_pattern = False
        return ort.InferenceSession(str(graph), options, providers=[(self.provider, settings)], enable_fallback=False)

    def _new_value(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype.type, memory_info=self._memory)

    def write(self, buffer: Handle, array: NDArray[Any]) -> None:
        assert (array.shape, array.dtype) == (buffer.shape, buffer.dtype)  # copy_tensors checks neither
        ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [buffer.value])

    def _download(self, buffer: Handle) -> NDArray[Any]:
        array = self.host_array(buffer.shape, buffer.dtype)
        ort.copy_tensors([buffer.value], [ort.OrtValue.ortvalue_from_numpy(array)])
        return array
