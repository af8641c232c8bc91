"""Checks messages, and brings them into the form in which transformers hands them to a template."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from genloop import arguments
from genloop.errors import InputError

Message = dict[str, Any]
Messages = str | Iterable[Mapping[str, Any]]

MAX_DEPTH = 100
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_SPEAKERS = ("system", "developer", "user", "assistant")  # any other role may hold a tool's result
_MISNAMED_CONTENT = ("text", "value", "parts", "message", "prompt", "contents", "Content")


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a mapping, a dataclass or a Pydantic model, such as an API client's message. Otherwise None."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if callable(getattr(value, "model_dump", None)) else None


def role_of(message: Any) -> Any:
    """None for what is no message."""
    return (fields_of(message) or {}).get("role")


def message_list(messages: Messages) -> list[Message]:
    """Shallow copies, without the keys whose value is None. A str is one user message."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    given = [messages] if isinstance(messages, Mapping) else arguments.items("messages", messages, "dicts")
    if not given:
        raise InputError("There are no messages. Pass a str, or a list of dicts with a 'role' and a 'content'.")
    return [_message(each) for each in given]


def holds_data(message: Message) -> bool:
    """Whether its content is a tool's result that is neither text nor a list of parts."""
    content = message.get("content", "")
    if message["role"] in _SPEAKERS or isinstance(content, str):
        return False
    if not isinstance(content, list | tuple) or not content:
        return True
    return not all(_is_text_part(part) or _is_image_part(part) for part in content)


def joined_text(parts: Iterable[Any]) -> str:
    """The text of a message's parts, for a model that takes no images."""
    texts = []
    for part in parts:
        fields = fields_of(part) or {}
        if _is_image_part(fields) or fields.get("image") is not None:
            raise InputError("A message holds an image, but this model has no vision stage. Load a vision model.")
        if not isinstance(fields.get("text"), str):
            raise InputError(f"A part of a message is {{'type': 'text', 'text': ...}}, not {reprlib.repr(part)}.")
        texts.append(fields["text"])
    return "".join(texts)


def with_reasoning_aliases(message: Message) -> Message:
    """Repeats a reply's reasoning under each of the names that templates read it by."""
    for name in REASONING_FIELDS:
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def plain_data(value: Any, text: Callable[[str], str], depth: int = 0) -> Any:
    """A copy in JSON's types, with `text` applied to each str. A template gets no object with methods to call."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return text(str.__str__(value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    _refuse_deep(depth)
    if isinstance(value, list | tuple):
        members = [plain_data(member, text, depth + 1) for member in value]
        return members if isinstance(value, list) else tuple(members)
    fields = fields_of(value)
    if fields is None:
        return NotJson(type(value).__name__)
    return {plain_data(key, text, depth + 1): plain_data(member, text, depth + 1) for key, member in fields.items()}


def copied(value: Any, depth: int = 0) -> Any:
    """A deep copy of the lists and dicts. All else, such as an image, is shared."""
    if not isinstance(value, list | dict):
        return value
    _refuse_deep(depth)
    if isinstance(value, list):
        return [copied(member, depth + 1) for member in value]
    return {key: copied(member, depth + 1) for key, member in value.items()}


@dataclasses.dataclass(frozen=True)
class NotJson:
    """Stands for a value that has no JSON form, which is an error only if the template shows it."""

    kind: str

    def __repr__(self) -> NoReturn:
        raise InputError(
            f"The messages, tools or template variables hold a {self.kind}, which has no JSON form. "
            "Convert it to a str, a number, a list or a dict."
        )


def _refuse_deep(depth: int) -> None:
    if depth >= MAX_DEPTH:
        raise InputError(
            f"A message, tool or template variable is nested more than {MAX_DEPTH} levels deep, or holds itself. "
            "Flatten it, or pass it as a str."
        )


def _message(given: Any) -> Message:
    fields = fields_of(given)
    if fields is None or not isinstance(fields.get("role"), str):
        raise InputError(f"A message must be a dict with a 'role' and a 'content', not {reprlib.repr(given)}.")
    message = {key: value for key, value in fields.items() if value is not None}
    if "content" not in message:
        for name in _MISNAMED_CONTENT:
            if name in message:
                raise InputError(f"A message has {name!r} and no 'content'. Rename that key to 'content'.")
    elif not isinstance(message["content"], str | list | tuple) and not holds_data(message):
        raise InputError(
            f"A message's content must be a str or a list of parts, not {reprlib.repr(message['content'])}."
        )
    return message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.keys() == {"type", "text"} and part["type"] == "text"


def _is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")
