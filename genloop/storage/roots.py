"""Where the disk cache is, and which folders stand in for one that is read-only."""

import contextlib
import contextvars
import errno
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

from genloop.errors import ModelError
from genloop.storage.atomic import PRIVATE

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_cache_dir: contextvars.ContextVar[Path | None] = contextvars.ContextVar("cache_dir", default=None)


@contextlib.contextmanager
def using(cache_dir: Path | None) -> Iterator[None]:
    """Within the block, this thread's cache is in that folder. With None, the environment says where it is."""
    outer = _cache_dir.get()
    try:
        _cache_dir.set(None if cache_dir is None else cache_dir.absolute())
        yield
    finally:
        _cache_dir.set(outer)


def with_this_cache(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For what a model does after its load: the function uses the present cache, whenever it is called."""
    return using(_cache_dir.get())(function)


def cache_root() -> Path:
    chosen = _cache_dir.get() or os.environ.get("GENLOOP_CACHE")
    root = Path(chosen) if chosen else _users_root()
    try:
        return root.expanduser().absolute()
    except RuntimeError as error:
        raise ModelError(
            f"There is no home folder for the cache in {root}. Set HOME, or set GENLOOP_CACHE to a writable folder."
        ) from error


def all_roots() -> Iterator[Path]:
    """The cache, and then its stand-ins: the user's own cache, and one among the temporary files."""
    root = cache_root()
    yield root
    with contextlib.suppress(RuntimeError):  # there is no home folder
        if (users := _users_root().expanduser().absolute()) != root:
            yield users
    if temporary := _temporary_root():
        yield temporary


def make_writable(root: Path, kind: str) -> bool:
    """Makes the folder for that kind of entry. False if the disk or the permissions forbid writing there.

    Only an attempt can tell: `os.access` ignores the permissions on Windows.
    """
    probe = root / kind / f".{os.urandom(8).hex()}.probe"
    try:
        root.mkdir(PRIVATE, parents=True, exist_ok=True)
        probe.parent.mkdir(PRIVATE, exist_ok=True)
        probe.mkdir()
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return False
        raise
    with contextlib.suppress(OSError):
        probe.rmdir()
    return True


def _users_root() -> Path:
    return Path(
        os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME") or "~/.cache", "genloop"
    )


def _temporary_root() -> Path | None:
    """None unless it is this user's alone: anyone may make a folder of that name, and entries can hold code."""
    try:
        if sys.platform == "win32":  # each user has a temporary folder
            return Path(tempfile.gettempdir(), "genloop-cache")
        root = Path(tempfile.gettempdir(), f"genloop-cache-{os.geteuid()}")
        root.mkdir(PRIVATE, exist_ok=True)
        status = root.lstat()
    except OSError:
        return None
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return root if is_private else None
