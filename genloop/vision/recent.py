"""A cache of what was used last, bounded in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """The newest value is kept whatever its size. Threads may share it."""

    def __init__(self, limit: int, size: Callable[[T], int]) -> None:
        self.limit, self._size = limit, size
        self._values: OrderedDict[str, T] = OrderedDict()
        self._lock, self._making = threading.Lock(), threading.Lock()

    def get(self, key: str, make: Callable[[], T]) -> T:
        """Values are made one at a time, so that none is made twice. One that is there does not wait for that."""
        if (value := self._find(key)) is None:
            with self._making:
                if (value := self._find(key)) is None:
                    self._keep(key, value := make())
        return value

    def _find(self, key: str) -> T | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def _keep(self, key: str, value: T) -> None:
        with self._lock:
            self._values[key] = value
            held = sum(map(self._size, self._values.values()))
            while held > self.limit and len(self._values) > 1:
                held -= self._size(self._values.popitem(last=False)[1])
