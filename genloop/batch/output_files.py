"""Checks a batch's output path, and keeps the hidden files beside it. docs/formats.md describes their content.

- `.NAME.lock` keeps a second run out.
- `.NAME.run` holds the settings that the output was begun with.
- `.NAME.retried` holds new lines for rows that had failed, until the output is rewritten with them in one move. Each
  entry names the line that it replaces by its digest, so it can be applied twice, and never applies to another output.
"""

import contextlib
import hashlib
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from genloop.errors import InputError
from genloop.storage.atomic import replacing

_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".feather", ".gz", ".zst", ".zip")

FORMAT = 2
_SINCE_FORMAT_2 = ("tokenizer", "template")

_RETRY_START = b'{"replaces": '


def real_path(path: Path) -> Path:
    """Resolves symbolic links, so that every name of an output has the same hidden files."""
    return Path(os.path.realpath(path))


def _hidden_file(output: Path, kind: str) -> Path:
    return output.with_name(f".{output.name}.{kind}")


def check_output(path: Path) -> bool:
    """Raises unless answers may go to `path`. Returns whether it holds some already."""
    head = b""
    if path.exists():
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Name a JSONL file, so that a run can resume.")
        with path.open("rb") as file:
            head = file.read(64)
    is_ours = head.removeprefix(b"\xef\xbb\xbf").startswith(b"{")
    if not is_ours and (str(path) == "-" or path.suffix.lower() in _OTHER_FORMATS):
        raise InputError(f"The output is a JSONL file, so it cannot be {path}. Name one such as answers.jsonl.")
    if head and not is_ours:
        raise not_an_answer(path, 1)
    if path.exists() and path.stat().st_nlink > 1:  # another name would have a lock and settings of its own
        raise InputError(
            f"{path} has a second name (a hard link), under which another run could write it. "
            "Remove that name, or choose another output."
        )
    return bool(head)


def not_an_answer(path: Path, line: int) -> InputError:
    return InputError(
        f"Line {line} of {path} is not the answer to this input's row. Choose another output, or remove that file."
    )


def _is_not_a_plain_file(hidden: Path) -> bool:
    """Whether a link, a folder or the like has this name."""
    return hidden.is_symlink() or (hidden.exists() and not hidden.is_file())


def _name_taken(hidden: Path) -> InputError:
    return InputError(f"A batch needs the name {hidden}, and another file has it. Move it, or choose another output.")


def _permissions(output: Path) -> int:
    """The mode for the hidden files. They hold a system message or answers, so they are as private as the output."""
    return stat.S_IMODE(output.stat().st_mode) & 0o666


@contextlib.contextmanager
def locked(output: Path) -> Iterator[None]:
    path = _hidden_file(output, "lock")
    with contextlib.suppress(FileNotFoundError):
        if _is_not_a_plain_file(path) or path.stat().st_size:  # locking would empty it
            raise _name_taken(path)
    lock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another run is writing {output}. Wait for it, or choose another output.") from error
    except OSError as error:
        raise InputError(f"Cannot write beside {output}: {error.strerror}. Choose another output.") from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
        lock.release()


@dataclass(frozen=True)
class RunFile:
    """The content of a `.run` file."""

    path: Path
    format: int
    settings: dict[str, Any]
    input: str | None  # the input file's name
    lenient_table: bool  # a batch that was begun in format 1 keeps that format's way to find a table's rows

    def changes(self, settings: dict[str, Any]) -> list[str]:
        """Describes each setting that differs from the recorded one."""
        unknown = _SINCE_FORMAT_2 if self.format == 1 else ()
        changes = []
        for name in self.settings | settings:
            earlier = _shown(self.settings.get(name))
            now = _shown(settings.get(name))
            if name not in unknown and earlier != now:
                changes.append(f"{name} was {earlier[:80]}, and is {now[:80]}")
        return changes


def _shown(value: Any) -> str:
    """Values are compared as JSON: a template can tell 1 from true, and one order of keys from another."""
    return "not set" if value is None else json.dumps(value)


def read_run_file(output: Path) -> RunFile | None:
    path = _hidden_file(real_path(output), "run")
    if not os.path.lexists(path):
        path = _hidden_file(output, "run")  # format 1 lay beside a link, not beside its target
    if _is_not_a_plain_file(path):
        raise _name_taken(path)
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format"] > FORMAT
        settings = {} if is_newer else dict(content["settings"])
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"The settings that {output} was begun with cannot be read. "
            f"Choose another output, or remove {path} to go on anyway."
        ) from error
    if is_newer:
        raise InputError(
            f"{output} was begun by a newer genloop: {path} has format {content['format']}, and this one reads up to "
            f"{FORMAT}. Upgrade genloop, or choose another output."
        )
    lenient_table = content["format"] == 1 or content.get("lenient_table") is True
    return RunFile(path, content["format"], settings, content.get("input"), lenient_table)


def write_run_file(output: Path, settings: dict[str, Any], source: str, lenient_table: bool) -> None:
    path = _hidden_file(real_path(output), "run")
    content = {"format": FORMAT, "input": source, "lenient_table": lenient_table, "settings": settings}
    with contextlib.suppress(OSError):  # there is none yet, or the disk has no modes
        path.chmod(_permissions(path) & _permissions(output))  # a replaced file keeps its mode
    with replacing(path) as partial:
        partial.touch(_permissions(output))
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def line_digest(line: bytes) -> str:
    return hashlib.sha256(line.strip()).hexdigest()[:32]


def note_retry(output: Path, replaced: str, line: bytes) -> None:
    """Appends to the `.retried` file: `line` is to replace the output's line whose digest is `replaced`."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags, _permissions(output))

    with open(_hidden_file(output, "retried"), "ab", opener=opener) as file:
        file.write(json.dumps({"replaces": replaced, "with": line.decode()}).encode() + b"\n")


def apply_retries(output: Path) -> None:
    """Rewrites the output with the `.retried` file's lines, and removes that file. The output is locked, not open."""
    path = _hidden_file(output, "retried")
    if _is_not_a_plain_file(path):
        raise _name_taken(path)
    if not path.exists():
        return
    with path.open("rb") as entries:
        offsets = _retry_offsets(entries, path)
        if _replaces_any_line(offsets, output):
            with replacing(output) as partial, output.open("rb") as old, partial.open("wb") as new:
                for line in old:
                    offset = offsets.get(line_digest(line))
                    if offset is None:
                        new.write(line)
                    else:
                        entries.seek(offset)
                        new.write(json.loads(entries.readline())["with"].encode())
    path.unlink()


def _replaces_any_line(offsets: dict[str, int], output: Path) -> bool:
    if not output.exists():
        return False
    with output.open("rb") as file:
        return any(line_digest(line) in offsets for line in file)


def _retry_offsets(entries: BinaryIO, path: Path) -> dict[str, int]:
    """Where each entry starts, by the digest of the line that it replaces."""
    offsets = {}
    offset = 0
    for entry in entries:
        if not entry.endswith(b"\n") and _RETRY_START.startswith(entry[: len(_RETRY_START)]):
            break  # a kill cut it off
        try:
            content = json.loads(entry)
            if not isinstance(content["with"], str):
                raise _name_taken(path)
            offsets[content["replaces"]] = offset
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise _name_taken(path) from error
        offset += len(entry)
    return offsets
