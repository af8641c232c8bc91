"""Keeps the disk cache within its size, by removing the entries that no process holds, least recently used first."""

import contextlib
import os
import shutil
import sys
import time
import weakref
from collections.abc import Iterable
from pathlib import Path

from genloop.errors import InputError

if sys.platform != "win32":  # Windows needs no lock: it refuses to remove a file that is open
    import fcntl

CONTENTS = "contents.json"  # every whole entry has it, and a lease keeps it open
_DEFAULT_GB = "20"
_USE_PRECISION = 3600  # seconds; an entry's modification time is its last use


class Lease:
    """While this lives, no process evicts the entry."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with contextlib.suppress(OSError):  # no entry yet, a read-only cache, or a disk on which nothing can lock
            descriptor = os.open(path / CONTENTS, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            if sys.platform != "win32":
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            if time.time() - path.stat().st_mtime > _USE_PRECISION:
                os.utime(path)


def size_limit() -> float:
    """In bytes."""
    text = os.environ.get("GENLOOP_CACHE_GB") or _DEFAULT_GB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"GENLOOP_CACHE_GB must be a number of gigabytes, or inf, not {text!r}.")


def size_of(entry: Path) -> int:
    return sum(path.stat().st_size for path in entry.iterdir())


def evict(entries: Iterable[Path], limit: float) -> None:
    found = []
    for entry in entries:
        with contextlib.suppress(OSError):  # another process has just evicted it
            found.append((entry.stat().st_mtime_ns, size_of(entry), entry))
    total = sum(size for _, size, _ in found)
    for _, size, entry in sorted(found):
        if total <= limit:
            break
        with contextlib.suppress(OSError):  # held, or being built
            _remove(entry)
            total -= size


def _remove(entry: Path) -> None:
    from filelock import FileLock

    with FileLock(entry.with_suffix(".lock"), timeout=0):
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:  # a killed eviction took it
            if sys.platform != "win32":
                fcntl.flock(stack.enter_context((entry / CONTENTS).open("rb+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            (entry / CONTENTS).unlink()
        shutil.rmtree(entry)
