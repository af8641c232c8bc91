"""The disk cache. An entry is a folder that appears whole or not at all, and is made again if it is deleted."""

import functools
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from genloop.atomic import building
from genloop.errors import ModelError
from genloop.eviction import CONTENTS, Lease, evict, size_limit, size_of
from genloop.files import write_json

Build = Callable[[Path], Iterable[Path]]
_WEIGHTS = ("converted", "prepared")  # the kinds that are large, and are evicted
_SMALL = 1 << 22  # a new entry of fewer bytes is not worth a look at all the others


def cache_root() -> Path:
    if chosen := os.environ.get("GENLOOP_CACHE"):
        return Path(chosen).expanduser().absolute()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "genloop"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:20]


def stamps(paths: Iterable[Path]) -> list[Any]:
    """Changes whenever one of these files does. The change time catches copies that preserve the modification time."""
    found = ((path.name, path.stat()) for path in sorted(paths) if path.is_file())
    return [[name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for name, stat in found]


@functools.cache
def code_digest(*packages: str) -> str:
    """Identifies the code that makes an entry: unlike the version, it also changes in a working copy."""
    root = Path(__file__).parent
    sources = sorted(path for package in packages for path in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:20]


def intact(entry: Path) -> bool:
    """Whether an entry has all its files, and nothing that it was made from has changed."""
    try:
        contents = json.loads((entry / CONTENTS).read_bytes())
        whole = all((entry / name).stat().st_size == size for name, size in contents["sizes"].items())
        return whole and contents["stamps"] == stamps(map(Path, contents["sources"]))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def entry_path(kind: str, key: Any) -> Path:
    return cache_root() / kind / digest(key)


def cached(kind: str, key: Any, build: Build) -> Path:
    """The entry for `key`. `build` fills an empty folder, and returns the files whose change outdates it."""
    entry = entry_path(kind, key)
    if intact(entry):
        return entry
    from filelock import FileLock

    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if intact(entry):  # another process built it while we waited
                return entry
            shutil.rmtree(entry, ignore_errors=True)
            with building(entry) as folder:
                sources = list(build(folder))
                sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
                contents = {"sizes": sizes, "sources": list(map(str, sources)), "stamps": stamps(sources)}
                write_json(folder / CONTENTS, contents)
    except OSError as error:
        raise ModelError(
            f"Cannot write to the cache in {cache_root()}: {error.strerror}. Set GENLOOP_CACHE to a writable folder."
        ) from error
    return entry


def leased(kind: str, key: Any, build: Build) -> Lease:
    """Like `cached`, for an entry that holds weights. A new one makes room for itself."""
    assert kind in _WEIGHTS
    lease = Lease(entry_path(kind, key))
    if intact(lease.path):
        return lease
    del lease  # on Windows, it would keep the outdated entry from being replaced
    limit, lease = size_limit(), Lease(cached(kind, key, build))
    if not (lease.path / CONTENTS).exists():  # evicted by another process in that instant
        return leased(kind, key, build)
    if size_of(lease.path) >= min(_SMALL, limit):
        evict((path for each in _WEIGHTS for path in cache_root().glob(f"{each}/[!.]*") if not path.suffix), limit)
    return lease
