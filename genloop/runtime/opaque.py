"""Devices whose buffers are handles: no address, no view of a part. Copies between them run as a small graph."""

import contextlib
import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.errors import DeviceError
from genloop.runtime import forks
from genloop.runtime.device import Accelerator, Rows
from genloop.runtime.dtypes import ONNX_TYPES
from genloop.storage import roots, store


@dataclass(frozen=True, eq=False)
class Handle:
    value: ort.OrtValue
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class OpaqueDevice(Accelerator, ABC):
    has_views = False
    honours_token_counts = False
    exclusive = threading.RLock()  # WebGPU's sessions share one command encoder, and crash if two threads use it

    def __init__(self, provider_options: Mapping[str, Any] | None = None) -> None:
        super().__init__(provider_options)
        self._padders: dict[np.dtype[Any], ort.InferenceSession] = {}  # sessions of one Pad node, which do the copying
        self._pad_graph = roots.with_this_cache(_pad_graph)

    @abstractmethod
    def _new_value(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> ort.OrtValue: ...

    @abstractmethod
    def _download(self, buffer: Handle) -> NDArray[Any]: ...

    @abstractmethod
    def _open_helper(self, graph: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        """A session on the decoder's device that captures nothing."""

    def scope(self) -> contextlib.AbstractContextManager[object]:
        forks.use_driver(self.provider)
        return self.exclusive

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Handle:
        """A cache tensor is zeroed: the provider reuses memory, and its attention may multiply stale bits by zero."""
        forks.use_driver(self.provider)
        try:
            with self.exclusive:
                buffer = Handle(self._new_value(shape, dtype), shape, dtype)
            if len(shape) == 4 and dtype.kind == "f":
                self._pad(np.zeros((1, 1, 1, 1), dtype), buffer)
        except Exception as error:  # onnxruntime's errors have no common base
            raise self.out_of_memory(math.prod(shape) * dtype.itemsize) from error
        return buffer

    def part(self, buffer: Handle, rows: range) -> Handle:
        assert len(rows) == buffer.shape[0]
        return buffer

    def download(self, buffer: Handle) -> NDArray[Any]:
        with self.scope():
            return self._download(buffer)

    def bind_unsized(self, io: ort.IOBinding, name: str) -> None:
        io.bind_output(name, self.kind, int(self.options.get("device_id", 0)))

    def adopt(self, value: ort.OrtValue, dtype: np.dtype[Any]) -> Handle:
        return Handle(value, tuple(value.shape()), dtype)

    def upload(self, array: NDArray[Any]) -> Handle:
        with self.exclusive:
            buffer: Handle = super().upload(array)
        return buffer

    def bind(self, io: ort.IOBinding, name: str, buffer: Handle, *, output: bool) -> None:
        method = io.bind_ortvalue_output if output else io.bind_ortvalue_input
        method(name, buffer.value)

    def copy_row(
        self, sources: Sequence[Handle], source_row: int, targets: Sequence[Handle], target_row: int, span: range
    ) -> None:
        """Each buffer has one row, and a target is at least as large as its source."""
        try:
            for source, target in zip(sources, targets, strict=True):
                self._pad(source, target)
        except Exception as error:
            raise DeviceError(f"Copying the cache on {self.name} failed. onnxruntime says: {error}") from error

    def download_row(self, buffer: Handle, row: int, length: int) -> NDArray[Any]:
        with self.scope():
            return super().download_row(self._download(buffer), row, length)

    def upload_row(self, buffer: Handle, row: int, array: NDArray[Any]) -> None:
        self._pad(array[None], buffer)

    def read_rows(self, buffer: Handle) -> Rows:
        return self._download(buffer).reshape(-1, buffer.shape[-1])

    def _open_padder(self, dtype: np.dtype[Any]) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1  # the device does all its work
        session = self._open_helper(self._pad_graph(ONNX_TYPES[dtype.name]), options)
        forks.refuse_after_fork(session)
        return session

    def _pad(self, source: Handle | NDArray[Any], target: Handle) -> None:
        """Writes `source` into the beginning of `target`, and zeros into the rest."""
        with self.scope():
            if target.dtype not in self._padders:
                self._padders[target.dtype] = self._open_padder(target.dtype)
            session = self._padders[target.dtype]
            io = session.io_binding()
            pads = np.array([0, 0, 0, 0, *np.subtract(target.shape, source.shape)], np.int64)
            if isinstance(source, Handle):
                io.bind_ortvalue_input("source", source.value)
            else:
                io.bind_cpu_input("source", source)
            io.bind_cpu_input("pads", pads)
            io.bind_ortvalue_output("target", target.value)
            session.run_with_iobinding(io)
            del io  # frees the device's copy of a host source while the lock is held


def _new_lock() -> None:
    """A forked child needs a new lock: the old one may be held by a thread that the child does not have."""
    OpaqueDevice.exclusive = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def _pad_graph(onnx_type: int) -> Path:
    def build(folder: Path) -> list[Path]:
        import onnx_ir as ir

        dtype = ir.DataType(onnx_type)
        inputs = [ir.val("source", dtype, [None] * 4), ir.val("pads", ir.DataType.INT64, [8])]
        node = ir.node("Pad", inputs, outputs=[ir.val("target", dtype, [None] * 4)])
        graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports={"": 18}, name="pad")
        ir.save(ir.Model(graph, ir_version=10), folder / "pad.onnx")
        return []

    return store.cached("helpers", ["pad", onnx_type], build) / "pad.onnx"
