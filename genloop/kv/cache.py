"""The KV cache: one growing buffer with a row for each sequence. It knows no tokens."""

import bisect
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.kv.prefixes import PrefixIndex, PrefixKeys
from genloop.runtime.device import Buffer, Device

BLOCK = 16  # capacities and copies are whole blocks of positions
_FIRST_CAPACITY = 256
_KEPT_IDLE_BYTES = 64 << 20  # a larger cache is freed when its last sequence goes


class Slot:
    """A sequence's place in the cache. Its row is free again once the slot is released or garbage-collected."""

    __slots__ = ("__weakref__", "cache", "cached", "long_rope", "row", "snapshots")

    def __init__(self) -> None:
        self.cache: Cache | None = None  # the cache that `row` is in
        self.row = -1  # -1 while it has no row
        self.cached = 0  # the row is valid for exactly this many of the sequence's first tokens
        self.long_rope = False  # whether the row's keys were rotated with a long rope's long tables
        self.snapshots: dict[int, list[Buffer]] = {}  # recurrent state, by the number of tokens that it has seen

    def forget_stale_snapshots(self) -> None:
        """A snapshot beyond `cached` is of tokens that are gone. It must be dropped before `cached` rises again."""
        if self.snapshots:
            self.snapshots = {length: state for length, state in self.snapshots.items() if length <= self.cached}


class Cache:
    """One `[rows, heads, capacity, head_dim]` buffer for each cache tensor, serving as both past and present.

    Each method leaves every slot valid if it is interrupted or runs out of memory. The caller holds the lock.
    `has_waiting_requests` tells whether more sequences are about to come, in which case an idle cache is kept.
    With a `fixed_capacity`, the buffers are made at that size and always kept.
    """

    def __init__(
        self,
        device: Device,
        dtypes: Sequence[np.dtype[Any]],
        heads: int,
        head_dim: int,
        context_length: int,
        has_waiting_requests: Callable[[], bool],
        fixed_capacity: int = 0,
    ) -> None:
        self._device = device
        self._dtypes = dtypes
        self._heads = heads
        self._head_dim = head_dim
        self._context_length = context_length
        self._has_waiting_requests = has_waiting_requests
        self._fixed_capacity = fixed_capacity
        self._owners: dict[int, weakref.KeyedRef[int, Slot]] = {}  # by row; `_owner` tells whether one still holds it
        self._collected: deque[weakref.KeyedRef[int, Slot]] = deque()  # owners that have been garbage-collected
        self._free: list[int] = []  # sorted. It has every free row, and may still list rows that are taken
        self.buffers: list[Buffer] = []  # a new list after each growth, which outdates all bindings
        self.freed_prefixes = PrefixIndex[int]()  # free rows that still hold a closed sequence's positions
        self.edits = 0  # counts the times that a row got content other than by a pass
        self.bytes_per_token = sum(dtype.itemsize for dtype in dtypes) * heads * head_dim

    @property
    def rows(self) -> int:
        return self.buffers[0].shape[0] if self.buffers else 0

    @property
    def capacity(self) -> int:
        return self.buffers[0].shape[2] if self.buffers else 0

    def is_idle(self) -> bool:
        """Whether no slot has a row here."""
        self._free_collected_rows()
        return not self._owners

    def clear(self) -> None:
        """Zeroes an idle cache. A device whose attention covers the whole capacity would spread a NaN that is left."""
        self.freed_prefixes.clear()
        for buffer in self.buffers:
            self._device.clear(buffer)

    def reserve(self, slots: Sequence[Slot], length: int) -> None:
        """Gives each slot a row with room for `length` positions."""
        without_row = [slot for slot in slots if slot.row < 0]
        if without_row:
            self._shrink_if_idle()
            self._grow(len(self._owners) + len(without_row), length)
            for slot in without_row:
                self._assign(slot, self._free_row())
        elif length > self.capacity:
            self._grow(self.rows, length)

    def release(self, slot: Slot, prefix_keys: PrefixKeys | None = None) -> None:
        """Frees the slot's row. With `prefix_keys`, which say what the row holds, a later sequence can adopt it."""
        row = slot.row
        slot.cached = 0
        slot.snapshots = {}
        if row >= 0:
            self._note_free(row)
            slot.row = -1
            self._owners.pop(row, None)
            if prefix_keys is not None:
                self.freed_prefixes.put(row, prefix_keys)
        self._shrink_if_idle()

    def adopt(self, slot: Slot, row: int, length: int) -> None:
        """Gives a new slot a free row, whose first `length` positions are right for it."""
        self.edits += 1
        self._assign(slot, row)
        slot.cached = length

    def fill(self, slot: Slot, source_cache: "Cache", source: Slot, length: int) -> None:
        """Copies what `slot` lacks of the first `length` positions of `source`, which is here or in another cache."""
        if length > slot.cached:
            # A device without views copies whole buffers, so the target must be as large as the source.
            self.reserve([slot], length if self._device.has_views else source_cache.capacity)
            self.edits += 1
            self._copy(source_cache.buffers, source.row, self.buffers, slot.row, length, slot.cached)
            slot.cached = length

    def download(self, slot: Slot, length: int) -> list[NDArray[Any]]:
        """The slot's whole blocks as `[heads, positions, head_dim]` arrays. A partial one may hold another's data."""
        length = min(length, slot.cached) // BLOCK * BLOCK
        return [self._device.download_row(buffer, slot.row, length) for buffer in self.buffers] if length else []

    def upload(self, slot: Slot, parts: Sequence[Any], max_length: int) -> bool:
        """Takes the bytes of `download`'s arrays. False if they have another shape, or too many positions."""
        length = parts[0].shape[1] if np.ndim(parts[0]) == 3 else 0
        shapes = [(self._heads, length, self._head_dim * dtype.itemsize) for dtype in self._dtypes]
        if not 0 < length <= max_length or length % BLOCK or list(map(np.shape, parts)) != shapes:
            return False
        if any(part.dtype != np.uint8 for part in parts):
            return False
        self.reserve([slot], max_length)
        self.edits += 1
        for buffer, part in zip(self.buffers, parts, strict=True):
            self._device.upload_row(buffer, slot.row, part.view(buffer.dtype))
        slot.cached = length
        return True

    @property
    def slots(self) -> list[Slot]:
        owners = map(self._owner, list(self._owners))
        return [slot for slot in owners if slot is not None]

    def trim(self) -> None:
        """Gives the memory back that no slot's cached positions use, where the device can."""
        self.freed_prefixes.clear()
        used = {slot.row: _whole_blocks(slot.cached) for slot in self.slots}
        for buffer, row in itertools.product(self.buffers, range(self.rows)):
            self._device.discard(buffer, row, used.get(row, 0))

    def gather(self, slots: Sequence[Slot]) -> range:
        """Moves these slots into neighbouring rows, which a batch can bind as one tensor."""
        first = min(slot.row for slot in slots)
        rows = range(first, first + len(slots))
        strays = [slot for slot in slots if slot.row not in rows]
        if not strays:
            return rows
        taken = {slot.row for slot in slots}
        for stray, row in zip(strays, [row for row in rows if row not in taken], strict=True):
            owner = self._owner(row)
            if owner is not None:
                self._move(owner, self._free_row(outside=rows))
            self._move(stray, row)
        return rows

    def _move(self, slot: Slot, row: int) -> None:
        old_row = slot.row
        self.freed_prefixes.discard(row)
        self._copy(self.buffers, old_row, self.buffers, row, slot.cached)
        self._note_free(old_row)
        self._assign(slot, row)
        del self._owners[old_row]

    def _assign(self, slot: Slot, row: int) -> None:
        self.freed_prefixes.discard(row)
        self._owners[row] = weakref.KeyedRef(slot, self._collected.append, row)
        slot.cache = self
        slot.row = row

    def _owner(self, row: int) -> Slot | None:
        reference = self._owners.get(row)
        slot = None if reference is None else reference()
        return slot if slot is not None and slot.cache is self and slot.row == row else None

    def _note_free(self, row: int) -> None:
        index = bisect.bisect_left(self._free, row)
        if self._free[index : index + 1] != [row]:
            self._free.insert(index, row)

    def _free_collected_rows(self) -> None:
        while self._collected:
            row = self._collected[0].key
            if row in self._owners and self._owner(row) is None:
                self._note_free(row)
                del self._owners[row]
            self._collected.popleft()

    def _free_row(self, outside: range = range(0)) -> int:
        """The lowest, since its pages are the likeliest to be resident. The cache grows if there is none."""
        self._free_collected_rows()
        index = 0
        while index < len(self._free):
            row = self._free[index]
            if row >= self.rows or self._owner(row) is not None:
                del self._free[index]
            elif row in outside:
                index += 1
            else:
                return row
        self._grow(self.rows + 1, 0)
        return self._free_row(outside)

    def _grow(self, rows: int, length: int) -> None:
        if rows <= self.rows and length <= self.capacity:
            return
        capacity = _doubled(self.capacity or self._fixed_capacity or _FIRST_CAPACITY, length)
        capacity = min(capacity, _whole_blocks(self._context_length))
        shape = (_doubled(self.rows or 1, rows), self._heads, capacity, self._head_dim)
        buffers = [self._device.allocate(shape, dtype) for dtype in self._dtypes]
        for slot in self.slots:
            self._copy(self.buffers, slot.row, buffers, slot.row, slot.cached)
        self.freed_prefixes.clear()
        self._free = list(range(shape[0]))
        self.buffers = buffers

    def _shrink_if_idle(self) -> None:
        is_large = self.rows * self.capacity * self.bytes_per_token > _KEPT_IDLE_BYTES
        if self.is_idle() and is_large and not self._fixed_capacity and not self._has_waiting_requests():
            self.freed_prefixes.clear()
            self.buffers = []

    def _copy(
        self, sources: list[Buffer], source_row: int, targets: list[Buffer], target_row: int, end: int, start: int = 0
    ) -> None:
        if end:
            positions = range(start // BLOCK * BLOCK, _whole_blocks(end))
            self._device.copy_row(sources, source_row, targets, target_row, positions)


def _doubled(size: int, needed: int) -> int:
    while size < needed:
        size *= 2
    return size


def _whole_blocks(length: int) -> int:
    return -(-length // BLOCK) * BLOCK
