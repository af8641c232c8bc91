"""Finds the longest cached prefix of some tokens, in a time that does not grow with the number of sequences."""

import bisect
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from genloop.arrays import shared_length

Owner = TypeVar("Owner", bound=Hashable)
# [length]: a number for each position. Two sequences can share cached positions for as long as these are equal.
# For plain text they are the token ids. `Conditioning.prefix_keys` mixes in whatever else the cache depends on.
PrefixKeys = NDArray[np.int64]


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
        shares = [(shared_length(np.frombuffer(data, np.int64), keys), owner) for data, _, owner in neighbours]
        return max(shares, key=lambda share: share[0], default=(0, None))


class LivePrefixes(Generic[Owner]):
    """An index of open sequences, whose keys change. It keeps none alive, and updates itself only when it is queried.

    `cached_keys(owner)` gives an owner's keys as they are now.
    """

    def __init__(self, cached_keys: Callable[[Owner], PrefixKeys]) -> None:
        self._cached_keys = cached_keys
        self._index = PrefixIndex[weakref.ref[Owner]]()
        self._collected: deque[weakref.ref[Owner]] = deque()
        self.grown: weakref.WeakSet[Owner] = weakref.WeakSet()  # add an owner whose keys may have become longer

    def longest(self, keys: PrefixKeys) -> tuple[int, Owner | None]:
        while self._collected:
            self._index.discard(self._collected.popleft())
        for changed in list(self.grown):
            self._refresh(changed)
        self.grown.clear()
        while True:
            length, reference = self._index.longest(keys)
            if reference is None or not length:
                return 0, None
            owner = reference()
            if owner is None:
                self._index.discard(reference)
            elif shared_length(self._cached_keys(owner), keys) >= length:
                return length, owner
            else:  # it has been rewound or closed
                self._refresh(owner)

    def _refresh(self, owner: Owner) -> None:
        reference = weakref.ref(owner, self._collected.append)
        keys = self._cached_keys(owner)
        if len(keys):
            self._index.put(reference, keys)
        else:
            self._index.discard(reference)
