"""Writing files and folders so that they appear whole, and so that a killed writer leaves nothing in the way."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from genloop.errors import ModelError

_MOVING = ".genloop.moving"  # lists the files that are on their way into an existing folder
_STARTING_SECONDS = 10


def _scratch_home(target: Path) -> Path:
    """An existing folder is filled, not replaced: it may be the working folder, or a mount."""
    return target / ".genloop.partial" if target.is_dir() else target.parent / f".{target.name[:50]}.partial"


def _half_moved(folder: Path) -> list[Path]:
    """The files that a killed writer had moved into `folder`, unless they are all there."""
    try:
        names = set(json.loads((folder / _MOVING).read_bytes()))
    except (OSError, ValueError, TypeError):
        return []
    found = [path for path in folder.iterdir() if path.name in names]
    return found if len(found) < len(names) else []


def is_empty_folder(path: Path) -> bool:
    """What a killed process left there does not count."""
    return path.is_dir() and set(path.iterdir()) <= {_scratch_home(path), path / _MOVING, *_half_moved(path)}


def _move_files(source: Path, target: Path, first: str, last: str) -> None:
    for path in sorted(_half_moved(target), key=lambda path: path.name == first):
        path.unlink()
    names = sorted((path.name for path in source.iterdir()), key=lambda name: (name != first, name == last))
    (target / _MOVING).write_text(json.dumps(names), encoding="ascii")
    for name in names:
        (source / name).replace(target / name)
    (target / _MOVING).unlink()


def _is_new_lock(path: Path) -> bool:
    """A writer makes its lock file, locks it, and then makes its folder. Until then the file only looks abandoned."""
    import psutil

    try:
        is_new = path.suffix == ".lock" and time.time() - path.stat().st_mtime < _STARTING_SECONDS
        return is_new and psutil.pid_exists(int(path.stem.partition("-")[0]))
    except (OSError, ValueError, OverflowError):
        return False


def _lock_if_possible(lock: Any) -> None:
    try:
        lock.acquire(timeout=1)
    except (FileNotFoundError, FileExistsError):  # its folder came or went meanwhile
        raise
    except (OSError, NotImplementedError):  # nothing can lock on this disk
        pass


@contextlib.contextmanager
def _scratch(target: Path) -> Iterator[Path]:
    """A hidden, empty folder on the target's disk. It is locked while in use, so the next writer clears a dead one."""
    from filelock import FileLock

    home, unlockable = _scratch_home(target), (OSError, NotImplementedError)

    def remove(name: str, lock: Any) -> None:
        shutil.rmtree(home / name, ignore_errors=True)
        lock.release()
        with contextlib.suppress(OSError):
            (home / f"{name}.lock").unlink()

    found = set[str]()
    with contextlib.suppress(FileNotFoundError):  # another writer has just tidied up
        found = {path.stem for path in home.glob("*") if not _is_new_lock(path)}
    for name in found:
        with contextlib.suppress(*unlockable):
            (lock := FileLock(home / f"{name}.lock")).acquire(timeout=0)
            remove(name, lock)
    name = f"{os.getpid()}-{os.urandom(4).hex()}"
    lock = FileLock(home / f"{name}.lock")
    try:
        while not (home / name).is_dir():
            with contextlib.suppress(FileExistsError):
                home.mkdir()
            try:
                _lock_if_possible(lock)
                (home / name).mkdir()
            except (FileNotFoundError, FileExistsError):  # another writer has just tidied up
                if home.is_symlink() or home.is_file():
                    raise
        yield home / name
    finally:
        remove(name, lock)
        with contextlib.suppress(OSError):
            home.rmdir()


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path whose file takes the place of `target` if the block succeeds. A link is written through."""
    target = Path(os.path.realpath(target))
    with _scratch(target) as folder:
        yield (partial := folder / "file")
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)


@contextlib.contextmanager
def building(target: Path, first: str = "", last: str = "") -> Iterator[Path]:
    """Yields an empty folder that becomes `target` if the block succeeds, and vanishes if not.

    Into a folder that exists, the files move one by one, from `first` to `last`.
    """
    try:
        in_place = target.is_dir()
        target.parent.mkdir(parents=True, exist_ok=True)
        with _scratch(target) as partial:
            yield partial
            if in_place:
                _move_files(partial, target, first, last)
            else:
                partial.rename(target)
    except OSError as error:
        raise ModelError(
            f"Cannot write {target}: {error.strerror or error}. Free some space or choose another folder "
            "(GENLOOP_CACHE moves the cache)."
        ) from error
