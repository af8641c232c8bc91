"""Decides which passes replay a captured graph. It touches no device.

A captured graph is tied to its buffers' addresses, its shapes and, on CUDA, its thread. The caller names the buffers by
an owner number, and describes the rest in a hashable `step`. It retires the owner when the buffers go.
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
    """Holds what replays each graph, such as its binding. `release` is told the id of a graph that has gone.

    With `permanent`, for a provider that never frees a graph, a step is captured at once and never evicted.
    """

    def __init__(self, release: Callable[[int], None], *, permanent: bool = False) -> None:
        self._release = release
        self._permanent = permanent
        # Both are keyed by (owner, step), with the least recently used first.
        self._graphs: OrderedDict[tuple[int, Hashable], tuple[int, T]] = OrderedDict()  # a graph's id, and its replayer
        self._counts: OrderedDict[tuple[int, Hashable], int] = OrderedDict()  # how often an uncaptured step has come
        self._retired: deque[int] = deque()
        self._owners = itertools.count()
        weakref.finalize(self, _release_all, self._graphs, release).atexit = False  # the session may live on

    def new_owner(self) -> int:
        """Names one set of buffers."""
        return next(self._owners)

    def retire(self, owner: int) -> None:
        """Those buffers have gone. Safe in a finalizer, on any thread: the next `sweep` releases their graphs."""
        self._retired.append(owner)

    def sweep(self) -> None:
        while self._retired:
            owner = self._retired.popleft()
            for key in [key for key in self._graphs if key[0] == owner]:
                self._drop(key)

    def graph_for(self, owner: int, step: Hashable, make: Callable[[int], T]) -> T | None:
        """What replays this decode step, or None for an ordinary run. `make(id)` makes it when the step recurs."""
        self.sweep()
        key = owner, step
        if key not in self._graphs and self._permanent:
            self._add(key, make)
        elif key not in self._graphs:
            self._counts[key] = self._counts.pop(key, 0) + 1
            if len(self._counts) > MAX_GRAPHS:  # or too many steps in rotation would evict each other's graphs
                self._counts.popitem(last=False)
            if self._counts[key] <= STEPS_BEFORE_CAPTURE:
                return None
            del self._counts[key]
            if len(self._graphs) == MAX_GRAPHS:
                self._drop(next(iter(self._graphs)))
            self._add(key, make)
        self._graphs.move_to_end(key)
        return self._graphs[key][1]

    def _add(self, key: tuple[int, Hashable], make: Callable[[int], T]) -> None:
        graph_id = next(_IDS)
        self._graphs[key] = graph_id, make(graph_id)

    def _drop(self, key: tuple[int, Hashable]) -> None:
        graph = self._graphs.pop(key)  # this reference keeps its buffers alive until it is released
        self._release(graph[0])


def _release_all(graphs: dict[Any, tuple[int, Any]], release: Callable[[int], None]) -> None:
    for graph_id, _ in graphs.values():
        release(graph_id)
