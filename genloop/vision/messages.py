"""Finds the images in messages, and checks the options that make an image's input smaller."""

import base64
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from genloop import arguments
from genloop.errors import InputError
from genloop.text.messages import Message, Messages, fields_of, holds_data, message_list

IMAGE_OPTIONS = ("max_tiles", "resolution")
MAX_RESOLUTION = 4096
SOURCE_KEYS = ("image", "path", "url")  # where an image part may hold its image, as in transformers


@dataclass(frozen=True)
class ImageOptions:
    max_tiles: int | None = None  # for each image, its overview included
    resolution: int | None = None  # the longer side in pixels, before it is cut into tiles


def image_options(given: Mapping[str, Any]) -> ImageOptions:
    arguments.refuse_unknown(given, IMAGE_OPTIONS)
    checked = {name: arguments.integer(name, value, least=1) for name, value in given.items() if value is not None}
    if checked.get("resolution", 0) > MAX_RESOLUTION:
        raise InputError(f"resolution must be at most {MAX_RESOLUTION}, not {checked['resolution']}.")
    return ImageOptions(**checked)


def is_url(text: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://|data:image/", text, re.IGNORECASE) is not None


def image_list(images: Any) -> list[Any]:
    """`images=` is one image or several."""
    if images is None:
        return []
    if hasattr(images, "__array__"):
        return list(images) if getattr(images, "ndim", 0) == 4 else [images]
    if isinstance(images, set | frozenset):
        raise InputError("images must be in order. Pass a list, not a set.")
    is_single = (
        isinstance(images, str | bytes | bytearray | memoryview | os.PathLike | Mapping)
        or hasattr(images, "read")
        or not isinstance(images, Iterable)
    )
    return [images] if is_single else list(images)


def separate_images(messages: Messages, images: Any = None) -> tuple[list[Message], list[dict[str, Any]]]:
    """Returns copies of the messages without their images, and the image parts in order.

    In the copies, all content but a tool's data is a list of text parts and of `{"type": "image"}`. Each image part
    that is returned has an "image", and perhaps options of its own.
    """
    copies = [_with_content_as_parts(message) for message in message_list(messages)]
    unplaced = image_list(images)
    empty_parts = [part for part in _image_parts(copies) if part["image"] is None]
    if len(empty_parts) > len(unplaced):
        raise InputError(
            f"The messages have {len(empty_parts)} image part(s) without an image, and images= has {len(unplaced)}. "
            "Pass an image for each."
        )
    for part in empty_parts:
        part["image"] = unplaced.pop(0)
    if unplaced:  # these go before the text of the last user message
        user_messages = [message for message in copies if message["role"] == "user"]
        if not user_messages:
            raise InputError("There is no user message for the images to go in. Add one.")
        parts = user_messages[-1].setdefault("content", [])
        first_text = next((index for index, part in enumerate(parts) if part["type"] == "text"), len(parts))
        parts[first_text:first_text] = [{"type": "image", "image": image} for image in unplaced]
    image_parts = [dict(part) for part in _image_parts(copies)]
    for part in _image_parts(copies):
        part.clear()
        part["type"] = "image"
    return copies, image_parts


def has_parts(message: Message) -> bool:
    return "content" in message and not holds_data(message)


def _image_parts(messages: list[Message]) -> list[dict[str, Any]]:
    parts = (part for message in messages if has_parts(message) for part in message["content"])
    return [part for part in parts if part["type"] == "image"]


def _with_content_as_parts(message: Message) -> Message:
    for name in ("image", "images"):
        if name in message:
            raise InputError(f"A message has no {name!r}. Put {{'type': 'image', 'image': ...}} in its content.")
    if not has_parts(message):
        return message
    content = message["content"]
    if isinstance(content, str):
        content = [content]
    parts = content or [""]
    return message | {"content": [_checked_part(part) for part in parts]}


def _checked_part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    fields = fields_of(part) or {}
    is_image = fields.get("type") == "image"
    text = fields.get("text")
    is_image_with_text = is_image and isinstance(text, str) and text != ""
    is_text_with_image = not is_image and isinstance(text, str) and fields.get("image") is not None
    if is_image_with_text or is_text_with_image:
        raise InputError("A part of a message holds both text and an image. Give each a part of its own.")
    if is_image:
        source = next((fields[key] for key in SOURCE_KEYS if fields.get(key) is not None), None)
        if source is None and fields.get("base64") is not None:
            source = _decoded(fields["base64"])
        return {"type": "image", "image": source} | {name: fields[name] for name in IMAGE_OPTIONS if name in fields}
    if isinstance(text, str):
        return {"type": "text", "text": text}
    raise InputError(
        "A part of a message is {'type': 'text', 'text': ...} or {'type': 'image', 'image': ...}, "
        f"not {reprlib.repr(part)}."
    )


def _decoded(text: Any) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"An image part's 'base64' must be a file in base64, not {reprlib.repr(text)}.") from error
