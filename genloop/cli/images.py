"""The images of `run` and `chat`."""

import argparse
from typing import Any

from genloop.errors import InputError
from genloop.model import Model
from genloop.vision.messages import IMAGE_OPTIONS, image_options

Part = dict[str, Any]


def read_images(args: argparse.Namespace) -> list[Part]:
    """Checked here, so that a mistake is reported before a model is loaded."""
    image_options(_sizes(args))
    return [image_part(path, args) for path in args.image]


def image_part(path: str, args: argparse.Namespace) -> Part:
    """Holds the file as it is now, so that later turns do not depend on it."""
    from genloop.vision.images import snapshot

    image = snapshot(path)
    image.rgb()  # finds damage
    return {"type": "image", "image": image, **_sizes(args)}


def user_content(images: list[Part], text: str) -> Any:
    return [*images, {"type": "text", "text": text}] if images else text


def require_vision(model: Model) -> None:
    if "vision" not in model.stages:
        raise InputError("This model takes no images. Use one that does, such as HuggingFaceTB/SmolVLM-256M-Instruct.")


def _sizes(args: argparse.Namespace) -> dict[str, int | None]:
    return {name: getattr(args, name) for name in IMAGE_OPTIONS}
