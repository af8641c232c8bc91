"""A row's images, with their paths made relative to the input file."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from genloop.vision.messages import SOURCE_KEYS, image_list, is_url

IMAGE_COLUMNS = ("image", "images")


def row_images(fields: Mapping[str, Any], folder: Path) -> list[Any]:
    """Each column holds one image or a list, which in a CSV cell is written as JSON."""
    return [_located(image, folder) for name in IMAGE_COLUMNS for image in image_list(_listed(fields.get(name)))]


def with_located_images(messages: list[Any], folder: Path) -> tuple[list[Any], bool]:
    """Copies, and whether they have an image part. What is malformed is left for `prepare` to explain."""
    copies, found = [], False
    for message in messages:
        parts = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(parts, list) and any(map(_is_image, parts)):
            message, found = {**message, "content": [_located_part(part, folder) for part in parts]}, True
        copies.append(message)
    return copies, found


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image"


def _located_part(part: Any, folder: Path) -> Any:
    if not _is_image(part):
        return part
    return {key: _located(value, folder) if key in SOURCE_KEYS else value for key, value in part.items()}


def _listed(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):  # then it is a file's name
            return json.loads(cell)
    return cell


def _located(image: Any, folder: Path) -> Any:
    if not isinstance(image, str) or not image.strip() or is_url(image.strip()):
        return image
    exact, tidied = folder / image, folder / os.path.expanduser(image.strip().replace("\\", "/"))  # noqa: PTH111
    return exact if os.path.lexists(exact) else tidied  # a table may have been written on Windows
