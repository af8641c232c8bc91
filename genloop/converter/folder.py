"""Writes a whole model folder: graphs, weights, genai_config.json and the tokenizer's files."""

from pathlib import Path
from typing import Any

import tokenizers

from genloop.converter.architectures import architecture_of
from genloop.converter.architectures.base import Architecture
from genloop.converter.checkpoint import Checkpoint
from genloop.converter.config import Config
from genloop.converter.conversion import Conversion
from genloop.converter.format import FORMAT_FILE, FORMAT_VERSION, PIPELINE_FILES, TEXT_FILES, end_tokens, no_tokenizer
from genloop.converter.forms import ConversionTarget
from genloop.storage.files import damaged, read_json, read_text, write_json


def check_convertible(config: dict[str, Any], source: Path | str) -> None:
    """Raises for whatever config.json alone rules out, before any weights are downloaded or read."""
    architecture_of(Config(config, source))


def write_folder(source: Path, output: Path, target: ConversionTarget) -> None:
    """Converts the checkpoint in `source` into the empty folder `output`."""
    architecture = architecture_of(Config(read_json(source / "config.json"), source))
    target.check_roles(architecture.ROLES)
    is_pipeline = len(architecture.ROLES) > 1
    _check_tokenizer(source)
    _copy_text_files(source, output, TEXT_FILES)
    if is_pipeline:
        _copy_text_files(source, output, PIPELINE_FILES)
    tokens = _special_tokens(source, architecture)
    checkpoint = Checkpoint(source, architecture.renames)
    conversion = Conversion(checkpoint, output, target)
    architecture.write(conversion)
    if unread := checkpoint.unread(architecture.unused):
        raise architecture.config.unsupported(f"the tensor {unread[0]}, for which its config.json has no place")
    write_json(output / "genai_config.json", _genai_config(architecture, conversion, tokens))
    facts: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "precision": target.of("decoder").precision,
        "device": target.device,
        "checkpoint": checkpoint.digest,
    }
    if is_pipeline or any(conversion.kept.values()):
        facts["stages"] = {
            role: {"precision": target.of(role).precision, "kept": kept} for role, kept in conversion.kept.items()
        }
    write_json(output / FORMAT_FILE, facts)


def _copy_text_files(source: Path, output: Path, names: tuple[str, ...]) -> None:
    """Copies those that exist, as UTF-8."""
    for name in names:
        if not (source / name).exists():
            continue
        if name.endswith(".json"):
            read_json(source / name)  # so that damage is reported in the user's file, not in our copy
        (output / name).write_bytes(read_text(source / name).encode())


def _check_tokenizer(source: Path) -> None:
    """Fails early: converting the weights takes long, and they are of no use without a tokenizer."""
    path = source / "tokenizer.json"
    if not path.exists():
        raise no_tokenizer(source)
    text = read_text(path)
    try:
        tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises plain Exception
        raise damaged(path, error) from error


def _special_tokens(source: Path, architecture: Architecture) -> dict[str, Any]:
    special = {key: token for key, token in architecture.special_tokens().items() if type(token) is int}
    generation_config = read_json(source / "generation_config.json", optional=True)
    if ends := end_tokens(source, architecture.config.values, generation_config):
        return {"pad_token_id": ends[0], **special, "eos_token_id": ends if len(ends) > 1 else ends[0]}
    return special


def _genai_config(architecture: Architecture, conversion: Conversion, tokens: dict[str, Any]) -> dict[str, Any]:
    dims = architecture.dims
    decoder = conversion.sections["decoder"] | {
        "head_size": dims.head_dim,
        "hidden_size": dims.hidden,
        "num_attention_heads": dims.heads,
        "num_hidden_layers": dims.layers,
        "num_key_value_heads": dims.kv_heads,
    }
    kind = architecture.GENAI_TYPE or architecture.config.get("model_type")
    model = {"type": kind, "vocab_size": dims.vocab, "context_length": dims.context}
    return {
        "model": {**model, **tokens, **conversion.sections, "decoder": decoder},
        "search": {"max_length": dims.context, "past_present_share_buffer": True},
    }
