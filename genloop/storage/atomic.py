"""Writing files and folders so that they appear whole, and so that a killed writer leaves nothing in the way."""

import contextlib
import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

# On Windows, a file would keep a private folder's permissions after it has moved out.
PRIVATE = 0o777 if sys.platform == "win32" else 0o700
_PATIENCE = 5.0 if sys.platform == "win32" else 0.0  # seconds

T = TypeVar("T")


def patiently(action: Callable[[], T]) -> T:
    """Repeats an action on a file for as long as Windows refuses it, up to a few seconds.

    Windows moves nothing that is open, and opens nothing that is being moved. Virus scanners open every new file.
    """
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(0.005)
    return action()


def move(source: Path, target: Path) -> Path:
    """Renames a file or folder in one step, over any file that has that name."""
    try:
        patiently(lambda: source.replace(target))
    except PermissionError as error:
        if sys.platform != "win32":
            raise
        cause = "access is denied; if a program has it open, close that program"
        raise PermissionError(errno.EACCES, cause, str(target)) from error
    return target


@contextlib.contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A private folder that starts empty and vanishes at the end. The caller holds a lock on its name."""
    shutil.rmtree(folder, ignore_errors=True)  # what a killed writer left
    try:
        folder.mkdir(PRIVATE)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def scratch_paths(target: Path) -> tuple[Path, Path]:
    """The hidden folder and the lock that a writer of `target` keeps beside it."""
    stem = f".{target.name[:50]}.genloop"
    return target.parent / f"{stem}.partial", target.parent / f"{stem}.lock"


@contextlib.contextmanager
def writing(target: Path) -> Iterator[Path]:
    """A scratch folder beside `target`. Writers of one target take turns."""
    from filelock import FileLock

    folder, lock = scratch_paths(target)
    target.parent.stat()  # raises if the folder is missing, which FileLock would create
    with FileLock(lock):
        try:
            with scratch(folder):
                yield folder
        finally:
            # A waiting writer's FileLock notices that its file is gone. On Windows, releasing the lock removes it.
            with contextlib.suppress(OSError):
                lock.unlink()


def sync(path: Path) -> None:
    """Waits until a file's content is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path whose file takes the place, mode and owner of `target` if the block succeeds.

    A link is written through. A target that is read-only, or no regular file, raises an OSError before the block.
    """
    _replaceable(target)  # checked before links are resolved, since a link to a pipe resolves to no path
    target = Path(os.path.realpath(target))
    with writing(target) as folder:
        partial = folder / "file"
        yield partial
        sync(partial)
        if old := _replaceable(target):
            _copy_owner_and_mode(old, partial)
        move(partial, target)


def _copy_owner_and_mode(old: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # the group by itself, which any of its members may set
            os.chown(path, -1, old.st_gid)
        with contextlib.suppress(OSError):  # only root may change the owner
            os.chown(path, old.st_uid, old.st_gid)
    with contextlib.suppress(OSError):  # a disk without modes
        path.chmod(old.st_mode & 0o777)


def _replaceable(target: Path) -> os.stat_result | None:
    """The status of the existing file, if any. Raises if that is read-only, which would not stop a rename."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file", str(target))
    if not status.st_mode & stat.S_IWUSR or not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only", str(target))
    return status
