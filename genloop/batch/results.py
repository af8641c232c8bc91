"""The output file: a JSON line for each row, in order. What it holds is the record of how far a run has got."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from genloop.batch.output_files import (
    apply_retries,
    check_output,
    line_digest,
    locked,
    not_an_answer,
    note_retry,
    read_run_file,
    real_path,
    write_run_file,
)
from genloop.batch.reading import Row
from genloop.errors import InputError

_RESULT_FIELDS = ("line", "text", "finish_reason", "new_tokens", "parsed", "error")


def carried_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A row's fields as the output repeats them. One that is named like a result's gets the prefix `input_`."""
    kept = {}
    for name, value in fields.items():
        free = name
        while free in _RESULT_FIELDS or (free != name and free in fields):
            free = f"input_{free}"
        kept[free] = value
    return kept


class Results:
    """An open output file. Nothing in it changes until all of it is known to belong to this input."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._real_path = real_path(path)
        self._run_file = read_run_file(path)
        self._failed: dict[int, str] = {}  # the rows that an earlier run failed, and their lines' digests
        self.count = 0  # lines in the file
        self.errors = 0  # those of them with an error
        self.first_error: str | None = None  # of this run

    def skip_done(self, rows: Iterator[Row], source: str = "") -> None:
        """Takes from `rows` those that have a line, and cuts off a line that a kill left unfinished.

        Each line must repeat its row's fields. A row that failed may have been corrected since, but only if something
        else shows that this is the input's output: a matching answer, or its name, `source`, in the `.run` file.
        """
        is_known = self._run_file is not None and self._run_file.input == source
        first_corrected = None  # the number of the first line whose failed row has changed
        end = 0  # in bytes, of the lines that are kept
        lacks_newline = False
        self._file.seek(0)
        for line in self._file:
            row = next(rows, None)
            record = _parsed(line)
            if row is not None and record is None and _is_unfinished(line, row):
                break
            if row is None or record is None or record["line"] != row.line:
                raise not_an_answer(self._path, self.count + 1)
            is_unchanged = _filled(carried_fields(row.fields)) == _filled(_inputs(record))
            if "error" in record:
                self._failed[row.index] = line_digest(line)
                is_still_unreadable = row.error is not None and not _inputs(record)
                if not is_unchanged and not is_still_unreadable and first_corrected is None:
                    first_corrected = self.count + 1
            elif is_unchanged:
                is_known = True
            else:
                raise not_an_answer(self._path, self.count + 1)
            end += len(line)
            lacks_newline = not line.endswith(b"\n")
            self.count += 1
        if first_corrected and not is_known:
            raise not_an_answer(self._path, first_corrected)
        self.errors = len(self._failed)
        size = self._file.seek(0, os.SEEK_END)
        if size > end:
            self._file.truncate(end)
        if lacks_newline:
            self._file.write(b"\n")

    def require_same_settings(self, settings: dict[str, Any], source: str, lenient_table: bool) -> None:
        """Refuses to go on with answers that had other settings, and notes these in the `.run` file."""
        has_answers = self.count > self.errors
        if self._run_file and has_answers:
            changes = self._run_file.changes(settings)
            if changes:
                raise InputError(
                    f"{self._path} was begun with other settings: {'; '.join(changes)}. "
                    f"Choose another output, or remove {self._run_file.path} to go on anyway."
                )
        write_run_file(self._path, settings, source, lenient_table)

    def unanswered(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Of all the input's rows, those that failed or have no line yet."""
        done = self.count
        return (row for row in rows if row.index >= done or row.index in self._failed)

    def write(self, row: Row, answer: dict[str, Any]) -> None:
        """Appends a new row's line. The line of a row that had failed waits in the `.retried` file."""
        line = _encoded({"line": row.line, **carried_fields(row.fields), **answer}) + b"\n"
        replaced = self._failed.pop(row.index, None)
        if replaced is None:
            self._file.write(line)
            self._file.flush()
            self.count += 1
        else:
            self.errors -= 1
            if line_digest(line) != replaced:
                note_retry(self._real_path, replaced, line)
        if "error" in answer:
            self.errors += 1
            self.first_error = self.first_error or f"line {row.line}: {answer['error']}"


def _encoded(record: dict[str, Any]) -> bytes:
    line = json.dumps(record, ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # some readers end a line at these
        line = line.replace(separator, f"\\u{ord(separator):04x}")
    return line.encode(errors="backslashreplace")  # a lone surrogate gets the escape that JSON has for it


def _parsed(line: bytes) -> dict[str, Any] | None:
    """The record, if the line is one that a batch writes."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(record, dict) and "line" in record and ("error" in record or "finish_reason" in record):
        return record
    return None


def _is_unfinished(line: bytes, row: Row) -> bool:
    """Whether this is the start of a line for this very row."""
    if line.endswith(b"\n"):
        return False
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(line)
        return False
    fields = carried_fields(row.fields)
    for record in ({**fields, "text": ""}, {**fields, "error": ""}, {"error": ""}):
        start = _encoded({"line": row.line, **record}).removesuffix(b'"}')
        if start.startswith(line[: len(start)]):
            return True
    return False


def _inputs(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _RESULT_FIELDS}


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that have a value. Only these are compared, so an empty column may be renamed between runs."""
    return {name: value for name, value in fields.items() if value is not None and value != ""}


@contextlib.contextmanager
def open_results(path: Path) -> Iterator[Results]:
    check_output(path)
    output = real_path(path)
    with locked(output):
        read_run_file(path)  # a newer format is refused before anything changes
        try:
            file = output.open("ab+")
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another output.") from error
        file.close()
        apply_retries(output)  # those of a run that was killed
        with output.open("ab+") as file:
            yield Results(file, path)
        apply_retries(output)
