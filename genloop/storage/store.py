"""The disk cache. An entry is a folder that appears whole or not at all, and is made again if it is deleted.

An entry never changes while it is leased: its successor gets another name.
"""

import contextlib
import functools
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from genloop.errors import ModelError
from genloop.storage import entries
from genloop.storage.atomic import PRIVATE, move, scratch
from genloop.storage.entries import Lease
from genloop.storage.files import explaining_failures
from genloop.storage.watching import note, note_stamps, stamp, watching

Build = Callable[[Path], Iterable[Path]]
_WEIGHTS = ("converted", "prepared")  # the kinds that are large, and are evicted
_ONCE_PUBLIC = (*_WEIGHTS, "checks", "digests", "helpers", "hub", "kernels", "tokenizers")  # the kinds of version 0.1
_SMALL = 1 << 22  # a new entry of fewer bytes starts no eviction, which has to scan every entry
# Code outside the makers' folders that shapes every entry: the shared types, and the readers of a model's files.
_SHARED_SOURCES = ("manifest.py", "storage/files.py")


def cache_root() -> Path:
    chosen = os.environ.get("GENLOOP_CACHE")
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    try:
        root = Path(chosen) if chosen else Path(base or "~/.cache", "genloop")
        return root.expanduser().absolute()
    except RuntimeError as error:
        raise ModelError(
            f"There is no home folder for the cache in {root}. Set HOME, or set GENLOOP_CACHE to a writable folder."
        ) from error


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:20]


def stamps(paths: Iterable[Path]) -> list[Any]:
    """Changes whenever one of these files does."""
    return [[path.name, stamp(path)] for path in sorted(paths)]


@functools.cache
def code_digest(*packages: str) -> str:
    """Identifies the code in these folders of genloop. Unlike the version, it also changes in a working copy."""
    root = Path(__file__).parents[1]
    sources = [root / name for name in _SHARED_SOURCES]
    for package in packages:
        found = list((root / package).rglob("*.py"))
        if not found:  # a folder may be left that holds only bytecode
            raise ModelError(
                f"The source of {root / package} is missing, so the cache cannot tell what made it. Reinstall genloop."
            )
        sources += found
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:20]


def intact(entry: Path) -> bool:
    """Whether an entry is undamaged, and nothing that it was made from has changed."""
    return entries.sources_if_intact(entry) is not None


def entry_path(kind: str, key: Any) -> Path:
    """The intact entry for `key` or, if there is none, the first name that one would get."""
    first = _first_name(kind, key)
    return next(filter(intact, _versions(first)), first)


def cached(kind: str, key: Any, build: Build) -> Path:
    """The entry for `key`, which is built if there is no intact one.

    `build` fills an empty folder, and returns the files that it used. The entry is outdated once one of them changes,
    or a file that `build` has read through `genloop.storage.files`. A change during the build is a ModelError.
    """
    first = _first_name(kind, key)
    lease = _find(first) or _make(first, build)
    return lease.path


def leased(kind: str, key: Any, build: Build) -> Lease:
    """Like `cached`, for an entry that holds weights. A new one makes room for itself."""
    assert kind in _WEIGHTS
    first = _first_name(kind, key)
    if lease := _find(first):
        return lease
    limit = entries.size_limit()
    lease = _make(first, build)
    if entries.size_of(lease.path) >= min(_SMALL, limit):
        entries.evict([cache_root() / each for each in _WEIGHTS], limit)
    return lease


def _first_name(kind: str, key: Any) -> Path:
    return cache_root() / kind / digest(key)


def _versions(first: Path) -> Iterator[Path]:
    """The paths that may hold a key's entry: its first name, and the numbered names of its successors."""
    yield first
    with contextlib.suppress(OSError):
        yield from sorted(first.parent.glob(f"{first.name}-*"))


def _find(first: Path) -> Lease | None:
    for entry in _versions(first):
        try:
            lease = Lease(entry)
        except OSError:
            continue
        sources = entries.sources_if_intact(entry)
        if sources is not None:
            note_stamps(sources)
            lease.note_use()
            return lease
        lease.release()
    return None


def _make(first: Path, build: Build) -> Lease:
    from filelock import FileLock

    root = cache_root()
    with explaining_failures(root, "set GENLOOP_CACHE to a writable folder"):
        root.mkdir(PRIVATE, parents=True, exist_ok=True)
        first.parent.mkdir(PRIVATE, exist_ok=True)
        _make_private(root)
        with FileLock(entries.lock_path(first)):
            if lease := _find(first):  # another process built it while we waited
                return lease
            for outdated in filter(entries.is_ours, _versions(first)):
                with contextlib.suppress(OSError):  # a loaded model holds it
                    entries.remove(outdated)
            with scratch(entries.partial_path(first)) as folder:
                with watching() as seen:
                    for source in build(folder):
                        note(source)
                sources = {path: found for path, found in seen.items() if not Path(path).is_relative_to(folder)}
                entries.seal(folder, sources)
                return Lease(move(folder, _free_name(first)))


def _free_name(first: Path) -> Path:
    path = first
    number = 0
    while os.path.lexists(path):
        number += 1
        path = first.with_name(f"{first.name}-{number}")
    return path


@functools.cache
def _make_private(root: Path) -> None:
    """Version 0.1 left its entries open to all. The folders above them may be the user's, and keep their modes."""
    for kind in _ONCE_PUBLIC:
        with contextlib.suppress(OSError):
            for entry in (root / kind).iterdir():
                with contextlib.suppress(OSError):
                    is_open_to_others = entry.stat().st_mode & 0o777 & ~PRIVATE
                    if is_open_to_others and entries.is_ours(entry):
                        entry.chmod(PRIVATE)
