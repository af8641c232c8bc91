"""CUDA. CuPy owns the buffers, and onnxruntime runs on the same stream."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.errors import DeviceError
from genloop.runtime import forks, installing, nvidia
from genloop.runtime.cuda_kernels import CudaKernels
from genloop.runtime.device import Accelerator, Rows, is_on
from genloop.runtime.dtypes import ONNX_TYPES

# Flash, memory-efficient and unfused attention. Left to itself, a GPU of compute capability 9 or more prefers cuDNN's,
# which builds a plan for each batch, token count and capacity, and keeps them all.
_ATTENTION_KERNELS = 1 | 2 | 16
_STREAMS: list[Any] = []  # never destroyed: a session holds only the address, and uses it until its own end


@functools.cache
def _load_libraries() -> None:
    """Finds the CUDA libraries that pip installed. onnxruntime would print to stdout which ones it misses."""
    with contextlib.redirect_stdout(StringIO()) as printed:
        ort.preload_dlls()
    for line in printed.getvalue().splitlines():
        logging.getLogger("genloop").info("onnxruntime says: %s", line)


@dataclass(frozen=True, eq=False)
class CudaBuffer:
    array: Any  # CuPy; bfloat16 is held as uint16
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)


class CudaDevice(Accelerator):
    """Making one needs only CuPy and a driver. `open` also checks onnxruntime's side."""

    kind = "cuda"
    provider = "CUDAExecutionProvider"
    samples = True
    attends_in_float32 = False
    is_numbered = True
    replays_windows = True
    memory_kind = "cuda"  # as IOBinding spells it

    def __init__(self, index: int = 0, provider_options: Mapping[str, Any] | None = None) -> None:
        super().__init__(provider_options)
        self.index = index
        self.name = f"cuda:{index}" if index else "cuda"
        self.captures = is_on(self.options.get("enable_cuda_graph"))
        self.keeps_float32 = not is_on(self.options.get("use_tf32"))
        for option in ("device_id", "user_compute_stream"):
            if option in self.options:
                raise DeviceError(f"genloop sets the CUDA option {option} itself. Choose a GPU with device='cuda:N'.")
        try:
            import cupy
        except ImportError as error:
            raise DeviceError(
                f"CUDA needs CuPy, which cannot be imported ({error}). Run {nvidia.commands()}."
            ) from error
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            if nvidia.find_gpu():
                raise DeviceError(
                    f"CuPy cannot start CUDA ({error}). Check the GPU with `nvidia-smi`, and run {nvidia.commands()}."
                ) from error
            raise DeviceError(
                f"CUDA finds no GPU or no driver ({error}). Install an NVIDIA driver, and check it with `nvidia-smi`."
            ) from error
        if index >= count:
            raise DeviceError(
                f"There is no {self.name}: CUDA sees {count} GPUs, from cuda:0 on. `nvidia-smi` lists them."
            )
        self.cupy = cupy
        with cupy.cuda.Device(index):
            self._stream = cupy.cuda.Stream()  # a blocking one, so that a user's work on the default stream is in order
        _STREAMS.append(self._stream)
        self.kernels = CudaKernels(cupy)

    @classmethod
    def open(cls, options: Mapping[str, Any] | None, index: int | None, *, named: bool) -> Self:
        if mismatch := nvidia.mismatch():
            raise DeviceError(mismatch)
        if cls.provider not in ort.get_available_providers():
            other_wheel = f"This onnxruntime has no CUDA: it is not the GPU wheel. Run {nvidia.commands()}."
            raise DeviceError(installing.wheel_conflict() or other_wheel)
        return cls(index or 0, options)

    @property
    def identity(self) -> str:
        runtime = self.cupy.cuda.runtime
        return f"{runtime.getDeviceProperties(self.index)['name'].decode()}, driver {runtime.driverGetVersion()}"

    def open_session(self, graph: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        _load_libraries()
        settings = {
            "use_tf32": 0,  # TF32 would round fp32 products to 10 bits
            "sdpa_kernel": _ATTENTION_KERNELS,
            **self.options,
            "enable_cuda_graph": int(self.captures),
            "user_compute_stream": str(self._stream.ptr),
        }
        if self.index:  # 0 is the default, and naming it makes onnxruntime warn of a plug-in that is not needed
            settings["device_id"] = self.index
        return ort.InferenceSession(str(graph), options, providers=[(self.provider, settings)], enable_fallback=False)

    def not_used(self) -> DeviceError:
        return DeviceError(f"onnxruntime could not start CUDA, which needs cuBLAS and cuDNN. Run {nvidia.commands()}.")

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        forks.use_driver(self.provider)
        with self.cupy.cuda.Device(self.index), self._stream:
            yield

    def _new(self, make: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        try:
            with self.scope():
                return make(shape, dtype)
        except MemoryError as error:
            raise self.out_of_memory(math.prod(shape) * dtype.itemsize) from error

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> CudaBuffer:
        is_cache = len(shape) == 4
        if is_cache and self.cupy.get_default_memory_pool().free_bytes() > 64 << 20:
            # CuPy's pool keeps outgrown caches, and onnxruntime cannot allocate from it.
            self.cupy.get_default_memory_pool().free_all_blocks()
        held = np.dtype(np.uint16) if dtype.name == "bfloat16" else dtype
        return CudaBuffer(self._new(self.cupy.zeros, shape, held), dtype)

    def release_pooled_memory(self) -> None:
        with contextlib.suppress(DeviceError), self.scope():  # a forked child cannot use the driver
            if self.cupy.get_default_memory_pool().free_bytes():
                self.cupy.get_default_memory_pool().free_all_blocks()

    def free_bytes(self) -> int:
        with self.scope():
            return int(self.cupy.cuda.runtime.memGetInfo()[0])

    def part(self, buffer: CudaBuffer, rows: range) -> CudaBuffer:
        return CudaBuffer(buffer.array[rows.start : rows.stop], buffer.dtype)

    def shaped(self, buffer: CudaBuffer, shape: tuple[int, ...]) -> CudaBuffer:
        return CudaBuffer(super().shaped(buffer.array, shape), buffer.dtype)

    def download(self, buffer: CudaBuffer) -> NDArray[Any]:
        with self.scope():
            return np.asarray(buffer.array.get()).view(buffer.dtype)

    def bind_unsized(self, io: ort.IOBinding, name: str) -> None:
        io.bind_output(name, self.memory_kind, self.index)

    def adopt(self, value: ort.OrtValue, dtype: np.dtype[Any]) -> CudaBuffer:
        buffer = self.allocate(tuple(value.shape()), dtype)
        runtime = self.cupy.cuda.runtime
        with self.scope():
            runtime.memcpy(buffer.array.data.ptr, value.data_ptr(), buffer.array.nbytes, runtime.memcpyDefault)
            self._stream.synchronize()  # onnxruntime reuses the memory once the value has gone
        return buffer

    def bind(self, io: ort.IOBinding, name: str, buffer: CudaBuffer, *, output: bool) -> None:
        method = io.bind_output if output else io.bind_input
        method(name, self.memory_kind, self.index, ONNX_TYPES[buffer.dtype.name], buffer.shape, buffer.array.data.ptr)

    def write(self, buffer: CudaBuffer, array: NDArray[Any]) -> None:
        with self.scope():
            buffer.array.set(array.view(buffer.array.dtype))

    def copy_row(
        self,
        sources: Sequence[CudaBuffer],
        source_row: int,
        targets: Sequence[CudaBuffer],
        target_row: int,
        span: range,
    ) -> None:
        with self.scope():
            pairs = [
                (source.array[source_row, :, span.start :], target.array[target_row, :, span.start :])
                for source, target in zip(sources, targets, strict=True)
            ]
            for heads in {source.shape[0] for source, _ in pairs}:  # a launch has one number of heads
                self.kernels.copy_rows([pair for pair in pairs if pair[0].shape[0] == heads], len(span))

    def download_row(self, buffer: CudaBuffer, row: int, length: int) -> NDArray[Any]:
        with self.scope():
            return np.asarray(buffer.array[row, :, :length].get()).view(buffer.dtype)

    def upload_row(self, buffer: CudaBuffer, row: int, array: NDArray[Any]) -> None:
        with self.scope():
            buffer.array[row, :, : array.shape[1]] = self.cupy.asarray(array.view(buffer.array.dtype))

    def read_rows(self, buffer: CudaBuffer) -> Rows:
        return buffer.array.reshape(-1, buffer.shape[-1])

    def new_rows(self, count: int, width: int) -> Rows:
        return self._new(self.cupy.empty, (count, width), np.dtype(np.float32))

    def frozen(self, rows: Rows) -> Rows:
        return rows

    def to_host(self, rows: Rows, *, copy: bool) -> NDArray[np.float32]:
        """Through CuPy's pool of pinned memory. The result is a copy, so that a user who keeps it pins nothing."""
        with self.scope():
            pinned = np.frombuffer(self.cupy.cuda.alloc_pinned_memory(rows.nbytes), np.float32, rows.size)
            rows.get(out=pinned.reshape(rows.shape))
        return pinned.reshape(rows.shape).copy()
