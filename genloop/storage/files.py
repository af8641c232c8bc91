"""Reads a model's text and JSON files, and turns failures of the disk into errors that give the remedy."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from genloop.errors import DeviceError, ModelError
from genloop.storage.watching import note

_LFS_POINTER = b"version https://git-lfs"
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENOLCK)  # no read causes these


def kernel_sources(kind: str) -> Path:
    """kernels/cpu or kernels/cuda: inside an installed package, or beside it in a working copy."""
    package = Path(__file__).parents[1]
    installed = package / "_kernels" / kind
    return installed if installed.is_dir() else package.parent / "kernels" / kind


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a BOM, as text with LF line ends."""
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")


def require_file(path: Path) -> None:
    """Raises unless `path` is a readable file that holds real content."""
    note(path)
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
    """An integer too large for a float reads as infinity, which every check of a number refuses."""
    return int(digits) if len(digits) < 309 else float(digits)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """A JSON object from a model's folder. An optional file that is absent reads as empty."""
    note(path)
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


@contextlib.contextmanager
def explaining_failures(target: Path, remedy: str) -> Iterator[None]:
    """Explains the OS and memory errors of a block that reads a model and writes under `target`."""
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, MemoryError) or error.errno == errno.ENOMEM:
            raise DeviceError(
                "Out of memory while reading the model. Free some, or use a smaller model or precision."
            ) from error
        cause = error.strerror or error
        if error.errno in _DISK_ERRORS:
            raise ModelError(f"Cannot write to {target}: {cause}. Free some space there, or {remedy}.") from error
        if not isinstance(error.filename, str | Path):
            raise ModelError(f"Reading the model or writing to {target} failed: {cause}. Check both.") from error
        path = Path(error.filename)
        if path.is_relative_to(target) or target.is_relative_to(path):
            raise ModelError(f"Cannot write to {target}: {cause}. Check that folder, or {remedy}.") from error
        raise ModelError(f"{path} cannot be read: {cause}. Check that file.") from error
