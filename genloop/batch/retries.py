"""New lines for rows that had failed. They wait in a hidden file until the output is rewritten with them, in one move.

Each entry is a JSON line that names, by its digest, the line that it `replaces`. So an entry can be applied twice, and
never applies to another output.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import BinaryIO

from genloop.batch.output_files import beside, in_the_way, is_foreign, permissions
from genloop.storage.atomic import replacing

_BEGINNING = b'{"replaces": '


def line_digest(line: bytes) -> str:
    return hashlib.sha256(line.strip()).hexdigest()[:32]


def note_retry(output: Path, replaced: str, line: bytes) -> None:
    def opener(name: str, flags: int) -> int:
        return os.open(name, flags, permissions(output))

    with open(beside(output, "retried"), "ab", opener=opener) as file:
        file.write(json.dumps({"replaces": replaced, "with": line.decode()}).encode() + b"\n")


def apply_retries(output: Path) -> None:
    """The output must be locked, and not open."""
    path = beside(output, "retried")
    if is_foreign(path):
        raise in_the_way(path)
    if not path.exists():
        return
    with path.open("rb") as entries:
        offsets = _offsets(entries, path)
        if _applies(offsets, output):
            with replacing(output) as partial, output.open("rb") as old, partial.open("wb") as new:
                for line in old:
                    offset = offsets.get(line_digest(line))
                    if offset is None:
                        new.write(line)
                    else:
                        entries.seek(offset)
                        new.write(json.loads(entries.readline())["with"].encode())
    path.unlink()


def _applies(offsets: dict[str, int], output: Path) -> bool:
    if not output.exists():
        return False
    with output.open("rb") as file:
        return any(line_digest(line) in offsets for line in file)


def _offsets(entries: BinaryIO, path: Path) -> dict[str, int]:
    """Where each entry starts, by the digest of the line that it replaces."""
    offsets = {}
    offset = 0
    for entry in entries:
        if not entry.endswith(b"\n") and _BEGINNING.startswith(entry[: len(_BEGINNING)]):
            break  # a kill cut it off
        try:
            content = json.loads(entry)
            if not isinstance(content["with"], str):
                raise in_the_way(path)
            offsets[content["replaces"]] = offset
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise in_the_way(path) from error
        offset += len(entry)
    return offsets
