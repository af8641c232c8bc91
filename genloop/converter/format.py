"""What the writer and the readers of a converted folder agree on. Importing this loads no ONNX library."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from genloop.errors import ModelError
from genloop.storage.files import damaged, read_json

FORMAT_FILE = "genloop.json"
FORMAT_VERSION = 1
MAX_LAYERS = 1024
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
PIPELINE_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")  # for pictures and audio


def check_format(folder: Path) -> None:
    version = read_json(folder / FORMAT_FILE, optional=True).get("format", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ModelError(
            f"{folder} is in format {version!r}, and this release reads {FORMAT_VERSION}. Upgrade genloop."
        )


def shard_names(index: Path) -> list[str]:
    """The files that a sharded checkpoint's index names."""
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
        raise damaged(index, "its weight_map must name files in the same folder")
    return sorted(set(names.values()))


def no_tokenizer(source: object) -> ModelError:
    return ModelError(
        f"{source} has no tokenizer.json. transformers makes one from a tokenizer.model or a vocab.json: call "
        "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER) on a local copy of the model, and load FOLDER."
    )


def log_kept(folder: Path) -> None:
    """Logs the matrices that were kept in a higher precision than their stage. This release made the folder."""
    for role, stage in read_json(folder / FORMAT_FILE).get("stages", {}).items():
        if kept := ", ".join(f"{name} in {precision}" for name, precision in stage["kept"].items()):
            logging.getLogger("genloop").info("The %s %s stage keeps %s, for quality.", stage["precision"], role, kept)


def end_tokens(folder: Path, config: Mapping[str, Any], generation_config: Mapping[str, Any]) -> list[int]:
    """Every id that the two configs name as an end of text. An error names `folder`, which they were read from.

    A text_config counts only if they name none: its ids are left over from before the model was trained on pictures.
    """
    ends: list[int] = []
    for settings in (config, generation_config):
        value = settings.get("eos_token_id")
        if value is None:
            continue
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise damaged(folder, f"eos_token_id must be an id or a list of ids, not {value!r}")
        ends += ids
    text_config = config.get("text_config")
    if not ends and isinstance(text_config, dict):
        return end_tokens(folder, text_config, generation_config)
    return list(dict.fromkeys(ends))
