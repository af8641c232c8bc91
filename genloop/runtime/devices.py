"""Finds a device by its name. A device that is named either opens or says what it lacks."""

import pkgutil
import re
from collections.abc import Iterator, Mapping
from typing import Any

import onnxruntime as ort

from genloop.errors import DeviceError
from genloop.runtime import nvidia
from genloop.runtime.device import CPU_PROVIDER, Device, ProviderDevice

Options = Mapping[str, Any] | None

# Where each kind's class is, in the order that "auto" tries them.
KINDS = {
    "cuda": "cuda:CudaDevice",
    "dml": "directml:DirectMlDevice",
    "webgpu": "webgpu:WebGpuDevice",
    "cpu": "device:Device",
}
_ALIASES = {"directml": "dml"}
_NAME = re.compile(r"(?P<kind>\w+?)(?:executionprovider)?(?::(?P<index>\d{1,3}))?")


def device_class(kind: str) -> type[Device]:
    found: type[Device] = pkgutil.resolve_name(f"genloop.runtime.{KINDS[kind]}")
    return found


def _other_providers() -> dict[str, str]:
    """The execution providers that have no class of their own, by device name."""
    names = {provider.removesuffix("ExecutionProvider").lower(): provider for provider in ort.get_available_providers()}
    return {name: provider for name, provider in names.items() if name not in KINDS and provider != CPU_PROVIDER}


def open_device(name: str, options: Options = None) -> Device:
    match = _NAME.fullmatch(name.lower()) if isinstance(name, str) else None
    kind = _ALIASES.get(match["kind"], match["kind"]) if match else ""
    index = match["index"] if match else None
    if kind in KINDS and (index is None or device_class(kind).is_numbered):
        return device_class(kind).open(options, None if index is None else int(index), named=True)
    others = _other_providers()
    if kind in others and index is None:
        return ProviderDevice(others[kind], options)
    raise DeviceError(
        f"There is no device {name!r}. Use auto, cpu, cuda, cuda:N, webgpu, dml or dml:N, or another provider of "
        f"this onnxruntime: {', '.join(others) or 'it has none'}."
    )


def automatic_devices(options: Options = None) -> Iterator[tuple[str, Device | DeviceError]]:
    """Each kind of device, fastest first, opened or with the reason why "auto" cannot use it. The CPU comes last."""
    for kind in KINDS:
        try:
            yield kind, device_class(kind).open(options, None, named=False)
        except DeviceError as error:
            yield kind, error


def has_idle_hardware(kind: str) -> bool:
    """For a kind that did not open: whether the machine has a GPU for it, so that the user should be told.

    Whoever installed DirectML has chosen it over CUDA, and it runs on NVIDIA's GPUs too.
    """
    has_directml = "DmlExecutionProvider" in ort.get_available_providers()
    return kind == "cuda" and not has_directml and nvidia.find_gpu() is not None


def describe_devices() -> dict[str, str]:
    found = {
        kind: f"usable ({device.identity})" if isinstance(device, Device) else f"not used: {device}"
        for kind, device in automatic_devices()
    }
    return found | dict.fromkeys(_other_providers(), "listed by onnxruntime; runs with host buffers, if named")
