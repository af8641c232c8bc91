"""Asks NVIDIA's driver what the machine has, and says which packages suit it. It needs neither CuPy nor CUDA.

It goes through NVML, the library behind nvidia-smi. Starting CUDA itself would keep forked children from using it.
"""

import ctypes
import functools
import os
import sys
from dataclasses import dataclass

import onnxruntime as ort

from genloop.runtime import installing

_NVML = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_EXTRAS = {13: "cuda", 12: "cuda12"}  # by CUDA's major version
_LEAST_CAPABILITY = {13: (7, 5), 12: (5, 0)}


@dataclass(frozen=True)
class Gpu:
    driver: int  # the newest major version of CUDA that its driver runs
    capability: tuple[int, int]

    def runs(self, cuda: int) -> bool:
        return self.driver >= cuda and self.capability >= _LEAST_CAPABILITY.get(cuda, (0, 0))


def find_gpu() -> Gpu | None:
    """The newest NVIDIA GPU that has a driver, unless CUDA_VISIBLE_DEVICES hides them all."""
    return None if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else _ask_driver(_NVML)


@functools.cache
def _ask_driver(library: str) -> Gpu | None:
    try:
        nvml = ctypes.CDLL(library)
        if nvml.nvmlInit_v2():
            return None
        version, count, major, minor = (ctypes.c_int() for _ in range(4))
        handle = ctypes.c_void_p()
        capabilities = []
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        for index in range(count.value):
            if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
                continue
            if not nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor)):
                capabilities.append((major.value, minor.value))
        failed = nvml.nvmlSystemGetCudaDriverVersion_v2(ctypes.byref(version))
        nvml.nvmlShutdown()
    except (OSError, AttributeError):
        return None
    return Gpu(version.value // 1000, max(capabilities)) if capabilities and not failed else None


def wheels_cuda() -> int | None:
    """The major version of CUDA that this onnxruntime was built for, if any."""
    version = getattr(ort, "cuda_version", None)
    return int(version.partition(".")[0]) if version else None


def mismatch() -> str | None:
    """Why the GPU or its driver cannot run this onnxruntime, with the remedy."""
    gpu = find_gpu()
    if gpu is None:
        return None
    capability = "{}.{}".format(*gpu.capability)
    oldest = min(_EXTRAS)
    if gpu.capability < _LEAST_CAPABILITY[oldest]:
        return f"This GPU, of compute capability {capability}, is too old for CUDA {oldest}. Use device='cpu'."
    if gpu.driver < oldest:
        return (
            f"The NVIDIA driver runs only CUDA {gpu.driver}, and {oldest} is needed. Update it, and then run "
            f"{commands(Gpu(max(_EXTRAS), gpu.capability))}."
        )
    built_for = wheels_cuda()
    if built_for is None or gpu.runs(built_for):
        return None
    found = f"This onnxruntime is for CUDA {built_for}"
    if Gpu(built_for, gpu.capability).runs(built_for):
        return f"{found}, but the NVIDIA driver runs only CUDA {gpu.driver}. Run {commands(gpu)}; or update the driver."
    return f"{found}, which has dropped GPUs of compute capability {capability}. Run {commands(gpu)}."


def commands(gpu: Gpu | None = None) -> str:
    """Those that complete this environment for CUDA, as part of a sentence. They keep onnxruntime if it suits."""
    gpu = gpu or find_gpu()
    choices = [cuda for cuda in (wheels_cuda(), *_EXTRAS) if cuda in _EXTRAS]
    cuda = next((cuda for cuda in choices if cuda and (gpu is None or gpu.runs(cuda))), min(_EXTRAS))
    wheels = installing.onnxruntime_wheels()
    # pip replaces one release of a wheel by another, but lays a wheel of another name over it.
    has_directml = "onnxruntime-directml" in wheels
    unwanted = list(wheels) if wheels.keys() - {"onnxruntime-gpu"} and not has_directml else []
    other_cupys = [installing.EXTRAS[extra][0] for other, extra in _EXTRAS.items() if other != cuda]
    unwanted += filter(installing.is_installed, other_cupys)
    steps = [installing.uninstall_command(*unwanted)] if unwanted else []
    if has_directml:
        steps.insert(0, f"{installing.DIRECTML_COMMAND} --undo")
    steps.append(installing.extra_command(_EXTRAS[cuda]))
    return ", then ".join(f"`{step}`" for step in steps)
