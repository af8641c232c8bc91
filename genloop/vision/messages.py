"""Finds the images in messages."""

import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from genloop.errors import InputError
from genloop.text.messages import Message, Messages, fields_of, holds_data, message_list
from genloop.vision.options import IMAGE_OPTIONS

SOURCE_KEYS = ("image", "path", "url")  # of an image part, as in transformers


def is_url(text: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://|data:image/", text, re.IGNORECASE) is not None


def image_list(images: Any) -> list[Any]:
    """`images=` is one image or several."""
    if images is None:
        return []
    if hasattr(images, "__array__"):
        return list(images) if getattr(images, "ndim", 0) == 4 else [images]
    single = isinstance(images, str | bytes | bytearray | memoryview | os.PathLike | Mapping) or hasattr(images, "read")
    if isinstance(images, set | frozenset):
        raise InputError("images must be in order. Pass a list, not a set.")
    return [images] if single or not isinstance(images, Iterable) else list(images)


def with_parts(messages: Messages, images: Any = None) -> tuple[list[Message], list[dict[str, Any]]]:
    """Copies in which all content but a tool's data is a list of text parts and bare image parts, and the image parts.

    Those are in order, and have an "image", and perhaps options of their own.
    """
    copies = [_with_parts(message) for message in message_list(messages)]
    spare = image_list(images)
    bare = [part for part in _image_parts(copies) if part["image"] is None]
    if len(bare) > len(spare):
        raise InputError(
            f"The messages have {len(bare)} image part(s) without an image, and images= has {len(spare)}. "
            "Pass an image for each."
        )
    for part in bare:
        part["image"] = spare.pop(0)
    if spare:
        asked = [message for message in copies if message["role"] == "user"]
        if not asked:
            raise InputError("There is no user message for the images to go in. Add one.")
        parts = asked[-1].setdefault("content", [])
        first_text = next((index for index, part in enumerate(parts) if part["type"] == "text"), len(parts))
        parts[first_text:first_text] = [{"type": "image", "image": image} for image in spare]
    found = [dict(part) for part in _image_parts(copies)]
    for part in _image_parts(copies):
        part.clear()
        part["type"] = "image"
    return copies, found


def has_parts(message: Message) -> bool:
    return "content" in message and not holds_data(message)


def _image_parts(messages: list[Message]) -> list[dict[str, Any]]:
    parts = (part for message in messages if has_parts(message) for part in message["content"])
    return [part for part in parts if part["type"] == "image"]


def _with_parts(message: Message) -> Message:
    for name in ("image", "images"):
        if name in message:
            raise InputError(f"A message has no {name!r}. Put {{'type': 'image', 'image': ...}} in its content.")
    if not has_parts(message):
        return message
    content = message["content"]
    parts = [content] if isinstance(content, str) else content or [""]
    return message | {"content": [_part(part) for part in parts]}


def _part(part: Any) -> dict[str, Any]:
    fields = {"text": part} if isinstance(part, str) else fields_of(part) or {}
    is_image, text = fields.get("type") == "image", fields.get("text")
    if isinstance(text, str) and (text if is_image else fields.get("image") is not None):
        raise InputError("A part of a message holds both text and an image. Give each a part of its own.")
    if is_image:
        source = next((fields[key] for key in SOURCE_KEYS if fields.get(key) is not None), None)
        return {"type": "image", "image": source} | {name: fields[name] for name in IMAGE_OPTIONS if name in fields}
    if isinstance(text, str):
        return {"type": "text", "text": text}
    raise InputError(
        "A part of a message is {'type': 'text', 'text': ...} or {'type': 'image', 'image': ...}, "
        f"not {reprlib.repr(part)}."
    )
