"""The disk cache. An entry is a folder that appears whole or not at all, and is made again if it is deleted.

An entry never changes while it is leased: its successor gets another name. One that is made from a model's folder can
be copied along with it. The first half of its name is the same wherever they lie, and so it is found again.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from genloop.errors import ModelError
from genloop.storage import entries, roots
from genloop.storage.atomic import PRIVATE, move, scratch
from genloop.storage.entries import Lease, ModelKey
from genloop.storage.files import explaining_failures
from genloop.storage.roots import cache_root
from genloop.storage.watching import note, note_stamps, stamp, watching

Build = Callable[[Path], Iterable[Path]]
_WEIGHTS = ("converted", "prepared")  # the kinds that are large, and are evicted
_ONCE_PUBLIC = (*_WEIGHTS, "checks", "digests", "helpers", "hub", "kernels", "tokenizers")  # the kinds of version 0.1
_SMALL = 1 << 22  # a new entry of fewer bytes starts no eviction, which has to scan every entry
# Code outside the makers' folders that shapes every entry: the shared types, and the readers of a model's files.
_SHARED_SOURCES = ("manifest.py", "storage/files.py")
_HALF = 10  # of a digest's characters
_REMEDY = "set GENLOOP_CACHE or cache_dir to a writable folder"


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
                f"The source of {root / package} is missing, so the cache cannot tell what made it. "
                "Reinstall genloop or, in a frozen application, ship its .py files as data."
            )
        sources += found
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:20]


def intact(entry: Path) -> bool:
    """Whether an entry is undamaged, and nothing that it was made from has changed."""
    return entries.sources_if_intact(entry) is not None


def entry_path(kind: str, key: Any) -> Path:
    """The intact entry for `key` or, if there is none, the first name that one would get."""
    for root in roots.all_roots():
        if entry := next(filter(intact, _versions(root / kind / digest(key))), None):
            return entry
        with explaining_failures(root, _REMEDY):
            if roots.make_writable(root, kind):
                break
    return root / kind / digest(key)


def cached(kind: str, key: Any, build: Build, model: Path | None = None) -> Path:
    """The entry for `key`, which is built if there is no intact one.

    `build` fills an empty folder, and returns the files that it used. The entry is outdated once one of them changes,
    or a file that `build` has read through `genloop.storage.files`. A change during the build is a ModelError.

    With `model`, the folder that has those files, a copy of the entry serves a copy of that folder. So nothing in the
    entry may depend on where either lies.
    """
    return _lease(kind, key, build, model).path


def leased(kind: str, key: Any, build: Build, model: Path | None = None) -> Lease:
    """Like `cached`, for an entry that holds weights. A new one makes room for itself."""
    assert kind in _WEIGHTS
    return _lease(kind, key, build, model)


def _lease(kind: str, key: Any, build: Build, model: Path | None) -> Lease:
    """A cache that cannot be written is only read. What it lacks goes to the first stand-in that can."""
    if model is None:
        model_key = None
        name = digest(key)
    else:
        model_key = ModelKey(digest(_portable(key, model)), model.absolute())
        name = model_key.digest[:_HALF] + digest(model_key)[:_HALF]
    for root in roots.all_roots():
        first = root / kind / name
        if lease := _find(_candidates(first, model_key), model_key):
            return lease
        with explaining_failures(root, _REMEDY):
            if not roots.make_writable(root, kind):
                continue
        if kind not in _WEIGHTS:
            return _make(first, build, model_key)
        if root != cache_root():
            message = "%s cannot be written, and has no %s model that fits. Making one in %s."
            logging.getLogger("genloop").warning(message, cache_root(), kind, root)
        limit = entries.size_limit()
        lease = _make(first, build, model_key)
        if entries.size_of(lease.path) >= min(_SMALL, limit):
            entries.evict([root / each for each in _WEIGHTS], limit)
        return lease
    raise ModelError(f"Cannot write to {cache_root()}, nor to a temporary folder. Allow that, or {_REMEDY}.")


def _portable(key: Any, folder: Path) -> Any:
    """The key with its paths relative to that folder. A dataclass counts with the fields that its repr shows."""
    if isinstance(key, Path):
        return entries.portable_name(key, folder)
    if dataclasses.is_dataclass(key):
        shown = {field.name: getattr(key, field.name) for field in dataclasses.fields(key) if field.repr}
        return [type(key).__name__, _portable(shown, folder)]
    if isinstance(key, Mapping):
        return [[_portable(name, folder), _portable(value, folder)] for name, value in key.items()]
    if isinstance(key, list | tuple):
        return [_portable(member, folder) for member in key]
    return key


def _versions(first: Path) -> Iterator[Path]:
    """The paths that may hold a key's entry: its first name, and the numbered names of its successors."""
    yield first
    with contextlib.suppress(OSError):
        yield from sorted(first.parent.glob(f"{first.name}-*"))


def _candidates(first: Path, model_key: ModelKey | None) -> Iterator[Path]:
    """The key's versions, and then the entries that have the same key but for the model's folder."""
    yield from _versions(first)
    if model_key:
        with contextlib.suppress(OSError):
            others = sorted(first.parent.glob(f"{first.name[:_HALF]}*"))
            yield from (path for path in others if not path.name.startswith(first.name) and not path.suffix)


def _find(candidates: Iterable[Path], model_key: ModelKey | None) -> Lease | None:
    for entry in candidates:
        try:
            lease = Lease(entry)
        except OSError:
            continue
        sources = entries.sources_if_intact(entry, model_key)
        if sources is not None:
            note_stamps(sources)
            lease.note_use()
            return lease
        lease.release()
    return None


def _make(first: Path, build: Build, model_key: ModelKey | None) -> Lease:
    from filelock import FileLock

    root = first.parents[1]
    with explaining_failures(root, _REMEDY):
        _make_private(root)
        with FileLock(entries.lock_path(first)):
            if lease := _find(_versions(first), model_key):  # another process built it while we waited
                return lease
            for outdated in filter(entries.is_ours, _versions(first)):
                with contextlib.suppress(OSError):  # a loaded model holds it
                    entries.remove(outdated)
            with scratch(entries.partial_path(first)) as folder:
                with watching() as seen:
                    for source in build(folder):
                        note(source)
                    sources = {path: found for path, found in seen.items() if not Path(path).is_relative_to(folder)}
                    model = entries.describe_model(model_key, sources) if model_key else None
                entries.seal(folder, sources, model)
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
    """Version 0.1 left its entries open to all. The folders above them may be the user's, and keep their modes.

    So do marked entries, which are open only if someone has opened them, as an installer does.
    """
    for kind in _ONCE_PUBLIC:
        with contextlib.suppress(OSError):
            for entry in (root / kind).iterdir():
                with contextlib.suppress(OSError):
                    is_open_to_others = entry.stat().st_mode & 0o777 & ~PRIVATE
                    if is_open_to_others and not entries.is_marked(entry) and entries.is_ours(entry):
                        entry.chmod(PRIVATE)
