"""Decides which passes replay a captured graph. It touches no device.

A captured graph is tied to its buffers' addresses, its shapes and, on CUDA, its thread. Whoever asks describes all of
these in a key, and forgets the key when the buffers go.
"""

import itertools
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

STEPS_BEFORE_CAPTURE = 2  # capturing costs about three passes, so a shape that comes once or twice is not worth it
MAX_GRAPHS = 32
_IDS = itertools.count(1)  # 0 is reserved. An id is never used twice, since several policies may serve one session


class CapturePolicy(Generic[T]):
    """Holds what replays each graph, such as its binding. `release` is told the id of a graph that has gone."""

    def __init__(self, release: Callable[[int], None]) -> None:
        self._release = release
        self._graphs: OrderedDict[tuple[int, Hashable], tuple[int, T]] = OrderedDict()
        self._sightings: OrderedDict[tuple[int, Hashable], int] = OrderedDict()
        self._gone: deque[int] = deque()
        self._owners = itertools.count()
        weakref.finalize(self, _release_all, self._graphs, release).atexit = False  # the session may live on

    def new_owner(self) -> int:
        """Names one set of buffers."""
        return next(self._owners)

    def retire(self, owner: int) -> None:
        """Those buffers have gone. Safe in a finalizer, on any thread: the next `sweep` releases their graphs."""
        self._gone.append(owner)

    def sweep(self) -> None:
        while self._gone:
            owner = self._gone.popleft()
            for key in [key for key in self._graphs if key[0] == owner]:
                self._drop(key)

    def graph_for(self, owner: int, shape: Hashable, make: Callable[[int], T]) -> T | None:
        """What replays this decode step, made by `make(id)` when the time has come, or None for an ordinary run."""
        self.sweep()
        key = owner, shape
        if key not in self._graphs:
            self._sightings[key] = self._sightings.pop(key, 0) + 1
            if len(self._sightings) > MAX_GRAPHS:  # so more shapes than fit, in rotation, are never captured at all
                self._sightings.popitem(last=False)
            if self._sightings[key] <= STEPS_BEFORE_CAPTURE:
                return None
            del self._sightings[key]
            if len(self._graphs) == MAX_GRAPHS:
                self._drop(next(iter(self._graphs)))
            graph_id = next(_IDS)
            self._graphs[key] = graph_id, make(graph_id)
        self._graphs.move_to_end(key)
        return self._graphs[key][1]

    def _drop(self, key: tuple[int, Hashable]) -> None:
        graph_id, _alive_until_released = self._graphs.pop(key)
        self._release(graph_id)


def _release_all(graphs: dict[Any, tuple[int, Any]], release: Callable[[int], None]) -> None:
    for graph_id, _ in graphs.values():
        release(graph_id)
