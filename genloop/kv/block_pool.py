"""The blocks of reserved buffers: which have memory, and how many tables hold each."""

from collections import Counter
from collections.abc import Iterable, Sequence

from genloop.runtime.pages import ReservedBuffer


class BlockPool:
    """A block is the item of that number in each buffer.

    An interrupt can leave the counts wrong, and `recount` makes them right again.
    """

    def __init__(self, buffers: Sequence[ReservedBuffer]) -> None:
        self.buffers = buffers
        self._open = Counter[int]()  # for each block, the tables of open sequences that hold it
        self._freed = Counter[int]()  # and the tables that closed ones have left
        self._committed: set[int] = set()  # never has a block without memory
        self._spare: list[int] = []  # committed, and in no table
        self._returned: list[int] = []  # below `_end`, and not committed
        self._end = 0  # no block from this one on has ever been used

    @property
    def spare_count(self) -> int:
        return len(self._spare)

    @property
    def idle_count(self) -> int:
        """The blocks that have memory, and that no open sequence holds."""
        return len(self._committed) - len(self._open)

    @property
    def committed_count(self) -> int:
        return len(self._committed)

    def is_shared(self, block: int) -> bool:
        return self._open[block] + self._freed[block] > 1

    def take(self) -> int:
        """A block that one open table is to hold. Raises a MemoryError if there is none."""
        if not self._spare:
            block = self._returned.pop() if self._returned else self._end
            if block == self.buffers[0].shape[0]:
                raise MemoryError
            self._end = max(self._end, block + 1)
            try:
                for buffer in self.buffers:
                    buffer.commit(block)
            except MemoryError:
                self._returned.append(block)
                raise
            self._committed.add(block)
            self._spare.append(block)
        block = self._spare.pop()
        self._open[block] = 1
        return block

    def hold(self, blocks: Iterable[int], *, is_open: bool = True) -> None:
        (self._open if is_open else self._freed).update(blocks)

    def drop(self, blocks: Iterable[int], *, is_open: bool = True) -> None:
        counts, others = (self._open, self._freed) if is_open else (self._freed, self._open)
        for block in blocks:
            counts[block] -= 1
            if not counts[block]:
                counts.pop(block)
                if block not in others:
                    self._spare.append(block)

    def shrink(self, idle_limit: int) -> None:
        """Gives spare blocks to the system while more than that many are idle."""
        while self._spare and self.idle_count > idle_limit:
            block = self._spare.pop()
            self._committed.remove(block)
            for buffer in self.buffers:
                buffer.decommit(block)
            self._returned.append(block)

    def recount(self, open_blocks: Iterable[int], freed_blocks: Iterable[int]) -> None:
        """From all the entries of all tables."""
        self._open = Counter(open_blocks)
        self._freed = Counter(freed_blocks)
        self._spare = sorted(self._committed - self._open.keys() - self._freed.keys())
        self._returned = sorted(set(range(self._end)) - self._committed)
