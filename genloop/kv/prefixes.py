"""Finds the longest cached prefix of some tokens, in a time that does not grow with the number of sequences."""

import bisect
import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from genloop.arrays import shared_length

Owner = TypeVar("Owner", bound=Hashable)
# [length]: for each position its token, and a digest of whatever else the cache depends on there, which is 0 for plain
# text. Two sequences can share cached positions for as long as both are equal.
PREFIX_KEY = np.dtype([("token", np.int64), ("digest", np.int64)])
PrefixKeys = NDArray[np.void]


class PrefixIndex(Generic[Owner]):
    """Each owner's keys, in sorted order. The entry that shares most with a query sorts next to it."""

    def __init__(self) -> None:
        self._entries: dict[Owner, tuple[bytes, int, Owner]] = {}
        self._sorted: list[tuple[bytes, int, Owner]] = []  # after an interrupt it may hold more, which `longest` drops
        self._serials = itertools.count()  # break ties, since owners cannot be ordered

    def put(self, owner: Owner, keys: PrefixKeys) -> None:
        self.discard(owner)
        entry = (keys.tobytes(), next(self._serials), owner)
        bisect.insort(self._sorted, entry)
        self._entries[owner] = entry

    def discard(self, owner: Owner) -> None:
        entry = self._entries.pop(owner, None)
        if entry is not None:
            del self._sorted[bisect.bisect_left(self._sorted, entry)]

    def clear(self) -> None:
        self._entries.clear()
        self._sorted.clear()

    def longest(self, keys: PrefixKeys) -> tuple[int, Owner | None]:
        """The length of the longest prefix that an entry shares with `keys`, and that entry's owner."""
        while True:
            place = bisect.bisect_left(self._sorted, (keys.tobytes(),))
            neighbours = self._sorted[max(place - 1, 0) : place + 1]
            stale = [entry for entry in neighbours if self._entries.get(entry[2]) is not entry]
            if not stale:
                break
            self._sorted.remove(stale[0])
        shares = [(shared_length(np.frombuffer(data, keys.dtype), keys), owner) for data, _, owner in neighbours]
        return max(shares, key=lambda share: share[0], default=(0, None))
