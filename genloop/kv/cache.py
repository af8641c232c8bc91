"""The keys and values of all of a model's sequences. It knows no tokens."""

import bisect
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.executor.conditioning import NOTHING, Given
from genloop.kv.prefixes import Marks, PrefixIndex
from genloop.runtime.device import Buffer, Device

BLOCK = 16  # capacities and copies are whole blocks of positions
_FIRST_CAPACITY = 256
_KEPT_IDLE_BYTES = 64 << 20


class Slot:
    """A sequence's claim on a row. The row is free again once the slot is released or collected."""

    __slots__ = ("__weakref__", "cache", "cached", "family", "given", "label", "long", "passes", "row", "snapshots")

    def __init__(self) -> None:
        self.cache: Cache | None = None  # the one that `row` is in
        self.row = -1  # none yet
        self.cached = 0  # the row is valid for exactly this many of the sequence's first tokens
        self.label: Any = None  # what the row holds, for its owners to compare; the cache never looks at it
        self.family = 0  # unless 0, it shares cached prefixes only with slots that have the same number
        self.passes = 0  # how many it has been in
        self.given: Given = NOTHING
        self.long = False  # the row was computed with the tables for past a long rope's threshold
        self.snapshots: dict[int, list[Buffer]] = {}  # a hybrid's state after so many tokens; stale beyond `cached`

    def forget_stale_snapshots(self) -> None:
        """Before `cached` rises over them."""
        if self.snapshots:
            self.snapshots = {length: state for length, state in self.snapshots.items() if length <= self.cached}


class Cache:
    """One `[rows, heads, capacity, head_dim]` buffer for each cache tensor, serving as both past and present.

    Each method leaves every slot valid if it is interrupted or runs out of memory. The caller holds the lock.
    """

    def __init__(self, device: Device, dtypes: Sequence[np.dtype[Any]], heads: int, head_dim: int, limit: int) -> None:
        self._device = device
        self._dtypes = dtypes
        self._heads, self._head_dim, self._limit = heads, head_dim, limit
        self._owners: dict[int, weakref.KeyedRef[int, Slot]] = {}  # by row; `_owner` tells whether one still holds
        self._collected: deque[weakref.KeyedRef[int, Slot]] = deque()
        self._free: list[int] = []  # sorted; all the free rows, and perhaps others
        self.buffers: list[Buffer] = []  # a new list after each growth, which outdates all bindings
        self.leftovers = PrefixIndex[int]()  # free rows that still hold something
        self.is_awaited: Callable[[], bool] = bool  # whether more sequences are about to come; by default, no
        self.edits = 0  # counts the times that a row got content other than by a pass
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
            self._grow(len(self._owners) + len(homeless), length)
            for slot in homeless:
                self._assign(slot, self._free_row())
        elif length > self.capacity:
            self._grow(self.rows, length)

    def release(self, slot: Slot, marks: Marks | None = None) -> None:
        """With `marks`, which say what the row holds, it becomes one of the leftovers."""
        row = slot.row
        slot.cached = 0
        slot.snapshots = {}
        if row >= 0:
            self._note_free(row)
            slot.row = -1
            self._owners.pop(row, None)
            if marks is not None:
                self.leftovers.put(row, marks)
        self._shrink_if_idle()

    def adopt(self, slot: Slot, row: int, length: int) -> None:
        """Gives a new slot a row of the leftovers, whose first `length` positions are right for it."""
        self.edits += 1
        self._assign(slot, row)
        slot.cached = length

    def fill(self, slot: Slot, source_cache: "Cache", source: Slot, length: int) -> None:
        """Copies what `slot` lacks of the first `length` positions of `source`, which is here or in another cache."""
        if length > slot.cached:
            # An opaque device copies whole buffers.
            self.reserve([slot], length if self._device.has_views else source_cache.capacity)
            self.edits += 1
            self._copy(source_cache.buffers, source.row, self.buffers, slot.row, length, slot.cached)
            slot.cached = length

    def download(self, slot: Slot, length: int) -> list[NDArray[Any]]:
        """The slot's whole blocks as `[heads, positions, head_dim]` arrays. A partial one may hold another's data."""
        length = min(length, slot.cached) // BLOCK * BLOCK
        return [self._device.download_row(buffer, slot.row, length) for buffer in self.buffers] if length else []

    def upload(self, slot: Slot, parts: Sequence[Any], most: int) -> bool:
        """Takes the bytes of `download`'s arrays. False if they have another shape, or over `most` positions."""
        length = parts[0].shape[1] if np.ndim(parts[0]) == 3 else 0
        shapes = [(self._heads, length, self._head_dim * dtype.itemsize) for dtype in self._dtypes]
        if not 0 < length <= most or length % BLOCK or list(map(np.shape, parts)) != shapes:
            return False
        if any(part.dtype != np.uint8 for part in parts):
            return False
        self.reserve([slot], most)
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
        self.leftovers.clear()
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
        self.leftovers.discard(row)
        self._copy(self.buffers, old_row, self.buffers, row, slot.cached)
        self._note_free(old_row)
        self._assign(slot, row)
        del self._owners[old_row]

    def _assign(self, slot: Slot, row: int) -> None:
        self.leftovers.discard(row)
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
        capacity = min(_doubled(self.capacity or _FIRST_CAPACITY, length), _whole_blocks(self._limit))
        shape = (_doubled(self.rows or 1, rows), self._heads, capacity, self._head_dim)
        buffers = [self._device.allocate(shape, dtype) for dtype in self._dtypes]
        for slot in self.slots:
            self._copy(self.buffers, slot.row, buffers, slot.row, slot.cached)
        self.leftovers.clear()
        self._free = list(range(shape[0]))
        self.buffers = buffers

    def _shrink_if_idle(self) -> None:
        self._free_collected_rows()
        if (
            not self._owners
            and self.rows * self.capacity * self.bytes_per_token > _KEPT_IDLE_BYTES
            and not self.is_awaited()
        ):
            self.leftovers.clear()
            self.buffers = []

    def _copy(
        self, sources: list[Buffer], source_row: int, targets: list[Buffer], target_row: int, end: int, start: int = 0
    ) -> None:
        if end:
            self._device.copy_row(
                sources, source_row, targets, target_row, range(start // BLOCK * BLOCK, _whole_blocks(end))
            )


def _doubled(size: int, needed: int) -> int:
    while size < needed:
        size *= 2
    return size


def _whole_blocks(length: int) -> int:
    return -(-length // BLOCK) * BLOCK
