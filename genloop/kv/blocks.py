"""The native attention's cache. Each sequence has a table of blocks, which others share until one of them writes."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from numpy.typing import NDArray

from genloop.kv.block_pool import BlockPool
from genloop.kv.cache import STRIP, Cache, Format, Slot, round_up, uploaded_length
from genloop.kv.prefixes import PrefixIndex, PrefixKeys
from genloop.runtime import pages
from genloop.runtime.device import Device

BLOCK = 64  # positions. docs/architecture.md says why
_MAX_FREED_TABLES = 256
_PREFIX_SHARE = 0.8  # of the reserve. The rest is spare, so that a new block seldom needs fresh pages


@dataclass(eq=False, slots=True)
class _Table:
    blocks: list[int] = field(default_factory=list)
    length: int = 0  # the positions that a copy on write has to keep


class BlockCache(Cache):
    """A buffer of bytes for each format, `[blocks, heads, BLOCK, width]`, which never moves. One table serves all.

    The tables are the truth. Each method runs between `_begin` and `_finish`, and if one does not get that far, the
    next has the pool count its blocks again. A slot's `bound_step` has a copy of its table, so it is dropped before
    any entry is replaced, removed or shared.
    """

    shares_positions = True

    def __init__(self, formats: Sequence[Format], has_waiting_requests: Callable[[], bool]) -> None:
        super().__init__(formats, has_waiting_requests)
        self._block_bytes = BLOCK * self.bytes_per_token
        self._reserve_blocks = self._reserve_tokens // BLOCK
        self._opened_pool: BlockPool | None = None
        self._tables: dict[weakref.ref[Slot], _Table] = {}
        self._collected: deque[weakref.ref[Slot]] = deque()  # slots that have been garbage-collected
        self._freed: dict[_Table, PrefixKeys] = {}  # what closed sequences have left, least recently used first
        self._index = PrefixIndex[_Table]()  # of those. It may be behind after an interrupt
        self._is_changing = False

    @property
    def slots(self) -> list[Slot]:
        return [slot for reference in self._tables if (slot := reference()) is not None]

    def bytes_in_use(self) -> int:
        used = {block for slot in self.slots for block in self._table(slot).blocks[: _blocks_for(slot.cached)]}
        return len(used) * self._block_bytes

    def reserve(self, slots: Sequence[Slot], length: int) -> None:
        """Blocks are taken pass by pass, so this only drops the stale ones."""
        self._begin()
        for slot in slots:
            self._cut(slot)
        self._finish()

    def writable_blocks(self, slot: Slot, start: int, end: int) -> list[int]:
        """The slot's blocks up to `end`. It alone holds those from `start` on, so a pass may write there."""
        self._begin()
        table = self._table(slot)
        for index in range(start // BLOCK, _blocks_for(end)):
            if index == len(table.blocks):
                table.blocks.append(self._new_block(end - index * BLOCK))
            elif self._pool.is_shared(table.blocks[index]):
                self._unshare(slot, index)
        table.length = max(table.length, end)
        self._finish()
        return table.blocks[: _blocks_for(end)]

    def fill(self, slot: Slot, source: Slot, length: int) -> None:
        if length > slot.cached:
            self._begin()
            source.bound_step = None
            self._share(slot, self._table(source), length)
            self._finish()

    def release(self, slot: Slot, prefix_keys: PrefixKeys | None = None) -> None:
        slot.forget_all()
        if weakref.ref(slot) in self._tables:
            self._begin()
            table = self._tables.pop(weakref.ref(slot))
            if prefix_keys is not None and len(prefix_keys):
                self._keep(table.blocks[: _blocks_for(len(prefix_keys))], prefix_keys)
            self._pool.drop(table.blocks)
            self._finish()

    def longest_freed(self, keys: PrefixKeys) -> int:
        self._begin()
        length, _ = self._index.longest(keys)
        self._finish()
        return length

    def fill_from_freed(self, slot: Slot, keys: PrefixKeys, source: Self) -> None:
        """A decoder has only one cache of blocks, so `source` is this one."""
        self._begin()
        length, table = self._index.longest(keys)
        if table is not None and length > slot.cached:
            self._freed[table] = self._freed.pop(table)
            self._share(slot, table, length)
        self._finish()

    def download(self, slot: Slot, length: int) -> list[NDArray[Any]]:
        length = min(length, slot.cached) // STRIP * STRIP
        if not length:
            return []
        parts = [Device().host_array((heads, length, width), dtype) for heads, width, dtype in self._formats]
        for start, block in zip(range(0, length, BLOCK), self._table(slot).blocks, strict=False):
            for part, buffer in zip(parts, self._pool.buffers, strict=True):
                part[:, start : start + BLOCK] = buffer[block][:, : length - start]
        return parts

    def upload(self, slot: Slot, parts: Sequence[Any], max_length: int) -> bool:
        length = uploaded_length(parts, self._formats, max_length)
        if length:
            for start, block in zip(range(0, length, BLOCK), self.writable_blocks(slot, 0, length), strict=True):
                for part, buffer in zip(parts, self._pool.buffers, strict=True):
                    buffer[block][:, : length - start] = part[:, start : start + BLOCK]
            slot.cached = length
        return bool(length)

    def trim(self) -> None:
        if self._opened_pool:
            self._begin()
            for slot in self.slots:
                self._cut(slot)
            for table in list(self._freed):
                self._forget(table)
            self._pool.shrink(0)
            self._finish()

    def close(self) -> None:
        super().close()
        self._opened_pool = None

    @property
    def _pool(self) -> BlockPool:
        if self._opened_pool is None:
            count = max(pages.largest_reservation() // self._block_bytes, 1)
            try:
                buffers = [pages.ReservedBuffer((count, heads, BLOCK, width)) for heads, width, _ in self._formats]
            except MemoryError as error:
                raise Device().out_of_memory(count * self._block_bytes) from error
            self.buffers = list(buffers)
            self._opened_pool = BlockPool(buffers)
        return self._opened_pool

    def _begin(self) -> None:
        pool = self._pool
        if self._is_changing:
            open_blocks = itertools.chain(*(table.blocks for table in self._tables.values()))
            pool.recount(open_blocks, itertools.chain(*(table.blocks for table in self._freed)))
            self._index.clear()
            for table, keys in self._freed.items():
                self._index.put(table, keys[: len(table.blocks) * BLOCK])
        self._is_changing = True
        while self._collected:
            pool.drop(self._tables.pop(self._collected[0], _Table()).blocks)
            self._collected.popleft()

    def _finish(self) -> None:
        """Keeps the idle blocks within the reserve."""
        pool = self._pool
        limit = int(self._reserve_blocks * _PREFIX_SHARE)
        while len(self._freed) > _MAX_FREED_TABLES:
            self._forget(next(iter(self._freed)))
        while pool.idle_count - pool.spare_count > limit:
            if len(self._freed) == 1 and self._has_waiting_requests():
                break
            self._shorten_oldest(limit)
        pool.shrink(self._reserve_blocks)
        self._is_changing = False

    def _table(self, slot: Slot) -> _Table:
        table = self._tables.get(weakref.ref(slot))
        if table is None:
            table = _Table()
            slot.cache = self
            self._tables[weakref.ref(slot, self._collected.append)] = table
        return table

    def _cut(self, slot: Slot) -> None:
        """Drops the blocks past `cached`."""
        table = self._table(slot)
        table.length = slot.cached  # read once, since the sequence's thread may lower it
        stale = table.blocks[_blocks_for(table.length) :]
        if stale:
            slot.bound_step = None
            del table.blocks[-len(stale) :]
            self._pool.drop(stale)

    def _share(self, slot: Slot, source: _Table, length: int) -> None:
        table = self._table(slot)
        old = table.blocks
        slot.bound_step = None
        table.blocks = source.blocks[: _blocks_for(length)]
        table.length = length
        slot.cached = length
        self._pool.hold(table.blocks)
        self._pool.drop(old)

    def _unshare(self, slot: Slot, index: int) -> None:
        table = self._table(slot)
        slot.bound_step = None
        old = table.blocks[index]
        new = self._new_block(BLOCK)
        kept = round_up(max(table.length - index * BLOCK, 0))
        for buffer in self._pool.buffers:
            buffer[new][:, :kept] = buffer[old][:, :kept]
        table.blocks[index] = new
        self._pool.drop([old])

    def _new_block(self, wanted_positions: int) -> int:
        """When memory is short, what closed sequences have left goes first."""
        while True:
            try:
                return self._pool.take()
            except MemoryError as error:
                if not self._freed:
                    size = (self._pool.committed_count + _blocks_for(wanted_positions)) * self._block_bytes
                    raise Device().out_of_memory(size) from error
            self._forget(next(iter(self._freed)))

    # What closed sequences leave.

    def _keep(self, blocks: list[int], keys: PrefixKeys) -> None:
        """Of two tables of which one is the other's beginning, only the longer is kept."""
        length, similar = self._index.longest(keys)
        if similar is not None and length == len(keys):
            self._freed[similar] = self._freed.pop(similar)
            return
        table = _Table(blocks)
        self._freed[table] = keys
        self._index.put(table, keys)
        self._pool.hold(blocks, is_open=False)
        if similar is not None and length == len(self._freed[similar]):
            self._forget(similar)

    def _forget(self, table: _Table) -> None:
        del self._freed[table]
        self._index.discard(table)
        self._pool.drop(table.blocks, is_open=False)

    def _shorten_oldest(self, limit: int) -> None:
        """From its end, since a beginning is the likeliest to come again."""
        pool = self._pool
        table = next(iter(self._freed))
        while table.blocks and pool.idle_count - pool.spare_count > limit:
            pool.drop([table.blocks.pop()], is_open=False)
        if table.blocks:
            self._freed[table] = self._freed[table][: len(table.blocks) * BLOCK]
            self._index.put(table, self._freed[table])
        else:
            self._forget(table)


def _blocks_for(length: int) -> int:
    return -(-length // BLOCK)
