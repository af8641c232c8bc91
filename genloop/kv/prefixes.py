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

K = TypeVar("K", bound=Hashable)
Marks = NDArray[np.int64]  # a number for each token: see `Given.marks`


class PrefixIndex(Generic[K]):
    """Runs of marks in sorted order, where the one that shares most with a query is next to it."""

    def __init__(self) -> None:
        self._entries: dict[K, tuple[bytes, int, K]] = {}
        self._sorted: list[tuple[bytes, int, K]] = []  # after an interrupt it may hold more, which `longest` drops
        self._serials = itertools.count()  # break ties, since keys cannot be ordered

    def put(self, key: K, marks: Marks) -> None:
        self.discard(key)
        entry = (marks.tobytes(), next(self._serials), key)
        bisect.insort(self._sorted, entry)
        self._entries[key] = entry

    def discard(self, key: K) -> None:
        entry = self._entries.pop(key, None)
        if entry is not None:
            del self._sorted[bisect.bisect_left(self._sorted, entry)]

    def clear(self) -> None:
        self._entries.clear()
        self._sorted.clear()

    def longest(self, marks: Marks) -> tuple[int, K | None]:
        """The longest beginning that an entry shares with `marks`, and that entry's key."""
        while True:
            place = bisect.bisect_left(self._sorted, (marks.tobytes(),))
            neighbours = self._sorted[max(place - 1, 0) : place + 1]
            stale = [entry for entry in neighbours if self._entries.get(entry[2]) is not entry]
            if not stale:
                break
            self._sorted.remove(stale[0])
        shares = [(shared_length(np.frombuffer(data, np.int64), marks), key) for data, _, key in neighbours]
        return max(shares, key=lambda share: share[0], default=(0, None))


class LivePrefixes(Generic[K]):
    """An index of owners whose marks change. It keeps no owner alive, and does its work only when it is asked.

    `cached_marks(owner)` gives an owner's marks as they are now.
    """

    def __init__(self, cached_marks: Callable[[K], Marks]) -> None:
        self._cached_marks = cached_marks
        self._index = PrefixIndex[weakref.ref[K]]()
        self._collected: deque[weakref.ref[K]] = deque()
        self.grown: weakref.WeakSet[K] = weakref.WeakSet()  # add an owner whose marks may have become longer

    def longest(self, marks: Marks) -> tuple[int, K | None]:
        while self._collected:
            self._index.discard(self._collected.popleft())
        for changed in list(self.grown):
            self._refresh(changed)
        self.grown.clear()
        while True:
            length, reference = self._index.longest(marks)
            if reference is None or not length:
                return 0, None
            owner = reference()
            if owner is None:
                self._index.discard(reference)
            elif shared_length(self._cached_marks(owner), marks) >= length:
                return length, owner
            else:  # it has been rewound or closed
                self._refresh(owner)

    def _refresh(self, owner: K) -> None:
        reference = weakref.ref(owner, self._collected.append)
        marks = self._cached_marks(owner)
        if len(marks):
            self._index.put(reference, marks)
        else:
            self._index.discard(reference)
