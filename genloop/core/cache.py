"""The keys and values of all of a model's sequences. It knows no tokens."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from genloop.runtime.device import Buffer, Device

BLOCK = 16  # capacities and copies are whole blocks of positions
_FIRST_CAPACITY = 256
_KEPT_IDLE_BYTES = 64 << 20


class Slot:
    """A sequence's claim on a row. The row is free again once the slot is released or collected."""

    __slots__ = ("__weakref__", "cached", "row")

    def __init__(self) -> None:
        self.row = -1  # none yet
        self.cached = 0  # the row is valid for exactly this many of the sequence's first tokens


class Cache:
    """One `[rows, heads, capacity, head_dim]` buffer for each cache tensor, serving as both past and present.

    Each method leaves every slot valid if it is interrupted or runs out of memory. The caller holds the lock.
    """

    def __init__(self, device: Device, dtypes: Sequence[np.dtype[Any]], heads: int, head_dim: int, limit: int) -> None:
        self._device = device
        self._dtypes = dtypes
        self._heads, self._head_dim, self._limit = heads, head_dim, limit
        self._slots: weakref.WeakSet[Slot] = weakref.WeakSet()
        self.buffers: list[Buffer] = []  # a new list after each growth, which outdates all bindings
        self.bytes_per_token = sum(dtype.itemsize for dtype in dtypes) * heads * head_dim

    @property
    def rows(self) -> int:
        return self.buffers[0].shape[0] if self.buffers else 0

    @property
    def capacity(self) -> int:
        return self.buffers[0].shape[2] if self.buffers else 0

    def reserve(self, slots: Sequence[Slot], length: int) -> None:
        """Gives each slot a row with room for `length` positions."""
        homeless = [slot for slot in slots if slot.row < 0]
        if homeless:
            self._shrink_if_idle()
            self._grow(len(self._slots) + len(homeless), length)
            for slot, row in zip(homeless, self._free_rows(), strict=False):
                self._slots.add(slot)
                slot.row = row
        elif length > self.capacity:
            self._grow(self.rows, length)

    def release(self, slot: Slot) -> None:
        slot.row, slot.cached = -1, 0
        self._slots.discard(slot)
        self._shrink_if_idle()

    def fill(self, slot: Slot, source_cache: "Cache", source: Slot) -> None:
        """Gives a new slot a copy of what `source` has cached, here or in another cache."""
        if length := source.cached:
            self.reserve([slot], source_cache.capacity)
            self._copy(source_cache.buffers, source.row, self.buffers, slot.row, length)
            slot.cached = length

    def gather(self, slots: Sequence[Slot]) -> range:
        """Moves these slots into neighbouring rows, which a batch can bind as one tensor."""
        first = min(slot.row for slot in slots)
        rows = range(first, first + len(slots))
        strays = [slot for slot in slots if slot.row not in rows]
        if not strays:
            return rows
        owners = {slot.row: slot for slot in self._slots}
        for stray, row in zip(strays, [row for row in rows if owners.get(row) not in slots], strict=True):
            if row in owners:
                spare = next((free for free in self._free_rows() if free not in rows), None)
                if spare is None:
                    spare = self.rows
                    self._grow(spare + 1, 0)
                self._move(owners[row], spare)
            self._move(stray, row)
        return rows

    def _move(self, slot: Slot, row: int) -> None:
        self._copy(self.buffers, slot.row, self.buffers, row, slot.cached)
        slot.row = row

    def _free_rows(self) -> list[int]:
        return sorted(set(range(self.rows)) - {slot.row for slot in self._slots})

    def _grow(self, rows: int, length: int) -> None:
        if rows <= self.rows and length <= self.capacity:
            return
        capacity = min(_doubled(self.capacity or _FIRST_CAPACITY, length), _whole_blocks(self._limit))
        shape = (_doubled(self.rows or 1, rows), self._heads, capacity, self._head_dim)
        buffers = [self._device.allocate(shape, dtype) for dtype in self._dtypes]
        for slot in list(self._slots):
            self._copy(self.buffers, slot.row, buffers, slot.row, slot.cached)
        self.buffers = buffers

    def _shrink_if_idle(self) -> None:
        if not self._slots and self.rows * self.capacity * self.bytes_per_token > _KEPT_IDLE_BYTES:
            self.buffers = []

    def _copy(
        self, sources: list[Buffer], source_row: int, targets: list[Buffer], target_row: int, length: int
    ) -> None:
        if length:
            self._device.copy_row(sources, source_row, targets, target_row, _whole_blocks(length))


def _doubled(size: int, needed: int) -> int:
    while size < needed:
        size *= 2
    return size


def _whole_blocks(length: int) -> int:
    return -(-length // BLOCK) * BLOCK
