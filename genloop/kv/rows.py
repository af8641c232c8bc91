"""The cache for onnxruntime's attention: buffers with a row for each sequence. Sharing a prefix there is a copy."""

import bisect
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Self

from numpy.typing import NDArray

from genloop.kv.cache import STRIP, Cache, Format, Slot, round_up, uploaded_length
from genloop.kv.prefixes import PrefixIndex, PrefixKeys
from genloop.runtime.device import Buffer, Device

_FIRST_CAPACITY = 256
_KEPT_IDLE_BYTES = 64 << 20  # on an accelerator, a larger cache is freed when its last sequence goes


class RowCache(Cache):
    """One `[rows, heads, capacity, width]` buffer for each cache tensor, which doubles as needed.

    With a `fixed_capacity`, the buffers are made at that size and always kept.
    """

    shares_positions = False

    def __init__(
        self,
        device: Device,
        formats: Sequence[Format],
        context_length: int,
        has_waiting_requests: Callable[[], bool],
        fixed_capacity: int = 0,
    ) -> None:
        super().__init__(formats, has_waiting_requests)
        self._device = device
        self._context_length = context_length
        self._fixed_capacity = fixed_capacity
        self._owners: dict[int, weakref.KeyedRef[int, Slot]] = {}  # by row; `_owner` tells whether one still holds it
        self._collected: deque[weakref.KeyedRef[int, Slot]] = deque()  # owners that have been garbage-collected
        self._free: list[int] = []  # sorted. It has every free row, and may still list rows that are taken
        self.freed_prefixes = PrefixIndex[int]()  # free rows that still hold a closed sequence's positions
        self._resident: dict[int, int] = {}  # free rows whose pages may take memory, oldest first: their positions
        self.edits = 0  # counts the times that a row got content other than by a pass

    @property
    def rows(self) -> int:
        return self.buffers[0].shape[0] if self.buffers else 0

    @property
    def capacity(self) -> int:
        return self.buffers[0].shape[2] if self.buffers else 0

    def bytes_in_use(self) -> int:
        self._discard_past_reserve()
        return sum(round_up(slot.cached) for slot in self.slots) * self.bytes_per_token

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
        if self._collected:
            self._discard_past_reserve()
        if without_row:
            self._shrink_if_idle()
            self._grow(len(self._owners) + len(without_row), length)
            for slot in without_row:
                self._assign(slot, self._free_row())
        elif length > self.capacity:
            self._grow(self.rows, length)

    def release(self, slot: Slot, prefix_keys: PrefixKeys | None = None) -> None:
        row = slot.row
        length = slot.cached
        slot.forget_all()
        if row >= 0:
            self._note_free(row)
            slot.row = -1
            self._owners.pop(row, None)
            self._resident[row] = length or self.capacity
            if prefix_keys is not None:
                self.freed_prefixes.put(row, prefix_keys)
        self._shrink_if_idle()
        self._discard_past_reserve()

    def adopt(self, slot: Slot, row: int, length: int) -> None:
        """Gives a new slot a free row, whose first `length` positions are right for it."""
        self.edits += 1
        self._assign(slot, row)
        slot.cached = length

    def fill(self, slot: Slot, source: Slot, length: int) -> None:
        if length > slot.cached:
            assert isinstance(source.cache, RowCache)
            # A device without views copies whole buffers, so the target must be as large as the source.
            self.reserve([slot], length if self._device.has_views else source.cache.capacity)
            self._fill(slot, source.cache.buffers, source.row, length)

    def longest_freed(self, keys: PrefixKeys) -> int:
        return self.freed_prefixes.longest(keys)[0]

    def fill_from_freed(self, slot: Slot, keys: PrefixKeys, source: Self) -> None:
        length, row = source.freed_prefixes.longest(keys)
        if row is None or length <= slot.cached:
            return
        if source is self and slot.row < 0:
            self.adopt(slot, row, length)
            return
        self.reserve([slot], length)
        if source.freed_prefixes.longest(keys) == (length, row):  # making room may have discarded that row
            self._fill(slot, source.buffers, row, length)

    def _fill(self, slot: Slot, sources: list[Buffer], source_row: int, length: int) -> None:
        self.edits += 1
        self._copy(sources, source_row, self.buffers, slot.row, length, slot.cached)
        slot.cached = length

    def download(self, slot: Slot, length: int) -> list[NDArray[Any]]:
        length = min(length, slot.cached) // STRIP * STRIP
        return [self._device.download_row(buffer, slot.row, length) for buffer in self.buffers] if length else []

    def upload(self, slot: Slot, parts: Sequence[Any], max_length: int) -> bool:
        length = uploaded_length(parts, self._formats, max_length)
        if length:
            self.reserve([slot], max_length)
            self.edits += 1
            for buffer, part in zip(self.buffers, parts, strict=True):
                self._device.upload_row(buffer, slot.row, part.view(buffer.dtype))
            slot.cached = length
        return bool(length)

    @property
    def slots(self) -> list[Slot]:
        owners = map(self._owner, list(self._owners))
        return [slot for slot in owners if slot is not None]

    def trim(self) -> None:
        self._forget_freed_rows()
        used = {slot.row: round_up(slot.cached) for slot in self.slots}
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
        self._resident[old_row] = slot.cached
        self._assign(slot, row)
        del self._owners[old_row]

    def _assign(self, slot: Slot, row: int) -> None:
        self.freed_prefixes.discard(row)
        self._resident.pop(row, None)
        slot.bound_step = None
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
                self._resident[row] = self.capacity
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
        capacity = min(capacity, round_up(self._context_length))
        rows = _doubled(self.rows or 1, rows)
        buffers = [
            self._device.allocate((rows, heads, capacity, width), dtype) for heads, width, dtype in self._formats
        ]
        for slot in self.slots:
            slot.bound_step = None
            self._copy(self.buffers, slot.row, buffers, slot.row, slot.cached)
        self._forget_freed_rows()
        self._free = list(range(rows))
        self.buffers = buffers

    def _shrink_if_idle(self) -> None:
        limit = self._reserve_tokens * self.bytes_per_token if self._device.pages_are_lazy else _KEPT_IDLE_BYTES
        is_large = self.rows * self.capacity * self.bytes_per_token > limit
        if self.is_idle() and is_large and not self._fixed_capacity and not self._has_waiting_requests():
            self._forget_freed_rows()
            self.buffers = []

    def _discard_past_reserve(self) -> None:
        """Gives the pages of the oldest free rows to the system. On an accelerator a row cannot be given back."""
        if not self._device.pages_are_lazy:
            return
        self._free_collected_rows()
        excess = sum(self._resident.values()) - self._reserve_tokens
        while excess > 0 and (len(self._resident) > 1 or not self._has_waiting_requests()):
            row = next(iter(self._resident))
            self.freed_prefixes.discard(row)
            excess -= self._resident.pop(row)
            if self._owner(row) is None:  # an interrupt may have left a row listed that is taken
                for buffer in self.buffers:
                    self._device.discard(buffer, row, 0)

    def _forget_freed_rows(self) -> None:
        self.freed_prefixes.clear()
        self._resident.clear()

    def _copy(
        self, sources: list[Buffer], source_row: int, targets: list[Buffer], target_row: int, end: int, start: int = 0
    ) -> None:
        if end:
            positions = range(start // STRIP * STRIP, round_up(end))
            self._device.copy_row(sources, source_row, targets, target_row, positions)


def _doubled(size: int, needed: int) -> int:
    while size < needed:
        size *= 2
    return size
