"""The disk cache's entries: how one is sealed, checked, leased and removed, and which are evicted."""

import contextlib
import json
import os
import re
import shutil
import sys
import time
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from genloop.errors import InputError
from genloop.storage import checksums
from genloop.storage.atomic import sync
from genloop.storage.files import write_json
from genloop.storage.watching import Stamps, first_changed, stamp

if sys.platform != "win32":  # Windows needs no lock: it refuses to remove a file that is open
    import fcntl

CONTENTS = "contents.json"  # every whole entry has it, and a lease keeps it open
_MARK = "genloop.entry"  # an empty file, which shows that genloop made the folder
_NAME = re.compile(r"[0-9a-f]{20}(-\d+)?")  # the key's digest, and a number if that name was taken
_PARTIAL = re.compile(r"\.([0-9a-f]{20})\.partial")  # see `partial_path`
_USE_PRECISION = 3600  # seconds. An entry's modification time is its last use, and is updated at most this often
_DEFAULT_GB = "20"


class Lease:
    """While this lives, no process removes or replaces the entry."""

    def __init__(self, path: Path) -> None:
        self.path = path
        descriptor = os.open(path / CONTENTS, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # a disk on which nothing can lock
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(descriptor), (path / CONTENTS).stat()):
            raise FileNotFoundError(f"{path} was replaced while the lease waited for its lock")

    def note_use(self) -> None:
        with contextlib.suppress(OSError):  # a read-only cache
            if time.time() - self.path.stat().st_mtime > _USE_PRECISION:
                os.utime(self.path)


class ModelKey(NamedTuple):
    """The key of an entry that can move with its model."""

    digest: str  # of the key, with its paths relative to the folder
    folder: Path  # where the model is now


def portable_name(path: Path, folder: Path) -> str:
    """`folder / name` is that path again, and the name stays the same when the folder moves."""
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()


def describe_model(key: ModelKey, sources: Stamps) -> dict[str, Any]:
    """What `seal` records so that the model can be recognized elsewhere. It reads all the sources."""
    files = {portable_name(Path(path), key.folder): _size_and_digest(Path(path)) for path in sources}
    return {"key": key.digest, "folder": str(key.folder), "files": files}


def _size_and_digest(path: Path) -> list[Any] | None:
    """None where there is no file."""
    if stamp(path) is None:
        return None
    try:
        return [path.stat().st_size, checksums.sha256(path) if path.is_file() else None]
    except OSError:  # a file that the build looked for, but did not read
        return [None, None]


def seal(folder: Path, sources: Stamps, model: dict[str, Any] | None) -> None:
    """Records what a new entry holds and was made from. All of it is on the disk before the entry gets its name."""
    files = {}
    for path in folder.iterdir():
        if path.is_file():
            _restrict_and_sync(path)
            files[path.name] = {"stamp": stamp(path), "checksum": checksums.read_crc32(path)}
    write_json(folder / CONTENTS, {"files": files, "sources": sources, "model": model, "in": str(folder.parent)})
    (folder / _MARK).touch()
    _restrict_and_sync(folder / CONTENTS)
    _restrict_and_sync(folder / _MARK)


def _restrict_and_sync(path: Path) -> None:
    """Leaves the file readable only by its owner, and waits until it is on the disk."""
    with contextlib.suppress(OSError):  # a disk without modes
        path.chmod(path.stat().st_mode & 0o700)
    sync(path)


def sources_if_intact(entry: Path, key: ModelKey | None = None) -> Stamps | None:
    """What an entry is made from, unless that has changed or the entry is damaged.

    A file of the entry is checksummed only if its stamp differs, which a copy or a chmod also causes.
    """
    try:
        contents = json.loads((entry / CONTENTS).read_bytes())
        sources = _unchanged_sources(contents) if key is None else _sources_in_model(entry, contents, key)
        if sources is None:
            return None
        for name, sealed in contents["files"].items():
            if stamp(entry / name) != sealed["stamp"] and checksums.crc32(entry / name) != sealed["checksum"]:
                return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return sources


def _unchanged_sources(contents: dict[str, Any]) -> Stamps | None:
    sources: Stamps = contents["sources"]
    return None if first_changed(sources) else sources


def _sources_in_model(entry: Path, contents: dict[str, Any], key: ModelKey) -> Stamps | None:
    """A stamp vouches only for the path that it was taken of. Any other file must have the recorded SHA-256."""
    model = contents["model"]
    if model["key"] != key.digest:
        return None
    if model["folder"] == str(key.folder):
        if (unchanged := _unchanged_sources(contents)) is not None:
            return unchanged
    elif not _is_copy(entry, contents):
        return None  # another folder's own entry. With one of its own, this model is checked by stamps alone
    recorded = {key.folder / name: described for name, described in model["files"].items()}
    sources = {str(path): stamp(path) for path in recorded}
    for path, described in recorded.items():  # first what costs no reading
        if (None if sources[str(path)] is None else path.stat().st_size) != (described and described[0]):
            return None
    for path, described in recorded.items():
        if described and not (path.is_file() and checksums.sha256(path) == described[1]):
            return None
    return None if first_changed(sources) else sources


def _is_copy(entry: Path, contents: dict[str, Any]) -> bool:
    """Whether the entry was moved or copied since it was built."""
    has_moved = contents["in"] != str(entry.parent)
    return has_moved or any(stamp(entry / name) != sealed["stamp"] for name, sealed in contents["files"].items())


def is_marked(entry: Path) -> bool:
    return (entry / _MARK).exists()


def is_ours(entry: Path) -> bool:
    """Whether genloop made this folder. GENLOOP_CACHE may name a folder that also holds the user's files."""
    try:
        if not _NAME.fullmatch(entry.name) or entry.is_symlink():
            return False
        if is_marked(entry):
            return True
        # Version 0.1 left no mark, but a list of the entry's files.
        contents = json.loads((entry / CONTENTS).read_bytes())
        names = {path.name for path in entry.iterdir()}
        return set(contents) == {"sizes", "sources", "stamps"} and names <= {CONTENTS, *contents["sizes"]}
    except (OSError, ValueError, TypeError):
        return False


def size_of(entry: Path) -> int:
    return sum(path.stat().st_size for path in entry.iterdir())


def remove(entry: Path) -> None:
    """The caller has checked `is_ours`, and holds the key's lock. Raises an OSError if the entry is leased."""
    (entry / _MARK).touch()  # the mark is removed last, so that what a killed removal leaves is still known as ours
    # CONTENTS is missing if an earlier removal was killed.
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            contents = stack.enter_context((entry / CONTENTS).open("rb+"))
            fcntl.flock(contents, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (entry / CONTENTS).unlink()
    for path in entry.iterdir():
        if path.name != _MARK and path.is_file():
            path.unlink()
    shutil.rmtree(entry)


def lock_path(entry: Path) -> Path:
    """Whoever builds or removes an entry of this key holds that lock."""
    return entry.with_name(f"{entry.name.partition('-')[0]}.lock")


def partial_path(entry: Path) -> Path:
    """Where an entry is built."""
    return entry.with_name(f".{entry.name}.partial")


def size_limit() -> float:
    """The cache's size, in bytes."""
    text = os.environ.get("GENLOOP_CACHE_GB") or _DEFAULT_GB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"GENLOOP_CACHE_GB must be a number of gigabytes, or inf, not {text!r}.")


def evict(folders: list[Path], limit: float) -> None:
    """Removes entries that no process has leased, least recently used first, until `limit` bytes are left.

    It counts and removes only what genloop has put in these folders.
    """
    from filelock import FileLock

    paths = [path for folder in folders for path in folder.glob("*")]
    found = []  # the last use, size and path of each entry
    for path in paths:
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
        with contextlib.suppress(OSError), FileLock(lock_path(entry), timeout=0):  # leased, or being built
            remove(entry)
            total -= size
