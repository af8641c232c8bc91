"""Writing files and folders so that they appear whole, and so that a killed writer leaves nothing in the way."""

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

# On Windows, a file would keep a private folder's permissions after it has moved out.
PRIVATE = 0o777 if sys.platform == "win32" else 0o700


@contextlib.contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A private folder that starts empty and vanishes at the end. The caller holds a lock on its name."""
    shutil.rmtree(folder, ignore_errors=True)  # a killed writer's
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
    target.parent.stat()  # the lock would make a missing folder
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
    _replaceable(target)  # before links are resolved: one to a pipe resolves to no path
    target = Path(os.path.realpath(target))
    with writing(target) as folder:
        partial = folder / "file"
        yield partial
        sync(partial)
        if old := _replaceable(target):
            if sys.platform != "win32":
                for owner in (-1, old.st_uid):
                    with contextlib.suppress(OSError):  # only root may give a file away
                        os.chown(partial, owner, old.st_gid)
            with contextlib.suppress(OSError):  # a disk without modes
                partial.chmod(old.st_mode & 0o777)
        partial.replace(target)


def _replaceable(target: Path) -> os.stat_result | None:
    """The status of the file that is there, if any. A rename would ask only for the folder's permission."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file", str(target))
    if not status.st_mode & stat.S_IWUSR or not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only", str(target))
    return status
