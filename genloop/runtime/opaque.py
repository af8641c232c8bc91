"""Devices whose buffers are handles: no address, no view of a part. Copies between them run as graphs of one node."""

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

from genloop.errors import DeviceError, GenloopError
from genloop.runtime import forks
from genloop.runtime.device import Accelerator, Device, Rows
from genloop.runtime.dtypes import ONNX_TYPES
from genloop.storage import roots, store


@dataclass(frozen=True, eq=False)
class Handle:
    value: ort.OrtValue
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


Tensor = Handle | NDArray[Any]  # on the device or on the host


class OpaqueDevice(Accelerator, ABC):
    has_views = False
    honours_token_counts = False
    exclusive = threading.RLock()  # WebGPU's sessions share one command encoder, and crash if two threads use it

    def __init__(self, provider_options: Mapping[str, Any] | None = None) -> None:
        super().__init__(provider_options)
        self._helpers: dict[tuple[str, np.dtype[Any]], ort.InferenceSession] = {}  # by their one node's operator
        self._helper_graph = roots.with_this_cache(_helper_graph)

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
                self.clear(buffer)
        except Exception as error:  # onnxruntime's errors have no common base
            raise self.known_fault(error) or self.out_of_memory(math.prod(shape) * dtype.itemsize) from error
        return buffer

    def clear(self, buffer: Handle) -> None:
        self._pad(np.zeros((1, 1, 1, 1), buffer.dtype), buffer)

    def part(self, buffer: Handle, rows: range) -> Handle:
        assert len(rows) == buffer.shape[0]
        return buffer

    def download(self, buffer: Handle) -> NDArray[Any]:
        with self.scope():
            return self._download(buffer)

    def bind_unsized(self, io: ort.IOBinding, name: str) -> None:
        io.bind_output(name, self.kind)  # a session calls its own adapter 0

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
        for source, target in zip(sources, targets, strict=True):
            self._pad(source, target)

    def download_row(self, buffer: Handle, row: int, length: int) -> NDArray[Any]:
        with self.scope():
            return super().download_row(self._download(buffer), row, length)

    def upload_row(self, buffer: Handle, row: int, array: NDArray[Any]) -> None:
        self._pad(array[None], buffer)

    def read_rows(self, buffer: Handle) -> Rows:
        return self._download(buffer).reshape(-1, buffer.shape[-1])

    def _pad(self, source: Tensor, target: Handle) -> None:
        """Writes `source` into the beginning of `target`, and zeros into the rest."""
        self._run_helper("Pad", source, target, [0, 0, 0, 0, *np.subtract(target.shape, source.shape)])

    def _helper(self, operator: str, dtype: np.dtype[Any]) -> ort.InferenceSession:
        if (operator, dtype) not in self._helpers:
            options = ort.SessionOptions()
            options.intra_op_num_threads = 1  # the device does all its work
            session = self._open_helper(self._helper_graph(operator, ONNX_TYPES[dtype.name]), options)
            forks.refuse_after_fork(session)
            self._helpers[operator, dtype] = session
        return self._helpers[operator, dtype]

    def _run_helper(
        self, operator: str, source: Tensor, target: Tensor | None, sizes: Sequence[int] | None = None
    ) -> ort.OrtValue:
        """Runs `target = operator(source, sizes)`. Without a `target`, the device allocates one and it is returned."""
        with self.scope():
            try:
                session = self._helper(operator, source.dtype)
                io = session.io_binding()
                if isinstance(source, Handle):
                    self.bind(io, "source", source, output=False)
                else:
                    io.bind_cpu_input("source", source)
                if sizes is not None:
                    io.bind_cpu_input("sizes", np.array(sizes, np.int64))
                if target is None:
                    self.bind_unsized(io, "target")
                else:
                    memory = self if isinstance(target, Handle) else Device()
                    memory.bind(io, "target", target, output=True)
                session.run_with_iobinding(io)
                result = io.get_outputs()[0] if target is None else None
                del io  # frees the device's copy of a host source while the lock is held
            except GenloopError:
                raise
            except Exception as error:
                failure = DeviceError(f"Copying a buffer on {self.name} failed. onnxruntime says: {error}")
                raise self.known_fault(error) or failure from error
        return result


def _new_lock() -> None:
    """A forked child needs a new lock: the old one may be held by a thread that the child does not have."""
    OpaqueDevice.exclusive = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def _helper_graph(operator: str, onnx_type: int) -> Path:
    """Of one Pad, Expand or Identity. The first two take their sizes as a second input."""

    def build(folder: Path) -> list[Path]:
        import onnx_ir as ir

        dtype = ir.DataType(onnx_type)
        shape = [None] * 4 if operator == "Pad" else None
        inputs = [ir.val("source", dtype, shape)]
        if operator != "Identity":
            inputs.append(ir.val("sizes", ir.DataType.INT64, [None]))
        node = ir.node(operator, inputs, outputs=[ir.val("target", dtype, shape)])
        graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports={"": 18}, name=operator)
        ir.save(ir.Model(graph, ir_version=10), folder / "helper.onnx")
        return []

    return store.cached("helpers", [operator, onnx_type], build) / "helper.onnx"
