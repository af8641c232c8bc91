"""Reads a batch's input, a row at a time: JSONL, CSV, TSV or plain lines.

A row that cannot be read, or that can be read in two ways, becomes a row with an error. "Format 1" is the older version
of the `.run` file (see output_files.py). A batch that was begun in it resumes under that version's more lenient rules.
"""

import codecs
import csv
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TextIO

from genloop.errors import InputError

MAX_LINE = 16 << 20  # characters
MAX_DEPTH = 256  # lists and objects inside one another; well within what Python's recursion allows
_TOO_LONG = "\0too long\n"  # stands for a line past the limit
_PAST_LIMIT = f"The line is longer than the limit of {MAX_LINE:,} characters."

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")  # zip, gzip, and the older Office files

_HEADER_SEARCH = 20  # lines
_QUOTE_IT = 'Put a cell that holds a " in quotes, and double each " in it.'
_NO_HEADER = re.compile(r'[\s,;|"]*|"?sep=.["\s,;]*')  # an empty row, or Excel's note of the delimiter


@dataclass(frozen=True)
class _Record:
    """A row as one format's reader gives it. With an error it still has the fields that could be read."""

    line: int
    fields: dict[str, Any]
    error: str | None = None


def parse_json(subject: str, text: str, members: Callable[[list[tuple[str, Any]]], Any] | None = None) -> Any:
    """Strict JSON: no NaN, no infinity and no deep nesting. `members` is json's `object_pairs_hook`."""
    too_deep = f"{subject} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
    try:
        value = json.loads(text, parse_constant=_no_constant, parse_float=_finite, object_pairs_hook=members)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"{subject} is not valid JSON: {error}.") from error
    if _depth(value) > MAX_DEPTH:
        raise InputError(too_deep)
    return value


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that JSON has")


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        _no_constant(text)
    return number


def _depth(value: Any) -> int:
    depth = 0
    level = [value]
    while containers := [each for each in level if isinstance(each, list | dict)]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth


@dataclass(frozen=True)
class Row:
    index: int  # counts rows from 0, and selects the row's stream of random numbers
    line: int  # where it starts in the file, from 1
    fields: dict[str, Any]
    error: str | None = None
    is_tabular: bool = False  # a table's cells spell their lists as JSON
    is_lenient: bool = False  # its batch was begun in format 1, which had fewer options and no check for misspelt ones


def read_rows(
    path: Path, form: str | None = None, encoding: str | None = None, *, lenient_table: bool = False
) -> Iterator[Row]:
    """`encoding` is a codec's canonical name. `lenient_table` is for a batch that was begun in format 1."""
    with path.open("rb") as raw:
        head = raw.read(4)
    if head.startswith(_ARCHIVES):
        raise InputError(f"{path} is a spreadsheet or an archive. Save it as CSV or JSONL.")
    refuse_other_bom(str(path), head, encoding)
    form = form or _FORMATS.get(path.suffix.lower(), "lines")
    codec = encoding or json.detect_encoding(head)
    # Bytes that cannot be decoded become lone surrogates, so that they fail only their own row.
    errors = "surrogatepass" if codec.startswith(("utf-16", "utf-32")) else "surrogateescape"
    with path.open(encoding=codec, errors=errors) as file:
        if form == "csv":
            records = _table_records(_lines(file), path, lenient_table)
        elif form == "jsonl":
            records = _json_records(_lines(file), path)
        else:
            records = _plain_records(_lines(file), encoding)
        try:
            for index, record in enumerate(records):
                if _is_text(record.fields):
                    yield Row(index, record.line, record.fields, record.error, form == "csv", lenient_table)
                else:
                    yield Row(index, record.line, {}, not_text("It", encoding))
        except UnicodeError as error:
            raise InputError(not_text(str(path), encoding)) from error


def refuse_other_bom(subject: str, head: bytes, encoding: str | None) -> None:
    """A single-byte encoding would read any BOM, and all that follows it, as other characters."""
    marked = json.detect_encoding(head) if head.startswith(_BOMS) else None
    if encoding and marked and encoding[:5] != marked[:5]:
        name = marked.removesuffix("-sig").upper()
        raise InputError(f"{subject} is marked as {name}, not {encoding}. Leave out --encoding.")


def not_text(subject: str, encoding: str | None) -> str:
    return (
        f"{subject} is not {encoding or 'UTF-8'} text. Save the file as UTF-8, or name its encoding, "
        "as in --encoding cp1252."
    )


def _lines(file: TextIO) -> Iterator[str]:
    """The file's lines, without BOMs. A line past the limit is skipped over, and yields `_TOO_LONG`."""
    if file.read(1) != "\ufeff":  # a named encoding, such as utf-8, leaves the BOM in
        file.seek(0)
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


def _plain_records(lines: Iterator[str], encoding: str | None) -> Iterator[_Record]:
    for number, line in enumerate(lines, 1):
        if line == _TOO_LONG:
            yield _Record(number, {}, _PAST_LIMIT)
        elif line.strip():
            error = not_text("It holds a NUL, so it", encoding) if "\0" in line else None  # as UTF-16 with no BOM does
            yield _Record(number, {"prompt": line.rstrip("\n")}, error)


def _json_records(lines: Iterator[str], path: Path) -> Iterator[_Record]:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for place, (number, line) in enumerate(filled):
        if place == 0 and line.lstrip().startswith("["):
            raise InputError(f"{path} is a JSON array. Write one object on each line, as `jq -c '.[]'` does.")
        yield _Record(number, {}, _PAST_LIMIT) if line == _TOO_LONG else _json_record(number, line)


def _json_record(number: int, line: str) -> _Record:
    repeated: list[str] = []

    def members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in pairs:
            if name in found and found[name] != value:
                repeated.append(name)
            found[name] = value
        return found

    try:
        fields = parse_json("It", line, members)
    except InputError as error:
        return _Record(number, {}, str(error))
    if not isinstance(fields, dict):
        return _Record(number, {}, 'It is not a JSON object, such as {"prompt": "..."}.')
    return _Record(number, fields, f"It has two values for {repeated[0]!r}. Remove one." if repeated else None)


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    is_spaced: bool  # a space follows its delimiters, so one in a row is no part of the text


def _table_records(lines: Iterator[str], path: Path, lenient: bool) -> Iterator[_Record]:
    """The rows of a CSV or TSV file. If it is unclear which lines are rows, the whole file is refused.

    Correcting such a fault would renumber the later rows, so the run could not resume. `lenient` keeps the rows of a
    batch that was begun in format 1: it allows those faults, and lines above the header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    header = _find_header(lines, path, lenient)
    doubt = None  # the error of a row of several lines with a stray quote. It refuses the file if another row follows
    for record, last in _csv_records(lines, header):
        if doubt and not lenient:
            raise InputError(f"{path} cannot be split into rows. {doubt}")
        if not lenient and _repeats_header(header, record):
            raise InputError(f"Line {record.line} of {path} repeats the header. Remove that line.")
        if last > record.line and record.error and _QUOTE_IT in record.error:
            doubt = record.error
        yield record


def _csv_records(lines: Iterator[str], header: _Header) -> Iterator[tuple[_Record, int]]:
    """Yields each record with the number of its last line, since a quoted cell may span lines."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    while True:
        first = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = header.line + reader.line_num
            place = f"Line {first} is" if first == last else f"Lines {first} to {last} are"
            yield _Record(first, {}, f"{place} not valid CSV: {error}. {_QUOTE_IT}"), last
            continue
        last = header.line + reader.line_num
        if any(_TOO_LONG.rstrip() in cell for cell in cells):
            yield _Record(first, {}, _PAST_LIMIT), last
        elif any(cell.strip() for cell in cells):
            fields = {}
            for number, (name, cell) in enumerate(zip(header.names, cells, strict=False), 1):
                if name or cell:
                    fields[name or f"column {number}"] = cell
            yield _Record(first, fields, _ambiguity(header, cells, first, last)), last


def _repeats_header(header: _Header, record: _Record) -> bool:
    """Whether the row is the header again, as in joined files. With one column, its name may well be a prompt."""
    names = [name for name in header.names if name]
    return len(names) > 1 and all(record.fields.get(name, "").strip("\ufeff \t") == name for name in names)


def _ambiguity(header: _Header, cells: list[str], first: int, last: int) -> str | None:
    """Why these cells, from these lines, may not be what their writer meant."""
    names = header.names
    if last > first and header.delimiter in "\t|" and not _is_one_row(header, cells):
        return (
            f"A quote opens on line {first} and closes on line {last}, so these may be one row or several. "
            f"{_QUOTE_IT} If they are one row, save the file as CSV or JSONL."
        )
    remedy = f"Quote text that holds {header.delimiter!r}"
    if len(cells) > len(names):
        return f"It has {len(cells)} cells under {len(names)} columns. {remedy}."
    first_named = next(place for place, name in enumerate(names) if name)  # pandas' index comes before it
    for place in range(first_named, len(cells)):
        if cells[place].strip() and not names[place]:
            return f"Column {place + 1} has no name, and holds {cells[place][:40]!r}. {remedy}, or name the column."
    return None


def _is_one_row(header: _Header, cells: list[str]) -> bool:
    """Whether cells that span lines are surely one row. Many programs write TSV unquoted, with quotes as plain text."""
    is_complete = 1 < len(cells) == len(header.names)
    return is_complete and not any("\n" in cell and header.delimiter in cell for cell in cells)


def _find_header(lines: Iterator[str], path: Path, search: bool) -> _Header:
    """The first row that is not empty. With `search`, the first that names a prompt, as in a batch of format 1."""
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    filled = ((number, line) for number, line in enumerate(lines, 1) if not _NO_HEADER.fullmatch(line))
    remedy = "Add a header, or pass --format lines for a prompt on each line."
    for place, (number, line) in enumerate(itertools.islice(filled, _HEADER_SEARCH)):
        header = _header_in(line, number, delimiters, search)
        if header is None:
            continue
        if place > 0 and not search:
            remedy = f"Its first row must be the header. If line {number} is, empty the lines above it."
            break
        seen = set[str]()
        for name in filter(None, header.names):
            if name in seen:
                raise InputError(f"{path} has two columns named {name!r}. Rename one.")
            seen.add(name)
        return header
    raise InputError(f"{path} has no column named prompt. {remedy}")


def _header_in(line: str, number: int, delimiters: str, search: bool) -> _Header | None:
    """The line as a header, under whichever delimiter gives it a column of prompts."""
    outside_quotes = line if search else re.sub(r'"[^"]*"', '""', line)
    for delimiter in delimiters:
        names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        if {"prompt", "messages"} & {name.lower() for name in names}:
            return _Header(number, names, delimiter, f"{delimiter} " in outside_quotes)
    return None
