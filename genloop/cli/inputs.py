"""Reads the prompts, JSON values and images that the command line names."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from genloop.batch.reading import not_text, parse_json, refuse_other_bom
from genloop.errors import InputError
from genloop.model import Model
from genloop.storage.files import decode_text
from genloop.vision.messages import IMAGE_OPTIONS, image_options

MAX_PROMPT_BYTES = 64 << 20

Part = dict[str, Any]


def read_prompt(args: argparse.Namespace) -> str:
    if (args.prompt is None) == (args.prompt_file is None):
        raise InputError("Give either a prompt or --prompt-file.")
    if args.prompt not in (None, "-"):
        return str(args.prompt)
    path = args.prompt or args.prompt_file
    data = _read(path)
    refuse_other_bom(_name(path), data[:4], args.encoding)
    try:
        text = data.decode(args.encoding or json.detect_encoding(data))
    except UnicodeError as error:
        raise InputError(not_text(_name(path), args.encoding)) from error
    if "\0" in text:  # as UTF-16 with no BOM does
        raise InputError(not_text(f"{_name(path)} holds a NUL, so it", args.encoding))
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
    if not text:
        raise InputError(f"{_name(path)} is empty. Put the text in it.")
    return text


def read_json_flag(flag: str, value: str) -> Any:
    """`value` is JSON, or the name of a file that holds it."""
    if value.lstrip().startswith(("{", "[")):
        return parse_json(flag, value)
    try:
        return parse_json(_name(value), decode_text(_read(value)))
    except UnicodeError as error:
        raise InputError(f"{_name(value)} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error


def template_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options of `Model.prepare` that were given as flags."""
    options = {}
    if args.tools is not None:
        options["tools"] = read_json_flag("--tools", args.tools)
    if args.chat_template_kwargs is not None:
        options["chat_template_kwargs"] = read_json_flag("--chat-template-kwargs", args.chat_template_kwargs)
    for name in ("add_generation_prompt", "continue_final_message"):
        if getattr(args, name) is not None:
            options[name] = getattr(args, name)
    return options


def _name(path: str) -> str:
    return "stdin" if path == "-" else path


def _read(path: str) -> bytes:
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
        else:
            with Path(path).open("rb") as file:
                data = file.read(MAX_PROMPT_BYTES + 1)
    except OSError as error:
        raise InputError(f"{_name(path)} cannot be read: {error.strerror or error}.") from error
    if len(data) > MAX_PROMPT_BYTES:
        raise InputError(f"{_name(path)} is larger than the limit of {MAX_PROMPT_BYTES >> 20} MiB.")
    return data


def read_images(args: argparse.Namespace) -> list[Part]:
    """Checked here, so that a mistake is reported before a model is loaded."""
    image_options(_sizes(args))
    return [image_part(path, args) for path in args.image]


def image_part(path: str, args: argparse.Namespace) -> Part:
    """A message's part for this image. It holds the file's content, so later turns do not depend on the file."""
    from genloop.vision.images import snapshot

    image = snapshot(path)
    image.rgb()  # decodes it, so that a damaged file is reported now
    return {"type": "image", "image": image, **_sizes(args)}


def user_content(images: list[Part], text: str) -> Any:
    return [*images, {"type": "text", "text": text}] if images else text


def require_vision(model: Model) -> None:
    if "vision" not in model.stages:
        raise InputError("This model takes no images. Use one that does, such as HuggingFaceTB/SmolVLM-256M-Instruct.")


def _sizes(args: argparse.Namespace) -> dict[str, int | None]:
    return {name: getattr(args, name) for name in IMAGE_OPTIONS}
