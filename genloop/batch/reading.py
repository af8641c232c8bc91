"""Reads JSONL, CSV or plain lines, a row at a time. A row that cannot be read becomes a row with an error."""

import csv
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TextIO

from genloop.errors import InputError

MAX_LINE = 16 << 20  # characters
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_HEADER_SEARCH = 20  # lines, for a header under a title
_TOO_LONG = "\0too long\n"


@dataclass(frozen=True)
class Row:
    index: int  # among the rows; a row's random numbers come from it
    line: int
    fields: dict[str, Any]
    error: str | None = None


def read_rows(path: Path, form: str | None = None) -> Iterator[Row]:
    with path.open("rb") as raw:
        head = raw.read(4)
    if head == b"PK\x03\x04" or head[:2] == b"\x1f\x8b":
        raise InputError(f"{path} is a spreadsheet or an archive. Save it as CSV or JSONL.")
    encoding, form = json.detect_encoding(head), form or _FORMATS.get(path.suffix.lower(), "lines")
    with path.open(encoding=encoding, errors="surrogateescape" if "8" in encoding else "surrogatepass") as file:
        reader = {"jsonl": _json_rows, "csv": _csv_rows, "lines": _plain_rows}[form]
        try:
            for index, (line, found) in enumerate(reader(_lines(file), path)):
                if isinstance(found, dict) and not _is_text(found):
                    found = "It is not UTF-8 or UTF-16 text. Save the file as UTF-8."
                yield Row(index, line, found) if isinstance(found, dict) else Row(index, line, {}, found)
        except UnicodeError as error:
            raise InputError(f"{path} ends in the middle of a character. Save it again, as UTF-8.") from error


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE + 1):
        if len(line) <= MAX_LINE:
            yield line.removeprefix("\ufeff")  # files that were joined keep their BOMs
            continue
        while line and not line.endswith("\n"):
            line = file.readline(MAX_LINE)
        yield _TOO_LONG


def _is_text(fields: dict[str, Any]) -> bool:
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return False
    return True


Found = Iterator[tuple[int, dict[str, Any] | str]]
_PAST_LIMIT = f"The line is longer than the limit of {MAX_LINE:,} characters."


def _plain_rows(lines: Iterator[str], path: Path) -> Found:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield number, _PAST_LIMIT if line == _TOO_LONG else {"prompt": line.rstrip("\n")}


def _json_rows(lines: Iterator[str], path: Path) -> Found:
    for number, line in enumerate(lines, 1):
        if number == 1 and line.lstrip().startswith("["):
            raise InputError(f"{path} is a JSON array. Write one object on each line, as `jq -c '.[]'` does.")
        if not line.strip():
            continue
        try:
            value = json.loads(line, parse_constant=_no_constant, parse_float=_finite)
        except (ValueError, RecursionError) as error:
            yield number, _PAST_LIMIT if line == _TOO_LONG else f"It is not valid JSON: {getattr(error, 'msg', error)}."
        else:
            yield number, value if isinstance(value, dict) else 'It is not a JSON object, such as {"prompt": "..."}.'


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that JSON has")


def _finite(text: str) -> float:
    return float(text) if math.isfinite(float(text)) else _no_constant(text)


def _csv_rows(lines: Iterator[str], path: Path) -> Found:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    skipped, delimiter, spaced, header = _find_header(lines, path)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        number = skipped + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, f"Lines {number} to {skipped + reader.line_num} are not valid CSV: {error}. Check the quotes."
            continue
        if any(_TOO_LONG.rstrip() in cell for cell in cells):
            yield number, _PAST_LIMIT
        elif any(cell.strip() for cell in cells[len(header) :]):
            yield number, f"It has {len(cells)} cells under {len(header)} columns. Quote text that holds {delimiter!r}."
        elif any(cell.strip() for cell in cells):
            pairs = enumerate(zip(header, cells, strict=False), 1)
            yield number, {name or f"column {place}": cell for place, (name, cell) in pairs if name or cell}


def _find_header(lines: Iterator[str], path: Path) -> tuple[int, str, bool, list[str]]:
    """The first line that names a prompt column, under whichever delimiter makes it do so.

    Also whether a space follows its delimiters: then one in a row is no part of the text.
    """
    for number, line in enumerate(itertools.islice(lines, _HEADER_SEARCH), 1):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if {"prompt", "messages"} & {name.lower() for name in names}:
                if repeated := next((name for name in names if name and names.count(name) > 1), None):
                    raise InputError(f"{path} has two columns named {repeated!r}. Rename one.")
                return number, delimiter, f"{delimiter} " in line, names
    raise InputError(
        f"{path} has no column named prompt. Add a header, or pass --format lines for a prompt on each line."
    )
