"""The output file: a JSON line for each row, in order. What it holds is the record of how far a run has got."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from genloop.batch.output_files import check_output, locked, not_an_answer, real_path
from genloop.batch.reading import Row
from genloop.batch.retries import apply_retries, line_digest, note_retry
from genloop.batch.run_file import read_run_file, write_run_file
from genloop.errors import InputError

_OURS = ("line", "text", "finish_reason", "new_tokens", "parsed", "error")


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
    """Nothing in the file changes until all of it is known to belong to this input."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._real_path = real_path(path)
        self._begun = read_run_file(path)
        self._failed: dict[int, str] = {}  # the rows that an earlier run failed, and their lines' digests
        self.count = 0  # lines in the file
        self.errors = 0  # those of them with an error
        self.first_error: str | None = None  # of this run

    def skip_done(self, rows: Iterator[Row], source: str = "") -> None:
        """Takes from `rows` those that have a line, and cuts off a line that a kill left unfinished.

        A row that failed may have been corrected since, if an answer or the input's name, `source`, shows whose
        output this is.
        """
        is_known = self._begun is not None and self._begun.input == source
        first_corrected = None
        end = 0
        lacks_newline = False
        self._file.seek(0)
        for line in self._file:
            row = next(rows, None)
            record = _parsed(line)
            if row is not None and record is None and _is_unfinished(line, row):
                break
            if row is None or record is None or record["line"] != row.line:
                raise not_an_answer(self._path, self.count + 1)
            is_unchanged = _filled(carried(row.fields)) == _filled(_inputs(record))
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
        if self._file.seek(0, 2) > end:
            self._file.truncate(end)
        if lacks_newline:
            self._file.write(b"\n")

    def keep_to(self, settings: dict[str, Any], source: str, lenient_table: bool) -> None:
        """Refuses to go on with answers that had other settings, and notes these in the `.run` file."""
        has_answers = self.count > self.errors
        if self._begun and has_answers and (changes := self._begun.changes(settings)):
            raise InputError(
                f"{self._path} was begun with other settings: {'; '.join(changes)}. "
                f"Choose another output, or remove {self._begun.path} to go on anyway."
            )
        write_run_file(self._path, settings, source, lenient_table)

    def unanswered(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Of all the input's rows, those that failed or have no line yet."""
        done = self.count
        return (row for row in rows if row.index >= done or row.index in self._failed)

    def write(self, row: Row, answer: dict[str, Any]) -> None:
        line = _encoded({"line": row.line, **carried(row.fields), **answer}) + b"\n"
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
    fields = carried(row.fields)
    for record in ({**fields, "text": ""}, {**fields, "error": ""}, {"error": ""}):
        start = _encoded({"line": row.line, **record}).removesuffix(b'"}')
        if start.startswith(line[: len(start)]):
            return True
    return False


def _inputs(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _OURS}


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    """Empty cells do not count, so a column may be renamed while no answered row has a value in it."""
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
