"""Finds a device by its name. A device that is named either opens or says what it lacks."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnxruntime as ort

from genloop.errors import DeviceError
from genloop.runtime.device import CPU_PROVIDER, Device, ProviderDevice

Options = Mapping[str, Any] | None


def _cuda(options: Options, index: int, named: bool) -> Device:
    from genloop.runtime.cuda import CudaDevice

    device = CudaDevice(index, options)
    device.require_provider()
    return device


def _dml(options: Options, index: int, named: bool) -> Device:
    from genloop.runtime.directml import DirectMlDevice

    return DirectMlDevice({"device_id": index, **(options or {})})


def _webgpu(options: Options, index: int, named: bool) -> Device:
    from genloop.runtime.webgpu import WebGpuDevice

    return WebGpuDevice(options, allow_software=named)


# In the order that "auto" tries them.
_OPENERS: dict[str, Callable[[Options, int, bool], Device]] = {
    "cuda": _cuda,
    "dml": _dml,
    "webgpu": _webgpu,
    "cpu": lambda options, index, named: Device(options),
}
_ALIASES = {"directml": "dml"}
_NAME = re.compile(r"(?P<kind>\w+?)(?:executionprovider)?(?::(?P<index>\d{1,3}))?")


def _other_providers() -> dict[str, str]:
    names = {provider.removesuffix("ExecutionProvider").lower(): provider for provider in ort.get_available_providers()}
    return {name: provider for name, provider in names.items() if name not in _OPENERS and provider != CPU_PROVIDER}


def open_device(name: str, options: Options = None) -> Device:
    match = _NAME.fullmatch(name.lower()) if isinstance(name, str) else None
    kind, index = (_ALIASES.get(match["kind"], match["kind"]), match["index"]) if match else ("", None)
    if kind in _OPENERS and (index is None or kind in ("cuda", "dml")):
        return _OPENERS[kind](options, int(index or 0), True)
    others = _other_providers()
    if kind in others and index is None:
        return ProviderDevice(others[kind], options)
    raise DeviceError(
        f"There is no device {name!r}. Use auto, cpu, cuda, cuda:N, webgpu or dml, or another provider of this "
        f"onnxruntime: {', '.join(others) or 'it has none'}."
    )


def automatic_devices(options: Options = None) -> Iterator[tuple[str, Device | DeviceError]]:
    """Each kind of device, fastest first, opened or with the reason why "auto" cannot use it. The CPU comes last."""
    for kind, opener in _OPENERS.items():
        try:
            yield kind, opener(options, 0, False)
        except DeviceError as error:
            yield kind, error


def describe_devices() -> dict[str, str]:
    found = {
        kind: f"usable ({device.identity})" if isinstance(device, Device) else f"not used: {device}"
        for kind, device in automatic_devices()
    }
    return found | dict.fromkeys(_other_providers(), "listed by onnxruntime; runs with host buffers, if named")
