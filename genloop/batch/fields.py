"""Interprets a row's fields: which of them are options, the values that their text stands for, and its images."""

import contextlib
import difflib
import functools
import json
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from genloop.batch.reading import parse_json
from genloop.errors import InputError
from genloop.vision.messages import IMAGE_OPTIONS, SOURCE_KEYS, image_list, is_url

IMAGE_COLUMNS = ("image", "images")

_INTEGERS = ("max_tokens", "min_tokens", "top_k", "seed", *IMAGE_OPTIONS)
_NUMBERS = ("temperature", "top_p", "min_p", "repetition_penalty")
_SWITCHES = ("add_generation_prompt", "continue_final_message")
_JSON = ("messages", "json_schema", "tools", "chat_template_kwargs")
TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs", *_SWITCHES)
OPTIONS = (*_INTEGERS, *_NUMBERS, "stop", "system", "regex", "json_schema", *TEMPLATE_OPTIONS)
_COLUMNS = ("prompt", "messages", *IMAGE_COLUMNS, *OPTIONS)

# What other runtimes call these options.
_OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "max_length": "max_tokens",
    "frequency_penalty": "repetition_penalty",
    "presence_penalty": "repetition_penalty",
    "prefill": "continue_final_message",
    "response_format": "json_schema",
    "stops": "stop",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "stop_token_ids": "stop",
    "system_prompt": "system",
    "enable_thinking": "chat_template_kwargs",
}
_TRUTH = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_INTEGER = re.compile(r"([+-]?\d{1,100})(?:[.,]0|\.00)?")
_SCIENTIFIC = re.compile(r"\d[.,]\d{1,30}[eE]\+?\d{1,2}")
_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # 1,200 is 1200 or 1.2, depending on the locale


def row_images(fields: Mapping[str, Any], folder: Path) -> list[Any]:
    """Each column holds one image or a list, which in a CSV cell is written as JSON."""
    images = []
    for name in IMAGE_COLUMNS:
        for image in image_list(_listed(fields.get(name))):
            images.append(_image_path(image, folder))
    return images


def with_image_paths(messages: list[Any], folder: Path) -> tuple[list[Any], bool]:
    """The messages with their images' paths resolved, and whether they have any. `prepare` reports malformed ones."""
    resolved = []
    has_images = False
    for message in messages:
        parts = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(parts, list) and any(map(_is_image, parts)):
            message = {**message, "content": [_part_with_path(part, folder) for part in parts]}
            has_images = True
        resolved.append(message)
    return resolved, has_images


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image"


def _part_with_path(part: Any, folder: Path) -> Any:
    if not _is_image(part):
        return part
    return {key: _image_path(value, folder) if key in SOURCE_KEYS else value for key, value in part.items()}


def _listed(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):  # then it is a file's name
            return json.loads(cell)
    return cell


def _image_path(image: Any, folder: Path) -> Any:
    """A path is relative to `folder`. Anything else, such as a URL or an array, is returned as it is."""
    if not isinstance(image, str) or not image.strip() or is_url(image.strip()):
        return image
    exact = folder / image
    if os.path.lexists(exact):
        return exact
    tidied = image.strip().replace("\\", "/")  # a table may have been written on Windows
    return folder / os.path.expanduser(tidied)  # noqa: PTH111


def column_name(name: str) -> str:
    return re.sub(r"[\s-]", "_", name.strip().lower())


def given_fields(fields: Mapping[str, Any], *, lenient: bool = False) -> dict[str, Any]:
    """The filled fields that mean something here, under their usual names. `lenient` reads them as format 1 did."""
    spellings: dict[str, str] = {}  # each known column's name, as the row spells it
    others = []
    for spelt, value in fields.items():
        if value is None or (isinstance(value, str) and not value):
            continue
        name = column_name(spelt)
        if name not in _COLUMNS or (lenient and name in TEMPLATE_OPTIONS):
            others.append(spelt)
        elif name in spellings:
            raise InputError(f"{spellings[name]!r} and {spelt!r} are both the row's {name}. Rename one.")
        else:
            spellings[name] = spelt
    if not lenient:
        _refuse_misspelt(others, {column_name(spelt) for spelt in fields})
    return {name: fields[spelt] for name, spelt in spellings.items()}


def _refuse_misspelt(others: list[str], present: set[str]) -> None:
    """Other fields are the user's own, but one that looks like an option would be ignored in silence."""
    if present & {"prompt", "messages"}:
        present = present | {"prompt", "messages"}
    for spelt in others:
        meant = _intended_column(column_name(spelt)[:64])
        if meant and meant not in present:
            raise InputError(
                f"There is no option {spelt!r}. Did you mean {meant!r}? If the field is your own, rename it."
            )


@functools.lru_cache(maxsize=1024)
def _intended_column(name: str) -> str | None:
    """The column that `name` is another runtime's word for, or a likely misspelling of."""
    if name in _OTHER_NAMES:
        return _OTHER_NAMES[name]
    letters = name.replace("_", "")
    swapped = {letters[:i] + letters[i + 1] + letters[i] + letters[i + 2 :] for i in range(len(letters) - 1)}
    for column in _COLUMNS:
        if name.startswith(f"{column}_"):  # such as temperature_c
            continue
        wanted = column.replace("_", "")
        if wanted in swapped or difflib.SequenceMatcher(None, letters, wanted).ratio() > 0.9:
            return column
    return None


def typed(name: str, value: Any, is_tabular: bool) -> Any:
    """An option's value in its proper type. A CSV cell is text, and a table's integers may have become floats."""
    if name in _INTEGERS and isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return value
    if name in _JSON:
        return parse_json(name, value)
    if name == "stop" and is_tabular:
        return _stops(value)
    text = value.strip()
    if name in _INTEGERS:
        return _integer(name, text)
    if name in _NUMBERS:
        if not _NUMBER.fullmatch(text) or _GROUPED.fullmatch(text):
            raise _unreadable(name, value, "Write a number with a decimal point, as in 1.25.")
        return float(text.replace(",", "."))
    if name in _SWITCHES:
        if text.lower() not in _TRUTH:
            raise _unreadable(name, value, "Write true or false.")
        return _TRUTH[text.lower()]
    return value


def _integer(name: str, text: str) -> int:
    if whole := _INTEGER.fullmatch(text):
        return int(whole[1])
    if _SCIENTIFIC.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        has_every_digit = int(number.as_tuple().exponent) <= 0  # a spreadsheet may have rounded 1234 to 1.23E+03
        if has_every_digit and number == int(number):
            return int(number)
    raise _unreadable(name, text, "Write a whole number in plain digits, as in 1000.")


def _stops(cell: str) -> Any:
    """A cell that begins like a list is one. Any other, such as [INST], is one stop string."""
    if not re.match(r"""\s*\[\s*(["'“„‘]|\]\s*$|\d+\s*[,\]])""", cell):  # noqa: RUF001
        return cell
    remedy = 'Write a JSON list of strings, as in ["a", "b"] or ["[1]"].'
    try:
        stops = parse_json("stop", cell)
    except InputError as error:
        raise _unreadable("stop", cell, remedy) from error
    if stops and not any(isinstance(stop, str) for stop in stops):  # [1] may be a token's id, or a footnote's mark
        raise _unreadable("stop", cell, remedy)
    return stops


def _unreadable(name: str, text: str, remedy: str) -> InputError:
    return InputError(f"{name} cannot be read from {text[:60]!r}. {remedy}")
