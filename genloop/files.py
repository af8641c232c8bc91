"""Reading the files that people have, and writing ours atomically."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from genloop.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"


def kernel_sources(kind: str) -> Path:
    """kernels/cpu or kernels/cuda: inside an installed package, or beside it in a working copy."""
    package = Path(__file__).parent
    installed = package / "_kernels" / kind
    return installed if installed.is_dir() else package.parent / "kernels" / kind


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a BOM, as text with LF line ends."""
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")


def require_file(path: Path) -> None:
    """Raises unless `path` is a readable file that holds real content."""
    try:
        with path.open("rb") as file:
            head = file.read(len(_LFS_POINTER))
    except FileNotFoundError as error:
        raise ModelError(f"{path} is missing. Download or export the model again.") from error
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:  # a config can name anything
        raise ModelError(f"{str(path)!a} is not a possible file name. Export the model again.") from error
    if head == _LFS_POINTER:
        raise ModelError(f"{path} is a git-LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def damaged(path: Path, cause: object) -> ModelError:
    return ModelError(f"{path} is damaged: {str(cause).rstrip('.')}. Download or export the model again.")


def read_text(path: Path) -> str:
    """A text file of a model."""
    require_file(path)
    try:
        return decode_text(path.read_bytes())
    except UnicodeDecodeError as error:
        raise damaged(path, f"it is not UTF-8 or UTF-16 text (byte {error.start})") from error


def _integer(digits: str) -> int | float:
    """One that no float can hold reads as infinity, which every check of a number refuses."""
    return int(digits) if len(digits) < 309 else float(digits)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """A JSON object from a model's folder. An optional file that is absent reads as empty."""
    if optional and not os.path.lexists(path):
        return {}
    try:
        value = json.loads(read_text(path), parse_int=_integer)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise damaged(path, "it does not hold a JSON object")
    return value


def positive_setting(config: dict[str, Any], key: str, path: Path, default: int | None = None) -> int:
    """A size from the config that was read from `path`."""
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value <= 0:
        raise damaged(path, f"{key} must be a positive integer, not {value!r}")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _scratch_home(target: Path) -> Path:
    """An existing folder is filled, not replaced: it may be the working folder, or a mount."""
    return (target if target.is_dir() else target.parent) / f".{target.name[:50]}.partial"


def is_empty_folder(path: Path) -> bool:
    """What a killed process left there does not count."""
    return path.is_dir() and all(each == _scratch_home(path) for each in path.iterdir())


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

    for name in {path.stem for path in home.glob("*")}:
        with contextlib.suppress(*unlockable):
            (lock := FileLock(home / f"{name}.lock")).acquire(timeout=0)
            remove(name, lock)
    name = os.urandom(4).hex()
    lock = FileLock(home / f"{name}.lock")
    try:
        while not (home / name).is_dir():
            with contextlib.suppress(FileExistsError):
                home.mkdir()
            with contextlib.suppress(*unlockable):
                lock.acquire(timeout=1)
            try:
                (home / name).mkdir()
            except FileNotFoundError:  # another writer has just tidied up
                if home.is_symlink():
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
                for path in sorted(partial.iterdir(), key=lambda path: (path.name != first, path.name == last)):
                    path.replace(target / path.name)
            else:
                partial.rename(target)
    except OSError as error:
        raise ModelError(
            f"Cannot write {target}: {error.strerror or error}. Free some space or choose another folder "
            "(GENLOOP_CACHE moves the cache)."
        ) from error
