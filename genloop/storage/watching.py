"""Notices files that change while a model is read from them, or afterwards."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from pathlib import Path

from genloop.errors import ModelError

if sys.platform == "win32":
    from genloop.storage.change_time import change_time

Stamp = list[int] | None  # size, modification time, change time and, on Windows, file id; None where there is no file
Stamps = dict[str, Stamp]  # by path

# What each enclosing `watching` block has seen.
_watches: contextvars.ContextVar[tuple[Stamps, ...]] = contextvars.ContextVar("watches", default=())


def stamp(path: Path) -> Stamp:
    """Changes whenever the file does. The change time catches copies that preserve the modification time."""
    try:
        status = path.stat()
        if sys.platform == "win32":  # a copy can inherit even the change time there, but not the id
            return [status.st_size, status.st_mtime_ns, change_time(path), status.st_ino]
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def note(path: Path) -> None:
    """Tells the `watching` blocks that a file is about to be read. The readers in files.py call it."""
    if _watches.get():
        note_stamps({str(path.absolute()): stamp(path)})


def note_stamps(stamps: Stamps) -> None:
    """Like `note`, for files that were read earlier, such as those that a cache entry was made from."""
    for seen in _watches.get():
        for path, found in stamps.items():
            seen.setdefault(path, found)


def first_changed(stamps: Stamps) -> str | None:
    return next((path for path, earlier in stamps.items() if stamp(Path(path)) != earlier), None)


@contextlib.contextmanager
def watching(since_load: Stamps | None = None) -> Iterator[Stamps]:
    """Yields the stamps of the files that the block reads, and raises at its end if one of them has changed.

    A block that reads a loaded model's files again passes the stamps that they had at the load.
    """
    seen = dict(since_load or {})
    when = "while it was being read" if since_load is None else "since the model was loaded"

    def check() -> None:
        if path := first_changed(seen):
            raise ModelError(f"{path} has changed {when}. Load the model again, once nothing is writing to its files.")

    check()
    outer = _watches.get()
    try:
        _watches.set((*outer, seen))
        yield seen
    except Exception:
        check()  # a file that is being replaced can look damaged in any way
        raise
    finally:
        _watches.set(outer)
    check()
