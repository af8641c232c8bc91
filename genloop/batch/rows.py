"""Answers rows, each with options of its own, in order and in bounded memory."""

import functools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from genloop import arguments
from genloop.batch.images import IMAGE_COLUMNS, row_images, with_located_images
from genloop.batch.reading import Row
from genloop.decoding.options import Options, named_options
from genloop.decoding.scheduler import Request
from genloop.engine import Engine
from genloop.errors import GenloopError, InputError
from genloop.model import Model
from genloop.vision.options import IMAGE_OPTIONS, image_options

_INTEGERS = ("max_tokens", "min_tokens", "top_k", "seed", *IMAGE_OPTIONS)
_NUMBERS = ("temperature", "top_p", "min_p", "repetition_penalty")
OPTIONS = (*_INTEGERS, *_NUMBERS, "stop", "system", "regex", "json_schema")
_COLUMNS = ("prompt", "messages", *IMAGE_COLUMNS, *OPTIONS)
_WINDOW = 64  # rows held for each place in the batch, while an earlier row is still running

Answer = dict[str, Any]  # text, finish_reason, new_tokens and perhaps parsed; or error


class RowRunner:
    """`defaults` are options for the rows that do not have them. Images' paths are relative to `image_folder`."""

    def __init__(
        self, model: Model, *, raw: bool = False, max_batch: int = 8, image_folder: str | Path = ".", **defaults: Any
    ) -> None:
        arguments.refuse_unknown(defaults, OPTIONS)
        self._model, self._raw = model, raw or not model.has_chat_template
        self._defaults = {name: value for name, value in defaults.items() if value is not None}
        self._image_folder = arguments.path("image_folder", image_folder)
        self._engine = Engine(model, max_batch)
        image_options({name: defaults.get(name) for name in IMAGE_OPTIONS})
        self._request_parts({"prompt": "check"}, 0)  # a bad default would fail every row

    @property
    def settings(self) -> dict[str, Any]:
        """What shapes the answers, besides the rows themselves and the last bits of the arithmetic."""
        model = {"model": self._model._identity().model, "precision": self._model.precision}
        return model | {"raw": self._raw} | self._defaults

    def answers(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Answer]]:
        engine, source = self._engine, iter(rows)
        window: deque[tuple[Row, Request | str]] = deque()
        while True:
            while engine.pending <= engine.max_batch and len(window) < _WINDOW * engine.max_batch:
                if (row := next(source, None)) is None:
                    break
                window.append((row, row.error or self._submit(row)))
            if not window:
                return
            engine.step()
            while window and (isinstance(window[0][1], str) or window[0][1].done):
                row, outcome = window.popleft()
                yield row, _answer(outcome)

    def _submit(self, row: Row) -> Request | str:
        try:
            return self._engine._submit(*self._request_parts(row.fields, row.index))
        except GenloopError as error:
            return str(error)

    def _request_parts(self, fields: Mapping[str, Any], index: int) -> tuple[Any, Options]:
        given = _given(fields)
        images = row_images(given, self._image_folder)
        if images and "vision" not in self._model.stages:
            raise InputError("This model takes no images. Use one that does, or rename the image column.")
        own = {name: _typed(name, given[name]) for name in OPTIONS if name in given and name not in IMAGE_OPTIONS}
        settings = self._defaults | own
        options = Options(**named_options(settings, None if "seed" in own else index), constraint=_constraint(settings))
        if ("prompt" in given) == ("messages" in given):
            raise InputError("A row needs either a prompt or messages.")
        if "messages" in given:
            messages = arguments.items("messages", _typed("messages", given["messages"]), "dicts")
        elif not isinstance(given["prompt"], str):
            raise InputError(f"The prompt must be a string, not {type(given['prompt']).__name__}.")
        elif self._raw:
            if "system" in settings or images:
                subject = "An image" if images else "A system message"
                raise InputError(f"{subject} needs a chat template, and none is applied here.")
            return given["prompt"], options
        else:
            messages = [{"role": "user", "content": given["prompt"]}]
        has_system = any(isinstance(message, Mapping) and message.get("role") == "system" for message in messages)
        if "system" in settings and not has_system:
            messages.insert(0, {"role": "system", "content": settings["system"]})
        messages, in_parts = with_located_images(messages, self._image_folder)
        if not (images or in_parts):  # then a column named resolution is no option
            return self._model.prepare(messages), options
        sizes = {name: _typed(name, given.get(name, settings.get(name))) for name in IMAGE_OPTIONS}
        return self._model.prepare(messages, images=images, **sizes), options


def column_name(name: str) -> str:
    return re.sub(r"[ -]", "_", name.strip().lower())


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The filled cells that mean something here, under their usual names."""
    spellings: dict[str, str] = {}
    for spelt, value in fields.items():
        name, is_empty = column_name(spelt), value is None or (isinstance(value, str) and not value)
        if name in _COLUMNS and not is_empty and spellings.setdefault(name, spelt) != spelt:
            raise InputError(f"{spellings[name]!r} and {spelt!r} are both the row's {name}. Rename one.")
    return {name: fields[spelt] for name, spelt in spellings.items()}


def _typed(name: str, value: Any) -> Any:
    """A CSV cell is text, and a table's integers may have become floats."""
    try:
        if isinstance(value, str) and name in ("messages", "json_schema"):
            return json.loads(value)
        if isinstance(value, str) and name in _NUMBERS:
            return float(value.replace(",", "."))
        if isinstance(value, str) and name in _INTEGERS:
            return int(re.sub(r"[.,]00?$", "", value.strip()))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be read from {value[:60]!r}.") from error
    return int(value) if name in _INTEGERS and isinstance(value, float) and value.is_integer() else value


def _constraint(settings: Mapping[str, Any]) -> Any:
    kinds = [kind for kind in ("regex", "json_schema") if kind in settings]
    if len(kinds) > 1:
        raise InputError("Give a regex or a json_schema, not both.")
    return _compiled(kinds[0], json.dumps(settings[kinds[0]])) if kinds else None


@functools.lru_cache(maxsize=32)
def _compiled(kind: str, source: str) -> Any:
    from genloop.sampling.constraints import JsonSchema, Regex

    return (Regex if kind == "regex" else JsonSchema)(json.loads(source))


def _answer(outcome: Request | str) -> Answer:
    if isinstance(outcome, str) or outcome.result is None:
        return {"error": outcome if isinstance(outcome, str) else str(outcome.error)}
    result = outcome.result
    answer = {"text": result.text, "finish_reason": result.finish_reason, "new_tokens": len(result.tokens)}
    return answer if result.parsed is None else answer | {"parsed": result.parsed}
