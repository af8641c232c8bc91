"""The output file: a JSON line for each row, in order. What it holds is the only record of how far a run has got."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from genloop.atomic import replacing
from genloop.batch.reading import Row
from genloop.errors import InputError, ModelError
from genloop.files import read_json, write_json

_OURS = ("line", "text", "finish_reason", "new_tokens", "parsed", "error")
_BEGINNING = b'{"line": '


def carried(fields: dict[str, Any]) -> dict[str, Any]:
    """A row's fields. One that is named like a result's gets `input_` before its name."""
    kept = {}
    for name, value in fields.items():
        free = name
        while free in _OURS or (free != name and free in fields):
            free = f"input_{free}"
        kept[free] = value
    return kept


class Results:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self.count = self.errors = 0

    def skip_done(self, rows: Iterator[Row]) -> None:
        """Takes from `rows` those that the file has answered, and cuts off a line that a kill left unfinished."""
        self._file.seek(0)
        end = 0
        for line in self._file:
            if not line.endswith(b"\n") and _BEGINNING.startswith(line[: len(_BEGINNING)]):
                break
            row = next(rows, None)
            try:
                record = json.loads(line)
                matches = row and record["line"] == row.line and carried(row.fields) == _inputs(record)
            except (ValueError, KeyError, TypeError):
                matches = False
            if not matches:
                raise InputError(
                    f"Line {self.count + 1} of {self._path} is not the answer to this input's row. "
                    "Remove that file, or choose another output."
                )
            end, self.count, self.errors = end + len(line), self.count + 1, self.errors + ("error" in record)
        self._file.truncate(end)
        self._file.seek(end)

    def keep_to(self, settings: dict[str, Any]) -> None:
        """Refuses to go on with answers that had other settings. Those are noted in a hidden file beside the output."""
        note = self._path.with_name(f".{self._path.name}.run")
        if not (self.count and note.exists()):
            with replacing(note) as partial:
                write_json(partial, {"format": 1, "settings": settings})
            return
        remedy = f"Choose another output, or remove {note} to go on anyway."
        try:
            earlier = dict(read_json(note)["settings"])
        except (ModelError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"The settings that {self._path} was begun with cannot be read. {remedy}") from error
        if changes := [
            f"{name} was {_shown(earlier.get(name))}, and is {_shown(settings.get(name))}"
            for name in earlier | settings
            if earlier.get(name) != settings.get(name)
        ]:
            raise InputError(f"{self._path} was begun with other settings: {'; '.join(changes)}. {remedy}")

    def write(self, row: Row, answer: dict[str, Any]) -> None:
        line = json.dumps({"line": row.line, **carried(row.fields), **answer}, ensure_ascii=False)
        for separator in "\x85\u2028\u2029":  # some readers end a line at these
            line = line.replace(separator, f"\\u{ord(separator):04x}")
        self._file.write(line.encode() + b"\n")
        self._file.flush()
        self.count, self.errors = self.count + 1, self.errors + ("error" in answer)


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value)[:80]


def _inputs(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _OURS}


@contextlib.contextmanager
def open_results(path: Path) -> Iterator[Results]:
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another run is writing {path}. Wait for it, or choose another output.") from error
    try:
        with path.open("ab+") as file:
            yield Results(file, path)
    finally:
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
