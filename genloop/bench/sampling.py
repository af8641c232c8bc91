"""What sampling costs on CUDA.

    python -m genloop.bench.sampling [MODEL]

The kernels need CuPy alone. With a model, it also counts the bytes that a generation brings to the host.
"""

import statistics
import sys
import time
from typing import Any
from unittest import mock

import numpy as np

import genloop
from genloop.cli.main import guarded
from genloop.runtime.cuda import CudaDevice
from genloop.sampling.cuda_picker import CudaPicker

VOCABULARY = 150_000
TARGET_MICROSECONDS = 60
TARGET_BYTES = 16
_SETTINGS: list[dict[str, Any]] = [{"temperature": 0}, {}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}, {"min_p": 0.05}]


def draw_microseconds(device: CudaDevice, sampler: genloop.Sampler, rounds: int = 200) -> float:
    """The median wall time from logits on the device to a token and its log-probability on the host."""
    picker = CudaPicker(device)
    history = np.zeros(1, np.int64)
    seconds = []
    with device.scope():
        logits = device.cupy.asarray(np.random.default_rng(0).normal(0, 3, VOCABULARY).astype(np.float32))
    for _ in range(rounds):
        started = time.perf_counter()
        picker.pick(sampler, history, logits, None)
        seconds.append(time.perf_counter() - started)
    return 1e6 * statistics.median(seconds)


def bytes_per_step(model: genloop.Model, array_type: Any, steps: int = 32) -> float:
    """The bytes that a step copies to the host. They are counted in `get`, which every CuPy download calls."""
    sizes = []
    get = array_type.get

    def counted(array: Any, *args: Any, **options: Any) -> Any:
        sizes.append(array.nbytes)
        return get(array, *args, **options)

    sampler = genloop.Sampler(top_p=0.9, seed=0, processors=[genloop.RepetitionPenalty(1.1)])
    with mock.patch.object(array_type, "get", counted):
        model.sequence("Once upon a time").generate(max_tokens=steps, min_tokens=steps, sampler=sampler)
    return sum(sizes) / steps


def report(source: str | None) -> None:
    device = CudaDevice()
    print(f"{device.identity}; a draw from {VOCABULARY:,} tokens (target: at most {TARGET_MICROSECONDS} us)")
    for settings in _SETTINGS:
        sampler = genloop.Sampler(seed=0, **settings)
        print(f"{draw_microseconds(device, sampler):8.1f} us  {sampler}")
    if source:
        size = bytes_per_step(genloop.load(source, device="cuda"), device.cupy.ndarray)
        print(f"{size:8.1f} bytes to the host in a step (target: at most {TARGET_BYTES})")


if __name__ == "__main__":
    sys.exit(guarded(lambda: report(sys.argv[1] if len(sys.argv) > 1 else None)))
