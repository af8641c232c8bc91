"""Address space that is reserved at once, and given memory piece by piece. A buffer in it grows without moving."""

import ctypes
import math
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ADDRESS = ctypes.c_void_p
_SIZE = ctypes.c_size_t

# Each of `_reserve`, `_commit` and `_decommit` gives a false value if it has failed.
if sys.platform == "win32":
    _COMMIT, _RESERVE, _DECOMMIT, _RELEASE = 0x1000, 0x2000, 0x4000, 0x8000
    _RESET = 0x80000
    _READ_WRITE = 4
    _kernel = ctypes.WinDLL("kernel32")
    _kernel.VirtualAlloc.restype = _ADDRESS

    def _reserve(size: int) -> int | None:
        address: int | None = _kernel.VirtualAlloc(None, _SIZE(size), _RESERVE, _READ_WRITE)
        return address

    def _commit(address: int, size: int) -> bool:
        return bool(_kernel.VirtualAlloc(_ADDRESS(address), _SIZE(size), _COMMIT, _READ_WRITE))

    def _decommit(address: int, size: int) -> bool:
        return bool(_kernel.VirtualFree(_ADDRESS(address), _SIZE(size), _DECOMMIT))

    def _release(address: int, size: int) -> None:
        _kernel.VirtualFree(_ADDRESS(address), _SIZE(0), _RELEASE)

    def _discard(address: int, size: int) -> None:
        _kernel.VirtualAlloc(_ADDRESS(address), _SIZE(size), _RESET, _READ_WRITE)
        _kernel.VirtualUnlock(_ADDRESS(address), _SIZE(size))  # takes pages that are not locked out of the working set

    def largest_reservation() -> int:
        """All of the machine's memory."""
        import psutil

        return int(psutil.virtual_memory().total)

else:
    import resource

    _FIXED = 0x10  # MAP_FIXED, on Linux, macOS and the BSDs
    _NO_ACCESS = 0
    _libc = ctypes.CDLL(None)
    _libc.mmap.restype = _ADDRESS

    def _map(address: int | None, size: int, flags: int) -> int | None:
        flags |= mmap.MAP_PRIVATE | mmap.MAP_ANON
        mapped: int = _libc.mmap(_ADDRESS(address), _SIZE(size), _NO_ACCESS, flags, -1, ctypes.c_int64(0))
        return None if mapped == _ADDRESS(-1).value else mapped

    def _reserve(size: int) -> int | None:
        return _map(None, size, 0)

    def _commit(address: int, size: int) -> bool:
        return not _libc.mprotect(_ADDRESS(address), _SIZE(size), mmap.PROT_READ | mmap.PROT_WRITE)

    def _decommit(address: int, size: int) -> bool:
        return _map(address, size, _FIXED) is not None

    def _release(address: int, size: int) -> None:
        _libc.munmap(_ADDRESS(address), _SIZE(size))

    def _discard(address: int, size: int) -> None:
        _libc.madvise(_ADDRESS(address), _SIZE(size), mmap.MADV_DONTNEED)

    def largest_reservation() -> int:
        """All of the machine's memory, or half of the addresses that a limit on the process leaves."""
        memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if limit == resource.RLIM_INFINITY:
            return memory
        import psutil

        return min(memory, int(limit - psutil.Process().memory_info().vms) // 2)


def discard(address: int, size: int) -> None:
    """Gives the system the whole pages in this part of a mapping. They stay usable, and their content is lost."""
    first, length = _pages_within(address, size)
    if length > 0:
        _discard(first, length)


def _pages_within(address: int, size: int) -> tuple[int, int]:
    first = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    return first, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE - first


class ReservedBuffer:
    """Bytes in a shape, of which only the committed items of the first axis may be touched.

    It is no array, because a debugger that showed one would read the other items, and crash.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, shape: tuple[int, ...]) -> None:
        """Raises a MemoryError if there are not that many addresses."""
        self.shape = shape
        self.item_bytes = math.prod(shape[1:])
        size = shape[0] * self.item_bytes
        address = _reserve(size)
        if not address:
            raise MemoryError
        self.address = address
        weakref.finalize(self, _release, address, size).atexit = False

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": self.shape, "typestr": "|u1", "data": (self.address, False)}

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        """A view of a committed item."""
        item: NDArray[np.uint8] = np.asarray(self)[index]
        return item

    def commit(self, index: int) -> None:
        """Raises a MemoryError if the system refuses."""
        start = self.address + index * self.item_bytes
        first = start // mmap.PAGESIZE * mmap.PAGESIZE
        if not _commit(first, start + self.item_bytes - first):
            raise MemoryError

    def decommit(self, index: int) -> None:
        """A page that the item shares with a neighbour stays."""
        first, length = _pages_within(self.address + index * self.item_bytes, self.item_bytes)
        if length > 0:
            _decommit(first, length)
