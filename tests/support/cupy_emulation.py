"""Stands in for the part of CuPy that genloop uses. Memory is NumPy's, and kernels are compiled for the CPU.

Like CuPy's, its arrays never turn into NumPy's by themselves. They also count the bytes that go to the host.
"""

import contextlib
import ctypes
import functools
import math
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_ENTRY = """
extern "C" int launch(const unsigned *shape, void **values, const char *codes) {
    return emulation::launch(%s, shape, values, codes);
}
"""


@functools.cache
def _compiled(source, name):
    header = Path(__file__).with_name("cuda_emulation.h")
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-U_FORTIFY_SOURCE"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / f"{name}.so"
        command = ["g++", *flags, "-include", header, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=source + _ENTRY % name, text=True, check=True)
        return ctypes.CDLL(str(library))


class RawKernel:
    def __init__(self, code, name, options=()):
        self._source, self._name = code, name

    def compile(self):
        self._library = _compiled(self._source, self._name)

    def __call__(self, grid, block, args):
        assert all(grid), "CUDA refuses an empty grid"
        assert all(isinstance(arg, Array | np.generic) for arg in args)
        values = [np.array(np.uintp(arg.data.ptr) if isinstance(arg, Array) else arg) for arg in args]
        codes = "".join("P" if isinstance(arg, Array) else arg.dtype.char for arg in args)
        shape = (ctypes.c_uint * 4)(*(*grid, 1, 1)[:3], *block)
        pointers = (ctypes.c_void_p * len(args))(*(value.ctypes.data for value in values))
        result = self._library.launch(shape, pointers, codes.encode())
        assert not result, f"{self._name}: " + ("threads diverged at a barrier", f"wrong arguments {codes}")[result - 1]


class Array:
    def __init__(self, cupy, values):
        self._cupy, self._values = cupy, np.asarray(values)
        for name in ("shape", "dtype", "size", "ndim", "nbytes", "strides"):
            setattr(self, name, getattr(self._values, name))
        self.data = SimpleNamespace(ptr=self._values.ctypes.data)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        return Array(self._cupy, self._values[index])

    def __setitem__(self, index, value):
        if isinstance(value, np.ndarray | list):
            raise ValueError("A host array cannot be assigned.")
        self._values[index] = value._values if isinstance(value, Array) else value

    def reshape(self, *shape):
        return Array(self._cupy, self._values.reshape(*shape))

    def copy(self):
        return Array(self._cupy, self._values.copy())

    def max(self):
        return Array(self._cupy, self._values.max())

    def argmax(self):
        return Array(self._cupy, self._values.argmax())

    def set(self, array):
        assert (type(array), array.shape, array.dtype) == (np.ndarray, self.shape, self.dtype)
        self._values[...] = array

    def get(self, out=None):
        self._cupy.bytes_to_host += self.nbytes
        if out is None:
            return self._values.copy()
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self._values
        return out

    def item(self):
        return self.get().item()

    def __float__(self):
        return float(self.item())


class Stream(contextlib.nullcontext):
    ptr = 0

    def synchronize(self):
        pass


class Cupy:
    """Goes into `sys.modules`."""

    ndarray, RawKernel = Array, RawKernel

    def __init__(self):
        self.bytes_to_host, self.largest_allocation = 0, math.inf
        runtime = SimpleNamespace(
            getDeviceCount=lambda: 1,
            getDeviceProperties=lambda index: {"name": b"Emulated"},
            memcpy=lambda target, source, size, kind: ctypes.memmove(target, source, size),
            memcpyDefault=4,
            memGetInfo=lambda: (2**32, 2**32),
            driverGetVersion=lambda: 13000,
        )
        self.cuda = SimpleNamespace(
            runtime=runtime, Device=contextlib.nullcontext, Stream=Stream, alloc_pinned_memory=bytearray
        )

    def get_default_memory_pool(self):
        return SimpleNamespace(free_bytes=lambda: 0)

    def zeros(self, shape, dtype):
        if np.prod(shape, dtype=float) * np.dtype(dtype).itemsize > min(self.largest_allocation, 2**32):
            raise MemoryError
        return Array(self, np.zeros(shape, dtype))

    def empty(self, shape, dtype):
        array = self.zeros(shape, dtype)
        array._values.view(np.uint8).fill(0xFF)  # NaN or -1, so that reading it shows
        return array

    def array(self, values, dtype=None, order="K"):
        return Array(self, np.array(values._values if isinstance(values, Array) else values, dtype, order=order))

    def asarray(self, values):
        return values if isinstance(values, Array) else self.array(values, order="C")
