"""Progress bars, on stderr."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def is_visible() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def track(work: Sequence[T], description: str) -> Iterable[T]:
    """Iterates over `work`, with a bar if stderr is a terminal."""
    if not is_visible():
        return work
    from rich.console import Console
    from rich.progress import track as bar

    return bar(work, description, console=Console(stderr=True), transient=True)
