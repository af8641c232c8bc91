"""`genloop.load`: picks a device, and opens the kind of model that the source holds."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, Literal

import onnxruntime as ort

from genloop import arguments
from genloop.converter.forms import Precision
from genloop.errors import DeviceError, InputError, ModelError
from genloop.kernel_check import check_kernels
from genloop.loading.session import Settings
from genloop.loading.sources import Origin, Source
from genloop.model import Model
from genloop.parts import ModelParts
from genloop.runtime.device import Device
from genloop.runtime.devices import automatic_devices, has_idle_hardware, open_device
from genloop.runtime.installing import wheel_conflict
from genloop.storage import roots

_log = logging.getLogger("genloop")


@arguments.explains_options
def load(
    source: Source,
    *,
    revision: str | None = None,
    subfolder: Source | None = None,
    device: str = "auto",
    precision: Precision = None,
    threads: int | None = None,
    kernels: str = "auto",
    session_options: ort.SessionOptions | None = None,
    provider_options: Mapping[str, Any] | None = None,
    prefix_reuse: bool | Literal["auto"] = "auto",
    cache_dir: Source | None = None,
    kv_cache: Literal["auto", "int8"] = "auto",
) -> Model:
    """Loads a folder, an .onnx file or a hub id. A safetensors checkpoint is converted on first use, and cached.

    `revision` is a branch, tag or commit on the hub. `subfolder` names one model of several, there or on disk.
    `cache_dir` is this model's disk cache, in place of GENLOOP_CACHE.
    `kv_cache="int8"` about halves the cache's memory and traffic. It needs the native kernels.
    """
    origin = Origin(source, revision, subfolder)
    settings = Settings(precision, threads, kernels, session_options, prefix_reuse, kv_cache)
    if provider_options is not None and not isinstance(provider_options, Mapping):
        raise InputError(f"provider_options must be a dict, not {type(provider_options).__name__}.")
    conflict = wheel_conflict()
    if conflict:
        warn_once(conflict)
    if device == "auto" and (kernels == "native" or kv_cache == "int8"):
        device = "cpu"
    with roots.using(None if cache_dir is None else arguments.path("cache_dir", cache_dir)):
        if kernels != "stock":
            check_kernels()
        if device == "auto":
            return _load_automatically(origin, provider_options, settings, conflict)
        return _load(origin, open_device(device, provider_options), settings)


def _load_automatically(
    origin: Origin, provider_options: Mapping[str, Any] | None, settings: Settings, conflict: str | None
) -> Model:
    """`conflict` is a fault of the installation that has been warned of."""
    for kind, candidate in automatic_devices(provider_options):
        try:
            if isinstance(candidate, DeviceError):
                raise candidate
            model = _load(origin, candidate, settings)
        except (DeviceError, ModelError) as error:
            if kind == "cpu":
                raise
            message = f"Not using {kind}: {error}"
            if error is not candidate:  # it opens, but cannot run this model
                _log.warning("%s", message)
            elif has_idle_hardware(kind) and str(error) != conflict:
                warn_once(message)
            else:  # a missing GPU is normal
                _log.info("%s", message)
        else:
            break
    _log.info("Running on %s, with %s operators.", model.device, model.kernels)
    return model


@functools.cache
def warn_once(message: str) -> None:
    """For a fault of the installation, which is the same for every model."""
    _log.warning("%s", message)


def _load(origin: Origin, device: Device, settings: Settings) -> Model:
    if settings.kernels == "native" and not device.runs_native_kernels:
        raise InputError(f"The native kernels run on the CPU, not on {device.name}. Leave out kernels.")
    if settings.kv_cache == "int8" and (settings.kernels == "stock" or not device.runs_native_kernels):
        asked = "with kernels='stock'" if device.runs_native_kernels else f"on {device.name}"
        raise DeviceError(f"kv_cache='int8' needs the native kernels on the CPU, so it cannot be had {asked}.")
    with origin.opened(device.kind, settings.precision) as manifest:
        if manifest.decodes_frames:
            if settings.kv_cache == "int8":
                raise DeviceError(f"{manifest.title} has no KV cache. Leave out kv_cache.")
            from genloop.speech.parakeet.recognizer import Recognizer

            return Model(Recognizer(manifest, device, settings))
        return Model(ModelParts(manifest, device, settings))
