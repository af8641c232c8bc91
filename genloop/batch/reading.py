"""Reads JSONL, CSV or plain lines, a row at a time. A row that cannot be read becomes a row with an error."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from genloop.batch.records import MAX_LINE, PAST_LIMIT, TOO_LONG, Record, parse_json
from genloop.batch.tables import table_records
from genloop.errors import InputError

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")  # zip, gzip, and the older Office files


@dataclass(frozen=True)
class Row:
    index: int  # among the rows; a row's random numbers come from it
    line: int
    fields: dict[str, Any]
    error: str | None = None
    is_tabular: bool = False  # a table's cells spell their lists as JSON
    is_lenient: bool = False  # its batch was begun in format 1, which knew fewer options and let other fields be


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
            records = table_records(_lines(file), path, lenient_table)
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
    if file.read(1) != "\ufeff":  # a named encoding, such as utf-8, leaves the BOM in
        file.seek(0)
    while line := file.readline(MAX_LINE + 1):
        if len(line) <= MAX_LINE:
            yield line.removeprefix("\ufeff")  # files that were joined keep their BOMs
            continue
        while line and not line.endswith("\n"):
            line = file.readline(MAX_LINE)
        yield TOO_LONG


def _is_text(fields: dict[str, Any]) -> bool:
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return False
    return True


def _plain_records(lines: Iterator[str], encoding: str | None) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line == TOO_LONG:
            yield Record(number, {}, PAST_LIMIT)
        elif line.strip():
            error = not_text("It holds a NUL, so it", encoding) if "\0" in line else None  # as UTF-16 with no BOM does
            yield Record(number, {"prompt": line.rstrip("\n")}, error)


def _json_records(lines: Iterator[str], path: Path) -> Iterator[Record]:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for place, (number, line) in enumerate(filled):
        if place == 0 and line.lstrip().startswith("["):
            raise InputError(f"{path} is a JSON array. Write one object on each line, as `jq -c '.[]'` does.")
        yield Record(number, {}, PAST_LIMIT) if line == TOO_LONG else _json_record(number, line)


def _json_record(number: int, line: str) -> Record:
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
        return Record(number, {}, str(error))
    if not isinstance(fields, dict):
        return Record(number, {}, 'It is not a JSON object, such as {"prompt": "..."}.')
    return Record(number, fields, f"It has two values for {repeated[0]!r}. Remove one." if repeated else None)
