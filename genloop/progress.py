"""Progress bars, on stderr."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def is_visible() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def track(work: Sequence[T], description: str) -> Iterable[T]:
    """Iterates over `work`, with a bar if stderr is a terminal."""
    return track_stream(work, description, 0, len(work))


def track_stream(work: Iterable[T], description: str, done: int, total: int) -> Iterable[T]:
    """Like `track`, for the rest of `total` items, of which `done` were finished earlier."""
    if not is_visible():
        return work
    from rich.console import Console
    from rich.progress import track as bar

    return bar(work, description, total, done, console=Console(stderr=True), transient=True)
