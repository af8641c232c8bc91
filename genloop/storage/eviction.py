"""Keeps the disk cache within its size, by removing the entries that no process holds, least recently used first."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from genloop.errors import InputError
from genloop.storage.entries import is_ours, lock_path, remove, size_of

_DEFAULT_GB = "20"
_PARTIAL = re.compile(r"\.([0-9a-f]{20})\.partial")


def size_limit() -> float:
    """In bytes."""
    text = os.environ.get("GENLOOP_CACHE_GB") or _DEFAULT_GB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"GENLOOP_CACHE_GB must be a number of gigabytes, or inf, not {text!r}.")


def evict(folders: list[Path], limit: float) -> None:
    """Counts and removes only what genloop has put in these folders."""
    from filelock import FileLock

    found = []
    for path in (path for folder in folders for path in folder.glob("*")):
        with contextlib.suppress(OSError):  # being built, or another process has just evicted it
            if is_ours(path):
                found.append((path.stat().st_mtime_ns, size_of(path), path))
            elif partial := _PARTIAL.fullmatch(path.name):
                with FileLock(lock_path(path.with_name(partial[1])), timeout=0):
                    shutil.rmtree(path)  # its builder was killed
    total = sum(size for _, size, _ in found)
    for _, size, entry in sorted(found):
        if total <= limit:
            break
        with contextlib.suppress(OSError), FileLock(lock_path(entry), timeout=0):  # held, or being built
            remove(entry)
            total -= size
