"""Checksums of whole files. A large file's is kept with its path and stamp, so that it is read only once."""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from genloop.storage import roots
from genloop.storage.watching import stamp

_KIND = "checksums"
_WORTH_KEEPING = 1 << 18  # bytes


def sha256(path: Path) -> str:
    """Tells a file from any other."""
    return str(_remembered(path, "sha256", read_sha256))


def crc32(path: Path) -> int:
    """Tells a file from a damaged copy of it."""
    return int(_remembered(path, "crc32", read_crc32))


def read_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def _remembered(path: Path, algorithm: str, read: Callable[[Path], Any]) -> Any:
    if path.stat().st_size < _WORTH_KEEPING:
        return read(path)
    before = stamp(path)
    name = f"{hashlib.sha256(bytes(path.absolute())).hexdigest()[:32]}.{algorithm}"
    for root in roots.all_roots():
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # absent, or half written
            record = json.loads((root / _KIND / name).read_bytes())
            if record["stamp"] == before:
                return record[algorithm]
        with contextlib.suppress(OSError):  # such as a full disk, after which the file is read again
            if roots.make_writable(root, _KIND):
                break
    else:
        return read(path)
    checksum = read(path)
    if stamp(path) == before:
        with contextlib.suppress(OSError), open(root / _KIND / name, "wb", opener=_private) as file:
            file.write(json.dumps({"stamp": before, algorithm: checksum}).encode())
    return checksum


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
