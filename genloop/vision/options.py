"""The options that make an image's input smaller."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from genloop import arguments
from genloop.errors import InputError

IMAGE_OPTIONS = ("max_tiles", "resolution")
MAX_RESOLUTION = 4096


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
