"""A device owns memory and opens sessions. Nothing above this layer asks which device it has, only what it can do."""

import contextlib
import copy
import ctypes
import math
import mmap
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.errors import DeviceError
from genloop.runtime import pages
from genloop.runtime.dtypes import ONNX_TYPES

CPU_PROVIDER = "CPUExecutionProvider"
_FLOAT32 = np.dtype(np.float32)

Buffer = Any  # a device's own kind of tensor. All have `shape` and `dtype`; the host's are NumPy arrays
Rows = Any  # float32 logits, [rows, vocab], in the device's array library: CuPy on CUDA, NumPy everywhere else


class Device:
    """The CPU, whose buffers onnxruntime reads and writes in place. Other devices override what differs."""

    name = "cpu"
    kind = "cpu"  # which conversions and exports suit it
    provider = CPU_PROVIDER
    is_cpu = True  # for this package alone. The layers above ask what a device can do
    runs_native_kernels = True
    reads_inputs_in_place = True  # a bound input may be rewritten between runs, without binding it again
    computes_in_16_bits = False  # it has fast operators for float16
    gains_from_batching = False  # large inputs, such as an image's tiles, are quicker together than one by one
    needs_self_check = False  # its results are compared with the CPU's before they are trusted
    is_numbered = False  # its name may pick one of several, as "cuda:1" does
    holds_cache = True  # the provider can work on a cache that stays bound
    has_views = True  # some rows of a buffer can be bound by themselves
    honours_token_counts = True  # its GroupQueryAttention takes rows with different numbers of tokens
    attends_in_float32 = True  # its GroupQueryAttention takes float32
    exposes_layers = True  # a graph may have each layer's hidden states as outputs, which most passes leave unbound
    honours_windows = True  # its GroupQueryAttention applies a sliding window
    appends_chunks = True  # its GroupQueryAttention takes several tokens after a past, not only from position 0
    needs_plain_operators = False  # it ignores or refuses options such as rotation within attention
    has_static_shapes = False  # each shape is compiled, and captured graphs and their buffers last as long as the model
    keeps_float32 = True  # it computes a float32 graph at that precision, and not at float16's
    captures = False  # decode steps replay a captured graph
    captures_for_each_thread = True  # a thread cannot replay another's graph
    replays_windows = False  # a captured step applies a sliding window rightly
    samples = False  # logits stay on the device, and sampling runs there
    exclusive: contextlib.AbstractContextManager[object] = contextlib.nullcontext()  # held for calls to the provider

    def __init__(self, provider_options: Mapping[str, Any] | None = None) -> None:
        self.options = dict(provider_options or {})

    @classmethod
    def open(cls, options: Mapping[str, Any] | None, index: int | None, *, named: bool) -> Self:
        """Raises a DeviceError that says what is lacking.

        `index` is the number in a name such as "cuda:1". `named` is false when device="auto" is trying this one.
        """
        return cls(options)

    @property
    def identity(self) -> str:
        """The hardware and driver, as far as they are known. A self-check's result holds for these."""
        return self.name

    def open_session(self, graph: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        providers = [(self.provider, self.options)]
        return ort.InferenceSession(str(graph), options, providers=providers, enable_fallback=False)

    def without_capture(self) -> Self:
        """The same device and memory, for a session whose shapes and addresses vary."""
        twin = copy.copy(self)
        twin.captures = False
        return twin

    def not_used(self) -> DeviceError:
        """For when onnxruntime has dropped the provider from a session, which it does without raising."""
        return DeviceError(f"onnxruntime could not start {self.provider}. Its log says why; or use device='cpu'.")

    def known_fault(self, error: Exception) -> DeviceError | None:
        """Explains an error from onnxruntime, if it is one of the device's own."""
        return None

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """The context in which all work on `Rows` and buffers must happen."""
        return self.exclusive

    def out_of_memory(self, size: int) -> DeviceError:
        return DeviceError(
            f"Out of memory on {self.name}: {size / 2**20:,.1f} MiB were asked for. "
            "Close some sequences, or use shorter ones."
        )

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        """Zeros that take no memory until they are written. `np.zeros` asks for huge pages, which defeats that."""
        size = math.prod(shape) * dtype.itemsize
        try:
            memory = mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except (OSError, OverflowError, MemoryError) as error:
            raise self.out_of_memory(size) from error
        return np.frombuffer(memory, dtype).reshape(shape)

    def clear(self, buffer: Buffer) -> None:
        """Zeroes one of the cache's buffers."""
        buffer[...] = 0

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Uninitialized, in the host's memory whatever the device."""
        try:
            return np.empty(shape, dtype)
        except MemoryError as error:
            raise Device().out_of_memory(math.prod(shape) * dtype.itemsize) from error

    def host_copy(self, array: NDArray[Any]) -> NDArray[Any]:
        result = self.host_array(array.shape, array.dtype)
        result[...] = array
        return result

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        """A buffer that need not be zeroed, since it is about to be written in full."""
        return self.host_array(shape, dtype) if self.pages_are_lazy else self.allocate(shape, dtype)

    def upload(self, array: NDArray[Any]) -> Buffer:
        """A buffer that is never written. On the host it may be `array` itself."""
        array = np.asarray(array, order="C")
        if self.pages_are_lazy:
            return array
        buffer = self.allocate(array.shape, array.dtype)
        self.write(buffer, array)
        return buffer

    def holding(self, buffer: Buffer) -> Buffer:
        """`buffer` on this device: a host array is uploaded, and the device's own buffer is returned as it is."""
        return self.upload(buffer) if isinstance(buffer, np.ndarray) else buffer

    def download(self, buffer: Buffer) -> NDArray[Any]:
        """The buffer as a host array. Do not write to it: on the CPU it is the buffer itself."""
        return np.asarray(buffer)

    def bind_unsized(self, io: ort.IOBinding, name: str) -> None:
        """Has onnxruntime allocate an output on this device."""
        io.bind_output(name, "cpu")

    def adopt(self, value: ort.OrtValue, dtype: np.dtype[Any]) -> Buffer:
        """An output that `bind_unsized` had onnxruntime allocate, as a buffer."""
        array = self.host_array(tuple(value.shape()), dtype)  # a copy: a view would keep the session's arena alive
        if array.size:
            ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)  # `value.numpy()` refuses bfloat16
        return array

    @property
    def pages_are_lazy(self) -> bool:
        """Whether only the written part of a buffer takes memory."""
        return type(self).allocate is Device.allocate

    def release_pooled_memory(self) -> None:
        """Gives the system what this device's allocator has kept of freed buffers."""

    def free_bytes(self) -> int:
        import psutil

        return int(psutil.virtual_memory().available)

    def discard(self, buffer: Buffer, row: int, start: int) -> None:
        """Gives back the pages of a cache row from position `start` on, where that is possible."""
        if not self.pages_are_lazy:
            return
        for head in buffer[row]:
            unused = head[start:]
            pages.discard(unused.ctypes.data, unused.nbytes)

    def part(self, buffer: Buffer, rows: range) -> Buffer:
        """A view of some rows of the first axis. Without `has_views`, these are always all the rows."""
        return buffer[rows.start : rows.stop]

    def shaped(self, buffer: Buffer, shape: tuple[int, ...]) -> Buffer:
        """The beginning of a flat buffer, seen in that shape. It needs `has_views`."""
        return buffer[: math.prod(shape)].reshape(shape)

    def bind(self, io: ort.IOBinding, name: str, buffer: Buffer, *, output: bool) -> None:
        method = io.bind_output if output else io.bind_input
        address = buffer.address if isinstance(buffer, pages.ReservedBuffer) else buffer.ctypes.data
        method(name, "cpu", 0, ONNX_TYPES[buffer.dtype.name], buffer.shape, address)

    def write(self, buffer: Buffer, array: NDArray[Any]) -> None:
        buffer[...] = array

    def copy_row(
        self, sources: Sequence[Buffer], source_row: int, targets: Sequence[Buffer], target_row: int, span: range
    ) -> None:
        """Copies at least these positions of one row, between `[rows, heads, capacity, head_dim]` buffers."""
        for source, target in zip(sources, targets, strict=True):
            target[target_row, :, span.start : span.stop] = source[source_row, :, span.start : span.stop]

    def download_row(self, buffer: Buffer, row: int, length: int) -> NDArray[Any]:
        """A copy of a cache row's first positions, as `[heads, length, head_dim]`."""
        return self.host_copy(buffer[row, :, :length])

    def upload_row(self, buffer: Buffer, row: int, array: NDArray[Any]) -> None:
        """Writes `[heads, length, head_dim]` to a cache row's first positions."""
        buffer[row, :, : array.shape[1]] = array

    def read_rows(self, buffer: Buffer) -> Rows:
        """A bound logits buffer as `[rows, vocab]`, perhaps as a view."""
        return buffer.reshape(-1, buffer.shape[-1])

    def new_rows(self, count: int, width: int) -> Rows:
        return self.host_array((count, width), _FLOAT32)

    def frozen(self, rows: Rows) -> Rows:
        """The same rows, read-only where the array library can say so."""
        rows.flags.writeable = False
        return rows

    def to_host(self, rows: Rows, *, copy: bool) -> NDArray[np.float32]:
        """Without `copy`, the result may be `rows` itself."""
        host: NDArray[np.float32] = self.host_copy(rows) if copy else rows
        return host


class Accelerator(Device):
    """What every device other than the CPU has in common."""

    is_cpu = False
    runs_native_kernels = False
    reads_inputs_in_place = False
    computes_in_16_bits = True
    gains_from_batching = True
    needs_self_check = True


class ProviderDevice(Accelerator):
    """Any other execution provider. It is given host buffers, which onnxruntime copies at each pass."""

    kind = "cpu"  # of the graphs that suit it
    holds_cache = False
    honours_token_counts = False
    keeps_float32 = False

    def __init__(self, provider: str, provider_options: Mapping[str, Any] | None = None) -> None:
        super().__init__(provider_options)
        self.provider = provider
        self.name = provider.removesuffix("ExecutionProvider").lower()


def is_on(value: object) -> bool:
    """Whether a provider option is switched on. It may be a bool, a number or a string."""
    return str(value).lower() in ("1", "true")
