"""Reads CSV and TSV. A row that can be read in two ways gets an error, not a guess."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from genloop.batch.records import MAX_LINE, PAST_LIMIT, TOO_LONG, Record
from genloop.errors import InputError

_HEADER_SEARCH = 20  # lines
_QUOTE_IT = 'Put a cell that holds a " in quotes, and double each " in it.'
_NO_HEADER = re.compile(r'[\s,;|"]*|"?sep=.["\s,;]*')  # an empty row, or Excel's note of the delimiter


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    is_spaced: bool  # a space follows its delimiters, so one in a row is no part of the text


def table_records(lines: Iterator[str], path: Path, lenient: bool) -> Iterator[Record]:
    """A fault that leaves in doubt which lines are rows refuses the file, since mending it would move the later rows.

    `lenient` keeps the rows of a batch that was begun in format 1: it allows those faults, and lines above the header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    header = _find_header(lines, path, lenient)
    doubt = None
    for record, last in _records(lines, header):
        if doubt and not lenient:
            raise InputError(f"{path} cannot be split into rows. {doubt}")
        if not lenient and _repeats(header, record):
            raise InputError(f"Line {record.line} of {path} repeats the header. Remove that line.")
        if last > record.line and record.error and _QUOTE_IT in record.error:
            doubt = record.error
        yield record


def _records(lines: Iterator[str], header: _Header) -> Iterator[tuple[Record, int]]:
    """Each with the number of its last line."""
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
            yield Record(first, {}, f"{place} not valid CSV: {error}. {_QUOTE_IT}"), last
            continue
        last = header.line + reader.line_num
        if any(TOO_LONG.rstrip() in cell for cell in cells):
            yield Record(first, {}, PAST_LIMIT), last
        elif any(cell.strip() for cell in cells):
            pairs = enumerate(zip(header.names, cells, strict=False), 1)
            fields = {name or f"column {place}": cell for place, (name, cell) in pairs if name or cell}
            yield Record(first, fields, _fault(header, cells, first, last)), last


def _repeats(header: _Header, record: Record) -> bool:
    """As when files are joined. Under a single column, its name may well be a prompt."""
    names = [name for name in header.names if name]
    return len(names) > 1 and all(record.fields.get(name, "").strip("\ufeff \t") == name for name in names)


def _fault(header: _Header, cells: list[str], first: int, last: int) -> str | None:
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
    """Many programs write TSV with no quoting. Lines that together have one row's delimiters are not theirs."""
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
