"""An ONNX external data file that is written as tensors arrive, so that none has to stay in memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

INLINE_BYTES = 1024  # smaller tensors stay in the graph, where shape inference can read them
_ALIGNMENT = 4096


class WeightFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._path = Path(file.name)

    def add(self, name: str, array: NDArray[Any]) -> ir.TensorProtocol:
        tensor = ir.Tensor(np.asarray(array, order="C"), name=name)
        return self.copy(tensor)

    def copy(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """The same tensor, stored in this file or, if it is small, in memory."""
        if tensor.nbytes < INLINE_BYTES:
            return ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)
        data = np.frombuffer(tensor.tobytes(), np.uint8) if tensor.dtype.bitwidth < 8 else tensor.numpy()
        return self.add_slabs(tensor.name or "", tensor.dtype, tuple(tensor.shape.numpy()), [data])

    def add_slabs(
        self, name: str, dtype: ir.DataType, shape: tuple[int, ...], slabs: Iterable[NDArray[Any]]
    ) -> ir.TensorProtocol:
        """A tensor whose content arrives in consecutive parts."""
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        for slab in slabs:
            self._file.write(np.ascontiguousarray(slab).view(np.uint8).data)
        size = self._file.tell() - offset
        return ir.ExternalTensor(
            self._path.name, offset, size, dtype, shape=ir.Shape(shape), name=name, base_dir=self._path.parent
        )
