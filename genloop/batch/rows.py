"""Answers rows, each with options of its own, in order and in bounded memory."""

import functools
import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from genloop import arguments
from genloop.batch.fields import OPTIONS, TEMPLATE_OPTIONS, given_fields, row_images, typed, with_image_paths
from genloop.batch.reading import Row, parse_json
from genloop.decoding.options import Options, named_options
from genloop.engine import Engine, Request
from genloop.errors import GenloopError, InputError
from genloop.model import Model, parts_of
from genloop.vision.messages import IMAGE_OPTIONS, image_options

_WINDOW = 64  # rows held for each place in the batch, while an earlier row is still running

Answer = dict[str, Any]  # text, finish_reason, new_tokens and perhaps parsed; or error


class RowRunner:
    """`defaults` are options for the rows that do not have them. Images' paths are relative to `image_folder`."""

    def __init__(
        self, model: Model, *, raw: bool = False, max_batch: int = 8, image_folder: str | Path = ".", **defaults: Any
    ) -> None:
        arguments.refuse_unknown(defaults, OPTIONS)
        self._model = model
        self._raw = raw or not model.has_chat_template
        self._defaults = {name: value for name, value in defaults.items() if value is not None}
        self._image_folder = arguments.path("image_folder", image_folder)
        self._engine = Engine(model, max_batch)
        image_options({name: defaults.get(name) for name in IMAGE_OPTIONS})
        self._request_parts(Row(0, 0, {"prompt": "check"}))  # a bad default would fail every row

    @property
    def settings(self) -> dict[str, Any]:
        """What shapes the answers, besides the rows themselves and the last bits of the arithmetic."""
        parts = parts_of(self._model)
        return {
            "model": parts.fingerprint.model,
            "precision": self._model.precision,
            "tokenizer": parts.tokenizer.digest(self._model.eos_ids),
            "template": parts.template.digest,
            "raw": self._raw,
            **self._defaults,
        }

    def answers(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Answer]]:
        engine = self._engine
        source = iter(rows)
        window: deque[tuple[Row, Request | str]] = deque()  # in order: each row, and its request or its error
        while True:
            while engine.pending <= engine.max_batch and len(window) < _WINDOW * engine.max_batch:
                row = next(source, None)
                if row is None:
                    break
                window.append((row, row.error or self._submit(row)))
            if not window:
                return
            engine.step()
            while window and _is_done(window[0][1]):
                row, outcome = window.popleft()
                yield row, _answer(outcome)

    def _submit(self, row: Row) -> Request | str:
        try:
            prompt, options = self._request_parts(row)
            return self._engine.submit(prompt, **options)
        except Exception as error:  # whatever a row holds, it fails alone
            return _described(error)

    def _request_parts(self, row: Row) -> tuple[Any, dict[str, Any]]:
        """The prompt, and the options of `generate`."""
        given = given_fields(row.fields, lenient=row.is_lenient)
        images = row_images(given, self._image_folder)
        if images and "vision" not in self._model.stages:
            raise InputError("This model takes no images. Use one that does, or rename the image column.")
        names = [name for name in (*OPTIONS, "messages") if name in given and name not in IMAGE_OPTIONS]
        own = {name: typed(name, given[name], row.is_tabular) for name in names}
        settings = self._settings_with(own)
        stream = None if "seed" in own else row.index  # rows that share a seed each get a random stream of their own
        options = named_options(settings, stream) | {"constraint": _constraint(settings)}
        Options(**options)  # a bad one is reported before any image is read
        if ("prompt" in given) == ("messages" in given):
            raise InputError("A row needs either a prompt or messages.")
        if "messages" in given:
            messages = arguments.items("messages", own["messages"], "dicts")
        elif not isinstance(given["prompt"], str):
            raise InputError(f"The prompt must be a string, not {type(given['prompt']).__name__}.")
        elif self._raw:
            _refuse_template_options(settings, images)
            return given["prompt"], options
        else:
            messages = [{"role": "user", "content": given["prompt"]}]
        has_system = any(isinstance(message, Mapping) and message.get("role") == "system" for message in messages)
        if "system" in settings and not has_system:
            messages.insert(0, {"role": "system", "content": settings["system"]})
        messages, has_image_parts = with_image_paths(messages, self._image_folder)
        preparing = {name: settings[name] for name in TEMPLATE_OPTIONS if name in settings}
        if images or has_image_parts:  # without any, a column named resolution is no option
            preparing["images"] = images
            for name in IMAGE_OPTIONS:
                preparing[name] = typed(name, given.get(name, settings.get(name)), row.is_tabular)
        return self._model.prepare(messages, **preparing), options

    def _settings_with(self, own: dict[str, Any]) -> dict[str, Any]:
        """A row's options replace the defaults, and its template variables join theirs."""
        settings = self._defaults | own
        shared = self._defaults.get("chat_template_kwargs")
        variables = own.get("chat_template_kwargs")
        if isinstance(shared, Mapping) and isinstance(variables, Mapping):
            settings["chat_template_kwargs"] = {**shared, **variables}
        return settings


def _refuse_template_options(settings: Mapping[str, Any], images: list[Any]) -> None:
    subjects = [name for name in ("tools", "chat_template_kwargs") if settings.get(name)]
    if "system" in settings:
        subjects.append("A system message")
    if images:
        subjects.append("An image")
    if subjects:
        raise InputError(f"{subjects[-1]} needs a chat template, and none is applied here.")


def _constraint(settings: Mapping[str, Any]) -> Any:
    kinds = [kind for kind in ("regex", "json_schema") if kind in settings]
    if len(kinds) > 1:
        raise InputError("Give a regex or a json_schema, not both.")
    if not kinds:
        return None
    kind = kinds[0]
    return _compiled(kind, json.dumps(settings[kind]))  # as JSON, so that it can be the cache's key


@functools.lru_cache(maxsize=32)
def _compiled(kind: str, source: str) -> Any:
    from genloop.sampling.constraints import JsonSchema, Regex

    value = json.loads(source)
    return Regex(value) if kind == "regex" else JsonSchema(value)


def _is_done(outcome: Request | str) -> bool:
    return isinstance(outcome, str) or outcome.done


def _answer(outcome: Request | str) -> Answer:
    if isinstance(outcome, str):
        return {"error": outcome}
    result = outcome.result
    if result is None:
        return {"error": _described(outcome.error)}
    answer = {"text": result.text, "finish_reason": result.finish_reason, "new_tokens": len(result.tokens)}
    try:
        if result.parsed is not None:
            answer["parsed"] = parse_json("The answer", json.dumps(result.parsed))  # the output must stay JSON
    except Exception as error:
        return {"error": _described(error)}
    return answer


def _described(error: Exception | None) -> str:
    if isinstance(error, GenloopError):
        return str(error)
    if isinstance(error, MemoryError):
        return "There is not enough memory for this row. Shorten it, or lower --max-batch."
    return f"{type(error).__name__}: {error}"
